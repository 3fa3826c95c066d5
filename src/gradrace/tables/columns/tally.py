"""What a column's encoding is learnt from. Tallies of pieces join into that of the whole."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from gradrace.base.errors import InputError
from gradrace.tables.columns.dates import DAY, are_times_of_day
from gradrace.tables.columns.encoding import PERIODS, ColumnEncoding, Floats, date_part
from gradrace.tables.columns.kinds import Field
from gradrace.tables.columns.levels import BLANK_LEVEL, POOLED_LEVEL, usual_spellings
from gradrace.tables.columns.terms import Bag

MOST_LEVELS = 2_000_000
_FEWEST_DAYS_FOR_CYCLES = 30
# A text with more terms than this leaves out those that occur in only one row.
_MOST_SINGLE_TERMS = 50_000
_DATE_PARTS = [
    "days",
    "hours",
    *(f"{cycle} {wave}" for cycle in ("day", "week", "year") for wave in ("sin", "cos")),
]


@dataclass
class Tally(ABC):
    """The sums and counts over some rows of a column from which its encoding follows."""

    # The column's encoding, as yet without its parts and fills.
    column: ColumnEncoding
    blanks: int

    @staticmethod
    def of(column: Field, rows: NDArray[np.bool_] | slice, weights: Floats | None) -> Tally:
        """Returns the tally of these rows that suits the column's kind."""
        values, weights = column.values[rows], None if weights is None else weights[rows]
        blank = np.isnan(values)
        like, blanks = ColumnEncoding.like(column), int(blank.sum())
        if column.bag:
            return _tally_words(like, column.bag, values, weights)
        if column.kind == "category":
            codes = np.where(blank, len(column.levels), values).astype(int)
            names = (*column.levels, BLANK_LEVEL)
            totals, counts = _by_level(names, codes, weights), _by_level(names, codes, None)
            return Levels(like, blanks, totals, counts)
        if blanks:
            values, weights = values[~blank], None if weights is None else weights[~blank]
        if column.kind == "date":
            return _tally_dates(like, blanks, values, weights)
        return _Means(like, blanks, _total(values, weights), np.array([_mean(values, weights)]))

    def add(self, later: Self) -> None:
        """Adds the tally of later rows to this one."""
        self.blanks += later.blanks

    @abstractmethod
    def encoding(self) -> ColumnEncoding: ...


@dataclass
class _Means(Tally):
    """The tally of a column of numbers: its features' means, and the weight behind them."""

    weight: float
    means: Floats

    @np.errstate(all="ignore")
    def add(self, later: Self) -> None:
        super().add(later)
        if later.weight:
            self.weight += later.weight
            self.means = self.means + (later.means - self.means) * (later.weight / self.weight)

    def encoding(self) -> ColumnEncoding:
        return replace(self.column, fills=self.means.tolist())


@dataclass
class _Dates(_Means):
    """The tally of a column of dates."""

    # Each is a pair in seconds: the extreme date, and the extreme time of day.
    lowest: Floats
    highest: Floats
    # The earliest distinct days, kept only to tell whether there are enough for cycles.
    days: Floats

    def add(self, later: Self) -> None:
        super().add(later)
        self.lowest = np.minimum(self.lowest, later.lowest)
        self.highest = np.maximum(self.highest, later.highest)
        self.days = np.union1d(self.days, later.days)[:_FEWEST_DAYS_FOR_CYCLES]

    def encoding(self) -> ColumnEncoding:
        """Returns an encoding with the trend, and with each cycle that the rows go round."""
        span, span_of_clock = self.highest - self.lowest
        has_times = span_of_clock > 0
        cycles = ["day"] if has_times else []
        if len(self.days) >= _FEWEST_DAYS_FOR_CYCLES:
            cycles += [name for name in ("week", "year") if span >= 0.9 * PERIODS[name]]
        parts = [part for part in _DATE_PARTS if part.split()[0] in cycles]
        if has_times and are_times_of_day(self.lowest[0], self.highest[0]):
            parts.insert(0, "hours")
        elif not has_times or span >= DAY:
            parts.insert(0, "days")
        fills = [float(self.means[_DATE_PARTS.index(part)]) for part in parts]
        return replace(self.column, parts=parts, fills=fills)


@dataclass
class Levels(Tally):
    """The tally of a column of categories."""

    # Each spelling's weight, and its rows.
    totals: Counter[str]
    counts: Counter[str]

    def add(self, later: Self) -> None:
        super().add(later)
        self.totals.update(later.totals)
        self.counts.update(later.counts)
        self._check()

    def join_spellings(self) -> tuple[str, ...]:
        """Joins stray spellings to the usual one, as `as_categories` does, and returns them."""
        usual = usual_spellings(self.counts)
        self._merge(usual)
        return tuple(sorted(usual.keys() - self.totals.keys()))

    def pool(self, levels: Sequence[str]) -> None:
        """Keeps these levels and the blank, and pools the others."""
        kept = {level: level for level in (*levels, *{BLANK_LEVEL} & self.counts.keys())}
        self._merge(kept | {name: POOLED_LEVEL for name in self.counts if name not in kept})

    def _merge(self, new_names: Mapping[str, str]) -> None:
        totals, counts = Counter[str](), Counter[str]()
        for spelling, level in new_names.items():
            totals[level] += self.totals[spelling]
            counts[level] += self.counts[spelling]
        self.totals, self.counts = totals, counts

    def encoding(self) -> ColumnEncoding:
        self._check()
        totals = np.array(list(self.totals.values()))
        return replace(self.column, parts=list(self.totals), fills=(totals / totals.sum()).tolist())

    def _check(self) -> None:
        if len(self.totals) > MOST_LEVELS:
            raise InputError(
                "Column {column:quoted} has more than {limit:,} categories, the limit. Leave it "
                "out with --drop, or hash it with --text.",
                column=self.column.name,
                limit=MOST_LEVELS,
            )


@dataclass
class _Words(Tally):
    """The tally of a column of text."""

    # The buckets in use, and the weight of the rows that have each.
    used: NDArray[np.int64]
    totals: Floats
    # The total weight of all rows, and their number.
    weight: float
    rows: int
    # Whether terms are weighted by TF-IDF. This is not about the rows' weights.
    uses_tf_idf: bool
    # A term that falls into each bucket, where one is known.
    names: dict[int, str]

    def add(self, later: Self) -> None:
        self.used, places = np.unique(np.append(self.used, later.used), return_inverse=True)
        self.totals = np.asarray(np.bincount(places, np.append(self.totals, later.totals)), float)
        self.weight, self.rows = self.weight + later.weight, self.rows + later.rows
        self.names = later.names | self.names

    def encoding(self) -> ColumnEncoding:
        used, totals, rarities = self.used, self.totals, []
        if not len(used):
            raise InputError(
                "Column {column:quoted} has no words. Take it off --text.", column=self.column.name
            )
        if self.uses_tf_idf:
            # A term in several rows has more weight than one and a half average rows.
            in_several_rows = totals > 1.5 * self.weight / self.rows
            if len(used) > _MOST_SINGLE_TERMS and in_several_rows.any():
                used, totals = used[in_several_rows], totals[in_several_rows]
            rarities = (1 + np.log((1 + self.weight) / (1 + totals))).round(4).tolist()
        names = [self.names.get(bucket) or f"#{bucket}" for bucket in used.tolist()]
        return replace(self.column, parts=names, buckets=used.tolist(), fills=rarities)


def _tally_words(like: ColumnEncoding, bag: Bag, rows: Floats, weights: Floats | None) -> _Words:
    """Returns the tally of texts. A text column's values, `rows`, are places in its bag."""
    counts = bag.counts[rows.astype(int)]
    term_weights = None if weights is None else np.repeat(weights, np.diff(counts.indptr))
    totals = np.asarray(np.bincount(counts.indices, term_weights), np.float64)
    used = np.flatnonzero(totals != 0)
    weight = _total(rows, weights)
    return _Words(like, 0, used, totals[used], weight, len(rows), bag.weighted, bag.names)


def _tally_dates(
    like: ColumnEncoding, blanks: int, seconds: Floats, weights: Floats | None
) -> _Dates:
    dates_and_times = seconds, seconds % DAY
    return _Dates(
        like,
        blanks,
        weight=_total(seconds, weights),
        means=np.array([_mean(date_part(seconds, part), weights) for part in _DATE_PARTS]),
        lowest=np.array([each.min(initial=np.inf) for each in dates_and_times]),
        highest=np.array([each.max(initial=-np.inf) for each in dates_and_times]),
        days=np.unique(seconds // DAY)[:_FEWEST_DAYS_FOR_CYCLES],
    )


def _by_level(
    names: Sequence[str], codes: NDArray[np.int64], weights: Floats | None
) -> Counter[str]:
    """Returns the total weight of each level that has any."""
    totals = zip(names, np.bincount(codes, weights).tolist(), strict=False)
    return Counter({name: total for name, total in totals if total})


def _total(values: Floats, weights: Floats | None) -> float:
    return float(len(values) if weights is None else weights.sum())


@np.errstate(all="ignore")
def _mean(values: Floats, weights: Floats | None) -> float:
    """Returns the mean, measured from the first value so that a constant column gets it exactly."""
    if not len(values):
        return 0.0
    return float(values[0] + np.average(values - values[0], weights=weights))
