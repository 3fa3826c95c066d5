"""Products and transposes of matrices whose sizes are known only when the kernel runs.

Each sum runs through its terms in order, whatever the tile, the vector width or the lanes.
"""

from __future__ import annotations

from typing import NamedTuple

from gradrace.kernels import machine
from gradrace.kernels.builder import Builder, Num, Term, Variable
from gradrace.kernels.lanes import vector_lanes
from gradrace.kernels.maths import minimum, multiply_add
from gradrace.kernels.pointers import Pointer
from gradrace.kernels.subroutines import call_subroutine


class Matrix(NamedTuple):
    """A matrix in a kernel. In a pack of runs, each of its entries is a vector of `lanes`."""

    first: Pointer
    # How far apart neighbouring rows and columns lie, counted in entries.
    row_stride: Term
    column_stride: Term = 1
    lanes: int = 1

    def at(self, row: Term, column: Term = 0) -> Pointer:
        return self.first + (row * self.row_stride + column * self.column_stride) * self.lanes

    def from_corner(self, row: Term, column: Term) -> Matrix:
        """Returns the part of it below and to the right of this entry."""
        return self._replace(first=self.at(row, column))

    @property
    def transposed(self) -> Matrix:
        """The transpose, without a copy."""
        return self._replace(row_stride=self.column_stride, column_stride=self.row_stride)


class Sizes(NamedTuple):
    """The rows and the columns of a product, and the terms in each of its sums."""

    rows: Term
    columns: Term
    terms: Term


def multiply(
    out: Matrix, left: Matrix, right: Matrix, sizes: Sizes, start: Matrix | None = None
) -> None:
    """Sets `out` to `left @ right + start`.

    Only `left` may be a transpose, unless the entries are vectors. Reading `right` and `start`
    may overhang their ends by a vector.
    """
    _multiply(out, left, right, sizes, start or out, "add" if start else "set")


def multiply_into(out: Matrix, left: Matrix, right: Matrix, sizes: Sizes) -> None:
    """Multiplies each entry of `out` by that of `left @ right`."""
    _multiply(out, left, right, sizes, out, "scale")


def _multiply(
    out: Matrix, left: Matrix, right: Matrix, sizes: Sizes, start: Matrix, finish: str
) -> None:
    call_subroutine(
        out.first.k,
        _product,
        finish,
        left.lanes,
        out.lanes,
        out=out.first,
        out_stride=out.row_stride * out.lanes,
        start=start.first,
        start_stride=start.row_stride * start.lanes,
        left=left.first,
        left_stride=left.row_stride * left.lanes,
        left_step=left.column_stride * left.lanes,
        right=right.first,
        right_stride=right.column_stride * right.lanes,
        right_step=right.row_stride * right.lanes,
        rows=sizes.rows,
        numbers=sizes.columns * out.lanes,
        terms=sizes.terms,
    )


def _tiles() -> dict[int, int]:
    """Returns the height of a tile for each width in vectors. Its sums fill most registers."""
    return {4: 6, 2: 8, 1: 8} if machine.vector_bytes() == 64 else {2: 6, 1: 8}


def _product(
    k: Builder,
    finish: str,
    left_lanes: int,
    lanes: int,
    *,
    out: Pointer,
    out_stride: Num,
    start: Pointer,
    start_stride: Num,
    left: Pointer,
    left_stride: Num,
    left_step: Num,
    right: Pointer,
    right_stride: Num,
    right_step: Num,
    rows: Num,
    numbers: Num,
    terms: Num,
) -> None:
    """Emits the product, tile by tile. A row of it has so many `numbers`."""
    width, tiles = vector_lanes(out.dtype), _tiles()
    zero = k.constant(0, out.dtype, width)

    def tile(top: Num, height: int, columns: list[Num], used: Num | None) -> None:
        cells = [(top + down, column) for down in range(height) for column in columns]
        sums = [Variable(zero) for _ in cells]
        offsets = [column // lanes * right_stride if lanes > 1 else column for column in columns]
        for term in k.range(0, terms):
            factors = [right.load(term * right_step + offset, width) for offset in offsets]
            totals = iter(sums)
            for down in range(height):
                other = left.load((top + down) * left_stride + term * left_step, left_lanes)
                for factor, total in zip(factors, totals, strict=False):
                    total.value = multiply_add(other, factor, total.value)
        for (row, column), total in zip(cells, sums, strict=True):
            result = total.value
            if finish != "set":
                other = start.load(row * start_stride + column, width)
                result = result + other if finish == "add" else result * other
            (out + (row * out_stride + column)).store_where(used, result)

    done = k.integer(0)
    for vectors, tallest in tiles.items():
        span = vectors * width
        # The narrowest tiles take all that is left, and store only the part that is used.
        end = numbers if vectors == 1 else numbers - numbers % span
        for first in k.range(done, end, span):
            used = k.ramp(width) < numbers - first if vectors == 1 and lanes == 1 else None
            for top, height in k.chunks(rows, tallest, 2, 1):
                tile(top, height, [first + width * at for at in range(vectors)], used)
        done = end


def gram(out: Matrix, x: Matrix, rows: Num, columns: Num) -> None:
    """Sets `out` to xᵀx. It is symmetric, so what lies below the diagonal is only copied."""
    k, width = rows.k, vector_lanes(out.first.dtype)
    for top in k.range(0, columns, width):
        height, strip = minimum(columns - top, width), x.from_corner(0, top)
        multiply(
            out.from_corner(top, top), strip.transposed, strip, Sizes(height, columns - top, rows)
        )
        beyond = top + height
        transpose(
            out.from_corner(beyond, top), out.from_corner(top, beyond), height, columns - beyond
        )


def transpose(out: Matrix, x: Matrix, rows: Term, columns: Term) -> None:
    """Copies the transpose of `x`, which has these rows and columns, to `out`."""
    strides = {"out_stride": out.row_stride, "stride": x.row_stride}
    call_subroutine(
        out.first.k, _transposed, out=out.first, x=x.first, rows=rows, columns=columns, **strides
    )


def _transposed(
    k: Builder, *, out: Pointer, out_stride: Num, x: Pointer, stride: Num, rows: Num, columns: Num
) -> None:
    width = vector_lanes(out.dtype)
    with k.when(minimum(rows, columns) < width):
        for column in k.range(0, columns):
            for row in k.range(0, rows):
                out[column * out_stride + row] = x[row * stride + column]
        k.ir.ret_void()
    for next_row in k.range(0, rows, width):
        for next_column in k.range(0, columns, width):
            # The last squares overlap those before them.
            row, column = minimum(next_row, rows - width), minimum(next_column, columns - width)
            square = [x.load((row + down) * stride + column, width) for down in range(width)]
            for down, vector in enumerate(transposed_square(square)):
                out[(column + down) * out_stride + row] = vector


def transposed_square(rows: list[Num]) -> list[Num]:
    """Returns the columns of as many vectors as each has lanes."""
    half = len(rows) // 2
    for _ in range(half.bit_length()):
        pairs = zip(rows[:half], rows[half:], strict=True)
        rows = [mixed for upper, lower in pairs for mixed in upper.interleaved(lower)]
    return rows
