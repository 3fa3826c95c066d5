"""Turns a wave that was found in the residuals into starts, however the formula writes its angle.

An angle is far easier to fit than its sine, which has a valley for every cycle. So the formula's
angle is fitted to the wave's angle, and that gives the parameters which set the frequency.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import combinations

import numpy as np

from gradrace.base.arrays import Array
from gradrace.curves.least_squares import Curve, Sample, names
from gradrace.curves.leftovers import Direction
from gradrace.curves.search import search, terms_of
from gradrace.curves.waves import names_in, values_of, waves_in
from gradrace.tracing.intervals import Interval
from gradrace.tracing.program import Program
from gradrace.tracing.value import Value, variable

# A parameter only shifts an angle if its slope varies over the rows by less than this share.
_EVEN = 1e-9


def aimed_starts(curve: Curve, rows: Sample, point: Array, direction: Direction) -> Array:
    """Returns starts that give the formula's waves this direction, with NaN for what is open.

    Each comes twice: alone, and with the terms of `point` that it does not touch.
    """
    angles = {id(wave.args[0]): wave.args[0] for wave in waves_in(curve.value)}.values()
    fitters = [_AngleFitter(curve, angle, rows, direction.axes) for angle in angles]
    terms, starts = np.array(terms_of(curve), bool).reshape(-1, curve.size), []
    for plan in _plans(len(fitters), direction):
        start, is_touched = np.full(curve.size, np.nan), np.zeros(curve.size, bool)
        for place, frequencies in plan.items():
            start = np.where(np.isnan(start), fitters[place].parameters(frequencies), start)
            is_touched |= fitters[place].is_used
        is_touched |= terms[(terms & is_touched).any(axis=1)].any(axis=0)
        starts += [start, np.where(is_touched, start, point)]
    return np.array(starts)


def _plans(count: int, direction: Direction) -> Iterator[dict[int, Array]]:
    """Yields the ways in which so many angles can make the wave, as frequencies for some angles."""
    first, second = direction.frequencies, direction.partner
    for place in range(count):
        yield {place: first}
        # A squared or rectified wave repeats twice in a cycle.
        yield {place: first / 2}
    if count > 1:
        # In a product such as sin(k*u)*sin(w*v), each angle takes the part along its own axes.
        yield dict.fromkeys(range(count), first)
    if second is not None:
        # A product of waves along the same axes shows their sum and their difference.
        for one, other in combinations(range(count), 2):
            yield {one: (first + second) / 2, other: (first - second) / 2}


class _AngleFitter:
    """Fits one angle of the formula, apart from a constant, to the angle of a plane wave."""

    def __init__(self, curve: Curve, angle: Value, rows: Sample, axes: list[Value]) -> None:
        self._size, self._columns = curve.size, rows.columns
        self.is_used = np.isin(names("p", curve.size), list(names_in(angle, "p")))
        is_own = np.array([names_in(axis, "x") <= names_in(angle, "x") for axis in axes])
        self._axes = values_of(curve, axes, rows) * is_own[:, None]
        shifted = Program.record({"0": angle + variable(f"p{curve.size}")})
        box = Interval(np.append(curve.box[0], -np.inf), np.append(curve.box[1], np.inf))
        self._angle = Curve(shifted, curve.size + 1, curve.width, box)

    def parameters(self, frequencies: Array) -> Array:
        """Returns the values that give these frequencies, and NaN for the other parameters."""
        unknown = np.full(self._size + 1, np.nan)
        # A wave is the same backwards. Positive frequencies are plainer, but a bound may differ.
        largest = np.argmax(np.abs(frequencies) * np.ptp(self._axes, axis=1))
        wanted = np.sign(frequencies[largest]) * frequencies @ self._axes
        fits = search(self._angle, Sample(self._columns, wanted), unknown, 0).fits
        if self._angle.is_bounded:
            fits = fits.joined(search(self._angle, Sample(self._columns, -wanted), unknown, 0).fits)
        if not len(fits.points):
            return unknown[:-1]
        best = fits.best().points[0]
        slopes = self._angle.slopes_at(best, self._columns)
        sets_frequency = np.ptp(slopes, axis=1) > _EVEN * np.abs(slopes).max(axis=1)
        return np.where(sets_frequency, best, np.nan)[:-1]
