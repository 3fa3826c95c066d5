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

from gradrace.base.errors import InputError, cause_of
from gradrace.base.messages import say
from gradrace.base.wording import name_key
from gradrace.facts import reading as facts
from gradrace.facts.fact import Fact
from gradrace.options import Options
from gradrace.tables.formats.archive import is_archive, unzipped
from gradrace.tables.formats.frames import frame_table, parquet_table
from gradrace.tables.formats.json_records import is_json, json_table
from gradrace.tables.formats.libsvm import Libsvm
from gradrace.tables.formats.several import files_of, joined, keys_of, naming, with_keys
from gradrace.tables.formats.table import Table
from gradrace.tables.formats.text import open_text
from gradrace.tables.formats.typed_text import delimited_table
from gradrace.tables.hints import Hints

STANDARD_INPUT = "-"
_ZIP = (b"PK\x03\x04", b"PK\x05\x06")
_XLS = b"\xd0\xcf\x11\xe0"
_PARQUET = b"PAR1\x15"


@contextmanager
def open_table(
    source: Any, options: Options, hints: Hints, notes: list[Fact]
) -> Iterator[Table | Libsvm]:
    """Opens a file, a folder, a glob, `-` for standard input, or a data frame."""
    if not isinstance(source, str | os.PathLike):
        yield frame_table(source, options, notes)
        return
    with _explained(source):
        root, files = files_of(source)
    keys, several = keys_of(root, files), len(files) > 1

    @contextmanager
    def open_file(at: int, hints: Hints, notes: list[Fact]) -> Iterator[Table | Libsvm]:
        with _open_file(files[at], options, hints, notes) as file:
            yield with_keys(file, keys[at]) if keys.width and isinstance(file, Table) else file

    with ExitStack() as stack:
        with naming(files[0]) if several else nullcontext():
            table = stack.enter_context(open_file(0, hints, notes))
        if several and isinstance(table, Table):
            # The other files are expected to be like the first.
            names = frozenset(map(name_key, table.header or ()))
            hints = replace(
                hints, names=names or hints.names, headerless=not names, encoding=table.encoding
            )

        def open_other(at: int) -> AbstractContextManager[Table | Libsvm]:
            decimal = table.numbers.decimal if isinstance(table, Table) else None
            return open_file(at, replace(hints, decimal=decimal or hints.decimal), [])

        if several:
            notes.append(facts.SeveralFiles(files=len(files)))
        if keys.width and isinstance(table, Table):
            notes.append(facts.FolderKeysAsColumns(keys=keys.columns))
        elif keys.width:
            notes.append(facts.FolderKeysPassedOver(keys=keys.columns))
        yield joined(table, files, open_other) if several else table


@contextmanager
def _open_file(
    source: Path, options: Options, hints: Hints, notes: list[Fact]
) -> Iterator[Table | Libsvm]:
    """Opens one file by the kind that its first bytes show."""
    with _explained(source), ExitStack() as stack:
        path = _seekable(source, stack)
        if _starts_with(path, _ZIP) and is_archive(path):
            path = stack.enter_context(unzipped(path))
            if _starts_with(path, _ZIP) and is_archive(path):
                raise InputError("{source} holds another archive. Unzip it first.", source=source)
        if _starts_with(path, (*_ZIP, _XLS)):
            from gradrace.tables.formats.workbook import sheet_table

            yield sheet_table(path, options, hints, notes)
        elif options.sheet is not None:
            raise InputError("--sheet applies to a workbook only.")
        elif _starts_with(path, _PARQUET):
            yield parquet_table(path, options, notes)
        elif options.delimiter is None and is_json(path):
            yield json_table(path, options, hints, notes)
        else:
            reader = stack.enter_context(open_text(path, options.encoding, hints.encoding, notes))
            yield delimited_table(reader, options, hints, notes)


def _starts_with(path: Path, signatures: bytes | tuple[bytes, ...]) -> bool:
    with path.open("rb") as file:
        return file.peek().startswith(signatures)


@contextmanager
def _explained(source: object) -> Iterator[None]:
    """Turns the system's errors into an InputError that names the source."""
    try:
        yield
    except FileNotFoundError:
        raise InputError("no such file: {source}", source=source) from None
    except OSError as error:
        raise InputError(
            "Cannot read {source}: {cause}.", source=source, cause=cause_of(error)
        ) from None
    except MemoryError:
        raise InputError(
            "{source} does not fit in memory. Give a lower --memory.", source=source
        ) from None


def is_pipe(source: str | os.PathLike[str]) -> bool:
    """Returns whether the source is standard input or a named pipe, which can be read only once."""
    path = Path(source)
    return str(path) == STANDARD_INPUT or (os.path.lexists(path) and path.is_fifo())


def readable_twice(source: str | os.PathLike[str], stack: ExitStack) -> str | os.PathLike[str]:
    """Returns the source, or for a pipe a copy that lasts as long as the stack."""
    return _seekable(Path(source), stack) if is_pipe(source) else source


def _seekable(path: Path, stack: ExitStack) -> Path:
    """Returns a file that can be read twice. A pipe is copied to a private file for that."""
    if not is_pipe(path):
        if path.exists() and not path.is_file():
            raise InputError(
                "{path} is not a regular file. Save the data to a file first.", path=path
            )
        return path
    if str(path) == STANDARD_INPUT and sys.stdin is None:
        raise InputError("Cannot read standard input: it is closed.")
    copy = Path(stack.enter_context(tempfile.TemporaryDirectory()), say("standard input"))
    pipe = sys.stdin.buffer if str(path) == STANDARD_INPUT else stack.enter_context(path.open("rb"))
    with copy.open("wb") as file:
        shutil.copyfileobj(pipe, file)
    return copy
