"""The target and the row weights, and which rows they leave usable."""

from collections.abc import Sequence
from dataclasses import dataclass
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


def is_usable(target: Field, weights: Floats | None) -> tuple[NDArray[np.bool_], NDArray[Any]]:
    """Also counts the rows: those usable, those without a target, and those that weigh nothing."""
    answered = ~np.isnan(target.values)
    usable = answered if weights is None else answered & (weights != 0)
    return usable, np.array([usable.sum(), (~answered).sum(), (answered & ~usable).sum()])


def note_dropped(target: str, counts: NDArray[Any], notes: list[str]) -> None:
    usable, unanswered, idle = counts.tolist()
    if not usable + idle:
        raise InputError(
            f"The target, {quoted(target)}, has no values. Choose another with --target."
        )
    if not usable:
        raise InputError("Every weight is 0.")
    for count, cause in ((unanswered, "without a target"), (idle, "with a weight of 0")):
        notes += [f"Dropped {counted(count, 'rows')} {cause}."] if count else []


def usable_rows(target: Field, weights: Floats | None, notes: list[str]) -> NDArray[np.bool_]:
    usable, counts = is_usable(target, weights)
    note_dropped(target.name, counts, notes)
    return usable


@dataclass(frozen=True)
class Sums:
    """Finds a last row without a label, in which each number is blank or the sum of those above."""

    # Of the target, and then of each column of numbers.
    above: Floats
    last: Floats
    # The target's values that are not 0, among the last hundred.
    recent: int
    place: str

    @classmethod
    @np.errstate(all="ignore")
    def of(cls, target: RawColumn, fields: Sequence[Field]) -> "Sums":
        columns = [target.numbers, *(own.values for own in fields if own.kind == "number")]
        above, last = np.array([(np.nansum(own[:-1]), own[-1]) for own in columns]).T
        recent = np.count_nonzero(np.nan_to_num(target.numbers[-100:]))
        return cls(above, last, int(recent), target.origin.place(int(target.lines[-1])))

    @np.errstate(all="ignore")
    def joined(self, later: "Sums") -> "Sums":
        above = self.above + np.nan_to_num(self.last) + later.above
        return Sums(above, later.last, self.recent + later.recent, later.place)

    @property
    @np.errstate(all="ignore")
    def ends_in_total(self) -> bool:
        summed = np.isclose(self.last, self.above, rtol=1e-6, atol=0)
        return bool(self.recent >= 5 and summed[0] and (summed | np.isnan(self.last)).all())

    def refuse_total(self) -> None:
        if self.ends_in_total:
            raise InputError(
                f"{self.place} sums up the rows above it and is not data. Remove that line."
            )
