"""Converts a checkpoint of format 1, in which 0.3.0 numbered its entries in the order of work.

Opening such a file checks it and sets its entries aside. A job claims them as it comes to them,
through `migrations/release_0_3.py`.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gradrace.base.arrays import Array
from gradrace.base.stored import Entry, within

# An array's type and shape.
_Layout = tuple[str, tuple[int, ...]]

# A setting of every job that began with 0.3.0, which must keep that release's defaults.
MARK = "the defaults of 0.3.0"
# The value of a setting that was not noted, and so matches any.
_UNKNOWN = "unknown"
_NOT_ALWAYS_NOTED = "your rule's code", "args", "your rank_by function"
_PREFIX = "format 1, page "


def migrate(description: Any, arrays: dict[str, Array]) -> None:
    """Checks the arrays, sets them aside and marks the job.

    The file's checksum left out their types and shapes, so those must be what 0.3.0 always wrote.
    """
    for name, array in arrays.items():
        if (array.dtype.name, array.shape) not in _layouts(name, arrays):
            raise ValueError
    for name in list(arrays):
        arrays[_PREFIX + name] = arrays.pop(name)
    unknown = {f"the checksum of {name}": _UNKNOWN for name in _NOT_ALWAYS_NOTED}
    description["settings"] = unknown | description["settings"] | {MARK: "on"}


def unknown_settings(stored: Mapping[str, str]) -> set[str]:
    """Returns the names of the checksums that the file did not note."""
    return {
        name
        for name, value in stored.items()
        if name.startswith("the checksum of") and value == _UNKNOWN
    }


class Unclaimed:
    """The numbered entries that no runs of the job have claimed yet."""

    def __init__(self, entries: Mapping[str, Entry]) -> None:
        numbers = sorted(int(name.removeprefix(_PREFIX)) for name in entries if _PREFIX in name)
        pages = [entries[f"{_PREFIX}{number}"] for number in numbers]
        self._checked = [page for page in pages if "check" in page]
        self._groups = [
            within(page, f"{at}/")
            for page in pages
            for at in range(sum(name.endswith("/positions") for name in page))
            if "check" not in page
        ]

    def first(self, rates: Array) -> Entry | None:
        """Claims the next runs that went to the end at these first rates of a grid.

        They were stored in the job's order.
        """
        fitting = [np.array_equal(group["rates"], rates) for group in self._groups]
        if not any(fitting):
            return None
        found, *self._groups = self._groups[fitting.index(True) :]
        return found

    def grown(self, rates: Array) -> list[Entry]:
        """Returns all saved runs at these rates of a grown grid.

        They were stored in the order of a ranking, so they may be any entrant's.
        """
        groups = (group for group in self._groups if np.array_equal(group["rates"], rates))
        return [group for group in groups if len(group["history"]) > 1]

    def wave(
        self, rates: Sequence[float], groups: Sequence[Sequence[int]], extension: int
    ) -> list[Entry]:
        """Claims the next wave of runs that were checked on the way, as an entry for each group.

        `groups` holds the runs' places in the wave.
        """
        page = self._checked.pop(0) if self._checked else None
        # Another release may have ranked the runs otherwise, and grown a grid by other rates.
        if not page or (extension and not np.array_equal(page.get("rates", ()), rates)):
            return []
        entries: list[Entry] = []
        for places in groups:
            entry = {"check": page["check"]}
            for at, place in enumerate(places):
                record = within(page, f"card{place}/")
                entry |= {f"record{at}/{name}": array for name, array in record.items()}
                entry |= within(page, f"runs{place}/")
            entries.append(entry)
        return entries


def _layouts(name: str, arrays: dict[str, Array]) -> list[_Layout]:
    """Returns each type and shape that 0.3.0 could have given the array of this name."""
    folder, _, kind = name.rpartition("/")
    kind, array = kind.partition(".")[0], arrays[name]
    length = len(array) if array.ndim else 0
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
            return [("float64", (length, array.shape[-1]))]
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
