"""Tells which release began a checkpoint, and picks the classes that behave as it did."""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING

from gradrace.engine import format_1, format_2
from gradrace.engine.checkpoint import Checkpoint, stored_settings
from gradrace.problems.problem import Behaviour
from gradrace.racing.recipes import Lineup

if TYPE_CHECKING:
    from gradrace.fitting.data import Data


@dataclass(frozen=True)
class Release:
    """The release that began a job. Without arguments, it is this one."""

    # The settings that mark its checkpoints, and stay in them for good.
    marks: dict[str, str] = field(default_factory=dict)
    checkpoint_class: type[Checkpoint] = Checkpoint
    # For each of today's kinds of data, the subclass that stands in for it.
    data_classes: dict[type[Data], type[Data]] = field(default_factory=dict)
    # Who takes part in a PyTorch race.
    lineup_class: type[Lineup] = Lineup

    def data(self, data: Data) -> Data:
        """Returns data that has not been used yet, as that release would divide it."""
        if stand_in := self.data_classes.get(type(data)):
            return stand_in(**{each.name: getattr(data, each.name) for each in fields(data)})
        return data

    def checkpoint(
        self, path: Path, settings: dict[str, str], behaviour: Behaviour | None
    ) -> Checkpoint:
        """Opens the job's checkpoint, or begins one."""
        return self.checkpoint_class(path, settings | self.marks, behaviour)


def release_of(checkpoint: Path | None) -> Release:
    """Returns the release that began this checkpoint, which is this one if there is no file."""
    stored = stored_settings(checkpoint) if checkpoint and checkpoint.exists() else {}
    marks = {name: stored[name] for name in (format_1.MARK, format_2.MARK) if name in stored}
    if not marks:
        return Release()
    # These load Polars, which most jobs do without.
    from gradrace.migrations import release_0_3, release_0_4

    if format_1.MARK in marks:
        return Release(
            marks, release_0_3.NumberedCheckpoint, release_0_3.DATA_CLASSES, release_0_4.Lineup04
        )
    return Release(marks, Checkpoint, release_0_4.DATA_CLASSES, release_0_4.Lineup04)
