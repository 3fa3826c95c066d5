"""Exact gradients of a recorded calculation, by reverse accumulation."""

import math
from collections.abc import Callable, Sequence
from functools import partial

from gradrace.tracing.functions import cos, log, sign, sqrt, where
from gradrace.tracing.program import COMPOSITES, Program, in_order
from gradrace.tracing.value import Operand, Value, apply, lift, variable


def _power_slopes(result: Value, base: Value, exponent: Value) -> tuple[Operand, ...]:
    return apply("chain", exponent, base ** (exponent - 1.0)), apply("chain", result, log(base))


def _first_share(first_wins: Value, a: Value, b: Value) -> tuple[Operand, ...]:
    """Returns the slopes of a maximum or a minimum in its two arguments.

    A tie is split evenly, so that max(x, -x) has the slope of |x|.
    """
    share = where(a == b, 0.5, where(first_wins, 1.0, 0.0))
    return share, 1.0 - share


def _composite_slopes(op: str, result: Value, *args: Value) -> tuple[Operand, ...]:
    """Returns the slopes of the arithmetic that a composite operation stands for."""
    given = {str(at): arg for at, arg in enumerate(args)}
    inputs = list(map(variable, given))
    slopes = dict(zip(given, gradient(COMPOSITES[op](*inputs), inputs), strict=True))
    return tuple(Program.record(slopes).applied(given).values())


# For each operation: its result and arguments to the slope in each argument.
_SLOPES: dict[str, Callable[..., tuple[Operand, ...]]] = {
    "add": lambda r, a, b: (1.0, 1.0),
    "subtract": lambda r, a, b: (1.0, -1.0),
    "negative": lambda r, a: (-1.0,),
    "multiply": lambda r, a, b: (b, a),
    "chain": lambda r, a, b: (b, a),
    "divide": lambda r, a, b: (1.0 / b, -r / b),
    "power": _power_slopes,
    "abs": lambda r, a: (sign(a),),
    "maximum": lambda r, a, b: _first_share(a > b, a, b),
    "minimum": lambda r, a, b: _first_share(a < b, a, b),
    "sign": lambda r, a: (0.0,),
    "floor": lambda r, a: (0.0,),
    "ceil": lambda r, a: (0.0,),
    "sqrt": lambda r, a: (0.5 / r,),
    "cbrt": lambda r, a: (1.0 / (3.0 * r * r),),
    "exp": lambda r, a: (r,),
    "expm1": lambda r, a: (apply("exp", a),),
    "log": lambda r, a: (1.0 / a,),
    "log1p": lambda r, a: (1.0 / (1.0 + a),),
    "sin": lambda r, a: (cos(a),),
    "cos": lambda r, a: (-apply("sin", a),),
    "tan": lambda r, a: (1.0 + r * r,),
    "arcsin": lambda r, a: (1.0 / sqrt((1.0 - a) * (1.0 + a)),),
    "arccos": lambda r, a: (-1.0 / sqrt((1.0 - a) * (1.0 + a)),),
    "arctan": lambda r, a: (1.0 / (1.0 + a * a),),
    "arctan2": lambda r, y, x: (x / (x * x + y * y), -y / (x * x + y * y)),
    "sinh": lambda r, a: (apply("cosh", a),),
    "cosh": lambda r, a: (apply("sinh", a),),
    # Not 1 - tanh², which rounds to 0 long before the slope does.
    "tanh": lambda r, a: (apply("cosh", a) ** -2,),
    "arcsinh": lambda r, a: (1.0 / sqrt(a * a + 1.0),),
    "arccosh": lambda r, a: (1.0 / sqrt((a - 1.0) * (a + 1.0)),),
    "arctanh": lambda r, a: (1.0 / ((1.0 - a) * (1.0 + a)),),
    "erf": lambda r, a: (2.0 / math.sqrt(math.pi) * apply("exp", -(a * a)),),
    **{op: partial(_composite_slopes, op) for op in COMPOSITES},
}


def gradient(result: Value, variables: Sequence[Value]) -> list[Value]:
    """Returns the slope of `result` in each variable, at a few times the cost of `result`."""
    slope_in: dict[int, Value] = {id(result): lift(1.0)}
    for value in reversed(in_order([result])):
        if not value.args or id(value) not in slope_in:
            continue
        for arg, term in _handed_back(value, slope_in[id(value)]):
            if arg.op != "constant":
                slope_in[id(arg)] = slope_in[id(arg)] + term if id(arg) in slope_in else term
    return [slope_in.get(id(each), lift(0.0)) for each in variables]


def _handed_back(value: Value, outer: Value) -> list[tuple[Value, Value]]:
    """Returns an operation's arguments with their shares of `outer`, the slope in its result."""
    if value.op == "where":
        # Unlike a product with 0, a choice also drops a slope that is undefined.
        condition, if_true, if_false = value.args
        return [(if_true, where(condition, outer, 0.0)), (if_false, where(condition, 0.0, outer))]
    slopes = zip(value.args, map(lift, _SLOPES[value.op](value, *value.args)), strict=True)
    return [(arg, _times(outer, slope)) for arg, slope in slopes if not _is(slope, 0.0)]


def _is(value: Value, number: float) -> bool:
    return value.op == "constant" and value.known == number


def _times(outer: Value, inner: Value) -> Value:
    if _is(outer, 1.0) or _is(inner, 1.0):
        return inner if _is(outer, 1.0) else outer
    return apply("multiply" if "constant" in (outer.op, inner.op) else "chain", outer, inner)
