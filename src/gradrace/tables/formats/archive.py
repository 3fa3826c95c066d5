"""A zip archive of one table."""

import lzma
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

from gradrace.base.errors import InputError
from gradrace.base.messages import say

MOST_UNZIPPED_BYTES = 2 * 10**9
# A RuntimeError stands for a password, or for a method of compression that Python lacks.
ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, RuntimeError, UnicodeError)
_WORKBOOK_MEMBERS = {"[Content_Types].xml", "xl/workbook.xml", "xl/workbook.bin", "mimetype"}


def is_archive(path: Path) -> bool:
    """Returns whether a zip file is an archive. Most workbooks are zip files too."""
    with _refusing_damage(path), zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > MOST_UNZIPPED_BYTES:
            raise InputError(
                "Unzipped, {file} passes the limit of {limit:,} bytes. Save the table as CSV, "
                "plain or gzipped.",
                file=path.name,
                limit=MOST_UNZIPPED_BYTES,
            )
        return _WORKBOOK_MEMBERS.isdisjoint(archive.namelist())


@contextmanager
def unzipped(path: Path) -> Iterator[Path]:
    """Yields a private copy of the archive's one file, whose own name might point anywhere."""
    with tempfile.TemporaryDirectory(prefix="gradrace-") as folder:
        copy = Path(folder, say("the file in {archive}", archive=path.name[:50]))
        with _refusing_damage(path), zipfile.ZipFile(path) as archive:
            filled = (entry for entry in archive.infolist() if entry.file_size)
            members = [entry for entry in filled if not _is_hidden(entry)]
            if not members:
                raise InputError("{file} holds no file with anything in it.", file=path.name)
            if members[1:]:
                names = [entry.filename for entry in members]
                raise InputError(
                    "{file} holds several files: {names:quoted}. Unzip it, and name one of them "
                    "or their folder.",
                    file=path.name,
                    names=names,
                )
            with archive.open(members[0]) as member, copy.open("wb") as file:
                shutil.copyfileobj(member, file)
        try:
            yield copy
        except InputError as error:
            raise InputError(str(error).replace(str(copy), copy.name)) from None


def _is_hidden(member: zipfile.ZipInfo) -> bool:
    names = set(PurePosixPath(member.filename).parts) - {".."}
    return any(name.startswith((".", "__MACOSX")) for name in names)


@contextmanager
def _refusing_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except ZIP_ERRORS:
        raise damaged(path) from None


def damaged(path: Path) -> InputError:
    return InputError(
        "{file} is a damaged or locked workbook or archive, or of a kind that cannot be read. "
        "Save the table as xlsx or CSV.",
        file=path.name,
    )
