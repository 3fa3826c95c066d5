"""A delimited file as a layout and a stream of text grids, before any cell has a type."""

from collections.abc import Iterator

from gradrace.results.errors import InputError
from gradrace.tables.cells import Grid, Records, split_records
from gradrace.tables.delimiter import find_delimiter
from gradrace.tables.layout import find_layout
from gradrace.tables.options import ReadOptions
from gradrace.tables.text import Block, TextReader
from gradrace.tables.wording import quoted

MOST_CELLS = 2_000_000_000
# However wide the rows, the first block shows a header and some data.
_HEAD_EXTRA_LINES = 4
_TOTALS_LABEL = r"(?i)^((grand )?totals?|sum|summe|gesamt|average|mean|合计|总计):?$"


class DelimitedTable:
    def __init__(
        self, reader: TextReader, options: ReadOptions, target_name: str | None, notes: list[str]
    ) -> None:
        self._reader = reader
        self._notes = notes
        header_line = options.header_line()
        if isinstance(header_line, int):
            reader.skip_to(header_line)
        head = reader.read_block(_HEAD_EXTRA_LINES) or Block("\n", 1)
        self.delimiter = options.delimiter_character() or find_delimiter(head)
        self._head = split_records(head, self.delimiter)
        self.layout = find_layout(self._head, self.delimiter, header_line, target_name, notes)

    def grids(self) -> Iterator[Grid]:
        """The rows of data, a block at a time; there is at least one. Can be read once."""
        cells = 0
        spanning_noted = False
        for records in self._records():
            grid = records.grid(self.layout.width, self.layout.first_data_line)
            cells += len(grid.cells)
            if cells > MOST_CELLS * self._reader.share_read():
                raise InputError(
                    f"Going by its start, the file has more than {MOST_CELLS:,} cells, the limit. "
                    "Use a sample of its rows."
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
        _refuse_totals(last)

    def _records(self) -> Iterator[Records]:
        yield self._head
        while block := self._reader.read_block():
            yield split_records(block, self.delimiter)


def _refuse_totals(last: Grid) -> None:
    """A final row of totals would pass for data when its label is in a dropped column."""
    final_row = last.cells.tail(last.width)
    for at in final_row.str.contains(_TOTALS_LABEL).arg_true():
        if (last.columns([at]) == final_row[at]).sum() == 1:
            raise InputError(
                f"Line {last.lines[-1]} ({quoted(final_row[at])}) sums up the rows above it and "
                "is not data. Remove that line."
            )
