"""A table as training data: typed columns, a target and row weights."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradrace.results.errors import InputError
from gradrace.results.numbered import Numbered
from gradrace.tables.columns import Columns
from gradrace.tables.encoding import ColumnEncoding, Floats, encode
from gradrace.tables.kinds import Field, as_categories, as_text, find_kind, is_identifier
from gradrace.tables.libsvm import TARGET, Libsvm, Lines, columns_for
from gradrace.tables.notes import notes_on_features
from gradrace.tables.opening import open_table
from gradrace.tables.options import Hints, ReadOptions
from gradrace.tables.raw import RawColumn, read_columns
from gradrace.tables.schema import Schema
from gradrace.tables.target import read_target, row_weights, target_values, usable_rows
from gradrace.tables.terms import is_prose
from gradrace.tables.wording import listed, quoted

Column = str | int


@dataclass(frozen=True)
class Roles:
    """Columns by name, or by position from 1."""

    target: Column | None = None
    drop: Sequence[Column] = ()
    weight: Column | None = None
    categorical: Sequence[Column] = ()
    # The target holds classes, even if some of them look like numbers.
    classes: bool = False
    text: Sequence[Column] = ()


@dataclass(frozen=True)
class Dataset:
    fields: list[Field]
    # float64, or class names.
    target: NDArray[Any]
    weights: Floats | None
    # Without encodings, which depend on the training rows.
    schema: Schema
    # The features themselves, where they need no encoding.
    plain: Any
    # The target was named in --categorical, or has such a type.
    declares_classes: bool

    def encoded(self, rows: NDArray[np.bool_] | None = None) -> tuple[Any, Schema]:
        """The features of all rows, by encodings learnt from the given ones."""
        chosen = slice(None) if rows is None else rows
        learnt = [ColumnEncoding.learn(field, chosen, self.weights) for field in self.fields]
        features = encode(learnt, self.fields, []) if self.plain is None else self.plain
        return features, self.schema.with_columns(learnt)


def read_dataset(source: Any, roles: Roles, options: ReadOptions, notes: list[str]) -> Dataset:
    """The target is the last column unless named. `notes` hears what is guessed or dropped."""
    hints = Hints(target=roles.target if isinstance(roles.target, str) else None)
    with open_table(source, options, hints, notes) as table:
        if isinstance(table, Libsvm):
            return _libsvm_dataset(table, roles, options)
        columns = Columns(table)
        dropped = {columns.position(column, "--drop") for column in roles.drop}
        target, weight = (
            None if given is None else columns.position(given, option)
            for given, option in ((roles.target, "--target"), (roles.weight, "--weight"))
        )
        forced = {columns.position(column, "--categorical") for column in roles.categorical}
        forced.update(table.categorical)
        texts = sorted({columns.position(column, "--text") for column in roles.text} - dropped)
        if {target, weight} & set(texts):
            raise InputError("--text names the column of the target or of the weights.")
        if target in dropped:
            raise InputError(
                f"--drop leaves out the target, {quoted(str(roles.target))}. Take it off."
            )
        if weight is not None and weight == target:
            raise InputError("--weight and --target name the same column.")
        apart = [at for at in (target, weight) if at is not None]
        used = [at for at in range(table.width) if at not in dropped and at not in apart]
        if not used or len(used) + (target is not None) < 2:
            raise _no_features(table.width)
        used = [at for at in used if at not in texts]
        raw = read_columns(table, columns.names, used + apart, options.missing, texts)
        by_position = dict(zip(used + apart, raw.columns, strict=True))

        empty = [at for at in used if _is_empty(by_position[at])]
        if named := [columns.names[at] for at in empty if table.header and table.header[at]]:
            notes.append(f"Left out as empty: {listed(named)}.")
        kept = sorted(set(used) - set(empty))
        if (
            table.header
            and not table.header[0]
            and kept[:1] == [0]
            and _counts_rows(by_position[0])
        ):
            notes.append("Left out the first column, a row index without a name.")
            del kept[0]
        if target is None and kept:
            target = kept.pop()
            notes.append(f"Took the last column, {quoted(columns.names[target])}, as the target.")
        if target is None or not (kept or texts):
            raise _no_features(len(by_position) - len(empty) + len(dropped))
        _refuse_duplicates(columns, [target, *kept, *texts])
        answers = read_target(by_position[target], roles.classes or target in forced, notes)
        weights = (
            None if weight is None else row_weights(by_position[weight], ~np.isnan(answers.values))
        )
        fields = [
            as_categories(by_position[at])
            if at in forced
            else find_kind(by_position[at], options.date_order)
            for at in kept
        ]
        fields += [
            as_text(columns.names[at], cells, options.missing)
            for at, cells in zip(texts, raw.verbatim, strict=True)
        ]
    _refuse_sum(by_position[target], [field for field in fields if field.kind == "number"])
    usable = usable_rows(answers, weights, notes)
    if not usable.all():
        fields = [field.select(usable) for field in fields]
    fields = _without_identifiers(fields, {columns.names[at] for at in forced}, notes)
    notes += notes_on_features(fields)
    plain = raw.matrix[:, : len(fields)]
    as_read = (
        usable.all()
        and not texts
        and all(f.values is c.numbers for f, c in zip(fields, raw.columns, strict=False))
    )
    schema = Schema(
        target=answers.name,
        weight=None if weight is None else columns.names[weight],
        width=None if table.header else table.width,
        missing=list(options.missing),
        decimal=table.numbers.decimal,
        encoding=table.encoding,
        captions=list(table.captions),
    )
    return Dataset(
        fields,
        target_values(answers.select(usable)),
        None if weights is None else weights[usable],
        schema,
        plain if as_read and not np.isnan(plain).any() else None,
        target in forced,
    )


def refuse_for_libsvm(roles: Roles, options: ReadOptions) -> None:
    given = {**vars(roles), **vars(options), "classes": None, "encoding": None}
    if str(roles.target).lower() in (TARGET, "1"):
        del given["target"]
    for name in (name for name, value in given.items() if value):
        raise InputError(f"--{name.replace('_', '-')} does not apply to a LIBSVM file.")


def _libsvm_dataset(file: Libsvm, roles: Roles, options: ReadOptions) -> Dataset:
    refuse_for_libsvm(roles, options)
    lines = Lines.joined(file.parts())
    columns = columns_for(lines.indices.min(), lines.indices.max(), None)
    matrix = lines.matrix(columns, [])
    columns = Numbered.of(matrix, columns.base)
    schema = Schema(TARGET, numbered=columns)
    return Dataset([], lines.checked_labels(), None, schema, columns.narrowed(matrix), False)


def _is_empty(column: RawColumn) -> bool:
    return not len(column.words) and bool(
        np.isnan(column.numbers[0]) and np.isnan(column.numbers).all()
    )


def _counts_rows(column: RawColumn) -> bool:
    return not len(column.words) and not (column.numbers % 1).any()


def _no_features(columns: int) -> InputError:
    if columns < 2:
        return InputError(
            "The file has only one column with values, and a target needs features beside it. "
            "If there are more, set --delimiter."
        )
    return InputError("No column is left as a feature. Leave out fewer with --drop.")


def _refuse_sum(target: RawColumn, numbers: list[Field]) -> None:
    """A last row without a label, in which each number is blank or the sum of those above."""

    def is_sum(values: Floats) -> bool:
        return bool(np.isclose(values[-1], np.nansum(values[:-1]), rtol=1e-6, atol=0))

    with np.errstate(all="ignore"):
        if np.count_nonzero(np.nan_to_num(target.numbers[-100:])) < 5 or not is_sum(target.numbers):
            return
        if all(np.isnan(field.values[-1]) or is_sum(field.values) for field in numbers):
            raise InputError(
                f"{target.unit} {target.lines[-1]} sums up the rows above it and is not data. "
                "Remove that line."
            )


def _refuse_duplicates(columns: Columns, used: list[int]) -> None:
    first_use: dict[str, int] = {}
    if repeats := [at for at in used if first_use.setdefault(columns.names[at], at) != at]:
        names = list(dict.fromkeys(columns.names[at] for at in repeats))
        raise InputError(
            f"Several columns share a name: {listed(names)}. Rename them, or leave the repeats "
            f"out with --drop {','.join(str(at + 1) for at in repeats[:100])}"
        )


def _without_identifiers(fields: list[Field], forced: set[str], notes: list[str]) -> list[Field]:
    kept = [field for field in fields if field.name in forced or not is_identifier(field)]
    names = {field.name for field in kept}
    if kept and (left_out := [field.name for field in fields if field.name not in names]):
        prose = any(f.name not in names and is_prose(f.levels) for f in fields)
        cure = "--text reads one as words" if prose else "--categorical keeps one"
        notes.append(f"Left out as identifiers: {listed(left_out)}. {cure}.")
    if not kept and (prose_fields := [field for field in fields if is_prose(field.levels)]):
        name = prose_fields[0].name
        raise InputError(f"Column {quoted(name)} holds free text. Add --text {shlex.quote(name)}")
    return kept or fields
