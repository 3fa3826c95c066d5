"""Gathers a user's rows into a small block, scaling them on the way instead of in a copy."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from gradrace.kernels import maths
from gradrace.kernels.builder import Num
from gradrace.kernels.lanes import full_lanes
from gradrace.kernels.pointers import Pointer
from gradrace.kernels.random import BLOCK_ROWS, CACHE_LINE, Order


@dataclass(frozen=True)
class Rows(Order):
    """A table inside a kernel. Each row of `block` ends in a 1 for the intercept, then zeros."""

    features: Pointer
    row_stride: Num
    column_stride: Num
    columns: Num
    centres: Pointer
    factors: Pointer
    block: Pointer
    block_stride: Num
    block_targets: Pointer
    block_weights: Pointer
    # Set where `features` holds the entries of compressed sparse rows.
    starts: Pointer | None = None
    indices: Pointer | None = None

    def blocks(
        self, first: Num, end: Num, epoch: Num, seed: Num
    ) -> Iterator[tuple[Num, Num, Pointer]]:
        """Gathers each block in turn, and gives its position, its length and the rows after it."""
        for position in self.k.range(first, end, BLOCK_ROWS):
            yield position, *self._fill(position, end, epoch, seed)

    def gather(self, first: Num, end: Num, epoch: Num, seed: Num) -> None:
        """Gathers all the rows from `first` up to `end` into a block that is tall enough."""
        for position in self.k.range(first, end, BLOCK_ROWS):
            place = position - first
            below = replace(
                self,
                block=self.block + place * self.block_stride,
                block_targets=self.block_targets + place,
                block_weights=self.block_weights + place,
            )
            below._fill(position, end, epoch, seed)

    def _fill(self, position: Num, end: Num, epoch: Num, seed: Num) -> tuple[Num, Pointer]:
        """Gathers up to `BLOCK_ROWS` rows. Returns their count, and the rows after them."""
        count = maths.minimum(end - position, BLOCK_ROWS)
        order = self.locate(position, epoch, seed)
        self._look_up_pages(order, position, count)
        (self._scatter if self.starts else self._gather)(order, count)
        for place in self.k.range(0, count):
            self.block_targets[place] = self.target(order[place], self.block.dtype)
            if self.weights:
                self.block_weights[place] = self.weight(order[place], self.block.dtype)
        return count, order + BLOCK_ROWS

    def _look_up_pages(self, order: Pointer, position: Num, count: Num) -> None:
        """Touches a block's pages early and in one burst, so that their look-ups overlap."""
        next_block = BLOCK_ROWS - 1 - (position + BLOCK_ROWS - 1) % BLOCK_ROWS
        with self.k.when(next_block < count):
            for place in self.k.range(2 * BLOCK_ROWS, 3 * BLOCK_ROWS):
                self.source(order[next_block + place]).prefetch()

    def _gather(self, order: Pointer, count: Num) -> None:
        k, width = self.k, full_lanes(self.centres.dtype) // 2
        in_vectors = (self.column_stride == 1) & (self.columns >= width)
        with k.when(in_vectors):
            for place in k.range(0, count):
                row, soon = order[place], self.source(order[place + 2])
                for column in k.range(0, self.columns - width, width):
                    (soon + column).prefetch(level=1)
                    self._copy(row, place, column, width)
                self._copy(row, place, self.columns - width, width)
        with k.when(~in_vectors):
            for column in k.range(0, self.columns):
                for place in k.range(0, count):
                    self._copy(order[place], place, column, 1)

    def _scatter(self, order: Pointer, count: Num) -> None:
        assert self.starts and self.indices
        k, width = self.k, full_lanes(self.centres.dtype)
        for place in k.range(0, count):
            row, cells = order[place], self.block + place * self.block_stride
            for column, span in k.chunks(self.columns, width, 1):
                zero = -self.centres.load(column, span) * self.factors.load(column, span)
                cells[column] = zero.astype(cells.dtype)
            for entry in k.range(self.starts[row], k.integer(self.starts[row + 1])):
                column, value = self.indices[entry], self.features[entry].astype(self.centres.dtype)
                scaled = (value - self.centres[column]) * self.factors[column]
                cells[column] = scaled.astype(cells.dtype)

    def weighted(self, value: Num, place: Num) -> Num:
        return value * self.block_weights[place] if self.weights else value

    @property
    def line(self) -> int:
        """Columns in a cache line."""
        return CACHE_LINE // int(self.features.dtype.itemsize)

    def source(self, row: Num) -> Pointer:
        return self.features + row * self.row_stride

    def _copy(self, row: Num, place: Num, column: Num, width: int) -> None:
        offset = column if width > 1 else column * self.column_stride
        raw = self.source(row).load(offset, width)
        centred = raw.astype(self.centres.dtype) - self.centres.load(column, width)
        scaled = centred * self.factors.load(column, width)
        (self.block + place * self.block_stride)[column] = scaled.astype(self.block.dtype)
