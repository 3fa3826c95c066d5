"""A folder or a glob of files, read as one table.

Folders may be named key=value, as Spark, Hive, Dask and Polars write them. Each key is a column.
"""

import glob
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TypeVar, cast
from urllib.parse import unquote

import numpy as np
import polars as pl

from gradrace.base.errors import InputError
from gradrace.base.wording import name_key
from gradrace.options import Options
from gradrace.tables.formats.frames import frame_table
from gradrace.tables.formats.libsvm import Libsvm, Lines
from gradrace.tables.formats.numbers import with_numbers
from gradrace.tables.formats.table import LINES_IN_A_FILE, Columns, Part, Table

# Takes a file's place among the files.
Opener = Callable[[int], AbstractContextManager[Table | Libsvm]]
Opened = TypeVar("Opened", Table, Libsvm)
_BLANK = "__HIVE_DEFAULT_PARTITION__"


def files_of(source: str | os.PathLike[str]) -> tuple[Path, list[Path]]:
    """Returns the folder that was named or that holds a glob's wildcards, and the files."""
    root = path = Path(source).expanduser()
    if path.is_dir():
        found = list(_below(path, path))
    elif not path.exists() and _is_glob(path):
        root = next(parent for parent in path.parents if not _is_glob(parent))
        found = list(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
    else:
        return path.parent, [path]
    found = [file for file in found if not any(map(_is_hidden, file.relative_to(root).parts))]
    if not (files := [file for file in sorted(found) if file.is_file() and file.stat().st_size]):
        raise InputError("{source} names no file with anything in it.", source=source)
    return root, files


def _is_glob(path: Path) -> bool:
    return not set(str(path)).isdisjoint("*?[")


def _is_hidden(name: str) -> bool:
    """Returns whether a name is hidden. Marks and drafts, such as _SUCCESS, count too."""
    return name.startswith((".", "_")) and name != ".."


def _below(folder: Path, root: Path) -> Iterator[Path]:
    """Yields the entries of a folder and of its key=value folders, and refuses other folders."""
    for entry in sorted(folder.iterdir()):
        if not entry.is_dir() or _is_hidden(entry.name):
            yield entry
        elif _is_partition(entry.name):
            yield from _below(entry, root)
        else:
            files = (file for file in entry.rglob("*") if file.is_file())
            ending = next((file.suffix for file in files if not _is_hidden(file.name)), "")
            raise InputError(
                "{folder} holds the folder {inner}. Name the files with a glob, such as "
                "{pattern:shell}",
                folder=folder,
                inner=entry.name,
                pattern=f"{root}/**/*{ending}",
            )


@contextmanager
def naming(file: Path) -> Iterator[None]:
    """Adds the file's name to any InputError."""
    try:
        yield
    except InputError as error:
        raise InputError("In {file}: {error}", file=file, error=error) from None


def joined(first: Table | Libsvm, files: Sequence[Path], open_file: Opener) -> Table | Libsvm:
    """Returns the files as one table. The first is open, and the others are opened in turn."""
    if isinstance(first, Table):
        return _Joined(first, files, _in_turn(first, files, open_file))

    def lines() -> Iterator[Lines]:
        for at, file in _in_turn(first, files, open_file):
            with naming(files[at]):
                yield from file.parts

    return Libsvm(lines())


def _in_turn(
    first: Opened, files: Sequence[Path], open_file: Opener
) -> Iterator[tuple[int, Opened]]:
    """Yields each file's place and the open file, which must be of the first one's kind."""
    yield 0, first
    for at, file in enumerate(files[1:], 1):
        with naming(file), open_file(at) as opened:
            if isinstance(opened, Libsvm) != isinstance(first, Libsvm):
                raise InputError("It is not of the same kind as {first}.", first=files[0])
            yield at, cast(Opened, opened)


class _Joined(Table):
    """Several files with the same columns, one below the other."""

    def __init__(
        self, first: Table, files: Sequence[Path], tables: Iterator[tuple[int, Table]]
    ) -> None:
        self.header, self.width, self.types = first.header, first.width, first.types
        self.numbers, self.has_lines, self.encoding = first.numbers, first.has_lines, first.encoding
        self.files, self._tables, self._names = list(map(str, files)), tables, Columns(first).names

    def parts(
        self, positions: list[int], verbatim: list[int], labels: Collection[int] = ()
    ) -> Iterator[Part]:
        for at, table in self._tables:
            with naming(Path(self.files[at])):
                places = (self._places(table, list(each)) for each in (positions, verbatim, labels))
                for part in table.parts(*places):
                    yield replace(part, lines=part.lines + at * LINES_IN_A_FILE)
                self.empty_rows += table.empty_rows

    def _places(self, table: Table, positions: list[int]) -> list[int]:
        """Returns where this file has the first one's columns. Their order may differ."""
        columns = Columns(table)
        if columns.names == self._names:
            return positions
        if not (self.header and table.header):
            raise InputError(
                "Its columns differ from those of {first}. Either each file has a header, or none "
                "has and all are equally wide.",
                first=self.files[0],
            )
        names = [self._names[at] for at in positions]
        if absent := [name for name in names if len(columns.named(name)) != 1]:
            raise InputError(
                "It needs one column each for {columns:quoted}, as in {first}.",
                columns=absent,
                first=self.files[0],
            )
        return [columns.named(name)[0] for name in names]


def _is_partition(folder: str) -> bool:
    return "=" in folder[1:]


def keys_of(root: Path, files: Sequence[Path]) -> pl.DataFrame:
    """Returns a row of keys for each file, from its key=value folders below the root."""
    rows: list[dict[str, str]] = []
    for file in files:
        folders = filter(_is_partition, file.relative_to(root).parts[:-1])
        pairs = [list(map(unquote, folder.split("=", 1))) for folder in folders]
        rows.append({key: "" if value == _BLANK else value for key, value in pairs})
        if len(rows[-1]) < len(pairs):
            raise InputError("The folders above {file} give one key twice.", file=file)
        if rows[-1].keys() != rows[0].keys():
            raise InputError(
                "{first} and {file} lie in key=value folders with different keys. Move one, or "
                "name the files of one table with a glob.",
                first=files[0],
                file=file,
            )
    keys = pl.LazyFrame({key: [row[key] for row in rows] for key in rows[0]})
    return with_numbers(keys, list(rows[0])).collect()


def with_keys(table: Table, keys: pl.DataFrame) -> Table:
    """Returns the table with a column for each key that it lacks. `keys` has one row."""
    held = set(map(name_key, table.header or ()))
    absent = [key for key in keys.get_columns() if name_key(key.name) not in held]
    return _Partition(table, pl.DataFrame(absent)) if absent else table


class _Partition(Table):
    """One file, with the keys of its folders as further columns."""

    def __init__(self, file: Table, keys: pl.DataFrame) -> None:
        vars(self).update(vars(file), has_lines=file.has_lines)
        self._file, self._keys = file, keys
        # Keys come first, so that the last column stays the default target. Only a saved index,
        # which is known by its place, stays before them.
        first = int(bool(file.header and not file.header[0]))
        # These map a position in this table to one among the keys, or to one in the file.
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
        """Returns a table with the keys in each of so many rows."""
        return frame_table(
            self._keys[np.zeros(rows, np.int64)], Options.of("fit", {"decimal": "."}), []
        )

    def parts(
        self, positions: list[int], verbatim: list[int], labels: Collection[int] = ()
    ) -> Iterator[Part]:
        def read(table: Table, places: dict[int, int]) -> Iterator[Part]:
            def inner(wanted: Collection[int]) -> list[int]:
                return [places[at] for at in wanted if at in places]

            numbers, texts, spelled = map(inner, (positions, verbatim, labels))
            # Rows are counted even where none of their cells is needed.
            return table.parts(numbers, texts if numbers or texts else [0], spelled)

        keyed = np.isin(positions, list(self._of_keys))
        key_columns, file_columns = np.flatnonzero(keyed), np.flatnonzero(~keyed)
        for part in read(self._file, self._of_file):
            keys = Part.joined(list(read(self._repeated(len(part.lines)), self._of_keys)))
            numbers, places = np.empty((len(part.lines), len(positions))), []
            for side, columns in ((keys, key_columns), (part, file_columns)):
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
