"""Repeats a run's first steps and shows them in numbers, for `--trace`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gradrace.base.arrays import Array
from gradrace.base.errors import InputError
from gradrace.base.messages import say
from gradrace.base.wording import columns, number, wrapped
from gradrace.engine.advance import advance
from gradrace.engine.runs import Runs
from gradrace.kernels import lanes
from gradrace.problems.problem import Problem, PythonStep, Sampling, Solvable
from gradrace.racing.records import Record
from gradrace.report.labels import parameter_labels
from gradrace.report.network_text import named

_MOST_PARAMETERS = 20


def check_traceable(problem: Problem) -> Solvable:
    """Returns the problem if its runs can be traced, and otherwise raises an error."""
    is_small = 0 < len(problem.parameter_names()) <= _MOST_PARAMETERS and not problem.in_chunks
    if isinstance(problem, Solvable) and is_small and not problem.touches(1):
        return problem
    raise InputError(
        "--trace needs a formula or a dense linear model, of up to {limit} weights.",
        limit=_MOST_PARAMETERS,
    )


def first_steps(problem: Solvable, run: Record, count: int) -> Iterator[dict[str, Any]]:
    """Repeats a run's first steps, and yields the numbers of each in the units of training.

    The position is the one that the race reports, before the step. The state is that after it.
    """
    rule = run.setup.rule
    assert run.runs and rule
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
    """Returns the gradient that step `t` sees at a point, from the race's own kernel."""
    (packing,) = lanes.packings(1, problem.lanes(1), 1)
    params = packing.pack(point)
    grads = lanes.zeros(params.shape, params.dtype)
    call = problem.bind_gradient(params, grads, sampling, np.zeros(1, np.int64))
    if isinstance(call, PythonStep):
        call.before_update(t)
    else:
        call(t)
    found = np.zeros(point.shape)
    packing.unpack(grads, found)
    return found[:, 0]


def describe(problem: Solvable, run: Record, steps: Sequence[Mapping[str, Any]]) -> str:
    """Returns the steps as a table, with a row for each step and parameter."""
    names = parameter_labels(problem)
    table = [_cells(run, step) for step in steps]
    rows = [[say("step"), "", *(table[0] if table else ())]]
    for step, cells in zip(steps, table, strict=True):
        for at, name in enumerate(names):
            numbers = (number(values[at]) for values in cells.values())
            rows.append(["" if at else str(step["step"]), name, *numbers])
    lines = columns(rows, set(range(len(rows[0]))) - {1}, 1)
    return "\n".join([*wrapped(_title(problem, run)), *(line for row in lines for line in row)])


def _cells(run: Record, step: Mapping[str, Any]) -> dict[str, Sequence[float]]:
    """Returns one step's numbers by their headings, without columns that say nothing new."""
    assert run.runs and run.setup.rule
    cells = {say("position"): step["position"]}
    if run.runs.recipe.reports_elsewhere:
        cells[say("gradient at")] = step["gradient_at"]
    cells[say("gradient")] = step["gradient"]
    if run.setup.rule.schedule.description():
        cells["η"] = [step["lr"]] * len(step["position"])
    return {**cells, **step["state"], say("step taken"): step["change"]}


def _title(problem: Solvable, run: Record) -> str:
    """Returns the run's name, and its update rule in symbols."""
    rule = run.setup.rule
    assert rule
    # Traced problems have only a vector of parameters, so a rule for matrices falls back.
    update = rule.without_matrix() if rule.takes_matrix((2, 2), True) else rule.in_symbols()
    ones = np.ones((problem.size, 1))
    if np.array_equal(problem.in_user_units(ones).T, ones):
        return say("{run}:  {update}", run=named(run), update=update)
    return say(
        "{run}:  {update}. The numbers are scaled; --no-scale gives your own units.",
        run=named(run),
        update=str(update).removesuffix("."),
    )
