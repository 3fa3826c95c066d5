"""A trained model: the numbers alone."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gradrace.base.arrays import Array, Numbered, is_sparse
from gradrace.models.intervals import Intervals
from gradrace.problems.data import DataProblem
from gradrace.problems.linear import LinearProblem
from gradrace.problems.network import NetworkProblem

_CELLS_AT_ONCE = 2**18


@dataclass(frozen=True)
class Predictor:
    """Scores are (x - centres) @ slopes.T + offsets, so a column near 1e9 keeps its digits."""

    centres: Array
    slopes: Array
    offsets: Array
    classes: Sequence[Any] | None
    # The prediction is the exponential of the score.
    exponential: bool
    # In a network those scores pass through these, each (inputs + 1, outputs) and after a ReLU.
    layers: tuple[Array, ...] = ()
    intervals: Intervals | None = None

    @classmethod
    def of(cls, problem: DataProblem, point: Array, standard: bool = False) -> Predictor:
        """With `standard`, the point belongs to a linear problem's standard objective."""
        rows, point = problem.training, point.astype(np.float64)
        exponential = problem.task.log_target or problem.loss.link.is_logarithm
        if isinstance(problem, NetworkProblem):
            (first, *layers), scaling = problem.layers(point), rows.scaling
            layers[-1] = layers[-1] * problem.units.score
            layers[-1][-1] += problem.units.offset
            slopes = np.ascontiguousarray(first[:-1].T * scaling.factors)
            return cls(scaling.centres, slopes, first[-1], problem.labels, exponential, (*layers,))
        assert isinstance(problem, LinearProblem)
        scaling = (problem.standard_objective.rows if standard else rows).scaling
        centres, slopes, offsets = scaling.centred(problem.loss, point.reshape(problem.outputs, -1))
        return cls(centres, np.ascontiguousarray(slopes), offsets, problem.labels, exponential)

    def point(self, problem: DataProblem) -> Array:
        """The same model in the parameters of a problem, whose scaling may differ."""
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
        centres, slopes = columns.widened(self.centres), columns.widened(self.slopes)
        return replace(self, centres=centres, slopes=slopes)

    def narrowed(self, columns: Numbered) -> Predictor:
        centres, slopes = columns.narrowed(self.centres[None])[0], columns.narrowed(self.slopes)
        return replace(self, centres=centres, slopes=slopes)

    def with_sums(self, combinations: Any) -> Predictor:
        """With one more feature for each row of a sparse matrix, which stands for that row."""
        slopes = np.hstack([self.slopes, (combinations @ self.slopes.T).T])
        centres = np.pad(self.centres, (0, combinations.shape[0]))
        return replace(self, centres=centres, slopes=slopes)

    def scores(self, features: Any) -> Array:
        """(rows, outputs)."""
        sparse, count = is_sparse(features), features.shape[0]
        widest = max(
            1 if sparse else len(self.centres),
            *(len(matrix.T) for matrix in (self.slopes.T, *self.layers)),
        )
        slopes = np.ascontiguousarray(self.slopes.T) if sparse else self.slopes.T
        offsets, parts = self.intercepts if sparse else self.offsets, []
        for first in range(0, count, step := _CELLS_AT_ONCE // widest + 1):
            rows = features if count <= step else features[first : first + step]
            part = (
                rows if sparse else np.subtract(rows, self.centres, order="C")
            ) @ slopes + offsets
            for layer in self.layers:
                part = np.maximum(part, 0) @ layer[:-1] + layer[-1]
            parts.append(part)
        return np.concatenate(parts)

    def predict(self, features: Any) -> Array:
        if self.classes:
            labels = np.array(self.classes)
            # NumPy would round whole numbers from 2**63 up.
            if labels.tolist() != list(self.classes):
                labels = np.array(self.classes, object)
            return np.asarray(labels[self.log_probabilities(features).argmax(axis=1)])
        scores = self.scores(features)[:, 0]
        with np.errstate(over="ignore"):
            return np.exp(scores) if self.exponential else scores

    def log_probabilities(self, features: Any) -> Array:
        return log_probabilities(self.scores(features))

    def interval(self, features: Any, share: float, weights: Array | None = None) -> list[Array]:
        assert self.intervals
        centred = None if self.intervals.leverage is None else features - self.centres
        return self.intervals.around(self.predict(features), centred, share, weights)


def log_probabilities(scores: Array) -> Array:
    if scores.shape[1] == 1:
        return np.asarray(-np.logaddexp(0, np.hstack([scores, -scores])))
    scores = scores - scores.max(axis=1, keepdims=True)
    return np.asarray(scores - np.log(np.exp(scores).sum(axis=1, keepdims=True)))
