"""The search for the best fit: many starts, of which ever fewer are followed ever further."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gradrace.base.arrays import Array
from gradrace.curves.least_squares import Curve, Sample
from gradrace.curves.levenberg_marquardt import CurveFits, descend
from gradrace.curves.patterns import is_strong_pattern
from gradrace.curves.spectrum import Spectrum
from gradrace.curves.starts import Starts
from gradrace.tracing.program import in_order


class Effort(NamedTuple):
    """How many starts a round draws, takes a few steps from, and follows to the end."""

    drawn: int
    stepped: int
    followed: int


# For 1, 2, 3 and more parameters that are not linear.
_EFFORTS = Effort(256, 16, 8), Effort(768, 48, 12), Effort(1536, 80, 16), Effort(2048, 112, 16)
# Starts are screened on so few rows, or on so many for each parameter if that is more.
_SCREENING_ROWS, _ROWS_FOR_A_PARAMETER = 256, 12
# End points are compared on at most so many rows.
JUDGING_ROWS = 16_384
# The most steps and the tolerance, for a first look at a start and for following it to the end.
FEW_STEPS, LOOSE = 9, 1e-7
MANY_STEPS, TIGHT = 60, 1e-10
_MOST_ROUNDS = 12
# So many of the best fits are varied in the next round.
LEADERS = 4
# So many first starts that agree make a further round needless, where few parameters are drawn.
_CONVINCING, FEW_TO_DRAW = 6, 2
# A fit is poor if it leaves this share of the targets' variance.
POOR = 0.05
# A wave that leaves a pattern is searched for until so many rounds in a row find nothing.
_PATIENCE_WITH_A_PATTERN = 3
# A drifting wave is followed over these shares of the rows.
_STRETCHES = 0.1, 0.17, 0.3, 0.55, 1
# Of the leaders' variations: the share with a second gap, and the share that is shaken instead,
# with the standard deviation of the shake's logarithm.
_SECOND_GAP, _SHAKEN, _SHAKE = 0.3, 0.2, 0.2


@dataclass(frozen=True)
class Found:
    """The result of a search."""

    # Every end point, from the best, as judged on `rows`.
    fits: CurveFits
    rows: Sample
    # How many starts were drawn and followed to the end, and how many of those reached the best.
    drawn: int
    followed: int
    agreeing: int
    # Where the user's start led.
    from_start: CurveFits | None = None


@dataclass(frozen=True)
class Hint:
    """What an earlier fit gives to a further search."""

    # The earlier fit, whose terms are redrawn one at a time.
    point: Array
    # The frequencies that all rows show, and the few rows of a search cannot.
    spectrum: Spectrum | None
    # Starts that are aimed at a wave, with NaN where a value is to be drawn.
    aimed: Array | None = None


def effort_for(curve: Curve) -> Effort:
    """Returns the size of a round, for a curve with parameters that are not linear."""
    return _EFFORTS[min(len(curve.others), len(_EFFORTS)) - 1]


def screening_rows(curve: Curve) -> int:
    """Returns the number of rows on which starts are tried."""
    return max(_SCREENING_ROWS, _ROWS_FOR_A_PARAMETER * curve.size)


@np.errstate(invalid="ignore")
def is_same(misfits: Array, misfit: float, rows: Sample) -> Array:
    """Flags the residual sums that differ from `misfit` only by unfinished steps and rounding."""
    allowed = 1e-6 * misfit**0.5 + 1e-10 * rows.target_norm
    return np.asarray(np.abs(misfits**0.5 - misfit**0.5) <= allowed)


def distinct(fits: CurveFits, rows: Sample, most: int) -> CurveFits:
    """Returns the best few fits whose residual sums differ."""
    fits, places = fits.best(), list[int]()
    for place, misfit in enumerate(fits.misfits):
        if len(places) < most and not is_same(fits.misfits[places], misfit, rows).any():
            places.append(place)
    return fits.picked(places)


@np.errstate(all="ignore")
def search(curve: Curve, rows: Sample, start: Array, seed: int, hint: Hint | None = None) -> Found:
    """Searches for the best fit. `start` holds the values that the user gave, and otherwise NaN."""
    rng = np.random.default_rng(seed)
    rows = _evenly_thinned(rows, JUDGING_ROWS, rng)
    if not curve.others:
        return solve_linear(curve, rows)
    return _Search(curve, rows, start, rng, hint).run()


def solve_linear(curve: Curve, rows: Sample) -> Found:
    """Returns the fit of a curve that is linear in all its parameters, which needs no search."""
    zeros = np.zeros((1, curve.size)).clip(*curve.box)
    return Found(descend(curve, rows, zeros, 5, 1e-12).best(), rows, 1, 1, 1)


class _Search:
    """Draws starts in rounds, until further rounds find nothing better."""

    def __init__(
        self, curve: Curve, rows: Sample, start: Array, rng: np.random.Generator, hint: Hint | None
    ) -> None:
        self._curve, self._rows, self._start, self._rng = curve, rows, start, rng
        self._effort = effort_for(curve)
        # All end points so far, and the residuals of the best.
        self._pool = CurveFits(np.zeros((0, curve.size)), np.zeros(0))
        self._residuals = rows.targets - np.median(rows.targets)
        self._from_start: CurveFits | None = None
        self._target_spectra: dict[int, Spectrum] = {}
        self._aimed = hint.aimed if hint else None
        if hint:
            self._pool = CurveFits(*curve.solved(hint.point[None], rows)).best()
        if hint and hint.spectrum:
            self._target_spectra = dict.fromkeys(map(id, in_order([curve.value])), hint.spectrum)
        self._drawn = self._followed = self._agreeing = self._fruitless_rounds = 0
        self._misses_a_wave = False

    def run(self) -> Found:
        for number in range(_MOST_ROUNDS):
            few = _thinned_by_residuals(
                self._rows, screening_rows(self._curve), self._residuals, self._rng
            )
            screened = CurveFits(*self._curve.solved(self._starts(number, few), few))
            if number == 0 and not np.isnan(self._start).all():
                self._follow_users_start(screened)
            promising = self._promising(screened)
            if not len(promising):
                continue
            reached = self._add(self._ends(promising, few), is_first=number == 0)
            is_convincing = number == 0 and few is self._rows and reached >= _CONVINCING
            if len(self._pool.points) and self._is_done(is_convincing):
                break
        counts = self._drawn, self._followed, self._agreeing
        return Found(self._pool.best(), self._rows, *counts, self._from_start)

    def _starts(self, number: int, few: Sample) -> Array:
        """Draws a round's starts.

        The first half varies the best fits so far. The next quarter follows a hint's aimed starts.
        In the first round, the last quarter keeps the user's values.
        """
        curve, rows, count = self._curve, self._rows, self._effort.drawn
        kept = np.full((count, curve.size), np.nan)
        if len(self._pool.points):
            leaders = distinct(self._pool, rows, LEADERS).points
            kept[: count // 2] = varied(curve, leaders, count // 2, self._rng)
        if self._aimed is not None:
            kept[count // 2 : -(count // 4)] = np.resize(self._aimed, (count // 4, curve.size))
        if number == 0:
            kept[-(count // 4) :] = self._start
        # Frequencies come from the targets and from the residuals in turn.
        if number % 2:
            signal, spectra = Sample(rows.columns, self._residuals), {}
        else:
            signal, spectra = Sample(rows.columns, rows.targets), self._target_spectra
        return Starts(curve, [few], kept, self._rng, signal, spectra).drawn()

    def _follow_users_start(self, screened: CurveFits) -> None:
        own = screened.picked(slice(-(self._effort.drawn // 4), None)).best(1).points
        self._from_start = descend(self._curve, self._rows, own, 5 * MANY_STEPS, 1e-12).best()
        self._pool = self._pool.joined(self._from_start)

    def _promising(self, screened: CurveFits) -> Array:
        """Returns the best of each half, since varied leaders would crowd out the fresh starts."""
        half, count = self._effort.drawn // 2, self._effort.stepped // 2
        changed, fresh = screened.picked(slice(half)), screened.picked(slice(half, None))
        return changed.best(count).joined(fresh.best(count)).points

    def _ends(self, starts: Array, few: Sample) -> CurveFits:
        """Follows the starts that do best in a few steps, and judges their ends on all rows."""
        curve, rows = self._curve, self._rows
        begun = descend(curve, few, starts, FEW_STEPS, LOOSE).best(self._effort.followed)
        ends = descend(curve, few, begun.points, MANY_STEPS, TIGHT).best()
        if few is not rows and len(ends.points):
            ends = _on_more_rows(curve, ends, few, rows)
        if self._misses_a_wave:
            ends = ends.joined(_by_stretches(curve, rows, self._effort, self._rng))
        return ends

    def _add(self, ends: CurveFits, is_first: bool) -> int:
        """Adds a round's ends to the pool, and returns how many of them reached the best."""
        curve, rows = self._curve, self._rows
        self._drawn += self._effort.drawn
        self._followed += len(ends.points)
        before = self._pool.misfits.min(initial=np.inf)
        self._pool = pool = self._pool.joined(ends).best()
        if not len(pool.points):
            return 0
        is_better = not (np.isfinite(before) and is_same(pool.misfits[:1], before, rows)[0])
        reached = int(is_same(ends.misfits, pool.misfits[0], rows).sum())
        # Later starts may be variations of the best itself, and so do not count as agreeing.
        if is_better or is_first:
            self._agreeing = max(reached, 1)
        self._fruitless_rounds = 0 if is_better else self._fruitless_rounds + 1
        self._residuals = curve.residuals(pool.points[0], rows)
        is_poor = bool(np.var(self._residuals) > POOR * np.var(rows.targets))
        self._misses_a_wave = (
            curve.has_waves and is_poor and is_strong_pattern(rows, self._residuals)
        )
        return reached

    def _is_done(self, is_convincing: bool) -> bool:
        if self._misses_a_wave and self._fruitless_rounds < _PATIENCE_WITH_A_PATTERN:
            return False
        nonlinear = len(self._curve.others)
        is_exact = is_same(self._pool.misfits[:1], 0.0, self._rows)[0]
        if is_exact or (is_convincing and nonlinear <= FEW_TO_DRAW):
            return True
        # The more parameters are drawn, the more easily a round misses a better valley.
        patience = 1
        if nonlinear > 3 and self._agreeing < 3:
            patience += 1
        if nonlinear > 5:
            patience += 1
        return self._fruitless_rounds >= patience


def _by_stretches(
    curve: Curve, rows: Sample, effort: Effort, rng: np.random.Generator
) -> CurveFits:
    """Fits a wave whose frequency drifts on a short stretch, and follows it onto longer ones."""
    nearest_first = np.abs(rows.columns[0] - rng.choice(rows.columns[0])).argsort()
    lengths = (max(int(share * len(rows)), 4 * curve.size) for share in _STRETCHES)
    stretches = [
        _evenly_thinned(rows.picked(nearest_first[:length]), 2 * _SCREENING_ROWS, rng)
        for length in lengths
    ]
    shortest, unknown = stretches[0], np.full((effort.drawn, curve.size), np.nan)
    starts = Starts(curve, [shortest], unknown, rng).drawn()
    fits = CurveFits(*curve.solved(starts, shortest)).best(effort.stepped)
    fits = followed_outwards(curve, fits, stretches)
    if not len(fits.points):
        return fits
    return descend(curve, rows, fits.points[:1], MANY_STEPS, TIGHT).best()


def followed_outwards(curve: Curve, fits: CurveFits, stretches: Iterable[Sample]) -> CurveFits:
    """Continues the fits on each stretch of rows in turn, so that a wave keeps its phase."""
    for stretch in stretches:
        if len(fits.points):
            fits = descend(curve, stretch, fits.points, 2 * FEW_STEPS, LOOSE).best()
    return fits


def _on_more_rows(curve: Curve, fits: CurveFits, few: Sample, many: Sample) -> CurveFits:
    """Continues the fits that look best on many rows. Those that ended alike share a descent."""
    leaders = distinct(fits, few, len(fits.points))
    _, misfits = curve.solved(leaders.points, many)
    contenders = max((misfits <= 2 * misfits.min()).sum(), 1)
    leaders = leaders.picked(np.argsort(misfits)[: min(LEADERS, contenders)])
    moved = descend(curve, many, leaders.points, MANY_STEPS // 2, TIGHT)
    counts = [is_same(fits.misfits, misfit, few).sum() for misfit in leaders.misfits]
    return moved.picked(np.repeat(np.arange(len(counts)), counts)).best()


def _evenly_thinned(rows: Sample, count: int, rng: np.random.Generator) -> Sample:
    """Returns about so many rows, one from each stretch of the table, and the outermost ones."""
    if len(rows) <= count:
        return rows
    places = (np.arange(count) + rng.random(count)) * (len(rows) / count)
    return rows.picked(np.union1d(places.astype(int).clip(max=len(rows) - 1), rows.outermost()))


def _thinned_by_residuals(
    rows: Sample, count: int, residuals: Array, rng: np.random.Generator
) -> Sample:
    """Returns an importance sample, half of which lies where the residuals are large."""
    if len(rows) <= count:
        return rows
    order, weights = rows.columns[0].argsort(kind="stable"), rows.row_weights
    misses = np.nan_to_num(weights**0.5 * residuals, nan=0, posinf=0, neginf=0)[order]
    misses /= np.abs(misses).max() or 1
    # Neighbours that miss together, as at a narrow peak, stand out from the noise.
    pooled = [np.convolve(misses, np.ones(width), "same") ** 2 / width for width in (1, 5, 25)]
    sizes = np.max(pooled, axis=0) ** 2
    chances = weights[order] / weights.sum() + sizes / (sizes.sum() or 1)
    ends = chances.cumsum() * (count / chances.sum())
    # One from each stretch of the first column.
    places = ends.searchsorted(np.arange(count) + rng.random(count)).clip(max=len(rows) - 1)
    return rows.picked(order[places], chances.sum() / count / chances[places])


def terms_of(curve: Curve) -> list[list[bool]]:
    """For each linear parameter, flags the parameters of the term that it multiplies."""
    needs = [{one.name for one in in_order([curve.slopes[at]])} for at in curve.linear]
    return [[f"p{at}" in names for at in range(curve.size)] for names in needs]


def varied(curve: Curve, leaders: Array, count: int, rng: np.random.Generator) -> Array:
    """Returns copies of the leaders, most of them with gaps of NaN to be drawn again.

    A gap is one parameter, or all those of one term.
    """
    singles = np.eye(curve.size, dtype=bool)[curve.others]
    terms = [term for term in terms_of(curve) if any(term)]
    # A term is three times as likely as a single parameter.
    gaps = np.array([*singles, *terms, *terms, *terms])
    first, second = (gaps[rng.integers(len(gaps), size=count)] for _ in range(2))
    is_open = first | (second & (rng.random((count, 1)) < _SECOND_GAP))
    # Squaring favours the better leaders.
    copies = leaders[(len(leaders) * rng.random(count) ** 2).astype(int)]
    # Two terms that lie on top of each other and nearly cancel are parted by a shake.
    shaken = (copies * np.exp(_SHAKE * rng.normal(size=copies.shape))).clip(*curve.box)
    return np.where(rng.random((count, 1)) < _SHAKEN, shaken, np.where(is_open, np.nan, copies))
