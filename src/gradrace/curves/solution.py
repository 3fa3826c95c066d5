"""The best fit of a formula to all rows, with its errors and its rivals."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from gradrace.base.arrays import Array
from gradrace.curves.checks import Inspection, inspect
from gradrace.curves.grouped import GroupedCurve
from gradrace.curves.least_squares import Curve, Sample
from gradrace.curves.levenberg_marquardt import CurveFits, finished
from gradrace.curves.piecewise import Piecewise
from gradrace.curves.search import Found, distinct, is_same, search
from gradrace.curves.second_look import look_again
from gradrace.curves.sharing import search_shared
from gradrace.curves.side_by_side import search_side_by_side
from gradrace.curves.stack import Stack
from gradrace.curves.starts import Starts
from gradrace.curves.term_order import blocks_in_one_order
from gradrace.curves.thresholds import Thresholds
from gradrace.curves.twins import preferred
from gradrace.inference.sandwich import RowTerms, sandwich_of_rows

# The data cannot tell fits apart whose misfits differ by less than so many variances of a residual.
AS_GOOD = 4.0
# Errors that allow for unequal scatter count once they are so many times the usual ones.
UNEQUAL = 1.6
# A sample stands for all rows if it holds its share of their information within this factor.
_FAIR_SHARE = 1.5
# So many fits are finished, if their misfits are within a factor of the best. The factor is wider
# where the search saw all rows, since those are then few and finishing is cheap.
_FINALISTS, _MARGIN_ON_ALL_ROWS, _MARGIN_ON_A_SAMPLE = 3, 1.5, 1.02
# So many starts are drawn to find the row on which a formula is most often undefined.
_WITNESSES = 24
_MOST_SEARCHES = 3


class Undefined(Exception):
    """No values of the parameters give a finite number on every row. The argument is such a row."""

    @classmethod
    def at(cls, curve: Curve, rows: Sample, points: Array) -> Undefined:
        """Returns the exception for the row on which most of these points fail."""
        failures = np.zeros(len(rows), int)
        for point in points:
            slopes = curve.slopes_at(point, rows.columns).sum(axis=0)
            failures += ~np.isfinite(curve.values(point, rows.columns) + slopes)
        return cls(int(failures.argmax()))


@dataclass(frozen=True)
class Solution:
    """A curve's best fit, with what is known of its errors."""

    end: Inspection
    found: Found
    # The plain residual sum of squares, with the rows' weights.
    rss: float
    # The standard deviation of a new row of the mean weight, and the factor on `end.spread`.
    noise: float
    error_scale: float
    # Huber's threshold, or 0.
    delta: float = 0.0
    # A fit with another curve that is as good.
    rival: CurveFits | None = None
    # The places of the parameters that have other values in a fit with the very same curve.
    ambiguous: tuple[int, ...] = ()
    # A better fit that needs a column to be counted from another origin.
    shifted: Shifted | None = None

    @property
    def errors(self) -> Array:
        """The standard errors. A parameter that the data do not determine has NaN."""
        end, errors = self.end, row_lengths(self.end.spread) * self.error_scale
        is_open = end.on_bound | end.undetermined | end.runaway
        return np.where(is_open, np.nan, errors)


@dataclass(frozen=True)
class Shifted:
    """The fit of the same formula after `origin` is subtracted from a column."""

    column: int
    origin: float
    solution: Solution
    # Flags the parameters that a float could not hold without the shift.
    overflowing: Array


def row_lengths(matrix: Array) -> Array:
    """Returns each row's length. Unlike a sum of squares, it does not overflow on 1e200."""
    return np.asarray(np.hypot.reduce(matrix, axis=1, initial=0.0))


@np.errstate(all="ignore")
def solve(curve: Curve, rows: Sample, start: Array, seed: int) -> Solution:
    """Returns the least-squares fit. `start` has NaN for each parameter that the user left open."""
    best = _least_squares(curve, rows, searched(curve, rows, start, seed), start)
    if found := look_again(curve, rows, best.end.point, best.found, seed):
        best = _least_squares(curve, rows, found, start)
    for further in range(1, _MOST_SEARCHES):
        # A search that ends at no minimum has often missed the right valley.
        if best.end.is_minimum or _runs_away_within_groups(curve, best.end):
            break
        found = searched(curve, rows, start, seed + further * 2**32)
        again = _least_squares(curve, rows, found, start)
        if again.rss < best.rss * (1 - 1e-6):
            best = again
    return best


def _runs_away_within_groups(curve: Curve, end: Inspection) -> bool:
    """Returns whether only groups' own parameters run away. Each has been searched alone."""
    if not isinstance(curve, GroupedCurve):
        return False
    return bool(end.runaway.any() and not end.runaway[curve.border].any())


@np.errstate(all="ignore")
def solve_side_by_side(
    curve: Curve, groups: Sequence[Sample], start: Array, seed: int
) -> dict[int, Solution]:
    """Returns the fits of the groups that can be searched together, by their places."""
    each = {} if Thresholds(curve).breakpoints else search_side_by_side(curve, groups, start, seed)
    if not each:
        return {}
    bests = np.array([preferred(curve, found, found.fits, start) for found in each.values()])
    ends = finished(curve, Stack.of([groups[at] for at in each]), bests)
    return {
        at: _checked(curve, groups[at], found, inspect(curve, groups[at], point), found.fits)
        for (at, found), point in zip(each.items(), ends.points, strict=True)
    }


@np.errstate(all="ignore")
def solve_at_twin(curve: Curve, rows: Sample, found: Found, twin: Array) -> Solution:
    """Returns the fit at other values that give the same curve, without a new search."""
    fits = finished(curve, found.rows, twin[None]).joined(found.fits).best()
    return _least_squares(curve, rows, replace(found, fits=fits), twin)


def searched(curve: Curve, rows: Sample, start: Array, seed: int) -> Found:
    """Returns what a search finds, or raises `Undefined` if that is nothing."""
    if isinstance(curve, GroupedCurve):
        found = search_shared(curve, rows, start, seed)
    else:
        found = search(curve, rows, start, seed)
    if not len(found.fits.points):
        rng, unknown = np.random.default_rng(seed), np.full((_WITNESSES, curve.size), np.nan)
        raise Undefined.at(curve, rows, Starts(curve, [rows], unknown, rng).drawn())
    return found


@np.errstate(all="ignore")
def sandwich(curve: Curve, rows: Sample, end: Inspection, delta: float = 0.0) -> Array:
    """Returns a root of the covariance that lets each row have a scatter of its own.

    It is that of least squares or, given a `delta`, of Huber's loss.
    """
    residuals, curvatures = curve.residuals(end.point, rows), rows.row_weights
    if delta:
        # The rows within the threshold may be very few, so a wider band stands in for them.
        leverages = (_whitened_jacobian(curve, rows, end) ** 2).sum(axis=1) + 1e-300
        large = np.quantile(np.abs(residuals), 0.9, weights=leverages, method="inverted_cdf")
        band = max(delta, large / 3)
        curvatures = np.where(np.abs(residuals) <= band, curvatures * (delta / band), 0)
        residuals = residuals.clip(-delta, delta)
    squared_slopes = (rows.row_weights * residuals) ** 2 / rows.row_repeats
    return sandwich_spread(curve, rows, end, curvatures, squared_slopes)


def sandwich_spread(
    curve: Curve, rows: Sample, end: Inspection, curvatures: Array, squared_slopes: Array
) -> Array:
    """Returns a root of the parameters' covariance, given what each row adds to the loss."""
    terms = RowTerms(_whitened_jacobian(curve, rows, end), curvatures, squared_slopes)
    covariance = sandwich_of_rows([terms], end.rank)
    if not np.isfinite(covariance).all():
        return np.full(end.spread.shape, np.nan)
    variances, axes = np.linalg.eigh(covariance)
    return np.asarray(end.spread @ (axes * np.sqrt(variances.clip(min=0))))


def _whitened_jacobian(curve: Curve, rows: Sample, end: Inspection) -> Array:
    """Returns each row's derivatives along the columns of `end.spread`, which have no units."""
    return np.asarray(np.nan_to_num(curve.slopes_at(end.point, rows.columns)).T @ end.spread)


def _least_squares(curve: Curve, rows: Sample, found: Found, start: Array) -> Solution:
    """Finishes and checks the best of what a search found, on all rows."""
    if (thresholds := Thresholds(curve)).breakpoints:
        return _piecewise(curve, thresholds, rows, found, start)
    few, finalists = found.rows, _finalists(curve, rows, found, start)
    end = inspect(curve, rows, finalists.points[0], few)
    if few is not rows:
        if not end.is_level:
            end = inspect(curve, rows, finished(curve, rows, end.point[None]).points[0], few)
        if end.is_level and not _stands_for(curve, few, rows, end):
            alone = CurveFits(end.point[None], np.array([end.misfit]))
            found = replace(found, fits=alone, rows=rows, from_start=None)
            return _least_squares(curve, rows, found, start)
    return _checked(curve, rows, found, end, finalists.picked(slice(1, None)))


def _checked(
    curve: Curve, rows: Sample, found: Found, end: Inspection, others: CurveFits
) -> Solution:
    """Returns the solution at this end, with any of the other fits that rivals it."""
    solution = _solution_at(end, rows, found)
    if not end.is_minimum or end.undetermined.any():
        return solution
    return _with_rivals(curve, found.rows, solution, others)


def _solution_at(end: Inspection, rows: Sample, found: Found) -> Solution:
    freedom = rows.observations - end.rank
    scale = math.sqrt(end.misfit / freedom) if freedom > 0 else math.nan
    return Solution(end, found, end.misfit, scale / rows.mean_precision**0.5, scale)


def _piecewise(
    curve: Curve, thresholds: Thresholds, rows: Sample, found: Found, start: Array
) -> Solution:
    """Moves the breakpoints of the best fits across the rows, and checks where that leads."""
    few = found.rows
    on_few, on_all = Piecewise(curve, thresholds, few), Piecewise(curve, thresholds, rows)
    leaders = distinct(found.fits, few, min(len(curve.others), _FINALISTS))
    fits = reduce(CurveFits.joined, map(on_few.best_from, leaders.points), found.fits).best()
    agreeing = int(is_same(found.fits.misfits, fits.misfits[0], few).sum())
    found = replace(found, fits=fits, agreeing=int(np.clip(agreeing, 1, found.followed)))
    point = preferred(curve, found, fits, start)
    best = on_all.settled(point) if few is rows else on_all.best_from(point)
    if not np.isfinite(best.misfits[0]):
        raise Undefined.at(curve, rows, point[None])
    end = on_all.inspect(on_all.centred(best.points[0]), few)
    solution = _solution_at(end, rows, found)
    if few is not rows or not end.is_minimum or end.undetermined.any():
        return solution
    # The next gap often has a minimum of its own, which is no rival if the errors reach it.
    is_far = (np.abs(fits.points - end.point) > AS_GOOD**0.5 * solution.errors).any(axis=1)
    return _with_rivals(curve, rows, solution, fits.picked(is_far))


def _finalists(curve: Curve, rows: Sample, found: Found, start: Array) -> CurveFits:
    """Returns the best fits with their misfits on all rows, and the preferred one first."""
    few = found.rows
    leaders = distinct(found.fits, few, _FINALISTS)
    margin = _MARGIN_ON_ALL_ROWS if few is rows else _MARGIN_ON_A_SAMPLE
    leaders = leaders.picked(leaders.misfits <= leaders.misfits[0] * margin)
    fits = finished(curve, few, leaders.points).joined(found.fits)
    best = preferred(curve, found, fits, start)
    if isinstance(curve, GroupedCurve):
        best = blocks_in_one_order(curve, few, best, start)
    if few is rows:
        return finished(curve, rows, best[None]).joined(fits)
    others = distinct(fits, few, len(leaders.points)).points[1:]
    finalists = finished(curve, rows, np.vstack([best, others]), is_near=True)
    if not np.isfinite(finalists.misfits[0]):
        # The rows that were left out are not all in the formula's domain.
        raise Undefined.at(curve, rows, best[None])
    is_still_best = is_same(finalists.misfits[:1], finalists.misfits.min(), rows)[0]
    return finalists if is_still_best else finalists.best()


def _stands_for(curve: Curve, few: Sample, rows: Sample, end: Inspection) -> bool:
    """Returns whether the few rows hold their share of the information. At a narrow peak, no."""
    jacobian = curve.factors(end.point[None], few)[0, :-1][curve.unordered]
    sizes = np.linalg.svd(np.nan_to_num(end.spread.T @ jacobian), compute_uv=False)
    shares = sizes**2 * len(rows) / len(few)
    return bool(((shares > 1 / _FAIR_SHARE) & (shares < _FAIR_SHARE)).all())


def _with_rivals(curve: Curve, rows: Sample, solution: Solution, others: CurveFits) -> Solution:
    """Notes the fits that are as good as the best, and have clearly other parameters.

    A twin gives the same curve. A rival gives another curve, and is a minimum of its own.
    """
    end, variance = solution.end, solution.error_scale**2
    margin = AS_GOOD * np.fmax(variance, 0) + (1e-10 * rows.target_norm) ** 2
    least_gaps = 0.1 * np.fmax(solution.errors, 0) + 1e-5 * np.abs(end.point)
    is_elsewhere = (np.abs(others.points - end.point) > least_gaps).any(axis=1)
    close = others.picked(is_elsewhere & (others.misfits <= end.misfit + margin)).best()
    if not len(close.points):
        return solution
    fitted, ambiguous = curve.values(end.point, rows.columns), set[int]()
    rival = None
    for place, point in enumerate(close.points):
        if ambiguous and (np.abs(close.points[:place] - point) <= least_gaps).all(axis=1).any():
            # Many starts end at the same twin.
            continue
        gaps = (curve.values(point, rows.columns) - fitted) * rows.row_weights**0.5
        if gaps @ gaps <= 0.01 * margin + (1e-6 * rows.target_norm) ** 2:
            if is_same(close.misfits[[place]], end.misfit, rows)[0]:
                ambiguous.update(np.flatnonzero(np.abs(point - end.point) > least_gaps).tolist())
            continue
        other = finished(curve, rows, point[None])
        if not inspect(curve, rows, other.points[0]).is_minimum:
            break
        # Without spare rows every fit is exact, so equal misfits do not show the same valley.
        leads_to_best = is_same(other.misfits, curve.misfit(end.point, rows), rows)[0]
        if not leads_to_best or math.isnan(variance):
            rival = close.picked([place])
            break
    return replace(solution, rival=rival, ambiguous=tuple(sorted(ambiguous)))
