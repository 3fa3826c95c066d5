"""Scans of residuals for a plane wave along several axes, and for a wave that is only local."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from gradrace.base.arrays import Array
from gradrace.curves.spectrum import highest_frequency

# Pure noise passes for a wave or a peak about this often.
_FALSE_ALARMS = 1e-3
# The shortest window has so many cells, and each further one so many times more.
_SHORTEST_WINDOW, _WINDOW_GROWTH = 16, 4


class Wave(NamedTuple):
    """A wave in the residuals."""

    # By how much the residual sum would fall without it.
    gain: float
    # Its value on each row.
    values: Array
    # Radians for each unit of each axis.
    frequencies: Array
    # If it is local: each row's distance from its middle, which is 1 where it ends.
    distances: Array | None = None


def is_significant(gain: float, variance: float, tries: int) -> bool:
    """Returns whether the best of so many tries on pure noise would rarely gain as much."""
    return gain > 2 * variance * math.log(tries / _FALSE_ALARMS)


def fitted_wave(
    angles: Array, weighted: Array, weights: Array, envelope: Array | float = 1.0
) -> tuple[float, Array]:
    """Returns the gain and the values of the wave whose amplitude and phase fit best."""
    basis = envelope * np.array([np.cos(angles), np.sin(angles)])
    values = np.linalg.lstsq(basis * weights @ basis.T, basis @ weighted)[0] @ basis
    return float(values @ weighted), values


def plane_wave(
    axes: Array, weighted: Array, weights: Array, variance: float, most_bins: int
) -> Wave | None:
    """Returns the strongest wave in any direction, if it stands out. `axes` is (axes, rows)."""
    spans = np.ptp(axes, axis=1)
    if not (np.isfinite(spans).all() and spans.all() and weighted.any()):
        return None
    shares = (axes - axes.min(axis=1, keepdims=True)) / spans[:, None]
    cells = _grid(shares, most_bins)
    places = np.ravel_multi_index(tuple((shares * cells[:, None] + 0.5).astype(np.intp)), cells + 1)
    gridded = np.bincount(places, weighted / np.abs(weighted).max(), (cells + 1).prod())
    # Padding to twice the span gives two bins to a cycle.
    padded = (2 * cells).tolist()
    gridded = gridded.reshape(cells + 1).astype(np.float32)
    heights = np.abs(np.fft.rfftn(gridded, padded, range(len(axes)), norm="forward"))
    bins = np.array(np.unravel_index(heights.argmax(), heights.shape))
    cycles = np.where(bins > cells, bins - 2 * cells, bins) / 2
    gain, values = fitted_wave(math.tau * cycles @ shares, weighted, weights)
    if not is_significant(gain, variance, heights.size):
        return None
    return Wave(gain, values, math.tau * cycles / spans)


def _grid(shares: Array, most_bins: int) -> Array:
    """Returns the number of cells along each axis. What one axis cannot use goes to the others."""
    useful = np.array([2 * highest_frequency(one, most_bins) for one in shares])
    cells, bins_left = np.ones(len(shares), np.intp), float(most_bins)
    for done, axis in enumerate(useful.argsort()):
        fair = bins_left ** (1 / (len(shares) - done)) / 2
        cells[axis] = max(round(useful[axis]) if useful[axis] <= fair else _fast_length(fair), 1)
        bins_left /= 2 * cells[axis]
    return cells


def _fast_length(most: float) -> int:
    """Returns a length a little below `most` that has only small factors, as the FFT likes."""
    power = 1 << max(int(math.log2(most)) - 2, 0)
    return int(most // power) * power


def local_wave(times: Array, weighted: Array, weights: Array, variance: float) -> Wave | None:
    """Returns the strongest wave in a window of any width, if it stands out from the noise.

    That finds a burst, and a stretch of a wave whose frequency drifts.
    """
    span = np.ptp(times)
    if not (0 < span < math.inf and weighted.any()):
        return None
    shares = (times - times.min()) / span
    cells = round(2 * highest_frequency(shares, len(times)))
    places = (shares * cells + 0.5).astype(np.intp)
    sums = np.bincount(places, weighted / np.abs(weighted).max()).astype(np.float32)
    sizes = np.bincount(places, weights / weights.max()).astype(np.float32)
    windows, width = [], _SHORTEST_WINDOW
    while width < cells:
        windows.append(_best_window(sums, sizes, width))
        width *= _WINDOW_GROWTH
    if not windows:
        return None
    _, middle, width, cycles = max(windows)
    offsets = (shares * cells - middle) / width
    distances = 2 * np.abs(offsets)
    inside, values = distances < 1, np.zeros(len(times))
    gain, values[inside] = fitted_wave(
        math.tau * cycles * offsets[inside],
        weighted[inside],
        weights[inside],
        _taper(offsets[inside]),
    )
    if not is_significant(gain, variance, 2 * cells * len(windows)):
        return None
    return Wave(gain, values, np.array([math.tau * cycles * cells / (width * span)]), distances)


def _best_window(sums: Array, sizes: Array, width: int) -> tuple[float, int, int, float]:
    """Returns the strength, middle, width and number of cycles of the strongest such window."""
    step = width // 2
    taper = _taper(np.arange(-step, step) / width).astype(np.float32)

    def windows(values: Array) -> Array:
        return sliding_window_view(np.pad(values, step), width)[::step]

    # The slowest waves are left to the scan for peaks. There are two bins to a cycle.
    slowest = 3
    spectra = np.fft.rfft(windows(sums) * taper, 2 * width, norm="forward")[:, slowest:-1]
    heights = np.abs(spectra)
    strengths = (width * heights.max(axis=1)) ** 2 / (windows(sizes) @ taper**2 + 1e-30)
    best = int(strengths.argmax())
    return float(strengths[best]), best * step, width, (slowest + int(heights[best].argmax())) / 2


def _taper(offsets: Array) -> Array:
    """Returns Hann's window, for offsets from -1/2 to 1/2."""
    return np.asarray(np.cos(math.pi * offsets) ** 2)
