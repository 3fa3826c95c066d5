"""The two matrix products of a linear layer, for a pack of runs or for one run alone.

A pack fills a vector with its runs. A run alone fills it with neighbouring columns instead.
"""

from collections.abc import Callable, Iterable

from gradrace.kernels.builder import Builder, Num, Pointer, Variable, select
from gradrace.kernels.lanes import full_lanes
from gradrace.kernels.maths import minimum, multiply_add
from gradrace.kernels.rows import Rows

# Six sums of two registers each, with their operands, fill AVX2's sixteen registers.
_TILES = (6, 2, 1)
_MOST_UNROLLED = 16


def sum_products(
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
    for first, height in k.chunks(count, *_TILES):
        tile = [first + offset for offset in range(height)]
        sums = [Variable(zero) for _ in tile]
        for i in terms(tile):
            for m, total in zip(tile, sums, strict=True):
                total.value = multiply_add(*factors(m, i), total.value)
        for m, total in zip(tile, sums, strict=True):
            finish(m, total.value)


def forward(
    rows: Rows, count: Num, weights: Pointer, scores: Pointer, lanes: int, coming: Pointer
) -> None:
    """Scores the block, and meanwhile fetches the `coming` rows into the cache."""
    k, width = rows.k, lanes if lanes > 1 else full_lanes(weights.dtype)
    span = 1 if lanes > 1 else width
    stretch = max(min(rows.line, _MOST_UNROLLED), span)

    def columns(tile: list[Num]) -> Iterable[Num]:
        # A burst of prefetches is partly dropped, so each stretch of columns asks for its own.
        ahead = [rows.source(coming[row]) for row in tile]
        whole = rows.columns // stretch * stretch if len(tile) == _TILES[0] or lanes == 1 else 0
        for start in k.range(0, whole, stretch):
            for source in ahead:
                for line in range(0, stretch, rows.line):
                    (source + (start + line) * rows.column_stride).prefetch()
            yield from (start + offset for offset in range(0, stretch, span))
        for row, source in zip(tile, ahead, strict=True):
            for column in k.range(whole, rows.columns + rows.line - 1, rows.line):
                (source + minimum(column, rows.columns - 1) * rows.column_stride).prefetch()
            (rows.targets + coming[row]).prefetch()
        yield from k.range(whole, rows.columns + 1, span)

    def factors(row: Num, column: Num) -> tuple[Num, Num]:
        values = (rows.block + row * rows.block_stride).load(column, span)
        return values, weights.load(column * lanes, width)

    def finish(row: Num, total: Num) -> None:
        scores[row * lanes] = total if lanes > 1 else total.sum()

    sum_products(k, count, columns, k.constant(0, weights.dtype, width), factors, finish)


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
    sum_products(k, rows.columns // span + 1, lambda _: k.range(0, count), zero, factors, finish)
