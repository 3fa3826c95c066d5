"""Huber's loss: least squares again and again, with less weight on the rows that are far off."""

import math
from dataclasses import replace

import numpy as np

from gradrace.base.arrays import Array
from gradrace.curves.checks import Inspection, inspect
from gradrace.curves.least_squares import Curve, Sample
from gradrace.curves.levenberg_marquardt import descend
from gradrace.curves.search import Found
from gradrace.curves.second_look import look_again
from gradrace.curves.solution import UNEQUAL, Solution, sandwich, searched
from gradrace.curves.twins import preferred
from gradrace.inference.huber import HUBER_THRESHOLD, NORMAL_MEDIAN

# The size that four fifths of a normal variable stay below.
_NORMAL_FOUR_FIFTHS = 1.2815515655446004
# In standard deviations: a row that is further off is an outlier.
WILD = 3.5
_MOST_REWEIGHTINGS = 300
_NEIGHBOURS = 7


@np.errstate(all="ignore")
def solve_robustly(curve: Curve, rows: Sample, start: Array, seed: int, delta: float) -> Solution:
    """A delta of 0 is to be estimated."""
    point, delta, found = _best_robust_fit(curve, rows, start, seed, delta)
    errors = rows.targets - curve.values(point, rows.columns)
    end = inspect(curve, _reweighted(rows, errors, delta), point)
    rss, freedom = float(rows.row_weights @ errors**2), rows.observations - end.rank
    if freedom <= 0:
        return Solution(end, found, rss, math.nan, math.nan, delta)
    plain = inspect(curve, rows, point, found.rows).spread
    end = replace(end, spread=plain if plain.shape == end.spread.shape else end.spread)
    spread = _covariance_root(curve, rows, end, errors, delta)
    allowing = sandwich(curve, rows, end, delta)
    if np.any(np.linalg.norm(allowing, axis=1) > UNEQUAL * np.linalg.norm(spread, axis=1)):
        spread = allowing
    noise = _noise(errors * np.sqrt(rows.precisions / rows.mean_precision), rows, freedom)
    scale = noise * rows.mean_precision**0.5 or 1.0
    return Solution(replace(end, spread=spread / scale), found, rss, noise, scale, delta)


def _best_robust_fit(
    curve: Curve, rows: Sample, start: Array, seed: int, delta: float
) -> tuple[Array, float, Found]:
    """Returns the parameters, Huber's threshold, and the search that led to them."""
    # At first a row is far off if it is far from its neighbours, so that no peak is fitted to it.
    order = np.lexsort(rows.columns[::-1])
    padded = np.pad(
        rows.targets[order], _NEIGHBOURS // 2, "reflect" if len(rows) > _NEIGHBOURS else "edge"
    )
    errors = np.empty(len(rows))
    errors[order] = rows.targets[order] - np.median(
        np.lib.stride_tricks.sliding_window_view(padded, _NEIGHBOURS), axis=1
    )
    threshold = 3 * np.quantile(np.abs(errors), 0.8) or 1e-6 * np.ptp(rows.targets) or 1.0
    ends: list[tuple[Array, float, Found]] = []

    def follow(found: Found) -> tuple[Array, float]:
        """Adds the robust fit near this one to `ends`, and returns its residuals and threshold."""
        best = preferred(curve, found, found.fits, start)
        point, threshold = _reweighted_fit(curve, rows, best, delta)
        ends.append((point, threshold, found))
        return rows.targets - curve.values(point, rows.columns), threshold

    def best_end() -> tuple[Array, float, Found]:
        lowest = min(threshold for _, threshold, _ in ends)
        return min(ends[::-1], key=lambda end: curve.misfits(end[0][None], rows, lowest)[0])

    for _ in range(2):
        found = searched(curve, _reweighted(rows, errors, threshold, 1 + (not ends)), start, seed)
        errors, threshold = follow(found)
    point, threshold, found = best_end()
    errors = rows.targets - curve.values(point, rows.columns)
    if again := look_again(curve, _reweighted(rows, errors, threshold), point, found, seed):
        follow(again)
    return best_end()


def huber_terms(
    errors: Array, precisions: Array, counts: Array, delta: float, rank: int
) -> tuple[Array, Array]:
    """Returns the expected curvature and squared slope of each observation's weighted loss.

    An error times the root of its precision is taken to have one distribution in all rows. The
    slopes hold Huber's correction for a small sample, so that equal precisions give the
    covariance of statsmodels' RLM.
    """
    sizes, limits = np.abs(errors) * np.sqrt(precisions), delta * np.sqrt(precisions)
    order, total = sizes.argsort(), counts.sum()
    shares, within = counts[order] / total, np.searchsorted(sizes[order], limits, "right")
    inside = np.append(0, shares.cumsum())[within]
    squares = np.append(0, (shares * sizes[order] ** 2).cumsum())[within] + limits**2 * (1 - inside)
    usual = max(float(np.average(inside, weights=counts)), 1e-9)
    correction = (1 + rank / total * (1 - usual) / usual) ** 2 * total / (total - rank)
    return precisions * inside, precisions * squares * correction


def _covariance_root(
    curve: Curve, rows: Sample, end: Inspection, errors: Array, delta: float
) -> Array:
    slopes = end.spread.T @ np.nan_to_num(curve.slopes_at(end.point, rows.columns))
    curvatures, squares = huber_terms(errors, rows.precisions, rows.row_repeats, delta, end.rank)
    inverse = np.linalg.pinv(slopes * (curvatures * rows.row_repeats) @ slopes.T)
    moves = inverse @ (slopes * np.sqrt(squares * rows.row_repeats))
    return np.asarray(end.spread @ np.transpose(np.linalg.qr(moves.T, mode="r")))


def _noise(errors: Array, rows: Sample, freedom: float) -> float:
    """Returns the standard deviation of the rows that are not wild.

    A median would do for many rows. On few it is too small and too unsure, since a robust fit
    passes close to some of them.
    """
    sizes, repeats = np.abs(errors), rows.row_repeats
    middle, high = np.quantile(sizes, [0.5, 0.8], weights=repeats, method="inverted_cdf")
    # Where most rows are all but exact, the median says little of a new one.
    rough = max(middle / NORMAL_MEDIAN, high / _NORMAL_FOUR_FIFTHS)
    inflation = rows.observations / freedom
    tame = sizes <= WILD * rough * inflation**2
    return math.sqrt(np.average(sizes[tame] ** 2, weights=repeats[tame]) * inflation)


def _reweighted(rows: Sample, errors: Array, delta: float, power: int = 1) -> Sample:
    return rows.picked(slice(None), np.fmin(delta / np.abs(errors), 1) ** power)


def _spread_of(errors: Array, rows: Sample) -> float:
    sizes = np.abs(errors)
    if rows.weights is None:
        return float(np.median(sizes)) / NORMAL_MEDIAN
    return (
        float(np.quantile(sizes, 0.5, weights=rows.weights, method="inverted_cdf")) / NORMAL_MEDIAN
    )


def _reweighted_fit(curve: Curve, rows: Sample, point: Array, delta: float) -> tuple[Array, float]:
    """Without a `delta`, that is 1.345 times the scale of the residuals that it leads to."""
    least, before = 1e-6 * _spread_of(rows.targets - np.median(rows.targets), rows) or 1e-300, None
    for _ in range(_MOST_REWEIGHTINGS):
        errors = rows.targets - curve.values(point, rows.columns)
        threshold = delta or HUBER_THRESHOLD * max(_spread_of(errors, rows), least)
        if before is not None and np.abs(errors - before).max() < 1e-7 * threshold:
            break
        (point,), before = (
            descend(
                curve, _reweighted(rows, errors, threshold), point[None], 8, 1e-15, True
            ).points,
            errors,
        )
    return point, threshold
