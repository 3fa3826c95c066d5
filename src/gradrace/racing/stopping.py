"""Runs that all go to the end, in grids of rates that grow around the best."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter

from gradrace.base.checks import check_run_count
from gradrace.racing import grid, tuning
from gradrace.racing.effort import is_costly
from gradrace.racing.entrants import Entrant, Setup
from gradrace.racing.ranking import Trial, grouped
from gradrace.racing.records import Reading, Record
from gradrace.racing.search import Candidates, Rates, Stopping, Trainer, Wave


@dataclass(frozen=True)
class ToTheEnd(Stopping):
    """The way of stopping in which each run is scored once, when its budget is spent."""

    # A loss above this has blown up.
    ceiling: float
    # The seeds for further rounds. It is empty where no grid may grow.
    seeds: Sequence[int] = ()
    # Under --tune, the grids that a plain race would have by now. They are part of the search, so
    # that tuning never does worse.
    plain: dict[Setup, list[float]] = field(default_factory=dict)

    @classmethod
    def with_grids(
        cls,
        trainer: Trainer,
        first_grid: Callable[[Setup], Sequence[float]],
        entrants: Sequence[Entrant],
        seeds: Sequence[int],
        tune: bool,
    ) -> tuple[Candidates, ToTheEnd]:
        """Returns the first candidates, and the stopping that grows their grids."""
        untuned, problem = entrants, trainer.ranking.problem
        if tune:
            effort = tuning.CHEAP_EFFORT if trainer.is_cheap else tuning.EFFORT
            entrants = [tuning.tuned(problem, entrant, effort) for entrant in entrants]
        check_run_count(
            sum(_first_trials(one) * len(trainer.seeds_of(one, seeds)) for one in entrants)
        )
        rates: dict[Setup, Sequence[float]] = {}
        plain_rates: dict[Setup, list[float]] = {}
        for entrant, plain in zip(entrants, untuned, strict=True):
            if entrant.rates:
                rates |= dict.fromkeys(entrant.setups, entrant.rates)
            elif tune:
                # Tuning moves far from its first rates anyway, so all its setups share a grid.
                shared = first_grid(plain.first)
                rates |= dict.fromkeys(entrant.setups, tuning.denser(entrant, shared))
                plain_rates |= {tuning.untuned(entrant, one): list(shared) for one in plain.setups}
            else:
                rates |= {setup: first_grid(setup) for setup in entrant.setups}
        grows = not all(entrant.rates for entrant in entrants)
        return Candidates(rates, seeds), cls(problem.ceiling, seeds if grows else (), plain_rates)

    def waves(self, trainer: Trainer, records: list[Record], extension: int) -> Iterator[Wave]:
        waves: list[list[list[Record]]] = [[]]
        # The share of the memory that the last wave takes.
        filled = 0.0
        for group in trainer.groups(records):
            room = trainer.room(group[0].setup)
            for part in _parts(group, room):
                if waves[-1] and filled + len(part) / room > 1:
                    waves.append([])
                    filled = 0.0
                waves[-1].append(part)
                filled += len(part) / room
        for groups in waves:
            yield Wave([run for group in groups for run in group], groups, extension)

    def judge(self, readings: Mapping[Record, Reading | None], check: int) -> None:
        for record, reading in readings.items():
            assert reading
            record.result = reading
            if not -math.inf < reading.loss <= self.ceiling:
                record.fate = "diverged"

    def more(self, trainer: Trainer, records: list[Record], extension: int) -> Candidates | None:
        """Grows each grid by its own runs alone, so that no entrant depends on the others."""
        if not self.seeds or extension == grid.MOST_EXTENSIONS:
            return None
        gridded = [record for record in records if record.entrant.rates is None]
        trials = grouped(trainer.ranking.trials(gridded), attrgetter("typical.setup"))
        more = self._grown(trainer, trials, extension)
        if self.plain:
            for setup, rates in _tuned_further(trainer, trials, more, extension).items():
                more[setup] = [*more.get(setup, ()), *rates]
        more = {setup: rates for setup, rates in more.items() if rates}
        return Candidates(more, self.seeds) if more else None

    def _grown(
        self, trainer: Trainer, trials: Mapping[Setup, list[Trial]], extension: int
    ) -> dict[Setup, list[float]]:
        """Returns the rates that a plain race adds to its grids, apart from those tried."""
        tried = {setup: _rates_of(each) for setup, each in trials.items()}
        grids = tried
        if self.plain:
            grids = {setup: self.plain[setup] for setup in tried if setup in self.plain}
        on_grids = (
            [trial for trial in trials[setup] if trial.typical.rate in rates]
            for setup, rates in grids.items()
        )
        bests = {best.typical.setup: best.typical.rate for best in trainer.ranking.bests(on_grids)}
        refines = trainer.is_cheap and extension < grid.REFINEMENTS
        is_coarse = is_costly(trainer.ranking)
        more = {}
        for setup, rates in grids.items():
            best = bests.get(setup)
            if is_coarse or refines or grid.at_edge(rates, best):
                further = grid.beside(rates, best) if is_coarse else grid.more_rates(rates, best)
                more[setup] = [rate for rate in further if rate not in tried[setup]]
                if self.plain:
                    self.plain[setup] += further
        return more

    def in_order(self, records: list[Record]) -> list[Record]:
        return by_entrant(records) if self.seeds else records


def by_entrant(records: Sequence[Record]) -> list[Record]:
    """Returns the runs by entrant and by setup, as they first came. A grid's rates rise."""
    ordered = []
    for entrant, runs in grouped(records, attrgetter("setup.entrant")).items():
        for of_setup in grouped(runs, attrgetter("setup")).values():
            if not entrant.rates:
                of_setup.sort(key=attrgetter("seed", "rate"))
            ordered += of_setup
    return ordered


def _first_trials(entrant: Entrant) -> int:
    """Returns how many pairs of setup and rate the entrant has in the first round."""
    if entrant.rates:
        return entrant.setup_count * len(entrant.rates)
    return max(entrant.setup_count, entrant.effort) * grid.FIRST_RATES


def _parts(group: list[Record], room: int) -> list[list[Record]]:
    """Divides a group into parts of at most `room` runs."""
    if len(group) <= room:
        return [group]
    # A power of two leaves no lane empty.
    size = 2 ** (room.bit_length() - 1)
    return [group[first : first + size] for first in range(0, len(group), size)]


def _tuned_further(
    trainer: Trainer, trials: Mapping[Setup, list[Trial]], planned: Rates, extension: int
) -> Rates:
    """Returns settings and rates around each entrant's best, beside those already `planned`."""
    setups_of = grouped(trials, attrgetter("entrant"))
    of_entrants = (
        [trial for setup in setups for trial in trials[setup]] for setups in setups_of.values()
    )
    more: dict[Setup, Sequence[float]] = {}
    for best in trainer.ranking.bests(of_entrants):
        setups = setups_of[best.typical.entrant]
        known = {setup: [*_rates_of(trials[setup]), *planned.get(setup, ())] for setup in setups}
        spent = sum(len(planned.get(setup, ())) for setup in setups)
        more |= tuning.refined(best.typical, known, extension, spent)
    return more


def _rates_of(trials: Sequence[Trial]) -> list[float]:
    return [trial.typical.rate for trial in trials]
