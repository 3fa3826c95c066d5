"""Grids of learning rates, placed from the problem's scale and the rule's own behaviour."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradrace.base.arrays import Array
from gradrace.problems.problem import Scale
from gradrace.rules.rule import Rule
from gradrace.rules.step import Step
from gradrace.rules.tracing import trace_step
from gradrace.tracing.value import NUMPY_OPS

FIRST_RATES = 16
MORE_RATES = 8
MOST_EXTENSIONS = 3
# Where runs are cheap, every grid grows this often, whether or not its best rate is at an edge.
REFINEMENTS = 2

_QUICK = {"add": operator.add, "subtract": operator.sub, "multiply": operator.mul}
_ROUND = (1, 2, 5)
_PROBE_STEPS = 30
# The highest rate steps this many times further than the problem's safe distance.
_OVERSHOOT = 30.0
_MODERATE = 0.03
_RUNGS = range(-290 * len(_ROUND), 290 * len(_ROUND))


def rate_at(rung: int) -> float:
    decade, place = divmod(min(max(rung, _RUNGS[0]), _RUNGS[-1]), len(_ROUND))
    return float(f"{_ROUND[place]}e{decade}")


def rung_of(rate: float) -> int:
    return round(len(_ROUND) * math.log10(min(max(rate, 1e-280), 1e280)))


def _operate(op: str, *args: float) -> Any:
    """On single numbers, Python's arithmetic is many times as fast as NumPy's."""
    return _QUICK.get(op, NUMPY_OPS[op])(*args)


@np.errstate(all="ignore")
def _stride(step: Step, gradient: float) -> float:
    """A typical step at rate 1 under a steady gradient. It needs no knowledge of the rule."""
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
            inputs |= program.run(inputs, _operate, float)
        carry = update.carry.run(inputs, _operate, float) if update.carry else {}
        inputs |= update.element.run(inputs, _operate, float) | carry
        strides.append(abs(float(inputs["param"])))
    moved = [stride for stride in strides if 0 < stride < math.inf]
    return math.exp(np.log(moved).mean()) if moved else 1.0


def unit_rate(rule: Rule, step: Step, scale: Scale) -> float:
    """The rate at which a step is as long as the problem's safe distance."""
    return (
        rule._default_lr if rule._sizes_itself else scale.distance / _stride(step, scale.gradient)
    )


def first_grid(rule: Rule, step: Step, scale: Scale) -> list[float]:
    top = rung_of(_OVERSHOOT * unit_rate(rule, step, scale))
    return [rate_at(rung) for rung in range(top - FIRST_RATES + 1, top + 1)]


def coarse(rates: Sequence[float]) -> list[float]:
    """Four of a first grid, a decade apart. The rest are tried only beside the best."""
    return list(rates[-4 : -14 : -len(_ROUND)])[::-1]


def beside(rates: Sequence[float], best: float | None) -> list[float]:
    """In a coarse grid: the next decade at an edge, and the rungs that the best still lacks."""
    if best is None:
        return [rate_at(rung_of(min(rates)) - decades * len(_ROUND)) for decades in (1, 2, 3, 4)]
    rungs, middle = set(map(rung_of, rates)), rung_of(best)
    ways = [way for way in (-1, 1) if middle + way not in rungs]
    further = {way: (1, 2) if middle + way * len(_ROUND) in rungs else (1, 3) for way in ways}
    return [
        rate_at(rung)
        for way in ways
        for n in further[way]
        if (rung := middle + way * n) not in rungs
    ]


def moderate_rate(rule: Rule, scale: Scale) -> float:
    """Steps that are short beside the problem's own scale, for a rate that is not tuned."""
    return rate_at(rung_of(_MODERATE * unit_rate(rule, trace_step(rule), scale)))


def at_edge(rates: Sequence[float], best: float | None) -> bool:
    return best is None or best in (min(rates), max(rates))


def more_rates(rates: Sequence[float], best: float | None) -> list[float]:
    """Beyond the edge where the best rate lies, and below all if none survived.

    An entrant whose best lies inside gets as many rates, between the best and its neighbours.
    """
    if best is None or best == min(rates):
        return [rate_at(rung_of(min(rates)) - further) for further in range(1, MORE_RATES + 1)]
    if best == max(rates):
        return [rate_at(rung_of(best) + further) for further in range(1, MORE_RATES + 1)]
    neighbours = max(rate for rate in rates if rate < best), min(r for r in rates if r > best)
    between = [np.geomspace(best, other, MORE_RATES // 2 + 2)[1:-1] for other in neighbours]
    return rounded(np.concatenate(between), rates)


def rounded(rates: Array, tried: Sequence[float] = ()) -> list[float]:
    """To as few digits as keep them apart from each other and from those tried."""
    for digits in range(2, 17):
        short = {float(f"{rate:.{digits}g}") for rate in rates} - set(tried)
        if len(short) == len(rates):
            break
    return sorted(short)
