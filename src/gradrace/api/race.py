"""The public call `gradrace.race`."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from numpy.typing import ArrayLike

from gradrace.api.job import Job
from gradrace.api.progress import progress_line
from gradrace.api.request import Request
from gradrace.api.result import Race
from gradrace.api.run import Models, RunModels, curve_model
from gradrace.api.sources import resolve
from gradrace.api.trace import check_traceable
from gradrace.base.arrays import Array
from gradrace.base.language_choice import takes_language
from gradrace.diagnosis.outcome import Outcome
from gradrace.facts.fact import Fact, sentences
from gradrace.facts.races import NoShortCutOverIdleSteps, SameAsGradientDescent, SeedsRepeatNothing
from gradrace.options import Columns, Options, documented
from gradrace.problems.function import Function
from gradrace.problems.problem import Compiled, Network
from gradrace.problems.python_function import Jacobian
from gradrace.racing.entrants import Entrant, OptimizerSpec, entrants_for, without_matrix
from gradrace.racing.planning import RacePlan
from gradrace.racing.ranking import Ranking
from gradrace.rules.classic import MBGD, SGD

if TYPE_CHECKING:
    from gradrace.fitting.curves import CurveData
    from gradrace.fitting.data import Data


@documented("race")
@takes_language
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
    lang: str | None = None,
) -> Race:
    """Races optimizers over many learning rates.

    The problem is a formula, a built-in name, a file, a data frame, (X, y), or a function of an
    array, which takes `jac` and `args` as in SciPy.
    Bad input raises `InputError`, a `ValueError`.

    >>> race("(x - 3)^2", start=0, optimizer="gd", lr=[0.1, 0.5, 2]).winner
    <Run gd lr=0.5 steps=10000 loss=0>
    """
    options, notes = Options.of("race", locals(), besides=["problem"]), list[Fact]()
    job = Job(Request(problem, options))
    found = resolve(problem, options, notes, job.storage)
    resolved, models, score = _to_race(found, notes, rank_by)
    ranking, entrants = Ranking.of(resolved, options), entrants_for(resolved, options)
    job.picture.check_problem(resolved, options.tune or any(each.lists for each in entrants))
    if options.trace:
        check_traceable(resolved)
    notes += _notes_on(resolved, entrants, options.seeds)
    with job.resources(resolved) as resources, progress_line() as progress:
        outcome: Outcome
        if resolved.network():
            from gradrace.problems.network import NetworkProblem
            from gradrace.racing.network_race import race_network

            assert isinstance(resolved, NetworkProblem)
            held = race_network(ranking.on(resolved), options, resources, progress, score)
            outcome = Outcome.of_network(held, resources)
            notes += held.lineup.notes
        else:
            plan = RacePlan(ranking, resources, options.seed_range, options.tune, progress)
            outcome = Outcome.of(plan, entrants)
    result = Race(job.request, outcome, sentences([*notes, *resolved.failures()]), models)
    for file in job.reports:
        result.save(file, **vars(job.picture))
    return result


class _Raced(NamedTuple):
    """The problem that is raced, with the means to make and to score its runs' models."""

    problem: Compiled
    models: Models | None = None
    # The user's own measure, as a function of the parameters.
    score: Callable[[Array], float] | None = None


def _to_race(
    source: "Function | Data | CurveData",
    notes: list[Fact],
    rank_by: str | Callable[[Any], float] | None,
) -> _Raced:
    if isinstance(source, Function):
        return _Raced(source)
    from gradrace.fitting.data import Data

    if isinstance(source, Data):
        models = RunModels(*source.divided, notes)
        score = partial(models.score, rank_by) if callable(rank_by) else None
        return _Raced(models.problem, models, score)
    return _Raced(source.problem, partial(curve_model, source, notes))


def _notes_on(problem: Compiled, entrants: Sequence[Entrant], seeds: int) -> list[Fact]:
    """Returns notes on entrants and seeds that will not do what the user may expect."""
    notes: list[Fact] = []
    exact = [each.optimizer.name for each in entrants if not any(each.batch_sizes)]
    same_as_gd = [name for name in exact if name in (SGD.name, MBGD.name)]
    if same_as_gd and not problem.rows:
        notes.append(SameAsGradientDescent(optimizer=same_as_gd[0]))
    if problem.touches(1):
        rules = {each.label: each.first.rule for each in entrants}
        if slow := [label for label, rule in rules.items() if rule and not rule.closed_form()]:
            notes.append(NoShortCutOverIdleSteps(entrants=slow, weights=problem.size))
    notes += without_matrix(entrants, problem.tensors())
    # A network's first weights depend on the seed, even where its gradients are exact.
    if seeds > 1 and len(exact) == len(entrants) and not isinstance(problem, Network):
        notes.append(SeedsRepeatNothing())
    return notes
