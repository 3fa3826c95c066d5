"""Encodes one row of a data frame without the table reader, where its cells leave no doubt.

A service predicts row by row, and reading a table takes most of a millisecond for each column.
"""

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import date, datetime
from typing import Any

import numpy as np
import polars as pl

from gradrace.rows.arrays import LARGEST_VALUE
from gradrace.tables.columns.encoding import ColumnEncoding, Floats
from gradrace.tables.columns.kinds import Field
from gradrace.tables.columns.terms import Bag
from gradrace.tables.formats.raw import BLANK_IN_NUMBERS
from gradrace.tables.names import tidy_name
from gradrace.tables.surprises import Surprises

_ISO_DATE = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}")
_EPOCH = datetime(1970, 1, 1)


def one_row(
    encodings: Sequence[ColumnEncoding], cells: Mapping[str, Any], surprises: Surprises | None
) -> Floats | None:
    """Returns the row's features, or None if the reader must look at it.

    A blank number is filled only if there are `surprises` to count it.
    """
    values = [_READERS[one.kind](one, cells.get(one.name, ...)) for one in encodings]
    blanks = sum(value != value for value in values)
    if None in values or (blanks and not surprises):
        return None
    surprises = surprises or Surprises()
    surprises.blanks += blanks
    features, first = np.zeros((1, sum(one.width for one in encodings))), 0
    for encoding, value in zip(encodings, values, strict=True):
        if encoding.kind == "number":
            features[0, first] = value if value == value else encoding.fills[0]
        elif encoding.kind == "category" and value in encoding.levels:
            features[0, first + encoding.levels.place(value)] = 1
        else:
            column = _field(encoding, value)
            encoding.write(column, features[:, first : first + encoding.width], surprises)
        first += encoding.width
    return features


def _field(encoding: ColumnEncoding, value: Any) -> Field:
    """Returns a column that holds only this level, text or time."""
    name, kind = encoding.name, encoding.kind
    if kind == "category":
        return Field(name, kind, np.zeros(1), (value,))
    if kind == "text":
        return Field(name, kind, np.zeros(1), bag=Bag(pl.Series([value]), bool(encoding.fills)))
    return Field(name, kind, np.array([value]))


def _text(encoding: ColumnEncoding, cell: Any) -> str | None:
    is_text = type(cell) is str and cell.strip().lower() not in _BLANKS
    return cell if is_text else None


def _number(encoding: ColumnEncoding, cell: Any) -> Any:
    if encoding.form or encoding.zero_is_blank:
        return None
    if cell is None or (type(cell) is float and math.isnan(cell)):
        return math.nan
    return cell if type(cell) in (int, float) and abs(cell) < LARGEST_VALUE else None


def _level(encoding: ColumnEncoding, cell: Any) -> str | None:
    """Returns a known level, or a plain word."""
    spelling = str(cell) if type(cell) in (int, bool) else cell
    if type(spelling) is not str:
        return None
    if spelling in encoding.levels:
        return spelling
    is_word = spelling[:1].isalpha() and spelling == tidy_name(spelling)
    might_be_more = spelling.lower().startswith("inf") or spelling.lower() in _BLANKS
    return spelling if is_word and not might_be_more else None


def _seconds(encoding: ColumnEncoding, cell: Any) -> float | None:
    """Returns the time of a date without a zone, given as such or as in 2024-03-05."""
    if type(cell) is str and _ISO_DATE.fullmatch(cell):
        with suppress(ValueError):
            cell = date.fromisoformat(cell)
    if type(cell) is date:
        cell = datetime(cell.year, cell.month, cell.day)
    # pandas' NaT is a datetime that does not equal itself.
    is_naive = isinstance(cell, datetime) and cell == cell and cell.tzinfo is None
    if not is_naive or encoding.zone is not None or encoding.parts[0] != "days":
        return None
    return float((cell - _EPOCH).total_seconds())


_BLANKS = frozenset(BLANK_IN_NUMBERS)
_READERS: Mapping[str, Any] = {
    "number": _number,
    "category": _level,
    "date": _seconds,
    "text": _text,
}
