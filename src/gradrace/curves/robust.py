"""Fits a curve by Huber's loss: least squares again and again, with less weight on far rows."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from gradrace.base.arrays import Array
from gradrace.curves.checks import Inspection, first_look, inspect
from gradrace.curves.least_squares import Curve, Sample
from gradrace.curves.levenberg_marquardt import descend
from gradrace.curves.piecewise import Piecewise
from gradrace.curves.search import Found
from gradrace.curves.second_look import look_again
from gradrace.curves.solution import UNEQUAL, Solution, sandwich, sandwich_spread, searched
from gradrace.curves.thresholds import Thresholds
from gradrace.curves.twins import preferred
from gradrace.inference.huber import NORMAL_MEDIAN, RobustScale, huber_terms, huber_threshold

# The size that four fifths of a normal variable stay below.
_NORMAL_FOUR_FIFTHS = 1.2815515655446004
# A row that is more standard deviations off than this is an outlier.
WILD = 3.5
# Reweighting ends when no residual changes by more than this share of the threshold.
_SETTLED = 1e-7
_MOST_REWEIGHTINGS, _STEPS_PER_REWEIGHTING = 300, 8
# Before there is a fit, each row is compared with the median of so many rows around it.
_NEIGHBOURS = 7
# Breakpoints are moved across the rows so many times, each with the weights of the last fit.
_SCANS = 3


class _RobustFit(NamedTuple):
    point: Array
    delta: float
    # The search that led to it.
    found: Found


@np.errstate(all="ignore")
def solve_robustly(curve: Curve, rows: Sample, start: Array, seed: int, delta: float) -> Solution:
    """Returns the best fit by Huber's loss. If the threshold `delta` is 0, it is estimated."""
    fit = _best_robust_fit(curve, rows, start, seed, delta)
    end, delta = _checked(curve, rows, fit, delta)
    found, residuals = fit.found, curve.residuals(end.point, rows)
    rss, freedom = float(rows.row_weights @ residuals**2), rows.observations - end.rank
    if freedom <= 0:
        return Solution(end, found, rss, math.nan, math.nan, delta)
    unweighted = first_look(curve, rows, end.point).spread
    if unweighted.shape == end.spread.shape:
        end = replace(end, spread=unweighted)

    repeats = rows.row_repeats
    curvatures, squares = huber_terms(residuals, rows.precisions, repeats, delta, end.rank)
    spread = sandwich_spread(curve, rows, end, curvatures * repeats, squares * repeats)
    for_unequal = sandwich(curve, rows, end, delta)
    if np.any(np.linalg.norm(for_unequal, axis=1) > UNEQUAL * np.linalg.norm(spread, axis=1)):
        spread = for_unequal

    noise = _noise(residuals * np.sqrt(rows.precisions / rows.mean_precision), rows, freedom)
    scale = noise * rows.mean_precision**0.5 or 1.0
    return Solution(replace(end, spread=spread / scale), found, rss, noise, scale, delta)


def _checked(
    curve: Curve, rows: Sample, fit: _RobustFit, given_delta: float
) -> tuple[Inspection, float]:
    """Returns the checks of the fit and Huber's threshold, once any breakpoints are in place."""
    point, delta, thresholds = fit.point, fit.delta, Thresholds(curve)

    def weighted() -> Sample:
        return _reweighted(rows, curve.residuals(point, rows), delta)

    if not thresholds.breakpoints:
        return inspect(curve, weighted(), point), delta
    for _ in range(_SCANS):
        (point,) = Piecewise(curve, thresholds, weighted()).best_from(point).points
        point, delta = _reweighted_fit(thresholds.confined(rows, point), rows, point, given_delta)
    piecewise = Piecewise(curve, thresholds, weighted())
    return piecewise.inspect(piecewise.centred(point)), delta


def _best_robust_fit(
    curve: Curve, rows: Sample, start: Array, seed: int, delta: float
) -> _RobustFit:
    """Searches up to three times, each time with the weights that the fits so far give."""

    def fit_near(found: Found) -> _RobustFit:
        point = preferred(curve, found, found.fits, start)
        return _RobustFit(*_reweighted_fit(curve, rows, point, delta), found)

    def weighted_by(fit: _RobustFit) -> Sample:
        return _reweighted(rows, curve.residuals(fit.point, rows), fit.delta)

    def best_of(fits: list[_RobustFit]) -> _RobustFit:
        # Losses compare only at one threshold. In a tie, the later fit wins.
        lowest = min(fit.delta for fit in fits)
        return min(reversed(fits), key=lambda fit: curve.misfit(fit.point, rows, lowest))

    first = fit_near(searched(curve, _weighted_by_neighbours(rows), start, seed))
    second = fit_near(searched(curve, weighted_by(first), start, seed))
    best = best_of([first, second])
    further = look_again(curve, weighted_by(best), best.point, best.found, seed)
    return best_of([first, second, fit_near(further)]) if further else best


def _weighted_by_neighbours(rows: Sample) -> Sample:
    """Gives little weight to a row that is far from its neighbours, lest a peak be fitted to it."""
    order = np.lexsort(rows.columns[::-1])
    targets = rows.targets[order]
    padded = np.pad(targets, _NEIGHBOURS // 2, "reflect" if len(rows) > _NEIGHBOURS else "edge")
    residuals = np.empty(len(rows))
    residuals[order] = targets - np.median(sliding_window_view(padded, _NEIGHBOURS), axis=1)
    threshold = 3 * np.quantile(np.abs(residuals), 0.8) or 1e-6 * np.ptp(rows.targets) or 1.0
    return _reweighted(rows, residuals, threshold, power=2)


def _reweighted(rows: Sample, residuals: Array, delta: float, power: int = 1) -> Sample:
    """Returns the rows with the weights under which least squares has the slope of Huber's loss."""
    return rows.picked(slice(None), np.fmin(delta / np.abs(residuals), 1) ** power)


def _reweighted_fit(curve: Curve, rows: Sample, point: Array, delta: float) -> tuple[Array, float]:
    """Returns the minimum of Huber's loss near the point, and the threshold."""
    residuals = curve.residuals(point, rows)

    def reweight(threshold: float) -> None:
        nonlocal point, residuals
        weighted = _reweighted(rows, residuals, threshold)
        (point,) = descend(curve, weighted, point[None], _STEPS_PER_REWEIGHTING, 1e-15, True).points
        residuals = curve.residuals(point, rows)

    if not delta:
        weights = np.ones(1) if rows.weights is None else rows.weights
        scale = RobustScale(rows.targets, weights)

        def refit(threshold: float) -> float:
            reweight(threshold)
            return scale.of_residuals(residuals, weights)

        first_scale = scale.of_residuals(residuals, weights)
        delta = huber_threshold(first_scale, refit, _SETTLED, _MOST_REWEIGHTINGS)
    for _ in range(_MOST_REWEIGHTINGS):
        before = residuals
        reweight(delta)
        if np.abs(residuals - before).max() < _SETTLED * delta:
            break
    return point, delta


def _noise(residuals: Array, rows: Sample, freedom: float) -> float:
    """Returns the standard deviation of the rows that are not wild.

    A median would do for many rows. On few it is too small and too unsure, since a robust fit
    passes close to some of them.
    """
    sizes, repeats = np.abs(residuals), rows.row_repeats
    middle, high = np.quantile(sizes, [0.5, 0.8], weights=repeats, method="inverted_cdf")
    # Where most rows are all but exact, the median says little of a new one.
    rough = max(middle / NORMAL_MEDIAN, high / _NORMAL_FOUR_FIFTHS)
    inflation = rows.observations / freedom
    tame = sizes <= WILD * rough * inflation**2
    return math.sqrt(np.average(sizes[tame] ** 2, weights=repeats[tame]) * inflation)
