"""A model's input columns, each of which may have become many features."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from gradrace.base.arrays import Array, is_sparse
from gradrace.tables.columns.dates import DAY, HOUR
from gradrace.tables.columns.encoding import ColumnEncoding, date_part, first_features

# Rows that are made up are sparse if they would have more cells than this.
_MOST_DENSE_CELLS = 2**22
# Its multiples fill the unit interval evenly, however many are taken.
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2


@dataclass(frozen=True)
class Input:
    """One input column, and the place of its first feature.

    A cell has one value: a number, the place of a level, or a date's days or hours. Text has none.
    """

    encoding: ColumnEncoding
    first: int

    @property
    def name(self) -> str:
        return self.encoding.name

    @property
    def kind(self) -> str:
        """One of number, category, text, date and time. A time is a date without its day."""
        is_time = self.encoding.kind == "date" and "days" not in self.encoding.parts
        return "time" if is_time else self.encoding.kind

    @property
    def places(self) -> Array:
        """The places of all its features."""
        return np.arange(self.first, self.first + self.encoding.width)

    @property
    def steady_places(self) -> Array:
        """The places of its features, without a date's weekly and daily cycles."""
        if self.kind != "date":
            return self.places
        return self.places[[not _is_weekly_or_daily(part) for part in self.encoding.parts]]

    def values(self, features: Any) -> Array:
        """Returns the value of each row's cell."""
        block = features[:, self.first : self.first + self.encoding.width]
        if self.kind == "text":
            return np.zeros(block.shape[0])
        if self.kind == "category":
            return np.asarray(block @ np.arange(block.shape[1], dtype=float)).round()
        cells = np.asarray(block.toarray() if is_sparse(block) else block, np.float64)
        if self.encoding.parts[:1] == ["day sin"]:
            return np.asarray(np.arctan2(cells[:, 0], cells[:, 1]) / math.tau % 1 * DAY / HOUR)
        return cells[:, 0]

    def blanks(self, features: Any) -> Array:
        """Flags the rows of a number or a date that hold the means which fill blanks."""
        fills, block = self.encoding.fills, features[:, self.places]
        cells = block.toarray() if is_sparse(block) else block
        is_filled = (cells == fills).all(axis=1) if fills else np.zeros(len(cells), bool)
        if is_filled.all() or all(map(_could_be_a_value, fills, cells[~is_filled].T)):
            return np.zeros(len(cells), bool)
        return np.asarray(is_filled)

    def entries(self, values: Array) -> tuple[Array, Array]:
        """Returns the places and the values of the features that these cells have, a row for each.

        A date's weekly and daily cycles do not follow its value, but are spread evenly.
        """
        if self.kind == "category":
            return self.first + values.astype(int)[:, None], np.ones((len(values), 1))
        if self.kind in ("number", "text"):
            return np.full((len(values), 1), self.first), values[:, None]
        seconds = values * (DAY if self.kind == "date" else HOUR)
        spread = np.arange(len(values)) * _GOLDEN_RATIO % 1 * 7 * DAY
        cyclic = spread if self.kind == "date" else seconds
        parts = [
            date_part(cyclic if _is_weekly_or_daily(part) else seconds, part)
            for part in self.encoding.parts
        ]
        return np.tile(self.places, (len(values), 1)), np.column_stack(parts)


def _could_be_a_value(mean: float, others: Array) -> bool:
    """Returns whether a mean is as round as the other cells, like the 2 of 1, 2 and 3."""
    if mean != float(f"{mean:.6g}"):
        return False
    decimals = len(np.format_float_positional(mean).partition(".")[2])
    return not decimals or bool((others != others.round(decimals - 1)).any())


def _is_weekly_or_daily(part: str) -> bool:
    return part.split()[0] in ("day", "week")


class Inputs(Sequence[Input]):
    """All input columns. A sparse matrix has only `numbered` ones, which may be millions."""

    def __init__(
        self, encodings: Sequence[ColumnEncoding], numbered: Sequence[str] | None = None
    ) -> None:
        self.encodings, self._numbered = encodings, numbered

    def __len__(self) -> int:
        return len(self._numbered or self.encodings)

    def __getitem__(self, at: Any) -> Any:
        if self._numbered:
            return Input(ColumnEncoding(self._numbered[at], "number"), at)
        return Input(self.encodings[at], int(self.firsts[at]))

    @cached_property
    def names(self) -> list[str]:
        return list(self._numbered or (encoding.name for encoding in self.encodings))

    @cached_property
    def firsts(self) -> Array:
        """Each column's first feature, and then the number of features."""
        if self._numbered:
            return np.arange(len(self) + 1)
        return np.array(first_features(self.encodings))

    def summed(self, by_feature: Array) -> Array:
        """Returns the sum over each column's features, which lie along the first axis."""
        return np.add.reduceat(by_feature, self.firsts[:-1])

    def features_of(self, values: Mapping[int, Array]) -> Any:
        """Returns rows that have these values in some columns, and features of 0 in the others."""
        entries = [self[at].entries(own) for at, own in values.items()]
        places, cells = map(np.hstack, zip(*entries, strict=True))
        return self.features_with(places, cells)

    def features_with(self, places: Array, cells: Array) -> Any:
        """Returns a row for each row of `cells`, which has those at these places and else 0."""
        places = np.broadcast_to(places, cells.shape)
        rows = np.broadcast_to(np.arange(len(places))[:, None], places.shape)
        shape = len(places), int(self.firsts[-1])
        if math.prod(shape) > _MOST_DENSE_CELLS:
            from scipy.sparse import csr_array

            return csr_array((cells.ravel(), (rows.ravel(), places.ravel())), shape)
        features = np.zeros(shape)
        features[rows, places] = cells
        return features
