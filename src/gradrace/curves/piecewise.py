"""Finds and checks the breakpoints of a piecewise formula, which no descent can do alone.

The residual sum is smooth only while no row changes its piece. It has a kink or a step at every
row, and at a jump no slope at all. So each breakpoint is tried in the gaps between the rows, and
the best fits are finished with each breakpoint bounded to its gap.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial, reduce
from itertools import combinations, cycle, islice
from math import isqrt

import numpy as np

from gradrace.base.arrays import Array
from gradrace.curves.checks import Inspection, Jump, first_look, inspect
from gradrace.curves.least_squares import Curve, Sample, with_box
from gradrace.curves.levenberg_marquardt import CurveFits, descend, finished
from gradrace.curves.search import JUDGING_ROWS, distinct
from gradrace.curves.thresholds import Thresholds

# A scan tries as many gaps as make so many rows in all, but no fewer than the second number.
_ROWS_IN_A_SCAN, _FEWEST_GAPS = 400_000, 6
# Pairs of gaps are screened on so many rows in all, and so many of them are then followed.
_ROWS_FOR_PAIRS, _PAIRS_FOLLOWED = 4_000_000, 24
# A scan always tries so many gaps on each side of the breakpoint.
_NEIGHBOURS = 3
# The most steps from each gap, and their tolerance.
_STEPS, _TOLERANCE = 8, 1e-8
# So many of a scan's best fits are finished.
_FINALISTS = 3
# The most scans along each direction, and the most rows that finishing a fit may cross.
_MOST_SCANS, _MOST_CROSSINGS = 8, 50
# The confidence level of the interval for a jump's place.
_LEVEL = 0.95
# A fit is better if it lowers the misfit by this share, and by more than rounding.
_LEAST_GAIN, _ROUNDING = 1e-10, 1e-13
# A smaller share of a distance moves a row from one side of its crossing to the other.
_JUST_ACROSS = 1e-9


def allowed_rise(misfit: float, freedom: float) -> float:
    """Returns how far the residual sum may rise above the best for a jump's place to be plausible.

    To each side of the true place, the residual sum is a random walk. For a faint jump, its deepest
    dip in variances is χ² with 2 degrees of freedom, and for a clear jump it is less. The sides
    are independent, so each takes the root of the level. Since the variance is estimated, F stands
    in for χ². On many rows the rise comes to 7.35 variances.
    """
    return float(misfit * ((1 - _LEVEL**0.5) ** (-2 / max(freedom, 1)) - 1))


class Piecewise:
    """A curve with breakpoints, on some rows."""

    def __init__(self, curve: Curve, thresholds: Thresholds, rows: Sample) -> None:
        self._curve, self._thresholds, self._rows = curve, thresholds, rows

    def best_from(self, point: Array) -> CurveFits:
        """Returns the best fit that moving the breakpoints across the rows leads to."""
        scans = [partial(self._scan, direction=each) for each in self._thresholds.directions]
        if len(scans) > 1 and len(self._rows) <= JUDGING_ROWS:
            scans.append(partial(self._scan_pairs))
        best, fruitless = self.settled(point), 0
        for scan in islice(cycle(scans), _MOST_SCANS * len(scans)):
            ends = distinct(scan(best.points[0]), self._rows, _FINALISTS)
            found = reduce(CurveFits.joined, map(self.settled, ends.points), best).best(1)
            fruitless += 1
            if self._is_better(found, best):
                best, fruitless = found, 0
            if fruitless == len(scans):
                break
        return best

    def settled(self, point: Array) -> CurveFits:
        """Returns the local minimum near the point, which may have a breakpoint right on a row."""
        fit = self._finished_in_gaps(point)
        for _ in range(_MOST_CROSSINGS):
            if not (better := self._better_across_a_row(fit)):
                break
            fit = better
        return fit

    def centred(self, point: Array) -> Array:
        """Returns the fit with each jump in the middle of its gap, where that loses nothing."""
        fit = CurveFits(point[None], self._curve.misfits(point[None], self._rows))
        box = np.array(self._thresholds.confined(self._rows, point).box)
        for place in self._thresholds.lone:
            is_between_rows = np.isfinite(box[:, place]).all()
            if not (is_between_rows and self._thresholds.jumps_at(self._rows, point, place)):
                continue
            fixed = box.copy()
            fixed[:, place] = box[:, place].mean()
            middle = finished(with_box(self._curve, *fixed), self._rows, fit.points.clip(*fixed))
            if not self._is_better(fit, middle):
                fit, box = middle, fixed
        return np.asarray(fit.points[0])

    def inspect(self, point: Array, fewer: Sample | None = None) -> Inspection:
        """Checks that the point is a minimum within its gaps, and that no row's kink leads down.

        The errors are those of the unbounded curve, since a row does not hold a breakpoint back.
        """
        curve, thresholds, rows = self._curve, self._thresholds, self._rows
        confined = thresholds.confined(rows, point)
        free, inside = first_look(curve, rows, point), first_look(confined, rows, point)
        jumping = [at for at in thresholds.breakpoints if thresholds.jumps_at(rows, point, at)]
        # The fit is level all along a jump's gap, so the rest is checked with the jump held.
        is_held = np.isin(np.arange(curve.size), jumping) & inside.undetermined
        held = with_box(curve, *np.where(is_held, point, confined.box))
        checked = inspect(held, rows, point, fewer)
        fit = CurveFits(point[None], np.array([free.misfit]))
        is_level = inside.is_level and not self._better_across_a_row(fit)
        lone = (place for place in jumping if place in thresholds.lone)
        jumps = tuple(filter(None, (self._jump(free, place) for place in lone)))
        is_jump = np.isin(np.arange(curve.size), [jump.place for jump in jumps])
        return replace(
            free,
            is_level=is_level,
            is_minimum=is_level and checked.is_minimum,
            undetermined=free.undetermined | is_jump,
            runaway=checked.runaway,
            jumps=jumps,
        )

    def _jump(self, end: Inspection, place: int) -> Jump | None:
        """Returns where a jump lies, and where else it could. Beyond all rows, it is nowhere."""
        rows, point = self._rows, end.point
        gap = self._thresholds.gap(rows, point, place)
        if not np.isfinite(gap).all():
            return None
        rise = allowed_rise(end.misfit, rows.observations - end.rank)
        others = self._scan(point, np.eye(len(point))[place])
        as_good = others.points[others.misfits <= end.misfit + rise]
        points = np.vstack([point, as_good])
        first, last = points[points[:, place].argsort()[[0, -1]]]
        ends = [self._thresholds.gap(rows, each, place) for each in (first, last)]
        low, high = np.clip([ends[0].low, ends[1].high], *np.array(self._curve.box)[:, place])
        return Jump(place, (gap.low, gap.high), (low, high))

    def _finished_in_gaps(self, point: Array) -> CurveFits:
        confined = self._thresholds.confined(self._rows, point)
        return finished(confined, self._rows, point.clip(*confined.box)[None])

    def _better_across_a_row(self, fit: CurveFits) -> CurveFits | None:
        """Returns a better fit in the next gap, if a breakpoint rests against a row."""
        point = fit.points[0]
        for place in self._thresholds.lone:
            low, high, margin = self._thresholds.gap(self._rows, point, place)
            for edge, outwards in ((low, -1), (high, 1)):
                if abs(point[place] - edge) > 2 * margin:
                    continue
                across = np.where(np.arange(len(point)) == place, edge + outwards * margin, point)
                other = self._finished_in_gaps(across.clip(*self._curve.box))
                if self._is_better(other, fit):
                    return other
        return None

    def _is_better(self, fit: CurveFits, than: CurveFits) -> bool:
        limit = than.misfits[0] * (1 - _LEAST_GAIN) - (_ROUNDING * self._rows.target_norm) ** 2
        return bool((fit.misfits < limit).any())

    def _scan(self, point: Array, direction: Array) -> CurveFits:
        """Returns the fits that start in the gaps along this direction."""
        distances = self._gaps_to_try(point, direction, _ROWS_IN_A_SCAN // len(self._rows))
        return self._followed((point + np.outer(distances, direction)).clip(*self._curve.box))

    def _scan_pairs(self, point: Array) -> CurveFits:
        """Returns the best fits from moving along two directions at once.

        Two breakpoints may both lie wrong, so that moving either alone makes the fit worse.
        """
        directions = self._thresholds.directions
        pairs = list(combinations(range(len(directions)), 2))
        count = isqrt(_ROWS_FOR_PAIRS // (len(self._rows) * len(pairs)))
        moves = [np.outer(self._gaps_to_try(point, each, count), each) for each in directions]
        grids = (moves[one][:, None] + moves[other] for one, other in pairs)
        starts = point + np.vstack([grid.reshape(-1, len(point)) for grid in grids])
        if len(starts):
            screened = CurveFits(*self._curve.solved(starts.clip(*self._curve.box), self._rows))
            starts = screened.best(_PAIRS_FOLLOWED).points
        return self._followed(starts)

    def _followed(self, starts: Array) -> CurveFits:
        """Returns where a few steps lead, first with the breakpoints held and then freely."""
        curve, rows = self._curve, self._rows
        if not len(starts):
            return CurveFits(starts, np.zeros(0))
        # A step that carries a jump across a row fails, and would stall the other parameters too.
        is_breakpoint = np.isin(np.arange(curve.size), self._thresholds.breakpoints)
        held = descend(curve, rows, starts, _STEPS, _TOLERANCE, frozen=is_breakpoint)
        return descend(curve, rows, held.points, _STEPS, _TOLERANCE)

    def _gaps_to_try(self, point: Array, direction: Array, count: int) -> Array:
        """Returns the distances to the middles of all gaps, or of about `count` of them."""
        distances, places = self._thresholds.crossings(self._rows, point, direction)
        edges, edge_of = np.unique(distances, return_inverse=True)
        middles = (edges[1:] + edges[:-1]) / 2
        count = max(count, _FEWEST_GAPS)
        if len(middles) <= count:
            return np.asarray(middles)
        changes = self._changes_at(point, direction, distances, places)
        misfits = np.bincount(edge_of, changes).cumsum()[:-1]
        rise = allowed_rise(self._curve.misfit(point, self._rows), self._rows.observations)
        as_good = np.flatnonzero(misfits <= misfits.min() + rise)
        spread_out = np.linspace(0, len(middles) - 1, count).astype(int)
        near = edges.searchsorted(0) - 1 + np.arange(-_NEIGHBOURS, _NEIGHBOURS + 1)
        chosen = np.concatenate([spread_out, near, [misfits.argmin()], as_good[[0, -1]]])
        return np.asarray(middles[np.unique(chosen.clip(0, len(middles) - 1))])

    @np.errstate(all="ignore")
    def _changes_at(self, point: Array, direction: Array, distances: Array, places: Array) -> Array:
        """Returns the step in the misfit at each crossing, if no other parameter follows.

        Their running sum compares all the gaps for a jump, in one pass over the rows.
        """
        rows = self._rows.picked(places)
        reach = _JUST_ACROSS * (np.abs(distances) + np.median(np.abs(distances)))
        before, after = (
            rows.targets - self._thresholds.values_at(rows.columns, point, direction, moved)
            for moved in (distances - reach, distances + reach)
        )
        changes = rows.row_weights * (after**2 - before**2)
        return np.asarray(np.nan_to_num(changes, posinf=0, neginf=0))
