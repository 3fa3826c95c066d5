"""Parses `y = a*exp(-b*x)` against a table's columns. `names` says which name is what."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from gradrace.base.arrays import Array
from gradrace.base.errors import InputError, suggest
from gradrace.base.messages import Plural, translatable
from gradrace.notation.names import (
    PLAIN_NAME,
    QUOTED,
    NameReader,
    refuse_differential,
    spelled,
    with_stand_ins,
    without_subscripts,
)
from gradrace.notation.parser import Parser, natural
from gradrace.notation.tokens import (
    cut,
    tokens_of,
)
from gradrace.tracing.program import Program
from gradrace.tracing.value import Value, variable

_SECOND_EQUALS = translatable("There can be only one. In a condition, write ==.")
# This matches the sign between the two sides, and no comparison such as <=.
_EQUALS = re.compile(r":=|(?<![<>=!])=(?!=)|~")


@dataclass(frozen=True)
class Equation:
    """A parsed model. Its programs take the parameters as p0, p1, ... and the columns as x0, ..."""

    # How each side was understood. With the names, they can be parsed again.
    left: str
    right: str
    target: str
    columns: tuple[str, ...]
    parameters: tuple[str, ...]
    # The left side takes the target as x0.
    response: Program
    model: Program
    # The column of each parameter that is written as A[run]. `with_levels` gives it its values.
    subscripts: dict[str, str] = field(default_factory=dict, hash=False)

    @property
    def width(self) -> int:
        """The number of columns that the formula computes with."""
        return len(self.columns)

    @property
    def grouping_columns(self) -> list[str]:
        return list(dict.fromkeys(self.subscripts.values()))

    @property
    def text(self) -> str:
        return f"{self.left} = {self.right}"

    @property
    def transforms_target(self) -> bool:
        """Whether the left side is a function of the target, and not the target itself."""
        return len(self.response.instructions) > 1

    def left_values(self, targets: Array) -> Array:
        """Returns the left side's value for each target, such as its logarithm."""
        values: Array = self.response.run_numpy({"x0": targets})["0"]
        return values


def left_name(text: str) -> str | None:
    """Returns the name before the =, if that is all there is. It helps to find a file's header."""
    left, equals, _ = text.replace("＝", "=").partition("=")
    left = left.strip()
    if QUOTED.fullmatch(left):
        return left[1:-1]
    return left if equals and PLAIN_NAME.fullmatch(left) else None


def parse_equation(
    text: str, columns: Sequence[str], target: str | None, declared: Collection[str] = ()
) -> Equation:
    """Parses a model of one column in terms of others.

    `target` serves for a formula without a left side. The `declared` names are parameters,
    however like a column's name they are.
    """
    refuse_differential(text, columns, declared)
    source, quoted = with_stand_ins(text)
    equals = _EQUALS.search(source.text)
    if not (equals or target):
        raise InputError('the formula needs a left side, which is the target: "y = a*x + b".')
    left_end, right_start = equals.span() if equals else (0, 0)
    right, subscripts = without_subscripts(
        cut(source, right_start, len(source.text), _SECOND_EQUALS)
    )
    left = cut(source, 0, left_end, _SECOND_EQUALS)
    names = NameReader(source, columns, quoted, declared, right, left, subscripts)
    if target and not equals:
        shown, response = spelled(target), Program.record({"0": variable("x0")})
    else:
        parser = Parser(source, tokens_of(left, names.read, left_end))
        target, shown, response = _left_side(parser, names.columns, columns)

    parser = Parser(source, tokens_of(right, names.read, len(source.text)))
    whole = parser.whole()
    inputs = {name: names.columns[name] for name in parser.variables if name in names.columns}
    parameters = [name for name in parser.variables if name not in inputs]
    _check_right_side(inputs, parameters, target, columns)
    _check_subscripts(parameters, names.grouped, target)
    # b1, b2, ... keep their numbers' order, and other names that in which they were written.
    if len({re.sub(r"_?\d+$", "", name) for name in parameters}) == 1:
        parameters.sort(key=natural)
    places = {name: f"x{at}" for at, name in enumerate(inputs)}
    places |= {name: f"p{at}" for at, name in enumerate(parameters)}
    model = _renamed(whole.value, places)
    used = tuple(inputs.values()), tuple(parameters)
    return Equation(shown, whole.text, target, *used, response, model, names.grouped)


def _check_subscripts(parameters: list[str], grouped: dict[str, str], target: str) -> None:
    """Refuses a parameter that is written in two ways, or that follows the target."""
    if target in grouped.values():
        raise InputError("{target} is the target, and cannot group the rows.", target=target)
    spellings = dict[str, str]()
    for name in parameters:
        if (other := spellings.setdefault(name.partition("[")[0], name)) != name:
            raise InputError(
                "the formula has both {first} and {second}. Write them alike, or rename one.",
                first=other,
                second=name,
            )


def _left_side(
    parser: Parser, named: dict[str, str], columns: Sequence[str]
) -> tuple[str, str, Program]:
    """Returns the target, the left side's text, and its program. `named` holds its columns."""
    side = parser.whole()
    used = list(parser.variables)
    if used and named.keys().isdisjoint(used):
        raise InputError(
            "the left side must be one column, or a function of one. {name} is no column. {cure}",
            name=used[0],
            cure=suggest(used[0], columns),
        )
    if len(used) != 1:
        raise InputError(
            "the left side must be one column, or a function of one without parameters. An "
            "implicit equation is not supported, so solve it for one column."
        )
    return named[used[0]], side.text, _renamed(side.value, {used[0]: "x0"})


def _check_right_side(
    inputs: dict[str, str], parameters: list[str], target: str, columns: Sequence[str]
) -> None:
    """Refuses a right side that has the target, or lacks a parameter or a column."""
    if target in inputs.values():
        raise InputError(
            "{target} is the target, and cannot stand on the right side too. An implicit equation "
            "is not supported, so solve it for {target} or for another column.",
            target=spelled(target),
        )
    if not (parameters or inputs):
        raise InputError(
            'the formula has no parameter to fit: it is a number. Add one, as in "y = a*x + b".'
        )
    if not parameters:
        raise InputError(
            Plural(
                "names",
                "the formula has no parameter to fit: {names:and} is a column. "
                'Add one, as in "y = a*x + b".',
                "the formula has no parameter to fit: {names:and} are columns. "
                'Add one, as in "y = a*x + b".',
            ),
            names=list(inputs),
        )
    if not inputs:
        raise InputError(
            "the right side names no column, so {parameters:list} would all be parameters. "
            "The columns are: {columns:list}",
            parameters=parameters,
            columns=[spelled(name) for name in columns if name != target],
        )


def with_column_as(equation: Equation, column: str, text: str) -> str:
    """Returns the equation with this text wherever its right side names the column."""
    names = re.compile(rf"{QUOTED.pattern}|[\w.]+")
    right = names.sub(lambda name: text if name[0] == spelled(column) else name[0], equation.right)
    return f"{equation.left} = {right}"


def _renamed(value: Value, names: dict[str, str]) -> Program:
    inputs = {old: variable(new) for old, new in names.items()}
    return Program.record(Program.record({"0": value}).applied(inputs))
