"""The frequencies that rows show, whether or not they are evenly spaced."""

import math
from typing import NamedTuple

import numpy as np

from gradrace.base.arrays import Array

# So many peaks are kept. The spectrum has so many bins to a cycle, and reaches so many cycles.
_PEAKS, _OVERSAMPLING, _MOST_CYCLES = 12, 8, 2**15
# Uneven rows can show waves that are much faster than their mean spacing.
_CYCLES_BETWEEN_ROWS = 30


class Spectrum(NamedTuple):
    """Frequencies are in radians over the whole span of the rows."""

    # The strongest first.
    peaks: Array
    # The highest that the rows can show.
    highest: float


def spectrum_of(times: Array, targets: Array) -> Spectrum:
    """Returns the spectrum of the targets, after a straight line is taken out."""
    if not (np.isfinite(times).all() and (span := np.ptp(times)) > 0):
        return Spectrum(np.ones(1), 1.0)
    shares = (times - times.min()) / span
    highest = highest_frequency(shares, _MOST_CYCLES)
    cells = 1 << math.ceil(math.log2(4 * highest * _OVERSAMPLING))
    places = (shares * (cells / _OVERSAMPLING)).round().astype(int)
    detrended = targets - np.polyval(np.polyfit(shares, targets, 1), shares)
    heights = np.abs(np.fft.rfft(np.bincount(places, detrended, cells)))
    tops = local_maxima(heights[: int(highest * _OVERSAMPLING) + 2], _PEAKS)
    cycles = tops / _OVERSAMPLING if len(tops) else np.ones(1)
    return Spectrum(math.tau * cycles, math.tau * highest)


def highest_frequency(shares: Array, most: float) -> float:
    """Returns the most cycles that rows can show. `shares` are their places, from 0 to 1."""
    gaps = np.diff(np.sort(shares))
    gaps = gaps[gaps > 1e-9]
    # On an even grid, faster waves only repeat slower ones.
    return float(min(0.5 / gaps.min(), _CYCLES_BETWEEN_ROWS * len(gaps), most))


def local_maxima(heights: Array, most: int) -> Array:
    """Returns the places of up to `most` local maxima, the highest first."""
    tops = np.flatnonzero((heights[1:-1] >= heights[:-2]) & (heights[1:-1] >= heights[2:])) + 1
    if len(tops) > most:
        tops = tops[np.argpartition(-heights[tops], most)[:most]]
    return tops[np.argsort(-heights[tops], kind="stable")]
