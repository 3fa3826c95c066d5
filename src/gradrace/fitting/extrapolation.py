"""How far beyond its training rows a linear model is trusted under `--model best`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from gradrace.base.arrays import Array
from gradrace.fitting.solving import Solved
from gradrace.fitting.splits import Split
from gradrace.models.predictor import Predictor
from gradrace.rows.rows import Rows
from gradrace.rows.scaling import outer_limits

if TYPE_CHECKING:
    from gradrace.tables.columns.encoding import ColumnEncoding

# A limit lies half the range beyond the last value, or up to so many times as far: beyond a long
# tail, where new rows will go further still, and ahead in time.
_FURTHEST_IN_A_TAIL, _AHEAD_IN_TIME = 10.0, 20.0
# A feature tells the time if its correlation with the order of the rows is at least this.
_TELLS_TIME = 0.95
_SAMPLE_ROWS = 1000
# A trend counts if it moves the scores by this share of what the weightiest feature does.
_NOTABLE_TREND = 0.2


def with_limits(
    solved: Solved, columns: Sequence[ColumnEncoding], split: Split, is_alone: bool = False
) -> Predictor:
    """Returns the linear model with limits, so that a wild value gives no wild prediction.

    One that `is_alone`, since no network could improve on it, is trusted further along a tail.
    """
    rows = solved.problem.training
    sides = np.abs(rows.extremes - rows.moments.means)
    with np.errstate(all="ignore"):
        stretch = np.nan_to_num(sides / sides[::-1], nan=1.0).clip(1, _FURTHEST_IN_A_TAIL)
    stretch **= 1 + is_alone
    stretch[:, _times(rows, columns, split)] = _AHEAD_IN_TIME
    limits = outer_limits(rows.extremes, stretch)
    if rows.counts_words is not None:
        # A term's weight in a text is never wild, however small it was in training.
        limits[:, rows.counts_words] = [[-np.inf], [np.inf]]
    return replace(solved.model, limits=limits)


def has_trend(solved: Solved, columns: Sequence[ColumnEncoding]) -> bool:
    """Returns whether the linear model finds that the target moves with a date."""
    rows = solved.problem.training
    sizes = np.abs(solved.model.slopes).max(axis=0) * rows.moments.spreads
    return bool((sizes[_times(rows, columns, "rows")] > _NOTABLE_TREND * sizes.max()).any())


def _times(rows: Rows, columns: Sequence[ColumnEncoding], split: Split) -> Array:
    """Flags the days of each date and, with --time, any feature that keeps step with it."""
    flags, first = np.zeros(rows.columns, bool), 0
    for column in columns:
        flags[first] = column.kind == "date" and column.parts[0] == "days"
        first += column.width
    if split != "time":
        return flags
    chunk, moments = rows.first, rows.moments
    picked = chunk.spread_out(_SAMPLE_ROWS)
    order = chunk.split_keys[picked] - chunk.split_keys[picked].mean()
    covariances = order @ chunk.features[chunk.used(picked)] / len(order)
    return np.asarray(flags | (np.abs(covariances) > _TELLS_TIME * order.std() * moments.spreads))
