"""A trained linear model: the numbers alone."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gradrace.problems.linear import LinearProblem, centred
from gradrace.problems.problem import Array

_CELLS_AT_ONCE = 2**18


@dataclass(frozen=True)
class LinearModel:
    """Scores are (x - centres) @ slopes.T + offsets, so a column near 1e9 keeps its digits."""

    centres: Array
    slopes: Array
    offsets: Array
    classes: Sequence[Any] | None
    # The prediction is the exponential of the score.
    exponential: bool

    @classmethod
    def of(
        cls, problem: LinearProblem, point: Array, standard: bool = False, log_target: bool = False
    ) -> LinearModel:
        """With `standard`, the point belongs to the problem's standard objective."""
        rows = problem.standard_objective.rows if standard else problem.training
        weights = point.astype(np.float64).reshape(problem.outputs, -1)
        centres, slopes, offsets = centred(rows, problem.loss, weights)
        exponential = log_target or problem.loss.name == "poisson"
        return cls(centres, np.ascontiguousarray(slopes), offsets, problem.classes, exponential)

    @property
    def intercepts(self) -> Array:
        return np.asarray(self.offsets - self.slopes @ self.centres)

    def scores(self, features: Array) -> Array:
        """(rows, outputs)."""
        scores, step = (
            np.empty((len(features), len(self.offsets))),
            _CELLS_AT_ONCE // len(self.centres) + 1,
        )
        for first in range(0, len(features), step):
            rows = np.subtract(features[first : first + step], self.centres, order="C")
            scores[first : first + step] = rows @ self.slopes.T + self.offsets
        return scores

    def predict(self, features: Array) -> Array:
        if self.classes:
            return np.asarray(
                np.array(self.classes)[self.log_probabilities(features).argmax(axis=1)]
            )
        scores = self.scores(features)[:, 0]
        with np.errstate(over="ignore"):
            return np.exp(scores) if self.exponential else scores

    def log_probabilities(self, features: Array) -> Array:
        scores = self.scores(features)
        if scores.shape[1] == 1:
            return np.asarray(-np.logaddexp(0, np.hstack([scores, -scores])))
        scores -= scores.max(axis=1, keepdims=True)
        return np.asarray(scores - np.log(np.exp(scores).sum(axis=1, keepdims=True)))
