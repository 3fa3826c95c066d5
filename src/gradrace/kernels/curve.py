"""Kernels for a formula over a table's rows: its QR factor, a step, and a batch's gradient.

A program names its parameters p0, p1, ..., its columns x0, ..., and its outputs by position.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from gradrace.kernels import maths
from gradrace.kernels.builder import Builder, Num, Variable, select
from gradrace.kernels.formula import confined
from gradrace.kernels.lanes import full_lanes
from gradrace.kernels.pointers import Pointer
from gradrace.kernels.rows import Rows
from gradrace.tracing.program import Program

# A shorter column counts as 0, as in the far tail of a peak. Its squares underflow, so its length
# is inexact, and projecting on it would corrupt the residuals.
TINY_NORM = 1e-150
# As shares of a column's length. With the least, columns that repeat each other still give a step.
LEAST_DAMPING, _MOST_DAMPING = 1e-14, 1e100


def _fill(
    k: Builder, program: Program, params: Pointer, block: Pointer, length: Num, out: Pointer
) -> None:
    """Runs the program on a block of rows, one row in each lane.

    `block` is (columns, length), and `out` is (outputs, length).
    """
    lanes = full_lanes(np.float64)
    fixed = {name: params[int(name[1:])] for name in program.inputs if name[0] == "p"}
    for row in k.range(0, length, lanes):
        columns = (name for name in program.inputs if name not in fixed)
        cells = {name: block.load(length * int(name[1:]) + row, lanes) for name in columns}
        for name, value in maths.emit(program, fixed | cells, block.load(row, lanes)).items():
            out[length * int(name) + row] = value


def _orthogonalise(k: Builder, columns: Pointer, count: Num, length: Num, factor: Pointer) -> None:
    """Writes the R of a QR factorisation to `factor`, and overwrites `columns`.

    It is modified Gram-Schmidt, whose R is as accurate as Householder's.
    """
    lanes = full_lanes(np.float64)

    def dot(a: Pointer, b: Pointer) -> Num:
        total = Variable(k.constant(0, np.float64, lanes))
        for row in k.range(0, length, lanes):
            total.value = maths.multiply_add(a.load(row, lanes), b.load(row, lanes), total.value)
        return total.value.sum()

    for place in k.range(0, count):
        column = columns + place * length
        factor[place * count + place] = size = maths.sqrt(dot(column, column))
        inverse = select(size > TINY_NORM, 1 / size, 0)
        for later in k.range(place + 1, count):
            other = columns + later * length
            factor[later * count + place] = share = dot(column, other) * inverse
            for row in k.range(0, length, lanes):
                ours, theirs = column.load(row, lanes), other.load(row, lanes)
                other[row] = maths.multiply_add(ours, -share * inverse, theirs)


def factors(
    k: Builder,
    first: Num,
    program: Program,
    *,
    params: Pointer,
    size: Num,
    blocks: Pointer,
    owners: Pointer | None,
    count: Num,
    width: Num,
    length: Num,
    tasks: Num,
    space: Pointer,
    out: Pointer,
) -> None:
    """Writes the R of the program's outputs, for each point and each of `count` blocks of rows.

    Given `owners`, each point has only the one block that is named there.
    """
    outputs = k.integer(len(program.outputs))
    for task in k.range(first, first + tasks):
        block = blocks + (task % count if owners is None else owners[task]) * width * length
        _fill(k, program, params + task // count * size, block, length, space)
        _orthogonalise(k, space, outputs, length, out + task * outputs * outputs)


def triangles(
    k: Builder, items: Num, *, columns: Pointer, count: Num, length: Num, out: Pointer
) -> None:
    """Writes the R of a QR factorisation for each of `items` matrices."""
    for item in k.range(0, items):
        _orthogonalise(
            k, columns + item * count * length, count, length, out + item * count * count
        )


def damped_steps(
    k: Builder,
    items: Num,
    *,
    columns: Pointer,
    residuals: Pointer,
    damping: Pointer,
    size: Num,
    length: Num,
    padded: Num,
    space: Pointer,
    out: Pointer,
) -> None:
    """Writes the least-squares step for each of `items` matrices of `size` columns.

    Damping is a further row for each column, with a target of 0. A negative one holds its
    parameter still. `space` takes size + 1 columns of the `padded` length, their R, and the
    columns' scales.
    """
    count = size + 1
    factor = space + count * padded
    inverses = factor + count * count
    for item in k.range(0, items):
        for cell in k.range(0, count * padded, full_lanes(np.float64)):
            space[cell] = k.constant(0, np.float64, full_lanes(np.float64))
        for place in k.range(0, size):
            column = columns + (item * size + place) * length
            total = Variable(k.constant(0, np.float64))
            for row in k.range(0, length):
                total.value += column[row] * column[row]
            norm, own = maths.sqrt(total.value), damping[item * size + place]
            inverses[place] = inverse = select(own < 0, 0, select(norm > TINY_NORM, 1 / norm, 0))
            for row in k.range(0, length):
                space[place * padded + row] = column[row] * inverse
            scaled = select(own * inverse > LEAST_DAMPING, own * inverse, LEAST_DAMPING)
            space[place * padded + length + place] = select(
                scaled < _MOST_DAMPING, scaled, _MOST_DAMPING
            )
        for row in k.range(0, length):
            space[size * padded + row] = residuals[item * length + row]
        _orthogonalise(k, space, count, padded, factor)
        # Back substitution, from the last column to the first.
        targets = factor + size * count
        for done in k.range(0, size):
            place = size - 1 - done
            step = targets[place] / factor[place * count + place]
            out[item * size + place] = step * inverses[place]
            for row in k.range(0, place):
                targets[row] = targets[row] - step * factor[place * count + row]


def batch_gradient(
    k: Builder,
    t: Num,
    program: Program,
    lanes: int,
    *,
    table: Mapping[str, Any],
    params: Pointer,
    grads: Pointer,
    constants: Pointer,
    box: Pointer | None,
    packs: Num,
    batch_size: Num,
    seed: Num,
    skipped: Num,
    stop: Pointer,
) -> None:
    """Runs lie in the lanes. The program gives a row's slopes, and also takes c0, ... `target`."""
    rows, size = Rows(k, **table), len(program.outputs)
    epoch, first, end = rows.batch(t, batch_size, skipped)
    share = 1 / (end - first).astype(grads.dtype)
    confined(k, box, params, k.integer(size), packs, lanes)
    for position, count, _ in rows.blocks(first, end, epoch, seed):
        k.return_if(stop.is_set())
        for pack in k.range(0, packs * size * lanes, size * lanes):
            known = {f"p{at}": params.load(pack + at * lanes, lanes) for at in range(size)}
            known |= {name: constants[int(name[1:])] for name in program.inputs if name[0] == "c"}
            earlier = (grads.load(pack + at * lanes, lanes) for at in range(size))
            totals = [Variable(select(position == first, 0, each)) for each in earlier]
            for row in k.range(0, count):
                cells = rows.block + row * rows.block_stride
                given = {name: cells[int(name[1:])] for name in program.inputs if name[0] == "x"}
                given["target"] = rows.block_targets[row]
                slopes = maths.emit(program, known | given, known["p0"]).values()
                for total, slope in zip(totals, slopes, strict=True):
                    total.value += slope * rows.weighted(share, row)
            for at, total in enumerate(totals):
                grads[pack + at * lanes] = total.value
