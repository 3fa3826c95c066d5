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
from gradrace.base.wording import quoted
from gradrace.tables.columns.dates import DAY
from gradrace.tables.columns.encoding import PERIODS, ColumnEncoding, Floats, date_part
from gradrace.tables.columns.kinds import Field
from gradrace.tables.columns.levels import BLANK_LEVEL, POOLED_LEVEL, usual_spellings

MOST_LEVELS = 2_000_000
_FEWEST_DAYS_FOR_CYCLES = 30
# Among more terms, those of one row alone are left out.
_MOST_SINGLE_TERMS = 50_000
_DATE_PARTS = [
    "days",
    "hours",
    *(f"{cycle} {wave}" for cycle in ("day", "week", "year") for wave in ("sin", "cos")),
]


@dataclass
class Tally(ABC):
    # Without its parts and fills.
    column: ColumnEncoding
    blanks: int

    @staticmethod
    def of(column: Field, rows: NDArray[np.bool_] | slice, weights: Floats | None) -> Tally:
        values, weights = column.values[rows], None if weights is None else weights[rows]
        blank = np.isnan(values)
        shared = ColumnEncoding.like(column), int(blank.sum())
        if bag := column.bag:
            counts = bag.counts[values.astype(int)]
            each = None if weights is None else np.repeat(weights, np.diff(counts.indptr))
            totals = np.asarray(np.bincount(counts.indices, each), np.float64)
            weight = float(len(values) if weights is None else weights.sum())
            used = np.flatnonzero(totals)
            return _Words(*shared, used, totals[used], weight, len(values), bag.weighted, bag.names)
        if column.kind == "category":
            codes = np.where(blank, len(column.levels), values).astype(int)
            names = (*column.levels, BLANK_LEVEL)
            pairs = (
                zip(names, np.bincount(codes, row_weights).tolist(), strict=False)
                for row_weights in (weights, None)
            )
            return Levels(
                *shared, *(Counter({name: n for name, n in totals if n}) for totals in pairs)
            )
        if blank.any():
            values, weights = values[~blank], None if weights is None else weights[~blank]
        weight = float(len(values) if weights is None else weights.sum())
        if column.kind == "number":
            return _Means(*shared, weight, np.array([_mean(values, weights)]))
        means = np.array([_mean(date_part(values, part), weights) for part in _DATE_PARTS])
        ends = np.array(
            [
                [times.min(initial=np.inf), -times.max(initial=-np.inf)]
                for times in (values, values % DAY)
            ]
        )
        return _Dates(
            *shared, weight, means, ends, np.unique(values // DAY)[:_FEWEST_DAYS_FOR_CYCLES]
        )

    def add(self, later: Self) -> None:
        self.blanks += later.blanks

    @abstractmethod
    def encoding(self) -> ColumnEncoding: ...


@dataclass
class _Means(Tally):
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
    # The lowest value and minus the highest: of the moments, and of their times of day.
    ends: Floats
    days: Floats

    def add(self, later: Self) -> None:
        super().add(later)
        self.ends = np.minimum(self.ends, later.ends)
        self.days = np.union1d(self.days, later.days)[:_FEWEST_DAYS_FOR_CYCLES]

    def encoding(self) -> ColumnEncoding:
        """The trend, and each cycle that enough rows go round."""
        span, clock = -self.ends.sum(axis=1)
        cycles = ["day"] if clock > 0 else []
        if len(self.days) >= _FEWEST_DAYS_FOR_CYCLES:
            cycles += [name for name in ("week", "year") if span >= 0.9 * PERIODS[name]]
        waves = [part for part in _DATE_PARTS if part.split()[0] in cycles]
        undated = self.ends[0, 0] >= 0 and -self.ends[0, 1] <= DAY
        parts = (
            ["hours"] * bool(undated) + waves
            if clock > 0 and (undated or span < DAY)
            else ["days", *waves]
        )
        return replace(
            self.column,
            parts=parts,
            fills=[float(self.means[_DATE_PARTS.index(part)]) for part in parts],
        )


@dataclass
class Levels(Tally):
    # Each spelling's weight, and its rows.
    totals: Counter[str]
    counts: Counter[str]

    def add(self, later: Self) -> None:
        super().add(later)
        self.totals.update(later.totals)
        self.counts.update(later.counts)
        self._check()

    def join_spellings(self) -> tuple[str, ...]:
        """As in a column that is read whole. Gives those that were joined to another."""
        self._merge(usual := usual_spellings(self.counts))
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
                f"Column {quoted(self.column.name)} has more than {MOST_LEVELS:,} categories, "
                "the limit. Leave it out with --drop, or hash it with --text."
            )


@dataclass
class _Words(Tally):
    # The buckets in use, and the weight of the rows that have each.
    used: NDArray[np.int64]
    totals: Floats
    weight: float
    rows: int
    weighted: bool
    names: dict[int, str]

    def add(self, later: Self) -> None:
        self.used, places = np.unique(np.append(self.used, later.used), return_inverse=True)
        self.totals = np.asarray(np.bincount(places, np.append(self.totals, later.totals)), float)
        self.weight, self.rows = self.weight + later.weight, self.rows + later.rows
        self.names = later.names | self.names

    def encoding(self) -> ColumnEncoding:
        if not len(used := self.used):
            raise InputError(f"Column {quoted(self.column.name)} has no words. Take it off --text.")
        totals, rarities = self.totals, []
        if self.weighted:
            if (
                len(used) > _MOST_SINGLE_TERMS
                and (kept := totals > 1.5 * self.weight / self.rows).any()
            ):
                used, totals = used[kept], totals[kept]
            rarities = (1 + np.log((1 + self.weight) / (1 + totals))).round(4).tolist()
        names = [self.names.get(bucket) or f"#{bucket}" for bucket in used.tolist()]
        return replace(self.column, parts=names, buckets=used.tolist(), fills=rarities)


@np.errstate(all="ignore")
def _mean(values: Floats, weights: Floats | None) -> float:
    """From the first value, so that a constant column gets exactly its constant."""
    return (
        float(values[0] + np.average(values - values[0], weights=weights)) if len(values) else 0.0
    )
