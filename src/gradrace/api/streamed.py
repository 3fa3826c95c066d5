"""A stream of rows into a problem: encoded, divided, shuffled, and dealt into chunks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from gradrace.api.building import built
from gradrace.api.data import Data
from gradrace.api.examples import for_training
from gradrace.api.site import Site
from gradrace.problems.arrays import as_features
from gradrace.problems.chunked import Arrays, ChunkedRows, Store
from gradrace.problems.data import DataProblem, Names, Task
from gradrace.problems.disk import DiskStore, Segment, shares_of
from gradrace.problems.rows import Rows
from gradrace.problems.supervised import Examples, hold_out, rows_of
from gradrace.results.errors import InputError
from gradrace.results.spill import Spill
from gradrace.results.wording import counted
from gradrace.tables.pieces import SpilledPieces
from gradrace.tables.schema import Schema
from gradrace.tables.stream import Encoded, Stream


@dataclass(frozen=True)
class StreamedData(Data):
    """Encodings come from all rows, the held-out ones too."""

    stream: Stream
    site: Site

    @cached_property
    def answers(self) -> Examples:
        """A row for each of the target's values."""
        own, schema = self.stream.answers, self.stream.schema
        return Examples(np.zeros(0), own.values, schema.features, schema.target, own.totals)

    @property
    def boolean(self) -> bool:
        return self.stream.boolean

    @property
    def rows(self) -> int:
        return self.stream.rows

    def divided(self, scores: bool = False) -> tuple[DataProblem, Schema | None]:
        return self._problems(scores, with_whole=False)[0], self.stream.schema

    def divided_and_whole(
        self, scores: bool = False
    ) -> tuple[DataProblem, DataProblem, Schema | None]:
        return *self._problems(scores, with_whole=True), self.stream.schema

    def _problems(self, scores: bool, with_whole: bool) -> tuple[DataProblem, DataProblem]:
        schema, task, share = self.stream.schema, self.task, self.share(scores)
        names = Names(schema.features, schema.target)
        divide = partial(
            _divided, self.stream.encode, task, self._class_weight(), names, share or 0, self.seed
        )
        store, sides = self._dealt(divide)
        # Each chunk's rows and weight.
        totals = [np.reshape(list(store.map(_totals, own)), (-1, 2)) for own in sides]

        def rows_in(*picked: int) -> ChunkedRows | None:
            handles = [own for side in picked for own in sides[side]]
            sizes, weights = np.concatenate([totals[side] for side in picked]).T
            if not sizes.any():
                return None
            handles, mean = (
                [handles[at] for at in np.flatnonzero(sizes)],
                weights.sum() / sizes.sum(),
            )
            counts = sizes[sizes > 0].astype(int).tolist()
            return ChunkedRows(
                store, handles, counts, len(names.columns), float(mean), schema.counts_words
            )

        training, held_out = rows_in(0), rows_in(1)
        assert training
        if share and not held_out and self.options.validation is not None:
            raise InputError(f"--validation {share:g} holds out none of the {self.rows} rows.")
        other: Rows | None = held_out
        if share is None:
            other = rows_of(self.validation_examples(self.answers, schema), task.classes)
        where = "stay on the workers" if store.parallel else "are streamed from disk"
        self.notes.append(
            f"The rows do not fit in memory, so they {where}, in "
            f"{counted(sum(map(len, sides)), 'shuffled chunks')}."
        )
        divided = built(training, other, task, names)
        if not (with_whole and held_out) or divided.is_network:
            return divided, divided
        whole = rows_in(0, 1)
        assert whole
        whole.moments = training.moments.joined(held_out.moments)
        return divided, built(whole, None, task, names)

    def _class_weight(self) -> Any:
        """No single piece can tell what is balanced."""
        given, classes, own = self.options.class_weight, self.task.classes, self.stream.answers
        if not (classes and isinstance(given, str) and given.lower() == "balanced"):
            return given
        return dict(zip(classes, (1 / own.totals[np.argsort(own.values)]).tolist(), strict=True))

    def _dealt(
        self, divide: Callable[[int, Any], Sequence[Arrays]]
    ) -> tuple[Store, list[list[Any]]]:
        """The handles of the training chunks, and of those held out."""
        pieces, cluster = self.stream.pieces, self.site.cluster
        if cluster:
            from gradrace.cluster.partitions import ClusterStore, FramePieces

            if isinstance(pieces, FramePieces):
                return ClusterStore(cluster), pieces.dealt(divide, 2)
        assert isinstance(pieces, SpilledPieces)
        spill = Spill(shared=bool(cluster))
        segments = [[Segment.put(spill, own) for own in sides] for sides in pieces.map(divide)]
        pieces.close()
        shares = [shares_of(own, self.site.chunk_bytes) for own in zip(*segments, strict=True)]
        if not cluster:
            return DiskStore(spill), list(shares)
        store = ClusterStore(cluster, spill)
        return store, [list(map(store.handle, own)) for own in shares]


def _divided(
    encode: Callable[[Any], Encoded],
    task: Task,
    class_weight: Any,
    names: Names,
    share: float,
    seed: int,
    number: int,
    piece: Any,
) -> list[Arrays]:
    """A piece's training rows and its held-out rows, each shuffled."""
    features, targets, weights = encode(piece)
    if not len(targets):
        codes = np.zeros(0, np.int32 if task.classes else np.float64)
        return [Arrays(features, codes, weights if class_weight is None else np.zeros(0))] * 2
    examples = Examples(as_features(features), targets, names.columns, names.target, weights)
    rows = rows_of(for_training(examples, task, class_weight), task.classes)
    rng = np.random.default_rng([seed, number])
    held = hold_out(targets, task.classes, share, int(rng.integers(2**62)))
    arrays = Arrays(rows.features, rows.targets, rows.weights)
    return [arrays.rows(rng.permutation(np.flatnonzero(own))) for own in (~held, held)]


def _totals(_: int, arrays: Arrays) -> tuple[int, float]:
    count = len(arrays.targets)
    return count, count if arrays.weights is None else float(arrays.weights.sum())
