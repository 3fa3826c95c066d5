"""Gives a parameter such as A[run] one value for each level of its column."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gradrace.base.arrays import Array
from gradrace.notation.equation import Equation
from gradrace.tracing.functions import where
from gradrace.tracing.program import Program
from gradrace.tracing.value import Value, variable

SHARED = -1


@dataclass(frozen=True, kw_only=True)
class GroupedEquation(Equation):
    """An equation with parameters such as A[first] and A[second].

    Its last columns are those that group the rows. They hold each level's place, as its code.
    """

    # The equation of one group, which has only the columns of numbers.
    base: Equation
    # The levels of each grouping column.
    levels: tuple[tuple[str, ...], ...]
    # For each of the base's parameters, the place of its grouping column, or SHARED.
    follows: tuple[int, ...]

    @property
    def width(self) -> int:
        return len(self.base.columns)

    @cached_property
    def families(self) -> Array:
        """For each parameter, the place of the base's parameter that it is a value of."""
        counts = [1 if at == SHARED else len(self.levels[at]) for at in self.follows]
        return np.repeat(np.arange(len(counts)), counts)

    @cached_property
    def firsts(self) -> Array:
        """For each of the base's parameters, the place of its first value."""
        return np.searchsorted(self.families, np.arange(len(self.follows)))

    def places(self, codes: Array) -> Array:
        """Returns where the base's parameters lie, for codes of the shape (columns, rows)."""
        follows = np.array(self.follows)
        return np.asarray(self.firsts[:, None] + codes[follows] * (follows != SHARED)[:, None])


def ungrouped(equation: Equation) -> tuple[Equation, Array]:
    """Returns the equation of one group, and for each parameter its place in that."""
    if isinstance(equation, GroupedEquation):
        return equation.base, equation.families
    return equation, np.arange(len(equation.parameters))


def of_level(parameter: str, level: str) -> str:
    """Returns the name of a level's own value: A[first], for A or for A[run]."""
    return f"{parameter.partition('[')[0]}[{level}]"


def with_levels(equation: Equation, levels: Mapping[str, Sequence[str]]) -> Equation:
    """Returns the equation with a parameter for each level, given each column's levels."""
    if not (grouping := equation.grouping_columns):
        return equation
    parameters, inputs, follows = list[str](), dict[str, Value](), list[int]()
    for at, name in enumerate(equation.parameters):
        column, first = equation.subscripts.get(name), len(parameters)
        follows.append(SHARED if column is None else grouping.index(column))
        parameters += [name] if column is None else [of_level(name, one) for one in levels[column]]
        values = [variable(f"p{place}") for place in range(first, len(parameters))]
        inputs[f"p{at}"] = _chosen(variable(f"x{len(equation.columns) + follows[-1]}"), values)
    return GroupedEquation(
        equation.left,
        equation.right,
        equation.target,
        (*equation.columns, *grouping),
        tuple(parameters),
        equation.response,
        Program.record(equation.model.applied(inputs)),
        base=equation,
        levels=tuple(tuple(levels[column]) for column in grouping),
        follows=tuple(follows),
    )


def _chosen(code: Value, values: Sequence[Value], first: int = 0) -> Value:
    """Returns the value that has this code. Halving the values keeps the nesting shallow."""
    if not (half := len(values) // 2):
        return values[0]
    lower, upper = _chosen(code, values[:half], first), _chosen(code, values[half:], first + half)
    return where(code < first + half - 0.5, lower, upper)
