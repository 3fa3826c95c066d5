"""Keeps the budget of a network's search, in trainings or in seconds."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence

from gradrace.base.option_values import Allowance
from gradrace.racing.ranking import Ranking
from gradrace.racing.records import Record
from gradrace.racing.search import OutOfTime, Progress

# The search plans for this share of a time limit. The rest is for the last scores, and for steps
# that turn out slower.
_PLANNED_SHARE = 0.9
# Keeps a rounding error from taking a whole training or check away.
SLACK = 1e-9


class Ledger:
    """Knows which runs were begun, what they have cost, and how much is left.

    A *training* is one run at its full length. `cost` counts every seed's. `left` and `reserve`
    count a recipe with all its seeds as one, since its seeds are never parted.

    Attributes:
        begun: every run that was begun. A candidate that began again has two.
        reserve: the trainings that are kept back for later rounds.
        pace: the seconds that one training takes with all its seeds, or 0 until that is measured.
    """

    def __init__(
        self, ranking: Ranking, allowance: Allowance, seeds: int, began: float | None, spent: float
    ) -> None:
        """`began` is by the monotonic clock, and `spent` is the trainings that are gone already."""
        self.allowance, self.seeds = allowance, seeds
        self.begun: list[Record] = []
        self.reserve = 0.0
        self.pace = 0.0
        self._ranking, self._spent = ranking, spent
        self._deadline = (began or time.monotonic()) + _PLANNED_SHARE * allowance.seconds
        # The pace is measured from this moment, and from the cost at that moment.
        self._lap_start, self._lap_cost = 0.0, 0.0

    @property
    def is_timed(self) -> bool:
        """Whether the budget is a time, and not a number of trainings."""
        return self.allowance.seconds < math.inf

    @property
    def cost(self) -> float:
        """The trainings that have been spent."""
        return self._spent + self._ranking.cost(self.begun)

    @property
    def left(self) -> float:
        """The trainings that are left. Under a time limit it is infinite until a pace is known."""
        if not self.is_timed:
            return (self.allowance.trainings - self.cost) / self.seeds + SLACK
        return (self._deadline - time.monotonic()) / self.pace if self.pace else math.inf

    @property
    def available(self) -> float:
        """The trainings that the present round may spend."""
        return self.left - self.reserve

    def latest(self) -> list[Record]:
        """Returns the last run that each candidate began."""
        return list({(run.setup, run.rate, run.seed): run for run in self.begun}.values())

    def enter(self, runs: Sequence[Record]) -> None:
        """Notes that these runs begin now."""
        self.begun += runs
        self.restart_lap()

    def forget_unscored(self) -> None:
        """Takes out the runs that never reached a check, so that earlier attempts count again."""
        self.begun = [run for run in self.begun if run.readings or run.fate]

    def restart_lap(self) -> None:
        """Measures the pace from now on, since it depends on which runs train together."""
        self._lap_start, self._lap_cost = time.monotonic(), self.cost

    def measure_pace(self) -> None:
        """Updates the pace from the steps that were taken since the lap began."""
        trainings = self.cost - self._lap_cost
        if trainings > 0:
            self.pace = (time.monotonic() - self._lap_start) / trainings * self.seeds

    def with_deadline(self, progress: Progress | None) -> Progress:
        """Returns a callback that shows the share spent, and raises `OutOfTime` at the deadline."""

        def watch(*_: float) -> None:
            seconds_left = self._deadline - time.monotonic()
            if seconds_left < 0:
                raise OutOfTime
            if progress and self.is_timed:
                progress(0, 1 - seconds_left / (_PLANNED_SHARE * self.allowance.seconds))
            elif progress:
                progress(0, self.cost / self.allowance.trainings)

        return watch
