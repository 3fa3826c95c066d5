"""Holds a race, and has what came of it: the runs with their verdicts and their standings."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, singledispatch
from typing import Any

from gradrace.base.arrays import Array
from gradrace.diagnosis.functions import FunctionDiagnosis
from gradrace.diagnosis.linear import LinearDiagnosis
from gradrace.diagnosis.networks import NetworkDiagnosis
from gradrace.diagnosis.verdict import Basin, Diagnosis
from gradrace.engine.advance import Resources
from gradrace.problems.function import Function
from gradrace.problems.linear import LinearProblem
from gradrace.problems.problem import Problem, Solvable
from gradrace.racing.entrants import Entrant, Setup
from gradrace.racing.grid import moderate_rate
from gradrace.racing.lanes import CheckedLaneTrainer, LaneTrainer
from gradrace.racing.ranking import Budget, Ranking, Standing
from gradrace.racing.records import Record
from gradrace.racing.search import Candidates, Progress, search
from gradrace.racing.stopping import Halving, ToTheEnd

_SHORT_RUN = Budget(100, "steps")
_MOST_GROUPS = 4


@singledispatch
def diagnose(problem: Problem, records: Sequence[Record]) -> Diagnosis:
    """Without a known optimum, verdicts rest on the curves."""
    return NetworkDiagnosis(problem, records)


diagnose.register(Function, FunctionDiagnosis)
diagnose.register(LinearProblem, LinearDiagnosis)


@dataclass(frozen=True)
class RacePlan:
    """All that is settled before a compiled problem is raced."""

    ranking: Ranking
    resources: Resources = field(default_factory=Resources)
    seeds: Sequence[int] = (0,)
    tune: bool = False
    progress: Progress | None = None
    # The user's own measure of a network's parameters.
    score: Callable[[Array], float] | None = None
    # In a checkpoint, it tells this problem from others of the same job.
    name: str = ""

    def hold(self, entrants: Sequence[Entrant]) -> Outcome:
        """On an unbounded function, tuning would reward the wildest rate, so it is undone."""
        outcome, problem = self._searched(entrants), self.ranking.problem
        if all(entrant.rates for entrant in entrants) or not outcome.diagnosis.unbounded:
            return outcome
        assert isinstance(problem, Solvable)

        def untuned(entrant: Entrant) -> Entrant:
            if entrant.rates or not (rule := (first := entrant.first).rule):
                return entrant
            rate = moderate_rate(rule, problem.scale(first.batch_size))
            return replace(entrant, rates=(rate,))

        budget = self.ranking.budget if self.ranking.budget.given else _SHORT_RUN
        short = replace(self, ranking=replace(self.ranking, budget=budget), tune=False)
        outcome = short._searched(list(map(untuned, entrants)))
        outcome.diagnosis.unbounded = True
        return outcome

    def at_rates(self, rates: Mapping[Setup, Sequence[float]]) -> list[Record]:
        """These runs alone, each to the end."""
        trainer = LaneTrainer(self.ranking, self.resources, self.name)
        stopping = ToTheEnd(self.ranking.problem.ceiling)
        return search(trainer, Candidates(rates, self.seeds), stopping, self.progress)

    def _searched(self, entrants: Sequence[Entrant]) -> Outcome:
        ranking, trainer = self.ranking, LaneTrainer(self.ranking, self.resources, self.name)
        stopping: ToTheEnd | Halving = ToTheEnd(ranking.problem.ceiling)
        if not isinstance(ranking.problem, Solvable):
            # With its own rates and a budget from the user, an entrant takes exactly those steps.
            exempt = {each.label for each in entrants if each.rates and ranking.budget.given}
            batch_size, decides = entrants[0].batch_sizes[0], len(exempt) < len(entrants)
            trainer = CheckedLaneTrainer(ranking, self.resources, batch_size, self.score, decides)
            stopping = Halving(ranking, trainer.checks, exempt)
        candidates = Candidates.of(trainer, entrants, self.seeds, self.tune)
        return Outcome(
            ranking, search(trainer, candidates, stopping, self.progress), self.resources
        )


@dataclass(frozen=True)
class Outcome:
    ranking: Ranking
    records: list[Record]
    resources: Resources

    @property
    def problem(self) -> Problem:
        return self.ranking.problem

    @cached_property
    def diagnosis(self) -> Diagnosis:
        return diagnose(self.problem, self.records)

    @cached_property
    def standings(self) -> list[Standing]:
        rank = self.ranking.unranked if self.diagnosis.unbounded else self.ranking.standings
        return rank(self.records)

    @property
    def shown(self) -> list[Record]:
        """Each entrant's run in the table."""
        return [standing.best.typical for standing in self.standings if standing.best]

    @property
    def winner(self) -> Record | None:
        return self.shown[0] if self.shown and not self.diagnosis.unbounded else None

    @cached_property
    def facts(self) -> dict[str, Any]:
        return self.diagnosis.facts(self.shown)

    @cached_property
    def groups(self) -> dict[Basin, list[Standing]]:
        """Where runs ended in different local minima, those in each are ranked among themselves."""
        groups, basins = {}, self.diagnosis.basins()
        for at, basin in enumerate(basins if basins[1:] else ()):
            if at < _MOST_GROUPS or self.winner in basin.runs:
                standings = self.ranking.standings(self.records, set(self.records) - basin.runs)
                if placed := [standing for standing in standings if standing.best]:
                    groups[basin] = placed
        return groups if len(groups) > 1 else {}

    @property
    def errors(self) -> dict[str, Exception]:
        """By entrant, the first that one of its runs raised."""
        return {one.entrant.label: one.error for one in reversed(self.records) if one.error}
