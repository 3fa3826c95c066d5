"""Kernels that take a network through a table: its gradient, its loss and its scores."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from gradrace.kernels import maths, random
from gradrace.kernels.builder import Builder, Num, Variable
from gradrace.kernels.embedding import ENTRY, Tables
from gradrace.kernels.layers import Dropout, Form, Layers
from gradrace.kernels.losses import penalised
from gradrace.kernels.matrices import Matrix
from gradrace.kernels.pointers import Pointer
from gradrace.kernels.rows import Rows
from gradrace.tracing.program import Program


def batch_gradient(
    k: Builder,
    t: Num,
    form: Form,
    loss: Program | None,
    *,
    table: Mapping[str, Any],
    layout: Mapping[str, Any],
    tables: Mapping[str, Any] | None,
    params: Pointer,
    grads: Pointer,
    size: Num,
    packs: Num,
    batch_size: Num,
    seed: Num,
    skipped: Num,
    dropout: Num | None,
    score_penalty: Num | None,
    l2: Num,
    l1: Num,
    stop: Pointer,
) -> None:
    """Fills `grads` with the mean gradient of step `t`. An embedding's parameters come first."""
    rows, embedding = Rows(k, **table), Tables(k, **tables) if tables else None
    layers = Layers(k, form, **layout)
    dense, filled = size - layers.size, embedding.tables if embedding else None
    epoch, first, end = rows.batch(t, batch_size, skipped)
    if embedding:
        embedding.fill(params)
    layers.transpose_weights(params + dense)
    for position, block, count in layers.blocks(rows, first, end, epoch, seed, stop):
        noise = None if dropout is None else Dropout(dropout, random.key(seed, t, position))
        for pack in k.range(0, packs):
            own, own_grads = (
                array + (pack * size + dense) * form.lanes for array in (params, grads)
            )
            layers.forward(block, count, own, filled, noise, keeps_slopes=True)
            layers.apply_loss(rows, loss, count, share := 1 / (end - first).astype(grads.dtype))
            if score_penalty is not None:
                layers.penalise_scores(rows, count, share * score_penalty.astype(grads.dtype))
            layers.backward(block, count, own, own_grads, position == first, embedding)
    if embedding:
        embedding.gradient(params, grads)
    with k.when((l2 > 0) | (l1 > 0)):
        for pack in k.range(0, packs):
            for layer in layers.dense:
                start = (pack * size + dense + layer.offset) * form.lanes
                for at, used in k.vectors(layer.inputs * layer.units * form.lanes, layers.width):
                    slope, weight = (one.load(start + at, layers.width) for one in (grads, params))
                    (grads + start + at).store_where(used, penalised(slope, weight, l2, l1))


def loss_sums(
    k: Builder,
    first: Num,
    form: Form,
    loss: Program | None,
    *,
    table: Mapping[str, Any],
    layout: Mapping[str, Any],
    tables: Mapping[str, Any] | None,
    params: Pointer,
    sums: Pointer,
    size: Num,
    length: Num,
    stop: Pointer,
) -> None:
    """Adds up one pack's loss and right guesses on `length` rows, into (2, lanes)."""
    rows, embedding = Rows(k, **table), Tables(k, **tables) if tables else None
    layers = Layers(k, form, **layout)
    dense, filled = size - layers.size, embedding.tables if embedding else None
    end, zero = maths.minimum(first + length, rows.count), k.integer(0)
    if embedding:
        embedding.fill(params)
    for _, block, count in layers.blocks(rows, first, end, zero, zero, stop):
        layers.forward(block, count, params + dense, filled)
        layers.apply_loss(rows, loss, count, None)
        for place, results in enumerate(layers.results.values()):
            total = Variable(sums.load(place * form.lanes, form.lanes))
            for row in k.range(0, count):
                total.value += results.at(row).load(0, form.lanes).astype(np.float64)
            sums[place * form.lanes] = total.value


def summed_scores(
    k: Builder,
    count: Num,
    form: Form,
    *,
    positions: Pointer,
    stride: Num,
    layout: Mapping[str, Any],
    members: Pointer,
    member_count: Num,
    out: Pointer,
    stop: Pointer,
) -> None:
    """Adds the scores of trained networks to `out`. Each member is its tables, then its layers."""
    layers = Layers(k, form, **layout)
    lookup = layers.lookup
    assert lookup
    table_size, outputs = k.integer(lookup.firsts[lookup.columns]) * ENTRY, layers.last.units
    for first in k.range(0, count, layers.height):
        k.return_if(stop.is_set())
        height = maths.minimum(count - first, layers.height)
        block = Matrix(positions + first * stride, stride)
        lookup.locate(block, height)
        for member in k.range(0, member_count):
            tables = members + member * (table_size + layers.size)
            layers.forward(block, height, tables + table_size, tables)
            for at in k.range(0, height * outputs):
                out[first * outputs + at] += layers.scores.first[at]
