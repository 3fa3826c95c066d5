"""Prints objectives and update rules as the JavaScript functions that runs.js calls."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from gradrace.report.live_objectives import LiveObjective
from gradrace.rules.step import Staged, Step
from gradrace.tracing.javascript import printed
from gradrace.tracing.program import Program
from gradrace.tracing.tensors import is_largest

_FOR_EACH_PARAMETER = "for (let i = 0; i < param.length; i++)"


def objective_scripts(objective: LiveObjective, size: int) -> dict[str, Any]:
    """Returns the gradient and the loss of so many parameters, and the rows to take them on."""
    return {
        "slopes": script_function(objective.program, map(str, range(size))),
        "loss": script_function(objective.program, ["loss"]),
        "rows": objective.rows.tolist(),
    }


def step_scripts(step: Step, rate: float) -> dict[str, Any]:
    """Returns a rule's step, and the values with which a run at this rate begins."""
    carry = {f"state.{name}": start for name, start in step.carry.items()}
    scalars = {"t": 0.0, "lr": rate, "grad_scale": 1.0} | step.constants(np.float64, 0) | carry
    return {
        "scalars": scalars,
        "state": step.state,
        "carry": list(carry),
        "update": _step_function(step.update, list(scalars), list(step.state)),
        "position": _step_function(step.position, list(scalars), list(step.state)),
    }


def script_function(program: Program, names: Iterable[str]) -> str:
    """Returns the body of a function of (p, x, out), which adds the named outputs to `out`."""
    lines, outputs = printed(program.only(names), "v", lambda name: f"{name[0]}[{int(name[1:])}]")
    return lines + "".join(f"out[{at}] += {value};" for at, value in enumerate(outputs.values()))


def _step_function(staged: Staged, scalars: Sequence[str], state: Sequence[str]) -> str:
    """Returns the body of a function of (c, param, grad, state, out). `c` holds the scalars."""
    arguments = {name: f"c[{index}]" for index, name in enumerate(scalars)}
    arguments |= {f"state.{name}": f"state[{index}][i]" for index, name in enumerate(state)}
    arguments |= {"param": "param[i]", "grad": "grad[i]"}
    # The JavaScript for each value that a later program may read.
    known = dict(arguments)

    body, scalar_results = printed(staged.clock, "k", known.__getitem__)
    known |= {name: value for name, value in scalar_results.items() if name not in arguments}
    for program in staged.passes:
        body += _reductions(program, known)
    if staged.carry:
        lines, carried = printed(staged.carry, "q", known.__getitem__)
        body += lines
        scalar_results = scalar_results | carried

    lines, results = printed(staged.element, "e", known.__getitem__)
    lines += _assignments(results, arguments | {"param": "out[i]"})
    body += f"{_FOR_EACH_PARAMETER} {{{lines}}}"
    kept = {name: value for name, value in scalar_results.items() if name in arguments}
    return body + _assignments(kept, arguments)


def _reductions(program: Program, known: dict[str, str]) -> str:
    """Returns a loop that reduces each output over the parameters, and adds those to `known`."""
    lines, terms = printed(program, "r", known.__getitem__)
    declarations = ""
    for name, term in terms.items():
        known[name] = total = f"total{len(known)}"
        declarations += f"let {total} = 0;"
        if is_largest(name):
            lines += f"{total} = Math.max({total}, Math.abs({term}));"
        else:
            lines += f"{total} += {term};"
    return f"{declarations}{_FOR_EACH_PARAMETER} {{{lines}}}"


def _assignments(values: dict[str, str], targets: dict[str, str]) -> str:
    return "".join(f"{targets[name]} = {value};" for name, value in values.items())
