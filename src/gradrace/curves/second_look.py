"""Searches again where the residuals of all rows still hold a wave or a peak.

The search screens its starts on a few rows, which lose what is fast, narrow or faint. Here it gets
rows that cannot lose it: they are drawn where the leftover is, and their targets are the fitted
curve plus the leftover, without noise. What it finds there is then judged on all rows.
"""

from __future__ import annotations

import numpy as np

from gradrace.base.arrays import Array
from gradrace.curves.least_squares import Curve, Sample
from gradrace.curves.leftovers import Leftover, find_leftovers, spectrum_for
from gradrace.curves.levenberg_marquardt import CurveFits, descend
from gradrace.curves.search import Found, Hint, distinct, is_same, screening_rows, search

# So many of a search's best fits are continued on all rows, for at most so many steps.
_CANDIDATES, _MOST_STEPS = 2, 40
# A candidate is tried on all rows if it takes up at least this share of the leftover.
_LEAST_SHARE = 0.05


@np.errstate(all="ignore")
def look_again(curve: Curve, rows: Sample, point: Array, first: Found, seed: int) -> Found | None:
    """Returns a better fit than `point`, which is where the `first` search led on all rows."""
    if not curve.others or len(rows) <= screening_rows(curve):
        return None
    rng, found = np.random.default_rng(seed), None
    drawn, followed = first.drawn, first.followed
    # Each round may place one more term.
    for _ in curve.others:
        if not (better := _improved(curve, rows, point, rng)):
            break
        drawn, followed = drawn + better.drawn, followed + better.followed
        point = better.fits.points[0]
        found = Found(better.fits, rows, drawn, followed, better.agreeing)
    return found


def _improved(curve: Curve, rows: Sample, point: Array, rng: np.random.Generator) -> Found | None:
    """Returns the first better fit that a search aimed at one of the leftovers finds."""
    fitted = curve.values(point, rows.columns)
    (misfit,) = misfits = curve.misfits(point[None], rows)
    if not np.isfinite(misfit) or is_same(misfits, 0.0, rows)[0]:
        return None
    for leftover in find_leftovers(curve, rows, rows.targets - fitted):
        few = _focused(curve, rows, point, fitted, leftover, rng)
        hint = Hint(point, spectrum_for(curve, rows, leftover))
        found = search(curve, few, np.full(curve.size, np.nan), int(rng.integers(2**32)), hint)
        leaders = distinct(found.fits, few, _CANDIDATES)
        limit = (1 - _LEAST_SHARE) * curve.misfit(point, few)
        starts = leaders.points[leaders.misfits < limit]
        if not len(starts):
            continue
        fits = descend(curve, rows, starts, _MOST_STEPS, 1e-10)
        fits = fits.joined(CurveFits(point[None], misfits)).best()
        if not is_same(fits.misfits[:1], misfit, rows)[0]:
            return Found(fits, rows, found.drawn, found.followed, found.agreeing)
    return None


def _focused(
    curve: Curve,
    rows: Sample,
    point: Array,
    fitted: Array,
    leftover: Leftover,
    rng: np.random.Generator,
) -> Sample:
    """Returns an importance sample, whose weights make it stand for all rows.

    A third of it lies at the leftover, a third where the parameters act, so that a peak which
    is already fitted stays, and a third anywhere.
    """
    slopes = np.nan_to_num(np.abs(curve.slopes_at(point, rows.columns)), posinf=0)
    influence = (1 / (slopes @ rows.row_weights + 1e-300)) @ slopes
    parts = (rows.row_weights * part for part in (np.abs(leftover.values), influence, 1))
    chances = np.sum([part / (part.sum() or 1) for part in parts], axis=0)
    chances /= chances.sum()
    ends = rows.outermost()
    count = max(screening_rows(curve) - len(ends), len(ends))
    steps = (np.arange(count) + rng.random(count)) / count
    places = chances.cumsum().searchsorted(steps).clip(max=len(rows) - 1)
    factors = np.append(1 / (count * chances[places]), np.ones(len(ends)))
    clean = Sample(rows.columns, fitted + leftover.values, rows.weights)
    return clean.picked(np.append(places, ends), factors)
