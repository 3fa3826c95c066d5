"""NumPy's arrays and SciPy's sparse ones, and columns that are known by number alone."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
MOST_COLUMNS = 2**27
_FEWEST_TO_NARROW = 2000


def is_sparse(values: Any) -> bool:
    """Returns whether this is one of SciPy's sparse matrices, without loading SciPy."""
    return hasattr(values, "tocsr")


def width_of(columns: Sequence[str]) -> int:
    """Returns how many columns there are, counting those that are not in use."""
    return columns.width if isinstance(columns, Numbered) else len(columns)


@dataclass(frozen=True, eq=False)
class Numbered(Sequence[str]):
    """The names of columns that have only numbers: those in use, out of `width`."""

    width: int
    # The columns in use, in rising order. None means all. The others are empty, and get no weight.
    places: NDArray[Any] | None = None
    # The first column's number in a LIBSVM file.
    base: int | None = None

    @classmethod
    def of(cls, matrix: Any, base: int | None = None) -> Numbered:
        """Returns a sparse matrix's columns, without the empty ones if those are very many."""
        width = matrix.shape[1]
        wasteful = width > max(matrix.nnz // 2, _FEWEST_TO_NARROW)
        return cls(width, np.union1d(matrix.indices, 0) if wasteful else None, base)

    def __len__(self) -> int:
        return self.width if self.places is None else len(self.places)

    def __getitem__(self, at: Any) -> Any:
        if isinstance(at, slice):
            return [self[each] for each in range(len(self))[at]]
        place = range(self.width)[at] if self.places is None else self.places[at]
        return str(place + (self.base or 0))

    def narrowed(self, features: Any) -> Any:
        """Returns the columns in use, of a matrix that has all of them."""
        if self.places is None:
            return features
        if isinstance(features, np.ndarray):
            return features[:, self.places]
        # A table of all columns is faster than a search, unless it dwarfs the matrix.
        if self.width <= 16 * features.nnz:
            known = np.full(self.width, -1, np.int32)
            known[self.places] = np.arange(len(self))
            found = known[features.indices]
            kept = found >= 0
        else:
            found = np.searchsorted(self.places, features.indices).clip(max=len(self) - 1)
            kept = self.places[found] == features.indices
        starts = np.append(0, kept.cumsum())[features.indptr].astype(features.indptr.dtype)
        parts = features.data[kept], found[kept].astype(starts.dtype), starts
        return type(features)(parts, shape=(features.shape[0], len(self)))

    def widened(self, values: NDArray[Any]) -> NDArray[Any]:
        """Returns the values with their last axis spread over all columns, 0 for unused ones."""
        if self.places is None:
            return values
        wide = np.zeros((*values.shape[:-1], self.width))
        wide[..., self.places] = values
        return wide


def is_uniform(values: Array) -> bool:
    """Returns whether positive values, such as weights, are all the same apart from rounding."""
    return bool(np.ptp(values) <= 1e-12 * values.max())
