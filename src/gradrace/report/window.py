"""Chooses the limits of a chart's axes."""

from collections.abc import Sequence

import numpy as np

from gradrace.base.arrays import Array
from gradrace.report.picture_options import Limits

_MARGIN = 0.13


def window(core: Array, paths: Sequence[Array], square: bool, stretch: float) -> list[Limits]:
    """Limits that hold the core, and the paths within `stretch` times its size."""
    low, high = core.min(axis=1), core.max(axis=1)
    spans = high - low
    fallback = np.maximum(np.abs(high), 1.0) if spans.max() <= 1e-9 * np.abs(core).max() else 0
    spans = np.maximum(np.maximum(spans, spans.max() * (1 if square else 1e-3)), fallback)
    points = np.column_stack([core, *paths])
    room = stretch * spans
    near = (points >= (low - room)[:, None]) & (points <= (high + room)[:, None])
    points = points[:, near.all(axis=0)]
    low, high = points.min(axis=1), points.max(axis=1)
    middles, sizes = (low + high) / 2, np.maximum(high - low, fallback)
    sizes = np.maximum(sizes, 0.75 * sizes.max() if square else 0.3 * spans) * (0.5 + _MARGIN)
    return [(float(m - size), float(m + size)) for m, size in zip(middles, sizes, strict=True)]
