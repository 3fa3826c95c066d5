"""Where a table lies in a file: titles, the header, and the first row of data."""

from collections.abc import Collection
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

import numpy as np
import polars as pl

from gradrace.results.errors import InputError
from gradrace.results.wording import counted
from gradrace.tables.cells import Records
from gradrace.tables.names import name_key
from gradrace.tables.numbers import look_numeric
from gradrace.tables.options import SPACES, Hints
from gradrace.tables.raw import BLANK_IN_NUMBERS, BLANK_WORDS
from gradrace.tables.wording import quoted

MOST_COLUMNS = 100_000
_SAMPLE_ROWS = 100
_SAMPLE_CELLS = 30_000
_NO_NAMES = frozenset({*BLANK_WORDS, *BLANK_IN_NUMBERS, "inf", "-inf", "infinity"})


@dataclass(frozen=True)
class Layout:
    header: list[str] | None
    width: int
    first_data_line: int
    # The cells of rows that were passed over though they stood where data could.
    captions: list[str]
    # The last line above the data that is not empty.
    last_line_above: int


@dataclass(frozen=True)
class _Row:
    line: int
    cells: list[str]
    numbers: set[int]
    words: set[int]
    """Positions of text that does not stand for a missing value."""

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))

    @property
    def used_length(self) -> int:
        return max((at + 1 for at, cell in enumerate(self.cells) if cell), default=0)


def find_layout(
    records: Records,
    delimiter: str,
    header_line: int | Literal["none"] | None,
    hints: Hints,
    notes: list[str],
) -> Layout:
    if isinstance(header_line, int) and header_line not in records.lines[:1]:
        raise InputError(f"--header {header_line} names a line that is empty or past the end.")
    if not len(records):
        raise InputError("The file is empty.")
    sample = _Sample(records, delimiter)
    if header_line is None and hints.headerless and hints.captions is not None:
        header_line = "none"
    if header_line is None:
        header = sample.naming_most(hints.names) or sample.find_header(hints.target)
    else:
        header = None if header_line == "none" else sample.rows[0]

    below = [row for row in sample.rows if header is None or row.line > header.line]
    if not below:
        raise InputError("The file has a header but no rows of data.")

    def passed_over(row: _Row) -> bool:
        if hints.captions is None:
            return sample.is_caption(row)
        # Passing over a row of data would shift every prediction after it.
        return set(filter(None, row.cells)) <= hints.captions

    first = next((row for row in below if not passed_over(row)), below[0])
    captions = [cell for row in below if row.line < first.line for cell in row.cells if cell]
    skipped = [row for row in sample.rows if row.line < first.line and row is not header]
    if skipped:
        notes.append(_skipped_note(skipped))

    above = max((row.line for row in sample.rows if row.line < first.line), default=first.line)
    used_length = max(row.used_length for row in below if row.line >= first.line)
    if header is None:
        if header_line is None:
            notes.append("Found no header, so columns are numbered from 1.")
        return Layout(None, min(used_length, sample.length), first.line, captions, above)
    width = min(len(header.cells), max(header.used_length, used_length))
    return Layout(header.cells[:width], width, first.line, captions, above)


def _skipped_note(skipped: list[_Row]) -> str:
    first = skipped[0]
    text = quoted(" ".join(filter(None, first.cells)))
    more = f" and {counted(len(skipped) - 1, 'more lines')}" if len(skipped) > 1 else ""
    return f"Skipped line {first.line} ({text}){more} above the data."


class _Sample:
    """The first rows, judged against the later half of them, which is surely data."""

    def __init__(self, records: Records, delimiter: str) -> None:
        longest = int(records.lengths[:_SAMPLE_ROWS].max())
        if longest > MOST_COLUMNS:
            raise InputError(f"The file has {longest:,} columns; the limit is {MOST_COLUMNS:,}.")
        count = min(len(records), _SAMPLE_ROWS, max(20, _SAMPLE_CELLS // longest))
        self.rows = [_read_row(records, index, delimiter) for index in range(count)]
        body = self.rows[count // 2 :]
        lengths = [len(row.cells) for row in body]
        self.length = max(lengths, key=lambda length: (lengths.count(length), length))
        self._filled = int(np.median([row.filled for row in body]))
        self._used_length = int(np.median([row.used_length for row in body]))
        votes = np.zeros(longest, dtype=np.int64)
        for row in body:
            votes[list(row.numbers)] += 2
            votes[list(row.words)] -= 1
        self._numeric = set(np.flatnonzero(votes > 0).tolist())

    def is_caption(self, row: _Row) -> bool:
        """A title, a comment, units or a rule: text with no number in a table of numbers."""
        if row.cells[0].startswith("#") and 0 in self._numeric and 0 in row.words:
            return row.cells[0] == "#" or not row.numbers
        if row.numbers or any(self._recurs(row, at) for at in row.words - self._numeric):
            return False
        is_rule = not "".join(row.cells).strip("-=:")
        return is_rule or bool(row.words & self._numeric) or len(row.cells) == 1

    def naming_most(self, keys: Collection[str]) -> _Row | None:
        def matches(row: _Row) -> int:
            return sum(name_key(cell) in keys for cell in row.cells)

        best = max(self.rows, key=matches) if keys else None
        return best if best and matches(best) else None

    def find_header(self, target_name: str | None) -> _Row | None:
        data_at = next((at for at, row in enumerate(self.rows) if self._is_data(row)), None)
        top = self.rows if data_at is None else self.rows[: data_at + 2]
        named = next((row for row in top if self._names_target(row, target_name)), None)
        if named is not None:
            return named
        above = [row for row in self.rows[:data_at] if row.words & self._numeric]
        wide = [row for row in above if 2 * row.filled > self._filled]
        fitting = [row for row in wide if len(row.cells) >= self._used_length] or wide
        if not self._numeric:
            fullest = max(self.rows, key=lambda row: row.filled)
            is_data = all(self._recurs(fullest, at) for at in fullest.words)
            return None if is_data else fullest
        if not fitting:
            first = self.rows[data_at or 0]
            if _counts_up(first) and len(first.numbers) >= 3:
                raise _ambiguous_header(first)
            return None
        header = max(fitting, key=lambda row: row.filled)
        words = len(header.words & self._numeric)
        if words <= len(header.numbers) and not _counts_up(header):
            raise _ambiguous_header(header)
        return header

    def _is_data(self, row: _Row) -> bool:
        return bool(row.numbers) and not row.words & self._numeric and row.filled >= self._filled

    def _names_target(self, row: _Row, target_name: str | None) -> bool:
        if target_name is None or len(row.cells) < self._used_length or row.filled < 2:
            return False
        key = name_key(target_name)
        places = [at for at in row.words if name_key(row.cells[at]) == key]
        return bool(places) and (places[0] in self._numeric or not self._recurs(row, places[0]))

    def _recurs(self, row: _Row, at: int) -> bool:
        """A class name comes again in its column; a title or a column's name does not."""
        return sum(other.cells[at : at + 1] == [row.cells[at]] for other in self.rows) > 1


def _read_row(records: Records, index: int, delimiter: str) -> _Row:
    cells = records.row(index)
    if delimiter == SPACES and cells[0] == "#" and len(cells) == records.lengths[-1] + 1:
        names = cells[1:]  # as numpy.savetxt and gnuplot write a header
        if not look_numeric(pl.Series(names)).any():
            cells = names
    numbers = set(np.flatnonzero(look_numeric(pl.Series(cells))).tolist())
    words = {
        at
        for at, cell in enumerate(cells)
        if at not in numbers and cell and cell.lower() not in _NO_NAMES
    }
    return _Row(int(records.lines[index]), cells, numbers, words)


def _counts_up(row: _Row) -> bool:
    """Whether the row's numbers run 0, 1, 2 or through years, as names of columns do."""
    cells = [row.cells[at] for at in sorted(row.numbers)]
    if len(cells) < 2 or not all(cell.isdecimal() and len(cell) < 7 for cell in cells):
        return False
    values = [int(cell) for cell in cells]
    return (values[0] == 0 or values[0] >= 1800) and all(b == a + 1 for a, b in pairwise(values))


def _ambiguous_header(row: _Row) -> InputError:
    return InputError(
        f"Line {row.line} ({quoted(', '.join(row.cells))}) could be column names or data. "
        f"Say which: --header {row.line} or --header none."
    )
