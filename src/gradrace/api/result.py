"""The result of a race."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from gradrace.api.run import Run
from gradrace.racing.finishes import Finish
from gradrace.racing.ranking import Judge

_MOST_PARAMS_LISTED = 200


@dataclass(frozen=True)
class Place:
    """One line of the ranking: an optimizer at its best rate."""

    label: str
    # None where every rate diverged. With several seeds, the median run.
    run: Run | None
    working_rates: tuple[float, float] | None
    # The steps or epochs, as in the race's budget, after which the loss stayed at its final level.
    work: int | None
    # Within the noise of the seeds, it is as good as the winner.
    tied: bool


class Race:
    """Every run of a race, their ranking and the winner. `print` shows the table."""

    def __init__(self, judge: Judge, finishes: Sequence[Finish], notes: Sequence[str]) -> None:
        self._judge = judge
        self._runs = {finish: Run(judge.problem, finish) for finish in finishes}
        self.runs: list[Run] = list(self._runs.values())
        self.problem: dict[str, Any] = judge.problem.summary()
        self.budget: dict[str, int] = {judge.budget.unit: judge.budget.amount}
        self.rank_by: str = judge.measure
        self.notes: list[str] = list(notes)

    @cached_property
    def ranking(self) -> list[Place]:
        return [
            Place(
                standing.entrant.label,
                self._runs[standing.best.typical] if standing.best else None,
                standing.working_rates,
                standing.work,
                standing.tied,
            )
            for standing in self._judge.standings(list(self._runs))
        ]

    @property
    def winner(self) -> Run | None:
        """The best run, or None when all diverged."""
        return self.ranking[0].run

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints. Numbers that are not finite are None."""
        with_params = len(self._judge.problem.start) <= _MOST_PARAMS_LISTED
        ranking = [
            {
                "label": place.label,
                "lr": place.run and place.run.lr,
                "loss": place.run and place.run.loss,
                "working_rates": place.working_rates,
                "work": place.work,
                "tied": place.tied,
            }
            for place in self.ranking
        ]
        document = {
            "problem": self.problem,
            "budget": self.budget,
            "rank_by": self.rank_by,
            "notes": self.notes,
            "ranking": ranking,
            "runs": [run.to_dict(with_params) for run in self.runs],
            "winner": self.winner and self.winner.to_dict(),
        }
        return {key: _strict(value) for key, value in document.items()}

    def __repr__(self) -> str:
        from gradrace.api.text import describe

        return describe(self)


def _strict(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
