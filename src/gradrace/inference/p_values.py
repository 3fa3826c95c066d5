"""Two-sided p-values. Importing SciPy's would take longer than a small fit does."""

import math

# With more degrees of freedom, Student's t differs less from the normal than its rounding does.
_AS_GOOD_AS_NORMAL = 1e9
_MOST_TERMS, _LAST_CHANGE = 1000, 1e-14


def p_value(estimate: float, error: float, freedom: float) -> float:
    """Returns the chance of an estimate at least this far from 0, if the truth is 0.

    It is Student's t test, or with infinite `freedom` the z test. An error of NaN gives NaN.

    >>> round(p_value(1.96, 1.0, math.inf), 4), round(p_value(1.0, 1.0, 1), 4)
    (0.05, 0.5)
    """
    if not error > 0:
        return 0.0 if error == 0 and estimate else math.nan
    t = abs(estimate / error)
    if freedom > _AS_GOOD_AS_NORMAL:
        return math.erfc(t / math.sqrt(2))
    ratio = t * t / freedom
    if not 0 < ratio < math.inf:
        return 0.0 if ratio else 1.0
    # The p-value is the regularised incomplete beta function of a and b, at x = 1 / (1 + ratio).
    a, b, x = freedom / 2, 0.5, 1 / (1 + ratio)
    log_beta = math.lgamma(a) + math.lgamma(b) - math.lgamma(a + b)
    factor = math.exp(b * math.log(ratio) - (a + b) * math.log1p(ratio) - log_beta)
    if x < (a + 1) / (a + b + 2):
        return factor / a / _continued_fraction(a, b, x)
    return 1 - factor / b / _continued_fraction(b, a, ratio * x)


def _continued_fraction(a: float, b: float, x: float) -> float:
    """Returns the incomplete beta function's 1 + d₁/(1 + d₂/(1 + ...)), by Lentz's method."""
    value, numerators, denominators = 1.0, 1.0, 0.0
    for term in range(1, _MOST_TERMS):
        m = term // 2
        top = -(a + m) * (a + b + m) if term % 2 else m * (b - m)
        d = top * x / ((a + term - 1) * (a + term))
        numerators, denominators = 1 + d / numerators, 1 / (1 + d * denominators)
        value *= numerators * denominators
        if term % 2 and abs(numerators * denominators - 1) < _LAST_CHANGE:
            break
    return value
