"""All that is known of checkpoints in format 1, which numbered their entries in the order of work.

Opening such a file checks it and sets its entries aside. A job claims them as it comes to them.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gradrace.base.arrays import Array

Entry = Mapping[str, Array]
# An array's type and shape.
_Layout = tuple[str, tuple[int, ...]]

# A job that format 1 began keeps its split, its classes and its Huber's delta.
OLD_DEFAULTS = "the defaults of 0.3.0"
# A network's search keeps its rates, the highest of a grid, and a fit of one its optimizers.
OLD_NETWORK_RATES = 12
OLD_NETWORK_FIT = {"optimizer": ["adam", "nesterov", "rmsprop"], "schedule": "cosine"}
# The value of a setting that was not noted, and so matches any.
UNKNOWN = "unknown"
_NOT_ALWAYS_NOTED = "your rule's code", "args", "your rank_by function"
_PREFIX = "format 1, page "


def migrate(description: Any, arrays: dict[str, Array]) -> None:
    """Its checksum left out the arrays' types and shapes, so they must be what it always wrote."""
    for name, array in arrays.items():
        if (array.dtype.name, array.shape) not in _layouts(name, arrays):
            raise ValueError
    for name in list(arrays):
        arrays[_PREFIX + name] = arrays.pop(name)
    unknown = {f"the checksum of {name}": UNKNOWN for name in _NOT_ALWAYS_NOTED}
    description["settings"] = unknown | description["settings"] | {OLD_DEFAULTS: "on"}


def within(entry: Entry, prefix: str) -> dict[str, Array]:
    return {
        name.removeprefix(prefix): array for name, array in entry.items() if name.startswith(prefix)
    }


class Unclaimed:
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
        """Runs that went to the end, at their first rates. These lie in the job's order."""
        fitting = [np.array_equal(group["rates"], rates) for group in self._groups]
        if not any(fitting):
            return None
        found, *self._groups = self._groups[fitting.index(True) :]
        return found

    def grown(self, rates: Array) -> list[Entry]:
        """The same at later rates. They lie in the order of a ranking, so may be anyone's."""
        groups = (group for group in self._groups if np.array_equal(group["rates"], rates))
        return [group for group in groups if len(group["history"]) > 1]

    def wave(
        self, rates: Sequence[float], groups: Sequence[Sequence[int]], extension: int
    ) -> list[Entry]:
        """Runs that were checked on the way. `groups` holds their places in the wave."""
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
