"""The Voigt profile in recorded arithmetic, so that every back end has it and its derivatives.

The profile is a Gaussian convolved with a Lorentzian. The trapezoidal rule gives that integral to
double precision once the Lorentzian's pole is allowed for (Matta and Reichel 1971). Unlike a
rational approximation, it keeps its relative accuracy in the tails of a nearly Gaussian peak.
"""

import math

from gradrace.tracing.functions import cos, exp, floor, where
from gradrace.tracing.value import Value

# The rule's error is exp(-(π / step)²), and beyond its last node the Gaussian is below 1e-18.
_STEP, _NODES_ON_A_SIDE = 0.5, 13
# From so many standard deviations away, four Gauss-Hermite nodes give double precision.
_FAR = 200.0
# The positive ones of those nodes, in standard deviations, with their weights.
_HERMITE = [(math.sqrt(3 - root), (3 + root) / 12) for root in (math.sqrt(6), -math.sqrt(6))]


def voigt_profile(x: Value, sigma: Value, gamma: Value) -> Value:
    """Returns the profile of area 1, as `scipy.special.voigt_profile`. A negative width gives NaN.

    `sigma` is the Gaussian's standard deviation, and `gamma` the Lorentzian's half width.
    """
    unit = math.sqrt(2) * sigma
    near = _real_faddeeva(x / unit, gamma / unit) / (math.sqrt(math.pi) * unit)
    squared_distance = x * x + gamma * gamma
    far = where(squared_distance == 0, math.inf, _nearly_lorentzian(x, sigma, gamma))
    profile = where(squared_distance >= (_FAR * sigma) ** 2, far, near)
    return where((sigma < 0) | (gamma < 0), math.nan, profile)


def _nearly_lorentzian(x: Value, sigma: Value, gamma: Value) -> Value:
    """Returns the profile where the Gaussian is narrow. It holds for a `sigma` of 0 too."""
    first, *others = (
        weight / ((x + side * node * sigma) ** 2 + gamma * gamma)
        for node, weight in _HERMITE
        for side in (-1, 1)
    )
    return gamma / math.pi * sum(others, first)


def _real_faddeeva(x: Value, y: Value) -> Value:
    """Returns the real part of the Faddeeva function at x + iy, for y of at least 0.

    That is y/π times the integral of exp(-t²) / ((x - t)² + y²). The nodes are shifted so that x
    lies midway between two of them, and so no term is singular when y is 0.
    """
    nearest = _STEP * floor(x / _STEP + 0.5)
    left, right = (_sum_on_one_side(side, nearest, x - nearest, y * y) for side in (-1, 1))
    decay = 2 * math.pi / _STEP * y
    pole = 2 * exp(y * y - x * x - decay) * cos(2 * x * y) / (1 + exp(-decay))
    return _STEP / math.pi * y * (left + right) + where(y < math.pi / _STEP, pole, 0.0)


def _sum_on_one_side(side: int, nearest: Value, shift: Value, y_squared: Value) -> Value:
    """Returns the sum over the nodes shift + side * (k + ½) * step, where x is nearest + shift.

    The Gaussian's values at the nodes are powers of one ratio, so Horner's rule spares their exp.
    """
    ratio = exp(-2 * side * _STEP * shift)
    total, *inner_terms = (
        math.exp(-k * (k + 1) * _STEP**2) / ((nearest - side * (k + 0.5) * _STEP) ** 2 + y_squared)
        for k in reversed(range(_NODES_ON_A_SIDE))
    )
    for term in inner_terms:
        total = total * ratio + term
    return exp(-((shift + side * _STEP / 2) ** 2)) * total
