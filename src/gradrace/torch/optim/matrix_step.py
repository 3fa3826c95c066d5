"""Runs a rule's `update_matrix` on whole matrices, by PyTorch's own matrix operations."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradrace.rules.step import MatrixStep
from gradrace.torch.optim.back_ends import MASTER_KEY, state_dtype
from gradrace.torch.optim.fusion import is_worth_fusing, run_fused
from gradrace.torch.optim.operations import operate, weights_of
from gradrace.torch.optim.sharding import (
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


class TorchOperations(Batched):
    """Runs the operations of `update_matrix` on PyTorch's tensors, on any device."""

    def __init__(self, like: Tensor) -> None:
        super().__init__(torch, operate, like)

    def rough(self, x: Tensor) -> Tensor:
        return x.bfloat16() if x.is_cuda and x.dtype is torch.float32 else x

    def eigenvectors(self, x: Tensor) -> Tensor:
        return _factorised(super().eigenvectors, x)

    def orthonormal(self, x: Tensor) -> Tensor:
        return _factorised(super().orthonormal, x)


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


@dataclass(frozen=True)
class MatrixUpdate:
    """One step for matrices of the same shape, type and device that have taken as many steps."""

    step: MatrixStep
    # The shape in which the rule sees each parameter.
    shape: tuple[int, ...]
    matrices: Sequence[Matrix]
    # For each of the program's state inputs, its key in the state dict.
    keys: Mapping[str, str]
    # Gives the results of the rule's clock, so many steps after this one.
    clock: Callable[[int], Mapping[str, float]]

    def __call__(self, totals: Mapping[str, Any]) -> None:
        """Takes the step. `totals` holds the reductions over all parameters, as for clipping."""
        numbers = {**self.clock(0), **totals}
        for stack in self._stacks():
            tensors = self._inputs(stack)
            results = _run(*self.step.now(numbers | tensors))
            moved = results.pop("param", None)
            results |= self._expanded_numbers(results, {**totals, **tensors})
            self._store_state(stack, results, borrowed=[tensors["param"], tensors["grad"]])
            if moved is not None:
                _store_weights(stack, moved)

    def _stacks(self) -> Iterator[Sequence[Matrix]]:
        """Yields the sets of matrices that share each call."""
        param = self.matrices[0].param
        if is_distributed(param):
            # Gathering many at once would use up the memory that sharding saves.
            size = 1
        elif param.is_cpu:
            # Stacking copies the matrices, which costs more than it saves on large ones.
            size = max(_MOST_STACKED // param.numel(), 1)
        else:
            size = len(self.matrices)
        for first in range(0, len(self.matrices), size):
            yield self.matrices[first : first + size]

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
        self, state: Mapping[str, Any], inputs: Mapping[str, Any]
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
        program, given = self.step.now({**inputs, **state, **filled, **self.clock(1)})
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
