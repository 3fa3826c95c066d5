"""Newton's step for dense Hessians, by eigenvalues that do not depend on the variables' units."""

from typing import NamedTuple

import numpy as np

from gradrace.base.arrays import Array
from gradrace.kernels.threads import for_each_matrix


class Spectra(NamedTuple):
    """The eigendecompositions of several Hessians. The first axis of each array is the Hessian."""

    # Multiplying a Hessian's rows and columns by these makes its diagonal 1 or -1.
    scales: Array
    # Of the scaled Hessians, from the lowest eigenvalue up. The eigenvectors are columns.
    eigenvalues: Array
    eigenvectors: Array

    def newton_steps(self, gradients: Array, curvatures: Array) -> Array:
        """Returns a step for each row of `gradients`.

        `curvatures` stand in for the eigenvalues, so the caller decides what happens along
        directions that are flat or curve downwards. An infinite one means no move.
        """
        along = np.einsum("pij,pi->pj", self.eigenvectors, self.scales * gradients) / curvatures
        return np.asarray(-self.scales * np.einsum("pij,pj->pi", self.eigenvectors, along))


def spectra(hessians: Array, assumed_curvature: Array | float = 1.0) -> Spectra:
    """Returns the spectra of a stack of Hessians. One that is not finite counts as 0.

    A variable that has no curvature at all is scaled by `assumed_curvature`.
    """
    finite = np.where(np.isfinite(hessians).all(axis=(1, 2), keepdims=True), hessians, 0.0)
    diagonal = np.abs(finite.diagonal(axis1=1, axis2=2))
    largest = np.abs(finite).max(axis=2)
    sizes = np.where(diagonal > 0, diagonal, np.where(largest > 0, largest, assumed_curvature))
    scales = np.maximum(sizes, 1e-300) ** -0.5
    scaled = np.nan_to_num(finite * scales[:, :, None] * scales[:, None, :], posinf=0, neginf=0)
    return Spectra(scales, *for_each_matrix(np.linalg.eigh, scaled))
