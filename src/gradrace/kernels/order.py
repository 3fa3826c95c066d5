"""Which rows a step takes, and their targets and weights, whatever the layout of the features."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from gradrace.kernels import maths, random
from gradrace.kernels.builder import Builder, Num, Pointer, Variable, select
from gradrace.kernels.call import Callee

BLOCK_ROWS = 48
WINDOW_ROWS = 2048
# The window also holds the three blocks after its last, which are fetched ahead.
ORDER_LENGTH = WINDOW_ROWS + 3 * BLOCK_ROWS
CACHE_LINE = 64
_SHUFFLED_AT_ONCE = 16


def fill_order(
    k: Builder, seed: Num, *, count: Num, subset: Pointer | None, order: Pointer, window: Pointer
) -> None:
    """Row numbers for the window's epoch and first position. Epoch 0 is the table's own order."""
    epoch, first = window[0], window[1]
    shuffle = random.Shuffle(k, count, random.key(seed, epoch))
    for place in k.range(0, maths.minimum(count - first, ORDER_LENGTH), _SHUFFLED_AT_ONCE):
        rows = Variable(maths.minimum(k.ramp(_SHUFFLED_AT_ONCE) + first + place, count - 1))
        with k.when(epoch > 0):
            rows.value = shuffle[rows.value]
        order[place] = k.integer(subset.gather(rows.value.each())) if subset else rows.value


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
    fill_order: Callee

    def batch(self, t: Num, size: Num, skipped: Num) -> tuple[Num, Num, Num]:
        """Step `t`'s epoch, first position and end. An epoch's last batch may be short."""
        batches = (self.count + size - 1) // size
        epoch = select(batches > 1, (t - skipped - 1) // batches + 1, 0)
        first = (t - skipped - 1) % batches * size
        return epoch, first, maths.minimum(first + size, self.count)

    def locate(self, first: Num, epoch: Num, seed: Num) -> Pointer:
        """Row numbers from position `first` on."""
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
