"""Runs a program on intervals, to bound its results over a box despite rounding.

NaN means that nothing is known, as outside a function's domain or across a pole.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from gradrace.tracing.levels import SUM, is_worthwhile, run_levels
from gradrace.tracing.program import Program
from gradrace.tracing.value import CONDITIONS, NUMPY_OPS

EPS = float(np.finfo(np.float64).eps)
_TINY, _HUGE = 1e-300, 1e308
_MAY_UNDERFLOW = {"multiply", "chain", "divide", "power", "exp"}
_KINKS, _JUMPS = ("abs", "maximum", "minimum"), ("sign", "floor", "ceil")


class Interval(NamedTuple):
    """The numbers from `low` to `high`. Both may be arrays, for many intervals at once."""

    low: Any
    high: Any

    @classmethod
    def around(cls, centre: Any, radius: Any = 0.0) -> Interval:
        return cls(centre - radius, centre + radius)

    @property
    def middle(self) -> Any:
        return (self.low + self.high) / 2

    @property
    def radius(self) -> Any:
        return (self.high - self.low) / 2

    @property
    def magnitude(self) -> Any:
        return np.maximum(np.abs(self.low), np.abs(self.high))


class Enclosure(NamedTuple):
    """Bounds on a program's outputs over a box of inputs."""

    results: dict[str, Interval]
    # Whether no step of the program has a jump in the box, and whether none has a kink either.
    continuous: Any
    smooth: Any


def _hull(*values: Any) -> Interval:
    return Interval(reduce(np.minimum, values), reduce(np.maximum, values))


def _unless(unknown: Any, x: Interval) -> Interval:
    return Interval(np.where(unknown, np.nan, x.low), np.where(unknown, np.nan, x.high))


def _holds_zero(x: Interval) -> Any:
    return (x.low <= 0) & (x.high >= 0)


def _abs(x: Interval) -> Interval:
    return Interval(np.maximum(np.maximum(x.low, -x.high), 0), x.magnitude)


def _multiply(a: Interval, b: Interval) -> Interval:
    if a is b:
        return Interval(*(end * end for end in _abs(a)))
    products = [p * q for p in a for q in b]
    if not np.isnan(products[0] + products[1] + products[2] + products[3]).any():
        return _hull(*products)
    # An infinite end stands for large numbers, whose product with 0 is 0.
    known = _hull(*(np.where(np.isnan(product), 0, product) for product in products))
    return _unless(reduce(np.logical_or, map(np.isnan, (*a, *b))), known)


def _power(base: Interval, exponent: Interval) -> Interval:
    corners = _hull(*(np.power(p, q) for p in base for q in exponent))
    crosses = _holds_zero(base)
    low = np.where(crosses & (exponent.low > 0), np.minimum(corners.low, 0), corners.low)
    varies = exponent.low != exponent.high
    unknown = (crosses & (exponent.low < 0)) | ((base.low < 0) & varies)
    return _unless(unknown, Interval(low, corners.high))


def _passes(x: Interval, offset: float, period: float) -> Any:
    """Returns whether x may hold `offset` plus a multiple of the period."""
    slack = 8 * EPS * (x.magnitude + 1)
    return np.floor((x.high + slack - offset) / period) >= (x.low - slack - offset) / period


def _wave(function: Any, peak: float, x: Interval) -> Interval:
    ends = _hull(function(x.low), function(x.high))
    return Interval(
        np.where(_passes(x, peak + math.pi, math.tau), -1.0, ends.low),
        np.where(_passes(x, peak, math.tau), 1.0, ends.high),
    )


def _monotone(op: str, *args: Interval) -> Interval:
    return _hull(*(NUMPY_OPS[op](*ends) for ends in zip(*args, strict=True)))


def _truth(sure: Any, impossible: Any) -> Interval:
    return Interval(1.0 * sure, 1.0 - impossible)


def _equal(a: Interval, b: Interval) -> Interval:
    return _truth((a.low == b.high) & (a.high == b.low), (a.high < b.low) | (b.high < a.low))


def _where(condition: Interval, a: Interval, b: Interval) -> Interval:
    return Interval(
        *(
            np.where(condition.low > 0, p, np.where(condition.high > 0, either, q))
            for p, q, either in zip(a, b, _hull(*a, *b), strict=True)
        )
    )


# The operations that are not listed rise, or fall, in all their arguments together.
_OPERATIONS: dict[str, Callable[..., Interval]] = {
    "add": lambda a, b: Interval(a.low + b.low, a.high + b.high),
    "subtract": lambda a, b: Interval(a.low - b.high, a.high - b.low),
    "multiply": _multiply,
    "chain": _multiply,
    "divide": lambda a, b: _unless(_holds_zero(b), _multiply(a, Interval(1 / b.high, 1 / b.low))),
    "power": _power,
    "abs": _abs,
    "cosh": lambda x: _monotone("cosh", _abs(x)),
    "sin": partial(_wave, np.sin, math.pi / 2),
    "cos": partial(_wave, np.cos, 0.0),
    "tan": lambda x: _unless(_passes(x, math.pi / 2, math.pi), _monotone("tan", x)),
    "arctan2": lambda y, x: _unless(
        _holds_zero(y) & (x.low <= 0), _hull(*(np.arctan2(p, q) for p in y for q in x))
    ),
    "less": lambda a, b: _truth(a.high < b.low, a.low >= b.high),
    "less_equal": lambda a, b: _truth(a.high <= b.low, a.low > b.high),
    "equal": _equal,
    "not_equal": lambda a, b: Interval(*(1 - end for end in reversed(_equal(a, b)))),
    "and": partial(_monotone, "minimum"),
    "or": partial(_monotone, "maximum"),
    "not": lambda x: Interval(1 - x.high, 1 - x.low),
    "where": _where,
}
_EXACT = {*_KINKS, *_JUMPS, "negative", "where", *CONDITIONS}
_WELL_ROUNDED = {"add", "subtract", "multiply", "chain"}


def operate(op: str, *args: Interval) -> Interval:
    """Returns bounds on an operation's result.

    They are widened by more than its rounding error, in a way that keeps each end's sign.
    """
    low, high = _OPERATIONS[op](*args) if op in _OPERATIONS else _monotone(op, *args)
    if op in _EXACT:
        return Interval(low, high)
    error = (2 if op in _WELL_ROUNDED else 8) * EPS
    low, high = low * (1 - np.copysign(error, low)), high * (1 + np.copysign(error, high))
    # Overflow gives infinity for a number that is only large.
    result = Interval(np.minimum(low, _HUGE), np.maximum(high, -_HUGE))
    return _with_underflow(result, op, args) if op in _MAY_UNDERFLOW else result


def _with_underflow(result: Interval, op: str, args: tuple[Interval, ...]) -> Interval:
    """Returns the result, widened where it underflowed, since a later step may magnify that."""
    if not (lost := result.magnitude < _TINY).any():
        return result
    for factor in () if op == "exp" else args:
        lost = lost & (factor.magnitude > 0)
    never_negative = op == "exp" or (op == "multiply" and args[0] is args[1])
    low = np.where(lost, 0.0 if never_negative else -_TINY, result.low)
    return Interval(low, np.where(lost, _TINY, result.high))


def _total(terms: Any, signs: Any) -> Any:
    """Returns bounds on a chain of additions, widened by more than all its roundings."""
    sums = np.where(signs > 0, terms, -terms[..., ::-1]).cumsum(axis=0)
    errors = 2 * EPS * np.abs(np.where(np.isfinite(sums), sums, 0)[1:]).sum(axis=0)
    ends = sums[-1] + errors * [-1, 1]
    return np.clip(ends, [-np.inf, -_HUGE], [_HUGE, np.inf])


def exactly(number: float) -> Interval:
    return Interval(np.float64(number), np.float64(number))


def enclose(program: Program, inputs: Mapping[str, Interval]) -> Enclosure:
    """Returns bounds on the program's outputs, for inputs within these intervals.

    `where` is taken to join its branches smoothly, as in the functions that formulas use. A
    user's condition holds a `sign`, which shows where it may jump.
    """
    kinked: Any = np.False_
    jumps: Any = np.False_

    def watched(op: str, *args: Interval) -> Interval:
        nonlocal kinked, jumps
        result = operate(op, *args)
        if op in _JUMPS:
            jumps = jumps | (result.low != result.high)
        elif op in _KINKS:
            kinked = kinked | _holds_zero(args[0] if op == "abs" else operate("subtract", *args))
        return result

    def stacked(op: str, *args: Any) -> Any:
        """The last axis holds the low and the high end."""
        nonlocal kinked, jumps
        if op == SUM:
            return _total(*args)
        before, kinked, jumps = (kinked, jumps), np.False_, np.False_
        ends = {id(arg): Interval(arg[..., 0], arg[..., 1]) for arg in args}
        result = np.stack(watched(op, *(ends[id(arg)] for arg in args)), axis=-1)
        kinked, jumps = (
            old | np.atleast_1d(new).any(axis=0)
            for old, new in zip(before, (kinked, jumps), strict=True)
        )
        return result

    shape = np.broadcast_shapes(*{np.shape(end) for one in inputs.values() for end in one})
    with np.errstate(all="ignore"):
        if is_worthwhile(program, (*shape, 2)):
            given = {
                name: np.stack(np.broadcast_arrays(*inputs[name]), -1) for name in program.inputs
            }
            found = run_levels(program, given, (*shape, 2), stacked)
            results = {
                name: Interval(one[..., 0], one[..., 1])
                for (name, _), one in zip(program.outputs, found, strict=True)
            }
        else:
            results = program.run(inputs, watched, exactly)
    return Enclosure(results, ~jumps, ~(jumps | kinked))
