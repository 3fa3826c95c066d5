"""A sheet of a workbook."""

from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from functools import cached_property
from itertools import chain
from pathlib import Path

import fastexcel
import numpy as np
import polars as pl
from numpy.typing import NDArray

from gradrace.base.errors import InputError, suggest
from gradrace.base.wording import name_key
from gradrace.facts import reading as facts
from gradrace.facts.fact import Fact
from gradrace.options import Options
from gradrace.tables.formats.archive import ZIP_ERRORS, damaged
from gradrace.tables.formats.cells import Grid, Indices, Records, records_of
from gradrace.tables.formats.layout import find_layout
from gradrace.tables.formats.numbers import NumberReader, look_numeric
from gradrace.tables.formats.survey import (
    SPARE_CELLS,
    Span,
    refuse_stray,
    survey_book,
    survey_sheet,
)
from gradrace.tables.formats.table import ColumnType, Table
from gradrace.tables.formats.typed_text import TextTable
from gradrace.tables.hints import Hints

Flags = NDArray[np.bool_]

_HEAD_ROWS, _ROWS_OF_A_TABLE, _ROWS_FOR_CODES = 100, 10, 1000
_TRUTH = "^(?:true|false)$"
# As the library spells what has the format of a date or a time.
_INSTANT = r"^[0-9]{4}-[0-9]{2}-[0-9]{2} [0-9]{2}:[0-9]{2}:[0-9]{2}(?:\.[0-9]+)?$"
_DAY_ZERO, _FIRST_YEARS = datetime(1899, 12, 31), "^(?:1899|1900|1903|1904)-"
_YEAR_MILLISECONDS = 366 * 86_400_000


def sheet_table(path: Path, options: Options, hints: Hints, notes: list[Fact]) -> Table:
    """Opens the sheet that was asked for, or else the one that looks most like the table."""
    if options.encoding or options.delimiter:
        raise InputError("--encoding and --delimiter do not apply to a workbook.")
    try:
        # From bytes, the kind of workbook is told by its content and not by its name.
        content = path.read_bytes()
        survey_book(path, content)
        book = fastexcel.read_excel(content)
        sheet, names = _chosen_sheet(path, book, options.sheet, hints), book.sheet_names
        if options.sheet is None and names[1:]:
            notes.append(facts.ChosenSheet(sheet=sheet.name, sheets=names))
        return _table_of(sheet, options, hints, notes)
    except (fastexcel.FastExcelError, *ZIP_ERRORS):
        raise damaged(path) from None


class _Sheet:
    """A sheet's cells, column after column. The library gives them in one type at a time."""

    def __init__(self, path: Path, book: fastexcel.ExcelReader, name: str) -> None:
        self.name, self.spans, self._book = name, survey_sheet(path, name), book
        loaded = self._load("string")
        self.visible, self.height = loaded.visible == "visible", loaded.height
        if not self.height:
            return
        self.left, self.frame = loaded.selected_columns[0].absolute_index, loaded.to_polars()
        self.text = pl.concat(self.frame.get_columns())
        if len(self.text) > SPARE_CELLS:
            columns, rows = np.divmod(np.flatnonzero(self.text.is_not_null()), self.height)
            refuse_stray(name, rows, columns + self.left)

    def _load(self, kind: fastexcel.DType) -> fastexcel.ExcelSheet:
        return self._book.load_sheet(self.name, header_row=None, skip_rows=0, dtypes=kind)

    def cells_as(self, kind: fastexcel.DType) -> pl.Series:
        return pl.concat(self._load(kind).to_polars().get_columns())

    @cached_property
    def true_numbers(self) -> Flags:
        """Which cells are numbers, and not text such as '1.5'. Only numbers have a truth value."""
        return self.cells_as("boolean").is_not_null().to_numpy()


def _chosen_sheet(
    path: Path, book: fastexcel.ExcelReader, asked: int | str | None, hints: Hints
) -> _Sheet:
    """Returns the first sheet without faults, or else the one whose faults are mildest."""
    names = book.sheet_names if asked is None else [_sheet_name(book.sheet_names, str(asked))]
    best: tuple[tuple[int, ...], _Sheet] | None = None
    for name in names:
        sheet = _Sheet(path, book, name)
        if len(names) == 1 and sheet.height:
            return sheet
        if sheet.visible and sheet.height > 1:
            faults = _faults(sheet, hints)
            if not any(faults):
                return sheet
            if best is None or faults < best[0]:
                best = faults, sheet
    if best is None:
        raise InputError("The sheet is empty, or has no rows of data.")
    return best[1]


def _sheet_name(names: list[str], typed: str) -> str:
    """Returns the sheet that the user gave by its name, or else by its place from 1."""
    found = [name for name in names if name_key(name) == name_key(typed)]
    found += [name for at, name in enumerate(names, 1) if str(at) == typed]
    if not found:
        raise InputError(
            "--sheet: there is no {name:quoted}. {cure}", name=typed, cure=suggest(typed, names)
        )
    return found[0]


def _faults(sheet: _Sheet, hints: Hints) -> tuple[int, ...]:
    """Returns a sheet's faults, gravest first: it lacks the columns, is prose, or is short."""
    head = [list(filter(None, row)) for row in sheet.frame.head(_HEAD_ROWS).iter_rows()]

    def most_in_a_row(keys: frozenset[str]) -> int:
        return max(len(keys.intersection(map(name_key, row))) for row in head)

    if hints.names:
        # New rows need no target, and may be few.
        return (max(max(len(hints.names) - 1, 1) - most_in_a_row(hints.names), 0),)
    named = hints.target and not hints.target.isdecimal()
    lacks_target = bool(named) and not most_in_a_row(frozenset({name_key(hints.target or "")}))
    rows = [row for row in head if row[1:]]
    owners = np.repeat(np.arange(len(rows)), list(map(len, rows)))
    numeric = len(set(owners[look_numeric(pl.Series(list(chain(*rows)), dtype=pl.String))]))
    prose = 2 * numeric < max(len(rows), 1) and sheet.height < _HEAD_ROWS
    return lacks_target, prose, max(_ROWS_OF_A_TABLE - len(rows), 0)


def _table_of(sheet: _Sheet, options: Options, hints: Hints, notes: list[Fact]) -> Table:
    """Reads a sheet's cells as text, by the same rules as a delimited file's."""
    numbers = sheet.cells_as("float")
    cells = _with_all_digits(sheet.text, numbers)
    # For each row and column, the place of its cell in `cells`.
    by_row = np.arange(len(cells)).reshape(-1, sheet.height).T
    first = options.header if isinstance(options.header, int) else 1
    numeric = numbers.is_not_null().to_numpy()
    instants = cells.str.contains(_INSTANT).to_numpy()
    cells = _with_times(sheet, cells, instants)

    def as_records(cells: pl.Series) -> Records:
        rows = by_row[first - 1 :]
        ones = np.ones(len(rows), np.int64)
        return records_of(cells.gather(rows.ravel()), ones * rows.shape[1], ones, first)

    records = as_records(cells)
    top = find_layout(records, ",", options.header, hints, []).first_data_line
    data_rows = records.lines[records.lines >= top] - 1
    if _fill_down(by_row, sheet.spans, data_rows, sheet.left):
        records = as_records(cells)
        notes.append(facts.FilledMergedCells())
    decimal = options.decimal or _decimal_of_text(cells, notes)
    if decimal == ",":
        # The numbers follow the text, so that 1.234 cannot be taken for thousands.
        commas = cells.str.replace(".", ",", literal=True)
        records = as_records(commas.zip_with(pl.Series(sheet.true_numbers), cells))
    # A workbook's own numbers have points, whatever another file had.
    hints = replace(hints, decimal=None) if hints.decimal == "," else hints
    options = replace(options, decimal=decimal)
    table = TextTable(iter([records]), lambda: 1.0, ",", options, hints, notes)
    table.has_lines = False
    table.types = _types(sheet, by_row[data_rows, : table.width], numeric, instants)
    return table


def _with_all_digits(text: pl.Series, numbers: pl.Series) -> pl.Series:
    """Returns the cells as text. The library's own text rounds numbers to nine places."""
    rounded = (text.cast(pl.Float64, strict=False) != numbers).fill_null(False)
    exact = numbers.zip_with(rounded, pl.Series([None], dtype=pl.Float64)).cast(pl.String)
    return exact.zip_with(rounded, text).fill_null("").str.strip_chars()


def _decimal_of_text(cells: pl.Series, notes: list[Fact]) -> str | None:
    """Returns the decimal mark of numbers that were typed as text, if some have a comma."""
    reader = NumberReader(None, ",", [])
    if look_numeric(cells.filter(cells.str.contains(",", literal=True))).any():
        # Doubt counts only in the columns that are used, and comes again there.
        with suppress(InputError):
            reader.read(Grid(cells, np.arange(len(cells)), 1))
    if reader.decimal == ",":
        notes.append(facts.DecimalCommasInText())
    return reader.decimal


def _types(sheet: _Sheet, data: Indices, numeric: Flags, instants: Flags) -> dict[int, ColumnType]:
    """Returns each column's type.

    `data` holds the places of the table's cells. `numeric` also flags text such as '007'.
    """

    def found(pattern: str, places: Indices) -> Flags:
        cells = sheet.text.gather(places.ravel())
        return cells.str.contains(pattern).fill_null(False).to_numpy().reshape(places.shape)

    # No number is spelled like these. Without one, text such as '12' reads as the number does.
    head = data[:_ROWS_FOR_CODES]
    if (found(r"^-?0[0-9]|^\+|\.[0-9]*0$|[0-9][eE]", head) & numeric[head]).any():
        numeric = sheet.true_numbers
    types = dict.fromkeys(range(data.shape[1]), ColumnType())
    texts = np.asarray(~(numeric | instants)[data].any(axis=0))
    for at in np.flatnonzero(texts | found(_TRUTH, head).any(axis=0)).tolist():
        if (filled := found(r"\S", column := data[:, at])).any():
            truths = found(_TRUTH, column) & numeric[column]
            types[at] = ColumnType(bool(texts[at]), boolean=np.array_equal(truths, filled))
    return types


def _with_times(sheet: _Sheet, cells: pl.Series, instants: Flags) -> pl.Series:
    """Returns the cells with times as H:MM:SS. The library gives them as dates near 1900."""
    if not instants.any():
        return cells
    late = instants & ~cells.str.contains(_FIRST_YEARS).to_numpy()
    dated = late.reshape(-1, sheet.height).any(axis=1).repeat(sheet.height)
    if not len(places := np.flatnonzero(instants & ~dated)):
        return cells
    if (spelled := cells.gather(places)).str.starts_with(f"{_DAY_ZERO:%F}").all():
        lengths = spelled.str.to_datetime("%F %T%.f", strict=False) - _DAY_ZERO
    else:
        # The calendar may start in 1904, and has a 29 February 1900 that dates cannot show.
        lengths = sheet.cells_as("duration").gather(places)
    lengths = lengths.dt.total_milliseconds()
    kept, size = (lengths < _YEAR_MILLISECONDS).fill_null(False), lengths.abs()
    sign = pl.when(lengths < 0).then(pl.lit("-")).otherwise(pl.lit(""))
    minutes = (size % 3_600_000 * 10**6).cast(pl.Time).dt.to_string(":%M:%S%.f")
    times = pl.select(pl.concat_str(sign, size // 3_600_000, minutes)).to_series()
    return cells.clone().scatter(places, times.zip_with(kept, spelled))


def _fill_down(by_row: Indices, spans: list[Span], data_rows: Indices, left: int) -> bool:
    """Points the rows of data that a merged cell covers at it, and says whether there were any."""
    filled = False
    for column, first, stop in spans:
        below = data_rows[slice(*np.searchsorted(data_rows, [first + 1, stop]))]
        if first >= data_rows[0] and len(below) and 0 <= column - left < by_row.shape[1]:
            by_row[below, column - left], filled = by_row[first, column - left], True
    return filled
