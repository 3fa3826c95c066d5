"""Training data too large for memory. Kinds come from a sample, and encodings from every row."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from gradrace.base.arrays import Numbered
from gradrace.facts.fact import Note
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
from gradrace.tables.formats.table import Part
from gradrace.tables.formats.totals import Sums
from gradrace.tables.schema import Schema
from gradrace.tables.selection import Selection

_SAMPLE_CELLS, _SAMPLE_ROWS = 2**21, (1000, 50_000)
# More than a target may have classes.
_MOST_ANSWERS = 2000
# A category that repeats less than this in the sample has millions of levels.
_ALL_DISTINCT = 0.99
_MOST_STRAYS = 20


class Encoded(NamedTuple):
    features: Any
    targets: NDArray[Any]
    weights: Floats | None
    lines: Indices
    # Each row's group or time.
    keys: Floats | None
    counts: Floats | None = None


@dataclass(frozen=True)
class Answers:
    """The target's distinct values, with the weight of each. Of very many, the outermost."""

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
    place: Callable[[int], str] = "Line {}".format
    order: int = 0


@dataclass(frozen=True)
class _Reader:
    """Reads any piece by the kinds that the sample showed."""

    selection: Selection
    columns: Sequence[ColumnEncoding]
    target: ColumnEncoding
    by: ColumnEncoding | None

    def read(
        self, piece: Part
    ) -> tuple[list[Field], Field, Floats | None, Floats | None, Field | None]:
        """Returns the features, the target, the weights, the counts and the groups or times."""
        raw, columns = self.selection.raw([piece]), [*self.columns, self.target]
        cells: dict[str, Any] = {column.name: column for column in raw.columns}
        cells |= {field.name: field for field in self.selection.texts_of(raw)}
        *fields, answers = read_known(columns, cells, self.selection.options.date_order)
        for field, known in zip(fields, self.columns, strict=True):
            refuse_other_order(field, known.form)
        return (
            fields,
            answers,
            *self.selection.weights(raw, answers),
            self.selection.by(raw, self.by),
        )

    def tally(self, number: int, piece: Part) -> _Tallies:
        fields, answers, weights, _, _ = self.read(piece)
        usable, counts = is_usable(answers, weights)
        rows = slice(None) if usable.all() else usable
        tallies = [Tally.of(field, rows, weights) for field in (*fields, answers)]
        numbers = Answers.of(answers.values[rows], None if weights is None else weights[rows])
        end = self.selection.origin.place(int(piece.lines[-1]))
        return _Tallies(tallies, numbers, counts, sums_of([answers, *fields], end))

    def encode(self, piece: Part) -> Encoded:
        fields, answers, weights, counts, by = self.read(piece)
        if not (usable := is_usable(answers, weights)[0]).all():
            fields, answers = [field.select(usable) for field in fields], answers.select(usable)
        targets = target_values(answers)
        if self.target.parts and len(targets):
            targets = spelled_like(targets, self.target.levels)
        features = encode(self.columns, fields, by_column=True)
        return Encoded(
            features,
            targets,
            None if weights is None else weights[usable],
            piece.lines[usable],
            by.values[usable] if by else None,
            None if counts is None else counts[usable],
        )


class _Tallies(NamedTuple):
    # The target's is the last.
    columns: list[Tally]
    answers: Answers
    counts: NDArray[Any]
    sums: Sums

    def joined(self, later: _Tallies) -> _Tallies:
        for tally, more in zip(self.columns, later.columns, strict=True):
            tally.add(more)
        answers, sums = self.answers.joined(later.answers), self.sums.joined(later.sums)
        return _Tallies(self.columns, answers, self.counts + later.counts, sums)


def table_stream(selection: Selection, pieces: Pieces, notes: list[Note]) -> Stream:
    size = int(
        np.clip(
            _SAMPLE_CELLS // (len(selection.positions) + 100 * len(selection.texts)), *_SAMPLE_ROWS
        )
    )
    typed = selection.typed([_sample(pieces.map(partial(_drawn, size)), size)], notes)
    fields = selection.without_identifiers(typed.fields, _counts_if_distinct, notes)
    kinds = [
        replace(ColumnEncoding.like(field), parts=list(field.levels))
        for field in (*fields, typed.answers)
    ]
    reader = _Reader(
        selection, kinds[:-1], kinds[-1], ColumnEncoding.like(typed.by) if typed.by else None
    )
    (*columns, target), answers, counts, sums = reduce(_Tallies.joined, pieces.map(reader.tally))
    sums.refuse_total()
    joined = {
        tally.column.name: tally.join_spellings()
        for tally in (*columns, target)
        if isinstance(tally, Levels)
    }
    fields = [replace(field, joined=joined.get(field.name, ())) for field in fields]
    note_dropped(typed.answers.name, counts, notes)
    tallies, rows = {tally.column.name: tally for tally in columns}, int(counts[0])
    levels = {name: tally for name, tally in tallies.items() if isinstance(tally, Levels)}
    fields = _without_rare_levels(selection, fields, levels, notes)
    notes += notes_on_features(fields, [tallies[field.name].blanks for field in fields])
    encodings, labels = [tallies[field.name].encoding() for field in fields], target.encoding()
    if selection.roles.penalty_is_chosen:
        encodings = [encoding.evened(rows) for encoding in encodings]
    if labels.kind == "category":
        answers = Answers(np.array(labels.parts), np.array(labels.fills))
    schema = selection.schema(labels.name).with_columns(encodings)
    reader = replace(reader, columns=encodings, target=labels)
    return Stream(
        pieces,
        schema,
        rows,
        answers,
        reader.encode,
        np.sort(typed.by.values if typed.by else []),
        typed.declares_classes,
        typed.boolean,
        selection.origin.place,
        typed.order,
    )


def _counts_if_distinct(sample: Field) -> Indices | None:
    """Where a sample's values repeat at all, only the whole file tells how often they do."""
    counts = sample.level_counts()
    return counts if len(counts) >= _ALL_DISTINCT * counts.sum() else None


def _without_rare_levels(
    selection: Selection, fields: list[Field], tallies: dict[str, Levels], notes: list[Note]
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


def _drawn(size: int, number: int, piece: Part) -> tuple[Part, Floats]:
    return _luckiest(piece, np.random.default_rng(number).random(len(piece.lines)), size)


def _luckiest(part: Part, lots: Floats, size: int) -> tuple[Part, Floats]:
    """The rows with the lowest lots, and for each column the first with a number or a word.

    Each stray word among numbers is there too, so that one refusal can list them all.
    """
    rows, columns = np.divmod(part.word_places, max(part.numbers.shape[1], 1))
    with_word = rows[np.unique(columns, return_index=True)[1]]
    first_numbers = np.isnan(part.numbers).argmin(axis=0)
    has_numbers = ~np.isnan(part.numbers[first_numbers, np.arange(len(first_numbers))])
    among = np.flatnonzero(has_numbers[columns])
    among = among[np.isnan(part.numbers[rows[among], columns[among]])]
    strays = pl.DataFrame({"row": rows[among], "column": columns[among], "word": part.words[among]})
    strays = strays.unique(["column", "word"], keep="first", maintain_order=True)
    with_stray = strays.group_by("column").head(_MOST_STRAYS)["row"].to_numpy()
    lowest = np.argpartition(lots, min(size, len(lots)) - 1)[:size]
    picked = reduce(np.union1d, [lowest, with_word, with_stray, first_numbers])
    return part.rows(picked), lots[picked]


def _sample(drawn: Iterable[tuple[Part, Floats]], size: int) -> Part:
    def joined(a: tuple[Part, Floats], b: tuple[Part, Floats]) -> tuple[Part, Floats]:
        return _luckiest(Part.joined([a[0], b[0]]), np.append(a[1], b[1]), size)

    return reduce(joined, drawn)[0]


def libsvm_stream(pieces: Pieces) -> Stream:
    used, rows, answers = np.zeros(0, np.int32), 0, Answers(np.zeros(0), np.zeros(0))
    for indices, labels in pieces.map(
        lambda _, lines: (np.unique(lines.indices), lines.checked_labels())
    ):
        used, rows = np.union1d(used, indices), rows + len(labels)
        answers = answers.joined(Answers.of(labels, None))
    columns = columns_for(used[0], used[-1], used if 2 * len(used) < used[-1] else None)
    return Stream(
        pieces,
        Schema(TARGET, numbered=columns),
        rows,
        answers,
        partial(_of_lines, columns),
        np.zeros(0),
    )


def _of_lines(columns: Numbered, lines: Lines) -> Encoded:
    return Encoded(lines.matrix(columns), lines.labels, None, lines.numbers, None)
