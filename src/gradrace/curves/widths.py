"""Keeps the widths of Voigt profiles from going below 0."""

import numpy as np

from gradrace.notation.equation import Equation
from gradrace.notation.groups import ungrouped
from gradrace.tracing.intervals import Interval
from gradrace.tracing.program import in_order
from gradrace.tracing.value import Value


def with_positive_widths(equation: Equation, box: Interval | None) -> Interval | None:
    """Returns the bounds with a lower one of 0 for each parameter that is such a width.

    A width of 0 is a pure Gaussian or Lorentzian, and may well be the best fit. A search comes to
    rest on a bound, which it cannot do at the edge of a formula's domain.
    """
    (base, families), size = ungrouped(equation), len(equation.parameters)
    if all(step.op != "voigt" for step in base.model.instructions):
        return box
    profiles = (node for node in in_order(base.model.replayed().values()) if node.op == "voigt")
    widths = (_unscaled(width) for node in profiles for width in node.args[1:])
    places = np.isin(families, [int(one.name[1:]) for one in widths if one.name.startswith("p")])
    if not places.any():
        return box
    low, high = np.array(box or (np.full(size, -np.inf), np.full(size, np.inf)))
    low[places] = np.minimum(np.maximum(low[places], 0), high[places])
    return Interval(low, high)


def _unscaled(value: Value) -> Value:
    """Returns the value without its positive constant factors, such as the w of w/2."""
    while value.op in ("multiply", "divide"):
        first, second = value.args
        if value.op == "multiply" and first.op == "constant":
            first, second = second, first
        if second.op != "constant" or float(second) <= 0:
            break
        value = first
    return value
