"""The columns that a formula leaves out, which may explain what it misses."""

import os
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from gradrace.base.arrays import Array
from gradrace.base.errors import InputError
from gradrace.options import Options
from gradrace.tables.columns.kinds import Field, as_categories, find_kind
from gradrace.tables.formats.libsvm import Libsvm
from gradrace.tables.formats.opening import is_pipe, open_table
from gradrace.tables.formats.pieces import in_groups
from gradrace.tables.formats.raw import RawColumn, read_columns
from gradrace.tables.formats.table import Columns
from gradrace.tables.hints import Hints

# So many columns are looked at. Of a larger table than so many bytes, only the first rows are.
_MOST_COLUMNS, _MOST_BYTES = 50, 2**26


def read_unused(
    source: Any, options: Options, hints: Hints, places: Collection[int], lines: Array
) -> list[Field]:
    """Returns the columns at these places, with a value or NaN for each of the `lines`.

    They are read in a pass of their own, so that nothing in them can change or stop the fit.
    """
    if not places or (isinstance(source, str | os.PathLike) and is_pipe(source)):
        return []
    wanted = list(places)[:_MOST_COLUMNS]
    with suppress(InputError), open_table(source, options, hints, []) as table:
        assert not isinstance(table, Libsvm)
        parts = next(iter(in_groups(table.parts(wanted, []), _MOST_BYTES)))
        raw = read_columns(parts, table.origin, Columns(table).names, wanted, hints.missing)
        filled = (column for column in raw.columns if not column.is_empty)
        return [_on_lines(column, lines, options.date_order) for column in filled]
    return []


def _on_lines(column: RawColumn, lines: Array, date_order: str | None) -> Field:
    try:
        field = find_kind(column, date_order)
    except InputError:
        field = as_categories(column)
    places = np.searchsorted(column.lines, lines).clip(max=len(column.lines) - 1)
    return replace(
        field, values=np.where(column.lines[places] == lines, field.values[places], np.nan)
    )
