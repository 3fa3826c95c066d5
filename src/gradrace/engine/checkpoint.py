"""The checkpoint: the job's identity, and a named entry for each piece of work that it began."""

from __future__ import annotations

import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gradrace.base.arrays import Array
from gradrace.base.errors import InputError
from gradrace.base.files import remove_drafts
from gradrace.base.stored import Format
from gradrace.engine import format_1
from gradrace.engine.format_1 import OLD_DEFAULTS, UNKNOWN, Entry, within
from gradrace.problems.problem import Behaviour

# A setting of every job that began with 0.4.0 or earlier, which must keep its held-out rows.
OLD_SPLITS = "the way that 0.4.0 held out rows"


def _from_2(description: Any, arrays: dict[str, Array]) -> None:
    description["settings"][OLD_SPLITS] = "on"


CHECKPOINT = Format(
    "checkpoint",
    "what --checkpoint writes; name a new file to start afresh",
    (format_1.migrate, _from_2),
    last_in_header=1,
)
_SAMPLES = "samples of the function"
# Saves are this far apart, and further where they would take more than this share of the time.
_SECONDS_APART, _SHARE_OF_TIME = 1.0, 0.1


class Checkpoint:
    def __init__(self, path: Path, settings: dict[str, str], behaviour: Behaviour | None) -> None:
        """`settings` is everything that the result depends on, as it would be shown to the user."""
        self._path, self._settings, self._behaviour = path, settings, behaviour
        self._due, self._changed, exists = 0.0, False, path.exists()
        stored, self.entries = CHECKPOINT.read(path, _contents) if exists else (settings, {})
        self.unclaimed = format_1.Unclaimed(self.entries)
        self.refuse(_differences(stored, settings))
        # Without samples, only taking a function's first steps again can confirm the job.
        self.in_doubt = bool(exists and behaviour and _SAMPLES not in self.entries)
        if behaviour and _SAMPLES in self.entries:
            self.refuse(behaviour.changes_since(self.entries[_SAMPLES]))
        if exists:
            remove_drafts(path.resolve())
        else:
            self._save()

    @property
    def has_old_defaults(self) -> bool:
        return OLD_DEFAULTS in self._settings

    def refuse(self, changes: list[str]) -> None:
        if changes:
            raise InputError(
                f"the checkpoint {self._path} belongs to another job: {'; '.join(changes[:3])}. "
                "Go back to that, or name a new file."
            )

    def slot(self, name: str) -> Slot:
        return Slot(self, name, self.entries.get(name))

    def together(self, names: Iterable[str]) -> list[Entry]:
        """These entries if they were all written at the same check, and otherwise none."""
        found = [self.entries.get(name, {}) for name in names]
        return found if all(found) and len({int(entry["check"]) for entry in found}) == 1 else []

    def write(self, entries: Mapping[str, Entry]) -> None:
        """They reach the file together. Their arrays must not change afterwards."""
        self.entries |= entries
        self._changed = True
        if time.monotonic() >= self._due:
            self._save()

    def close(self) -> None:
        if self._changed:
            self._save()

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
        self._due = (now := time.monotonic()) + max(_SECONDS_APART, (now - began) / _SHARE_OF_TIME)


@dataclass(frozen=True)
class Slot:
    """One entry of a checkpoint."""

    checkpoint: Checkpoint
    name: str
    # What an earlier process wrote here.
    earlier: Entry | None

    def write(self, entry: Entry) -> None:
        self.checkpoint.write({self.name: entry})


def inherited_settings(path: Path | None) -> dict[str, str]:
    """Returns the settings that mark a checkpoint as begun by an earlier release."""
    stored = CHECKPOINT.read(path, _contents)[0] if path and path.exists() else {}
    return {name: stored[name] for name in (OLD_DEFAULTS, OLD_SPLITS) if name in stored}


def _contents(
    description: Any, arrays: dict[str, Array]
) -> tuple[dict[str, str], dict[str, Entry]]:
    names = {name.partition("/")[0] for name in arrays}
    return dict(description["settings"]), {name: within(arrays, f"{name}/") for name in names}


def _differences(stored: dict[str, str], settings: dict[str, str]) -> list[str]:
    changes = [
        f"{name} was {stored.get(name, 'not given')}, and is now {settings.get(name, 'not given')}"
        for name in dict.fromkeys([*settings, *stored])
        if stored.get(name) != settings.get(name)
        and not (name.startswith("the checksum of") and stored.get(name) == UNKNOWN)
    ]
    # Other settings may change the data's checksum too, so that comes last and only alone.
    return [change for change in changes if not change.startswith("the data")] or changes
