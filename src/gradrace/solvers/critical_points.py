"""Searches for a function's critical points by Newton's method, from many points at once.

Points are the columns of an array. The searches only propose; `diagnosis.proofs` checks them.
"""

import numpy as np

from gradrace.base.arrays import Array
from gradrace.problems.function import Function
from gradrace.solvers.spectra import spectra
from gradrace.tracing.intervals import EPS

# A smaller eigenvalue of a scaled Hessian is raised to this, which keeps the step finite.
_FLATTEST = 1e-13
# The first trust radius, as a share of the point's size.
_FIRST_RADIUS = 0.05
# A search ends once its point is this many times as large as the start.
_RUNAWAY = 1e15
# A search also ends when its step is this share of the tolerance.
_FINAL_STEP = 1e-5
# A point that has not left the start still has this tolerance.
_FINEST_TOLERANCE = 1e-9


def tolerances(function: Function, points: Array, share: float) -> Array:
    """Returns how near each variable must be to a point to count as being there.

    That is a share of the variable's size or of the way from the start, whichever is smaller.
    """
    way = np.abs(points - function.start[:, None]).max(axis=0)
    size = np.minimum(np.maximum(np.abs(points), 1.0), way)
    rounding = 64 * EPS * np.abs(points)
    return np.asarray(np.maximum(share * size, min(share, _FINEST_TOLERANCE)) + rounding)


def newton_steps(function: Function, points: Array, slopes: Array, downhill: bool) -> Array:
    """Returns steps to where the gradient vanishes or, with `downhill`, away from saddles."""
    # With this, a variable that has no curvature moves by about its own size.
    assumed_curvature = np.abs(slopes.T) / _FLATTEST / (np.abs(points.T) + function.reach)
    hessians = spectra(function.hessians(points), assumed_curvature)
    curvatures = np.maximum(np.abs(hessians.eigenvalues), _FLATTEST)
    if not downhill:
        curvatures = np.copysign(curvatures, hessians.eigenvalues)
    return hessians.newton_steps(slopes.T, curvatures).T


def descend(function: Function, starts: Array, share: float, most: int) -> tuple[Array, Array]:
    """Goes downhill from each start, within a trust radius.

    Returns the end points, and whether each search came to its end within `most` steps.
    """
    points, values, slopes = starts.copy(), function.evaluate(starts), function.gradient(starts)
    radii = _FIRST_RADIUS * np.maximum(np.abs(points).max(axis=0), function.reach)
    full_steps = np.zeros_like(points)
    going = np.isfinite(values + slopes.sum(axis=0))
    moved = np.flatnonzero(going)
    for _ in range(most):
        active = np.flatnonzero(going)
        if not len(active):
            break
        if len(moved):
            full_steps[:, moved] = newton_steps(function, points[:, moved], slopes[:, moved], True)
        shortening = np.fmin(radii[active] / np.abs(full_steps[:, active]).max(axis=0), 1.0)
        trials = function.confine(points[:, active] + shortening * full_steps[:, active])
        steps = trials - points[:, active]
        new_values, new_slopes = function.evaluate(trials), function.gradient(trials)

        # Where a large constant hides the fall in rounding, the slopes still show it.
        rounding = 8 * EPS * np.maximum(np.abs(values[active]), abs(function.start_loss))
        slopes_fall = ((slopes[:, active] + new_slopes) * steps).sum(axis=0) < 0
        is_lower = new_values < values[active] + np.where(slopes_fall, rounding + 1e-300, -rounding)
        is_lower &= np.isfinite(new_values + new_slopes.sum(axis=0))

        accepted, lengths = active[is_lower], np.abs(steps).max(axis=0)
        points[:, accepted], slopes[:, accepted] = trials[:, is_lower], new_slopes[:, is_lower]
        values[accepted] = new_values[is_lower]
        radii[active] = np.where(is_lower, np.maximum(radii[active], 2 * lengths), lengths / 4)
        going[active] = _is_long(function, points[:, active], steps, share)
        going[active] &= np.abs(points[:, active]).max(axis=0) < _RUNAWAY * function.reach
        moved = accepted[going[accepted]]
    return points, ~going


def settle(function: Function, starts: Array, limits: Array, share: float, most: int) -> Array:
    """Returns the critical point that full Newton steps find within `limits` of each start.

    It is NaN where they lead further away.
    """
    points, going = starts.copy(), np.ones(starts.shape[1], bool)
    for _ in range(most):
        active = np.flatnonzero(going)
        if not len(active):
            break
        here = points[:, active]
        steps = newton_steps(function, here, function.gradient(here), False)
        points[:, active] = function.confine(here + steps)
        is_near = (np.abs(points[:, active] - starts[:, active]) <= limits[:, active]).all(axis=0)
        points[:, active[~is_near]] = np.nan
        going[active] = _is_long(function, points[:, active], steps, share)
    return points


def _is_long(function: Function, points: Array, steps: Array, share: float) -> Array:
    """Returns whether each step is long enough for its search to go on."""
    negligible = _FINAL_STEP * tolerances(function, points, share) + 4 * EPS * np.abs(points)
    return np.asarray((np.abs(steps) > negligible).any(axis=0))
