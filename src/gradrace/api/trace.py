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
    """In the units of training. The position is that before the step, and the state after it."""
    rule = run.setup.rule
    assert isinstance(problem, Solvable) and run.runs and rule
    recipe = replace(run.runs.recipe, optimizer=rule, marks=np.zeros(1, int), keeps_path=True)
    runs = Runs.begin(problem, recipe, [run.rate])
    for t in range(1, min(count, run.taken) + 1):
        here = problem.confine(runs.params)
        slopes = _gradient(problem, here, recipe.sampling, t)
        (runs,) = advance(problem, [runs], [t])
        state = {name: values[:, 0].tolist() for name, values in runs.state.items()}
        state |= {name: [float(values[0])] * len(here) for name, values in runs.carry.items()}
        yield {
            "step": t,
            "loss": float(problem.evaluate(here)[0]),
            "position": here[:, 0].tolist(),
            "gradient": slopes.tolist(),
            "state": state,
            "change": (problem.confine(runs.params) - here)[:, 0].tolist(),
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
    assert isinstance(problem, Solvable)
    names, state = problem.parameter_names(), list(steps[0]["state"]) if steps else []
    rows = [["step", "", "position", "gradient", *state, "step taken"]]
    for one in steps:
        values = one["position"], one["gradient"], *one["state"].values(), one["change"]
        for at, name in enumerate(names):
            rows.append([str(one["step"]) * (not at), name, *(number(each[at]) for each in values)])
    ones = np.ones((problem.size, 1))
    is_scaled = not np.array_equal(problem.in_user_units(ones).T, ones)
    units = " The numbers are scaled; --no-scale gives your own units." * is_scaled
    title = f"{named(run)}:  {run.setup.optimizer.in_symbols()}{units and '.'}{units}"
    lines = columns(rows, set(range(len(rows[0]))) - {1}, 1)
    return "\n".join([*wrapped(title), *(line for row in lines for line in row)])
