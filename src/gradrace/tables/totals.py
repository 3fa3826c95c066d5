"""Rows of totals, which would pass for data."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gradrace.results.errors import InputError
from gradrace.tables.cells import Grid
from gradrace.tables.encoding import Floats
from gradrace.tables.kinds import Field
from gradrace.tables.raw import RawColumn
from gradrace.tables.wording import quoted

_TOTALS_LABEL = (
    r"(?i)^((grand )?totals?|subtotal|sum|summe|gesamt|average|avg|mean"
    r"|[合总小共] ?计|总和|汇总|平均[值数]?|均值)[:：]?$"
)
# A spreadsheet puts the group's name first, as in East Total.
_SUBTOTAL = re.compile(r"(?i)(\b(sub-?)?totals?|[合总小共] ?计|汇总)[:：]?$")


def refuse_labelled_total(last: Grid) -> None:
    """A final row of totals would pass for data when its label is in a column of names."""
    final_row = last.cells.tail(last.width)
    for at in final_row.str.contains(_TOTALS_LABEL).arg_true():
        if (last.columns([at]) == final_row[at]).sum() == 1:
            raise InputError(
                f"Line {last.lines[-1]} ({quoted(final_row[at])}) sums up the rows above it and "
                "is not data. Remove that line."
            )


@np.errstate(all="ignore")
def refuse_subtotals(target: RawColumn, fields: Sequence[Field]) -> None:
    """Rows with such labels, if each target is the sum of its group above, or of all groups."""
    for field in fields:
        codes = [at for at, level in enumerate(field.levels) if _SUBTOTAL.search(level[-12:])]
        if not codes or not len(rows := np.flatnonzero(np.isin(field.values, codes))):
            continue
        plain = np.nan_to_num(target.numbers)
        own, plain[rows] = plain[rows], 0
        running = plain.cumsum()[rows]
        sums = np.isclose(own, [np.diff(running, prepend=0), running], atol=0).any(axis=0)
        if sums.all() and np.count_nonzero(plain[: rows[-1]]) > 1 and own.any():
            place = target.origin.place(int(target.lines[rows[0]]))
            raise InputError(
                f"{place} ({quoted(field.levels[int(field.values[rows[0]])])}) sums up the rows "
                "above it and is not data. Remove that line, and any like it."
            )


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
