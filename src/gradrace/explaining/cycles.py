"""A date's cycles, each of which has an effect of its own beside the trend."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from gradrace.base.arrays import Array
from gradrace.explaining.inputs import Input, Inputs
from gradrace.tables.columns.dates import DAY
from gradrace.tables.columns.encoding import PERIODS, date_part

# For each unit, the period that it counts through.
_PERIOD_OF = {"weekday": "week", "hour": "day", "month": "year"}
# Day 0 was a Thursday, which came so many days after a Monday.
_DAYS_AFTER_MONDAY = 3


class Cycle(NamedTuple):
    """The weekday, the hour or the month of a column of dates."""

    column: Input
    unit: str

    @property
    def name(self) -> str:
        return f"{self.column.name}:{self.unit}"

    @property
    def places(self) -> Array:
        """The places of its features."""
        return self.column.places[np.isin(self.column.encoding.parts, self._parts)]

    def steps(self, days: Array) -> tuple[Array, Array]:
        """Returns the steps that the dates fall in, and the features of a middling date in each."""
        seconds = (days * DAY).round()
        steps = self._steps_of(seconds)
        order = np.lexsort((seconds % PERIODS[_PERIOD_OF[self.unit]], steps))
        distinct, firsts, counts = np.unique(steps[order], return_index=True, return_counts=True)
        middling = seconds[order[firsts + counts // 2]]
        return distinct, np.column_stack([date_part(middling, part) for part in self._parts])

    @property
    def _parts(self) -> list[str]:
        period = _PERIOD_OF[self.unit]
        return [part for part in self.column.encoding.parts if part.split()[0] == period]

    def _steps_of(self, seconds: Array) -> Array:
        """Returns hours from 0, weekdays from 1 for Monday, or months from 1 for January."""
        moments = seconds.astype(np.int64).astype("datetime64[s]")
        if self.unit == "hour":
            return moments.astype("datetime64[h]").astype(np.int64) % 24
        if self.unit == "weekday":
            return (moments.astype("datetime64[D]").astype(np.int64) + _DAYS_AFTER_MONDAY) % 7 + 1
        return moments.astype("datetime64[M]").astype(np.int64) % 12 + 1


def cycles_of(column: Input, inputs: Inputs) -> list[Cycle]:
    """Returns the cycles that a column has features for, unless another column has their name."""
    cycles = [Cycle(column, unit) for unit in _PERIOD_OF] if column.kind == "date" else []
    return [cycle for cycle in cycles if len(cycle.places) and cycle.name not in inputs.names]
