"""The kernel that takes a rule's step on one matrix, by the plan that its trace gave."""

from collections.abc import Mapping

import numpy as np

from gradrace.kernels import maths, matrices
from gradrace.kernels.builder import Builder, Num, Pointer, Variable, select
from gradrace.kernels.call import Callee
from gradrace.kernels.lanes import vector_lanes
from gradrace.kernels.matrices import Matrix, Sizes
from gradrace.tracing.matrix_plan import Pass, Plan
from gradrace.tracing.program import Program


def step_matrix(
    k: Builder,
    t: Num,
    clock: Program,
    plan: Plan,
    *,
    before: Callee,
    scalars: Mapping[str, Pointer],
    arrays: Mapping[str, Pointer],
    rows: Num,
    columns: Num,
    space: Pointer,
    buffer_size: Num,
) -> None:
    """Takes step `t`, once `before` has taken it for the other tensors."""
    before(t)
    now = t.astype(np.float64)
    numbers = {name: place[0] for name, place in scalars.items()}
    numbers |= maths.emit(clock, {**numbers, "t": now}, now)
    places = {**arrays, **{name: space + buffer_size * at for name, at in plan.buffers}}
    for each in plan.passes:
        shapes = [tuple((rows, columns)[side] for side in sides) for sides in each.sides]
        if each.program:
            numbers |= _element_wise(each, places, numbers, shapes[0][0] * shapes[0][1])
        else:
            _product(each, places, shapes)


def _element_wise(
    each: Pass, places: Mapping[str, Pointer], numbers: Mapping[str, Num], count: Num
) -> dict[str, Num]:
    """Runs the pass's program on every element, and returns its reduction if it is one."""
    assert each.program
    k, dtype, name = count.k, places[each.reads[0]].dtype, each.writes[0]
    width = vector_lanes(dtype)
    total = Variable(k.constant(0, np.float64, width))
    for at, used in k.vectors(count, width):
        loaded = {read: places[read].load(at, width) for read in each.reads}
        results = maths.emit(each.program, {**numbers, **loaded}, loaded[each.reads[0]])
        if each.op == "reduce":
            value = results[name] if used is None else select(used, results[name], 0)
            total.value = maths.gathered(name, total.value, value)
        else:
            for written, value in results.items():
                (places[written] + at).store_where(used, value)
    return {name: maths.across_lanes(name, total.value)} if each.op == "reduce" else {}


def _product(each: Pass, places: Mapping[str, Pointer], shapes: list[tuple[Num, ...]]) -> None:
    x, *others = (
        Matrix(places[name], shape[1]) for name, shape in zip(each.reads, shapes, strict=True)
    )
    (rows, columns), out = shapes[0], places[each.writes[0]]
    if each.op == "gram":
        matrices.gram(Matrix(out, columns), x, rows, columns)
    elif each.op == "transpose":
        matrices.transpose(Matrix(out, rows), x, rows, columns)
    else:
        if each.op == "transposed matmul":
            x, rows, columns = x.transposed, columns, rows
        wide = shapes[1][1]
        matrices.multiply(Matrix(out, wide), x, others[0], Sizes(rows, wide, columns))
