"""The optimizers that enter a PyTorch race, as objects and as the code that builds them."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from gradrace.base.checks import as_items
from gradrace.base.errors import InputError
from gradrace.options import Options
from gradrace.problems.problem import Problem
from gradrace.racing.entrants import Entrant, Foreign, entrants_for
from gradrace.rules.catalog import RULES
from gradrace.rules.rule import Optimizer, Rule
from gradrace.rules.schedules import schedule_for, schedule_specs
from gradrace.torch.optim.groups import Chained, clipped, parameter_groups
from gradrace.torch.optim.modern import Muon
from gradrace.torch.optim.optimizer import RuleOptimizer

Groups = Mapping[str, Any] | None

# The rules that torch has too, with the arguments that make its class the same.
_IN_TORCH = {
    **dict.fromkeys(("gd", "sgd", "mbgd"), ("SGD", "")),
    "momentum": ("SGD", ", momentum=0.9"),
    "nesterov": ("SGD", ", momentum=0.9, nesterov=True"),
    "adagrad": ("Adagrad", ", eps=1e-08"),
    "rmsprop": ("RMSprop", ", alpha=0.9"),
    "amsgrad": ("Adam", ", amsgrad=True"),
    **{
        name.lower(): (name, "")
        for name in ("Adadelta", "Adam", "AdamW", "Adamax", "NAdam", "RAdam")
    },
}


class TorchOptimizer(Foreign):
    """Anything that is called as `make(params, lr=...)`."""

    def __init__(self, make: Callable[..., Any], schedule: Any) -> None:
        self.make, self.keywords = (
            (make.func, make.keywords) if isinstance(make, partial) else (make, {})
        )
        # The same arithmetic, in a class that takes convolution kernels and routes a whole model.
        self.make = Muon if self.make is getattr(torch.optim, "Muon", None) else self.make
        self.title = getattr(self.make, "__name__", "optimizer").strip("<>")
        self.name, self.lr = self.title.lower(), self.keywords.get("lr")
        first, *others = specs = schedule_specs(schedule, {})
        self.schedule, self.lists = schedule_for(first), {"schedule": specs} if others else {}
        default = getattr(inspect.signature(self.make).parameters.get("lr"), "default", None)
        self.usual_rate = (
            float(default) if isinstance(default, float | int) and default > 0 else 1e-3
        )
        if self.make is torch.optim.SGD:
            self.usual_rate = 0.007 if self.keywords.get("momentum") else 0.05
        # Learnt for one that refuses anything but matrices.
        self.matrices_only = False
        # Learnt for one that has train() and eval(), as schedule-free ones have.
        self.has_modes = False

    def description(self) -> dict[str, Any]:
        given = {key: value for key, value in self.keywords.items() if key != "lr"}
        plain = {
            k: v if isinstance(v, bool | int | float | str) else repr(v) for k, v in given.items()
        }
        clipping = {"clip": self.clip} if self.clip else {}
        return plain | clipping | (dict(self.lists) or self.schedule.description())

    def in_symbols(self) -> str:
        return f"Your {self.title}."

    def build(self, model: nn.Module, rate: float, groups: Groups) -> Any:
        keywords = {**self.keywords, "lr": rate}
        if self.make is Muon:
            if groups:
                raise InputError('groups need the rule "muon" in place of the class.')
            return Muon(model, **keywords)
        params = [param for param in model.parameters() if param.requires_grad]
        if not self.matrices_only:
            try:
                return self.make(
                    parameter_groups(model, groups, rate) if groups else params, **keywords
                )
            except ValueError:
                if groups or not 0 < sum(param.ndim == 2 for param in params) < len(params):
                    raise
        matrices = self.make([param for param in params if param.ndim == 2], **keywords)
        self.matrices_only = True
        return Chained(matrices, torch.optim.AdamW([param for param in params if param.ndim != 2]))

    def code(self, rate: float, groups: Groups) -> tuple[str, str]:
        """The expression, and the module that it needs."""
        home, name = getattr(self.make, "__module__", ""), self.title
        home = "torch.optim" if getattr(torch.optim, name, None) is self.make else home
        home = "gradrace.torch" if home.startswith("gradrace.torch") else home
        is_local = home == "__main__" or "<" in getattr(self.make, "__qualname__", "")
        call = name.replace("lambda", "make_optimizer") if is_local else f"{home}.{name}"
        keywords = "".join(f", {k}={value!r}" for k, value in {**self.keywords, "lr": rate}.items())
        given = "model" if self.make is Muon else "model.parameters()"
        if groups:
            given = f"gradrace.torch.parameter_groups(model, {groups!r}, {rate!r})"
        code, some = f"{call}({given}{keywords})", "[p for p in model.parameters() if p.ndim {} 2]"
        if self.matrices_only:
            both = f"{call}({some.format('==')}{keywords}), torch.optim.AdamW({some.format('!=')})"
            code = f"gradrace.torch.Chained({both})"
        code = f"gradrace.torch.clipped({code}, {self.clip!r})" if self.clip else code
        return code, "" if is_local else home


def torch_entrants(problem: Problem, options: Options) -> list[Entrant]:
    """A mapping gives each optimizer its label."""
    specs = options.optimizer
    given = specs.values() if isinstance(specs, Mapping) else as_items(specs)
    listed = [_spec(each, options.schedule) for each in given]
    entrants = entrants_for(problem, replace(options, optimizer=listed))
    for optimizer in (one.optimizer for one in entrants if "clip" not in one.written):
        vars(optimizer).update({"clip": options.clip} if options.clip else {})
    if not isinstance(specs, Mapping):
        return entrants
    pairs = zip(entrants, map(str, specs), strict=True)
    return [replace(one, label=name, written={**one.written, "label": name}) for one, name in pairs]


def _spec(given: Any, schedule: Any) -> Any:
    if isinstance(given, str | Rule) or (isinstance(given, type) and issubclass(given, Rule)):
        return given
    if not callable(given):
        raise InputError(
            f"an optimizer is a name, a rule, or a class such as torch.optim.Adam, not {given!r}."
        )
    return TorchOptimizer(given, schedule)


def built(optimizer: Optimizer, model: nn.Module, rate: float, groups: Groups) -> Any:
    """At a constant rate. The trainer applies any schedule."""
    if isinstance(optimizer, TorchOptimizer):
        made = optimizer.build(model, rate, groups)
        optimizer.has_modes = hasattr(made, "eval")
        return clipped(made, optimizer.clip) if optimizer.clip else made
    rule = _steady(optimizer, rate)
    if _takes_model(rule, groups):
        return RuleOptimizer(model, rule, groups=groups)
    return RuleOptimizer(model.parameters(), rule)


def code_for(optimizer: Optimizer, rate: float, groups: Groups) -> tuple[str, str]:
    """The expression that does what `built` does, and any further module that it needs."""
    if isinstance(optimizer, TorchOptimizer):
        return optimizer.code(rate, groups)
    rule = _steady(optimizer, rate)
    built_in, home = type(rule) in RULES.values(), type(rule).__module__
    if built_in and rule.name in _IN_TORCH and not (rule.description() or groups):
        name, more = _IN_TORCH[rule.name]
        return f"torch.optim.{name}(model.parameters(), lr={rate!r}{more})", ""
    is_local = home == "__main__" or "<" in type(rule).__qualname__
    home = "gradrace" if built_in else "" if is_local else home
    given = "model" if _takes_model(rule, groups) else "model.parameters()"
    arguments = f"{given}, {home}{'.' * bool(home)}{rule!r}" + f", groups={groups!r}" * bool(groups)
    return f"gradrace.torch.RuleOptimizer({arguments})", home


def _steady(optimizer: Optimizer, rate: float) -> Rule:
    assert isinstance(optimizer, Rule)
    return optimizer.with_values({"schedule": "constant", "lr": rate})


def _takes_model(rule: Rule, groups: Groups) -> bool:
    return bool(groups) or hasattr(rule, "update_matrix")
