"""Grids of learning rates, placed from the problem's scale and the rule's own behaviour.

All entrants have the same length, start, shuffles and noise, and each grid grows by its own runs
alone. So an entrant's line in the table does not depend on who else entered. The exception is a
race too large to keep every run's full history, whose steps are counted more coarsely.
"""

import math
from collections.abc import Sequence

import numpy as np

from gradrace.base.arrays import Array
from gradrace.base.wording import to_digits
from gradrace.problems.problem import Scale
from gradrace.rules.classic import GD, Momentum
from gradrace.rules.rule import Rule
from gradrace.rules.step import Step
from gradrace.rules.tracing import trace_step

# A grid begins with so many rates, and grows by so many at a time, at most so often.
FIRST_RATES = 16
MORE_RATES = 8
MOST_EXTENSIONS = 3
# Where runs are cheap, every grid grows this often, whether or not its best rate is at an edge.
REFINEMENTS = 2

# Rates lie on a ladder with these rungs in each decade. Rung 0 is the rate 1.
_MANTISSAS = (1, 2, 5)
_DECADE = len(_MANTISSAS)
# The ladder ends before a float does.
_HIGHEST_RUNG, _LOWEST_RUNG = 290 * _DECADE - 1, -290 * _DECADE
# A rule's typical step is measured over so many steps.
_PROBE_STEPS = 30
# The highest rate steps this many times further than the problem's safe distance.
_OVERSHOOT = 30.0
# A rate that is not tuned steps this share of that distance.
_MODERATE = 0.03
# A coarse grid has so many rates.
_COARSE_RATES = 4


def rate_at(rung: int) -> float:
    """Returns the rate on this rung of the ladder 1, 2, 5, 10 and so on."""
    decade, place = divmod(min(max(rung, _LOWEST_RUNG), _HIGHEST_RUNG), _DECADE)
    return float(f"{_MANTISSAS[place]}e{decade}")


def rung_of(rate: float) -> int:
    """Returns the rung of the ladder that is nearest to this rate."""
    return round(_DECADE * math.log10(min(max(rate, 1e-280), 1e280)))


@np.errstate(all="ignore")
def _stride(step: Step, gradient: float) -> float:
    """Returns the length of a typical step at rate 1, by running the rule on a steady gradient."""
    inputs = {
        **step.constants(np.float64, _PROBE_STEPS),
        **{f"state.{name}": start for name, start in {**step.state, **step.carry}.items()},
        **{"param": 0.0, "grad": gradient, "grad_scale": 1.0, "lr": 1.0, "stops": 0.0},
    }
    strides, update = [], step.update
    for t in range(1, _PROBE_STEPS + 1):
        inputs |= {"param": 0.0, "t": float(t)}
        # In one parameter alone, a reduction is its argument.
        for program in (update.clock, *update.passes):
            inputs |= program.run_numbers(inputs)
        carry = update.carry.run_numbers(inputs) if update.carry else {}
        inputs |= update.element.run_numbers(inputs) | carry
        strides.append(abs(float(inputs["param"])))
    moved = [stride for stride in strides if 0 < stride < math.inf]
    return math.exp(np.log(moved).mean()) if moved else 1.0


def unit_rate(rule: Rule, step: Step, scale: Scale) -> float:
    """Returns the rate at which a step is as long as the problem's safe distance."""
    if rule._sizes_itself:
        return rule._default_lr
    return scale.distance / _stride(step, scale.gradient)


def first_grid(rule: Rule, step: Step, scale: Scale) -> list[float]:
    """Returns the rates that a race begins with, rising to one that is surely too high."""
    top = rung_of(_OVERSHOOT * unit_rate(rule, step, scale))
    return [rate_at(rung) for rung in range(top - FIRST_RATES + 1, top + 1)]


def coarse(rates: Sequence[float]) -> list[float]:
    """Returns a few rates of a first grid, a decade apart, from a decade below its top."""
    return [rates[-1 - decades * _DECADE] for decades in range(_COARSE_RATES, 0, -1)]


def beside(rates: Sequence[float], best: float | None) -> list[float]:
    """Returns the next rates for a coarse grid, on each side where the best has no neighbour.

    They fill the decade on that side, or at an edge reach the next one. If no run survived, they
    are a new coarse grid below.
    """
    rungs = set(map(rung_of, rates))
    if best is None:
        return [rate_at(min(rungs) - decades * _DECADE) for decades in range(1, _COARSE_RATES + 1)]
    middle, more = rung_of(best), []
    for side in (-1, 1):
        if middle + side not in rungs:
            is_at_edge = middle + side * _DECADE not in rungs
            more += [middle + side, middle + side * (_DECADE if is_at_edge else 2)]
    return [rate_at(rung) for rung in more if rung not in rungs]


def moderate_rate(rule: Rule, scale: Scale) -> float:
    """Returns a rate whose steps are short beside the problem's own scale.

    Momentum gets plain descent's rate, since a lower one would cancel the speed that it builds up.
    """
    if isinstance(rule, Momentum):
        schedule, rule = rule.schedule, GD()
        rule.schedule = schedule
    return rate_at(rung_of(_MODERATE * unit_rate(rule, trace_step(rule), scale)))


def at_edge(rates: Sequence[float], best: float | None) -> bool:
    """Returns whether the best rate may lie outside the grid. `best` is None if all diverged."""
    return best is None or best in (min(rates), max(rates))


def more_rates(rates: Sequence[float], best: float | None) -> list[float]:
    """Returns rates beyond the edge where the best lies, or below all if no run survived.

    Where the best lies inside, they lie between it and its neighbours.
    """
    if best is None or best == min(rates):
        return [rate_at(rung_of(min(rates)) - further) for further in range(1, MORE_RATES + 1)]
    if best == max(rates):
        return [rate_at(rung_of(best) + further) for further in range(1, MORE_RATES + 1)]
    below = max(rate for rate in rates if rate < best)
    above = min(rate for rate in rates if rate > best)
    between = [np.geomspace(best, other, MORE_RATES // 2 + 2)[1:-1] for other in (below, above)]
    return rounded(np.concatenate(between), rates)


def rounded(rates: Array, tried: Sequence[float] = ()) -> list[float]:
    """Returns the rates with as few digits as keep them apart, also from those `tried`."""
    for digits in range(2, 17):
        short = {to_digits(rate, digits) for rate in rates} - set(tried)
        if len(short) == len(rates):
            break
    return sorted(short)
