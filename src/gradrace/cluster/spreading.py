"""For data that fits on a worker: each worker takes some of the runs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from gradrace.cluster.connection import Cluster
from gradrace.kernels.lanes import FEWEST_IN_A_PACK
from gradrace.problems.problem import Problem
from gradrace.racing.legs import Watch, run_legs
from gradrace.racing.runs import Runs


class Spreader:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._sent: WeakKeyDictionary[Problem, Any] = WeakKeyDictionary()

    def __call__(
        self, problem: Problem, groups: Sequence[Runs], stops: Sequence[int], watch: Watch | None
    ) -> list[Runs]:
        cluster = self._cluster
        if problem not in self._sent:
            self._sent[problem] = cluster.submit(partial(_itself, problem))
        futures = [
            [
                cluster.submit(partial(_leg, runs.select(own), stop), self._sent[problem])
                for own in _shares(problem, len(runs), -(-cluster.threads // len(groups)))
            ]
            for runs, stop in zip(groups, stops, strict=True)
        ]
        moved = list(groups)
        for place, (runs, own) in enumerate(zip(groups, futures, strict=True)):
            parts = (replace(part, recipe=runs.recipe) for part in cluster.results(own))
            moved[place] = reduce(Runs.join, parts)
            if watch:
                watch([runs.step for runs in moved])
        return moved


def _shares(problem: Problem, runs: int, threads: int) -> list[Any]:
    """Runs that would share a pack still do, since a run alone rounds differently."""
    lanes = problem.lanes(runs)
    most = runs if lanes == 1 else min(-(-runs // lanes), runs // FEWEST_IN_A_PACK)
    return np.array_split(np.arange(runs), min(threads, most))


def _itself(problem: Problem) -> Problem:
    return problem


def _leg(runs: Runs, stop: int, problem: Problem) -> Runs:
    return run_legs(problem, [runs], [stop])[0]
