"""What a fit's end point is: a checked minimum, or a place where parameters are not determined."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from gradrace.base.arrays import Array
from gradrace.curves.least_squares import Curve, Sample, with_box
from gradrace.curves.levenberg_marquardt import CurveFits, descend, held_by_bounds
from gradrace.curves.starts import Starts
from gradrace.tracing.intervals import EPS

# Of the largest singular value of the Jacobian, with columns of length 1.
_SINGULAR = 2e-11
# Of the variance of one residual: a gain that moves no parameter by a thousandth of its error.
_NEGLIGIBLE = 1e-6
_PUSH = 8.0


@dataclass(frozen=True)
class Inspection:
    point: Array
    misfit: float
    # Whether no step would gain anything, and whether the residual sum also rises all around.
    is_level: bool
    is_minimum: bool
    # Flags for each parameter.
    on_bound: Array
    undetermined: Array
    runaway: Array
    # For residuals of variance 1, the parameters' covariance is this times its transpose.
    spread: Array

    @property
    def rank(self) -> int:
        return int(self.spread.shape[1])


@np.errstate(all="ignore")
def inspect(curve: Curve, rows: Sample, point: Array, fewer: Sample | None = None) -> Inspection:
    """Curvature is tested on `fewer` rows, if there are too many."""
    factor, back = curve.factors(point[None], rows)[0], np.argsort(curve.order)
    residuals, columns = factor[-1], factor[:-1][back]
    misfit, held = (
        float(residuals @ residuals),
        held_by_bounds(curve, point[None], factor[None])[0][back],
    )
    norms, free = np.linalg.norm(columns, axis=1), ~held
    inverses = np.where(free & (norms > 1e-150), 1 / norms, 0)
    left, sizes, right = np.linalg.svd((columns * inverses[:, None]).T, full_matrices=False)
    rank = int((sizes > _SINGULAR).sum())
    spread = inverses[:, None] * right[:rank].T / sizes[:rank]
    undetermined = free & (np.linalg.norm(right[rank:], axis=0) > 1e-5)
    # Terms that cancel round more than their sum shows.
    rounding = 8 * EPS * (rows.size + float(np.abs(point) @ norms))
    gain, freedom = np.sum((residuals @ left[:, :rank]) ** 2), max(len(rows) - rank, 1)
    resolution = rounding**2 + min(2 * rounding * misfit**0.5, 0.01 * misfit / freedom)
    is_level = bool(gain <= max(_NEGLIGIBLE / freedom, 1e-12) * misfit + resolution)
    is_minimum = is_level and (
        not undetermined.any() or _rank_is_usual(curve, fewer or rows, point, free, rank)
    )
    if is_minimum and rank and misfit**0.5 > 1e3 * rounding:
        is_minimum = _curves_up(curve, fewer or rows, point, spread, (misfit / freedom) ** 0.5)
    found = Inspection(
        point, misfit, is_level, is_minimum, held, undetermined, held & False, spread
    )
    errors = np.linalg.norm(spread, axis=1) * max(misfit / freedom, rounding**2) ** 0.5
    if is_minimum and not (errors > 30 * np.abs(point))[curve.others].any():
        return found
    among = free & ~(undetermined & is_minimum) & ~_are_phases(curve, fewer or rows, point)
    runaway = _runaway(curve, fewer or rows, point, among)
    return replace(found, runaway=runaway, is_minimum=is_minimum and not runaway.any())


def _rank_is_usual(curve: Curve, rows: Sample, point: Array, free: Array, rank: int) -> bool:
    """Whether it is as low all around, as for a*b*x. The point then lies on a floor of minima."""
    rng = np.random.default_rng(0)
    scatter = rng.uniform(-0.3, 0.3, (4, len(point))) * np.where(point, np.abs(point), 1) * free
    # Far out on the way to infinity, it is as low all around too, but not at ordinary values.
    fresh = Starts(curve, rows, rows, np.tile(np.where(free, np.nan, point), (8, 1)), rng, {})
    elsewhere = curve.factors(fresh.drawn(), rows)[:, :-1][:, free[curve.order]]
    units = np.nan_to_num(
        elsewhere / np.linalg.norm(elsewhere, axis=2, keepdims=True), False, 0, 0, 0
    )
    if ((np.linalg.svd(units, compute_uv=False) > 1e-7).sum(axis=1) > rank).any():
        return False
    factors = curve.factors((point + scatter).clip(*curve.box), rows)[:, :-1]
    columns = factors[np.isfinite(factors).all(axis=(1, 2))][:, free[curve.order]]
    norms = np.linalg.norm(columns, axis=2, keepdims=True)
    # A parameter that does nothing here may have underflowed.
    if not len(columns) or not (norms > 1e-150).all():
        return False
    return bool(
        ((np.linalg.svd(columns / norms, compute_uv=False) > 1e-13).sum(axis=1) <= rank).all()
    )


def _curves_up(curve: Curve, rows: Sample, point: Array, spread: Array, noise: float) -> bool:
    """The whole Hessian, by differences of exact gradients, along axes that make it near 1."""
    axes, back = spread.T, np.argsort(curve.order)
    reach = np.abs(axes / np.where(point, point, np.inf)).max(axis=1)
    lengths = np.fmin(0.01 * noise, 1e-5 / reach).clip(
        min=1e-9 / reach.clip(min=1e-300) * (reach > 0)
    )
    lengths = np.fmin(lengths, noise)[:, None]
    factors = curve.factors(np.vstack([point + lengths * axes, point - lengths * axes]), rows)
    slopes = -np.einsum("spr,sr->sp", factors[:, :-1], factors[:, -1])[:, back] @ spread
    hessian = np.subtract(*np.split(slopes, 2)) / (2 * lengths)
    return bool(np.isfinite(hessian).all() and np.linalg.eigvalsh(hessian + hessian.T)[0] > 0)


def _are_phases(curve: Curve, rows: Sample, point: Array) -> Array:
    """A whole turn of each leaves the curve as it is, and half a turn does not."""
    here, turns = curve.values(point, rows.columns), np.pi * np.eye(len(point))
    half, whole = (
        np.array([np.abs(curve.values(moved, rows.columns) - here).max() for moved in points])
        for points in (point + turns, point + 2 * turns)
    )
    return np.asarray(whole < 1e-4 * half)


def _runaway(curve: Curve, rows: Sample, point: Array, among: Array) -> Array:
    """Those that grow, with no loss of fit, when some parameter is pushed towards 0 or infinity."""
    (misfit,), found = curve.misfits(point[None], rows), np.zeros(len(point), bool)
    allowed = (misfit**0.5 * (1 + 1e-7) + 1e-9 * rows.size) ** 2
    for place in (place for place in curve.others if among[place] and point[place]):
        for factor in (_PUSH, 1 / _PUSH):
            low, high = (end.copy() for end in curve.box)
            if not low[place] <= (value := point[place] * factor) <= high[place]:
                continue
            low[place] = high[place] = value
            pushed: CurveFits = descend(
                with_box(curve, low, high), rows, point.clip(low, high)[None], 40, 1e-12
            )
            if pushed.misfits[0] <= allowed:
                found |= np.abs(pushed.points[0]) > _PUSH**0.5 * np.abs(point)
                break
    return found & among
