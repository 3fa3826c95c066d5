"""Trains the members of an ensemble: one run for each fold, with a seed of its own."""

from __future__ import annotations

import numpy as np

from gradrace.base.arrays import Array
from gradrace.engine.advance import Resources
from gradrace.problems.embedded import EmbeddedNetwork
from gradrace.problems.problem import Sampling
from gradrace.racing.entrants import Entrant
from gradrace.racing.lanes import LaneTrainer
from gradrace.racing.ranking import Budget, Ranking
from gradrace.racing.records import Record
from gradrace.racing.search import Candidates, Progress, search
from gradrace.racing.stopping import ToTheEnd


class _MemberTrainer(LaneTrainer[EmbeddedNetwork]):
    """The remainder of a run's seed names the fold that it leaves out."""

    def _sampling(self, record: Record) -> Sampling:
        return Sampling(record.setup.batch_size, record.seed, fold=record.seed % self.problem.folds)

    def _marks(self, batch_size: int | None) -> tuple[Array, bool]:
        """Returns no history for the engine to keep, since only the end counts."""
        return np.zeros(1, np.int64), False


def train_members(
    problem: EmbeddedNetwork,
    entrant: Entrant,
    steps: int,
    seed: int,
    resources: Resources,
    name: str,
    progress: Progress | None,
) -> list[Array] | None:
    """Returns each fold's member, or None if one diverged. `name` is for the checkpoint."""
    assert entrant.rates
    trainer = _MemberTrainer(Ranking(problem, Budget(steps, "steps")), resources, name)
    seeds = range(seed * problem.folds, (seed + 1) * problem.folds)
    candidates = Candidates({entrant.first: entrant.rates}, seeds)
    runs = search(trainer, candidates, ToTheEnd(problem.ceiling), progress)
    if any(run.diverged for run in runs):
        return None
    return [problem.member(run.position) for run in runs]
