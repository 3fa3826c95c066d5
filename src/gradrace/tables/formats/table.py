"""What every kind of file is turned into: columns that can be found by name, and blocks of rows."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from gradrace.base.errors import InputError, suggest
from gradrace.base.messages import say
from gradrace.base.wording import name_key
from gradrace.tables.formats.cells import Indices
from gradrace.tables.formats.numbers import NumberReader
from gradrace.tables.names import tidy_name

MOST_CELLS = 10**12
# Where a table spans several files, a line's number also says which.
LINES_IN_A_FILE = 2**40
# About how many features a cell with a word may become, and what a character of text costs.
_FEATURES_OF_A_WORD, _BYTES_OF_A_CHARACTER = 10, 6


@dataclass(frozen=True)
class Part:
    """Some columns of a block of rows."""

    lines: Indices
    # NaN wherever a cell is not a finite number.
    numbers: NDArray[np.float64]
    # The cells that are neither numbers nor blank, with their places in `numbers`, flattened.
    # Codes such as 007 are here too, as well as among the numbers.
    words: pl.Series
    word_places: Indices
    # Further columns as they were typed.
    verbatim: list[pl.Series]

    @classmethod
    def of_text(cls, lines: Indices, verbatim: list[pl.Series]) -> Part:
        """Returns a part that has only columns as they were typed."""
        no_words = pl.Series(dtype=pl.String)
        return cls(lines, np.zeros((len(lines), 0)), no_words, lines[:0], verbatim)

    @classmethod
    def joined(cls, parts: Sequence[Part]) -> Part:
        if len(parts) == 1:
            return parts[0]
        before = np.cumsum([0, *(part.numbers.size for part in parts)])
        return cls(
            np.concatenate([part.lines for part in parts]),
            np.concatenate([part.numbers for part in parts]),
            pl.concat([part.words for part in parts]),
            np.concatenate([part.word_places + before[at] for at, part in enumerate(parts)]),
            joined_columns([part.verbatim for part in parts]),
        )

    @property
    def encoded_bytes(self) -> int:
        """Roughly how many bytes it takes once it is encoded."""
        characters = sum(int(column.estimated_size()) for column in self.verbatim)
        cells = self.numbers.size + len(self.lines) + _FEATURES_OF_A_WORD * len(self.words)
        return 8 * cells + _BYTES_OF_A_CHARACTER * characters

    def rows(self, picked: Indices) -> Part:
        """Returns the part with only these rows."""
        width, places = max(self.numbers.shape[1], 1), np.full(len(self.lines), -1)
        places[picked] = np.arange(len(picked))
        rows, columns = np.divmod(self.word_places, width)
        kept = places[rows] >= 0
        words, word_places = self.words.filter(kept), (places[rows] * width + columns)[kept]
        typed = [column.gather(picked) for column in self.verbatim]
        return Part(self.lines[picked], self.numbers[picked], words, word_places, typed)

    def arrays(self) -> list[NDArray[Any]]:
        """Returns the part as plain arrays, from which `from_arrays` makes it again."""
        frames = (column.to_frame() for column in (self.words, *self.verbatim))
        texts = (np.frombuffer(frame.write_ipc(None).getvalue(), np.uint8) for frame in frames)
        return [self.lines, self.numbers.T, self.word_places, *texts]

    @classmethod
    def from_arrays(cls, arrays: Sequence[NDArray[Any]]) -> Part:
        lines, by_column, word_places, *texts = arrays
        words, *verbatim = (pl.read_ipc(text.tobytes()).to_series() for text in texts)
        return cls(lines, by_column.T, words, word_places, verbatim)


def joined_columns(blocks: Sequence[list[pl.Series]]) -> list[pl.Series]:
    return [pl.concat(column) for column in zip(*blocks, strict=True)]


@dataclass(frozen=True)
class ColumnType:
    """What a typed source says of a column. A delimited file says nothing."""

    text: bool = False
    categorical: bool = False
    boolean: bool = False
    # Its numbers are seconds.
    duration: bool = False
    # A saved data frame's index.
    index: bool = False
    # It holds bytes, or lists that are no columns.
    opaque: bool = False
    # Its instants come as text with an offset.
    zone: str | None = None


def line_place(line: int) -> str:
    return say("Line {line}", line=line)


@dataclass(frozen=True)
class Origin:
    """What it takes to read a table's cells further, and to say where one is."""

    numbers: NumberReader
    # A text file has lines, and a workbook or a data frame has rows.
    has_lines: bool
    files: Sequence[str]
    types: Mapping[int, ColumnType]

    @property
    def has_numbers(self) -> bool:
        """Whether the source gives some column another type than text."""
        return not all(kind.text for kind in self.types.values())

    def type_of(self, position: int) -> ColumnType:
        return self.types.get(position) or ColumnType()

    def place(self, line: int) -> str:
        """Returns where a row is, as in "Line 7" or "Row 7 of a.xlsx"."""
        file, within = divmod(line, LINES_IN_A_FILE)
        if self.files and self.has_lines:
            return say("Line {line} of {file}", line=within, file=self.files[file])
        if self.files:
            return say("Row {row} of {file}", row=within, file=self.files[file])
        return line_place(within) if self.has_lines else say("Row {row}", row=within)


class Table(ABC):
    """An open table of any kind, whose rows are read in blocks."""

    header: list[str] | None
    width: int
    numbers: NumberReader
    has_lines = True
    files: Sequence[str] = ()
    encoding: str | None = None
    # By position.
    types: Mapping[int, ColumnType] = {}
    # How many empty rows lay between the rows of data that have been read.
    empty_rows = 0

    @property
    def origin(self) -> Origin:
        return Origin(self.numbers, self.has_lines, self.files, self.types)

    @abstractmethod
    def parts(
        self, positions: list[int], verbatim: list[int], labels: Collection[int] = ()
    ) -> Iterator[Part]:
        """Yields the blocks of rows, of which there is at least one. They can be read once.

        The columns at `positions` are read as numbers and words, and those at `verbatim` as they
        were typed. In the columns at `labels`, a number such as 3.10 keeps its spelling too.
        """


def _loose_key(name: str) -> str:
    """Returns a name's key without a leading #, which only some readers keep in a header."""
    return name_key(name.lstrip("#") or name)


class Columns:
    """Finds a column by its name, then by its name loosely typed, then by its position."""

    def __init__(self, table: Table) -> None:
        header = table.header or [""] * table.width
        self.names = [tidy_name(name) or str(at + 1) for at, name in enumerate(header)]
        self._has_header = table.header is not None
        self._by_key: dict[str, list[int]] = {}
        for at, name in enumerate(self.names):
            self._by_key.setdefault(_loose_key(name), []).append(at)

    def named(self, name: str) -> list[int]:
        """Returns the positions of the columns whose names come nearest to this spelling."""
        loose = self._by_key.get(_loose_key(name), [])
        alike = [at for at in loose if name_key(self.names[at]) == name_key(name)]
        return [at for at in loose if self.names[at] == name] or alike or loose

    def positions(self, column: str | int, option: str) -> list[int]:
        """Works like `position`, but the name of a nested column stands for all its parts."""
        parts = [at for at, name in enumerate(self.names) if name.startswith(f"{column}.")]
        if parts and not (self.named(str(column)) or str(column).isdecimal()):
            return parts
        return [self.position(column, option)]

    def optional_position(self, column: str | int | None, option: str) -> int | None:
        return None if column is None else self.position(column, option)

    def position(self, column: str | int, option: str) -> int:
        """Returns the position, from 0, of the one column that the user gave for an option."""
        typed = tidy_name(str(column))
        matches = self.named(typed)
        if len(matches) == 1:
            return matches[0]
        if matches:
            raise InputError(
                "{option} {name:quoted} fits several columns. Give a position: {positions:or}.",
                option=option,
                name=typed,
                positions=[at + 1 for at in matches[:10]],
            )
        count = len(self.names)
        if typed.isdecimal() and len(typed) < 12 and 1 <= int(typed) <= count:
            return int(typed) - 1
        if typed.lstrip("-").isdecimal():
            cure = say("Positions run from 1 to {count}.", count=count)
        elif self._has_header:
            cure = suggest(typed, self.names)
        else:
            cure = say(
                "The file has no header: give a position from 1 to {count}, or set --header.",
                count=count,
            )
        raise InputError(
            "{option}: there is no column {name:quoted}. {cure}",
            option=option,
            name=typed,
            cure=cure,
        )
