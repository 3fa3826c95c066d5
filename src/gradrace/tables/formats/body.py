"""Below the header: the rows of data, without repeated headers and the notes at the end."""

from collections.abc import Iterator

import numpy as np
import polars as pl
from numpy.typing import NDArray

from gradrace.base.errors import InputError
from gradrace.base.wording import counted
from gradrace.tables.formats.cells import Grid, Records
from gradrace.tables.formats.layout import Layout
from gradrace.tables.formats.numbers import look_numeric
from gradrace.tables.formats.raw import BLANK_IN_NUMBERS, BLANK_WORDS

_REMARK = (
    r"(?i)^(([注附]|备注|注释|注意|说明|(数据|资料)?来源|单位|制表人?|notes?|(data )?sources?)"
    r" ?\d* ?[:：]|[#*†©※]|\(?\d+ rows?( affected| selected)?\)?\.?$)"
)
_SENTENCE = r"[。：]|: |\S+ \S+ \S+ \S+"
_MOST_REMARKS, _MOST_SUSPECTS = 100, 20


class Body:
    def __init__(self, layout: Layout, notes: list[str]) -> None:
        self._layout, self._notes = layout, notes
        # Between the rows of data that have been read.
        self.empty_rows = 0
        self._repeats: list[int] = []

    def grids(self, blocks: Iterator[Records]) -> Iterator[Grid]:
        layout, waiting, empty = self._layout, list[Records](), 0
        for block in blocks:
            self._note_once("A quoted cell runs over several lines from line", block.spanning_line)
            self._note_once("Took as plain text a quotation mark in line", block.stray_line)
            records = self._without_repeats(block.select(block.lines >= layout.first_data_line))
            gaps = block.empty_lines[block.empty_lines > layout.last_line_above]
            is_data = np.arange(len(records)) < self._first_remark(records)
            if is_data.any():
                # What seemed to be the notes at the end was not.
                for part in (*waiting, rows := records.select(is_data)):
                    self._refuse_other_names(part)
                    yield part.grid(layout.width)
                self.empty_rows += empty + int((gaps < rows.lines[-1]).sum())
                waiting, empty, gaps = [], 0, gaps[gaps > rows.lines[-1]]
            waiting += [records.select(~is_data)] if not is_data.all() else []
            empty += len(gaps)
        if self._repeats:
            lines = counted(len(self._repeats), "repeats")
            self._notes.append(f"Skipped {lines} of the header, from line {self._repeats[0]}.")
        if waiting:
            lines = counted(sum(map(len, waiting)), "lines")
            self._notes.append(f"Skipped {lines} below the data, from line {waiting[0].lines[0]}.")

    def _note_once(self, start: str, line: int | None) -> None:
        if line and not any(note.startswith(start) for note in self._notes):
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
        titled = np.append(headers[1:], False) & ~repeated & (records.used_lengths == 1)
        if layout.filled > 1 and titled.any():
            raise _second_table(int(records.lines[titled.argmax()]))
        self._repeats += records.lines[headers].tolist()
        return records.select(~repeated)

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
                suspects &= _are_names(records.cells.gather(places))
        for at in np.flatnonzero(suspects[:-1])[:_MOST_SUSPECTS].tolist():
            cells = pl.Series(records.row(at)[: records.used_lengths[at]])
            alike = not self._layout.no_values.isdisjoint(cells.str.to_lowercase())
            named = not alike and cells.n_unique() == len(cells) and _are_names(cells).all()
            if named and lines[at] > self._layout.first_data_line and (apart[at] or numeric[1:]):
                titled = at and records.used_lengths[at - 1] == 1
                raise _second_table(int(lines[at - bool(titled)]))


def _are_names(cells: pl.Series) -> NDArray[np.bool_]:
    # No letter comes before A, and comparing is quicker than matching.
    flags = (cells >= "A").to_numpy().copy()
    if flags.any():
        words = cells.filter(flags)
        blank = words.str.to_lowercase().is_in(BLANK_WORDS + BLANK_IN_NUMBERS)
        flags[flags] = words.str.contains(r"^\p{L}") & ~blank
    return flags


def _second_table(line: int) -> InputError:
    return InputError(
        f"A second table begins at line {line}. Keep one table in a file or, if they belong "
        "together, put their rows under one header."
    )
