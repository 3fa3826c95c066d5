"""Newton's method and L-BFGS as runs. Both use exact gradients, and rest once they converge."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from gradrace.base.arrays import Array
from gradrace.engine.runs import Runs
from gradrace.problems.problem import Problem
from gradrace.rules.yardsticks import Newton

MOST_NEWTON_PARAMETERS = 2000
_AT_REST = 1e-13
# Below this size, a step that is no shorter than the last is rounding noise.
_NOISE = 1e-9


def advance_yardstick(problem: Problem, before: Runs, goal: int) -> Runs:
    """Each run is taken again from the start, since SciPy cannot hand over its state."""
    recipe, count = before.recipe, len(before)
    marks = recipe.marks[recipe.marks <= goal]
    wanted = np.append(marks, goal)
    path = np.tile(problem.start[:, None], (len(wanted), 1, count))
    taken = np.full(count, goal)
    for run, rate in enumerate(before.rates):
        step = 0

        def record(point: Array, run: int = run) -> None:
            nonlocal step
            step += 1
            if not np.isfinite(point).all():
                taken[run], point = step - 1, np.full_like(point, np.nan)
            path[np.searchsorted(wanted, step) :, :, run] = point

        with np.errstate(all="ignore"):
            if isinstance(recipe.rule, Newton):
                _newton(problem, rate, goal, record)
            else:
                _lbfgs(problem, goal, record)
    history = path[:-1] if recipe.keeps_path else np.array(list(map(problem.evaluate, path[:-1])))
    return replace(
        before, step=goal, taken=taken, params=path[-1], positions=path[-1], history=history
    )


def _newton(problem: Problem, rate: float, steps: int, record: Callable[[Array], None]) -> None:
    point, last = problem.start.astype(np.float64), np.inf
    for _ in range(steps):
        value, gradient = problem.value_and_gradient(point)
        hessian = problem.hessians(point[:, None])[0]
        if not np.isfinite(value + gradient.sum() + hessian.sum()):
            record(point * np.nan)
            return
        # Scaled, the solve copes with columns of very different sizes.
        scale = np.abs(np.diag(hessian)) ** -0.5
        scale[~np.isfinite(scale)] = 1.0
        move = scale * np.linalg.lstsq(hessian * scale * scale[:, None], scale * gradient)[0]
        record(point := point - rate * move)
        length, size = np.abs(move).max(), np.abs(point).max()
        if length <= _AT_REST * size or last <= length <= _NOISE * size:
            return
        last = length


def _lbfgs(problem: Problem, steps: int, record: Callable[[Array], None]) -> None:
    from scipy.optimize import minimize

    most = min(steps, 10**8)
    minimize(
        problem.value_and_gradient,
        problem.start.astype(np.float64),
        jac=True,
        method="L-BFGS-B",
        callback=lambda point: record(point),
        options={"maxiter": most, "maxfun": 20 * most, "ftol": 0, "gtol": 0},
    )
