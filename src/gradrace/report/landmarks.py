"""Finds what a map marks besides the paths: critical points, and climbs that are not real."""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from gradrace.base.arrays import Array
from gradrace.diagnosis.outcome import Outcome
from gradrace.diagnosis.proofs import Kind
from gradrace.diagnosis.survey import Survey
from gradrace.report.chart import CONTOURS
from gradrace.report.drawn_race import Paths

# In units of `Survey.batch`, which is smaller for a long formula.
_MOST_BATCHES = 4


class Landmarks(NamedTuple):
    """Critical points, as the columns of `points`, with the kind and the loss of each."""

    points: Array
    kinds: list[str]
    losses: list[float]

    def are(self, kind: str) -> Array:
        """Returns whether each is of this kind."""
        return np.array([each == kind for each in self.kinds], bool)

    def with_minima(self, points: Array, losses: Array) -> "Landmarks":
        """Returns these landmarks and some further minima."""
        kinds = self.kinds + ["minimum"] * len(losses)
        return Landmarks(np.column_stack([self.points, points]), kinds, [*self.losses, *losses])


def known_landmarks(outcome: Outcome, paths: Paths) -> Landmarks:
    """Returns the critical points that the race has found.

    With more than two variables they would lie off the map's plane and mislead, so only the
    minimum that the plane passes through is given.
    """
    size, best = len(paths.problem.start), paths.runs[0]
    # These minima are only marked on a plane, where their loss is not needed.
    if (optimum := outcome.diagnosis.optimum_at()) is not None:
        return Landmarks(optimum[:, None], ["minimum"], [0.0])
    if size > 2 and not best.diverged and outcome.diagnosis.verdict(best).name == "minimum":
        return Landmarks(best.position[:, None], ["minimum"], [0.0])
    found = outcome.facts.get("critical_points", []) if size <= 2 else []
    return Landmarks(
        np.reshape([point["at"] for point in found], (-1, size)).T,
        [point["kind"] for point in found],
        [point["value"] for point in found],
    )


@np.errstate(all="ignore")
def minima_in_view(survey: Survey, grid: Array, heights: Array, known: Array) -> Array:
    """Returns the checked minima below a grid's dips, as columns, without those that are `known`.

    `heights` is a line or a square of values, and `grid` has a column for each of them.
    """
    heights = np.where(np.isnan(heights), np.inf, heights)
    around = sliding_window_view(np.pad(heights, 1, "edge"), (3,) * heights.ndim)
    around = around.reshape(*heights.shape, -1)
    is_dip = (heights == around.min(axis=-1)) & (heights < around.max(axis=-1))
    lowest = np.argsort(heights[is_dip])[: _MOST_BATCHES * survey.batch]
    dips, found = grid[:, is_dip.ravel()][:, lowest], known
    cell = np.ptp(grid, axis=1, keepdims=True) / len(heights)
    for descent in survey.ways_down(dips) if dips.size else ():
        is_new = (np.abs(found - descent.goal[:, None]) > cell).any(axis=0).all()
        if descent.kind == Kind.MINIMUM and is_new:
            found = np.column_stack([found, descent.goal])
    return found[:, known.shape[1] :]


def false_climb(heights: Array, losses: Array) -> int | None:
    """Returns the index at which a path seems to have climbed most, although its loss has not.

    `heights` are those of the map below the path. The result is None if no such climb is as
    high as the space between two contours.
    """
    rises = heights[:, None] - heights[None, :]
    has_not_risen = np.tril(losses[:, None] <= losses[None, :])
    climbs = np.where(has_not_risen & np.isfinite(rises), rises, 0).max(axis=1)
    return int(climbs.argmax()) if climbs.max() > 1 / CONTOURS else None
