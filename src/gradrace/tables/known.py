"""Further rows, read by the kinds that training found: a piece of a stream, or rows to predict."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradrace.results.errors import InputError
from gradrace.tables.cures import read_all
from gradrace.tables.encoding import ColumnEncoding
from gradrace.tables.kinds import Field, as_categories, as_dates, as_numbers
from gradrace.tables.levels import KnownLevels
from gradrace.tables.raw import RawColumn
from gradrace.tables.wording import quoted


def read_known(
    columns: Sequence[ColumnEncoding],
    cells: Mapping[str, RawColumn | Field],
    date_order: str | None,
) -> list[Field]:
    """A text comes as a field already."""
    return read_all(partial(_read, own, cells[own.name], date_order) for own in columns)


def _read(known: ColumnEncoding, column: RawColumn | Field, date_order: str | None) -> Field:
    if isinstance(column, Field):
        return column
    if known.kind == "date":
        return as_dates(column, date_order, known.calendar)
    if known.kind == "category":
        return as_categories(column, known.levels)
    return as_numbers(column, known.form)


def refuse_other_order(field: Field, order: str | None) -> None:
    if order and (own := field.calendar.order) not in (None, order):
        raise InputError(
            f"Column {quoted(field.name)} has dates in the order {order} in one part, and "
            f"{own} in another. Mend them, or set --date-order."
        )


def spelled_like(labels: NDArray[Any], classes: KnownLevels) -> NDArray[Any]:
    """Class names in training's spelling."""
    distinct, places = np.unique(labels, return_inverse=True)
    found = ((own, classes.place(own)) for own in distinct.tolist())
    return np.array([own if at < 0 else classes.names[at] for own, at in found])[places]
