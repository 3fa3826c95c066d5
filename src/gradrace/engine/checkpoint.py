"""The checkpoint: the job's identity, and a named entry for each piece of work that it began."""

from __future__ import annotations

import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gradrace.base.arrays import Array
from gradrace.base.errors import InputError
from gradrace.base.files import remove_drafts
from gradrace.base.messages import translated
from gradrace.base.stored import Entry, Format, within
from gradrace.engine import format_1, format_2
from gradrace.facts import checkpoints as facts
from gradrace.facts.fact import Fact
from gradrace.problems.problem import Behaviour

CHECKPOINT = Format(
    "checkpoint",
    "{path} is not a gradrace checkpoint, or is cut off or damaged. A checkpoint is what "
    "--checkpoint writes; name a new file to start afresh.",
    "{path} is a safetensors file, but not a gradrace checkpoint.",
    (format_1.migrate, format_2.migrate),
    last_in_header=1,
)
_SAMPLES = "samples of the function"
# Saves are this far apart, and further where they would take more than this share of the time.
_SECONDS_APART, _SHARE_OF_TIME = 1.0, 0.1


class Checkpoint:
    """A file that a job saves its work to, and goes on from after an interruption."""

    def __init__(self, path: Path, settings: dict[str, str], behaviour: Behaviour | None) -> None:
        """Opens the file, or begins it. `settings` is all that the result depends on, as text."""
        self._path, self._settings, self._behaviour = path, settings, behaviour
        self._due, self._changed, exists = 0.0, False, path.exists()
        stored, self.entries = CHECKPOINT.read(path, _contents) if exists else (settings, {})
        self.refuse(self._differences(stored, settings))
        # Without samples, only taking a function's first steps again can confirm the job.
        self.in_doubt = bool(exists and behaviour and _SAMPLES not in self.entries)
        if behaviour and _SAMPLES in self.entries:
            self.refuse(behaviour.changes_since(self.entries[_SAMPLES]))
        if exists:
            remove_drafts(path.resolve())
        else:
            self._save()

    def refuse(self, changes: Sequence[Fact]) -> None:
        """Raises an error if anything has changed since the checkpoint was made."""
        if changes:
            raise InputError(
                "the checkpoint {path} belongs to another job: {changes:semicolons}. "
                "Go back to that, or name a new file.",
                path=self._path,
                changes=changes[:3],
            )

    def prepare(self, trainer: Any, wave: Any) -> None:
        """Is called before a wave's entries are looked up, so that a migration can supply them."""

    def network_plan(self, ranking: Any, options: Any) -> Any:
        """Returns None, unless a migration dictates which runs a network's race has."""
        return None

    def slot(self, name: str) -> Slot:
        """Returns the entry of this name, to read and to write."""
        return Slot(self, name, self.entries.get(name))

    def together(self, names: Iterable[str]) -> list[Entry]:
        """Returns these entries if all were written at the same check, and otherwise none."""
        found = [self.entries.get(name, {}) for name in names]
        return found if all(found) and len({int(entry["check"]) for entry in found}) == 1 else []

    def write(self, entries: Mapping[str, Entry]) -> None:
        """Adds entries, which reach the file together. Their arrays must not change afterwards."""
        self.entries |= entries
        self._changed = True
        if time.monotonic() >= self._due:
            self._save()

    def close(self) -> None:
        """Saves whatever has not reached the file yet."""
        if self._changed:
            self._save()

    def _differences(self, stored: dict[str, str], settings: dict[str, str]) -> list[Fact]:
        names = dict.fromkeys([*settings, *stored])
        changed = [name for name in names if stored.get(name) != settings.get(name)]
        # Other settings may change the data's checksum too, so that is named only if it is alone.
        causes = [name for name in changed if not name.startswith("the data")] or changed
        return [_change(name, stored.get(name), settings.get(name)) for name in causes]

    def _save(self) -> None:
        began, self._changed = time.monotonic(), False
        if self._behaviour:
            self.entries[_SAMPLES] = self._behaviour.samples()
        arrays = {
            f"{name}/{key}": array
            for name, entry in self.entries.items()
            for key, array in entry.items()
        }
        CHECKPOINT.write(self._path, {"settings": self._settings}, arrays)
        now = time.monotonic()
        self._due = now + max(_SECONDS_APART, (now - began) / _SHARE_OF_TIME)


@dataclass(frozen=True)
class Slot:
    """One entry of a checkpoint."""

    checkpoint: Checkpoint
    name: str
    # What an earlier process wrote here.
    earlier: Entry | None

    def write(self, entry: Entry) -> None:
        self.checkpoint.write({self.name: entry})


def stored_settings(path: Path) -> dict[str, str]:
    """Returns the settings of the job that a checkpoint belongs to."""
    return CHECKPOINT.read(path, _contents)[0]


def _contents(
    description: Any, arrays: dict[str, Array]
) -> tuple[dict[str, str], dict[str, Entry]]:
    names = {name.partition("/")[0] for name in arrays}
    return dict(description["settings"]), {name: within(arrays, f"{name}/") for name in names}


def _change(setting: str, before: str | None, now: str | None) -> Fact:
    setting = translated(setting)
    if before is not None and now is not None:
        return facts.SettingChanged(setting=setting, before=before, now=now)
    if before is not None:
        return facts.SettingRemoved(setting=setting, before=before)
    return facts.SettingAdded(setting=setting, now=str(now))
