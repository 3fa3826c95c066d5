"""Follows a network's race from check to check, for a progress line and for the user's logs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast

from gradrace.racing.entrants import Setup
from gradrace.racing.ranking import P, Ranking
from gradrace.racing.records import Reading, Record
from gradrace.racing.search import Progress, Trainer, Wave


@dataclass(frozen=True)
class Check:
    """One run's scores at one check. The attributes mean what those of a `Run` do."""

    label: str
    lr: float
    step: int
    loss: float
    validation_loss: float | None

    @classmethod
    def of(cls, run: Record, reading: Reading) -> Check:
        return cls(run.entrant.label, run.rate, reading.step, reading.loss, reading.validation_loss)


class Watcher:
    """A `Progress` that also knows the leader, once a trainer is `watched` by it."""

    def __init__(self, show: Callable[[int, float, Check | None], None]) -> None:
        """`show` takes the arguments of a `Progress`, and the leader's best check."""
        self._show = show
        self._leader: Check | None = None
        # The latest run of each candidate that has been scored.
        self._runs: dict[tuple[Setup, float, int], Record] = {}

    def __call__(self, extension: int, share: float) -> None:
        self._show(extension, share, self._leader)

    def note(self, ranking: Ranking, runs: Sequence[Record]) -> None:
        """Takes in the checks that these runs have had since it last saw them."""
        self._runs |= {(run.setup, run.rate, run.seed): run for run in runs if run.readings}
        bests = ranking.ranked_bests(list(self._runs.values()))
        self._leader = Check.of(bests[0].typical, bests[0].typical.result) if bests else None


def watched(trainer: Trainer[P], progress: Progress | None) -> Trainer[P]:
    """Returns a trainer that tells of its checks, if the progress is a `Watcher`."""
    if not isinstance(progress, Watcher):
        return trainer
    return cast(Trainer[P], _Watched(trainer, progress))


class _Watched:
    """Stands for a trainer in all respects, and tells a watcher when runs have been judged."""

    def __init__(self, trainer: Trainer, watcher: Watcher) -> None:
        self._trainer, self._watcher = trainer, watcher
        self._runs: Sequence[Record] = ()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._trainer, name)

    def begin(self, wave: Wave) -> int:
        self._runs = wave.records
        reached = self._trainer.begin(wave)
        # A checkpoint may have given the runs their earlier checks.
        self._watcher.note(self._trainer.ranking, self._runs)
        return reached

    def keep(self, check: int) -> None:
        self._trainer.keep(check)
        self._watcher.note(self._trainer.ranking, self._runs)
