"""`gradrace.race`."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from numpy.typing import ArrayLike

from gradrace.api.job import Job
from gradrace.api.progress import progress_line
from gradrace.api.request import Request
from gradrace.api.result import Race
from gradrace.api.run import Models, RunModels, curve_model
from gradrace.api.sources import resolve
from gradrace.api.trace import check_traceable
from gradrace.base.wording import listed
from gradrace.diagnosis.outcome import RacePlan, race_network
from gradrace.facts.fact import Note, sentences
from gradrace.fitting.data import Data
from gradrace.options import Columns, Options, documented
from gradrace.problems.function import Function
from gradrace.problems.problem import Compiled, Network, Solvable
from gradrace.problems.python_function import Jacobian
from gradrace.racing.entrants import Entrant, OptimizerSpec, entrants_for, without_matrix
from gradrace.racing.ranking import Ranking

if TYPE_CHECKING:
    from gradrace.fitting.curves import CurveData


@documented("race")
def race(
    problem: Any,
    *,
    optimizer: OptimizerSpec | Iterable[OptimizerSpec] | None = None,
    lr: ArrayLike | None = None,
    tune: bool = False,
    steps: int | None = None,
    epochs: int | None = None,
    budget: float | str | None = None,
    baseline: OptimizerSpec | None = None,
    batch_size: int | str | Sequence[int | str] | None = None,
    schedule: str | Sequence[str] | None = None,
    rank_by: str | Callable[[Any], float] | None = None,
    seed: int = 0,
    seeds: int = 1,
    formula: str | None = None,
    start: str | float | Sequence[float] | Mapping[str, float] | None = None,
    bounds: str | Mapping[str, Any] | Sequence[Any] | None = None,
    noise: float | None = None,
    trace: int | None = None,
    jac: Jacobian = None,
    args: Any = (),
    target: str | int | None = None,
    drop: Columns | None = None,
    categorical: Columns | None = None,
    text: Columns | None = None,
    weight: str | int | ArrayLike | None = None,
    count: str | int | ArrayLike | None = None,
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
    array, which takes `jac` and `args` as in SciPy.
    Bad input raises `InputError`, a `ValueError`.

    >>> race("(x - 3)^2", start=0, optimizer="gd", lr=[0.1, 0.5, 2]).winner
    <Run gd lr=0.5 steps=10000 loss=0>
    """
    options, notes = Options.of("race", locals(), besides=["problem"]), list[Note]()
    job = Job(Request(problem, options))
    found = resolve(problem, options, notes, job.storage)
    resolved, models = _with_models(found, notes)
    ranking, entrants = Ranking.of(resolved, options), entrants_for(resolved, options)
    job.picture.check_problem(resolved, options.tune or any(each.lists for each in entrants))
    if options.trace:
        check_traceable(resolved)
    notes += _notes_on(resolved, entrants, options.seeds)
    with job.resources(resolved) as resources, progress_line() as progress:
        if isinstance(resolved, Network):
            assert isinstance(models, RunModels)
            score = partial(models.score, rank_by) if callable(rank_by) else None
            outcome = race_network(ranking, options, resources, progress, score)
            notes += outcome.network.lineup.notes if outcome.network else []
        else:
            plan = RacePlan(ranking, resources, options.seed_range, options.tune, progress)
            outcome = plan.hold(entrants)
    result = Race(job.request, outcome, sentences([*notes, *resolved.failures()]), models)
    for file in job.reports:
        result.save(file, **vars(job.picture))
    return result


def _with_models(
    found: "Function | Data | CurveData", notes: list[Note]
) -> tuple[Compiled, Models | None]:
    if isinstance(found, Data):
        return found.divided.problem, RunModels(*found.divided, notes)
    if isinstance(found, Function):
        return found, None
    return found.problem, partial(curve_model, found, notes)


def _notes_on(problem: Compiled, entrants: Sequence[Entrant], seeds: int) -> list[str]:
    notes, exact = [], [each for each in entrants if not any(each.batch_sizes)]
    alike = [each.optimizer.name for each in exact if each.optimizer.name in ("sgd", "mbgd")]
    if alike and not problem.rows:
        notes.append(f"A formula has no rows, so without --noise {alike[0]} is the same as gd.")
    firsts = [each.first for each in entrants] if problem.touches(1) else []
    if replayed := [one.entrant.label for one in firsts if one.rule and not one.rule.closed_form()]:
        notes.append(
            f"No short cut over idle steps is known for {listed(replayed)}, so there each step "
            f"costs as much as on dense rows of {problem.size:,} weights."
        )
    notes += without_matrix(entrants, problem.tensors())
    if seeds > 1 and isinstance(problem, Solvable) and len(exact) == len(entrants):
        notes.append("Nothing here is random, so --seeds repeats nothing.")
    return notes
