"""The race that is drawn, and the few further runs that its pictures need."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from gradrace.base.arrays import Array
from gradrace.diagnosis.verdict import Diagnosis
from gradrace.problems.problem import Problem
from gradrace.racing.budget import Budget, can_keep_paths
from gradrace.racing.contest import contest
from gradrace.racing.entrants import Entrant
from gradrace.racing.finishes import Finish, losses_at
from gradrace.racing.ranking import Judge
from gradrace.report.chart import Style, styles
from gradrace.rules.yardsticks import Yardstick

MOST_SHOWN = 17
# In units of `Problem.effort`: about a quarter of a second.
SPARE_EFFORT = 4e9
_FEWEST_LOSSES = 12


@dataclass(frozen=True)
class Subject:
    judge: Judge
    diagnosis: Diagnosis
    # Each entrant's run in the table, best first.
    ranked: Sequence[Finish]
    facts: dict[str, Any]

    @property
    def problem(self) -> Problem:
        return self.judge.problem

    @cached_property
    def styles(self) -> dict[str, Style]:
        return styles(dict.fromkeys(run.entrant for run in self.diagnosis.runs))

    @cached_property
    def shown(self) -> list[Finish]:
        """An entrant that always diverged is shown at its smallest rate."""
        gentlest = {run.entrant: run for run in sorted(self.diagnosis.runs, key=lambda r: -r.rate)}
        placed = {run.entrant for run in self.ranked}
        failed = [run for entrant, run in gentlest.items() if entrant not in placed]
        return [*self.ranked, *failed][:MOST_SHOWN]

    @cached_property
    def traced(self) -> list[Finish]:
        """The shown runs with their paths, taken again if the race was too large to keep them."""
        return self.with_paths(self.shown)

    @cached_property
    def floor(self) -> float | None:
        """The optimum, or the lowest local minimum that a shown run is near."""
        if "optimum" in self.facts:
            optimum: float | None = self.facts["optimum"]
            return optimum
        minima = [v.minimum.value for v in self.diagnosis.verdicts(self.shown) if v.minimum]
        return min(minima) if minima and not self.facts.get("unbounded") else None

    def with_paths(self, runs: Sequence[Finish]) -> list[Finish]:
        if not can_keep_paths(self.problem):
            return []
        again = [
            run if run.path is not None else self._again(run.entrant, [run.rate], run)[0]
            for run in runs
        ]
        return [run for run in again if run.path is not None]

    def more(self, like: Finish, rates: Sequence[float]) -> list[Finish]:
        """That run's entrant at other rates, or nothing if that would take long."""
        steps, batch = like.runs.recipe.budget, like.entrant.batch_size
        if steps * self.problem.effort(batch) * max(len(rates), 8) > SPARE_EFFORT:
            return []
        return self._again(like.entrant, rates, like)

    def brief(self, entrant: Entrant, steps: int) -> list[Finish]:
        if steps * self.problem.effort(None) * len(entrant.rates or ()) > 6 * SPARE_EFFORT:
            return []
        return contest(replace(self.judge, budget=Budget(steps, "steps")), [entrant], [0])

    def at_one_rate(self) -> tuple[float, list[Finish]]:
        """The rate that is nearest to most entrants' best without diverging, and their runs."""
        tunable = [run for run in self.shown if not isinstance(run.entrant.rule, Yardstick)]
        if not tunable:
            return 1.0, []
        seeds = {run.entrant: run.runs.recipe.sampling.seed for run in tunable}
        by_rate: dict[float, dict[Entrant, Finish]] = {}
        for run in self.diagnosis.runs:
            if seeds.get(run.entrant) == run.runs.recipe.sampling.seed:
                by_rate.setdefault(run.rate, {})[run.entrant] = run
        share = 0.25 if self.facts.get("unbounded") else 0.5
        middle = float(np.quantile(np.log([run.rate for run in tunable]), share))

        def misfit(rate: float) -> float:
            sound = sum(not run.diverged for run in by_rate[rate].values())
            return abs(math.log(rate) - middle) - 6 * sound / len(tunable)

        own = by_rate[rate := min(by_rate, key=misfit)]
        found = ([own[r.entrant]] if r.entrant in own else self.more(r, [rate]) for r in tunable)
        return rate, self.with_paths([run for runs in found for run in runs])

    def times(self, run: Finish) -> Array:
        """Each mark in the budget's unit."""
        return run.marks / self.judge.budget.steps_per_unit(self.problem, run.entrant.batch_size)

    def losses(self, runs: Sequence[Finish]) -> list[tuple[Array, Array]]:
        """Times and losses, at fewer marks where each costs a long pass over the data."""
        most = max(_FEWEST_LOSSES, int(4 * SPARE_EFFORT / self.problem.effort(None) / len(runs)))
        picks = [
            np.unique(np.linspace(0, len(run.marks) - 1, min(most, len(run.marks))).astype(int))
            for run in runs
        ]
        curves = losses_at(
            self.problem, [(r, p.tolist()) for r, p in zip(runs, picks, strict=True)]
        )
        return [(self.times(r)[p], c) for r, p, c in zip(runs, picks, curves, strict=True)]

    def _again(self, entrant: Entrant, rates: Sequence[float], like: Finish) -> list[Finish]:
        seed = like.runs.recipe.sampling.seed
        return contest(self.judge, [replace(entrant, rates=tuple(rates))], [seed])
