"""Tables whose cells are text, among titles and empty rows: delimited files and worksheets."""

from collections.abc import Callable, Collection, Iterator
from functools import partial
from itertools import chain

import numpy as np

from gradrace.base.errors import InputError
from gradrace.tables.formats import table
from gradrace.tables.formats.body import Body
from gradrace.tables.formats.cells import Grid, Records, split_records
from gradrace.tables.formats.delimiter import find_delimiter
from gradrace.tables.formats.layout import find_layout
from gradrace.tables.formats.libsvm import Libsvm, looks_like_libsvm, parsed
from gradrace.tables.formats.numbers import NumberReader, spelled_twice, wordy
from gradrace.tables.formats.table import Part, Table
from gradrace.tables.formats.text import Block, TextReader
from gradrace.tables.formats.totals import refuse_labelled_total, refuse_subtotals
from gradrace.tables.options import Hints, ReadOptions

# However wide the rows, the first block shows a header and some data.
_HEAD_EXTRA_LINES = 4
# The label of a subtotal stands in one of the first columns of words.
_MOST_LABEL_COLUMNS = 5


def delimited_table(
    reader: TextReader, options: ReadOptions, hints: Hints, notes: list[str]
) -> Table | Libsvm:
    if isinstance(header_line := options.header_line(), int):
        reader.skip_to(header_line)
    heads = iter(partial(reader.read_block, _HEAD_EXTRA_LINES), None)
    head = next(
        (block for block in heads if header_line or not block.text.isspace()), Block("\n", 1)
    )
    blocks = chain([head], iter(reader.read_block, None))
    if options.delimiter is None and options.header is None and looks_like_libsvm(head.text):
        return Libsvm(map(parsed, blocks))
    delimiter = options.delimiter_character() or find_delimiter(head, hints)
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
        self.header, self.width, self._body = layout.header, layout.width, Body(layout, notes)
        self.numbers = NumberReader(options.decimal_mark(), delimiter, notes, hints.decimal)
        self._records, self._share_read = chain([head], records), share_read
        self._worded = sorted(set(range(self.width)) - set(layout.numeric))[:_MOST_LABEL_COLUMNS]
        self._levels = hints.levels

    def parts(
        self, positions: list[int], verbatim: list[int], labels: Collection[int] = ()
    ) -> Iterator[Part]:
        spelled = np.isin(positions, list(labels))
        for number, grid in enumerate(self._grids()):
            typed = [grid.columns([at]) for at in verbatim]
            if not positions:
                yield Part.of_text(grid.lines, typed)
                continue
            used = Grid(cells := grid.columns(positions), grid.lines, len(positions))
            numbers = self.numbers.read(used)
            if not number:
                spelled |= spelled_twice(used, numbers)
                names = (grid.columns([at]) for at in self._worded)
                refuse_subtotals(names, numbers, grid.lines, self.unit)
            flags = np.tile(spelled, len(numbers)) if spelled.any() else None
            places = np.flatnonzero(wordy(cells, numbers.ravel(), flags))
            yield Part(grid.lines, numbers, cells.gather(places), places, typed)

    def _grids(self) -> Iterator[Grid]:
        cells = 0
        for grid in self._body.grids(self._records):
            if (cells := cells + len(grid.cells)) > table.MOST_CELLS * self._share_read():
                raise InputError(
                    f"Going by its start, the file has more than {table.MOST_CELLS:,} cells, the "
                    "limit. Use a sample of its rows."
                )
            yield grid
        if not cells:
            raise InputError("The file has a header but no rows of data.")
        self.empty_rows = self._body.empty_rows
        refuse_labelled_total(grid, self._levels)
