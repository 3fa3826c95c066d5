"""A folder or a glob of files, read as one table.

Folders may be named key=value, as Spark, Hive, Dask and Polars write them. Each key is a column.
"""

import glob
import os
import shlex
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import polars as pl

from gradrace.base.errors import InputError
from gradrace.base.wording import name_key, quoted_list
from gradrace.options import Options
from gradrace.tables.formats.frames import frame_table
from gradrace.tables.formats.libsvm import Libsvm, Lines
from gradrace.tables.formats.numbers import with_numbers
from gradrace.tables.formats.table import LINES_IN_A_FILE, Columns, Part, Table

# Takes a file's place among the files.
Opener = Callable[[int], AbstractContextManager[Table | Libsvm]]
_BLANK = "__HIVE_DEFAULT_PARTITION__"


def files_of(source: str | os.PathLike[str]) -> tuple[Path, list[Path]]:
    """The folder that was named or that holds a glob's wildcards, and the files, sorted."""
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
        raise InputError(f"{source} names no file with anything in it.")
    return root, files


def _is_glob(path: Path) -> bool:
    return not set(str(path)).isdisjoint("*?[")


def _is_hidden(name: str) -> bool:
    """Marks and drafts, such as _SUCCESS and _temporary, count as hidden too."""
    return name.startswith((".", "_")) and name != ".."


def _below(folder: Path, root: Path) -> Iterator[Path]:
    for entry in sorted(folder.iterdir()):
        if not entry.is_dir() or _is_hidden(entry.name):
            yield entry
        elif _is_partition(entry.name):
            yield from _below(entry, root)
        else:
            files = (file for file in entry.rglob("*") if file.is_file())
            ending = next((file.suffix for file in files if not _is_hidden(file.name)), "")
            pattern = shlex.quote(f"{root}/**/*{ending}")
            raise InputError(
                f"{folder} holds the folder {entry.name}. "
                f"Name the files with a glob, such as {pattern}"
            )


@contextmanager
def naming(file: Path) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"In {file}: {error}") from None


def joined(first: Table | Libsvm, files: Sequence[Path], open_file: Opener) -> Table | Libsvm:
    def each() -> Iterator[tuple[int, Table | Libsvm]]:
        for at, file in enumerate(files):
            with naming(file), open_file(at) if at else nullcontext(first) as table:
                if isinstance(table, Libsvm) != isinstance(first, Libsvm):
                    raise InputError(f"It is not of the same kind as {files[0]}.")
                yield at, table

    def lines() -> Iterator[Lines]:
        for at, table in each():
            assert isinstance(table, Libsvm)
            with naming(files[at]):
                yield from table.parts

    return Libsvm(lines()) if isinstance(first, Libsvm) else _Joined(first, files, each)


class _Joined(Table):
    def __init__(
        self,
        first: Table,
        files: Sequence[Path],
        each: Callable[[], Iterator[tuple[int, Table | Libsvm]]],
    ) -> None:
        for name in ("header", "width", "numbers", "unit", "encoding", "types"):
            setattr(self, name, getattr(first, name))
        self.files, self._each, self._names = list(map(str, files)), each, Columns(first).names

    def parts(
        self, positions: list[int], verbatim: list[int], labels: Collection[int] = ()
    ) -> Iterator[Part]:
        for at, table in self._each():
            assert isinstance(table, Table)
            with naming(Path(self.files[at])):
                places = (self._places(table, list(each)) for each in (positions, verbatim, labels))
                for part in table.parts(*places):
                    yield replace(part, lines=part.lines + at * LINES_IN_A_FILE)
                self.empty_rows += table.empty_rows

    def _places(self, table: Table, positions: list[int]) -> list[int]:
        """Columns go by name, so their order may differ from file to file."""
        columns = Columns(table)
        if columns.names == self._names:
            return positions
        if not (self.header and table.header):
            raise InputError(
                f"Its columns differ from those of {self.files[0]}. Either each file has a header, "
                "or none has and all are equally wide."
            )
        names = [self._names[at] for at in positions]
        if absent := [name for name in names if len(columns.named(name)) != 1]:
            raise InputError(
                f"It needs one column each for {quoted_list(absent)}, as in {self.files[0]}."
            )
        return [columns.named(name)[0] for name in names]


def _is_partition(folder: str) -> bool:
    return "=" in folder[1:]


def keys_of(root: Path, files: Sequence[Path]) -> pl.DataFrame:
    """A row for each file, from its folders below the root."""
    rows: list[dict[str, str]] = []
    for file in files:
        folders = filter(_is_partition, file.relative_to(root).parts[:-1])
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
