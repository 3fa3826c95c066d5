"""Folders named key=value, as Spark, Hive, Dask and Polars write them. Each key is a column."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import polars as pl

from gradrace.base.errors import InputError
from gradrace.tables.formats.frames import frame_table
from gradrace.tables.formats.numbers import with_numbers
from gradrace.tables.formats.table import Part, Table
from gradrace.tables.names import name_key
from gradrace.tables.options import ReadOptions

_BLANK = "__HIVE_DEFAULT_PARTITION__"


def is_partition(folder: str) -> bool:
    return "=" in folder[1:]


def keys_of(root: Path, files: Sequence[Path]) -> pl.DataFrame:
    """A row for each file, from its folders below the root."""
    rows: list[dict[str, str]] = []
    for file in files:
        folders = filter(is_partition, file.relative_to(root).parts[:-1])
        pairs = [list(map(unquote, folder.split("=", 1))) for folder in folders]
        rows.append({key: "" if value == _BLANK else value for key, value in pairs})
        if len(rows[-1]) < len(pairs):
            raise InputError(f"The folders above {file} give one key twice.")
        if rows[-1].keys() != rows[0].keys():
            raise InputError(
                f"{files[0]} and {file} lie in key=value folders with different keys. Move one, or "
                "name the files of one table with a glob."
            )
    keys = pl.LazyFrame({key: [row[key] for row in rows] for key in rows[0]})
    return with_numbers(keys, list(rows[0])).collect()


def with_keys(table: Table, keys: pl.DataFrame) -> Table:
    """`keys` has one row. Those that the file holds itself are not doubled."""
    held = set(map(name_key, table.header or ()))
    absent = [key for key in keys.get_columns() if name_key(key.name) not in held]
    return _Partition(table, pl.DataFrame(absent)) if absent else table


class _Partition(Table):
    def __init__(self, file: Table, keys: pl.DataFrame) -> None:
        vars(self).update(vars(file), unit=file.unit)
        self._file, self._keys = file, keys
        # Keys come first, so that the last column stays the default target. Only a saved index,
        # which is known by its place, stays before them.
        first = int(bool(file.header and not file.header[0]))
        self._of_keys = {first + at: at for at in range(keys.width)}
        self._of_file = {at + keys.width * (at >= first): at for at in range(file.width)}
        self.width = file.width + keys.width
        self.header = file.header and [*file.header[:first], *keys.columns, *file.header[first:]]
        self.types = {
            at: table.types[inner]
            for table, places in ((self._repeated(1), self._of_keys), (file, self._of_file))
            for at, inner in places.items()
            if inner in table.types
        }

    def _repeated(self, rows: int) -> Table:
        return frame_table(self._keys[np.zeros(rows, np.int64)], ReadOptions(decimal="."), [])

    def parts(
        self, positions: list[int], verbatim: list[int], labels: Collection[int] = ()
    ) -> Iterator[Part]:
        def read(table: Table, places: dict[int, int]) -> Iterator[Part]:
            numbers, texts, spelled = (
                [places[at] for at in wanted if at in places]
                for wanted in (positions, verbatim, labels)
            )
            # Rows are counted even where none of their cells is needed.
            return table.parts(numbers, texts if numbers or texts else [0], spelled)

        keyed = np.isin(positions, list(self._of_keys))
        left, right = np.flatnonzero(keyed), np.flatnonzero(~keyed)
        for part in read(self._file, self._of_file):
            keys = Part.joined(list(read(self._repeated(len(part.lines)), self._of_keys)))
            numbers, places = np.empty((len(part.lines), len(positions))), []
            for side, columns in ((keys, left), (part, right)):
                numbers[:, columns] = side.numbers
                rows, owners = np.divmod(side.word_places, max(len(columns), 1))
                places.append(rows * len(positions) + columns[owners])
            of_keys, of_file = iter(keys.verbatim), iter(part.verbatim)
            yield replace(
                part,
                numbers=numbers,
                words=pl.concat([keys.words, part.words]),
                word_places=np.concatenate(places),
                verbatim=[next(of_keys if at in self._of_keys else of_file) for at in verbatim],
            )
        self.empty_rows = self._file.empty_rows
