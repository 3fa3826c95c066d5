"""Tables whose columns have types: Parquet files, and users' data frames."""

import json
import os
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from gradrace.base.errors import InputError
from gradrace.base.spill import Place, Spill
from gradrace.facts.fact import Fact
from gradrace.options import Options
from gradrace.tables.formats.cells import Grid, Indices
from gradrace.tables.formats.nested import flattened
from gradrace.tables.formats.numbers import EXACT_BELOW, NumberReader, wordy
from gradrace.tables.formats.summaries import KEPT_ROWS, MOST_LABEL_COLUMNS, Summaries
from gradrace.tables.formats.table import MOST_CELLS, ColumnType, Part, Table
from gradrace.tables.formats.totals import refuse_subtotals
from gradrace.tables.hints import is_partitioned

POLARS_ERRORS = (pl.exceptions.PolarsError, pl.exceptions.PanicException)
_BLOCK_CELLS = 2**22
# A file's columns are decoded a few at a time, since a row group may be larger than the memory.
_COLUMNS_AT_ONCE = 16
_MOST_LABELS = 1000
# A cell that is kept as text counts for so many cells of numbers, since it may be long.
_CELLS_OF_A_TEXT = 100
_OFFSET = re.compile(r"([-+])(\d\d):(\d\d)")
_UNNAMED_INDEX = re.compile(r"__index_level_\d+__|__null_dask_index__")
_NO_WORDS = pl.Series(dtype=pl.String)

# Takes the positions of the columns that are needed, and how many rows a block should have.
Blocks = Callable[[list[int], int], Iterator[pl.DataFrame]]


def parquet_table(path: Path, options: Options, notes: list[Fact]) -> Table:
    """Opens a Parquet file. Its rows are decoded block by block."""
    frame = pl.scan_parquet(path.absolute(), glob=False, hive_partitioning=False)
    with _refusing_damage(path):
        rows, frame = frame.select(pl.len()).collect().item(), flattened(frame)
        schema = frame.collect_schema()
        indexes = _saved_indexes(pl.read_parquet_metadata(path.absolute()))
    if rows * len(schema) > MOST_CELLS:
        raise InputError("The file has more than {limit:,} cells, the limit.", limit=MOST_CELLS)

    def blocks(positions: list[int], step: int) -> Iterator[pl.DataFrame]:
        firsts = range(0, len(positions), _COLUMNS_AT_ONCE)
        groups = [pl.nth(positions[at : at + _COLUMNS_AT_ONCE]) for at in firsts]
        for first in range(0, rows, step):
            with _refusing_damage(path):
                parts = [frame.select(group).slice(first, step).collect() for group in groups]
                columns = [_with_offset(column) for part in parts for column in part]
            yield pl.DataFrame(columns)

    table = FrameTable(schema, rows > 0, blocks, options, notes)
    table.types = {
        at: replace(kind, index=name in indexes or bool(_UNNAMED_INDEX.fullmatch(name)))
        for (at, kind), name in zip(table.types.items(), schema, strict=True)
    }
    return table


def _saved_indexes(metadata: dict[str, str]) -> list[Any]:
    """Returns the columns that hold a frame's index, as pandas and Dask record them."""
    try:
        return list(json.loads(metadata["pandas"])["index_columns"])
    except (LookupError, TypeError, ValueError):
        return []


def _with_offset(column: pl.Series) -> pl.Series:
    """Writes out instants with an offset such as +05:30, for which Polars has no zone."""
    if not (offset := _OFFSET.fullmatch(getattr(column.dtype, "time_zone", None) or "")):
        return column
    sign, hours, minutes = offset.groups()
    utc = column.dt.epoch("us").cast(pl.Datetime("us"))
    return utc.dt.offset_by(f"{sign.strip('+')}{hours}h{minutes}m").cast(pl.String) + offset[0]


@contextmanager
def _refusing_damage(path: Path) -> Iterator[None]:
    # Without this, Polars panics at a zone that is an offset.
    os.environ.setdefault("POLARS_IGNORE_TIMEZONE_PARSE_ERROR", "1")
    try:
        yield
    except POLARS_ERRORS:
        raise InputError(
            "{file} is a cut-off or damaged Parquet file. Get a new copy.", file=path.name
        ) from None


def frame_table(given: Any, options: Options, notes: list[Fact]) -> Table:
    """Opens a data frame of Polars, pandas, Dask or a like library."""
    partitions = is_partitioned(given)
    like = given._meta if partitions else given
    first = flattened(like.lazy()).collect() if _is_nested(like) else _as_polars(like)

    def blocks(positions: list[int], step: int) -> Iterator[pl.DataFrame]:
        for frame in _computed(given) if partitions else [first]:
            yield from frame[:, positions].iter_slices(step)

    table = FrameTable(first.schema, bool(partitions or first.height), blocks, options, notes)
    if not isinstance(like, pl.DataFrame):
        table.types = dict(enumerate(_foreign_types(like)))
    return table


def _is_nested(given: Any) -> bool:
    return isinstance(given, pl.DataFrame) and any(kind.is_nested() for kind in given.dtypes)


def _computed(frame: Any) -> Iterator[pl.DataFrame]:
    """Yields a Dask frame's partitions. Work that they share, such as a shuffle, is done once."""
    import dask

    on_cluster = hasattr(dask.base.get_scheduler(), "__self__")
    parts = (frame.persist() if on_cluster else frame).to_delayed()
    first, last = (set(part.dask.cull({part.key})) for part in (parts[0], parts[-1]))
    if on_cluster or not first & last:
        yield from (_as_polars(part.compute()) for part in parts)
        return
    spill = Spill()

    def put(part: Any) -> Place:
        return spill.put(np.frombuffer(_as_polars(part).write_ipc(None).getvalue(), np.uint8))

    for place in dask.compute(*map(dask.delayed(put, pure=False), parts), scheduler="threads"):
        yield pl.read_ipc(spill.get(place).tobytes())


def _foreign_types(given: Any) -> Iterator[ColumnType]:
    """Yields the column types of another library's frame, which `_as_polars` would lose."""
    import narwhals

    known = {narwhals.String: str, narwhals.Boolean: bool}
    for column in narwhals.from_native(given, eager_only=True).iter_columns():
        dtype = column.dtype
        cell = known.get(type(dtype), float)
        if dtype in (narwhals.Object, narwhals.Categorical, narwhals.Enum, narwhals.Unknown):
            cell = type(next(iter(column.head(100).drop_nulls().to_list()), object()))
        yield ColumnType(
            text=cell is str,
            categorical=dtype in (narwhals.Categorical, narwhals.Enum),
            boolean=cell in (bool, np.bool_, object),
            duration=dtype == narwhals.Duration,
            zone=_named_zone(dtype),
        )


def _named_zone(dtype: Any) -> str | None:
    """Returns a zone's name. A fixed offset needs none, since it shows in the cells."""
    zone = getattr(dtype, "time_zone", None)
    return zone if zone and re.fullmatch(r"[A-Z]\w+(/[\w+-]+)+", zone) else None


def _as_polars(given: Any) -> pl.DataFrame:
    """Converts column by column, since a whole pandas frame would need PyArrow."""
    if isinstance(given, pl.DataFrame):
        return given
    import narwhals

    try:
        frame = narwhals.from_native(given, eager_only=True)
    except (TypeError, narwhals.exceptions.NarwhalsError) as error:
        raise InputError(
            "cannot read this {kind} as a table: {error}", kind=type(given).__name__, error=error
        ) from None
    return pl.DataFrame([_as_series(column) for column in frame.iter_columns()])


def _as_series(column: Any) -> pl.Series:
    """Converts one column of a Narwhals frame. What is not a number becomes text."""
    import narwhals

    name, stored = str(column.name), getattr(column.to_native(), "dtype", None)
    if isinstance(stored, np.dtype) and stored.kind in "fiu" and stored.itemsize > 2:
        return pl.Series(name, column.to_numpy())
    if column.dtype == narwhals.String and getattr(stored, "storage", None) == "pyarrow":
        return pl.Series(name, column.to_arrow())
    blank = column.is_null().to_numpy()
    if column.dtype == narwhals.Duration:
        column = column.dt.total_microseconds() / 1e6
    if not column.dtype.is_numeric():
        cells = zip(column.to_list(), blank, strict=True)
        texts = ["" if gap else str(cell) for cell, gap in cells]
        declared = column.dtype in (narwhals.Categorical, narwhals.Enum)
        return pl.Series(name, texts, pl.Categorical if declared else pl.String)
    values = np.full(len(blank), np.nan)
    values[~blank] = column.drop_nulls().to_numpy()
    if column.dtype.is_integer() and (values >= EXACT_BELOW).any():
        cells = zip(column.to_list(), blank, strict=True)
        return pl.Series(name, [None if gap else cell for cell, gap in cells], pl.Int128)
    return pl.Series(name, values)


class FrameTable(Table):
    """A table whose blocks of rows come as Polars data frames."""

    has_lines = False

    def __init__(
        self,
        schema: pl.Schema,
        has_rows: bool,
        blocks: Blocks,
        options: Options,
        notes: list[Fact],
    ) -> None:
        if options.encoding or options.delimiter or options.header is not None:
            raise InputError("--encoding, --delimiter and --header apply to text files only.")
        if not (has_rows and schema):
            raise InputError("The table has no rows of data.")
        self._blocks, self.header, self.width = blocks, schema.names(), len(schema)
        self.types = {
            at: ColumnType(
                text=kind in (pl.String, pl.Categorical, pl.Enum),
                categorical=kind in (pl.Categorical, pl.Enum),
                boolean=kind == pl.Boolean,
                duration=kind == pl.Duration,
                opaque=_is_opaque(kind),
                zone=_named_zone(kind),
            )
            for at, kind in enumerate(schema.dtypes())
        }
        self.numbers = NumberReader(options.decimal, ",", notes)

    def parts(
        self, positions: list[int], verbatim: list[int], labels: Collection[int] = ()
    ) -> Iterator[Part]:
        needed = list(dict.fromkeys([*positions, *verbatim]))
        block_rows = _BLOCK_CELLS // (len(needed) + _CELLS_OF_A_TEXT * len(verbatim)) + 1
        rows_done, summaries = 0, Summaries()
        for block in self._blocks(needed, block_rows):
            columns = dict(zip(needed, block.get_columns(), strict=True))
            lines = np.arange(block.height) + rows_done + 1
            numbers, words, places = np.empty((len(positions), len(lines))), [], []
            for place, at in enumerate(positions):
                column = _in_seconds(columns[at])
                if column.dtype.is_numeric():
                    found, rows = _read_numeric(column, numbers[place])
                else:
                    found, rows = self._read_text(at, column, lines, at in labels, numbers[place])
                words.append(found)
                places.append(rows * len(positions) + place)
            typed = [_text(columns[at]) for at in verbatim]
            if not positions:
                yield Part.of_text(lines, typed)
            else:
                texts = [column for at, column in columns.items() if self.types[at].text]
                last_labels = (
                    _text(column.tail(KEPT_ROWS)) for column in texts[:MOST_LABEL_COLUMNS]
                )
                summaries.add(numbers.T, lines, last_labels)
                if rows_done == 0:
                    names = (column.cast(pl.String).fill_null("") for column in texts)
                    refuse_subtotals(names, numbers.T, lines, self.origin.place)
                yield Part(lines, numbers.T, pl.concat(words), np.concatenate(places), typed)
            rows_done += block.height
        summaries.refuse(self.origin.place)

    def _read_text(
        self, at: int, column: pl.Series, lines: Indices, is_label: bool, out: NDArray[np.float64]
    ) -> tuple[pl.Series, Indices]:
        """Writes the numbers among the text to `out`, and returns the words and their rows."""
        cells = _text(column)
        out[:], is_word = np.nan, (cells != "").to_numpy()
        if cells.unique().str.contains(r"^[\PLeE]*\d[\PLeE]*$").any():
            out[:] = self.numbers.read(Grid(cells, lines, 1))[:, 0]
            # Numbers that may be labels are kept as words too, with their spelling.
            if not (self.types[at].text and (is_label or _has_few_values(out))):
                is_word = wordy(cells, out)
        return cells.filter(is_word), np.flatnonzero(is_word)


def _read_numeric(column: pl.Series, out: NDArray[np.float64]) -> tuple[pl.Series, Indices]:
    """Writes the numbers to `out`. Returns as words those that it cannot hold, and their rows."""
    out[:] = column.cast(pl.Float64).to_numpy()
    rows = np.flatnonzero(np.isinf(out))
    out[rows] = np.nan
    if column.dtype.is_integer():
        rows = np.flatnonzero(out >= EXACT_BELOW)
    return _text(column.gather(rows)) if len(rows) else _NO_WORDS, rows


def _in_seconds(column: pl.Series) -> pl.Series:
    return column.dt.total_microseconds() / 1e6 if column.dtype == pl.Duration else column


def _has_few_values(numbers: NDArray[np.float64]) -> bool:
    return len(np.unique(numbers[: 10 * _MOST_LABELS])) <= _MOST_LABELS


def _is_opaque(kind: pl.DataType) -> bool:
    """Returns whether such cells are neither numbers nor text. A list of words is text."""
    return (kind.is_nested() and kind != pl.List(pl.String)) or kind in (pl.Binary, pl.Object)


def _text(column: pl.Series) -> pl.Series:
    if column.dtype == pl.List(pl.String):
        column = column.list.join(", ")
    if _is_opaque(column.dtype):
        raise InputError(
            "Column {column:quoted} holds {kind}. Save its values as plain columns.",
            column=column.name,
            kind=column.dtype,
        )
    return _in_seconds(column).cast(pl.String).fill_null("").str.strip_chars()
