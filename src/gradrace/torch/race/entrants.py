"""The optimizers that enter a PyTorch race: gradrace's rules, and any class in torch's style."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from gradrace.base.checks import as_items
from gradrace.base.errors import InputError
from gradrace.options import Options
from gradrace.problems.problem import Problem
from gradrace.racing.entrants import Entrant, Setup, entrants_for
from gradrace.rules.catalog import RULES
from gradrace.rules.rule import Optimizer, Rule
from gradrace.rules.schedules import Schedule, schedule_for, schedule_specs
from gradrace.torch.optim.matrices import routed
from gradrace.torch.optim.modern import Muon
from gradrace.torch.optim.optimizer import RuleOptimizer
from gradrace.torch.race.bound import BoundOptimizer, can_bind

USUAL = ("sgd", "momentum", "adagrad", "rmsprop", "adam", "adamw")
# A grid is a usual rate times these.
GRID = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30)
_USUAL_RATES = {
    "gd": 0.1,
    "sgd": 0.1,
    "mbgd": 0.1,
    "momentum": 0.01,
    "nesterov": 0.01,
    "rmsprop": 1e-3,
}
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


class Foreign(Optimizer):
    """An optimizer whose arithmetic is its own."""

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
        # Learnt for one that refuses anything but matrices.
        self.matrices_only = False

    def description(self) -> dict[str, Any]:
        given = {key: value for key, value in self.keywords.items() if key != "lr"}
        plain = {
            k: v if isinstance(v, bool | int | float | str) else repr(v) for k, v in given.items()
        }
        return plain | (dict(self.lists) or self.schedule.description())

    def in_symbols(self) -> str:
        return f"Your {self.title}."

    def build(self, model: nn.Module, rate: float) -> list[Any]:
        keywords = {**self.keywords, "lr": rate}
        if self.make is Muon:
            return [Muon(model, **keywords)]
        params = [param for param in model.parameters() if param.requires_grad]
        if not self.matrices_only:
            try:
                return [self.make(params, **keywords)]
            except ValueError:
                if not 0 < sum(param.ndim == 2 for param in params) < len(params):
                    raise
        matrices = self.make([param for param in params if param.ndim == 2], **keywords)
        self.matrices_only = True
        return [matrices, torch.optim.AdamW([param for param in params if param.ndim != 2])]

    def usual_rate(self) -> float:
        taken = inspect.signature(self.make).parameters.get("lr")
        rate = taken and taken.default
        if self.make is torch.optim.SGD:
            return _USUAL_RATES["momentum" if self.keywords.get("momentum") else "sgd"]
        return float(rate) if isinstance(rate, float | int) and rate > 0 else 1e-3


def torch_entrants(problem: Problem, options: Options) -> list[Entrant]:
    """A mapping gives each optimizer its label."""
    specs = USUAL if options.optimizer is None else options.optimizer
    given = specs.values() if isinstance(specs, Mapping) else as_items(specs)
    listed = [_spec(each, options.schedule) for each in given]
    entrants = entrants_for(problem, replace(options, optimizer=listed))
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
    return Foreign(given, schedule)


def without_matrix(entrants: Sequence[Entrant], model: nn.Module) -> list[str]:
    """A note for each rule for matrices that finds none to take."""
    tensors = [
        (tuple(p.shape), group["hidden"]) for group in routed(model) for p in group["params"]
    ]
    optimizers = (each.first.optimizer for each in entrants)
    rules = [RULES["muon"]() if getattr(one, "make", None) is Muon else one for one in optimizers]
    notes = (
        rule.without_matrix()
        for rule in rules
        if isinstance(rule, Rule) and rule.takes_matrix((2, 2), True)
        if not any(rule.takes_matrix(*tensor) for tensor in tensors)
    )
    return list(dict.fromkeys(notes))


def first_rates(setup: Setup) -> Sequence[float]:
    optimizer = _trainable(setup.optimizer)
    if isinstance(optimizer, Foreign):
        usual = optimizer.usual_rate()
    else:
        usual = _USUAL_RATES.get(optimizer.name, optimizer.step_lr)
    return [float(f"{usual * factor:.2g}") for factor in GRID]


def schedule_of(optimizer: Optimizer) -> Schedule:
    return _trainable(optimizer).schedule


def optimizers_for(optimizer: Optimizer, model: nn.Module, rate: float) -> list[Any]:
    """At a constant rate. The trainer applies any schedule."""
    params = [param for param in model.parameters() if param.requires_grad]
    if isinstance(optimizer := _trainable(optimizer), Foreign):
        return optimizer.build(model, rate)
    rule = optimizer.with_values({"schedule": "constant", "lr": rate})
    if can_bind(rule, params):
        return [BoundOptimizer(params, rule)]
    return [RuleOptimizer(model if hasattr(rule, "update_matrix") else params, rule)]


def _trainable(optimizer: Optimizer) -> Rule | Foreign:
    assert isinstance(optimizer, Rule | Foreign)
    return optimizer


def needs_closure(optimizer: Any) -> bool:
    taken = inspect.signature(optimizer.step).parameters.get("closure")
    return taken is not None and taken.default is taken.empty


def code_for(optimizer: Optimizer, rate: float) -> str:
    if isinstance(rule := _trainable(optimizer), Foreign):
        home, name = getattr(rule.make, "__module__", ""), rule.title
        home = "torch.optim" if getattr(torch.optim, name, None) is rule.make else home
        home = "gradrace.torch" if home.startswith("gradrace.torch") else home
        call = name if home == "__main__" else f"{home}.{name}"
        keywords = "".join(f", {k}={value!r}" for k, value in {**rule.keywords, "lr": rate}.items())
        if not rule.matrices_only:
            return f"{call}(model{'.parameters()' * (rule.make is not Muon)}{keywords})"
        some = "[p for p in model.parameters() if p.ndim {} 2]".format
        return f"[{call}({some('==')}{keywords}), torch.optim.AdamW({some('!=')})]"
    rule = rule.with_values({"schedule": "constant"})
    built_in = type(rule) in RULES.values()
    if built_in and rule.name in _IN_TORCH and not rule.description():
        name, more = _IN_TORCH[rule.name]
        return f"torch.optim.{name}(model.parameters(), lr={rate!r}{more})"
    made = f"{'gradrace.' * built_in}{rule.with_rate(rate)!r}"
    given = "model" if hasattr(rule, "update_matrix") else "model.parameters()"
    return f"gradrace.torch.RuleOptimizer({given}, {made})"
