"""Kernels that apply a rule's traced step to packs of runs."""

from collections.abc import Mapping

import numpy as np

from gradrace.kernels import maths
from gradrace.kernels.builder import Builder, Num, Pointer, Variable, select
from gradrace.kernels.lanes import full_lanes
from gradrace.rules.step import Staged


def _tick(staged: Staged, t: Num, scalars: Mapping[str, Pointer]) -> dict[str, Num]:
    """The clock's results for step `t`, in float64."""
    now = t.astype(np.float64)
    inputs = {name: pointer[0] for name, pointer in scalars.items()}
    return maths.emit(staged.clock, {**inputs, "t": now}, now)


def _clip_factor(k: Builder, grad: Pointer, size: Num, lanes: int, limit: Num) -> Num:
    """Dividing by the largest entry first keeps a huge gradient's norm from overflowing."""
    largest = Variable(k.constant(np.finfo(grad.dtype).tiny, grad.dtype, lanes))
    for index in k.range(0, size):
        largest.value = maths.maximum(
            maths.absolute(grad.load(index * lanes, lanes)), largest.value
        )
    unit = 1 / largest.value.astype(np.float64)
    squares = Variable(unit.like(0))
    for index in k.range(0, size):
        share = grad.load(index * lanes, lanes).astype(np.float64) * unit
        squares.value += share * share
    factor = limit * unit / maths.sqrt(squares.value)
    return select(factor < 1, factor, 1)


def update(
    k: Builder,
    t: Num,
    staged: Staged,
    lanes: int,
    *,
    scalars: Mapping[str, Pointer],
    arrays: Mapping[str, Pointer],
    rates: Pointer,
    size: Num,
    packs: Num,
) -> None:
    """Takes step `t`. `arrays` and `scalars` hold the program's inputs by name, and its results."""
    clock = _tick(staged, t, scalars)
    for name in clock.keys() & scalars.keys():
        scalars[name][0] = clock[name]
    dtype = rates.dtype
    for pack in k.range(0, packs):
        own = {name: array + pack * size * lanes for name, array in arrays.items()}
        shared = {**clock, "lr": rates.load(pack * lanes, lanes)}
        if "grad_scale" in staged.element.inputs:
            limit = scalars["rule.clip"][0]
            shared["grad_scale"] = _clip_factor(k, own["grad"], size, lanes, limit)
        # A run alone fills the vector with its parameters instead.
        widths = (lanes,) if lanes > 1 else (full_lanes(dtype), full_lanes(dtype) // 4, 1)
        for at, width in k.chunks(size * lanes, *widths):
            loaded = {name: array.load(at, width) for name, array in own.items()}
            results = maths.emit(staged.element, {**shared, **loaded}, loaded["param"])
            for name, result in results.items():
                own[name][at] = result


def report(
    k: Builder,
    t: Num,
    staged: Staged,
    lanes: int,
    *,
    scalars: Mapping[str, Pointer],
    arrays: Mapping[str, Pointer],
    rates: Pointer,
    size: Num,
    packs: Num,
    positions: Pointer,
) -> None:
    """Writes the point to report after step `t`."""
    clock = _tick(staged, t, scalars)
    for pack in k.range(0, packs):
        shared = {**clock, "lr": rates.load(pack * lanes, lanes)}
        for at in k.range(pack * size * lanes, (pack + 1) * size * lanes, lanes):
            loaded = {name: array.load(at, lanes) for name, array in arrays.items()}
            results = maths.emit(staged.element, {**shared, **loaded}, loaded["param"])
            positions[at] = results["param"]
