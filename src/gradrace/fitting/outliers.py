"""Whether a few wild targets ruin a least-squares fit, shown by a robust fit that was tried."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from gradrace.base.arrays import Array
from gradrace.fitting.robust import residual_scale
from gradrace.fitting.solving import Solved
from gradrace.models.predictor import Predictor
from gradrace.models.scoring import Assessment, scores_of
from gradrace.problems.linear import LinearProblem
from gradrace.problems.losses import LOSSES
from gradrace.rows.rows import Chunk

_FEWEST_ROWS, _MOST_SHARE, _MOST_NAMED = 8, 0.1, 10
# In robust standard deviations.
_WILD = 8
# What the wild rows must cost, in R².
_RUIN = 0.1


@dataclass(frozen=True)
class Outliers:
    count: int
    # Of the wildest.
    lines: list[int]
    # On the other rows.
    r2: float
    robust_r2: float
    robust: Predictor


def find_outliers(
    solved: Solved, own: Assessment, solve: Callable[[LinearProblem], Solved]
) -> Outliers | None:
    """`own` is the model's assessment on its training rows."""
    problem, rows = solved.problem, solved.problem.training
    suspect = (
        problem.loss.bends == "constant" and own.worst_share > 0.5 and own.score["r2"] < 1 - 1e-9
    )
    if not suspect or rows.count < _FEWEST_ROWS or problem.task.log_target:
        return None
    # Whichever rows are wild, the others vary as the middle ones do or more, so R² cannot gain.
    if own.score["rmse"] ** 2 < _RUIN * _middle_variation(rows.first):
        return None
    robust = solve(
        LinearProblem(rows, None, replace(problem.task, loss=LOSSES["huber"]), problem.names)
    )
    reach = _WILD * residual_scale(robust.objective, robust.optimum.weights)
    origin = float(np.median(rows.first.used_targets()))
    found = list(rows.map(partial(_sums, solved.model, robust.model, reach, origin)))
    weight, mean, squares, plain_error, robust_error = np.sum([each[0] for each in found], axis=0)
    sizes, lines = np.concatenate([each[1] for each in found], axis=1)
    if not 0 < len(lines) <= max(_MOST_SHARE * rows.count, 1):
        return None
    if not (variation := squares - mean**2 / weight) > 0:
        return None
    r2, robust_r2 = (float(1 - error / variation) for error in (plain_error, robust_error))
    if robust_r2 < min(r2, own.score["r2"]) + _RUIN:
        return None
    named = np.sort(lines[np.argsort(-sizes)[:_MOST_NAMED]]).astype(np.int64).tolist()
    return Outliers(len(lines), named, r2, robust_r2, robust.model)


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
    plain_errors, errors = (scores_of(own, rows)[:, 0] - targets for own in (plain, robust))
    tame, away = np.abs(errors) <= reach, targets - origin
    parts = 1.0, away, away**2, plain_errors**2, errors**2
    sums = [rows.weighted_sum(own * tame) for own in parts]
    return sums, np.array([np.abs(errors), rows.lines])[:, ~tame]
