"""Finds and refuses rows of totals, which would otherwise pass for data."""

from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.typing import NDArray

from gradrace.base.errors import InputError
from gradrace.tables.formats.cells import Grid, Indices
from gradrace.tables.formats.table import line_place

_TOTALS_LABEL = (
    r"(?i)^((grand )?totals?|subtotal|sum|summe|gesamt|average|avg|mean"
    r"|[合总小共] *计|总和|汇总|平均[值数]?|均值)[:：]?$"
)
# A spreadsheet puts the group's name first, as in East Total.
_SUBTOTAL = r"(?i)(\b(sub-?)?totals?|[合总小共] *计|汇总)[:：]?$"
# Labels for the whole that the other rows are parts of, such as World.
_THE_WHOLE = rf"{_SUBTOTAL}|^(全[国省市区县]|world|all)$"
# Fewer values may add up to another by chance.
_FEWEST_SUMMED = 5
_RECENT_ROWS = 100


def refuse_labelled_total(last: Grid, levels: Container[str]) -> None:
    """Refuses a final row of totals whose label stands in a column of names.

    `last` is the file's last block of rows. `levels` are the categories known from training: a
    word such as "average" is data if it is among them, or if its column holds it more than once.
    """
    final_row = last.cells.tail(last.width)
    # Only the first cell with a letter can be a label. A later one is a remark or a grade.
    for at in final_row.str.contains(r"\p{L}").arg_true().head(1):
        word, is_label = final_row[at], final_row.slice(at, 1).str.contains(_TOTALS_LABEL)[0]
        if is_label and (last.columns([at]) == word).sum() == 1 and word not in levels:
            raise _total(line_place(int(last.lines[-1])), word)


def refuse_ragged_total(cells: Sequence[str], line: int) -> None:
    """Refuses a short row of totals, which leaves out the cells that have no sum."""
    row = pl.Series(cells, dtype=pl.String)
    # The label is one of the first two cells with a letter.
    for label in row.filter(row.str.contains(r"\p{L}")).head(2):
        if pl.Series([label]).str.contains(f"{_TOTALS_LABEL}|{_SUBTOTAL}")[0]:
            raise _total(line_place(line), label)


def _total(place: str, label: str) -> InputError:
    return InputError(
        "{place} ({label:quoted}) is a total: it sums up the rows above it and is not data. "
        "Remove that line, and any like it.",
        place=place,
        label=label,
    )


@np.errstate(all="ignore")
def refuse_subtotals(
    labels: Iterable[pl.Series],
    numbers: NDArray[np.float64],
    lines: Indices,
    place: Callable[[int], str],
) -> None:
    """Refuses rows that are labelled as subtotals, and do hold the sums of the rows above."""
    for cells in labels:
        _refuse_leading_total(cells, numbers, place(int(lines[0])))
        rows = cells.str.contains(_SUBTOTAL).arg_true().to_numpy()
        if len(rows) and _hold_sums(numbers, rows):
            raise _total(place(int(lines[rows[0]])), cells[int(rows[0])])


def _hold_sums(numbers: NDArray[np.float64], rows: NDArray[np.integer]) -> bool:
    """Returns whether each of the rows sums up its group above, or all the groups above.

    That must be so in most columns, or in the file's last, which is the target by default.
    """
    data = np.nan_to_num(numbers)
    claimed = data[rows]
    data[rows] = 0
    of_all_groups = data.cumsum(axis=0)[rows]
    of_own_group = np.diff(of_all_groups, axis=0, prepend=0)
    is_sum = np.isclose(claimed, [of_own_group, of_all_groups], atol=0).any(axis=0)
    # A column with only one value above its sum shows nothing.
    is_evidence = claimed.any(axis=0) & (np.count_nonzero(data[: rows[-1]], axis=0) > 1)
    summed = is_sum.all(axis=0) & is_evidence
    return bool(summed[-1:].any() or 2 * summed.sum() > is_evidence.sum())


def _refuse_leading_total(labels: pl.Series, numbers: NDArray[np.float64], place: str) -> None:
    """Refuses a first row that roughly sums up the others, as a nation does its provinces."""
    if not labels.head(1).str.contains(_THE_WHOLE).any() or (labels == labels[0]).sum() > 1:
        return
    parts = numbers[1:]
    # Numbers of both signs may add up to another by chance.
    is_evidence = ((parts > 0).sum(axis=0) >= _FEWEST_SUMMED) & ~(parts < 0).any(axis=0)
    if (is_evidence & np.isclose(numbers[0], np.nansum(parts, axis=0), rtol=0.05, atol=0)).any():
        raise InputError(
            "{place} ({label:quoted}) sums up the rows below it and is not data. Remove that line.",
            place=place,
            label=labels[0],
        )


@dataclass(frozen=True)
class Sums:
    """Finds a last row without a label, whose numbers are the sums of those above, or blank."""

    # For each column, the sum of all rows but the last, and the last row's value.
    above: NDArray[np.float64]
    last: NDArray[np.float64]
    # For each column, how many of the last `_RECENT_ROWS` rows of each piece hold neither 0 nor
    # a blank. It cheaply shows that there were enough values to sum.
    recent: NDArray[np.int64]
    # Where the last row is.
    place: str

    @classmethod
    @np.errstate(all="ignore")
    def of(cls, columns: Sequence[NDArray[np.float64]], place: str) -> "Sums":
        last = np.array([column[-1] for column in columns])
        recent = np.array(
            [np.count_nonzero(np.abs(column[-_RECENT_ROWS:]) > 0) for column in columns]
        )
        above = np.array([column[:-1].sum() for column in columns])
        for at in np.flatnonzero(np.isnan(above)).tolist():
            above[at] = np.nansum(columns[at][:-1])
        return cls(above, last, recent, place)

    @np.errstate(all="ignore")
    def joined(self, later: "Sums") -> "Sums":
        above = self.above + np.nan_to_num(self.last) + later.above
        return Sums(above, later.last, self.recent + later.recent, later.place)

    @property
    @np.errstate(all="ignore")
    def is_summed(self) -> NDArray[np.bool_]:
        """For each column, whether the last value is the sum of those above."""
        return np.isclose(self.last, self.above, rtol=1e-6, atol=0)

    @np.errstate(all="ignore")
    def ends_in_total(self, has_target: bool = True) -> bool:
        """Returns whether the last row is a total. The target, if there is one, comes first.

        Without a target, one column alone may sum up by chance, so more is needed.
        """
        summed = self.is_summed
        # Centred data add up to 0, which is no sign of a total.
        is_evidence = summed & (self.recent >= _FEWEST_SUMMED) & (self.last != 0)
        if has_target:
            enough = is_evidence[0]
        else:
            leaves_a_blank = (np.isnan(self.last) & (self.recent > 0)).any()
            enough = is_evidence.sum() > 1 or (is_evidence.any() and leaves_a_blank)
        return bool(enough and (summed | np.isnan(self.last)).all())

    def refuse_total(self, has_target: bool = True) -> None:
        if self.ends_in_total(has_target):
            raise InputError(
                "{place} sums up the rows above it and is not data. Remove that line.",
                place=self.place,
            )
