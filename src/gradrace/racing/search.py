"""The one search. A trainer trains the candidates, and a way of stopping says which go on."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from operator import attrgetter
from typing import Generic, NamedTuple

from gradrace.base.fingerprints import digest
from gradrace.racing.entrants import Entrant, Setup
from gradrace.racing.ranking import P_co, Ranking, grouped
from gradrace.racing.records import Reading, Record

# Takes the round, from 0, and the share of it that is done.
Progress = Callable[[int, float], None]
# The rates at which each setup is to run.
Rates = Mapping[Setup, Sequence[float]]


class Wave(NamedTuple):
    """Runs that are under way together, as many as fit in memory."""

    records: list[Record]
    # The same runs, divided into those that the trainer steps as one.
    groups: list[list[Record]]
    # The round of the search, from 0.
    extension: int


class Trainer(ABC, Generic[P_co]):
    """Trains one wave at a time, and holds the state of its runs."""

    ranking: Ranking[P_co]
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
        """How many times a full run is scored."""
        return len(self.marks)

    @abstractmethod
    def room(self, setup: Setup) -> int:
        """Returns how many runs of this setup may be under way at once."""

    @abstractmethod
    def groups(self, records: Sequence[Record]) -> list[list[Record]]:
        """Divides the runs into those that can be stepped as one."""

    @abstractmethod
    def begin(self, wave: Wave) -> int:
        """Puts the runs at their start, or where a checkpoint has them, and returns that check."""

    @abstractmethod
    def train(self, check: int, progress: Callable[[float], None] | None) -> dict[Record, Reading]:
        """Trains the runs that have no fate up to this check, and returns their scores there.

        Checks count from 1. A run that fails gets its `error`, and no score.
        """

    @abstractmethod
    def keep(self, check: int) -> None:
        """Lets runs at their best recall what they have learnt, and saves the checkpoint.

        The check is 0 after a halt.
        """

    def halt(self) -> dict[Record, Reading]:
        """Scores the runs where they stand, between two checks."""
        return {}

    def release(self, records: Sequence[Record]) -> None:
        """Frees what is no longer needed after a wave. It is given all the records so far."""

    def seeds_of(self, entrant: Entrant, seeds: Sequence[int]) -> Sequence[int]:
        """Returns the seeds that make a difference to this entrant."""
        return seeds


def name_of(group: Sequence[Record], budget: int) -> str:
    """Returns the name of a group of runs in a checkpoint, which hashes its members in order."""
    setups = [
        (setup.entrant.label, setup.settings, setup.batch_size, [(r.rate, r.seed) for r in runs])
        for setup, runs in grouped(group, attrgetter("setup")).items()
    ]
    first = group[0].setup
    # A group has one model. Without settings, the name is the one that released versions gave.
    model = [first.model.places] if first.model else []
    return f"{first.optimizer.name.replace('/', ' ')} {digest(setups, budget, *model)}"


@dataclass(frozen=True)
class Candidates:
    """Each setup at each of its rates and seeds."""

    rates: Rates
    seeds: Sequence[int]

    def records(self, trainer: Trainer) -> list[Record]:
        """Returns a new record for each candidate."""
        return [
            Record(setup, rate, seed)
            for setup, rates in self.rates.items()
            for seed in trainer.seeds_of(setup.entrant, self.seeds)
            for rate in rates
        ]


class OutOfTime(BaseException):
    """The time limit is reached. Like Ctrl-C, it passes the handlers of one run's errors."""


class Stopping(ABC):
    """A way of stopping, which says when a run ends and which runs follow."""

    @abstractmethod
    def waves(self, trainer: Trainer, records: list[Record], extension: int) -> Iterator[Wave]:
        """Divides one round's runs into waves that fit in memory."""

    @abstractmethod
    def judge(self, readings: Mapping[Record, Reading | None], check: int) -> None:
        """Notes each reading in its record, and gives a fate to those that are not to go on."""

    @abstractmethod
    def more(self, trainer: Trainer, records: list[Record], extension: int) -> Candidates | None:
        """Returns the candidates for the next round, or None if the search is over."""

    @abstractmethod
    def in_order(self, records: list[Record]) -> list[Record]:
        """Returns the runs by entrant, setup, seed and rate. Given rates keep their order."""

    def release(self) -> None:  # noqa: B027
        """Frees what is no longer needed after a wave."""

    def halt(self, cause: BaseException) -> bool:
        """Ends the runs that are under way, and returns whether there is a result to hand back."""
        return False


def search(
    trainer: Trainer, candidates: Candidates, stopping: Stopping, progress: Progress | None = None
) -> list[Record]:
    """Trains the candidates, and those that `stopping` adds in later rounds. Returns all runs."""
    records: list[Record] = []
    this_round: Candidates | None = candidates
    extension = 0
    try:
        while this_round:
            new = this_round.records(trainer)
            finished: list[Record] = []
            for wave in stopping.waves(trainer, new, extension):
                done, share = len(finished) / len(new), len(wave.records) / len(new)
                show = progress and _within(partial(progress, extension), done, share)
                _train(trainer, stopping, wave, show)
                finished += wave.records
                trainer.release(records + finished)
                stopping.release()
            records += new
            this_round = stopping.more(trainer, records, extension)
            extension += 1
    except (KeyboardInterrupt, OutOfTime) as cause:
        if not stopping.halt(cause):
            raise
    return stopping.in_order(records)


def _train(
    trainer: Trainer, stopping: Stopping, wave: Wave, show: Callable[[float], None] | None
) -> None:
    """Takes a wave from check to check, until each of its runs has a fate or is at its end."""
    reached, checks = trainer.begin(wave), trainer.checks
    for check in range(reached + 1, checks + 1):
        running = [record for record in wave.records if not record.fate]
        if not running:
            break
        readings = trainer.train(check, show and _within(show, (check - 1) / checks, 1 / checks))
        stopping.judge(dict.fromkeys(running) | readings, check)
        trainer.keep(check)


def _within(show: Callable[[float], None], start: float, share: float) -> Callable[[float], None]:
    """Returns a callback for a part of the work, which begins at `start` and has this `share`."""
    return lambda done: show(start + share * done)
