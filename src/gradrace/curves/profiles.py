"""Intervals from the profile of the residual sum, which need no curve that is linear near its fit.

A quantity is held at a value while all parameters are fitted again. Its interval ends where the
residual sum has risen by a given amount. Distances are roots of such rises, as shares of that
amount's root, so they grow about evenly and reach 1 at an end.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gradrace.base.arrays import Array
from gradrace.curves.least_squares import Curve, Sample, with_box
from gradrace.curves.levenberg_marquardt import CurveFits, descend
from gradrace.tracing.functions import where
from gradrace.tracing.program import Program
from gradrace.tracing.value import Value, variable

# Takes a value and some starts, and returns the fits that hold the quantity at that value.
Holder = Callable[[float, Array], CurveFits]

_MOST_FITS, _STEPS_OF_A_FIT = 80, 200
# An end is found once its distance is within this of 1, or its bracket is this share of its step.
_CLOSE, _NARROW = 1e-5, 1e-7
# Each step goes at most so many times as far from the best value as the one before.
_MOST_GROWTH = 4.0
# A profile that stays low for so many of its first steps has no end on that side.
_FARTHEST = 1e9
# A derived quantity is held by a further row, whose error is this share of its own.
_HOLDING_ERROR = 3e-3


class _Stop(NamedTuple):
    """A place on a profile: how far the value lies from the best one, and the fit there."""

    step: float
    distance: float
    point: Array


@dataclass(frozen=True)
class Profiles:
    """A best fit, and the rise of its residual sum at which intervals end."""

    curve: Curve
    rows: Sample
    point: Array
    rise: float

    def of_parameter(self, place: int, first_step: float) -> list[float]:
        """Returns a parameter's interval. An end that the data leave open is infinite."""

        def hold(value: float, starts: Array) -> CurveFits:
            low, high = np.array(self.curve.box)
            low[place] = high[place] = value
            return _refit(with_box(self.curve, low, high), self.rows, starts.clip(low, high))

        limits = [float(end[place]) for end in self.curve.box]
        return self._interval(hold, float(self.point[place]), first_step, limits)

    def of_quantity(self, quantity: Value, value: float, first_step: float) -> list[float]:
        """Returns the interval of a function of the parameters p0, p1, ... with this best value."""
        curve, rows = self.curve, self.rows
        # A further column flags a further row, on which the formula is the quantity.
        model = where(variable(f"x{curve.width}") > 0.5, quantity, curve.value)
        holding = Curve(Program.record({"0": model}), curve.size, curve.width + 1, curve.box)
        flags = np.append(np.zeros(len(rows)), 1)
        columns = np.vstack([np.column_stack([rows.columns, rows.columns[:, 0]]), flags])
        weights = np.append(rows.row_weights, self.rise / (_HOLDING_ERROR * first_step) ** 2)

        def hold(value: float, starts: Array) -> CurveFits:
            return _refit(holding, Sample(columns, np.append(rows.targets, value), weights), starts)

        return self._interval(hold, value, first_step, [-math.inf, math.inf])

    def _interval(self, hold: Holder, best: float, step: float, limits: list[float]) -> list[float]:
        lowest = self.curve.misfit(self.point, self.rows)
        return [
            _Walk(hold, best, sign * step, lowest, self.rise).end(self.point, limit)
            for sign, limit in zip((-1, 1), limits, strict=True)
        ]


def _refit(curve: Curve, rows: Sample, starts: Array) -> CurveFits:
    return descend(curve, rows, starts, _STEPS_OF_A_FIT, 1e-10).best(1)


@dataclass(frozen=True)
class _Walk:
    """Follows a profile to one side. Its steps are multiples of `unit`, from the `best` value."""

    hold: Holder
    best: float
    unit: float
    lowest: float
    rise: float

    def end(self, point: Array, limit: float) -> float:
        """Returns where the profile has risen enough, or else the limit."""
        longest = min((limit - self.best) / self.unit, _FARTHEST)
        before = inside = _Stop(0.0, 0.0, point)
        outside, step = None, 0.5
        for _ in range(_MOST_FITS):
            if inside.step >= longest:
                return limit
            stop = self._stop(min(step, longest), inside, before)
            if abs(stop.distance - 1) < _CLOSE:
                return self.best + stop.step * self.unit
            if stop.distance < 1:
                before, inside = inside, stop
                # A long step may have lost the valley, which short ones have now followed.
                outside = None if outside and stop.step >= outside.step else outside
            elif outside and stop.step == outside.step:
                break
            else:
                outside = stop
            step = _next_step(before, inside, outside)
        return self.best + inside.step * self.unit if outside else limit

    def _stop(self, step: float, inside: _Stop, before: _Stop) -> _Stop:
        """Fits from the last fit inside the interval, and from where the last two lead."""
        ahead = (step - inside.step) / (inside.step - before.step or math.inf)
        starts = np.array([inside.point, inside.point + ahead * (inside.point - before.point)])
        fits = self.hold(self.best + step * self.unit, starts)
        if not len(fits.points):
            return _Stop(step, math.inf, inside.point)
        rise = max(float(fits.misfits[0]) - self.lowest, 0)
        return _Stop(step, math.sqrt(rise / self.rise), fits.points[0])


def _next_step(before: _Stop, inside: _Stop, outside: _Stop | None) -> float:
    """Returns where the last two stops inside point to, if that is safe."""
    gain = inside.distance - before.distance
    secant = math.inf
    if gain > 0:
        secant = inside.step + (1 - inside.distance) * (inside.step - before.step) / gain
    if outside is None:
        return min(secant, _MOST_GROWTH * inside.step)
    if (width := outside.step - inside.step) < _NARROW * outside.step:
        return outside.step
    if secant < outside.step:
        return secant
    share = (1 - inside.distance) / (outside.distance - inside.distance)
    return inside.step + width * (share if share > 0.05 else 0.5)
