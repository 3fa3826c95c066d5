"""A table in pieces, which need not fit in memory together."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any, TypeVar

from gradrace.base.spill import Spill
from gradrace.tables.formats.libsvm import Lines
from gradrace.tables.formats.table import Part

T = TypeVar("T")
Piece = TypeVar("Piece", Part, Lines)

# In memory a table is held as it was read, as it is encoded, and as a part of that.
_COPIES = 3
_LARGEST_PIECE, _SMALLEST_PIECE = 2**25, 2**16
_PIECES_IN_BUDGET = 24


class Pieces(ABC):
    """A table's pieces, wherever they are kept."""

    @abstractmethod
    def map(self, work: Callable[[int, Any], T]) -> Iterator[T]:
        """Yields `work(number, piece)` for each piece in order. The work may run elsewhere."""


class SpilledPieces(Pieces):
    """Pieces that are parsed once, and kept on disk."""

    def __init__(self, parts: Iterable[Piece], memory: int) -> None:
        self._spill, self._places = Spill(), []
        for piece in in_pieces(parts, memory):
            self._kind: Any = type(piece)
            self._places.append(list(map(self._spill.put, piece.arrays())))

    def map(self, work: Callable[[int, Any], T]) -> Iterator[T]:
        for at, places in enumerate(self._places):
            yield work(at, self._kind.from_arrays(list(map(self._spill.get, places))))

    def close(self) -> None:
        self._spill.close()


def in_pieces(parts: Iterable[Piece], memory: int) -> Iterator[Piece]:
    """Yields the parts, with small ones joined."""
    piece_size = min(max(memory // _PIECES_IN_BUDGET, _SMALLEST_PIECE), _LARGEST_PIECE)
    waiting, size = list[Piece](), 0
    for part in parts:
        waiting.append(part)
        size += part.encoded_bytes
        if size >= piece_size / 2:
            yield type(part).joined(waiting)
            waiting, size = [], 0
    if waiting:
        yield type(waiting[0]).joined(waiting)


def fits(size: float, memory: int) -> bool:
    return _COPIES * size <= memory


def read_ahead(parts: Iterator[Piece], memory: int) -> tuple[Iterator[Piece], bool]:
    """Returns the same parts, and whether they fit in memory. It reads no more than fits."""
    held, size = deque[Piece](), 0
    for part in parts:
        held.append(part)
        size += part.encoded_bytes
        if not fits(size, memory):
            break
    # Each part is let go as it is handed on, so that its memory is freed.
    return chain((held.popleft() for _ in range(len(held))), parts), fits(size, memory)


def in_groups(parts: Iterator[Piece], memory: int) -> Iterable[Iterable[Piece]]:
    """Returns all the parts as one group if they fit in memory, and else a group a piece."""
    parts, fitting = read_ahead(parts, memory)
    return [parts] if fitting else ([piece] for piece in in_pieces(parts, memory))
