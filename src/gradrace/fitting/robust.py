"""The scale of residuals, in a way that a few wild targets do not move."""

from dataclasses import replace

import numpy as np

from gradrace.diagnosis.optimum import find_optimum
from gradrace.models.scoring import weighted_quantile
from gradrace.problems.linear import LinearProblem
from gradrace.problems.objective import Objective
from gradrace.problems.problem import Array
from gradrace.problems.rows import Chunk

# Huber's threshold in standard deviations, and the median of a normal variable's size.
_THRESHOLD, NORMAL_MEDIAN = 1.345, 0.6744897501960817
_MOST_ROUNDS = 50


def residuals(rows: Chunk, weights: Array) -> Array:
    """In the units of training."""
    blocks = (own.make() for own in rows.operators())
    return np.concatenate([y - (x @ weights.T)[:, 0] for x, y, _ in blocks])


def residual_scale(objective: Objective, weights: Array | None) -> float:
    """In the target's units, from typical rows. Without weights, of the target about its median."""
    rows = objective.rows.first
    targets, counts = rows.scaled_targets(), rows.used_weights()
    spread = np.abs(targets - weighted_quantile(targets, counts))
    plain = weighted_quantile(spread, counts) or float(spread.mean()) or 1.0
    own = plain if weights is None else weighted_quantile(np.abs(residuals(rows, weights)), counts)
    # Where most rows lie exactly on the model, the scale must still be above 0.
    return max(own, 1e-6 * plain) / NORMAL_MEDIAN / rows.scaling.target_factor


def huber_delta(problem: LinearProblem, objective: Objective, roughly: bool = False) -> float:
    """1.345 times the scale of the residuals that it leads to itself, as in statsmodels' RLM."""
    objective = replace(objective, rows=objective.rows.first, gram=None)
    delta, weights = _THRESHOLD * residual_scale(objective, None), None
    for _ in range(_MOST_ROUNDS):
        own = replace(objective, loss=replace(objective.loss, delta=delta))
        weights = find_optimum(problem, weights, None, own, 1e-4 if roughly else 1e-11).weights
        before, delta = delta, _THRESHOLD * residual_scale(objective, weights)
        if abs(delta - before) <= (0.05 if roughly else 1e-6) * delta:
            break
    return float(f"{delta:.5g}")
