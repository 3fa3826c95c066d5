"""Predictions as a file, which a spreadsheet opens without running any of it."""

import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import polars as pl

from gradrace.base.errors import InputError
from gradrace.tables.formats.numbers import look_numeric, with_numbers

SHEET_ROWS, SHEET_COLUMNS, CELL_CHARACTERS = 2**20, 2**14, 2**15 - 1
_ROWS_AT_ONCE = 2**14
# A sign alone is harmless, and may be the name of a class.
_FORMULA = r"^\s*(?:[=@＝＠]|[-+＋－]\s*\S)|^[\t\r]"
_OTHER_FORMATS = (
    *(".xls", ".xlsb", ".xlsm", ".ods", ".numbers", ".json", ".xml", ".html", ".pdf"),
    *(".gz", ".bz2", ".xz", ".zst", ".zip", ".7z", ".tar", ".tgz"),
    *(".arrow", ".feather", ".ipc", ".avro", ".orc", ".h5", ".hdf5", ".npy", ".npz", ".mat"),
    *(".pkl", ".pickle", ".rds", ".dta", ".sav", ".db", ".sqlite"),
)


def ending_of(path: Path | None) -> str:
    """Returns the ending, which decides the format. An ending that promises none gets CSV."""
    ending = path.suffix.lower() if path else ""
    if ending in _OTHER_FORMATS:
        raise InputError(
            "predict writes no {ending} file. Name a .csv, .tsv, .xlsx, .parquet or .jsonl file.",
            ending=ending,
        )
    return ending


def write_frames(frames: Iterable[pl.DataFrame], file: IO[bytes], ending: str) -> bool:
    """Writes the frames, and returns whether Excel needs a byte-order mark to read them."""
    if ending in _TYPED:
        _write_typed(_within_a_sheet(frames) if ending == ".xlsx" else frames, file, ending)
        return False
    plain = True
    for number, frame in enumerate(frames):
        text = _csv_text(frame, not number, "\t" if ending == ".tsv" else ",")
        file.write(text.encode())
        plain &= text.isascii()
    return not plain


def _csv_text(frame: pl.DataFrame, header: bool, delimiter: str) -> str:
    columns = [_inert(cells) if cells.dtype == pl.String else cells for cells in frame]
    inert = pl.DataFrame(dict(zip(_inert(pl.Series(frame.columns)), columns, strict=True)))
    return inert.write_csv(include_header=header, separator=delimiter)


def _inert(cells: pl.Series) -> pl.Series:
    """Puts an apostrophe before each cell that a spreadsheet would run as a formula."""
    cells = cells.alias("")  # Polars takes a name such as ^a$ for a pattern.
    risky = cells.str.contains(_FORMULA) & ~pl.Series(look_numeric(cells))
    return ("'" + cells).zip_with(risky, cells).replace("", None)


def _write_typed(frames: Iterable[pl.DataFrame], file: IO[bytes], ending: str) -> None:
    """Writes a format whose columns have types. Copied columns become numbers where they can."""
    # A column's type depends on its last row too, so the pieces wait on disk.
    with tempfile.TemporaryDirectory(prefix="gradrace-") as folder:
        pieces: list[Path] = []
        for frame in frames:
            pieces.append(Path(folder, str(len(pieces))))
            pieces[-1].write_bytes(frame.write_ipc(None).getbuffer())
        kept = frame.columns[: frame.columns.index("prediction")]
        rows = with_numbers(pl.scan_ipc(pieces, glob=False), kept)
        try:
            _TYPED[ending](rows, file)
        except (OSError, pl.exceptions.ComputeError) as error:
            # Polars reports a full disk in words alone.
            raise OSError(None, getattr(error, "strerror", None) or str(error)) from None


def _within_a_sheet(frames: Iterable[pl.DataFrame]) -> Iterator[pl.DataFrame]:
    """Yields the frames for as long as a sheet can hold them."""
    rows = 1
    for frame in frames:
        rows += frame.height
        if rows > SHEET_ROWS or frame.width > SHEET_COLUMNS:
            raise InputError(
                "A sheet holds at most {rows:,} rows below its header, and {columns:,} columns. "
                "Write .csv or .parquet instead.",
                rows=SHEET_ROWS - 1,
                columns=SHEET_COLUMNS,
            )
        for column in frame.get_columns():
            is_text = column.dtype == pl.String
            long = is_text and (column.alias("").str.len_chars() > CELL_CHARACTERS).any()
            if long or len(column.name) > CELL_CHARACTERS:
                raise InputError(
                    "Column {column:quoted} has a cell of more than {limit:,} characters, which a "
                    "sheet cannot hold. Write .csv or .parquet instead.",
                    column=column.name,
                    limit=CELL_CHARACTERS,
                )
        yield frame


def _write_sheet(rows: pl.LazyFrame, file: IO[bytes]) -> None:
    import xlsxwriter

    def write_text(sheet: Any, row: int, column: int, text: str, *_: object) -> Any:
        # Left to itself, the library makes formulas and links, and takes <r>...</r> for markup.
        if text.startswith("<r>"):
            return sheet.write_rich_string(row, column, text[0], text[1], text[2:])
        return sheet.write_string(row, column, text)

    with tempfile.TemporaryDirectory(prefix="gradrace-") as folder:
        settings = dict.fromkeys(("constant_memory", "nan_inf_to_errors", "use_zip64"), True)
        book = xlsxwriter.Workbook(file, {**settings, "tmpdir": folder})
        sheet, line = book.add_worksheet("predictions"), 0
        sheet.add_write_handler(str, write_text)
        sheet.write_row(line, 0, rows.collect_schema().names())
        for first in range(0, rows.select(pl.len()).collect().item(), _ROWS_AT_ONCE):
            for cells in rows.slice(first, _ROWS_AT_ONCE).collect().iter_rows():
                line += 1
                sheet.write_row(line, 0, cells)
        try:
            book.close()
        except xlsxwriter.exceptions.FileCreateError as error:
            raise error.args[0] from None


_TYPED: dict[str, Callable[[pl.LazyFrame, IO[bytes]], object]] = {
    ".xlsx": _write_sheet,
    **dict.fromkeys((".parquet", ".pq"), pl.LazyFrame.sink_parquet),
    **dict.fromkeys((".jsonl", ".ndjson"), pl.LazyFrame.sink_ndjson),
}
