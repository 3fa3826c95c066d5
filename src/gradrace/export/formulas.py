"""A fitted formula as ONNX, with its dates and its groups."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gradrace.base.errors import InputError
from gradrace.export.arithmetic import compute, translate
from gradrace.export.dates import date_features
from gradrace.export.features import filled, level_codes
from gradrace.export.graph import Graph, Tensor
from gradrace.models.curve import FittedCurve
from gradrace.notation.groups import SHARED, GroupedEquation
from gradrace.tables.columns.encoding import ColumnEncoding
from gradrace.tables.schema import Schema
from gradrace.tracing.functions import where
from gradrace.tracing.value import Value


def formula_values(graph: Graph, curve: FittedCurve, schema: Schema) -> Tensor:
    """Returns the formula's value for each row, with NaN where it has none."""
    equation, width = curve.equation, curve.equation.width
    cells = [_numbers(graph, column, schema.missing) for column in schema.columns[:width]]
    parameters: list[Any] = list(curve.values)
    needed = cells
    if isinstance(equation, GroupedEquation):
        codes = [level_codes(graph, column, schema.missing) for column in schema.columns[width:]]
        parameters = _of_each_row(graph, equation, curve, codes)
        equation, needed = (
            equation.base,
            [*cells, *(one for one in parameters if isinstance(one, str))],
        )
    inputs = {f"p{at}": value for at, value in enumerate(parameters)}
    inputs |= {f"x{at}": cell for at, cell in enumerate(cells)}
    (values,) = translate(graph, equation.model, inputs).values()
    return graph.columns(compute(graph, _where_defined, values, *needed), 0)


def _numbers(graph: Graph, column: ColumnEncoding, missing: Sequence[str]) -> Tensor:
    """Declares a column, and returns it as the formula counts it, with NaN for a blank."""
    if column.kind == "date":
        (part,) = date_features(graph, replace(column, fills=[np.nan]), missing)
        return compute(graph, column.since_origin, part)
    if column.kind != "number":
        raise InputError(
            "A formula can be exported to ONNX only if its columns hold numbers or dates, and "
            "{column:quoted} does not.",
            column=column.name,
        )
    graph.input(column.name, float)
    return filled(graph, [column], missing, np.array(np.nan))


def _of_each_row(
    graph: Graph, equation: GroupedEquation, curve: FittedCurve, codes: Sequence[Tensor]
) -> list[Any]:
    """Returns each of the base's parameters, which is NaN for a level that training lacked."""
    parameters = []
    for at, column in enumerate(equation.follows):
        values = curve.values[equation.families == at]
        table = np.append(values, np.nan)[:, None]
        parameters.append(
            values[0] if column == SHARED else graph.node("Gather", table, codes[column])
        )
    return parameters


def _where_defined(value: Value, *cells: Value) -> Value:
    is_defined = abs(value) < np.inf
    for cell in cells:
        is_defined &= cell == cell
    return where(is_defined, value, np.nan)
