"""The checkpoint. A job is the same tasks every time, and each keeps a page of how far it got."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from gradrace.base.arrays import Array
from gradrace.base.errors import InputError
from gradrace.base.files import remove_drafts
from gradrace.base.stored import Format

# Earlier checkpoints lack these settings, and open without them.
ARITHMETIC = "the checksum of your rule's code"
ARGUMENTS = "the checksum of args"
RANKING = "the checksum of your rank_by function"
# A job that version 1 began keeps its split, its classes and its Huber's delta.
OLD_DEFAULTS = "the defaults of 0.3.0"
# Tasks' pages count from 1.
_WITNESS_PAGE = "0"
# Saves are this far apart, and further where they would take more than this share of the time.
_SECONDS_APART, _SHARE_OF_TIME = 1.0, 0.1

Entry = Mapping[str, Array]
# An array's type and shape.
_Layout = tuple[str, tuple[int, ...]]


def _from_1(description: Any, arrays: dict[str, Array]) -> None:
    """Its checksum left out the arrays' types and shapes, so they must be what it always wrote."""
    for name, array in arrays.items():
        if (array.dtype.name, array.shape) not in _layouts_in_1(name, arrays):
            raise ValueError
    description["settings"][OLD_DEFAULTS] = "on"


def _layouts_in_1(name: str, arrays: dict[str, Array]) -> list[_Layout]:
    folder, _, kind = name.rpartition("/")
    kind, own = kind.partition(".")[0], arrays[name]
    length = len(own) if own.ndim else 0
    match kind:
        case "step" | "check":
            return [("int64", ())]
        case "marks" | "counts":
            return [("int64", (2,))]
        case "left":
            return [("float64", ())]
        case "present":
            return [("bool", (5,))]
        case "readings":
            return [("float64", (length, 5))]
        case "rates":
            return [("float64", (length,))]
        case "weights":
            return [("float64", (length, own.shape[-1]))]
        case "hessian":
            return [("float64", (length, length)), ("float64", (0,))]
        case "model":
            return [("float32", (length,)), ("float64", (length,))]
    runs, positions = len(arrays[f"{folder}/rates"]), arrays[f"{folder}/positions"]
    weights = positions.dtype.name, (len(positions), runs)
    layouts: dict[str, list[_Layout]] = {
        "taken": [("int64", (runs,))],
        "carry": [("float64", (runs,))],
        "positions": [("float32", weights[1]), ("float64", weights[1])],
        "params": [weights],
        "state": [weights],
        "history": [(weights[0], (length, *weights[1])), ("float64", (length, runs))],
    }
    return layouts[kind]


CHECKPOINT = Format(
    "checkpoint",
    "what --checkpoint writes; name a new file to start afresh",
    (_from_1,),
    last_in_header=1,
)


class Witness(Protocol):
    """A part of the job that is known only by how it behaves."""

    def testimony(self) -> Entry: ...

    def changes_since(self, testimony: Entry) -> list[str]: ...


class Journal:
    def __init__(
        self, path: Path, settings: dict[str, str], witness: Witness | None = None
    ) -> None:
        """`settings` is everything that the result depends on, as it would be shown to the user."""
        self._path, self._settings, self._witness = path, settings, witness
        self._entries: dict[str, Entry] = {}
        self._pages, self._due, self._changed = Counter[str](), 0.0, False
        # Version 1 heard no witness, so only taking its first steps again can confirm the job.
        self.in_doubt = False
        if not path.exists():
            self._save()
            return
        stored, self._entries = CHECKPOINT.read(path, _contents)
        self.refuse(_differences(stored, settings))
        if witness and (testimony := self._entries.get(_WITNESS_PAGE)):
            self.refuse(witness.changes_since(testimony))
        elif witness:
            self.in_doubt = True
        remove_drafts(path.resolve())

    def refuse(self, changes: list[str]) -> None:
        if changes:
            raise InputError(
                f"the checkpoint {self._path} belongs to another job: {'; '.join(changes[:3])}. "
                "Go back to that, or name a new file."
            )

    def next_page(self, series: str = "") -> Page:
        """Each series counts its own pages."""
        self._pages[series] += 1
        return Page(self, key := f"{series}{self._pages[series]}", self._entries.get(key))

    def write(self, page: str, entry: Entry) -> None:
        self._entries[page], self._changed = entry, True
        if time.monotonic() >= self._due:
            self._save()

    def close(self) -> None:
        if self._changed:
            self._save()

    def _save(self) -> None:
        began, self._changed = time.monotonic(), False
        if self._witness:
            self._entries[_WITNESS_PAGE] = self._witness.testimony()
        pages = self._entries.items()
        arrays = {f"{page}/{name}": own for page, entry in pages for name, own in entry.items()}
        CHECKPOINT.write(self._path, {"settings": self._settings}, arrays)
        self._due = (now := time.monotonic()) + max(_SECONDS_APART, (now - began) / _SHARE_OF_TIME)


@dataclass(frozen=True)
class Page:
    journal: Journal
    _key: str
    # What an earlier process wrote here.
    earlier: Entry | None

    def write(self, entry: Entry) -> None:
        """The arrays must not change afterwards."""
        self.journal.write(self._key, entry)


def has_old_defaults(path: Path) -> bool:
    return path.exists() and CHECKPOINT.read(path, lambda own, _: OLD_DEFAULTS in own["settings"])


def within(entry: Entry, prefix: str) -> dict[str, Array]:
    return {
        name.removeprefix(prefix): own for name, own in entry.items() if name.startswith(prefix)
    }


def _contents(
    description: Any, arrays: dict[str, Array]
) -> tuple[dict[str, str], dict[str, Entry]]:
    pages = {name.partition("/")[0] for name in arrays}
    return dict(description["settings"]), {page: within(arrays, f"{page}/") for page in pages}


def _differences(stored: dict[str, str], settings: dict[str, str]) -> list[str]:
    changes = [
        f"{name} was {stored.get(name, 'not given')}, and is now {settings.get(name, 'not given')}"
        for name in dict.fromkeys([*settings, *stored])
        if stored.get(name) != settings.get(name)
        and (name in stored or name not in (ARITHMETIC, ARGUMENTS, RANKING))
    ]
    # Other settings may change the data's checksum too, so that comes last and only alone.
    return [own for own in changes if not own.startswith("the data")] or changes
