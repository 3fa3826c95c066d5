"""Runs a network's race: the search within its budget, and the follow-ups on its winner.

Costs are counted in trainings. One training is one run of the full length.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, Literal, NamedTuple, TypeVar

from gradrace.base.arrays import Array
from gradrace.base.option_values import Allowance
from gradrace.engine.advance import Resources
from gradrace.engine.checkpoint import Slot
from gradrace.options import Options
from gradrace.problems.network import NetworkProblem
from gradrace.problems.problem import Network
from gradrace.racing.checked_lanes import CheckedLaneTrainer
from gradrace.racing.effort import USUAL_CHECKS, checks_for
from gradrace.racing.entrants import Entrant, entrants_for
from gradrace.racing.follow_ups import Continuing, FollowUps, follow_up
from gradrace.racing.halving import Halving
from gradrace.racing.ranking import Budget, Ranking
from gradrace.racing.recipes import Lineup
from gradrace.racing.records import Record
from gradrace.racing.search import OutOfTime, Progress, Trainer
from gradrace.racing.watching import watched

N = TypeVar("N", bound=Network)


class NetworkPlan(NamedTuple):
    """Who takes part in the built-in network's race, and how often their runs are scored."""

    lineup: Lineup
    # The entrants whose rates the user gave.
    with_own_rates: Sequence[Entrant]
    # Where runs may be stopped early, even a short one is scored so many times.
    fewest_checks: int = USUAL_CHECKS

    @classmethod
    def of(cls, ranking: Ranking[Network], options: Options) -> NetworkPlan:
        """Returns the plan that the options ask for."""
        lineup = Lineup.of(ranking, options, partial(entrants_for, ranking.problem))
        return cls(lineup, [entrant for entrant in lineup.entrants if entrant.rates])


@dataclass(eq=False)
class NetworkRace:
    """The runs of a network's race, and what they cost."""

    lineup: Lineup
    records: list[Record]
    # The baseline's runs, which are among the records only if it could win.
    baseline: list[Record]
    allowance: Allowance
    # The trainings that the search took, and those that it left.
    search_cost: float
    left: float
    # What ended the search early, if anything did.
    halted: Literal["time", "Ctrl-C"] | None
    # The labels of the entrants that are exempt from early stopping. They also hand back their
    # last model, and not their best.
    exempt: Collection[str]
    # Makes a trainer that goes on from a trained model. None once the follow-ups have been run.
    _continuing: Continuing | None
    _follow_ups: FollowUps = field(default_factory=lambda: FollowUps({}))

    @classmethod
    def held(
        cls,
        trainer: Trainer[N],
        lineup: Lineup,
        options: Options,
        exempt: Collection[str],
        trainer_for: Callable[[Ranking[N]], Trainer[Network]],
        slot: Slot | None,
        progress: Progress | None,
        began: float,
        spent: float = 0.0,
    ) -> NetworkRace:
        """Runs the search, and returns what came of it.

        `trainer_for` makes the follow-ups' trainer, which scores once and saves nothing. The other
        arguments are as for `Halving`.
        """
        seeds = options.seed_range
        halving = Halving(
            watched(trainer, progress), lineup, seeds, options.budget, exempt, slot, began, spent
        )
        ledger = halving.ledger
        watch = ledger.with_deadline(progress)
        runs = halving.run(watch)
        race = cls(
            lineup=lineup,
            # Where time ran out early, the baseline may be all that there is.
            records=[run for run in runs if run.entrant in lineup.entrants] or runs,
            baseline=[run for run in runs if lineup.is_baseline(run)],
            allowance=ledger.allowance,
            search_cost=ledger.cost,
            left=0 if halving.halted else ledger.left * len(seeds),
            halted=_cause_of(halving.halted),
            exempt=exempt,
            _continuing=partial(_continued, trainer.ranking, trainer_for),
        )
        # A user who gives rates for the built-in network often wants only their losses, so the
        # follow-ups then wait until someone asks. Only that network's trainer shares passes.
        can_wait = trainer.shares_passes and exempt and not options.budget
        if not can_wait:
            race.follow_ups(watch)
        return race

    @property
    def ranking(self) -> Ranking[Network]:
        return self.lineup.ranking

    @property
    def all_runs(self) -> list[Record]:
        """The records, and the baseline's runs where those are not among them."""
        return list(dict.fromkeys([*self.records, *self.baseline]))

    @property
    def cost(self) -> float:
        """The trainings that the search and the follow-ups took."""
        return self.search_cost + self.follow_ups().cost

    @cached_property
    def leader(self) -> Record | None:
        """The run that ranks first, or None if all diverged."""
        return next((trial.typical for trial in self.ranking.ranked_bests(self.records)), None)

    def follow_ups(self, watch: Progress | None = None) -> FollowUps:
        """Returns the follow-ups on the leader. They are trained at the first call."""
        continuing, self._continuing = self._continuing, None
        if continuing and (run := self.leader) and run.recall and run.fate != "dropped":
            self._follow_ups = follow_up(
                self.ranking, run, self.records, self.left, continuing, watch
            )
        return self._follow_ups


def _cause_of(halt: BaseException | None) -> Literal["time", "Ctrl-C"] | None:
    if not halt:
        return None
    return "time" if isinstance(halt, OutOfTime) else "Ctrl-C"


def _continued(
    ranking: Ranking[N],
    trainer_for: Callable[[Ranking[N]], Trainer[Network]],
    learnt: Any,
    budget: Budget,
) -> Trainer[Network]:
    problem = ranking.problem if learnt is None else ranking.problem.continued(learnt)
    return trainer_for(ranking.on(problem, budget))


def race_network(
    ranking: Ranking[NetworkProblem],
    options: Options,
    resources: Resources,
    progress: Progress | None,
    score: Callable[[Array], float] | None = None,
) -> NetworkRace:
    """Races the built-in network. `score` is the user's own measure of its parameters."""
    began = time.monotonic()
    # A checkpoint from an earlier release must go on with the runs that that release planned.
    dictated = resources.checkpoint and resources.checkpoint.network_plan(ranking, options)
    plan = dictated or NetworkPlan.of(ranking, options)
    lineup, exempt = plan.lineup, set[str]()
    if ranking.budget.given and not options.budget:
        # With its own rates and a length from the user, an entrant takes exactly those steps.
        exempt = {entrant.label for entrant in plan.with_own_rates}
    may_stop_early = len(exempt) < len(lineup.entrants)
    fewest = plan.fewest_checks if may_stop_early else 1
    checks = checks_for(ranking, lineup.entrants[0].batch_sizes[0], may_stop_early, fewest)
    trainer = CheckedLaneTrainer(ranking, resources, score, checks)
    unsaved = Resources(resources.memory)
    trainer_for = partial(CheckedLaneTrainer, resources=unsaved, score=score, checks=1)
    # Under a time limit, the checkpoint keeps the measured speed of training here.
    slot = resources.slot("pace")
    return NetworkRace.held(trainer, lineup, options, exempt, trainer_for, slot, progress, began)
