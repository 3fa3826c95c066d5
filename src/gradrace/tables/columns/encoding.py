"""How columns become features. It is learnt from training rows, and stored in a model."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradrace.base.arrays import Numbered
from gradrace.base.errors import InputError
from gradrace.tables.columns.dates import DAY, HOUR, YEAR, Calendar
from gradrace.tables.columns.kinds import (
    Field,
    Kind,
    as_categories,
    as_dates,
    as_numbers,
    with_blank_zeros,
)
from gradrace.tables.columns.levels import BLANK_LEVEL, KnownLevels, has_lone_levels
from gradrace.tables.columns.terms import Bag, tf_idf
from gradrace.tables.formats.raw import RawColumn, read_all
from gradrace.tables.surprises import Surprises

Floats = NDArray[np.float64]

# A table with more features than this is sparse, if a row stores under one in `_SPARSE_RATIO`.
_MOST_DENSE_FEATURES, _SPARSE_RATIO = 300, 10
# In an average over levels, one with n rows has the weight n / (n + _LEVEL_NOISE), since a
# commoner level's effect is known a little better.
_LEVEL_NOISE = 0.1
PERIODS = {"year": YEAR, "week": 7 * DAY, "day": DAY}


@dataclass(frozen=True)
class ColumnEncoding:
    """How one column becomes features. Its fields are stored in model files."""

    name: str
    kind: Kind
    # A number's currency, unit or form of duration, or the order of a date's parts.
    form: str | None = None
    # A category's levels, a date's parts, or a name for each of a text's `buckets`.
    parts: list[str] = field(default_factory=list)
    # Each feature's mean in training, which stands in for a blank or an unseen level.
    # For weighted text, each term's inverse document frequency.
    fills: list[float] = field(default_factory=list)
    buckets: list[int] = field(default_factory=list)
    # The rest of a date's calendar.
    zone: str | int | None = None
    first_year: int = Calendar().first_year
    # Beyond these, a number or a date's days lie far outside those of training.
    limits: list[float] = field(default_factory=list)
    zero_is_blank: bool = False
    # In a formula, a date's one part is counted from here, in seconds since 1970 or midnight.
    origin: float | None = None

    @classmethod
    def like(cls, column: Field) -> ColumnEncoding:
        """Returns an encoding of the column's kind and form, as yet without parts and fills."""
        order, zone, first_year = column.calendar
        return cls(
            column.name,
            column.kind,
            column.form or order,
            zone=zone,
            first_year=first_year,
            zero_is_blank=column.zero_is_blank,
        )

    @property
    def calendar(self) -> Calendar:
        return Calendar(self.form, self.zone, self.first_year)

    @property
    def width(self) -> int:
        return len(self.parts) or 1

    @property
    def features(self) -> list[str]:
        sign = "=" if self.kind == "category" else ":"
        return [f"{self.name}{sign}{part}" for part in self.parts] or [self.name]

    def evened(self, rows: float) -> ColumnEncoding:
        """Returns the encoding with fills that give every level nearly the same weight.

        An unseen level is predicted as an average of the known ones, usually weighted by their
        rows. Where many levels have only one row, equal weights predict it better. Any other
        encoding stays as it is.
        """
        counts = np.array(self.fills) * rows
        if self.kind != "category" or not has_lone_levels(np.count_nonzero(counts < 1.5), rows):
            return self
        weights = counts / (counts + _LEVEL_NOISE)
        return replace(self, fills=(weights / weights.sum()).tolist())

    def elapsed(self, column: Field) -> Field:
        """Returns dates as the numbers that a formula takes, and any other column as it is."""
        if self.origin is None or column.kind != "date":
            return column
        values = self.since_origin(date_part(column.values, self.parts[0]))
        return replace(column, kind="number", values=values)

    def since_origin(self, part: Any) -> Any:
        """Returns the days since 1970, or the hours since midnight, as counted from the origin."""
        if not self.origin:
            return part
        if self.parts == ["days"]:
            return part - self.origin / DAY
        return (part - self.origin / HOUR) % 24

    def write(self, column: Field, out: Floats, surprises: Surprises) -> None:
        """Writes the column's features to `out`, which must hold zeros."""
        if column.bag:
            out[:] = self._term_entries(column.bag, column.values).toarray()
            return
        if self.kind == "category":
            places = self._places(column, surprises)
            out[np.arange(len(places)), places] = 1
            out[places < 0] = self.fills
            return
        if self.origin is not None:
            out[:, 0] = self.elapsed(column).values
        else:
            for at, part in enumerate(self.parts or [""]):
                out[:, at] = date_part(column.values, part) if part else column.values
        out[np.isnan(column.values)] = self.fills

    def entries(self, column: Field, surprises: Surprises) -> Any:
        """Returns the features as a CSR array.

        A number is stored even if it is 0. An unseen level stores nothing, and `unseen_levels`
        makes up for that.
        """
        from scipy.sparse import csr_array

        if column.bag:
            return self._term_entries(column.bag, column.values)
        shape = rows, width = len(column.values), self.width
        if self.kind == "category":
            places = self._places(column, surprises)
            known = places >= 0
            starts = np.append(0, known.cumsum())
            return csr_array((np.ones(starts[-1]), places[known], starts), shape=shape)
        cells = np.zeros(shape)
        self.write(column, cells, surprises)
        places, starts = np.tile(np.arange(width), rows), np.arange(rows + 1) * width
        return csr_array((cells.ravel(), places, starts), shape=shape)

    def _term_entries(self, bag: Bag, rows: Floats) -> Any:
        """Returns the terms of training that these texts have, weighted as they were there.

        `rows` are places in the bag. Terms that training did not have are left out.
        """
        is_weighted = bool(self.fills)
        if bag.weighted != is_weighted:
            bag = replace(bag, weighted=is_weighted)
        counts = bag.counts if len(rows) == len(bag.texts) else bag.counts[rows.astype(int)]
        buckets, rarities = self._terms
        counts = Numbered(bag.buckets, buckets).narrowed(counts)
        return tf_idf(counts, rarities) if is_weighted else counts

    @cached_property
    def _terms(self) -> tuple[NDArray[Any], Floats]:
        """A text's `buckets` and `fills` as arrays, which are slow to make for every call."""
        return np.array(self.buckets), np.array(self.fills)

    @cached_property
    def levels(self) -> KnownLevels:
        return KnownLevels(self.parts, self.fills)

    def _places(self, column: Field, surprises: Surprises) -> NDArray[Any]:
        """Returns each row's place among the levels of training, or -1."""
        levels = [*column.levels, BLANK_LEVEL]
        codes = np.nan_to_num(column.values, nan=len(column.levels)).astype(int)
        places = np.array(list(map(self.levels.place, levels)))[codes]
        if (unknown := places < 0).any():
            unseen = [levels[code] for code in np.unique(codes[unknown])]
            surprises.unseen(self.name, int(unknown.sum()), unseen)
        return np.asarray(places)


def first_features(encodings: Sequence[ColumnEncoding]) -> list[int]:
    """Returns the place of each column's first feature, and then the number of features."""
    return list(accumulate((encoding.width for encoding in encodings), initial=0))


def goes_sparse(encodings: Sequence[ColumnEncoding]) -> bool:
    """Returns whether there is text, or most of the features of a wide table would be 0."""
    width = sum(encoding.width for encoding in encodings)
    stored = sum(1 if encoding.kind == "category" else encoding.width for encoding in encodings)
    return any(encoding.kind == "text" for encoding in encodings) or (
        width > _MOST_DENSE_FEATURES and width > _SPARSE_RATIO * stored
    )


def encode(
    encodings: Sequence[ColumnEncoding],
    columns: Sequence[Field],
    surprises: Surprises | None = None,
    by_column: bool = False,
) -> Any:
    """Returns the columns' features side by side, as an array or a CSR array.

    With `by_column`, a dense array is in Fortran's order.
    """
    surprises = surprises or Surprises()
    if goes_sparse(encodings):
        from scipy.sparse import hstack

        parts = [
            encoding.entries(column, surprises)
            for encoding, column in zip(encodings, columns, strict=True)
        ]
        return hstack(parts, format="csr", dtype=np.float64)
    ends, rows = first_features(encodings), len(columns[0].values)
    features = np.zeros((rows, ends[-1]), order="F" if by_column else "C")
    for encoding, column, first, end in zip(encodings, columns, ends, ends[1:], strict=False):
        encoding.write(column, features[:, first:end], surprises)
    return features


def unseen_levels(encodings: Sequence[ColumnEncoding], features: Any) -> tuple[Any, Any] | None:
    """Returns two matrices whose product is what sparse features lack for unseen levels.

    The first says which category of each row is unseen, and the second holds each category's
    average features. Dense features lack nothing, and give None.
    """
    if isinstance(features, np.ndarray) or not any(
        encoding.kind == "category" for encoding in encodings
    ):
        return None
    from scipy.sparse import block_diag, csr_array

    blocks = (
        csr_array([encoding.fills])
        if encoding.kind == "category"
        else csr_array((0, encoding.width))
        for encoding in encodings
    )
    averages = csr_array(block_diag(list(blocks)))
    return 1 - (features @ (averages != 0).T).toarray(), averages


def date_part(seconds: Floats, part: str) -> Floats:
    """Returns one feature of dates: "days", "hours", or a wave such as "week sin"."""
    if part == "days":
        return seconds / DAY
    if part == "hours":
        # Training had times without a day, which may be durations. A day given later is dropped.
        return np.where(np.abs(seconds) < YEAR, seconds, seconds % DAY) / HOUR
    cycle, wave = part.split()
    # Weeks go by whole days, and the remainder comes first so that equal days give equal values.
    phase = (seconds // DAY * DAY if cycle == "week" else seconds) % PERIODS[cycle] / PERIODS[cycle]
    return np.asarray({"sin": np.sin, "cos": np.cos}[wave](math.tau * phase))


def read_known(
    columns: Sequence[ColumnEncoding],
    cells: Mapping[str, RawColumn | Field],
    date_order: str | None,
) -> list[Field]:
    """Reads each column as the kind that it had in training. A text comes as a field already."""
    return read_all(partial(_read, column, cells[column.name], date_order) for column in columns)


def _read(known: ColumnEncoding, column: RawColumn | Field, date_order: str | None) -> Field:
    if isinstance(column, Field):
        return column
    if known.kind == "date":
        return known.elapsed(as_dates(column, date_order, known.calendar))
    if known.kind == "category":
        return as_categories(column, known.levels)
    numbers = as_numbers(column, known.form)
    return with_blank_zeros(numbers, column) if known.zero_is_blank else numbers


def refuse_other_order(field: Field, order: str | None) -> None:
    """Refuses dates whose day and month stand in another order than elsewhere."""
    found = field.calendar.order
    if order and found not in (None, order):
        raise InputError(
            "Column {column:quoted} has dates in the order {order} in one part, and {found} in "
            "another. Write them all in one order.",
            column=field.name,
            order=order,
            found=found,
        )


def spelled_like(labels: NDArray[Any], classes: KnownLevels) -> NDArray[Any]:
    """Returns the labels in the spelling that their classes had in training."""
    distinct, places = np.unique(labels, return_inverse=True)
    found = ((label, classes.place(label)) for label in distinct.tolist())
    return np.array([label if at < 0 else classes.names[at] for label, at in found])[places]
