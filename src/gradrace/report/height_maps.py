"""Evaluates the loss over a window of a plane, and scales it to heights that contour well."""

from collections.abc import Sequence

import numpy as np

from gradrace.base.arrays import Array
from gradrace.base.wording import number
from gradrace.problems.problem import Solvable
from gradrace.report.chart import HeightMap
from gradrace.report.picture_options import Limits
from gradrace.report.planes import Plane

# The points along each side of a grid.
_FULL_RESOLUTION, _LOWEST_RESOLUTION = 181, 9
# The work for a grid at full resolution, in units of `Compiled.effort`.
_MOST_EFFORT = 6e9
_NUMBERS_AT_ONCE = 2**22
# A median loss below this share of the range is lifted to the height that follows.
_LOW_MEDIAN, _MEDIAN_HEIGHT = 0.35, 0.62


def height_map(
    problem: Solvable, plane: Plane, limits: Sequence[Limits], resolution: int = _FULL_RESOLUTION
) -> HeightMap:
    """Returns the loss over a window. A costly loss is evaluated coarsely, and interpolated."""
    count = _affordable_resolution(problem, resolution)
    x, y = (np.linspace(*ends, count) for ends in limits)
    grid = np.array([each.ravel() for each in np.meshgrid(x, y)])
    parts = np.array_split(grid, count**2 * len(plane.origin) // _NUMBERS_AT_ONCE + 1, axis=1)
    losses = np.concatenate([problem.evaluate(plane.points(part)) for part in parts])
    losses = losses.reshape(count, count)
    if count < resolution / 3 and np.isfinite(losses).all():
        from scipy.interpolate import RectBivariateSpline

        spline = RectBivariateSpline(y, x, losses)
        x, y = (np.linspace(*ends, resolution) for ends in limits)
        losses = spline(y, x).clip(min=losses.min() - np.ptp(losses) / count**2)
    return HeightMap(x, y, *heights(losses))


def _affordable_resolution(problem: Solvable, wanted: int) -> int:
    effort = _MOST_EFFORT * (wanted / _FULL_RESOLUTION) ** 2
    points = effort / problem.effort(None)
    if problem.in_python:
        # Its effort is that of a gradient, which takes a call for each variable.
        points *= len(problem.start)
    return int(np.clip(points**0.5, _LOWEST_RESOLUTION, wanted))


def usable_range(losses: Array) -> Limits:
    """Returns the range of the losses, without the spikes of poles."""
    finite = losses[np.abs(losses) < 1e300]
    if not finite.size:
        return 0.0, 1.0
    least, low, middle, high, most = np.quantile(finite, [0, 0.01, 0.5, 0.99, 1])
    spread = high - low or most - least
    bottom, top = max(least, low - 3 * spread), min(most, high + 3 * spread)
    has_room = top - bottom > 1e-13 * abs(middle) + 1e-280
    return float(bottom), float(top if has_room else bottom + max(abs(middle), 1.0))


def heights(losses: Array) -> tuple[Array, dict[float, str]]:
    """Returns the losses as heights from 0 to 1, and labels for some heights.

    The scale is linear, unless most of the losses are low. Then it is logarithmic above the
    lowest loss, so that contours reach into the valleys.
    """
    bottom, top = usable_range(losses)
    shares = ((losses - bottom) / (top - bottom)).clip(0, 1)
    compression = _compression_for(shares)
    even_heights = np.linspace(0.1, 0.9, 5)
    values = bottom + np.expm1(even_heights * np.log1p(compression)) / compression * (top - bottom)
    # The ticks get round values, and then the heights that belong to those.
    units = 10 ** np.floor(np.log10(np.gradient(values) / 3))
    values = np.round(values / units) * units
    tick_heights = _compressed(((values - bottom) / (top - bottom)).clip(0, 1), compression)
    labels = (number(value, 12 if abs(value) < 1e6 else 4) for value in values)
    return _compressed(shares, compression), dict(zip(tick_heights.tolist(), labels, strict=True))


def _compressed(shares: Array | float, compression: Array | float) -> Array:
    """Maps 0 to 0 and 1 to 1. The greater the compression, the more a small share is lifted."""
    return np.asarray(np.log1p(compression * shares) / np.log1p(compression))


def _compression_for(shares: Array) -> float:
    """Returns the least compression that lifts a low median to a good height."""
    finite = shares[np.isfinite(shares)]
    median = float(np.median(finite)) if finite.size else 1.0
    choices = np.append(1e-3, np.geomspace(1, 1e12, 97))
    if median >= _LOW_MEDIAN:
        return float(choices[0])
    return float(choices[np.argmax(_compressed(median, choices) >= _MEDIAN_HEIGHT)])


def height_at(surface: HeightMap, coordinates: Array) -> Array:
    """Returns the height at each point by bilinear interpolation, or NaN outside the map."""
    x, y = (
        np.interp(values, grid, np.arange(len(grid)), left=np.nan, right=np.nan)
        for values, grid in zip(coordinates, (surface.x, surface.y), strict=True)
    )
    column, row = (np.nan_to_num(at).astype(int).clip(0, len(surface.x) - 2) for at in (x, y))
    across, up, z = x - column, y - row, surface.heights
    below = (1 - across) * z[row, column] + across * z[row, column + 1]
    above = (1 - across) * z[row + 1, column] + across * z[row + 1, column + 1]
    return np.asarray((1 - up) * below + up * above)
