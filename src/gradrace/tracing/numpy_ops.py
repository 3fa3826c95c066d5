"""Every operation that can be recorded, with its meaning in NumPy."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np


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
