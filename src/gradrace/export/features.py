"""Declares a table's columns as the graph's inputs, and turns them into features."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gradrace.base.arrays import Array
from gradrace.export.arithmetic import compute
from gradrace.export.dates import date_features
from gradrace.export.graph import Graph, Tensor
from gradrace.export.spellings import level_places
from gradrace.tables.columns.encoding import ColumnEncoding, first_features
from gradrace.tables.formats.raw import blank_numbers
from gradrace.tables.schema import Schema
from gradrace.tracing.functions import where
from gradrace.tracing.value import Value

# The one input of a model whose columns have no names.
_MATRIX = "features"


class Category(NamedTuple):
    """A column of categories, whose levels are looked up and never spread into features."""

    # The places of its levels among all features.
    places: Array
    # What stands in for those features where a level is unseen.
    fills: Array
    # Each row's level, as (rows,). The one after the last is an unseen level.
    levels: Tensor


class Features(NamedTuple):
    """A model's features inside the graph."""

    # All that are no levels, as (rows, features), and their places among all features.
    numbers: Tensor | None
    places: Array
    categories: Sequence[Category] = ()


def input_names(schema: Schema) -> list[str]:
    """Returns the names of the graph's inputs."""
    return [_MATRIX] if schema.numbered else [column.name for column in schema.columns]


def features_of(graph: Graph, schema: Schema) -> Features:
    """Declares an input for each column, and returns the features with their blanks filled."""
    if numbered := schema.numbered:
        matrix = graph.input(_MATRIX, float, int(numbered.width))
        used = matrix if numbered.places is None else graph.columns(matrix, numbered.places)
        return Features(used, np.arange(len(numbered)))
    plain, blocks, categories = [], [], []
    plain_places, date_places = list[int](), list[int]()
    for column, first in zip(schema.columns, first_features(schema.columns), strict=False):
        places = range(first, first + column.width)
        if column.kind == "category":
            levels = level_codes(graph, column, schema.missing)
            categories.append(Category(np.array(places), np.array(column.fills), levels))
        elif column.kind == "date":
            blocks += date_features(graph, column, schema.missing)
            date_places += places
        else:
            graph.input(column.name, float)
            plain.append(column)
            plain_places += places
    if plain:
        fills = np.array([column.fills[0] for column in plain], float)
        blocks.append(filled(graph, plain, schema.missing, fills))
    numbers = graph.side_by_side(blocks) if blocks else None
    return Features(numbers, np.array([*date_places, *plain_places], np.int64), categories)


def filled(
    graph: Graph, columns: Sequence[ColumnEncoding], missing: Sequence[str], fills: Array
) -> Tensor:
    """Returns declared inputs of numbers side by side, with `fills` in place of their blanks."""
    placeholders: list[Array | float] = [*blank_numbers(missing)]
    if any(column.zero_is_blank for column in columns):
        placeholders.append(np.array([0 if each.zero_is_blank else np.nan for each in columns]))
    cells = graph.side_by_side([column.name for column in columns])
    return compute(graph, _filled, cells, fills, *placeholders)


def _filled(cell: Value, fill: Value, *placeholders: Value) -> Value:
    is_blank = cell != cell
    for placeholder in placeholders:
        is_blank |= cell == placeholder
    return where(is_blank, fill, cell)


def level_codes(graph: Graph, column: ColumnEncoding, missing: Sequence[str]) -> Tensor:
    """Declares a column of categories, and returns each row's level as `Category` has it."""
    cells = graph.input(column.name, str)
    return graph.columns(graph.look_up(cells, *level_places(column, missing)), 0)
