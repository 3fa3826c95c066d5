"""A sheet of an xlsx or xls workbook."""

import zipfile
from dataclasses import replace
from pathlib import Path

import fastexcel
import numpy as np
import polars as pl

from gradrace.results.errors import InputError, suggest
from gradrace.tables.cells import Indices, Records, records_of
from gradrace.tables.layout import find_layout
from gradrace.tables.merged import Span, merged_spans
from gradrace.tables.names import name_key
from gradrace.tables.options import Hints, ReadOptions
from gradrace.tables.table import Table
from gradrace.tables.typed_text import TextTable
from gradrace.tables.wording import listed, quoted

MOST_UNZIPPED_BYTES = 2 * 10**9


def sheet_table(path: Path, options: ReadOptions, hints: Hints, notes: list[str]) -> Table:
    if options.encoding or options.delimiter:
        raise InputError("--encoding and --delimiter do not apply to a workbook.")
    try:
        _check_size(path)
        # From bytes, the kind of workbook is told by its content and not by its name.
        book = fastexcel.read_excel(path.read_bytes())
        sheet, numbers = _chosen_sheet(book, options.sheet)
        name, frame, spans = sheet.name, sheet.to_polars(), list(merged_spans(path, sheet.name))
    except (fastexcel.FastExcelError, zipfile.BadZipFile):
        raise InputError(
            f"{path.name} is a damaged or locked workbook, or another kind of archive. "
            "Save the table as xlsx or CSV."
        ) from None
    if options.sheet is None and len(book.sheet_names) > 1:
        notes.append(f"Read the sheet {quoted(name)}, of {listed(book.sheet_names)}; see --sheet.")
    # As text, the library rounds numbers to nine places; as numbers, it drops the words.
    text, rows = pl.concat(frame.get_columns()), frame.height
    shown = text.cast(pl.Float64, strict=False)
    exact = numbers.cast(pl.String).zip_with((shown != numbers).fill_null(False), text)
    if options.decimal == ",":
        exact = exact.str.replace(".", ",", literal=True).zip_with(shown.is_not_null(), exact)
    by_row = np.arange(len(exact)).reshape(-1, rows).T
    exact, first = exact.fill_null("").str.strip_chars(), options.header_line()
    first = first if isinstance(first, int) else 1

    def as_records() -> Records:
        ones = np.ones(len(by_row[first - 1 :]), np.int64)
        cells = exact.gather(by_row[first - 1 :].ravel())
        return records_of(cells, ones * by_row.shape[1], ones, first)

    records, left = as_records(), sheet.selected_columns[0].absolute_index
    if spans:
        top = find_layout(records, ",", options.header_line(), hints, []).first_data_line
        if _fill_down(by_row, spans, records.lines[records.lines >= top] - 1, left):
            records = as_records()
            notes.append("Gave the value of a merged cell to each of its rows.")
    # A workbook's own numbers have points, whatever another file had.
    hints = replace(hints, decimal=None) if hints.decimal == "," else hints
    table = TextTable(iter([records]), lambda: 1.0, ",", options, hints, notes)
    table.unit = "Row"
    return table


def _fill_down(by_row: Indices, spans: list[Span], data_rows: Indices, left: int) -> bool:
    """Points the rows of data that a merged cell covers at it, and says whether there were any."""
    filled = False
    for column, first, stop in spans:
        below = data_rows[slice(*np.searchsorted(data_rows, [first + 1, stop]))]
        if first >= data_rows[0] and len(below) and 0 <= column - left < by_row.shape[1]:
            by_row[below, column - left], filled = by_row[first, column - left], True
    return filled


def _check_size(path: Path) -> None:
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MOST_UNZIPPED_BYTES:
                raise InputError(
                    f"Unzipped, the workbook passes the limit of {MOST_UNZIPPED_BYTES:,} bytes. "
                    "Save the table as CSV."
                )


def _chosen_sheet(
    book: fastexcel.ExcelReader, asked: int | str | None
) -> tuple[fastexcel.ExcelSheet, pl.Series]:
    """Its cells as text, and the same column after column as numbers."""
    names = book.sheet_names
    if asked is not None:
        by_name = [name for name in names if name_key(name) == name_key(str(asked))]
        by_place = [name for at, name in enumerate(names, 1) if str(at) == str(asked)]
        if not (by_name or by_place):
            raise InputError(
                f"--sheet: there is no {quoted(str(asked))}. {suggest(str(asked), names)}"
            )
        names = (by_name or by_place)[:1]
    for name in names:
        sheet = book.load_sheet(name, header_row=None, skip_rows=0, dtypes="string")
        if asked is not None or (sheet.visible == "visible" and sheet.height > 1):
            if not sheet.height:
                break
            numbers = book.load_sheet(name, header_row=None, skip_rows=0, dtypes="float")
            return sheet, pl.concat(numbers.to_polars().get_columns())
    raise InputError("The sheet is empty, or has no rows of data.")
