"""Tables whose cells are text, among titles and empty rows: delimited files and worksheets."""

from collections.abc import Callable, Collection, Iterator
from itertools import chain

import numpy as np

from gradrace.results.errors import InputError
from gradrace.tables import table
from gradrace.tables.cells import Grid, Records, split_records
from gradrace.tables.delimiter import find_delimiter
from gradrace.tables.layout import find_layout
from gradrace.tables.libsvm import Libsvm, looks_like_libsvm, parsed
from gradrace.tables.numbers import NumberReader, wordy
from gradrace.tables.options import Hints, ReadOptions
from gradrace.tables.table import Part, Table
from gradrace.tables.text import Block, TextReader
from gradrace.tables.totals import refuse_labelled_total

# However wide the rows, the first block shows a header and some data.
_HEAD_EXTRA_LINES = 4


def delimited_table(
    reader: TextReader, options: ReadOptions, hints: Hints, notes: list[str]
) -> Table | Libsvm:
    if isinstance(header_line := options.header_line(), int):
        reader.skip_to(header_line)
    head = reader.read_block(_HEAD_EXTRA_LINES) or Block("\n", 1)
    blocks = chain([head], iter(reader.read_block, None))
    if options.delimiter is None and options.header is None and looks_like_libsvm(head.text):
        return Libsvm(map(parsed, blocks))
    delimiter = options.delimiter_character() or find_delimiter(head, hints.names)
    records = (split_records(block, delimiter) for block in blocks)
    found = TextTable(records, reader.share_read, delimiter, options, hints, notes)
    found.encoding = reader.encoding
    return found


class TextTable(Table):
    def __init__(
        self,
        records: Iterator[Records],
        share_read: Callable[[], float],
        delimiter: str,
        options: ReadOptions,
        hints: Hints,
        notes: list[str],
    ) -> None:
        head = next(records)
        layout = find_layout(head, delimiter, options.header_line(), hints, notes)
        self.header, self.width, self._first_line = (
            layout.header,
            layout.width,
            layout.first_data_line,
        )
        self.captions, self._above = layout.captions, layout.last_line_above
        self.numbers = NumberReader(options.decimal_mark(), delimiter, notes, hints.decimal)
        self._records, self._share_read, self._notes = chain([head], records), share_read, notes
        self._predicting = hints.captions is not None

    def parts(
        self, positions: list[int], verbatim: list[int], labels: Collection[int] = ()
    ) -> Iterator[Part]:
        for grid in self._grids():
            typed = [grid.columns([at]) for at in verbatim]
            if not positions:
                yield Part.of_text(grid.lines, typed)
                continue
            cells = grid.columns(positions)
            numbers = self.numbers.read(Grid(cells, grid.lines, len(positions)))
            places = np.flatnonzero(wordy(cells, numbers.ravel()))
            yield Part(grid.lines, numbers, cells.gather(places), places, typed)

    def _grids(self) -> Iterator[Grid]:
        cells, spanning_noted, empty = 0, False, []
        for records in self._records:
            grid = records.grid(self.width, self._first_line)
            cells += len(grid.cells)
            empty.append(records.empty_lines)
            if cells > table.MOST_CELLS * self._share_read():
                raise InputError(
                    f"Going by its start, the file has more than {table.MOST_CELLS:,} cells, the "
                    "limit. Use a sample of its rows."
                )
            # Two stray quotation marks would swallow the rows between them.
            if records.spanning_line and not spanning_noted:
                spanning_noted = True
                self._notes.append(
                    f"A quoted cell runs over several lines from line {records.spanning_line}."
                )
            if len(grid.lines):
                last = grid
                yield grid
        lines = np.concatenate(empty)
        self.empty_rows = int(((lines > self._above) & (lines < last.lines[-1])).sum())
        if not self._predicting:
            refuse_labelled_total(last)
