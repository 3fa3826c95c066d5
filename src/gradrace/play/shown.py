"""A table's runs as the page takes them: on a sample of its rows, and from any start.

The page's picture and its verdicts both come from here, so they are always of the same runs.
"""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gradrace.base.errors import InputError
from gradrace.curves.solution import solve
from gradrace.diagnosis.outcome import Outcome
from gradrace.problems.curve import CurveProblem
from gradrace.problems.linear import LinearProblem
from gradrace.racing.planning import RacePlan
from gradrace.racing.records import Record
from gradrace.report.scatter import MOST_ROWS

TableProblem = LinearProblem | CurveProblem


def as_on_the_page(whole: Outcome, runs: Sequence[Record], start: Any = None) -> Outcome:
    """Returns these runs of a race, taken again if the page has other rows or another start."""
    if not isinstance(problem := whole.problem, TableProblem):
        return whole
    if problem.rows > MOST_ROWS:
        problem = _on_a_sample(problem)
    if start is not None:
        problem = _starting_at(problem, start)
    if problem is whole.problem:
        return whole
    entrants = [replace(run.entrant, rates=(run.rate,)) for run in runs]
    return Outcome.of(RacePlan(whole.ranking.on(problem)), entrants)


def _on_a_sample(problem: TableProblem) -> TableProblem:
    # Evenly spaced rows could all fall on one phase of a cycle.
    order = np.random.default_rng(0).permutation(problem.rows)
    if isinstance(problem, LinearProblem) and problem.classes:
        # Without a row of each class, the sample would have no optimum.
        order[np.unique(problem.training.first.used_targets(), return_index=True)[1]] = -1
    picked = np.isin(np.arange(problem.rows), order.argsort()[:MOST_ROWS])
    if isinstance(problem, LinearProblem):
        rows = problem.training.where(lambda _: picked)
        assert rows
        return LinearProblem(rows, None, problem.task, problem.names)
    sample, start = problem.sample.picked(picked), problem.params_of(problem.start)
    best = solve(problem.curve, sample, problem.best.end.point, 0)
    return CurveProblem(problem.equation, problem.curve, sample, best, start, problem.task)


def _starting_at(problem: TableProblem, start: Any) -> TableProblem:
    moved = copy.copy(problem)
    try:
        moved.start = np.array(start, problem.dtype).reshape(problem.size)
    except (TypeError, ValueError):
        raise InputError("the request is not one that the page sends.") from None
    moved.start_loss = float(problem.evaluate(moved.start[:, None])[0])
    if not np.isfinite(moved.start_loss):
        raise InputError("the loss is not finite at this start. Move the start.")
    if moved.start_loss > problem.start_loss > 0:
        moved.ceiling *= moved.start_loss / problem.start_loss
    return moved
