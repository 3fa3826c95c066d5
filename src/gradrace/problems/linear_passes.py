"""Hands a linear model's kernels their rows and their working space."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gradrace.base.arrays import Array
from gradrace.kernels import lanes, linear, sparse
from gradrace.kernels.call import Call, bind
from gradrace.kernels.random import BLOCK_ROWS
from gradrace.kernels.sums import stretch_sums
from gradrace.kernels.threads import StopFlag
from gradrace.losses.loss import Loss
from gradrace.problems.problem import Listed, Sampling
from gradrace.rows.rows import Chunk
from gradrace.rows.sparse import SparseRows

_BYTES_IN_CACHE = 2**18
# From here on, a narrower kernel is worth compiling.
_MANY_ROWS = 2**16


class Pass(NamedTuple):
    """What a pass over the rows needs of the model. Penalties are in the units of training."""

    loss: Loss
    outputs: int
    l2: float
    l1: float


def batches(rows: Chunk, sampling: Sampling) -> dict[str, int]:
    size = min(sampling.batch_size or rows.count, rows.count)
    return {"batch_size": size, "seed": sampling.seed, "skipped": sampling.skipped}


def _dense_arguments(rows: Chunk, model: Pass, params: Array) -> dict[str, Any]:
    packs, _, width = params.shape
    return {
        "table": rows.table(params.dtype, model.loss.delta),
        "params": params,
        "scores": lanes.zeros((packs, model.outputs, BLOCK_ROWS, width), params.dtype),
        "outputs": model.outputs,
        "packs": packs,
    }


def dense_gradient(
    rows: Chunk, model: Pass, params: Array, grads: Array, sampling: Sampling, stop: StopFlag
) -> Call:
    drawn = batches(rows, sampling)
    long_sums = linear.needs_long_sums(params.dtype, drawn["batch_size"])
    return bind(
        linear.batch_gradient,
        model.loss.program,
        params.shape[-1],
        **_dense_arguments(rows, model, params),
        grads=grads,
        long_sums=np.zeros(grads.shape) if long_sums else None,
        **drawn,
        l2=model.l2,
        l1=model.l1,
        stop=stop,
    )


def bind_dense_sums(rows: Chunk, model: Pass, params: Array, length: int, stop: StopFlag) -> Call:
    """Returns the call that adds the scores of `length` rows to its argument `sums`."""
    packs, _, width = params.shape
    given = _dense_arguments(rows, model, params) | {"sums": lanes.zeros((packs, 2, width), float)}
    return bind(linear.loss_sums, model.loss.program, width, **given, length=length, stop=stop)


def dense_sums(rows: Chunk, model: Pass, points: Array) -> Array:
    # Never in one lane, so that a point's loss does not depend on its company.
    width = lanes.full_lanes(np.float64)
    width //= 2 if 2 * points.shape[1] <= width and rows.count > _MANY_ROWS else 1
    groups = lanes.packings(points.shape[1], width, _BYTES_IN_CACHE // (8 * len(points) * width))

    def bound(group: lanes.Packing, length: int, stop: StopFlag) -> Call:
        return bind_dense_sums(rows, model, group.pack(points, np.float64), length, stop)

    binders, totals = [partial(bound, group) for group in groups], np.zeros((2, points.shape[1]))
    found = stretch_sums(binders, rows.stretches(), rows.count * points.size)
    with np.errstate(all="ignore"):
        for group, sums in zip(groups, found, strict=True):
            group.unpack(sums.sum(axis=0), totals)
    return totals


def sparse_gradient(
    rows: SparseRows,
    model: Pass,
    listed: Listed,
    penalties: Array | None,
    sampling: Sampling,
    stop: StopFlag,
) -> Call:
    drawn, scaling = batches(rows, sampling), rows.scaling
    dtype, width, several = listed.grads.dtype, listed.grads.shape[-1], drawn["batch_size"] > 1
    summed = np.float64 if linear.needs_long_sums(dtype, drawn["batch_size"]) else dtype
    centres_and_factors = scaling.centres, scaling.factors
    return bind(
        sparse.batch_gradient,
        model.loss.program,
        width,
        listed.stride,
        table=rows.entries(model.loss.delta),
        scaling=None
        if scaling.keeps_values
        else np.column_stack(centres_and_factors).astype(dtype),
        penalties=penalties,
        params=listed.params,
        grads=listed.grads,
        touched=listed.touched,
        catch_up=listed.catch_up,
        gains=listed.gains,
        slots=np.zeros(rows.columns, np.int32) if several else None,
        sums=lanes.zeros(listed.grads.shape, summed) if several else None,
        scores=lanes.zeros((model.outputs, width), dtype),
        outputs=model.outputs,
        **drawn,
        stop=stop,
    )


def sparse_sums(rows: SparseRows, model: Pass, points: Array) -> Array:
    count, scaling = points.shape[1], rows.scaling
    width, totals = lanes.snug_lanes(count, points.dtype), np.zeros((2, count))

    def bound(params: Array, length: int, stop: StopFlag) -> Call:
        sums, scores = (lanes.zeros((1, n, width), np.float64) for n in (2, model.outputs))
        given = {"table": rows.entries(model.loss.delta), "params": params, "scores": scores}
        given |= {"sums": sums, "outputs": model.outputs, "length": length, "stop": stop}
        return bind(sparse.loss_sums, model.loss.program, width, **given)

    for group in lanes.packings(count, width, 1):
        params = group.pack(points, None if scaling.keeps_values else np.float64)
        with np.errstate(all="ignore"):
            if not scaling.keeps_values:
                # Scaling the weights spares a look-up for each entry.
                weights = params.reshape(model.outputs, -1, width)
                weights[:, :-1] *= scaling.factors[:, None]
                for column in np.flatnonzero(scaling.centres):
                    weights[:, -1] -= scaling.centres[column] * weights[:, column]
            effort = rows.values.size * model.outputs * width
            (sums,) = stretch_sums([partial(bound, params)], rows.stretches(), effort)
            group.unpack(sums.sum(axis=0), totals)
    return totals
