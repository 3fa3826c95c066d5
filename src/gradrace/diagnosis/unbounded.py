"""Tests whether a function falls without limit, by following rays out to the edge of float64."""

from collections.abc import Iterable

import numpy as np

from gradrace.base.arrays import Array
from gradrace.problems.function import Function
from gradrace.tracing.intervals import EPS

# The distances along a ray, as multiples of the size of its origin.
_NEARBY = 2.0 ** np.arange(-10, 20, 0.5)
_FAR = 2.0 ** np.arange(20, 1000, 16)
# The factors by which a ray towards 0 shrinks its variables.
_SHRINKING = 2.0 ** -np.append(np.arange(0, 8, 0.5), np.arange(8, 500, 16))
_MOST_AXES, _RANDOM_DIRECTIONS = 8, 12
# So many values at the end of a ray show which way the function goes.
_LAST_VALUES = 6
# A fall that ends in NaN must have grown by this factor, or it may be the edge of the domain.
_VAST = 1e20


def falls_from(function: Function, point: Array, heading: Array, into_poles: bool) -> bool:
    """Returns whether f falls without limit along a run's heading, or near its way downhill."""
    downhill = -function.gradient(point[:, None])[:, 0]
    directions = [way / np.abs(way).max() for way in (heading, downhill) if np.abs(way).max() > 0]
    # Along a valley only the exact direction stays out of the walls.
    directions += [np.round(way, digits) for way in directions for digits in (0, 2)]
    steepest = np.argsort(-np.abs(downhill))[:_MOST_AXES]
    axes = (steepest[:, None] == np.arange(len(point))) * np.sign(downhill)
    scale = max(function.reach, float(np.abs(point).max()))
    distances = np.concatenate([[0], scale * _NEARBY, scale * _FAR])
    distinct = dict.fromkeys(tuple(direction.tolist()) for direction in (*directions, *axes))
    rays = [point[:, None] + np.outer(direction, distances) for direction in distinct]
    if into_poles:
        # A pole, as of log(x), usually lies where variables are 0.
        shrunk = [axis != 0 for axis in axes if axis @ point < 0] + [np.ones(len(point), bool)]
        rays += [point[:, None] * np.where(which[:, None], _SHRINKING, 1) for which in shrunk]
    return any(map(_falls_for_ever, _values_along(function, rays)))


def falls_somewhere(function: Function) -> bool:
    """Returns whether f falls without limit far from the start, in one of some dozen directions."""
    axes = np.eye(min(function.size, _MOST_AXES), function.size)
    scattered = np.random.default_rng(0).normal(size=(_RANDOM_DIRECTIONS, function.size))
    directions = np.vstack([axes, scattered, -axes, -scattered])
    distances = function.reach * np.append(_NEARBY[_NEARBY >= 1], _FAR)
    rays = [function.start[:, None] + np.outer(direction, distances) for direction in directions]
    return any(_falls_for_ever(values, _LAST_VALUES) for values in _values_along(function, rays))


def _values_along(function: Function, rays: list[Array]) -> Iterable[Array]:
    """Returns the function's values along each ray, within its bounds."""
    rays = list(map(function.confine, rays))
    if function.in_python:
        return (_values_until_rising(function, ray) for ray in rays)
    ends = np.cumsum([ray.shape[1] for ray in rays])
    return np.split(function.evaluate(np.hstack(rays)), ends[:-1])


def _values_until_rising(function: Function, ray: Array) -> Array:
    """Returns a ray's first values. A user's function is not called far beyond where it turns."""
    values: list[float] = []
    for point in ray.T:
        values.append(float(function.evaluate(point[:, None])[0]))
        rising = len(values) > _LAST_VALUES and (np.diff(values[-_LAST_VALUES:]) > 0).all()
        if not np.isfinite(values[-1]) or (rising and values[-1] > values[0]):
            break
    return np.array(values)


def _falls_for_ever(values: Array, last: int = 0) -> bool:
    """Returns whether a ray's values keep falling: all the way or, given `last`, in those steps."""
    is_finite = np.isfinite(values)
    count = len(values) if is_finite.all() else int(is_finite.argmin())
    falls = -np.diff(values[:count])
    rounding = 8 * EPS * np.abs(values[:count])
    if len(falls) < 2 or (falls < -rounding[1:])[-last:].any():
        return False
    # Towards a limit the falls die away. For a logarithm they stay the same.
    if not falls[-1] >= 0.99 * falls[-2] > rounding[-2]:
        return False
    if count == len(values) or values[count] == -np.inf:
        return True
    return bool(np.isnan(values[count]) and falls[-1] > _VAST * falls[falls > 0][0])
