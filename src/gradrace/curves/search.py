"""The search for the best fit: many starts, of which ever fewer are followed ever further."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from gradrace.base.arrays import Array
from gradrace.curves.least_squares import Curve, Sample
from gradrace.curves.levenberg_marquardt import CurveFits, descend
from gradrace.curves.patterns import is_strong_pattern
from gradrace.curves.spectrum import Spectrum
from gradrace.curves.starts import Starts
from gradrace.tracing.program import in_order

# Starts are tried on so few rows, and compared on so many, or on so many for each parameter.
_TRYING_ROWS, JUDGING_ROWS, _ROWS_FOR_A_PARAMETER = 256, 16_384, 12
# By the number of parameters that are not linear, up to 4: the starts that are drawn in a round,
# those that take a few steps, and those that are followed to the end.
_EFFORTS = (256, 16, 8), (768, 48, 12), (1536, 80, 16), (2048, 112, 16)
_FEW_STEPS, _MANY_STEPS = 9, 60
_MOST_ROUNDS, _LEADERS = 12, 4
# So many first starts that agree make a further round needless, where few parameters are drawn.
_CONVINCING = 6


@dataclass(frozen=True)
class Found:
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


def screening_rows(curve: Curve) -> int:
    """Returns the number of rows on which starts are tried."""
    return max(_TRYING_ROWS, _ROWS_FOR_A_PARAMETER * curve.size)


def is_same(misfits: Array, misfit: float, rows: Sample) -> Array:
    """Residual sums that differ by no more than unfinished steps and rounding."""
    with np.errstate(invalid="ignore"):
        return np.asarray(
            np.abs(misfits**0.5 - misfit**0.5) <= 1e-6 * misfit**0.5 + 1e-10 * rows.size
        )


def distinct(fits: CurveFits, rows: Sample, most: int) -> CurveFits:
    fits, places = fits.best(), list[int]()
    for place, misfit in enumerate(fits.misfits):
        if len(places) < most and not is_same(fits.misfits[places], misfit, rows).any():
            places.append(place)
    return fits.picked(places)


@np.errstate(all="ignore")
def search(curve: Curve, every: Sample, start: Array, seed: int, hint: Hint | None = None) -> Found:
    """`start` holds the values that the user gave, and NaN for the others."""
    rng, size = np.random.default_rng(seed), curve.size
    rows = every if len(every) <= JUDGING_ROWS else _thinned(every, JUDGING_ROWS, None, rng)
    if not curve.others:
        fits = descend(curve, rows, np.zeros((1, size)).clip(*curve.box), 5, 1e-12).best()
        return Found(fits, rows, 1, 1, 1)
    count, stepped, followed = _EFFORTS[min(len(curve.others), len(_EFFORTS)) - 1]
    pool, tally = CurveFits(np.zeros((0, size)), np.zeros(0)), np.zeros(2, int)
    # Even rounds share the targets' spectra, under 0. Each odd round has those of its residuals.
    spectra: dict[int, dict[int, Spectrum]] = {}
    errors, agreeing, fruitless, from_start = rows.targets - np.median(rows.targets), 0, 0, None
    is_patterned, has_waves = (
        False,
        any(one.op in ("sin", "cos") for one in in_order([curve.value])),
    )
    if hint:
        pool = CurveFits(*curve.solved(hint.point[None], rows)).best()
    if hint and hint.spectrum:
        spectra[0] = dict.fromkeys(map(id, in_order([curve.value])), hint.spectrum)
    for done in range(_MOST_ROUNDS):
        trying = _thinned(rows, screening_rows(curve), errors, rng)
        kept = np.full((count, size), np.nan)
        if len(pool.points):
            kept[: count // 2] = _with_gaps(
                curve, distinct(pool, rows, _LEADERS).points, count // 2, rng
            )
        kept[count - count // 4 :] = start if not done else np.nan
        signal = Sample(rows.columns, errors if done % 2 else rows.targets)
        points = Starts(
            curve, trying, signal, kept, rng, spectra.setdefault(done % 2 and done, {})
        ).drawn()
        screened = CurveFits(*curve.solved(points, trying))
        # Changed leaders would crowd out the fresh starts.
        halves = screened.picked(slice(count // 2)), screened.picked(slice(count // 2, None))
        chosen = CurveFits.joined(*(half.best(stepped // 2) for half in halves))
        if not done and not np.isnan(start).all():
            own = screened.picked(slice(count - count // 4, None)).best(1).points
            from_start = descend(curve, rows, own, 5 * _MANY_STEPS, 1e-12).best()
            pool = pool.joined(from_start)
        if not len(chosen.points):
            continue
        begun = descend(curve, trying, chosen.points, _FEW_STEPS, 1e-7).best(followed)
        ended = descend(curve, trying, begun.points, _MANY_STEPS, 1e-10).best()
        if trying is not rows and len(ended.points):
            ended = _on_more_rows(curve, ended, trying, rows)
        if is_patterned:
            ended = ended.joined(_by_stretches(curve, rows, count, stepped, rng))
        tally += count, len(ended.points)
        before, pool = pool.misfits.min(initial=np.inf), pool.joined(ended).best()
        if not len(pool.points):
            continue
        is_new = not (np.isfinite(before) and is_same(pool.misfits[:1], before, rows)[0])
        reached = int(is_same(ended.misfits, pool.misfits[0], rows).sum())
        # Later starts may be changes to the best itself, and so do not count as agreeing with it.
        agreeing = max(reached, 1) if is_new or not done else agreeing
        fruitless = 0 if is_new else fruitless + 1
        errors = rows.targets - curve.values(pool.points[0], rows.columns)
        is_poor = np.var(errors) > 0.05 * np.var(rows.targets)
        is_patterned = has_waves and bool(is_poor) and is_strong_pattern(rows, errors)
        if is_patterned and fruitless < 3:
            continue
        is_easy = not done and len(curve.others) <= 2 and reached >= _CONVINCING and trying is rows
        is_exact = bool(is_same(pool.misfits[:1], 0.0, rows)[0])
        patience = 1 + (len(curve.others) > 3 and agreeing < 3) + (len(curve.others) > 5)
        if is_exact or is_easy or fruitless >= patience:
            break
    return Found(pool.best(), rows, int(tally[0]), int(tally[1]), agreeing, from_start)


def _by_stretches(
    curve: Curve, rows: Sample, count: int, stepped: int, rng: np.random.Generator
) -> CurveFits:
    """A wave whose frequency drifts is easy on a short stretch, and can be followed from there."""
    order = np.abs(rows.columns[0] - rng.choice(rows.columns[0])).argsort()
    lengths = (max(int(share * len(rows)), 4 * curve.size) for share in (0.1, 0.17, 0.3, 0.55, 1))
    stretches = [
        _thinned(rows.picked(order[:length]), 2 * _TRYING_ROWS, None, rng) for length in lengths
    ]
    first, unknown = stretches[0], np.full((count, curve.size), np.nan)
    fits = CurveFits(
        *curve.solved(Starts(curve, first, first, unknown, rng, {}).drawn(), first)
    ).best(stepped)
    for stretch in stretches:
        fits = (
            descend(curve, stretch, fits.points, 2 * _FEW_STEPS, 1e-7).best()
            if len(fits.points)
            else fits
        )
    return (
        descend(curve, rows, fits.points[:1], _MANY_STEPS, 1e-10).best()
        if len(fits.points)
        else fits
    )


def _on_more_rows(curve: Curve, fits: CurveFits, few: Sample, many: Sample) -> CurveFits:
    """Those that ended alike share one descent. The few that then look best are taken on."""
    leaders = distinct(fits, few, len(fits.points))
    looks = curve.solved(leaders.points, many)[1]
    leaders = leaders.picked(
        np.argsort(looks)[: min(_LEADERS, max((looks <= 2 * looks.min()).sum(), 1))]
    )
    moved = descend(curve, many, leaders.points, _MANY_STEPS // 2, 1e-10)
    counts = [is_same(fits.misfits, misfit, few).sum() for misfit in leaders.misfits]
    return moved.picked(np.repeat(np.arange(len(counts)), counts)).best()


def _thinned(rows: Sample, count: int, errors: Array | None, rng: np.random.Generator) -> Sample:
    """Half of them go where the errors are large, as at a narrow peak, and weigh less for that."""
    if len(rows) <= count:
        return rows
    if errors is None:
        places = (np.arange(count) + rng.random(count)) * (len(rows) / count)
        # The ends of each column decide where a root or a logarithm is defined.
        ends = rows.columns.argmin(axis=1), rows.columns.argmax(axis=1)
        return rows.picked(np.union1d(places.astype(int).clip(max=len(rows) - 1), ends))
    order = rows.columns[0].argsort(kind="stable")
    misses = np.nan_to_num(rows.row_weights**0.5 * errors, nan=0, posinf=0, neginf=0)[order]
    misses /= np.abs(misses).max() or 1
    # Neighbours that miss together stand out from the noise.
    pooled = (np.convolve(misses, np.ones(width), "same") ** 2 / width for width in (1, 5, 25))
    sizes = np.max(list(pooled), axis=0) ** 2
    chances = rows.row_weights[order] / rows.row_weights.sum() + sizes / (sizes.sum() or 1)
    ends = chances.cumsum() * (count / chances.sum())
    # One from each stretch of the first column.
    places = ends.searchsorted(np.arange(count) + rng.random(count)).clip(max=len(rows) - 1)
    return rows.picked(order[places], chances.sum() / count / chances[places])


def terms_of(curve: Curve) -> list[list[bool]]:
    """For each linear parameter, flags the parameters of the term that it multiplies."""
    needs = [{one.name for one in in_order([curve.slopes[at]])} for at in curve.linear]
    return [[f"p{at}" in names for at in range(curve.size)] for names in needs]


def _with_gaps(curve: Curve, leaders: Array, count: int, rng: np.random.Generator) -> Array:
    """Copies of the leaders, most with NaN for one or two parameters, or for those of one term."""
    terms = terms_of(curve)
    singles = np.eye(curve.size, dtype=bool)[curve.others]
    gaps = np.array([*singles, *(term for term in terms * 3 if any(term))])
    first, second = (gaps[rng.integers(len(gaps), size=count)] for _ in range(2))
    is_open = first | (second & (rng.random((count, 1)) < 0.3))
    copies = leaders[(len(leaders) * rng.random(count) ** 2).astype(int)]
    # Two terms that lie on top of each other and nearly cancel are parted by a shake.
    shaken = (copies * np.exp(0.2 * rng.normal(size=copies.shape))).clip(*curve.box)
    return np.where(rng.random((count, 1)) < 0.2, shaken, np.where(is_open, np.nan, copies))
