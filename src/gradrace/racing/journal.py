"""The checkpoint. A job is the same tasks every time, and each keeps a page of how far it got."""

from __future__ import annotations

import glob
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gradrace.problems.problem import Array
from gradrace.results.errors import InputError
from gradrace.results.stored import Format

CHECKPOINT = Format("checkpoint", 1, "what --checkpoint writes; name a new file to start afresh")
# The earliest checkpoints lack this setting, and open without it.
ARITHMETIC = "the checksum of your rule's code"
# Saves are this far apart, and further where they would take more than this share of the time.
_SECONDS_APART, _SHARE_OF_TIME = 1.0, 0.1

Entry = Mapping[str, Array]


class Journal:
    def __init__(self, path: Path, settings: dict[str, str]) -> None:
        """`settings` is everything that the result depends on, as it would be shown to the user."""
        self._path, self._settings = path, settings
        self._entries: dict[int, Entry] = {}
        self._pages, self._due, self._changed = 0, 0.0, False
        resumed = path.exists()
        if resumed:
            stored, self._entries = CHECKPOINT.read(path, _contents)
            _refuse_differences(path, stored, settings)
        for draft in path.resolve().parent.glob(f".{glob.escape(path.resolve().name[:40])}.*.part"):
            draft.unlink(missing_ok=True)
        if not resumed:
            self._save()

    def next_page(self) -> Page:
        self._pages += 1
        return Page(self, self._pages, self._entries.get(self._pages))

    def write(self, page: int, entry: Entry) -> None:
        self._entries[page], self._changed = entry, True
        if time.monotonic() >= self._due:
            self._save()

    def close(self) -> None:
        if self._changed:
            self._save()

    def _save(self) -> None:
        began, self._changed = time.monotonic(), False
        pages = self._entries.items()
        arrays = {f"{page}/{name}": own for page, entry in pages for name, own in entry.items()}
        CHECKPOINT.write(self._path, {"settings": self._settings}, arrays)
        self._due = (now := time.monotonic()) + max(_SECONDS_APART, (now - began) / _SHARE_OF_TIME)


@dataclass(frozen=True)
class Page:
    _journal: Journal
    _number: int
    # What an earlier process wrote here.
    earlier: Entry | None

    def write(self, entry: Entry) -> None:
        """The arrays must not change afterwards."""
        self._journal.write(self._number, entry)


def within(entry: Entry, prefix: str) -> dict[str, Array]:
    return {
        name.removeprefix(prefix): own for name, own in entry.items() if name.startswith(prefix)
    }


def _contents(
    description: Any, arrays: dict[str, Array]
) -> tuple[dict[str, str], dict[int, Entry]]:
    pages = {int(name.partition("/")[0]) for name in arrays}
    return dict(description["settings"]), {page: within(arrays, f"{page}/") for page in pages}


def _refuse_differences(path: Path, stored: dict[str, str], settings: dict[str, str]) -> None:
    changes = [
        f"{name} was {stored.get(name, 'not given')}, and is now {settings.get(name, 'not given')}"
        for name in dict.fromkeys([*settings, *stored])
        if stored.get(name) != settings.get(name) and (name in stored or name != ARITHMETIC)
    ]
    if changes:
        # Other settings may change the data's checksum too, so that comes last and only alone.
        changes = [own for own in changes if not own.startswith("the data")] or changes
        raise InputError(
            f"the checkpoint {path} belongs to another job: {'; '.join(changes[:3])}. "
            "Go back to that, or name a new file."
        )
