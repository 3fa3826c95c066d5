"""Dense rows as the kernels read them: the user's own array, and how to scale it."""

from __future__ import annotations

import zlib
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from gradrace.kernels import lanes
from gradrace.kernels.call import bind
from gradrace.kernels.linear import column_sums
from gradrace.kernels.rows import BLOCK_ROWS, ORDER_LENGTH
from gradrace.kernels.threads import StopFlag, run_all
from gradrace.problems.problem import Array

_FEWEST_CHUNK_ROWS = 2**14
_MOST_CHUNKS = 64
_CELLS_IN_FINGERPRINT = 2**16
# A column whose spread is this small beside its mean varies only by rounding.
_ROUNDING = 8 * np.finfo(np.float64).eps


@dataclass(frozen=True)
class Scaling:
    """A value is used as (value - centre) * factor. A constant column has the factor 0."""

    centres: Array
    factors: Array
    target_centre: float = 0.0
    target_factor: float = 1.0

    @classmethod
    def none(cls, columns: int) -> Scaling:
        return cls(np.zeros(columns), np.ones(columns))


@dataclass(frozen=True)
class DenseRows:
    features: Array
    targets: Array
    scaling: Scaling
    # The rows in use, where some are held out.
    subset: Array | None = None
    # Above 0, in float64.
    weights: Array | None = None

    @property
    def count(self) -> int:
        return len(self.features if self.subset is None else self.subset)

    @property
    def columns(self) -> int:
        return int(self.features.shape[1])

    def used_targets(self) -> Array:
        return self.targets if self.subset is None else self.targets[self.subset]

    def used_weights(self, picked: Array | slice = slice(None)) -> Array | None:
        """Their mean over the rows in use is 1."""
        if self.weights is None:
            return None
        rows = picked if self.subset is None else self.subset[picked]
        return np.asarray(self.weights[rows] * self._weight_factor)

    @cached_property
    def _weight_factor(self) -> float:
        if self.weights is None:
            return 1.0
        return 1 / float(self.weights[slice(None) if self.subset is None else self.subset].mean())

    def target_moments(self) -> tuple[float, float]:
        targets, weights = self.used_targets().astype(np.float64), self.used_weights()
        mean = targets[0] + np.average(targets - targets[0], weights=weights)
        return float(mean), float(np.average((targets - mean) ** 2, weights=weights) ** 0.5)

    def table(self, dtype: Any, delta: float = 0.0) -> dict[str, Any]:
        """The fields of a kernel's `Rows`, with working space for one thread."""
        width = lanes.full_lanes(dtype)
        stride = (self.columns // width + 1) * width
        block = lanes.zeros((min(BLOCK_ROWS, self.count), stride), dtype)
        block[:, self.columns] = 1
        row_stride, column_stride = (
            step // self.features.itemsize for step in self.features.strides
        )
        return {
            "features": self.features,
            "row_stride": row_stride,
            "column_stride": column_stride,
            "columns": self.columns,
            "count": self.count,
            "subset": self.subset,
            "centres": self.scaling.centres.astype(dtype),
            "factors": self.scaling.factors.astype(dtype),
            "targets": self.targets,
            "target_centre": self.scaling.target_centre,
            "target_factor": self.scaling.target_factor,
            "weights": self.weights,
            "weight_factor": self._weight_factor,
            "delta": delta * self.scaling.target_factor,
            "block": block,
            "block_stride": stride,
            "block_targets": np.zeros(BLOCK_ROWS, dtype),
            "block_weights": np.zeros(BLOCK_ROWS, dtype),
            "order": np.zeros(ORDER_LENGTH, np.int64),
            "window": np.full(2, -1, np.int64),
        }

    def chunks(self) -> list[tuple[int, int]]:
        """First row and length. They depend on the rows alone, so sums over them repeat exactly."""
        length = max(_FEWEST_CHUNK_ROWS, -(-self.count // _MOST_CHUNKS))
        return [(first, length) for first in range(0, self.count, length)]

    def moments(self) -> tuple[Array, Array]:
        """Each column's mean and standard deviation, in one pass."""
        # Measured from the first row, a column near 1e9 keeps its small spread.
        origin = self.features[0 if self.subset is None else self.subset[0]].astype(np.float64)
        shifted = replace(self, scaling=Scaling(origin, np.ones(self.columns)))

        def add_up(first: int, length: int, stop: StopFlag) -> Array:
            table = shifted.table(np.float64)
            sums = lanes.zeros((2, table["block_stride"]), np.float64)
            bind(column_sums, table=table, sums=sums, length=length, stop=stop)(first)
            return sums[:, : self.columns]

        parts = run_all([partial(add_up, *chunk) for chunk in self.chunks()])
        with np.errstate(all="ignore"):
            mean, mean_square = np.sum(parts, axis=0) / self.count
            return origin + mean, np.sqrt(np.maximum(mean_square - mean**2, 0))

    def sample(self, most: int) -> tuple[Array, Array]:
        """Evenly spaced rows and their targets, scaled, with a last column of ones."""
        picked = np.linspace(0, self.count - 1, min(most, self.count)).astype(np.int64)
        return self.scaled(picked)

    def scaled(self, picked: Array | slice) -> tuple[Array, Array]:
        """Some of the rows in use and their targets, in float64, with a last column of ones."""
        rows, scaling = picked if self.subset is None else self.subset[picked], self.scaling
        raw = self.features[rows]
        scaled = np.empty((len(raw), self.columns + 1))
        scaled[:, :-1], scaled[:, -1] = raw, 1.0
        scaled -= np.append(scaling.centres, 0.0)
        scaled *= np.append(scaling.factors, 1.0)
        targets = self.targets[rows].astype(np.float64) - scaling.target_centre
        return scaled, targets * scaling.target_factor

    def standardised(
        self, moments: tuple[Array, Array], loss: str, target: tuple[float, float] | None = None
    ) -> DenseRows:
        """The target is scaled as far as its loss allows. `target` is its mean and spread."""
        dtype = np.float32 if self.features.dtype == np.float32 else np.float64
        centre, size = 0.0, 1.0
        if loss in ("squared", "huber"):
            centre, size = target or self.target_moments()
        elif loss == "poisson":
            size = (target or self.target_moments())[0]
        scaling = Scaling(*_standardising(*moments, dtype), centre, 1 / (size or 1.0))
        return replace(self, scaling=scaling)

    def fingerprint(self) -> int:
        """Changes when the user edits the arrays wholesale, as by scaling them in place."""
        every = self.features.size // _CELLS_IN_FINGERPRINT + 1
        return zlib.crc32(self.features[::every].tobytes() + self.targets[::every].tobytes())


def _standardising(means: Array, spreads: Array, dtype: Any) -> tuple[Array, Array]:
    """Centres and factors, rounded to the training precision so that every path uses the same."""
    varies = spreads > np.maximum(_ROUNDING * np.abs(means), np.finfo(dtype).tiny)
    factors = np.divide(1, spreads, out=np.zeros_like(spreads), where=varies)
    return means.astype(dtype).astype(np.float64), factors.astype(dtype).astype(np.float64)
