"""The functions, constants and letters that a formula may use."""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import NamedTuple

from gradrace.tracing.functions import exp, log, log1p, maximum, minimum, where
from gradrace.tracing.value import Value, apply


class Function(NamedTuple):
    """How to record a function's value, and how many arguments it takes."""

    build: Callable[..., Value]
    fewest: int = 1
    most: float = 1


def _sigmoid(x: Value) -> Value:
    small = exp(where(x < 0, x, -x))
    return where(x < 0, small, 1) / (1 + small)


def _softplus(x: Value) -> Value:
    return where(x < 0, 0, x) + log1p(exp(where(x < 0, x, -x)))


def _log(x: Value, base: Value | float | None = None) -> Value:
    return log(x) if base is None else log(x) / log(base)


_PLAIN = "sqrt cbrt exp expm1 log1p abs sign floor ceil erf sin cos tan sinh cosh tanh"
_INVERSES = ("sin", "cos", "tan", "sinh", "cosh", "tanh")

FUNCTIONS: dict[str, Function] = {
    **{name: Function(partial(apply, name)) for name in _PLAIN.split()},
    **{f"a{name}": Function(partial(apply, f"arc{name}")) for name in _INVERSES},
    **{f"arc{name}": Function(partial(apply, f"arc{name}")) for name in _INVERSES},
    **{name: Function(partial(apply, "arctan2"), 2, 2) for name in ("atan2", "arctan2")},
    "sec": Function(lambda x: 1 / apply("cos", x)),
    "csc": Function(lambda x: 1 / apply("sin", x)),
    "cot": Function(lambda x: 1 / apply("tan", x)),
    "ln": Function(log),
    "log": Function(_log, 1, 2),
    "log2": Function(partial(_log, base=2)),
    **{name: Function(partial(_log, base=10)) for name in ("log10", "lg")},
    "pow": Function(lambda base, exponent: base**exponent, 2, 2),
    "max": Function(lambda *values: reduce(maximum, values), 2, math.inf),
    "min": Function(lambda *values: reduce(minimum, values), 2, math.inf),
    "relu": Function(lambda x: maximum(x, 0)),
    "sigmoid": Function(_sigmoid),
    "softplus": Function(_softplus),
    "voigt": Function(partial(apply, "voigt"), 3, 3),
    "if": Function(where, 3, 3),
}

CONSTANTS = {"pi": math.pi, "π": math.pi, "e": math.e}

_GREEK = (
    "alpha beta gamma delta epsilon zeta eta theta kappa lambda mu nu rho sigma tau phi psi omega"
)
GREEK = frozenset(_GREEK.split())
