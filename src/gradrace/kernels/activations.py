"""The hidden units' activations. Each is a program that gives its `value` and `slope` at `x`."""

from gradrace.tracing.functions import maximum, where
from gradrace.tracing.program import Program
from gradrace.tracing.value import Value, variable

# The smooth unit is 0 below minus this, and passes its input on above it.
_REACH = 3.0


def _relu(x: Value) -> dict[str, Value]:
    return {"value": maximum(x, 0), "slope": where(x > 0, 1, 0)}


def _smooth(x: Value) -> dict[str, Value]:
    """Returns x times a cubic step from 0 to 1. It is much like SiLU, and needs no exponential."""
    u = where(x > _REACH, _REACH, where(x < -_REACH, -_REACH, x)) * (1 / _REACH)
    gate = 0.5 + u * (0.75 - 0.25 * u * u)
    return {"value": x * gate, "slope": gate + u * (0.75 - 0.75 * u * u)}


# Model files store these names.
ACTIVATIONS = {
    "relu": Program.record(_relu(variable("x"))),
    "smooth": Program.record(_smooth(variable("x"))),
}
