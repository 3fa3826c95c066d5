"""Searches many small groups of rows at once, each for its own best fit.

On a few dozen rows, a search spends its time in Python and not in arithmetic. So all groups take
their steps in the same calls. They also lend each other their best fits as starts, which lets a
first round draw fewer. A group that is still in doubt then gets rounds of the usual size.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from gradrace.base.arrays import Array
from gradrace.curves.least_squares import Curve, Sample
from gradrace.curves.levenberg_marquardt import CurveFits, descend
from gradrace.curves.search import (
    FEW_STEPS,
    FEW_TO_DRAW,
    LEADERS,
    LOOSE,
    MANY_STEPS,
    POOR,
    TIGHT,
    Effort,
    Found,
    distinct,
    effort_for,
    is_same,
    screening_rows,
    varied,
)
from gradrace.curves.stack import Stack
from gradrace.curves.starts import Starts

# With fewer groups than this, each has a search of its own.
_FEWEST_GROUPS = 12
# The first round draws this share of a usual round's starts, and follows this share of them.
_FIRST_DRAWN, _FIRST_FOLLOWED = 1 / 6, 1 / 3
# Of the other groups' best fits.
_BORROWED = Effort(drawn=32, stepped=4, followed=2)
# A group is in doubt unless this share of the starts that were followed reached its best fit.
_CONVINCING = 0.6
_MOST_ROUNDS = 4
# Starts are drawn and screened for so many points at a time.
_POINTS_AT_ONCE = 8192


@np.errstate(all="ignore")
def search_side_by_side(
    curve: Curve, groups: Sequence[Sample], start: Array, seed: int
) -> dict[int, Found]:
    """Returns what was found for the groups that can be searched together, by their places.

    Waves and large groups are left out, since their searches look at spectra and residuals.
    """
    small = [at for at, rows in enumerate(groups) if len(rows) <= screening_rows(curve)]
    if curve.has_waves or not curve.others or len(small) < _FEWEST_GROUPS:
        return {}
    found = _Searches(curve, [groups[at] for at in small], start, seed).run()
    return {at: one for at, one in zip(small, found, strict=True) if len(one.fits.points)}


class _Searches:
    """The searches of all groups. Starts are (groups, starts, parameters)."""

    def __init__(self, curve: Curve, groups: list[Sample], start: Array, seed: int) -> None:
        self._curve, self._groups, self._start = curve, groups, start
        self._stack, self._rng = Stack.of(groups), np.random.default_rng(seed)
        self._pools = [CurveFits(np.zeros((0, curve.size)), np.zeros(0))] * len(groups)
        self._drawn = np.zeros(len(groups), int)

    def run(self) -> list[Found]:
        usual, everyone = effort_for(self._curve), np.arange(len(self._groups))
        shares = _FIRST_DRAWN, _FIRST_FOLLOWED, _FIRST_FOLLOWED
        first = Effort(*(round(count * share) for count, share in zip(usual, shares, strict=True)))
        self._round(everyone, self._own_starts(everyone, first.drawn), first)
        improved = self._round(everyone, self._borrowed_starts(), _BORROWED)
        doubtful = np.union1d(improved, everyone[list(map(self._is_doubtful, everyone.tolist()))])
        for _ in range(_MOST_ROUNDS):
            if len(doubtful):
                doubtful = self._round(doubtful, self._own_starts(doubtful, usual.drawn), usual)
        return [
            Found(pool, rows, int(self._drawn[at]), len(pool.points), self._agreeing(at))
            for at, (pool, rows) in enumerate(zip(self._pools, self._groups, strict=True))
        ]

    def _agreeing(self, group: int) -> int:
        misfits = self._pools[group].misfits
        return int(is_same(misfits, misfits.min(initial=np.inf), self._groups[group]).sum())

    def _is_doubtful(self, group: int) -> bool:
        """Returns whether it needs a whole round. A poor fit always does, since it has rivals."""
        misfits, rows = self._pools[group].misfits, self._groups[group]
        is_convincing = self._agreeing(group) > _CONVINCING * len(misfits)
        if not is_convincing or len(self._curve.others) > FEW_TO_DRAW:
            return True
        away = rows.targets - np.average(rows.targets, weights=rows.weights)
        return bool(misfits[0] > POOR * (rows.row_weights @ away**2))

    def _own_starts(self, groups: Array, count: int) -> Array:
        """Draws each group's starts. Half vary its best fits, and a quarter keep the user's."""
        starts = np.full((len(groups), count, self._curve.size), np.nan)
        starts[:, -(count // 4) :] = self._start
        for kept, group in zip(starts, groups, strict=True):
            rows, pool = self._groups[group], self._pools[group]
            if len(pool.points):
                leaders = distinct(pool, rows, LEADERS).points
                kept[: count // 2] = varied(self._curve, leaders, count // 2, self._rng)
        for part in _parts(len(groups), count):
            own_rows, kept = [self._groups[group] for group in groups[part]], starts[part]
            drawn = Starts(self._curve, own_rows, np.concatenate(kept), self._rng).drawn()
            kept[:] = drawn.reshape(kept.shape)
        return starts

    def _borrowed_starts(self) -> Array:
        unknown = np.full(self._curve.size, np.nan)
        bests = np.array([pool.points[0] if len(pool.points) else unknown for pool in self._pools])
        return np.asarray(bests[self._rng.integers(len(bests), size=(len(bests), _BORROWED.drawn))])

    def _round(self, groups: Array, starts: Array, effort: Effort) -> Array:
        """Follows ever fewer starts ever further, and returns the groups whose best fit fell."""
        parts = _parts(len(groups), effort.drawn)
        promising = np.vstack(
            [self._screened(groups[at], starts[at], effort.stepped) for at in parts]
        )
        begun = _best(self._descended(groups, promising, FEW_STEPS, LOOSE), effort.followed)
        ends = self._descended(groups, begun, MANY_STEPS, TIGHT)
        self._drawn[groups] += effort.drawn
        improved = []
        for group, *own in zip(groups, *ends, strict=True):
            before = self._pools[group].misfits.min(initial=np.inf)
            self._pools[group] = pool = self._pools[group].joined(CurveFits(*own)).best()
            if len(pool.points) and not is_same(before, pool.misfits[0], self._groups[group]):
                improved.append(group)
        return np.array(improved, int)

    def _screened(self, groups: Array, starts: Array, count: int) -> Array:
        """Returns the best of each half, since varied leaders would crowd out the fresh starts."""
        stack = self._stack.for_points(groups.repeat(starts.shape[1]))
        points, misfits = self._curve.solved(starts.reshape(-1, self._curve.size), stack)
        fits = CurveFits(points.reshape(starts.shape), misfits.reshape(len(groups), -1))
        halves = np.array_split(np.arange(starts.shape[1]), 2)
        return np.hstack([_best(fits.picked((slice(None), half)), count // 2) for half in halves])

    def _descended(self, groups: Array, starts: Array, most: int, tolerance: float) -> CurveFits:
        stack = self._stack.for_points(groups.repeat(starts.shape[1]))
        ends = descend(self._curve, stack, starts.reshape(-1, self._curve.size), most, tolerance)
        return CurveFits(ends.points.reshape(starts.shape), ends.misfits.reshape(len(groups), -1))


def _parts(groups: int, starts_of_each: int) -> list[slice]:
    """Divides the groups into parts whose starts stay in the processor's cache."""
    size = max(_POINTS_AT_ONCE // starts_of_each, 1)
    return [slice(first, first + size) for first in range(0, groups, size)]


def _best(fits: CurveFits, count: int) -> Array:
    """Returns so many of the lowest points of each group."""
    order = fits.misfits.argsort(axis=1, kind="stable")[:, :count]
    return np.take_along_axis(fits.points, order[..., None], axis=1)
