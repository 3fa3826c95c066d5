"""When runs stop: all at the end of the budget, or the poorer ones early, by halving."""

import math
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

import numpy as np

from gradrace.racing import grid
from gradrace.racing.entrants import Setup
from gradrace.racing.ranking import Ranking, Trial, grouped
from gradrace.racing.records import Reading, Record
from gradrace.racing.search import Stopping, Trainer, Wave

# After this share of the budget, a setup keeps this share of its rates, and at most so many.
_RUNGS = ((1 / 10, 3 / 8, 5), (1 / 5, 1 / 4, 3), (2 / 5, 0, 1))
# A run stops once it has not done better for this share of the checks, and at least so many.
_PATIENCE, _FEWEST_CHECKS_WAITED = 1 / 4, 10


@dataclass(frozen=True)
class ToTheEnd(Stopping):
    """Each run is scored once, when its budget is spent."""

    ceiling: float
    more_rates, refines = grid.MORE_RATES, True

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

    def judge(
        self, readings: Mapping[Record, Reading | None], every: Sequence[Record], check: int
    ) -> None:
        for record, reading in readings.items():
            assert reading
            record.result = reading
            if not -math.inf < reading.loss <= self.ceiling:
                record.fate = "diverged"


@dataclass(frozen=True)
class Halving(Stopping):
    """Runs count by their best check on the way, and each setup's poorer rates drop out."""

    ranking: Ranking
    checks: int
    # These keep every rate to the end, and hand back their last model and not their best.
    exempt: Container[str]
    # How many rates each setup began with.
    _quotas: dict[Setup, int] = field(default_factory=dict)
    more_rates, refines = grid.MORE_RATES // 2, False

    def waves(self, trainer: Trainer, records: list[Record], extension: int) -> Iterator[Wave]:
        """Middle rates go first: they set the bar that later waves must clear."""
        trials, room = list[list[Record]](), math.inf
        for setup, runs in grouped(records, attrgetter("setup")).items():
            seeds = grouped(runs, attrgetter("rate"))
            distances = np.abs(np.log(list(seeds)) - np.log(list(seeds)).mean())
            trials += [list(seeds.values())[at] for at in distances.argsort(kind="stable")]
            self._quotas.setdefault(setup, len(seeds))
            room = min(room, trainer.room(setup) // len(trials[-1]))
        for first in range(0, len(trials), most := max(int(room), 1)):
            wave = [record for trial in trials[first : first + most] for record in trial]
            yield Wave(wave, trainer.groups(wave), extension)

    def judge(
        self, readings: Mapping[Record, Reading | None], every: Sequence[Record], check: int
    ) -> None:
        for record, reading in readings.items():
            self._note(record, reading)
        for share, kept, most in _RUNGS:
            if check != math.ceil(share * self.checks - 1e-9) or check == self.checks:
                continue
            for setup, trials in self._ranked(every, "setup", check).items():
                count = min(max(math.ceil(kept * self._quotas[setup]), 1), most)
                for record in (one for trial in trials[count:] for one in trial.runs):
                    if record in readings and not record.fate:
                        record.fate = "dropped"

    def release(self, records: Sequence[Record]) -> None:
        """Each entrant keeps the models of its best trial alone."""
        for trials in self._ranked(records, "entrant").values():
            beaten = (trial for trial in trials if trial.order > trials[0].order)
            for record in (one for trial in beaten for one in trial.runs):
                record.recall = None

    def _note(self, record: Record, reading: Reading | None) -> None:
        if reading is None:
            record.fate, record.result = "failed", Reading(0, math.nan)
            return
        order, is_first = self.ranking.order_of, not record.readings
        waited = len(record.readings) - record.kept
        record.readings += (reading,)
        if not -math.inf < reading.loss <= self.ranking.problem.ceiling:
            record.fate, record.result = "diverged", reading
        elif is_first or self._is_exempt(record) or order(reading) <= order(record.result):
            record.result = reading
        elif waited >= max(_PATIENCE * self.checks, _FEWEST_CHECKS_WAITED):
            record.fate = "stopped" if len(record.readings) < self.checks else None

    def _is_exempt(self, record: Record) -> bool:
        return record.entrant.label in self.exempt

    def _ranked(
        self, records: Sequence[Record], by: str, checks: int = 0
    ) -> dict[Any, list[Trial]]:
        """For each setup or entrant that is not exempt, its trials from the best."""
        trials = self.ranking.trials(
            [one for one in records if not self._is_exempt(one)], (), checks
        )
        return grouped(sorted(trials, key=attrgetter("order")), attrgetter(f"typical.{by}"))
