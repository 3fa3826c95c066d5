"""What is marked on a map besides the paths: the minima in view, and climbs that are not real."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from gradrace.base.arrays import Array
from gradrace.diagnosis.proofs import Kind
from gradrace.diagnosis.survey import Survey
from gradrace.report.chart import CONTOURS

# In units of `Survey.batch`, which is smaller for a long formula.
_MOST_BATCHES = 4


@np.errstate(all="ignore")
def minima_in_view(survey: Survey, grid: Array, heights: Array, known: Array) -> Array:
    """The checked minima below the dips of a grid, without those that are `known`, as columns.

    `heights` is a line or a square of values, and `grid` has a column for each of them.
    """
    heights = np.where(np.isnan(heights), np.inf, heights)
    around = sliding_window_view(np.pad(heights, 1, "edge"), (3,) * heights.ndim)
    around = around.reshape(*heights.shape, -1)
    is_dip = (heights == around.min(axis=-1)) & (heights < around.max(axis=-1))
    lowest = np.argsort(heights[is_dip])[: _MOST_BATCHES * survey.batch]
    dips, found = grid[:, is_dip.ravel()][:, lowest], known
    cell = np.ptp(grid, axis=1, keepdims=True) / len(heights)
    for way in survey.ways_down(dips) if dips.size else ():
        is_new = (np.abs(found - way.goal[:, None]) > cell).any(axis=0).all()
        if way.kind == Kind.MINIMUM and is_new:
            found = np.column_stack([found, way.goal])
    return found[:, known.shape[1] :]


def false_climb(heights: Array, losses: Array) -> int | None:
    """Where a path is furthest above earlier ground although its loss has not risen since.

    None if that is nowhere as much as the space between two contours.
    """
    rises = heights[:, None] - heights[None, :]
    has_not_risen = np.tril(losses[:, None] <= losses[None, :])
    climbs = np.where(has_not_risen & np.isfinite(rises), rises, 0).max(axis=1)
    return int(climbs.argmax()) if climbs.max() > 1 / CONTOURS else None
