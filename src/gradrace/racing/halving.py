"""Successive halving: all runs get a little of the budget, and only the best get more."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial

from gradrace.racing.contest import Progress, first_rates, recipes_for, run_on, run_waves
from gradrace.racing.entrants import Entrant
from gradrace.racing.finishes import Finish
from gradrace.racing.ranking import Judge
from gradrace.racing.runs import Runs
from gradrace.racing.waves import room_for

# The share of the budget after which the runs are compared, and how many then go on.
_RUNGS = ((1 / 32, 24), (1 / 8, 6), (1 / 3, 1), (1, 1))


def halve(
    judge: Judge, entrants: Sequence[Entrant], seed: int, progress: Progress | None = None
) -> Finish | None:
    """The last run left, as far as it stayed sound. None if all diverged at once."""
    problem, show = judge.problem, progress and partial(progress, 0)
    entries = [
        (entrant, recipe, first_rates(problem, entrant, recipe))
        for entrant, (recipe,) in recipes_for(judge, entrants, [seed]).items()
    ]
    room = min(room_for(problem, recipe, judge.venue.memory) for _, recipe, _ in entries)
    (share, kept), *later = _RUNGS
    best: list[Finish] = []
    for ended in run_waves(judge, entries, share, show):
        best = _best([*best, *ended], min(kept, room))
        del ended
    for share, kept in later if best else ():
        field = list({run.runs: (run.entrant, run.runs) for run in best}.values())
        if not (sound := _best(run_on(judge, field, share, show), kept)):
            break
        best = sound
    return best[0] if best else None


def _best(runs: Iterable[Finish], count: int) -> list[Finish]:
    """Best first, in groups that hold no others."""
    best = sorted((run for run in runs if not run.diverged), key=lambda run: run.loss)[:count]
    places: dict[Runs, list[int]] = {}
    for run in best:
        places.setdefault(run.runs, []).append(run.index)
    groups = {old: old.select(own) for old, own in places.items()}
    return [
        replace(run, runs=groups[run.runs], index=places[run.runs].index(run.index)) for run in best
    ]
