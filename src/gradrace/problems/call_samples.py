"""Remembers calls of a Python function, so that a checkpoint can tell whether it was edited."""

from collections.abc import Callable, Mapping

import numpy as np

from gradrace.base.arrays import Array

# So many calls are kept each time that their count grows e-fold, or fewer if they are large.
_MOST_PER_FOLD, _NUMBERS_PER_FOLD = 32, 2**16


class CallSamples:
    """Some of a function's arguments and results: all of the first, and ever fewer of the later."""

    def __init__(self, variables: int) -> None:
        self._per_fold = min(_NUMBERS_PER_FOLD // variables + 1, _MOST_PER_FOLD)
        self._points: list[Array] = []
        self._results: list[Array] = []
        self._calls = self._due = 0

    def note(self, point: Array, result: Array | float) -> None:
        """Counts a call, and keeps it if one is due."""
        self._calls += 1
        if self._calls >= self._due:
            self._due = self._calls + 1 + self._calls // self._per_fold
            self._points.append(point.copy())
            self._results.append(np.array(result))

    def stored(self) -> dict[str, Array]:
        """Returns the samples as arrays, for a checkpoint."""
        return {
            "points": np.array(self._points),
            "results": np.array(self._results),
            "counts": np.array([self._calls, self._due]),
        }

    def resume(
        self, stored: Mapping[str, Array], function: Callable[[Array], Array | float]
    ) -> bool:
        """Takes over the stored samples, and returns whether the function still gives them."""
        points, results = list(stored["points"]), list(stored["results"])
        pairs = zip(points, results, strict=True)
        with np.errstate(all="ignore"):
            same = all(np.array_equal(function(at), result, equal_nan=True) for at, result in pairs)
        self._points, self._results = points, results
        self._calls, self._due = stored["counts"].tolist()
        return same
