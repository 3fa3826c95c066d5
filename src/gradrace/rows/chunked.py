"""Rows that lie on disk or on other machines, and are worked through a chunk at a time."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from gradrace.base.arrays import Array, is_sparse
from gradrace.rows.dense import DenseRows
from gradrace.rows.rows import Chunk, Picker, Rows
from gradrace.rows.scaling import Scaling
from gradrace.rows.sparse import SparseRows

T = TypeVar("T")

_TYPICAL_ROWS, _TYPICAL_CELLS = 2**14, 2**21


class Arrays(NamedTuple):
    """The plain arrays of one chunk, as a store holds them."""

    features: Any
    # Numbers, or the codes of classes.
    targets: Array
    weights: Array | None
    tags: Array | None = None
    counts: Array | None = None

    def rows(self, picked: Array | slice) -> Arrays:
        return Arrays(*(None if array is None else array[picked] for array in self))  # type: ignore[arg-type]


class Store(ABC):
    """Holds chunks. Each is known by a handle, which means something to the store alone."""

    # Whether chunks are worked on at the same time, and not one after the other.
    parallel = False

    @abstractmethod
    def map(self, work: Callable[[int, Arrays], T], handles: Sequence[Any]) -> Iterator[T]:
        """Yields the work's result for each chunk, in order. It also gets the chunk's number."""

    def load(self, handle: Any, coming: Any) -> Arrays:
        """Returns one chunk. `coming` is likely to be asked for next."""
        return next(self.map(lambda _, arrays: arrays, [handle]))


class ChunkedRows(Rows):
    """Rows that lie in a store, on disk or on workers, and are visited chunk by chunk."""

    set_aside = True

    def __init__(
        self,
        store: Store,
        handles: Sequence[Any],
        sizes: Sequence[int],
        columns: int,
        mean_weight: float,
        counts_words: Array | None,
        picker: Picker | None = None,
    ) -> None:
        self.store, self.handles, self._sizes = store, handles, sizes
        self.scaling, self.counts_words = Scaling.none(columns), counts_words
        self.mean_weight, self.parallel = mean_weight, store.parallel
        self._picker = picker
        self._typical = next(store.map(partial(_typical, self._maker), handles[:1]))

    @property
    def sizes(self) -> Sequence[int]:
        return self._sizes

    @property
    def first(self) -> Chunk:
        return _chunk(self.scaling, self.counts_words, self.mean_weight, None, self._typical)

    def map(self, work: Callable[[Chunk], T]) -> Iterator[T]:
        return self.map_numbered(lambda _, chunk: work(chunk))

    def where(self, picker: Picker) -> ChunkedRows | None:
        def size(rows: Chunk) -> tuple[int, float]:
            return (picked.count, picked.weight) if (picked := rows.where(picker)) else (0, 0.0)

        sizes, weights = np.array(list(self.map(size))).T
        if not sizes.any():
            return None
        return ChunkedRows(
            self.store,
            [self.handles[at] for at in np.flatnonzero(sizes).tolist()],
            sizes[sizes > 0].astype(int).tolist(),
            self.columns,
            float(weights.sum() / sizes.sum()),
            self.counts_words,
            partial(_both, self._picker, picker),
        ).with_scaling(self.scaling)

    def map_numbered(self, work: Callable[[int, Chunk], T]) -> Iterator[T]:
        make = self._maker
        return self.store.map(lambda number, arrays: work(number, make(arrays)), self.handles)

    def chunk(self, number: int) -> Chunk:
        coming = self.handles[(number + 1) % len(self.handles)]
        return self._maker(self.store.load(self.handles[number], coming))

    @property
    def _maker(self) -> Callable[[Arrays], Chunk]:
        return partial(_chunk, self.scaling, self.counts_words, self.mean_weight, self._picker)

    def __getstate__(self) -> dict[str, Any]:
        """Leaves the rows out, so that work which travels to a chunk takes only what is known."""
        one_row = self._typical.rows(slice(1))
        return vars(self) | {"store": None, "handles": (), "_typical": one_row}

    def __copy__(self) -> ChunkedRows:
        twin = object.__new__(ChunkedRows)
        twin.__dict__.update(vars(self))
        return twin


def recoded(rows: Rows, features_of: Callable[[Chunk], Array], columns: int) -> Rows:
    """Returns the same rows with other features, unscaled. Chunks get them as they are loaded."""
    if not isinstance(rows, ChunkedRows):
        return _chunk(Scaling.none(columns), None, None, None, _recoded(features_of, rows.first))
    store = _Recoding(rows.store, rows._maker, features_of)
    return ChunkedRows(store, rows.handles, rows.sizes, columns, rows.mean_weight, None)


def _recoded(features_of: Callable[[Chunk], Array], rows: Chunk) -> Arrays:
    others = Arrays(None, rows.targets, rows.weights, rows.tags, rows.counts).rows(rows.used())
    return others._replace(features=features_of(rows))


class _Recoding(Store):
    """Another store's chunks, with features that are worked out from theirs."""

    def __init__(
        self, store: Store, make: Callable[[Arrays], Chunk], features_of: Callable[[Chunk], Array]
    ) -> None:
        self._store, self.parallel = store, store.parallel
        self._recode: Callable[[Arrays], Arrays] = lambda arrays: _recoded(
            features_of, make(arrays)
        )

    def map(self, work: Callable[[int, Arrays], T], handles: Sequence[Any]) -> Iterator[T]:
        recode = self._recode
        return self._store.map(lambda number, arrays: work(number, recode(arrays)), handles)

    def load(self, handle: Any, coming: Any) -> Arrays:
        return self._recode(self._store.load(handle, coming))


def _typical(make: Callable[[Arrays], Chunk], _: int, arrays: Arrays) -> Arrays:
    rows = make(arrays)
    most = _TYPICAL_CELLS * len(arrays.targets) // max(arrays.features.size, 1) + 1
    return arrays.rows(rows.used(rows.spread_out(min(_TYPICAL_ROWS, most))))


def _both(first: Picker | None, second: Picker, rows: Chunk) -> Array:
    if not first:
        return second(rows)
    flags = first(rows).copy()
    flags[flags] = second(rows.where(first) or rows)
    return flags


def _chunk(
    scaling: Scaling,
    counts_words: Array | None,
    mean_weight: float | None,
    picker: Picker | None,
    arrays: Arrays,
) -> Chunk:
    kind = SparseRows if is_sparse(arrays.features) else DenseRows
    features, targets, weights, tags, counts = arrays
    rows = kind(features, targets, scaling, None, weights, counts_words, mean_weight, tags, counts)
    return (picker and rows.where(picker)) or rows
