"""The sandwich estimator of a covariance (Huber 1967, White 1980).

It is H⁻¹ S H⁻¹, where H is the curvature of the loss and S is the scatter of the rows' gradients.
Unlike H⁻¹ alone, it does not assume that the loss describes the noise.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from gradrace.base.arrays import Array

# A direction with less than this share of the largest curvature has none.
_SINGULAR = 1e-13


class RowTerms(NamedTuple):
    """What some rows add to a loss, with their weights applied."""

    # (rows, parameters): the derivatives of each row's prediction.
    jacobian: Array
    # For each row, the loss's second derivative in the prediction and its first derivative squared.
    curvatures: Array
    squared_slopes: Array


def inverse_curvature(curvature: Array) -> Array:
    """Returns the pseudo-inverse of a symmetric matrix, or NaN if the matrix is not finite."""
    if not np.isfinite(curvature).all():
        return np.full(curvature.shape, np.nan)
    return np.asarray(np.linalg.pinv(curvature, rtol=_SINGULAR, hermitian=True))


def sandwich_covariance(curvature: Array, scatter: Array) -> Array:
    """Returns H⁻¹ S H⁻¹."""
    inverse = inverse_curvature(curvature)
    return np.asarray(inverse @ scatter @ inverse)


def sandwich_of_rows(blocks: Iterable[RowTerms], parameters: int) -> Array:
    """Returns the covariance of a fit to independent rows, which may come in several blocks."""
    curvature, scatter = np.zeros((2, parameters, parameters))
    for jacobian, curvatures, squared_slopes in blocks:
        curvature += jacobian.T * curvatures @ jacobian
        scatter += jacobian.T * squared_slopes @ jacobian
    return sandwich_covariance(curvature, scatter)
