"""For data that fits on a worker: each worker takes some of the runs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from gradrace.cluster.connection import Cluster
from gradrace.engine.runs import Runs
from gradrace.engine.segments import Watch, run_segments
from gradrace.kernels.lanes import FEWEST_IN_A_PACK
from gradrace.problems.problem import Compiled


class Spreader:
    """Trains groups of runs on a cluster's workers, in place of `run_segments`."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._sent: WeakKeyDictionary[Compiled, Any] = WeakKeyDictionary()

    def __call__(
        self, problem: Compiled, groups: Sequence[Runs], stops: Sequence[int], watch: Watch | None
    ) -> list[Runs]:
        cluster = self._cluster
        if problem not in self._sent:
            self._sent[problem] = cluster.everywhere(problem)
        # The longest tasks go first, each to the copy with the least work, so that none waits long.
        loads, futures = dict.fromkeys(self._sent[problem], 0.0), dict[Runs, list[Any]]()
        by_cost = [(_cost(problem, *pair), *pair) for pair in zip(groups, stops, strict=True)]
        for cost, runs, stop in sorted(by_cost, key=lambda task: -task[0]):
            for share in _shares(problem, len(runs), cluster.threads):
                loads[copy := min(loads, key=loads.__getitem__)] += cost * len(share)
                work = partial(_segment, runs.select(share), stop)
                futures.setdefault(runs, []).append(cluster.submit(work, copy, priority=cost))
        moved = list(groups)
        for place, runs in enumerate(groups):
            results = cluster.results(futures.pop(runs))
            parts = (replace(part, recipe=runs.recipe) for part in results)
            moved[place] = reduce(Runs.join, parts)
            if watch:
                watch([runs.step for runs in moved])
        return moved


def _cost(problem: Compiled, runs: Runs, stop: int) -> float:
    """Returns the cost of one run. An update costs about as much as a few more rows would."""
    effort = problem.effort(runs.recipe.sampling.batch_size) + 4 * problem.effort(1)
    return (stop - runs.step) * effort


def _shares(problem: Compiled, runs: int, threads: int) -> list[Any]:
    """Returns the runs of each task. Packs stay packs, since a run alone rounds differently."""
    lanes = problem.lanes(runs)
    most = runs if lanes == 1 else min(-(-runs // lanes), runs // FEWEST_IN_A_PACK)
    return np.array_split(np.arange(runs), min(threads, most))


def _segment(runs: Runs, stop: int, problem: Compiled) -> Runs:
    return run_segments(problem, [runs], [stop])[0]
