"""What every model that learns from rows has in common."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from gradrace.problems.losses import Loss
from gradrace.problems.problem import Array, Problem, Scores
from gradrace.problems.rows import Chunk, Rows
from gradrace.results.errors import InputError
from gradrace.results.numbered import Numbered

_BLOW_UP = 100.0
_SAME_LOSS = 1e-4
_MOST_NUMBERS_LISTED = 10_000


@dataclass(frozen=True)
class Task:
    """What is to be learnt."""

    loss: Loss
    # The labels in order, or None for regression.
    classes: list[Any] | None
    l2: float
    l1: float
    scale: bool
    log_target: bool = False
    # The sizes of a network's hidden layers.
    hidden: tuple[int, ...] = ()
    # A network may train in float32, since the numbers came from a table and not from an array.
    single_precision: bool = False


@dataclass(frozen=True)
class Names:
    columns: Sequence[str]
    target: str


def class_weights(rows: Rows, classes: int) -> Array:
    """Each class's share of the rows' weight."""
    return np.asarray(rows.total(partial(_class_weights, classes))[0] / rows.count)


def _class_weights(classes: int, rows: Chunk) -> list[Array]:
    weights = np.broadcast_to(rows.used_weights(), rows.count)
    return [np.bincount(rows.used_targets(), weights, classes)]


def _constant_losses(loss: Loss, scores: Sequence[float], rows: Chunk) -> list[float]:
    assert loss.program
    inputs = {"target": rows.scaled_targets(), "delta": loss.delta * rows.scaling.target_factor}
    return [
        rows.weighted_sum(loss.program.run_numpy({**inputs, "score": score})["value"])
        for score in scores
    ]


class DataProblem(Problem):
    working_share = 1e-2

    def __init__(self, training: Rows, held_out: Rows | None, task: Task, names: Names) -> None:
        """The rows come unscaled."""
        self.task, self.names = task, names
        self.loss, self.classes, self.l2, self.l1 = task.loss, task.classes, task.l2, task.l1
        self.training = self._scaled(training) if task.scale else training
        self.held_out = held_out and held_out.with_scaling(self.training.scaling)
        self.units = self.training.scaling.units(self.loss)
        self.outputs = len(self.classes) if self.classes and self.loss.row is None else 1
        self.dtype, self.rows = training.first.dtype, training.count
        self._fingerprint = training.first.fingerprint()
        self.start_loss, self.baseline = self._losses_of_constants()
        self.ceiling = _BLOW_UP * self.start_loss

    @abstractmethod
    def _scaled(self, rows: Rows) -> Rows: ...

    @abstractmethod
    def _sums(self, points: Array, rows: Chunk) -> Array:
        """The loss and the right guesses at each point, summed over the rows, as (2, points)."""

    @abstractmethod
    def _penalty(self, points: Array) -> Array: ...

    def evaluate(self, points: Array) -> Array:
        return self.scores(points).loss

    def scores(self, points: Array) -> Scores:
        loss, accuracy = self._mean_scores(self.training, points)
        with np.errstate(all="ignore"):
            return Scores(loss + self._penalty(points) if self.l2 or self.l1 else loss, accuracy)

    def held_out_scores(self, points: Array) -> Scores | None:
        return self._mean_scores(self.held_out, points) if self.held_out else None

    def is_stochastic(self, batch_size: int | None) -> bool:
        return bool(batch_size and batch_size < self.rows)

    def tolerance(self, loss: float) -> float:
        return _SAME_LOSS * max(loss, 1e-6 * self.baseline)

    def summary(self) -> dict[str, Any]:
        columns = self.names.columns
        width = columns.width if isinstance(columns, Numbered) else len(columns)
        listed = len(columns) == width and (width <= _MOST_NUMBERS_LISTED or not self.sparse_rows)
        return {
            "kind": "data",
            "rows": self.rows,
            "validation_rows": self.held_out.count if self.held_out else 0,
            "features": width,
            "sparse": self.sparse_rows,
            "task": self.loss.task,
            "loss": self.loss.name,
            "l2": self.l2,
            "l1": self.l1,
            **({"delta": self.loss.delta} if self.loss.delta else {}),
            **({"hidden": list(self.task.hidden)} if self.task.hidden else {}),
            "classes": self.classes and list(self.classes),
            "columns": list(columns) if listed else None,
            "target": self.names.target,
            "scaled": self.task.scale,
        }

    @property
    def rows_read(self) -> int:
        """With those held out, unless they came from elsewhere."""
        return self.rows + (self.held_out.count if self.held_out and self.held_out.set_aside else 0)

    @cached_property
    def sparse_rows(self) -> bool:
        return self.training.first.is_sparse

    def check_unchanged(self) -> None:
        if self.training.first.fingerprint() != self._fingerprint:
            raise InputError("the arrays were changed after the race. Race on a copy to keep them.")

    def _mean_scores(self, rows: Rows, points: Array) -> Scores:
        self.check_unchanged()
        loss, correct = rows.total(partial(self._sums, points))
        with np.errstate(all="ignore"):
            loss = loss / rows.count * self.units.loss
        return Scores(loss, correct / rows.count if self.classes else None)

    def _losses_of_constants(self) -> tuple[float, float]:
        """The loss where every score is 0, and that of the best constant model."""
        rows, scaling = self.training, self.training.scaling
        if self.classes:
            shares = class_weights(rows, len(self.classes))
            return math.log(len(self.classes)), -sum(p * math.log(p) for p in shares if p)
        mean = (float(rows.target_moments.means) - scaling.target_centre) * scaling.target_factor
        best = math.log(max(mean, 1e-300)) if self.loss.link == "log" else mean
        at_zero, lowest = rows.total(partial(_constant_losses, self.loss, (0.0, best)))
        return at_zero / self.rows * self.units.loss, lowest / self.rows * self.units.loss
