"""Gathers what a page needs to run the optimizers itself, with their programs as JavaScript.

Shuffles and noise come from the race's own kernels, so the page's paths are the race's.
"""

import base64
from dataclasses import replace
from typing import Any

import numpy as np

from gradrace.base.arrays import Array
from gradrace.kernels.call import bind
from gradrace.kernels.random import ORDER_LENGTH, fill_noise, fill_order
from gradrace.racing.entrants import spec_text
from gradrace.racing.records import Record
from gradrace.report.labels import parameter_labels
from gradrace.report.maps import Maps
from gradrace.report.over_data import OverData
from gradrace.report.planes import Plane, user_units
from gradrace.report.scripts import objective_scripts, script_function, step_scripts
from gradrace.rules.rule import Rule
from gradrace.rules.step import Step
from gradrace.rules.tracing import trace_step

MOST_PARAMETERS, _MOST_INSTRUCTIONS = 12, 2000
MOST_STEPS = 10_000
# Rows that one run may visit, so that all of them follow within a frame or two.
_MOST_VISITS = 30_000


def live(maps: Maps, any_table: bool = False) -> dict[str, Any] | None:
    """Returns the data that live.js runs on, or None if the problem does not suit it.

    A page holds the rows only of a table that it draws anyway, unless `any_table` is set.
    """
    problem, over_data = maps.problem, maps.kind.over_data
    rules = {run: run.setup.rule for run in maps.race.shown if run.setup.rule}
    would_reveal_rows = problem.rows and not (over_data or any_table)
    if not rules or problem.size > MOST_PARAMETERS or would_reveal_rows:
        return None
    objective = maps.kind.live_objective()
    if not objective or len(objective.program.instructions) > _MOST_INSTRUCTIONS:
        return None

    first, rows = next(iter(rules)), len(objective.rows)
    if problem.rows:
        longest = min(_MOST_VISITS // rows, MOST_STEPS // 10)
        draws = shuffles(rows, longest, first.seed)
    else:
        longest = MOST_STEPS
        draws = _noise(problem.size, longest, first.seed)
    length, blank = _raced_length(maps, first), maps.blank("")
    matrix, shift = user_units(problem)
    return {
        "names": parameter_labels(problem),
        "start": problem.start.tolist(),
        "box": problem.box and np.array(problem.box).clip(-1e308, 1e308).tolist(),
        "units": {"matrix": matrix.tolist(), "shift": shift.tolist()},
        "scaled": bool((matrix != np.eye(len(matrix))).any()),
        "plane": maps.plane and _plane(maps.plane),
        "map": replace(blank, points=maps.landmark_points(blank)),
        "over": over_data and _over_data(over_data),
        **objective_scripts(objective, problem.size),
        "allRows": problem.rows,
        "floor": maps.race.minimum if rows >= problem.rows else None,
        "headroom": problem.ceiling - problem.start_loss,
        "length": min(length, longest),
        "raced": length,
        "longest": longest,
        "noise": maps.kind.noise(),
        "draws": as_base64(draws),
        "entrants": [_entrant(maps, run, rule) for run, rule in rules.items()],
    }


def _raced_length(maps: Maps, run: Record) -> int:
    """Returns the race's budget in the page's unit: epochs where there are rows, or else steps."""
    budget = maps.race.outcome.ranking.budget
    if maps.problem.rows and budget.unit == "steps":
        return -(-budget.amount // maps.problem.steps_per_epoch(run.setup.batch_size))
    return budget.amount


def _plane(plane: Plane) -> dict[str, Any]:
    return {
        "names": plane.names,
        "origin": plane.origin.tolist(),
        "centre": plane.centre.tolist(),
        "directions": plane.directions.tolist(),
        "readings": plane.projection.tolist(),
        "caveat": plane.caveat,
    }


def _over_data(over_data: OverData) -> dict[str, Any]:
    line = script_function(over_data.line, ("x", "y"))
    return {"chart": over_data.chart, "along": over_data.along.tolist(), "line": line}


def _entrant(maps: Maps, run: Record, rule: Rule) -> dict[str, Any]:
    problem = maps.problem
    step = trace_step(rule, problem.target())
    return {
        "label": maps.race.label(run),
        "style": maps.race.style(run),
        "spec": spec_text(rule.name, rule.description()),
        "symbols": rule.in_symbols(),
        "batch": run.setup.batch_size if problem.rows else None,
        "noisy": problem.fixed_batches.get(type(rule), 1) > 0,
        "sliders": _sliders(rule, step),
        **step_scripts(step, run.rate),
    }


def _sliders(rule: Rule, step: Step) -> list[str]:
    """Returns the rule's settings that the page can vary without tracing the step again."""

    def keeps_first_state(name: str, value: float) -> bool:
        changed = rule.with_values({name.removeprefix("rule."): value / 2})
        return changed.initial() == rule.initial()

    return [
        name
        for name, value in step.settings.items()
        if name.startswith("rule.")
        and value > 0
        and name in step.update.clock.inputs
        and name not in step.decisive
        and keeps_first_state(name, value)
    ]


def _noise(size: int, steps: int, seed: int) -> Array:
    """Returns the noise that the race adds to the gradient, one step after another."""
    noise = np.zeros(steps * size)
    bind(fill_noise, seed=seed, size=size, out=noise)(steps)
    return noise


def shuffles(rows: int, epochs: int, seed: int) -> Array:
    """Returns the order in which the race takes the rows, one epoch after another."""
    order, window, orders = np.zeros(ORDER_LENGTH, np.int64), np.zeros(2, np.int64), []
    fill = bind(fill_order, count=rows, subset=None, order=order, window=window)
    for epoch in range(1, epochs + 1):
        window[0] = epoch
        fill(seed)
        orders.append(order[:rows].astype(np.uint16))
    return np.concatenate(orders)


def as_base64(array: Array) -> str:
    return base64.b64encode(array.astype(array.dtype.newbyteorder("<")).tobytes()).decode()
