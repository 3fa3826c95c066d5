"""A table as training data: typed columns, a target and row weights."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradrace.base.arrays import Numbered
from gradrace.base.memory import memory_budget
from gradrace.facts.fact import Fact
from gradrace.options import Options
from gradrace.tables.columns.encoding import ColumnEncoding, Floats, encode
from gradrace.tables.columns.kinds import Field
from gradrace.tables.columns.notes import notes_on_features
from gradrace.tables.columns.tally import Tally
from gradrace.tables.columns.target import sums_of, target_values, usable_rows
from gradrace.tables.formats.cells import Indices
from gradrace.tables.formats.libsvm import TARGET, Libsvm, Lines, columns_for
from gradrace.tables.formats.opening import open_table
from gradrace.tables.formats.pieces import SpilledPieces, read_ahead
from gradrace.tables.formats.table import Part, line_place
from gradrace.tables.hints import Hints
from gradrace.tables.schema import Schema
from gradrace.tables.selection import Roles, Selection, refuse_for_libsvm
from gradrace.tables.stream import Stream, libsvm_stream, table_stream

_CELLS_AT_ONCE = 2**17


@dataclass(frozen=True)
class Dataset:
    """Training data that fits in memory."""

    fields: list[Field]
    # Numbers or class names.
    target: NDArray[Any]
    weights: Floats | None
    # It has no encodings yet, since they depend on which rows are for training.
    schema: Schema
    # The features themselves, where they need no encoding.
    plain: Any
    # The target was named in --categorical, or has such a type.
    declares_classes: bool
    lines: Indices
    # Says where the row of a line is.
    place: Callable[[int], str] = line_place
    boolean: bool = False
    # Each row's group or time, and the direction in which the rows run through time.
    keys: Floats | None = None
    order: int = 0
    penalty_is_chosen: bool = False
    # How many observations each row stands for. They are a factor of `weights` already.
    counts: Floats | None = None

    def encoded(self, rows: NDArray[np.bool_] | None = None) -> tuple[Any, Schema]:
        """Returns the features of all rows and their schema, learnt from the given rows."""
        chosen = slice(None) if rows is None else rows
        if self.plain is None:
            learnt = [Tally.of(field, chosen, self.weights).encoding() for field in self.fields]
            if self.penalty_is_chosen:
                learnt = [column.evened(len(self.target[chosen])) for column in learnt]
            return encode(learnt, self.fields), self.schema.with_columns(learnt)
        means = self._means(rows) if self.fields else []
        pairs = zip(self.fields, means, strict=True)
        learnt = [replace(ColumnEncoding.like(field), fills=[mean]) for field, mean in pairs]
        return self.plain, self.schema.with_columns(learnt)

    def picked(self, places: NDArray[Any], shares: Floats) -> "Dataset":
        """Returns the rows at `places`, each with that share of its weight and its count."""
        return replace(
            self,
            fields=[field.select(places) for field in self.fields],
            target=self.target[places],
            weights=None if self.weights is None else self.weights[places] * shares,
            counts=None if self.counts is None else self.counts[places] * shares,
            plain=None if self.plain is None else self.plain[places],
            lines=self.lines[places],
            keys=None if self.keys is None else self.keys[places],
        )

    @np.errstate(all="ignore")
    def _means(self, rows: NDArray[np.bool_] | None) -> list[float]:
        """Returns all columns' means over the given rows, which it finds in one pass."""
        weights = np.ones(len(self.plain)) if self.weights is None else self.weights
        weights = weights if rows is None else weights * rows
        step = _CELLS_AT_ONCE // len(self.fields) + 1
        origin = self.plain[weights.argmax()]
        parts = (slice(first, first + step) for first in range(0, len(weights), step))
        total = sum(weights[part] @ (self.plain[part] - origin) for part in parts)
        return list(map(float, origin + total / weights.sum()))


def read_dataset(
    source: Any, roles: Roles, options: Options, notes: list[Fact], memory: int | None = None
) -> Dataset | Stream:
    """Reads training data, as a stream if it would not fit in `memory`.

    Whatever is guessed or dropped is added to `notes`.
    """
    hints = Hints(
        None if roles.target is None else str(roles.target), missing=options.missing or ()
    )
    memory = memory or memory_budget(None)
    with open_table(source, options, hints, notes) as table:
        if isinstance(table, Libsvm):
            refuse_for_libsvm(roles, options)
            lines, fitting = read_ahead(table.parts, memory)
            if fitting:
                return _libsvm_dataset(list(lines))
            return libsvm_stream(SpilledPieces(lines, memory))
        selection = Selection(table, roles, options)
        parts, fitting = read_ahead(selection.parts(table), memory)
        if fitting:
            return _table_dataset(selection, parts, notes)
        return table_stream(selection, SpilledPieces(parts, memory), notes)


def _table_dataset(selection: Selection, parts: Iterable[Part], notes: list[Fact]) -> Dataset:
    """Reads all rows, and leaves out the rows and the columns that training cannot use."""
    typed = selection.typed(parts, notes)
    fields, raw, weights = typed.fields, typed.raw, typed.weights
    end = selection.origin.place(int(typed.lines[-1]))
    # The target alone is quicker to sum, and mostly settles it.
    if sums_of([typed.target], end).ends_in_total():
        sums_of([typed.target, *fields], end).refuse_total()
    usable = usable_rows(typed.target, weights, notes)
    if not usable.all():
        fields = [field.select(usable) for field in fields]
    fields = selection.without_identifiers(fields, Field.level_counts, notes)
    notes += notes_on_features(fields, [int(np.isnan(field.values).sum()) for field in fields])
    # If every feature is a column of numbers just as it was read, the matrix needs no copy.
    plain, pairs = raw.matrix[:, : len(fields)], zip(fields, raw.columns, strict=False)
    as_read = not selection.texts and all(field.values is read.numbers for field, read in pairs)
    return Dataset(
        fields=fields,
        target=target_values(typed.target.select(usable)),
        weights=None if weights is None else weights[usable],
        schema=selection.schema(typed.target.name),
        plain=plain if as_read and not np.isnan(plain).any() else None,
        declares_classes=typed.declares_classes,
        lines=typed.lines[usable],
        place=selection.origin.place,
        boolean=typed.boolean,
        keys=typed.split_keys.values[usable] if typed.split_keys else None,
        order=typed.order,
        penalty_is_chosen=selection.roles.penalty_is_chosen,
        counts=None if typed.counts is None else typed.counts[usable],
    )


def _libsvm_dataset(parts: list[Lines]) -> Dataset:
    lines = Lines.joined(parts)
    parts.clear()
    columns = columns_for(lines.indices.min(), lines.indices.max(), None)
    matrix = lines.matrix(columns)
    columns = Numbered.of(matrix, columns.base)
    schema = Schema(TARGET, numbered=columns)
    labels = lines.checked_labels()
    return Dataset([], labels, None, schema, columns.narrowed(matrix), False, lines.numbers)
