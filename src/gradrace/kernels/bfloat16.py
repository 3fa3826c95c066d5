"""Numbers in bfloat16, which kernels hold as uint16, and products of matrices of them.

The processor multiplies pairs of neighbouring terms and sums them in float32. So each factor is
first packed into panels of 16 columns, in which one vector holds two rows in turns.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from gradrace.kernels import maths, matrices
from gradrace.kernels.builder import Builder, Num, Variable, llvm_type, select
from gradrace.kernels.matrices import Matrix
from gradrace.kernels.pointers import Pointer
from gradrace.kernels.subroutines import call_subroutine
from gradrace.kernels.team import Team
from gradrace.tracing.program import Program
from gradrace.tracing.value import variable

BFLOAT16 = np.dtype(np.uint16)
# Matrices are packed and multiplied in squares with this side, and padded with zeros to fill them.
SQUARE = 32
_PANEL = SQUARE // 2
# The rows whose sums are in the registers together.
_TILE_HEIGHT = 8
# So many entries of the right factor stay in the second-level cache while the left one passes by.
_CACHED_ENTRIES = 2**18


def widened(stored: Num) -> Num:
    """Returns a number of half precision as float32, and any other as it is."""
    if stored.dtype == BFLOAT16:
        return (stored.astype(np.uint32) << 16).view(np.float32)
    return stored.astype(np.float32) if stored.dtype == np.float16 else stored


def narrowed(value: Num, stored: np.dtype[Any]) -> Num:
    """Rounds to the nearest number of the stored type, and ties to even."""
    if stored != BFLOAT16:
        return value.astype(stored)
    bits = value.view(np.uint32)
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return select(value == value, rounded, 0x7FC0).astype(BFLOAT16)


class Packed(NamedTuple):
    """A matrix in panels. A product sums over its rows, which are the `terms`."""

    pairs: Pointer
    terms: Num
    columns: Num


def pack(team: Team, space: Pointer, x: Pointer, shape: tuple[Num, ...], flips: bool) -> Packed:
    """Packs `x` into the space, or its transpose if it `flips`."""
    pairs, (rows, columns) = space.view(np.uint32), shape
    for strip in team.parts(_squares(rows)):
        call_subroutine(
            x.k,
            _pack_strip,
            flips,
            pairs=pairs,
            x=x,
            top=strip * SQUARE,
            rows=rows,
            columns=columns,
        )
    return Packed(pairs, columns, rows) if flips else Packed(pairs, rows, columns)


def _squares(size: Num) -> Num:
    return maths.divided_up(size, SQUARE)


def _panel(pairs: Pointer, terms: Num, column: Num) -> Pointer:
    """Returns the panel that begins with this column."""
    return pairs + column * _squares(terms) * (SQUARE // 2)


def _pack_strip(
    k: Builder, flips: bool, *, pairs: Pointer, x: Pointer, top: Num, rows: Num, columns: Num
) -> None:
    for left in k.range(0, columns, SQUARE):
        used = k.ramp(SQUARE) < columns - left

        def row_at(row: Num, left: Num = left, used: Num = used) -> Num:
            return (x + (row * columns + left)).load_where(used & (row < rows))

        if flips:
            for first in k.range(top, top + SQUARE, _PANEL):
                square = [row_at(first + down).view(np.uint32) for down in range(_PANEL)]
                for pair, vector in enumerate(matrices.transposed_square(square)):
                    _panel(pairs, columns, first)[(left // 2 + pair) * _PANEL] = vector
        else:
            for row in k.range(top, top + SQUARE, 2):
                for side, half in enumerate(row_at(row).interleaved(row_at(row + 1))):
                    panel = _panel(pairs, rows, left + side * _PANEL)
                    panel[row // 2 * _PANEL] = half.view(np.uint32)


def multiply(
    team: Team,
    out: Pointer,
    left: Packed,
    right: Packed,
    finish: Program,
    inputs: Mapping[str, Pointer | Num],
) -> None:
    """Sets `out` to what the element-wise program `finish` makes of `left.T @ right`.

    The product is the one input of that program that `inputs` lacks. If both factors are the same,
    the result must be symmetric, and what lies below the diagonal is only copied.
    """
    k, rows, columns = out.k, left.columns, right.columns
    # Under these names, products that finish alike share their code.
    names = {name: f"input{at}" for at, name in enumerate(finish.inputs)}
    renamed = finish.applied({name: variable(new) for name, new in names.items()})
    program = Program.record({"out": renamed[finish.outputs[0][0]]})
    width = _squares(maths.maximum(k.integer(_CACHED_ENTRIES) // right.terms, 1)) * SQUARE
    strips = _squares(rows)
    for part in team.parts(strips * maths.divided_up(columns, width)):
        top, first = part % strips * SQUARE, part // strips * width
        end = maths.minimum(first + width, columns)
        call_subroutine(
            k,
            _multiply_strip,
            program,
            out=out,
            left=left.pairs,
            right=right.pairs,
            top=top,
            first=maths.maximum(first, top) if left is right else first,
            end=end,
            rows=rows,
            columns=columns,
            terms=right.terms,
            **{new: inputs[name] for name, new in names.items() if name in inputs},
        )
        if left is right:
            whole, beyond = Matrix(out, columns), maths.maximum(first, top + SQUARE)
            below, above = whole.from_corner(beyond, top), whole.from_corner(top, beyond)
            matrices.transpose(below, above, SQUARE, end - beyond)


def _multiply_strip(
    k: Builder,
    finish: Program,
    *,
    out: Pointer,
    left: Pointer,
    right: Pointer,
    top: Num,
    first: Num,
    end: Num,
    rows: Num,
    columns: Num,
    terms: Num,
    **inputs: Pointer | Num,
) -> None:
    """Emits the squares that begin in row `top`, from column `first` up to `end`."""
    for column in k.range(first, end, SQUARE):
        starts = column, column + _PANEL
        panels = [_panel(right, terms, start) for start in starts]
        masks = [k.ramp(_PANEL) < columns - start for start in starts]
        for row in k.range(top, maths.minimum(top + SQUARE, rows), _TILE_HEIGHT):
            lane = row % _PANEL
            for down, sums in enumerate(
                _tile(_panel(left, terms, row - lane) + lane, panels, terms)
            ):
                for start, mask, total in zip(starts, masks, sums, strict=True):
                    at, used = (row + down) * columns + start, mask & (row + down < rows)
                    given = dict.fromkeys(finish.inputs, total) | {
                        name: one if isinstance(one, Num) else widened((one + at).load_where(used))
                        for name, one in inputs.items()
                    }
                    result = maths.emit(finish, given, total)["out"]
                    (out + at).store_where(used, _rounded(result))


def _tile(left: Pointer, panels: list[Pointer], terms: Num) -> list[list[Num]]:
    """Returns the sums for each row of a tile, as one vector for each panel."""
    k = left.k
    zero = k.constant(0, np.float32, _PANEL)
    sums = [[Variable(zero) for _ in panels] for _ in range(_TILE_HEIGHT)]
    for at in k.range(0, (terms + 1) // 2 * _PANEL, _PANEL):
        factors = [panel.load(at, _PANEL) for panel in panels]
        for down, totals in enumerate(sums):
            other = (left + at)[down].spread(_PANEL)
            for factor, total in zip(factors, totals, strict=True):
                total.value = _add_products(total.value, factor, other)
    return [[total.value for total in totals] for totals in sums]


class _BFloat16Type(ir.Type):  # type: ignore[misc]
    """LLVM has this type, but llvmlite has no class for it."""

    def _to_string(self) -> str:
        return "bfloat"


_PAIRS_TYPE = ir.VectorType(_BFloat16Type(), SQUARE)


def _rounded(x: Num) -> Num:
    """Returns `narrowed(x, BFLOAT16)` in one instruction, which takes denormal numbers for 0."""
    value = x.k.ir.fptrunc(x.ir, ir.VectorType(_BFloat16Type(), x.lanes))
    return Num(x.k, x.k.ir.bitcast(value, llvm_type(BFLOAT16, x.lanes)), BFLOAT16, x.lanes)


def _add_products(total: Num, a: Num, b: Num) -> Num:
    """Adds to each lane the two products of its pairs."""
    k = total.k
    pairs = (k.ir.bitcast(factor.ir, _PAIRS_TYPE) for factor in (a, b))
    value = k.call("llvm.x86.avx512bf16.dpbf16ps.512", total.ir.type, total.ir, *pairs)
    return Num(k, value, total.dtype, total.lanes)
