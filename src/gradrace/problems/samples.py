"""Some of the calls of a user's function. They tell it from another, whatever it closes over."""

from collections.abc import Callable, Mapping

import numpy as np

from gradrace.problems.problem import Array

# So many calls are kept each time that their count grows e-fold, or fewer if they are large.
_MOST_PER_FOLD, _NUMBERS_PER_FOLD = 32, 2**16


class Samples:
    def __init__(self, variables: int) -> None:
        self._per_fold = min(_NUMBERS_PER_FOLD // variables + 1, _MOST_PER_FOLD)
        self._points: list[Array] = []
        self._results: list[Array] = []
        self._calls = self._due = 0

    def note(self, point: Array, result: Array | float) -> None:
        self._calls += 1
        if self._calls >= self._due:
            self._due = self._calls + 1 + self._calls // self._per_fold
            self._points.append(point.copy())
            self._results.append(np.array(result))

    def stored(self) -> dict[str, Array]:
        return {
            "points": np.array(self._points),
            "results": np.array(self._results),
            "counts": np.array([self._calls, self._due]),
        }

    def go_on_from(
        self, stored: Mapping[str, Array], function: Callable[[Array], Array | float]
    ) -> bool:
        """Whether the function still gives the stored results."""
        points, results = list(stored["points"]), list(stored["results"])
        pairs = zip(points, results, strict=True)
        with np.errstate(all="ignore"):
            same = all(np.array_equal(function(at), own, equal_nan=True) for at, own in pairs)
        self._points, self._results = points, results
        self._calls, self._due = stored["counts"].tolist()
        return same
