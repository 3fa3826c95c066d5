"""Sparse rows as the kernels read them, and as a matrix that is scaled without being filled in."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np

from gradrace.base.arrays import Array
from gradrace.kernels.call import bind
from gradrace.kernels.random import BLOCK_ROWS
from gradrace.kernels.sparse import column_sums
from gradrace.rows.dense import block_fields
from gradrace.rows.rows import Block, Chunk, Maker
from gradrace.rows.scaling import FAR, Moments, Scaled


class SparseRows(Chunk):
    """The features are a SciPy CSR array in which no column is named twice."""

    is_sparse = True

    @property
    def values(self) -> Array:
        return np.asarray(self.features.data)

    def raw(self, rows: Array | slice) -> Array:
        picked = self.features[rows].tocoo()
        cells = np.zeros(picked.shape)
        cells[picked.coords] = picked.data
        return cells

    def entries(self, delta: float = 0.0) -> dict[str, Any]:
        """Returns the fields of a kernel's `Entries`."""
        return {**self.order(delta), **self._arrays("values"), "columns": self.columns}

    def table(self, dtype: Any, delta: float = 0.0, height: int = BLOCK_ROWS) -> dict[str, Any]:
        strides = {"row_stride": 0, "column_stride": 0}
        return {**block_fields(self, dtype, delta, height), **self._arrays("features"), **strides}

    @cached_property
    def longest_row(self) -> int:
        return int(np.diff(self.features.indptr).max())

    @cached_property
    def own_moments(self) -> Moments:
        sums = np.zeros((self.columns, 5))
        matrix, first = self.features, 0 if self.subset is None else self.subset[0]
        entries = slice(*matrix.indptr[first : first + 2])
        sums[matrix.indices[entries], 0] = matrix.data[entries]
        bind(column_sums, table=self.entries(), sums=sums)()
        origin, stored = sums[:, 0].copy(), sums[:, 1].copy()
        weight, plain, squares = sums[:, 2:].T / self.weight_factor
        absent = np.where(stored < self.count, self.weight - weight, 0)
        with np.errstate(all="ignore"):
            plain, squares = plain - absent * origin, squares + absent * origin**2
        return Moments.from_sums(self.count, self.weight, origin, plain, squares, stored)

    def operators(self, scores: int = 1) -> list[Maker]:
        return self._makers(self._operator, self.count, True)

    def sample(self, most: int) -> tuple[Any, Array, float]:
        rows, targets, _ = self._operator(self.spread_out(most))
        return rows, targets, float(rows.squares(np.ones((1, len(targets)))).sum()) / len(targets)

    def _operator(self, picked: Array | slice) -> Block:
        rows, centres, factors = self.used(picked), self.scaling.centres, self.scaling.factors
        matrix = self.features if isinstance(rows, slice) else self.features[rows]
        matrix = matrix.astype(np.float64, copy=False)
        if (far := np.abs(centres * factors) > FAR).any():
            shifts = centres * (far & (self.own_moments.stored == self.count))
            parts = matrix.data - shifts[matrix.indices], matrix.indices, matrix.indptr
            matrix, centres = type(matrix)(parts, shape=matrix.shape), centres - shifts
        return self._as_block(Scaled(matrix, centres, factors, self.scaling.ones), picked)

    def _arrays(self, name: str) -> dict[str, Array]:
        matrix = self.features
        return {"starts": matrix.indptr, "indices": matrix.indices, name: matrix.data}
