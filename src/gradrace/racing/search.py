"""The one search. A trainer trains the candidates, and a way of stopping says which go on."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from operator import attrgetter
from typing import NamedTuple

from gradrace.base.checks import check_run_count
from gradrace.base.fingerprints import digest
from gradrace.racing import grid, tuning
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
    # How often each run is scored, at even steps through its budget.
    checks: int
    # How many rates a first grid has.
    grid_size: int
    # Whether runs cost so little that more of them hardly matter.
    is_cheap = False

    @abstractmethod
    def first_grid(self, setup: Setup) -> Sequence[float]: ...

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
        """Lets runs at their best recall what they have learnt, and saves the checkpoint."""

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


class Stopping(ABC):
    # How many rates a grid grows by, and whether it is also made finer around its best rate.
    more_rates: int
    refines: bool

    @abstractmethod
    def waves(self, trainer: Trainer, records: list[Record], extension: int) -> Iterator[Wave]: ...

    @abstractmethod
    def judge(
        self, readings: Mapping[Record, Reading | None], every: Sequence[Record], check: int
    ) -> None:
        """Notes each reading in its record, and gives a fate to those that are not to go on."""

    def release(self, records: Sequence[Record]) -> None:  # noqa: B027
        """Called with all records so far, after each wave."""


@dataclass(frozen=True)
class Candidates:
    """Each setup at each of its rates and seeds."""

    rates: Mapping[Setup, Sequence[float]]
    seeds: Sequence[int]
    # Whether grids may grow.
    grows: bool = False
    # Under --tune, a plain race's rates so far. It is part of the search, so never does better.
    plain: dict[Setup, list[float]] = field(default_factory=dict)

    @classmethod
    def of(
        cls, trainer: Trainer, entrants: Sequence[Entrant], seeds: Sequence[int], tune: bool = False
    ) -> Candidates:
        untuned = entrants
        if tune:
            problem, effort = trainer.ranking.problem, 8 if trainer.is_cheap else 4
            entrants = [tuning.tuned(problem, each, effort) for each in entrants]
        count = 0
        for entrant in entrants:
            given = entrant.setup_count * len(entrant.rates or ())
            gridded = max(entrant.setup_count, entrant.effort) * trainer.grid_size
            count += (given or gridded) * len(trainer.seeds_of(entrant, seeds))
        check_run_count(count)
        rates, plain_rates = dict[Setup, Sequence[float]](), dict[Setup, list[float]]()
        for entrant, plain in zip(entrants, untuned, strict=True):
            # Tuning moves far from its first rates anyway, so all its setups share a grid.
            first = trainer.first_grid(plain.first) if tune and not entrant.rates else ()
            shared = entrant.rates or (first and tuning.denser(entrant, first))
            rates |= {setup: shared or trainer.first_grid(setup) for setup in entrant.setups}
            plain_rates |= {tuning.untuned(entrant, one): [*first] for one in plain.setups if first}
        return cls(rates, seeds, not all(entrant.rates for entrant in entrants), plain_rates)

    def records(self, trainer: Trainer) -> list[Record]:
        return [
            Record(setup, rate, seed)
            for setup, rates in self.rates.items()
            for seed in trainer.seeds_of(setup.entrant, self.seeds)
            for rate in rates
        ]


def search(
    trainer: Trainer, candidates: Candidates, stopping: Stopping, progress: Progress | None = None
) -> list[Record]:
    """The runs by entrant, setup and seed, and then by rate: as given, or rising in a grid."""
    records: list[Record] = []
    for extension in range(grid.MOST_EXTENSIONS + 1):
        new, done = candidates.records(trainer), 0
        for wave in stopping.waves(trainer, new, extension):
            records += wave.records
            for check in range(trainer.begin(wave) + 1, trainer.checks + 1):
                if not (running := [record for record in wave.records if not record.fate]):
                    break
                share = len(wave.records) / len(new) / trainer.checks
                before = done / len(new) + (check - 1) * share
                show = progress and partial(_show, progress, extension, before, share)
                readings = trainer.train(check, show)
                stopping.judge(dict.fromkeys(running) | readings, records, check)
                trainer.keep(check)
            stopping.release(records)
            trainer.release(records)
            done += len(wave.records)
        # Waves may have had another order.
        records[len(records) - len(new) :] = new
        if not candidates.grows:
            return records
        if extension == grid.MOST_EXTENSIONS:
            break
        if not (rates := _more_rates(trainer, stopping, records, extension, candidates.plain)):
            break
        candidates = replace(candidates, rates=rates)
    return _in_order(records)


def _show(progress: Progress, extension: int, before: float, share: float, part: float) -> None:
    progress(extension, before + share * part)


def _more_rates(
    trainer: Trainer,
    stopping: Stopping,
    records: Sequence[Record],
    extension: int,
    plain: dict[Setup, list[float]],
) -> dict[Setup, Sequence[float]]:
    """Each grid grows by its own runs alone, so that no entrant depends on who else entered."""
    ranking, more = trainer.ranking, dict[Setup, Sequence[float]]()
    gridded = [one for one in records if one.entrant.rates is None]
    alive = {one.setup for one in gridded if one.fate != "failed"}
    gridded = [one for one in gridded if one.setup in alive]
    trials = grouped(ranking.trials(gridded), attrgetter("typical.setup"))
    tried = {setup: [trial.typical.rate for trial in each] for setup, each in trials.items()}
    # With halving, every setup's grid grows as in a plain race, tuned or not.
    tunes = bool(plain) and stopping.refines
    grids = {setup: plain[setup] for setup in tried if setup in plain} if tunes else tried
    fields = ([one for one in trials[at] if one.typical.rate in grids[at]] for at in grids)
    bests = {trial.typical.setup: trial.typical.rate for trial in ranking.bests(fields)}
    refines = stopping.refines and trainer.is_cheap and extension < grid.REFINEMENTS
    for setup, rates in grids.items():
        if refines or grid.at_edge(rates, bests.get(setup)):
            further = grid.more_rates(rates, bests.get(setup))[: stopping.more_rates]
            more[setup] = [rate for rate in further if rate not in tried[setup]]
            rates += further
    owned = grouped(tried if tunes else (), attrgetter("entrant"))
    for trial in ranking.bests(
        [one for at in each for one in trials[at]] for each in owned.values()
    ):
        known = {at: [*tried[at], *more.get(at, ())] for at in owned[trial.typical.entrant]}
        spent = sum(len(more.get(setup, ())) for setup in known)
        for setup, around in tuning.refined(trial.typical, known, extension, spent).items():
            more[setup] = [*more.get(setup, ()), *around]
    return {setup: rates for setup, rates in more.items() if rates}


def _in_order(records: list[Record]) -> list[Record]:
    ordered = []
    for entrant, runs in grouped(records, attrgetter("setup.entrant")).items():
        for of_setup in grouped(runs, attrgetter("setup")).values():
            ordered += (
                of_setup if entrant.rates else sorted(of_setup, key=attrgetter("seed", "rate"))
            )
    return ordered
