"""Arrays put aside on disk while a job needs them."""

import math
import os
import tempfile
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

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
        row = math.prod(self.shape[1:]) * np.dtype(self.dtype).itemsize
        return Place(self.offset + first * row, self.dtype, (stop - first, *self.shape[1:]))


class Spill:
    """Unless it is `shared`, the file has no name, and so can never be left behind."""

    def __init__(self, shared: bool = False) -> None:
        make: Any = tempfile.NamedTemporaryFile if shared else tempfile.TemporaryFile
        with explained():
            self._file: IO[bytes] = make(buffering=0, prefix="gradrace-", suffix=".rows")
        self.close, self._busy = weakref.finalize(self, self._file.close), threading.Lock()
        _open.add(self)
        if shared:
            self.path = Path(self._file.name)
            _lock(self._file)
            _remove_orphans(self.path.parent)

    def put(self, array: NDArray[Any]) -> Place:
        left = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
        with self._busy, explained():
            place = Place(self._file.seek(0, os.SEEK_END), array.dtype.str, array.shape)
            while left:
                left = left[self._file.write(left) :]
        return place

    def get(self, *places: Place) -> NDArray[Any]:
        with self._busy:
            return read_places(self._file, *places)


def read_places(file: Any, *places: Place) -> NDArray[Any]:
    """The arrays at these places, one below the other."""
    first = places[0]
    joined = np.empty((sum(own.shape[0] for own in places), *first.shape[1:]), first.dtype)
    room = joined.reshape(-1).view(np.uint8).data
    for place in places:
        size = math.prod(place.shape) * joined.itemsize
        file.seek(place.offset)
        if file.readinto(room[:size]) < size:
            raise InputError("a temporary file was cut short while it was in use.")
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
            _lock(file)
            if path.stat().st_size:
                path.unlink()


def _lock(file: IO[bytes]) -> None:
    import fcntl

    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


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
