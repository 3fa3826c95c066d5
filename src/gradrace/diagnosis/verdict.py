"""What is concluded about runs, whatever the problem."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from gradrace.problems.problem import Array, Problem
from gradrace.racing.finishes import Finish
from gradrace.results.wording import counted, number


@dataclass(frozen=True)
class Minimum:
    at: Array
    value: float
    # False on the flat floor of a valley, where every point is as good.
    isolated: bool = True


@dataclass(frozen=True)
class Verdict:
    name: str
    reason: str
    # How far the loss lies above the optimum, or above the local minimum that the run is in.
    gap: float | None = None
    minimum: Minimum | None = None


class Diagnosis(ABC):
    """Judges runs when asked, together with as many of their neighbours as cost little more."""

    batch = 256

    def __init__(self, problem: Problem, runs: Sequence[Finish]) -> None:
        self.problem, self.runs = problem, list(runs)
        self._verdicts: dict[Finish, Verdict] = {}

    @cached_property
    def _places(self) -> dict[Finish, int]:
        return {run: place for place, run in enumerate(self.runs)}

    def verdict(self, run: Finish) -> Verdict:
        if run not in self._verdicts:
            first = self._places[run] // self.batch * self.batch
            self.verdicts(self.runs[first : first + self.batch])
        return self._verdicts[run]

    def verdicts(self, runs: Sequence[Finish]) -> list[Verdict]:
        missing = [run for run in runs if run not in self._verdicts]
        for first in range(0, len(missing), self.batch):
            batch = missing[first : first + self.batch]
            self._verdicts.update(zip(batch, self.judge(batch), strict=True))
        return [self._verdicts[run] for run in runs]

    @abstractmethod
    def judge(self, runs: Sequence[Finish]) -> list[Verdict]: ...

    @abstractmethod
    def facts(self, shown: Sequence[Finish]) -> dict[str, Any]:
        """JSON values about the problem, as far as the `shown` runs explored it."""

    @cached_property
    def unbounded(self) -> bool:
        return False

    def optimum_at(self) -> Array | None:
        """The parameters of a convex model's optimum, in the units of training."""
        return None

    def blow_up(self, run: Finish) -> str:
        if math.isfinite(run.loss):
            start = number(self.problem.start_loss)
            return f"Its steps are too large: the loss rose from {start} to {number(run.loss, 3)}."
        left = "" if self.problem.rows else " or left the domain"
        return f"It overflowed{left} after {counted(run.taken, 'steps')}."
