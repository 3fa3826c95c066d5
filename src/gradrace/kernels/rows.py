"""Gathers a user's rows into a small block, scaling them on the way instead of in a copy."""

from dataclasses import dataclass

import numpy as np

from gradrace.kernels import maths, random
from gradrace.kernels.builder import Builder, Num, Pointer, Variable
from gradrace.kernels.lanes import full_lanes

BLOCK_ROWS = 48
WINDOW_ROWS = 2048
# The window also holds the two blocks after its last, which are fetched ahead.
ORDER_LENGTH = WINDOW_ROWS + 2 * BLOCK_ROWS

_CACHE_LINE = 64


@dataclass(frozen=True)
class Rows:
    """A table inside a kernel. Each row of `block` ends in a 1 for the intercept, then zeros."""

    k: Builder
    features: Pointer
    row_stride: Num
    column_stride: Num
    columns: Num
    count: Num
    subset: Pointer | None
    centres: Pointer
    factors: Pointer
    targets: Pointer
    target_centre: Num
    target_factor: Num
    weights: Pointer | None
    weight_factor: Num
    # The loss's own setting, such as Huber's threshold.
    delta: Num
    block: Pointer
    block_stride: Num
    block_targets: Pointer
    block_weights: Pointer
    order: Pointer
    # The epoch and the first position that `order` was worked out for.
    window: Pointer

    def locate(self, first: Num, epoch: Num, seed: Num) -> Pointer:
        """Row numbers from position `first` on. Epoch 0 is the table's own order."""
        k, start = self.k, self.window[1]
        outside = (first < start) | (first + BLOCK_ROWS > start + WINDOW_ROWS)
        with k.when((self.window[0] != epoch) | outside):
            self.window[0], self.window[1] = epoch, first
            shuffle = random.Shuffle(k, self.count, random.key(seed, epoch))
            for place in k.range(0, maths.minimum(self.count - first, ORDER_LENGTH)):
                row = Variable(first + place)
                with k.when(epoch > 0):
                    row.value = shuffle[row.value]
                self.order[place] = k.integer(self.subset[row.value] if self.subset else row.value)
        return self.order + (first - self.window[1])

    def gather(self, order: Pointer, count: Num) -> None:
        k, width = self.k, full_lanes(self.centres.dtype) // 2
        in_vectors = (self.column_stride == 1) & (self.columns >= width)
        with k.when(in_vectors):
            for place in k.range(0, count):
                row = order[place]
                # Asking early for one line of a row gets its page looked up in time.
                self.source(order[place + 2 * BLOCK_ROWS]).prefetch()
                for column in k.range(0, self.columns - width, width):
                    self._copy(row, place, column, width)
                self._copy(row, place, self.columns - width, width)
        with k.when(~in_vectors):
            for column in k.range(0, self.columns):
                for place in k.range(0, count):
                    self._copy(order[place], place, column, 1)
        for place in k.range(0, count):
            target = self.targets[order[place]].astype(np.float64)
            scaled = (target - self.target_centre) * self.target_factor
            self.block_targets[place] = scaled.astype(self.block.dtype)
            if self.weights:
                weight = self.weights[order[place]] * self.weight_factor
                self.block_weights[place] = weight.astype(self.block.dtype)

    def weighted(self, value: Num, place: Num) -> Num:
        return value * self.block_weights[place] if self.weights else value

    @property
    def line(self) -> int:
        """Columns in a cache line."""
        return _CACHE_LINE // int(self.features.dtype.itemsize)

    def source(self, row: Num) -> Pointer:
        return self.features + row * self.row_stride

    def _copy(self, row: Num, place: Num, column: Num, width: int) -> None:
        offset = column if width > 1 else column * self.column_stride
        raw = self.source(row).load(offset, width)
        centred = raw.astype(self.centres.dtype) - self.centres.load(column, width)
        scaled = centred * self.factors.load(column, width)
        (self.block + place * self.block_stride)[column] = scaled.astype(self.block.dtype)
