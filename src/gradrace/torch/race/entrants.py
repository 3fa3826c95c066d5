"""The optimizers that enter a PyTorch race: gradrace's rules, and any class in torch's style."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from gradrace.base.errors import InputError
from gradrace.problems.problem import Problem
from gradrace.racing.entrants import Entrant, Shared, entrants_for
from gradrace.rules.catalog import RULES
from gradrace.rules.rule import Rule
from gradrace.torch.optim.optimizer import RuleOptimizer
from gradrace.torch.race.bound import BoundOptimizer, can_bind

USUAL = ("sgd", "momentum", "adagrad", "rmsprop", "adam", "adamw")
# A grid is a usual rate times these.
_GRID = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30)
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


class Foreign(Rule):
    """Stands in the ranking for an optimizer whose arithmetic is its own."""

    def __init__(self, make: Callable[..., Any]) -> None:
        super().__init__()
        self.make, self.keywords = (
            (make.func, make.keywords) if isinstance(make, partial) else (make, {})
        )
        self.title = getattr(self.make, "__name__", "optimizer").strip("<>")
        vars(self)["name"] = self.title.lower()
        # Set for one such as Muon, which refuses anything but matrices.
        self.matrices_only = False

    def description(self) -> dict[str, Any]:
        plain = bool | int | float | str
        given = self.keywords.items()
        return {
            key: own if isinstance(own, plain) else repr(own) for key, own in given if key != "lr"
        }

    def in_symbols(self) -> str:
        return f"Your {self.title}."

    def build(self, params: list[nn.Parameter], rate: float) -> list[Any]:
        keywords = {**self.keywords, "lr": rate}
        if not self.matrices_only:
            try:
                return [self.make(params, **keywords)]
            except ValueError:
                if not 0 < sum(own.ndim == 2 for own in params) < len(params):
                    raise
        matrices = self.make([own for own in params if own.ndim == 2], **keywords)
        self.matrices_only = True
        return [matrices, torch.optim.AdamW([own for own in params if own.ndim != 2])]

    def usual_rate(self) -> float:
        taken = inspect.signature(self.make).parameters.get("lr")
        rate = taken and taken.default
        if self.make is torch.optim.SGD:
            return _USUAL_RATES["momentum" if self.keywords.get("momentum") else "sgd"]
        return float(rate) if isinstance(rate, float | int) and rate > 0 else 1e-3


def torch_entrants(problem: Problem, specs: Any, lr: Any) -> list[Entrant]:
    """A mapping gives each optimizer its label."""
    many = isinstance(specs, Iterable) and not isinstance(specs, str)
    given = specs.values() if isinstance(specs, Mapping) else specs if many else [specs]
    listed = [_spec(own) for own in (USUAL if specs is None else given)]
    entrants = [replace(own, batch_size=None) for own in entrants_for(problem, listed, Shared(lr))]
    for entrant in entrants:
        if entrant.rule.schedule.name != "constant" or entrant.rule.schedule.warmup:
            raise InputError("a PyTorch race runs at constant rates. Leave the schedule out.")
    if isinstance(specs, Mapping):
        return [replace(own, label=str(label)) for own, label in zip(entrants, specs, strict=True)]
    return entrants


def _spec(given: Any) -> Any:
    if isinstance(given, str) and "batch_size" in given:
        raise InputError("the loader sets the batch size, the same for every optimizer.")
    if isinstance(given, str | Rule) or (isinstance(given, type) and issubclass(given, Rule)):
        return given
    if not callable(given):
        raise InputError(
            f"an optimizer is a name, a rule, or a class such as torch.optim.Adam, not {given!r}."
        )
    foreign = Foreign(given)
    foreign.lr = foreign.keywords.get("lr")
    return foreign


def first_rates(entrant: Entrant) -> Sequence[float]:
    rule = entrant.rule
    usual = (
        rule.usual_rate()
        if isinstance(rule, Foreign)
        else _USUAL_RATES.get(rule.name, rule.step_lr)
    )
    return entrant.rates or [float(f"{usual * factor:.2g}") for factor in _GRID]


def optimizers_for(rule: Rule, model: nn.Module, rate: float) -> list[Any]:
    params = [own for own in model.parameters() if own.requires_grad]
    if isinstance(rule, Foreign):
        return rule.build(params, rate)
    return [
        (BoundOptimizer if can_bind(rule, params) else RuleOptimizer)(params, rule.with_rate(rate))
    ]


def needs_closure(optimizer: Any) -> bool:
    taken = inspect.signature(optimizer.step).parameters.get("closure")
    return taken is not None and taken.default is taken.empty


def code_for(rule: Rule, rate: float) -> str:
    if isinstance(rule, Foreign):
        home, name = getattr(rule.make, "__module__", ""), rule.title
        home = "torch.optim" if getattr(torch.optim, name, None) is rule.make else home
        call = name if home == "__main__" else f"{home}.{name}"
        keywords = "".join(f", {k}={own!r}" for k, own in {**rule.keywords, "lr": rate}.items())
        if not rule.matrices_only:
            return f"{call}(model.parameters(){keywords})"
        some = "[p for p in model.parameters() if p.ndim {} 2]".format
        return f"[{call}({some('==')}{keywords}), torch.optim.AdamW({some('!=')})]"
    built_in = type(rule) in RULES.values()
    if built_in and rule.name in _IN_TORCH and not rule.description():
        name, more = _IN_TORCH[rule.name]
        return f"torch.optim.{name}(model.parameters(), lr={rate!r}{more})"
    made = f"{'gradrace.' * built_in}{rule.with_rate(rate)!r}"
    return f"gradrace.torch.RuleOptimizer(model.parameters(), {made})"
