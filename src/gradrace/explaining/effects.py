"""A column's effect: the mean prediction when every row is given the same value in that column.

This is known as partial dependence. It is taken only at values that rows have.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from gradrace.base.arrays import Array
from gradrace.explaining.inputs import Input, Inputs
from gradrace.explaining.samples import disguised
from gradrace.explaining.stages import Coded, Stages
from gradrace.models.predictor import log_probabilities

# A curve has so many points, and that of a date more, so that its seasons show.
POINTS, _POINTS_OF_A_DATE = 25, 100
_MOST_LEVELS = 200
# A curve leaves out this share of the values at each end, where they are too thin to trust.
_TAIL = 0.01
# A stretch without rows breaks a curve, if it is wider than this share of the whole.
_WIDEST_GAP = 0.15
_SCORES_AT_ONCE = 2**20


class Effect(NamedTuple):
    """One column's effect, in JSON values, which model files store."""

    kind: str
    # Levels from the commonest down, numbers, a date's days since 1970, or a time's hours.
    values: list[Any]
    # For each value: the mean prediction, the second class's probability, or that of each class.
    predictions: list[list[float]]
    # The same for the rows as they are, and how many those were.
    average: list[float]
    rows: int
    # The places of the values that a stretch without rows comes before.
    gaps: list[int]


def effect_of(stages: Stages, inputs: Inputs, at: int, features: Any, rows: Coded) -> Effect:
    """Returns a column's effect, at values that the `features` have and averaged over `rows`."""
    column, gaps = inputs[at], list[int]()
    if column.kind == "category":
        grid = np.argsort(np.negative(column.encoding.fills), kind="stable")[:_MOST_LEVELS]
        values: list[Any] = [column.encoding.parts[level] for level in grid]
    else:
        cells = _without_blanks(column, column.values(features))
        grid = _grid(cells, _POINTS_OF_A_DATE if column.kind == "date" else POINTS)
        values, gaps = grid.tolist(), _gaps(grid, cells)
    donors, count = stages.coded(inputs.features_of({at: grid})), len(rows.sums)
    means = []
    pieces = len(grid) * count * stages.units // _SCORES_AT_ONCE + 1
    for some in np.array_split(np.arange(len(grid)), min(pieces, len(grid))):
        takers, givers = np.tile(np.arange(count), len(some)), np.repeat(some, count)
        scores = stages.swapped(column.steady_places, rows, takers, donors, givers)
        means += _predictions(stages, scores).reshape(len(some), count, -1).mean(axis=1).tolist()
    average = _predictions(stages, stages.scores(rows.sums, rows.positions)).mean(axis=0)
    # JSON cannot hold a prediction that overflowed.
    *means, average = np.nan_to_num([*means, average]).tolist()
    return Effect(column.kind, values, means, average, count, gaps)


def _predictions(stages: Stages, scores: Array) -> Array:
    """Returns the scores in the target's units, or as probabilities."""
    if not stages.model.classes:
        return np.exp(scores) if stages.model.exponential else scores
    return np.asarray(np.exp(log_probabilities(scores)[:, -stages.outputs :]))


def _without_blanks(column: Input, values: Array) -> Array:
    """Returns the values without the mean that fills blanks.

    A round mean, such as the 2 of 1, 2 and 3, is more likely a value of its own, and stays.
    """
    (fill, *_) = column.encoding.fills or [0.0]
    is_kept = (values != fill) | (fill == float(f"{fill:.6g}"))
    return values[is_kept] if is_kept.any() else values


def _grid(values: Array, points: int) -> Array:
    """Returns quantiles of the values, where a repeated one counts by the root of its count.

    So a column that is mostly 0 keeps the detail of its other values.
    """
    distinct, counts = np.unique(values, return_counts=True)
    ranks = np.sqrt(counts).cumsum()
    picked = np.searchsorted(ranks, np.linspace(_TAIL, 1 - _TAIL, points) * ranks[-1])
    if picked[-1] - picked[0] < points:
        picked = np.arange(picked[0], picked[-1] + 1)
    return np.unique(disguised(distinct[picked], values))


def _gaps(grid: Array, values: Array) -> list[int]:
    """Returns the places in the grid that a wide stretch without any value comes before."""
    seen = np.union1d(grid, values[(values > grid[0]) & (values < grid[-1])])
    ends = seen[1:][np.diff(seen) > _WIDEST_GAP * np.ptp(grid)]
    places: list[int] = np.unique(np.searchsorted(grid, ends)).tolist()
    return places
