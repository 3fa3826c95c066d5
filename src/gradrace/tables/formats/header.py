"""Tells a header from titles, units and data, going by the first rows of a file."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, pairwise

import numpy as np
import polars as pl

from gradrace.base.errors import InputError
from gradrace.base.messages import say
from gradrace.base.wording import name_key
from gradrace.tables.formats.amounts import UNITS, look_like_amounts
from gradrace.tables.formats.cells import Records
from gradrace.tables.formats.comments import begin_with_mark, without_mark
from gradrace.tables.formats.numbers import look_numeric
from gradrace.tables.formats.raw import BLANK_IN_NUMBERS, blank_words
from gradrace.tables.hints import SPACES

MOST_COLUMNS = 100_000
SAMPLE_ROWS = 100
_SAMPLE_CELLS = 30_000
_BLANKS = frozenset({*BLANK_IN_NUMBERS, "inf", "-inf", "infinity"})
# These are not blanks until the user says so, but they are no names of columns either.
LIKELY_BLANKS = frozenset({"unknown", "missing", "pending", "tbd", "n.a.", "nd", "nil", "error"})
_UNIT = re.compile(
    r"[\[(（].*[])）]|.*[/°²³%‰$€£¥µ].*|[万亿]?[元人个次件吨年月天]|[A-Z]{3}"
    r"|deg.?[CFK]?|[kMGhmn]?(Pa|Hz|Wh|V|W)|pp[mb]"
)
# This matches values such as 12k, <0.5 or 7 kg, but not the units 1000 t and 1/s.
_VALUE = re.compile(r"(?!1,?000|'?000|1/)[-+(<>]?\d[\d.,]*\D{0,4}")
_BRACKETED = re.compile(r"\(.+\)|\[.+]")
_YEARS = range(1800, 2101)
_FEWEST_WORDS_IN_PROSE = 4


@dataclass(frozen=True)
class Row:
    """One of a file's first rows, with the positions of its numbers and its words."""

    line: int
    cells: list[str]
    numbers: set[int]
    # Positions of text that does not stand for a missing value.
    words: set[int]
    # It began with #, as a header that NumPy or gnuplot wrote does.
    commented: bool

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))

    @property
    def used_length(self) -> int:
        return max((at + 1 for at, cell in enumerate(self.cells) if cell), default=0)


class FirstRows:
    """The first rows, judged against the later half of them, which is surely data."""

    def __init__(self, records: Records, delimiter: str, missing: Sequence[str]) -> None:
        longest = int(records.lengths[:SAMPLE_ROWS].max())
        if longest > MOST_COLUMNS:
            raise InputError(
                "The file has {columns:,} columns; the limit is {limit:,}.",
                columns=longest,
                limit=MOST_COLUMNS,
            )
        count = min(len(records), SAMPLE_ROWS, max(20, _SAMPLE_CELLS // longest))
        self.blanks = _BLANKS.union(blank_words(missing))
        self.rows = read_rows(records, count, delimiter, self.blanks)
        # Whether the header was found by the target's name.
        self.named = False
        self._is_spaced = delimiter == SPACES
        self._has_commented_row = any(row.commented for row in self.rows)
        body = self.rows[count // 2 :]
        lengths = [len(row.cells) for row in body]
        self.length = max(lengths, key=lambda length: (lengths.count(length), length))
        self.filled = int(np.median([row.filled for row in body]))
        self._used_length = int(np.median([row.used_length for row in body]))
        # A column holds numbers unless it has twice as many words.
        votes = np.zeros(longest, dtype=np.int64)
        for row in body:
            votes[list(row.numbers)] += 2
            votes[list(row.words)] -= 1
        self.numeric = set(np.flatnonzero(votes > 0).tolist())

    def last_naming(self, comments: list[Row], spaced: bool) -> Row | None:
        """Returns the last comment that has a name for each column.

        Any sentence splits at spaces, so there only units and rules may stand below it.
        """
        for row in reversed(comments):
            words = [row.cells[at] for at in row.words]
            if not any(map(str.isalnum, "".join(row.cells))) or _are_units(words, 0.99):
                continue
            fits = self._used_length <= len(row.cells) and row.used_length <= self.length
            if fits and 0 not in row.numbers and not (spaced and row.numbers):
                return row
            if spaced:
                break
        return None

    def first_data_row(self, header_rows: list[Row]) -> Row:
        below = [row for row in self.rows if not header_rows or row.line > header_rows[-1].line]
        if not below:
            raise InputError("The file has a header but no rows of data.")
        return next((row for row in below if not self._is_caption(row)), below[0])

    def names_and_width(self, names: list[str], first: Row) -> tuple[list[str], int]:
        """Returns the header's names, lined up with the data, and the number of columns in use."""
        lengths = [row.used_length for row in self.rows if row.line >= first.line]
        if not names:
            return names, min(max(lengths), self.length)
        lacks_one = self.length == len(names) + 1 and 2 * lengths.count(self.length) > len(lengths)
        if lacks_one and self._has_row_names(first):
            # R gives its row names no header.
            names = ["", *names]
        named_length = max((at + 1 for at, name in enumerate(names) if name), default=0)
        return names, min(len(names), max(*lengths, named_length))

    def _is_caption(self, row: Row) -> bool:
        """Returns whether the row is a title, a comment, a rule, units or more names.

        A row that only lacks its numbers is none: passing over it would shift every prediction.
        """
        if not "".join(row.cells).strip("-=:+"):
            # Single dashes are blanks.
            return self.length > 1 and max(map(len, row.cells)) > 1
        if row.numbers or any(self._recurs(row, at) for at in row.words - self.numeric):
            return False
        words = self._words_among_numbers(row)
        if row.used_length == 1 and row.words:
            return len(row.cells) < self.length or bool(words and self.filled > 1)
        if any(word.lower() in LIKELY_BLANKS or _VALUE.fullmatch(word) for word in words):
            return False
        ragged = len(row.cells) < self._used_length or row.used_length > self.length
        return _are_units(words) or len(set(words)) > 1 or (ragged and bool(words))

    def _words_among_numbers(self, row: Row) -> list[str]:
        return [row.cells[at] for at in row.words & self.numeric]

    def header_rows(self, header: Row, keys: Collection[str]) -> tuple[list[Row], list[str]]:
        """Returns the rows that name the columns, and the names.

        Two rows may name them together, where the upper one names groups and neither does alone.
        """
        at, width = self.rows.index(header), self._used_length

        def is_whole(row: Row) -> bool:
            names = [*row.cells, *[""] * width][1:width]
            return all(names) and len(set(names)) == len(names)

        for upper, lower in pairwise(self.rows[max(at - 1, 0) : at + 2]):
            if is_whole(upper) or is_whole(lower) or lower.line > upper.line + 1:
                continue
            grouped = upper.used_length > 1 and not self._is_data(upper)
            words = self._words_among_numbers(lower)
            if not (grouped and words) or _are_units(words):
                continue
            groups: Iterable[str] = accumulate(upper.cells, lambda last, cell: cell or last)
            names = [
                f"{group} {name}".strip() if name and name != above else above
                for group, above, name in zip(groups, upper.cells, lower.cells, strict=False)
            ]
            found = sum(name_key(name) in keys for name in names)
            alone = sum(name_key(cell) in keys for cell in header.cells)
            if len(set(names[:width])) == width and found >= alone and not lower.numbers:
                return [upper, lower], names
        return [header], header.cells

    def _has_row_names(self, first: Row) -> bool:
        """Returns whether the first column tells each row from the others."""
        names = [row.cells[0] for row in self.rows if row.line >= first.line]
        whole = all(map(str.isdecimal, names))
        return len(set(names)) == len(names) and (whole or 0 not in self.numeric)

    def naming_most(self, keys: Collection[str]) -> Row | None:
        """Returns the row that has the most of the expected names, if any row has one."""

        def matches(row: Row) -> int:
            return sum(name_key(cell) in keys for cell in row.cells)

        best = max(self.rows, key=lambda row: (matches(row), self._merit(row))) if keys else None
        return best if best and matches(best) else None

    def find_header(self, target_name: str | None) -> Row | None:
        """Returns the header, or None if the table has none. Refuses to guess where in doubt."""
        data_at = next((at for at, row in enumerate(self.rows) if self._is_data(row)), None)
        top = self.rows if data_at is None else self.rows[: data_at + 2]
        if named := [row for row in top if self._names_target(row, target_name)]:
            self.named = True
            return max(named, key=self._merit)
        if years := next(filter(self._holds_years, top), None):
            return years
        return self._header_above_numbers(data_at) if self.numeric else self._header_among_words()

    def _header_among_words(self) -> Row | None:
        """Returns the fullest row of a table without numbers, unless it is like the others."""
        fullest = max(self.rows, key=lambda row: row.filled)
        if self.length == 1 or not fullest.words:
            is_data = all(self._recurs(fullest, at) for at in fullest.words)
        else:
            is_data = self._is_one_of_the_rows(fullest)
        return None if is_data else fullest

    def _header_above_numbers(self, data_at: int | None) -> Row | None:
        """Returns the best of the rows above the data that have words in the columns of numbers."""
        above = [row for row in self.rows[:data_at] if row.words & self.numeric]
        wide = [row for row in above if 2 * row.filled > self.filled]
        fitting = [row for row in wide if len(row.cells) >= self._used_length] or wide
        if not fitting:
            first = self.rows[data_at or 0]
            if _counts_up(first) and len(first.numbers) >= 3:
                raise _ambiguous_header(first)
            return None
        # Any title splits at spaces, and may have a word for each column by chance.
        while self._is_spaced and len(fitting) > 1 and _is_title_above(*fitting[:2]):
            del fitting[0]
        header = max(fitting, key=lambda row: (self._merit(row), row.filled, _may_name(row)))
        if len(header.words & self.numeric) <= len(header.numbers) and not _counts_up(header):
            raise _ambiguous_header(header)
        return header

    def _merit(self, row: Row) -> tuple[bool, bool]:
        """Orders rows that could be the header: it fits the table, and seldom is a comment."""
        plain = not (row.commented or _are_units(self._words_among_numbers(row)))
        return row.used_length <= self.length, plain and self._has_commented_row

    def _is_one_of_the_rows(self, row: Row) -> bool:
        """Returns whether the row has a label that recurs, or is as wordy as the others."""

        def is_prose(cell: str) -> bool:
            chinese = len(re.findall("[\u4e00-\u9fff]", cell))
            return max(len(cell.split()), chinese / 3) >= _FEWEST_WORDS_IN_PROSE

        others = [other.cells for other in self.rows if other.cells != row.cells]

        def fits_its_column(at: int) -> bool:
            column = ["".join(cells[at : at + 1]) for cells in others]
            wordy = is_prose(row.cells[at]) and 2 * sum(map(is_prose, column)) > len(column)
            return wordy or row.cells[at] in column

        return any(map(fits_its_column, row.words)) or (not others and len(self.rows) > 1)

    def _holds_years(self, row: Row) -> bool:
        """Returns whether the row's numbers are years in order, above numbers that are none."""

        def years(other: Row) -> list[int]:
            cells = (other.cells[at] for at in sorted(other.numbers))
            return [int(cell) if len(cell) == 4 and cell.isdecimal() else 0 for cell in cells]

        def are_years(other: Row) -> bool:
            return bool(other.numbers) and all(year in _YEARS for year in years(other))

        steps = {b - a for a, b in pairwise(years(row))}
        one_way = len(row.numbers) > 2 and (min(steps) > 0 or max(steps) < 0)
        steady = steps in ({1}, {-1}) or (one_way and all(step % 5 == 0 for step in steps))
        below = (other for other in self.rows if other.line > row.line)
        return steady and are_years(row) and not any(map(are_years, below))

    def _is_data(self, row: Row) -> bool:
        return bool(row.numbers) and not row.words & self.numeric and row.filled >= self.filled

    def _names_target(self, row: Row, target_name: str | None) -> bool:
        if target_name is None or len(row.cells) < self._used_length or row.filled < 2:
            return False
        key = name_key(target_name)
        # A number that is no position can only be a name.
        is_position = key.isdecimal() and len(key) < 7 and int(key) <= self.length
        named = row.words if is_position else row.words | row.numbers
        places = [at for at in named if name_key(row.cells[at]) == key]
        return bool(places) and (places[0] in self.numeric or not self._recurs(row, places[0]))

    def _recurs(self, row: Row, at: int) -> bool:
        """Returns whether the cell comes again in its column, as a class does but no name."""
        return sum(other.cells[at : at + 1] == [row.cells[at]] for other in self.rows) > 1


def read_rows(records: Records, count: int, delimiter: str, blanks: frozenset[str]) -> list[Row]:
    """Returns the first rows, without any mark of a comment, and with each cell classified."""
    typed = [records.row(index) for index in range(count)]
    unmarked = [
        without_mark(cells, delimiter == SPACES) if marked else cells
        for cells, marked in zip(typed, begin_with_mark(records), strict=False)
    ]
    commented = [cells != before for cells, before in zip(unmarked, typed, strict=True)]
    if delimiter == SPACES:
        unmarked = list(map(_with_units_joined, unmarked))
    head = pl.Series(list(chain(*unmarked)), dtype=pl.String)
    ends = np.cumsum(list(map(len, unmarked)))[:-1]
    flags, rows = np.split(look_numeric(head) | look_like_amounts(head), ends), []
    for index, (cells, numeric) in enumerate(zip(unmarked, flags, strict=True)):
        numbers = set(np.flatnonzero(numeric).tolist())
        named = (at for at, cell in enumerate(cells) if cell and cell.lower() not in blanks)
        words = {at for at in named if at not in numbers}
        rows.append(Row(int(records.lines[index]), cells, numbers, words, commented[index]))
    return rows


def _are_units(words: list[str], share: float = 0.5) -> bool:
    """Returns whether more than this share of the words are units."""
    units = [word for word in words if word.lower() in UNITS or _UNIT.fullmatch(word)]
    return len(units) > share * len(words)


def _with_units_joined(cells: list[str]) -> list[str]:
    """Returns a header's cells with "time (s)" as one name. A row of data keeps its cells."""
    if any(re.match(r"[-+.]?\d", cell) for cell in cells):
        return cells
    names = cells[:1]
    for before, cell in pairwise(cells):
        if _BRACKETED.fullmatch(cell) and before[:1].isalpha():
            names[-1] += f" {cell}"
        else:
            names.append(cell)
    return names


def _is_title_above(upper: Row, lower: Row) -> bool:
    """Returns whether a row is set off or written as a sentence, above one that may be a header."""
    if lower.numbers or lower.filled != upper.filled or _are_units(lower.cells, share=0):
        return False
    first, *others = upper.cells
    is_sentence = (
        first.istitle() and len(first) > 1 and not all(cell[:1].isupper() for cell in others)
    )
    return is_sentence or lower.line > upper.line + 1


def _may_name(row: Row) -> bool:
    return not row.numbers or _counts_up(row)


def _counts_up(row: Row) -> bool:
    """Returns whether the row's numbers run 0, 1, 2 or through years, as names of columns do."""
    cells = [row.cells[at] for at in sorted(row.numbers)]
    if len(cells) < 2 or not all(cell.isdecimal() and len(cell) < 7 for cell in cells):
        return False
    values = [int(cell) for cell in cells]
    return (values[0] == 0 or values[0] >= 1800) and all(b == a + 1 for a, b in pairwise(values))


def _ambiguous_header(row: Row) -> InputError:
    question = say(
        "Line {line} ({cells:quoted}) could be column names or data. "
        "Say which: --header {line} or --header none.",
        line=row.line,
        cells=", ".join(row.cells),
    )
    if row.words and not _counts_up(row):
        return InputError("{question} If it is data, mend its words too.", question=question)
    return InputError(question)
