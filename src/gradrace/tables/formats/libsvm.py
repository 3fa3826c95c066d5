"""LIBSVM files: on each line a label, and then index:value for the features that are not 0."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from gradrace.base.arrays import MOST_COLUMNS, Numbered
from gradrace.base.errors import InputError
from gradrace.tables.formats.text import Block
from gradrace.tables.surprises import Surprises

TARGET = "label"
_PAIR = re.compile(r"(?:-?\d+|qid):[^\s:;|]*")
_LINES_SHOWN = 50
_BYTE_ORDER_MARK = "\ufeff"

_NO_LABEL = (
    "Line {line} of the LIBSVM file: {word:quoted} is not a label, which is one number. "
    "If the file is a table, set --delimiter."
)
_NO_PAIR = "Line {line} of the LIBSVM file: {word:quoted} is not a pair such as 3:0.5."
_INDEX_TOO_HIGH = (
    "Line {line} of the LIBSVM file: {word:quoted} has an index past the limit of {limit:,}."
)
_REPEATED_INDEX = "Line {line} of the LIBSVM file: {word:quoted} repeats an index."


def looks_like_libsvm(text: str) -> bool:
    """Returns whether most words after a line's first are pairs, with no header above them."""
    start = text[:200_000].removeprefix(_BYTE_ORDER_MARK)
    lines = (line.partition("#")[0].split() for line in start.split("\n"))
    if not (rows := list(islice(filter(None, lines), _LINES_SHOWN))):
        return False
    if not re.match(r"[-+.\d]", rows[0][0]) and not any(map(_PAIR.fullmatch, rows[0])):
        return False
    later = [word for words in rows for word in words[1:]]
    pairs = [word for word in later if _PAIR.fullmatch(word) and word.count(",") < 2]
    return 2 * len(pairs) > len(later) and not any(re.match(r"0\d", pair) for pair in pairs)


@dataclass(frozen=True)
class Lines:
    """Rows as they were written, with the file's own indices."""

    # Each row's line in the file.
    numbers: NDArray[np.int64]
    # NaN where a line has no label.
    labels: NDArray[np.float64]
    # How many of the `indices` and `values` belong to each row.
    lengths: NDArray[np.int64]
    indices: NDArray[np.int32]
    values: NDArray[np.float64]

    @classmethod
    def joined(cls, parts: Sequence[Lines]) -> Lines:
        return cls(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))

    @property
    def encoded_bytes(self) -> int:
        """Roughly how many bytes the rows take once they are encoded."""
        return 24 * (len(self.values) + len(self.labels))

    def arrays(self) -> list[NDArray[Any]]:
        return list(vars(self).values())

    @classmethod
    def from_arrays(cls, arrays: Sequence[NDArray[Any]]) -> Lines:
        return cls(*arrays)

    def checked_labels(self) -> NDArray[np.float64]:
        if (absent := np.isnan(self.labels)).any():
            raise InputError(
                "Line {line} has no label before its pairs.", line=self.numbers[absent.argmax()]
            )
        return self.labels

    def matrix(self, columns: Numbered, surprises: Surprises | None = None) -> Any:
        """Returns a matrix of the columns that a model uses. Indices that it lacks are left out."""
        from scipy.sparse import csr_array

        places = self.indices - np.int32(self._base(columns))
        known = (places >= 0) & (places < columns.width)
        starts = np.append(0, self.lengths.cumsum())
        values, index_type = self.values, np.int32 if len(places) < 2**31 else np.int64
        if not known.all():
            if surprises:
                surprises.strays += int((~known).sum())
            values, places = values[known], places[known]
            starts = np.append(0, known.cumsum())[starts]
        shape = len(self.lengths), columns.width
        matrix = csr_array((values, places, starts.astype(index_type)), shape=shape)
        matrix.sort_indices()
        return columns.narrowed(matrix)

    def _base(self, columns: Numbered) -> int:
        """Returns the index of the first column, which is 0 or 1."""
        if columns.base is not None or not len(self.indices):
            return columns.base or 0
        if self.indices.min() == 0 or self.indices.max() == columns.width:
            return int(self.indices.min() > 0)
        raise InputError(
            "The model was not fitted on a LIBSVM file, and this one does not show whether its "
            "indices count from 0 or from 1. Give a sparse matrix instead."
        )


def columns_for(lowest: int, highest: int, used: NDArray[Any] | None) -> Numbered:
    """Returns the columns for these indices. They count from 1, unless the file has a 0."""
    base = min(int(lowest), 1)
    return Numbered(max(int(highest) + 1 - base, 1), None if used is None else used - base, base)


@dataclass(frozen=True)
class Libsvm:
    """An open file, which can be read once."""

    parts: Iterator[Lines]


def parsed(block: Block) -> Lines:
    """Parses a block of a LIBSVM file, and refuses the first word that has no place in one."""
    texts = pl.Series([block.text.removeprefix(_BYTE_ORDER_MARK)]).str.split("\n").explode()
    words = texts.str.replace(r"#.*", "").str.replace(r"\sqid:\S*", "").str.extract_all(r"\S+")
    counts = words.list.len().to_numpy().astype(np.int64)
    numbers = np.flatnonzero(counts) + block.first_line
    words, counts = words.filter(counts > 0).explode(empty_as_null=False), counts[counts > 0]
    firsts, line_of_word = counts.cumsum() - counts, np.repeat(numbers, counts)
    halves = words.str.splitn(":", 2).struct
    left, right = halves.field("field_0"), halves.field("field_1")
    labelled = right.is_null().to_numpy()[firsts]
    paired = np.ones(len(words), bool)
    paired[firsts[labelled]] = False

    def refuse(wrong: NDArray[np.bool_], places: NDArray[Any], message: str) -> None:
        if wrong.any():
            at = int(places[wrong.argmax()])
            raise InputError(message, line=line_of_word[at], word=words[at], limit=MOST_COLUMNS - 1)

    labels = left.gather(firsts).cast(pl.Float64, strict=False).to_numpy().copy()
    refuse(labelled & ~np.isfinite(labels), firsts, _NO_LABEL)
    labels[~labelled] = np.nan
    places = np.flatnonzero(paired)
    indices = left.gather(places).cast(pl.Float64, strict=False).to_numpy()
    values = right.gather(places).cast(pl.Float64, strict=False).to_numpy()
    sound = np.isfinite(values) & (indices >= 0) & (indices == np.floor(indices))
    refuse(~sound, places, _NO_PAIR)
    refuse(indices >= MOST_COLUMNS, places, _INDEX_TOO_HIGH)
    keys = (line_of_word[places] - block.first_line) * float(MOST_COLUMNS) + indices
    if not (np.diff(keys) > 0).all():
        order = np.argsort(keys, kind="stable")
        refuse(np.diff(keys[order]) == 0, places[order[1:]], _REPEATED_INDEX)
    return Lines(numbers, labels, counts - labelled, indices.astype(np.int32), values)
