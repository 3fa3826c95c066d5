"""A run's first steps in numbers, for `--trace`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gradrace.base.arrays import Array
from gradrace.base.errors import InputError
from gradrace.base.wording import columns, number, wrapped
from gradrace.engine.advance import advance
from gradrace.engine.runs import Runs
from gradrace.kernels import lanes
from gradrace.problems.problem import Problem, PythonStep, Sampling, Solvable
from gradrace.racing.records import Record
from gradrace.report.network_text import named

_MOST_PARAMETERS = 20


def check_traceable(problem: Problem) -> None:
    is_small = 0 < len(problem.parameter_names()) <= _MOST_PARAMETERS and not problem.in_chunks
    if not (isinstance(problem, Solvable) and is_small) or problem.touches(1):
        raise InputError(
            f"--trace needs a formula or a dense linear model, of up to {_MOST_PARAMETERS} weights."
        )


def first_steps(problem: Problem, run: Record, count: int) -> Iterator[dict[str, Any]]:
    """Repeats a run's first steps, in the units of training.

    The position is the one that the race reports, before the step. The state is that after it.
    """
    rule = run.setup.rule
    assert isinstance(problem, Solvable) and run.runs and rule
    recipe = replace(run.runs.recipe, optimizer=rule, marks=np.zeros(1, int), keeps_path=True)
    runs = Runs.begin(problem, recipe, [run.rate])
    for t in range(1, min(count, run.taken) + 1):
        position, gradient_at = problem.confine(runs.positions), problem.confine(runs.params)
        gradient = _gradient(problem, gradient_at, recipe.sampling, t)
        (runs,) = advance(problem, [runs], [t])
        state = {name: values[:, 0].tolist() for name, values in runs.state.items()}
        state |= {name: [float(values[0])] * len(position) for name, values in runs.carry.items()}
        yield {
            "step": t,
            "lr": run.rate * rule.schedule.at(t, recipe.budget),
            "loss": float(problem.evaluate(position)[0]),
            "position": position[:, 0].tolist(),
            "gradient_at": gradient_at[:, 0].tolist(),
            "gradient": gradient.tolist(),
            "state": state,
            "change": (problem.confine(runs.positions) - position)[:, 0].tolist(),
        }


def _gradient(problem: Solvable, point: Array, sampling: Sampling, t: int) -> Array:
    (packing,), found = lanes.packings(1, problem.lanes(1), 1), np.zeros(point.shape)
    params = packing.pack(point)
    grads = lanes.zeros(params.shape, params.dtype)
    call = problem.bind_gradient(params, grads, sampling, np.zeros(1, np.int64))
    (call.before_update if isinstance(call, PythonStep) else call)(t)
    packing.unpack(grads, found)
    return found[:, 0]


def describe(problem: Problem, run: Record, steps: Sequence[Mapping[str, Any]]) -> str:
    """The steps as a table, with a row for each step and parameter."""
    assert isinstance(problem, Solvable)
    names, table = problem.parameter_names(), [_cells(run, step) for step in steps]
    rows = [["step", "", *(table[0] if table else ())]]
    for step, cells in zip(steps, table, strict=True):
        for at, name in enumerate(names):
            numbers = (number(values[at]) for values in cells.values())
            rows.append(["" if at else str(step["step"]), name, *numbers])
    lines = columns(rows, set(range(len(rows[0]))) - {1}, 1)
    return "\n".join([*wrapped(_title(problem, run)), *(line for row in lines for line in row)])


def _cells(run: Record, step: Mapping[str, Any]) -> dict[str, Sequence[float]]:
    """One step's numbers by their headings. Columns that would say nothing new are left out."""
    assert run.runs and run.setup.rule
    cells = {"position": step["position"]}
    if run.runs.recipe.reports_elsewhere:
        cells["gradient at"] = step["gradient_at"]
    cells["gradient"] = step["gradient"]
    if run.setup.rule.schedule.description():
        cells["η"] = [step["lr"]] * len(step["position"])
    return {**cells, **step["state"], "step taken": step["change"]}


def _title(problem: Solvable, run: Record) -> str:
    rule = run.setup.rule
    assert rule
    lacks_matrix = rule.takes_matrix((2, 2), True)
    title = f"{named(run)}:  {rule.without_matrix() if lacks_matrix else rule.in_symbols()}"
    ones = np.ones((problem.size, 1))
    if np.array_equal(problem.in_user_units(ones).T, ones):
        return title
    return f"{title.removesuffix('.')}. The numbers are scaled; --no-scale gives your own units."
