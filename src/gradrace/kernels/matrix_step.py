"""The kernels that take a rule's step on matrices, by the plan that its trace gave."""

from collections.abc import Mapping

import numpy as np

from gradrace.kernels import bfloat16, maths, matrices
from gradrace.kernels.bfloat16 import BFLOAT16, narrowed, widened
from gradrace.kernels.builder import Builder, Num, Variable, select
from gradrace.kernels.call import Callee
from gradrace.kernels.lanes import vector_lanes
from gradrace.kernels.matrices import Matrix, Sizes
from gradrace.kernels.pointers import Pointer
from gradrace.kernels.team import Team, Threads
from gradrace.tracing.matrix_plan import TRANSPOSED_FACTORS, Pass, Plan
from gradrace.tracing.program import Program

# Each thread has a cache line of counters, and all have one more in common.
COUNTERS = 8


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
    _Passes(Team(k), plan, arrays, numbers, (rows, columns), space, buffer_size).emit()


def step_matrices(
    k: Builder,
    _: Num,
    plan: Plan,
    array_names: tuple[str, ...],
    number_names: tuple[str, ...],
    *,
    job: Pointer,
    counters: Pointer,
    scalars: Pointer,
    partials: Pointer,
    partials_size: Num,
    rows: Num,
    columns: Num,
    buffer_size: Num,
) -> None:
    """Steps float32 matrices of one shape. Any number of threads may run this at once.

    The `job` holds whether they work on each matrix together, the address of their buffers, the
    number of matrices, and then the addresses of each one's arrays. Threads that do not work
    together take whole matrices, and each needs its own buffers and partials.
    """
    thread, together, count, table = counters.take_ticket(), job[0] != 0, job[2], job + 3
    own = (thread + 1) * COUNTERS
    # Of the matrices and their parts, the threads share out the one and each counts the other.
    matrices_taken = counters + 1 + select(together, own, 0)
    parts_taken = counters + 2 + select(together, 0, own)
    place = select(together, 0, thread)
    team = Threads(parts_taken, partials + place * partials_size)
    space = Pointer.at(job[1], np.float32) + place * plan.buffer_count * buffer_size
    numbers = {name: scalars[at] for at, name in enumerate(number_names)}
    matrix = Variable(matrices_taken.take_ticket())
    with k.repeat_while(lambda: matrix.value < count):
        row = table + matrix.value * len(array_names)
        arrays = {name: Pointer.at(row[at], np.float32) for at, name in enumerate(array_names)}
        _Passes(team, plan, arrays, numbers, (rows, columns), space, buffer_size).emit()
        matrix.value = matrices_taken.take_ticket()


class _Passes:
    """Emits a plan's passes for one matrix."""

    def __init__(
        self,
        team: Team,
        plan: Plan,
        arrays: Mapping[str, Pointer],
        numbers: Mapping[str, Num],
        sizes: tuple[Num, Num],
        space: Pointer,
        buffer_size: Num,
    ) -> None:
        self._team, self._plan, self._numbers, self._sizes = team, plan, dict(numbers), sizes
        self._width = vector_lanes(space.dtype)
        self._buffers = [space + buffer_size * at for at in range(plan.buffer_count)]
        self._places = dict(arrays) | {
            name: self._buffers[at].view(BFLOAT16 if name in plan.rough else space.dtype)
            for name, at in plan.buffers
        }

    def emit(self) -> None:
        for each in self._plan.passes:
            shapes = [tuple(self._sizes[side] for side in sides) for sides in each.sides]
            if each.op == "map":
                self._map(each, shapes[0][0] * shapes[0][1])
            elif each.op == "reduce":
                self._reduce(each, shapes[0][0] * shapes[0][1])
            elif each.program:
                self._rough_product(each, each.program, shapes)
            else:
                for _ in self._team.parts(1):
                    _product(each, self._places, shapes)

    def _results(self, each: Pass, at: Num, used: Num | None) -> dict[str, Num]:
        """Runs the pass's program on one vector of elements."""
        assert each.program
        places = {name: self._places[name] + at for name in each.reads}
        loaded = {
            name: widened(place.load(0, self._width) if used is None else place.load_where(used))
            for name, place in places.items()
        }
        return maths.emit(each.program, {**self._numbers, **loaded}, loaded[each.reads[0]])

    def _map(self, each: Pass, count: Num) -> None:
        for start, length in self._team.spans(count):
            for at, used in count.k.vectors(length, self._width):
                for name, value in self._results(each, start + at, used).items():
                    out = self._places[name] + (start + at)
                    out.store_where(used, narrowed(value, out.dtype))

    def _reduce(self, each: Pass, count: Num) -> None:
        k, name = count.k, each.writes[0]

        def of_span(start: Num, length: Num) -> Num:
            total = Variable(k.constant(0, np.float64, self._width))
            for at, used in k.vectors(length, self._width):
                value = self._results(each, start + at, used)[name]
                value = value if used is None else select(used, value, 0)
                total.value = maths.gathered(name, total.value, value)
            return maths.across_lanes(name, total.value)

        self._numbers[name] = self._team.reduced(name, count, of_span)

    def _rough_product(self, each: Pass, finish: Program, shapes: list[tuple[Num, ...]]) -> None:
        factors = [
            bfloat16.pack(
                self._team, self._buffers[-1 - at], self._places[each.reads[at]], shapes[at], flips
            )
            for at, flips in enumerate(TRANSPOSED_FACTORS[each.op])
        ]
        inputs: dict[str, Pointer | Num] = {**self._numbers, **self._places}
        out = self._places[each.writes[0]]
        bfloat16.multiply(self._team, out, factors[0], factors[-1], finish, inputs)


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
