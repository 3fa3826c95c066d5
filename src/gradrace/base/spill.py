"""Arrays put aside on disk while a job needs them."""

import math
import os
import tempfile
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from gradrace.base.errors import InputError, cause_of
from gradrace.base.files import owned_name, remove_leftovers

_open: "weakref.WeakSet[Spill]" = weakref.WeakSet()


@dataclass(frozen=True)
class Place:
    """Where an array lies in a spill."""

    offset: int
    dtype: str
    shape: tuple[int, ...]

    def rows(self, first: int, stop: int) -> "Place":
        """Returns the place of some of its rows."""
        row = math.prod(self.shape[1:]) * np.dtype(self.dtype).itemsize
        return Place(self.offset + first * row, self.dtype, (stop - first, *self.shape[1:]))


class Spill:
    """A file of arrays. Unless it is `shared` it has no name, and so can never be left behind."""

    def __init__(self, shared: bool = False) -> None:
        self.path: Path | None = None
        with explained():
            if shared:
                self.path = Path(tempfile.gettempdir(), f"{owned_name()}.rows")
                remove_leftovers(self.path.parent, "gradrace-*.rows")
                self._file: IO[bytes] = _for_the_group(self.path)
            else:
                self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self.close = weakref.finalize(self, _discard, self._file, self.path, os.getpid())
        self._busy = threading.Lock()
        _open.add(self)

    def published(self) -> Path:
        """Returns the shared file's path, once all of it is on disk for other machines to read."""
        assert self.path
        with self._busy, explained():
            os.fsync(self._file.fileno())
        return self.path

    def put(self, array: NDArray[Any]) -> Place:
        """Appends an array, and returns its place."""
        left = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
        with self._busy, explained():
            place = Place(self._file.seek(0, os.SEEK_END), array.dtype.str, array.shape)
            while left:
                left = left[self._file.write(left) :]
        return place

    def get(self, *places: Place) -> NDArray[Any]:
        """Returns the arrays at these places, one below the other."""
        with self._busy:
            return read_places(self._file, *places)


def read_places(file: Any, *places: Place) -> NDArray[Any]:
    """Returns the arrays at these places in an open file, one below the other."""
    first = places[0]
    joined = np.empty((sum(place.shape[0] for place in places), *first.shape[1:]), first.dtype)
    room = joined.reshape(-1).view(np.uint8).data
    for place in places:
        size = math.prod(place.shape) * joined.itemsize
        file.seek(place.offset)
        if file.readinto(room[:size]) < size:
            raise InputError("a temporary file was cut short while it was in use.")
        room = room[size:]
    return joined


def remove_all() -> None:
    """Closes every spill, for an exit that skips Python's own clean-up."""
    for spill in list(_open):
        spill.close()


def _for_the_group(path: Path) -> IO[bytes]:
    """Creates a file that its group may read, since workers may run under another account."""
    file = open(path, "xb+", 0, opener=partial(os.open, mode=0o600))  # noqa: SIM115
    # Some file systems have no permissions to set.
    with suppress(OSError):
        path.chmod(0o640)
    return file


def _discard(file: IO[bytes], path: Path | None, owner: int) -> None:
    file.close()
    # A fork leaves the file to its parent, and Windows refuses while a worker is reading.
    if path and owner == os.getpid():
        with suppress(OSError):
            path.unlink()


@contextmanager
def explained() -> Iterator[None]:
    """Turns a failure to write a temporary file into an error for the user."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise InputError(
            "cannot write a temporary file in {folder}: {cause}. "
            "Set TMPDIR to a folder with more room.",
            folder=tempfile.gettempdir(),
            cause=cause_of(error),
        ) from None
