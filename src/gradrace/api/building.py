"""Rows and a task into a problem, with what its loss must first learn from the rows."""

from __future__ import annotations

from dataclasses import replace
from typing import Literal

import numpy as np

from gradrace.diagnosis.optimum import find_optimum
from gradrace.fitting.robust import huber_delta
from gradrace.models.predictor import Predictor
from gradrace.models.scoring import scores_of
from gradrace.problems.data import DataProblem, Names, Task
from gradrace.problems.linear import LinearProblem
from gradrace.problems.losses import LOSSES
from gradrace.problems.problem import Array
from gradrace.problems.rows import Rows
from gradrace.problems.supervised import problem_for
from gradrace.results.errors import InputError


def built(
    training: Rows,
    held_out: Rows | None,
    task: Task,
    names: Names,
    delta: Literal["new", "old"] | None = "new",
) -> DataProblem:
    """With a threshold for a loss such as Huber's, unless it is left until a penalty is chosen."""
    if task.loss.link == "log" and not training.target_moments.means > 0:
        raise InputError(f"the {task.loss.name} loss needs a training row whose target is above 0.")
    if task.loss.takes_delta and not task.loss.delta and delta:
        plain = replace(task, loss=LOSSES["squared"], l1=0.0, hidden=(), log_target=False)
        line = LinearProblem(training, None, plain, names)
        objective = replace(line.standard_objective, loss=task.loss)
        found = huber_delta(line, objective) if delta == "new" else _old_delta(line)
        task = replace(task, loss=replace(task.loss, delta=found))
    return problem_for(training, held_out, task, names)


def _old_delta(line: LinearProblem) -> float:
    """What a checkpoint of 0.3.0 began with: from the spread of the least-squares residuals."""
    rows, model = line.training.first, Predictor.of(line, find_optimum(line).weights, standard=True)
    errors = scores_of(model, rows)[:, 0] - rows.used_targets()
    weights = np.broadcast_to(rows.used_weights(), errors.shape)

    def median(values: Array) -> float:
        return float(np.quantile(values, 0.5 - 1e-9, weights=weights, method="inverted_cdf"))

    spread = 1.345 * 1.4826 * median(np.abs(errors - median(errors)))
    return float(f"{max(spread, 1e-3 * line.baseline**0.5) or 1:.3g}")
