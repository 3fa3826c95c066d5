"""Kernels for linear models on dense rows.

A pack's parameters are (outputs, columns + 1, lanes), and its scores (outputs, BLOCK_ROWS, lanes).
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from gradrace.kernels import maths
from gradrace.kernels.builder import Builder, Num, Variable, select
from gradrace.kernels.lanes import full_lanes
from gradrace.kernels.losses import penalised, row_loss
from gradrace.kernels.pointers import Pointer
from gradrace.kernels.products import backward, forward
from gradrace.kernels.random import BLOCK_ROWS
from gradrace.kernels.rows import Rows
from gradrace.tracing.program import Program

# A float32 sum moves into float64 after this many rows.
_ROWS_IN_FLOAT32 = 64 * BLOCK_ROWS


def _score(
    rows: Rows,
    count: Num,
    coming: Pointer,
    params: Pointer,
    scores: Pointer,
    units: Num,
    lanes: int,
) -> None:
    for unit in rows.k.range(0, units):
        weights = params + unit * (rows.columns + 1) * lanes
        forward(rows, count, weights, scores + unit * BLOCK_ROWS * lanes, lanes, coming, unit == 0)


def _row_loss(
    loss: Program | None, scores: Pointer, rows: Rows, row: Num, outputs: Num, lanes: int
) -> dict[str, Num]:
    target = rows.block_targets[row]
    return row_loss(loss, scores, BLOCK_ROWS * lanes, outputs, lanes, target, rows.delta)


def batch_gradient(
    k: Builder,
    t: Num,
    loss: Program | None,
    lanes: int,
    *,
    table: Mapping[str, Any],
    params: Pointer,
    grads: Pointer,
    scores: Pointer,
    long_sums: Pointer | None,
    outputs: Num,
    packs: Num,
    batch_size: Num,
    seed: Num,
    skipped: Num,
    l2: Num,
    l1: Num,
    stop: Pointer,
) -> None:
    """Fills `grads` with the mean gradient over the batch of step `t`."""
    # Only softmax has several outputs, and a constant spares the others a loop in each row.
    outputs = outputs if loss is None else k.integer(1)
    rows, units = Rows(k, **table), packs * outputs
    unit_size = (rows.columns + 1) * lanes
    epoch, first, end = rows.batch(t, batch_size, skipped)
    share = 1 / (end - first).astype(grads.dtype)

    for position, count, coming in rows.blocks(first, end, epoch, seed):
        k.return_if(stop.is_set())
        _score(rows, count, coming, params, scores, units, lanes)
        for pack in k.range(0, packs):
            for row in k.range(0, count):
                row_scores = scores + (pack * outputs * BLOCK_ROWS + row) * lanes
                _row_loss(loss, row_scores, rows, row, outputs, lanes)
                for at in k.range(0, outputs * BLOCK_ROWS * lanes, BLOCK_ROWS * lanes):
                    row_scores[at] = row_scores.load(at, lanes) * rows.weighted(share, row)
        summed = (position - first) % _ROWS_IN_FLOAT32 if long_sums else position - first
        for unit in k.range(0, units):
            slopes = scores + unit * BLOCK_ROWS * lanes
            backward(rows, count, slopes, grads + unit * unit_size, lanes, summed == 0)
        if long_sums:
            with k.when((summed + count == _ROWS_IN_FLOAT32) | (position + count == end)):
                for at in k.range(0, units * unit_size, lanes):
                    earlier = select(position - summed == first, 0, long_sums.load(at, lanes))
                    long_sums[at] = total = earlier + grads.load(at, lanes).astype(np.float64)
                    grads[at] = total.astype(grads.dtype)

    with k.when((l2 > 0) | (l1 > 0)):
        for unit in k.range(0, units * unit_size, unit_size):
            for at in k.range(unit, unit + rows.columns * lanes, lanes):
                grads[at] = penalised(grads.load(at, lanes), params.load(at, lanes), l2, l1)


def needs_long_sums(dtype: Any, batch_size: int) -> bool:
    return bool(dtype == np.float32) and batch_size > _ROWS_IN_FLOAT32


def loss_sums(
    k: Builder,
    first: Num,
    loss: Program | None,
    lanes: int,
    *,
    table: Mapping[str, Any],
    params: Pointer,
    scores: Pointer,
    sums: Pointer,
    outputs: Num,
    packs: Num,
    length: Num,
    stop: Pointer,
) -> None:
    """Adds up the loss and the right guesses of `length` rows, into (packs, 2, lanes)."""
    rows, zero = Rows(k, **table), k.integer(0)
    end = maths.minimum(first + length, rows.count)
    for _, count, coming in rows.blocks(first, end, zero, zero):
        k.return_if(stop.is_set())
        _score(rows, count, coming, params, scores, packs * outputs, lanes)
        for pack in k.range(0, packs):
            totals = {
                name: Variable(k.constant(0, sums.dtype, lanes)) for name in ("value", "correct")
            }
            for row in k.range(0, count):
                row_scores = scores + (pack * outputs * BLOCK_ROWS + row) * lanes
                results = _row_loss(loss, row_scores, rows, row, outputs, lanes)
                for name, total in totals.items():
                    total.value += rows.weighted(results[name], row)
            for place, total in enumerate(totals.values()):
                at = (pack * 2 + place) * lanes
                sums[at] = sums.load(at, lanes) + total.value


def column_sums(
    k: Builder, first: Num, *, table: Mapping[str, Any], sums: Pointer, length: Num, stop: Pointer
) -> None:
    """Adds up each column and its squares over `length` rows, into (2, block_stride)."""
    rows, zero, width = Rows(k, **table), k.integer(0), full_lanes(sums.dtype)
    end = maths.minimum(first + length, rows.count)
    for _, count, coming in rows.blocks(first, end, zero, zero):
        k.return_if(stop.is_set())
        for column in k.range(0, rows.columns, width):
            places = (column, column + rows.block_stride)
            plain, squares = (Variable(sums.load(place, width)) for place in places)
            for row in k.range(0, count):
                for line in range(0, width, rows.line):
                    (rows.source(coming[row]) + (column + line) * rows.column_stride).prefetch()
                values = rows.block.load(row * rows.block_stride + column, width)
                plain.value += (weighted := rows.weighted(values, row))
                squares.value = maths.multiply_add(weighted, values, squares.value)
            sums[places[0]], sums[places[1]] = plain.value, squares.value
