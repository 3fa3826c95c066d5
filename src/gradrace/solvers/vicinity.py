"""A Python function around one point, measured in each variable's own scale."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gradrace.base.arrays import Array
from gradrace.problems.python_function import PythonFunction
from gradrace.tracing.intervals import EPS

# The step for a second difference, as a share of the variable's size.
CURVATURE_STEP = 3e-5
# A change in the value counts once it is this many roundings.
_ROUNDINGS = 100
# A variable's size, for finite differences, is at least this share of its length.
_LEAST_SIZE = 0.01
# So many random directions into a corner are probed.
_MIXED_PROBES = 2
# Without a slope, the function rises four times as far at twice the distance, and with one only
# twice. This ratio tells the two apart.
_RISE_WITH_A_SLOPE = 2.5
# Lengths are measured with steps of this share, which up to so many tries correct by that factor.
_MEASURING_STEP, _MEASURING_TRIES, _STEP_CORRECTION = 1e-3, 3, 1e4


class Bottom(NamedTuple):
    """A checked minimum."""

    point: Array
    # How far the true minimum may lie from the point in each variable, and how far is allowed.
    reach: Array
    tolerance: Array


class Vicinity:
    """The lowest point so far, and the lengths over which the function changes there."""

    def __init__(
        self,
        function: PythonFunction,
        share: float,
        point: Array | None = None,
        most_steps: float = math.inf,
        visit: Callable[[Array], None] | None = None,
    ) -> None:
        """`share` is the relative tolerance. `visit` gets the point after each step."""
        self.function, self.share = function, share
        self.point, self.value = function.start, function.start_loss
        if point is not None:
            self.point, self.value = point, function.value_at(point)
        self.steps, self.most_steps, self._visit = 0, most_steps, visit
        # A first guess, which `measure_lengths` improves.
        self.lengths = np.where(function.start, np.abs(function.start), 1.0)

    @property
    def can_move(self) -> bool:
        return self.steps < self.most_steps

    @property
    def rounding(self) -> float:
        """The smallest change in the value that is clearly more than rounding."""
        return _ROUNDINGS * EPS * abs(self.value)

    @property
    def descent(self) -> float:
        """The fall from the start, capped at 1: a very high start says nothing of the bottom."""
        return min(abs(self.function.start_loss - self.value), 1.0)

    def move_to(self, point: Array, value: float) -> None:
        self.point, self.value, self.steps = point, value, self.steps + 1
        if self._visit:
            self._visit(point.copy())

    def values(self, moves: Array) -> Array:
        """Returns the function after each move, which is a column of `moves`."""
        return self.function.evaluate(self.point[:, None] + moves)

    def rises(self, moves: Array) -> Array:
        """Returns how much higher than here the function is after each move."""
        return self.values(moves) - self.value

    def step_sizes(self, share: float, point: Array | None = None) -> Array:
        """Returns steps for finite differences, as that share of each variable's size."""
        point = self.point if point is None else point
        sizes = np.fmax(np.abs(point), np.abs(self.function.start))
        sizes = sizes.clip(_LEAST_SIZE * self.lengths, self.lengths)
        return np.asarray(np.fmax(share * sizes, 1e3 * EPS * np.abs(point)))

    def tolerance(self, units: Array | float = 1.0) -> Array:
        """Returns how near the minimum each variable must be.

        It is a share of the variable's size, which is at least `units`. It is finer where both
        the variable's way from the start and its length are shorter than that.
        """
        way = np.fmax(np.abs(self.point - self.function.start), self.lengths)
        sizes = np.fmin(np.fmax(np.abs(self.point), units), way)
        return np.asarray(self.share * sizes + 64 * EPS * np.abs(self.point))

    def curved_tolerance(self) -> Array:
        """Returns the tolerance for a bottom whose curvature has given the lengths.

        A variable that ends near 0 keeps a large unit, if its start and its length both show one.
        """
        without_constant = np.sqrt(self.descent / (self.descent + abs(self.value) + 1e-300))
        units = np.fmin(np.abs(self.function.start), self.lengths * without_constant)
        return self.tolerance(np.fmax(units, 1.0))

    def inward(self, steps: Array) -> Array:
        """Returns the steps, each turned to where the bounds leave room for two."""
        if not (box := self.function.box):
            return steps
        above, below = box.high - self.point, self.point - box.low
        signs = np.where(above >= np.fmin(2 * steps, below), 1, -1)
        return np.asarray(signs * np.fmin(steps, np.fmax(above, below) / 2.5))

    def on_bound(self) -> Array:
        """Flags the variables that lie on a bound."""
        if not (box := self.function.box):
            return np.zeros(len(self.point), bool)
        return np.asarray((self.point == box.low) | (self.point == box.high))

    def held(self) -> Array:
        """Flags the variables that cannot move, or from whose bound the function slopes upwards."""
        held = self.on_bound()
        steps = self.inward(self.step_sizes(CURVATURE_STEP / 100))
        tried = held & (steps != 0)
        moves = np.diag(steps)[:, tried]
        near, far = self.rises(moves), self.rises(2 * moves)
        held[tried] = (near > self.rounding) & (far < _RISE_WITH_A_SLOPE * near)
        if held[tried].sum() > 1:
            # In a corner, the function may rise along each edge and still fall between them.
            weights = np.random.default_rng(0).uniform(size=(len(near), _MIXED_PROBES))
            weights = np.column_stack([np.ones(len(near)), near.min() / near, weights])
            if not (self.rises(moves @ np.where(held[tried, None], weights, 0)) > 0).all():
                held[tried] = False
        return held

    def measure_lengths(self) -> None:
        """Finds how far each variable must move for its curvature to change f by f's own size."""
        steps, curvatures = self.lengths * _MEASURING_STEP, np.full(len(self.point), np.nan)
        size, unknown = abs(self.value), np.ones(len(steps), bool)
        for _ in range(_MEASURING_TRIES):
            moves = np.diag(self.inward(steps))[:, unknown]
            near, far = self.values(moves), self.values(2 * moves)
            first_differences = np.abs(near - self.value)
            second_differences = np.abs(far - 2 * near + self.value)
            # A value of 0 has no size of its own, so its change over a whole length serves.
            size = size or float(np.nanmax([*first_differences, 1e-300])) * 1e3
            noise = 1e3 * EPS * size
            is_too_short = np.fmax(second_differences, _MEASURING_STEP * first_differences) < noise
            is_too_long = ~(second_differences < 1e3 * size)
            # Where no curvature shows, the slope gives the length.
            by_slope = np.fmax(second_differences, first_differences**2 / size)
            changes = np.where(second_differences < noise, by_slope, second_differences)
            curvatures[unknown] = changes / steps[unknown] ** 2
            steps[unknown] *= np.where(is_too_short, _STEP_CORRECTION, 1 / _STEP_CORRECTION)
            unknown[unknown] = is_too_short | is_too_long
            if not unknown.any():
                break
        lengths = np.sqrt(size / curvatures)
        self.lengths = np.where(~unknown & np.isfinite(lengths), lengths, self.lengths)


def lengths_at_start(function: PythonFunction, share: float) -> Array:
    """Returns the variables' lengths at the start, for a bottom too flat to show its own."""
    start = Vicinity(function, share)
    start.measure_lengths()
    # A large constant stretches the measured lengths, so the start's own size caps them.
    return np.where(function.start, np.fmin(start.lengths, np.abs(function.start)), start.lengths)
