"""A stream of rows into a problem: encoded, divided, shuffled, and dealt into chunks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from gradrace.base.arrays import Array
from gradrace.base.spill import Spill
from gradrace.base.wording import counted
from gradrace.fitting.copies import NearCopies
from gradrace.fitting.data import Data, Prepared, Storage
from gradrace.fitting.examples import for_training
from gradrace.fitting.splits import Splitting, hold_out, hold_out_in_chunks, later_than
from gradrace.problems.data import Names, Task
from gradrace.problems.supervised import Examples, check_ranges, rows_of
from gradrace.rows.arrays import as_features
from gradrace.rows.chunked import Arrays, ChunkedRows, Store
from gradrace.rows.disk import DiskStore, Segment, shares_of
from gradrace.rows.rows import Picker
from gradrace.tables.formats.pieces import SpilledPieces
from gradrace.tables.stream import Encoded, Stream


@dataclass(frozen=True)
class StreamedData(Data):
    """Encodings come from all rows, the held-out ones too."""

    stream: Stream
    storage: Storage

    @cached_property
    def answers(self) -> Examples:
        """A row for each of the target's values."""
        answers, schema = self.stream.answers, self.stream.schema
        return Examples(np.zeros(0), answers.values, schema.features, schema.target, answers.totals)

    @property
    def table(self) -> Stream:
        return self.stream

    @property
    def rows(self) -> int:
        return self.stream.rows

    @property
    def is_natural(self) -> bool:
        return False

    @cached_property
    def divided(self) -> Prepared:
        (training, held_out, whole), schema = self._sides, self.stream.schema
        if (share := self.splitting.share) is None:
            other = rows_of(self.validation_examples(self.answers, schema), self.task.classes)
            return Prepared(self.problem(whole, other, self._names), schema)
        if self.old_defaults:
            return Prepared(self.problem(training, held_out, self._names), schema)
        if share:
            by, classes = self.splitting.by, len(self.task.classes or ())
            if by == "time":
                sides = later_than(self.splitting.latest(self.stream.times))
            else:
                sides = hold_out_in_chunks(
                    whole, share, classes * (by == "rows"), self.options.seed, by == "groups"
                )
            if found := self._prepared(*sides):
                return found
        self.refuse_empty_split()
        return self._all_rows

    @cached_property
    def _all_rows(self) -> Prepared:
        return Prepared(self.problem(self._sides[2], None, self._names), self.stream.schema)

    def _prepared(self, trains: Picker, is_held: Picker) -> Prepared | None:
        rows = self._sides[2]
        problem = self._problem_of(rows.where(trains), rows.where(is_held), self._names)
        return Prepared(problem, self.stream.schema) if problem else None

    @property
    def _names(self) -> Names:
        return Names(self.stream.schema.features, self.stream.schema.target)

    @cached_property
    def _sides(self) -> tuple[ChunkedRows, ChunkedRows | None, ChunkedRows]:
        """The training rows, those held out, and all. Only 0.3.0 divided them as it dealt them."""
        stream, task = self.stream, self.task
        divide = _Divider(
            stream.encode,
            task,
            self._class_weight(),
            self._names,
            self.splitting,
            self.options.seed,
            stream.times,
            self.rows,
            bool(self.is_scored or self.splitting.share),
            self.old_defaults,
        )
        store, sides = self._dealt(divide)
        found = self._rows_in(store, sides)
        check_ranges(found[2], self._names)
        # Copies may lie far apart in the file, so only the shuffled rows can show them.
        if divide.has_tags and (copies := self.near_copies(found[2].first, stream.schema)):
            store, sides = self._dealt(replace(divide, copies=copies))
            found = self._rows_in(store, sides)
        if isinstance(stream.pieces, SpilledPieces):
            stream.pieces.close()
        where = "stay on the workers" if store.parallel else "are streamed from disk"
        self.notes.append(
            f"The rows do not fit in memory, so they {where}, in "
            f"{counted(sum(map(len, sides)), 'shuffled chunks')}."
        )
        return found

    def _rows_in(
        self, store: Store, sides: list[list[Any]]
    ) -> tuple[ChunkedRows, ChunkedRows | None, ChunkedRows]:
        # Each chunk's rows and weight.
        totals = [np.reshape(list(store.map(_totals, side)), (-1, 2)) for side in sides]

        def rows_in(*picked: int) -> ChunkedRows | None:
            handles = [handle for side in picked for handle in sides[side]]
            sizes, weights = np.concatenate([totals[side] for side in picked]).T
            if not sizes.any():
                return None
            handles, mean = (
                [handles[at] for at in np.flatnonzero(sizes)],
                weights.sum() / sizes.sum(),
            )
            counts, schema = sizes[sizes > 0].astype(int).tolist(), self.stream.schema
            return ChunkedRows(
                store, handles, counts, len(schema.features), float(mean), schema.counts_words
            )

        training = rows_in(0)
        assert training
        return training, rows_in(1), rows_in(0, 1) or training

    def _class_weight(self) -> Any:
        """No single piece can tell what is balanced."""
        given, classes, answers = self.options.class_weight, self.task.classes, self.stream.answers
        if not (classes and isinstance(given, str) and given.lower() == "balanced"):
            return given
        return dict(
            zip(classes, (1 / answers.totals[np.argsort(answers.values)]).tolist(), strict=True)
        )

    def _dealt(
        self, divide: Callable[[int, Any], Sequence[Arrays]]
    ) -> tuple[Store, list[list[Any]]]:
        """The handles of the training chunks, and of those held out."""
        pieces, cluster = self.stream.pieces, self.storage.cluster
        if cluster:
            from gradrace.cluster.partitions import ClusterStore, FramePieces

            if isinstance(pieces, FramePieces):
                return ClusterStore(cluster), pieces.dealt(divide, 2)
        assert isinstance(pieces, SpilledPieces)
        spill = Spill(shared=bool(cluster))
        segments = [
            [Segment.put(spill, arrays) for arrays in sides] for sides in pieces.map(divide)
        ]
        shares = [shares_of(side, self.storage.chunk_bytes) for side in zip(*segments, strict=True)]
        if not cluster:
            return DiskStore(spill), list(shares)
        store = ClusterStore(cluster, spill)
        return store, [list(map(store.handle, side)) for side in shares]


@dataclass(frozen=True)
class _Divider:
    encode: Callable[[Any], Encoded]
    task: Task
    class_weight: Any
    names: Names
    splitting: Splitting
    seed: int
    times: Array
    rows: int
    has_tags: bool
    old_defaults: bool
    copies: NearCopies | None = None

    def __call__(self, number: int, piece: Any) -> list[Arrays]:
        """A piece's training rows and its held-out rows, each shuffled."""
        features, targets, weights, lines, keys, counts = self.encode(piece)
        task, names, tags = self.task, self.names, np.zeros((0, 2)) if self.has_tags else None
        if not len(targets):
            codes = np.zeros(0, np.int32 if task.classes else np.float64)
            counts = weights if task.classes else counts
            weights = weights if self.class_weight is None else np.zeros(0)
            return [Arrays(features, codes, weights, tags, counts)] * 2
        examples = Examples(
            as_features(features), targets, names.columns, names.target, weights, counts=counts
        )
        rows = rows_of(for_training(examples, task, self.class_weight), task.classes)
        rng, share = np.random.default_rng([self.seed, number]), self.splitting.share or 0
        seed, held = int(rng.integers(2**62)), np.zeros(len(targets), bool)
        if self.has_tags:
            tags, _ = self.splitting.tags(
                rows, lines, keys, self.times, self.rows, task.loss, self.copies
            )
        if self.old_defaults:
            held = hold_out(None, rows.targets if task.classes else held.astype(int), share, seed)
        arrays = Arrays(rows.features, rows.targets, rows.weights, tags, rows.counts)
        return [arrays.rows(rng.permutation(np.flatnonzero(side))) for side in (~held, held)]


def _totals(_: int, arrays: Arrays) -> tuple[int, float]:
    count = len(arrays.targets)
    return count, count if arrays.weights is None else float(arrays.weights.sum())
