"""Quantiles of weighted rows."""

import numpy as np

from gradrace.base.arrays import Array


def weighted_quantile(values: Array, weights: Array, q: float = 0.5) -> float:
    """Returns the quantile that the values would have if each were repeated by its weight.

    Where it falls between two values, it lies midway. A single weight serves for all values.
    """
    if len(weights) == 1:
        return float(np.quantile(values, q, method="averaged_inverted_cdf"))
    either_side = np.clip([q - 1e-10, q + 1e-10], 0, 1)
    return float(np.quantile(values, either_side, weights=weights, method="inverted_cdf").mean())
