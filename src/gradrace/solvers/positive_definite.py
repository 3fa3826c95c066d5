"""Inverts stacks of Hessians, by matrix products where they are large."""

from typing import NamedTuple

import numpy as np

from gradrace.base.arrays import Array
from gradrace.kernels.threads import for_each_matrix

# Up to this size LAPACK takes a matrix whole. Beyond it, its inverse is three times as slow.
_SMALL = 32
# Where rounding has left a matrix indefinite, these shares of its diagonal are added in turn.
_JITTERS = (0.0, 1e-12, 1e-9, 1e-6)


class Inverses(NamedTuple):
    """The inverses of some positive definite matrices, each as WᵀW with a triangular W."""

    factors: Array

    @classmethod
    def of(cls, matrices: Array, added: Array) -> "Inverses":
        """Returns the inverses once `added` is on the diagonals, or NaN if they have overflowed."""
        systems = matrices.copy()
        diagonals = np.einsum("lii->li", systems)
        diagonals += added
        for jitter in _JITTERS:
            if jitter:
                diagonals += jitter * diagonals.max(axis=1, keepdims=True)
            try:
                return cls(for_each_matrix(_inverse_cholesky, systems))
            except np.linalg.LinAlgError:
                continue
        return cls(np.full_like(systems, np.nan))

    def times(self, vectors: Array) -> Array:
        """Returns each inverse times its own vector, which may have any shape."""
        halfway = self.factors @ vectors.reshape(len(vectors), -1, 1)
        return np.asarray(halfway.mT @ self.factors).reshape(vectors.shape)

    @property
    def diagonals(self) -> Array:
        return np.asarray(np.einsum("lij,lij->lj", self.factors, self.factors))


def _inverse_cholesky(matrices: Array) -> Array:
    """Returns the inverse of each lower Cholesky factor, from those of its two diagonal blocks."""
    if matrices.shape[-1] <= _SMALL:
        return np.linalg.inv(np.linalg.cholesky(matrices))
    half, inverse = matrices.shape[-1] // 2, np.zeros_like(matrices)
    inverse[:, :half, :half] = upper = _inverse_cholesky(matrices[:, :half, :half])
    below = matrices[:, half:, :half] @ upper.mT
    schur_complement = matrices[:, half:, half:] - below @ below.mT
    inverse[:, half:, half:] = lower = _inverse_cholesky(schur_complement)
    inverse[:, half:, :half] = lower @ (below @ -upper)
    return inverse
