"""Below the header: the rows of data, without comments, repeated headers and footnotes."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import polars as pl
from numpy.typing import NDArray

from gradrace.base.errors import InputError
from gradrace.base.messages import say
from gradrace.facts import reading as facts
from gradrace.facts.fact import Fact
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
# The order in which the notes tell of skipped lines.
_SKIPPED_KINDS = (
    facts.SkippedComments,
    facts.SkippedHeaders,
    facts.SkippedTitles,
    facts.SkippedAsides,
    facts.SkippedFootnotes,
)


class Body:
    """Sorts the lines below the header into rows of data and lines to skip."""

    def __init__(self, layout: Layout, notes: list[Fact]) -> None:
        self._layout, self._notes = layout, notes
        # How many empty rows lay between the rows of data that have been read.
        self.empty_rows = 0
        self._skipped: dict[type[facts.SkippedLines], facts.SkippedLines] = {}

    def grids(self, blocks: Iterator[Records]) -> Iterator[Grid]:
        """Yields the rows of data, block by block. At the end it notes what was skipped."""
        # Remarks and empty lines at the end of a block count only once it is known what follows.
        remarks, empty_at_end = list[Records](), 0
        for block in self._with_titles_kept_together(blocks):
            self._note_quotes(block)
            records = self._without_repeats(block)
            empty_lines = block.empty_lines[block.empty_lines > self._layout.last_line_above]
            is_data = np.arange(len(records)) < self._first_remark(records)
            if is_data.any():
                rows = records.select(is_data)
                # With data below them, the earlier remarks were rows too.
                yield from map(self._checked_grid, (*remarks, rows))
                self.empty_rows += empty_at_end + int((empty_lines < rows.lines[-1]).sum())
                remarks, empty_at_end = [], 0
                empty_lines = empty_lines[empty_lines > rows.lines[-1]]
            if not is_data.all():
                remarks.append(records.select(~is_data))
            empty_at_end += len(empty_lines)
        for footnotes in remarks:
            self._skip(facts.SkippedFootnotes, footnotes.lines)
        self._notes += [self._skipped[kind] for kind in _SKIPPED_KINDS if kind in self._skipped]

    def _checked_grid(self, records: Records) -> Grid:
        self._refuse_second_table(records)
        self._refuse_ragged(records)
        return records.grid(self._layout.width)

    def _skip(self, kind: type[facts.SkippedLines], lines: Indices) -> None:
        """Counts the lines towards the note of this kind."""
        if len(lines):
            so_far = self._skipped.get(kind) or kind(count=0, first=int(lines[0]))
            self._skipped[kind] = kind(count=so_far.count + len(lines), first=so_far.first)

    def _note_quotes(self, block: Records) -> None:
        """Notes the first cell that spans lines, and the first stray quotation mark."""
        noted = set(map(type, self._notes))
        if block.spanning_line and facts.CellOverSeveralLines not in noted:
            self._notes.append(facts.CellOverSeveralLines(line=block.spanning_line))
        if block.stray_line and facts.StrayQuotationMark not in noted:
            self._notes.append(facts.StrayQuotationMark(line=block.stray_line))

    def _with_titles_kept_together(self, blocks: Iterator[Records]) -> Iterator[Records]:
        """Yields the blocks. A title at the end of one moves to the next, where its header is."""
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
        self._skip(facts.SkippedComments, records.lines[comments])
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
        self._skip(facts.SkippedAsides, rows.lines[aside])
        longer[longer] = aside
        return replace(
            records,
            lengths=np.where(longer, width, records.lengths),
            used_lengths=np.where(longer, width, records.used_lengths),
        )

    def _first_remark(self, records: Records) -> int:
        """Returns where the remarks at the end of the block begin, or else its length."""
        layout, first = self._layout, len(records)
        for at in reversed(range(max(first - _MOST_REMARKS, 0), first)):
            is_ragged = records.lengths[at] != layout.width
            is_sparse = records.used_lengths[at] < max(layout.filled, 2)
            if records.lines[at] == layout.first_data_line or not (is_ragged or is_sparse):
                break
            start = records.cells.slice(int(records.starts[at]), 1)
            is_lone_word = records.used_lengths[at] == 1 and not look_numeric(start)[0]
            if is_ragged:
                is_remark = self._is_ragged_remark(records, at, start, is_lone_word)
            else:
                is_remark = self._is_padded_remark(start, is_lone_word)
            if is_remark:
                first = at
            elif not (is_lone_word or is_ragged):
                break
        return first

    def _is_ragged_remark(
        self, records: Records, at: int, start: pl.Series, is_lone_word: bool
    ) -> bool:
        """Returns whether a row of the wrong width is a remark. `start` holds its first cell."""
        if start.str.contains(_REMARK)[0]:
            return True
        if is_lone_word and records.lengths[at] < self._layout.width:
            whole_rows = records.starts[records.lengths >= self._layout.width][-_MOST_REMARKS:]
            # A label that begins other rows too is what is left of a row that was cut off.
            if start[0] not in records.cells.gather(whole_rows):
                return True
        starts_with_name = 0 in self._layout.numeric and are_names(start)[0]
        return bool(starts_with_name and not look_numeric(pl.Series(records.row(at))).any())

    def _is_padded_remark(self, start: pl.Series, is_lone_word: bool) -> bool:
        """Returns whether a row that blank cells pad to the table's width is a remark."""
        filled, is_marked = self._layout.filled, start.str.contains(_REMARK)[0]
        stands_out = is_lone_word and filled > 2
        if 0 in self._layout.numeric:
            return bool(is_marked or (stands_out and start.str.contains(r"^\p{L}")[0]))
        is_prose = stands_out and start.str.contains(_SENTENCE)[0]
        return bool(is_prose or (is_marked and is_lone_word and filled > 1))

    def _without_repeats(self, records: Records) -> Records:
        """Removes repeats of the header and its titles, as joined files and printed pages have."""
        layout = self._layout
        if not layout.top or not (headers := records.equal_to(layout.top[0])).any():
            return records
        repeated = np.any([headers, *map(records.equal_to, layout.top[1:])], axis=0)
        self._skip(facts.SkippedHeaders, records.lines[headers])
        titles = np.zeros(len(records), bool)
        for at in np.flatnonzero(headers[1:] & self._may_be_titles(records)[:-1]).tolist():
            titles[self._first_title(records, at + 1) : at + 1] = True
        self._skip(facts.SkippedTitles, records.lines[titles & ~repeated])
        return records.select(~(repeated | titles))

    def _first_title(self, records: Records, end: int) -> int:
        """Returns where the lines begin that may be a title for the row at `end`."""
        start = max(end - _MOST_TITLE_LINES, 0)
        others = np.flatnonzero(~self._may_be_titles(records.select(slice(start, end))))
        return start + (int(others[-1]) + 1 if len(others) else 0)

    def _may_be_titles(self, records: Records) -> NDArray[np.bool_]:
        """Returns which rows are unlike data, and begin with a word or follow an empty line."""
        layout = self._layout
        unlike = records.are_ragged(layout.width) | (
            (records.used_lengths == 1) & (layout.filled > 1)
        )
        first, set_off = records.column(0), np.isin(records.lines - 1, records.empty_lines)
        if 0 in layout.numeric:
            unlike |= are_names(first) & (set_off | are_names(records.column(1)))
        return np.asarray(unlike & (set_off | first.str.contains(r"\p{L}").to_numpy()))

    def _refuse_ragged(self, records: Records) -> None:
        """Refuses the first row that has more or fewer cells than the table has columns."""
        width = self._layout.width
        if not (ragged := records.are_ragged(width)).any():
            return
        at = int(ragged.argmax())
        line = int(records.lines[at])
        refuse_ragged_total(records.row(at), line)
        found = int(max(records.used_lengths[at], min(records.lengths[at], width)))
        if 2 * ragged.sum() > len(records) > 1:
            cure = say(
                "Most lines differ in this way, so check that the header names each column once."
            )
        elif found > width:
            cure = say(
                "Put double quotes around a cell that holds the delimiter, or remove the line."
            )
        else:
            cure = say("Mend or remove that line.")
        raise InputError(
            "Line {line} has {found:# cells}, but the table has {width:# columns}. {cure}",
            line=line,
            found=found,
            width=width,
            cure=cure,
        )

    def _refuse_second_table(self, records: Records) -> None:
        """Refuses another table's header: a row of different words in the columns of numbers."""
        layout, lines = self._layout, records.lines
        if not layout.numeric or layout.filled < 2:
            return
        # These rows follow an empty line or a title.
        set_off = np.append(False, (np.diff(lines) > 1) | (records.used_lengths[:-1] == 1))
        suspects = records.used_lengths > 1
        for at in layout.numeric[:2]:
            if suspects.any():
                places = np.minimum(at, records.lengths - 1) + records.starts
                suspects &= (records.lengths > at) | set_off
                suspects &= are_names(records.cells.gather(places))
        for at in np.flatnonzero(suspects[:-1])[:_MOST_SUSPECTS].tolist():
            # In a single column of numbers, a word is more likely a stray.
            is_telling = set_off[at] or len(layout.numeric) > 1
            if is_telling and lines[at] > layout.first_data_line and self._is_header(records, at):
                has_title = at > 0 and records.used_lengths[at - 1] == 1
                raise InputError(
                    "A second table begins at line {line}. Keep one table in a file or, if they "
                    "belong together, put their rows under one header.",
                    line=lines[at - 1 if has_title else at],
                )

    def _is_header(self, records: Records, at: int) -> bool:
        """Returns whether the row's cells are all different names, none of which means a blank."""
        cells = pl.Series(records.row(at)[: records.used_lengths[at]])
        has_blank = not self._layout.no_values.isdisjoint(cells.str.to_lowercase())
        return bool(not has_blank and cells.n_unique() == len(cells) and are_names(cells).all())
