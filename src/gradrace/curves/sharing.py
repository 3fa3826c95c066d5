"""The search for the best fit of a grouped curve, whose groups share some parameters.

Starts for hundreds of parameters cannot be drawn together. But the base curve can be searched on
all rows and on each group alone, which gives starts. And once the shared parameters are held, each
group is a small problem of its own, whose search frees it from a wrong valley.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from gradrace.base.arrays import Array
from gradrace.curves.grouped import GroupedCurve
from gradrace.curves.least_squares import Curve, Sample, with_box
from gradrace.curves.levenberg_marquardt import CurveFits, descend
from gradrace.curves.search import (
    FEW_STEPS,
    LEADERS,
    LOOSE,
    MANY_STEPS,
    TIGHT,
    Found,
    distinct,
    effort_for,
    is_same,
    screening_rows,
    search,
    solve_linear,
)
from gradrace.curves.second_look import look_again
from gradrace.curves.side_by_side import search_side_by_side
from gradrace.curves.stack import rows_by_code
from gradrace.curves.starts import Starts
from gradrace.curves.twins import preferred
from gradrace.notation.groups import SHARED
from gradrace.tracing.program import Program
from gradrace.tracing.value import variable

# Starts are drawn for the base curve until they make so many cells of all blocks' factors.
_CELLS_FOR_STARTS = 2_000_000
# So many groups lend their own values of the shared parameters to a start.
_LENDERS = 8
# The groups are searched anew under so many of the best fits, if they are few.
_VALLEYS, _FEW_GROUPS = 3, 30
_MOST_ROUNDS = 6


@np.errstate(all="ignore")
def search_shared(curve: GroupedCurve, rows: Sample, start: Array, seed: int) -> Found:
    """Searches for the best fit. `start` holds the values that the user gave, and otherwise NaN."""
    if not curve.others:
        return solve_linear(curve, rows)
    return _SharedSearch(curve, rows, start, seed).run()


def groups_of(curve: GroupedCurve, rows: Sample) -> list[Array]:
    """Returns the places of each block's rows."""
    return rows_by_code(rows.columns[curve.base.width + curve.main].astype(int), len(curve.own))


def alone(curve: GroupedCurve, rows: Sample, point: Array) -> tuple[Curve, Sample]:
    """Returns the base curve with all but a block's own parameters held, and all rows for it.

    A parameter that follows another grouping column differs within a block. It becomes a column.
    """
    base, families = curve.base, curve.equation.families
    crossed = np.flatnonzero(~curve.is_own & np.not_equal(curve.equation.follows, SHARED))
    columns = np.vstack([rows.columns[: base.width], point[curve.places(rows.columns)[crossed]]])
    if len(crossed):
        inputs = {f"p{at}": variable(f"x{base.width + new}") for new, at in enumerate(crossed)}
        base = Curve(Program.record(base.model.applied(inputs)), base.size, len(columns))
    low, high = _widest(curve)
    low[families[curve.border]] = high[families[curve.border]] = point[curve.border]
    return with_box(base, low, high), Sample(columns, rows.targets, rows.weights, rows.repeats)


def _widest(curve: GroupedCurve) -> tuple[Array, Array]:
    """Returns the bounds of the base's parameters that hold those of every level."""
    (low, high), firsts = curve.box, curve.equation.firsts
    return np.minimum.reduceat(low, firsts), np.maximum.reduceat(high, firsts)


class _SharedSearch:
    """Follows starts of all parameters, and then searches each group again under the best."""

    def __init__(self, curve: GroupedCurve, rows: Sample, start: Array, seed: int) -> None:
        self._curve, self._rows, self._start, self._seed = curve, rows, start, seed
        self._rng, self._members = np.random.default_rng(seed), groups_of(curve, rows)
        self._base = with_box(curve.base, *_widest(curve))
        self._base_start = np.fmax.reduceat(start, curve.equation.firsts)
        width = self._base.width
        self._pooled = Sample(rows.columns[:width], rows.targets, rows.weights, rows.repeats)

    def run(self) -> Found:
        curve, rows, effort = self._curve, self._rows, effort_for(self._base)
        block_cells = (curve.own.shape[1] + len(curve.border) + 1) * (curve.base.size + 1)
        count = int(np.clip(_CELLS_FOR_STARTS // (len(curve.own) * block_cells), 8, effort.drawn))
        few = self._thinned()
        drawn = CurveFits(*curve.solved(self._drawn(count), few))
        promising = drawn.best(max(count * effort.stepped // effort.drawn, LEADERS)).points
        fitted = np.vstack([np.zeros((0, curve.size)), *self._from_fits()]).clip(*curve.box)
        begun = descend(curve, few, np.vstack([fitted, promising]), FEW_STEPS, LOOSE)
        is_few = len(curve.own) <= _FEW_GROUPS
        followed = begun.best(effort.followed if is_few else LEADERS).points
        if few is not rows:
            # The few rows may have lost a narrow peak, which the fitted starts still hold.
            followed = (
                CurveFits(*curve.solved(np.vstack([followed, fitted]), rows)).best(LEADERS).points
            )
        fits = descend(curve, rows, followed, MANY_STEPS, TIGHT).best()
        for leader in distinct(fits, rows, _VALLEYS if is_few else 1).points:
            fits = self._regrouped(leader).joined(fits)
        fits = fits.best()
        agreeing = int(is_same(fits.misfits, fits.misfits.min(initial=np.inf), rows).sum())
        return Found(fits, rows, count + len(fitted), len(fits.points), agreeing)

    def _thinned(self) -> Sample:
        """Returns as many rows of each group as starts are screened on."""
        most = screening_rows(self._base)
        if max(map(len, self._members)) <= most:
            return self._rows
        some = [self._rng.permutation(places)[:most] for places in self._members]
        return self._rows.picked(np.sort(np.concatenate(some)))

    def _drawn(self, count: int) -> Array:
        """Draws starts that are the same in all groups, apart from the user's values."""
        unknown = np.full((count, self._base.size), np.nan)
        starts = Starts(self._base, [self._pooled], unknown, self._rng).drawn()
        starts = starts[:, self._curve.equation.families]
        np.copyto(starts[: count // 4], self._start, where=~np.isnan(self._start))
        return np.asarray(starts.clip(*self._curve.box))

    def _from_fits(self) -> Iterator[Array]:
        """Yields starts from the base curve's fit to all rows, and from its fit to each group."""
        curve, families = self._curve, self._curve.equation.families
        pooled = search(self._base, self._pooled, self._base_start, self._seed).fits
        yield distinct(pooled, self._pooled, LEADERS).points[:, families]
        members = self._members
        if self._base_is_linear_within_groups():
            # The groups then have only the shared values to offer.
            members = [members[at] for at in self._rng.permutation(len(members))[:_LENDERS]]
        bests = self._each(self._base, self._pooled, members, self._base_start)
        is_found = np.asarray(~np.isnan(bests).any(axis=1))
        if not is_found.any():
            return
        middle = np.median(bests[is_found], axis=0)
        lent = np.vstack([middle, self._rng.permutation(bests[is_found])[:_LENDERS]])[:, families]
        if members is self._members:
            lent[:, curve.own] = np.where(is_found[:, None], bests, middle)[:, curve.is_own]
        yield lent

    def _base_is_linear_within_groups(self) -> bool:
        return bool(self._curve.is_linear[self._curve.own].all())

    def _each(self, curve: Curve, rows: Sample, members: Sequence[Array], start: Array) -> Array:
        """Returns each group's best fit of a curve like the base, or NaN where none is found."""
        groups = {at: rows.picked(places) for at, places in enumerate(members) if len(places)}
        together = search_side_by_side(curve, list(groups.values()), start, self._seed)
        bests = np.full((len(members), curve.size), np.nan)
        for place, (at, group) in enumerate(groups.items()):
            found = together.get(place) or search(curve, group, start, self._seed)
            if len(found.fits.points):
                found = look_again(curve, group, found.fits.points[0], found, self._seed) or found
                bests[at] = preferred(curve, found, found.fits, start)
        return bests

    def _regrouped(self, point: Array) -> CurveFits:
        """Searches each group with the shared parameters held, until no group gains by it."""
        curve, rows = self._curve, self._rows
        fit = CurveFits(point[None], curve.misfits(point[None], rows))
        for _ in range(0 if self._base_is_linear_within_groups() else _MOST_ROUNDS):
            point, trial = fit.points[0], fit.points[0].copy()
            held, held_rows = alone(curve, rows, point)
            start = np.where(curve.is_own, self._base_start, held.box.low)
            trial[curve.own] = self._each(held, held_rows, self._members, start)[:, curve.is_own]
            trial = trial.clip(*curve.box)
            is_worse = ~(self._by_group(trial) < self._by_group(point))
            trial[curve.own[is_worse]] = point[curve.own[is_worse]]
            if is_same(fit.misfits, curve.misfit(trial, rows), rows)[0]:
                break
            moved = descend(curve, rows, trial[None], MANY_STEPS, TIGHT)
            if not moved.misfits[0] < fit.misfits[0]:
                break
            fit = moved
        return fit

    def _by_group(self, point: Array) -> Array:
        """Returns each block's residual sum."""
        squares = self._rows.row_weights * self._curve.residuals(point, self._rows) ** 2
        return np.array([squares[places].sum() for places in self._members])
