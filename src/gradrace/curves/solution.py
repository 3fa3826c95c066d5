"""The best fit of a formula to all rows, with its errors and its rivals."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from gradrace.base.arrays import Array
from gradrace.curves.checks import Inspection, inspect
from gradrace.curves.least_squares import Curve, Sample
from gradrace.curves.levenberg_marquardt import CurveFits, descend
from gradrace.curves.search import Found, distinct, is_same, search
from gradrace.curves.second_look import look_again
from gradrace.curves.starts import Starts
from gradrace.curves.twins import preferred

# In variances of one residual: the data cannot tell fits apart whose residual sums differ by less.
AS_GOOD = 4.0
# Errors that allow for unequal scatter count once they are so many times the usual ones.
UNEQUAL = 1.6
# A sample stands for all rows if it holds its share of their information within this factor.
_FAIR_SHARE = 1.5
_FINALISTS, _WITNESSES, _MOST_SEARCHES = 3, 24, 3


class Undefined(Exception):
    """No values of the parameters give a finite number on every row. The argument is such a row."""

    @classmethod
    def at(cls, curve: Curve, rows: Sample, points: Array) -> Undefined:
        failures = np.zeros(len(rows), int)
        for point in points:
            slopes = curve.slopes_at(point, rows.columns).sum(axis=0)
            failures += ~np.isfinite(curve.values(point, rows.columns) + slopes)
        return cls(int(failures.argmax()))


@dataclass(frozen=True)
class Solution:
    end: Inspection
    found: Found
    # The plain residual sum of squares, with the rows' weights.
    rss: float
    # The standard deviation of a new row of the mean weight, and the factor on `end.spread`.
    noise: float
    error_scale: float
    # Huber's threshold, or 0.
    delta: float = 0.0
    # A fit with another curve that is as good, and whether other values give the same curve.
    rival: CurveFits | None = None
    has_twins: bool = False
    # A better fit that needs a column to be counted from another origin.
    shifted: Shifted | None = None

    @property
    def errors(self) -> Array:
        """NaN where one is not determined."""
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
    """Unlike a sum of squares, it does not overflow on a parameter of 1e200."""
    return np.asarray(np.hypot.reduce(matrix, axis=1, initial=0.0))


@np.errstate(all="ignore")
def solve(curve: Curve, rows: Sample, start: Array, seed: int) -> Solution:
    """`start` has NaN for each parameter that the user left open."""
    best = _least_squares(curve, rows, searched(curve, rows, start, seed), start)
    if found := look_again(curve, rows, best.end.point, best.found, seed):
        best = _least_squares(curve, rows, found, start)
    for further in range(1, _MOST_SEARCHES):
        # A search that ends at no minimum has often missed the right valley.
        if best.end.is_minimum:
            break
        found = searched(curve, rows, start, seed + further * 2**32)
        again = _least_squares(curve, rows, found, start)
        best = again if again.rss < best.rss * (1 - 1e-6) else best
    return best


def searched(curve: Curve, rows: Sample, start: Array, seed: int) -> Found:
    if not len((found := search(curve, rows, start, seed)).fits.points):
        rng, unknown = np.random.default_rng(seed), np.full((_WITNESSES, curve.size), np.nan)
        raise Undefined.at(curve, rows, Starts(curve, rows, rows, unknown, rng, {}).drawn())
    return found


@np.errstate(all="ignore")
def sandwich(curve: Curve, rows: Sample, end: Inspection, delta: float = 0.0) -> Array:
    """A root of the covariance that allows for unequal scatter (Huber 1967, White 1980)."""
    errors = rows.targets - curve.values(end.point, rows.columns)
    slopes = end.spread.T @ np.nan_to_num(curve.slopes_at(end.point, rows.columns))
    pulls = slopes * rows.row_weights * (errors.clip(-delta, delta) if delta else errors)
    pulls /= np.sqrt(rows.row_repeats)
    # The rows within the threshold may be very few, so a wider band stands in for them.
    band = (
        max(
            delta,
            np.quantile(
                np.abs(errors), 0.9, weights=(slopes**2).sum(axis=0) + 1e-300, method="inverted_cdf"
            )
            / 3,
        )
        if delta
        else np.inf
    )
    bends = rows.row_weights * (np.abs(errors) <= band) * (delta / band if delta else 1)
    moves = np.linalg.pinv(slopes * bends @ slopes.T) @ pulls
    return np.asarray(end.spread @ np.transpose(np.linalg.qr(moves.T, mode="r")))


def finished(curve: Curve, rows: Sample, points: Array, is_near: bool = False) -> CurveFits:
    """Down to rounding."""
    points = points if is_near else descend(curve, rows, points, 400, 1e-13).points
    return descend(curve, rows, points, 12 if is_near else 100, 1e-12 if is_near else 1e-15, True)


def _least_squares(curve: Curve, rows: Sample, found: Found, start: Array) -> Solution:
    few, fits = found.rows, found.fits
    leaders = distinct(fits, few, _FINALISTS)
    leaders = leaders.picked(leaders.misfits <= leaders.misfits[0] * (1.5 if few is rows else 1.02))
    fits = finished(curve, few, leaders.points).joined(fits)
    best = preferred(curve, found, fits, start)
    finals = finished(curve, few, best[None]).joined(fits)
    if few is not rows:
        others = distinct(fits, few, len(leaders.points)).points[1:]
        finals = finished(curve, rows, np.vstack([best, others]), True)
        if not np.isfinite(finals.misfits[0]):
            # The rows that were left out are not all in the formula's domain.
            raise Undefined.at(curve, rows, best[None])
        finals = (
            finals if is_same(finals.misfits[:1], finals.misfits.min(), rows)[0] else finals.best()
        )
    end = inspect(curve, rows, finals.points[0], few)
    if few is not rows and not end.is_level:
        end = inspect(curve, rows, finished(curve, rows, end.point[None]).points[0], few)
    if few is not rows and end.is_level and not _stands_for(curve, few, rows, end):
        whole = CurveFits(end.point[None], np.array([end.misfit]))
        found = replace(found, fits=whole, rows=rows, from_start=None)
        return _least_squares(curve, rows, found, start)
    freedom = rows.observations - end.rank
    scale = math.sqrt(end.misfit / freedom) if freedom > 0 else math.nan
    noise = scale / rows.mean_precision**0.5
    solution = Solution(end, found, end.misfit, noise, scale)
    return (
        _with_rivals(curve, few, solution, finals.picked(slice(1, None)))
        if end.is_minimum
        else solution
    )


def _stands_for(curve: Curve, few: Sample, rows: Sample, end: Inspection) -> bool:
    """Whether the few rows hold their share of what determines the fit. At a narrow peak, not."""
    columns = curve.factors(end.point[None], few)[0, :-1][np.argsort(curve.order)]
    sizes = np.linalg.svd(np.nan_to_num(end.spread.T @ columns), compute_uv=False)
    shares = sizes**2 * len(rows) / len(few)
    return bool(((shares > 1 / _FAIR_SHARE) & (shares < _FAIR_SHARE)).all())


def _with_rivals(curve: Curve, rows: Sample, solution: Solution, finals: CurveFits) -> Solution:
    """A rival lies in another valley: the way there rises by more than the data can hide."""
    end, variance = solution.end, solution.error_scale**2
    margin = AS_GOOD * np.nan_to_num(variance) + (1e-10 * rows.size) ** 2
    close = finals.picked(finals.misfits <= end.misfit + margin).best()
    if end.undetermined.any() or not len(close.points):
        return solution
    apart = np.abs(close.points - end.point) > 0.1 * np.nan_to_num(solution.errors) + 1e-5 * np.abs(
        end.point
    )
    close, ours = close.picked(apart.any(axis=1)), curve.values(end.point, rows.columns)
    has_twins = False
    for place, point in enumerate(close.points):
        gaps = (curve.values(point, rows.columns) - ours) * rows.row_weights**0.5
        if gaps @ gaps <= 0.01 * margin + (1e-6 * rows.size) ** 2:
            has_twins |= bool(is_same(close.misfits[place : place + 1], end.misfit, rows)[0])
        elif inspect(
            curve, rows, (other := finished(curve, rows, point[None])).points[0]
        ).is_minimum:
            if (
                not is_same(other.misfits, float(curve.misfits(end.point[None], rows)[0]), rows)[0]
                or variance != variance
            ):
                return replace(solution, rival=close.picked([place]), has_twins=has_twins)
        else:
            break
    return replace(solution, has_twins=has_twins)
