"""Successive halving: all runs get a little of the budget, and only the best get more."""

import math
from collections.abc import Sequence
from functools import partial

from gradrace.racing.advance import advance
from gradrace.racing.contest import Progress, first_rates, recipes_for
from gradrace.racing.entrants import Entrant
from gradrace.racing.finishes import Finish, finish
from gradrace.racing.ranking import Judge
from gradrace.racing.runs import Runs

# The share of the budget after which the runs are compared, and how many then go on.
_RUNGS = ((1 / 32, 24), (1 / 8, 6), (1 / 3, 1), (1, 1))


def halve(
    judge: Judge, entrants: Sequence[Entrant], seed: int, progress: Progress | None = None
) -> Finish | None:
    """The last run left, as far as it stayed sound. None if all diverged at once."""
    problem, recipes = judge.problem, recipes_for(judge, entrants, [seed])
    field = {
        entrant: Runs.begin(problem, recipe, first_rates(problem, entrant, recipe))
        for entrant, (recipe,) in recipes.items()
    }
    best: list[Finish] = []
    for share, kept in _RUNGS:
        goals = [math.ceil(share * runs.recipe.budget) for runs in field.values()]
        moved = advance(problem, list(field.values()), goals, progress and partial(progress, 0))
        ends = finish(problem, list(zip(field, moved, strict=True)))
        if not (sound := sorted((run for run in ends if not run.diverged), key=lambda r: r.loss)):
            break
        best = sound[:kept]
        field = {
            entrant: runs.select(own)
            for entrant, runs in zip(field, moved, strict=True)
            if (own := [run.index for run in best if run.entrant is entrant])
        }
    return best[0] if best else None
