"""Fits a column that lies far from 0, such as years or Unix time, from its first value.

On such a column, the a of a*exp(-b*x) is enormous, and the p of sin(w*x + p) all but repeats w.
Many formulas give the same curves wherever the origin lies. They are fitted to the shifted column,
and their parameters are then carried back.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np

from gradrace.base.arrays import Array
from gradrace.curves.least_squares import Curve, Sample
from gradrace.curves.levenberg_marquardt import CurveFits
from gradrace.curves.patterns import follow_a_pattern
from gradrace.curves.solution import AS_GOOD, Shifted, Solution, Undefined
from gradrace.curves.waves import values_of
from gradrace.tracing.derivatives import gradient

# A column is far from 0 if the gap is this many times its span.
_FAR = 2.0
# Relative to the size of a curve or of its slope, a smaller difference is rounding.
_ROUNDING = 1e-7


@np.errstate(all="ignore")
def solve_from_any_origin(
    curve: Curve, rows: Sample, solve: Callable[[Sample], Solution]
) -> Solution:
    """Solves on the rows as they are. If that goes badly, it shifts each far column in turn."""
    best = solve(rows)
    for column in range(curve.width):
        if not _is_far(best.found.rows.columns[column]) or _is_sound(curve, best):
            continue
        origin = float(rows.columns[column].min())
        with suppress(Undefined):
            shifted = solve(_moved(rows, column, -origin))
            best = _better_of(curve, rows, best, shifted, column, origin)
    return best


def _is_sound(curve: Curve, solution: Solution) -> bool:
    """Returns whether it is a minimum that determines all parameters and leaves no pattern."""
    end = solution.end
    if not end.is_minimum or end.undetermined.any():
        return False
    return not follow_a_pattern(curve, solution.found.rows, end.point)


def _is_far(values: Array) -> bool:
    return bool(np.abs(values).min() >= _FAR * np.ptp(values) > 0)


def _moved(rows: Sample, column: int, by: float) -> Sample:
    columns = rows.columns.copy()
    columns[column] += by
    return replace(rows, columns=columns)


def _better_of(
    curve: Curve, rows: Sample, plain: Solution, shifted: Solution, column: int, origin: float
) -> Solution:
    """Returns the shifted fit if it is better and can be carried back, and else the plain one.

    The plain one then says so, where a shift would help the user.
    """
    # Huber's threshold depends on the fit, and both must be judged by one.
    delta, moved = min(plain.delta, shifted.delta), _moved(rows, column, -origin)
    before = curve.misfit(plain.end.point, rows, delta)
    after = curve.misfit(shifted.end.point, moved, delta)
    margin = AS_GOOD * np.nan_to_num(shifted.error_scale) ** 2 + (1e-9 * rows.target_norm) ** 2
    is_better = after < before - margin
    is_checked_only_there = shifted.end.is_minimum and not plain.end.is_minimum
    if not (is_better or (is_checked_only_there and after <= before + 1e-3 * margin)):
        return plain
    few = shifted.found.rows
    if carried := _carried_solution(curve, shifted, column, origin):
        return carried
    if not shifted.end.is_minimum:
        return plain
    # If only the size of a float stood in the way, the plain fit is not the formula's best.
    point = _carried_back(curve, few, shifted.end.point, column, origin)
    overflowing = np.zeros(curve.size, bool) if point is None else ~np.isfinite(point)
    if not (overflowing.any() or (is_better and _is_sound(curve, shifted))):
        return plain
    end = replace(plain.end, is_minimum=plain.end.is_minimum and not overflowing.any())
    return replace(plain, end=end, shifted=Shifted(column, origin, shifted, overflowing))


def _carried_solution(
    curve: Curve, shifted: Solution, column: int, origin: float
) -> Solution | None:
    """Returns the same fit for the column as it is, or None if no parameters give it."""
    few, end, rival = shifted.found.rows, shifted.end, shifted.rival
    rows = _moved(few, column, origin)
    point = _carried_back(curve, few, end.point, column, origin)
    if point is None or not np.isfinite(point).all() or (point != point.clip(*curve.box)).any():
        return None
    if (point != end.point)[end.on_bound].any():
        return None
    # The errors are carried too: each direction of `spread` must change the curve as before.
    changes = end.spread.T @ curve.slopes_at(end.point, few.columns)
    spread = np.zeros(end.spread.shape)
    spread[~end.on_bound] = _combination(
        curve.slopes_at(point, rows.columns)[~end.on_bound], changes
    )
    if not np.isfinite(spread * np.nan_to_num(shifted.error_scale)).all():
        return None
    if rival:
        other = _carried_back(curve, few, rival.points[0], column, origin)
        rival = None if other is None else CurveFits(other[None], rival.misfits)
    fits = CurveFits(point[None], shifted.found.fits.misfits[:1])
    found = replace(shifted.found, fits=fits, rows=rows, from_start=None)
    jumps = tuple(jump.moved((point - end.point)[jump.place]) for jump in end.jumps)
    end = replace(end, point=point, spread=spread, jumps=jumps)
    return replace(shifted, end=end, found=found, rival=rival)


def _carried_back(
    curve: Curve, rows: Sample, point: Array, column: int, origin: float
) -> Array | None:
    """Returns the parameters that give the same curve once `origin` is added to the column.

    A parameter is NaN if a float cannot hold it. None means that the formula has no such curve.
    """
    rates = _drift(curve, rows, point, column)
    if rates is None:
        return None
    carried, fitted = point.copy(), curve.values(point, rows.columns)
    columns = _moved(rows, column, origin).columns
    drifting = [place for place in curve.others if rates[place]]
    for place in drifting:
        doubled = np.where(np.arange(curve.size) == place, 2 * point, point)
        faster = _drift(curve, rows, doubled, column)
        if faster is not None and math.isclose(faster[place], 2 * rates[place], rel_tol=1e-3):
            # It is a factor of an exponential.
            carried[place] = point[place] * np.exp(rates[place] / point[place] * origin) or np.nan
        else:
            carried[place] += rates[place] * origin
    if not np.isfinite(carried).all():
        return np.where(np.isfinite(carried), carried, np.nan)
    linear = np.array([place for place in curve.linear if rates[place]], int)
    carried[linear] = 0
    basis = curve.slopes_at(carried, columns)[linear]
    sizes = np.abs(basis).max(axis=1)
    is_lost = ~np.isfinite(sizes) | ~np.isfinite(np.abs(fitted).max() / sizes)
    if is_lost.any():
        carried[linear[is_lost]] = np.nan
        return carried
    carried[linear] = _combination(basis, fitted - curve.values(carried, columns))

    def is_the_same_curve(point: Array) -> bool:
        gaps = curve.values(point, columns) - fitted
        return bool(np.abs(gaps).max() <= 100 * _ROUNDING * np.ptp(fitted))

    if not is_the_same_curve(carried):
        return None
    for place in drifting:
        # A phase has gained a great many whole turns.
        turned = carried.copy()
        turned[place] = math.remainder(carried[place], math.tau)
        if is_the_same_curve(turned):
            carried = turned
    return carried


def _drift(curve: Curve, rows: Sample, point: Array, column: int) -> Array | None:
    """Returns how fast each parameter must change to keep the curve while the column grows."""
    (along,) = values_of(curve, gradient(curve.value, [curve.inputs[f"x{column}"]]), rows, point)
    slopes, allowed = curve.slopes_at(point, rows.columns), _ROUNDING * np.abs(along).max()
    rates = _combination(slopes, -along)
    if not np.abs(rates @ slopes + along).max() <= allowed:
        return None
    return np.where(np.abs(rates) * np.abs(slopes).max(axis=1) > allowed, rates, 0)


def _combination(basis: Array, wanted: Array) -> Array:
    """Returns the least-squares coefficients of vectors whose squares may overflow.

    They are NaN if a vector is not finite.
    """
    if not (np.isfinite(basis).all() and np.isfinite(wanted).all()):
        return np.full((len(basis), *wanted.shape[:-1]), np.nan)
    sizes = np.abs(basis).max(axis=1)
    sizes[sizes == 0] = 1
    return np.asarray((np.linalg.lstsq(basis.T / sizes, wanted.T, rcond=1e-14)[0].T / sizes).T)
