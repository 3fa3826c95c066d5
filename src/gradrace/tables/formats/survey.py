"""What fastexcel does not report of a sheet: its merged cells, and how far its cells lie apart.

The library sets memory aside for the whole rectangle around a sheet's cells, and where there is too
little it aborts the process. So that must be known before it loads the sheet.
"""

import posixpath
import re
import struct
import subprocess
import sys
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np
import polars as pl
import psutil

from gradrace.base.errors import InputError
from gradrace.tables.formats.cells import Indices

# So many empty cells cost little.
SPARE_CELLS = 3 * 10**6
_MOST_CELLS_FOR_A_VALUE = 100
_SPARE_BYTES, _BYTES_FOR_A_BYTE = 4 * 10**8, 30
_BYTES_AT_ONCE, _LONGEST_TAG = 2**22, 500
_DOWN_A_COLUMN = re.compile(r"""mergeCell\s+ref=["']([A-Z]{1,3})(\d{1,7}):\1(\d{1,7})["']""")
_DIMENSION = re.compile(r'dimension ref="\w+:([A-Z]{1,3})([0-9]{1,7})"')
_SMALL_AREA, _BYTES_OF_A_CELL = ("Z", "99999"), 10
# A cell that has only a format has no element inside.
_FILLED = r'c r="[A-Z]+[0-9]+"[^>/]*>\s*<[^/]'
_WITHOUT_A_PLAIN_ADDRESS = (
    r'[<:]c(?:[>\t\r\n]| (?:[^r]|r[^=]|r=[^"]|r="(?:[^A-Z]|[A-Z]{4}|[A-Z]+[0-9]{8})))'
)
_XLS_DIMENSIONS = re.compile(rb"\x00\x02\x0e\x00(.{12})\x00\x00", re.DOTALL)
_TRIAL_SCRIPT = """
import contextlib, sys, fastexcel
with contextlib.suppress(Exception), open(sys.argv[1], "rb") as file:
    book = fastexcel.read_excel(file.read())
    for name in sys.argv[2:] or book.sheet_names:
        with contextlib.suppress(Exception):
            book.load_sheet(name, header_row=None, skip_rows=0, dtypes="string")
"""


class Span(NamedTuple):
    """Cells that are merged down a column, counted from 0."""

    column: int
    first: int
    stop: int


def survey_book(path: Path, content: bytes) -> None:
    """Checks a workbook that is not xlsx, since some kinds are loaded whole as they are opened."""
    if content.startswith(b"PK"):
        with zipfile.ZipFile(path) as archive:
            if "xl/workbook.xml" not in archive.namelist():
                _try_loading(path, sum(entry.file_size for entry in archive.infolist()))
        return
    # An xls sheet is too small to abort the process, so its own word for its size will do.
    sizes = (struct.unpack("<4xI2xH", record) for record in _XLS_DIMENSIONS.findall(content))
    if any(rows * columns > SPARE_CELLS for rows, columns in sizes):
        _try_loading(path, len(content))


def survey_sheet(path: Path, sheet: str) -> list[Span]:
    """Returns an xlsx sheet's merged cells. Refuses a sheet that would take far too much memory."""
    if not zipfile.is_zipfile(path):
        return []
    spans: list[Span] = []
    with zipfile.ZipFile(path) as archive:
        if "xl/workbook.xml" not in archive.namelist():
            return spans
        size = sum(entry.file_size for entry in archive.infolist())
        if not (member := _member(archive, sheet)):
            _try_loading(path, size, sheet)
            return spans
        beyond, doubtful = "", False
        for text in _texts(archive, member):
            beyond = beyond or _beyond_claim(text, archive.getinfo(member).file_size)
            doubtful = doubtful or _contains(text, f"{_WITHOUT_A_PLAIN_ADDRESS}|{beyond}")
            for letters, first, last in _DOWN_A_COLUMN.findall(text):
                spans.append(Span(_column_of(letters), int(first) - 1, int(last)))
        texts = _texts(archive, member)
        if doubtful and any(_contains(text, _WITHOUT_A_PLAIN_ADDRESS) for text in texts):
            _try_loading(path, size, sheet)
        elif doubtful:
            refuse_stray(sheet, *np.hstack(list(map(_filled_places, _texts(archive, member)))))
    return spans


def _texts(archive: zipfile.ZipFile, member: str) -> Iterator[str]:
    """Yields a member's text in pieces, which overlap so that each tag is whole in one."""
    with archive.open(member) as file:
        text = ""
        while more := file.read(_BYTES_AT_ONCE):
            text = text[-_LONGEST_TAG:] + more.decode("latin-1")
            yield text


def _contains(text: str, pattern: str) -> bool:
    return bool(pl.Series([text]).str.contains(pattern)[0])


def _beyond_claim(start: str, size: int) -> str:
    """Returns a pattern for cells outside the area that the sheet claims, if that is small.

    If it is large, a small area stands in. Searching for such a cell is much faster than listing
    every cell.
    """
    letters, digits = claim.groups() if (claim := _DIMENSION.search(start)) else _SMALL_AREA
    columns = _column_of(letters[0].ljust(len(letters), "Z")) + 1
    if columns * int(digits[0].ljust(len(digits), "9")) > SPARE_CELLS + size // _BYTES_OF_A_CELL:
        letters, digits = _SMALL_AREA
    return f'c r="(?:{_after(letters, "A-Z")}|[A-Z]+(?:{_after(digits, "0-9")}))'


def _after(claimed: str, signs: str) -> str:
    """Returns a pattern for what is longer, or as long and begins with a later sign."""
    later, length = f"[{signs}--{signs[0]}-{claimed[0]}]", len(claimed)
    return f"{later}[{signs}]{{{length - 1}}}|[{signs}]{{{length + 1}}}"


def refuse_stray(sheet: str, rows: Indices, columns: Indices) -> None:
    """Refuses a cell far from the rest, given the places, from 0, of all that hold something."""
    if not len(rows):
        return
    height, width = int(rows.max()) + 1, int(np.ptp(columns)) + 1
    used_height, used_width = (int(np.count_nonzero(np.bincount(at))) for at in (rows, columns))
    fair = min(2 * used_height * used_width, _MOST_CELLS_FOR_A_VALUE * len(rows))
    if height * width > SPARE_CELLS + fair:
        at = (rows if height * used_width >= width * used_height else columns).argmax()
        address, cells = f"{_letters_of(int(columns[at]))}{rows[at] + 1}", height * width
        raise InputError(
            "The cell {address} of the sheet {sheet:quoted} lies far out, so that {cells:,} cells "
            "would be read, nearly all empty. Delete it (it may hold only a space), or copy the "
            "table to a new sheet.",
            address=address,
            sheet=sheet,
            cells=cells,
        )


def _filled_places(text: str) -> Indices:
    """Returns the rows and the columns, from 0, of the cells that hold something."""
    tags = pl.Series([text]).str.extract_all(_FILLED)[0].str.slice(len('c r="'), len("XFD1048576"))
    addresses = tags.str.splitn('"', 2).struct.field("field_0")
    letters = addresses.str.strip_chars_end("0123456789")
    rows = addresses.str.strip_prefix(letters).cast(pl.Int32).clip(1) - 1
    numbered = {name: _column_of(name) for name in letters.unique()}
    return np.array([rows, letters.replace_strict(numbered, return_dtype=pl.Int32)], np.int32)


def _column_of(letters: str) -> int:
    return int(sum((ord(letter) - 64) * 26**at for at, letter in enumerate(letters[::-1]))) - 1


def _letters_of(column: int) -> str:
    return _letters_of(column // 26 - 1) + chr(65 + column % 26) if column >= 0 else ""


def _try_loading(path: Path, size: int, *sheets: str) -> None:
    """Lets another process try to load the sheets, and refuses them if it takes too much memory."""
    command = [sys.executable, "-P", "-c", _TRIAL_SCRIPT, str(path), *sheets]
    with psutil.Popen(command, stderr=subprocess.DEVNULL) as trial:
        while trial.poll() is None:
            with suppress(psutil.NoSuchProcess, psutil.TimeoutExpired):
                if trial.memory_info().rss > _SPARE_BYTES + _BYTES_FOR_A_BYTE * size:
                    trial.kill()
                trial.wait(0.01)
    if trial.returncode:
        raise InputError(
            "{file} takes far more memory than its data needs: a sheet has a stray cell far out, "
            "which Ctrl+End finds. Delete it, or save the table as xlsx or CSV.",
            file=path.name,
        )


def _member(archive: zipfile.ZipFile, sheet: str) -> str | None:
    """Returns the name of the file in the archive that holds the sheet."""
    try:
        book = ElementTree.fromstring(archive.read("xl/workbook.xml"))
        links = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    except (KeyError, ElementTree.ParseError):
        return None
    named = (tag for tag in book.iterfind(".//{*}sheet") if tag.get("name") == sheet)
    ids = {value for tag in named for key, value in tag.items() if key.endswith("}id")}
    targets = (link.get("Target", "") for link in links if link.get("Id") in ids)
    members = (posixpath.join("xl", target).lstrip("/") for target in targets)
    return next((member for member in members if member in archive.namelist()), None)
