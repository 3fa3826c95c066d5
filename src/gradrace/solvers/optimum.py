"""A linear model's optimum, by Newton's method on whitened columns."""

import math
from dataclasses import dataclass, replace

import numpy as np

from gradrace.base.arrays import Array
from gradrace.engine.checkpoint import Slot
from gradrace.problems.linear import LinearProblem
from gradrace.problems.objective import Objective
from gradrace.rows.rows import Chunk
from gradrace.solvers.newton import MOST_MATRIX_SIZE, NewtonSteps

_MOST_STEPS, _PATIENCE = 300, 60
# Shares of the optimum: where the search ends, and what is enough if rounding stops it first.
_FINAL, _CHECKED = 1e-13, 1e-8
# A kink is rounded less and less, by this factor each time.
_SHARPENING = 10
_FEWEST_COLUMNS, _COLUMNS_FOR_A_PRODUCT = 400, 8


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
    problem: LinearProblem,
    start: Array | None = None,
    slot: Slot | None = None,
    objective: Objective | None = None,
    roughly: float = 0.0,
) -> Optimum:
    """Of the problem's standard objective, or of another like it.

    A `start`, on standardised columns, saves steps and does not change the answer. A search that
    needs the value only to the share `roughly` may end at any of the models that tie.
    """
    objective = objective or problem.standard_objective
    if not slot and _may_spare_the_matrix(objective):
        # Where the columns are well conditioned, a few dozen passes cost less than one Hessian.
        quick = NewtonSteps(
            objective, problem.effort(None), objective.rows.columns // _COLUMNS_FOR_A_PRODUCT
        )
        first = np.zeros((objective.outputs, len(objective.penalties)))
        first = (
            first
            if start is None
            else _level(objective, start.reshape(first.shape).astype(np.float64))
        )
        if (found := _descend(problem, quick, first, None, roughly or _FINAL)).checked:
            return found
        start = found.weights
    solver = NewtonSteps(objective, problem.effort(None))
    weights = np.zeros((objective.outputs, len(objective.penalties)))
    if start is not None:
        given = _level(objective, start.reshape(weights.shape).astype(np.float64))
        # Without L2 there may be ties, and the way from 0 leads to the smallest of them.
        if roughly or (objective.penalties.any() and not objective.l1_weights.any()):
            weights = given
        elif (
            not objective.l1_weights.any() and (smallest := solver.basis.within(given)) is not None
        ):
            weights = smallest
    if objective.loss.has_kink and not objective.loss.delta:
        return _along_barriers(problem, solver, weights, roughly or _CHECKED)
    return _descend(problem, solver, weights, slot, roughly or _FINAL)


def _may_spare_the_matrix(objective: Objective) -> bool:
    rows, is_ridge = (
        objective.rows,
        objective.penalties[:-1].all() and not objective.l1_weights.any(),
    )
    is_large = _FEWEST_COLUMNS <= rows.columns < min(rows.count, MOST_MATRIX_SIZE)
    return bool(is_ridge and is_large and not rows.first.is_sparse and not objective.loss.has_kink)


def _along_barriers(
    problem: LinearProblem, solver: NewtonSteps, weights: Array, accuracy: float
) -> Optimum:
    """An interior-point method. With the kink rounded by δ, the optimum is within δ of the true."""
    exact, steps = solver.objective, 0
    units = exact.rows.scaling.units(exact.loss)
    value, before = exact.at(weights)[0] * units.loss, None
    delta = max(value, 1e-300)
    while True:
        solver.objective = replace(exact, loss=replace(exact.loss, delta=delta))
        scale = max(value, 1e-6 * problem.baseline, 1e-300)
        found = _descend(problem, solver, weights, None, delta / scale / exact.rows.count / 100)
        value, steps = exact.at(found.weights)[0] * units.loss, steps + found.steps
        if delta <= accuracy * scale / _SHARPENING:
            return replace(found, loss=value, steps=steps)
        # Near its end the path is straight.
        ahead = 0 if before is None else (found.weights - before) / _SHARPENING
        weights, before, delta = found.weights + ahead, found.weights, delta / _SHARPENING


def _descend(
    problem: LinearProblem, solver: NewtonSteps, weights: Array, slot: Slot | None, final: float
) -> Optimum:
    objective = solver.objective
    unit = 1 / objective.rows.scaling.units(objective.loss).loss
    penalised = bool(objective.penalties.any() or objective.l1_weights.any())
    left, separable, first = math.inf, False, 1
    if slot and (earlier := slot.earlier):
        weights, left, first = earlier["weights"], float(earlier["left"]), int(earlier["step"])
        solver.restore(earlier)
    value, gradient = objective.at(weights)
    # A problem whose loss was still to get its threshold knows no baseline.
    baseline = problem.baseline * unit or objective.at(0 * weights)[0]
    lightest = min(objective.rows.map(_lightest)) if problem.classes and not penalised else 1.0
    for steps in range(first, _MOST_STEPS + 1):
        if slot:
            slot.write(
                {
                    "weights": weights,
                    "left": np.array(left),
                    "step": np.array(steps),
                    **solver.stored(),
                }
            )
        scale = max(value, 1e-6 * baseline, 1e-300)
        # Below this, every single row has its own class as the likeliest.
        if separable := bool(
            problem.classes and not penalised and value < lightest / 2 / objective.rows.count
        ):
            break
        move, solved = solver.move(weights, gradient, left / scale)
        move = _level(objective, move)
        shrinking = objective.l1_weights * (np.abs(weights) - np.abs(weights + move))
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
        if left <= max(final, _FINAL) * scale or (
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
    if not objective.loss.couples_outputs:
        return weights
    return np.asarray(weights - weights.mean(axis=0) * (objective.l1_weights == 0))
