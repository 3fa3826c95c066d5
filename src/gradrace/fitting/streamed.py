"""Turns a stream of rows into a problem. They are encoded, shuffled and dealt into chunks."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np

from gradrace.base.arrays import Array
from gradrace.base.spill import Spill
from gradrace.facts import data as facts
from gradrace.fitting.copies import NearCopies
from gradrace.fitting.data import Data, Prepared
from gradrace.fitting.examples import for_training
from gradrace.fitting.splits import Splitting, hold_out_in_chunks, later_than
from gradrace.fitting.storage import Storage
from gradrace.problems.data import Names, Task
from gradrace.problems.supervised import Examples, check_ranges, rows_of
from gradrace.rows.arrays import as_features
from gradrace.rows.chunked import Arrays, ChunkedRows, Store
from gradrace.rows.disk import DiskStore, Segment, shares_of
from gradrace.rows.rows import Chunk, Picker
from gradrace.tables.formats.pieces import SpilledPieces
from gradrace.tables.stream import Encoded, Stream

# The handles of some chunks in a store.
Handles = list[Any]


@dataclass(frozen=True)
class Dealer:
    """Encodes, tags and shuffles one piece of a stream, wherever that piece lies."""

    # How many sets of chunks the rows are dealt into.
    sides: ClassVar[int] = 1

    encode: Callable[[Any], Encoded]
    task: Task
    class_weight: Any
    names: Names
    splitting: Splitting
    seed: int
    times: Array
    rows: int
    has_tags: bool
    copies: NearCopies | None = None

    def __call__(self, number: int, piece: Any) -> list[Arrays]:
        """Returns the piece's rows for each side."""
        features, targets, weights, lines, keys, counts = self.encode(piece)
        if not len(targets):
            return [self._no_rows(features, weights, counts)] * self.sides
        task, names, tags = self.task, self.names, None
        examples = Examples(
            as_features(features), targets, names.columns, names.target, weights, counts=counts
        )
        rows = rows_of(for_training(examples, task, self.class_weight), task.classes)
        if self.has_tags:
            tags, _ = self.splitting.tags(
                rows, lines, keys, self.times, self.rows, task.loss, self.copies
            )
        arrays = Arrays(rows.features, rows.targets, rows.weights, tags, rows.counts)
        rng = np.random.default_rng([self.seed, number])
        return [arrays.rows(order) for order in self._orders(rows, rng)]

    def _orders(self, rows: Chunk, rng: np.random.Generator) -> list[Array]:
        """Returns the places of each side's rows, shuffled."""
        # Without this draw a seed would give another order, which no checkpoint would fit.
        rng.integers(2**62)
        return [rng.permutation(rows.count)]

    def _no_rows(self, features: Any, weights: Array | None, counts: Array | None) -> Arrays:
        """Returns an empty piece with the same arrays as the others."""
        classes = self.task.classes
        return Arrays(
            features,
            np.zeros(0, np.int32 if classes else np.float64),
            weights if self.class_weight is None else np.zeros(0),
            np.zeros((0, 2)) if self.has_tags else None,
            weights if classes else counts,
        )


class _Stored(NamedTuple):
    store: Store
    sides: list[Handles]
    # Those of all sides.
    rows: ChunkedRows


@dataclass(frozen=True)
class StreamedData(Data):
    """A table that does not fit in memory. Encodings come from all rows, held-out ones too."""

    _dealer_class: ClassVar[type[Dealer]] = Dealer

    stream: Stream
    storage: Storage

    @cached_property
    def answers(self) -> Examples:
        """One row for each of the target's values, with the total weight of that value."""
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
        rows, schema, share = self._rows, self.stream.schema, self.splitting.share
        if share is None:
            other = rows_of(self.validation_examples(self.answers, schema), self.task.classes)
            return Prepared(self.problem(rows, other, self._names), schema)
        if share and (found := self._prepared(*self._pickers(share))):
            return found
        self.refuse_empty_split()
        return self._all_rows

    def _pickers(self, share: float) -> tuple[Picker, Picker]:
        """Returns what picks the training rows of a chunk, and what picks its held-out rows."""
        by = self.splitting.by
        if by == "time":
            return later_than(self.splitting.latest(self.stream.times))
        classes = len(self.task.classes or ()) if by == "rows" else 0
        return hold_out_in_chunks(self._rows, share, classes, self.options.seed, by == "groups")

    @cached_property
    def _all_rows(self) -> Prepared:
        return Prepared(self.problem(self._rows, None, self._names), self.stream.schema)

    def _prepared(self, trains: Picker, is_held: Picker) -> Prepared | None:
        rows = self._rows
        problem = self._problem_of(rows.where(trains), rows.where(is_held), self._names)
        return Prepared(problem, self.stream.schema) if problem else None

    @property
    def _names(self) -> Names:
        return Names(self.stream.schema.features, self.stream.schema.target)

    @property
    def _rows(self) -> ChunkedRows:
        return self._stored.rows

    @cached_property
    def _stored(self) -> _Stored:
        """All rows in their chunks. The stream is used up by this."""
        stream = self.stream
        dealer = self._dealer_class(
            stream.encode,
            self.task,
            self._class_weight(),
            self._names,
            self.splitting,
            self.options.seed,
            stream.times,
            self.rows,
            has_tags=bool(self.is_scored or self.splitting.share),
        )
        stored = self._store(dealer)
        check_ranges(stored.rows, self._names)
        # Copies may lie far apart in the file, so only the shuffled rows can show them.
        if dealer.has_tags and (copies := self.near_copies(stored.rows.first, stream.schema)):
            stored = self._store(replace(dealer, copies=copies))
        if isinstance(stream.pieces, SpilledPieces):
            stream.pieces.close()
        note = facts.KeptOnWorkers if stored.store.parallel else facts.StreamedFromDisk
        self.notes.append(note(chunks=sum(map(len, stored.sides))))
        return stored

    def _store(self, dealer: Dealer) -> _Stored:
        store, sides = self._dealt(dealer)
        rows = self._rows_in(store, [handle for side in sides for handle in side])
        assert rows
        return _Stored(store, sides, rows)

    def _rows_in(self, store: Store, handles: Handles) -> ChunkedRows | None:
        """Returns the rows of those chunks that have any."""
        sizes, weights = np.reshape(list(store.map(_totals, handles)), (-1, 2)).T
        if not sizes.any():
            return None
        schema, used = self.stream.schema, np.flatnonzero(sizes)
        return ChunkedRows(
            store,
            [handles[at] for at in used],
            sizes[used].astype(int).tolist(),
            len(schema.features),
            float(weights.sum() / sizes.sum()),
            schema.counts_words,
        )

    def _class_weight(self) -> Any:
        """Returns the class weights, with `balanced` worked out, which no single piece could do."""
        given, classes, answers = self.options.class_weight, self.task.classes, self.stream.answers
        if not (classes and isinstance(given, str) and given.lower() == "balanced"):
            return given
        return dict(
            zip(classes, (1 / answers.totals[np.argsort(answers.values)]).tolist(), strict=True)
        )

    def _dealt(self, dealer: Dealer) -> tuple[Store, list[Handles]]:
        """Deals the rows into chunks. Returns where those lie, and each side's handles."""
        pieces, cluster = self.stream.pieces, self.storage.cluster
        if cluster:
            from gradrace.cluster.partitions import ClusterStore, FramePieces

            if isinstance(pieces, FramePieces):
                return ClusterStore(cluster), pieces.dealt(dealer, dealer.sides)
        assert isinstance(pieces, SpilledPieces)
        spill = Spill(shared=bool(cluster))
        segments = [
            [Segment.put(spill, arrays) for arrays in sides] for sides in pieces.map(dealer)
        ]
        shares = [shares_of(side, self.storage.chunk_bytes) for side in zip(*segments, strict=True)]
        if not cluster:
            return DiskStore(spill), list(shares)
        store = ClusterStore(cluster, spill)
        return store, [list(map(store.handle, side)) for side in shares]


def _totals(_: int, arrays: Arrays) -> tuple[int, float]:
    """Returns a chunk's number of rows and their total weight."""
    count = len(arrays.targets)
    return count, count if arrays.weights is None else float(arrays.weights.sum())
