"""How long runs go on, and after which steps their history is recorded."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from gradrace.base.arrays import Array
from gradrace.problems.problem import Problem

MOST_MARKS = 400
_FEWEST_MARKS = 32
_PATH_BYTES = 48 * 2**20
_WIDEST_PATH = 2**15
_FORMULA_STEPS = 10_000
_PYTHON_STEPS = 1000
# Rows times parameters, and the epochs that a table up to that size gets by default.
_EPOCHS_BY_SIZE = ((1e4, 1000), (1.5e6, 100), (1e7, 20), (np.inf, 5))
_NETWORK_EPOCHS = ((3e6, 200), (1e8, 60), (2e9, 20), (np.inf, 5))


@dataclass(frozen=True)
class Budget:
    amount: int
    unit: Literal["steps", "epochs"]

    @classmethod
    def default(cls, problem: Problem) -> "Budget":
        if not problem.rows:
            return cls(_PYTHON_STEPS if problem.in_python else _FORMULA_STEPS, "steps")
        size = problem.effort(None) - 20
        by_size = _NETWORK_EPOCHS if problem.is_network else _EPOCHS_BY_SIZE
        return cls(next(epochs for most, epochs in by_size if size <= most), "epochs")

    def steps_per_unit(self, problem: Problem, batch_size: int | None) -> int:
        return problem.steps_per_epoch(batch_size) if self.unit == "epochs" else 1


def thinned(end: int, most: int) -> Array:
    """At most `most` whole numbers from 0 to `end`: all at first, then ever further apart."""
    if end < most:
        return np.arange(end + 1)
    dense = most // 4
    sparse = np.geomspace(dense, end, most - dense).round().astype(np.int64)
    return np.unique(np.concatenate([np.arange(dense), sparse[:-1], [end]]))


def can_keep_paths(problem: Problem) -> bool:
    return len(problem.start) <= _WIDEST_PATH and not (problem.is_network or problem.in_parallel)


def plan_history(problem: Problem, runs: int) -> tuple[int, bool]:
    """How many marks each run gets, and whether they can hold its path."""
    affordable = _PATH_BYTES // (runs * problem.start.nbytes) * can_keep_paths(problem)
    return min(max(affordable, _FEWEST_MARKS), MOST_MARKS), affordable >= _FEWEST_MARKS


def marks(amount: int, steps_per_unit: int, most: int, within_units: bool) -> Array:
    """Whole units are the same for every entrant. Marks within them show the first steps."""
    whole = thinned(amount, most // 2 if within_units else most) * steps_per_unit
    return np.union1d(whole, thinned(amount * steps_per_unit, most // 2)) if within_units else whole
