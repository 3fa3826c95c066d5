"""What came of a race: the runs with their verdicts and their standings."""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Generic

from gradrace.diagnosis.findings import Finding, explains_scores
from gradrace.diagnosis.verdict import Basin, Diagnosis
from gradrace.engine.advance import Resources
from gradrace.problems.curve import CurveProblem
from gradrace.problems.function import Function
from gradrace.problems.linear import LinearProblem
from gradrace.problems.problem import Compiled, Length, Network
from gradrace.racing.entrants import Entrant
from gradrace.racing.floor import fell_below_floor
from gradrace.racing.noise import Difference, differences
from gradrace.racing.planning import RacePlan
from gradrace.racing.ranking import P_co, Ranking, Trial
from gradrace.racing.records import Record
from gradrace.racing.standings import Standing, standings_of, unranked

if TYPE_CHECKING:
    from gradrace.racing.network_race import NetworkRace

# Runs are ranked within at most so many local minima, besides the winner's.
_MOST_GROUPS = 4


@dataclass(frozen=True)
class Outcome(Generic[P_co]):
    """A race's runs. Their standings and verdicts are worked out when they are first read."""

    ranking: Ranking[P_co]
    records: list[Record]
    resources: Resources
    # For a network: the rest of its race, and what the checks of a user's model found.
    network: NetworkRace | None = None
    findings: Sequence[Finding] = ()

    @staticmethod
    def of(plan: RacePlan, entrants: Sequence[Entrant]) -> Outcome[Compiled]:
        """Returns the outcome of a plan, or of its untuned form if the loss falls without limit."""
        outcome = Outcome(plan.ranking, plan.race(entrants), plan.resources)
        if all(entrant.rates for entrant in entrants) or not outcome.diagnosis.unbounded:
            return outcome
        plan, entrants = plan.untuned(entrants)
        outcome = Outcome(plan.ranking, plan.race(entrants), plan.resources)
        outcome.diagnosis.unbounded = True
        return outcome

    @staticmethod
    def of_network(
        race: NetworkRace, resources: Resources, findings: Sequence[Finding] = ()
    ) -> Outcome[Network]:
        """Returns the outcome of a network's race."""
        return Outcome(race.ranking, race.records, resources, race, findings)

    @property
    def problem(self) -> P_co:
        return self.ranking.problem

    @cached_property
    def diagnosis(self) -> Diagnosis:
        """The judge of this kind of problem. Each needs much code, so no other is loaded."""
        if self.network:
            from gradrace.diagnosis.networks import NetworkDiagnosis

            return NetworkDiagnosis(self.network, self.findings)
        match self.problem:
            case LinearProblem() as linear:
                from gradrace.diagnosis.linear import LinearDiagnosis

                return LinearDiagnosis(linear, self.records)
            case CurveProblem() as curve:
                from gradrace.diagnosis.curves import CurveDiagnosis

                return CurveDiagnosis(curve, self.records)
            case Function() as function:
                from gradrace.diagnosis.functions import FunctionDiagnosis

                return FunctionDiagnosis(function, self.records)
        raise TypeError(f"There is no diagnosis for a {type(self.problem).__name__}.")

    @cached_property
    def standings(self) -> list[Standing]:
        """The lines of the table, best first."""
        if self.diagnosis.unbounded:
            return unranked(self.ranking, self.records)
        return self.standings_of(self.records)

    def standings_of(
        self, runs: Sequence[Record], barred: Container[Record] = ()
    ) -> list[Standing]:
        """Returns the standings among some runs. Where the loss ranks them, verdicts count too."""
        has_minima = self.ranking.measure == "loss" and not self.network
        floor = self.diagnosis.floor if has_minima else None
        return standings_of(self.ranking, runs, barred, floor)

    @property
    def shown(self) -> list[Record]:
        """Each entrant's run in the table."""
        return [standing.best.typical for standing in self.standings if standing.best]

    @cached_property
    def winner(self) -> Record | None:
        """The best run. There is none if all diverged, or if a lower loss is no better."""
        if self.is_below_floor:
            return None
        if self.diagnosis.leaders_agree and len({run.seed for run in self.records}) == 1:
            # No verdict can change the first place, so nothing has to be solved.
            return next((one.typical for one in self.ranking.ranked_bests(self.records)), None)
        return self.shown[0] if self.shown and not self.diagnosis.unbounded else None

    @property
    def is_below_floor(self) -> bool:
        """Whether any of a network's runs reached a loss that ought to be impossible."""
        return self.network is not None and any(map(fell_below_floor, self.network.all_runs))

    @property
    def can_learn(self) -> bool:
        """False where a finding explains a network's scores, so that no winner is announced."""
        return not (self.network and explains_scores(self.findings, self.network.leader))

    @cached_property
    def facts(self) -> dict[str, Any]:
        """JSON values for what was found out about the problem."""
        return self.diagnosis.facts(self.shown)

    @cached_property
    def groups(self) -> dict[Basin, list[Standing]]:
        """Where runs ended in different local minima, those in each are ranked among themselves."""
        basins = self.diagnosis.basins()
        if len(basins) < 2:
            return {}
        groups = {}
        for index, basin in enumerate(basins):
            if index < _MOST_GROUPS or self.winner in basin.runs:
                standings = self.standings_of(self.records, barred=set(self.records) - basin.runs)
                if placed := [standing for standing in standings if standing.best]:
                    groups[basin] = placed
        return groups if len(groups) > 1 else {}

    @cached_property
    def baseline(self) -> Trial | None:
        """The trial that a network's winner is compared with."""
        runs = self.network.baseline if self.network else []
        return next(iter(self.ranking.trials(runs)), None)

    @cached_property
    def gain(self) -> dict[str, Difference]:
        """By measure, the winner's gain over the baseline, if that is another run and sound."""
        best, baseline = self.standings[0].best, self.baseline
        if not (self.network and self.winner and best and baseline):
            return {}
        if baseline.order.unsound or best.typical in baseline.runs:
            return {}
        return differences(self.network.ranking, best, baseline)

    def recipe(self, run: Record) -> str | None:
        """Returns Python that trains a network's run outside a race, if there is any."""
        network = self.problem.network()
        if not network:
            return None
        steps = self.ranking.steps_of(run.setup)
        kept = steps if run.diverged else run.result.step
        length = Length(steps, kept, run.setup.batch_size, run.seed, run.setup.model)
        return network.recipe(run.setup.optimizer, run.rate, length)

    @property
    def errors(self) -> dict[str, Exception]:
        """By entrant, the first that one of its runs raised."""
        return {one.entrant.label: one.error for one in reversed(self.records) if one.error}
