"""Holds a race, and has what came of it: the runs with their verdicts and their standings."""

from __future__ import annotations

import time
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

from gradrace.base.arrays import Array
from gradrace.diagnosis.curves import CurveDiagnosis
from gradrace.diagnosis.functions import FunctionDiagnosis
from gradrace.diagnosis.linear import LinearDiagnosis
from gradrace.diagnosis.networks import NetworkDiagnosis, NetworkRace
from gradrace.diagnosis.verdict import Basin, Diagnosis
from gradrace.engine.advance import Resources
from gradrace.options import Options
from gradrace.problems.curve import CurveProblem
from gradrace.problems.function import Function
from gradrace.problems.linear import LinearProblem
from gradrace.problems.problem import Length, Network, Problem, Solvable
from gradrace.racing.entrants import Entrant, Setup
from gradrace.racing.grid import moderate_rate
from gradrace.racing.lanes import CheckedLaneTrainer, LaneTrainer, checks_for
from gradrace.racing.planning import NetworkPlan
from gradrace.racing.ranking import Budget, Difference, Ranking, Standing, Trial
from gradrace.racing.records import Record
from gradrace.racing.search import Candidates, Progress, search
from gradrace.racing.stopping import ToTheEnd

_SHORT_RUN = Budget(100, "steps")
_MOST_GROUPS = 4


@dataclass(frozen=True)
class RacePlan:
    """All that is settled before a problem with a known optimum is raced."""

    ranking: Ranking
    resources: Resources = field(default_factory=Resources)
    seeds: Sequence[int] = (0,)
    tune: bool = False
    progress: Progress | None = None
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
        first = ToTheEnd.with_grids(trainer, trainer.first_grid, entrants, self.seeds, self.tune)
        return Outcome(ranking, search(trainer, *first, self.progress), self.resources)


def race_network(
    ranking: Ranking,
    options: Options,
    resources: Resources,
    progress: Progress | None,
    score: Callable[[Array], float] | None = None,
) -> Outcome:
    """The built-in network. `score` is the user's own measure of its parameters."""
    began = time.monotonic()
    dictated = resources.checkpoint and resources.checkpoint.network_plan(ranking, options)
    lineup, own_rates, fewest_checks = dictated or NetworkPlan.of(ranking, options)
    # With its own rates and a length from the user, an entrant takes exactly those steps.
    exempt = {each.label for each in own_rates if ranking.budget.given and not options.budget}
    decides = len(exempt) < len(lineup.entrants)
    fewest = fewest_checks if decides else 1
    checks = checks_for(ranking, lineup.entrants[0].batch_sizes[0], decides, fewest)
    trainer = CheckedLaneTrainer(ranking, resources, score, checks)
    later = partial(
        CheckedLaneTrainer, resources=Resources(resources.memory), score=score, checks=1
    )
    slot = resources.slot("pace")
    race = NetworkRace.held(trainer, lineup, options, exempt, later, slot, progress, began)
    return Outcome(ranking, race.records, resources, race)


@dataclass(frozen=True)
class Outcome:
    ranking: Ranking
    records: list[Record]
    resources: Resources
    network: NetworkRace | None = None

    @property
    def problem(self) -> Problem:
        return self.ranking.problem

    @cached_property
    def diagnosis(self) -> Diagnosis:
        if self.network:
            return NetworkDiagnosis(self.problem, self.network)
        if isinstance(self.problem, LinearProblem):
            return LinearDiagnosis(self.problem, self.records)
        if isinstance(self.problem, CurveProblem):
            return CurveDiagnosis(self.problem, self.records)
        assert isinstance(self.problem, Function)
        return FunctionDiagnosis(self.problem, self.records)

    @cached_property
    def standings(self) -> list[Standing]:
        if self.diagnosis.unbounded:
            return self.ranking.unranked(self.records)
        return self.standings_of(self.records)

    def standings_of(
        self, runs: Sequence[Record], barred: Container[Record] = ()
    ) -> list[Standing]:
        """Some of its runs, ranked with regard to their verdicts where the loss is the measure."""
        has_minima = self.ranking.measure == "loss" and not self.network
        return self.ranking.standings(runs, barred, self.diagnosis.floor if has_minima else None)

    @property
    def shown(self) -> list[Record]:
        """Each entrant's run in the table."""
        return [standing.best.typical for standing in self.standings if standing.best]

    @cached_property
    def winner(self) -> Record | None:
        if self.diagnosis.leaders_agree and len({run.seed for run in self.records}) == 1:
            # No verdict can change the first place, so nothing has to be solved.
            return next((one.typical for one in self.ranking.ranked_bests(self.records)), None)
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
                standings = self.standings_of(self.records, set(self.records) - basin.runs)
                if placed := [standing for standing in standings if standing.best]:
                    groups[basin] = placed
        return groups if len(groups) > 1 else {}

    @cached_property
    def baseline(self) -> Trial | None:
        runs = self.network.baseline if self.network else []
        return next(iter(self.ranking.trials(runs)), None)

    @cached_property
    def gain(self) -> dict[str, Difference]:
        """The winner's over the baseline, if that is another run and a sound one."""
        best, baseline = self.standings[0].best, self.baseline
        if not (best and baseline) or baseline.order.unsound or best.typical in baseline.runs:
            return {}
        return self.ranking.differences(best, baseline)

    def recipe(self, run: Record) -> str | None:
        if not isinstance(problem := self.problem, Network):
            return None
        size = run.setup.batch_size
        steps = self.ranking.budget.steps(problem, size)
        kept = steps if run.diverged else run.result.step
        return problem.recipe(run.setup.optimizer, run.rate, Length(steps, kept, size, run.seed))

    @property
    def errors(self) -> dict[str, Exception]:
        """By entrant, the first that one of its runs raised."""
        return {one.entrant.label: one.error for one in reversed(self.records) if one.error}
