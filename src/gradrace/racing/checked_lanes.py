"""The trainer for the built-in network, whose runs are scored on the way."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction

import numpy as np

from gradrace.base.arrays import Array
from gradrace.base.stored import Entry, within
from gradrace.engine.advance import Resources
from gradrace.engine.runs import Runs
from gradrace.problems.network import NetworkProblem
from gradrace.racing.entrants import Entrant
from gradrace.racing.lanes import LaneTrainer
from gradrace.racing.ranking import Ranking
from gradrace.racing.records import Reading, Record
from gradrace.racing.search import Wave


class CheckedLaneTrainer(LaneTrainer[NetworkProblem]):
    """Scores runs at evenly spaced checks. Their records hold the scores and their best model."""

    # It writes the checkpoint at its checks, and never between two segments.
    _saver = None

    def __init__(
        self,
        ranking: Ranking[NetworkProblem],
        resources: Resources,
        score: Callable[[Array], float] | None,
        checks: int,
        name: str = "",
    ) -> None:
        """`score` is the user's own measure of a run's parameters."""
        super().__init__(ranking, resources, name)
        self._score = score
        self.marks = [Fraction(check + 1, checks) for check in range(checks)]

    def seeds_of(self, entrant: Entrant, seeds: Sequence[int]) -> Sequence[int]:
        """Returns all the seeds, since a seed also draws the first weights."""
        return seeds

    def begin(self, wave: Wave) -> int:
        self._groups, self._live = wave.groups, []
        entries = self._saved_entries(wave)
        for group, entry in zip(wave.groups, entries, strict=False):
            _restore(group, entry)
        check = int(entries[-1]["check"]) if entries else 0
        if check >= self.checks:
            return check
        for place, group in enumerate(wave.groups):
            if running := [record for record in group if not record.fate]:
                runs = self.fresh_runs(running)
                self._live.append((running, runs.restored(entries[place]) if entries else runs))
        return check

    def train(self, check: int, progress: Callable[[float], None] | None) -> dict[Record, Reading]:
        # A time limit may interrupt between two checks only, once there is a first to hand back.
        if progress and check > 1:
            progress(0)
        readings = super().train(check, None)
        if self._score:
            for record, position in self._positions():
                if np.isfinite(readings[record].loss):
                    readings[record] = readings[record]._replace(score=self._score(position))
        return readings

    def keep(self, check: int) -> None:
        for record, position in self._positions():
            if record.is_at_its_best:
                record.recall = position.copy().view
        checkpoint = self._resources.checkpoint
        if check and checkpoint:
            running = self._running() if check < self.checks else []
            arrays = {group[0]: runs for group, runs in running}
            checkpoint.write(
                {self.entry_name(group): _entry(group, arrays, check) for group in self._groups}
            )

    def release(self, records: Sequence[Record]) -> None:
        self._live = []

    def _positions(self) -> list[tuple[Record, Array]]:
        """Returns each live run with its present parameters."""
        return [
            pair for group, runs in self._live for pair in zip(group, runs.positions.T, strict=True)
        ]

    def _marks(self, batch_size: int | None) -> tuple[Array, bool]:
        """Returns no history for the engine to keep, since the checks are the history."""
        return np.zeros(1, np.int64), False

    def _saved_entries(self, wave: Wave) -> list[Entry]:
        """Returns the checkpoint's entry for each of the wave's groups, or none at all."""
        checkpoint = self._resources.checkpoint
        if not checkpoint:
            return []
        checkpoint.prepare(self, wave)
        return checkpoint.together(map(self.entry_name, wave.groups))


def _entry(group: Sequence[Record], arrays: Mapping[Record, Runs], check: int) -> Entry:
    """Returns a group's entry. `arrays` has those of its live runs, under the first of them."""
    entry = {"check": np.array(check)}
    for index, record in enumerate(group):
        stored = record.stored()
        if record.recall:
            stored["model"] = record.position
        entry |= {f"record{index}/{name}": array for name, array in stored.items()}
        if record in arrays:
            entry |= arrays[record].stored()
    return entry


def _restore(group: Sequence[Record], entry: Entry) -> None:
    """Gives the records the checks and the best models that the group's entry holds."""
    for index, record in enumerate(group):
        stored = within(entry, f"record{index}/")
        record.restore(stored)
        record.recall = stored["model"].view if "model" in stored else None
