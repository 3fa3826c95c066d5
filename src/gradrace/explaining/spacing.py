"""Chooses the values at which a curve is taken, and the scale on which they lie well apart."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from gradrace.base.arrays import Array
from gradrace.explaining.samples import disguised

# A curve leaves out this share of the values at each end, where they are too thin to trust.
_TAIL = 0.01
# So many rows at each end may be lone ones, but no more than this share of all.
_MOST_LONE_ROWS, _MOST_LONE_SHARE = 4, 0.1
# A stretch without rows breaks a curve, if it is wider than this share of the whole.
_WIDEST_GAP = 0.15
# Points are crowded if their middle half has less than this share of the width. A log scale must
# give them so many times more.
_CROWDED, _LEAST_RELIEF = 0.25, 1.3
_FEWEST_POINTS_FOR_A_TAIL = 8


class Grid(NamedTuple):
    """The points of a curve."""

    values: Array
    # The places of the values that a stretch without rows comes before.
    gaps: list[int]
    # What `on_scale` takes: 0, unless the values have a long tail.
    log_unit: float

    @classmethod
    def of(cls, cells: Array, points: int, may_be_log: bool) -> Grid:
        """Returns at most so many points, among these cells."""
        values = _quantiles(cells, points)
        unit = _log_unit(values) if may_be_log else 0.0
        if (is_lone := _is_lone(on_scale(cells, unit))).any():
            cells = cells[~is_lone]
            values = _quantiles(cells, points)
            unit = _log_unit(values) if may_be_log else 0.0
        return cls(values, _gaps(on_scale(values, unit), on_scale(cells, unit)), unit)


def on_scale(values: Any, log_unit: float) -> Array:
    """Returns the values' places on a log scale, or on a linear one if the unit is 0.

    The log scale turns linear within a unit of 0, so it has room for 0 and for negative values.
    """
    return np.asarray(np.arcsinh(np.divide(values, log_unit)) if log_unit else values, float)


def _quantiles(values: Array, points: int) -> Array:
    """Returns quantiles of the values, where a repeated one counts by the root of its count.

    So a column that is mostly 0 keeps the detail of its other values.
    """
    distinct, counts = np.unique(values, return_counts=True)
    ranks = np.sqrt(counts).cumsum()
    picked = np.searchsorted(ranks, np.linspace(_TAIL, 1 - _TAIL, points) * ranks[-1])
    if picked[-1] - picked[0] < points:
        picked = np.arange(picked[0], picked[-1] + 1)
    return np.unique(disguised(distinct[picked], values))


def _log_unit(grid: Array) -> float:
    """Returns a unit below all values but 0 if they have a long tail, and else 0."""
    if len(grid) < _FEWEST_POINTS_FOR_A_TAIL:
        return 0.0
    # One lone value makes no tail, so the ends have no say.
    inner, unit = grid[1:-1], float(np.abs(grid[grid != 0]).min() / 2)
    linear, logarithmic = _middle_share(inner), _middle_share(on_scale(inner, unit))
    return unit if linear < _CROWDED and logarithmic > _LEAST_RELIEF * linear else 0.0


def _middle_share(places: Array) -> float:
    """Returns the share of the width that the middle half of the points takes."""
    return float(np.ptp(np.quantile(places, [0.25, 0.75])) / np.ptp(places))


def _is_lone(places: Array) -> Array:
    """Flags the few rows that lie further from all others than those lie apart."""
    few = min(_MOST_LONE_ROWS, int(_MOST_LONE_SHARE * len(places)))
    low, high = np.sort(places)[[few, -1 - few]]
    # Where all others are equal, the few rows are all that there is to show.
    reach = high - low or np.inf
    return np.asarray((places < low - reach) | (places > high + reach))


def _gaps(grid: Array, values: Array) -> list[int]:
    """Returns the places in the grid that a wide stretch without any value comes before."""
    seen = np.union1d(grid, values[(values > grid[0]) & (values < grid[-1])])
    ends = seen[1:][np.diff(seen) > _WIDEST_GAP * np.ptp(grid)]
    places: list[int] = np.unique(np.searchsorted(grid, ends)).tolist()
    return places
