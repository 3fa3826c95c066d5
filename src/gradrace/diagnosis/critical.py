"""A formula's critical points in the region that the runs visited."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gradrace.base.arrays import Array
from gradrace.diagnosis.proofs import Kind
from gradrace.diagnosis.survey import MOST_VARIABLES, Survey
from gradrace.diagnosis.verdict import Minimum
from gradrace.problems.function import Function
from gradrace.racing.records import Record

MOST_LISTED = 400
_SEEDS_FOR_A_BATCH_PLACE = 6
_FARTHEST = 20
_NAMES = {Kind.MINIMUM: "minimum", Kind.MAXIMUM: "maximum", Kind.SADDLE: "saddle"}


def visited_points(function: Function, runs: Sequence[Record]) -> Array:
    """The start and the paths, without their wild excursions."""
    paths = [run.position[:, None] if run.path is None else run.path for run in runs]
    points = np.column_stack([function.start, *paths])
    away = np.abs(points - function.start[:, None]).max(axis=0)
    return points[:, away <= _FARTHEST * function.reach]


def critical_points(
    survey: Survey, visited: Array, minima: Sequence[Minimum]
) -> list[dict[str, Any]]:
    """Checked points that Newton's method finds from many seeds, lowest first; maybe not all."""
    function, size = survey.function, len(visited)
    if size > MOST_VARIABLES:
        return []
    known = np.column_stack([visited, *(minimum.at for minimum in minima)])
    low, high = known.min(axis=1, keepdims=True), known.max(axis=1, keepdims=True)
    margin = (high - low) / 4 + function.reach
    low, high = low - margin, high + margin
    rng = np.random.default_rng(0)
    count = _SEEDS_FOR_A_BATCH_PLACE * survey.batch if size <= 3 else survey.batch // 4
    ends = visited[:, rng.integers(visited.shape[1], size=count // 4)]
    seeds = np.column_stack([function.start, ends, rng.uniform(low, high, (size, count))])
    found = survey.settle(seeds, np.broadcast_to(10 * (high - low), seeds.shape))
    found = np.column_stack([*(minimum.at for minimum in minima), found])
    found = _distinct(survey, found[:, ((found >= low) & (found <= high)).all(axis=0)])
    if not found.size:
        return []
    kinds, values = survey.classify(found)[0], function.evaluate(found)
    points, flat_levels = [], set()
    for at in np.argsort(values, kind="stable"):
        if kinds[at] in (Kind.FLOOR, Kind.DEGENERATE, Kind.SHELF):
            # One point stands for a whole flat valley or ridge.
            span = np.ptp(values) + (function.ceiling - function.start_loss or 1.0)
            level = round((values[at] - function.start_loss) / span, 7)
            if level in flat_levels:
                continue
            flat_levels.add(level)
        if kinds[at] != Kind.UNKNOWN:
            at_point, kind = survey.tidy(found[:, at]).tolist(), _NAMES.get(kinds[at], "degenerate")
            points.append({"at": at_point, "value": float(values[at]), "kind": kind})
    return points


def _distinct(survey: Survey, points: Array) -> Array:
    kept: list[Array] = []
    while points.size and len(kept) < MOST_LISTED:
        kept.append(points[:, 0])
        same = (np.abs(points - points[:, :1]) <= survey.tolerances(points[:, :1])).all(axis=0)
        points = points[:, ~same]
    return np.array(kept).T
