"""The cells of an xlsx sheet that are merged down a column, which fastexcel does not report."""

import posixpath
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

_DOWN_A_COLUMN = re.compile(rb"""mergeCell\s+ref=["']([A-Z]{1,3})(\d{1,7}):\1(\d{1,7})["']""")
_BYTES_AT_ONCE = 2**22


class Span(NamedTuple):
    """Counted from 0."""

    column: int
    first: int
    stop: int


def merged_spans(path: Path, sheet: str) -> Iterator[Span]:
    if not zipfile.is_zipfile(path):
        return
    with zipfile.ZipFile(path) as archive:
        if not (member := _member(archive, sheet)):
            return
        with archive.open(member) as file:
            rest = b""
            while more := file.read(_BYTES_AT_ONCE):
                text, _, rest = (rest[-100:] + more).rpartition(b">")
                for letters, first, last in _DOWN_A_COLUMN.findall(text):
                    column = sum((own - 64) * 26**at for at, own in enumerate(letters[::-1])) - 1
                    yield Span(column, int(first) - 1, int(last))


def _member(archive: zipfile.ZipFile, sheet: str) -> str | None:
    """None for another kind of workbook."""
    try:
        book, links = (
            ElementTree.fromstring(archive.read(f"xl/{name}"))
            for name in ("workbook.xml", "_rels/workbook.xml.rels")
        )
    except (KeyError, ElementTree.ParseError):
        return None
    named = (own for own in book.iterfind(".//{*}sheet") if own.get("name") == sheet)
    ids = {value for own in named for key, value in own.items() if key.endswith("}id")}
    targets = (own.get("Target", "") for own in links if own.get("Id") in ids)
    members = (posixpath.join("xl", target).lstrip("/") for target in targets)
    return next((own for own in members if own in archive.namelist()), None)
