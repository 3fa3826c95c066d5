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
from gradrace.base.messages import say
from gradrace.options import Options
from gradrace.problems.problem import Problem
from gradrace.racing.entrants import Entrant, Foreign, entrants_for, spec_text
from gradrace.racing.model_settings import ModelChoice
from gradrace.rules.catalog import RULES
from gradrace.rules.rule import Optimizer, Rule
from gradrace.rules.schedules import Schedule, schedule_for, schedule_specs
from gradrace.torch.optim.groups import Chained, clipped, parameter_groups
from gradrace.torch.optim.modern import Muon
from gradrace.torch.optim.optimizer import RuleOptimizer
from gradrace.torch.workload.tensors import trainable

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
    """A user's optimizer: anything that is called as `make(params, lr=...)`."""

    def __init__(self, make: Callable[..., Any], schedule: Any) -> None:
        self.make, self.keywords = make, dict[str, Any]()
        if isinstance(make, partial):
            self.make, self.keywords = make.func, make.keywords
        if self.make is getattr(torch.optim, "Muon", None):
            # Ours has the same arithmetic, but takes convolution kernels and a whole model.
            self.make = Muon
        self.title = getattr(self.make, "__name__", "optimizer").strip("<>")
        self.name, self.lr = self.title.lower(), self.keywords.get("lr")
        specs = schedule_specs(schedule, {})
        self.schedule = schedule_for(specs[0])
        self.lists = {"schedule": specs} if len(specs) > 1 else {}
        self.usual_rate = self._usual_rate()
        self.has_own_schedule = getattr(self.make, "has_schedule", False)
        # Set once it has been built: whether it refuses anything but matrices,
        self.matrices_only = False
        # and whether it has train() and eval(), as schedule-free optimizers have.
        self.has_modes = False

    def _usual_rate(self) -> float:
        """Returns the rate that a search starts from, which is mostly the class's own default."""
        if self.make is torch.optim.SGD:
            return 0.007 if self.keywords.get("momentum") else 0.05
        default = getattr(inspect.signature(self.make).parameters.get("lr"), "default", None)
        return float(default) if isinstance(default, float | int) and default > 0 else 1e-3

    def description(self) -> dict[str, Any]:
        given = {key: value for key, value in self.keywords.items() if key != "lr"}
        plain = {
            k: v if isinstance(v, bool | int | float | str) else repr(v) for k, v in given.items()
        }
        clipping = {"clip": self.clip} if self.clip else {}
        return plain | clipping | (dict(self.lists) or self.schedule.description())

    def in_symbols(self) -> str:
        return say("Your {name}.", name=self.title)

    def build(self, model: nn.Module, rate: float, groups: Groups) -> Any:
        """Returns the optimizer for a model. If it takes only matrices, AdamW gets the rest."""
        keywords = {**self.keywords, "lr": rate}
        if self.make is Muon:
            if groups:
                raise InputError('groups need the rule "muon" in place of the class.')
            return Muon(model, **keywords)
        params = trainable(model)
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
        """Returns the expression that builds it, and the module that this needs."""
        module = self._module()
        call = (
            f"{module}.{self.title}" if module else self.title.replace("lambda", "make_optimizer")
        )
        settings = {**self.keywords, "lr": rate}
        keywords = ", ".join(f"{key}={value!r}" for key, value in settings.items())
        if self.matrices_only:
            matrices = f"{call}([p for p in model.parameters() if p.ndim == 2], {keywords})"
            others = "torch.optim.AdamW([p for p in model.parameters() if p.ndim != 2])"
            code = f"gradrace.torch.Chained({matrices}, {others})"
        elif groups:
            params = f"gradrace.torch.parameter_groups(model, {groups!r}, {rate!r})"
            code = f"{call}({params}, {keywords})"
        else:
            params = "model" if self.make is Muon else "model.parameters()"
            code = f"{call}({params}, {keywords})"
        if self.clip:
            code = f"gradrace.torch.clipped({code}, {self.clip!r})"
        return code, module

    def _module(self) -> str:
        """Returns the public module to import it from, or an empty text if there is none."""
        if getattr(torch.optim, self.title, None) is self.make:
            return "torch.optim"
        module = _importable_module(self.make)
        return "gradrace.torch" if module.startswith("gradrace.torch") else module


def _importable_module(thing: Any) -> str:
    """Returns its module, or an empty text if it was defined in a script or inside a function."""
    module = getattr(thing, "__module__", "")
    is_local = module == "__main__" or "<" in getattr(thing, "__qualname__", "")
    return "" if is_local else module


def torch_entrants(problem: Problem, model: ModelChoice | None, options: Options) -> list[Entrant]:
    """Returns the race's entrants. If the optimizers come as a mapping, its keys label them."""
    specs = options.optimizer
    given = specs.values() if isinstance(specs, Mapping) else as_items(specs)
    listed = [_spec(each, options.schedule) for each in given]
    named = entrants_for(problem, replace(options, optimizer=listed))
    entrants = [replace(entrant, model=model) for entrant in named]
    for entrant in entrants:
        if options.clip and "clip" not in entrant.written:
            vars(entrant.optimizer)["clip"] = options.clip
    if not isinstance(specs, Mapping):
        return entrants
    pairs = zip(entrants, map(str, specs), strict=True)
    return [replace(one, label=name, written={**one.written, "label": name}) for one, name in pairs]


def _spec(given: Any, schedule: Any) -> Any:
    """Returns an optimizer as `entrants_for` takes it."""
    if isinstance(given, str | Rule) or (isinstance(given, type) and issubclass(given, Rule)):
        return given
    if not callable(given):
        raise InputError(
            "an optimizer is a name, a rule, or a class such as torch.optim.Adam, not {given!r}.",
            given=given,
        )
    return TorchOptimizer(given, schedule)


def built(optimizer: Optimizer, model: nn.Module, rate: float, groups: Groups) -> Any:
    """Returns the optimizer for a model, at a constant rate. The trainer applies any schedule."""
    if isinstance(optimizer, TorchOptimizer):
        made = optimizer.build(model, rate, groups)
        optimizer.has_modes = hasattr(made, "eval")
        return clipped(made, optimizer.clip) if optimizer.clip else made
    rule = _steady(optimizer, rate)
    if _takes_model(rule, groups):
        return RuleOptimizer(model, rule, groups=groups)
    return RuleOptimizer(model.parameters(), rule)


def code_for(optimizer: Optimizer, rate: float, groups: Groups) -> tuple[str, str]:
    """Returns the expression that does what `built` does, and any further module that it needs."""
    if isinstance(optimizer, TorchOptimizer):
        return optimizer.code(rate, groups)
    rule = _steady(optimizer, rate)
    built_in = type(rule) in RULES.values()
    if built_in and rule.name in _IN_TORCH and not (rule.description() or groups):
        name, more = _IN_TORCH[rule.name]
        return f"torch.optim.{name}(model.parameters(), lr={rate!r}{more})", ""
    module = "gradrace" if built_in else _importable_module(type(rule))
    arguments = [
        "model" if _takes_model(rule, groups) else "model.parameters()",
        f"{module}.{rule!r}" if module else repr(rule),
    ]
    if groups:
        arguments.append(f"groups={groups!r}")
    return f"gradrace.torch.RuleOptimizer({', '.join(arguments)})", module


def schedule_text(schedule: Schedule) -> str:
    """Returns a schedule as users write it, such as cosine:warmup=100."""
    return spec_text(schedule.name, schedule.changed_settings())


def _steady(optimizer: Optimizer, rate: float) -> Rule:
    """Returns the rule at this rate, without its schedule."""
    assert isinstance(optimizer, Rule)
    return optimizer.with_values({"schedule": "constant", "lr": rate})


def _takes_model(rule: Rule, groups: Groups) -> bool:
    return bool(groups) or hasattr(rule, "update_matrix")
