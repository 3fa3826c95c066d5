"""Tables whose columns have types: Parquet files, and users' data frames."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from gradrace.results.errors import InputError
from gradrace.tables.cells import Grid
from gradrace.tables.numbers import EXACT_BELOW, NumberReader, wordy
from gradrace.tables.options import ReadOptions, is_partitioned
from gradrace.tables.table import MOST_CELLS, ColumnType, Part, Table
from gradrace.tables.wording import quoted

_BLOCK_CELLS = 2**22
# A file's columns are decoded a few at a time, since a row group may be larger than the memory.
_COLUMNS_AT_ONCE = 16
_MOST_LABELS = 1000
_NO_WORDS = pl.Series(dtype=pl.String)

# Takes the positions of the columns that are needed, and how many rows a block should have.
Blocks = Callable[[list[int], int], Iterator[pl.DataFrame]]


def parquet_table(path: Path, options: ReadOptions, notes: list[str]) -> Table:
    frame = pl.scan_parquet(path.absolute(), glob=False, hive_partitioning=False)
    with _whole(path):
        rows, schema = frame.select(pl.len()).collect().item(), frame.collect_schema()
    if rows * len(schema) > MOST_CELLS:
        raise InputError(f"The file has more than {MOST_CELLS:,} cells, the limit.")

    def blocks(positions: list[int], step: int) -> Iterator[pl.DataFrame]:
        groups = [
            positions[at : at + _COLUMNS_AT_ONCE]
            for at in range(0, len(positions), _COLUMNS_AT_ONCE)
        ]
        for first in range(0, rows, step):
            with _whole(path):
                parts = [frame.select(pl.nth(own)).slice(first, step).collect() for own in groups]
            yield pl.DataFrame([column for part in parts for column in part])

    return FrameTable(schema, rows > 0, blocks, options, notes)


@contextmanager
def _whole(path: Path) -> Iterator[None]:
    try:
        yield
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException):
        raise InputError(
            f"{path.name} is a cut-off or damaged Parquet file. Get a new copy."
        ) from None


def frame_table(given: Any, options: ReadOptions, notes: list[str]) -> Table:
    partitions = given.to_delayed() if is_partitioned(given) else None
    first = _as_polars(like := given._meta if partitions else given)

    def blocks(positions: list[int], step: int) -> Iterator[pl.DataFrame]:
        for frame in (_as_polars(own.compute()) for own in partitions) if partitions else [first]:
            yield from frame[:, positions].iter_slices(step)

    table = FrameTable(first.schema, bool(partitions or first.height), blocks, options, notes)
    if first is not like:
        types = _cell_types(like)
        table.types = {
            at: ColumnType(own is str, table.types[at].categorical, own in (bool, np.bool_, object))
            for at, own in enumerate(types)
        }
    return table


def _cell_types(given: Any) -> list[type]:
    """Of another library's frame, whose cells `_as_polars` turns into text."""
    import narwhals

    known = {narwhals.String: str, narwhals.Boolean: bool}
    return [
        known.get(type(own.dtype))
        or type(next(iter(own.head(100).drop_nulls().to_list()), object()))
        for own in narwhals.from_native(given, eager_only=True).iter_columns()
    ]


def _as_polars(given: Any) -> pl.DataFrame:
    """Column by column, since converting a whole pandas frame would need PyArrow."""
    if isinstance(given, pl.DataFrame):
        return given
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
            if column.dtype.is_integer() and (values >= EXACT_BELOW).any():
                whole = [
                    None if gap else own for own, gap in zip(column.to_list(), blank, strict=True)
                ]
                columns[-1] = pl.Series(str(column.name), whole, pl.Int128)
        else:
            cells = zip(column.to_list(), blank, strict=True)
            texts = ["" if gap else str(cell) for cell, gap in cells]
            declared = column.dtype in (narwhals.Categorical, narwhals.Enum)
            columns.append(
                pl.Series(str(column.name), texts, pl.Categorical if declared else pl.String)
            )
    return pl.DataFrame(columns)


class FrameTable(Table):
    unit = "Row"

    def __init__(
        self,
        schema: pl.Schema,
        has_rows: bool,
        blocks: Blocks,
        options: ReadOptions,
        notes: list[str],
    ) -> None:
        if options.encoding or options.delimiter or options.header is not None:
            raise InputError("--encoding, --delimiter and --header apply to text files only.")
        if not (has_rows and schema):
            raise InputError("The table has no rows of data.")
        self._blocks, self.header, self.width = blocks, schema.names(), len(schema)
        self.types = {
            at: ColumnType(
                kind in (pl.String, pl.Categorical, pl.Enum),
                kind in (pl.Categorical, pl.Enum),
                kind == pl.Boolean,
            )
            for at, kind in enumerate(schema.dtypes())
        }
        self.numbers = NumberReader(options.decimal_mark(), ",", notes)

    def parts(
        self, positions: list[int], verbatim: list[int], labels: Collection[int] = ()
    ) -> Iterator[Part]:
        needed, done = list(dict.fromkeys([*positions, *verbatim])), 0
        # A cell of text may be long.
        for block in self._blocks(needed, _BLOCK_CELLS // (len(needed) + 100 * len(verbatim)) + 1):
            columns = dict(zip(needed, block.get_columns(), strict=True))
            lines, done = np.arange(block.height) + done + 1, done + block.height
            numbers, words, places = np.empty((len(positions), len(lines))), [], []
            for place, column in enumerate(columns[at] for at in positions):
                if column.dtype.is_numeric():
                    numbers[place] = column.cast(pl.Float64).to_numpy()
                    rows = np.flatnonzero(np.isinf(numbers[place]))
                    numbers[place, rows] = np.nan
                    if column.dtype.is_integer():
                        rows = np.flatnonzero(numbers[place] >= EXACT_BELOW)
                else:
                    numbers[place] = self.numbers.read(Grid(_text(column), lines, 1))[:, 0]
                    find = _as_typed if self.types[positions[place]].text else wordy
                    rows = np.flatnonzero(find(_text(column), numbers[place]))
                words.append(_text(column.gather(rows)) if len(rows) else _NO_WORDS)
                places.append(rows * len(positions) + place)
            typed = [_text(columns[at]) for at in verbatim]
            if not positions:
                yield Part.of_text(lines, typed)
                continue
            yield Part(lines, numbers.T, pl.concat(words), np.concatenate(places), typed)


def _as_typed(cells: pl.Series, numbers: NDArray[np.float64]) -> NDArray[np.bool_]:
    """Text with few values may be labels, so its numbers are kept as codes too."""
    few = len(np.unique(numbers[: 10 * _MOST_LABELS])) <= _MOST_LABELS
    return (cells != "").to_numpy() if few else wordy(cells, numbers)


def _text(column: pl.Series) -> pl.Series:
    if column.dtype.is_nested() or column.dtype in (pl.Binary, pl.Object):
        raise InputError(
            f"Column {quoted(column.name)} holds {column.dtype}. Leave it out with --drop."
        )
    if column.dtype == pl.Duration:
        column = column.dt.total_microseconds() / 1e6
    return column.cast(pl.String).fill_null("").str.strip_chars()
