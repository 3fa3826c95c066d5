"""The lines of a race's table: each entrant at its best, its working rates, and any ties."""

from __future__ import annotations

import math
from collections.abc import Container, Sequence
from dataclasses import dataclass
from operator import attrgetter

from gradrace.problems.problem import Problem
from gradrace.racing import noise
from gradrace.racing.entrants import Entrant
from gradrace.racing.ranking import Floor, Ranking, Trial, grouped, middle_first
from gradrace.racing.records import Record


@dataclass(frozen=True)
class Standing:
    """An entrant at its best settings and rate. `best` is None where every run diverged."""

    entrant: Entrant
    best: Trial | None = None
    # Steps or epochs, as in the budget, after which the loss stayed at its final level.
    work: int | None = None
    working_rates: tuple[float, float] | None = None
    # It is within the noise of the leader.
    tied: bool = False


def standings_of(
    ranking: Ranking,
    records: Sequence[Record],
    barred: Container[Record] = (),
    floor: Floor | None = None,
) -> list[Standing]:
    """Returns the entrants from best to worst. Runs that are `barred` count as diverged.

    Given `floor`, a run that reached a minimum goes before any that only came close to it.
    """
    by_entrant = grouped(ranking.trials(records, barred), attrgetter("typical.entrant"))
    merits = ranking.bests(by_entrant.values(), floor)
    bests = ranking.ranked(merits)
    if floor and len(bests) > 1:
        bests = _arrivals_first(ranking, bests, floor)
    standings = []
    for best in bests:
        entrant = best.typical.entrant
        working = _working_rates(ranking.problem, by_entrant.pop(entrant), best)
        is_tied = best is not bests[0] and _is_tied(ranking, bests[0], best)
        standings.append(Standing(entrant, best, merits[best].work, working, is_tied))
    return standings + [Standing(entrant) for entrant in by_entrant]


def unranked(ranking: Ranking, records: Sequence[Record]) -> list[Standing]:
    """Returns each entrant at its middle rate, for a function on which lower means nothing."""
    by_entrant = grouped(ranking.trials(records), attrgetter("typical.entrant"))
    return [Standing(entrant, middle_first(trials)[0]) for entrant, trials in by_entrant.items()]


def _arrivals_first(ranking: Ranking, trials: list[Trial], floor: Floor) -> list[Trial]:
    """Moves each trial that reached no minimum behind those whose minimum is as low as it."""
    floors = [floor(trial.typical) for trial in trials]

    def new_place(place: int) -> tuple[int, bool]:
        if floors[place] is not None:
            return place, False
        limit = ranking.tie_limit(trials[place].typical.loss)
        as_low = (other for other, low in enumerate(floors) if low is not None and low <= limit)
        return max([place, *as_low]), True

    return [trials[place] for place in sorted(range(len(trials)), key=new_place)]


def _is_tied(ranking: Ranking, leader: Trial, other: Trial) -> bool:
    if network := ranking.problem.network():
        return not (other.order.dropped or noise.is_better(ranking.on(network), leader, other))
    has_seeds = len(leader.runs) > 1 or len(other.runs) > 1
    return has_seeds and other.scores[0] <= leader.scores[-1]


def _working_rates(
    problem: Problem, trials: list[Trial], best: Trial
) -> tuple[float, float] | None:
    """Returns the unbroken range of rates around the best that descend almost as far."""
    alike = [trial for trial in trials if _has_same_lists(trial.typical, best.typical)]
    by_rate = {trial.typical.rate: trial for trial in (*alike, best)}
    rates = sorted(by_rate)

    def works(place: int) -> bool:
        if not 0 <= place < len(rates):
            return False
        trial = by_rate[rates[place]]
        descent = _descent(problem, trial, best)
        enough = (1 - problem.working_share) * _descent(problem, best, trial)
        return descent > 0 and descent >= enough

    low = high = rates.index(best.typical.rate)
    if not works(low):
        return None
    while works(low - 1):
        low -= 1
    while works(high + 1):
        high += 1
    return rates[low], rates[high]


def _has_same_lists(run: Record, other: Record) -> bool:
    """Returns whether two runs of one entrant have the same model, and values from its lists.

    So a network's changes to its leader count with the setup that they came from.
    """
    ours, theirs = run.setup.values, other.setup.values
    if run.setup.model is not other.setup.model:
        return False
    return run.setup is other.setup or all(ours[key] == theirs[key] for key in run.entrant.lists)


def _descent(problem: Problem, trial: Trial, other: Trial) -> float:
    """Returns how far the trial's loss fell, within the checks that both trials had."""
    if trial.order.unsound:
        return -math.inf
    readings = trial.typical.readings[: len(other.typical.readings)] or [trial.typical.result]
    return problem.start_loss - min(reading.by("loss") for reading in readings)
