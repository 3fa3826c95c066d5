"""Calls of a user's function: the exceptions that they raise, and samples that identify it."""

import dis
import re
import traceback
from collections.abc import Callable, Mapping

import numpy as np

from gradrace.base.arrays import Array

# How `math` words it, before and since Python 3.14, and how a NaN is refused.
_OUT_OF_DOMAIN = re.compile(r"math domain|^expected a .*(input|number)|\bnans?\b|\binfs?\b", re.I)
_RAISE = dis.opmap["RAISE_VARARGS"]


def is_domain_error(error: Exception) -> bool:
    """Arithmetic failed, or some code chose to refuse the point.

    A ValueError from any other built-in operation, such as on unequal shapes, is a bug.
    """
    if isinstance(error, ArithmeticError) or _OUT_OF_DOMAIN.search(str(error)):
        return True
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    assert last
    code = last.tb_frame.f_code
    # Cython's frames have no instructions to look at.
    return code.co_filename.endswith(".pyx") or code.co_code[last.tb_lasti] == _RAISE


def place_of(error: Exception) -> str:
    """The last line that ran in the function's own file, rather than one inside a library."""
    _, *frames = ((frame.f_code, line) for frame, line in traceback.walk_tb(error.__traceback__))
    for code, line in reversed(frames):
        if code.co_filename == frames[0][0].co_filename:
            return f"at line {line} of {code.co_filename}"
    return "in compiled code"


# So many calls are kept each time that their count grows e-fold, or fewer if they are large.
_MOST_PER_FOLD, _NUMBERS_PER_FOLD = 32, 2**16


class Samples:
    """Some of a function's calls, by which a checkpoint tells whether it was edited."""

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

    def resume(
        self, stored: Mapping[str, Array], function: Callable[[Array], Array | float]
    ) -> bool:
        """Takes over the stored samples, and says whether the function still gives them."""
        points, results = list(stored["points"]), list(stored["results"])
        pairs = zip(points, results, strict=True)
        with np.errstate(all="ignore"):
            same = all(np.array_equal(function(at), result, equal_nan=True) for at, result in pairs)
        self._points, self._results = points, results
        self._calls, self._due = stored["counts"].tolist()
        return same
