"""Runs that were raced together, with their verdicts and their ranking."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from gradrace.diagnosis.functions import FunctionDiagnosis
from gradrace.diagnosis.linear import LinearDiagnosis
from gradrace.diagnosis.networks import NetworkDiagnosis
from gradrace.diagnosis.verdict import Diagnosis
from gradrace.problems.function import Function
from gradrace.problems.linear import LinearProblem
from gradrace.racing.budget import Budget
from gradrace.racing.contest import Progress, contest
from gradrace.racing.entrants import Entrant
from gradrace.racing.finishes import Finish
from gradrace.racing.grid import moderate_rate
from gradrace.racing.ranking import Judge, Standing
from gradrace.rules.step import trace_step

_SHORT_RUN = Budget(100, "steps")


@dataclass(frozen=True)
class Heat:
    judge: Judge
    runs: list[Finish]

    @classmethod
    def hold(
        cls,
        judge: Judge,
        entrants: Sequence[Entrant],
        seeds: Sequence[int],
        progress: Progress | None = None,
        keep_budget: bool = True,
    ) -> Heat:
        """On an unbounded function, tuning would reward the wildest rate, so it is undone."""
        heat = cls(judge, contest(judge, entrants, seeds, progress))
        if all(entrant.rates for entrant in entrants) or not heat.diagnosis.unbounded:
            return heat
        judge = judge if keep_budget else replace(judge, budget=_SHORT_RUN)

        def untuned(entrant: Entrant) -> Entrant:
            scale = judge.problem.scale(entrant.batch_size)
            return replace(entrant, rates=(moderate_rate(trace_step(entrant.rule), scale),))

        entrants = [entrant if entrant.rates else untuned(entrant) for entrant in entrants]
        heat = cls(judge, contest(judge, entrants, seeds, progress))
        heat.diagnosis.unbounded = True
        return heat

    @cached_property
    def diagnosis(self) -> Diagnosis:
        problem = self.judge.problem
        if problem.is_network:
            return NetworkDiagnosis(problem, self.runs)
        if isinstance(problem, Function):
            return FunctionDiagnosis(problem, self.runs)
        assert isinstance(problem, LinearProblem)
        return LinearDiagnosis(problem, self.runs)

    @cached_property
    def standings(self) -> list[Standing]:
        return (self.judge.unranked if self.diagnosis.unbounded else self.judge.standings)(
            self.runs
        )

    @property
    def shown(self) -> list[Finish]:
        """Each entrant's run in the table."""
        return [standing.best.typical for standing in self.standings if standing.best]

    @property
    def winner(self) -> Finish | None:
        return self.shown[0] if self.shown and not self.diagnosis.unbounded else None
