"""Runs a rule's `update_matrix` on whole matrices, by a kernel or by PyTorch's operations."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradrace.rules.step import MatrixStep
from gradrace.torch.optim.back_ends import MASTER_KEY, state_dtype
from gradrace.torch.optim.fusion import is_worth_fusing, run_fused
from gradrace.torch.optim.matrix_kernel import MatrixKernel, kernel_for
from gradrace.torch.optim.operations import operate, weights_of
from gradrace.torch.optim.sharding import (
    PLAIN_TYPES,
    gathered,
    is_distributed,
    local_part,
    placed_like,
    placed_state,
)
from gradrace.tracing.program import Program
from gradrace.tracing.tensors import Batched

# On a CPU, matrices of one shape are stacked into one call up to this many elements.
_MOST_STACKED = 2**19
# On a CPU that has bfloat16, a rule may use it for matrices with so many elements.
_FEWEST_ROUGH = 2**18

# Takes a rule's clock, and returns its results so many steps after this one.
Tick = Callable[[Program, int], Mapping[str, float]]


class TorchOperations(Batched):
    """Runs the operations of `update_matrix` on PyTorch's tensors, on any device."""

    def __init__(self, like: Tensor) -> None:
        super().__init__(torch, operate, like)

    def rough(self, x: Tensor) -> Tensor:
        is_faster = x.is_cuda or (x.is_cpu and x[0].numel() >= _FEWEST_ROUGH and _has_bfloat16())
        return x.bfloat16() if is_faster and x.dtype is torch.float32 else x

    def matmul(self, a: Any, b: Any) -> Any:
        return super().matmul(*_in_one_type(a, b))

    def along(self, x: Any, matrix: Any, axis: float) -> Any:
        x, matrix = _in_one_type(x, matrix)
        return super().along(x, matrix, axis)

    def gram(self, x: Tensor, axis: float) -> Tensor:
        if x.dtype is torch.bfloat16 and x.ndim == 3 and len(x) == 1:
            # A batched product in bfloat16 would first copy the transpose.
            rows = x[0].T if axis else x[0]
            return (rows @ rows.T)[None]
        product: Tensor = super().gram(x, axis)
        return product

    def eigenvectors(self, x: Tensor) -> Tensor:
        return _factorised(super().eigenvectors, x)

    def orthonormal(self, x: Tensor) -> Tensor:
        return _factorised(super().orthonormal, x)


def _in_one_type(a: Any, b: Any) -> tuple[Any, Any]:
    """Returns two factors in the wider of their types, since a rule may have made one `rough`."""
    if isinstance(a, Tensor) and isinstance(b, Tensor) and a.dtype is not b.dtype:
        dtype = torch.promote_types(a.dtype, b.dtype)
        return a.to(dtype), b.to(dtype)
    return a, b


def _has_bfloat16() -> bool:
    """Returns whether the processor multiplies in bfloat16. Older releases of torch cannot say."""
    features: Mapping[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    return bool(features.get("avx512_bf16") or features.get("amx_bf16"))


def _factorised(factorise: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Apple's MPS has no kernel for `eigh`, nor for `qr` in older releases, so the CPU steps in."""
    if x.device.type == "mps":
        return factorise(x.to("cpu")).to(x.device)
    return factorise(x)


class Matrix(NamedTuple):
    """A parameter with its dense gradient and the optimizer's state for it."""

    param: Tensor
    grad: Tensor
    state: dict[str, Any]


@dataclass
class MatrixUpdate:
    """One step for matrices of the same shape, type and device that have taken as many steps."""

    step: MatrixStep
    # The shape in which the rule sees each parameter.
    shape: tuple[int, ...]
    params: Sequence[Tensor]
    grads: Sequence[Tensor]
    states: Sequence[dict[str, Any]]
    # For each of the program's state inputs, its key in the state dict.
    keys: Mapping[str, str]

    def __call__(self, totals: Mapping[str, Any], tick: Tick) -> None:
        """Takes the step. `totals` holds the reductions over all parameters, as for clipping."""
        numbers = {**tick(self.step.staged.clock, 0), **totals}
        if kernel := self._kernel(numbers):
            self._step_compiled(kernel, numbers)
            return
        for stack in self._stacks():
            tensors = self._inputs(stack)
            results = _run(*self.step.now(numbers | tensors))
            moved = results.pop("param", None)
            results |= self._expanded_numbers(results, {**totals, **tensors}, tick)
            self._store_state(stack, results, borrowed=[tensors["param"], tensors["grad"]])
            if moved is not None:
                _store_weights(stack, moved)

    def _kernel(self, numbers: Mapping[str, Any]) -> MatrixKernel | None:
        """Returns the kernel for this step, if there is one. A first step makes the state."""
        param, state = self.params[0], self.states[0]
        if not (param.is_cpu and param.dtype is torch.float32 and param.shape == self.shape):
            return None
        are_plain = set(map(type, [*self.params, *self.grads])) <= PLAIN_TYPES
        if not (are_plain and all(key in state for key in self.keys.values())):
            return None
        # A kernel checks no bounds, and a loaded state may have any shape.
        layouts = {
            tuple((name, tuple(own[key].shape)) for name, key in self.keys.items())
            for own in self.states
        }
        if len(layouts) > 1 or any(grad.shape != self.shape for grad in self.grads):
            return None
        return kernel_for(self.step.staged.element.for_step(numbers), self.shape, layouts.pop())

    def _step_compiled(self, kernel: MatrixKernel, numbers: Mapping[str, Any]) -> None:
        weights = [param.contiguous() for param in self.params]
        columns = [weights, list(map(_as_kernel_array, self.grads))]
        for key in self.keys.values():
            for state in self.states:
                state[key] = _as_kernel_array(state[key])
            columns.append([state[key] for state in self.states])
        kernel.step(columns, numbers)
        for param, moved in zip(self.params, weights, strict=True):
            if moved is not param:
                param.copy_(moved)

    def _stacks(self) -> Iterator[Sequence[Matrix]]:
        """Yields the sets of matrices that share each call."""
        param, matrices = self.params[0], list(map(Matrix, self.params, self.grads, self.states))
        if is_distributed(param):
            # Gathering many at once would use up the memory that sharding saves.
            size = 1
        elif param.is_cpu:
            # Stacking copies the matrices, which costs more than it saves on large ones.
            size = max(_MOST_STACKED // param.numel(), 1)
        else:
            size = len(matrices)
        for first in range(0, len(matrices), size):
            yield matrices[first : first + size]

    def _inputs(self, stack: Sequence[Matrix]) -> dict[str, Tensor]:
        """Returns the weights, gradients and state, each with a first axis for the stack."""
        weights = [gathered(one.param) for one in stack]
        grads = [gathered(one.grad) for one in stack]
        dtype = state_dtype(weights[0].dtype)
        if dtype is not weights[0].dtype:
            weights = weights_of(weights, [gathered(one.state[MASTER_KEY]) for one in stack])
        inputs = {
            "param": _stacked(weights).reshape(len(stack), *self.shape),
            "grad": _stacked(grads).to(dtype).reshape(len(stack), *self.shape),
        }
        for name, key in self.keys.items():
            if key in stack[0].state:
                inputs[name] = _stacked([gathered(one.state[key]) for one in stack])
        return inputs

    def _expanded_numbers(
        self, state: Mapping[str, Any], inputs: Mapping[str, Any], tick: Tick
    ) -> dict[str, Tensor]:
        """Returns each state that came out as a bare number, in the shape of its next value.

        SOAP's first step sets its moments to 0. `torch.distributed.checkpoint` takes one step to
        learn the shapes that it loads into, so they must be final by then.
        """
        names = [name for name, value in state.items() if not _is_stacked(value)]
        if not names:
            return {}
        like = inputs["param"]
        filled = {name: like.new_zeros(len(like)) + state[name] for name in names}
        program, given = self.step.now(
            {**inputs, **state, **filled, **tick(self.step.staged.clock, 1)}
        )
        changing = program.only(name for name, _ in program.outputs if name in filled)
        operations = TorchOperations(like)
        for name, following in changing.run(given, operations, float).items():
            if _is_stacked(following):
                zeros = torch.zeros_like(following, dtype=like.dtype)
                filled[name] = operations("add", zeros, filled[name])
        return filled

    def _store_state(
        self, stack: Sequence[Matrix], results: Mapping[str, Tensor], borrowed: list[Tensor]
    ) -> None:
        """Keeps the new state, in memory that is shared with none of the `borrowed` tensors."""
        dtype = borrowed[0].dtype
        taken = [tensor.untyped_storage() for tensor in borrowed]
        for name, result in results.items():
            # A rule may assign the gradient itself, or one value to two states.
            if result.untyped_storage() in taken:
                result = result.clone()
            taken.append(result.untyped_storage())
            for one, tensor in zip(stack, result.to(dtype).unbind(), strict=True):
                one.state[self.keys[name]] = placed_state(one.param, tensor)


def _as_kernel_array(tensor: Tensor) -> Tensor:
    """Returns the tensor, or a copy of it, as contiguous float32 on the CPU."""
    if tensor.dtype is torch.float32 and tensor.is_cpu and tensor.is_contiguous():
        return tensor
    return tensor.to("cpu", torch.float32).contiguous()


def _run(program: Program, inputs: dict[str, Any]) -> dict[str, Any]:
    like = inputs["param"]
    if is_worth_fusing(like):
        return run_fused(program, inputs, TorchOperations(like))
    return program.run(inputs, TorchOperations(like), float)


def _store_weights(stack: Sequence[Matrix], moved: Tensor) -> None:
    """Writes the new weights into the parameters, and into any float32 copies of them."""
    whole = moved.reshape(len(stack), *stack[0].param.shape).unbind()
    parts = [local_part(placed_like(one.param, new)) for one, new in zip(stack, whole, strict=True)]
    torch._foreach_copy_([local_part(one.param) for one in stack], parts)
    if MASTER_KEY in stack[0].state:
        torch._foreach_copy_([local_part(one.state[MASTER_KEY]) for one in stack], parts)


def _stacked(tensors: list[Tensor]) -> Tensor:
    """Stacks the tensors along a new first axis. A single one is viewed, and not copied."""
    return torch.stack(tensors) if len(tensors) > 1 else tensors[0].unsqueeze(0)


def _is_stacked(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim > 0
