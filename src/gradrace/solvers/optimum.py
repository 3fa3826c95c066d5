"""Finds a linear model's optimum, by Newton's method with a line search."""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from gradrace.base.arrays import Array
from gradrace.engine.checkpoint import Slot
from gradrace.problems.linear import LinearProblem
from gradrace.problems.objective import Objective
from gradrace.rows.rows import Chunk, Rows
from gradrace.solvers.lbfgs import SUFFICIENT_DECREASE
from gradrace.solvers.newton import MOST_MATRIX_SIZE, NewtonSteps

# What is left to gain, as a share of the value. The search aims for the first. The second is
# enough to call the optimum checked, and to stop at if steps are costly or past `_PATIENCE`.
_FINAL, _CHECKED = 1e-13, 1e-8
_MOST_STEPS, _PATIENCE, _MOST_HALVINGS = 300, 60, 60
# An optimum near 0 is measured against this share of the loss of a constant model.
_LEAST_SCALE = 1e-6
# A kink is rounded less and less, by this factor each time.
_SHARPENING = 10
# From so many columns on, conjugate gradients are tried first, with one product for every few.
_FEWEST_COLUMNS, _COLUMNS_FOR_A_PRODUCT = 400, 8
# A search may start from the optimum on this share of the rows, found to this share of its value.
_SAMPLED, _ON_A_SAMPLE = 1 / 16, 1e-3
_SAMPLE_ROWS_FOR_A_WEIGHT, _FEWEST_SAMPLE_ROWS = 30, 2000
# One step finds the optimum without some rows if it gains less than this share of the value, and
# if in no direction those rows have this share of the curvature.
_ONE_STEP_GAIN, _MOST_CURVATURE_LOST = 1e-4, 0.5


@dataclass(frozen=True)
class Optimum:
    """The lowest point of a linear model's objective that a search has found."""

    # In the user's units. Unless it is `checked`, this is only the lowest loss found.
    loss: float
    checked: bool
    # Without a penalty, classes that can be told apart perfectly have no optimum.
    separable: bool
    # On standardised columns.
    weights: Array
    steps: int
    # What took the steps. It has the basis and the last Hessian.
    newton: NewtonSteps = field(repr=False, compare=False)


def find_optimum(
    problem: LinearProblem,
    start: Array | None = None,
    slot: Slot | None = None,
    objective: Objective | None = None,
    roughly: float = 0.0,
) -> Optimum:
    """Returns the optimum of the problem's standard objective, or of another `objective` like it.

    A `start`, on standardised columns, saves steps and does not change the answer. A search that
    needs the value only to the share `roughly` may end at any of the models that tie.
    """
    objective, effort = objective or problem.standard_objective, problem.effort(None)
    if start is None and (sample := _sample_to_start_on(objective)):
        on_sample = replace(objective, rows=sample, gram=None)
        start = find_optimum(problem, None, None, on_sample, _ON_A_SAMPLE).weights
    if not slot and _may_spare_the_matrix(objective):
        trial = NewtonSteps(objective, effort, objective.rows.columns // _COLUMNS_FOR_A_PRODUCT)
        found = _descend(problem, trial, _first_weights(trial, start, roughly), None, roughly)
        if found.checked:
            return found
        start = found.weights
    newton = NewtonSteps(objective, effort)
    weights = _first_weights(newton, start, roughly)
    if objective.loss.has_kink and not objective.loss.delta:
        return _by_smoothing(problem, newton, weights, roughly or _CHECKED)
    return _descend(problem, newton, weights, slot, roughly)


def optimum_with_delta(
    problem: LinearProblem, earlier: Optimum, delta: float, roughly: float
) -> Optimum:
    """Returns the optimum under another threshold, from an earlier one and in its basis."""
    objective, basis = earlier.newton.objective.with_delta(delta), earlier.newton.basis
    newton = NewtonSteps(objective, problem.effort(None), basis=basis)
    return _descend(
        problem, newton, _first_weights(newton, earlier.weights, roughly), None, roughly
    )


def optimum_without(whole: Objective, optimum: Optimum, held: Rows) -> Array | None:
    """Returns the optimum without some of the objective's rows, from a pass over those alone.

    It is one Newton step, which serves where the optimum hardly moves. Elsewhere it gives None.
    """
    is_smooth = not (whole.loss.has_kink or whole.loss.curvature_jumps)
    if not (optimum.checked and is_smooth) or (axes := optimum.newton.whitening()) is None:
        return None
    part = replace(whole, rows=held.with_scaling(whole.rows.scaling), gram=None)
    share = held.target_moments.weight / whole.rows.target_moments.weight
    value, gradient = part.at(optimum.weights)
    # The other rows' objective is in proportion to the whole one less this share of the part's.
    lost = share * axes.T @ part.hessian(optimum.weights) @ axes
    if not (np.isfinite(lost).all() and np.linalg.eigvalsh(lost)[-1] < _MOST_CURVATURE_LOST):
        return None
    downhill = share * gradient.ravel() @ axes
    move = np.linalg.solve(np.eye(len(lost)) - lost, downhill)
    if not downhill @ move / 2 < _ONE_STEP_GAIN * value:
        return None
    return np.asarray(optimum.weights + (axes @ move).reshape(gradient.shape))


def _sample_to_start_on(objective: Objective) -> Rows | None:
    """Returns some of a tall table's rows, on which Newton's first steps cost next to nothing."""
    rows, loss = objective.rows, objective.loss
    if not isinstance(rows, Chunk) or loss.link.is_identity or objective.l1_weights.any():
        return None
    weights = objective.outputs * len(objective.penalties)
    if rows.count * _SAMPLED < max(_SAMPLE_ROWS_FOR_A_WEIGHT * weights, _FEWEST_SAMPLE_ROWS):
        return None
    return rows.where(lambda _: np.random.default_rng(0).random(rows.count) < _SAMPLED)


def _may_spare_the_matrix(objective: Objective) -> bool:
    """Returns whether a few dozen passes may cost less than one Hessian."""
    rows = objective.rows
    is_ridge = objective.penalties[:-1].all() and not objective.l1_weights.any()
    is_large = _FEWEST_COLUMNS <= rows.columns < min(rows.count, MOST_MATRIX_SIZE)
    return bool(is_ridge and is_large and not rows.first.is_sparse and not objective.loss.has_kink)


def _first_weights(newton: NewtonSteps, start: Array | None, roughly: float) -> Array:
    """Returns the start, unless it could change which of several optima the search ends at."""
    objective = newton.objective
    zeros = np.zeros((objective.outputs, len(objective.penalties)))
    if start is None:
        return zeros
    given = _centred(objective, start.reshape(zeros.shape).astype(np.float64))
    has_l1 = objective.l1_weights.any()
    if roughly or (objective.penalties.any() and not has_l1):
        return given
    # Without L2 there may be ties, and the way from 0 leads to the smallest of them.
    smallest = None if has_l1 else newton.basis.smallest_like(given)
    return zeros if smallest is None else smallest


def _by_smoothing(
    problem: LinearProblem, newton: NewtonSteps, weights: Array, accuracy: float
) -> Optimum:
    """Returns the optimum of a loss with a kink, by an interior-point method.

    With the kink rounded by δ, the optimum is within δ of the true one, so δ shrinks in stages.
    """
    exact = newton.objective
    to_user_units = exact.rows.scaling.units(exact.loss).loss
    value = exact.at(weights)[0] * to_user_units
    delta, steps, previous = max(value, 1e-300), 0, None
    while True:
        newton.objective = exact.with_delta(delta)
        scale = _scale_of(value, problem.baseline)
        found = _descend(problem, newton, weights, None, delta / scale / exact.rows.count / 100)
        value = exact.at(found.weights)[0] * to_user_units
        steps += found.steps
        if delta <= accuracy * scale / _SHARPENING:
            return replace(found, loss=value, steps=steps)
        # Near its end the path of optima is straight, so the next one can be foreseen.
        ahead = 0 if previous is None else (found.weights - previous) / _SHARPENING
        weights, previous = found.weights + ahead, found.weights
        delta /= _SHARPENING


def _descend(
    problem: LinearProblem, newton: NewtonSteps, weights: Array, slot: Slot | None, accuracy: float
) -> Optimum:
    """Takes Newton steps until what is left to gain is the share `accuracy` of the value."""
    objective = newton.objective
    to_standard_units = 1 / objective.rows.scaling.units(objective.loss).loss
    left, separable, first_step = math.inf, False, 1
    if slot and (saved := slot.earlier):
        weights, left, first_step = saved["weights"], float(saved["left"]), int(saved["step"])
        newton.restore(saved)
    value, gradient = objective.at(weights)
    # A problem whose loss was still to get its threshold knows no baseline.
    baseline = problem.baseline * to_standard_units or objective.at(0 * weights)[0]
    # A start that comes from other rows can be wild on these.
    if weights.any() and not value <= baseline:
        at_zero = objective.at(0 * weights)
        if not value <= at_zero[0]:
            weights, (value, gradient) = 0 * weights, at_zero
    separable_below = _separable_below(problem, objective)
    for step in range(first_step, _MOST_STEPS + 1):
        if slot:
            state = {"weights": weights, "left": np.array(left), "step": np.array(step)}
            slot.write(state | newton.stored())
        scale, separable = _scale_of(value, baseline), value < separable_below
        if separable:
            break
        move, is_accurate = newton.move(weights, gradient, left / scale)
        move = _centred(objective, move)
        l1_saving = objective.l1_weights * (np.abs(weights) - np.abs(weights + move))
        promised = float((l1_saving - gradient * move).sum())
        left_before = left
        left = promised / 2 if is_accurate else max(promised / 2, 2 * _CHECKED * scale)
        if left > _CHECKED * scale:
            reached = _line_search(objective, weights, move, value, promised, _MOST_HALVINGS)
        elif objective.loss.is_quadratic and newton.basis.directions is not None:
            # This step is exact, so no pass needs to confirm it.
            weights, value = weights + move, max(value - left, 0.0)
            break
        else:
            # At the very end, the step still gains digits that the value cannot show.
            reached = _line_search(objective, weights, move, value + _FINAL * scale, 0.0, 1)
        if reached:
            weights, value, gradient = reached
        elif is_accurate or left >= left_before:
            # A rough step gains nothing at the optimum either, but only a fine one can confirm it.
            break
        is_enough = left <= _CHECKED * scale and (step > _PATIENCE or newton.costly)
        if is_enough or left <= max(accuracy, _FINAL) * scale:
            break
    checked = not separable and left <= _CHECKED * scale
    return Optimum(value / to_standard_units, checked, separable, weights, step, newton)


def _line_search(
    objective: Objective, weights: Array, move: Array, ceiling: float, promised: float, tries: int
) -> tuple[Array, float, Array] | None:
    """Halves the move until the value falls below the ceiling by enough of what is `promised`.

    Returns the weights there with their value and gradient, or None if no length did.
    """
    for length in 0.5 ** np.arange(tries):
        trial = weights + length * move
        value, gradient = objective.at(trial)
        if value < ceiling - SUFFICIENT_DECREASE * length * promised:
            return trial, value, gradient
    return None


def _scale_of(value: float, baseline: float) -> float:
    return max(value, _LEAST_SCALE * baseline, 1e-300)


def _separable_below(problem: LinearProblem, objective: Objective) -> float:
    """Returns the unpenalised loss below which every row has its own class as the likeliest."""
    if not problem.classes or objective.penalties.any() or objective.l1_weights.any():
        return -math.inf
    return min(objective.rows.map(_lightest_weight)) / 2 / objective.rows.count


def _lightest_weight(rows: Chunk) -> float:
    return float(rows.used_weights().min())


def _centred(objective: Objective, weights: Array) -> Array:
    """Returns weights that sum to 0 over the classes, since softmax ignores a shift of them all."""
    if not objective.loss.couples_outputs:
        return weights
    return np.asarray(weights - weights.mean(axis=0) * (objective.l1_weights == 0))
