"""A stand-in for a number that records the arithmetic done to it."""

from __future__ import annotations

import math
import numbers
import operator
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeAlias

import numpy as np

from gradrace.base.errors import InputError


def _chain(outer: Any, inner: Any) -> Any:
    product = outer * inner
    return np.where(np.isnan(product), 0, product)


_SAME_NAME = (
    "add subtract multiply divide power negative abs sign maximum minimum where floor ceil "
    "less less_equal equal not_equal sqrt cbrt exp expm1 log log1p "
    "sin cos tan arcsin arccos arctan arctan2 sinh cosh tanh arcsinh arccosh arctanh"
)

NUMPY_OPS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in _SAME_NAME.split()},
    "and": np.logical_and,
    "or": np.logical_or,
    "not": np.logical_not,
    "erf": np.vectorize(math.erf, otypes=[float]),
    # The chain rule's product, in which 0 × infinity is 0: the slope of sqrt(x²) at 0.
    "chain": _chain,
}


Operand: TypeAlias = "Value | float"

CONDITIONS = frozenset({"less", "less_equal", "equal", "not_equal", "and", "or", "not"})
# How many of an operation's first arguments are conditions.
CONDITION_ARGUMENTS = {"where": 1, "and": 2, "or": 2, "not": 1}
_LARGEST_UNROLLED_POWER = 16
_UFUNC_ALIASES = {
    "absolute": "abs",
    "fabs": "abs",
    "bitwise_and": "and",
    "bitwise_or": "or",
}
_UFUNCS_AS_OPERATORS: dict[str, Any] = {
    "power": operator.pow,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "square": lambda value: value * value,
}


# While it is set, it collects the values whose number Python has asked for.
ASKED: ContextVar[list[Value] | None] = ContextVar("asked", default=None)


class Value:
    """One node of a recorded calculation.

    `known` holds the number of a value that depends on settings alone. Python may branch on
    such a value, while the compiled code still reads it at run time.
    """

    __slots__ = ("args", "known", "name", "op")

    def __init__(
        self, op: str, args: tuple[Value, ...] = (), name: str = "", known: float | None = None
    ) -> None:
        self.op, self.args, self.name, self.known = op, args, name, known

    def __add__(self, other: Operand) -> Value:
        return apply("add", self, other)

    def __radd__(self, other: Operand) -> Value:
        return apply("add", other, self)

    def __sub__(self, other: Operand) -> Value:
        return apply("subtract", self, other)

    def __rsub__(self, other: Operand) -> Value:
        return apply("subtract", other, self)

    def __mul__(self, other: Operand) -> Value:
        return apply("multiply", self, other)

    def __rmul__(self, other: Operand) -> Value:
        return apply("multiply", other, self)

    def __truediv__(self, other: Operand) -> Value:
        return apply("divide", self, other)

    def __rtruediv__(self, other: Operand) -> Value:
        return apply("divide", other, self)

    def __mod__(self, other: Operand) -> Value:
        return self - apply("floor", self / other) * other

    def __pow__(self, other: Operand) -> Value:
        return _power(self, lift(other))

    def __rpow__(self, other: Operand) -> Value:
        return _power(lift(other), self)

    def __matmul__(self, other: Value) -> Value:
        return Value("matmul", (self, as_number(other)))

    @property
    def T(self) -> Value:
        return Value("transpose", (self,))

    def reshape(self, *shape: int) -> Value:
        return Value("reshape", (self, *map(lift, shape)))

    def __neg__(self) -> Value:
        return apply("negative", self)

    def __pos__(self) -> Value:
        return self

    def __abs__(self) -> Value:
        return apply("abs", self)

    def __lt__(self, other: Operand) -> Value:
        return apply("less", self, other)

    def __le__(self, other: Operand) -> Value:
        return apply("less_equal", self, other)

    def __gt__(self, other: Operand) -> Value:
        return apply("less", other, self)

    def __ge__(self, other: Operand) -> Value:
        return apply("less_equal", other, self)

    def __eq__(self, other: Operand) -> Value:  # type: ignore[override]
        return apply("equal", self, other)

    def __ne__(self, other: Operand) -> Value:  # type: ignore[override]
        return apply("not_equal", self, other)

    def __and__(self, other: Operand) -> Value:
        return apply("and", self, other)

    def __or__(self, other: Operand) -> Value:
        return apply("or", self, other)

    def __invert__(self) -> Value:
        return apply("not", self)

    def __float__(self) -> float:
        if self.known is None:
            raise InputError(
                "a value that changes from step to step cannot be used in `if`, `max`, `min` or "
                "the math module. Use where, maximum, minimum or sqrt from gradrace.ops."
            )
        if (asked := ASKED.get()) is not None:
            asked.append(self)
        return float(self.known)

    def __bool__(self) -> bool:
        return bool(float(self))

    def __int__(self) -> int:
        return int(float(self))

    def __array__(self, *_: object, **__: object) -> Any:
        raise InputError(
            "a rule sees one parameter at a time, so array functions do not apply. "
            "Use operators and the functions in gradrace.ops, such as total and norm."
        )

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **options: Any) -> Any:
        """Lets `np.sqrt(value)` and `np.float64(2) * value` record too."""
        name = _UFUNC_ALIASES.get(ufunc.__name__, ufunc.__name__)
        if method == "__call__" and not options:
            if name in _UFUNCS_AS_OPERATORS:
                return _UFUNCS_AS_OPERATORS[name](*map(lift, args))
            if name in NUMPY_OPS:
                return apply(name, *args)
        return self.__array__()


def variable(name: str, known: float | None = None) -> Value:
    """Returns an input of the calculation."""
    return Value("input", name=name, known=known)


def lift(operand: Operand) -> Value:
    """Returns a value as it is, and a number as a constant."""
    if isinstance(operand, Value):
        return operand
    if not isinstance(operand, numbers.Real | np.bool_):
        raise InputError("expected a number, not {kind}.", kind=type(operand).__name__)
    return Value("constant", known=float(operand))


def as_number(operand: Operand) -> Value:
    """Returns a condition as 1 or 0, and any other value as it is."""
    value = lift(operand)
    return apply("where", value, 1.0, 0.0) if value.op in CONDITIONS else value


def _as_condition(operand: Operand) -> Value:
    value = lift(operand)
    return value if value.op in CONDITIONS else value != 0.0


def apply(op: str, *operands: Operand) -> Value:
    """Records one operation. Arithmetic on constants alone is done on the spot."""
    conditions = CONDITION_ARGUMENTS.get(op, 0)
    args = (*map(_as_condition, operands[:conditions]), *map(as_number, operands[conditions:]))
    if op not in NUMPY_OPS or any(arg.known is None for arg in args):
        return Value(op, args)
    with np.errstate(all="ignore"):
        known = float(NUMPY_OPS[op](*(np.float64(arg.known) for arg in args)))
    if op not in CONDITIONS and all(arg.op == "constant" for arg in args):
        return lift(known)
    return Value(op, args, known=known)


def _power(base: Value, exponent: Value) -> Value:
    """Returns a power. Small fixed ones become products, which vectorise and lose no accuracy."""
    if exponent.op != "constant" or base.op == "constant":
        return apply("power", base, exponent)
    power = float(exponent)
    if power == 0.5:
        return apply("sqrt", base)
    if not power.is_integer() or not 0 < abs(power) <= _LARGEST_UNROLLED_POWER:
        return apply("power", base, exponent)
    if power < 0:
        return 1.0 / base ** (-power)
    if power == 1:
        return base
    half = base ** (power // 2)
    return half * half * base if power % 2 else half * half
