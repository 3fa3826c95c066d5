"""The record of one run: its candidate, how it ended, and how its loss went on the way."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from gradrace.base.arrays import Array
from gradrace.base.errors import InputError
from gradrace.engine.runs import Runs
from gradrace.problems.problem import Compiled, Problem
from gradrace.racing.entrants import Entrant, Setup

Fate = Literal["dropped", "stopped", "diverged", "failed", "interrupted"]
# Checkpoints hold a place in this.
_FATES: tuple[Fate | None, ...] = (None, "dropped", "stopped", "diverged", "failed")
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
        value = getattr(self, measure.replace("-", "_"))
        return math.nan if value is None else float(value)

    def by(self, measure: str) -> float:
        """Lower is better."""
        value = getattr(self, measure.replace("-", "_"))
        if value is None or not math.isfinite(value):
            return math.inf
        return float(-value if measure in ("accuracy", "score") else value)


@dataclass(eq=False, slots=True)
class Record:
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
    # Gives what it learnt, where `runs` does not hold that.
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
        return (self.readings[-1] if self.readings else self.result).step

    @property
    def kept(self) -> int:
        """The place of its result among its readings."""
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
        """(parameters, marks), where that was kept."""
        if not (self.runs and self.runs.recipe.keeps_path):
            return None
        return self.runs.history[: len(self.marks), :, self.index].T

    def stored(self) -> dict[str, Array]:
        """What its checks found, for a checkpoint."""
        rows = [[np.nan if value is None else value for value in one] for one in self.readings]
        return {
            "readings": np.reshape(np.array(rows, float), (-1, len(Reading._fields))),
            "present": np.array([value is not None for value in self.result]),
            "marks": np.array([self.kept, _FATES.index(self.fate)]),
        }

    def restore(self, stored: Mapping[str, Array]) -> None:
        rows = np.where(stored["present"], stored["readings"], np.array(None)).tolist()
        self.readings = tuple(Reading(int(step), *others) for step, *others in rows)
        kept, fate = stored["marks"].tolist()
        self.fate = _FATES[fate]
        if self.fate != "failed":
            self.result = self.readings[kept]


def checked_score(value: Any) -> float:
    if not math.isfinite(score := float(value)):
        raise InputError(f"the rank_by function gave {score}, and not a finite number.")
    return score


def losses_at(problem: Problem, wanted: Sequence[tuple[Record, Any]]) -> list[Array]:
    """Each run's losses at the marks with these indices. The points share passes over the data."""
    at_once, batch, size = _BYTES_AT_ONCE // (8 * problem.size) + 1, [], 0
    asked = [(record, np.asarray(places, np.int64)) for record, places in wanted]
    for record, places in asked:
        missing = places[~_curve(problem, record)[1][places]]
        for first in range(0, len(missing), at_once):
            batch.append((record, missing[first : first + at_once]))
            if (size := size + len(batch[-1][1])) >= at_once:
                _evaluate(problem, batch)
                batch, size = [], 0
    _evaluate(problem, batch)
    return [_curve(problem, record)[0][places] for record, places in asked]


def _curve(problem: Problem, record: Record) -> tuple[Array, Array]:
    if not record.curve:
        if not (runs := record.runs):
            losses = np.array([problem.start_loss, *(one.loss for one in record.readings)])
        elif runs.recipe.keeps_path:
            losses = np.zeros(len(runs.history))
        else:
            losses = runs.history[:, record.index]
        record.curve = losses, np.full(len(losses), not (runs and runs.recipe.keeps_path))
    return record.curve


def _evaluate(problem: Problem, batch: Sequence[tuple[Record, Array]]) -> None:
    if not batch:
        return
    assert isinstance(problem, Compiled)
    points = [one.runs.history[places, :, one.index] for one, places in batch if one.runs]
    found, first = problem.evaluate(np.concatenate(points).T), 0
    for record, places in batch:
        losses, known = _curve(problem, record)
        losses[places], known[places] = found[first : first + len(places)], True
        first += len(places)
