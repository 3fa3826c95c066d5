"""Plans the race of a problem whose runs all go to the end: a function, or a linear model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from gradrace.engine.advance import Resources
from gradrace.problems.problem import Compiled
from gradrace.racing.entrants import Entrant
from gradrace.racing.grid import moderate_rate
from gradrace.racing.lanes import LaneTrainer
from gradrace.racing.ranking import Budget, Ranking
from gradrace.racing.records import Record
from gradrace.racing.search import Candidates, Progress, Rates, search
from gradrace.racing.stopping import ToTheEnd

# On a function that falls without limit, runs are this short unless the user gave a length.
_SHORT_RUN = Budget(100, "steps")


@dataclass(frozen=True)
class RacePlan:
    """All that is settled before a race, apart from its entrants."""

    ranking: Ranking[Compiled]
    resources: Resources = field(default_factory=Resources)
    seeds: Sequence[int] = (0,)
    tune: bool = False
    progress: Progress | None = None
    # In a checkpoint, it tells this problem from others of the same job.
    name: str = ""

    def race(self, entrants: Sequence[Entrant]) -> list[Record]:
        """Returns the runs of these entrants, at their own rates or in grids that grow."""
        trainer = LaneTrainer(self.ranking, self.resources, self.name)
        candidates, stopping = ToTheEnd.with_grids(
            trainer, trainer.first_grid, entrants, self.seeds, self.tune
        )
        return search(trainer, candidates, stopping, self.progress)

    def at_rates(self, rates: Rates) -> list[Record]:
        """Returns the runs of these setups at these rates alone."""
        trainer = LaneTrainer(self.ranking, self.resources, self.name)
        stopping = ToTheEnd(self.ranking.problem.ceiling)
        return search(trainer, Candidates(rates, self.seeds), stopping, self.progress)

    def untuned(self, entrants: Sequence[Entrant]) -> tuple[RacePlan, list[Entrant]]:
        """Returns the plan and the entrants for a function that falls without limit.

        There a search would reward the wildest rate, so each entrant gets one that is moderate.
        """
        budget = self.ranking.budget if self.ranking.budget.given else _SHORT_RUN
        plan = replace(self, ranking=replace(self.ranking, budget=budget), tune=False)
        return plan, [self._at_moderate_rate(entrant) for entrant in entrants]

    def _at_moderate_rate(self, entrant: Entrant) -> Entrant:
        rule = entrant.first.rule
        if entrant.rates or not rule:
            return entrant
        scale = self.ranking.problem.scale(entrant.first.batch_size)
        return replace(entrant, rates=(moderate_rate(rule, scale),))
