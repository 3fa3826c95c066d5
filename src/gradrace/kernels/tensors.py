"""Applies a rule's element program to many separate arrays in one pass.

A table has a row for each array: its length, then the address of each of the `names`.
"""

import numpy as np

from gradrace.kernels import maths
from gradrace.kernels.bfloat16 import BFLOAT16, narrowed, widened
from gradrace.kernels.builder import Builder, Num, Variable, select
from gradrace.kernels.lanes import full_lanes
from gradrace.kernels.pointers import Pointer
from gradrace.tracing.program import Program

# A multiple of every vector width, so that sharing out the chunks changes no bit.
CHUNK = 2**15
HALF_PRECISIONS = ("float16", "bfloat16")
# The float32 weight behind a half-precision parameter.
MASTER = "master"

_STORED = {"bfloat16": BFLOAT16}


def update_tensors(
    k: Builder,
    _: Num,
    element: Program,
    precision: str,
    names: tuple[str, ...],
    coefficient_names: tuple[str, ...],
    total_names: tuple[str, ...],
    *,
    table: Pointer,
    chunk_ends: Pointer,
    chunks: Num,
    next_chunk: Pointer,
    coefficients: Pointer,
    totals: Pointer,
    partials: Pointer | None,
) -> None:
    """Applies the element program to many arrays.

    Any number of threads may run this at once: each takes chunks until none is left. `totals` has a
    row of further inputs for each array. With `partials`, the program's outputs are not stored but
    reduced, into a row for each chunk.
    """
    stored = np.dtype(_STORED.get(precision, precision))
    dtype = np.dtype(np.float32) if precision in HALF_PRECISIONS else stored
    scalars = {name: coefficients[at].astype(dtype) for at, name in enumerate(coefficient_names)}
    tensor, chunk = Variable(k.integer(0)), Variable(next_chunk.take_ticket())
    with k.repeat_while(lambda: chunk.value < chunks):
        with k.repeat_while(lambda: chunk_ends[tensor.value + 1] <= chunk.value):
            tensor.value += 1
        row = table + tensor.value * (len(names) + 1)
        first = (chunk.value - chunk_ends[tensor.value]) * CHUNK
        length = maths.minimum(row[0] - first, CHUNK)
        arrays = {
            name: Pointer.at(row[at], stored if name in ("param", "grad") else dtype) + first
            for at, name in enumerate(names, 1)
        }
        row = totals + tensor.value * len(total_names)
        given = scalars | {name: row[at].astype(dtype) for at, name in enumerate(total_names)}
        widths, reduced = (full_lanes(dtype), 1), dict(element.outputs) if partials else {}
        parts = {
            (name, width): Variable(k.constant(0, np.float64, width))
            for name in reduced
            for width in widths
        }
        for at, width in k.chunks(length, *widths):
            loaded = {name: widened(array.load(at, width)) for name, array in arrays.items()}
            if MASTER in arrays:
                untouched = widened(narrowed(loaded[MASTER], stored)) == loaded["param"]
                loaded["param"] = select(untouched, loaded[MASTER], loaded["param"])
            results = maths.emit(element, {**given, **loaded}, loaded["param"])
            if MASTER in arrays and "param" in results:
                results[MASTER] = results["param"]
            for name, result in results.items():
                if partials:
                    parts[name, width].value = maths.gathered(
                        name, parts[name, width].value, result
                    )
                else:
                    arrays[name][at] = narrowed(result, arrays[name].dtype)
        for place, name in enumerate(reduced):
            assert partials
            wide, rest = (parts[name, width].value for width in widths)
            found = maths.gathered(name, maths.across_lanes(name, wide), rest)
            partials[chunk.value * len(reduced) + place] = found
        chunk.value = next_chunk.take_ticket()
