"""Shuffled rows in a temporary file, dealt into chunks that are read one ahead."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np

from gradrace.base.arrays import Array, is_sparse
from gradrace.base.spill import Place, Spill
from gradrace.kernels.threads import Workers
from gradrace.rows.chunked import Arrays, Store

T = TypeVar("T")


@dataclass(frozen=True)
class Segment:
    """Shuffled rows in a spill. Sparse ones have their starts, indices and values."""

    features: tuple[Place, ...]
    targets: Place
    weights: Place | None
    tags: Place | None
    counts: Place | None
    columns: int

    @classmethod
    def put(cls, spill: Spill, arrays: Arrays) -> Segment:
        matrix, parts = arrays.features, [arrays.features]
        if is_sparse(matrix):
            parts = [matrix.indptr.astype(np.int64), matrix.indices.astype(np.int32), matrix.data]
        weights, tags, counts = (None if each is None else spill.put(each) for each in arrays[2:])
        features = tuple(map(spill.put, parts))
        return cls(features, spill.put(arrays.targets), weights, tags, counts, matrix.shape[1])

    @property
    def count(self) -> int:
        return self.targets.shape[0]

    @property
    def nbytes(self) -> int:
        places = (*self.features, self.targets)
        return sum(int(np.prod(place.shape)) * np.dtype(place.dtype).itemsize for place in places)


@dataclass(frozen=True, eq=False)
class Share:
    """One of `count` equal shares of every segment: a fair sample, however the file was sorted."""

    segments: Sequence[Segment]
    number: int
    count: int

    def _ranges(self) -> Iterator[tuple[Segment, int, int]]:
        before = 0
        for segment in self.segments:
            # The rows are dealt as if in turn, so that all shares come out equal.
            first, stop = (
                _dealt(before + segment.count, at, self.count) - _dealt(before, at, self.count)
                for at in (self.number, self.number + 1)
            )
            before += segment.count
            yield segment, first, stop

    def read(self, get: Callable[..., Array]) -> Arrays:
        ranges = list(self._ranges())

        def column(place: Callable[[Segment], Any]) -> Array:
            return get(*(place(segment).rows(first, stop) for segment, first, stop in ranges))

        targets, head = column(lambda segment: segment.targets), self.segments[0]
        weights = column(lambda segment: segment.weights) if head.weights else None
        tags = column(lambda segment: segment.tags) if head.tags else None
        counts = column(lambda segment: segment.counts) if head.counts else None
        if len(head.features) == 1:
            features = column(lambda segment: segment.features[0])
            return Arrays(features, targets, weights, tags, counts)
        from scipy.sparse import csr_array

        starts = [get(one.features[0].rows(first, stop + 1)) for one, first, stop in ranges]
        spans = [(one, at[0], at[-1]) for one, at in zip(self.segments, starts, strict=True)]
        indices = get(*(segment.features[1].rows(first, stop) for segment, first, stop in spans))
        values = get(*(segment.features[2].rows(first, stop) for segment, first, stop in spans))
        joined = np.concatenate([[0], *map(np.diff, starts)]).cumsum().astype(np.int32)
        matrix = csr_array((values, indices, joined), (len(targets), head.columns))
        return Arrays(matrix, targets, weights, tags, counts)


def _dealt(rows: int, shares: int, count: int) -> int:
    """Returns how many rows go to the first `shares`, if all are dealt in turn to `count`."""
    return rows // count * shares + min(rows % count, shares)


def shares_of(segments: Sequence[Segment], chunk_bytes: int) -> list[Share]:
    rows = sum(segment.count for segment in segments)
    size = sum(segment.nbytes for segment in segments)
    count = min(-(-size // chunk_bytes), rows)
    return [Share(segments, number, count) for number in range(count)]


class DiskStore(Store):
    """Reads the next chunk while one is in use."""

    def __init__(self, spill: Spill) -> None:
        self._spill, self._reader = spill, Workers(1)
        self._ready: dict[Share, Future[Arrays]] = {}

    def map(self, work: Callable[[int, Arrays], T], handles: Sequence[Share]) -> Iterator[T]:
        for at, share in enumerate(handles):
            yield work(at, self.load(share, handles[(at + 1) % len(handles)]))

    def load(self, handle: Share, coming: Share) -> Arrays:
        ready, wanted = self._ready, (handle, coming)
        self._ready = {share: ready[share] for share in wanted if share in ready}
        for share in wanted:
            if share not in self._ready:
                self._ready[share] = self._reader.submit(partial(share.read, self._spill.get))
        return self._ready[handle].result()
