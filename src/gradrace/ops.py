"""Functions for writing your own rule. Operators, comparisons and `abs` work as they are."""

from gradrace.tracing.functions import (
    cos,
    exp,
    floor,
    log,
    log1p,
    maximum,
    minimum,
    sign,
    sqrt,
    tanh,
    where,
)
from gradrace.tracing.value import Value

__all__ = [
    "Value",
    "cos",
    "exp",
    "floor",
    "log",
    "log1p",
    "maximum",
    "minimum",
    "sign",
    "sqrt",
    "tanh",
    "where",
]
