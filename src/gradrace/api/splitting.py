"""The options that say which rows of a table are held out."""

import os
import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from gradrace.api.options import DataOptions
from gradrace.fitting.splits import Split, hashed, lots_of_rows
from gradrace.problems.problem import Array
from gradrace.problems.rows import Chunk
from gradrace.results.errors import InputError
from gradrace.rules.settings import Range, to_number, to_whole_number

_HELD_OUT, _FEWEST_ROWS_TO_HOLD_OUT = 0.2, 10
# A smaller table is scored by cross-validation.
_FOLDS, _FEWEST_ROWS_FOR_ONE_SPLIT, _MOST_FOLDS = 5, 1000, 100


@dataclass(frozen=True)
class Splitting:
    by: Split
    # Of the rows to hold out, or None where the user gave others.
    share: float | None
    folds: int

    @classmethod
    def of(cls, options: DataOptions, rows: int, is_network: bool, may_fold: bool) -> "Splitting":
        """Unasked, rows are held out where a model scores itself, and for a network."""
        if options.group is not None and options.time is not None:
            raise InputError("give --group or --time, not both.")
        by: Split = (
            "groups" if options.group is not None else "rows" if options.time is None else "time"
        )
        if options.cv is not None:
            if options.validation is not None:
                raise InputError("give --cv or --validation, not both.")
            if is_network:
                raise InputError("a network stops by its held-out rows, so it takes no --cv.")
            return cls(by, 0.0, to_whole_number("--cv", options.cv, 2, _MOST_FOLDS))
        if _is_data(given := options.validation):
            return cls(by, None, 0)
        if given is not None:
            Range(0, 1, high_allowed=False).check(
                "--validation", share := to_number("--validation", given)
            )
            return cls(by, share, 0)
        if (rows < _FEWEST_ROWS_TO_HOLD_OUT and by == "rows") or not (options.scores or is_network):
            return cls(by, 0.0, 0)
        small = rows < _FEWEST_ROWS_FOR_ONE_SPLIT and by != "time"
        # A fifth of the groups may be one or two.
        if may_fold and not is_network and (small or by == "groups"):
            return cls(by, 0.0, _FOLDS)
        return cls(by, _HELD_OUT, 0)

    def tags(
        self,
        rows: Chunk,
        lines: Array,
        keys: Array | None,
        times: Array,
        total: float,
        classes: bool,
    ) -> tuple[Array, bool]:
        """Each row's lot and line, and whether rows coincide by nature.

        `keys` are the rows' groups or times, and `times` a sorted sample of all rows' times.
        """
        natural = False
        if keys is None:
            lots, natural = lots_of_rows(rows, lines, total, classes)
        else:
            lots = (
                hashed(keys)
                if self.by == "groups"
                else np.searchsorted(times, keys) / (len(times) + 1)
            )
        return np.column_stack([lots, lines]), natural

    def latest(self, times: Array) -> float:
        """The lowest lot that is held out. Rows of one time stay together."""
        if times[0] == times[-1]:
            raise InputError("--time has one value only, so no rows are later than others.")
        first = np.searchsorted(
            times, times[min(round((1 - (self.share or 0)) * len(times)), len(times) - 1)]
        )
        return float(first or np.searchsorted(times, times[0], "right")) / (len(times) + 1)


def _is_data(given: Any) -> bool:
    if isinstance(given, str):
        return not re.fullmatch(r"\s*[-+]?[\d.]+([eE][-+]?\d+)?\s*", given)
    return isinstance(given, tuple | list | os.PathLike) or hasattr(given, "columns")
