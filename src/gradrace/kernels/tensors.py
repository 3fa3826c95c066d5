"""Applies a rule's element program to many separate arrays in one pass.

A table has a row for each array: its length, then the address of each of the `names`.
"""

import numpy as np

from gradrace.kernels import maths
from gradrace.kernels.builder import Builder, Num, Pointer, Variable, select
from gradrace.kernels.lanes import full_lanes
from gradrace.tracing.program import Program

# A multiple of every vector width, so that sharing out the chunks changes no bit.
CHUNK = 2**15
HALF_PRECISIONS = ("float16", "bfloat16")
# The float32 weight behind a half-precision parameter.
MASTER = "master"

_STORED = {"bfloat16": "uint16"}


def _widen(stored: Num) -> Num:
    if stored.dtype == np.uint16:
        return (stored.astype(np.uint32) << 16).view(np.float32)
    return stored.astype(np.float32) if stored.dtype == np.float16 else stored


def _narrow(value: Num, stored: np.dtype[np.generic]) -> Num:
    """Rounds to nearest, ties to even."""
    if stored != np.uint16:
        return value.astype(stored)
    bits = value.view(np.uint32)
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return select(value == value, rounded, 0x7FC0).astype(np.uint16)


def update_tensors(
    k: Builder,
    _: Num,
    element: Program,
    precision: str,
    names: tuple[str, ...],
    coefficient_names: tuple[str, ...],
    *,
    table: Pointer,
    chunk_ends: Pointer,
    chunks: Num,
    next_chunk: Pointer,
    coefficients: Pointer,
) -> None:
    """Any number of threads may run this at once: each takes chunks until none is left."""
    stored = np.dtype(_STORED.get(precision, precision))
    dtype = np.dtype(np.float32) if precision in HALF_PRECISIONS else stored
    scalars = {name: coefficients[at].astype(dtype) for at, name in enumerate(coefficient_names)}
    tensor, chunk = Variable(k.integer(0)), Variable(next_chunk.take_ticket())
    with k.repeat_while(lambda: chunk.value < chunks):
        with k.repeat_while(lambda: chunk_ends[tensor.value + 1] <= chunk.value):
            tensor.value += 1
        row = table + tensor.value * (len(names) + 1)
        first = (chunk.value - chunk_ends[tensor.value]) * CHUNK
        arrays = {
            name: Pointer.at(row[at], stored if name in ("param", "grad") else dtype) + first
            for at, name in enumerate(names, 1)
        }
        for at, width in k.chunks(maths.minimum(row[0] - first, CHUNK), full_lanes(dtype), 1):
            loaded = {name: _widen(array.load(at, width)) for name, array in arrays.items()}
            if MASTER in arrays:
                untouched = _widen(_narrow(loaded[MASTER], stored)) == loaded["param"]
                loaded["param"] = select(untouched, loaded[MASTER], loaded["param"])
            results = maths.emit(element, {**scalars, **loaded}, loaded["param"])
            if MASTER in arrays:
                results[MASTER] = results["param"]
            for name, result in results.items():
                arrays[name][at] = _narrow(result, arrays[name].dtype)
        chunk.value = next_chunk.take_ticket()
