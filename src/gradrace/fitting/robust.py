"""Huber's threshold, from a scale of the residuals that a few wild targets do not move."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from gradrace.base.arrays import Array
from gradrace.base.errors import InputError
from gradrace.inference.huber import HUBER_THRESHOLD, NORMAL_MEDIAN
from gradrace.inference.quantiles import weighted_quantile
from gradrace.losses.catalog import (
    Squared,
)
from gradrace.problems.data import DataProblem, Names, Task
from gradrace.problems.linear import LinearProblem
from gradrace.problems.objective import Objective
from gradrace.problems.supervised import problem_for
from gradrace.rows.rows import Chunk, Rows
from gradrace.solvers.optimum import find_optimum

_MOST_ROUNDS = 50
# So many rows, and so many for each weight, tell the scale about as well as all do.
_ENOUGH_ROWS, _ROWS_FOR_A_WEIGHT = 2**14, 100


def residuals(rows: Chunk, weights: Array) -> Array:
    """In the units of training."""
    blocks = (block.make() for block in rows.operators())
    return np.concatenate([y - (x @ weights.T)[:, 0] for x, y, _ in blocks])


def residual_scale(objective: Objective, weights: Array | None) -> float:
    """In the target's units, from typical rows. Without weights, of the target about its median."""
    rows = objective.rows.first
    targets, counts = rows.scaled_targets(), rows.used_weights()
    spread = np.abs(targets - weighted_quantile(targets, counts))
    plain = weighted_quantile(spread, counts) or float(spread.mean()) or 1.0
    size = plain
    if weights is not None:
        every = objective.rows.count // max(*objective.rows.sizes, _ENOUGH_ROWS) or 1
        sizes, counts = np.hstack(list(objective.rows.map(partial(_sizes, weights, every))))
        size = weighted_quantile(sizes, counts if rows.weights is not None else np.ones(1))
    # Where most rows lie exactly on the model, the scale must still be above 0.
    return max(size, 1e-6 * plain) / NORMAL_MEDIAN / rows.scaling.target_factor


def _sizes(weights: Array, every: int, rows: Chunk) -> Array:
    sizes = np.abs(residuals(rows, weights))[::every]
    return np.array(np.broadcast_arrays(sizes, rows.used_weights()[::every]))


def huber_delta(problem: LinearProblem, objective: Objective, roughly: bool = False) -> float:
    """1.345 times the scale of the residuals that it leads to itself, as in statsmodels' RLM."""
    sample = objective.rows.first
    if sample.count >= max(_ENOUGH_ROWS, _ROWS_FOR_A_WEIGHT * sample.columns):
        objective = replace(objective, rows=sample, gram=None)
    delta, weights = HUBER_THRESHOLD * residual_scale(objective, None), None
    for _ in range(_MOST_ROUNDS):
        with_delta = replace(objective, loss=replace(objective.loss, delta=delta))
        weights = find_optimum(
            problem, weights, None, with_delta, 1e-4 if roughly else 1e-11
        ).weights
        before, delta = delta, HUBER_THRESHOLD * residual_scale(objective, weights)
        if abs(delta - before) <= (0.05 if roughly else 1e-6) * delta:
            break
    return float(f"{delta:.5g}")


def built(
    training: Rows,
    held_out: Rows | None,
    task: Task,
    names: Names,
    find_delta: Callable[[LinearProblem, Objective], float] | None,
) -> DataProblem:
    """With a threshold for a loss such as Huber's, unless it is left until a penalty is chosen."""
    if task.loss.link.is_logarithm and not training.target_moments.means > 0:
        raise InputError(f"the {task.loss.name} loss needs a training row whose target is above 0.")
    if task.loss.lacks_delta and find_delta:
        plain = replace(task, loss=Squared(), l1=0.0, hidden=(), log_target=False)
        line = LinearProblem(training, None, plain, names)
        objective = replace(line.standard_objective, loss=task.loss)
        found = find_delta(line, objective)
        task = replace(task, loss=replace(task.loss, delta=found))
    return problem_for(training, held_out, task, names)
