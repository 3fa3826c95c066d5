"""What every model that learns from rows has in common."""

from __future__ import annotations

import copy
import hashlib
import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from gradrace.base.arrays import Array, width_of
from gradrace.base.errors import InputError
from gradrace.base.fingerprints import digest
from gradrace.base.messages import translatable
from gradrace.kernels import lanes
from gradrace.kernels.call import Call, bind
from gradrace.kernels.losses import add_penalties
from gradrace.kernels.threads import StopFlag, run_all
from gradrace.losses.catalog import describe_loss
from gradrace.losses.loss import Loss
from gradrace.problems.problem import Chunked, Compiled, Sampling, Scores
from gradrace.rows.chunked import ChunkedRows
from gradrace.rows.rows import Chunk, Rows

_CELLS_AT_ONCE = 2**21
_ROWS_IN_CACHE = 2**14
# A run has blown up once its loss is so many times that at the start.
_BLOW_UP = 100.0
_TRUTHS = ["false", "true"]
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
    # The target came from a Boolean column, as the words for false and true.
    boolean: bool = False
    intercept: bool = True


@dataclass(frozen=True)
class Names:
    """What the features and the target are called."""

    columns: Sequence[str]
    target: str


class Coefficients(NamedTuple):
    """A model in the user's units. Its first scores are (x - centres) @ slopes.T + offsets."""

    centres: Array
    slopes: Array
    offsets: Array
    # A network's further layers, each (inputs + 1, outputs).
    layers: tuple[Array, ...] = ()


def class_weights(rows: Rows, classes: int) -> Array:
    """Returns each class's share of the rows' weight."""
    return np.asarray(rows.total(partial(_class_weights, classes))[0] / rows.count)


def _class_weights(classes: int, rows: Chunk) -> list[Array]:
    weights = np.broadcast_to(rows.used_weights(), rows.count)
    return [np.bincount(rows.used_targets(), weights, classes)]


def _constant_losses(loss: Loss, scores: Sequence[float], rows: Chunk) -> Array:
    sums = np.zeros(len(scores))
    for first in range(0, rows.count, _ROWS_IN_CACHE):
        targets = rows.scaled_targets(picked := slice(first, first + _ROWS_IN_CACHE))
        # NumPy is slow along a short last axis, so the scores take turns.
        for place, score in enumerate(scores):
            constants = np.broadcast_to(score, (len(targets), 1))
            values = loss.terms(constants, targets, rows.scaling.target_factor).values
            sums[place] += (values[:, 0] * rows.used_weights(picked)).sum()
    return sums


def _rows_digest(rows: Chunk) -> str:
    content, matrix = hashlib.sha256(), rows.features
    parts = (matrix.data, matrix.indices, matrix.indptr) if rows.is_sparse else (matrix,)
    arrays = (*parts, rows.targets, rows.weights, rows.subset)
    for array in (each for each in arrays if each is not None):
        for first in range(0, len(array), _ROWS_IN_CACHE):
            content.update(np.ascontiguousarray(array[first : first + _ROWS_IN_CACHE]).data)
    return content.hexdigest()


class DataProblem(Compiled):
    """A model to be trained on rows, with a loss and penalties."""

    working_share = 1e-2
    # Whether it starts from an earlier model.
    warm_started = False
    # The epochs that a race gets by default, up to each product of rows and parameters.
    _epochs_by_size: tuple[tuple[float, int], ...]

    def __init__(self, training: Rows, held_out: Rows | None, task: Task, names: Names) -> None:
        """Takes unscaled rows, and scales them if the task asks for it."""
        self.task, self.names = task, names
        self.loss, self.classes, self.l2, self.l1 = task.loss, task.classes, task.l2, task.l1
        self.train_on(training)
        self.held_out = held_out and held_out.with_scaling(self.training.scaling)
        self.outputs = self.loss.outputs(len(self.classes or ()))
        self.dtype, self.rows = training.first.dtype, training.count
        self.held_out_rows, self.has_classes = held_out.count if held_out else 0, bool(task.classes)
        self.in_chunks = isinstance(training, ChunkedRows)
        self.in_parallel = isinstance(training, ChunkedRows) and training.parallel
        self.sparse_rows = training.first.is_sparse
        self._fingerprint = training.first.fingerprint()
        self.start_loss, self.baseline = self._losses_of_constants()
        self.ceiling = _BLOW_UP * self.start_loss

    def train_on(self, rows: Rows) -> None:
        """Scales the rows and makes them the training rows. It renews only them and the units."""
        if not self.task.intercept:
            rows = rows.with_scaling(replace(rows.scaling, ones=0.0))
        self.training = self._scaled(rows) if self.task.scale else rows
        self.units = self.training.scaling.units(self.loss)

    def scaled_penalties(self) -> tuple[float, float]:
        """Returns the strengths of L2 and L1 as the gradient's kernel takes them."""
        return self.l2, self.l1

    @abstractmethod
    def bind_sums(self, point: Array, stop: StopFlag) -> Call:
        """Returns a call that adds the loss of all dense rows at its `params` to its `sums`."""

    @abstractmethod
    def _scaled(self, rows: Rows) -> Rows:
        """Returns the rows with the scaling that this kind of model trains on."""

    @abstractmethod
    def _sums(self, points: Array, rows: Chunk) -> Array:
        """Returns the loss and the right guesses, summed over the rows, as (2, points)."""

    @abstractmethod
    def coefficients(self, point: Array) -> Coefficients:
        """Returns the model at a point, which is in float64."""

    def chunked(self) -> Chunked | None:
        rows = self.training
        if not isinstance(rows, ChunkedRows):
            return None
        return Chunked(self, rows, self.on, self.gradients)

    def evaluate(self, points: Array) -> Array:
        return self.scores(points).loss

    def scores(self, points: Array) -> Scores:
        loss, accuracy = self._mean_scores(self.training, points)
        with np.errstate(all="ignore"):
            return Scores(loss + self.penalty(points) if self.l2 or self.l1 else loss, accuracy)

    def unpenalised(self, point: Array) -> float:
        """Returns the training loss at a point, without the penalty."""
        return float(self._mean_scores(self.training, point[:, None]).loss[0])

    def held_out_scores(self, points: Array) -> Scores | None:
        return self._mean_scores(self.held_out, points) if self.held_out else None

    def with_task(self, task: Task) -> DataProblem:
        """Returns the problem of another task on the same rows."""
        if task == self.task:
            return self
        return type(self)(self.training, self.held_out, task, self.names)

    def start_at(self, point: Array) -> None:
        """Makes all runs start from an earlier model."""
        self.start, self.warm_started = point.astype(self.dtype), True

    def on(self, chunk: Chunk) -> Self:
        """Returns the same problem, but stepping through these rows alone."""
        twin = copy.copy(self)
        if self.sparse_rows and (self.l2 or self.l1):
            chunk.moments = self.training.moments
        twin.training, twin.held_out, twin.rows = chunk, None, chunk.count
        twin.in_chunks = twin.in_parallel = False
        return twin

    def steps_per_epoch(self, batch_size: int | None) -> int:
        if not batch_size:
            return 1
        steps = [-(-size // batch_size) for size in self.training.sizes]
        return max(steps) if self.in_parallel else sum(steps)

    def usual_budget(self) -> int:
        size = self.effort(None) - 20
        return next(epochs for most, epochs in self._epochs_by_size if size <= most)

    def identity(self) -> dict[str, str]:
        sides, summary = [self.training, *filter(None, [self.held_out])], self.summary()
        checksum = digest([list(rows.map(_rows_digest)) for rows in sides], summary["columns"])
        # Checkpoints store these names and texts, so neither may be reworded.
        size = f"{self.rows_read:,} rows of {summary['features']:,} features"
        return {
            translatable("the number of chunks, which --memory sets,"): str(
                len(self.training.sizes)
            ),
            "averaging over workers": "on" if self.in_parallel else "off",
            "the data": f"{size} with checksum {checksum}",
        }

    def gradients(self, points: Array) -> Array:
        """Returns the gradients over all rows, summed in the order of the chunks."""
        bare = copy.copy(self)
        bare.l2 = bare.l1 = 0.0
        (sums,) = self.training.total(lambda rows: [bare.on(rows).gradient_sums(points)])
        arrays = sums / self.rows, points, *self.penalties()
        grads, params, l2, l1 = (np.ascontiguousarray(array, np.float64) for array in arrays)
        size, runs = len(l2), grads.shape[1]
        bind(add_penalties, grads=grads, params=params, l2=l2, l1=l1, size=size, runs=runs)()
        return grads

    def gradient_sums(self, points: Array) -> Array:
        """Returns the gradients at the points, summed and not averaged over the rows."""
        sums, count = np.zeros(points.shape), points.shape[1]

        def add_up(group: lanes.Packing, stop: StopFlag) -> None:
            params = group.pack(points)
            grads = lanes.zeros(params.shape, params.dtype)
            call = self.bind_gradient(params, grads, Sampling(), stop)
            assert isinstance(call, Call)
            call(1)
            group.unpack(grads, sums)

        run_all([partial(add_up, group) for group in lanes.packings(count, self.lanes(count), 1)])
        return sums * self.rows

    @abstractmethod
    def penalties(self) -> tuple[Array, Array]:
        """Returns the L2 and the L1 penalty on each parameter, in the units of training."""

    def is_stochastic(self, batch_size: int | None) -> bool:
        return bool(batch_size and batch_size < self.rows)

    def summary(self) -> dict[str, Any]:
        columns = self.names.columns
        width = width_of(columns)
        listed = len(columns) == width and (width <= _MOST_NUMBERS_LISTED or not self.sparse_rows)
        return {
            "kind": "data",
            "rows": self.rows,
            "validation_rows": self.held_out_rows,
            "features": width,
            "sparse": self.sparse_rows,
            "task": self.loss.link.task,
            **describe_loss(self.loss),
            "l2": self.l2,
            "l1": self.l1,
            **({"hidden": list(self.task.hidden)} if self.task.hidden else {}),
            "classes": self.labels,
            "columns": list(columns) if listed else None,
            "target": self.names.target,
            "scaled": self.task.scale,
        }

    @property
    def labels(self) -> list[Any] | None:
        """The classes as the user gets them back."""
        if self.task.boolean and [str(label).lower() for label in self.classes or ()] == _TRUTHS:
            return [False, True]
        return self.classes and list(self.classes)

    @property
    def rows_read(self) -> int:
        """The rows in training and those held out, unless they came from elsewhere."""
        return self.rows + (self.held_out.count if self.held_out and self.held_out.set_aside else 0)

    def check_unchanged(self) -> None:
        """Raises an error if the user's arrays, which are not copied, have been changed."""
        if self.training.first.fingerprint() != self._fingerprint:
            raise InputError("the arrays were changed after the race. Race on a copy to keep them.")

    def penalty(self, points: Array) -> Array:
        """Returns the penalty at each point.

        Each is summed apart, so that neither the other runs nor the layout change a bit of it.
        """
        (l2, l1), step = self.penalties(), _CELLS_AT_ONCE // len(points) + 1
        parts = (points[:, first : first + step].T for first in range(0, points.shape[1], step))
        sizes = (np.abs(part, dtype=np.float64, order="C") for part in parts)
        totals = np.concatenate([(size * (l2 / 2 * size + l1)).sum(axis=1) for size in sizes])
        return np.asarray(totals * self.units.loss)

    def _mean_scores(self, rows: Rows, points: Array) -> Scores:
        self.check_unchanged()
        loss, correct = rows.total(partial(self._sums, points))
        with np.errstate(all="ignore"):
            loss = loss / rows.count * self.units.loss
        return Scores(loss, correct / rows.count if self.classes else None)

    def _losses_of_constants(self) -> tuple[float, float]:
        """Returns the loss where every score is 0, and that of the best constant model."""
        rows, scaling = self.training, self.training.scaling
        if self.classes:
            shares = class_weights(rows, len(self.classes))
            return math.log(len(self.classes)), -sum(p * math.log(p) for p in shares if p)
        mean = (float(rows.target_moments.means) - scaling.target_centre) * scaling.target_factor
        best = self.loss.link.score(mean)
        at_zero, lowest = rows.total(partial(_constant_losses, self.loss, (0.0, best)))
        return at_zero / self.rows * self.units.loss, lowest / self.rows * self.units.loss
