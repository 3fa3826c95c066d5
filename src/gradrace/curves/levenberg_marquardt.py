"""Levenberg-Marquardt from many points side by side.

The linear parameters are solved for directly at each point, which is variable projection.
`least_squares` says how points and factors are laid out.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from gradrace.base.arrays import Array
from gradrace.curves.grouped import Blocks, Decomposition, GroupedCurve
from gradrace.curves.least_squares import Curve, Rows, damped_steps, sums_of_squares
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


def downhill_slopes(factors: Array) -> Array:
    """Returns minus half the gradient of each residual sum, in the order of a factor's columns."""
    return np.asarray(np.einsum("spr,sr->sp", factors[:, :-1], factors[:, -1]))


@np.errstate(all="ignore")
def descend(
    curve: Curve,
    rows: Rows,
    starts: Array,
    most: int,
    tolerance: float,
    is_near: bool = False,
    frozen: Array | None = None,
) -> CurveFits:
    """Takes up to `most` steps from each start, until one would gain less than a share `tolerance`.

    With `is_near`, all parameters step together, and the first step is not damped. `frozen` flags
    parameters that keep their starting values, in all starts or in each. They must not be linear.
    """
    movable = np.broadcast_to(True if frozen is None else ~frozen, starts.shape)
    is_projected = bool(curve.linear) and not is_near
    algebra = algebra_of(curve, rows)

    def completed(points: Array, rows: Rows) -> tuple[Array, Array]:
        points = curve.solved(points, rows)[0] if is_projected else points.copy()
        return points, algebra.factors(points, rows)

    points, factors = completed(starts, rows)
    misfits, scales = algebra.misfits(factors), np.zeros(points.shape)
    damping = np.full(len(points), _NO_DAMPING if is_near else _FIRST_DAMPING)
    going = np.flatnonzero(np.isfinite(misfits))
    rounding = np.full(len(points), (4 * EPS * rows.target_norm) ** 2)
    for _ in range(most):
        if not len(going):
            break
        here, before = factors[going], misfits[going]
        # A parameter's scale never shrinks, or a step could run wild.
        scales[going] = np.maximum(scales[going], algebra.scales(here, is_projected))
        penalties = damping[going, None] * scales[going]
        steps, promised = algebra.steps(points[going], here, penalties, movable[going])
        goes_on = _is_worth_taking(promised, tolerance * before, damping[going], rounding[going])
        going, steps, promised, before = (
            each[goes_on] for each in (going, steps, promised, before)
        )
        if not len(going):
            break
        moved = (points[going] + steps).clip(*curve.box)
        trials, new_factors = completed(moved, rows.for_points(going))
        after = algebra.misfits(new_factors)
        is_better = after < before
        accepted = going[is_better]
        points[accepted], factors[accepted] = trials[is_better], new_factors[is_better]
        misfits[accepted] = after[is_better]
        damping[going] = _next_damping(damping[going], is_better, (before - after) / promised)
    return CurveFits(points, misfits)


def finished(curve: Curve, rows: Rows, points: Array, is_near: bool = False) -> CurveFits:
    """Descends until only rounding is left to gain or, with `is_near`, for a few last steps."""
    if is_near:
        return descend(curve, rows, points, 12, 1e-12, is_near=True)
    nearer = descend(curve, rows, points, 400, 1e-13).points
    return descend(curve, rows, nearer, 100, 1e-15, is_near=True)


def algebra_of(curve: Curve, rows: Rows) -> Blocks | Dense:
    """Returns the linear algebra that suits the curve's Jacobian."""
    return Blocks(curve, rows) if isinstance(curve, GroupedCurve) else Dense(curve)


class Dense:
    """The steps of a curve whose rows depend on all parameters. `Blocks` has those of groups."""

    def __init__(self, curve: Curve) -> None:
        self._curve = curve

    def factors(self, points: Array, rows: Rows) -> Array:
        return self._curve.factors(points, rows)

    def misfits(self, factors: Array) -> Array:
        is_finite = np.isfinite(factors).all(axis=(1, 2))
        return np.where(is_finite, sums_of_squares(factors[:, -1]), np.inf)

    def scales(self, factors: Array, is_projected: bool) -> Array:
        """Returns each parameter's effect, or the part that the linear ones cannot make up for."""
        first = len(self._curve.linear) if is_projected else 0
        return np.asarray(sums_of_squares(factors[:, :-1, first:])[:, self._curve.unordered])

    def held_by_bounds(self, points: Array, factors: Array) -> Array:
        downhill = downhill_slopes(factors)[:, self._curve.unordered]
        return self._curve.pushes_on_bounds(points, downhill)

    def steps(
        self, points: Array, factors: Array, penalties: Array, movable: Array
    ) -> tuple[Array, Array]:
        """Returns the step from each point, and what it would gain if the curve were linear."""
        curve, jacobians, residuals = self._curve, factors[:, :-1], factors[:, -1]
        free = movable & ~self.held_by_bounds(points, factors) if curve.is_bounded else movable
        damping = np.sqrt(penalties[:, curve.order])
        steps = damped_steps(jacobians, residuals, damping, free[..., curve.order])
        change = np.einsum("sp,spr->sr", steps, jacobians)
        return steps[:, curve.unordered], np.einsum("sr,sr->s", change, 2 * residuals - change)

    def decomposed(self, factor: Array, inverses: Array, singular: float) -> Decomposition:
        """`inverses` scale the columns, and a singular value up to `singular` counts as 0."""
        scaled = factor[:-1][self._curve.unordered] * inverses[:, None]
        left, sizes, right = np.linalg.svd(scaled.T, full_matrices=False)
        rank = int((sizes > singular).sum())
        gain = float(np.sum((factor[-1] @ left[:, :rank]) ** 2))
        parts = np.linalg.norm(right[rank:], axis=0)
        return Decomposition(right[:rank].T / sizes[:rank], parts, gain)


def _is_worth_taking(promised: Array, least: Array, damping: Array, rounding: Array) -> Array:
    is_large = (promised > least + rounding) & (damping < _MOST_DAMPING)
    # A step may promise little only because it is damped.
    is_damped = (damping > _SLIGHT_DAMPING) & (damping <= _FIRST_DAMPING)
    return np.asarray(is_large | (is_damped & (promised > least * damping + rounding)))


def _next_damping(damping: Array, is_better: Array, gain_ratio: Array) -> Array:
    """Lowers the damping the more, the more of its promise a step has kept."""
    factors = np.where(gain_ratio > 0.75, 0.1, np.where(gain_ratio > 0.25, 0.5, 2))
    after_failure = np.maximum(_AFTER_FAILURE * damping, _SLIGHT_DAMPING)
    return np.where(is_better, damping * factors, after_failure)
