"""How columns become features. It is learnt from training rows, and stored in a model."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from gradrace.results.errors import InputError
from gradrace.results.wording import counted
from gradrace.tables.dates import DAY
from gradrace.tables.kinds import Field, Kind
from gradrace.tables.names import class_key
from gradrace.tables.table import MOST_CELLS
from gradrace.tables.wording import listed, quoted

Floats = NDArray[np.float64]

MOST_LEVELS = 5000
BLANK_LEVEL = "(blank)"
_YEAR = 365.2425 * DAY
_FEWEST_DAYS_FOR_CYCLES = 30
_PERIODS = {"year": _YEAR, "week": 7 * DAY, "day": DAY}


@dataclass(frozen=True)
class ColumnEncoding:
    name: str
    kind: Kind
    form: str | None = None
    # A category's levels, or a date's parts.
    parts: list[str] = field(default_factory=list)
    # Each feature's mean in training, which stands in for a blank or an unseen level.
    fills: list[float] = field(default_factory=list)

    @classmethod
    def learn(
        cls, column: Field, rows: NDArray[np.bool_] | slice, weights: Floats | None
    ) -> ColumnEncoding:
        values, weights = column.values[rows], None if weights is None else weights[rows]
        filled = ~np.isnan(values)
        empty = cls(column.name, column.kind, column.form)
        if column.kind == "category":
            if len(column.levels) > MOST_LEVELS:
                raise InputError(
                    f"Column {quoted(column.name)} has {len(column.levels):,} categories; "
                    f"the limit is {MOST_LEVELS:,}. Leave it out with --drop."
                )
            totals = np.bincount(np.where(filled, values, len(column.levels)).astype(int), weights)
            names, seen = [*column.levels, BLANK_LEVEL], np.flatnonzero(totals)
            return replace(
                empty,
                parts=[names[at] for at in seen],
                fills=(totals[seen] / totals.sum()).tolist(),
            )
        values, weights = values[filled], None if weights is None else weights[filled]
        parts = _useful_parts(values) if column.kind == "date" else []
        features = [_date_part(values, part) for part in parts] or [values]
        return replace(empty, parts=parts, fills=[_mean(own, weights) for own in features])

    @property
    def features(self) -> list[str]:
        sign = "=" if self.kind == "category" else ":"
        return [f"{self.name}{sign}{part}" for part in self.parts] or [self.name]

    def write(self, column: Field, out: Floats, notes: list[str]) -> None:
        """`notes` hears of levels that training did not have."""
        values = column.values
        unknown = np.isnan(values)
        if self.kind == "category":
            known = {class_key(level): at for at, level in enumerate(self.parts)}
            levels = [*column.levels, BLANK_LEVEL]
            codes = np.where(unknown, len(column.levels), values).astype(int)
            places = np.array([known.get(class_key(level), -1) for level in levels])[codes]
            out[np.arange(len(places)), places] = 1
            if (unknown := places < 0).any():
                unseen = [levels[code] for code in np.unique(codes[unknown])]
                notes.append(
                    f"Column {quoted(self.name)} has unseen categories in "
                    f"{counted(int(unknown.sum()), 'rows')}, taken as average: {listed(unseen)}."
                )
        else:
            for at, part in enumerate(self.parts or [""]):
                out[:, at] = _date_part(values, part) if part else values
        out[unknown] = self.fills


def encode(
    encodings: Sequence[ColumnEncoding], columns: Sequence[Field], notes: list[str]
) -> Floats:
    ends, rows = np.cumsum([0, *(len(own.fills) for own in encodings)]), len(columns[0].values)
    if rows * int(ends[-1]) > MOST_CELLS:
        widest = max(encodings, key=lambda own: len(own.fills))
        raise InputError(
            f"Encoded, the table passes the limit of {MOST_CELLS:,} values. Leave out "
            f"{quoted(widest.name)} with --drop, or use fewer rows."
        )
    features = np.zeros((rows, ends[-1]))
    for own, column, first, end in zip(encodings, columns, ends, ends[1:], strict=False):
        own.write(column, features[:, first:end], notes)
    return features


@np.errstate(all="ignore")
def _mean(values: Floats, weights: Floats | None) -> float:
    """From the first value, so that a constant column gets exactly its constant."""
    return (
        float(values[0] + np.average(values - values[0], weights=weights)) if len(values) else 0.0
    )


def _useful_parts(seconds: Floats) -> list[str]:
    """The trend, and each cycle that enough rows go round."""
    if not len(seconds):
        return ["days"]
    span, has_clock = np.ptp(seconds), np.ptp(seconds % DAY) > 0
    cycles = ["day"] if has_clock else []
    if len(np.unique(seconds // DAY)) >= _FEWEST_DAYS_FOR_CYCLES:
        cycles += [name for name in ("week", "year") if span >= 0.9 * _PERIODS[name]]
    waves = [f"{cycle} {wave}" for cycle in cycles for wave in ("sin", "cos")]
    return waves if has_clock and span < DAY else ["days", *waves]


def _date_part(seconds: Floats, part: str) -> Floats:
    if part == "days":
        return seconds / DAY
    cycle, wave = part.split()
    # Weeks go by whole days, and the remainder comes first so that equal days give equal values.
    phase = (
        (seconds // DAY * DAY if cycle == "week" else seconds) % _PERIODS[cycle] / _PERIODS[cycle]
    )
    return np.asarray({"sin": np.sin, "cos": np.cos}[wave](math.tau * phase))
