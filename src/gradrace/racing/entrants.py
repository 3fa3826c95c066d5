"""The optimizers that enter a race, from the ways in which users name them."""

import copy
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from gradrace.base.checks import parse_spec, to_whole_number
from gradrace.base.errors import InputError
from gradrace.engine.solvers import MOST_NEWTON_PARAMETERS
from gradrace.problems.problem import Problem
from gradrace.rules.catalog import DEFAULT_RULES, RULES, find_rule
from gradrace.rules.classic import GD, MBGD, SGD
from gradrace.rules.rule import Rule, checked_rate
from gradrace.rules.yardsticks import YARDSTICKS, Newton

OptimizerSpec: TypeAlias = str | Rule | type[Rule]

_USUAL_BATCH = 32


@dataclass(frozen=True, eq=False)
class Entrant:
    label: str
    rule: Rule
    # None for exact gradients.
    batch_size: int | None
    # None where the race places a grid.
    rates: tuple[float, ...] | None


@dataclass(frozen=True)
class Shared:
    """The race's own options, which an entrant's keys override."""

    lr: Any = None
    batch_size: Any = None
    schedule: str | None = None


def entrants_for(
    problem: Problem, specs: OptimizerSpec | Iterable[OptimizerSpec] | None, shared: Shared
) -> list[Entrant]:
    if specs is None:
        listed: list[Any] = _suited(problem, DEFAULT_RULES)
    else:
        listed = (
            list(specs) if isinstance(specs, Iterable) and not isinstance(specs, str) else [specs]
        )
    if not listed:
        raise InputError("the list of optimizers is empty.")
    expanded = [each for spec in listed for each in _expand(problem, spec)]
    entrants = [_entrant(problem, spec, shared) for spec in expanded]
    seen: Counter[str] = Counter()
    for place, entrant in enumerate(entrants):
        seen[entrant.label] += 1
        if seen[entrant.label] > 1:
            entrants[place] = replace(entrant, label=f"{entrant.label} #{seen[entrant.label]}")
    return entrants


def _suited(problem: Problem, rules: Iterable[type[Rule]]) -> list[str]:
    """Without rows there are no mini-batches, and without noise sgd would only repeat gd."""
    alike = () if problem.rows else (MBGD,) if problem.is_stochastic(1) else (MBGD, SGD)
    return [rule.name for rule in rules if rule not in alike]


def _expand(problem: Problem, spec: Any) -> Sequence[Any]:
    if not isinstance(spec, str):
        return [spec]
    name, colon, keys = spec.partition(":")
    if name.strip().lower() == "all":
        return [f"{each}{colon}{keys}" for each in _suited(problem, RULES.values())]
    if "," in name:
        raise InputError(f"name one optimizer at a time, not {name!r}: repeat --optimizer.")
    return [spec]


def _entrant(problem: Problem, spec: Any, shared: Shared) -> Entrant:
    keys: dict[str, Any] = {}
    if isinstance(spec, str):
        name, keys = parse_spec(spec)
        spec = find_rule(name, RULES | YARDSTICKS)
    shown = dict(keys)
    label, lr, batch_size = (keys.pop(key, None) for key in ("label", "lr", "batch_size"))
    if spec in YARDSTICKS.values():
        return _yardstick(problem, spec(**keys), shown, shared.lr)
    if isinstance(spec, type) and issubclass(spec, Rule):
        if shared.schedule is not None:
            keys.setdefault("schedule", shared.schedule)
        rule = spec(**keys)
    elif isinstance(spec, Rule):
        rule, shown = copy.copy(spec), spec.description()
        if shared.schedule is not None and "schedule" not in shown:
            rule = rule.with_schedule(shared.schedule)
    else:
        raise InputError(f"an optimizer is a name or a gradrace.Rule, not {spec!r}.")
    lr = next((given for given in (lr, rule.lr, shared.lr) if given is not None), None)
    return Entrant(
        label or spec_text(rule, shown),
        rule,
        _batch_size(problem, rule, batch_size, shared.batch_size),
        None if lr is None else _rates(lr),
    )


def spec_text(rule: Rule, keys: dict[str, Any]) -> str:
    return ":".join([rule.name, *(f"{key}={value}" for key, value in keys.items())])


def _yardstick(problem: Problem, rule: Rule, keys: dict[str, Any], shared_lr: Any) -> Entrant:
    has_rate = isinstance(rule, Newton)
    for key in sorted(keys.keys() - ({"label", "lr"} if has_rate else {"label"})):
        raise InputError(f"{rule.name} has no setting {key!r}.")
    if problem.is_network:
        raise InputError(f"{rule.name} is not for networks. Name an optimizer such as adam.")
    if problem.stops_at_zero() is not None:
        raise InputError(f"{rule.name} needs a smooth loss, and cannot take --l1.")
    if has_rate and len(problem.start) > MOST_NEWTON_PARAMETERS:
        raise InputError(f"newton takes at most {MOST_NEWTON_PARAMETERS:,} parameters. Use lbfgs.")
    lr = keys.get("lr", shared_lr) if has_rate else None
    label = keys.get("label") or spec_text(rule, keys)
    return Entrant(label, rule, None, _rates(1 if lr is None else lr))


def _rates(given: Any) -> tuple[float, ...]:
    if isinstance(given, str):
        given = given.split(",")
    listed = given.tolist() if hasattr(given, "tolist") else given
    rates = tuple(
        own if type(own) is float and 0 < own < math.inf else checked_rate(own)
        for own in (listed if isinstance(listed, Iterable) else [listed])
    )
    if not rates:
        raise InputError("the list of learning rates is empty.")
    return rates


def _batch_size(problem: Problem, rule: Rule, own: Any, shared: Any) -> int | None:
    given = shared if own is None else own
    if given is not None and not problem.rows:
        raise InputError("a formula has no rows to batch. For a noisy gradient, use --noise.")
    if given is None:
        # A quarter of a tiny table, so that mbgd still differs from both gd and sgd.
        size: int | None = min(_USUAL_BATCH, max(problem.rows // 4, 2))
    else:
        size = None if str(given).lower() == "full" else to_whole_number("the batch size", given)
    if type(rule) in (GD, SGD):
        if own is not None:
            raise InputError(f"{rule.name} has a fixed batch. Use mbgd:batch_size={own}.")
        size = 1 if type(rule) is SGD else None
    return size if problem.is_stochastic(size) else None
