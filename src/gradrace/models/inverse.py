"""Reads a fitted curve backwards: the x that gives a y, as for a calibration curve."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from gradrace.base.arrays import Array
from gradrace.models.curve import FittedCurve
from gradrace.tracing.intervals import EPS

# The curve's turns are looked for at so many places within the range of the fit.
_PLACES = 4001
# Beyond that range it is followed at these multiples of the range.
_BEYOND = np.geomspace(1e-6, 1e9, 600)
# So many halvings narrow any bracket to the precision of a float.
_HALVINGS = 64
# They follow so many secant steps, which end once a bracket has shrunk to this share of itself.
_SECANT_STEPS, _NARROW = 16, 1e-12
# Where the curve still misses by this share of a bracket's height, it jumps past the target.
_JUMP = 1e-6
# An interval's end is looked for from this share of the range on, in so many steps of this factor.
_FIRST_STEP, _STEPS, _GROWTH = 1e-12, 70, 2.0
# Those steps also stop at one in so many of the places within the range.
_STOP_EVERY = 250
# At most so many are skipped, as the slope over this share of the range suggests.
_MOST_SKIPPED, _NUDGE = 32, 1e-9

# Gives a number for each place that is at least 0 where a condition holds.
Room = Callable[[Array], Array]


class Readings(NamedTuple):
    """For each y, how many x give it, and the lowest and the highest of those."""

    counts: Array
    first: Array
    last: Array

    @property
    def values(self) -> Array:
        """The x of each y that has exactly one, and otherwise NaN."""
        return np.where(self.counts == 1, self.first, np.nan)


@dataclass(frozen=True)
class Inverse:
    """A curve of one column, with the range that it was fitted on."""

    model: FittedCurve
    span: tuple[float, float]

    @np.errstate(all="ignore")
    def read(self, y: Array) -> Readings:
        """Finds each y within the range. Failing that, it follows the curve outwards."""
        found = self._crossings(self._grid, y)
        if (lost := (found.counts == 0) & ~np.isnan(y)).any():
            low, high = self.span
            before, after = self._onwards(low, -1)[::-1], self._onwards(high, 1)
            further = self._crossings(np.concatenate([before, [np.nan], after]), y[lost])
            for whole, part in zip(found, further, strict=True):
                whole[lost] = part
        return found

    @np.errstate(all="ignore")
    def interval(
        self, x: Array, y: Array, share: float, weights: Callable[[Array], Array | None]
    ) -> list[Array]:
        """Returns how far around each x the interval for a new row still holds its y.

        `weights` gives the rows' weights from their features. An end that is open is infinite.
        """
        noise = self.model.noise_by_weight(share)

        def room(places: Array) -> Array:
            features = places[:, None]
            low, high = self.model.confidence_band(features, share, noise(weights(features)))
            return np.asarray(np.minimum(y - low, high - y))

        width = self.span[1] - self.span[0]
        step, nudge = _FIRST_STEP * width, _NUDGE * width
        # The slope tells roughly how far the ends lie, so much shorter steps can be skipped.
        distance = room(x) * nudge / np.abs(self._heights(x + nudge) - self._heights(x))
        skipped = np.fmin(np.fmax(np.log2(distance / 2 / step), 0), _MOST_SKIPPED)
        stops = np.union1d(self._grid[::_STOP_EVERY], self.span)
        return [_last_place(room, x, sign * step, skipped, stops) for sign in (-1, 1)]

    def _heights(self, x: Array) -> Array:
        return self.model.predict(x[:, None])

    @cached_property
    def _grid(self) -> Array:
        """Places over the range, evenly spaced on a linear and on a logarithmic axis."""
        low, high = self.span
        grid = np.linspace(low, high, _PLACES)
        if low >= 0 and high > 0:
            grid = np.union1d(grid, np.geomspace(low or 1e-15 * high, high, _PLACES))
        return grid

    def _onwards(self, end: float, sign: int) -> Array:
        """Returns places from an end of the range outwards, up to a turn, a pole or a gap."""
        width = self.span[1] - self.span[0]
        steps = width * _BEYOND
        if sign * end < 0:
            # On the way lies 0, near which a formula of log(x) or x^b needs ever shorter steps.
            steps = np.union1d(steps, abs(end) * (1 - np.geomspace(1e-15, 0.99, len(steps))))
        places = end + sign * np.append(0, steps)
        heights = self._heights(np.append(end - sign * width / _PLACES, places))
        changes = np.diff(heights)
        direction = np.sign(changes[np.argmax(np.abs(changes) > 0)])
        # Where the curve has all but levelled out, rounding makes it wobble.
        goes_on = direction * changes >= -1e-12 * np.abs(heights[1:])
        return np.asarray(places[np.logical_and.accumulate(goes_on)])

    def _crossings(self, grid: Array, y: Array) -> Readings:
        """Returns where the curve passes through each y, between neighbours of the grid."""
        heights = self._heights(grid)
        counts, first, last = np.zeros(len(y), int), *np.full((2, len(y)), np.nan)
        directions = np.sign(np.diff(heights))
        turns = np.flatnonzero(directions[1:] != directions[:-1]) + 1
        for start, stop in pairwise([0, *turns, len(directions)] if len(directions) else []):
            part = slice(start, stop + 1)
            if np.isnan(directions[start]):
                continue
            rows, low, high = self._on_slope(grid[part], heights[part], y)
            # Two slopes share the place where they meet.
            counts[rows] += (low != last[rows]).astype(int) + (high != low)
            first[rows], last[rows] = np.fmin(first[rows], low), high
        return Readings(counts, first, last)

    def _on_slope(self, grid: Array, heights: Array, y: Array) -> tuple[Array, Array, Array]:
        """Returns which y lie on a stretch that never turns, and their first and last x there."""
        sign = np.sign(heights[-1] - heights[0])
        if not sign:
            rows = np.flatnonzero(y == heights[0])
            return rows, np.full(len(rows), grid[0]), np.full(len(rows), grid[-1])
        rows = np.flatnonzero((sign * y >= sign * heights[0]) & (sign * y <= sign * heights[-1]))
        if not len(y := y[rows]):
            return rows, y, y
        after = np.searchsorted(sign * heights, sign * y).clip(1, len(grid) - 1)
        x = _boundary(lambda x: sign * (y - self._heights(x)), grid[after - 1], grid[after])
        x = np.where(heights[after] == y, grid[after], x)
        x = np.where(heights[after - 1] == y, grid[after - 1], x)
        allowed = _JUMP * np.abs(heights[after] - heights[after - 1]) + 1e-12 * np.abs(y)
        is_met = np.abs(self._heights(x) - y) <= allowed
        return rows[is_met], x[is_met], x[is_met]


def _boundary(room: Room, inside: Array, outside: Array) -> Array:
    """Returns the last place from `inside` towards `outside` that has room.

    It takes secant steps by the Illinois method. Where they fail, as at a jump or at the edge of
    the formula's domain, it halves the bracket.
    """
    at_inside, at_outside = room(inside), room(outside)
    narrow = _NARROW * np.abs(outside - inside) + 2 * EPS * np.abs(inside)
    moved = np.zeros(len(inside))
    for number in range(_SECANT_STEPS + _HALVINGS):
        width, share = outside - inside, at_inside / (at_inside - at_outside)
        middle, is_smooth = inside + width / 2, (share >= 0) & (share <= 1)
        is_open = (middle != inside) & (np.abs(middle - outside) > 0) & (at_inside != 0)
        if not (is_open & ~(is_smooth & (np.abs(width) <= narrow))).any():
            break
        if number < _SECANT_STEPS:
            # A step that keeps clear of both ends closes the bracket once one of them is right.
            clear = np.fmin(narrow / np.abs(2 * width), 0.5)
            middle = np.where(is_smooth, inside + width * share.clip(clear, 1 - clear), middle)
        at_middle = room(middle)
        is_inside = at_middle >= 0
        # An end that stays twice in a row counts half, which draws the next step across.
        kept, moved = np.where(moved == 2 * is_inside - 1, 0.5, 1), 2 * is_inside - 1
        at_inside = np.where(is_inside, at_middle, kept * at_inside)
        at_outside = np.where(is_inside, kept * at_outside, at_middle)
        inside, outside = np.where(is_inside, middle, inside), np.where(is_inside, outside, middle)
    return inside


def _last_place(room: Room, start: Array, step: float, skipped: Array, stops: Array) -> Array:
    """Returns how far there is room from each start, in the direction of the step.

    Steps grow, and each start skips so many of the first. No step passes one of the `stops`. From
    far away, it could otherwise leap over all the rows and a pole, to where there is room again.
    """
    inside, outside, is_open = start, start, ~np.isnan(start)
    sign, steps_taken = np.sign(step), skipped.copy()
    ahead = np.append(np.sort(sign * stops), np.inf)
    while (goes_on := is_open & (steps_taken < _STEPS)).any():
        stop = ahead[np.searchsorted(ahead[:-1], sign * inside, side="right")]
        whole_step = sign * (start + step * _GROWTH**steps_taken)
        steps_taken += whole_step <= stop
        outside = np.where(goes_on, sign * np.fmin(whole_step, stop), outside)
        is_open &= room(outside) >= 0
        inside = np.where(is_open, outside, inside)
    ends = _boundary(room, inside, outside)
    # A formula that is defined from 0 on ends there, and not a rounding error away.
    ends = np.where(np.abs(ends) < 1e-15 * np.abs(start), 0.0, ends)
    return np.where(is_open, sign * np.inf, ends)
