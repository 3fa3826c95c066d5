"""Shuffles and noise, as pure functions of a seed and a step."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from gradrace.kernels import maths
from gradrace.kernels.builder import INT, Builder, Num, Variable, select
from gradrace.kernels.call import Callee
from gradrace.kernels.pointers import Pointer

_BITS = np.dtype(np.uint64)
_GOLDEN = 0x9E3779B97F4A7C15
_ROUNDS = 3
# On a grid below 8 by 8, some orders come up more often than others.
_SMALLEST_SHIFT = 3


def _scramble(x: Num) -> Num:
    """Returns the bits mixed by SplitMix64's finaliser (Steele, Lea and Flood 2014)."""
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return x ^ (x >> 31)


def key(seed: Num, *counters: Num | int) -> Num:
    """Returns 64 random bits for this seed and these counters."""
    bits = _scramble(seed.astype(_BITS) + _GOLDEN)
    for counter in counters:
        bits = _scramble(bits + (seed.k.integer(counter).astype(_BITS) + 1) * _GOLDEN)
    return bits


def normal(bits: Num) -> Num:
    """Returns a standard normal number, by the Box-Muller transform."""
    high, low = ((half.astype(np.float64) + 0.5) / 2**32 for half in (bits >> 32, bits & 2**32 - 1))
    return maths.sqrt(maths.log(high) * -2) * maths.library("cos", low * math.tau)


def noise_at(seed: Num, t: Num, index: Num) -> Num:
    return normal(key(seed, t, index))


def uniform_bits(bits: Num, places: Num) -> Num:
    """Returns 32 random bits for each place. They are cheaper than those of `key`, and weaker."""
    x = (places.astype(np.uint32) + bits.astype(np.uint32)) * 0x9E3779B1
    return (x ^ (x >> 15)) * 0x85EBCA6B


def fill_noise(k: Builder, steps: Num, *, seed: Num, size: Num, out: Pointer) -> None:
    for at in k.range(0, steps * size):
        out[at] = noise_at(seed, at // size + 1, at % size)


class Shuffle:
    """A random permutation that takes no memory: a Feistel network on a near-square grid."""

    def __init__(self, k: Builder, count: Num, bits: Num) -> None:
        self.k, self.count = k, count.astype(_BITS)
        self.keys = [key(bits, place) for place in range(2 * _ROUNDS)]
        shift = Variable(self.count.like(_SMALLEST_SHIFT))
        with k.repeat_while(lambda: (self.count >> (shift.value * 2)) > 1):
            shift.value += 1
        self.shift = shift.value
        self.last_column = (self.count.like(1) << self.shift) - 1
        rows = (self.count + self.last_column) >> self.shift
        self.rows = maths.maximum(rows, 2**_SMALLEST_SHIFT)

    def __getitem__(self, position: Num) -> Num:
        # The grid is larger than the count: walk on until back inside.
        cell = Variable(self._permute(position.astype(_BITS)))
        with self.k.repeat_while(lambda: (cell.value >= self.count).any()):
            cell.value = select(cell.value >= self.count, self._permute(cell.value), cell.value)
        return cell.value.astype(INT)

    def _permute(self, cell: Num) -> Num:
        row, column = cell >> self.shift, cell & self.last_column
        for column_key, row_key in zip(self.keys[::2], self.keys[1::2], strict=True):
            column = (column + _mix(row, column_key)) & self.last_column
            row = row + ((_mix(column, row_key) * self.rows) >> 32)
            row = select(row >= self.rows, row - self.rows, row)
        return (row << self.shift) | column


def _mix(value: Num, bits: Num) -> Num:
    """Returns 32 well-mixed bits, at half the cost of a full scramble."""
    x = (value + bits) * _GOLDEN
    return ((x ^ (x >> 32)) * _GOLDEN) >> 32


BLOCK_ROWS = 48
WINDOW_ROWS = 2048
# The window also holds the three blocks after its last, which are fetched ahead.
ORDER_LENGTH = WINDOW_ROWS + 3 * BLOCK_ROWS
CACHE_LINE = 64
_SHUFFLED_AT_ONCE = 16


def fill_order(
    k: Builder, seed: Num, *, count: Num, subset: Pointer | None, order: Pointer, window: Pointer
) -> None:
    """Fills `order` with the row numbers for the window's epoch, from its first position on.

    Epoch 0 is the table's own order.
    """
    epoch, first = window[0], window[1]
    shuffle = Shuffle(k, count, key(seed, epoch))
    for place in k.range(0, maths.minimum(count - first, ORDER_LENGTH), _SHUFFLED_AT_ONCE):
        rows = Variable(maths.minimum(k.ramp(_SHUFFLED_AT_ONCE) + first + place, count - 1))
        with k.when(epoch > 0):
            rows.value = shuffle[rows.value]
        order[place] = k.integer(subset.gather(rows.value.each())) if subset else rows.value


@dataclass(frozen=True)
class Order:
    """A table's targets and weights, and the shuffled order in which a kernel takes its rows."""

    k: Builder
    count: Num
    subset: Pointer | None
    targets: Pointer
    target_centre: Num
    target_factor: Num
    weights: Pointer | None
    weight_factor: Num
    # The loss's own setting, such as Huber's threshold.
    delta: Num
    order: Pointer
    # The epoch and the first position that `order` was worked out for.
    window: Pointer
    fill_order: Callee

    def batch(self, t: Num, size: Num, skipped: Num) -> tuple[Num, Num, Num]:
        """Returns step `t`'s epoch, first position and end. An epoch's last batch may be short."""
        batches = maths.divided_up(self.count, size)
        epoch = select(batches > 1, (t - skipped - 1) // batches + 1, 0)
        first = (t - skipped - 1) % batches * size
        return epoch, first, maths.minimum(first + size, self.count)

    def locate(self, first: Num, epoch: Num, seed: Num) -> Pointer:
        """Returns a pointer to the row numbers from position `first` on."""
        k, start = self.k, self.window[1]
        outside = (first < start) | (first + BLOCK_ROWS > start + WINDOW_ROWS)
        with k.when((self.window[0] != epoch) | outside):
            self.window[0], self.window[1] = epoch, first
            self.fill_order(seed)
        return self.order + (first - self.window[1])

    def used(self, place: Num) -> Num:
        return self.k.integer(self.subset[place]) if self.subset else place

    def target(self, row: Num, dtype: Any) -> Num:
        scaled = (self.targets[row].astype(np.float64) - self.target_centre) * self.target_factor
        return scaled.astype(dtype)

    def weight(self, row: Num, dtype: Any) -> Num:
        if self.weights is None:
            return self.k.constant(1, dtype)
        return (self.weights[row] * self.weight_factor).astype(dtype)
