"""Whether a few wild cells ruin a fit, shown by another fit that was tried."""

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
from gradrace.losses.catalog import (
    Huber,
)
from gradrace.models.predictor import Predictor
from gradrace.models.scoring import Assessment, Evaluation, assess, scores_of
from gradrace.problems.data import class_weights
from gradrace.problems.linear import LinearProblem
from gradrace.rows.rows import Chunk, Rows

_FEWEST_ROWS, _MOST_SHARE, _MOST_NAMED = 8, 0.1, 10
# In robust standard deviations.
_WILD, _IN_A_TAIL = 8, 5
# What the wild rows must cost: in R² or as a share of the loss, and in log-likelihood.
_RUIN, _RUIN_NATS = 0.1, 4
# A wild cell lies this many times further out than the usual ones range, and this many spreads.
_RANGES, _SPREADS, _SAMPLE_ROWS = 10, 2, 200


@dataclass(frozen=True)
class Outliers:
    count: int
    # Of the wildest.
    lines: list[int]
    # On the other rows.
    r2: float
    robust_r2: float
    robust: Predictor
    # They are only the end of a tail, which the logarithm would tame.
    long_tail: bool


@dataclass(frozen=True)
class WildCells:
    count: int
    # The line, the column's name and the value of the wildest.
    cells: list[tuple[int, str, float]]
    # The share of the loss on the other rows that a fit without them saves.
    gain: float


def find_wild_cells(solved: Solved, solve: Callable[[LinearProblem], Solved]) -> WildCells | None:
    """Among the features, and the target of a Poisson fit, which has no robust twin."""
    problem, rows = solved.problem, solved.problem.training
    if rows.count < _FEWEST_ROWS or not len((limits := _Limits.of(rows, problem)).places):
        return None
    sizes, lines, places, values = np.hstack(list(rows.map(limits.beyond)))
    if not 0 < len(np.unique(lines)) <= max(_MOST_SHARE * rows.count, 1):
        return None
    tame, classes = rows.where(limits.within), len(problem.classes or ())
    if not tame or (classes and not class_weights(tame, classes).all()):
        return None
    if problem.loss.link.is_logarithm and not tame.target_moments.means > 0:
        return None
    mended = solve(LinearProblem(tame, None, problem.task, problem.names))
    before, after = (
        assess([Evaluation(fit.model, mended.objective.loss, tame, tame)])
        for fit in (solved, mended)
    )
    # Between two exact fits, rounding is no gain.
    gain = (before.loss - after.loss) / (max(before.loss, 1e-6 * before.baseline_loss) or math.inf)
    if not (gain > _RUIN and gain * tame.count / 2 > min(_RUIN_NATS, tame.count / 3)):
        return None
    cells = []
    for at in np.argsort(-sizes)[:_MOST_NAMED]:
        is_target = (place := int(places[at])) == rows.columns
        name = problem.names.target if is_target else problem.names.columns[place]
        cells.append((int(lines[at]), name, float(values[at])))
    return WildCells(len(lines), sorted(cells), gain)


@dataclass(frozen=True)
class _Limits:
    """For the columns whose spread is not that of their usual values. The target comes last."""

    places: Array
    middles: Array
    reaches: Array

    @classmethod
    def of(cls, rows: Rows, problem: LinearProblem) -> "_Limits":
        first, counts = rows.first, problem.loss.link.is_logarithm
        filled = rows.moments.stored > _MOST_SHARE * rows.count
        # A term's weight is at most 1, and no cell of the user's.
        filled = filled if rows.counts_words is None else filled & ~rows.counts_words
        places = np.flatnonzero(np.append(filled, counts))
        sample = np.sort(_cells(first, places, first.spread_out(_SAMPLE_ROWS)), axis=0)
        cut = len(sample) // 5
        # Most counts may well be 0.
        ranges = np.maximum(sample[-1 - cut] - sample[cut], places == rows.columns)
        spreads = np.append(rows.moments.spreads, rows.target_moments.spreads)[places]
        excess = spreads / np.where(ranges > 0, ranges, np.inf)
        # A column that is merely skewed must not share the blame for a far wilder one.
        odd = excess > max(1, excess.max(initial=0) / _RANGES)
        reaches = np.maximum(_RANGES * ranges, _SPREADS * spreads)
        return cls(places[odd], sample[len(sample) // 2, odd], reaches[odd])

    def beyond(self, rows: Chunk) -> Array:
        """How far out each wild cell is, and its line, its column and its value."""
        sizes = self._sizes(cells := _cells(rows, self.places))
        down, across = wild = np.nonzero(sizes > 1)
        return np.array([sizes[wild], rows.lines[down], self.places[across], cells[wild]])

    def within(self, rows: Chunk) -> Array:
        return np.asarray((self._sizes(_cells(rows, self.places)) <= 1).all(axis=1))

    def _sizes(self, cells: Array) -> Array:
        return np.asarray(np.abs(cells - self.middles) / self.reaches)


def _cells(rows: Chunk, places: Array, picked: Array | slice = slice(None)) -> Array:
    used, columns = np.arange(len(rows.targets))[rows.used(picked)], places[places < rows.columns]
    cells = rows.features[np.ix_(used, columns)]
    cells = cells.toarray() if is_sparse(cells) else cells
    return np.column_stack([cells, rows.targets[used]])[:, : len(places)].astype(np.float64)


def find_outliers(
    solved: Solved, in_sample: Assessment, solve: Callable[[LinearProblem], Solved]
) -> Outliers | None:
    """`in_sample` is the model's assessment on its training rows."""
    problem, rows = solved.problem, solved.problem.training
    suspect = (
        problem.loss.is_quadratic
        and in_sample.worst_share > 0.5
        and in_sample.score["r2"] < 1 - 1e-9
    )
    if not suspect or rows.count < _FEWEST_ROWS or problem.task.log_target:
        return None
    # Whichever rows are wild, the others vary as the middle ones do or more, so R² cannot gain.
    if in_sample.score["rmse"] ** 2 < _RUIN * _middle_variation(rows.first):
        return None
    robust = solve(LinearProblem(rows, None, replace(problem.task, loss=Huber()), problem.names))
    reach = _WILD * residual_scale(robust.objective, robust.optimum.weights)
    origin = float(np.median(rows.first.used_targets()))
    found = list(rows.map(partial(_sums, solved.model, robust.model, reach, origin)))
    weight, mean, squares, plain_error, robust_error = np.sum([each[0] for each in found], axis=0)
    sizes, lines, targets = np.concatenate([each[1] for each in found], axis=1)
    if not 0 < len(lines) <= max(_MOST_SHARE * rows.count, 1):
        return None
    if not (variation := squares - mean**2 / weight) > 0:
        return None
    r2, robust_r2 = (float(1 - error / variation) for error in (plain_error, robust_error))
    if robust_r2 < min(r2, in_sample.score["r2"]) + _RUIN:
        return None
    named = np.sort(lines[np.argsort(-sizes)[:_MOST_NAMED]]).astype(np.int64).tolist()
    # Mistakes stand apart from the other rows, while a tail runs on from them.
    long_tail = bool(sizes.min() < 2 * reach and _are_usual_logarithms(targets, rows))
    return Outliers(len(lines), named, r2, robust_r2, robust.model, long_tail)


def _are_usual_logarithms(targets: Array, rows: Rows) -> bool:
    if least_target(rows) <= 0:
        return False
    middle = np.median(usual := np.log(rows.first.used_targets()))
    scale = np.median(np.abs(usual - middle)) / NORMAL_MEDIAN
    return bool(np.abs(np.log(targets) - middle).max() < _IN_A_TAIL * scale)


def least_target(rows: Rows) -> float:
    return float(min(rows.map(lambda chunk: chunk.used_targets().min())))


def _middle_variation(rows: Chunk) -> float:
    """The part of the targets' variance that is left without the highest and the lowest."""
    targets, weights = rows.used_targets(), np.broadcast_to(rows.used_weights(), rows.count)
    cut = min(math.ceil(_MOST_SHARE * rows.count), (rows.count - 1) // 2)
    middle = np.argsort(targets)[cut : rows.count - cut]
    away = targets[middle] - np.average(targets[middle], weights=weights[middle])
    return float(away**2 @ weights[middle] / weights.sum())


def _sums(
    plain: Predictor, robust: Predictor, reach: float, origin: float, rows: Chunk
) -> tuple[list[Any], Array]:
    targets = rows.used_targets()
    plain_errors, errors = (scores_of(model, rows)[:, 0] - targets for model in (plain, robust))
    tame, away = np.abs(errors) <= reach, targets - origin
    parts = 1.0, away, away**2, plain_errors**2, errors**2
    sums = [rows.weighted_sum(part * tame) for part in parts]
    return sums, np.array([np.abs(errors), rows.lines, targets])[:, ~tame]
