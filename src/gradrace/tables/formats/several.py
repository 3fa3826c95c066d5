"""A folder or a glob of files, read as one table."""

import glob
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

from gradrace.base.errors import InputError
from gradrace.tables.formats.libsvm import Libsvm, Lines
from gradrace.tables.formats.lookup import Columns
from gradrace.tables.formats.partitions import is_partition
from gradrace.tables.formats.table import LINES_IN_A_FILE, Part, Table
from gradrace.tables.names import listed

# Takes a file's place among the files.
Opener = Callable[[int], AbstractContextManager[Table | Libsvm]]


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
        elif is_partition(entry.name):
            yield from _below(entry, root)
        else:
            raise InputError(
                f"{folder} holds the folder {entry.name}. "
                f"Name the files with a glob, such as '{root}/**/*.csv'."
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
                f"It needs one column each for {listed(absent)}, as in {self.files[0]}."
            )
        return [columns.named(name)[0] for name in names]
