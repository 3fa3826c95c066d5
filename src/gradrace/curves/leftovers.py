"""Finds a wave or a peak that stands out from the noise in the residuals of all rows."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from gradrace.base.arrays import Array
from gradrace.curves.least_squares import Curve, Sample
from gradrace.curves.scans import Wave, fitted_wave, is_significant, local_wave, plane_wave
from gradrace.curves.spectrum import Spectrum, highest_frequency, local_maxima
from gradrace.curves.waves import (
    axes_of,
    is_any_weak,
    spaces_of,
    unsteady_waves,
    values_of,
    waves_in,
)
from gradrace.tracing.value import Value

# So many times the strongest leftover is set aside, to look beneath it.
_DEPTH = 3
# Gaps in a column give a wave aliases of almost its own height, so several peaks are compared.
_ALIASES, _ALIAS_HEIGHT = 4, 0.75
# The spectrum reaches this many cycles over a column's span, or half the rows if that is more.
_MOST_CYCLES = 2**19
# A spectrum along several axes has so many bins for each row, within these limits.
_BINS_FOR_A_ROW, _FEWEST_BINS, _MOST_BINS = 256, 2**18, 2**22
# To find a peak, a column is cut into cells, and windows of a few cells slide along it.
_MOST_CELLS, _MOST_ROWS_IN_A_CELL, _CELLS_IN_A_WINDOW = 2**17, 128, 4


@dataclass(frozen=True)
class Direction:
    """How a wave in the residuals runs."""

    axes: list[Value]
    # Radians for each unit of each axis, and the same for the next strongest wave, if any.
    frequencies: Array
    partner: Array | None = None


@dataclass(frozen=True)
class Leftover:
    """A wave or a peak in the residuals."""

    # By how much the residual sum would fall if the formula took it up.
    gain: float
    # Its value on each row, without the noise.
    values: Array
    # The frequency, if it is a steady wave along one axis.
    spectrum: Spectrum | None = None
    # How it runs, if it is any other wave.
    direction: Direction | None = None
    # If it is a local wave: each row's distance from its middle, which is 1 where it ends.
    distances: Array | None = None


def find_leftovers(
    curve: Curve, rows: Sample, point: Array, residuals: Array
) -> Iterator[Leftover]:
    """Yields the highest peak along each column and the strongest waves, largest gain first.

    The formula may be unable to take these up, as under a bound, so weaker ones follow.
    """
    weights, axes = rows.row_weights, _wave_axes(curve, rows)
    spaces, local_axes = doubtful_spaces(curve, rows, point), _doubtful_axes(curve, rows, point)
    for _ in range(_DEPTH):
        weighted = residuals if rows.weights is None else residuals * rows.weights
        variance = float(weighted @ weighted / weights.sum())
        leftovers = (
            *(_peak(column, weighted, rows.weights, variance) for column in rows.columns),
            *(_wave(times, weighted, weights, variance) for times in axes),
            *(_plane(curve, rows, space, weighted, variance) for space in spaces),
            *(_local(curve, rows, axis, weighted, variance) for axis in local_axes),
        )
        found = sorted(filter(None, leftovers), key=lambda leftover: -leftover.gain)
        if not found:
            return
        yield from found
        residuals = residuals - found[0].values


def doubtful_spaces(curve: Curve, rows: Sample, point: Array) -> list[list[Value]]:
    """Returns the sets of several axes to scan together. Strong waves are spared that cost."""
    spaces = [axes for axes in spaces_of(curve) if len(axes) > 1]
    return spaces if spaces and is_any_weak(curve, waves_in(curve.value), rows, point) else []


def thorough_bins(rows: Sample) -> int:
    """Returns the size of a spectrum along several axes."""
    return min(max(_BINS_FOR_A_ROW * len(rows), _FEWEST_BINS), _MOST_BINS)


def _doubtful_axes(curve: Curve, rows: Sample, point: Array) -> list[Value]:
    """Returns the axes to scan in windows. Strong waves and steady ones are spared that cost."""
    waves = unsteady_waves(curve)
    return axes_of(waves) if waves and is_any_weak(curve, waves, rows, point) else []


def spectrum_for(curve: Curve, rows: Sample, leftover: Leftover) -> Spectrum | None:
    """Returns the frequencies to start from, if the formula has a wave.

    They are the leftover's, the strongest other one, which a product of two waves needs, and half
    the leftover's, since a squared or rectified wave repeats twice in a cycle.
    """

    def strongest(values: Array) -> Spectrum | None:
        weighted = rows.row_weights * (values - np.average(values, weights=rows.weights))
        waves = (_wave(times, weighted, rows.row_weights, 0.0) for times in _wave_axes(curve, rows))
        wave = max(filter(None, waves), key=lambda wave: wave.gain, default=None)
        return wave.spectrum if wave else None

    if not (left := leftover.spectrum or strongest(leftover.values)):
        return None
    other = strongest(rows.targets - leftover.values) or left
    return Spectrum(np.concatenate([left.peaks, other.peaks, left.peaks / 2]), left.highest)


def _peak(
    column: Array, weighted: Array, weights: Array | None, variance: float
) -> Leftover | None:
    """Returns the highest peak or dip that windows of any width find along the column."""
    if not np.ptp(column) > 0:
        return None
    cells = _cells_of(column)
    sums, sizes = np.bincount(cells, weighted), np.bincount(cells, weights).astype(float)
    levels = []
    while len(sums) >= _CELLS_IN_A_WINDOW:
        gains = _windows(sums) ** 2 / (_windows(sizes) + 1e-300)
        levels.append((gains, sums, sizes))
        sums, sizes = _in_pairs(sums), _in_pairs(sizes)
    level = int(np.argmax([gains.max() for gains, _, _ in levels]))
    gains, sums, sizes = levels[level]
    gain, finest_gains = float(gains.max()), levels[0][0]
    if not is_significant(gain, variance, len(finest_gains)):
        return None
    # The shape is the mean residual of each cell, in and beside the windows that stand out.
    is_inside = _windows(_windows(gains >= gain / 2))[3:-6] > 0
    is_filled = sizes > 0
    means = (sums * is_inside)[is_filled] / sizes[is_filled]
    cells >>= level
    middles = np.bincount(cells, column)[is_filled] / np.bincount(cells)[is_filled]
    return Leftover(gain, np.interp(column, middles, means))


def _cells_of(column: Array) -> Array:
    """Numbers each row's cell. Cells are equally wide, or equally full if the rows are crowded."""
    count = min(len(column), _MOST_CELLS)
    cells = ((column - column.min()) * ((count - 0.5) / np.ptp(column))).astype(np.intp)
    if np.bincount(cells).max() > _MOST_ROWS_IN_A_CELL * len(column) / count:
        cells[column.argsort()] = np.arange(len(column)) * count // len(column)
    return np.asarray(cells)


def _windows(values: Array) -> Array:
    """Returns the sum in every window, also in those that overhang an end."""
    return np.convolve(values, np.ones(_CELLS_IN_A_WINDOW))


def _in_pairs(values: Array) -> Array:
    """Returns the sums of neighbouring pairs."""
    padded = np.append(values, np.zeros(len(values) % 2))
    return np.asarray(padded[::2] + padded[1::2])


def _wave_axes(curve: Curve, rows: Sample) -> list[Array]:
    """Returns the values along which the formula's waves run: x for sin(w*x), or log(x)."""
    axes = axes_of(waves_in(curve.value))
    return list(values_of(curve, axes, rows)) if axes else []


def _plane(
    curve: Curve, rows: Sample, axes: list[Value], weighted: Array, variance: float
) -> Leftover | None:
    """Returns the strongest wave along these axes, with the next if the formula has several."""
    places, weights = values_of(curve, axes, rows), rows.row_weights
    bins = thorough_bins(rows)
    if not (wave := plane_wave(places, weighted, weights, variance, bins)):
        return None
    partner: Wave | None = None
    if len(waves_in(curve.value)) > 1:
        partner = plane_wave(places, weighted - weights * wave.values, weights, variance, bins)
    if not partner:
        return Leftover(wave.gain, wave.values, direction=Direction(axes, wave.frequencies))
    direction = Direction(axes, wave.frequencies, partner.frequencies)
    return Leftover(wave.gain + partner.gain, wave.values + partner.values, direction=direction)


def _local(
    curve: Curve, rows: Sample, axis: Value, weighted: Array, variance: float
) -> Leftover | None:
    """Returns the strongest wave that a window finds along the axis."""
    (times,) = values_of(curve, [axis], rows)
    if not (wave := local_wave(times, weighted, rows.row_weights, variance)):
        return None
    direction = Direction([axis], wave.frequencies)
    return Leftover(wave.gain, wave.values, direction=direction, distances=wave.distances)


def _wave(times: Array, weighted: Array, weights: Array, variance: float) -> Leftover | None:
    """Returns the strongest wave in the weighted residuals, if it stands out from the noise."""
    span = np.ptp(times)
    if not 0 < span < math.inf:
        return None
    shares = (times - times.min()) / span
    highest = highest_frequency(shares, max(_MOST_CYCLES, len(times) / 2))
    # On an even grid, each row has a cell to itself. Padding to twice the span halves the bins.
    cells = max(round(2 * highest), 4)
    gridded = np.bincount((shares * cells + 0.5).astype(np.intp), weighted)
    length = 1 << math.ceil(math.log2(2 * cells))
    # NumPy keeps to float32 only if it normalises, and is then three times as fast.
    unit = np.abs(gridded).max()
    heights = np.abs(np.fft.rfft((gridded / unit).astype(np.float32), length, norm="forward"))
    rough_gain = 2 * (float(heights.max()) * unit * length) ** 2 / weights.sum()
    if not is_significant(rough_gain, variance, cells):
        return None
    tops = local_maxima(heights, _ALIASES)
    tops = tops[heights[tops] >= _ALIAS_HEIGHT * heights.max()]
    # A parabola through three bins gives the frequency between them.
    before, top, after = heights[tops - 1], heights[tops], heights[tops + 1]
    vertices = tops + (after - before) / (2 * (2 * top - before - after) + 1e-30)
    waves = [
        _fitted_wave(shares, weighted, weights, math.tau * cycles, math.tau * highest)
        for cycles in vertices.astype(float) * cells / length
    ]
    return max(waves, key=lambda wave: wave.gain, default=None)


def _fitted_wave(
    shares: Array, weighted: Array, weights: Array, frequency: float, highest: float
) -> Leftover:
    """Returns the wave of this frequency whose amplitude and phase fit best."""
    gain, values = fitted_wave(frequency * shares, weighted, weights)
    return Leftover(gain, values, Spectrum(np.array([frequency]), highest))
