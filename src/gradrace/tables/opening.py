"""Opens a table of any kind. A file's kind is told by its first bytes, never by its name."""

import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from gradrace.results.errors import InputError
from gradrace.tables.frames import frame_table, parquet_table
from gradrace.tables.libsvm import Libsvm
from gradrace.tables.names import name_key
from gradrace.tables.options import Hints, ReadOptions
from gradrace.tables.several import files_of, joined, naming
from gradrace.tables.table import Table
from gradrace.tables.text import open_text
from gradrace.tables.typed_text import delimited_table

STANDARD_INPUT = "-"
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_PARQUET = b"PAR1\x15"


@contextmanager
def open_table(
    source: Any, options: ReadOptions, hints: Hints, notes: list[str]
) -> Iterator[Table | Libsvm]:
    """The source is a file, a folder, a glob, `-` for standard input, or a data frame."""
    if not isinstance(source, str | os.PathLike):
        yield frame_table(source, options, notes)
        return
    with _explained(source):
        first, *others = files = files_of(source)
    with ExitStack() as stack:
        with naming(first) if others else nullcontext():
            table = stack.enter_context(_open_file(first, options, hints, notes))
        if others and isinstance(table, Table):
            names = frozenset(map(name_key, table.header or ()))
            hints = replace(
                hints, names=names or hints.names, encoding=table.encoding, headerless=not names
            )

        def open_other(path: Path) -> AbstractContextManager[Table | Libsvm]:
            decimal = table.numbers.decimal if isinstance(table, Table) else None
            return _open_file(path, options, replace(hints, decimal=decimal or hints.decimal), [])

        if others:
            notes.append(f"Read {len(files):,} files as one table.")
        yield joined(table, files, open_other) if others else table


@contextmanager
def _open_file(
    source: Path, options: ReadOptions, hints: Hints, notes: list[str]
) -> Iterator[Table | Libsvm]:
    with _explained(source), ExitStack() as stack:
        path = _seekable(source, stack)
        with path.open("rb") as file:
            start = file.read(len(_PARQUET))
        if start.startswith(_WORKBOOKS):
            from gradrace.tables.workbook import sheet_table

            yield sheet_table(path, options, hints, notes)
        elif options.sheet is not None:
            raise InputError("--sheet applies to a workbook only.")
        elif start == _PARQUET:
            yield parquet_table(path, options, notes)
        else:
            reader = stack.enter_context(open_text(path, options.encoding, hints.encoding, notes))
            yield delimited_table(reader, options, hints, notes)


@contextmanager
def _explained(source: object) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise InputError(f"no such file: {source}") from None
    except OSError as error:
        raise InputError(f"Cannot read {source}: {error.strerror or error}.") from None
    except MemoryError:
        raise InputError(f"{source} does not fit in memory. Give a lower --memory.") from None


def _seekable(path: Path, stack: ExitStack) -> Path:
    """A pipe can be read only once, so it is kept in a private file while it is in use."""
    if str(path) != STANDARD_INPUT and not path.is_fifo():
        if path.exists() and not path.is_file():
            raise InputError(f"{path} is not a regular file. Save the data to a file first.")
        return path
    copy = Path(stack.enter_context(tempfile.TemporaryDirectory()), "standard input")
    pipe = sys.stdin.buffer if str(path) == STANDARD_INPUT else stack.enter_context(path.open("rb"))
    with copy.open("wb") as file:
        shutil.copyfileobj(pipe, file)
    return copy
