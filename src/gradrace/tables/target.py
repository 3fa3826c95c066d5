"""The target and the row weights, and which rows they leave usable."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradrace.results.errors import InputError
from gradrace.results.wording import counted
from gradrace.tables.encoding import Floats
from gradrace.tables.kinds import Field, as_categories, as_numbers, find_kind
from gradrace.tables.notes import notes_on_spelling
from gradrace.tables.raw import RawColumn
from gradrace.tables.wording import quoted

MOST_CLASS_NAME_CHARACTERS = 200


def read_target(column: RawColumn, classes: bool, notes: list[str]) -> Field:
    if not len(column.words):
        return as_numbers(column)
    cure = "If the target holds classes, add --task classification"
    field = as_categories(column) if classes else find_kind(column, None, cure)
    if field.kind == "date" or max(map(len, field.levels), default=0) > MOST_CLASS_NAME_CHARACTERS:
        raise InputError(
            f"Column {quoted(column.name)} holds dates or long text, and not numbers or class "
            "names. Choose another column with --target."
        )
    notes += notes_on_spelling([field])
    return field


def target_values(field: Field) -> NDArray[Any]:
    return np.array(field.levels)[field.values.astype(int)] if field.levels else field.values


def row_weights(column: RawColumn, needed: NDArray[np.bool_]) -> Floats:
    weights = as_numbers(column).values
    if (wrong := needed & ~(weights >= 0)).any():
        raise InputError(
            f"{column.place(int(wrong.argmax()))}: a weight must be a number from 0 up."
        )
    return weights


def usable_rows(target: Field, weights: Floats | None, notes: list[str]) -> NDArray[np.bool_]:
    usable = ~np.isnan(target.values)
    if not usable.any():
        raise InputError(
            f"The target, {quoted(target.name)}, has no values. Choose another with --target."
        )
    if not usable.all():
        notes.append(f"Dropped {counted(int((~usable).sum()), 'rows')} without a target.")
    if weights is not None and (idle := usable & (weights == 0)).any():
        notes.append(f"Dropped {counted(int(idle.sum()), 'rows')} with a weight of 0.")
        if not (usable := usable & ~idle).any():
            raise InputError("Every weight is 0.")
    return usable
