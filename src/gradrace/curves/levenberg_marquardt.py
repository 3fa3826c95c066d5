"""Levenberg-Marquardt from many points side by side."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from gradrace.base.arrays import Array
from gradrace.curves.least_squares import Curve, Sample, steps, sums_of_squares
from gradrace.tracing.intervals import EPS

_FIRST_DAMPING, _MOST_DAMPING = 1e-2, 1e14


class CurveFits(NamedTuple):
    points: Array
    # The residual sums of squares.
    misfits: Array

    def best(self, count: int | None = None) -> CurveFits:
        """From the lowest, and without those that are not finite."""
        order = self.misfits.argsort(kind="stable")[:count]
        return self.picked(order[np.isfinite(self.misfits[order])])

    def picked(self, places: Any) -> CurveFits:
        return CurveFits(self.points[places], self.misfits[places])

    def joined(self, other: CurveFits) -> CurveFits:
        return CurveFits(*map(np.concatenate, zip(self, other, strict=True)))


def held_by_bounds(curve: Curve, points: Array, factors: Array) -> Array:
    """In the order of a factor's columns."""
    (low, high), values = (end[curve.order] for end in curve.box), points[:, curve.order]
    pulls = np.einsum("spr,sr->sp", factors[:, :-1], factors[:, -1])
    return np.asarray(((values <= low) & (pulls <= 0)) | ((values >= high) & (pulls >= 0)))


@np.errstate(all="ignore")
def descend(
    curve: Curve,
    rows: Sample,
    starts: Array,
    most: int,
    tolerance: float,
    is_near: bool = False,
) -> CurveFits:
    """Takes up to `most` steps, until one would gain less than that share of the residual sum.

    With `is_near`, all parameters step together, and the first step is not held back.
    """
    count = 0 if is_near else len(curve.linear)
    points = curve.solved(starts, rows)[0] if count else starts.copy()
    factors, back = curve.factors(points, rows), np.argsort(curve.order)
    misfits, scales = _misfits(factors), np.zeros(points.shape)
    damping = np.full(len(points), 1e-20 if is_near else _FIRST_DAMPING)
    going, rounding = np.flatnonzero(np.isfinite(misfits)), (4 * EPS * rows.size) ** 2
    for _ in range(most):
        if not len(going):
            break
        here, before = factors[going], misfits[going]
        # What the linear parameters cannot make up for. It never shrinks, or a step could run wild.
        scales[going] = np.maximum(scales[going], sums_of_squares(here[:, :-1, count:]))
        free = ~held_by_bounds(curve, points[going], here) if curve.is_bounded else np.array(True)
        step = steps(here[:, :-1], here[:, -1], np.sqrt(damping[going, None] * scales[going]), free)
        change = np.einsum("sp,spr->sr", step, here[:, :-1])
        hoped = np.einsum("sr,sr->s", change, 2 * here[:, -1] - change)
        is_open = (hoped > tolerance * before + rounding) & (damping[going] < _MOST_DAMPING)
        # A step may be short only because it is held back.
        is_open |= (
            (damping[going] > 1e-9)
            & (damping[going] <= _FIRST_DAMPING)
            & (hoped > tolerance * before * damping[going] + rounding)
        )
        going, step, hoped, before = going[is_open], step[is_open], hoped[is_open], before[is_open]
        if not len(going):
            break
        trials = (points[going] + step[:, back]).clip(*curve.box)
        trials = curve.solved(trials, rows)[0] if count else trials
        found = curve.factors(trials, rows)
        after = _misfits(found)
        kept = going[is_better := after < before]
        points[kept], factors[kept], misfits[kept] = (
            trials[is_better],
            found[is_better],
            after[is_better],
        )
        quality = (before - after) / hoped
        eased = damping[going] * np.where(quality > 0.75, 0.1, np.where(quality > 0.25, 0.5, 2))
        damping[going] = np.where(is_better, eased, np.maximum(6 * damping[going], 1e-9))
    return CurveFits(points, misfits)


def _misfits(factors: Array) -> Array:
    return np.where(np.isfinite(factors).all(axis=(1, 2)), sums_of_squares(factors[:, -1]), np.inf)
