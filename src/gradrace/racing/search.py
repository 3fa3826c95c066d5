"""The one search. A trainer trains the candidates, and a way of stopping says which go on."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from operator import attrgetter
from typing import NamedTuple

from gradrace.base.fingerprints import digest
from gradrace.racing.entrants import Entrant, Setup
from gradrace.racing.ranking import Ranking, grouped
from gradrace.racing.records import Reading, Record

# Takes the round, from 0, and the share of it that is done.
Progress = Callable[[int, float], None]


class Wave(NamedTuple):
    """Runs that are under way together, as many as fit in memory."""

    records: list[Record]
    # The same runs, divided into those that the trainer steps as one.
    groups: list[list[Record]]
    # The round of the search, from 0.
    extension: int


class Trainer(ABC):
    """Trains one wave at a time, and holds the state of its runs."""

    ranking: Ranking
    # The shares of its length after which each run is scored. The last is 1.
    marks: Sequence[Fraction]
    # Whether runs cost so little that more of them hardly matter.
    is_cheap = False
    # Whether many runs together cost little more than one.
    shares_passes = False
    # Whether Ctrl-C ends the search with what it has, and is no error.
    survives_interrupts = False

    @property
    def checks(self) -> int:
        return len(self.marks)

    @abstractmethod
    def room(self, setup: Setup) -> int:
        """How many such runs may be under way at once."""

    @abstractmethod
    def groups(self, records: Sequence[Record]) -> list[list[Record]]: ...

    @abstractmethod
    def begin(self, wave: Wave) -> int:
        """Puts the runs at their start, or where a checkpoint has them. Gives the check reached."""

    @abstractmethod
    def train(self, check: int, progress: Callable[[float], None] | None) -> dict[Record, Reading]:
        """Takes those without a fate to this check, from 1. One that fails gets its `error`."""

    @abstractmethod
    def keep(self, check: int) -> None:
        """Lets runs at their best recall what they have learnt, and saves the checkpoint.

        The check is 0 after a halt.
        """

    def halt(self) -> dict[Record, Reading]:
        """Scores the runs where they stand, between two checks."""
        return {}

    def release(self, records: Sequence[Record]) -> None:  # noqa: B027
        """Called with all records so far, after each wave."""

    def seeds_of(self, entrant: Entrant, seeds: Sequence[int]) -> Sequence[int]:
        """Those that make a difference."""
        return seeds


def name_of(group: Sequence[Record], budget: int) -> str:
    """Names a group of runs in a checkpoint, whatever other work the job does."""
    setups = [
        (setup.entrant.label, setup.settings, setup.batch_size, [(r.rate, r.seed) for r in runs])
        for setup, runs in grouped(group, attrgetter("setup")).items()
    ]
    return f"{group[0].setup.optimizer.name.replace('/', ' ')} {digest(setups, budget)}"


@dataclass(frozen=True)
class Candidates:
    """Each setup at each of its rates and seeds."""

    rates: Mapping[Setup, Sequence[float]]
    seeds: Sequence[int]

    def records(self, trainer: Trainer) -> list[Record]:
        return [
            Record(setup, rate, seed)
            for setup, rates in self.rates.items()
            for seed in trainer.seeds_of(setup.entrant, self.seeds)
            for rate in rates
        ]


class OutOfTime(BaseException):
    """Like Ctrl-C, it must pass through the handlers that catch one run's errors."""


class Stopping(ABC):
    @abstractmethod
    def waves(self, trainer: Trainer, records: list[Record], extension: int) -> Iterator[Wave]: ...

    @abstractmethod
    def judge(self, readings: Mapping[Record, Reading | None], check: int) -> None:
        """Notes each reading in its record, and gives a fate to those that are not to go on."""

    @abstractmethod
    def more(self, trainer: Trainer, records: list[Record], extension: int) -> Candidates | None:
        """Those for the next round, if there is to be one."""

    @abstractmethod
    def in_order(self, records: list[Record]) -> list[Record]:
        """By entrant, setup and seed, and then by rate: as given, or rising in a grid."""

    def release(self) -> None:  # noqa: B027
        """Called after each wave."""

    def halt(self, cause: BaseException) -> bool:
        """Ends the runs that are under way. Says whether there is a result to hand back."""
        return False


def search(
    trainer: Trainer, candidates: Candidates, stopping: Stopping, progress: Progress | None = None
) -> list[Record]:
    records: list[Record] = []
    following: Candidates | None = candidates
    extension = 0
    try:
        while following:
            new, done = following.records(trainer), 0
            for wave in stopping.waves(trainer, new, extension):
                records += wave.records
                for check in range(trainer.begin(wave) + 1, trainer.checks + 1):
                    if not (running := [record for record in wave.records if not record.fate]):
                        break
                    share = len(wave.records) / len(new) / trainer.checks
                    before = done / len(new) + (check - 1) * share
                    show = progress and partial(_show, progress, extension, before, share)
                    stopping.judge(dict.fromkeys(running) | trainer.train(check, show), check)
                    trainer.keep(check)
                trainer.release(records)
                stopping.release()
                done += len(wave.records)
            # Waves may have had another order.
            records[len(records) - len(new) :] = new
            following, extension = stopping.more(trainer, records, extension), extension + 1
    except (KeyboardInterrupt, OutOfTime) as cause:
        if not stopping.halt(cause):
            raise
    return stopping.in_order(records)


def _show(progress: Progress, extension: int, before: float, share: float, part: float) -> None:
    progress(extension, before + share * part)
