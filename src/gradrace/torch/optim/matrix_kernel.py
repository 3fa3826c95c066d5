"""Steps a float32 matrix on the CPU in one compiled kernel.

PyTorch's separate operations take several times as long as their arithmetic on a small matrix,
and cannot spare half of a symmetric product. Very large matrices are still left to them.
"""

import math
import threading
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradrace.kernels.call import Call, bind
from gradrace.kernels.lanes import full_lanes, zeros
from gradrace.kernels.matrix_step import step_matrix
from gradrace.tracing.matrix_plan import Plan, Sides, plan_for
from gradrace.tracing.program import Program
from gradrace.tracing.tensors import MATRIX_OPS
from gradrace.tracing.value import Value, lift

# With more multiplications in one product, the matrices leave the cache and PyTorch is faster.
_LARGEST_PRODUCT = 2**26
# The most numbers in one buffer, which limits the working memory that a thread keeps.
_LARGEST_BUFFER = 2**22
# Each buffer starts at a multiple of so many numbers, which is a cache line.
_ALIGNMENT = 16
_MOST_KERNELS = 256
_NO_CLOCK = Program((), ())

Shape = tuple[int, ...]


class _Scratch(threading.local):
    """Each thread's working memory, which all kernels share since they run one at a time."""

    memory = np.zeros(0, np.float32)

    def __init__(self) -> None:
        self.calls: dict[MatrixKernel, _BoundKernel] = {}

    def bound(self, kernel: "MatrixKernel") -> "_BoundKernel":
        """Returns the kernel, bound to this thread's memory."""
        if kernel not in self.calls:
            if len(self.memory) < kernel.memory_size or len(self.calls) > _MOST_KERNELS:
                self.memory, self.calls = zeros((kernel.memory_size,), np.float32), {}
            self.calls[kernel] = _BoundKernel(kernel, self.memory)
        return self.calls[kernel]


_scratch = _Scratch()


class MatrixKernel:
    """One step's program for one shape of matrix.

    Attributes:
        effort: the multiplications in its largest product.
        memory_size: the numbers in all its buffers, with those for a parameter and a gradient.
    """

    def __init__(
        self, plan: Plan, constants: Mapping[str, float], shape: Shape, state: tuple[str, ...]
    ) -> None:
        self.plan, self.constants, self.shape, self.state = plan, constants, shape, state
        self.sizes = shape[0], math.prod(shape[1:])
        sides = {sides for each in plan.passes for sides in each.sides}
        largest = max(self.sizes[first] * self.sizes[second] for first, second in sides)
        self.effort = largest * min(self.sizes)
        self.buffer_size = -(-largest // _ALIGNMENT) * _ALIGNMENT
        self.memory_size = (2 + len(set(dict(plan.buffers).values()))) * self.buffer_size

    def step(
        self, param: Tensor, grad: Tensor, state: list[Tensor], numbers: Mapping[str, Any]
    ) -> None:
        """Steps a parameter and its `padded` state in place. `numbers` has all other inputs."""
        _scratch.bound(self).step(param, grad, state, numbers)


class _BoundKernel:
    """A kernel with its arguments. It reads past their ends, so it works on padded copies."""

    def __init__(self, kernel: MatrixKernel, memory: np.ndarray[Any, Any]) -> None:
        size, plan = kernel.buffer_size, kernel.plan
        param, grad = (memory[at : at + math.prod(kernel.shape)] for at in (0, size))
        # Tensors that were made in inference mode could not be written to outside it.
        with torch.inference_mode(False):
            self._param = torch.from_numpy(param).view(kernel.shape)
            self._grad = torch.from_numpy(grad).view(kernel.shape)
        made = {name for each in plan.passes for name in (*each.reads, *each.writes)}
        inputs = (name for each in plan.passes if each.program for name in each.program.inputs)
        self._names = sorted(set(inputs) - made - set(kernel.constants))
        self._numbers = np.array([0.0] * len(self._names) + list(kernel.constants.values()))
        names = [*self._names, *kernel.constants]
        self._call: Call = bind(
            step_matrix,
            _NO_CLOCK,
            plan,
            # The addresses of the state come first in the call's record, and are set at each step.
            arrays={**dict.fromkeys(kernel.state, param), "param": param, "grad": grad},
            before=bind(_nothing),
            scalars={name: self._numbers[at:] for at, name in enumerate(names)},
            rows=kernel.sizes[0],
            columns=kernel.sizes[1],
            space=memory[2 * size :],
            buffer_size=size,
        )

    def step(
        self, param: Tensor, grad: Tensor, state: list[Tensor], numbers: Mapping[str, Any]
    ) -> None:
        self._numbers[: len(self._names)] = [numbers[name] for name in self._names]
        self._call.record[: len(state)] = list(map(Tensor.data_ptr, state))
        # Another thread does not have its caller's `no_grad`.
        weights = param.detach()
        self._param.copy_(weights)
        self._grad.copy_(grad.detach())
        self._call()
        weights.copy_(self._param)


def _nothing(*_: Any) -> None:
    """Is a kernel that does nothing, since other tensors take their steps by themselves."""


def padded(tensor: Tensor) -> Tensor:
    """Returns a float32 tensor, or a copy of it, with the room that a kernel reads past its end."""
    size = tensor.numel() + full_lanes(np.float32)
    # Anything else may be a slice of a stack, whose neighbours other threads write to.
    is_own = tensor.untyped_storage().nbytes() == 4 * size and not tensor.storage_offset()
    if is_own and tensor.is_contiguous() and tensor.dtype is torch.float32:
        return tensor
    memory = torch.zeros(size, dtype=torch.float32, device="cpu")
    return memory[: tensor.numel()].view(tensor.shape).copy_(tensor)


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
    found = flat and flat.outputs and plan_for(flat, sizes, held, held)
    if not found:
        return None
    kernel = MatrixKernel(*found, shape, tuple(name for name, _ in state))
    is_small = kernel.effort <= _LARGEST_PRODUCT and kernel.buffer_size <= _LARGEST_BUFFER
    return kernel if is_small else None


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
