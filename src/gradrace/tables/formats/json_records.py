"""JSON Lines, and a JSON array of records."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import polars as pl

from gradrace.base.errors import InputError
from gradrace.base.messages import translated
from gradrace.base.wording import name_key
from gradrace.facts.fact import Fact
from gradrace.facts.reading import RecordsUnderKey
from gradrace.options import Options
from gradrace.tables.formats.archive import MOST_UNZIPPED_BYTES
from gradrace.tables.formats.frames import POLARS_ERRORS, frame_table
from gradrace.tables.formats.nested import flattened
from gradrace.tables.formats.table import Table
from gradrace.tables.formats.text import GZIP_ERRORS, damaged_gzip, decompressed
from gradrace.tables.hints import Hints

_SAMPLE_BYTES = 2**16
_OPENING = re.compile(r'[\[\s]*\{\s*"(?:[^"\\]|\\.)*"\s*:|\[\s*\[\s*[-\d"]')
_NEXT_RECORD = re.compile(rb"\}[ \t\r]*\n\s*\{")
# Python's json module writes a blank so. The mark before it ends a key, and begins no text.
_NAN = re.compile(rb'(?<=[^\\\s:,\[{]":) ?NaN(?=\s*[,}])')
_REMARK = re.compile(r"\n[ \t]*(?:#|//|```).*")
_CURE = (
    'A table is a record such as {"x": 1, "y": 2} on each line, or an array of them. '
    'In pandas, save it with to_json(orient="records").'
)


def is_json(path: Path) -> bool:
    """Returns whether the file is JSON.

    A delimited file may start with a bracket too, but other cells follow on that line.
    """
    try:
        start = _first_bytes(path, _SAMPLE_BYTES)
    except GZIP_ERRORS:
        return False
    text = _without_remarks(start.decode(json.detect_encoding(start), "replace"))
    if not text.startswith(("[", "{")):
        return False
    opens = bool(_OPENING.match(text))
    try:
        rest = text[json.JSONDecoder().raw_decode(text)[1] :]
    except (ValueError, RecursionError):
        return opens
    return bool(re.match(r"[ \t,]*(?:[\r\n{]|$)" if opens else r"\s*$|[ \r]*\n\s*[\[{]", rest))


def json_table(path: Path, options: Options, hints: Hints, notes: list[Fact]) -> Table:
    """Opens a file of JSON records, which is read whole."""
    if options.header is not None:
        raise InputError("--header does not apply to JSON, whose keys name the columns.")
    data = _as_utf8(path, options.encoding)
    if b"NaN" in data:
        data = _NAN.sub(b"null", data)
    if data[:1] == b"[" and not re.match(rb"\[\s*[{\]]", data):
        raise _no_records(path)
    try:
        frame, first_record = _parsed(path, data, hints, notes)
    except InputError:
        raise
    except (*POLARS_ERRORS, ValueError, RecursionError) as error:
        raise InputError(
            "{file} is cut off, has Infinity, mixes kinds of value under one key, or is not JSON "
            "throughout ({cause}). {cure}",
            file=path.name,
            cause=str(error).partition("\n")[0][:100],
            cure=translated(_CURE),
        ) from None
    ordered = _in_order_of(first_record, frame)
    return frame_table(ordered, replace(options, encoding=None), notes)


def _parsed(path: Path, data: bytes, hints: Hints, notes: list[Fact]) -> tuple[pl.DataFrame, Any]:
    """Returns the records as a flat frame, and the first of them as Python reads it."""
    is_object = data.startswith(b"{")
    is_lines = is_object and _NEXT_RECORD.search(data)
    first: Any = {}
    if b"{" in data:
        first, _ = json.JSONDecoder().raw_decode(data[data.find(b"{") :].decode())
    if is_object and not (is_lines or _is_one_record(first, hints)):
        key = _key_of_records(first, path)
        notes.append(RecordsUnderKey(key=key))
        data, first = json.dumps(first[key]).encode(), first[key][0]
    frame = (pl.read_ndjson if is_lines else pl.read_json)(data, infer_schema_length=None)
    return flattened(frame.lazy()).collect(), first


def _in_order_of(record: Any, frame: pl.DataFrame) -> pl.DataFrame:
    """Returns the frame with its columns in the record's order, which Polars does not keep."""
    places = {name: at for at, name in enumerate(_paths(record))}
    # Keys that this record lacks go before its last, which stays the default target.
    before_last = len(places) - 1.5
    names = sorted(frame.columns, key=lambda name: (places.get(name, before_last), name))
    return pl.DataFrame(list(map(frame.get_column, names)))


def _paths(value: Any, name: str = "") -> Iterator[str]:
    """Yields the names that a record's values may get as columns, in the record's order."""
    if name:
        yield name
    parts = value.items() if isinstance(value, dict) else ()
    for key, part in enumerate(value, 1) if isinstance(value, list) else parts:
        yield from _paths(part, f"{name}.{key}" if name else str(key))


def _is_one_record(document: dict[str, Any], hints: Hints) -> bool:
    """Returns whether the document is a single row.

    One with nested values may be a table in another layout, unless it has a model's columns.
    """
    nested = any(isinstance(value, dict | list) for value in document.values())
    keys = (name_key(name) for name in _paths(document) if name not in document)
    return not nested or not hints.names.isdisjoint(keys)


def _key_of_records(document: dict[str, Any], path: Path) -> str:
    """Returns the key that wraps the list of records, as in {"count": 2, "data": [...]}."""
    lists = {key: value for key, value in document.items() if isinstance(value, list) and value}
    keys = [key for key, items in lists.items() if all(isinstance(each, dict) for each in items)]
    if len(keys) != 1:
        raise _no_records(path)
    return keys[0]


def _no_records(path: Path) -> InputError:
    return InputError(
        "{file} is JSON, but holds no list of records, or several. {cure}",
        file=path.name,
        cure=translated(_CURE),
    )


def _as_utf8(path: Path, encoding: str | None) -> bytes:
    """Returns the whole file in UTF-8, unzipped and without comments."""
    try:
        data = _first_bytes(path, MOST_UNZIPPED_BYTES + 1)
        if len(data) > MOST_UNZIPPED_BYTES:
            raise InputError(
                "JSON is read whole, and {file} passes the limit of {limit:,} bytes. Split it "
                "into a folder of files.",
                file=path.name,
                limit=MOST_UNZIPPED_BYTES,
            )
        encoding = encoding or json.detect_encoding(data)
        return _without_remarks(data.decode(encoding)).encode()
    except GZIP_ERRORS:
        raise damaged_gzip(path) from None
    except (UnicodeError, LookupError):
        raise InputError(
            "{path} is not {encoding} text. Name its encoding with --encoding, such as gbk.",
            path=path,
            encoding=encoding,
        ) from None


def _without_remarks(text: str) -> str:
    """Removes comments and Markdown fences.

    No line of JSON begins as they do, and no string of JSON spans lines.
    """
    text = "\n" + text.lstrip("\ufeff").replace("\r", "\n")
    return _REMARK.sub("", text).lstrip()


def _first_bytes(path: Path, count: int) -> bytes:
    with path.open("rb") as file:
        source = decompressed(file)
        return source.read(min(count, path.stat().st_size) if source is file else count)
