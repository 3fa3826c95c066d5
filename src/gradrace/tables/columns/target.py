"""The target and the row weights, and which rows they leave usable."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradrace.base.errors import InputError
from gradrace.facts.fact import Fact
from gradrace.facts.reading import DroppedWithoutTarget, DroppedWithoutWeight
from gradrace.tables.columns.durations import SECONDS
from gradrace.tables.columns.encoding import Floats
from gradrace.tables.columns.kinds import Field, are_codes, as_categories, as_numbers, find_kind
from gradrace.tables.columns.notes import notes_on_spelling
from gradrace.tables.formats.raw import RawColumn, needing_every_cell
from gradrace.tables.formats.totals import Sums

MOST_CLASS_NAME_CHARACTERS = 200
_BAD_WEIGHT = "{place}: a weight must be a number from 0 up."
_BAD_COUNT = "{place}: a count must be a number from 0 up."


def read_target(column: RawColumn, classes: bool | None, notes: list[Fact]) -> Field:
    """Reads the target as classes or as numbers. `classes` is None if the user did not say.

    Labels such as 007 keep their spelling.
    """
    spelled = column.type.text or len(column.codes)
    if not len(column.among_numbers().words) and not np.isnan(column.numbers).all():
        # With classes, a sign such as - may be one of them.
        column = column.without_blanks() if classes else column.among_numbers()
    if classes is None and not len(column.words) and spelled:
        classes = _two_valued(column) or are_codes(column)
    if not len(column.words) and not (classes and spelled):
        return as_numbers(column, SECONDS if column.type.duration else None)
    field = as_categories(column) if classes else find_kind(column, None)
    if len(field.levels) == 1 and field.joined:
        spellings = [*field.levels, *field.joined]
        raise InputError(
            "The classes {spellings:quoted} of {column:quoted} count as spellings of one. Give "
            "them names that differ in more than case or zeros.",
            spellings=spellings,
            column=column.name,
        )
    if field.kind == "date" or max(map(len, field.levels), default=0) > MOST_CLASS_NAME_CHARACTERS:
        raise InputError(
            "Column {column:quoted} holds dates or long text, and not numbers or class names. "
            "Choose another column with --target.",
            column=column.name,
        )
    notes += notes_on_spelling([field])
    return field


def _two_valued(column: RawColumn) -> bool:
    few = len(np.unique(column.numbers[~np.isnan(column.numbers)])) <= 2
    return few and len(as_categories(column).levels) == 2


def target_values(field: Field) -> NDArray[Any]:
    """Returns each row's class name, or its number."""
    return np.array(field.levels)[field.values.astype(int)] if field.levels else field.values


def sums_of(fields: Sequence[Field], end: str) -> Sums:
    """Returns what it takes to find a final row of totals. Only columns of numbers count."""
    blank = np.full(1, np.nan)
    return Sums.of([field.values if field.kind == "number" else blank for field in fields], end)


def row_weights(
    precisions: RawColumn | None, counts: RawColumn | None, target: Field
) -> tuple[Floats | None, Floats | None]:
    """Returns what each row weighs in the loss, and its count, which is a factor of that."""
    needed = ~np.isnan(target.values)
    weights = None if precisions is None else _from_zero_up(precisions, needed, _BAD_WEIGHT)
    if counts is None:
        return weights, None
    repeats = _from_zero_up(counts, needed, _BAD_COUNT)
    return repeats if weights is None else weights * repeats, repeats


def _from_zero_up(column: RawColumn, needed: NDArray[np.bool_], refusal: str) -> Floats:
    """Returns the column's numbers, and refuses a blank or a negative one in the needed rows."""
    with needing_every_cell():
        values = as_numbers(column).values
    if (wrong := needed & ~(values >= 0)).any():
        raise InputError(refusal, place=column.place(int(wrong.argmax())))
    return values


def is_usable(target: Field, weights: Floats | None) -> tuple[NDArray[np.bool_], NDArray[Any]]:
    """Returns which rows are usable, and how many are usable, lack a target, and weigh nothing."""
    answered = ~np.isnan(target.values)
    usable = answered if weights is None else answered & (weights != 0)
    return usable, np.array([usable.sum(), (~answered).sum(), (answered & ~usable).sum()])


def note_dropped(target: str, counts: NDArray[Any], notes: list[Fact]) -> None:
    """Notes the rows that `is_usable` counted as dropped, and refuses if none is left."""
    usable, unanswered, weightless = counts.tolist()
    if not usable + weightless:
        raise InputError(
            "The target, {target:quoted}, has no values. Choose another with --target.",
            target=target,
        )
    if not usable:
        raise InputError("Every weight or count is 0.")
    if unanswered:
        notes.append(DroppedWithoutTarget(rows=unanswered))
    if weightless:
        notes.append(DroppedWithoutWeight(rows=weightless))


def usable_rows(target: Field, weights: Floats | None, notes: list[Fact]) -> NDArray[np.bool_]:
    usable, counts = is_usable(target, weights)
    note_dropped(target.name, counts, notes)
    return usable
