"""Runs the element-wise arithmetic between two matrix operations as one CPU kernel.

It changes no result and exists only for speed: on large matrices, each separate operation would
allocate a temporary and take its own pass over memory.
"""

from collections import Counter
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradrace.torch.optim.back_ends import HALVES, Job, run_on_cpu
from gradrace.tracing.program import Program
from gradrace.tracing.tensors import MATRIX_OPS, REDUCTIONS
from gradrace.tracing.value import CONDITIONS, Value, lift, variable

# Below this many elements, torch's separate operations take less time than calling a kernel.
_FEWEST_FUSED = 2**18
# The result of these operations may share its memory with their argument.
_VIEWS = {"reshape", "transpose", "rough"}


class _Kernel(NamedTuple):
    """A chain of element-wise operations that runs as one."""

    # Its inputs are named "0", "1" and so on, and its output is named "param".
    program: Program
    # The input that nothing needs afterwards, whose memory can take the result.
    spare: int | None


def is_worth_fusing(stack: Tensor) -> bool:
    """Returns whether a stack of parameters is a single large, plain tensor on the CPU."""
    is_plain = stack.is_cpu and type(stack) is Tensor
    return is_plain and len(stack) == 1 and stack.numel() >= _FEWEST_FUSED


def run_fused(
    program: Program, inputs: dict[str, Any], operate: Callable[..., Any]
) -> dict[str, Any]:
    """Runs the program. The parameter and its state may be overwritten by their new values."""
    fused, kernels = _fused(program)
    return fused.run(inputs, partial(_operate, kernels, operate), float)


def _operate(kernels: dict[str, _Kernel], operate: Any, op: str, *args: Any) -> Any:
    if op not in kernels:
        return operate(op, *args)
    program, spare = kernels[op]
    inputs = {str(at): arg for at, arg in enumerate(args)}
    tensors = {name: arg for name, arg in inputs.items() if getattr(arg, "ndim", 0) > 1}
    layouts = {(each.shape, each.is_contiguous(), each.dtype) for each in tensors.values()}
    like = next(iter(tensors.values()), None)
    is_large = like is not None and like.numel() >= _FEWEST_FUSED and like.dtype not in HALVES
    if like is None or not is_large or layouts != {(like.shape, True, like.dtype)}:
        return program.run(inputs, operate, float)["param"]
    result: Tensor = tensors[str(spare)] if str(spare) in tensors else torch.empty_like(like)
    numbers = {name: float(arg) for name, arg in inputs.items() if name not in tensors}
    columns = [[each] for each in (result, *tensors.values())]
    run_on_cpu(Job(program, numbers, ("param", *tensors), columns))
    return result


@lru_cache(maxsize=1024)
def _fused(program: Program) -> tuple[Program, dict[str, _Kernel]]:
    """Returns the program with one operation for each element-wise chain, and their kernels."""
    inlined = _inlined_places(program)
    values: dict[int, Value] = {}
    chains: dict[str, Program] = {}
    for at, (op, args, text) in enumerate(program.instructions):
        if not args:
            values[at] = variable(text) if op == "input" else lift(float.fromhex(text))
        elif not _is_element_wise(op):
            values[at] = Value(op, tuple(values[arg] for arg in args))
        elif at not in inlined:
            name = f"kernel {at}"
            chains[name], sources = _chain_ending_at(program, at, inlined)
            values[at] = Value(name, tuple(values[source] for source in sources))
    fused = Program.record({name: values[at] for name, at in program.outputs})
    places = {instruction.op: at for at, instruction in enumerate(fused.instructions)}
    kernels = {name: _Kernel(one, _spare(fused, places[name])) for name, one in chains.items()}
    return fused, kernels


def _is_element_wise(op: str) -> bool:
    return op not in MATRIX_OPS and op not in REDUCTIONS


def _inlined_places(program: Program) -> set[int]:
    """Returns the places of the values that are computed inside the kernel that uses them.

    Those are element-wise values with a single use, and conditions, which a kernel cannot store.
    """
    instructions = program.instructions
    uses = Counter(arg for instruction in instructions for arg in set(instruction.args))
    uses.update(at for _, at in program.outputs)
    used_by_kernels = {arg for one in instructions if _is_element_wise(one.op) for arg in one.args}
    return {
        at
        for at in used_by_kernels
        if instructions[at].args and _is_element_wise(instructions[at].op)
        if uses[at] == 1 or instructions[at].op in CONDITIONS
    }


def _chain_ending_at(program: Program, end: int, inlined: set[int]) -> tuple[Program, list[int]]:
    """Returns the chain as a program of its own, and the places that its inputs come from."""
    sources: list[int] = []

    def value_at(at: int) -> Value:
        op, args, text = program.instructions[at]
        if at == end or at in inlined:
            return Value(op, tuple(map(value_at, args)))
        if op == "constant":
            return lift(float.fromhex(text))
        if at not in sources:
            sources.append(at)
        return variable(str(sources.index(at)))

    return Program.record({"param": value_at(end)}), sources


def _spare(program: Program, at: int) -> int | None:
    """Returns which argument of the instruction `at` may be overwritten by its result, if any."""
    instructions, outputs = program.instructions, dict(program.outputs)
    viewed = {arg for one in instructions if one.op in _VIEWS for arg in one.args}
    spare = None
    for position, arg in enumerate(instructions[at].args):
        op, _, name = instructions[arg]
        if arg not in program.spent_after[at] or arg in viewed or op in _VIEWS:
            continue
        # An input is the best choice, but may be overwritten only by its own new value.
        if op == "input" and outputs.get(name) == at:
            return position
        if op != "input" and spare is None:
            spare = position
    return spare
