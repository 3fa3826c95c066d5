"""Below the header: the rows of data, without comments, repeated headers and footnotes."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import polars as pl
from numpy.typing import NDArray

from gradrace.base.errors import InputError
from gradrace.base.wording import counted
from gradrace.facts.fact import Note
from gradrace.tables.formats.amounts import UNIT_OR_MULTIPLIER
from gradrace.tables.formats.cells import Grid, Indices, Records
from gradrace.tables.formats.comments import are_comments
from gradrace.tables.formats.layout import Layout
from gradrace.tables.formats.numbers import look_numeric
from gradrace.tables.formats.raw import are_names
from gradrace.tables.formats.totals import refuse_ragged_total

_REMARK = (
    r"(?i)^(([注附]|备注|注释|注意|说明|(数据|资料)?来源|单位|制表人?|notes?|(data )?sources?)"
    r" ?\d* ?[:：]|[#*†©※]|\(?\d+ rows?( affected| selected)?\)?\.?$)"
)
_SENTENCE = r"[。：]|: |\S+ \S+ \S+ \S+"
_MOST_REMARKS, _MOST_SUSPECTS, _MOST_TITLE_LINES = 100, 20, 10


@dataclass
class _Skipped:
    """Counts the lines that one note tells of."""

    note: str
    noun: str = "lines"
    count: int = 0
    first: int = 0

    def add(self, lines: Indices) -> None:
        if len(lines):
            self.count, self.first = self.count + len(lines), self.first or int(lines[0])

    def __str__(self) -> str:
        return self.note.format(lines=counted(self.count, self.noun), first=self.first)


class Body:
    def __init__(self, layout: Layout, notes: list[Note]) -> None:
        self._layout, self._notes = layout, notes
        # Between the rows of data that have been read.
        self.empty_rows = 0
        self._comments = _Skipped("Skipped {lines}, from line {first}.", "comments")
        self._repeats = _Skipped("Skipped {lines} of the header, from line {first}.", "repeats")
        self._titles = _Skipped(
            "Skipped {lines} above a repeated header, from line {first}, and read the parts as "
            "one table."
        )
        self._asides = _Skipped(
            "Skipped words after the last column in {lines}, from line {first}."
        )

    def grids(self, blocks: Iterator[Records]) -> Iterator[Grid]:
        layout, waiting, empty = self._layout, list[Records](), 0
        for block in self._with_titles_kept_together(blocks):
            self._note_once("A quoted cell runs over several lines from line", block.spanning_line)
            self._note_once("Took as plain text a quotation mark in line", block.stray_line)
            records = self._without_repeats(block)
            gaps = block.empty_lines[block.empty_lines > layout.last_line_above]
            is_data = np.arange(len(records)) < self._first_remark(records)
            if is_data.any():
                # What seemed to be the notes at the end was not.
                for part in (*waiting, rows := records.select(is_data)):
                    self._refuse_other_names(part)
                    self._refuse_ragged(part)
                    yield part.grid(layout.width)
                self.empty_rows += empty + int((gaps < rows.lines[-1]).sum())
                waiting, empty, gaps = [], 0, gaps[gaps > rows.lines[-1]]
            waiting += [records.select(~is_data)] if not is_data.all() else []
            empty += len(gaps)
        footnotes = _Skipped("Skipped {lines} below the data, from line {first}.")
        for part in waiting:
            footnotes.add(part.lines)
        skipped = self._comments, self._repeats, self._titles, self._asides, footnotes
        self._notes += [str(lines) for lines in skipped if lines.count]

    def _with_titles_kept_together(self, blocks: Iterator[Records]) -> Iterator[Records]:
        """The blocks' rows. A title at the end of one moves to the next, where its header is."""
        held: Records | None = None
        for block in blocks:
            records = block.select(block.lines >= self._layout.first_data_line)
            records = self._without_asides(self._without_comments(records))
            if held is not None:
                moved = np.arange(len(held)) >= self._first_title(held, len(held))
                records = records.after(held.select(moved))
                yield held.select(~moved)
            held = records
        if held is not None:
            yield held

    def _without_comments(self, records: Records) -> Records:
        comments = are_comments(records, self._layout.width, self._layout.numeric)
        self._comments.add(records.lines[comments])
        return records.select(~comments)

    def _without_asides(self, records: Records) -> Records:
        """Cuts off words such as "Provisional" that follow a whole row.

        They must follow a number. In a row that a stray delimiter has shifted, a number follows.
        """
        width = self._layout.width
        longer = records.used_lengths > width
        if width - 1 not in self._layout.numeric or width == 1 or not longer.any():
            return records
        rows = records.select(longer)
        aside = rows.column(width).str.contains(r"^[#(\[]?\p{L}|^#$").to_numpy()
        aside = aside & ~rows.column(width).str.contains(UNIT_OR_MULTIPLIER).to_numpy()
        aside &= look_numeric(rows.column(width - 1))
        for at in self._layout.numeric:
            aside &= ~are_names(rows.column(at))
        self._asides.add(rows.lines[aside])
        longer[longer] = aside
        return replace(
            records,
            lengths=np.where(longer, width, records.lengths),
            used_lengths=np.where(longer, width, records.used_lengths),
        )

    def _note_once(self, start: str, line: int | None) -> None:
        if line and not any(str(note).startswith(start) for note in self._notes):
            self._notes.append(f"{start} {line}.")

    def _first_remark(self, records: Records) -> int:
        """Where the notes at the end begin, if the block ends in any."""
        layout, first = self._layout, len(records)
        for at in reversed(range(max(first - _MOST_REMARKS, 0), first)):
            used, ragged = records.used_lengths[at], records.lengths[at] != layout.width
            if records.lines[at] == layout.first_data_line or not (
                ragged or used < max(layout.filled, 2)
            ):
                break
            start = records.cells.slice(int(records.starts[at]), 1)
            marked, alone = start.str.contains(_REMARK)[0], used == 1 and not look_numeric(start)[0]
            if ragged:
                short = alone and records.lengths[at] < layout.width
                whole = records.starts[records.lengths >= layout.width][-_MOST_REMARKS:]
                # A label that begins other rows too is what is left of one that was cut off.
                is_remark = marked or (short and start[0] not in records.cells.gather(whole))
                if 0 in layout.numeric and are_names(start)[0]:
                    is_remark |= not look_numeric(pl.Series(records.row(at))).any()
            elif 0 in layout.numeric:
                is_name = alone and layout.filled > 2 and start.str.contains(r"^\p{L}")[0]
                is_remark = marked or is_name
            else:
                prose = alone and layout.filled > 2 and start.str.contains(_SENTENCE)[0]
                is_remark = prose or (marked and alone and layout.filled > 1)
            if is_remark:
                first = at
            elif not (alone or ragged):
                break
        return first

    def _without_repeats(self, records: Records) -> Records:
        """Joined files and printed pages repeat the header, and what stands around it."""
        layout = self._layout
        if not layout.top or not (headers := records.equal_to(layout.top[0])).any():
            return records
        repeated = np.any([headers, *map(records.equal_to, layout.top[1:])], axis=0)
        self._repeats.add(records.lines[headers])
        titles = np.zeros(len(records), bool)
        for at in np.flatnonzero(headers[1:] & self._may_be_titles(records)[:-1]).tolist():
            titles[self._first_title(records, at + 1) : at + 1] = True
        self._titles.add(records.lines[titles & ~repeated])
        return records.select(~(repeated | titles))

    def _first_title(self, records: Records, end: int) -> int:
        """Where the lines begin that may be a title for the row at `end`."""
        start = max(end - _MOST_TITLE_LINES, 0)
        others = np.flatnonzero(~self._may_be_titles(records.select(slice(start, end))))
        return start + (int(others[-1]) + 1 if len(others) else 0)

    def _may_be_titles(self, records: Records) -> NDArray[np.bool_]:
        """Which rows are unlike data, and begin with a word or follow an empty line."""
        layout = self._layout
        unlike = records.are_ragged(layout.width) | (
            (records.used_lengths == 1) & (layout.filled > 1)
        )
        first, set_off = records.column(0), np.isin(records.lines - 1, records.empty_lines)
        if 0 in layout.numeric:
            unlike |= are_names(first) & (set_off | are_names(records.column(1)))
        return np.asarray(unlike & (set_off | first.str.contains(r"\p{L}").to_numpy()))

    def _refuse_ragged(self, records: Records) -> None:
        width = self._layout.width
        if not (ragged := records.are_ragged(width)).any():
            return
        at = int(ragged.argmax())
        line = int(records.lines[at])
        refuse_ragged_total(records.row(at), line)
        found = int(max(records.used_lengths[at], min(records.lengths[at], width)))
        if 2 * ragged.sum() > len(records) > 1:
            cure = "Most lines differ in this way, so check that the header names each column once."
        elif found > width:
            cure = "Put double quotes around a cell that holds the delimiter, or remove the line."
        else:
            cure = "Mend or remove that line."
        raise InputError(
            f"Line {line} has {counted(found, 'cells')}, but the table has "
            f"{counted(width, 'columns')}. {cure}"
        )

    def _refuse_other_names(self, records: Records) -> None:
        """A row of different words in the columns of numbers is another table's header."""
        numeric, lines = self._layout.numeric, records.lines
        if not numeric or self._layout.filled < 2:
            return
        apart = np.append(False, (np.diff(lines) > 1) | (records.used_lengths[:-1] == 1))
        suspects = records.used_lengths > 1
        for at in numeric[:2]:
            if suspects.any():
                places = np.minimum(at, records.lengths - 1) + records.starts
                suspects &= (records.lengths > at) | apart
                suspects &= are_names(records.cells.gather(places))
        for at in np.flatnonzero(suspects[:-1])[:_MOST_SUSPECTS].tolist():
            cells = pl.Series(records.row(at)[: records.used_lengths[at]])
            alike = not self._layout.no_values.isdisjoint(cells.str.to_lowercase())
            named = not alike and cells.n_unique() == len(cells) and are_names(cells).all()
            if named and lines[at] > self._layout.first_data_line and (apart[at] or numeric[1:]):
                titled = at and records.used_lengths[at - 1] == 1
                raise _second_table(int(lines[at - bool(titled)]))


def _second_table(line: int) -> InputError:
    return InputError(
        f"A second table begins at line {line}. Keep one table in a file or, if they belong "
        "together, put their rows under one header."
    )
