"""Huber's loss: least squares again and again, with less weight on the rows that are far off."""

import math
from dataclasses import replace

import numpy as np

from gradrace.base.arrays import Array
from gradrace.curves.checks import inspect
from gradrace.curves.least_squares import Curve, Sample, descend
from gradrace.curves.search import Found
from gradrace.curves.solution import UNEQUAL, Solution, plainest, sandwich, searched

# Huber's threshold in standard deviations, and the median of a normal variable's size.
HUBER_THRESHOLD, NORMAL_MEDIAN = 1.345, 0.6744897501960817
_MOST_REWEIGHTINGS = 300
_NEIGHBOURS = 7


@np.errstate(all="ignore")
def solve_robustly(curve: Curve, rows: Sample, start: Array, seed: int, delta: float) -> Solution:
    """A delta of 0 is to be estimated."""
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
    for _ in range(2):
        found = searched(curve, _reweighted(rows, errors, threshold, 1 + (not ends)), start, seed)
        best = plainest(curve, found.rows, found.fits, found.from_start)
        point, threshold = _reweighted_fit(curve, rows, best, delta)
        ends.append((point, threshold, found))
        errors = rows.targets - curve.values(point, rows.columns)
    lowest = min(threshold for _, threshold, _ in ends)
    point, delta, found = min(
        ends[::-1], key=lambda end: curve.misfits(end[0][None], rows, lowest)[0]
    )
    errors = rows.targets - curve.values(point, rows.columns)
    end = inspect(curve, _reweighted(rows, errors, delta), point)
    # Huber's own estimate of the covariance, as in statsmodels' RLM.
    count, inside = len(rows), float(np.average(np.abs(errors) <= delta, weights=rows.counts))
    squares = float(rows.counts @ errors.clip(-delta, delta) ** 2) / max(count - end.rank, 1)
    scale = (
        (1 + end.rank / count * (1 - inside) / max(inside, 1e-9)) * squares**0.5 / max(inside, 1e-9)
    )
    plain = inspect(curve, rows, point, found.rows).spread
    end = replace(end, spread=plain if plain.shape == end.spread.shape else end.spread)
    allowing = sandwich(curve, rows, end, delta) / scale
    if np.any(np.linalg.norm(allowing, axis=1) > UNEQUAL * np.linalg.norm(end.spread, axis=1)):
        end = replace(end, spread=allowing)
    # Where most rows are all but exact, the median says little of a new one.
    noise = max(_spread_of(errors, rows), float(np.quantile(np.abs(errors), 0.8)) / 1.5)
    return Solution(
        end,
        found,
        float(rows.counts @ errors**2),
        noise,
        scale if count > end.rank else math.nan,
        delta,
    )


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
