"""Bounded samples of rows, and summaries of a column that give away none of its cells."""

from __future__ import annotations

import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gradrace.base.arrays import Array, is_sparse, is_uniform
from gradrace.rows.chunked import ChunkedRows
from gradrace.rows.rows import Chunk, Rows

# A sample has at most so many rows. Wide rows are fewer, to keep within so many cells.
MOST_ROWS, _FEWEST_ROWS, _MOST_CELLS = 10_000, 200, 2**20
# A value that so many rows share belongs to none of them, and needs no rounding.
_FEWEST_ROWS_TO_SHOW = 5


class Sample(NamedTuple):
    """A copy of some rows, which outlives their table."""

    features: Any
    targets: Array
    # How much each row counts in the loss, and how many observations it stands for.
    weights: Array
    counts: Array

    @classmethod
    def of(cls, rows: Rows, share: float = 1.0) -> Sample:
        """Returns random rows. `share` is the part of the usual size that they may take."""
        first = rows.first
        cells_in_a_row = first.values.size / len(first.targets) + 1
        most = min(max(_MOST_CELLS / cells_in_a_row, _FEWEST_ROWS), MOST_ROWS) * share
        # A Dask frame's partitions are not shuffled, so its first may be unlike the others.
        is_typical = not (isinstance(rows, ChunkedRows) and rows.parallel)
        if is_typical and first.count >= min(most, rows.count):
            return _drawn(most / first.count, first)
        features, *others = zip(*rows.map(partial(_drawn, most / rows.count)), strict=True)
        return cls(_stacked(features), *map(np.concatenate, others))

    @property
    def size(self) -> int:
        return len(self.targets)

    def picked(self, places: Array) -> Sample:
        return Sample(*(part[places] for part in self))

    def observations(self) -> Any:
        """Returns the features of rows that each stand for equally many observations."""
        if is_uniform(self.counts):
            return self.features
        most = max(self.size, min(MOST_ROWS, _MOST_CELLS // self.features.shape[1]))
        size = min(max(math.ceil(self.counts.sum()), self.size), most)
        return self.features[evenly(self.counts, size)]


def _drawn(share: float, rows: Chunk) -> Sample:
    picked = np.arange(rows.count)
    if share < 1:
        size = math.ceil(share * rows.count)
        picked = np.sort(np.random.default_rng(0).choice(rows.count, size, replace=False))
    places = rows.used(picked)
    weights = np.ones(len(picked)) if rows.weights is None else rows.weights[places]
    counts = np.ones(len(picked)) if rows.counts is None else rows.counts[places]
    return Sample(rows.features[places], rows.targets[places], weights, counts)


def _stacked(parts: tuple[Any, ...]) -> Any:
    if not is_sparse(parts[0]):
        return np.concatenate(parts)
    from scipy.sparse import vstack

    return vstack(parts, format="csr")


def evenly(weights: Array, size: int) -> Array:
    """Returns so many places at even steps, each as often as its weight says."""
    ends = weights.cumsum()
    return np.asarray(np.searchsorted(ends, (np.arange(size) + 0.5) / size * ends[-1]))


def standard_ranks(values: Array) -> Array:
    """Returns the ranks with a mean of 0 and a length of 1, or zeros if all values are equal."""
    _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
    ranks = (counts.cumsum() - counts / 2 - len(values) / 2)[places]
    return np.asarray(ranks / (np.linalg.norm(ranks) or 1.0))


def disguised(chosen: Array, values: Array) -> Array:
    """Returns the `chosen` values, with those that few rows have rounded within the range of all.

    They keep no more digits than tell them from their chosen neighbours.
    """
    distinct, places = np.unique(chosen, return_inverse=True)
    ordered = np.sort(values)
    rows = np.searchsorted(ordered, distinct, "right") - np.searchsorted(ordered, distinct)
    gaps = np.diff(distinct, prepend=-np.inf, append=np.inf)
    nearest = np.minimum(gaps[:-1], gaps[1:])
    for at in np.flatnonzero((rows < _FEWEST_ROWS_TO_SHOW) & np.isfinite(nearest)):
        digits = min(-math.floor(math.log10(nearest[at])), 300)
        value, step = round(float(distinct[at]), digits), 10.0**-digits
        inwards = int(value < ordered[0]) - int(value > ordered[-1])
        distinct[at] = round(value + inwards * step, digits)
    return np.asarray(distinct[places])
