"""Keeps data that does not fit on one worker in partitions on all of them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from gradrace.base.arrays import is_sparse
from gradrace.base.errors import InputError
from gradrace.base.spill import Spill, read_places
from gradrace.cluster.connection import Cluster
from gradrace.rows.chunked import Arrays, Store
from gradrace.rows.disk import Share
from gradrace.tables.formats.frames import frame_table
from gradrace.tables.formats.pieces import Pieces
from gradrace.tables.formats.table import Part
from gradrace.tables.selection import Selection

T = TypeVar("T")

# A partition draws on this many pieces, spread evenly over the table.
_MOST_MIXED = 16


class ClusterStore(Store):
    """Chunks of rows on the workers. A chunk's handle is the future of its arrays."""

    parallel = True

    def __init__(self, cluster: Cluster, spill: Spill | None = None) -> None:
        # The file must last for as long as a partition may have to be read again.
        self._cluster, self._spill = cluster, spill
        self._path = spill.published() if spill else None

    def map(self, work: Callable[[int, Arrays], T], handles: Sequence[Any]) -> Iterator[T]:
        return _mapped(self._cluster, work, handles)

    def handle(self, share: Share) -> Any:
        """Has a worker read its share of the spill, and returns that chunk's handle."""
        assert self._path
        return self._cluster.submit(partial(_read, self._path, share))


class FramePieces(Pieces):
    """The partitions of a Dask data frame."""

    def __init__(
        self, cluster: Cluster, frame: Any, lengths: Sequence[int], selection: Selection
    ) -> None:
        self._cluster, before = cluster, np.cumsum([0, *lengths]).tolist()
        partitions = cluster.client.compute(frame.to_delayed())
        self._pieces = [
            cluster.submit(partial(_piece, selection, before[at]), partition)
            for at, partition in enumerate(partitions)
            if lengths[at]
        ]

    def map(self, work: Callable[[int, Any], T]) -> Iterator[T]:
        return _mapped(self._cluster, work, self._pieces)

    def dealt(self, divide: Callable[[int, Part], Sequence[Arrays]], sides: int) -> list[list[Any]]:
        """Returns, for each side that `divide` makes, chunks that mix the shuffled pieces."""
        submit = self._cluster.submit
        divided = [submit(partial(divide, at), piece) for at, piece in enumerate(self._pieces)]
        stride = -(-len(divided) // _MOST_MIXED)
        groups = [divided[first::stride] for first in range(stride)]

        def mixed(side: int, at: int, group: list[Any]) -> Any:
            take = partial(_slice, side, at, len(group))
            return submit(_joined, *(submit(take, piece) for piece in group))

        shares = [(at, group) for group in groups for at in range(len(group))]
        return [[mixed(side, at, group) for at, group in shares] for side in range(sides)]


def _mapped(cluster: Cluster, work: Callable[[int, Any], T], futures: Sequence[Any]) -> Iterator[T]:
    return cluster.results([cluster.submit(partial(work, at), f) for at, f in enumerate(futures)])


def _read(path: Path, share: Share) -> Arrays:
    try:
        with path.open("rb") as file:
            return share.read(partial(read_places, file))
    except FileNotFoundError:
        raise InputError(
            "a worker cannot see {folder}, where the rows wait. Set TMPDIR to a folder that "
            "all machines share, or give a Dask data frame.",
            folder=path.parent,
        ) from None
    except PermissionError:
        raise InputError(
            "a worker may not read {path}, where the rows wait. Run the workers under an account "
            "in that file's group, or give a Dask data frame.",
            path=path,
        ) from None


def _piece(selection: Selection, before: int, frame: Any) -> Part:
    part = Part.joined(list(selection.parts(frame_table(frame, selection.options, []))))
    return replace(part, lines=part.lines + before)


def _slice(side: int, number: int, count: int, divided: Sequence[Arrays]) -> Arrays:
    return divided[side].rows(np.arange(number, len(divided[side].targets), count))


def _joined(*parts: Arrays) -> Arrays:
    from scipy.sparse import vstack

    features, targets, *others = zip(*parts, strict=True)
    return Arrays(
        vstack(features, format="csr") if is_sparse(features[0]) else np.concatenate(features),
        np.concatenate(targets),
        *(None if parts[0] is None else np.concatenate(parts) for parts in others),
    )
