"""Finds a wave or a peak that stands out from the noise in the residuals of all rows."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from gradrace.base.arrays import Array
from gradrace.curves.least_squares import Curve, Sample
from gradrace.curves.spectrum import Spectrum, highest_frequency, local_maxima
from gradrace.tracing.program import Program, in_order
from gradrace.tracing.value import Value

# Pure noise passes for a wave or a peak about this often.
_FALSE_ALARMS = 1e-3
# So many times the strongest leftover is set aside, to look beneath it.
_DEPTH = 3
# Gaps in a column give a wave aliases of almost its own height, so several peaks are compared.
_ALIASES, _ALIAS_HEIGHT = 4, 0.75
# The spectrum reaches this many cycles over a column's span, or half the rows if that is more.
_MOST_CYCLES = 2**19
# To find a peak, a column is cut into cells, and windows of a few cells slide along it.
_MOST_CELLS, _MOST_ROWS_IN_A_CELL, _CELLS_IN_A_WINDOW = 2**17, 128, 4


@dataclass(frozen=True)
class Leftover:
    """A wave or a peak in the residuals."""

    # By how much the residual sum would fall if the formula took it up.
    gain: float
    # Its value on each row, without the noise.
    values: Array
    # The frequency, if it is a wave.
    spectrum: Spectrum | None = None


def find_leftovers(curve: Curve, rows: Sample, residuals: Array) -> Iterator[Leftover]:
    """Yields the highest peak along each column and the strongest wave, largest gain first.

    The formula may be unable to take these up, as under a bound, so weaker ones follow.
    """
    total = len(rows) if rows.weights is None else rows.weights.sum()
    for _ in range(_DEPTH):
        weighted = residuals if rows.weights is None else residuals * rows.weights
        variance = float(weighted @ weighted / total)
        peaks = (_peak(column, weighted, rows.weights, variance) for column in rows.columns)
        waves = (
            _wave(times, weighted, rows.row_weights, variance) for times in _wave_axes(curve, rows)
        )
        found = sorted(filter(None, (*peaks, *waves)), key=lambda leftover: -leftover.gain)
        if not found:
            return
        yield from found
        residuals = residuals - found[0].values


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


def _is_significant(gain: float, variance: float, tries: int) -> bool:
    """Returns whether the best of so many tries on pure noise would rarely gain as much."""
    return gain > 2 * variance * math.log(tries / _FALSE_ALARMS)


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
    if not _is_significant(gain, variance, len(finest_gains)):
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
    inputs: dict[int, set[str]] = {}
    for node in in_order([curve.value]):
        inputs[id(node)] = set(node.name[:1]).union(*(inputs[id(arg)] for arg in node.args))
    angles = [node.args[0] for node in in_order([curve.value]) if node.op in ("sin", "cos")]
    axes: dict[int, Value] = {}
    for node in (node for node in in_order(angles) if "p" in inputs[id(node)]):
        axes |= {id(arg): arg for arg in node.args if inputs[id(arg)] == {"x"}}
    columns = dict(zip(list(curve.inputs)[curve.size :], rows.columns, strict=True))
    return [Program.record({"0": axis}).run_numpy(columns)["0"] for axis in axes.values()]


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
    if not _is_significant(rough_gain, variance, cells):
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
    basis = np.array([np.cos(frequency * shares), np.sin(frequency * shares)])
    amplitudes = np.linalg.lstsq(basis * weights @ basis.T, basis @ weighted)[0]
    values = amplitudes @ basis
    return Leftover(float(values @ weighted), values, Spectrum(np.array([frequency]), highest))
