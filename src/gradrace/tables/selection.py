"""Which of a table's columns is the target, which are features, and of what kind they are."""

from __future__ import annotations

import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np

from gradrace.base.errors import InputError
from gradrace.base.wording import quoted, quoted_list
from gradrace.facts.fact import Note
from gradrace.options import Options, flag_of
from gradrace.tables.checks import checked
from gradrace.tables.columns.encoding import ColumnEncoding, Floats, read_known
from gradrace.tables.columns.identifiers import numbers_rows, telling_levels
from gradrace.tables.columns.kinds import Field, as_categories, as_text, find_kind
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

Column = str | int
# How many rows have each of a field's levels, or None if that is not known yet.
LevelCounts = Callable[[Field], Indices | None]

_NAMES_A_TIME = re.compile(
    r"(?i)(^|[\W_])(t|time|timestamp|date|day|week|month|quarter|year|period)$|时间|日期|年份|月份|^[年月周]$"
)


@dataclass(frozen=True)
class Roles:
    """Columns by name, or by position from 1."""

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
    # Then text gets TF-IDF weights, and a new level is taken to be like the rare ones.
    penalty_is_chosen: bool = False
    count: Column | None = None


@dataclass(frozen=True)
class Typed:
    """Rows with a kind for each column."""

    fields: list[Field]
    answers: Field
    weights: Floats | None
    counts: Floats | None
    raw: RawTable
    lines: Indices
    # The rows' groups or times.
    by: Field | None
    # The target was named in --categorical, or has such a type.
    declares_classes: bool
    boolean: bool

    @property
    def order(self) -> int:
        """1 where the rows run forwards in time, -1 where backwards, and otherwise 0."""
        for field in self.fields:
            if field.kind == "date" or (
                field.kind == "number" and _NAMES_A_TIME.search(field.name)
            ):
                steps = np.diff(field.values[~np.isnan(field.values)])
                later, earlier = int((steps > 0).sum()), int((steps < 0).sum())
                # A month or an hour goes round, and so falls far when it falls.
                steady = abs(steps.sum()) > 0.3 * np.abs(steps).sum()
                if steady and max(later, earlier) > max(10 * min(later, earlier), 3):
                    return 1 if later > earlier else -1
        return 0


class Selection:
    """What the header and the options settle."""

    def __init__(self, table: Table, roles: Roles, options: Options) -> None:
        self.roles, self.origin, self._missing = roles, table.origin, options.missing or ()
        # A selection is sent to a cluster's workers, and other options may hold whole arrays.
        reading = {name: options.given[name] for name in options.about("reading")}
        self.options = checked(Options.of(options.verb, reading))
        self.header, self._columns = table.header, (columns := Columns(table))
        self._facts = table.width, table.encoding
        self._dropped = {at for column in roles.drop for at in columns.positions(column, "--drop")}
        self._target, self._weight, self._count = (
            None if given is None else columns.position(given, option)
            for given, option in (
                (roles.target, "--target"),
                (roles.weight, "--weight"),
                (roles.count, "--count"),
            )
        )
        asked = {columns.position(column, "--categorical") for column in roles.categorical}
        self._forced = asked | {at for at, declared in table.types.items() if declared.categorical}
        self.texts = sorted(
            {columns.position(text, "--text") for text in roles.text} - self._dropped
        )
        apart = [at for at in (self._target, self._weight, self._count) if at is not None]
        if set(apart) & set(self.texts):
            raise InputError("--text names the column of the target or of the weights.")
        if self._target in self._dropped:
            raise InputError(
                f"--drop leaves out the target, {quoted(str(roles.target))}. Take it off."
            )
        if len(set(apart)) < len(apart):
            raise InputError("--target, --weight and --count each need a column of their own.")
        flag, by = ("--time", roles.time) if roles.group is None else ("--group", roles.group)
        self._by = None if by is None else columns.position(by, flag)
        if self._by in (*apart, *self.texts):
            raise InputError(f"{flag} names the column of the target, the weights or a text.")
        if self._by is not None and roles.group is not None:
            # New rows come from new groups, so a group's own effect would be of no use.
            self._dropped.add(self._by)
        named = {*apart, *self.texts, *self._dropped, *asked}
        self._indexes = [
            at for at, declared in table.types.items() if declared.index and at not in named
        ]
        self._opaque = [
            at for at, declared in table.types.items() if declared.opaque and at not in named
        ]
        self._dropped.update(self._indexes, self._opaque)
        used = [at for at in range(table.width) if at not in self._dropped and at not in apart]
        if not used or len(used) + (self._target is not None) < 2:
            raise self._no_features(table.width)
        self._used = [at for at in used if at not in self.texts]
        extra = [] if self._by is None or self._by in self._used else [self._by]
        self.positions = self._used + extra + apart

    def parts(self, table: Table) -> Iterator[Part]:
        target = self._used[-1:] if self._target is None else [self._target]
        return table.parts(
            self.positions, self.texts, {*self._forced, *target * bool(self.roles.classes)}
        )

    def raw(self, parts: Iterable[Part]) -> RawTable:
        names, missing = self._columns.names, self._missing
        return read_columns(parts, self.origin, names, self.positions, missing)

    def texts_of(self, raw: RawTable) -> list[Field]:
        pairs = zip(self.texts, raw.verbatim, strict=True)
        fields = (as_text(self._columns.names[at], cells, self._missing) for at, cells in pairs)
        weighted = self.roles.penalty_is_chosen
        return [
            replace(field, bag=field.bag and replace(field.bag, weighted=weighted))
            for field in fields
        ]

    def by(self, raw: RawTable, known: ColumnEncoding | None = None) -> Field | None:
        """Each row's time, or a number for its group that is the same in every piece."""
        if self._by is None:
            return None
        column, order = raw.columns[self.positions.index(self._by)], self.options.date_order
        if self.roles.group is not None:
            field = as_categories(column, ())
            keys = [zlib.crc32(class_key(level).encode()) for level in field.levels]
            return Field(
                field.name,
                "number",
                np.array([*keys, -1.0])[np.nan_to_num(field.values, nan=-1).astype(int)],
            )
        with needing_every_cell():
            cells = {column.name: column}
            field = read_known([known], cells, order)[0] if known else find_kind(column, order)
        if field.kind == "category":
            raise InputError(f"--time needs dates or numbers, unlike {quoted(field.name)}.")
        if (blank := np.isnan(field.values)).any():
            raise InputError(f"{column.place(int(blank.argmax()))} is blank, but --time needs it.")
        return field

    def typed(self, parts: Iterable[Part], notes: list[Note]) -> Typed:
        """The target is the last column unless named."""
        raw, names, target = self.raw(parts), self._columns.names, self._target
        by_position = dict(zip(self.positions, raw.columns, strict=True))
        empty = [at for at in self._used if by_position[at].is_empty]
        if self._indexes:
            notes.append(
                f"Left out the saved index: {quoted_list([names[at] for at in self._indexes])}."
            )
        if self._opaque:
            opaque = quoted_list([names[at] for at in self._opaque])
            notes.append(f"Left out, since they hold bytes or uneven lists: {opaque}.")
        if named := [names[at] for at in empty if self.header and self.header[at]]:
            notes.append(f"Left out as empty: {quoted_list(named)}.")
        kept = sorted(set(self._used) - set(empty))
        if self.header and not self.header[0] and kept[:1] == [0] and _counts_rows(by_position[0]):
            notes.append("Left out the first column, a row index without a name.")
            del kept[0]
        if target is None and (others := [at for at in kept if at != self._by]):
            kept.remove(target := others[-1])
            notes.append(f"Took the last column, {quoted(names[target])}, as the target.")
        if target is None or not (kept or self.texts):
            raise self._no_features(len(by_position) - len(empty) + len(self._dropped))
        refuse_duplicates(self._columns, [target, *kept, *self.texts])
        declared, by = target in self._forced, self.by(raw)
        *fields, answers = self._read({at: by_position[at] for at in (*kept, target)}, notes)
        return Typed(
            fields + self.texts_of(raw),
            answers,
            *self.weights(raw, answers),
            raw,
            by_position[target].lines,
            by,
            declared,
            self.origin.type_of(target).boolean,
        )

    def _read(self, columns: dict[int, RawColumn], notes: list[Note]) -> list[Field]:
        """Gives each column its kind. The target is the last."""
        *features, target = columns

        def read(at: int) -> Field:
            if at in self._forced:
                return as_categories(columns[at])
            return find_kind(columns[at], self.options.date_order)

        def is_sound(at: int) -> bool:
            """Whether it becomes a feature, if need be by the option that its refusal offers."""
            try:
                return bool(self._without_rare_levels(read(at), Field.level_counts))
            except InputError as error:
                return isinstance(error, StrayWords) and bool(error.option)

        @cache
        def has_sound_feature() -> bool:
            return bool(self.texts) or any(map(is_sound, features))

        def read_feature(at: int) -> Field:
            try:
                return read(at)
            except StrayWords as error:
                argument = as_argument(self._columns, at)
                raise with_feature_cure(error, columns[at], argument, has_sound_feature()) from None

        def read_answers() -> Field:
            classes = target in self._forced or self.roles.classes
            try:
                return read_target(columns[target], classes, notes)
            except StrayWords as error:
                if classes is None:
                    raise with_target_cure(error, columns[target]) from None
                raise

        return read_all([*(partial(read_feature, at) for at in features), read_answers])

    def weights(self, raw: RawTable, answers: Field) -> tuple[Floats | None, Floats | None]:
        """Returns what each row weighs in the loss, and its count."""
        columns = dict[int | None, RawColumn](zip(self.positions, raw.columns, strict=True))
        return row_weights(columns.get(self._weight), columns.get(self._count), answers)

    def schema(self, target: str) -> Schema:
        width, encoding = self._facts
        return Schema(
            target=target,
            weight=None if self._weight is None else self._columns.names[self._weight],
            count=None if self._count is None else self._columns.names[self._count],
            width=None if self.header else width,
            missing=list(self._missing),
            decimal=self.origin.numbers.decimal,
            encoding=encoding,
        )

    def without_identifiers(
        self, fields: list[Field], level_counts: LevelCounts, notes: list[Note]
    ) -> list[Field]:
        """Leaves out what names rows, and pools the rare levels of a column that nearly does."""
        thinned = [self._without_rare_levels(field, level_counts) for field in fields]
        left_out = [field for field, kept in zip(fields, thinned, strict=True) if not kept]
        prose = [field.name for field in left_out if is_prose(field.levels)]
        if prose and not any(thinned):
            argument = as_argument(self._columns, self._columns.names.index(prose[0]))
            raise InputError(f"Column {quoted(prose[0])} holds free text. Add --text {argument}")
        if not any(thinned):
            return fields
        if left_out:
            names = quoted_list([field.name for field in left_out])
            cure = "--text reads one as words" if prose else "--categorical keeps one"
            notes.append(f"Left out as identifiers: {names}. {cure}.")
        return list(filter(None, thinned))

    def _without_rare_levels(self, field: Field, level_counts: LevelCounts) -> Field | None:
        """None for an identifier."""
        if field.kind == "number":
            return None if numbers_rows(field.name, field.values) else field
        if field.kind != "category" or (counts := level_counts(field)) is None:
            return field
        # A chosen penalty tames rare levels, so it is enough that most rows share theirs.
        most_distinct = 2 / 3 if self.roles.penalty_is_chosen else 1 / 2
        telling = telling_levels(field.name, counts, most_distinct)
        if telling.all() or any(self._columns.names[at] == field.name for at in self._forced):
            return field
        return field.pooled(telling) if telling.any() and not is_prose(field.levels) else None

    def _no_features(self, columns: int) -> InputError:
        if columns < 2:
            return InputError(
                "The file has only one column with values, and a target needs features beside it. "
                "If there are more, set --delimiter."
            )
        if self._opaque:
            names = quoted_list([self._columns.names[at] for at in self._opaque])
            return InputError(
                f"No column is left as a feature, since these hold bytes or uneven lists: {names}. "
                "Save their values as plain columns."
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


def _counts_rows(column: RawColumn) -> bool:
    return not len(column.words) and not (column.numbers % 1).any()
