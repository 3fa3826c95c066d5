"""What a page needs to run the optimizers itself: the traced programs, printed as JavaScript.

Shuffles and noise come from the race's own kernels, so the page's paths are the race's.
"""

import base64
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from gradrace.base.arrays import Array
from gradrace.kernels.call import bind
from gradrace.kernels.random import ORDER_LENGTH, fill_noise, fill_order
from gradrace.problems.curve import CurveProblem
from gradrace.problems.formula import FormulaProblem
from gradrace.problems.linear import LinearProblem
from gradrace.problems.problem import Compiled
from gradrace.racing.entrants import spec_text
from gradrace.racing.records import Record
from gradrace.report.chart import Style
from gradrace.report.ground import user_units
from gradrace.report.maps import Maps
from gradrace.report.over_data import MOST_ROWS, OverData
from gradrace.rules.rule import Rule
from gradrace.rules.step import Staged, Step
from gradrace.rules.tracing import trace_step
from gradrace.tracing.javascript import printed
from gradrace.tracing.program import Program
from gradrace.tracing.tensors import is_largest
from gradrace.tracing.value import lift, variable

MOST_PARAMETERS, _MOST_INSTRUCTIONS = 12, 2000
MOST_STEPS = 10_000
# Rows that one run may visit, so that all of them follow within a frame or two.
_MOST_VISITS = 30_000


class Objective(NamedTuple):
    # From p0, p1, ... and a row's x0, x1, ...: its slopes by position, and its `loss`.
    program: Program
    rows: Array


def live(maps: Maps, any_table: bool = False) -> dict[str, Any] | None:
    """A page holds the rows only of a table that it draws anyway, unless `any_table` is set."""
    subject, problem, over = maps.subject, maps.problem, OverData.of(maps.problem)
    runs = [run for run in subject.shown if run.setup.rule]
    if not runs or problem.size > MOST_PARAMETERS or (problem.rows and not (over or any_table)):
        return None
    if (
        not (objective := _objective(problem))
        or len(objective.program.instructions) > _MOST_INSTRUCTIONS
    ):
        return None
    rows, budget, seed = len(objective.rows), subject.outcome.ranking.budget, runs[0].seed
    most = min(_MOST_VISITS // rows, MOST_STEPS // 10) if problem.rows else MOST_STEPS
    in_steps = problem.rows and budget.unit == "steps"
    length = (
        -(-budget.amount // problem.steps_per_epoch(runs[0].setup.batch_size))
        if in_steps
        else budget.amount
    )
    backdrop = maps.blank("")
    maps.mark(backdrop)
    matrix, shift = user_units(problem)
    return {
        "names": problem.parameter_names(),
        "start": problem.start.tolist(),
        "box": problem.box and np.array(problem.box).clip(-1e308, 1e308).tolist(),
        "units": {"matrix": matrix.tolist(), "shift": shift.tolist()},
        "scaled": bool((matrix != np.eye(len(matrix))).any()),
        "plane": maps.plane
        and {key: np.asarray(one).tolist() for key, one in vars(maps.plane).items()},
        "map": replace(backdrop, points=backdrop.points[:-1]),
        "over": over
        and {
            "chart": over.chart,
            "along": over.along.tolist(),
            "line": _function(over.line, ("x", "y")),
        },
        "slopes": _function(objective.program, map(str, range(problem.size))),
        "loss": _function(objective.program, ["loss"]),
        "rows": objective.rows.tolist(),
        "allRows": problem.rows,
        "floor": subject.floor if rows >= problem.rows else None,
        "headroom": problem.ceiling - problem.start_loss,
        "length": min(length, most),
        "raced": length,
        "longest": most,
        "noise": problem.noise if isinstance(problem, FormulaProblem) else None,
        "draws": _packed(
            _orders(rows, most, seed) if problem.rows else _noise(problem.size, most, seed)
        ),
        "entrants": [
            _entrant(problem, run, subject.label(run), subject.style(run)) for run in runs
        ],
    }


def _objective(problem: Compiled) -> Objective | None:
    point = [variable(f"p{at}") for at in range(problem.size)]
    if isinstance(problem, FormulaProblem):
        given = {str(at): one for at, one in enumerate(point)}
        loss = problem.value_program.applied(given)["0"]
        return Objective(
            Program.record(problem.slope_program.applied(given) | {"loss": loss}),
            np.zeros((1, 0)),
        )
    if isinstance(problem, CurveProblem):
        picked = np.linspace(0, problem.rows - 1, min(problem.rows, MOST_ROWS)).astype(int)
        sample, width = problem.sample.picked(picked), problem.curve.width
        given = {f"c{at}": lift(value) for at, value in enumerate(problem.constants.tolist())}
        terms = problem.row_program.applied(given | {"target": variable(f"x{width}")})
        program = Program.record(
            {name: term * variable(f"x{width + 1}") for name, term in terms.items()}
        )
        return Objective(
            program,
            np.vstack(
                [sample.columns, sample.targets, sample.row_weights / sample.row_weights.mean()]
            ).T,
        )
    if (
        not isinstance(problem, LinearProblem)
        or problem.sparse_rows
        or problem.l1
        or not problem.loss.program
    ):
        return None
    chunk = problem.training.first
    features, targets, weights = chunk.block(chunk.spread_out(MOST_ROWS))
    *cells, target, weight = (variable(f"x{at}") for at in range(problem.size + 2))
    score = sum((one * cell for one, cell in zip(point, cells, strict=True)), lift(0.0))
    delta = lift(problem.loss.delta * chunk.scaling.target_factor)
    row = problem.loss.program.applied({"score": score, "target": target, "delta": delta})
    pulls = [one * l2 for one, l2 in zip(point, problem.penalties()[0].tolist(), strict=True)]
    terms = {str(at): weight * row["slope"] * cells[at] + pulls[at] for at in range(problem.size)}
    penalty = sum((one * pull / 2 for one, pull in zip(point, pulls, strict=True)), lift(0.0))
    terms["loss"] = (weight * row["value"] + penalty) * problem.units.loss
    return Objective(
        Program.record(terms), np.column_stack([features, targets, weights + 0 * targets[:, None]])
    )


def _function(program: Program, names: Iterable[str]) -> str:
    """The body of (p, x, out), which adds the named outputs to `out`."""
    lines, outputs = printed(program.only(names), "v", lambda name: f"{name[0]}[{int(name[1:])}]")
    return lines + "".join(f"out[{at}] += {one};" for at, one in enumerate(outputs.values()))


def _entrant(problem: Compiled, run: Record, label: str, style: Style) -> dict[str, Any]:
    rule = run.setup.rule
    assert rule
    step = trace_step(rule, problem.target())
    carry = {f"state.{name}": start for name, start in step.carry.items()}
    scalars = {
        "t": 0.0,
        "lr": run.rate,
        "grad_scale": 1.0,
        **step.constants(np.float64, 0),
        **carry,
    }
    return {
        "label": label,
        "style": style,
        "spec": spec_text(rule.name, rule.description()),
        "symbols": rule.in_symbols(),
        "batch": run.setup.batch_size if problem.rows else None,
        "noisy": problem.fixed_batches.get(type(rule), 1) > 0,
        "scalars": scalars,
        "state": step.state,
        "carry": list(carry),
        "sliders": _sliders(rule, step),
        "update": _step_function(step.update, list(scalars), list(step.state)),
        "position": _step_function(step.position, list(scalars), list(step.state)),
    }


def _sliders(rule: Rule, step: Step) -> list[str]:
    """The settings that the programs read, and that change neither a branch nor the first state."""
    names = (name for name in step.settings if name.startswith("rule.") and step.settings[name] > 0)
    return [
        name
        for name in names
        if name in step.update.clock.inputs
        and name not in step.decisive
        and rule.with_values({name[5:]: step.settings[name] / 2}).initial() == rule.initial()
    ]


def _step_function(staged: Staged, scalars: Sequence[str], state: Sequence[str]) -> str:
    """The body of (c, param, grad, state, out). `c` holds the scalars, in order."""
    places = {name: f"c[{at}]" for at, name in enumerate(scalars)}
    places |= {f"state.{name}": f"state[{at}][i]" for at, name in enumerate(state)}
    places |= {"param": "param[i]", "grad": "grad[i]"}
    known, each = dict(places), "for (let i = 0; i < param.length; i++)"
    source: Callable[[str], str] = known.__getitem__
    text, results = printed(staged.clock, "k", source)
    known |= {name: value for name, value in results.items() if name not in places}
    for program in staged.passes:
        lines, terms = printed(program, "r", source)
        for name, term in terms.items():
            known[name] = total = f"total{len(known)}"
            text += f"let {total} = 0;"
            lines += (
                f"{total} = Math.max({total}, Math.abs({term}));"
                if is_largest(name)
                else f"{total} += {term};"
            )
        text += f"{each} {{{lines}}}"
    if staged.carry:
        lines, carried = printed(staged.carry, "q", source)
        text, results = text + lines, results | carried
    lines, moved = printed(staged.element, "e", source)
    targets = places | {"param": "out[i]"}
    text += (
        f"{each} {{{lines}{''.join(f'{targets[name]} = {one};' for name, one in moved.items())}}}"
    )
    return text + "".join(
        f"{places[name]} = {one};" for name, one in results.items() if name in places
    )


def _noise(size: int, steps: int, seed: int) -> Array:
    bind(fill_noise, seed=seed, size=size, out=(out := np.zeros(steps * size)))(steps)
    return out


def _orders(rows: int, epochs: int, seed: int) -> Array:
    order, window, found = np.zeros(ORDER_LENGTH, np.int64), np.zeros(2, np.int64), []
    fill = bind(fill_order, count=rows, subset=None, order=order, window=window)
    for window[0] in range(1, epochs + 1):
        fill(seed)
        found.append(order[:rows].astype(np.uint16))
    return np.concatenate(found)


def _packed(array: Array) -> str:
    return base64.b64encode(array.astype(array.dtype.newbyteorder("<")).tobytes()).decode()
