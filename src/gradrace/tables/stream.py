"""Training data too large for memory. Kinds come from a sample, and encodings from every row."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from gradrace.base.arrays import Numbered
from gradrace.facts.fact import Fact
from gradrace.tables.columns.encoding import (
    ColumnEncoding,
    Floats,
    encode,
    read_known,
    refuse_other_order,
    spelled_like,
)
from gradrace.tables.columns.kinds import Field
from gradrace.tables.columns.levels import BLANK_LEVEL, POOLED_LEVEL
from gradrace.tables.columns.notes import notes_on_features
from gradrace.tables.columns.tally import Levels, Tally
from gradrace.tables.columns.target import is_usable, note_dropped, sums_of, target_values
from gradrace.tables.formats.cells import Indices
from gradrace.tables.formats.libsvm import TARGET, Lines, columns_for
from gradrace.tables.formats.pieces import Pieces
from gradrace.tables.formats.table import Part, line_place
from gradrace.tables.formats.totals import Sums
from gradrace.tables.schema import Schema
from gradrace.tables.selection import Selection

_SAMPLE_CELLS, _SAMPLE_ROWS = 2**21, (1000, 50_000)
# A cell of free text counts for so many cells of the sample.
_CELLS_OF_A_TEXT = 100
# So many distinct values of the target are kept, which is more than it may have classes.
_MOST_ANSWERS = 2000
# A category that repeats less than this in the sample has millions of levels.
_ALL_DISTINCT = 0.99
_MOST_STRAY_WORDS = 20


class Encoded(NamedTuple):
    """One piece's usable rows, ready for training."""

    features: Any
    targets: NDArray[Any]
    weights: Floats | None
    lines: Indices
    # Each row's group or time.
    keys: Floats | None
    counts: Floats | None = None


@dataclass(frozen=True)
class Answers:
    """The target's distinct values, with the weight of each.

    Where there are very many, only the lowest ones and the highest are kept.
    """

    values: NDArray[Any]
    totals: Floats

    @classmethod
    def of(cls, targets: NDArray[Any], weights: Floats | None) -> Answers:
        values, places = np.unique(targets, return_inverse=True)
        totals = np.bincount(places, weights, len(values)).astype(np.float64)
        kept = np.r_[:_MOST_ANSWERS, -1] if len(values) > _MOST_ANSWERS + 1 else slice(None)
        return cls(values[kept], totals[kept])

    def joined(self, other: Answers) -> Answers:
        return Answers.of(
            np.append(self.values, other.values), np.append(self.totals, other.totals)
        )


@dataclass(frozen=True)
class Stream:
    """Training data that is encoded piece by piece, each time that it is read."""

    pieces: Pieces
    schema: Schema
    rows: int
    answers: Answers
    encode: Callable[[Any], Encoded]
    # A sorted sample of the rows' times, if they are split by time.
    times: Floats
    # As in a `Dataset`.
    declares_classes: bool = False
    boolean: bool = False
    place: Callable[[int], str] = line_place
    order: int = 0


class _Rows(NamedTuple):
    """One piece's columns, each read as the kind that the sample showed."""

    fields: list[Field]
    target: Field
    weights: Floats | None
    counts: Floats | None
    split_keys: Field | None


@dataclass(frozen=True)
class _Reader:
    """Reads any piece by the kinds that the sample showed."""

    selection: Selection
    columns: Sequence[ColumnEncoding]
    target: ColumnEncoding
    split_keys: ColumnEncoding | None

    def read(self, piece: Part) -> _Rows:
        raw, columns = self.selection.raw([piece]), [*self.columns, self.target]
        cells: dict[str, Any] = {column.name: column for column in raw.columns}
        cells |= {field.name: field for field in self.selection.texts_of(raw)}
        *fields, target = read_known(columns, cells, self.selection.options.date_order)
        for field, known in zip(fields, self.columns, strict=True):
            refuse_other_order(field, known.form)
        weights, counts = self.selection.weights(raw, target)
        split_keys = self.selection.split_keys(raw, self.split_keys)
        return _Rows(fields, target, weights, counts, split_keys)

    def tally(self, number: int, piece: Part) -> _Tallies:
        fields, target, weights, _, _ = self.read(piece)
        usable, row_counts = is_usable(target, weights)
        rows = slice(None) if usable.all() else usable
        tallies = [Tally.of(field, rows, weights) for field in (*fields, target)]
        answers = Answers.of(target.values[rows], None if weights is None else weights[rows])
        end = self.selection.origin.place(int(piece.lines[-1]))
        return _Tallies(tallies, answers, row_counts, sums_of([target, *fields], end))

    def encode(self, piece: Part) -> Encoded:
        fields, target, weights, counts, split_keys = self.read(piece)
        usable, _ = is_usable(target, weights)
        if not usable.all():
            fields, target = [field.select(usable) for field in fields], target.select(usable)
        targets = target_values(target)
        if self.target.parts and len(targets):
            targets = spelled_like(targets, self.target.levels)
        return Encoded(
            features=encode(self.columns, fields, by_column=True),
            targets=targets,
            weights=None if weights is None else weights[usable],
            lines=piece.lines[usable],
            keys=split_keys.values[usable] if split_keys else None,
            counts=None if counts is None else counts[usable],
        )


class _Tallies(NamedTuple):
    """All that is learnt from one piece, or from several that have been joined."""

    # The target's is the last.
    columns: list[Tally]
    answers: Answers
    # The rows, as `is_usable` counts them.
    counts: NDArray[Any]
    sums: Sums

    def joined(self, later: _Tallies) -> _Tallies:
        for tally, more in zip(self.columns, later.columns, strict=True):
            tally.add(more)
        answers, sums = self.answers.joined(later.answers), self.sums.joined(later.sums)
        return _Tallies(self.columns, answers, self.counts + later.counts, sums)


def table_stream(selection: Selection, pieces: Pieces, notes: list[Fact]) -> Stream:
    """Passes over the pieces twice: for a sample that shows the kinds, and for the encodings."""
    sample = selection.typed([_sample(selection, pieces)], notes)
    fields = selection.without_identifiers(sample.fields, _counts_if_distinct, notes)
    *kinds, target_kind = (
        replace(ColumnEncoding.like(field), parts=list(field.levels))
        for field in (*fields, sample.target)
    )
    keys = sample.split_keys
    reader = _Reader(selection, kinds, target_kind, ColumnEncoding.like(keys) if keys else None)

    whole = reduce(_Tallies.joined, pieces.map(reader.tally))
    whole.sums.refuse_total()
    note_dropped(sample.target.name, whole.counts, notes)
    *tallies, target_tally = whole.columns
    rows = int(whole.counts[0])
    encodings = _encodings(selection, fields, tallies, notes)
    if selection.roles.penalty_is_chosen:
        encodings = [encoding.evened(rows) for encoding in encodings]
    if isinstance(target_tally, Levels):
        target_tally.join_spellings()
    target, answers = target_tally.encoding(), whole.answers
    if target.kind == "category":
        answers = Answers(np.array(target.parts), np.array(target.fills))
    return Stream(
        pieces=pieces,
        schema=selection.schema(target.name).with_columns(encodings),
        rows=rows,
        answers=answers,
        encode=replace(reader, columns=encodings, target=target).encode,
        times=np.sort(keys.values if keys else []),
        declares_classes=sample.declares_classes,
        boolean=sample.boolean,
        place=selection.origin.place,
        order=sample.order,
    )


def _encodings(
    selection: Selection, fields: list[Field], tallies: list[Tally], notes: list[Fact]
) -> list[ColumnEncoding]:
    """Returns the encodings of the sample's fields by the tallies of all rows, less identifiers."""
    by_name = {tally.column.name: tally for tally in tallies}
    levels = {name: tally for name, tally in by_name.items() if isinstance(tally, Levels)}
    joined = {name: tally.join_spellings() for name, tally in levels.items()}
    fields = [replace(field, joined=joined.get(field.name, ())) for field in fields]
    fields = _without_rare_levels(selection, fields, levels, notes)
    notes += notes_on_features(fields, [by_name[field.name].blanks for field in fields])
    return [by_name[field.name].encoding() for field in fields]


def _counts_if_distinct(sample: Field) -> Indices | None:
    """Returns the levels' counts if hardly any repeats. Otherwise only the whole file can tell."""
    counts = sample.level_counts()
    return counts if len(counts) >= _ALL_DISTINCT * counts.sum() else None


def _without_rare_levels(
    selection: Selection, fields: list[Field], tallies: dict[str, Levels], notes: list[Fact]
) -> list[Field]:
    """Judges categories by all their rows, and pools the tallies where it pools the levels."""

    def with_all_levels(field: Field) -> Field:
        levels = tuple(level for level in tallies[field.name].counts if level != BLANK_LEVEL)
        return replace(field, levels=levels, values=field.values[:0])

    def level_counts(field: Field) -> Indices:
        return np.array([tallies[field.name].counts[level] for level in field.levels], np.int64)

    fields = [with_all_levels(field) if field.name in tallies else field for field in fields]
    fields = selection.without_identifiers(fields, level_counts, notes)
    for field in fields:
        if POOLED_LEVEL in field.levels[-1:]:
            tallies[field.name].pool(field.levels)
    return fields


def _sample(selection: Selection, pieces: Pieces) -> Part:
    """Returns a sample of all pieces' rows: those that have drawn the lowest random keys."""
    cells_in_a_row = len(selection.positions) + _CELLS_OF_A_TEXT * len(selection.texts)
    size = int(np.clip(_SAMPLE_CELLS // cells_in_a_row, *_SAMPLE_ROWS))

    def joined(a: tuple[Part, Floats], b: tuple[Part, Floats]) -> tuple[Part, Floats]:
        return _lowest_keys(Part.joined([a[0], b[0]]), np.append(a[1], b[1]), size)

    rows, _ = reduce(joined, pieces.map(partial(_drawn, size)))
    return rows


def _drawn(size: int, number: int, piece: Part) -> tuple[Part, Floats]:
    return _lowest_keys(piece, np.random.default_rng(number).random(len(piece.lines)), size)


def _lowest_keys(part: Part, keys: Floats, size: int) -> tuple[Part, Floats]:
    """Returns the rows with the lowest keys, and their keys.

    Each column's first number and first word are kept too, so that no column seems empty. So is
    each stray word among numbers, so that one refusal can list them all.
    """
    rows, columns = np.divmod(part.word_places, max(part.numbers.shape[1], 1))
    with_word = rows[np.unique(columns, return_index=True)[1]]
    first_numbers = np.isnan(part.numbers).argmin(axis=0)
    has_numbers = ~np.isnan(part.numbers[first_numbers, np.arange(len(first_numbers))])
    among = np.flatnonzero(has_numbers[columns])
    among = among[np.isnan(part.numbers[rows[among], columns[among]])]
    strays = pl.DataFrame({"row": rows[among], "column": columns[among], "word": part.words[among]})
    strays = strays.unique(["column", "word"], keep="first", maintain_order=True)
    with_stray = strays.group_by("column").head(_MOST_STRAY_WORDS)["row"].to_numpy()
    lowest = np.argpartition(keys, min(size, len(keys)) - 1)[:size]
    picked = reduce(np.union1d, [lowest, with_word, with_stray, first_numbers])
    return part.rows(picked), keys[picked]


def libsvm_stream(pieces: Pieces) -> Stream:
    """Passes over a LIBSVM file's pieces once, for its labels and the indices in use."""
    used, rows, answers = np.zeros(0, np.int32), 0, Answers(np.zeros(0), np.zeros(0))
    summaries = pieces.map(lambda _, lines: (np.unique(lines.indices), lines.checked_labels()))
    for indices, labels in summaries:
        used, rows = np.union1d(used, indices), rows + len(labels)
        answers = answers.joined(Answers.of(labels, None))
    columns = columns_for(used[0], used[-1], used if 2 * len(used) < used[-1] else None)
    return Stream(
        pieces,
        Schema(TARGET, numbered=columns),
        rows,
        answers,
        partial(_encode_lines, columns),
        np.zeros(0),
    )


def _encode_lines(columns: Numbered, lines: Lines) -> Encoded:
    return Encoded(lines.matrix(columns), lines.labels, None, lines.numbers, None)
