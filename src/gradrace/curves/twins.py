"""Chooses among fits that give the same curve, as when a sign turns or two terms swap."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import combinations

import numpy as np

from gradrace.base.arrays import Array
from gradrace.curves.least_squares import Curve, Sample
from gradrace.curves.levenberg_marquardt import CurveFits
from gradrace.curves.search import Found, is_same, terms_of

# Distances to the start that differ by less are equal.
_NEARER = 1e-3
# With more parameters than this that are not linear, pairs of them are not changed together.
_MOST_FOR_PAIRS = 12
# With more than this, as groups have, none are. Each group's own search has heeded the start.
_MOST_FOR_CHANGES = 100


def preferred(curve: Curve, found: Found, fits: CurveFits, start: Array) -> Array:
    """Returns the best of the fits. Among equals, that is the one nearest the user's start.

    `start` has NaN for each parameter that the user left open.
    """
    rows, lowest = found.rows, float(fits.misfits.min())
    fits = found.from_start.joined(fits) if found.from_start else fits
    equals = fits.points[is_same(fits.misfits, lowest, rows)]
    if np.isnan(start).all() or len(curve.others) > _MOST_FOR_CHANGES:
        return _plainest(curve, rows, np.vstack([fits.best(1).points, equals]), lowest)
    best = _plainest(curve, rows, equals, lowest)
    for _ in curve.others:
        changed = np.array(list(_changes(curve, best, start))).clip(*curve.box)
        twins, misfits = curve.solved(changed, rows)
        choices = np.vstack([best, equals, twins[is_same(misfits, lowest, rows)]])
        distances = _distances(choices, start)
        nearest = int(np.argmax(distances <= distances.min() + _NEARER))
        if nearest == 0:
            break
        best = choices[nearest]
    return best


def _distances(points: Array, start: Array) -> Array:
    """Returns each point's distance to the start. Parameters count alike, whatever their units."""
    is_given = ~np.isnan(start)
    values, wanted = points[:, is_given], start[is_given]
    sizes = np.abs(np.vstack([values, wanted])).max(axis=0)
    return np.asarray((np.abs(values - wanted) / np.where(sizes == 0, 1, sizes)).sum(axis=1))


def _changes(curve: Curve, point: Array, start: Array) -> Iterator[Array]:
    """Yields changes that may leave the curve as it is, once the linear parameters follow."""

    def changed(places: list[int], values: Array | float) -> Array:
        copy = point.copy()
        copy[places] = values
        return copy

    for place in curve.others:
        value, wanted = point[place], np.nan_to_num(start[place])
        yield changed([place], -value)
        for phase in (value, value + math.pi):
            yield changed([place], wanted + math.remainder(phase - wanted, math.tau))
    for first, second in combinations(curve.others[:_MOST_FOR_PAIRS], 2):
        yield changed([first, second], -point[[first, second]])
    yield from point[swaps_of(curve)]


def swaps_of(curve: Curve) -> Array:
    """Returns orders of the parameters in which two that are not linear, or two terms, swap."""
    terms = [np.flatnonzero(term).tolist() for term in terms_of(curve)]
    pairs = list(combinations([[place] for place in curve.others[:_MOST_FOR_PAIRS]], 2))
    for ours, theirs in combinations(terms[:_MOST_FOR_PAIRS], 2):
        if len(ours) == len(theirs) > 1:
            pairs.append((ours, theirs))
    orders = np.tile(np.arange(curve.size), (len(pairs), 1))
    for order, (ours, theirs) in zip(orders, pairs, strict=True):
        order[ours + theirs] = theirs + ours
    return orders


def _plainest(curve: Curve, rows: Sample, equals: Array, lowest: float) -> Array:
    """Returns the twin with the fewest negative values, and with phases between -π and π."""

    def negatives(points: Array) -> tuple[Array, Array]:
        """Counts the negative parameters: those that are not linear, and those that are."""
        return (points[..., curve.others] < 0).sum(-1), (points[..., curve.linear] < 0).sum(-1)

    def has_the_same_values(point: Array) -> bool:
        tolerance = 1e-4 * rows.target_norm / len(rows) ** 0.5
        ours, theirs = (curve.values(one, rows.columns) for one in (point, first))
        return np.allclose(ours, theirs, 0, tolerance)

    best = first = equals[np.lexsort(negatives(equals)[::-1])[0] if curve.others else 0]
    for place in curve.others:
        value = best[place]
        half_turned = math.remainder(value + math.pi, math.tau)
        turned = math.remainder(value, math.tau), abs(value), half_turned
        for other in turned if curve.uses("sin", "cos", "tan") else [abs(value)]:
            trial = np.where(np.arange(len(best)) == place, other, best)
            if other == best[place] or (trial != trial.clip(*curve.box)).any():
                continue
            (trial,), misfits = curve.solved(trial[None], rows)
            if not is_same(misfits, lowest, rows)[0]:
                continue
            fewer_negatives = negatives(best)[1] - negatives(trial)[1]
            is_tidier = abs(best[place]) > math.pi or other == abs(best[place])
            is_plainer = fewer_negatives > 0 or (fewer_negatives == 0 and is_tidier)
            if (is_plainer or other == -value) and has_the_same_values(trial):
                best = trial
    return np.asarray(best)
