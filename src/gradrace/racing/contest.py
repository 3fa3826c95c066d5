"""A whole race: every entrant at every rate and seed, with grids that grow where needed."""

from collections.abc import Callable, Sequence
from functools import partial

from gradrace.problems.problem import Problem, Sampling
from gradrace.racing import grid
from gradrace.racing.advance import advance
from gradrace.racing.budget import marks, plan_history
from gradrace.racing.entrants import Entrant
from gradrace.racing.finishes import Finish, finish
from gradrace.racing.ranking import Judge
from gradrace.racing.runs import Recipe, Runs
from gradrace.results.errors import InputError

MOST_RUNS = 200_000
MOST_PARAMETERS = 2 * 10**8

# Takes the round, from 0, and the share of it that is done.
Progress = Callable[[int, float], None]


def contest(
    judge: Judge,
    entrants: Sequence[Entrant],
    seeds: Sequence[int],
    progress: Progress | None = None,
) -> list[Finish]:
    """The runs by entrant, then by seed, then by rate: as given, or rising in a grid."""
    problem = judge.problem
    recipes = recipes_for(judge, entrants, seeds)
    new: dict[Entrant, Sequence[float]] = {
        entrant: first_rates(problem, entrant, recipes[entrant][0]) for entrant in entrants
    }
    runs: list[Finish] = []
    for extension in range(grid.MOST_EXTENSIONS + 1):
        planned = [(entrant, recipe) for entrant in new for recipe in recipes[entrant]]
        begun = [Runs.begin(problem, recipe, new[entrant]) for entrant, recipe in planned]
        ended = advance(problem, begun, progress=progress and partial(progress, extension))
        runs += finish(problem, [(e, group) for (e, _), group in zip(planned, ended, strict=True)])
        if extension == grid.MOST_EXTENSIONS or not (new := _extension(judge, runs)):
            break
    places = {entrant: place for place, entrant in enumerate(entrants)}
    return sorted(
        runs,
        key=lambda run: (
            places[run.entrant],
            run.runs.recipe.sampling.seed,
            run.index if run.entrant.rates else run.rate,
        ),
    )


def first_rates(problem: Problem, entrant: Entrant, recipe: Recipe) -> Sequence[float]:
    return entrant.rates or grid.first_grid(recipe.step, problem.scale(entrant.batch_size))


def _extension(judge: Judge, runs: Sequence[Finish]) -> dict[Entrant, Sequence[float]]:
    """If any best rate lies at an edge, more rates for every grid, so that all have as many."""
    gridded = [run for run in runs if run.entrant.rates is None]
    tried = {
        standing.entrant: (
            [run.rate for run in gridded if run.entrant is standing.entrant],
            standing.best.typical.rate if standing.best else None,
        )
        for standing in judge.standings(gridded)
    }
    if not any(grid.at_edge(*found) for found in tried.values()):
        return {}
    return {entrant: grid.more_rates(*found) for entrant, found in tried.items()}


def recipes_for(
    judge: Judge, entrants: Sequence[Entrant], seeds: Sequence[int]
) -> dict[Entrant, list[Recipe]]:
    problem, budget = judge.problem, judge.budget
    own_seeds = {entrant: seeds if entrant.batch_size else seeds[:1] for entrant in entrants}
    count = sum(len(e.rates or range(grid.FIRST_RATES)) * len(own_seeds[e]) for e in entrants)
    _check_size(problem, count)
    most, keeps_path = plan_history(problem, count)
    recipes = {}
    for entrant in entrants:
        unit = budget.steps_per_unit(problem, entrant.batch_size)
        recorded = marks(budget.amount, unit, most, keeps_path and budget.unit == "epochs")
        recipes[entrant] = [
            Recipe(
                entrant.rule,
                Sampling(entrant.batch_size, seed),
                budget.amount * unit,
                recorded,
                keeps_path,
                problem.stops_at_zero() is not None,
            )
            for seed in own_seeds[entrant]
        ]
    return recipes


def _check_size(problem: Problem, runs: int) -> None:
    cure = "Name fewer optimizers, rates or seeds."
    if runs > MOST_RUNS:
        raise InputError(f"this race has {runs:,} runs; the limit is {MOST_RUNS:,}. {cure}")
    if runs * len(problem.start) > MOST_PARAMETERS:
        raise InputError(
            f"{runs:,} runs of {len(problem.start):,} parameters pass the limit of "
            f"{MOST_PARAMETERS:,} parameters in a race. {cure}"
        )
