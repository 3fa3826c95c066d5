"""Tests whether the residuals follow a pattern, which shows that a formula is wrong."""

import numpy as np

from gradrace.base.arrays import Array
from gradrace.curves.least_squares import Curve, Sample
from gradrace.curves.leftovers import doubtful_spaces, thorough_bins
from gradrace.curves.scans import plane_wave
from gradrace.curves.waves import spaces_of, values_of

FEWEST_FOR_A_PATTERN = 20
# A correlation of neighbours that counts once it is two standard errors higher still.
_STRONG = 0.4
# A weaker correlation that counts if it lies so many standard errors above 0.
_WEAK, _SIGNIFICANT = 0.15, 3.0
# For that test, all but this share of the residuals are clipped.
_UNCLIPPED = 0.8
# A quick spectrum of the residuals has so many bins for each row and axis, up to a limit.
_BINS_FOR_A_ROW, _MOST_BINS = 16, 2**17
# A wave in it counts if it holds this share of the residual sum, and twice what noise could.
_PLAIN_SHARE = 0.02


def follow_a_pattern(curve: Curve, rows: Sample, point: Array) -> bool:
    """Returns whether the residuals at this point are more than noise."""
    residuals = curve.residuals(point, rows)
    if len(rows) < FEWEST_FOR_A_PATTERN or rows.is_exact(rows.row_weights @ residuals**2):
        return False
    if any(_is_strong(each) or _is_wave(each) for each in _in_order(rows, residuals)):
        return True
    return curve.has_waves and _has_spectral_peak(curve, rows, point, residuals)


def is_strong_pattern(rows: Sample, residuals: Array) -> bool:
    """Returns whether most of the residuals' size is a pattern."""
    return any(map(_is_strong, _in_order(rows, residuals)))


def _is_strong(residuals: Array) -> bool:
    return bool(_correlation(residuals - residuals.mean()) > _STRONG + 2 / len(residuals) ** 0.5)


@np.errstate(all="ignore")
def _has_spectral_peak(curve: Curve, rows: Sample, point: Array, residuals: Array) -> bool:
    """Returns whether a wave is left along the axes of the formula's waves.

    Neighbours in a column do not show one that is fast, or that runs across several columns.
    """
    weights = rows.row_weights
    weighted = weights * residuals
    variance = float(weighted @ weighted / weights.sum())
    is_doubtful = bool(doubtful_spaces(curve, rows, point))
    for axes in spaces_of(curve):
        quick_bins = min(_BINS_FOR_A_ROW * len(axes) * len(rows), _MOST_BINS)
        bins = thorough_bins(rows) if is_doubtful else quick_bins
        wave = plane_wave(values_of(curve, axes, rows), weighted, weights, 2 * variance, bins)
        if wave and wave.gain > _PLAIN_SHARE * (weighted @ residuals):
            return True
    return False


def _is_wave(residuals: Array) -> bool:
    """Returns whether neighbours are alike, even weakly, by more than chance.

    Residuals are clipped, so that a few large ones cannot hide a wave in the rest. The
    standard error comes from the products themselves, and so allows for unequal scatter.
    """
    places = np.arange(len(residuals))
    limit = np.interp(_UNCLIPPED * places[-1], places, np.sort(np.abs(residuals)))
    clipped = residuals.clip(-limit, limit)
    if not _correlation(clipped) > _WEAK:
        return False
    products = clipped[1:] * clipped[:-1]
    return bool(products.mean() > _SIGNIFICANT * products.std() / len(products) ** 0.5)


def _in_order(rows: Sample, residuals: Array) -> list[Array]:
    """Returns the weighted residuals in the order of each column."""
    scaled = residuals * rows.row_weights**0.5
    return [scaled[column.argsort(kind="stable")] for column in rows.columns]


def _correlation(residuals: Array) -> float:
    """Returns the correlation of each residual with the next."""
    return float(residuals[1:] @ residuals[:-1] / (residuals @ residuals or 1))
