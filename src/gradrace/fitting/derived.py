"""Quantities that follow from a formula's parameters, such as a half-life, with their errors."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gradrace.base.arrays import Array
from gradrace.base.errors import InputError
from gradrace.curves.least_squares import program_of
from gradrace.curves.solution import row_lengths
from gradrace.notation.equation import Equation
from gradrace.notation.expression import Expression, parse_expression
from gradrace.notation.groups import GroupedEquation, of_level
from gradrace.tracing.derivatives import gradient
from gradrace.tracing.program import Program
from gradrace.tracing.value import Value, variable

_DEFINITION = re.compile(r"\s*([^\W\d]\w*)(?:\[[^\]]*\])?\s*[=＝](?!=)(.*)", re.DOTALL)
_UNKNOWN = "--derive names {name:quoted}, which is no parameter. {hint}"
# A turn of a quantity is looked for at so many places.
_PLACES = 1000


@dataclass(frozen=True)
class Quantity:
    """A function of the parameters, which it takes as p0, p1, ..."""

    name: str
    value: Value

    @cached_property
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
        program = program_of([whole, *gradient(whole, list(inputs.values()))])
        value, *slopes = program.run_numpy({f"p{at}": point[at] for at in places}).values()
        if np.isnan(errors[places]).any() or not np.isfinite([value, *slopes]).all():
            return float(value), np.nan
        return float(value), float(row_lengths(np.array([slopes]) @ spread[places])[0])

    def image_of(self, interval: Sequence[float]) -> list[float] | None:
        """Returns its range over an interval of its only parameter, if it never turns there."""
        if len(self.places) != 1 or not np.isfinite(interval).all():
            return None
        along = {f"p{self.places[0]}": np.linspace(interval[0], interval[1], _PLACES)}
        values = Program.record({"0": self.value}).run_numpy(along)["0"]
        changes = np.diff(values)
        is_monotonic = np.isfinite(values).all() and (changes * changes[0] > 0).all()
        return sorted(values[[0, -1]].tolist()) if is_monotonic else None


class _Family(NamedTuple):
    """A name that has a value for each level of a column."""

    column: str
    values: dict[str, Value]


def quantities_of(definitions: Sequence[str], equation: Equation) -> list[Quantity]:
    """Parses definitions such as `half_life = ln(2)/k`. Each may use the ones before it.

    One that uses A or A[run], and not a level's own A[first], gives a quantity for each level.
    """
    if not definitions:
        return []
    known = {name: variable(f"p{at}") for at, name in enumerate(equation.parameters)}
    families, quantities = _families(equation, known), list[Quantity]()
    for definition in definitions:
        name, text = _name_and_formula(definition)
        if name in known or name in families:
            raise InputError("--derive defines {name}, which is taken. Rename it.", name=name)
        expression = parse_expression(text, [*known, *families], _UNKNOWN)
        used = {one: families[one] for one in expression.names if one not in known}
        if used:
            family = _for_each_level(expression, known, used)
            families |= dict.fromkeys([name, of_level(name, family.column)], family)
            values = {of_level(name, level): value for level, value in family.values.items()}
        else:
            values = {name: expression.program.applied(known)["0"]}
        known |= values
        quantities += map(Quantity, values, values.values())
    return quantities


def _name_and_formula(definition: str) -> tuple[str, str]:
    if not (match := _DEFINITION.fullmatch(definition)):
        raise InputError(
            '--derive takes a name and a formula, as in "half_life = ln(2)/k", not {text:quoted}.',
            text=definition,
        )
    return match[1], match[2].strip()


def _families(equation: Equation, known: Mapping[str, Value]) -> dict[str, _Family]:
    """Returns each parameter that has levels, both as A and as A[run]."""
    if not isinstance(equation, GroupedEquation):
        return {}
    families = dict[str, _Family]()
    for name, column in equation.base.subscripts.items():
        levels = equation.levels[equation.base.grouping_columns.index(column)]
        family = _Family(column, {level: known[of_level(name, level)] for level in levels})
        families |= dict.fromkeys([name, name.partition("[")[0]], family)
    return families


def _for_each_level(
    expression: Expression, known: Mapping[str, Value], used: Mapping[str, _Family]
) -> _Family:
    """Returns the expression's value for each level that the `used` families share."""
    first, *others = used.values()
    if any(other.column != first.column for other in others):
        raise InputError(
            "--derive cannot pair the levels of different columns in {text:quoted}. Name one "
            "level, as in A[first].",
            text=expression.text,
        )
    shared = {name: known[name] for name in expression.names if name not in used}
    values = {}
    for level in first.values:
        own = {name: family.values[level] for name, family in used.items()}
        values[level] = expression.program.applied(shared | own)["0"]
    return _Family(first.column, values)
