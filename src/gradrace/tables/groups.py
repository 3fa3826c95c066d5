"""The columns whose levels group a formula's rows, as `A[run]` and `--by` name them."""

from dataclasses import replace
from itertools import compress

import numpy as np

from gradrace.base.arrays import Array
from gradrace.tables.columns.encoding import ColumnEncoding
from gradrace.tables.columns.kinds import Field, as_categories
from gradrace.tables.formats.raw import RawColumn
from gradrace.tables.surprises import Surprises


def as_levels(column: RawColumn) -> Field:
    """Reads a grouping column. Numbers stand in their order, and names in that of the table."""
    field = as_categories(column)
    if not len(column.words):
        return field
    # Every level has a row, and the blanks come last.
    order = np.unique(field.values, return_index=True)[1][: len(field.levels)].argsort()
    codes = np.append(order.argsort(), np.nan)[field.level_places()]
    return replace(field, values=codes, levels=tuple(field.levels[at] for at in order))


def without_empty_levels(field: Field) -> Field:
    """Returns a column without blanks, with only the levels that have rows."""
    has_rows = field.level_counts() > 0
    codes = (has_rows.cumsum() - 1.0)[field.values.astype(int)]
    return replace(field, values=codes, levels=tuple(compress(field.levels, has_rows)))


def encoding_of(field: Field) -> ColumnEncoding:
    """Returns what a model remembers of a grouping column."""
    shares = field.level_counts() / len(field.values)
    return ColumnEncoding(field.name, "category", parts=list(field.levels), fills=shares.tolist())


def formula_values(known: ColumnEncoding, field: Field, surprises: Surprises) -> Array:
    """Returns a new column as a formula takes it. A level is its code, or NaN if it is unseen."""
    if known.kind != "category":
        return field.values
    codes = np.array([*map(known.levels.place, field.levels), np.nan])
    places = field.level_places()
    if (is_unseen := codes[places] < 0).any():
        levels = (field.levels[at] for at in np.unique(places[is_unseen]))
        surprises.unfitted(known.name, levels)
    return np.where(is_unseen, np.nan, codes[places])
