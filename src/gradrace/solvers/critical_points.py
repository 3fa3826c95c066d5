"""Newton searches from many points at once. They only propose: `proofs` checks what they find."""

import numpy as np

from gradrace.base.arrays import Array
from gradrace.problems.function import Function
from gradrace.solvers.spectra import spectra
from gradrace.tracing.intervals import EPS

_FLATTEST = 1e-13
_FIRST_RADIUS = 0.05
_RUNAWAY = 1e15
# A search ends when its step is this share of the tolerance.
_FINAL_STEP = 1e-5


def tolerances(function: Function, points: Array, share: float) -> Array:
    """How near each variable must be to count as there.

    It is a share of the variable's size or of the way from the start, whichever is smaller.
    """
    way = np.abs(points - function.start[:, None]).max(axis=0)
    size = np.minimum(np.maximum(np.abs(points), 1.0), way)
    return np.asarray(np.maximum(share * size, min(share, 1e-9)) + 64 * EPS * np.abs(points))


def newton_steps(function: Function, points: Array, slopes: Array, downhill: bool) -> Array:
    """Steps to where the gradient vanishes or, with `downhill`, away from saddles and maxima."""
    unit = np.abs(slopes.T) / _FLATTEST / (np.abs(points.T) + function.reach)
    scales, values, vectors = spectra(function.hessians(points), unit)
    curvatures = np.maximum(np.abs(values), _FLATTEST)
    if not downhill:
        curvatures = np.copysign(curvatures, values)
    along = np.einsum("pij,pi->pj", vectors, scales * slopes.T) / curvatures
    return np.asarray(-(scales * np.einsum("pij,pj->pi", vectors, along)).T)


def descend(function: Function, starts: Array, share: float, most: int) -> tuple[Array, Array]:
    """Where the way down from each point leads, and whether it ended within `most` steps."""
    points, values, slopes = starts.copy(), function.evaluate(starts), function.gradient(starts)
    radii = _FIRST_RADIUS * np.maximum(np.abs(points).max(axis=0), function.reach)
    steps, going = np.zeros_like(points), np.isfinite(values + slopes.sum(axis=0))
    moved = np.flatnonzero(going)
    for _ in range(most):
        if not len(active := np.flatnonzero(going)):
            break
        if len(moved):
            steps[:, moved] = newton_steps(function, points[:, moved], slopes[:, moved], True)
        shortened = np.fmin(radii[active] / np.abs(steps[:, active]).max(axis=0), 1.0)
        trials = function.confine(points[:, active] + shortened * steps[:, active])
        step = trials - points[:, active]
        new_values, new_slopes = function.evaluate(trials), function.gradient(trials)
        # Where a large constant hides the fall in rounding, the slopes still show it.
        rounding = 8 * EPS * np.maximum(np.abs(values[active]), abs(function.start_loss))
        slopes_fall = ((slopes[:, active] + new_slopes) * step).sum(axis=0) < 0
        lower = new_values < values[active] + np.where(slopes_fall, rounding + 1e-300, -rounding)
        lower &= np.isfinite(new_values + new_slopes.sum(axis=0))
        kept, length = active[lower], np.abs(step).max(axis=0)
        points[:, kept], slopes[:, kept] = trials[:, lower], new_slopes[:, lower]
        values[kept] = new_values[lower]
        radii[active] = np.where(lower, np.maximum(radii[active], 2 * length), length / 4)
        going[active] = _is_long(function, points[:, active], step, share)
        going[active] &= np.abs(points[:, active]).max(axis=0) < _RUNAWAY * function.reach
        moved = kept[going[kept]]
    return points, ~going


def settle(function: Function, starts: Array, limits: Array, share: float, most: int) -> Array:
    """The critical point that Newton's method finds within `limits` of each start, or NaN."""
    points, going = starts.copy(), np.ones(starts.shape[1], bool)
    for _ in range(most):
        if not len(active := np.flatnonzero(going)):
            break
        here = points[:, active]
        step = newton_steps(function, here, function.gradient(here), False)
        points[:, active] = function.confine(here + step)
        strayed = ~(np.abs(points[:, active] - starts[:, active]) <= limits[:, active]).all(axis=0)
        points[:, active[strayed]] = np.nan
        going[active] = _is_long(function, points[:, active], step, share)
    return points


def _is_long(function: Function, points: Array, steps: Array, share: float) -> Array:
    negligible = _FINAL_STEP * tolerances(function, points, share) + 4 * EPS * np.abs(points)
    return np.asarray((np.abs(steps) > negligible).any(axis=0))
