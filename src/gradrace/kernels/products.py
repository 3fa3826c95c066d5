"""The two matrix products of a linear layer, for a pack of runs or for one run alone."""

from collections.abc import Callable

from gradrace.kernels.builder import Builder, Num, Pointer, Variable, select
from gradrace.kernels.lanes import full_lanes
from gradrace.kernels.maths import multiply_add
from gradrace.kernels.rows import Rows

# Six sums of two registers each, with their operands, fill AVX2's sixteen registers.
_TILES = (6, 2, 1)


def _sum_products(
    k: Builder,
    count: Num,
    depth: Num,
    zero: Num,
    factors: Callable[[Num, Num], tuple[Num, Num]],
    finish: Callable[[Num, Num], None],
) -> None:
    """For each m below `count`, finishes the sum over i below `depth` of factors(m, i)."""
    for first, height in k.chunks(count, *_TILES):
        sums = [Variable(zero) for _ in range(height)]
        for i in k.range(0, depth):
            for offset, total in enumerate(sums):
                total.value = multiply_add(*factors(first + offset, i), total.value)
        for offset, total in enumerate(sums):
            finish(first + offset, total.value)


def forward(
    rows: Rows, count: Num, weights: Pointer, lanes: int, finish: Callable[[Num, Num], None]
) -> None:
    """Hands `finish` each row of the block with its score."""
    k, block, stride, width = rows.k, rows.block, rows.block_stride, full_lanes(weights.dtype)

    def factors(row: Num, i: Num) -> tuple[Num, Num]:
        values = block + row * stride
        return values[i] if lanes > 1 else values.load(i * width, width), weights.load(
            i * width, width
        )

    _sum_products(
        k,
        count,
        rows.columns + 1 if lanes > 1 else rows.columns // width + 1,
        k.constant(0, block.dtype, width),
        factors,
        lambda row, total: finish(row, total if lanes > 1 else total.sum()),
    )


def backward(
    rows: Rows, count: Num, slopes: Pointer, grads: Pointer, lanes: int, fresh: Num
) -> None:
    """Adds each row times its slope to `grads`, which counts as zero where `fresh` holds."""
    k, block, stride, width = rows.k, rows.block, rows.block_stride, full_lanes(grads.dtype)

    def factors(m: Num, row: Num) -> tuple[Num, Num]:
        values = block + row * stride
        return values[m] if lanes > 1 else values.load(m * width, width), slopes.load(
            row * lanes, lanes
        )

    def finish(m: Num, total: Num) -> None:
        grads[m * width] = total + select(fresh, 0, grads.load(m * width, width))

    outputs = rows.columns + 1 if lanes > 1 else rows.columns // width + 1
    _sum_products(k, outputs, count, k.constant(0, block.dtype, width), factors, finish)
