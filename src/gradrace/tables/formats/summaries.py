"""Rows of statistics below a table, such as its mean and standard deviation."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from gradrace.base.errors import InputError
from gradrace.tables.formats.cells import Indices

Floats = NDArray[np.float64]

# What each statistic is called. A label only says where to look, and the numbers decide.
_LABELS = {
    "sum": r"totals?|sums?|summe|gesamt|[合总共] *计|总和|求和",
    "mean": r"means?|averages?|avg|ave|平均|均值",
    "sd": r"s\.? ?d|std|st\.? ?dev\w*|standard dev\w*|sigma|σ|标准偏?差",
    "variance": r"var|variance|方差",
    "sem": r"s\.? ?e(\.? ?m)?|(std?\.?|standard) ?err\w*|标准误",
    "median": r"med|median|50%|中位|中值",
    "min": r"min|minimum|lowest|smallest|最[小低]",
    "max": r"max|maximum|highest|largest|最[大高]",
    "count": r"n|count|计数|个数|例数|样本[量数]",
    "other": r"cv|rsd|ci|range|iqr|q[13]|[27]5%|mode|skew\w*|kurt\w*|变异系数|极差|众数",
}
_LABEL_PATTERNS = {
    name: re.compile(rf"(?<![a-z\d])({label})(?![a-z\d])", re.IGNORECASE)
    for name, label in _LABELS.items()
}
# A row of data may well equal the minimum or the median, so those need their label.
_TELLING_WITHOUT_LABEL = ("mean", "sum", "sd", "variance", "sem")
# Rows without labels are refused only if data would agree so closely less often than this.
_LARGEST_CHANCE = 1e-8
# A labelled value may be off by this share of its column's deviation, as the data are rounded too.
_LABELLED_SLACK = 0.01
# About the precision of a 32-bit float.
_RELATIVE_SLACK = 1e-6
_MOST_SUMMARY_ROWS, _FEWEST_DATA_ROWS = 12, 2
# A few columns show a summary as well as all would, and cost next to nothing.
_MOST_COLUMNS = 6
# The last rows are kept whole. Of those before them, only the moments are kept.
KEPT_ROWS = 500
# A row's label is short, and stands in one of the first columns of words.
_LONGEST_LABEL, MOST_LABEL_COLUMNS = 40, 5


class _Moments(NamedTuple):
    """Sums and extremes for each column, of the values' distances from one of them."""

    rows: Floats
    total: Floats
    squares: Floats
    low: Floats
    high: Floats

    @classmethod
    def of(cls, columns: Floats) -> _Moments:
        """Returns the moments along the last axis, without the blanks."""
        blank = np.isnan(columns)
        filled = np.where(blank, 0, columns) if blank.any() else columns
        return cls(
            columns.shape[-1] - np.count_nonzero(blank, axis=-1),
            filled.sum(axis=-1),
            np.einsum("...i,...i", filled, filled),
            np.fmin.reduce(columns, axis=-1, initial=np.inf),
            np.fmax.reduce(columns, axis=-1, initial=-np.inf),
        )

    def joined(self, other: _Moments) -> _Moments:
        return _Moments(
            self.rows + other.rows,
            self.total + other.total,
            self.squares + other.squares,
            np.fmin(self.low, other.low),
            np.fmax(self.high, other.high),
        )


class _Statistics:
    """The statistics of the rows above a place in the table, to compare lower rows with."""

    def __init__(self, earlier: _Moments, kept: Floats, origin: Floats) -> None:
        rows, total, squares, low, high = earlier.joined(_Moments.of(kept - origin[:, None]))
        # Spreadsheets and NumPy differ in whether they divide by n or by n - 1.
        variances = np.maximum(squares - total**2 / rows, 0) / np.array([rows - 1, rows])
        self._kept, self._is_whole = kept, not earlier.rows.any()
        self.deviation = np.sqrt(variances[0])
        self._values = {
            "sum": total + rows * origin,
            "mean": total / rows + origin,
            "sd": np.sqrt(variances),
            "variance": variances,
            "sem": np.sqrt(variances / rows),
            "min": low + origin,
            "max": high + origin,
            "count": rows,
        }

    def agree(self, name: str, cells: Floats, slack: Floats) -> NDArray[np.bool_]:
        """Returns which cells lie within `slack` of their column's statistic of this name."""
        if name != "median":
            values = self._values.get(name, np.nan)
        elif self._is_whole:
            values = np.array([_median(column) for column in self._kept])
        else:
            # The rows are gone, but no median lies further from the mean than one deviation.
            values, slack = self._values["mean"], slack + self.deviation
        return np.asarray((np.abs(np.atleast_2d(values) - cells) <= slack).any(axis=0))


class Summaries:
    """Watches a table's blocks of rows go by, and then checks whether its last rows are data."""

    # These have a row or an entry for each watched column, and are set by the first block.
    _kept: Floats
    _earlier: _Moments
    _origin: Floats

    def __init__(self) -> None:
        self._columns: Indices | None = None
        self._labels: list[pl.Series] = []
        self._lines: Indices = np.zeros(0, np.int64)

    @np.errstate(all="ignore")
    def add(self, numbers: Floats, lines: Indices, labels: Iterable[pl.Series]) -> None:
        """Takes a block. `labels` has the last `KEPT_ROWS` cells of each column of names."""
        if not len(lines):
            return
        if self._columns is None:
            self._columns = self._start(numbers[:KEPT_ROWS])
        columns = np.hstack([self._kept, numbers.T[self._columns]])
        earlier, self._kept = columns[:, :-KEPT_ROWS], columns[:, -KEPT_ROWS:].copy()
        earlier -= self._origin[:, None]
        self._earlier = self._earlier.joined(_Moments.of(earlier))
        self._lines = np.append(self._lines, lines[-KEPT_ROWS:])[-KEPT_ROWS:]
        latest = list(labels)
        if self._labels:
            latest = [pl.concat(pair) for pair in zip(self._labels, latest, strict=True)]
        self._labels = [cells.tail(KEPT_ROWS) for cells in latest]

    def _start(self, first_rows: Floats) -> Indices:
        """Returns the columns to watch: the last that hold numbers, since the target is there."""
        columns = np.flatnonzero(~np.isnan(first_rows).all(axis=0))[-_MOST_COLUMNS:]
        self._origin = np.fmin.reduce(first_rows[:, columns], axis=0)
        self._kept = np.zeros((len(columns), 0))
        self._earlier = _Moments.of(self._kept)
        return columns

    @np.errstate(all="ignore")
    def refuse(self, place: Callable[[int], str]) -> None:
        """Refuses the table if it ends in rows that hold statistics of the rows above them."""
        length = len(self._lines)
        first = max(length - _MOST_SUMMARY_ROWS, _FEWEST_DATA_ROWS)
        if first >= length or not len(self._kept):
            return
        rows = self._kept[:, first:].T
        slacks = _last_digits(rows) / 2 + _RELATIVE_SLACK * np.abs(rows)
        named = [_named_statistics(cells, len(rows)) for cells in self._labels]
        for at in range(len(rows)):
            above = _Statistics(self._earlier, self._kept[:, : first + at], self._origin)
            block = above, rows[at:], slacks[at:]
            if any(_hold_named(*block, names[at:]) for names in named) or _hold_unnamed(*block):
                raise InputError(
                    "{place} sums up the rows above it with a statistic such as their mean, and is "
                    "not data. Remove that line, and any like it below.",
                    place=place(int(self._lines[first + at])),
                )


def _median(column: Floats) -> float:
    filled = column[~np.isnan(column)]
    return float(np.median(filled)) if len(filled) else np.nan


def _last_digits(values: Floats) -> Floats:
    """Returns the place value of each number's last digit, such as 0.01 for 4.13."""
    texts = (np.format_float_positional(value) for value in values.flat)
    decimals = np.array([len(text.partition(".")[2]) for text in texts])
    return np.asarray(10.0 ** -decimals.reshape(values.shape))


def _named_statistics(labels: pl.Series, rows: int) -> list[list[str]]:
    """Returns the statistics that each of the last rows' labels names. A category names none."""
    cells = labels.to_list()
    return [
        [name for name, pattern in _LABEL_PATTERNS.items() if pattern.search(label)]
        if len(label) <= _LONGEST_LABEL and cells.count(label) == 1
        else []
        for label in cells[-rows:]
    ]


def _hold_named(above: _Statistics, rows: Floats, slacks: Floats, names: list[list[str]]) -> bool:
    """Returns whether the rows are labelled as statistics, and one holds what its label says."""
    if not names[0] or 2 * sum(map(bool, names)) < len(names):
        return False
    for cells, slack, named in zip(rows, slacks, names, strict=True):
        telling = ~np.isnan(cells) & (above.deviation > 0)
        for name in named:
            agreeing = above.agree(name, cells, slack + _LABELLED_SLACK * above.deviation)
            if 2 * (agreeing & telling).sum() > telling.sum():
                return True
    return False


def _hold_unnamed(above: _Statistics, rows: Floats, slacks: Floats) -> bool:
    """Returns whether the rows hold several statistics, too closely for it to be chance.

    One is not enough, since the centre point of a designed experiment is the mean of the others.
    """
    found: dict[str, float] = {}
    for cells, slack in zip(rows, slacks, strict=True):
        # A 0 is both the sum and the mean of centred data.
        telling = (np.abs(cells) > 0) & (above.deviation > 0)
        chance = np.minimum(2 * slack / above.deviation, 1)[telling].prod()
        held = (
            name
            for name in _TELLING_WITHOUT_LABEL
            if above.agree(name, cells, slack)[telling].all()
        )
        if telling.any() and (name := next(held, None)):
            found[name] = chance
        elif not found:
            return False
    return len(found) > 1 and bool(np.prod(list(found.values())) < _LARGEST_CHANCE)
