"""Kernels for multilayer networks with ReLU units.

A layer's parameters are (inputs + 1, units, lanes), the biases last. A pack fills a vector with its
runs, and a run alone with neighbouring units. Either way each sum has the same order.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from gradrace.kernels import machine, maths
from gradrace.kernels.builder import Builder, Num, Pointer, Term, Variable, select
from gradrace.kernels.losses import penalised, row_loss
from gradrace.kernels.products import sum_products
from gradrace.kernels.random import BLOCK_ROWS
from gradrace.kernels.rows import Rows
from gradrace.tracing.program import Program


def working_space(widths: tuple[int, ...]) -> int:
    """Returns the number of vectors that a network's kernels work in.

    They hold each layer's outputs and slopes for a block of rows, and one layer's weights
    transposed.
    """
    turned = max(inputs * units for inputs, units in pairwise(widths))
    return BLOCK_ROWS * sum(2 * units + 1 for units in widths) + turned


@dataclass(frozen=True)
class _Layer:
    """One dense layer, with where its weights, its outputs and their slopes lie."""

    k: Builder
    lanes: int
    inputs: Num
    units: int
    # Where its parameters begin.
    offset: Num
    # Takes a row and an input.
    given: Callable[[Num, Num], Num]
    # (BLOCK_ROWS, units + 1) with a last column of ones, and (BLOCK_ROWS, units).
    outputs: Pointer
    slopes: Pointer

    def multiply(
        self,
        count: Num,
        length: Term,
        units: int,
        left: Callable[[Num, Num], Num],
        right: Callable[[Num, Num], Pointer],
        finish: Callable[[Num, Num, Num], None],
    ) -> None:
        """Multiplies two matrices.

        For each m below `count` and each unit, `finish` gets the sum of left(m, i) * right(i,
        unit).
        """
        k, dtype = self.k, self.outputs.dtype
        # With 32 registers, a tile may be four vectors wide.
        vectors = 4 if machine.vector_bytes() == 64 else 2
        span = 1 if self.lanes > 1 else vectors * machine.vector_bytes() // dtype.itemsize

        def tiles(unit: Num, width: int) -> None:
            sum_products(
                k,
                count,
                lambda _: k.range(0, length),
                k.constant(0, dtype, width * self.lanes),
                lambda m, i: (left(m, i), right(i, unit).load(0, width * self.lanes)),
                lambda m, total: finish(m, unit, total),
            )

        for unit in k.range(0, units - span + 1, span) if units >= span else ():
            tiles(unit, span)
        if rest := units % span:
            tiles(k.integer(units - rest), rest)

    def weights(self, params: Pointer, source: Num, unit: Term) -> Pointer:
        return params + (self.offset + source * self.units + unit) * self.lanes

    def output(self, row: Num, unit: Term) -> Pointer:
        return self.outputs + (row * (self.units + 1) + unit) * self.lanes

    def slope(self, row: Num, unit: Term) -> Pointer:
        return self.slopes + (row * self.units + unit) * self.lanes

    def forward(self, params: Pointer, count: Num, last: bool) -> None:
        def finish(row: Num, unit: Num, total: Num) -> None:
            if last:
                self.slope(row, unit)[0] = total
            else:
                self.output(row, unit)[0] = maths.maximum(total, 0)

        def weights(source: Num, unit: Num) -> Pointer:
            return self.weights(params, source, unit)

        self.multiply(count, self.inputs + 1, self.units, self.given, weights, finish)

    def add_gradient(self, grads: Pointer, count: Num, fresh: Num) -> None:
        def finish(source: Num, unit: Num, total: Num) -> None:
            unit_grads = self.weights(grads, source, unit)
            with self.k.when(fresh):
                unit_grads[0] = total
            with self.k.when(~fresh):
                unit_grads[0] = total + unit_grads.load(0, total.lanes)

        def given(source: Num, row: Num) -> Num:
            return self.given(row, source)

        self.multiply(self.inputs + 1, count, self.units, given, self.slope, finish)

    def backward(self, params: Pointer, count: Num, below: "_Layer", turned: Pointer) -> None:
        if self.lanes == 1:
            for source in self.k.range(0, below.units):
                for unit in self.k.range(0, self.units):
                    turned[unit * below.units + source] = self.weights(params, source, unit)[0]

        def weights(unit: Num, source: Num) -> Pointer:
            if self.lanes == 1:
                return turned + (unit * below.units + source)
            return self.weights(params, source, unit)

        def slope(row: Num, unit: Num) -> Num:
            return self.slope(row, unit).load(0, self.lanes)

        def finish(row: Num, source: Num, total: Num) -> None:
            active = below.output(row, source).load(0, total.lanes) > 0
            below.slope(row, source)[0] = select(active, total, 0)

        self.multiply(count, self.units, below.units, slope, weights, finish)


def _layers(
    rows: Rows, widths: tuple[int, ...], lanes: int, space: Pointer
) -> tuple[list[_Layer], Pointer]:
    """Returns the layers, laid out in the working space, and what is left of that space."""
    k, layers = rows.k, list[_Layer]()

    def from_rows(row: Num, column: Num) -> Num:
        return rows.block[row * rows.block_stride + column]

    def from_layer(below: _Layer) -> Callable[[Num, Num], Num]:
        return lambda row, unit: below.output(row, unit).load(0, lanes)

    inputs, offset = rows.columns, k.integer(0)
    for units in widths:
        given = from_layer(layers[-1]) if layers else from_rows
        slopes = space + BLOCK_ROWS * (units + 1) * lanes
        layers.append(layer := _Layer(k, lanes, inputs, units, offset, given, space, slopes))
        for row in k.range(0, BLOCK_ROWS):
            layer.output(row, units)[0] = k.constant(1, space.dtype, lanes)
        space = slopes + BLOCK_ROWS * units * lanes
        inputs, offset = k.integer(units), offset + (inputs + 1) * units
    return layers, space


def _losses(
    rows: Rows, layers: list[_Layer], loss: Program | None, params: Pointer, count: Num
) -> Iterator[tuple[Num, dict[str, Num]]]:
    """Takes the block through the network, and leaves the loss's slopes in the last layer."""
    k, last = rows.k, layers[-1]
    for layer in layers:
        layer.forward(params, count, layer is last)
    for row in k.range(0, count):
        scores, target, units = last.slope(row, 0), rows.block_targets[row], k.integer(last.units)
        yield row, row_loss(loss, scores, last.lanes, units, last.lanes, target, rows.delta)


def batch_gradient(
    k: Builder,
    t: Num,
    loss: Program | None,
    widths: tuple[int, ...],
    lanes: int,
    *,
    table: Mapping[str, Any],
    params: Pointer,
    grads: Pointer,
    space: Pointer,
    size: Num,
    packs: Num,
    batch_size: Num,
    seed: Num,
    skipped: Num,
    l2: Num,
    l1: Num,
    stop: Pointer,
) -> None:
    """Fills `grads` with the mean gradient of step `t`. `widths` ends with the outputs."""
    rows = Rows(k, **table)
    layers, turned = _layers(rows, widths, lanes, space)
    epoch, first, end = rows.batch(t, batch_size, skipped)
    share, last = 1 / (end - first).astype(grads.dtype), layers[-1]
    for position, count, _ in rows.blocks(first, end, epoch, seed):
        k.return_if(stop.is_set())
        for at in k.range(0, packs * size * lanes, size * lanes):
            for row, _ in _losses(rows, layers, loss, params + at, count):
                for unit in k.range(0, last.units):
                    row_slope = last.slope(row, unit)
                    row_slope[0] = row_slope.load(0, lanes) * rows.weighted(share, row)
            for place, layer in reversed(list(enumerate(layers))):
                layer.add_gradient(grads + at, count, position == first)
                if place:
                    layer.backward(params + at, count, layers[place - 1], turned)

    with k.when((l2 > 0) | (l1 > 0)):
        for pack in k.range(0, packs):
            for layer in layers:
                start, weights = (pack * size + layer.offset) * lanes, layer.inputs * layer.units
                for at, width in k.chunks(weights * lanes, *((lanes,) if lanes > 1 else (16, 1))):
                    slope, weight = (array.load(start + at, width) for array in (grads, params))
                    grads[start + at] = penalised(slope, weight, l2, l1)


def loss_sums(
    k: Builder,
    first: Num,
    loss: Program | None,
    widths: tuple[int, ...],
    lanes: int,
    *,
    table: Mapping[str, Any],
    params: Pointer,
    space: Pointer,
    sums: Pointer,
    size: Num,
    packs: Num,
    length: Num,
    stop: Pointer,
) -> None:
    """Adds up the loss and the right guesses of `length` rows, into (packs, 2, lanes)."""
    rows, zero = Rows(k, **table), k.integer(0)
    layers, _ = _layers(rows, widths, lanes, space)
    for _, count, _ in rows.blocks(first, maths.minimum(first + length, rows.count), zero, zero):
        k.return_if(stop.is_set())
        for pack in k.range(0, packs):
            pack_sums = sums + pack * 2 * lanes
            totals = [Variable(pack_sums.load(at, lanes)) for at in (0, lanes)]
            for row, results in _losses(rows, layers, loss, params + pack * size * lanes, count):
                for name, total in zip(("value", "correct"), totals, strict=True):
                    total.value += rows.weighted(results[name], row).astype(np.float64)
            pack_sums[0], pack_sums[lanes] = totals[0].value, totals[1].value
