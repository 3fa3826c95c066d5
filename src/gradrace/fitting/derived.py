"""Quantities that follow from a formula's parameters, such as a half-life, with their errors."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gradrace.base.arrays import Array
from gradrace.base.errors import InputError
from gradrace.curves.solution import row_lengths
from gradrace.notation.expression import parse_expression
from gradrace.tracing.derivatives import gradient
from gradrace.tracing.program import Program
from gradrace.tracing.value import Value, variable

_DEFINITION = re.compile(r"\s*([^\W\d]\w*)\s*[=＝](?!=)(.*)", re.DOTALL)
_UNKNOWN = "--derive names {name:quoted}, which is no parameter. {hint}"


@dataclass(frozen=True)
class Quantity:
    """A function of the parameters, which it takes as p0, p1, ..."""

    name: str
    value: Value

    @property
    def places(self) -> list[int]:
        """The parameters that it depends on."""
        return [int(name[1:]) for name in Program.record({"0": self.value}).inputs]

    def estimate(self, point: Array, spread: Array, errors: Array) -> tuple[float, float]:
        """Returns its value and standard error, given a root of the parameters' covariance.

        Where one of its parameters has no error, it has NaN.
        """
        places = self.places
        inputs = {f"p{at}": variable(f"p{at}") for at in places}
        whole = Program.record({"0": self.value}).applied(inputs)["0"]
        outputs = whole, *gradient(whole, list(inputs.values()))
        program = Program.record({str(at): one for at, one in enumerate(outputs)})
        value, *steepness = program.run_numpy({f"p{at}": point[at] for at in places}).values()
        if np.isnan(errors[places]).any() or not np.isfinite([value, *steepness]).all():
            return float(value), np.nan
        return float(value), float(row_lengths(np.array([steepness]) @ spread[places])[0])


def quantities_of(definitions: Sequence[str], parameters: Sequence[str]) -> list[Quantity]:
    """Parses definitions such as `half_life = ln(2)/k`. Each may use the ones before it."""
    known = {name: variable(f"p{at}") for at, name in enumerate(parameters)}
    quantities = []
    for definition in definitions:
        if not (match := _DEFINITION.fullmatch(definition)):
            raise InputError(
                '--derive takes a name and a formula, as in "half_life = ln(2)/k", not '
                "{text:quoted}.",
                text=definition,
            )
        if (name := match[1]) in known:
            raise InputError("--derive defines {name}, which is taken. Rename it.", name=name)
        expression = parse_expression(match[2].strip(), list(known), _UNKNOWN)
        known[name] = expression.program.applied(known)["0"]
        quantities.append(Quantity(name, known[name]))
    return quantities
