"""The two matrix products of a linear layer, for a pack of runs or for one run alone.

A pack fills a vector with its runs. A run alone fills it with neighbouring columns instead.
"""

from collections.abc import Callable, Iterable

from gradrace.kernels import machine
from gradrace.kernels.builder import Builder, Num, Variable, select
from gradrace.kernels.lanes import full_lanes
from gradrace.kernels.maths import minimum, multiply_add
from gradrace.kernels.pointers import Pointer
from gradrace.kernels.random import CACHE_LINE
from gradrace.kernels.rows import Rows

# In a loop that is unrolled further, LLVM loads operands so early that it runs out of registers.
_UNROLLED = 2


def _tallest_tile() -> int:
    """Returns how many sums, of two registers each, fit in the registers beside their operands."""
    return 12 if machine.vector_bytes() == 64 else 6


def _sum_products(
    k: Builder,
    count: Num,
    terms: Callable[[list[Num]], Iterable[Num]],
    zero: Num,
    factors: Callable[[Num, Num], tuple[Num, Num]],
    finish: Callable[[Num, Num], None],
) -> None:
    """Emits sums of products.

    For each m below `count`, `finish` gets the sum of factors(m, i) over the i that `terms` gives.
    """
    for first, height in k.chunks(count, _tallest_tile(), 4, 2, 1):
        tile = [first + offset for offset in range(height)]
        sums = [Variable(zero) for _ in tile]
        for i in terms(tile):
            for m, total in zip(tile, sums, strict=True):
                total.value = multiply_add(*factors(m, i), total.value)
        for m, total in zip(tile, sums, strict=True):
            finish(m, total.value)


def forward(
    rows: Rows,
    count: Num,
    weights: Pointer,
    scores: Pointer,
    lanes: int,
    coming: Pointer,
    prefetches: Num,
) -> None:
    """Scores the block. Where `prefetches` holds, it also asks the cache for the `coming` rows."""
    k, width = rows.k, lanes if lanes > 1 else full_lanes(weights.dtype)
    span, unrolled = (1, _UNROLLED) if lanes > 1 else (width, 1)
    stretch = max(CACHE_LINE // weights.dtype.itemsize, span)

    def columns(tile: list[Num]) -> Iterable[Num]:
        ahead = [rows.source(coming[row]) for row in tile]

        def prefetch(column: Num) -> None:
            for source in ahead:
                (source + column * rows.column_stride).prefetch()

        # A burst of prefetches is partly dropped, so each stretch of columns asks for its own.
        whole = rows.columns // stretch * stretch
        for start in k.range(0, whole, stretch):
            with k.when(prefetches):
                for line in range(0, stretch, rows.line):
                    prefetch(start + line)
            for step in k.range(0, stretch, unrolled * span):
                yield from (start + step + offset for offset in range(unrolled))
        with k.when(prefetches):
            for column in k.range(whole, rows.columns + rows.line - 1, rows.line):
                prefetch(minimum(column, rows.columns - 1))
            for row in tile:
                (rows.targets + coming[row]).prefetch()
        yield from k.range(whole, rows.columns + 1, span)

    def factors(row: Num, column: Num) -> tuple[Num, Num]:
        values = (rows.block + row * rows.block_stride).load(column, span)
        return values, weights.load(column * lanes, width)

    def finish(row: Num, total: Num) -> None:
        scores[row * lanes] = total if lanes > 1 else total.sum()

    _sum_products(k, count, columns, k.constant(0, weights.dtype, width), factors, finish)


def backward(
    rows: Rows, count: Num, slopes: Pointer, grads: Pointer, lanes: int, fresh: Num
) -> None:
    """Adds each row times its slope to `grads`, which counts as zero where `fresh` holds."""
    k, width = rows.k, full_lanes(grads.dtype)
    span = 1 if lanes > 1 else width

    def factors(m: Num, row: Num) -> tuple[Num, Num]:
        values = (rows.block + row * rows.block_stride).load(m * span, span)
        return values, slopes.load(row * lanes, lanes)

    def finish(m: Num, total: Num) -> None:
        grads[m * width] = total + select(fresh, 0, grads.load(m * width, width))

    zero = k.constant(0, grads.dtype, width)
    _sum_products(k, rows.columns // span + 1, lambda _: k.range(0, count), zero, factors, finish)
