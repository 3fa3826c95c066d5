"""The lists that --tune chooses. Every entrant gets as many runs, whatever settings it has.

It varies up to two decays, such as momentum's, or a rule's other numbers if it has none. With
noisy gradients it also tries a cosine schedule. An entrant with few settings gets finer rates
instead. Later rounds try values half way from the best to its neighbours.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gradrace.base.arrays import Array
from gradrace.base.errors import InputError
from gradrace.base.wording import to_digits
from gradrace.problems.problem import Problem
from gradrace.racing import grid
from gradrace.racing.entrants import Entrant, Setup
from gradrace.racing.records import Record
from gradrace.rules.rule import Rule

# A tuned entrant has up to so many setups, and the second number where runs are cheap.
EFFORT, CHEAP_EFFORT = 4, 8
# The values for a decay such as momentum's, by how many there is room for. The rule's default
# takes the place of the nearest.
_DECAYS = {2: (0.5, 0.9), 4: (0.5, 0.8, 0.9, 0.97), 8: (0.1, 0.3, 0.5, 0.7, 0.8, 0.9, 0.97, 0.99)}
# With room for two values, a default above the first of these is paired with the next lower one.
_LONG_DECAYS = 0.9, 0.99, 0.999
# The multiples of its default that any other setting tries, by how many there is room for.
_FACTORS = {2: (0.3, 1), 4: (0.1, 0.3, 1, 3), 8: (0.1, 0.2, 0.5, 0.7, 1, 2, 5, 10)}
# A setting whose default is no larger than this only guards against a division by 0.
_LARGEST_GUARD = 1e-5
# Each further round has so many runs for each unit of effort, and at least so many for a setup.
_RUNS_IN_A_ROUND, _FEWEST_RATES = 6, 3
# Round by round, most rates lie within these factors of the best.
_WIDTHS = 2.0, 1.4, 1.15
# The outermost reach so many times further, to show which rates work and to get past an edge.
_REACH_BELOW, _REACH_ABOVE = 470, 31
# The higher this power, the fewer rates reach out so.
_REACH_POWER = 5
# Where no value has been tried on one side, a neighbour is taken to lie this far off.
_OPEN_GAP = 2


def tuned(problem: Problem, entrant: Entrant, effort: int) -> Entrant:
    """Returns the entrant with lists that make up to `effort` setups. The user's settings stay."""
    rule = entrant.optimizer
    if not isinstance(rule, Rule):
        return replace(entrant, effort=effort)
    given = {*map(rule.setting_named, entrant.written), *rule.description()}
    room = effort // entrant.setup_count
    if room >= 2 and _is_noisy(problem, entrant) and "schedule" not in given:
        rule, room = rule.with_schedule("constant,cosine"), room // 2
    counts = _value_counts([key for key in _tunable(rule) if key not in given], room)
    for key, count in counts.items():
        values = _values(getattr(rule, key), count)
        rule = rule.with_lists({key: [value for value in values if _allows(rule, key, value)]})
    listed = tuple(key for key in counts if rule.lists.get(key))
    return replace(entrant, optimizer=rule, effort=effort, tuned=listed)


def _is_noisy(problem: Problem, entrant: Entrant) -> bool:
    """Returns whether any of the entrant's gradients are not exact."""
    sizes = entrant.batch_sizes
    return any(size or (problem.batch_rows(size) or 0) < problem.rows for size in sizes)


def _value_counts(keys: Sequence[str], room: int) -> dict[str, int]:
    """Returns how many values each of the first two settings gets, with `room` for setups."""
    if room < 2 or not keys:
        return {}
    power_of_two = 2 ** (room.bit_length() - 1)
    if room < 4 or len(keys) == 1:
        return {keys[0]: power_of_two}
    return {keys[0]: power_of_two // 2, keys[1]: 2}


def untuned(entrant: Entrant, plain: Setup) -> Setup:
    """Returns the tuned entrant's setup that has the settings of this one from a plain race."""
    values = {key: getattr(plain.optimizer, key) for key in entrant.tuned}
    values |= {"schedule": "constant", **plain.values}
    return entrant.setup({key: values[key] for key in entrant.lists})


def denser(entrant: Entrant, rates: Sequence[float]) -> Sequence[float]:
    """Returns the rates with more between them, if the entrant has too few setups for its runs."""
    count = len(rates) * entrant.effort // entrant.setup_count
    if count <= len(rates):
        return rates
    even = np.geomspace(min(rates), max(rates), count)
    nearest = np.abs(np.log(even[:, None] / rates)).argmin(0)
    return sorted([*rates, *grid.rounded(np.delete(even, nearest), rates)])


def refined(
    best: Record, tried: Mapping[Setup, Sequence[float]], extension: int, spent: int
) -> dict[Setup, Sequence[float]]:
    """Returns setups near the entrant's best run, each with rates around that run's.

    The entrant has `spent` so many of the round's runs already.
    """
    setups = _setups_near(best.setup, tried)
    total = max(_RUNS_IN_A_ROUND * best.entrant.effort - spent, _FEWEST_RATES * len(setups))
    more: dict[Setup, Sequence[float]] = {}
    for index, setup in enumerate(setups):
        # The later setups take what is left over from an even division.
        count = (total + index) // len(setups)
        rates = _rates_around(best.rate, count, _WIDTHS[extension])
        more[setup] = grid.rounded(rates, tried.get(setup, ()))
    return more


def _setups_near(best: Setup, tried: Collection[Setup]) -> list[Setup]:
    """Returns the setups that lie half way from the best to a neighbour, in one setting each."""
    entrant, rule = best.entrant, best.rule
    # Two settings give four such setups, which leaves no runs for the best itself.
    setups = [best] if len(entrant.tuned) < 2 else []
    for key in entrant.tuned:
        assert rule
        values = {setup.values[key] for setup in tried}
        for value in _half_way(best.values[key], values, _is_decay(rule.defaults()[key])):
            if _allows(rule, key, value):
                setups.append(entrant.setup({**best.values, key: value}))
    return list(dict.fromkeys(setups or [best]))


def _rates_around(rate: float, count: int, width: float) -> Array:
    """Returns so many rates on both sides of this one, most of them within a factor of `width`."""
    # An even number of places leaves out the rate itself.
    places = np.linspace(-1, 1, count + count % 2)[-count:]
    reach = np.where(places < 0, _REACH_BELOW, _REACH_ABOVE) ** (places**_REACH_POWER)
    return np.asarray(rate * width**places * reach)


def _is_decay(default: Any) -> bool:
    """Returns whether a setting with this default is the decay of a moving average."""
    return bool(0.5 <= default < 1)


def _tunable(rule: Rule) -> list[str]:
    """Returns the names of the rule's decays if it has any, and else of its other numbers."""
    own = {key: value for key, value in rule.defaults().items() if key not in Rule.defaults()}
    numbers = [
        key
        for key, value in own.items()
        if not isinstance(value, bool | str) and value > _LARGEST_GUARD
    ]
    return [key for key in numbers if _is_decay(own[key])] or numbers


def _values(default: float, count: int) -> list[float]:
    """Returns so many values to try for a setting, with its default among them."""
    if not _is_decay(default):
        return [to_digits(default * factor, 3) for factor in _FACTORS[count]]
    if count == 2 and default > _LONG_DECAYS[0]:
        return [max(decay for decay in _LONG_DECAYS if decay < default), default]
    values = list(_DECAYS[count])
    values.remove(min(values, key=lambda decay: abs(math.log((1 - decay) / (1 - default)))))
    return sorted([*values, default])


def _half_way(value: float, tried: set[float], is_decay: bool) -> list[float]:
    """Returns the two values half way to the nearest that were tried, below and above.

    Distances are in log odds for a decay, and otherwise in logarithms.
    """

    def place_of(each: float) -> float:
        return math.log(each / (1 - each) if is_decay else each)

    middle, found = place_of(value), []
    for side in (-1, 1):
        distances = [side * (place_of(other) - middle) for other in tried]
        gap = min((distance for distance in distances if distance > 0), default=_OPEN_GAP)
        size = math.exp(middle + side * gap / 2)
        found.append(_decay_with_odds(size) if is_decay else to_digits(size, 3))
    return found


def _decay_with_odds(odds: float) -> float:
    """Returns the decay, rounded to two digits of its distance from 0 or 1, whichever is nearer."""
    if odds < 1:
        return to_digits(odds / (1 + odds), 2)
    return round(1 - to_digits(1 / (1 + odds), 2), 12)


def _allows(rule: Rule, key: str, value: float) -> bool:
    """Returns whether the rule accepts this value for the setting."""
    try:
        rule.with_lists({key: [value]})
    except InputError:
        return False
    return True
