"""The functions that rules, schedules and losses may call, beside the operators."""

from gradrace.tracing.value import Operand, Value, apply


def sqrt(x: Operand) -> Value:
    return apply("sqrt", x)


def exp(x: Operand) -> Value:
    return apply("exp", x)


def log(x: Operand) -> Value:
    return apply("log", x)


def log1p(x: Operand) -> Value:
    return apply("log1p", x)


def cos(x: Operand) -> Value:
    return apply("cos", x)


def tanh(x: Operand) -> Value:
    return apply("tanh", x)


def floor(x: Operand) -> Value:
    return apply("floor", x)


def sign(x: Operand) -> Value:
    """Returns -1, 0 or 1. NaN stays NaN."""
    return apply("sign", x)


def maximum(a: Operand, b: Operand) -> Value:
    """Returns the larger of two values, or NaN if either is NaN."""
    return apply("maximum", a, b)


def minimum(a: Operand, b: Operand) -> Value:
    """Returns the smaller of two values, or NaN if either is NaN."""
    return apply("minimum", a, b)


def where(condition: Operand, if_true: Operand, if_false: Operand) -> Value:
    """Chooses a value for each parameter. Both branches are computed."""
    return apply("where", condition, if_true, if_false)
