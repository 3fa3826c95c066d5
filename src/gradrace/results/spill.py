"""Arrays put aside on disk while a job needs them."""

import fcntl
import os
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradrace.results.errors import InputError

_open: "weakref.WeakSet[Spill]" = weakref.WeakSet()


@dataclass(frozen=True)
class Place:
    offset: int
    dtype: str
    shape: tuple[int, ...]

    def rows(self, first: int, stop: int) -> "Place":
        row = int(np.prod(self.shape[1:])) * np.dtype(self.dtype).itemsize
        return Place(self.offset + first * row, self.dtype, (stop - first, *self.shape[1:]))


class Spill:
    """Unless it is `shared`, the file has no name, and so can never be left behind."""

    def __init__(self, shared: bool = False) -> None:
        with explained():
            self._descriptor, name = tempfile.mkstemp(prefix="gradrace-", suffix=".rows")
        self.path, self._size = Path(name), 0
        if not shared:
            self.path.unlink()
        else:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX)
            _remove_orphans(self.path.parent)
        self.close = weakref.finalize(self, _remove, self._descriptor, self.path)
        _open.add(self)

    def put(self, array: NDArray[Any]) -> Place:
        place = Place(self._size, array.dtype.str, array.shape)
        left = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
        with explained():
            while left:
                written = os.pwrite(self._descriptor, left, self._size)
                left, self._size = left[written:], self._size + written
        return place

    def get(self, *places: Place) -> NDArray[Any]:
        return read_places(self._descriptor, *places)


def read_places(descriptor: int, *places: Place) -> NDArray[Any]:
    """The arrays at these places, one below the other."""
    first = places[0]
    joined = np.empty((sum(own.shape[0] for own in places), *first.shape[1:]), first.dtype)
    room = joined.reshape(-1).view(np.uint8).data
    for place in places:
        done, size = 0, int(np.prod(place.shape)) * joined.itemsize
        while done < size:
            if not (count := os.preadv(descriptor, [room[done:size]], place.offset + done)):
                raise InputError("a temporary file was cut short while it was in use.")
            done += count
        room = room[size:]
    return joined


def remove_all() -> None:
    """For an exit that skips Python's own clean-up."""
    for spill in list(_open):
        spill.close()


def _remove_orphans(folder: Path) -> None:
    """Those that no process has locked belonged to one that was killed."""
    for path in folder.glob("gradrace-*.rows"):
        with suppress(OSError), path.open("rb+") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if path.stat().st_size:
                path.unlink()


def _remove(descriptor: int, path: Path) -> None:
    os.close(descriptor)
    path.unlink(missing_ok=True)


@contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise InputError(
            f"cannot write a temporary file in {tempfile.gettempdir()}: {error.strerror}. "
            "Set TMPDIR to a folder with more room."
        ) from None
