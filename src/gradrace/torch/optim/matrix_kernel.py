"""Steps float32 matrices on the CPU in one compiled kernel.

PyTorch's separate operations take several times as long as their arithmetic on a small matrix,
and cannot spare half of a symmetric product. Large products in float32 are still left to them.
"""

import math
import threading
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gradrace.kernels import machine
from gradrace.kernels.bfloat16 import SQUARE
from gradrace.kernels.call import bind
from gradrace.kernels.lanes import zeros
from gradrace.kernels.matrix_step import COUNTERS, step_matrices
from gradrace.kernels.team import MOST_PARTS
from gradrace.torch.optim.back_ends import run_on_threads
from gradrace.tracing.matrix_plan import TRANSPOSED_FACTORS, Plan, Sides, plan_for
from gradrace.tracing.program import Program
from gradrace.tracing.tensors import MATRIX_OPS
from gradrace.tracing.value import Value, lift, variable

# In float32, with more multiplications in one product or more numbers in one buffer, the matrices
# leave the cache and PyTorch is faster.
_LARGEST_PRODUCT, _LARGEST_BUFFER = 2**26, 2**22
# Each thread needs so many multiplications in each product to be worth waking.
_EFFORT_FOR_A_THREAD = 2**18
# Threads work together on a matrix of more numbers, so that they need only one set of buffers.
_LARGEST_FOR_ONE_THREAD = 2**20
# The most numbers of working memory that are kept from one step to the next.
_MOST_KEPT = 2**25
_MOST_KERNELS = 256

Shape = tuple[int, ...]


class _Scratch(threading.local):
    """What each calling thread keeps. Its kernels share memory, since they run one at a time."""

    def __init__(self) -> None:
        self._memory = np.zeros(0, np.float32)
        self.bound = lru_cache(_MOST_KERNELS)(_BoundKernel)

    def memory(self, size: int) -> NDArray[np.float32]:
        memory = self._memory if len(self._memory) >= size else zeros((size,), np.float32)
        if size <= _MOST_KEPT:
            self._memory = memory
        return memory


class MatrixKernel:
    """One step's program for one shape of matrix.

    Attributes:
        effort: the multiplications in its largest product.
        is_rough: whether all its products are in bfloat16. Only then can threads share a matrix.
    """

    def __init__(
        self, plan: Plan, constants: Mapping[str, float], sizes: Shape, arrays: tuple[str, ...]
    ) -> None:
        self.plan, self.constants, self.sizes, self.arrays = plan, constants, sizes, arrays
        products = [each for each in plan.passes if each.op in TRANSPOSED_FACTORS]
        self.is_rough = bool(products) and all(each.program for each in products)
        sides = {sides for each in plan.passes for sides in each.sides}
        self.effort = max(sizes[first] * sizes[second] for first, second in sides) * min(sizes)
        padded = [-(-size // SQUARE) * SQUARE for size in sizes] if plan.rough else sizes
        largest = max(padded[first] * padded[second] for first, second in sides)
        # Each buffer begins on a cache line.
        self.buffer_size = -(-largest // SQUARE) * SQUARE

    def step(self, columns: Sequence[Sequence[Tensor]], numbers: Mapping[str, Any]) -> None:
        """Steps matrices in place, to the same bits on any number of threads.

        The columns hold contiguous parameters, their gradients, and then each state.
        """
        rows = [list(map(Tensor.data_ptr, row)) for row in zip(*columns, strict=True)]
        threads = max(
            min(torch.get_num_threads(), self.effort * len(rows) // _EFFORT_FOR_A_THREAD), 1
        )
        # Threads take whole matrices while there is one for each, and share the rest.
        shared = 0
        if self.is_rough:
            is_large = self.buffer_size > _LARGEST_FOR_ONE_THREAD
            shared = len(rows) if is_large else len(rows) % threads
            # A thread needs a strip of the smallest product to itself, or it would only wait.
            shared = shared if is_large or threads <= shared * min(self.sizes) // SQUARE else 0
        bound = _scratch.bound(self, threads, len(rows))
        if whole := rows[shared:]:
            bound.step(whole, numbers, min(threads, len(whole)), together=False)
        if shared:
            bound.step(rows[:shared], numbers, threads, together=True)


class _BoundKernel:
    """A kernel, with the arrays that each step fills with its addresses and numbers."""

    def __init__(self, kernel: MatrixKernel, most_threads: int, most_matrices: int) -> None:
        passes = kernel.plan.passes
        made = {"product", *(name for each in passes for name in (*each.reads, *each.writes))}
        inputs = (name for each in passes if each.program for name in each.program.inputs)
        self._names = sorted(set(inputs) - made - set(kernel.constants))
        self._numbers = np.array([0.0] * len(self._names) + list(kernel.constants.values()))
        self._memory_size = kernel.plan.buffer_count * kernel.buffer_size
        self._job = np.zeros(3 + most_matrices * len(kernel.arrays), np.int64)
        self._counters = zeros((most_threads + 1, COUNTERS), np.int64)
        partials_size = MOST_PARTS * sum(each.op == "reduce" for each in passes)
        self._call = bind(
            step_matrices,
            kernel.plan,
            kernel.arrays,
            (*self._names, *kernel.constants),
            job=self._job,
            counters=self._counters,
            scalars=self._numbers,
            partials=np.zeros((most_threads, partials_size)),
            partials_size=partials_size,
            rows=kernel.sizes[0],
            columns=kernel.sizes[1],
            buffer_size=kernel.buffer_size,
        )

    def step(
        self, rows: list[list[int]], numbers: Mapping[str, Any], threads: int, together: bool
    ) -> None:
        memory = _scratch.memory(self._memory_size * (1 if together else threads))
        job = [together, memory.ctypes.data, len(rows), *(at for row in rows for at in row)]
        self._job[: len(job)] = job
        self._numbers[: len(self._names)] = [numbers[name] for name in self._names]
        self._counters.fill(0)
        run_on_threads(self._call, threads)


_scratch = _Scratch()


@lru_cache(maxsize=_MOST_KERNELS)
def kernel_for(
    program: Program, shape: Shape, state: tuple[tuple[str, Shape], ...]
) -> MatrixKernel | None:
    """Returns the kernel for a step's program and the shapes of its state, if one serves well."""
    sizes = shape[0], math.prod(shape[1:])
    held: dict[str, Sides] = {}
    for name, own in (("param", shape), ("grad", shape), *state):
        own = sizes if own == shape else own
        if len(own) != 2 or not set(own) <= set(sizes):
            return None
        held[name] = tuple(map(sizes.index, own))
    flat = _flattened(program, shape, sizes)
    if not (flat and flat.outputs):
        return None
    # A product reads past the end of its factors. This makes it read a copy, and never a tensor.
    copies = {name: Value("multiply", (variable(name), lift(1.0))) for name in held}
    flat = Program.record(flat.applied(copies))
    # A thinner matrix would be mostly padding, so it keeps its full precision.
    in_bfloat16 = machine.gains_by_bfloat16() and min(sizes) >= SQUARE
    found = in_bfloat16 and plan_for(flat, sizes, held, held, in_bfloat16=True)
    if not (found := found or plan_for(flat, sizes, held, held)):
        return None
    kernel = MatrixKernel(*found, sizes, tuple(held))
    is_small = kernel.effort <= _LARGEST_PRODUCT and kernel.buffer_size <= _LARGEST_BUFFER
    return kernel if is_small or kernel.is_rough else None


def _flattened(program: Program, shape: Shape, sizes: Shape) -> Program | None:
    """Returns the program for a tensor's rows, or None if it works along more than two axes."""
    if shape == sizes:
        return program
    # The values that the program itself has made matrices, by their ids.
    matrices: dict[int, Value] = {}
    misfits = []

    def operate(op: str, *args: Value) -> Value:
        if op == "reshape":
            wanted = tuple(int(float(arg)) for arg in args[1:])
            value = Value(op, (args[0], *map(lift, sizes)))
            is_matrix, fits = wanted == sizes, wanted in (sizes, shape)
        else:
            value, is_matrix = Value(op, args), any(id(arg) in matrices for arg in args)
            fits = op not in MATRIX_OPS or id(args[0]) in matrices
        if is_matrix:
            matrices[id(value)] = value
        if not fits:
            misfits.append(value)
        return value

    flat = Program.record(program.replayed(operate))
    return None if misfits else flat
