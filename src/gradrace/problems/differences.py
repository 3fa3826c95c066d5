"""Finite differences that never step outside a box."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gradrace.base.arrays import Array
from gradrace.tracing.intervals import Interval

# Near the best relative steps for a first and for a second derivative in float64.
SLOPE_STEP, CURVATURE_STEP = 6e-6, 1e-4


def step_sizes(point: Array, relative: float) -> Array:
    return np.asarray(relative * np.maximum(np.abs(point), 1.0))


def derivatives(
    function: Callable[[Array], Any], point: Array, relative: float, box: Interval
) -> Array:
    """One row for each variable: central where there is room, else one-sided of the same order."""
    rows = []
    for place, (x, low, high) in enumerate(zip(point.tolist(), *box, strict=True)):

        def at(value: float, place: int = place) -> Any:
            moved = point.copy()
            moved[place] = value
            return function(moved)

        step = relative * max(abs(x), 1.0)
        if low <= x - step and x + step <= high:
            rows.append((at(x + step) - at(x - step)) / ((x + step) - (x - step)))
        else:
            step = min(step, (high - x) / 3) if high - x > x - low else -min(step, (x - low) / 3)
            here = at(x)
            change = 4 * (at(x + step) - here) - (at(x + 2 * step) - here)
            rows.append(change / (2 * step or 1.0))
    return np.array(rows)
