"""What a model remembers of its training table, and new rows read in the same way."""

from __future__ import annotations

import math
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
from gradrace.base.errors import InputError, suggest
from gradrace.base.wording import name_key, quoted, quoted_list
from gradrace.facts.fact import Note
from gradrace.options import Options
from gradrace.rows.arrays import LARGEST_VALUE
from gradrace.tables.columns.encoding import (
    ColumnEncoding,
    Floats,
    encode,
    read_known,
    refuse_other_order,
)
from gradrace.tables.columns.kinds import Field, as_categories, as_numbers, as_text
from gradrace.tables.columns.levels import POOLED_LEVEL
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
from gradrace.tables.surprises import Surprises


@dataclass(frozen=True)
class NewRows:
    fields: list[Field]
    kept: dict[str, pl.Series]
    target: NDArray[Any] | None = None
    weights: Floats | None = None
    counts: Floats | None = None
    # Of a LIBSVM file, in place of `fields`.
    lines: Lines | None = None


@dataclass(frozen=True)
class Schema:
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
        texts = [column.kind == "text" for column in self.columns]
        return np.repeat(texts, [column.width for column in self.columns]) if any(texts) else None

    def with_columns(self, columns: list[ColumnEncoding]) -> Schema:
        return replace(self, columns=columns)

    @cached_property
    def measured(self) -> dict[int, int]:
        """The columns of numbers or dates, each with the place of its feature that can run far."""
        firsts = np.cumsum([0, *(column.width for column in self.columns)]).tolist()
        return {
            at: firsts[at]
            for at, column in enumerate(self.columns)
            if column.kind == "number" or (column.kind == "date" and column.parts[0] == "days")
        }

    def with_limits(self, extremes: Floats) -> Schema:
        """Sets limits half the range beyond each end. Rounded, they give away no row's value."""
        columns = list(self.columns)
        for at, (low, high) in zip(self.measured, extremes.T.tolist(), strict=True):
            reach = (high - low) / 2 or abs(low) / 2 or 1.0
            step = 10.0 ** math.floor(math.log10(reach) - 1)
            ends = math.floor((low - reach) / step), math.ceil((high + reach) / step)
            columns[at] = replace(columns[at], limits=[end * step for end in ends])
        return self.with_columns(columns)

    def count_far(self, features: Any, surprises: Surprises) -> None:
        known = {at: place for at, place in self.measured.items() if self.columns[at].limits}
        if not known:
            return
        values = features if len(known) == features.shape[1] else features[:, list(known.values())]
        values = values if isinstance(values, np.ndarray) else values.toarray()
        low, high = np.array([self.columns[at].limits for at in known]).T
        if (
            values.flags.f_contiguous
            and (values.min(0) >= low).all()
            and (values.max(0) <= high).all()
        ):
            return
        if (far := (values < low) | (values > high)).any():
            names = (self.columns[at].name for at in compress(known, far.any(axis=0)))
            surprises.far(int(far.any(axis=1).sum()), names)

    def plain_features(self, frame: Any) -> Floats | None:
        """The features of a data frame that holds nothing but numbers, and so needs no reading."""
        names = list(frame.columns)
        if not self._plain_names or is_partitioned(frame) or len(set(names)) < len(names):
            return None
        kinds = {
            str(dtype).lower().rstrip("0123456789") for dtype in set(getattr(frame, "dtypes", [""]))
        }
        if not (
            set(names) >= set(self._plain_names)
            and kinds <= {"float", "int"}
            and hasattr(frame, "to_numpy")
        ):
            return None
        cells = frame.to_numpy()
        if cells.dtype.kind not in "fi" or not len(cells):
            return None
        if names != self._plain_names:
            cells = cells.T[[names.index(name) for name in self._plain_names]].T
        sums = (
            Sums.of(list((cells := cells.astype(np.float64, copy=False)).T), "")
            if cells[1:].size
            else None
        )
        # A sum shows any blank, and any value that is too large.
        sizes = np.abs(cells[-1]) + (np.abs(sums.above) if sums else 0)
        is_sound = (sizes < LARGEST_VALUE).all() and not (sums and sums.ends_in_total(False))
        return cells if is_sound else None

    @cached_property
    def _plain_names(self) -> list[str]:
        is_plain = all(column.kind == "number" and not column.form for column in self.columns)
        return [column.name for column in self.columns] * (
            is_plain and not (self.width or self.missing)
        )

    def encode(self, rows: NewRows, surprises: Surprises) -> Any:
        if rows.lines and self.numbered:
            return rows.lines.matrix(self.numbered, surprises)
        numeric = (column for column in rows.fields if column.kind != "category")
        surprises.blanks += sum(int(np.isnan(column.values).sum()) for column in numeric)
        return encode(self.columns, rows.fields, surprises)

    def __contains__(self, level: object) -> bool:
        """Whether some column has this category."""
        categories = (column for column in self.columns if column.kind == "category")
        places = ((column, column.levels.place(str(level))) for column in categories)
        return any(at >= 0 and column.parts[at] != POOLED_LEVEL for column, at in places)

    def read(
        self,
        source: Any,
        options: Options,
        notes: list[Note],
        keep: Sequence[str | int] = (),
        classes: bool | None = None,
        memory: int = sys.maxsize,
        surprises: Surprises | None = None,
        weighted: bool | str | int = False,
    ) -> Iterator[NewRows]:
        """New rows: all at once if they fit in `memory`, and else piece by piece.

        Given `classes`, the target and weights are read too, and rows without them dropped.
        Otherwise `weighted` names a column of weights, or asks for training's if it is there.
        """
        names = [column.name for column in self.columns]
        keys = frozenset(() if self.width else map(name_key, [*names, self.target]))
        missing = [*self.missing, *(options.missing or ())]
        hints = Hints(None, keys, self.decimal, self.encoding, bool(self.width), missing, self)
        hints = replace(hints, lone_text=self.width == 2 and self.columns[0].kind == "text")
        with open_table(source, options, hints, notes) as table:
            if isinstance(table, Libsvm) or self.numbered:
                yield from self._read_libsvm(table, keep, classes is not None, memory)
                return
            columns = Columns(table)
            extra = (
                [] if classes is None else [self.target, *filter(None, [self.weight, self.count])]
            )
            positions = self._positions(table, columns, names + extra)
            weight = self._weight_position(table, columns, weighted)
            copied = list(dict.fromkeys(columns.position(column, "--keep") for column in keep))
            used = dict(zip(names, positions, strict=False))
            texts = {column.name: used[column.name] for column in self.columns if column.buckets}
            plain = [at for at in positions if at not in texts.values()]
            plain += [] if weight is None or weight in plain else [weight]
            labels = [used[column.name] for column in self.columns if column.kind == "category"]
            labels += positions[len(names) :][: bool(classes)]
            orders, sums = dict[str, str | None](), None
            for parts in in_groups(table.parts(plain, [*copied, *texts.values()], labels), memory):
                raw = read_columns(parts, table.origin, columns.names, plain, missing)
                others = (name for name in names if name not in texts)
                cells: dict[str, RawColumn | Field] = dict(zip(others, raw.columns, strict=False))
                for name, typed in zip(texts, raw.verbatim[len(copied) :], strict=True):
                    cells[name] = as_text(name, typed, missing)
                fields = read_known(self.columns, cells, options.date_order)
                for read, known in zip(fields, self.columns, strict=True):
                    refuse_other_order(read, orders.setdefault(read.name, read.calendar.order))
                    if read.form and read.form != known.form and surprises:
                        surprises.units[read.name] = read.form
                if plain:
                    last = sums_of(fields, table.origin.place(int(raw.columns[0].lines[-1])))
                    sums = sums.joined(last) if sums else last
                kept = dict(zip((columns.names[at] for at in copied), raw.verbatim, strict=False))
                if classes is None:
                    weights = None if weight is None else _weights(raw.columns[plain.index(weight)])
                    yield NewRows(fields, kept, weights=weights)
                else:
                    answers = dict(zip(extra, raw.columns[len(cells) - len(texts) :], strict=True))
                    yield self._answered(fields, answers, classes, notes)
            if sums:
                sums.refuse_total(has_target=False)
            if surprises:
                surprises.empty_rows += table.empty_rows

    def _read_libsvm(
        self, file: Table | Libsvm, keep: Sequence[Any], labelled: bool, memory: int
    ) -> Iterator[NewRows]:
        if not isinstance(file, Libsvm):
            raise InputError("Training had sparse rows, so give a LIBSVM file or a sparse matrix.")
        if not self.numbered:
            raise InputError("The file is in LIBSVM form, but training had a table with columns.")
        if any(str(name).strip().lower() not in (TARGET, "1") for name in keep):
            raise InputError(f"Of a LIBSVM file, --keep can copy only {TARGET}.")
        for parts in in_groups(file.parts, memory):
            lines = Lines.joined(list(parts))
            labels = pl.Series(lines.labels, nan_to_null=True).cast(pl.String)
            kept = {TARGET: labels.str.strip_suffix(".0").fill_null("")} if keep else {}
            yield NewRows([], kept, lines.checked_labels() if labelled else None, lines=lines)

    def _weight_position(
        self, table: Table, columns: Columns, weighted: bool | str | int
    ) -> int | None:
        if not isinstance(weighted, bool):
            return columns.position(weighted, "--weight")
        if weighted and self.weight and (self.width or columns.named(self.weight)):
            return self._positions(table, columns, [self.weight])[0]
        return None

    def _answered(
        self, fields: list[Field], cells: dict[Any, RawColumn], classes: bool, notes: list[Note]
    ) -> NewRows:
        """Returns the rows that have a target. `cells` holds it, and any weights and counts."""
        answers = cells[self.target]
        target = as_categories(answers) if classes else read_target(answers, False, notes)
        weights, counts = row_weights(cells.get(self.weight), cells.get(self.count), target)
        usable = usable_rows(target, weights, notes)
        return NewRows(
            [column.select(usable) for column in fields],
            {},
            target_values(target.select(usable)),
            None if weights is None else weights[usable],
            None if counts is None else counts[usable],
        )

    def _positions(self, table: Table, columns: Columns, names: list[str]) -> list[int]:
        if self.width:
            if table.width == self.width:
                return [int(name) - 1 for name in names]
            if table.width == self.width - 1 and self.target not in names:
                return [int(name) - 1 - (int(name) > int(self.target)) for name in names]
            raise InputError(
                f"The training file had no header, so columns go by position: this one needs "
                f"{self.width} columns, or {self.width - 1} without the target, not {table.width}."
            )
        found = {name: columns.named(name) if table.header else [] for name in names}
        if absent := [name for name, places in found.items() if not places]:
            others = [name for name in columns.names if name not in names]
            cure = suggest(absent[0], others) if table.header and others else ""
            if not cure.endswith("?"):
                cure = "The file needs a header with the names from training."
            raise InputError(
                f"Missing column{'s' * bool(absent[1:])}: {quoted_list(absent)}. {cure}"
            )
        for name, places in found.items():
            if places[1:]:
                raise InputError(f"Several columns are named {quoted(name)}. Keep one.")
        return [places[0] for places in found.values()]


def _weights(column: RawColumn) -> Floats:
    """Returns the weights of new rows, with NaN where one is not known."""
    weights = as_numbers(column).values
    if (wrong := weights < 0).any():
        raise InputError(f"{column.place(int(wrong.argmax()))}: a weight cannot be below 0.")
    return weights
