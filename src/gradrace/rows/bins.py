"""Turns features into positions in an embedding's tables. `kernels/embedding.py` explains those."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from gradrace.base.arrays import Array, is_sparse
from gradrace.kernels import lanes
from gradrace.kernels.threads import StopFlag, run_all
from gradrace.rows.rows import Rows

# A number gets a bin for so many rows, within these limits.
_ROWS_FOR_A_BIN, _FEWEST_BINS, _MOST_BINS = 24, 24, 400
# All numbers together get at most so many, since each bin takes time at every step.
_BINS_IN_ALL = 4000
# Knots are placed by a sample of at most so many rows, and so many cells.
_SAMPLE_ROWS, _SAMPLE_CELLS = 2**16, 2**23
# The commonest levels of a category get an entry each, and the rest share one.
_MOST_LEVELS = 4096
# Of more columns than this, those that are least often 0 are taken.
_MOST_COLUMNS = 1000
_CELLS_AT_ONCE = 2**17
_ROUNDING = 1e-14


class Source(NamedTuple):
    """The features that one embedded column comes from."""

    first: int
    # For a category, the number of its levels, each of which has a feature. For a number, 0.
    levels: int = 0
    # The value that a blank was filled with, or NaN.
    fill: float = np.nan


@dataclass(frozen=True)
class Bins:
    """Where each column's cells fall in its table. Model files store its fields.

    A number has an entry for each knot, which covers the bin up to the next, and then one for a
    blank. Beyond the first and the last knot it stays at that knot. A category's entry 0 stands for
    its rare and unseen levels.
    """

    # For each feature in use: its place, its column, and its entry if it is a level, or else 0.
    features: Array
    columns: Array
    codes: Array
    # The knots of all numbers, one column after the other.
    knots: Array
    # For each column: how many knots are its own, and the value that stands for a blank, or NaN.
    knot_counts: Array
    blanks: Array

    @classmethod
    def of(cls, rows: Rows, sources: Sequence[Source]) -> Bins | None:
        """Returns bins for the columns that vary, or None if none does. It reads no target."""
        sources = _fullest([source for source in sources if _varies(rows, source)], rows)
        if not sources:
            return None
        numbers = [source.first for source in sources if not source.levels]
        cells = dict(zip(numbers, _sampled(rows, numbers), strict=True))
        most_bins = max(
            min(rows.count // _ROWS_FOR_A_BIN, _MOST_BINS, _BINS_IN_ALL // (len(numbers) or 1)),
            _FEWEST_BINS,
        )
        features, codes, knots, blanks = [], [], [], []
        for first, levels, fill in sources:
            if levels:
                shares = rows.moments.means[first : first + levels]
                commonest = np.argsort(-shares, kind="stable")[: min(levels, _MOST_LEVELS)]
                features.append(first + np.sort(commonest))
                codes.append(np.arange(len(commonest)) + 1)
                knots.append(np.zeros(0))
                blanks.append(np.nan)
            else:
                is_blank = cells[first] == fill
                features.append(np.array([first]))
                codes.append(np.zeros(1, np.int64))
                knots.append(_knots(cells[first][~is_blank | is_blank.all()], most_bins))
                blanks.append(fill if is_blank.any() else np.nan)
        return cls(
            features=np.concatenate(features),
            columns=np.repeat(np.arange(len(sources)), list(map(len, features))),
            codes=np.concatenate(codes),
            knots=np.concatenate(knots),
            knot_counts=np.array(list(map(len, knots))),
            blanks=np.array(blanks),
        )

    @property
    def count(self) -> int:
        """The number of columns."""
        return len(self.blanks)

    @property
    def is_full(self) -> bool:
        """Whether the table may have more columns than these."""
        return self.count == _MOST_COLUMNS

    @cached_property
    def firsts(self) -> Array:
        """Each column's first entry, and then the end."""
        levels = np.bincount(self.columns, self.codes > 0).astype(np.int64)
        firsts = lanes.zeros((self.count + 1,), np.int32)
        firsts[1:] = np.cumsum(self.knot_counts + levels + 1)
        return firsts

    @cached_property
    def numbers(self) -> list[tuple[int, Array, Array]]:
        """Each column of numbers, with its knots and their positions."""
        parts = enumerate(np.split(self.knots, self.knot_counts.cumsum()[:-1]))
        return [(at, own, np.arange(len(own), dtype=float)) for at, own in parts if len(own)]

    def is_sound(self, features: int) -> bool:
        """Returns whether every position that it can give lies within its column's table."""
        whole_numbers = self.features, self.columns, self.codes, self.knot_counts
        if any(
            each.dtype != np.int64 or each.ndim != 1 or (each < 0).any() for each in whole_numbers
        ):
            return False
        levels = np.bincount(self.columns, self.codes > 0)
        starts = np.searchsorted(self.columns, self.columns)
        return bool(
            self.blanks.shape == self.knot_counts.shape == levels.shape
            and self.features.shape == self.codes.shape
            and self.features.max() < features
            and self.knots.shape == (self.knot_counts.sum(),)
            and np.isfinite(self.knots).all()
            and ((levels > 0) != (self.knot_counts > 0)).all()
            and (np.diff(self.columns) >= 0).all()
            and (
                self.codes == (np.arange(len(starts)) - starts + 1) * (levels[self.columns] > 0)
            ).all()
        )

    def positions(self, features: Any, dtype: Any = np.float64, spare: int = 0) -> Array:
        """Returns each cell's position, as (rows, columns), with some `spare` columns behind."""
        count = features.shape[0]
        step = _CELLS_AT_ONCE // (self.count if is_sparse(features) else len(self.features)) + 256
        out = lanes.zeros((count, self.count + spare), dtype)

        def fill(first: int, _: StopFlag) -> None:
            some = features if count <= step else features[first : first + step]
            out[first : first + step, : self.count] = self._located(self._values(some)).T

        tasks = [partial(fill, first) for first in range(0, count, step)]
        run_all(tasks, effort=np.inf if tasks[1:] else 0)
        return out

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out `firsts`, since a copy would lack the room that a kernel reads beyond it."""
        return {name: value for name, value in vars(self).items() if name != "firsts"}

    def _values(self, features: Any) -> Array:
        """Returns each column's number, or its level's entry, as (columns, rows)."""
        if is_sparse(features):
            from scipy.sparse import csr_array

            places, shape = (self.features, self.columns), (features.shape[1], self.count)
            gather = csr_array((np.maximum(self.codes, 1.0), places), shape)
            return np.asarray((features @ gather).T.toarray(order="C"))
        cells = features.T[self.features].astype(np.float64, copy=False)
        if not (is_level := self.codes > 0).any():
            return np.asarray(cells)
        # An unseen level has a share of every level, and so is none of them.
        cells[is_level] = (cells[is_level] == 1) * self.codes[is_level, None]
        return np.add.reduceat(cells, np.searchsorted(self.columns, np.arange(self.count)))

    def _located(self, values: Array) -> Array:
        is_blank = values == self.blanks[:, None]
        for column, knots, positions in self.numbers:
            values[column] = np.interp(values[column], knots, positions)
        np.copyto(values, self.knot_counts[:, None], where=is_blank)
        # A kernel checks no position, so none may lie outside its table, whatever the features.
        return np.asarray(np.fmin(np.fmax(values, 0, values), self._last_entries, values))

    @cached_property
    def _last_entries(self) -> Array:
        return np.diff(self.firsts)[:, None] - 1.0


def _varies(rows: Rows, source: Source) -> bool:
    return bool(rows.moments.variances[source.first : source.first + max(source.levels, 1)].any())


def _fullest(sources: list[Source], rows: Rows) -> list[Source]:
    """Returns as many sources as a network may have, in their order."""
    if len(sources) <= _MOST_COLUMNS:
        return sources
    stored = rows.moments.stored
    fullness = [rows.count if source.levels else stored[source.first] for source in sources]
    kept = np.argsort(np.negative(fullness), kind="stable")[:_MOST_COLUMNS]
    return [sources[place] for place in np.sort(kept)]


def _sampled(rows: Rows, features: list[int]) -> Array:
    """Returns some rows' values of these features, as (features, rows)."""
    chunk = rows.first
    width = max(len(features), 1) if chunk.is_sparse else chunk.columns
    picked = chunk.used(chunk.spread_out(min(_SAMPLE_ROWS, _SAMPLE_CELLS // width + 256)))
    cells = chunk.features[picked][:, features]
    return np.array((cells.toarray() if chunk.is_sparse else cells).T, np.float64, order="C")


def _knots(values: Array, most_bins: int) -> Array:
    """Returns quantiles in which a repeated value counts by the root of its count.

    So a column that is mostly 0 keeps the detail of its other values.
    """
    knots, counts = np.unique(values, return_counts=True)
    # Values that differ only by rounding, as two weekdays' cosines may, are one.
    usual = np.median(np.abs(knots))
    firsts = np.flatnonzero(
        np.diff(knots, prepend=-np.inf) > _ROUNDING * np.maximum(np.abs(knots), usual)
    )
    knots, counts = knots[firsts], np.add.reduceat(counts, firsts)
    if len(knots) > most_bins + 1:
        ranks = np.sqrt(counts).cumsum()
        wanted = np.linspace(ranks[0], ranks[-1], most_bins + 1)
        knots = knots[np.unique(np.searchsorted(ranks, wanted).clip(max=len(knots) - 1))]
    return _rounded(knots)


def _rounded(knots: Array) -> Array:
    """Returns the knots with no more digits than keep them apart, so that none is a row's value."""
    if len(knots) == 1:
        return np.zeros(1)
    gaps = np.diff(knots)
    nearest = np.minimum(np.append(gaps, np.inf), np.append(np.inf, gaps))
    steps = 10.0 ** np.floor(np.log10(nearest) - 1).clip(-300)
    return np.unique(np.round(knots / steps) * steps)
