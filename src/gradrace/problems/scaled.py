"""Rows that are scaled as they multiply, and not in a copy."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from gradrace.problems.problem import Array

# A column this many spreads from 0 would lose digits if it were centred only after multiplying.
FAR = 100


@dataclass(frozen=True)
class Scaled:
    """Stands for (matrix - centres) * factors, with a last column of `ones`."""

    matrix: Any
    centres: Array
    factors: Array
    ones: float = 1.0
    __array_ufunc__ = None

    def __matmul__(self, weights: Array) -> Array:
        slopes = weights[:-1] * self.factors[:, None]
        return np.asarray(self.matrix @ slopes + (weights[-1] * self.ones - self.centres @ slopes))

    def __rmatmul__(self, slopes: Array) -> Array:
        total = slopes.sum(axis=1, keepdims=True)
        columns = (self.matrix.T @ slopes.T).T - total * self.centres
        return np.hstack([columns * self.factors, total * self.ones])

    def squares(self, weights: Array) -> Array:
        """As `weights @ self`, with each entry squared."""
        total, plain = weights.sum(axis=1, keepdims=True), (self.matrix.T @ weights.T).T
        squared = ((self.matrix**2).T @ weights.T).T
        columns = squared - self.centres * (2 * plain - total * self.centres)
        return np.hstack([columns.clip(0) * self.factors**2, total])
