"""Huber's threshold for a model of a table, from the residuals of a linear fit."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from gradrace.base.arrays import Array
from gradrace.base.errors import InputError
from gradrace.inference.huber import RobustScale, huber_threshold
from gradrace.losses.catalog import (
    Squared,
)
from gradrace.problems.data import DataProblem, Names, Task
from gradrace.problems.linear import LinearProblem
from gradrace.problems.objective import Objective
from gradrace.problems.supervised import problem_for
from gradrace.rows.rows import Chunk, Rows
from gradrace.solvers.optimum import Optimum, find_optimum, optimum_with_delta

_MOST_FITS = 50
# The accuracy of each fit and the tolerance of the threshold: as usual, and where rough will do.
_FINE, _ROUGH = (1e-11, 1e-6), (1e-4, 0.05)
# So many rows, and so many for each weight, tell the scale about as well as all do.
_ENOUGH_ROWS, _ROWS_FOR_A_WEIGHT = 2**14, 100


def residuals(rows: Chunk, weights: Array) -> Array:
    """Returns each row's residual, in the units of training."""
    blocks = (block.make() for block in rows.operators())
    return np.concatenate([y - (x @ weights.T)[:, 0] for x, y, _ in blocks])


def residual_scale(objective: Objective, weights: Array | None) -> float:
    """Returns a robust standard deviation of the residuals, in the target's units.

    Without the model's `weights`, it is that of the target about its median.
    """
    rows, sample = objective.rows, objective.rows.first
    scale = RobustScale(sample.scaled_targets(), sample.used_weights())
    if weights is None:
        return scale.of_targets / sample.scaling.target_factor
    stride = rows.count // max(*rows.sizes, _ENOUGH_ROWS) or 1
    some, row_weights = np.hstack(list(rows.map(partial(_some_residuals, weights, stride))))
    if sample.weights is None:
        row_weights = np.ones(1)
    return scale.of_residuals(some, row_weights) / sample.scaling.target_factor


def _some_residuals(weights: Array, stride: int, rows: Chunk) -> Array:
    """Returns the residuals of evenly spaced rows, and beneath them those rows' weights."""
    some = residuals(rows, weights)[::stride]
    return np.array(np.broadcast_arrays(some, rows.used_weights()[::stride]))


def huber_delta(problem: LinearProblem, objective: Objective, roughly: bool = False) -> float:
    """Returns Huber's threshold for the objective, to five digits."""
    sample = objective.rows.first
    if sample.count >= max(_ENOUGH_ROWS, _ROWS_FOR_A_WEIGHT * sample.columns):
        objective = replace(objective, rows=sample, gram=None)
    accuracy, tolerance = _ROUGH if roughly else _FINE
    found: Optimum | None = None

    def refit(delta: float) -> float:
        nonlocal found
        if found:
            found = optimum_with_delta(problem, found, delta, accuracy)
        else:
            found = find_optimum(problem, None, None, objective.with_delta(delta), accuracy)
        return residual_scale(objective, found.weights)

    delta = huber_threshold(residual_scale(objective, None), refit, tolerance, _MOST_FITS)
    return float(f"{delta:.5g}")


def built(
    training: Rows,
    held_out: Rows | None,
    task: Task,
    names: Names,
    find_delta: Callable[[LinearProblem, Objective], float] | None,
) -> DataProblem:
    """Returns the problem for these rows.

    A loss that lacks its threshold gets one from `find_delta`. Without that, the threshold is left
    until a penalty is chosen.
    """
    if task.loss.link.is_logarithm and not training.target_moments.means > 0:
        raise InputError(
            "the {loss} loss needs a training row whose target is above 0.", loss=task.loss.name
        )
    if task.loss.lacks_delta and find_delta:
        plain = replace(task, loss=Squared(), l1=0.0, hidden=(), log_target=False)
        line = LinearProblem(training, None, plain, names)
        objective = replace(line.standard_objective, loss=task.loss)
        found = find_delta(line, objective)
        task = replace(task, loss=replace(task.loss, delta=found))
    return problem_for(training, held_out, task, names)
