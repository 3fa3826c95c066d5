"""Runs a step's arithmetic as PyTorch's own operations, which work on any device and any layout.

Each operation covers all tensors at once, as in `torch.optim`'s foreach mode.
"""

import math
import operator
from collections.abc import Callable, Collection, Sequence
from functools import lru_cache, partial, reduce
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gradrace.kernels.tensors import MASTER
from gradrace.torch.optim.back_ends import Job
from gradrace.tracing.program import Program, in_order
from gradrace.tracing.tensors import is_largest
from gradrace.tracing.value import NUMPY_OPS, Value, lift, variable

_OPERATORS = {
    **{"add": operator.add, "subtract": operator.sub, "multiply": operator.mul},
    **{"divide": operator.truediv, "power": operator.pow, "equal": operator.eq},
    **{"less": operator.lt, "less_equal": operator.le, "not_equal": operator.ne},
}
_RENAMED: dict[str, Callable[..., Tensor]] = {
    **{op: getattr(torch, f"logical_{op}") for op in ("and", "or", "not")},
    # torch.sign turns NaN into 0, which would hide a broken gradient.
    "sign": lambda x: torch.where(x == x, x.sign(), x),
    "cbrt": lambda x: x.sign() * x.abs() ** (1 / 3),
}
_FOREACH = {
    **{"subtract": "sub", "multiply": "mul", "divide": "div", "negative": "neg", "power": "pow"},
    **{f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan")},
    **{name: name for name in ("add", "abs", "sqrt", "exp", "expm1", "log", "log1p", "erf")},
    **{name: name for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "floor", "ceil")},
    **{name: name for name in ("maximum", "minimum", "reciprocal", "addcmul", "addcdiv")},
    **{"add_scaled": "add", "plain_sign": "sign"},
}


def operate(op: str, *args: Any) -> Any:
    """Applies one traced operation to numbers and single tensors."""
    if (like := next((arg for arg in args[::-1] if isinstance(arg, Tensor)), None)) is None:
        with np.errstate(all="ignore"):
            return NUMPY_OPS[op](*args).item()
    if op == "where" and not isinstance(args[0], Tensor):
        return args[1] if args[0] else args[2]
    if op in _OPERATORS:
        return _OPERATORS[op](*(_within(arg, like.dtype) for arg in args))
    dtype = like.dtype if like.is_floating_point() else torch.float32
    tensors = (
        arg if isinstance(arg, Tensor) else like.new_full((), _within(arg, dtype), dtype=dtype)
        for arg in args
    )
    return (_RENAMED.get(op) or getattr(torch, op))(*tensors)


def _within(value: Any, dtype: torch.dtype) -> Any:
    """Turns a number that overflows float32 into infinity, since torch would refuse it."""
    overflows = isinstance(value, float) and dtype is not torch.float64 and abs(value) > 3.4e38
    return math.copysign(math.inf, value) if overflows else value


class _Term(NamedTuple):
    """A number times a value. The number is kept apart, since most operations can take it along."""

    scale: Value | None
    # None where it is a number alone.
    value: Value | None
    is_list: bool = False

    @property
    def whole(self) -> Value:
        whole = _product([part for part in (self.value, self.scale) if part is not None])
        assert whole is not None
        return whole


@lru_cache(maxsize=256)
def _for_lists(program: Program, lists: tuple[str, ...], numbers: tuple[str, ...]) -> Program:
    """Returns the same arithmetic in fewer operations, each with a list of tensors first.

    That is the form that torch's foreach calls take. `lists` and `numbers` name the inputs that
    are lists of tensors and plain numbers.
    """
    inputs = {
        name: _Term(variable(name), None)
        if name in numbers
        else _Term(None, variable(name), name in lists)
        for name in program.inputs
    }
    terms = program.run(inputs, partial(_rewritten, lists), lambda one: _Term(lift(one), None))
    return Program.record({name: term.whole for name, term in terms.items()})


def _rewritten(lists: tuple[str, ...], op: str, *terms: _Term) -> _Term:
    """Returns one operation's result, in the form that takes the fewest foreach calls."""
    first, last, is_list = terms[0], terms[-1], any(term.is_list for term in terms)
    if all(term.value is None for term in terms):
        return _Term(Value(op, tuple(term.whole for term in terms)), None)
    if op == "multiply" and is_list:
        return _scaled_product(terms)
    if op == "divide" and first.is_list and first.value is not None:
        return _Term(first.scale, first.value / last.whole, True)
    if op in ("add", "subtract") and first.is_list and last.is_list:
        return _scaled_sum(lists, op, first, last)
    if op == "sign" and is_list:
        # torch's sign hides NaN. This maximum is above any sign unless it is NaN, which it keeps.
        sign = Value("plain_sign", (first.whole,))
        ceiling = Value("maximum", (first.whole, lift(1.0)))
        return _Term(None, Value("minimum", (sign, ceiling)), True)
    if len(terms) == 2 and last.is_list and not first.is_list:
        # The operands change places, so that the list comes first.
        if op in ("add", "maximum", "minimum"):
            return _rewritten(lists, op, last, first)
        if op == "subtract":
            return _rewritten(lists, "add", _Term(None, -last.whole, True), first)
        if op == "divide":
            return _scaled_product([_Term(None, Value("reciprocal", (last.whole,)), True), first])
    return _Term(None, Value(op, tuple(term.whole for term in terms)), is_list)


def _scaled_product(terms: Sequence[_Term]) -> _Term:
    """Multiplies the numbers apart from the tensors, and puts a list first."""
    scales = [term.scale for term in terms if term.scale is not None]
    lists_first = sorted(terms, key=lambda term: not term.is_list)
    values = [term.value for term in lists_first if term.value is not None]
    return _Term(_product(scales), _product(values), True)


def _scaled_sum(lists: tuple[str, ...], op: str, first: _Term, last: _Term) -> _Term:
    """Adds or subtracts two lists in one call, which takes the second's scale along.

    If the second is a product or a quotient of two lists, the same call computes that too.
    """
    assert last.value is not None
    scale = lift(1.0) if last.scale is None else last.scale
    scale = scale if op == "add" else -scale
    fused, parts = {"multiply": "addcmul", "divide": "addcdiv"}.get(last.value.op), last.value.args
    if fused and all(any(each.name in lists for each in in_order([part])) for part in parts):
        return _Term(None, Value(fused, (first.whole, *parts, scale)), True)
    return _Term(None, Value("add_scaled", (first.whole, last.value, scale)), True)


def _product(factors: list[Value]) -> Value | None:
    return reduce(operator.mul, factors) if factors else None


def _for_each(value: Any, count: int) -> list[Any]:
    """Returns an argument for each of `count` tensors. A vector holds a number for each."""
    if isinstance(value, list):
        return value
    return list(value.unbind()) if isinstance(value, Tensor) and value.ndim else [value] * count


def _on_lists(op: str, args: list[Any], in_place: bool) -> list[Tensor]:
    """Applies one operation to lists of tensors, as one foreach call where torch has one."""
    count = len(next(arg for arg in args if isinstance(arg, list)))
    if op not in _FOREACH or not isinstance(args[0], list):
        return list(map(partial(operate, op), *(_for_each(arg, count) for arg in args)))
    first, *others = (_within(arg, args[0][0].dtype) for arg in args)
    keywords = {"alpha": others.pop()} if op == "add_scaled" else {}
    # Without alpha, torch would read a tensor's one number back from its device.
    keywords |= {"alpha": 1.0} if op == "add" and isinstance(others[0], Tensor) else {}
    takes_one = op in ("add", "multiply", "divide")
    others = [
        _for_each(arg, count) if isinstance(arg, Tensor) and (arg.ndim or not takes_one) else arg
        for arg in others
    ]
    result = getattr(torch, f"_foreach_{_FOREACH[op]}{'_' * in_place}")(first, *others, **keywords)
    return first if in_place else list(result)


def _evaluated(
    program: Program, inputs: dict[str, Any], writable: Collection[str]
) -> dict[str, Any]:
    """Runs the program. A temporary or `writable` list is overwritten at its last use."""
    values: list[Any] = []
    for (op, places, text), spent in zip(program.instructions, program.spent_after, strict=True):
        args = [values[place] for place in places]
        if not places:
            values.append(inputs[text] if op == "input" else float.fromhex(text))
        elif not any(isinstance(arg, list) for arg in args):
            values.append(operate(op, *args))
        else:
            source = program.instructions[places[0]]
            is_free = places[0] in spent and (source.op != "input" or source.text in writable)
            values.append(_on_lists(op, args, is_free))
        for place in spent:
            values[place] = None
    return {name: values[place] for name, place in program.outputs}


def _as_type_of(tensors: list[Tensor], like: list[Tensor]) -> list[Tensor]:
    """Returns copies in the type of `like`."""
    # There is no foreach cast or allocation, so `abs` serves to make the new tensors in one call.
    copies = list(torch._foreach_abs(like))
    torch._foreach_copy_(copies, tensors)
    return copies


def weights_of(params: list[Tensor], masters: list[Tensor]) -> list[Tensor]:
    """Returns each float32 master weight, or the parameter's value where that was overwritten."""
    rounded = _as_type_of(_as_type_of(masters, params), masters)
    weights = _as_type_of(params, masters)
    # There is no foreach `where`, so a mask does its work. It is 0 where they are equal, else 1.
    changed = torch._foreach_sign(torch._foreach_abs(torch._foreach_sub(rounded, weights)))
    torch._foreach_sub_(rounded, masters)
    torch._foreach_addcmul_(weights, rounded, torch._foreach_sub(changed, 1))
    return weights


@lru_cache(maxsize=256)
def _as_norms(program: Program) -> tuple[Program, dict[str, float]]:
    """Rewrites reductions as norms where it can, since torch has a foreach norm but no sum.

    Returns the program, and the order of the norm for each output that has become one.
    """
    values, orders = program.replayed(), {}
    for name, value in values.items():
        is_square = value.op == "multiply" and value.args[0] is value.args[1]
        if is_largest(name):
            orders[name] = math.inf
        elif is_square or value.op == "abs":
            values[name], orders[name] = value.args[0], 1 + is_square
    return Program.record(values), orders


def _reduced(values: list[Tensor], order: float | None) -> Tensor:
    """Returns a number for each tensor: a norm, squared if its order is 2, or else the sum."""
    if order is None:
        above, below = torch._foreach_clamp_min(values, 0), torch._foreach_clamp_max(values, 0)
        return _reduced(list(above), 1) - _reduced(list(below), 1)
    filled = [each if each.numel() else each.new_zeros(1) for each in values]
    norms = torch.stack(torch._foreach_norm(filled, order))
    return norms.square() if order == 2 else norms


def run_as_tensor_operations(job: Job) -> dict[str, Any]:
    """Runs the job, and returns its reductions if it is one that reduces."""
    tensors = dict(zip(job.names, job.columns, strict=True))
    params, masters, inputs = tensors["param"], tensors.get(MASTER), dict[str, Any](tensors)
    if masters:
        inputs["param"] = weights_of(params, masters)
    if tensors["grad"][0].dtype is not inputs["param"][0].dtype:
        inputs["grad"] = _as_type_of(tensors["grad"], inputs["param"])
    numbers = tuple(
        name for name, value in job.coefficients.items() if not isinstance(value, Tensor)
    )
    program, orders = _as_norms(job.element) if job.reduces else (job.element, {})
    program = _for_lists(program, job.names, numbers)
    results = _evaluated(program, inputs | job.coefficients | job.totals, dict(program.outputs))
    others = {id(inputs[name]): name for name in results.keys() & inputs.keys()}
    for name, result in results.items():
        if not isinstance(result, list):
            # A result that is one number is spread over tensors of the right shapes.
            results[name] = _on_lists(
                "add", [list(torch._foreach_mul(inputs["grad"], 0)), result], True
            )
        elif others.get(id(result), name) != name:
            # It lies where another result is about to be stored.
            results[name] = torch._foreach_mul(result, 1)
    if job.reduces:
        return {name: _reduced(result, orders.get(name)) for name, result in results.items()}
    if masters and "param" in results:
        results[MASTER] = results["param"]
    for name, result in results.items():
        if result is not tensors[name]:
            torch._foreach_copy_(tensors[name], result)
    return {}
