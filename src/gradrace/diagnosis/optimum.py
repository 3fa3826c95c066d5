"""A linear model's optimum, by Newton's method on whitened columns."""

import math
from dataclasses import dataclass

import numpy as np

from gradrace.diagnosis.newton import Solver
from gradrace.problems.linear import LinearProblem
from gradrace.problems.objective import Objective
from gradrace.problems.problem import Array
from gradrace.problems.rows import Chunk
from gradrace.racing.journal import Page

_MOST_STEPS, _PATIENCE = 300, 60
# Shares of the optimum: where the search ends, and what is enough if rounding stops it first.
_FINAL, _CHECKED = 1e-13, 1e-8


@dataclass(frozen=True)
class Optimum:
    # In the user's units. Unless it is `checked`, this is only the lowest loss found.
    loss: float
    checked: bool
    # Without a penalty, classes that can be told apart perfectly have no optimum.
    separable: bool
    # On standardised columns.
    weights: Array
    steps: int


def find_optimum(
    problem: LinearProblem, start: Array | None = None, page: Page | None = None
) -> Optimum:
    """A `start`, on standardised columns, saves steps and does not change the answer."""
    objective = problem.standard_objective
    unit = 1 / objective.rows.scaling.units(objective.loss).loss
    solver = Solver(objective, problem.effort(None))
    weights = np.zeros((objective.outputs, len(objective.penalties)))
    # Without L2 there may be ties, and only the way from 0 leads to the smallest of them.
    if start is not None and problem.l2 and not problem.l1:
        weights = _level(objective, start.reshape(weights.shape).astype(np.float64))
    left, separable, penalised, first = math.inf, False, bool(problem.l2 or problem.l1), 1
    if page and (earlier := page.earlier):
        weights, left, first = earlier["weights"], float(earlier["left"]), int(earlier["step"])
        solver.restore(earlier)
    value, gradient = objective.at(weights)
    lightest = min(objective.rows.map(_lightest)) if problem.classes and not penalised else 1.0
    for steps in range(first, _MOST_STEPS + 1):
        if page:
            page.write(
                {
                    "weights": weights,
                    "left": np.array(left),
                    "step": np.array(steps),
                    **solver.stored(),
                }
            )
        scale = max(value, 1e-6 * problem.baseline * unit, 1e-300)
        # Below this, every single row has its own class as the likeliest.
        if separable := bool(
            problem.classes and not penalised and value < lightest / 2 / problem.rows
        ):
            break
        move, solved = solver.move(weights, gradient, left / scale)
        move = _level(objective, move)
        shrinking = objective.thresholds * (np.abs(weights) - np.abs(weights + move))
        fall = float((shrinking - gradient * move).sum())
        before, left = left, fall / 2 if solved else max(fall / 2, 2 * _CHECKED * scale)
        for length in 0.5 ** np.arange(60 if left > _CHECKED * scale else 1):
            trial, slopes = objective.at(weights + length * move)
            # At the very end, the step still gains digits that the value cannot show.
            allowed = (
                value - 1e-4 * length * fall if left > _CHECKED * scale else value + _FINAL * scale
            )
            if trial < allowed:
                weights, value, gradient = weights + length * move, trial, slopes
                break
        else:
            # A rough step gains nothing at the optimum, which only a fine one can confirm.
            if solved or left >= before:
                break
        if left <= _FINAL * scale or (
            left <= _CHECKED * scale and (steps > _PATIENCE or solver.costly)
        ):
            break
    return Optimum(
        value / unit, not separable and left <= _CHECKED * scale, separable, weights, steps
    )


def _lightest(rows: Chunk) -> float:
    return float(rows.used_weights().min())


def _level(objective: Objective, weights: Array) -> Array:
    """Softmax is blind to a shift of all classes. Of those that tie, this one sums to 0."""
    if objective.loss.program is not None:
        return weights
    return np.asarray(weights - weights.mean(axis=0) * (objective.thresholds == 0))
