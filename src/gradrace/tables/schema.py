"""What a model remembers of its training table, and new rows read in the same way."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from gradrace.base.arrays import Numbered
from gradrace.base.errors import InputError, did_you_mean
from gradrace.base.messages import Plural, say
from gradrace.base.wording import name_key
from gradrace.facts.fact import Fact
from gradrace.facts.reading import ScoredWithoutWeights
from gradrace.options import Options
from gradrace.rows.arrays import LARGEST_VALUE
from gradrace.rows.scaling import outer_limits
from gradrace.tables.columns.encoding import (
    ColumnEncoding,
    Floats,
    encode,
    first_features,
    read_known,
    refuse_other_order,
)
from gradrace.tables.columns.kinds import Field, as_categories, as_numbers, as_text
from gradrace.tables.columns.levels import POOLED_LEVEL
from gradrace.tables.columns.one_row import one_row
from gradrace.tables.columns.target import (
    read_target,
    row_weights,
    sums_of,
    target_values,
    usable_rows,
)
from gradrace.tables.formats.libsvm import TARGET, Libsvm, Lines
from gradrace.tables.formats.opening import open_table
from gradrace.tables.formats.pieces import in_groups
from gradrace.tables.formats.raw import RawColumn, read_columns
from gradrace.tables.formats.table import Columns, Table
from gradrace.tables.formats.totals import Sums
from gradrace.tables.hints import Hints, is_partitioned
from gradrace.tables.names import tidy_name
from gradrace.tables.surprises import Surprises


@dataclass(frozen=True)
class NewRows:
    """Rows to predict or to validate on, with each column read as it was in training."""

    fields: list[Field]
    # The columns to copy to the output, as they were typed.
    kept: dict[str, pl.Series]
    target: NDArray[Any] | None = None
    weights: Floats | None = None
    counts: Floats | None = None
    # Of a LIBSVM file, in place of `fields`.
    lines: Lines | None = None


@dataclass(frozen=True)
class Schema:
    """What a model remembers of its training table. Its fields are stored in model files."""

    target: str
    columns: list[ColumnEncoding] = field(default_factory=list)
    weight: str | None = None
    # Set where training had no header, so that columns go by position.
    width: int | None = None
    missing: list[str] = field(default_factory=list)
    decimal: str | None = None
    encoding: str | None = None
    # In place of `columns`, where training had a sparse matrix or a LIBSVM file.
    numbered: Numbered | None = None
    count: str | None = None

    @cached_property
    def features(self) -> Sequence[str]:
        return self.numbered or [name for column in self.columns for name in column.features]

    @property
    def counts_words(self) -> NDArray[np.bool_] | None:
        """Which features are terms of a text, or None if there is no text."""
        texts = [column.kind == "text" for column in self.columns]
        return np.repeat(texts, [column.width for column in self.columns]) if any(texts) else None

    def with_columns(self, columns: list[ColumnEncoding]) -> Schema:
        return replace(self, columns=columns)

    @cached_property
    def measured(self) -> dict[int, int]:
        """Maps each column of numbers or dates to the feature whose range `limits` bounds."""
        firsts = first_features(self.columns)
        return {
            at: firsts[at]
            for at, column in enumerate(self.columns)
            if column.kind == "number" or (column.kind == "date" and column.parts[0] == "days")
        }

    def with_limits(self, extremes: Floats) -> Schema:
        """Returns the schema with limits that lie a little beyond these `extremes`."""
        columns = list(self.columns)
        for at, limits in zip(self.measured, outer_limits(extremes).T.tolist(), strict=True):
            columns[at] = replace(columns[at], limits=limits)
        return self.with_columns(columns)

    def count_far(self, features: Any, surprises: Surprises) -> None:
        """Counts the rows that lie beyond the limits of training."""
        known, (low, high) = self._limits
        if not known:
            return
        values = features if len(known) == features.shape[1] else features[:, list(known.values())]
        values = values if isinstance(values, np.ndarray) else values.toarray()
        if (far := (values < low) | (values > high)).any():
            names = (self.columns[at].name for at in compress(known, far.any(axis=0)))
            surprises.far(int(far.any(axis=1).sum()), names)

    @cached_property
    def usual_bounds(self) -> Floats:
        """Each feature's lowest and highest value that is neither far out nor too large."""
        known, limits = self._limits
        width = len(self.numbered or ()) or sum(column.width for column in self.columns)
        bounds = np.repeat([[-LARGEST_VALUE], [LARGEST_VALUE]], width, axis=1)
        bounds[:, list(known.values())] = limits.clip(-LARGEST_VALUE, LARGEST_VALUE)
        return bounds

    @cached_property
    def _limits(self) -> tuple[dict[int, int], Floats]:
        """That part of `measured` which has limits, and the low and the high ones."""
        known = {at: place for at, place in self.measured.items() if self.columns[at].limits}
        return known, np.reshape([self.columns[at].limits for at in known], (-1, 2)).T

    def plain_features(self, frame: Any, surprises: Surprises | None) -> Floats | None:
        """Returns the features of a data frame that needs no reading, or else None.

        That is a frame of plain numbers, or one row as `one_row` takes it. The caller must still
        look for blanks and for values that are too large.
        """
        names, wanted = [tidy_name(str(name)) for name in list(frame.columns)], self._plain_names
        if is_partitioned(frame) or len(set(names)) < len(names) or self.width or self.missing:
            return None
        if self.columns and hasattr(frame, "to_numpy") and len(frame) == 1:
            row = frame.row(0) if isinstance(frame, pl.DataFrame) else frame.to_numpy()[0].tolist()
            return one_row(self.columns, dict(zip(names, row, strict=True)), surprises)
        if not wanted:
            return None
        if not (set(names) >= set(wanted) and _has_only_numbers(frame)):
            return None
        cells = frame.to_numpy()
        if cells.dtype.kind not in "fi" or not len(cells):
            return None
        if names != wanted:
            cells = cells.T[[names.index(name) for name in wanted]].T
        features = cells.astype(np.float64, copy=False)
        return None if _ends_in_total(features) else features

    @cached_property
    def _plain_names(self) -> list[str]:
        """The columns' names if all are plain numbers, and else nothing."""
        is_plain = all(column.kind == "number" and not column.form for column in self.columns)
        return [column.name for column in self.columns] if is_plain else []

    def encode(self, rows: NewRows, surprises: Surprises) -> Any:
        """Returns the rows' features, and counts what training did not have."""
        if rows.lines and self.numbered:
            return rows.lines.matrix(self.numbered, surprises)
        numeric = (column for column in rows.fields if column.kind != "category")
        surprises.blanks += sum(int(np.isnan(column.values).sum()) for column in numeric)
        return encode(self.columns, rows.fields, surprises)

    def __contains__(self, level: object) -> bool:
        """Returns whether some column has this category."""
        categories = (column for column in self.columns if column.kind == "category")
        places = ((column, column.levels.place(str(level))) for column in categories)
        return any(at >= 0 and column.parts[at] != POOLED_LEVEL for column, at in places)

    def read(
        self,
        source: Any,
        options: Options,
        notes: list[Fact],
        keep: Sequence[str | int] = (),
        classes: bool | None = None,
        memory: int = sys.maxsize,
        surprises: Surprises | None = None,
        weighted: bool | str | int = False,
    ) -> Iterator[NewRows]:
        """Yields new rows: all at once if they fit in `memory`, and else piece by piece.

        Given `classes`, the target and any weights are read too, and rows without them dropped.
        Otherwise `weighted` names a column of weights, or asks for training's if it is there.
        """
        hints = self._hints(options)
        with open_table(source, options, hints, notes) as table:
            if isinstance(table, Libsvm) or self.numbered:
                yield from self._read_libsvm(table, keep, classes is not None, memory)
                return
            reader = _NewRowReader(self, table, hints.missing, options.date_order, classes)
            yield from reader.rows(keep, weighted, memory, notes, surprises or Surprises())

    def _hints(self, options: Options) -> Hints:
        names = [*(column.name for column in self.columns), self.target]
        return Hints(
            names=frozenset(() if self.width else map(name_key, names)),
            decimal=self.decimal,
            encoding=self.encoding,
            headerless=bool(self.width),
            missing=[*self.missing, *(options.missing or ())],
            levels=self,
            lone_text=self.width == 2 and self.columns[0].kind == "text",
        )

    def _read_libsvm(
        self, file: Table | Libsvm, keep: Sequence[Any], labelled: bool, memory: int
    ) -> Iterator[NewRows]:
        if not isinstance(file, Libsvm):
            raise InputError("Training had sparse rows, so give a LIBSVM file or a sparse matrix.")
        if not self.numbered:
            raise InputError("The file is in LIBSVM form, but training had a table with columns.")
        if any(str(name).strip().lower() not in (TARGET, "1") for name in keep):
            raise InputError("Of a LIBSVM file, --keep can copy only {target}.", target=TARGET)
        for parts in in_groups(file.parts, memory):
            lines = Lines.joined(list(parts))
            labels = pl.Series(lines.labels, nan_to_null=True).cast(pl.String)
            kept = {TARGET: labels.str.strip_suffix(".0").fill_null("")} if keep else {}
            yield NewRows([], kept, lines.checked_labels() if labelled else None, lines=lines)


def _has_only_numbers(frame: Any) -> bool:
    if not (hasattr(frame, "dtypes") and hasattr(frame, "to_numpy")):
        return False
    kinds = {str(dtype).lower().rstrip("0123456789") for dtype in set(frame.dtypes)}
    return kinds <= {"float", "int"}


def _ends_in_total(features: Floats) -> bool:
    # A total sums up every column, so the first alone mostly settles it.
    if not Sums.of([features[:, 0]], "").is_summed[0]:
        return False
    return Sums.of(list(features.T), "").ends_in_total(has_target=False)


class _NewRowReader:
    """Finds training's columns in an open table, and reads them as they were read there."""

    def __init__(
        self,
        schema: Schema,
        table: Table,
        missing: Sequence[str],
        date_order: str | None,
        classes: bool | None,
    ) -> None:
        self._schema, self._table, self._columns = schema, table, Columns(table)
        self._missing, self._date_order, self._classes = missing, date_order, classes
        names = [column.name for column in schema.columns]
        weights = [] if classes is None else list(filter(None, [schema.weight, schema.count]))
        self._absent_weights = [name for name in weights if not self._has(name)]
        if classes is not None:
            names += [schema.target, *filter(self._has, weights)]
        positions = dict(zip(names, self._positions(names), strict=True))
        # By name, the positions of the columns of free text, and of all the others.
        self._texts = {
            column.name: positions[column.name] for column in schema.columns if column.buckets
        }
        self._others = {name: at for name, at in positions.items() if name not in self._texts}
        # The order of each column's dates, as the first piece showed it.
        self._orders: dict[str, str | None] = {}

    def rows(
        self,
        keep: Sequence[str | int],
        weighted: bool | str | int,
        memory: int,
        notes: list[Fact],
        surprises: Surprises,
    ) -> Iterator[NewRows]:
        """Yields the rows, as `Schema.read` describes."""
        table, names = self._table, self._columns.names
        if self._absent_weights:
            notes.append(ScoredWithoutWeights(columns=self._absent_weights))
        weight = self._weight_position(weighted)
        copied = list(dict.fromkeys(self._columns.position(column, "--keep") for column in keep))
        positions = list(self._others.values())
        if weight is not None and weight not in positions:
            positions.append(weight)
        blocks = table.parts(positions, [*copied, *self._texts.values()], self._labels())
        sums = None
        for parts in in_groups(blocks, memory):
            raw = read_columns(parts, table.origin, names, positions, self._missing)
            cells = dict(zip(self._others, raw.columns, strict=False))
            fields = self._fields(cells, raw.verbatim[len(copied) :], surprises)
            if positions:
                latest = sums_of(fields, table.origin.place(int(raw.columns[0].lines[-1])))
                sums = sums.joined(latest) if sums else latest
            if self._classes is not None:
                yield self._with_targets(fields, cells, notes)
                continue
            kept = dict(zip((names[at] for at in copied), raw.verbatim, strict=False))
            weights = None if weight is None else _weights(raw.columns[positions.index(weight)])
            yield NewRows(fields, kept, weights=weights)
        if sums:
            sums.refuse_total(has_target=False)
        surprises.empty_rows += table.empty_rows

    def _labels(self) -> list[int]:
        """Returns the positions of the columns whose numbers must keep their spelling."""
        names = [column.name for column in self._schema.columns if column.kind == "category"]
        if self._classes:
            names.append(self._schema.target)
        return [self._others[name] for name in names]

    def _fields(
        self, others: dict[str, RawColumn], texts: list[pl.Series], surprises: Surprises
    ) -> list[Field]:
        cells: dict[str, RawColumn | Field] = dict(others)
        for name, typed in zip(self._texts, texts, strict=True):
            cells[name] = as_text(name, typed, self._missing)
        fields = read_known(self._schema.columns, cells, self._date_order)
        for read, known in zip(fields, self._schema.columns, strict=True):
            refuse_other_order(read, self._orders.setdefault(read.name, read.calendar.order))
            if read.form and read.form != known.form:
                surprises.units[read.name] = read.form
        return fields

    def _with_targets(
        self, fields: list[Field], cells: dict[Any, RawColumn], notes: list[Fact]
    ) -> NewRows:
        """Returns the rows that have a target. `cells` holds it, and any weights and counts."""
        schema = self._schema
        column = cells[schema.target]
        target = as_categories(column) if self._classes else read_target(column, False, notes)
        weights, counts = row_weights(cells.get(schema.weight), cells.get(schema.count), target)
        usable = usable_rows(target, weights, notes)
        return NewRows(
            fields=[each.select(usable) for each in fields],
            kept={},
            target=target_values(target.select(usable)),
            weights=None if weights is None else weights[usable],
            counts=None if counts is None else counts[usable],
        )

    def _weight_position(self, weighted: bool | str | int) -> int | None:
        if not isinstance(weighted, bool):
            return self._columns.position(weighted, "--weight")
        name = self._schema.weight
        if weighted and name and self._has(name):
            return self._positions([name])[0]
        return None

    def _has(self, name: str) -> bool:
        """Returns whether the table has this column of training. One without a header must."""
        return bool(self._schema.width or self._columns.named(name))

    def _positions(self, names: list[str]) -> list[int]:
        """Returns where the table has these columns of training."""
        if self._schema.width:
            return self._positions_without_header(names, self._schema.width)
        has_header = bool(self._table.header)
        found = {name: self._columns.named(name) if has_header else [] for name in names}
        if absent := [name for name, places in found.items() if not places]:
            others = [name for name in self._columns.names if name not in names]
            cure = did_you_mean(absent[0], others) if has_header else None
            if not cure:
                cure = say("The file needs a header with the names from training.")
            raise InputError(
                Plural(
                    "names",
                    "Missing column: {names:quoted}. {cure}",
                    "Missing columns: {names:quoted}. {cure}",
                ),
                names=absent,
                cure=cure,
            )
        for name, places in found.items():
            if len(places) > 1:
                raise InputError("Several columns are named {name:quoted}. Keep one.", name=name)
        return [found[name][0] for name in names]

    def _positions_without_header(self, names: list[str], width: int) -> list[int]:
        """Returns the positions that the names stand for. The target's column may be left out."""
        target = self._schema.target
        if self._table.width == width:
            return [int(name) - 1 for name in names]
        if self._table.width == width - 1 and target not in names:
            return [int(name) - (2 if int(name) > int(target) else 1) for name in names]
        raise InputError(
            "The training file had no header, so columns go by position: this one needs {width} "
            "columns, or {fewer} without the target, not {found}.",
            width=width,
            fewer=width - 1,
            found=self._table.width,
        )


def _weights(column: RawColumn) -> Floats:
    """Returns the weights of new rows, with NaN where one is not known."""
    weights = as_numbers(column).values
    if (wrong := weights < 0).any():
        raise InputError(
            "{place}: a weight cannot be below 0.", place=column.place(int(wrong.argmax()))
        )
    return weights
