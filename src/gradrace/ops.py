"""Functions for writing your own rule. Operators, comparisons, `abs`, `@` and `.T` work too."""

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
from gradrace.tracing.tensors import (
    along,
    column_sums,
    eigenvectors,
    gram,
    largest,
    norm,
    orthonormal,
    reordered,
    rough,
    total,
)
from gradrace.tracing.value import Value

__all__ = [
    "Value",
    "along",
    "column_sums",
    "cos",
    "eigenvectors",
    "exp",
    "floor",
    "gram",
    "largest",
    "log",
    "log1p",
    "maximum",
    "minimum",
    "norm",
    "orthonormal",
    "reordered",
    "rough",
    "sign",
    "sqrt",
    "tanh",
    "total",
    "where",
]
