"""Huber's threshold, from a scale of the residuals that a few wild targets do not move."""

from collections.abc import Callable

import numpy as np

from gradrace.base.arrays import Array
from gradrace.inference.quantiles import weighted_quantile

# The threshold in standard deviations. On normal noise, the fit is then 95% efficient.
_THRESHOLD = 1.345
# The median of a standard normal variable's absolute value.
NORMAL_MEDIAN = 0.6744897501960817
# Where most rows lie exactly on the model, the scale is this share of the targets' own.
_LEAST_SCALE = 1e-6


class RobustScale:
    """Estimates standard deviations from median absolute values. No estimate is 0.

    A single weight serves for all rows.
    """

    def __init__(self, targets: Array, weights: Array) -> None:
        deviations = np.abs(targets - weighted_quantile(targets, weights))
        self._typical = weighted_quantile(deviations, weights) or float(deviations.mean()) or 1.0

    @property
    def of_targets(self) -> float:
        """The scale of the targets about their median."""
        return self._typical / NORMAL_MEDIAN

    def of_residuals(self, residuals: Array, weights: Array) -> float:
        median = weighted_quantile(np.abs(residuals), weights)
        return max(median, _LEAST_SCALE * self._typical) / NORMAL_MEDIAN


def huber_threshold(
    first_scale: float, refit: Callable[[float], float], tolerance: float, most_fits: int
) -> float:
    """Returns the threshold that is 1.345 times the scale of its own fit's residuals.

    statsmodels' RLM does the same. `refit` fits with a threshold, and returns that scale. It is
    called until the threshold changes by no more than the share `tolerance`.
    """
    threshold = _THRESHOLD * first_scale
    for _ in range(most_fits):
        before, threshold = threshold, _THRESHOLD * refit(threshold)
        if abs(threshold - before) <= tolerance * threshold:
            break
    return threshold


def huber_terms(
    residuals: Array, precisions: Array, counts: Array, delta: float, rank: int
) -> tuple[Array, Array]:
    """Returns the expected curvature and squared slope of each observation's weighted loss.

    A residual times the root of its precision is taken to have one distribution in all rows. The
    slopes hold Huber's correction for a small sample, so that equal precisions give the
    covariance of statsmodels' RLM.
    """
    sizes, limits = np.abs(residuals) * np.sqrt(precisions), delta * np.sqrt(precisions)
    order, total = sizes.argsort(), counts.sum()
    sizes, shares = sizes[order], counts[order] / total
    # For each row's limit: the share of all sizes within it, and their mean square once clipped.
    within = np.searchsorted(sizes, limits, "right")
    inside = np.append(0, shares.cumsum())[within]
    squares = np.append(0, (shares * sizes**2).cumsum())[within] + limits**2 * (1 - inside)
    mean_inside = max(float(np.average(inside, weights=counts)), 1e-9)
    correction = (1 + rank / total * (1 - mean_inside) / mean_inside) ** 2 * total / (total - rank)
    return precisions * inside, precisions * squares * correction
