"""Which rows a step takes, and their targets and weights, whatever the layout of the features."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from gradrace.kernels import maths, random
from gradrace.kernels.builder import Builder, Num, Pointer, Variable, select

BLOCK_ROWS = 48
WINDOW_ROWS = 2048
# The window also holds the two blocks after its last, which are fetched ahead.
ORDER_LENGTH = WINDOW_ROWS + 2 * BLOCK_ROWS
CACHE_LINE = 64


@dataclass(frozen=True)
class Order:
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

    def batch(self, t: Num, size: Num, skipped: Num) -> tuple[Num, Num, Num]:
        """Step `t`'s epoch, first position and end. An epoch's last batch may be short."""
        batches = (self.count + size - 1) // size
        epoch = select(batches > 1, (t - skipped - 1) // batches + 1, 0)
        first = (t - skipped - 1) % batches * size
        return epoch, first, maths.minimum(first + size, self.count)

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
                self.order[place] = self.used(row.value)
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
