"""Tests whether neighbouring residuals are alike, which shows that a formula is wrong."""

import numpy as np

from gradrace.base.arrays import Array
from gradrace.curves.least_squares import Curve, Sample

FEWEST_FOR_A_PATTERN = 20
# A correlation of neighbours that counts once it is two standard errors higher still.
_STRONG = 0.4
# A weaker correlation that counts if it lies so many standard errors above 0.
_WEAK, _SIGNIFICANT = 0.15, 3.0


def follow_a_pattern(curve: Curve, rows: Sample, point: Array) -> bool:
    """Returns whether the residuals at this point are more than noise, along some column."""
    residuals = curve.residuals(point, rows)
    if len(rows) < FEWEST_FOR_A_PATTERN or not np.linalg.norm(residuals) > 1e-9 * rows.target_norm:
        return False
    return is_strong_pattern(rows, residuals) or any(map(_is_wave, _in_order(rows, residuals)))


def is_strong_pattern(rows: Sample, residuals: Array) -> bool:
    """Returns whether most of the residuals' size is a pattern."""
    centred = (ordered - ordered.mean() for ordered in _in_order(rows, residuals))
    return bool(max(map(_correlation, centred)) > _STRONG + 2 / len(rows) ** 0.5)


def _is_wave(residuals: Array) -> bool:
    """Returns whether neighbours are alike, even weakly, by more than chance.

    Residuals are clipped, so that a few large ones cannot hide a wave in the rest. The
    standard error comes from the products themselves, and so allows for unequal scatter.
    """
    limit = np.quantile(np.abs(residuals), 0.8)
    clipped = residuals.clip(-limit, limit)
    products = clipped[1:] * clipped[:-1]
    is_significant = products.mean() > _SIGNIFICANT * products.std() / len(products) ** 0.5
    return bool(is_significant and _correlation(clipped) > _WEAK)


def _in_order(rows: Sample, residuals: Array) -> list[Array]:
    """Returns the weighted residuals in the order of each column."""
    scaled = residuals * rows.row_weights**0.5
    return [scaled[column.argsort(kind="stable")] for column in rows.columns]


def _correlation(residuals: Array) -> float:
    """Returns the correlation of each residual with the next."""
    return float(residuals[1:] @ residuals[:-1] / (residuals @ residuals or 1))
