"""Mathematical functions on a kernel's numbers, and recorded programs run on them."""

import math
import operator
from collections.abc import Callable, Mapping
from functools import partial, reduce

import numpy as np
from llvmlite import ir

from gradrace.kernels.builder import Builder, Num, Term, align, llvm_type, select, suffix
from gradrace.tracing.program import Program
from gradrace.tracing.tensors import is_largest

# ln 2 in two parts, the first so short that its product with an exponent is exact. The keys
# are the bytes in a float.
_LN2_HIGH = {4: 0.693359375, 8: float.fromhex("0x1.62e42feep-1")}
_LN2_LOW = {4: math.log(2) - 0.693359375, 8: float.fromhex("0x1.a39ef35793c76p-33")}


def _intrinsic(name: str, *terms: Term) -> Num:
    args = align(*terms)
    x = args[0]
    value = x.k.call(f"llvm.{name}.{suffix(x)}", x.ir.type, *(arg.ir for arg in args))
    return Num(x.k, value, x.dtype, x.lanes)


def multiply_add(a: Term, b: Term, c: Term) -> Num:
    return _intrinsic("fmuladd", a, b, c)


def sqrt(x: Num) -> Num:
    return _intrinsic("sqrt", x)


def absolute(x: Num) -> Num:
    return _intrinsic("fabs", x)


def is_finite(x: Num) -> Num:
    return absolute(x) < math.inf


def maximum(a: Num, b: Term) -> Num:
    """Returns the larger, or NaN if either is NaN, as NumPy does."""
    return select((a > b) | (a != a), a, b)


def minimum(a: Num, b: Term) -> Num:
    return select((a < b) | (a != a), a, b)


def divided_up(a: Num, b: Term) -> Num:
    """Divides integers that are not negative, and rounds up."""
    return (a + b - 1) // b


def gathered(reduction: str, so_far: Num, more: Num) -> Num:
    """Returns a reduction's running result with one more value taken in.

    A reduction is either a sum or the largest absolute value.
    """
    more = more.astype(so_far.dtype)
    return maximum(absolute(more), so_far) if is_largest(reduction) else so_far + more


def across_lanes(reduction: str, parts: Num) -> Num:
    return reduce(maximum, parts.each()) if is_largest(reduction) else parts.sum()


def library(name: str, *args: Num) -> Num:
    """Calls a function of the C library, lane by lane, in float64."""
    x, double = args[0], np.dtype(np.float64)
    if x.lanes == 1:
        value = x.k.call(name, llvm_type(double), *(arg.astype(double).ir for arg in args))
        return Num(x.k, value, double).astype(x.dtype)
    # One helper for all uses keeps a long formula quick to compile.
    helper, module = f"{name}.{x.dtype.name}.{x.lanes}", x.k.function.module
    if helper not in module.globals:
        function = ir.Function(module, ir.FunctionType(x.ir.type, [x.ir.type] * len(args)), helper)
        function.linkage = "internal"
        function.attributes.add("noinline")
        k = Builder(function)
        vectors = [Num(k, arg, x.dtype, x.lanes) for arg in function.args]
        result = vectors[0].ir
        for lane in range(x.lanes):
            one = library(name, *(vector.lane(lane) for vector in vectors))
            result = k.ir.insert_element(result, one.ir, k.integer(lane).ir)
        k.ir.ret(result)
    return Num(x.k, x.k.call(helper, x.ir.type, *(arg.ir for arg in args)), x.dtype, x.lanes)


def _polynomial(x: Num, coefficients: list[float]) -> Num:
    result = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = multiply_add(result, x, coefficient)
    return result


def exp(x: Num) -> Num:
    """Returns eˣ in vector instructions, as 2ⁿ times a Taylor series of the remainder."""
    info, size = np.finfo(x.dtype), x.dtype.itemsize
    integer = np.dtype(f"i{size}")
    # Beyond this limit, the result is infinity or 0 anyway.
    limit = (info.maxexp + info.nmant + 2) * math.log(2)
    x = select(x > limit, limit, select(x < -limit, -limit, x))
    rounder = x.like(1.5 * 2.0**info.nmant)  # Adding it leaves an integer in the low bits.
    shifted = multiply_add(x, 1 / math.log(2), rounder)
    n, exponent = shifted - rounder, shifted.view(integer) - rounder.view(integer)
    rest = multiply_add(n, -_LN2_LOW[size], multiply_add(n, -_LN2_HIGH[size], x))
    result = _polynomial(rest, [1 / math.factorial(i) for i in range(14 if size == 8 else 8)])
    # In two halves, so that overflow and gradual underflow come out as they should.
    for part in (exponent >> 1, exponent - (exponent >> 1)):
        result = result * ((part + (info.maxexp - 1)) << info.nmant).view(x.dtype)
    return result


def log(x: Num) -> Num:
    """Returns ln x in vector instructions, as n ln 2 plus the artanh series of a mantissa."""
    info, size = np.finfo(x.dtype), x.dtype.itemsize
    integer, denormal = np.dtype(f"i{size}"), x < float(info.tiny)
    bits = select(denormal, x * 2.0**info.nmant, x).view(integer)
    # Counting from √½ puts the mantissa between √½ and √2, where the series converges fastest.
    exponent = (bits - x.like(math.sqrt(0.5)).view(integer)) >> info.nmant
    mantissa = (bits - (exponent << info.nmant)).view(x.dtype)
    n = exponent.astype(np.int32).astype(x.dtype) - select(denormal, x.like(info.nmant), 0)
    s = (mantissa - 1) / (mantissa + 1)
    series = s * _polynomial(s * s, [2 / (2 * i + 1) for i in range(11 if size == 8 else 5)])
    result = multiply_add(n, _LN2_HIGH[size], multiply_add(n, _LN2_LOW[size], series))
    special = select(x == 0, -math.inf, select(x < 0, math.nan, x))
    return select((x > 0) & is_finite(x), result, special)


def log1p(x: Num) -> Num:
    """Returns ln(1 + x), corrected to first order for what rounding 1 + x loses."""
    rounded = x + 1
    lost = (x - (rounded - 1)) / rounded
    return log(rounded) + select(is_finite(lost), lost, 0)


def _chain(outer: Num, inner: Num) -> Num:
    """Returns the chain rule's product, in which NaN, as from 0 times infinity, becomes 0."""
    product = outer * inner
    return select(product == product, product, 0)


C_NAMES = {
    "power": "pow",
    **{
        name: name for name in ("cbrt", "expm1", "erf", "sin", "cos", "tan", "sinh", "cosh", "tanh")
    },
    **{f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
}
OPERATIONS: dict[str, Callable[..., Num]] = {
    **{name: partial(library, c_name) for name, c_name in C_NAMES.items()},
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "negative": operator.neg,
    "less": operator.lt,
    "less_equal": operator.le,
    "equal": operator.eq,
    "not_equal": operator.ne,
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "where": select,
    "abs": absolute,
    "sign": lambda x: select(x > 0, 1, select(x < 0, -1, x)),
    "maximum": maximum,
    "minimum": minimum,
    "floor": partial(_intrinsic, "floor"),
    "ceil": partial(_intrinsic, "ceil"),
    "sqrt": sqrt,
    "exp": exp,
    "log": log,
    "log1p": log1p,
    "chain": _chain,
}


def emit(program: Program, inputs: Mapping[str, Num], like: Num) -> dict[str, Num]:
    """Emits a program, with every number in the type and lanes of `like`."""
    typed = {name: inputs[name].astype(like.dtype).spread(like.lanes) for name in program.inputs}
    return program.run(typed, lambda op, *args: OPERATIONS[op](*args), like.like)
