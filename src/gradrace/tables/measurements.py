"""The columns that a formula names, read as numbers. `elapsed` makes numbers of dates."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from gradrace.base.arrays import Array
from gradrace.base.errors import InputError
from gradrace.facts.fact import Fact
from gradrace.facts.reading import DroppedWithBlanks
from gradrace.notation.equation import Equation, left_name, parse_equation
from gradrace.notation.groups import with_levels
from gradrace.options import Options
from gradrace.tables import elapsed, groups
from gradrace.tables.columns.dates import compact_dates
from gradrace.tables.columns.kinds import Field, as_numbers, find_kind
from gradrace.tables.columns.target import row_weights, sums_of, usable_rows
from gradrace.tables.formats.libsvm import Libsvm
from gradrace.tables.formats.opening import open_table
from gradrace.tables.formats.pieces import read_ahead
from gradrace.tables.formats.raw import RawColumn, read_columns
from gradrace.tables.formats.table import Columns
from gradrace.tables.hints import Hints
from gradrace.tables.schema import Schema
from gradrace.tables.unused import read_unused
from gradrace.tables.weighting import Weighting, refuse_error_as_weight, weighting_of

# So many rows show whether a column of numbers may hold dates such as 20240305.
_FIRST_ROWS = 50


@dataclass(frozen=True)
class Measurements:
    """The rows that a formula is fitted to."""

    equation: Equation
    # Its shape is (the equation's columns, rows).
    columns: Array
    targets: Array
    weights: Array | None
    schema: Schema
    # Says where a row is, by its place among these.
    place: Callable[[int], str]
    # Of arrays, the names of all columns.
    array_columns: Sequence[str] = ()
    # How many observations each row stands for. They are a factor of `weights` already.
    counts: Array | None = None
    # The formula behind `weights`, if they were not given as they are.
    weighting: Weighting | None = None
    # The column of --by, which is no column of the equation.
    by: Field | None = None
    # Reads the table's other columns, on these rows.
    unused: Callable[[], list[Field]] = list

    def picked(self, places: Array) -> Measurements:
        """Returns the rows at these places."""
        return replace(
            self,
            columns=self.columns[:, places],
            targets=self.targets[places],
            weights=None if self.weights is None else self.weights[places],
            place=_Places(self.place, places),
            counts=None if self.counts is None else self.counts[places],
            by=self.by and self.by.select(places),
            unused=lambda: [field.select(places) for field in self.unused()],
        )

    def schema_with_limits(self) -> Schema:
        """Returns how new rows are read, with the range of each column in these."""
        extremes = np.array([self.columns.min(axis=1), self.columns.max(axis=1)])
        return self.schema.with_limits(extremes[:, list(self.schema.measured)])

    @property
    def lines(self) -> Array:
        """A number for each row that is the same whichever formula it was read for."""
        return self.place.lines if isinstance(self.place, _Places) else np.arange(len(self.targets))


def read_measurements(
    source: Any, options: Options, declared: Collection[str], notes: list[Fact], memory: int
) -> Measurements:
    """Reads the columns that the formula names.

    Rows with a blank are dropped, since a filled one would lie off the curve.
    """
    text, missing = str(options.formula), options.missing or ()
    named = options.named_columns()
    hints = Hints(
        left_name(text) or (str(options.target) if options.target else None), missing=missing
    )
    with open_table(source, options, hints, notes) as table:
        if isinstance(table, Libsvm):
            raise InputError("--formula needs named columns, which a LIBSVM file lacks.")
        columns = Columns(table)
        parse = partial(_equation, columns, options.target, declared, table.header is not None)
        equation = parse(undated := elapsed.without_dates(text, columns.names))
        positions = [columns.position(name, "--formula") for name in equation.columns]
        positions.append(columns.position(equation.target, "--formula"))
        weighting = weighting_of(options, columns.names, columns.named)
        weight = None if weighting else columns.optional_position(named["weight"], "--weight")
        if weight is not None:
            refuse_error_as_weight(columns.names[weight], equation.target)
        weighing = list(map(columns.names.index, weighting.columns)) if weighting else []
        count = columns.optional_position(named["count"], "--count")
        grouping = _grouping_positions(equation, columns, options.by)
        used = [*positions, weight, count, *weighing, *grouping]
        wanted = [at for at in dict.fromkeys(used) if at is not None]
        others = [at for at in range(len(columns.names)) if at not in wanted]
        parts, fitting = read_ahead(table.parts(wanted, [], grouping), memory)
        if not fitting:
            raise InputError("the formula's columns do not fit in memory. Give a higher --memory.")
        raw = read_columns(parts, table.origin, columns.names, wanted, missing)
    cells = dict[int | None, RawColumn](zip(wanted, raw.columns, strict=True))
    origin = table.origin
    fields = [_numbers_or_dates(cells[at], options.date_order) for at in positions[:-1]]
    target = _numbers(cells[positions[-1]], options.date_order)
    lines = cells[positions[-1]].lines
    sums_of([target, *fields], origin.place(int(lines[-1]))).refuse_total()
    weights, counts = row_weights(cells.get(weight), cells.get(count), target)
    if weighting:
        given, place = [cells[at] for at in weighing], _Places(origin.place, lines)
        weights = _weights_by(weighting, given, [target, *fields], place)
        weights = weights if counts is None else weights * counts
    levelled = [groups.as_levels(cells[at]) for at in grouping]
    usable = _complete([*fields, *levelled], usable_rows(target, weights, notes), notes)
    if not usable.all():
        fields = [field.select(usable) for field in fields]
        levelled = [field.select(usable) for field in levelled]
    # Under --by, a level without rows gets a verdict of its own.
    by = None if options.by is None else levelled[0]
    levelled = levelled if by else list(map(groups.without_empty_levels, levelled))
    encodings = elapsed.encodings_of(fields)
    notes += elapsed.notes_on(encodings)
    if undated != text:
        dated = next((each for each in encodings if each.parts == ["days"]), None)
        equation = parse(elapsed.with_dates_as_days(text, columns.names, dated) if dated else text)
    weight_column = None if weight is None else columns.names[weight]
    if weighting:
        weight_column = weighting.lone_column_besides([*equation.columns, equation.target])
    schema = Schema(
        target.name,
        [*encodings, *map(groups.encoding_of, levelled)],
        weight=weight_column,
        width=None if table.header else table.width,
        missing=list(missing),
        decimal=origin.numbers.decimal,
        encoding=table.encoding,
    )
    kept, lines = slice(None) if usable.all() else usable, lines[usable]
    fields = [each.elapsed(field) for each, field in zip(encodings, fields, strict=True)]
    return Measurements(
        with_levels(equation, {field.name: field.levels for field in levelled}),
        np.array([field.values for field in (fields if by else [*fields, *levelled])]),
        target.values[kept],
        None if weights is None else weights[kept],
        schema,
        _Places(origin.place, lines),
        counts=None if counts is None else counts[kept],
        weighting=weighting,
        by=by,
        unused=partial(read_unused, source, options, hints, others, lines),
    )


def _grouping_positions(equation: Equation, columns: Columns, by: str | int | None) -> list[int]:
    """Returns the positions of the columns that group the rows, in the formula or by --by."""
    if by is None:
        return [columns.position(name, "--formula") for name in equation.grouping_columns]
    if equation.subscripts:
        raise InputError(
            "--by gives each level its own value of every parameter, so it cannot go with "
            "{parameter}. To share some parameters, leave --by out and write the others like that.",
            parameter=next(iter(equation.subscripts)),
        )
    if columns.names[position := columns.position(by, "--by")] == equation.target:
        raise InputError(
            "{target} is the target, and cannot group the rows.", target=equation.target
        )
    return [position]


def _weights_by(
    weighting: Weighting, cells: Sequence[RawColumn], fields: Sequence[Field], place: _Places
) -> Array:
    """Returns each row's weight from the formula's `cells`. A row with a blank field needs none."""
    is_complete = ~np.any([np.isnan(field.values) for field in fields], axis=0)
    values = [_numbers(column, None).values for column in cells]
    columns = dict(zip(weighting.columns, values, strict=True))
    return np.nan_to_num(weighting.checked_weights(columns, is_complete, place), nan=1.0)


@dataclass(frozen=True)
class _Places:
    """Says where a row is, given its place among the rows that were kept."""

    of_line: Callable[[int], str]
    lines: Array

    def __call__(self, row: int) -> str:
        return self.of_line(int(self.lines[row]))


def _equation(
    columns: Columns, target: Any, declared: Collection[str], has_header: bool, text: str
) -> Equation:
    """Parses the formula, whose left side must agree with any --target."""
    named = None if target is None else columns.names[columns.position(target, "--target")]
    try:
        equation = parse_equation(text, columns.names, named, declared)
    except InputError:
        if has_header or '"' in text:
            raise
        raise InputError(
            "the file has no header, so name its columns by their positions in quotes, as in "
            """--formula '"2" = a*"1" + b', or set --header."""
        ) from None
    if named not in (None, equation.target):
        raise InputError(
            "--target names {named}, but the formula's left side {left}.",
            named=named,
            left=equation.target,
        )
    return equation


def _numbers_or_dates(column: RawColumn, date_order: str | None) -> Field:
    """Returns a column of the formula's right side, and refuses text."""
    has_words = len(column.among_numbers().words) > 0
    if has_words or np.isfinite(compact_dates(column.numbers[:_FIRST_ROWS])).any():
        # On a named zone's clock, an hour would go missing when summer time begins.
        unzoned = replace(column, type=replace(column.type, zone=None))
        if (field := find_kind(unzoned, date_order)).kind != "category":
            return field
    return _numbers(column, date_order)


def _numbers(column: RawColumn, date_order: str | None) -> Field:
    """Returns the column as numbers, and refuses dates and text."""
    if column.is_empty:
        raise InputError("Column {column:quoted} has no values.", column=column.name)
    if not len(column.among_numbers().words) and not column.type.duration:
        # Codes such as 007 are quantities here, since the formula computes with them.
        return as_numbers(column)
    if (field := find_kind(column, date_order)).kind == "number":
        return field
    if field.kind == "date":
        raise InputError(
            "Column {column:quoted} holds dates, which can stand only on a formula's right side.",
            column=column.name,
        )
    first = column.among_numbers()
    raise InputError(
        "{place}: {word:quoted} is text, and a formula needs numbers.",
        place=column.place(int(first.word_rows[0])),
        word=first.words[0],
    )


def _complete(fields: Sequence[Field], usable: Array, notes: list[Fact]) -> Array:
    """Returns which of the usable rows have no blank."""
    blanks = {field.name: np.isnan(field.values) & usable for field in fields}
    names = [name for name, blank in blanks.items() if blank.any()]
    if not names:
        return usable
    dropped = np.any(list(blanks.values()), axis=0)
    complete: Array = usable & ~dropped
    if not complete.any():
        raise InputError("Every row has a blank in {columns:quoted}.", columns=names)
    notes.append(DroppedWithBlanks(rows=int(dropped.sum()), columns=names))
    return complete
