"""A trained model: the numbers alone."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from gradrace.base.arrays import Array, Numbered, is_sparse
from gradrace.models.intervals import Intervals
from gradrace.models.screening import Screened, screened, screened_and_scored, suits_kernel

if TYPE_CHECKING:
    from gradrace.problems.data import Coefficients, DataProblem
    from gradrace.problems.linear import LinearProblem

_CELLS_AT_ONCE = 2**18


class Scorer(ABC):
    """Any model that gives each row of features its scores, and predicts from those."""

    classes: Sequence[Any] | None
    # The prediction is the exponential of the score.
    exponential: bool
    intervals: Intervals | None

    @abstractmethod
    def scores(self, features: Any) -> Array:
        """Returns the scores as (rows, outputs)."""

    @abstractmethod
    def with_sums(self, combinations: Any) -> Self:
        """Returns the model with one more feature for each row of a sparse matrix.

        Such a feature acts as that row's combination of the present ones.
        """

    def screened(self, features: Array, bounds: Array) -> Screened:
        """Finds the dense rows that have a value outside the bounds, or one that is NaN."""
        return screened(features, bounds)

    def predict(self, features: Any) -> Array:
        """Returns a value or a class for each row."""
        return self.predictions_at(self.scores(features))

    def predictions_at(self, scores: Array) -> Array:
        """Returns the value or the class that each row's scores stand for."""
        if self.classes:
            return np.asarray(label_array(self.classes)[likeliest_class(scores)])
        if not self.exponential:
            return scores[:, 0]
        with np.errstate(over="ignore"):
            return np.asarray(np.exp(scores[:, 0]))

    def interval(
        self, features: Any, predicted: Array, share: float, weights: Array | None = None
    ) -> list[Array]:
        """Returns the low and the high ends of intervals that cover this share of targets."""
        assert self.intervals
        centred = None if self.intervals.leverage is None else self._centred(features)
        return self.intervals.around(predicted, centred, share, weights)

    def _centred(self, features: Any) -> Array:
        """Returns the features as a leverage takes them. Only a linear model has one."""
        raise NotImplementedError


@dataclass(frozen=True)
class Predictor(Scorer):
    """A linear model's or a plain network's numbers, in the user's units.

    Its scores are (x - centres) @ slopes.T + offsets, so that a column near 1e9 keeps its digits.
    """

    centres: Array
    slopes: Array
    offsets: Array
    classes: Sequence[Any] | None
    exponential: bool
    # In a network those scores pass through these, each (inputs + 1, outputs) and after a ReLU.
    layers: tuple[Array, ...] = ()
    intervals: Intervals | None = None
    # Each feature's lowest and highest value. One that lies beyond counts as that value.
    limits: Array | None = None

    @classmethod
    def of(cls, problem: DataProblem, point: Array) -> Predictor:
        """Returns the model at a point of the problem."""
        return cls._with(problem, problem.coefficients(point.astype(np.float64)))

    @classmethod
    def of_standard(cls, problem: LinearProblem, weights: Array) -> Predictor:
        """Returns the model at some weights of the problem's standard objective."""
        return cls._with(problem, problem.standard_coefficients(weights.astype(np.float64)))

    @classmethod
    def _with(cls, problem: DataProblem, coefficients: Coefficients) -> Predictor:
        centres, slopes, offsets, layers = coefficients
        exponential = problem.task.log_target or problem.loss.link.is_logarithm
        slopes = np.ascontiguousarray(slopes)
        return cls(centres, slopes, offsets, problem.labels, exponential, layers)

    def point(self, problem: DataProblem) -> Array:
        """Returns the same model as a point of a problem, whose scaling may differ."""
        scaling, numbers = problem.training.scaling, (self.centres, self.slopes, self.offsets)
        if not self.layers:
            return scaling.weights(problem.loss, *numbers).ravel()
        hidden = replace(scaling, target_centre=0.0, target_factor=1.0)
        *middle, last = (layer.copy() for layer in self.layers)
        last[-1] -= problem.units.offset
        layers = hidden.weights(problem.loss, *numbers).T, *middle, last / problem.units.score
        return np.concatenate([layer.ravel() for layer in layers])

    @property
    def intercepts(self) -> Array:
        return np.asarray(self.offsets - self.slopes @ self.centres)

    def widened(self, columns: Numbered) -> Predictor:
        """Returns the model on all columns, with 0 for those that were not in use."""
        centres, slopes = columns.widened(self.centres), columns.widened(self.slopes)
        limits = None if self.limits is None else columns.widened(self.limits)
        return replace(self, centres=centres, slopes=slopes, limits=limits)

    def narrowed(self, columns: Numbered) -> Predictor:
        """Returns the model on the columns in use alone."""
        centres, slopes = columns.narrowed(self.centres[None])[0], columns.narrowed(self.slopes)
        limits = None if self.limits is None else columns.narrowed(self.limits)
        return replace(self, centres=centres, slopes=slopes, limits=limits)

    def with_sums(self, combinations: Any) -> Self:
        slopes = np.hstack([self.slopes, (combinations @ self.slopes.T).T])
        centres = np.pad(self.centres, (0, combinations.shape[0]))
        open_ended = np.tile([[-np.inf], [np.inf]], combinations.shape[0])
        limits = None if self.limits is None else np.hstack([self.limits, open_ended])
        return replace(self, centres=centres, slopes=slopes, limits=limits)

    def screened(self, features: Array, bounds: Array) -> Screened:
        if self.layers or self.limits is not None or not suits_kernel(features, len(self.offsets)):
            return screened(features, bounds)
        return screened_and_scored(features, bounds, self.centres, self.slopes, self.offsets)

    def scores(self, features: Any) -> Array:
        sparse, count = is_sparse(features), features.shape[0]
        widest = max(
            1 if sparse else len(self.centres),
            *(len(matrix.T) for matrix in (self.slopes.T, *self.layers)),
        )
        slopes = np.ascontiguousarray(self.slopes.T) if sparse else self.slopes.T
        offsets, parts = self.intercepts if sparse else self.offsets, []
        step = _CELLS_AT_ONCE // widest + 1
        for first in range(0, count, step):
            rows = features if count <= step else features[first : first + step]
            rows = self._within_limits(rows)
            centred = rows if sparse else np.subtract(rows, self.centres, order="C")
            part = centred @ slopes + offsets
            for layer in self.layers:
                part = np.maximum(part, 0) @ layer[:-1] + layer[-1]
            parts.append(part)
        return np.concatenate(parts)

    def _within_limits(self, rows: Any) -> Any:
        if self.limits is None:
            return rows
        if not is_sparse(rows):
            return np.minimum(np.maximum(rows, self.limits[0]), self.limits[1])
        values = rows.data.clip(*self.limits[:, rows.indices])
        return type(rows)((values, rows.indices, rows.indptr), rows.shape)

    def _centred(self, features: Any) -> Array:
        return np.asarray(features - self.centres)


def label_array(classes: Sequence[Any]) -> Array:
    """Returns the classes as an array that holds each exactly."""
    labels = np.array(classes)
    # NumPy would round whole numbers from 2**63 up.
    return labels if labels.tolist() == list(classes) else np.array(classes, object)


def likeliest_class(scores: Array) -> Array:
    """Returns the place of each row's likeliest class, or of the first among equals."""
    return (scores[:, 0] > 0).astype(np.intp) if scores.shape[1] == 1 else scores.argmax(axis=1)


def probabilities(scores: Array) -> Array:
    """Returns each class's probability. A single score is the log-odds of the second."""
    if scores.shape[1] > 1:
        return np.asarray(np.exp(log_probabilities(scores)))
    # This takes a quarter of the time of a logarithm, and keeps the digits of a small probability.
    odds = np.empty((len(scores), 2))
    odds[:, 0], odds[:, 1] = scores[:, 0], -scores[:, 0]
    with np.errstate(over="ignore"):
        np.exp(odds, out=odds)
    odds += 1
    return np.asarray(np.reciprocal(odds, out=odds))


def log_probabilities(scores: Array) -> Array:
    """Returns each class's log-probability. A single score is the log-odds of the second."""
    if scores.shape[1] == 1:
        return np.asarray(-np.logaddexp(0, np.hstack([scores, -scores])))
    scores = scores - scores.max(axis=1, keepdims=True)
    return np.asarray(scores - np.log(np.exp(scores).sum(axis=1, keepdims=True)))
