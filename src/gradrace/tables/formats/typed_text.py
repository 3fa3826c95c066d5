"""Tables whose cells are text, among titles and empty rows: delimited files and worksheets."""

import re
from collections.abc import Callable, Collection, Iterator
from functools import partial
from itertools import chain, islice

import numpy as np
import polars as pl

from gradrace.base.errors import InputError
from gradrace.base.wording import name_key
from gradrace.facts.fact import Fact
from gradrace.facts.reading import QuotedLines
from gradrace.options import Options
from gradrace.tables.formats import table
from gradrace.tables.formats.body import Body
from gradrace.tables.formats.cells import Grid, Records, split_records
from gradrace.tables.formats.layout import find_layout
from gradrace.tables.formats.libsvm import Libsvm, looks_like_libsvm, parsed
from gradrace.tables.formats.numbers import NumberReader, look_numeric, spelled_twice, wordy
from gradrace.tables.formats.preamble import without_preamble
from gradrace.tables.formats.summaries import KEPT_ROWS, MOST_LABEL_COLUMNS, Summaries
from gradrace.tables.formats.table import Part, Table
from gradrace.tables.formats.text import Block, TextReader
from gradrace.tables.formats.totals import refuse_labelled_total, refuse_subtotals
from gradrace.tables.hints import SPACES, Hints

# However wide the rows, the first block shows a header and some data.
_HEAD_EXTRA_LINES = 4
# In a tie the earlier wins: commas and spaces also occur inside cells.
_DELIMITERS = ("\t", ";", "|", ",", SPACES, "，")
_QUOTED_LINE = re.compile(r'^"((?:[^"\n]|"")*)"$', re.MULTILINE)
_SAMPLE_LINES, _MOST_HEAD_LINES = 100, 2000


def delimited_table(
    reader: TextReader, options: Options, hints: Hints, notes: list[Fact]
) -> Table | Libsvm:
    """Opens text as a table with delimiters, or as a LIBSVM file if it looks like one."""
    header_line = options.header
    if isinstance(header_line, int):
        reader.skip_to(header_line)
    heads = iter(partial(reader.read_block, _HEAD_EXTRA_LINES), None)
    filled = (block for block in heads if header_line or not block.text.isspace())
    head = next(filled, Block("\n", 1))
    rest: Iterator[Block] = iter(reader.read_block, None)
    if options.delimiter is None and options.header is None and looks_like_libsvm(head.text):
        return Libsvm(map(parsed, chain([head], rest)))
    if _has_rows_in_quotes(head, options.delimiter, hints):
        notes.append(QuotedLines())
        head, rest = _unquoted(head), map(_unquoted, rest)
    if options.header is None and not hints.headerless:
        head = without_preamble(head, notes)
    delimiter = options.delimiter or _find_delimiter(head, hints)
    records = (split_records(block, delimiter) for block in chain([head], rest))
    found = TextTable(records, reader.share_read, delimiter, options, hints, notes)
    found.encoding = reader.encoding
    return found


class TextTable(Table):
    """A table that is found among rows of text cells."""

    def __init__(
        self,
        records: Iterator[Records],
        share_read: Callable[[], float],
        delimiter: str,
        options: Options,
        hints: Hints,
        notes: list[Fact],
    ) -> None:
        head = next(records)
        layout = find_layout(head, delimiter, options.header, hints, notes)
        self.header, self.width, self._body = layout.header, layout.width, Body(layout, notes)
        self.numbers = NumberReader(options.decimal, delimiter, notes, hints.decimal)
        self._records, self._share_read = chain([head], records), share_read
        self._label_columns = sorted(set(range(self.width)) - set(layout.numeric))[
            :MOST_LABEL_COLUMNS
        ]
        self._levels = hints.levels

    def parts(
        self, positions: list[int], verbatim: list[int], labels: Collection[int] = ()
    ) -> Iterator[Part]:
        spelled, summaries = np.isin(positions, list(labels)), Summaries()
        for number, grid in enumerate(self._grids()):
            typed = [grid.columns([at]) for at in verbatim]
            if not positions:
                yield Part.of_text(grid.lines, typed)
                continue
            cells = grid.columns(positions)
            used = Grid(cells, grid.lines, len(positions))
            numbers = self.numbers.read(used)
            if number == 0:
                spelled |= spelled_twice(used, numbers)
                names = (grid.columns([at]) for at in self._label_columns)
                refuse_subtotals(names, numbers, grid.lines, self.origin.place)
            summaries.add(numbers, grid.lines, self._last_labels(grid))
            flags = np.tile(spelled, len(numbers)) if spelled.any() else None
            places = np.flatnonzero(wordy(cells, numbers.ravel(), flags))
            yield Part(grid.lines, numbers, cells.gather(places), places, typed)
        summaries.refuse(self.origin.place)

    def _last_labels(self, grid: Grid) -> list[pl.Series]:
        """Returns the last cells of the columns where a row's label may stand."""
        cells = grid.cells.tail(KEPT_ROWS * grid.width)
        return [cells.gather_every(grid.width, at) for at in sorted({0, *self._label_columns})]

    def _grids(self) -> Iterator[Grid]:
        """Yields the rows of data, and refuses too many, none, or a total at their end."""
        cells = 0
        for grid in self._body.grids(self._records):
            cells += len(grid.cells)
            if cells > table.MOST_CELLS * self._share_read():
                raise InputError(
                    "Going by its start, the file has more than {limit:,} cells, the limit. Use a "
                    "sample of its rows.",
                    limit=table.MOST_CELLS,
                )
            yield grid
        if not cells:
            raise InputError("The file has a header but no rows of data.")
        self.empty_rows = self._body.empty_rows
        refuse_labelled_total(grid, self._levels)


def _has_rows_in_quotes(head: Block, delimiter: str | None, hints: Hints) -> bool:
    """Returns whether each line is one quoted cell that holds a whole row of several cells."""
    lines = list(filter(None, head.text.lstrip("\ufeff").split("\n", _SAMPLE_LINES)[:-1]))
    if hints.lone_text or len(lines) < 2 or not all(map(_QUOTED_LINE.fullmatch, lines)):
        return False
    sample = _unquoted(_block_of(lines))
    cells = pl.Series(sample.text.split("\n")[:-1])
    # New rows may have one column only, of numbers such as 1,5 or under a name such as "my text".
    if look_numeric(cells).all() or name_key(cells[0]) in hints.names:
        return False
    delimiter = delimiter or _find_delimiter(sample, hints)
    # Without a header, that column may also hold cells such as "7 kg" or "Smith, Ann".
    if hints.headerless and delimiter == SPACES:
        return False
    records = split_records(sample, delimiter)
    return bool(look_numeric(records.cells).any() and np.median(records.lengths) > 1)


def _unquoted(block: Block) -> Block:
    """Returns the block without the quotation marks that enclose whole lines."""
    text = _QUOTED_LINE.sub(lambda line: line[1].replace('""', '"'), block.text.lstrip("\ufeff"))
    return Block(text, block.first_line)


def _find_delimiter(head: Block, hints: Hints) -> str:
    """Returns the delimiter that gives the most expected names, or else the best score."""
    lines = head.text.lstrip("\ufeff\n").split("\n", _MOST_HEAD_LINES)[:_MOST_HEAD_LINES]
    plain = [line for line in lines if not line.startswith(("#", "% "))]
    # Comments say nothing of the delimiter, unless they are all there is below the header.
    sample = _block_of(plain if sum(map(bool, plain)) > 1 and not hints.lone_text else lines)
    if hints.lone_text:
        return next((mark for mark in "\t;|, " if _sets_off_labels(sample, mark)), "\t")
    if hints.names:
        found = {mark: _names_found(_block_of(lines), mark, hints.names) for mark in _DELIMITERS}
        if any(found.values()):
            return max(found, key=found.__getitem__)
    scores = {mark: _delimiter_score(sample, mark) for mark in _DELIMITERS if mark in sample.text}
    return max((mark for mark in scores if scores[mark]), key=scores.__getitem__, default=",")


def _block_of(lines: list[str]) -> Block:
    return Block("\n".join(lines[:_SAMPLE_LINES]) + "\n", 1)


def _sets_off_labels(sample: Block, delimiter: str) -> bool:
    """Returns whether each line is a label and a text. A text may hold the mark too."""
    records = split_records(sample, delimiter)
    if not len(records) or (records.lengths != 2).any():
        return False
    columns = [records.cells.gather(records.starts + at) for at in (0, 1)]
    labels = [column for column in columns if not column.str.contains(" ").any()]
    if delimiter == "\t" or any(column.n_unique() < len(column) for column in labels):
        return True
    if delimiter == SPACES or not labels or f"{delimiter} " in sample.text:
        return False
    if any(column.str.contains(r"^[-\d?]*$").all() for column in labels):
        return True
    raise InputError(
        "Each line could be a label and a text with {delimiter!r} between them, or a text alone. "
        "Say which: --delimiter {delimiter!r} or --delimiter tab",
        delimiter=delimiter,
    )


def _names_found(sample: Block, delimiter: str, expected: Collection[str]) -> int:
    """Returns how many of the expected names the delimiter sets apart.

    Only rows about as long as the data count, since a title may mention the names too.
    """
    records = split_records(sample, delimiter)
    if not len(records):
        return 0
    usual = np.bincount(records.lengths[len(records) // 2 :]).argmax()
    rows = records.select(records.used_lengths <= usual + 1)
    cells = chain.from_iterable(map(rows.row, range(len(rows))))
    return len(set(map(name_key, islice(cells, 3 * len(expected) + 1000))).intersection(expected))


def _delimiter_score(sample: Block, delimiter: str) -> float:
    """Returns a score that is higher the more even the rows are, and the more numbers they hold."""
    records = split_records(sample, delimiter)
    # The later half, because titles above the table say nothing about it.
    half = len(records) // 2
    lengths = records.lengths[half:]
    if not (lengths > 1).any():
        return 0.0
    evenness = np.bincount(lengths)[2:].max() / len(lengths)
    cells = records.cells.slice(int(records.starts[half]))
    return float(evenness + look_numeric(cells.filter(cells != "")).mean())
