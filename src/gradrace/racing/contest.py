"""A whole race: every entrant at every rate and seed, with grids that grow where needed."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from gradrace.base.errors import InputError
from gradrace.engine.advance import advance
from gradrace.engine.checkpoint import within
from gradrace.engine.runs import Recipe, Runs
from gradrace.problems.problem import Problem, Sampling
from gradrace.racing import grid
from gradrace.racing.budget import marks, plan_history
from gradrace.racing.entrants import Entrant
from gradrace.racing.finishes import Finish, finish
from gradrace.racing.ranking import Judge
from gradrace.racing.waves import Entry, shed, waves

MOST_RUNS = 200_000
_MARKS_RETAKEN = 3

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
        entries = [(entrant, own, new[entrant]) for entrant in new for own in recipes[entrant]]
        for ended in run_waves(judge, entries, 1, progress and partial(progress, extension)):
            runs += ended
            shed(problem, runs, judge.venue.memory)
        if extension == grid.MOST_EXTENSIONS or not (new := _extension(judge, runs)):
            break
    if all(entrant.rates for entrant in entrants):
        return runs
    places = {entrant: place for place, entrant in enumerate(entrants)}
    return sorted(
        runs,
        key=lambda run: (
            places[run.entrant],
            run.runs.recipe.sampling.seed,
            0 if run.entrant.rates else run.rate,
        ),
    )


def run_waves(
    judge: Judge, entries: Sequence[Entry], share: float, progress: Callable[[float], None] | None
) -> Iterator[list[Finish]]:
    """Each wave's runs after that share of their budget."""
    total, done = sum(len(rates) for _, _, rates in entries), 0
    for wave in waves(judge.problem, entries, judge.venue.memory):
        count = sum(len(runs) for _, runs in wave)

        def show(part: float, done: int = done, count: int = count) -> None:
            assert progress
            progress((done * share + part * count) / total)

        yield run_on(judge, wave, share, progress and show)
        done += count


def run_on(
    judge: Judge,
    field: Sequence[tuple[Entrant, Runs]],
    share: float,
    progress: Callable[[float], None] | None,
) -> list[Finish]:
    entrants, groups = zip(*field, strict=True)
    goals = [math.ceil(share * runs.recipe.budget) for runs in groups]
    venue, page = judge.venue, judge.venue.page()
    if page and (earlier := page.earlier):
        saved = tuple(runs.restored(within(earlier, f"{at}/")) for at, runs in enumerate(groups))
        if page.journal.in_doubt and not all(map(partial(_leads_to, judge.problem), groups, saved)):
            page.journal.refuse(["the function, its args or its jac now lead elsewhere"])
        groups = saved

    def save(current: Sequence[Runs]) -> None:
        assert page
        each = (
            runs.stored(f"{at}/", runs.step < runs.recipe.budget) for at, runs in enumerate(current)
        )
        page.write({name: own for stored in each for name, own in stored.items()})

    moved = advance(judge.problem, groups, goals, progress, venue.spread, save if page else None)
    return finish(judge.problem, list(zip(entrants, moved, strict=True)))


def _leads_to(problem: Problem, fresh: Runs, saved: Runs) -> bool:
    """Whether the first steps are those that were saved."""
    if not (mark := min(len(saved.history) - 1, _MARKS_RETAKEN)):
        return True
    (again,) = advance(problem, [fresh], [int(fresh.recipe.marks[mark])])
    return np.allclose(again.history, saved.history[: mark + 1], 1e-12, 0, equal_nan=True)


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
    check_run_count(count)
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


def check_run_count(count: int) -> None:
    if count > MOST_RUNS:
        raise InputError(
            f"this race has {count:,} runs; the limit is {MOST_RUNS:,}. "
            "Name fewer optimizers, rates or seeds."
        )
