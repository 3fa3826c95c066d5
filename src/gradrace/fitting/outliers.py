"""Finds the few wild cells that ruin a fit, and shows that they do by trying another fit."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from gradrace.base.arrays import Array, is_sparse
from gradrace.fitting.robust import residual_scale
from gradrace.fitting.solving import Solved
from gradrace.inference.huber import NORMAL_MEDIAN
from gradrace.losses.catalog import Huber
from gradrace.models.predictor import Predictor
from gradrace.models.scoring import Assessment, Evaluation, assess, scores_of
from gradrace.problems.data import class_weights
from gradrace.problems.linear import LinearProblem
from gradrace.rows.rows import Chunk, Rows

# Below so many rows, none can be called wild.
_FEWEST_ROWS = 8
# No more than this share of the rows can be wild, and so many of them are named.
_MOST_SHARE, _MOST_NAMED = 0.1, 10
# In robust standard deviations: a wild residual, and the furthest logarithm of a mere tail.
_WILD, _IN_A_TAIL = 8, 5
# What the wild rows must cost: in R² or as a share of the loss, and in log-likelihood.
_RUIN, _RUIN_NATS = 0.1, 4
# A wild cell lies further from the middle than so many times the range of the usual cells, and
# than so many standard deviations.
_RANGES, _SPREADS = 10, 2
# So many rows show that range.
_SAMPLE_ROWS = 200


@dataclass(frozen=True)
class Outliers:
    """A few targets that throw a least-squares fit off."""

    count: int
    # The lines of the wildest.
    lines: list[int]
    # The R² of the fit, and of a robust fit, on the other rows.
    r2: float
    robust_r2: float
    robust: Predictor
    # Whether they are only the end of a tail, which the logarithm would tame.
    long_tail: bool


@dataclass(frozen=True)
class WildCells:
    """A few cells so far from the rest of their columns that they throw a fit off."""

    count: int
    # The line, the column's name and the value of the wildest.
    cells: list[tuple[int, str, float]]
    # The share of the loss on the other rows that a fit without them saves.
    gain: float


def find_wild_cells(solved: Solved, solve: Callable[[LinearProblem], Solved]) -> WildCells | None:
    """Returns the wild features that ruin a fit, if a fit without their rows does much better.

    Under a log link the target is checked too, since such a loss has no robust twin.
    """
    problem, rows = solved.problem, solved.problem.training
    if rows.count < _FEWEST_ROWS:
        return None
    limits = _Limits.of(rows, problem)
    if not len(limits.places):
        return None
    sizes, lines, places, values = np.hstack(list(rows.map(limits.beyond)))
    if not _are_few(len(np.unique(lines)), rows):
        return None
    tame = rows.where(limits.within)
    if not (tame and _can_be_fitted(problem, tame)):
        return None
    gain = _gain_on(tame, solved, solve(LinearProblem(tame, None, problem.task, problem.names)))
    if not (gain > _RUIN and gain * tame.count / 2 > min(_RUIN_NATS, tame.count / 3)):
        return None
    cells = []
    for at in np.argsort(-sizes)[:_MOST_NAMED]:
        place = int(places[at])
        name = problem.names.target if place == rows.columns else problem.names.columns[place]
        cells.append((int(lines[at]), name, float(values[at])))
    return WildCells(len(lines), sorted(cells), gain)


def _are_few(wild_rows: int, rows: Rows) -> bool:
    return 0 < wild_rows <= max(_MOST_SHARE * rows.count, 1)


def _can_be_fitted(problem: LinearProblem, rows: Rows) -> bool:
    """Returns whether some of a problem's rows still have every class, or a target above 0."""
    if problem.classes:
        return bool(class_weights(rows, len(problem.classes)).all())
    return not problem.loss.link.is_logarithm or bool(rows.target_moments.means > 0)


def _gain_on(tame: Rows, solved: Solved, mended: Solved) -> float:
    """Returns the share of the loss on the tame rows that the mended fit saves."""
    before, after = (
        assess([Evaluation(fit.model, mended.objective.loss, tame, tame)])
        for fit in (solved, mended)
    )
    # Between two exact fits, rounding is no gain.
    return (before.loss - after.loss) / (max(before.loss, 1e-6 * before.baseline_loss) or math.inf)


@dataclass(frozen=True)
class _Limits:
    """The usual values of those columns whose spread comes from a few far cells."""

    # The indices of those columns. The target's comes after all features.
    places: Array
    middles: Array
    # How far from its column's middle a cell may lie.
    reaches: Array

    @classmethod
    def of(cls, rows: Rows, problem: LinearProblem) -> "_Limits":
        first, checks_target = rows.first, problem.loss.link.is_logarithm
        filled = rows.moments.stored > _MOST_SHARE * rows.count
        if rows.counts_words is not None:
            # A term's weight is at most 1, and no cell of the user's.
            filled = filled & ~rows.counts_words
        places = np.flatnonzero(np.append(filled, checks_target))
        sample = np.sort(_cells(first, places, first.spread_out(_SAMPLE_ROWS)), axis=0)
        cut = len(sample) // 5
        # Most counts may well be 0, so the target's range is at least 1.
        ranges = np.maximum(sample[-1 - cut] - sample[cut], places == rows.columns)
        spreads = np.append(rows.moments.spreads, rows.target_moments.spreads)[places]
        excess = spreads / np.where(ranges > 0, ranges, np.inf)
        # A column that is merely skewed must not share the blame for a far wilder one.
        odd = excess > max(1, excess.max(initial=0) / _RANGES)
        reaches = np.maximum(_RANGES * ranges, _SPREADS * spreads)
        return cls(places[odd], sample[len(sample) // 2, odd], reaches[odd])

    def beyond(self, rows: Chunk) -> Array:
        """Returns four rows: how far out each wild cell is, and its line, column and value."""
        cells = _cells(rows, self.places)
        sizes = self._sizes(cells)
        down, across = wild = np.nonzero(sizes > 1)
        return np.array([sizes[wild], rows.lines[down], self.places[across], cells[wild]])

    def within(self, rows: Chunk) -> Array:
        """Returns whether each row is free of wild cells."""
        return np.asarray((self._sizes(_cells(rows, self.places)) <= 1).all(axis=1))

    def _sizes(self, cells: Array) -> Array:
        """Returns each cell's distance from its column's middle, where 1 is the limit."""
        return np.asarray(np.abs(cells - self.middles) / self.reaches)


def _cells(rows: Chunk, places: Array, picked: Array | slice = slice(None)) -> Array:
    """Returns the picked rows' cells in some columns, as a dense array."""
    used, columns = np.arange(len(rows.targets))[rows.used(picked)], places[places < rows.columns]
    cells = rows.features[np.ix_(used, columns)]
    cells = cells.toarray() if is_sparse(cells) else cells
    return np.column_stack([cells, rows.targets[used]])[:, : len(places)].astype(np.float64)


def find_outliers(
    solved: Solved, in_sample: Assessment, solve: Callable[[LinearProblem], Solved]
) -> Outliers | None:
    """Returns the wild targets that ruin a fit, if a robust fit does much better on the rest.

    `in_sample` is the model's assessment on its training rows.
    """
    problem, rows = solved.problem, solved.problem.training
    if not _may_have_outliers(problem, in_sample):
        return None
    robust = solve(LinearProblem(rows, None, replace(problem.task, loss=Huber()), problem.names))
    reach = _WILD * residual_scale(robust.objective, robust.optimum.weights)
    origin = float(np.median(rows.first.used_targets()))
    found = list(rows.map(partial(_sums, solved.model, robust.model, reach, origin)))
    sums, wild = zip(*found, strict=True)
    weight, total, squares, plain_error, robust_error = np.sum(sums, axis=0)
    sizes, lines, targets = np.concatenate(wild, axis=1)
    variation = squares - total**2 / weight
    if not (_are_few(len(lines), rows) and variation > 0):
        return None
    r2, robust_r2 = (float(1 - error / variation) for error in (plain_error, robust_error))
    if robust_r2 < min(r2, in_sample.score["r2"]) + _RUIN:
        return None
    named = np.sort(lines[np.argsort(-sizes)[:_MOST_NAMED]]).astype(np.int64).tolist()
    # Mistakes stand apart from the other rows, while a tail runs on from them.
    long_tail = bool(sizes.min() < 2 * reach and _are_usual_logarithms(targets, rows))
    return Outliers(len(lines), named, r2, robust_r2, robust.model, long_tail)


def _may_have_outliers(problem: LinearProblem, in_sample: Assessment) -> bool:
    """Returns False where cheap tests show that a robust fit is not worth trying."""
    rows, score = problem.training, in_sample.score
    if not problem.loss.is_quadratic or problem.task.log_target or rows.count < _FEWEST_ROWS:
        return False
    if not (in_sample.worst_share > 0.5 and score["r2"] < 1 - 1e-9):
        return False
    # Whichever rows are wild, the others vary at least as the middle ones do. Beside that, a small
    # error leaves R² nothing to gain.
    return not score["rmse"] ** 2 < _RUIN * _middle_variation(rows.first)


def _are_usual_logarithms(targets: Array, rows: Rows) -> bool:
    """Returns whether these targets would be ordinary on a logarithmic scale."""
    if least_target(rows) <= 0:
        return False
    usual = np.log(rows.first.used_targets())
    middle = np.median(usual)
    scale = np.median(np.abs(usual - middle)) / NORMAL_MEDIAN
    return bool(np.abs(np.log(targets) - middle).max() < _IN_A_TAIL * scale)


def least_target(rows: Rows) -> float:
    """Returns the lowest target of all rows."""
    return float(min(rows.map(lambda chunk: chunk.used_targets().min())))


def _middle_variation(rows: Chunk) -> float:
    """Returns the part of the targets' variance that is left without the highest and lowest."""
    targets, weights = rows.used_targets(), np.broadcast_to(rows.used_weights(), rows.count)
    cut = min(math.ceil(_MOST_SHARE * rows.count), (rows.count - 1) // 2)
    middle = np.argsort(targets)[cut : rows.count - cut]
    away = targets[middle] - np.average(targets[middle], weights=weights[middle])
    return float(away**2 @ weights[middle] / weights.sum())


def _sums(
    plain: Predictor, robust: Predictor, reach: float, origin: float, rows: Chunk
) -> tuple[list[Any], Array]:
    """Returns one chunk's sums over its tame rows, and the error, line and target of the others.

    The sums are of 1, the target's distance from `origin`, its square, and each fit's squared
    error. A row is tame if the robust fit's error is within `reach`.
    """
    targets = rows.used_targets()
    plain_errors, errors = (scores_of(model, rows)[:, 0] - targets for model in (plain, robust))
    tame, away = np.abs(errors) <= reach, targets - origin
    parts = 1.0, away, away**2, plain_errors**2, errors**2
    sums = [rows.weighted_sum(part * tame) for part in parts]
    return sums, np.array([np.abs(errors), rows.lines, targets])[:, ~tame]
