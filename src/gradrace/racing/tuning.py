"""The lists that --tune chooses. Every entrant gets as many runs, whatever settings it has."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gradrace.base.errors import InputError
from gradrace.problems.problem import Problem
from gradrace.racing import grid
from gradrace.racing.entrants import Entrant, Setup
from gradrace.racing.records import Record
from gradrace.rules.rule import Rule

# By how many values there is room for: those for a decay such as momentum's, and the factors for
# any other setting. A decay's default takes the place of the nearest.
_DECAYS = {2: (0.5, 0.9), 4: (0.5, 0.8, 0.9, 0.97), 8: (0.1, 0.3, 0.5, 0.7, 0.8, 0.9, 0.97, 0.99)}
_LONG_DECAYS = 0.9, 0.99, 0.999
_FACTORS = {2: (0.3, 1), 4: (0.1, 0.3, 1, 3), 8: (0.1, 0.2, 0.5, 0.7, 1, 2, 5, 10)}
# In each further round, for each unit of effort. Up to four setups share them evenly.
_RUNS_IN_A_ROUND = 6
# Most of a round's rates lie within these factors of the best. A few reach as far as the other two,
# to show which rates work and to get past an edge.
_WIDTHS, _BELOW, _ABOVE = (2.0, 1.4, 1.15), 470, 31


def tuned(problem: Problem, entrant: Entrant, effort: int) -> Entrant:
    """With up to `effort` setups, which is 4 or 8. What the user has set stays as it is."""
    if not isinstance(rule := entrant.optimizer, Rule):
        return replace(entrant, effort=effort)
    fixed, room = {*entrant.written, *rule.description()}, effort // entrant.setup_count
    sizes = entrant.batch_sizes
    is_noisy = any(size or (problem.batch_rows(size) or 0) < problem.rows for size in sizes)
    if room >= 2 and is_noisy and "schedule" not in fixed:
        rule, room = rule.with_schedule("constant,cosine"), room // 2
    keys = [key for key in _tunable(rule) if key not in fixed][: int(math.log2(room or 1))][:2]
    for key in keys:
        share = 2 if key != keys[0] else (1 << room.bit_length() - 1) // len(keys)
        values = _values(getattr(rule, key), share)
        rule = rule.with_lists({key: [each for each in values if _allows(rule, key, each)]})
    return replace(entrant, optimizer=rule, effort=effort, tuned=(*filter(rule.lists.get, keys),))


def untuned(entrant: Entrant, plain: Setup) -> Setup:
    """The tuned entrant's setup that a plain race has too."""
    usual = {key: getattr(plain.optimizer, key) for key in entrant.tuned} | {"schedule": "constant"}
    return entrant.setup({key: (usual | dict(plain.values))[key] for key in entrant.lists})


def denser(entrant: Entrant, rates: Sequence[float]) -> Sequence[float]:
    """An entrant with fewer setups gets more rates between the same ones."""
    if (count := len(rates) * entrant.effort // entrant.setup_count) <= len(rates):
        return rates
    even = np.geomspace(min(rates), max(rates), count)
    nearest = np.abs(np.log(even[:, None] / rates)).argmin(0)
    return sorted([*rates, *grid.rounded(np.delete(even, nearest), rates)])


def refined(
    best: Record, tried: Mapping[Setup, Sequence[float]], extension: int, spent: int
) -> dict[Setup, Sequence[float]]:
    """Settings half way to the neighbours of the best, each at rates around the best.

    The entrant has `spent` so many of the round's runs already.
    """
    entrant, values, rule = best.entrant, best.setup.values, best.setup.rule
    setups = [best.setup] if len(entrant.tuned) < 2 else []
    for key in entrant.tuned:
        assert rule
        others = {setup.values[key] for setup in tried}
        for value in _beside(values[key], others, _is_decay(rule.defaults()[key])):
            setups += [entrant.setup({**values, key: value})] * _allows(rule, key, value)
    setups, width, more = list(dict.fromkeys(setups or [best.setup])), _WIDTHS[extension], {}
    count = max(_RUNS_IN_A_ROUND * entrant.effort - spent, 3 * len(setups))
    for at, setup in enumerate(setups):
        # An even number of places leaves out the best rate itself.
        share = (count + at) // len(setups)
        places = np.linspace(-1, 1, share + share % 2)[-share:]
        spread = best.rate * width**places * np.where(places < 0, _BELOW, _ABOVE) ** places**5
        more[setup] = grid.rounded(spread, tried.get(setup, ()))
    return dict(more)


def _is_decay(default: Any) -> bool:
    return bool(0.5 <= default < 1)


def _tunable(rule: Rule) -> list[str]:
    """Decays if it has any, and else its other numbers, apart from guards against 0."""
    defaults = {
        key: value
        for key, value in rule.defaults().items()
        if key not in Rule.defaults() and not isinstance(value, bool | str) and value > 1e-5
    }
    return [key for key in defaults if _is_decay(defaults[key])] or list(defaults)


def _values(default: float, count: int) -> list[float]:
    if not _is_decay(default):
        return [float(f"{default * factor:.3g}") for factor in _FACTORS[count]]
    values = list(_DECAYS[count])
    if count == 2 and default > _LONG_DECAYS[0]:
        return [max(each for each in _LONG_DECAYS if each < default), default]
    values.remove(min(values, key=lambda each: abs(math.log((1 - each) / (1 - default)))))
    return sorted([*values, default])


def _beside(value: float, tried: set[float], is_decay: bool) -> list[float]:
    """On a scale of odds for a decay, and otherwise of logarithms."""

    def stretched(each: float) -> float:
        return math.log(each / (1 - each) if is_decay else each)

    middle, places, found = stretched(value), list(map(stretched, tried)), []
    for side in (-1, 1):
        gap = min((side * (at - middle) for at in places if side * (at - middle) > 0), default=2)
        size = math.exp(middle + side * gap / 2)
        if not is_decay:
            found.append(float(f"{size:.3g}"))
        elif size < 1:
            found.append(float(f"{size / (1 + size):.2g}"))
        else:
            found.append(round(1 - float(f"{1 / (1 + size):.2g}"), 12))
    return found


def _allows(rule: Rule, key: str, value: float) -> bool:
    try:
        rule.with_lists({key: [value]})
    except InputError:
        return False
    return True
