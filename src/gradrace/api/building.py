"""Rows and a task into a problem, with what its loss must first learn from the rows."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from gradrace.diagnosis.optimum import find_optimum
from gradrace.models.predictor import Predictor
from gradrace.models.scoring import outcomes
from gradrace.problems.data import DataProblem, Names, Task
from gradrace.problems.linear import LinearProblem
from gradrace.problems.losses import LOSSES
from gradrace.problems.problem import Array
from gradrace.problems.rows import Rows
from gradrace.problems.supervised import problem_for
from gradrace.results.errors import InputError

# Huber's usual 1.345 standard deviations, in median absolute deviations.
_HUBER_DEVIATIONS = 1.345 * 1.4826


def built(training: Rows, held_out: Rows | None, task: Task, names: Names) -> DataProblem:
    """With a threshold for a loss such as Huber's, where the user gave none."""
    if task.loss.link == "log" and not training.target_moments.means > 0:
        raise InputError(f"the {task.loss.name} loss needs a training row whose target is above 0.")
    if task.loss.takes_delta and not task.loss.delta:
        plain = replace(task, loss=LOSSES["squared"], l1=0.0, hidden=(), log_target=False)
        delta = _usual_delta(LinearProblem(training, None, plain, names))
        task = replace(task, loss=replace(task.loss, delta=delta))
    return problem_for(training, held_out, task, names)


def _usual_delta(plain: LinearProblem) -> float:
    """From the spread of the least-squares residuals, so that it does not depend on the units."""
    rows, model = (
        plain.training.first,
        Predictor.of(plain, find_optimum(plain).weights, standard=True),
    )
    truth, predicted = outcomes(model, rows, log_target=False)
    errors, weights = predicted - truth, np.broadcast_to(rows.used_weights(), truth.shape)

    def median(values: Array) -> float:
        return float(np.quantile(values, 0.5 - 1e-9, weights=weights, method="inverted_cdf"))

    spread = _HUBER_DEVIATIONS * median(np.abs(errors - median(errors)))
    return float(f"{max(spread, 1e-3 * plain.baseline**0.5) or 1:.3g}")
