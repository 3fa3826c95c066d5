"""Whether a function falls without limit, seen by following it to the end of the number range."""

from collections.abc import Iterable

import numpy as np

from gradrace.problems.function import Function
from gradrace.problems.problem import Array
from gradrace.tracing.intervals import EPS

_NEAR = 2.0 ** np.arange(-10, 20, 0.5)
_FAR = 2.0 ** np.arange(20, 1000, 16)
_SHRINKING = 2.0 ** -np.append(np.arange(0, 8, 0.5), np.arange(8, 500, 16))
_MOST_AXES = 8
_LAST_FALLS = 6
# A fall that ends in NaN must have grown by this factor, or it may be the edge of the domain.
_VAST = 1e20


def falls_from(function: Function, point: Array, heading: Array, into_poles: bool) -> bool:
    """Without ever rising, along the run's heading or a direction near its way down."""
    downhill = -function.gradient(point[:, None])[:, 0]
    ways = [way / np.abs(way).max() for way in (heading, downhill) if np.abs(way).max() > 0]
    # Along a valley only the exact direction stays out of the walls.
    ways += [np.round(way, digits) for way in ways for digits in (0, 2)]
    steepest = np.argsort(-np.abs(downhill))[:_MOST_AXES]
    axes = (steepest[:, None] == np.arange(len(point))) * np.sign(downhill)
    scale = max(function.reach, float(np.abs(point).max()))
    distances = np.concatenate([[0], scale * _NEAR, scale * _FAR])
    rays = [point[:, None] + np.outer(way, distances) for way in np.unique([*ways, *axes], axis=0)]
    if into_poles:
        # A pole, as of log(x), usually lies where variables are 0.
        shrunk = [axis != 0 for axis in axes if axis @ point < 0] + [np.ones(len(point), bool)]
        rays += [point[:, None] * np.where(own[:, None], _SHRINKING, 1) for own in shrunk]
    return any(map(_falls_for_ever, _values_along(function, rays)))


def falls_somewhere(function: Function) -> bool:
    """Far from the start, in any of some dozens of directions."""
    size, rng = len(function.start), np.random.default_rng(0)
    ways = np.vstack([np.eye(min(size, _MOST_AXES), size), rng.normal(size=(12, size))])
    distances = function.reach * np.append(_NEAR[20:], _FAR)
    rays = [function.start[:, None] + np.outer(way, distances) for way in (*ways, *-ways)]
    return any(_falls_for_ever(values, _LAST_FALLS) for values in _values_along(function, rays))


def _values_along(function: Function, rays: list[Array]) -> Iterable[Array]:
    if not function.in_python:
        ends = np.cumsum([ray.shape[1] for ray in rays])
        return np.split(function.evaluate(np.hstack(rays)), ends[:-1])
    return (_until_hopeless(function, ray) for ray in rays)


def _until_hopeless(function: Function, ray: Array) -> Array:
    """A user's function is not called ever further out once it has clearly turned upwards."""
    values: list[float] = []
    for point in ray.T:
        values.append(float(function.evaluate(point[:, None])[0]))
        rising = len(values) > _LAST_FALLS and (np.diff(values[-_LAST_FALLS:]) > 0).all()
        if not np.isfinite(values[-1]) or (rising and values[-1] > values[0]):
            break
    return np.array(values)


def _falls_for_ever(values: Array, last: int = 0) -> bool:
    """Never rising or, given `last`, not in that many final steps."""
    finite = np.isfinite(values)
    count = len(values) if finite.all() else int(finite.argmin())
    falls = -np.diff(values[:count])
    if len(falls) < 2 or (falls < -8 * EPS * np.abs(values[1:count]))[-last:].any():
        return False
    # Towards a limit the falls die away. For a logarithm they stay the same.
    if not falls[-1] >= 0.99 * falls[-2] > 8 * EPS * abs(values[count - 2]):
        return False
    if count == len(values) or values[count] == -np.inf:
        return True
    return bool(np.isnan(values[count]) and falls[-1] > _VAST * falls[falls > 0][0])
