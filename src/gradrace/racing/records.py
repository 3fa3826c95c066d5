"""The record of one run: its candidate, how it ended, and how its loss went on the way."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from gradrace.base.arrays import Array
from gradrace.base.errors import InputError
from gradrace.engine.runs import Runs
from gradrace.problems.problem import Compiled, Problem
from gradrace.racing.entrants import Entrant, Setup

Fate = Literal["dropped", "stopped", "diverged", "failed", "interrupted"]
# Checkpoints store a fate as its index here.
_FATES: tuple[Fate | None, ...] = (None, "dropped", "stopped", "diverged", "failed")
# Losses are worked out for about so many bytes of points at a time.
_BYTES_AT_ONCE = 2**25


class Reading(NamedTuple):
    """A run's scores after so many steps."""

    step: int
    loss: float
    validation_loss: float | None = None
    # On the held-out rows if there are any, else on the training rows.
    accuracy: float | None = None
    # By the user's own measure, in which higher is better.
    score: float | None = None

    def of(self, measure: str) -> float:
        """Returns its value by this measure, or NaN if it has none."""
        value = getattr(self, measure.replace("-", "_"))
        return math.nan if value is None else float(value)

    def by(self, measure: str) -> float:
        """Returns its value by this measure as a key to sort by, so that lower is better."""
        value = getattr(self, measure.replace("-", "_"))
        if value is None or not math.isfinite(value):
            return math.inf
        return float(-value if measure in ("accuracy", "score") else value)


@dataclass(eq=False, slots=True)
class Record:
    """One run: a setup at one rate and one seed, and all that is known of its training."""

    setup: Setup
    rate: float
    seed: int
    # The scores of the model that it hands back.
    result: Reading = Reading(0, math.nan)  # noqa: RUF009
    # Each check on the way, if it had any.
    readings: tuple[Reading, ...] = ()
    # None while it runs, and if it used its whole budget.
    fate: Fate | None = None
    error: Exception | None = None
    # The arrays that it shares with other runs, where those hold its history.
    runs: Runs | None = None
    index: int = 0
    # Returns what it learnt, where `runs` does not hold that.
    recall: Callable[[], Any] | None = None
    # The loss at each mark, and which of them are known: all would cost more than the training.
    curve: tuple[Array, Array] | None = None
    # For a network, its result by parts of the rows, which show the noise.
    parts: Array | None = None

    @property
    def entrant(self) -> Entrant:
        return self.setup.entrant

    @property
    def loss(self) -> float:
        return self.result.loss

    @property
    def diverged(self) -> bool:
        return self.fate in ("diverged", "failed")

    @property
    def taken(self) -> int:
        """The number of steps that it has taken."""
        return (self.readings[-1] if self.readings else self.result).step

    @property
    def kept(self) -> int:
        """The index of its result among its readings."""
        return next((at for at, one in enumerate(self.readings) if one.step == self.result.step), 0)

    @property
    def is_at_its_best(self) -> bool:
        """Whether it would hand back its last check. A dropped run wins if the others diverge."""
        is_last = bool(self.readings) and self.result is self.readings[-1]
        return is_last and self.fate in (None, "dropped")

    @property
    def learnt(self) -> Any:
        """Its parameters or its PyTorch weights. None where they were let go."""
        if self.recall or not self.runs:
            return self.recall and self.recall()
        return self.runs.positions[:, self.index]

    @property
    def position(self) -> Array:
        """Its parameters, in the units of training."""
        return np.asarray(self.learnt)

    @property
    def marks(self) -> Array:
        """The steps that its history belongs to."""
        if not self.runs:
            return np.array([0, *(reading.step for reading in self.readings)])
        marks = self.runs.recipe.marks
        return marks[: marks.searchsorted(self.taken, side="right")]

    @property
    def path(self) -> Array | None:
        """Its positions as (parameters, marks), or None if they were not kept."""
        if not (self.runs and self.runs.recipe.keeps_path):
            return None
        return self.runs.history[: len(self.marks), :, self.index].T

    def stored(self) -> dict[str, Array]:
        """Returns what its checks found, as arrays for a checkpoint."""
        rows = [[np.nan if value is None else value for value in one] for one in self.readings]
        return {
            "readings": np.reshape(np.array(rows, float), (-1, len(Reading._fields))),
            "present": np.array([value is not None for value in self.result]),
            "marks": np.array([self.kept, _FATES.index(self.fate)]),
        }

    def restore(self, stored: Mapping[str, Array]) -> None:
        """Takes its checks and its fate from what `stored` returned."""
        rows = np.where(stored["present"], stored["readings"], np.array(None)).tolist()
        self.readings = tuple(Reading(int(step), *others) for step, *others in rows)
        kept, fate = stored["marks"].tolist()
        self.fate = _FATES[fate]
        if self.fate != "failed":
            self.result = self.readings[kept]


def checked_score(value: Any) -> float:
    """Returns what the user's own measure gave, which must be a finite number."""
    score = float(value)
    if not math.isfinite(score):
        raise InputError("the rank_by function gave {score}, and not a finite number.", score=score)
    return score


def losses_at(problem: Problem, wanted: Sequence[tuple[Record, Any]]) -> list[Array]:
    """Returns each run's losses at the marks with these indices."""
    asked = [(record, np.asarray(marks, np.int64)) for record, marks in wanted]
    # Other problems' runs keep no path, so all their losses are known.
    if compiled := problem.compiled():
        for batch in _unknown_in_batches(compiled, asked):
            _evaluate(compiled, batch)
    return [_curve(problem, record)[0][marks] for record, marks in asked]


def _unknown_in_batches(
    problem: Problem, asked: Sequence[tuple[Record, Array]]
) -> Iterator[list[tuple[Record, Array]]]:
    """Yields the marks whose loss is unknown, in batches that share one pass over the data."""
    at_once = _BYTES_AT_ONCE // (8 * problem.size) + 1
    batch, size = [], 0
    for record, marks in asked:
        _, is_known = _curve(problem, record)
        unknown = marks[~is_known[marks]]
        for first in range(0, len(unknown), at_once):
            part = unknown[first : first + at_once]
            batch.append((record, part))
            size += len(part)
            if size >= at_once:
                yield batch
                batch, size = [], 0
    if batch:
        yield batch


def _curve(problem: Problem, record: Record) -> tuple[Array, Array]:
    """Returns the run's loss at each mark, and a flag for each that says whether it is known."""
    if not record.curve:
        runs, is_known = record.runs, True
        if not runs:
            losses = np.array([problem.start_loss, *(one.loss for one in record.readings)])
        elif runs.recipe.keeps_path:
            losses, is_known = np.zeros(len(runs.history)), False
        else:
            losses = runs.history[:, record.index]
        record.curve = losses, np.full(len(losses), is_known)
    return record.curve


def _evaluate(problem: Compiled, batch: Sequence[tuple[Record, Array]]) -> None:
    """Works out the losses at these marks from the runs' paths, and notes them in the curves."""
    points = [one.runs.history[marks, :, one.index] for one, marks in batch if one.runs]
    found, first = problem.evaluate(np.concatenate(points).T), 0
    for record, marks in batch:
        losses, is_known = _curve(problem, record)
        losses[marks], is_known[marks] = found[first : first + len(marks)], True
        first += len(marks)
