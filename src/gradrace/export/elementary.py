"""Functions that ONNX runtimes lack for doubles, built from those that they have.

Single precision would not do, since a fitted formula often subtracts nearly equal terms. Each of
these is right to about 15 digits. A sine or a cosine is right to as many decimal places.
"""

import math
from collections.abc import Callable, Sequence

from numpy.polynomial import Chebyshev, Polynomial
from scipy.special import erfcx

from gradrace.tracing.functions import exp, log, log1p, maximum, minimum, sign, sqrt, where
from gradrace.tracing.value import Value, apply

# Each series has enough terms for double precision on the range where it is used.
_ARCTAN_SERIES = [(-1) ** n / (2 * n + 1) for n in range(12)]
_ERF_SERIES = [
    2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(18)
]
_ERF_TAIL_DEGREE = 18
# From here on, erf rounds to 1.
_ERF_IS_ONE = 6.0
# From here on, 1 + x² rounds to x².
_DWARFS_ONE = 1e8


def clipped(x: Value, low: Value, high: Value) -> Value:
    """Returns x, or the limit that it lies beyond."""
    return minimum(maximum(x, low), high)


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Returns a polynomial by Horner's rule. The constant term comes first."""
    result = x * coefficients[-1] + coefficients[-2]
    for coefficient in reversed(coefficients[:-2]):
        result = result * x + coefficient
    return result


def _log1p(x: Value) -> Value:
    """Returns ln(1 + x). The quotient makes up for the rounding of 1 + x."""
    rounded = 1 + x
    return where(rounded == 1, x, log(rounded) * where(x > 1, 1, x / (rounded - 1)))


def _expm1(x: Value) -> Value:
    """Returns exp(x) - 1. The quotient makes up for the rounding of exp(x)."""
    rounded = exp(x)
    return where(rounded == 1, x, (rounded - 1) * where(abs(x) > 1, 1, x / log(rounded)))


def _cbrt(x: Value) -> Value:
    """Returns the cube root. One step of Newton's method makes up for the rounding of 1/3."""
    root = sign(x) * abs(x) ** (1 / 3)
    step = (root - x / (root * root)) / 3
    return where(step == step, root - step, root)


def _cos(x: Value) -> Value:
    """Returns the cosine from the half angle, since adding π/2 would round a large x."""
    return 1 - 2 * apply("sin", x / 2) ** 2


def _arctan(x: Value) -> Value:
    is_steep = abs(x) > 1
    slope = where(is_steep, 1 / abs(x), abs(x))
    # Halving the angle twice leaves a slope below 0.2, where the series is short.
    for _ in range(2):
        slope = slope / (1 + sqrt(1 + slope * slope))
    angle = 4 * slope * _polynomial(slope * slope, _ARCTAN_SERIES)
    return sign(x) * where(is_steep, math.pi / 2 - angle, angle)


def _has_minus(x: Value) -> Value:
    """Returns whether x is negative, where -0 counts too."""
    return (x < 0) | (1 / x < 0)


def _arctan2(y: Value, x: Value) -> Value:
    acute = _arctan(where((y == 0) & (x == 0), 0, abs(y / x)))
    return where(_has_minus(y), -1, 1) * where(_has_minus(x), math.pi - acute, acute)


def _arcsinh(x: Value) -> Value:
    size = abs(x)
    moderate = log1p(size + size * size / (1 + sqrt(1 + size * size)))
    return sign(x) * where(size > _DWARFS_ONE, log(size) + math.log(2), moderate)


def _erf(x: Value) -> Value:
    size = minimum(abs(x), _ERF_IS_ONE)
    near_zero = size * _polynomial(size * size, _ERF_SERIES)
    # Beyond 1, exp(x²) * (1 - erf(x)) is nearly a polynomial in 1 / (x + 3).
    ends = [1 / (_ERF_IS_ONE + 3), 1 / (1 + 3)]
    fitted = Chebyshev.interpolate(lambda t: erfcx(1 / t - 3), _ERF_TAIL_DEGREE, ends)
    powers = fitted.convert(domain=ends, kind=Polynomial)
    shift, scale = map(float, powers.mapparms())
    tail = exp(-size * size) * _polynomial(shift + scale / (size + 3), list(powers.coef.real))
    return sign(x) * where(size < 1, near_zero, 1 - tail)


BUILT_FUNCTIONS: dict[str, Callable[..., Value]] = {
    # Runtimes have these three, but differ in what they make of NaN.
    "maximum": lambda a, b: where((a < b) | (b != b), b, a),
    "minimum": lambda a, b: where((a > b) | (b != b), b, a),
    "sign": lambda x: where(x > 0, 1, where(x < 0, -1, x)),
    "log1p": _log1p,
    "expm1": _expm1,
    "cbrt": _cbrt,
    "erf": _erf,
    "cos": _cos,
    "tan": lambda x: apply("sin", x) / _cos(x),
    "arcsin": lambda x: _arctan(x / sqrt((1 - x) * (1 + x))),
    "arccos": lambda x: 2 * _arctan(sqrt((1 - x) / (1 + x))),
    "arctan": _arctan,
    "arctan2": _arctan2,
    "sinh": lambda x: (_expm1(x) - _expm1(-x)) / 2,
    "cosh": lambda x: (exp(x) + exp(-x)) / 2,
    "arcsinh": _arcsinh,
    "arccosh": lambda x: _log1p(x - 1 + sqrt(x - 1) * sqrt(x + 1)),
    "arctanh": lambda x: (_log1p(x) - _log1p(-x)) / 2,
}
