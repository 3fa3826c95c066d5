"""Tables whose columns have types: Parquet files, and users' data frames."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from gradrace.results.errors import InputError
from gradrace.tables.cells import Grid
from gradrace.tables.numbers import NumberReader
from gradrace.tables.options import ReadOptions
from gradrace.tables.table import MOST_CELLS, Part, Table
from gradrace.tables.wording import quoted

_BLOCK_CELLS = 2**24


def parquet_table(path: Path, options: ReadOptions, notes: list[str]) -> Table:
    try:
        frame = pl.scan_parquet(path.absolute(), glob=False, hive_partitioning=False)
        if frame.select(pl.len()).collect().item() * len(frame.collect_schema()) > MOST_CELLS:
            raise InputError(f"The file has more than {MOST_CELLS:,} cells, the limit.")
        return FrameTable(frame.collect(), options, notes)
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException):
        raise InputError(
            f"{path.name} is a cut-off or damaged Parquet file. Get a new copy."
        ) from None


def frame_table(given: Any, options: ReadOptions, notes: list[str]) -> Table:
    """Column by column, since converting a whole pandas frame would need PyArrow."""
    if isinstance(given, pl.DataFrame):
        return FrameTable(given, options, notes)
    import narwhals

    try:
        frame = narwhals.from_native(given, eager_only=True)
    except (TypeError, narwhals.exceptions.NarwhalsError) as error:
        raise InputError(f"cannot read this {type(given).__name__} as a table: {error}") from None
    columns = []
    for column in frame.iter_columns():
        blank = column.is_null().to_numpy()
        if column.dtype == narwhals.Duration:
            column = column.dt.total_microseconds() / 1e6
        if column.dtype.is_numeric():
            values = np.full(len(blank), np.nan)
            values[~blank] = column.drop_nulls().to_numpy()
            columns.append(pl.Series(str(column.name), values))
        else:
            cells = zip(column.to_list(), blank, strict=True)
            texts = ["" if gap else str(cell) for cell, gap in cells]
            declared = column.dtype in (narwhals.Categorical, narwhals.Enum)
            columns.append(
                pl.Series(str(column.name), texts, pl.Categorical if declared else pl.String)
            )
    return FrameTable(pl.DataFrame(columns), options, notes)


class FrameTable(Table):
    unit = "Row"

    def __init__(self, frame: pl.DataFrame, options: ReadOptions, notes: list[str]) -> None:
        if options.encoding or options.delimiter or options.header is not None:
            raise InputError("--encoding, --delimiter and --header apply to text files only.")
        if frame.is_empty():
            raise InputError("The table has no rows of data.")
        self._frame, self.header, self.width = frame, frame.columns, frame.width
        kinds = enumerate(frame.dtypes)
        self.categorical = [at for at, kind in kinds if kind in (pl.Categorical, pl.Enum)]
        self.numbers = NumberReader(options.decimal_mark(), ",", notes)

    def parts(self, positions: list[int], verbatim: list[int]) -> Iterator[Part]:
        step = _BLOCK_CELLS // len([*positions, *verbatim]) + 1
        for first in range(0, self._frame.height, step):
            columns = self._frame.slice(first, step).get_columns()
            lines = np.arange(len(columns[0])) + first + 1
            numbers, words, places = np.empty((len(positions), len(lines))), [], []
            for place, column in enumerate(columns[at] for at in positions):
                if column.dtype.is_numeric():
                    numbers[place] = column.cast(pl.Float64).to_numpy()
                    rows = np.flatnonzero(np.isinf(numbers[place]))
                    numbers[place, rows] = np.nan
                else:
                    numbers[place] = self.numbers.read(Grid(_text(column), lines, 1))[:, 0]
                    rows = np.flatnonzero(
                        np.isnan(numbers[place]) & (_text(column) != "").to_numpy()
                    )
                words.append(_text(column.gather(rows)))
                places.append(rows * len(positions) + place)
            typed = [_text(columns[at]) for at in verbatim]
            if not positions:
                yield Part.of_text(lines, typed)
                continue
            yield Part(lines, numbers.T, pl.concat(words), np.concatenate(places), typed)


def _text(column: pl.Series) -> pl.Series:
    if column.dtype.is_nested() or column.dtype in (pl.Binary, pl.Object):
        raise InputError(
            f"Column {quoted(column.name)} holds {column.dtype}. Leave it out with --drop."
        )
    if column.dtype == pl.Duration:
        column = column.dt.total_microseconds() / 1e6
    return column.cast(pl.String).fill_null("").str.strip_chars()
