"""Compares each level of a category with the column's reference level."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from gradrace.base.arrays import Array
from gradrace.base.errors import InputError, suggest
from gradrace.base.wording import name_key
from gradrace.fitting.errors import Errors
from gradrace.options import Options
from gradrace.solvers.newton import MOST_MATRIX_SIZE
from gradrace.tables.columns.encoding import first_features
from gradrace.tables.columns.levels import BLANK_LEVEL, POOLED_LEVEL

if TYPE_CHECKING:
    from gradrace.tables.columns.encoding import ColumnEncoding


class Contrasts(NamedTuple):
    """The differences in score between levels and their references.

    Values and errors have a column for each level. They have one row, or under softmax a row for
    each class but the first, against which that class is measured.
    """

    features: list[str]
    against: list[str]
    values: Array
    # NaN where there is none.
    errors: Array


def named_references(options: Options, columns: Sequence[ColumnEncoding]) -> dict[str, int]:
    """Returns the place of each level that --reference names, by the name of its column."""
    if not options.reference:
        return {}
    if options.hidden or options.wants_best:
        raise InputError(
            "--reference compares the coefficients of a linear model, and networks have none. "
            "Leave out either it or {flag}.",
            flag="--hidden" if options.hidden else "--model best",
        )
    references = {}
    for name, level in options.reference.items():
        column = _category(str(name), columns)
        if column.name in references:
            raise InputError("--reference names column {name:quoted} twice.", name=column.name)
        references[column.name] = _level(level, column)
    return references


def _category(name: str, columns: Sequence[ColumnEncoding]) -> ColumnEncoding:
    """Returns the column of categories that has this name."""
    if not columns:
        raise InputError(
            "--reference needs a column of categories, and these rows hold only numbers. Give a "
            "file or a data frame that has such a column."
        )
    categories = [column.name for column in columns if column.kind == "category"]
    at = _place_of(name, [column.name for column in columns])
    if at is None and categories:
        raise InputError(
            "--reference names {name:quoted}, which is not among the model's columns. {hint}",
            name=name,
            hint=suggest(name, categories),
        )
    if at is None:
        raise InputError(
            "--reference names {name:quoted}, but the model has no column of categories.", name=name
        )
    if columns[at].kind != "category":
        raise InputError(
            "--reference names {name:quoted}, which is not read as categories. To read it so, add "
            "--categorical {name:shell}",
            name=columns[at].name,
        )
    return columns[at]


def _level(level: Any, column: ColumnEncoding) -> int:
    """Returns the place of a level, which may be spelled in any way that a cell may be."""
    spelling = str(level).strip() or BLANK_LEVEL
    known = column.levels.place(spelling)
    # A cell with an unknown level would join the pooled one, but here it is a mistake.
    if known >= 0 and column.parts[known] != POOLED_LEVEL:
        return known
    if (at := _place_of(spelling, column.parts)) is not None:
        return at
    raise InputError(
        "--reference names {level:quoted}, which is not a level of {column:quoted}. {hint}",
        level=spelling,
        column=column.name,
        hint=suggest(spelling, column.parts),
    )


def _place_of(name: str, names: Sequence[str]) -> int | None:
    """Returns the place of this name, or of the only one that is like it."""
    if name in names:
        return names.index(name)
    alike = [at for at, other in enumerate(names) if name_key(other) == name_key(name)]
    return alike[0] if len(alike) == 1 else None


def contrasts_of(
    slopes: Array,
    errors: Errors | None,
    columns: Sequence[ColumnEncoding],
    references: Mapping[str, int],
) -> Contrasts:
    """Returns every level's contrast. Where no reference is named, it is the commonest level.

    A column that is too large ever to have errors is left out, unless its reference is named.
    """
    features, against, places, bases = list[str](), list[str](), list[int](), list[int]()
    firsts = first_features(columns)
    for column, first in zip(columns, firsts, strict=False):
        is_wanted = column.name in references or column.width * len(slopes) <= MOST_MATRIX_SIZE
        if column.kind != "category" or not is_wanted:
            continue
        # The fills of a category grow with its levels' weights.
        reference = references.get(column.name, int(np.argmax(column.fills)))
        for at, feature in enumerate(column.features):
            if at != reference:
                features.append(feature)
                against.append(column.parts[reference])
                places.append(first + at)
                bases.append(first + reference)
    outputs = np.eye(len(slopes))
    mixes = outputs[1:] - outputs[0] if len(outputs) > 1 else outputs
    values = mixes @ (slopes[:, places] - slopes[:, bases])
    if not (errors and places):
        return Contrasts(features, against, values, np.full(values.shape, np.nan))
    return Contrasts(features, against, values, errors.of_differences(places, bases, mixes))
