"""A Python function and SciPy's arguments for it into a problem."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gradrace.base.errors import InputError
from gradrace.problems.python_function import PythonFunction
from gradrace.tracing.intervals import Interval

_DIFFERENCES = ("2-point", "3-point", "cs")


def python_function(
    fun: Callable[..., Any], start: Any, jac: Any, args: Any, bounds: Any = None
) -> PythonFunction:
    if start is None:
        raise InputError("a Python function needs a start, such as start=[0, 0].")
    try:
        point = np.atleast_1d(np.asarray(start)).astype(np.float64, casting="same_kind")
    except (TypeError, ValueError):
        point = np.zeros(0)
    if point.ndim != 1 or not point.size or not np.isfinite(point).all():
        raise InputError("the start must be a flat list of finite numbers.")
    if not (jac is None or callable(jac) or isinstance(jac, bool) or str(jac) in _DIFFERENCES):
        raise InputError("jac must be a function that gives the gradient, True or None.")
    args = () if args is None else args if isinstance(args, tuple) else (args,)
    box = None if bounds is None else _box(bounds, len(point))
    return PythonFunction(fun, point.tolist(), None if isinstance(jac, str) else jac, args, box)


def _box(bounds: Any, size: int) -> Interval:
    try:
        if hasattr(bounds, "lb"):
            low, high = bounds.lb, bounds.ub
        else:
            pairs = [(-np.inf if a is None else a, np.inf if b is None else b) for a, b in bounds]
            low, high = zip(*pairs, strict=True)
        low, high = (np.broadcast_to(np.asarray(end, np.float64), size) for end in (low, high))
    except (TypeError, ValueError):
        raise InputError(
            f"bounds must be a Bounds or a (low, high) pair for each of the {size} variable(s)."
        ) from None
    if not ((low <= high) & (low < np.inf) & (high > -np.inf)).all():
        raise InputError("in bounds, each low must be at most its high.")
    return Interval(low.tolist(), high.tolist())
