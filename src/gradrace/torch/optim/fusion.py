"""On a CPU, runs the element-wise arithmetic between two matrix operations as one kernel."""

from collections import Counter
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradrace.torch.optim.back_ends import Job, run_on_cpu
from gradrace.tracing.program import Program
from gradrace.tracing.tensors import MATRIX_OPS, REDUCTIONS
from gradrace.tracing.value import CONDITIONS, Value, lift, variable

# Below this many elements, torch's separate operations take less time than calling a kernel.
_FEWEST_FUSED = 2**18

_VIEWS = {"reshape", "transpose", "rough"}


class _Stretch(NamedTuple):
    # From the inputs "0", "1" and so on to the output "param".
    program: Program
    # The input that nothing needs afterwards, whose memory can take the result.
    spare: int | None


def run_fused(program: Program, inputs: dict[str, Any], operate: Callable[..., Any]) -> Any:
    """For a batch of one. The parameter and its state may be overwritten by their new values."""
    whole, stretches = _joined(program)
    return whole.run(inputs, partial(_operate, stretches, operate), float)


def _operate(stretches: dict[str, _Stretch], operate: Any, op: str, *args: Any) -> Any:
    if op not in stretches:
        return operate(op, *args)
    program, spare = stretches[op]
    inputs = {str(at): arg for at, arg in enumerate(args)}
    tensors = {name: arg for name, arg in inputs.items() if getattr(arg, "ndim", 0) > 1}
    layouts = {(each.shape, each.is_contiguous()) for each in tensors.values()}
    like = next(iter(tensors.values()), None)
    if like is None or layouts != {(like.shape, True)} or like.numel() < _FEWEST_FUSED:
        return program.run(inputs, operate, float)["param"]
    result: Tensor = tensors[str(spare)] if str(spare) in tensors else torch.empty_like(like)
    numbers = {name: float(arg) for name, arg in inputs.items() if name not in tensors}
    columns = [[each] for each in (result, *tensors.values())]
    run_on_cpu(Job(program, numbers, ("param", *tensors), columns))
    return result


@lru_cache(maxsize=1024)
def _joined(program: Program) -> tuple[Program, dict[str, _Stretch]]:
    """The same with one operation for each stretch of element-wise arithmetic."""
    steps, outputs = program.instructions, dict(program.outputs)
    plain = {at for at, step in enumerate(steps) if step.op not in MATRIX_OPS | REDUCTIONS}
    uses = Counter([*(arg for step in steps for arg in set(step.args)), *outputs.values()])
    inner = {
        arg
        for at in plain
        for arg in steps[at].args
        if arg in plain and steps[arg].args and (uses[arg] == 1 or steps[arg].op in CONDITIONS)
    }

    def expression(at: int, leaves: list[int]) -> Value:
        return Value(steps[at].op, tuple(argument(arg, leaves) for arg in steps[at].args))

    def argument(at: int, leaves: list[int]) -> Value:
        if at in inner or steps[at].op == "constant":
            return expression(at, leaves) if at in inner else lift(float.fromhex(steps[at].text))
        leaves += [at] * (at not in leaves)
        return variable(str(leaves.index(at)))

    values, parts = dict[int, Value](), dict[str, Program]()
    for at, (op, args, text) in enumerate(steps):
        if not args:
            values[at] = variable(text) if op == "input" else lift(float.fromhex(text))
        elif at not in inner:
            leaves = [] if at in plain else list(args)
            if at in plain:
                parts[op := f"stretch {at}"] = Program.record({"param": expression(at, leaves)})
            values[at] = Value(op, tuple(values[leaf] for leaf in leaves))
    whole = Program.record({name: values[at] for name, at in outputs.items()})
    places = {step.op: at for at, step in enumerate(whole.instructions)}
    return whole, {op: _Stretch(part, _spare(whole, places[op])) for op, part in parts.items()}


def _spare(program: Program, at: int) -> int | None:
    steps, outputs = program.instructions, dict(program.outputs)
    viewed = {arg for step in steps if step.op in _VIEWS for arg in step.args}
    free = {
        place: steps[arg].op == "input"
        for place, arg in enumerate(steps[at].args)
        if arg in program.spent_after[at] and arg not in viewed and steps[arg].op not in _VIEWS
        if steps[arg].op != "input" or outputs.get(steps[arg].text) == at
    }
    return max(free, key=free.__getitem__, default=None)
