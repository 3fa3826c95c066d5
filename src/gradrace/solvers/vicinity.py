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
_MIXED_PROBES = 2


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
            self.point, self.value = point, float(function.evaluate(point[:, None])[0])
        self.steps, self.most_steps, self._visit = 0, most_steps, visit
        self.lengths = np.where(function.start, np.abs(function.start), 1.0)

    @property
    def can_move(self) -> bool:
        return self.steps < self.most_steps

    @property
    def rounding(self) -> float:
        """The smallest change in the value that is clearly more than rounding."""
        return _ROUNDINGS * EPS * abs(self.value)

    def move_to(self, point: Array, value: float) -> None:
        self.point, self.value, self.steps = point, value, self.steps + 1
        if self._visit:
            self._visit(point.copy())

    def values(self, moves: Array) -> Array:
        """The function after each move, which is a column of `moves`."""
        return self.function.evaluate(self.point[:, None] + moves)

    def rises(self, moves: Array) -> Array:
        return self.values(moves) - self.value

    def step_sizes(self, share: float, point: Array | None = None) -> Array:
        """Steps for finite differences."""
        point = self.point if point is None else point
        sizes = np.fmax(np.abs(point), np.abs(self.function.start))
        sizes = sizes.clip(0.01 * self.lengths, self.lengths)
        return np.asarray(np.fmax(share * sizes, 1e3 * EPS * np.abs(point)))

    def tolerance(self, units: Array | float = 1.0) -> Array:
        """How near the minimum each variable must be.

        It is a share of the variable's size, which is at least `units`. It is finer where both
        the variable's way from the start and its length are shorter than that.
        """
        way = np.fmax(np.abs(self.point - self.function.start), self.lengths)
        sizes = np.fmin(np.fmax(np.abs(self.point), units), way)
        return np.asarray(self.share * sizes + 64 * EPS * np.abs(self.point))

    def inward(self, steps: Array) -> Array:
        """The steps, each turned to where the bounds leave room for two."""
        if not (box := self.function.box):
            return steps
        above, below = box.high - self.point, self.point - box.low
        signs = np.where(above >= np.fmin(2 * steps, below), 1, -1)
        return np.asarray(signs * np.fmin(steps, np.fmax(above, below) / 2.5))

    def on_bound(self) -> Array:
        if not (box := self.function.box):
            return np.zeros(len(self.point), bool)
        return np.asarray((self.point == box.low) | (self.point == box.high))

    def held(self) -> Array:
        """The variables that cannot move, or from whose bound the function slopes upwards."""
        held = self.on_bound()
        steps = self.inward(self.step_sizes(CURVATURE_STEP / 100))
        tried = held & (steps != 0)
        moves = np.diag(steps)[:, tried]
        near, far = self.rises(moves), self.rises(2 * moves)
        # Without a slope it would rise four times as far at twice the distance.
        held[tried] = (near > self.rounding) & (far < 2.5 * near)
        if held[tried].sum() > 1:
            # In a corner, the function may rise along each edge and still fall between them.
            weights = np.random.default_rng(0).uniform(size=(len(near), _MIXED_PROBES))
            weights = np.column_stack([np.ones(len(near)), near.min() / near, weights])
            if not (self.rises(moves @ np.where(held[tried, None], weights, 0)) > 0).all():
                held[tried] = False
        return held

    def measure_lengths(self) -> None:
        """Finds how far each variable must move for its curvature to change f by f's own size."""
        steps, curvatures = self.lengths * 1e-3, np.full(len(self.point), np.nan)
        size, unknown = abs(self.value), np.ones(len(steps), bool)
        for _ in range(3):
            moves = np.diag(self.inward(steps))[:, unknown]
            near, far = self.values(moves), self.values(2 * moves)
            seconds, firsts = np.abs(far - 2 * near + self.value), np.abs(near - self.value)
            size = size or float(np.nanmax([*firsts, 1e-300])) * 1e3
            noise = 1e3 * EPS * size
            is_too_short = np.fmax(seconds, 1e-3 * firsts) < noise
            is_too_long = ~(seconds < 1e3 * size)
            # Where no curvature shows, the slope gives the length.
            changes = np.where(seconds < noise, np.fmax(seconds, firsts**2 / size), seconds)
            curvatures[unknown] = changes / steps[unknown] ** 2
            steps[unknown] *= np.where(is_too_short, 1e4, 1e-4)
            unknown[unknown] = is_too_short | is_too_long
            if not unknown.any():
                break
        lengths = np.sqrt(size / curvatures)
        self.lengths = np.where(~unknown & np.isfinite(lengths), lengths, self.lengths)


def lengths_at_start(function: PythonFunction, share: float) -> Array:
    """Where the bottom is flat, its own curvature says nothing of the variables' scales."""
    start = Vicinity(function, share)
    start.measure_lengths()
    # A large constant stretches the measured lengths, so the start's own size caps them.
    return np.where(function.start, np.fmin(start.lengths, np.abs(function.start)), start.lengths)
