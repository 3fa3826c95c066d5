"""Chooses the limits of a chart's axes."""

from collections.abc import Sequence

import numpy as np

from gradrace.base.arrays import Array
from gradrace.report.picture_options import Limits

# The space on each side of the points, as a share of their range.
_MARGIN = 0.13


def window(core: Array, paths: Sequence[Array], square: bool, stretch: float) -> list[Limits]:
    """Returns limits for each axis that hold all the `core` points, which are columns.

    They also hold the points of `paths` that lie within `stretch` times the core's size of it.
    In a `square` window, the axes have about the same length.
    """
    low, high = core.min(axis=1), core.max(axis=1)
    spans = high - low
    is_one_point = spans.max() <= 1e-9 * np.abs(core).max()
    smallest = np.maximum(np.abs(high), 1.0) if is_one_point else 0
    spans = np.maximum(spans, spans.max() * (1 if square else 1e-3))
    spans = np.maximum(spans, smallest)

    points, room = np.column_stack([core, *paths]), stretch * spans
    is_near = (points >= (low - room)[:, None]) & (points <= (high + room)[:, None])
    points = points[:, is_near.all(axis=0)]

    low, high = points.min(axis=1), points.max(axis=1)
    sizes = np.maximum(high - low, smallest)
    sizes = np.maximum(sizes, 0.75 * sizes.max() if square else 0.3 * spans)
    return limits_around((low + high) / 2, sizes * (0.5 + _MARGIN))


def limits_around(middles: Array, half_widths: Array) -> list[Limits]:
    """Returns limits for each axis that reach equally far to both sides of its middle."""
    pairs = zip(middles, half_widths, strict=True)
    return [(float(middle - half), float(middle + half)) for middle, half in pairs]


def pulled_in(points: Array, limits: Sequence[Limits]) -> Array:
    """Returns the points, with those far outside the limits moved straight towards the middle.

    They stay out of sight, but their numbers become small enough to draw.
    """
    low, high = np.array(limits).T[:, :, None]
    offsets = (points - (low + high) / 2) / (high - low)
    excess = np.abs(offsets).max(axis=0) / 4
    return np.where(excess <= 1, points, (low + high) / 2 + offsets / excess * (high - low))
