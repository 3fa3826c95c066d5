"""Eigenvalues of Hessians, whatever the units of the variables."""

import numpy as np

from gradrace.base.arrays import Array
from gradrace.kernels.threads import for_each_matrix


def spectra(hessians: Array, unit: Array | float = 1.0) -> tuple[Array, Array, Array]:
    """Scales that make each diagonal 1, and the scaled matrices' eigenvalues and vectors.

    `unit` is the curvature to assume for a variable that has none.
    """
    sound = np.where(np.isfinite(hessians).all(axis=(1, 2), keepdims=True), hessians, 0.0)
    diagonal, largest = np.abs(sound.diagonal(axis1=1, axis2=2)), np.abs(sound).max(axis=2)
    sizes = np.where(diagonal > 0, diagonal, np.where(largest > 0, largest, unit))
    scales = np.maximum(sizes, 1e-300) ** -0.5
    scaled = np.nan_to_num(sound * scales[:, :, None] * scales[:, None, :], posinf=0, neginf=0)
    values, vectors = for_each_matrix(np.linalg.eigh, scaled)
    return scales, values, vectors
