"""Runs that all go to the end, in grids of rates that grow around the best."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter

from gradrace.base.checks import check_run_count
from gradrace.racing import grid, tuning
from gradrace.racing.entrants import Entrant, Setup
from gradrace.racing.lanes import is_dear
from gradrace.racing.ranking import grouped
from gradrace.racing.records import Reading, Record
from gradrace.racing.search import Candidates, Stopping, Trainer, Wave


@dataclass(frozen=True)
class ToTheEnd(Stopping):
    """Each run is scored once, when its budget is spent."""

    ceiling: float
    # Those of grids that may grow.
    seeds: Sequence[int] = ()
    # Under --tune, a plain race's rates so far. It is part of the search, so never does better.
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
        """The first candidates, and the stopping that grows their grids."""
        untuned, problem = entrants, trainer.ranking.problem
        if tune:
            entrants = [
                tuning.tuned(problem, one, 8 if trainer.is_cheap else 4) for one in entrants
            ]
        count = 0
        for entrant in entrants:
            given = entrant.setup_count * len(entrant.rates or ())
            gridded = max(entrant.setup_count, entrant.effort) * grid.FIRST_RATES
            count += (given or gridded) * len(trainer.seeds_of(entrant, seeds))
        check_run_count(count)
        rates, plain_rates = dict[Setup, Sequence[float]](), dict[Setup, list[float]]()
        for entrant, plain in zip(entrants, untuned, strict=True):
            # Tuning moves far from its first rates anyway, so all its setups share a grid.
            first = first_grid(plain.first) if tune and not entrant.rates else ()
            shared = entrant.rates or (first and tuning.denser(entrant, first))
            rates |= {setup: shared or first_grid(setup) for setup in entrant.setups}
            plain_rates |= {tuning.untuned(entrant, one): [*first] for one in plain.setups if first}
        grows = not all(entrant.rates for entrant in entrants)
        return Candidates(rates, seeds), cls(problem.ceiling, seeds if grows else (), plain_rates)

    def waves(self, trainer: Trainer, records: list[Record], extension: int) -> Iterator[Wave]:
        waves: list[list[list[Record]]] = [[]]
        filled = 0.0
        for group in trainer.groups(records):
            room = trainer.room(group[0].setup)
            # A power of two leaves no lane empty.
            most = len(group) if len(group) <= room else 1 << room.bit_length() - 1
            for part in (group[first : first + most] for first in range(0, len(group), most)):
                if waves[-1] and filled + len(part) / room > 1:
                    waves.append([])
                    filled = 0.0
                waves[-1].append(part)
                filled += len(part) / room
        return (Wave([one for part in wave for one in part], wave, extension) for wave in waves)

    def judge(self, readings: Mapping[Record, Reading | None], check: int) -> None:
        for record, reading in readings.items():
            assert reading
            record.result = reading
            if not -math.inf < reading.loss <= self.ceiling:
                record.fate = "diverged"

    def more(self, trainer: Trainer, records: list[Record], extension: int) -> Candidates | None:
        """Each grid grows by its own runs alone, so that no entrant depends on who else entered."""
        if not self.seeds or extension == grid.MOST_EXTENSIONS:
            return None
        ranking, plain, more = trainer.ranking, self.plain, dict[Setup, Sequence[float]]()
        gridded = [one for one in records if one.entrant.rates is None]
        trials = grouped(ranking.trials(gridded), attrgetter("typical.setup"))
        tried = {setup: [trial.typical.rate for trial in each] for setup, each in trials.items()}
        grids = {setup: plain[setup] for setup in tried if setup in plain} if plain else tried
        fields = ([one for one in trials[at] if one.typical.rate in grids[at]] for at in grids)
        bests = {trial.typical.setup: trial.typical.rate for trial in ranking.bests(fields)}
        refines = trainer.is_cheap and extension < grid.REFINEMENTS
        is_coarse = is_dear(ranking)
        for setup, rates in grids.items():
            if is_coarse or refines or grid.at_edge(rates, bests.get(setup)):
                further = (grid.beside if is_coarse else grid.more_rates)(rates, bests.get(setup))
                more[setup] = [rate for rate in further if rate not in tried[setup]]
                rates += further
        owned = grouped(tried if plain else (), attrgetter("entrant"))
        for trial in ranking.bests(
            [one for at in each for one in trials[at]] for each in owned.values()
        ):
            known = {at: [*tried[at], *more.get(at, ())] for at in owned[trial.typical.entrant]}
            spent = sum(len(more.get(setup, ())) for setup in known)
            for setup, around in tuning.refined(trial.typical, known, extension, spent).items():
                more[setup] = [*more.get(setup, ()), *around]
        more = {setup: rates for setup, rates in more.items() if rates}
        return Candidates(more, self.seeds) if more else None

    def in_order(self, records: list[Record]) -> list[Record]:
        return by_entrant(records) if self.seeds else records


def by_entrant(records: Sequence[Record]) -> list[Record]:
    """In the order of their first runs, and then by setup and seed. A grid's rates rise."""
    ordered = []
    for entrant, runs in grouped(records, attrgetter("setup.entrant")).items():
        for of_setup in grouped(runs, attrgetter("setup")).values():
            ordered += (
                of_setup if entrant.rates else sorted(of_setup, key=attrgetter("seed", "rate"))
            )
    return ordered
