"""Levenberg-Marquardt from many points side by side.

The linear parameters are solved for directly at each point, which is variable projection.
`least_squares` says how points and factors are laid out.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from gradrace.base.arrays import Array
from gradrace.curves.least_squares import Curve, Sample, damped_steps, sums_of_squares
from gradrace.tracing.intervals import EPS

# The damping of a first step, and that at which a descent gives up.
_FIRST_DAMPING, _MOST_DAMPING = 1e-2, 1e14
# A step that fails raises the damping by this factor, and at least to where it begins to act.
_AFTER_FAILURE, _SLIGHT_DAMPING = 6, 1e-9
_NO_DAMPING = 1e-20


class CurveFits(NamedTuple):
    """Several values of a curve's parameters, with the residual sum of squares of each."""

    points: Array
    misfits: Array

    def best(self, count: int | None = None) -> CurveFits:
        """Returns up to so many, the lowest first, without those that are not finite."""
        order = self.misfits.argsort(kind="stable")[:count]
        return self.picked(order[np.isfinite(self.misfits[order])])

    def picked(self, places: Any) -> CurveFits:
        return CurveFits(self.points[places], self.misfits[places])

    def joined(self, other: CurveFits) -> CurveFits:
        return CurveFits(*map(np.concatenate, zip(self, other, strict=True)))


def held_by_bounds(curve: Curve, points: Array, factors: Array) -> Array:
    """Flags the parameters that push against a bound, in the order of a factor's columns."""
    low, high = (end[curve.order] for end in curve.box)
    values, downhill = points[:, curve.order], downhill_slopes(factors)
    return np.asarray(((values <= low) & (downhill <= 0)) | ((values >= high) & (downhill >= 0)))


def downhill_slopes(factors: Array) -> Array:
    """Returns minus half the gradient of each residual sum, in the order of a factor's columns."""
    return np.asarray(np.einsum("spr,sr->sp", factors[:, :-1], factors[:, -1]))


@np.errstate(all="ignore")
def descend(
    curve: Curve,
    rows: Sample,
    starts: Array,
    most: int,
    tolerance: float,
    is_near: bool = False,
    frozen: Array | None = None,
) -> CurveFits:
    """Takes up to `most` steps from each start, until one would gain less than a share `tolerance`.

    With `is_near`, all parameters step together, and the first step is not damped. `frozen` flags
    parameters that keep their starting values. They must not be linear ones.
    """
    movable = np.array(True) if frozen is None else ~frozen[curve.order]
    projected = 0 if is_near else len(curve.linear)

    def completed(points: Array) -> Array:
        return curve.solved(points, rows)[0] if projected else points.copy()

    points = completed(starts)
    factors = curve.factors(points, rows)
    misfits, scales = _misfits(factors), np.zeros(points.shape)
    damping = np.full(len(points), _NO_DAMPING if is_near else _FIRST_DAMPING)
    going, rounding = np.flatnonzero(np.isfinite(misfits)), (4 * EPS * rows.target_norm) ** 2
    for _ in range(most):
        if not len(going):
            break
        here, before = factors[going], misfits[going]
        # A parameter's scale is the effect that the linear ones cannot make up for. It never
        # shrinks, or a step could run wild.
        scales[going] = np.maximum(scales[going], sums_of_squares(here[:, :-1, projected:]))
        penalties = damping[going, None] * scales[going]
        steps, promised = _steps(curve, points[going], here, penalties, movable)
        goes_on = _is_worth_taking(promised, tolerance * before, damping[going], rounding)
        going, steps, promised, before = (
            each[goes_on] for each in (going, steps, promised, before)
        )
        if not len(going):
            break
        trials = completed((points[going] + steps).clip(*curve.box))
        new_factors = curve.factors(trials, rows)
        after = _misfits(new_factors)
        is_better = after < before
        accepted = going[is_better]
        points[accepted], factors[accepted] = trials[is_better], new_factors[is_better]
        misfits[accepted] = after[is_better]
        damping[going] = _next_damping(damping[going], is_better, (before - after) / promised)
    return CurveFits(points, misfits)


def finished(curve: Curve, rows: Sample, points: Array, is_near: bool = False) -> CurveFits:
    """Descends until only rounding is left to gain or, with `is_near`, for a few last steps."""
    if is_near:
        return descend(curve, rows, points, 12, 1e-12, is_near=True)
    nearer = descend(curve, rows, points, 400, 1e-13).points
    return descend(curve, rows, nearer, 100, 1e-15, is_near=True)


def _steps(
    curve: Curve, points: Array, factors: Array, penalties: Array, movable: Array
) -> tuple[Array, Array]:
    """Returns the step from each point, and what it would gain if the curve were linear."""
    jacobians, residuals = factors[:, :-1], factors[:, -1]
    free = movable & ~held_by_bounds(curve, points, factors) if curve.is_bounded else movable
    steps = damped_steps(jacobians, residuals, np.sqrt(penalties), free)
    change = np.einsum("sp,spr->sr", steps, jacobians)
    return steps[:, curve.unordered], np.einsum("sr,sr->s", change, 2 * residuals - change)


def _is_worth_taking(promised: Array, least: Array, damping: Array, rounding: float) -> Array:
    is_large = (promised > least + rounding) & (damping < _MOST_DAMPING)
    # A step may promise little only because it is damped.
    is_damped = (damping > _SLIGHT_DAMPING) & (damping <= _FIRST_DAMPING)
    return np.asarray(is_large | (is_damped & (promised > least * damping + rounding)))


def _next_damping(damping: Array, is_better: Array, gain_ratio: Array) -> Array:
    """Lowers the damping the more, the more of its promise a step has kept."""
    factors = np.where(gain_ratio > 0.75, 0.1, np.where(gain_ratio > 0.25, 0.5, 2))
    after_failure = np.maximum(_AFTER_FAILURE * damping, _SLIGHT_DAMPING)
    return np.where(is_better, damping * factors, after_failure)


def _misfits(factors: Array) -> Array:
    return np.where(np.isfinite(factors).all(axis=(1, 2)), sums_of_squares(factors[:, -1]), np.inf)
