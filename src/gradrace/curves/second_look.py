"""Searches again where the residuals of all rows still hold a wave or a peak.

The search screens its starts on a few rows, which lose what is fast, narrow or faint. Here it gets
rows that cannot lose it: they are drawn where the leftover is, and their targets are the fitted
curve plus the leftover, without noise. What it finds there is then judged on all rows.
A wave that shows only in a window is also fitted there, and then followed outwards.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from gradrace.base.arrays import Array
from gradrace.curves.aiming import aimed_starts
from gradrace.curves.grouped import GroupedCurve
from gradrace.curves.least_squares import Curve, Sample
from gradrace.curves.leftovers import Leftover, doubtful_spaces, find_leftovers, spectrum_for
from gradrace.curves.levenberg_marquardt import CurveFits, descend
from gradrace.curves.search import (
    Found,
    Hint,
    distinct,
    followed_outwards,
    is_same,
    screening_rows,
    search,
)

# So many of a search's best fits are continued on all rows, for at most so many steps.
_CANDIDATES, _MOST_STEPS = 2, 40
# A candidate is tried on all rows if it takes up at least this share of the leftover.
_LEAST_SHARE = 0.05
# A local wave is followed onto stretches that each have so many times the rows of the last.
_GROWTH = 1.7


@np.errstate(all="ignore")
def look_again(curve: Curve, rows: Sample, point: Array, first: Found, seed: int) -> Found | None:
    """Returns a better fit than `point`, which is where the `first` search led on all rows."""
    # The search of a grouped curve has looked again at each group.
    if not curve.others or isinstance(curve, GroupedCurve):
        return None
    # A search that saw all rows has still taken its frequencies from one column at a time.
    if len(rows) <= screening_rows(curve) and not doubtful_spaces(curve, rows, point):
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
    for leftover in find_leftovers(curve, rows, point, rows.targets - fitted):
        few = _focused(curve, rows, point, fitted, leftover, rng)
        hint = _hint(curve, rows, point, leftover, rng)
        found = _searched(curve, few, hint, rng)
        leaders = distinct(found.fits, few, _CANDIDATES)
        limit = (1 - _LEAST_SHARE) * curve.misfit(point, few)
        starts = leaders.points[leaders.misfits < limit]
        if leftover.distances is not None:
            starts = np.vstack([starts, _from_window(curve, rows, leftover.distances, hint, rng)])
        if not len(starts):
            continue
        fits = descend(curve, rows, starts, _MOST_STEPS, 1e-10)
        fits = fits.joined(CurveFits(point[None], misfits)).best()
        if not is_same(fits.misfits[:1], misfit, rows)[0]:
            return Found(fits, rows, found.drawn, found.followed, found.agreeing)
    return None


def _hint(
    curve: Curve, rows: Sample, point: Array, leftover: Leftover, rng: np.random.Generator
) -> Hint:
    """Returns what the fit so far and the leftover tell a further search."""
    spectrum = spectrum_for(curve, rows, leftover)
    if not leftover.direction:
        return Hint(point, spectrum)
    at_wave = rows.picked(rng.choice(np.flatnonzero(leftover.values), screening_rows(curve)))
    return Hint(point, spectrum, aimed_starts(curve, at_wave, point, leftover.direction))


def _searched(curve: Curve, rows: Sample, hint: Hint, rng: np.random.Generator) -> Found:
    """Returns what a search finds from the hint, without the user's start."""
    return search(curve, rows, np.full(curve.size, np.nan), int(rng.integers(2**32)), hint)


def _from_window(
    curve: Curve, rows: Sample, distances: Array, hint: Hint, rng: np.random.Generator
) -> Array:
    """Returns fits of a local wave's own rows, after they were followed onto ever more rows."""
    nearest_first = distances.argsort()
    inside = max(int((distances < 1).sum()), 4 * curve.size)

    def stretches() -> Iterator[Sample]:
        length = _GROWTH * inside
        while length < len(rows):
            yield rows.picked(nearest_first[: int(length)])
            length *= _GROWTH

    window = rows.picked(nearest_first[:inside])
    # The hint's spectrum is counted over the span of all rows, and so does not hold here.
    found = _searched(curve, window, replace(hint, spectrum=None), rng)
    return followed_outwards(curve, distinct(found.fits, window, _CANDIDATES), stretches()).points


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
