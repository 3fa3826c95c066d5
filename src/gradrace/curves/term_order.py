"""Puts terms that can swap, such as two decays or two peaks, in the same order in every group.

Otherwise one name would stand for the fast rate in some groups, and for the slow one in others.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from gradrace.base.arrays import Array
from gradrace.curves.grouped import GroupedCurve
from gradrace.curves.least_squares import Curve, Sample
from gradrace.curves.levenberg_marquardt import descend
from gradrace.curves.search import MANY_STEPS, TIGHT, is_same
from gradrace.curves.sharing import alone, groups_of
from gradrace.curves.twins import swaps_of


@np.errstate(all="ignore")
def in_one_order(curve: Curve, groups: Sequence[Sample], points: Array, start: Array) -> Array:
    """Returns each group's fit with its terms in the first one's order, unless `start` sets it."""
    points, first = points.copy(), points[0]
    rules = []
    for order in swaps_of(curve):
        twin = _swapped(curve, groups[0], first, order)
        if twin is not None and not _moves_a_start(first, twin, start):
            rules.append((order, _most_telling(curve, groups[0], first, order)))
    for rows, point in zip(groups[1:], points[1:], strict=True):
        # Three or more terms take several passes to sort.
        for order, place in rules * len(rules):
            if (point[place] < point[order[place]]) != (first[place] < first[order[place]]):
                twin = _swapped(curve, rows, point, order)
                point[:] = point if twin is None else twin
    return points


def blocks_in_one_order(curve: GroupedCurve, rows: Sample, point: Array, start: Array) -> Array:
    """Returns a shared fit with the terms in the same order at every level."""
    members = groups_of(curve, rows)
    filled = [block for block, places in enumerate(members) if len(places)]
    held, held_rows = alone(curve, rows, point)
    points = point[curve.places(rows.columns[:, [members[block][0] for block in filled]]).T]
    groups = [held_rows.picked(members[block]) for block in filled]
    base_start = np.fmax.reduceat(start, curve.equation.firsts)
    points = in_one_order(held, groups, points.clip(*held.box), base_start)
    ordered = point.copy()
    ordered[curve.own[filled]] = points[:, curve.is_own]
    # A level may have bounds of its own.
    return ordered if (ordered == ordered.clip(*curve.box)).all() else point


def _swapped(curve: Curve, rows: Sample, point: Array, order: Array) -> Array | None:
    """Returns the fit with the swapped values, if the other parameters make it just as good."""
    starts = np.array([point, point[order]])
    if (starts != starts.clip(*curve.box)).any():
        return None
    ends = descend(curve, rows, starts, MANY_STEPS, TIGHT, frozen=order != np.arange(curve.size))
    return ends.points[1] if is_same(ends.misfits, ends.misfits[0], rows)[1] else None


def _moves_a_start(point: Array, twin: Array, start: Array) -> bool:
    """Returns whether the swap changes a parameter that the user gave a start for."""
    is_given = ~np.isnan(start)
    return not np.allclose(twin[is_given], point[is_given], rtol=1e-3, atol=0)


def _most_telling(curve: Curve, rows: Sample, point: Array, order: Array) -> int:
    """Returns the parameter that best tells the swapped terms apart, such as a peak's centre."""
    effects = np.linalg.norm(np.nan_to_num(curve.slopes_at(point, rows.columns)), axis=1)
    return int(np.argmax(np.abs(point - point[order]) * np.minimum(effects, effects[order])))
