"""Which of a table's columns is the target, which are features, and of what kind they are."""

from __future__ import annotations

import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from gradrace.base.errors import InputError
from gradrace.facts import columns as facts
from gradrace.facts.fact import Fact
from gradrace.options import Options, flag_of
from gradrace.tables.columns.encoding import ColumnEncoding, Floats, read_known
from gradrace.tables.columns.identifiers import is_row_number, telling_levels
from gradrace.tables.columns.kinds import Field, as_categories, as_text, find_kind
from gradrace.tables.columns.notes import worth_noting
from gradrace.tables.columns.target import read_target, row_weights
from gradrace.tables.columns.terms import is_prose
from gradrace.tables.cures import (
    as_argument,
    refuse_duplicates,
    with_feature_cure,
    with_target_cure,
)
from gradrace.tables.formats.cells import Indices
from gradrace.tables.formats.libsvm import TARGET
from gradrace.tables.formats.raw import (
    RawColumn,
    RawTable,
    StrayWords,
    needing_every_cell,
    read_all,
    read_columns,
)
from gradrace.tables.formats.table import Columns, Part, Table
from gradrace.tables.names import class_key
from gradrace.tables.schema import Schema
from gradrace.tables.weighting import refuse_error_as_weight

Column = str | int
# How many rows have each of a field's levels, or None if that is not known yet.
LevelCounts = Callable[[Field], Indices | None]

_NAMES_A_TIME = re.compile(
    r"(?i)(^|[\W_])(t|time|timestamp|date|day|week|month|quarter|year|period)$|时间|日期|年份|月份|^[年月周]$"
)


@dataclass(frozen=True)
class Roles:
    """What the user said that columns are for. Each is given by name, or by position from 1."""

    target: Column | None = None
    drop: Sequence[Column] = ()
    weight: Column | None = None
    categorical: Sequence[Column] = ()
    # Whether the target holds classes, even if they look like numbers. None if that was not said.
    classes: bool | None = None
    text: Sequence[Column] = ()
    # What the rows are split by.
    group: Column | None = None
    time: Column | None = None
    # With a chosen penalty, text gets TF-IDF weights and a new level is treated like the rare ones.
    penalty_is_chosen: bool = False
    count: Column | None = None


@dataclass(frozen=True)
class Typed:
    """Rows whose columns have been given their kinds."""

    fields: list[Field]
    target: Field
    weights: Floats | None
    counts: Floats | None
    raw: RawTable
    lines: Indices
    # The rows' groups or times.
    split_keys: Field | None
    # The target was named in --categorical, or has such a type.
    declares_classes: bool
    boolean: bool

    @property
    def order(self) -> int:
        """1 where the rows run forwards in time, -1 where backwards, and otherwise 0."""
        return next(filter(None, map(_direction_in_time, self.fields)), 0)


def _direction_in_time(field: Field) -> int:
    """Returns 1 for times that nearly always rise, -1 for those that fall, and otherwise 0."""
    if not (field.kind == "date" or (field.kind == "number" and _NAMES_A_TIME.search(field.name))):
        return 0
    steps = np.diff(field.values[~np.isnan(field.values)])
    later, earlier = int((steps > 0).sum()), int((steps < 0).sum())
    # A month or an hour goes round, and so falls far when it falls.
    gets_somewhere = abs(steps.sum()) > 0.3 * np.abs(steps).sum()
    is_one_way = max(later, earlier) > max(10 * min(later, earlier), 3)
    if not (gets_somewhere and is_one_way):
        return 0
    return 1 if later > earlier else -1


class Selection:
    """The columns to read and the role of each, as the header and the options settle them.

    Positions count from 0. `positions` lists the columns that are read as numbers and words: the
    features, any column to split by, and then the target, the weights and the counts. `texts` lists
    those that are read as free text.
    """

    def __init__(self, table: Table, roles: Roles, options: Options) -> None:
        self.roles, self.origin, self._missing = roles, table.origin, options.missing or ()
        # A selection is sent to a cluster's workers, and other options may hold whole arrays.
        reading = {name: options.given[name] for name in options.about("reading")}
        self.options = Options.of(options.verb, reading)
        self.header, self._width, self._encoding = table.header, table.width, table.encoding
        self._columns = columns = Columns(table)

        self._dropped = {at for column in roles.drop for at in columns.positions(column, "--drop")}
        self._target = columns.optional_position(roles.target, "--target")
        self._weight = columns.optional_position(roles.weight, "--weight")
        if self._weight is not None:
            target = columns.names[-1 if self._target is None else self._target]
            refuse_error_as_weight(columns.names[self._weight], target, takes_formulas=False)
        self._count = columns.optional_position(roles.count, "--count")
        categorical = {columns.position(column, "--categorical") for column in roles.categorical}
        self._categorical = categorical | {
            at for at, kind in table.types.items() if kind.categorical
        }
        texts = {columns.position(text, "--text") for text in roles.text}
        self.texts = sorted(texts - self._dropped)
        reserved = [at for at in (self._target, self._weight, self._count) if at is not None]
        self._refuse_shared_roles(reserved)
        self._split_by = self._position_to_split_by([*reserved, *self.texts])
        if self._split_by is not None and roles.group is not None:
            # New rows come from new groups, so a group's own effect would be of no use.
            self._dropped.add(self._split_by)

        named = {*reserved, *self.texts, *self._dropped, *categorical}
        unnamed = {at: kind for at, kind in table.types.items() if at not in named}
        self._indexes = [at for at, kind in unnamed.items() if kind.index]
        self._opaque = [at for at, kind in unnamed.items() if kind.opaque]
        self._dropped.update(self._indexes, self._opaque)
        used = [at for at in range(table.width) if at not in self._dropped and at not in reserved]
        # Unless the target was named, it is one of these columns.
        if len(used) < (2 if self._target is None else 1):
            raise self._no_features(table.width)
        self._used = [at for at in used if at not in self.texts]
        extra = [] if self._split_by is None or self._split_by in self._used else [self._split_by]
        self.positions = self._used + extra + reserved

    def _refuse_shared_roles(self, reserved: list[int]) -> None:
        if not set(reserved).isdisjoint(self.texts):
            raise InputError("--text names the column of the target or of the weights.")
        if self._target in self._dropped:
            raise InputError(
                "--drop leaves out the target, {target:quoted}. Take it off.",
                target=str(self.roles.target),
            )
        if len(set(reserved)) < len(reserved):
            raise InputError("--target, --weight and --count each need a column of their own.")

    def _position_to_split_by(self, taken: list[int]) -> int | None:
        group, time = self.roles.group, self.roles.time
        flag, column = ("--time", time) if group is None else ("--group", group)
        position = self._columns.optional_position(column, flag)
        if position in taken:
            raise InputError(
                "{flag} names the column of the target, the weights or a text.", flag=flag
            )
        return position

    def _names(self, positions: Iterable[int]) -> list[str]:
        return [self._columns.names[at] for at in positions]

    def parts(self, table: Table) -> Iterator[Part]:
        """Returns the table's blocks of rows, with the selected columns."""
        labels = set(self._categorical)
        if self.roles.classes:
            labels.update(self._used[-1:] if self._target is None else [self._target])
        return table.parts(self.positions, self.texts, labels)

    def raw(self, parts: Iterable[Part]) -> RawTable:
        names, missing = self._columns.names, self._missing
        return read_columns(parts, self.origin, names, self.positions, missing)

    def texts_of(self, raw: RawTable) -> list[Field]:
        pairs = zip(self._names(self.texts), raw.verbatim, strict=True)
        weighted = self.roles.penalty_is_chosen
        return [as_text(name, cells, self._missing, weighted) for name, cells in pairs]

    def split_keys(self, raw: RawTable, known: ColumnEncoding | None = None) -> Field | None:
        """Returns each row's time or group, if the rows are split by one."""
        if self._split_by is None:
            return None
        column = raw.columns[self.positions.index(self._split_by)]
        if self.roles.group is not None:
            return _group_numbers(column)
        return _times(column, known, self.options.date_order)

    def typed(self, parts: Iterable[Part], notes: list[Fact]) -> Typed:
        """Reads the rows, and finds each column's kind."""
        raw = self.raw(parts)
        by_position = dict(zip(self.positions, raw.columns, strict=True))
        features, target = self._features_and_target(by_position, notes)
        refuse_duplicates(self._columns, [target, *features, *self.texts])
        split_keys = self.split_keys(raw)
        *fields, target_field = self._read(by_position, features, target, notes)
        weights, counts = self.weights(raw, target_field)
        return Typed(
            fields=fields + self.texts_of(raw),
            target=target_field,
            weights=weights,
            counts=counts,
            raw=raw,
            lines=by_position[target].lines,
            split_keys=split_keys,
            declares_classes=target in self._categorical,
            boolean=self.origin.type_of(target).boolean,
        )

    def _features_and_target(
        self, columns: dict[int, RawColumn], notes: list[Fact]
    ) -> tuple[list[int], int]:
        """Leaves out empty columns and indexes. The target is the last column unless named."""
        empty = [at for at in self._used if columns[at].is_empty]
        named_empty = [at for at in empty if self.header and self.header[at]]
        notes += worth_noting(
            facts.LeftOutIndex(names=self._names(self._indexes)),
            facts.LeftOutOpaque(names=self._names(self._opaque)),
            facts.LeftOutEmpty(names=self._names(named_empty)),
        )
        features = sorted(set(self._used) - set(empty))
        first_is_unnamed = self.header and not self.header[0] and features[:1] == [0]
        if first_is_unnamed and _has_whole_numbers_only(columns[0]):
            notes.append(facts.LeftOutRowNumbers())
            del features[0]
        target, candidates = self._target, [at for at in features if at != self._split_by]
        if target is None and candidates:
            target = candidates[-1]
            features.remove(target)
            notes.append(facts.LastColumnAsTarget(column=self._columns.names[target]))
        if target is None or not (features or self.texts):
            raise self._no_features(len(columns) - len(empty) + len(self._dropped))
        return features, target

    def _read(
        self, columns: dict[int, RawColumn], features: list[int], target: int, notes: list[Fact]
    ) -> list[Field]:
        """Returns the features and then the target. An error offers only cures that would work."""

        @cache
        def has_usable_feature() -> bool:
            return bool(self.texts) or any(self._is_usable(at, columns[at]) for at in features)

        def read_feature(at: int) -> Field:
            try:
                return self._as_field(at, columns[at])
            except StrayWords as error:
                argument = as_argument(self._columns, at)
                raise with_feature_cure(
                    error, columns[at], argument, has_usable_feature()
                ) from None

        readers = [partial(read_feature, at) for at in features]
        return read_all([*readers, partial(self._read_target, target, columns[target], notes)])

    def _as_field(self, at: int, column: RawColumn) -> Field:
        if at in self._categorical:
            return as_categories(column)
        return find_kind(column, self.options.date_order)

    def _is_usable(self, at: int, column: RawColumn) -> bool:
        """Returns whether the column becomes a feature, if need be by the cure that it offers."""
        try:
            return bool(self._without_rare_levels(self._as_field(at, column), Field.level_counts))
        except InputError as error:
            return isinstance(error, StrayWords) and bool(error.option)

    def _read_target(self, at: int, column: RawColumn, notes: list[Fact]) -> Field:
        classes = at in self._categorical or self.roles.classes
        try:
            return read_target(column, classes, notes)
        except StrayWords as error:
            if classes is None:
                raise with_target_cure(error, column) from None
            raise

    def weights(self, raw: RawTable, target: Field) -> tuple[Floats | None, Floats | None]:
        """Returns what each row weighs in the loss, and its count."""
        columns = dict[int | None, RawColumn](zip(self.positions, raw.columns, strict=True))
        return row_weights(columns.get(self._weight), columns.get(self._count), target)

    def schema(self, target: str) -> Schema:
        """Returns what a model remembers of the table, as yet without the columns' encodings."""
        return Schema(
            target=target,
            weight=None if self._weight is None else self._columns.names[self._weight],
            count=None if self._count is None else self._columns.names[self._count],
            width=None if self.header else self._width,
            missing=list(self._missing),
            decimal=self.origin.numbers.decimal,
            encoding=self._encoding,
        )

    def without_identifiers(
        self, fields: list[Field], level_counts: LevelCounts, notes: list[Fact]
    ) -> list[Field]:
        """Leaves out what names rows, and pools the rare levels of a column that nearly does."""
        thinned = [self._without_rare_levels(field, level_counts) for field in fields]
        left_out = [field for field, kept in zip(fields, thinned, strict=True) if not kept]
        prose = [field.name for field in left_out if is_prose(field.levels)]
        if prose and not any(thinned):
            argument = as_argument(self._columns, self._columns.names.index(prose[0]))
            raise InputError(
                "Column {column:quoted} holds free text. Add --text {argument}",
                column=prose[0],
                argument=argument,
            )
        if not any(thinned):
            return fields
        kind = facts.LeftOutProse if prose else facts.LeftOutIdentifiers
        notes += worth_noting(kind(names=[field.name for field in left_out]))
        return list(filter(None, thinned))

    def _without_rare_levels(self, field: Field, level_counts: LevelCounts) -> Field | None:
        """Returns the field with its rare levels pooled, or None if it is an identifier."""
        if field.kind == "number":
            return None if is_row_number(field.name, field.values) else field
        if field.kind != "category" or (counts := level_counts(field)) is None:
            return field
        # A chosen penalty tames rare levels, so it is enough that most rows share theirs.
        most_distinct = 2 / 3 if self.roles.penalty_is_chosen else 1 / 2
        telling = telling_levels(field.name, counts, most_distinct)
        if telling.all() or field.name in self._names(self._categorical):
            return field
        return field.pooled(telling) if telling.any() and not is_prose(field.levels) else None

    def _no_features(self, columns: int) -> InputError:
        """Returns the error for a table with nothing to learn from, with its likely cause."""
        if columns < 2:
            return InputError(
                "The file has only one column with values, and a target needs features beside it. "
                "If there are more, set --delimiter."
            )
        if self._opaque:
            names = self._names(self._opaque)
            return InputError(
                "No column is left as a feature, since these hold bytes or uneven lists: "
                "{names:quoted}. Save their values as plain columns.",
                names=names,
            )
        if self.roles.drop:
            return InputError("No column is left as a feature. Leave out fewer with --drop.")
        return InputError("No column is left as a feature. The table needs one more column.")


def refuse_for_libsvm(roles: Roles, options: Options) -> None:
    """Refuses the options that name columns or lay out a table, since they would do nothing."""
    allowed = {"classes", "encoding", "penalty_is_chosen"}
    if str(roles.target).lower() in (TARGET, "1"):
        allowed.add("target")
    given = vars(roles) | {name: getattr(options, name) for name in options.about("reading")}
    for name, value in given.items():
        if value and name not in allowed:
            raise InputError("{flag} does not apply to a LIBSVM file.", flag=flag_of(name))


def _group_numbers(column: RawColumn) -> Field:
    """Returns a number for each row's group that is the same in every piece. A blank gets -1."""
    groups = as_categories(column, ())
    numbers = [zlib.crc32(class_key(level).encode()) for level in groups.levels]
    return Field(groups.name, "number", np.array([*numbers, -1.0])[groups.level_places()])


def _times(column: RawColumn, known: ColumnEncoding | None, date_order: str | None) -> Field:
    """Returns the column of --time, in which every row needs a date or a number."""
    with needing_every_cell():
        if known:
            (field,) = read_known([known], {column.name: column}, date_order)
        else:
            field = find_kind(column, date_order)
    if field.kind == "category":
        raise InputError(
            "--time needs dates or numbers, unlike {column:quoted}.", column=field.name
        )
    if (blank := np.isnan(field.values)).any():
        place = column.place(int(blank.argmax()))
        raise InputError("{place} is blank, but --time needs it.", place=place)
    return field


def _has_whole_numbers_only(column: RawColumn) -> bool:
    return not len(column.words) and not (column.numbers % 1).any()
