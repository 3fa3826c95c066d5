"""`gradrace.race`."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from numpy.typing import ArrayLike

from gradrace.api.heat import Heat
from gradrace.api.networks import network_heat
from gradrace.api.options import Columns
from gradrace.api.progress import progress_line
from gradrace.api.reports import Reports
from gradrace.api.request import Request
from gradrace.api.result import Race
from gradrace.api.run_models import RunModels
from gradrace.api.site import Site
from gradrace.api.sources import resolve
from gradrace.api.terms import budget_for, measure_for, seeds_for
from gradrace.base.wording import listed
from gradrace.fitting.data import Data
from gradrace.problems.data import DataProblem
from gradrace.problems.problem import Problem
from gradrace.problems.python_function import Jacobian, PythonFunction
from gradrace.racing.entrants import Entrant, OptimizerSpec, Shared, entrants_for
from gradrace.racing.ranking import Judge
from gradrace.rules.yardsticks import YARDSTICKS


def race(
    problem: Any,
    *,
    optimizer: OptimizerSpec | Iterable[OptimizerSpec] | None = None,
    lr: ArrayLike | None = None,
    steps: int | None = None,
    epochs: int | None = None,
    batch_size: int | str | None = None,
    schedule: str | None = None,
    rank_by: str | Callable[[Any], float] | None = None,
    seed: int = 0,
    seeds: int = 1,
    start: str | float | Sequence[float] | Mapping[str, float] | None = None,
    noise: float | None = None,
    jac: Jacobian = None,
    args: Any = (),
    target: str | int | None = None,
    drop: Columns | None = None,
    categorical: Columns | None = None,
    text: Columns | None = None,
    weight: str | int | ArrayLike | None = None,
    encoding: str | None = None,
    delimiter: str | None = None,
    decimal: str | None = None,
    header: int | str | None = None,
    sheet: int | str | None = None,
    missing: str | float | Sequence[str | float] | None = None,
    date_order: str | None = None,
    task: str | None = None,
    loss: str | None = None,
    l2: float | None = None,
    l1: float | None = None,
    hidden: int | str | Sequence[int] | None = None,
    class_weight: str | Mapping[Any, float] | None = None,
    log_target: bool = False,
    validation: float | str | os.PathLike[str] | tuple[ArrayLike, ArrayLike] | None = None,
    scale: bool = True,
    checkpoint: str | os.PathLike[str] | None = None,
    memory: int | str | None = None,
    scheduler: Any = None,
    report: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None = None,
    view: str | None = None,
    xlim: str | Sequence[float] | None = None,
    ylim: str | Sequence[float] | None = None,
    axes: str | Sequence[str] | None = None,
    title: str | None = None,
) -> Race:
    """Races optimizers over many learning rates.

    The problem is a formula, a built-in name, a file, a data frame, (X, y), or a function of an
    array, which takes `jac` and `args` as in SciPy. The other keywords are the command's options.
    Bad input raises `InputError`, a `ValueError`.

    >>> race("(x - 3)^2", start=0, optimizer="gd", lr=[0.1, 0.5, 2]).winner
    <Run gd lr=0.5 steps=10000 loss=0>
    """
    options = {key: value for key, value in locals().items() if key != "problem"}
    reports = Reports.of(options, [problem, validation])
    if isinstance(optimizer, Iterator):
        optimizer = options["optimizer"] = list(optimizer)
    seed_range, notes = seeds_for(seed, seeds), list[str]()
    site = Site(options, problem, reports.files)
    found = resolve(problem, options, seed_range[0], notes, site)
    resolved, schema = found.divided if isinstance(found, Data) else (found, None)
    judge = Judge(resolved, budget_for(resolved, steps, epochs), measure_for(resolved, rank_by))
    entrants = entrants_for(resolved, optimizer, Shared(lr, batch_size, schedule))
    reports.check_axes(resolved)
    notes += _notes_on(resolved, entrants, len(seed_range))
    models = RunModels(resolved, schema, notes) if isinstance(resolved, DataProblem) else None
    with site.venue("race", resolved) as venue, progress_line() as progress:
        judge = replace(judge, venue=venue)
        if models and resolved.is_network:
            score = partial(models.score, rank_by) if callable(rank_by) else None
            has_budget = steps is not None or epochs is not None
            heat = network_heat(judge, entrants, seed_range, has_budget, progress, score)
        else:
            heat = Heat.hold(judge, entrants, seed_range, progress, keep_budget=steps is not None)
    if isinstance(resolved, PythonFunction):
        notes += resolved.failures
    result = Race(Request(problem, options), heat, notes, models)
    for file in reports.files:
        result.save(file, **vars(reports.look))
    return result


def _notes_on(problem: Problem, entrants: Sequence[Entrant], seeds: int) -> list[str]:
    notes = []
    alike = [e.rule.name for e in entrants if e.rule.name in ("sgd", "mbgd") and not e.batch_size]
    if alike and not problem.rows:
        notes.append(f"A formula has no rows, so without --noise {alike[0]} is the same as gd.")
    rules = {
        e.label: e.rule for e in entrants if e.rule.name not in YARDSTICKS and problem.touches(1)
    }
    if replayed := [label for label, rule in rules.items() if not rule.closed_form()]:
        notes.append(
            f"No short cut over idle steps is known for {listed(replayed)}, so there each step "
            f"costs as much as on dense rows of {len(problem.start):,} weights."
        )
    if seeds > 1 and not (problem.is_network or any(entrant.batch_size for entrant in entrants)):
        notes.append("Nothing here is random, so --seeds repeats nothing.")
    return notes
