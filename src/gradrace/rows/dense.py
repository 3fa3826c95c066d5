"""Dense rows as the kernels read them."""

from functools import cached_property
from typing import Any

import numpy as np

from gradrace.base.arrays import Array
from gradrace.kernels import lanes
from gradrace.kernels.call import Call, bind
from gradrace.kernels.linear import column_sums
from gradrace.kernels.random import BLOCK_ROWS, CACHE_LINE
from gradrace.kernels.sums import stretch_sums
from gradrace.kernels.threads import StopFlag
from gradrace.rows.rows import Block, Chunk, Maker
from gradrace.rows.scaling import Moments, Scaled, Scaling

_FEWEST_CELLS_TO_THIN, _CELLS_AT_ONCE = 2**21, 2**20
_SAMPLE_ROWS, _MOST_FILLED = 200, 0.1
_FEWEST_CELLS_FOR_A_KERNEL = 2**12


def block_fields(rows: Chunk, dtype: Any, delta: float, height: int) -> dict[str, Any]:
    """Returns those fields of a kernel's `Rows` that do not depend on how features are stored."""
    width = lanes.full_lanes(dtype)
    # Rows an odd number of lines apart do not crowd into the same sets of the cache.
    line = CACHE_LINE // np.dtype(dtype).itemsize
    stride = (-(-(rows.columns // width + 1) * width // line) | 1) * line
    block = lanes.zeros((min(height, rows.count), stride), dtype)
    block[:, rows.columns] = rows.scaling.ones
    # A value near 1e9 is centred before it is rounded to float32.
    exact = np.promote_types(dtype, rows.dtype)
    return {
        **rows.order(delta),
        "columns": rows.columns,
        "centres": np.ascontiguousarray(rows.scaling.centres, exact),
        "factors": np.ascontiguousarray(rows.scaling.factors, exact),
        "block": block,
        "block_stride": stride,
        "block_targets": np.zeros(height, dtype),
        "block_weights": np.zeros(height, dtype),
    }


class DenseRows(Chunk):
    """Rows in memory whose features are a NumPy array."""

    @property
    def values(self) -> Array:
        return np.asarray(self.features)

    def raw(self, rows: Array | slice) -> Array:
        return np.asarray(self.features[rows])

    def operators(self, scores: int = 1) -> list[Maker]:
        return self.squarable() if self._is_mostly_zeros else super().operators(scores)

    def squarable(self) -> list[Maker]:
        if not self._is_mostly_zeros:
            return self.blocks()
        return self._makers(self._without_zeros, _CELLS_AT_ONCE // self.columns + 1, True)

    @cached_property
    def _is_mostly_zeros(self) -> bool:
        """Indicators are. A part of streamed rows is not kept, so thinning would gain nothing."""
        if self.features.size < _FEWEST_CELLS_TO_THIN or self.mean_weight:
            return False
        sample = self.features[:: len(self.features) // _SAMPLE_ROWS + 1]
        return bool(np.count_nonzero(sample) < _MOST_FILLED * sample.size)

    def _without_zeros(self, picked: slice) -> Block:
        from scipy.sparse import csr_array

        raw, scaling = self.raw(self.used(picked)), self.scaling
        # A column this far from 0 is mostly filled anyway, and centring it now saves digits.
        far = (np.abs(scaling.centres * scaling.factors) > 1) | (scaling.factors == 0)
        shifts = scaling.centres * far
        filled = raw != 0
        filled[:, shifts != 0] = True
        rows, columns = np.divmod(np.flatnonzero(filled).astype(np.int32), self.columns)
        starts = np.searchsorted(rows, np.arange(len(raw) + 1)).astype(np.int32)
        matrix = csr_array((raw[rows, columns] - shifts[columns], columns, starts), raw.shape)
        scaled = Scaled(matrix, scaling.centres - shifts, scaling.factors, scaling.ones)
        return self._as_block(scaled, picked)

    def table(self, dtype: Any, delta: float = 0.0, height: int = BLOCK_ROWS) -> dict[str, Any]:
        down, across = (step // self.features.itemsize for step in self.features.strides)
        strides = {"row_stride": down, "column_stride": across}
        return {**block_fields(self, dtype, delta, height), "features": self.features, **strides}

    @cached_property
    def own_moments(self) -> Moments:
        origin = self.raw(self.used(slice(1)))[0].astype(np.float64)
        stored = np.full(self.columns, self.count)
        sums, squares = self._sums_from(origin)
        return Moments.from_sums(self.count, self.weight, origin, sums, squares, stored)

    @np.errstate(all="ignore")
    def _sums_from(self, origin: Array) -> Array:
        """Returns the sums of each column's distances from the origin, and of their squares."""
        if self.count * self.columns < _FEWEST_CELLS_FOR_A_KERNEL:
            away = self.raw(self.used()) - origin
            pulls = away if self.weights is None else away * self.weights[self.used(), None]
            return np.array([pulls.sum(axis=0), (pulls * away).sum(axis=0)])
        shifted = self.with_scaling(Scaling(origin, np.ones(self.columns)))

        def bound(length: int, stop: StopFlag) -> Call:
            table = shifted.table(np.float64)
            sums = lanes.zeros((2, table["block_stride"]), np.float64)
            return bind(column_sums, table=table, sums=sums, length=length, stop=stop)

        (sums,) = stretch_sums([bound], self.stretches(), self.count * self.columns)
        return np.asarray(sums.sum(axis=0)[:, : self.columns] / self.weight_factor)
