"""Checks a minimum of a Python function that no Hessian shows, such as that of x⁴ or |x|.

If a continuous function is higher all over a closed surface than at its centre, a minimum lies
inside. The surface is an ellipsoid within the tolerance, shaped so that the function rises about
equally all over it. A valley that leads out is then wide enough for a search to find.
"""

from __future__ import annotations

import numpy as np

from gradrace.base.arrays import Array
from gradrace.solvers.ellipsoids import EVEN, Ellipsoid, on_sphere
from gradrace.solvers.vicinity import Bottom, Vicinity

MOST_VARIABLES = 12
# The lowest point of the wall must rise by this share of the highest.
_LOWEST_WALL = 0.01
# The wall is sampled at random, and then searched from its lowest few samples.
_SAMPLES_PER_VARIABLE, _SEARCHES = 8, 3
# A thinner ellipsoid would show only the rounding of its points.
_FEWEST_SPACINGS = 30
# At these shares of the way out, the rise may be at most `_SLACK` times that share of the wall's.
_INNER_SHARES, _SLACK = np.array([1 / 2, 1 / 4, 1 / 8]), 1.2


def walled_bottom(here: Vicinity) -> Bottom | None:
    """Returns the minimum nearby, if the values rise all around it. `here` is moved to it."""
    free = ~here.held()
    if not 0 < free.sum() <= MOST_VARIABLES or here.function.jac_error(here.point):
        return None
    wall = Ellipsoid(here, free)
    if wall.settle() and _encloses_minimum(here, wall) and here.held()[~free].all():
        return Bottom(here.point, wall.extent, here.tolerance())
    return None


def _encloses_minimum(here: Vicinity, wall: Ellipsoid) -> bool:
    if not wall.resolution > _FEWEST_SPACINGS:
        return False
    directions = _sampled_directions(wall.size)
    rises = wall.rises(directions)
    height = rises.max()
    least = max(_LOWEST_WALL * height, here.rounding)
    if not (np.isfinite(rises).all() and rises.min() > least) or _is_on_a_ridge(here, wall, height):
        return False
    if here.function.has_jac and not _is_level_by_jac(here, wall, height):
        return False
    starts = directions.T[rises.argsort()[:_SEARCHES]]
    lowest = (wall.lowest_near(start, height, _LOWEST_WALL) for start in starts)
    return all(_rises_steadily(wall, direction, least) for direction in lowest)


def _sampled_directions(size: int) -> Array:
    """Returns both ends of each axis and, where there are several axes, random directions."""
    ends = np.hstack([np.eye(size), -np.eye(size)])
    if size == 1:
        return ends
    samples = np.random.default_rng(0).normal(size=(size, size * _SAMPLES_PER_VARIABLE))
    return np.hstack([ends, on_sphere(samples)])


def _rises_steadily(wall: Ellipsoid, direction: Array, least: float) -> bool:
    """Returns whether the wall is high enough in this direction, and falls towards the centre.

    Noise would be as high at any distance.
    """
    outermost, *inner = wall.rises(direction * np.append(1, _INNER_SHARES))
    return bool(outermost > least and (np.array(inner) < _SLACK * _INNER_SHARES * outermost).all())


def _is_level_by_jac(here: Vicinity, wall: Ellipsoid, height: float) -> bool:
    """Returns whether the given gradient is no steeper at the centre than the wall allows."""
    slopes = here.function.slope(here.point) @ wall.axes
    return not (np.abs(slopes) > EVEN * height).any()


def _is_on_a_ridge(here: Vicinity, wall: Ellipsoid, height: float) -> bool:
    """Returns whether it curves downwards at the centre, as between two wells inside the wall."""
    inner = np.hstack([np.eye(wall.size) / 4**power for power in range(1, 7)])
    noise = here.rounding + height / wall.resolution
    return bool((wall.mean_rises(inner) < -noise).any())
