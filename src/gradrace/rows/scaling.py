"""What is known of each column, and the scaling that follows from it."""

from __future__ import annotations

import copy
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from gradrace.base.arrays import Array
from gradrace.kernels.threads import StopFlag, run_all
from gradrace.losses.loss import Loss

# A column whose spread is this small beside its mean varies only by rounding.
_ROUNDING = 8 * np.finfo(np.float64).eps


@dataclass(frozen=True)
class Moments:
    """The mean and variance of each column, over weighted rows."""

    count: int
    weight: float
    means: Array
    variances: Array
    # The rows that store a value for it.
    stored: Array

    @classmethod
    @np.errstate(all="ignore")
    def from_sums(
        cls, count: int, weight: float, origin: Array, sums: Array, squares: Array, stored: Array
    ) -> Moments:
        """Returns the moments from sums about an `origin`.

        If that lies among its values, a column near 1e9 keeps its small spread.
        """
        mean = sums / weight
        return cls(count, weight, origin + mean, np.maximum(squares / weight - mean**2, 0), stored)

    @property
    def spreads(self) -> Array:
        return np.asarray(np.sqrt(self.variances))

    @np.errstate(all="ignore")
    def joined(self, other: Moments) -> Moments:
        weight = self.weight + other.weight
        share, apart = other.weight / weight, other.means - self.means
        variances = (1 - share) * (self.variances + share * apart**2) + share * other.variances
        means, stored = self.means + share * apart, self.stored + other.stored
        return Moments(self.count + other.count, weight, means, variances, stored)


def outer_limits(extremes: Array, stretch: Array | float = 1.0) -> Array:
    """Returns limits half the range beyond each column's lowest and highest value.

    `stretch` moves each further out. They are rounded, so that they give away no row's value.
    """
    low, high = extremes
    reach = np.where(high > low, high - low, np.where(low, np.abs(low), 2.0)) / 2
    step = 10.0 ** np.floor(np.log10(reach) - 1)
    below, above = np.broadcast_to(reach * stretch, extremes.shape)
    return np.asarray([np.floor((low - below) / step), np.ceil((high + above) / step)] * step)


class Units(NamedTuple):
    """What turns scores and losses from training's units into the user's."""

    score: float
    offset: float
    loss: float


@dataclass(frozen=True)
class Scaling:
    """A value is used as (value - centre) * factor. A constant column has the factor 0."""

    centres: Array
    factors: Array
    target_centre: float = 0.0
    target_factor: float = 1.0
    # Penalties act on each weight times this. None stands for 1.
    penalised: Array | None = None
    # Whether it leaves every value as it is.
    plain: bool = False
    # What the intercept is multiplied by: 0 in a model that has none.
    ones: float = 1.0

    @classmethod
    @lru_cache(maxsize=16)
    def none(cls, columns: int) -> Scaling:
        return cls(np.broadcast_to(0.0, columns), np.broadcast_to(1.0, columns), plain=True)

    @classmethod
    def of(
        cls, centres: Array, sizes: Array, target: Moments, loss: Loss, dtype: Any, ones: float
    ) -> Scaling:
        """Returns a scaling, rounded to the training precision so that all code uses the same."""
        varies = sizes > np.maximum(_ROUNDING * np.abs(centres), np.finfo(dtype).tiny)
        factors = np.divide(1, sizes, out=np.zeros(sizes.shape), where=varies)
        mean, spread = float(target.means), float(target.spreads)
        centre, size = loss.link.target_scaling(mean, spread, bool(ones))
        if dtype != np.float64:
            centres, factors = (each.astype(dtype).astype(float) for each in (centres, factors))
        return cls(centres, factors, centre, 1 / (size or 1.0), ones=ones)

    @cached_property
    def keeps_values(self) -> bool:
        """Returns whether scaling changes nothing, as for words and indicators."""
        return self.plain or bool(np.abs(self.factors - 1).max() < 1e-11 and not self.centres.any())

    def units(self, loss: Loss) -> Units:
        size = 1 / self.target_factor
        return Units(*loss.link.score_units(self.target_centre, size), size**loss.degree)

    def centred(self, loss: Loss, weights: Array) -> tuple[Array, Array, Array]:
        """Returns centres, slopes and offsets in the user's units. Weights end in intercepts."""
        units = self.units(loss)
        slopes = weights[..., :-1] * self.factors * units.score
        return self.centres, slopes, weights[..., -1] * units.score * self.ones + units.offset

    def weights(self, loss: Loss, centres: Array, slopes: Array, offsets: Array) -> Array:
        """Returns the weights whose scores are (x - centres) @ slopes.T + offsets to the user."""
        units = self.units(loss)
        offsets = offsets + slopes @ (self.centres - centres) - units.offset
        weights = np.zeros((len(slopes), len(self.factors) + 1))
        np.divide(slopes, self.factors, weights[:, :-1], where=self.factors > 0)
        weights[:, -1] = offsets
        return weights / units.score


# A column this many spreads from 0 would lose digits if it were centred only after multiplying.
FAR = 100
_FEWEST_ENTRIES_FOR_THREADS, _MOST_VECTORS_APART = 2**20, 3


def _product(matrix: Any, vectors: Array) -> Array:
    """Returns the product. SciPy is faster on a few vectors one by one, each on a thread."""
    large = getattr(matrix, "nnz", 0) >= _FEWEST_ENTRIES_FOR_THREADS
    if not (large and 1 < vectors.shape[1] <= _MOST_VECTORS_APART):
        return np.asarray(matrix @ vectors)

    def times(vector: Array, _: StopFlag) -> Array:
        return np.asarray(matrix @ vector)

    return np.array(run_all([partial(times, vector) for vector in vectors.T])).T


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
        offsets = weights[-1] * self.ones - self.centres @ slopes
        return np.asarray(_product(self.matrix, slopes) + offsets)

    def __rmatmul__(self, slopes: Array) -> Array:
        total = slopes.sum(axis=1, keepdims=True)
        columns = _product(self.matrix.T, slopes.T).T - total * self.centres
        return np.hstack([columns * self.factors, total * self.ones])

    def gram(self, weights: Array) -> Array:
        """Returns xᵀx of sparse rows, each with its weight."""
        matrix, total = self.matrix, weights.sum()
        weighted = copy.copy(self._by_column)
        weighted.data = weighted.data * weights[weighted.indices]
        sums = np.append(self._by_column @ weights, total)
        gram = np.empty((len(sums),) * 2)
        gram[:-1, :-1], gram[-1], gram[:, -1] = (weighted @ matrix).toarray(), sums, sums
        centres, factors = np.append(self.centres, 0.0), np.append(self.factors, self.ones)
        shift = np.outer(centres, sums - total / 2 * centres)
        return np.asarray((gram - (shift + shift.T)) * np.outer(factors, factors))

    @cached_property
    def _by_column(self) -> Any:
        return self.matrix.T.tocsr()

    def squares(self, weights: Array) -> Array:
        """Returns `weights @ self`, but with each entry squared."""
        total, plain = weights.sum(axis=1, keepdims=True), (self.matrix.T @ weights.T).T
        squared = ((self.matrix**2).T @ weights.T).T
        columns = squared - self.centres * (2 * plain - total * self.centres)
        return np.hstack([columns.clip(0) * self.factors**2, total])
