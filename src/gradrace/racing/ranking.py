"""Ranks rates and optimizers against each other, with no known optimum."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from gradrace.problems.problem import Problem
from gradrace.racing.budget import Budget
from gradrace.racing.entrants import Entrant
from gradrace.racing.finishes import Finish, losses_at
from gradrace.racing.venue import Venue

# Lower is better in each.
MEASURES: dict[str, Callable[[Finish], float | None]] = {
    "loss": lambda run: run.loss,
    "validation-loss": lambda run: run.validation_loss,
    "accuracy": lambda run: run.accuracy and -run.accuracy,
}
_FEWEST_CHECKS = 8
_CHEAP_CELLS = 2e7


@dataclass(frozen=True)
class Trial:
    """One entrant at one rate, over all its seeds."""

    runs: tuple[Finish, ...]
    # The seeds' scores in order, a diverged run's as infinity.
    scores: tuple[float, ...]

    @property
    def score(self) -> float:
        return statistics.median(self.scores)

    @property
    def typical(self) -> Finish:
        return self.runs[(len(self.runs) - 1) // 2]


@dataclass(frozen=True)
class Standing:
    """An entrant at its best rate. `best` is None where it diverged at every rate."""

    entrant: Entrant
    best: Trial | None
    # Steps or epochs, as in the budget, after which the loss stayed at its final level.
    work: int | None
    working_rates: tuple[float, float] | None
    # Its seeds' scores overlap the leader's.
    tied: bool = False


@dataclass(frozen=True)
class Judge:
    problem: Problem
    budget: Budget
    measure: str
    venue: Venue = field(default_factory=Venue)

    def standings(self, runs: Sequence[Finish], barred: Container[Finish] = ()) -> list[Standing]:
        """Best first. Equal losses are told apart by work, and the rest by their score."""
        trials = self._trials(runs, barred)
        lowest = {entrant: min(trial.score for trial in own) for entrant, own in trials.items()}
        goals = self._goals(lowest)
        reached = {
            entrant: [trial for trial in trials[entrant] if trial.score <= goal]
            for entrant, goal in goals.items()
        }
        work = self._work([(t, goals[entrant]) for entrant, own in reached.items() for t in own])

        def order(trial: Trial) -> tuple[float, ...]:
            effort = work[id(trial)] if self.measure == "loss" else 0
            return goals[trial.typical.entrant], effort, trial.score, trial.typical.loss

        bests = [min(_middle_first(own), key=order) for own in reached.values()]
        ranked = [
            Standing(best.typical.entrant, best, work[id(best)], self._working(trials, best))
            for best in sorted(bests, key=order)
        ]
        ranked[1:] = [replace(other, tied=_overlap(ranked[0], other)) for other in ranked[1:]]
        return ranked + [Standing(e, None, None, None) for e in trials if e not in goals]

    def unranked(self, runs: Sequence[Finish]) -> list[Standing]:
        """Each entrant at its middle rate, for a function on which a lower loss means nothing."""
        middles = {e: _middle_first(own)[0] for e, own in self._trials(runs, ()).items()}
        return [Standing(entrant, trial, None, None) for entrant, trial in middles.items()]

    def _trials(
        self, runs: Sequence[Finish], barred: Container[Finish]
    ) -> dict[Entrant, list[Trial]]:
        """Each entrant's trials by rising rate."""

        def score(run: Finish) -> float:
            return math.inf if run in barred else self._score(run)

        seeds: dict[Entrant, dict[float, list[Finish]]] = defaultdict(lambda: defaultdict(list))
        for run in sorted(runs, key=score):
            seeds[run.entrant][run.rate].append(run)
        return {
            entrant: [
                Trial(tuple(own), tuple(map(score, own)))
                for _, own in sorted(seeds[entrant].items())
            ]
            for entrant in dict.fromkeys(run.entrant for run in runs)
        }

    def _score(self, run: Finish) -> float:
        value = MEASURES[self.measure](run)
        return math.inf if run.diverged or value is None or math.isnan(value) else value

    def _goals(self, lowest: dict[Entrant, float]) -> dict[Entrant, float]:
        """The score that each entrant is timed to. Those with the same lowest loss share one."""
        goals: dict[Entrant, float] = {}
        goal = -math.inf
        for entrant, score in sorted(lowest.items(), key=lambda item: item[1]):
            if score < math.inf:
                if score > goal:
                    goal = score + (self.problem.tolerance(score) if self.measure == "loss" else 0)
                goals[entrant] = goal
        return goals

    def _work(self, trials: Sequence[tuple[Trial, float]]) -> dict[int, int]:
        """By each trial's id: the work from which its loss stayed at or below the goal."""
        wanted = [(trial.typical, self._checks(trial.typical)) for trial, _ in trials]
        curves = losses_at(self.problem, [(run, places[:-1]) for run, places in wanted])
        work = {}
        for (trial, goal), (run, places), curve in zip(trials, wanted, curves, strict=True):
            level = goal if self.measure == "loss" else run.loss + self.problem.tolerance(run.loss)
            above = np.flatnonzero(~(curve <= level))
            step = int(run.marks[places[above[-1] + 1 if len(above) else 0]])
            work[id(trial)] = step // self._steps_per_unit(run)
        return work

    def _steps_per_unit(self, run: Finish) -> int:
        return self.budget.steps_per_unit(self.problem, run.entrant.batch_size)

    def _checks(self, run: Finish) -> list[int]:
        """The marks at whole units of the budget, thinned where each costs a long pass."""
        places = np.flatnonzero(run.marks % self._steps_per_unit(run) == 0)
        cells = self.problem.rows and self.problem.effort(None)
        most = max(_FEWEST_CHECKS, int(_CHEAP_CELLS / max(cells, 1)))
        if self.budget.unit == "epochs":
            most = max(most, self.budget.amount // 2)
        return sorted(places[:: -math.ceil(len(places) / most)].tolist())

    def _working(
        self, trials: dict[Entrant, list[Trial]], best: Trial
    ) -> tuple[float, float] | None:
        """The unbroken range of rates around the best that descend almost as far."""
        own = trials[best.typical.entrant]
        descent = self.problem.start_loss - best.typical.loss
        if descent <= 0:
            return None
        level = best.typical.loss + self.problem.working_share * descent
        works = [trial.score < math.inf and trial.typical.loss <= level for trial in own]
        return self._unbroken(own, works, best)

    @staticmethod
    def _unbroken(own: list[Trial], works: list[bool], best: Trial) -> tuple[float, float]:
        low = high = own.index(best)
        while low > 0 and works[low - 1]:
            low -= 1
        while high < len(own) - 1 and works[high + 1]:
            high += 1
        return own[low].typical.rate, own[high].typical.rate


def _middle_first(trials: list[Trial]) -> list[Trial]:
    """Among rates that are equal in every way, the middle one is the safest."""
    places = sorted(range(len(trials)), key=lambda place: abs(2 * place + 1 - len(trials)))
    return [trials[place] for place in places]


def _overlap(leader: Standing, other: Standing) -> bool:
    if not (leader.best and other.best) or len(leader.best.runs) + len(other.best.runs) == 2:
        return False
    return other.best.scores[0] <= leader.best.scores[-1]
