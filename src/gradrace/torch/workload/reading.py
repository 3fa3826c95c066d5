"""Counts a loader's batches, records those of a generator, and changes their size."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextlib import suppress
from itertools import islice
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from gradrace.base.errors import InputError
from gradrace.base.memory import memory_budget
from gradrace.torch.workload.tensors import bytes_in

_LOADER_OPTIONS = (
    *("num_workers", "collate_fn", "pin_memory", "drop_last", "timeout", "worker_init_fn"),
    *("multiprocessing_context", "generator", "prefetch_factor", "persistent_workers"),
)
# How long a loader without a length is read to count its batches.
COUNTING_SECONDS = 30
# A loader without a length is taken to be endless after so many batches.
MOST_COUNTED = 20_000
# The batches that are kept of a validation loader that can be read only once.
_HELD_OUT_BATCHES = 1000


def counted(loader: Any, rows_of: Callable[[Any], int], most: int) -> tuple[int, int] | None:
    """Returns a loader's batches and rows.

    Returns None if it has no length, and goes on beyond `most` batches or the time allowed.
    """
    if isinstance(getattr(loader, "sampler", None), Sized) and getattr(loader, "batch_size", None):
        return len(loader), min(len(loader.sampler), len(loader) * loader.batch_size)
    sizes, deadline = [], time.monotonic() + COUNTING_SECONDS
    with suppress(TypeError):
        most, deadline = len(loader) + most, math.inf
    for batch in loader:
        sizes.append(rows_of(batch))
        if len(sizes) > most or time.monotonic() > deadline:
            return None
    return len(sizes), sum(sizes)


def repeatable(training: Any, validation: Any, most: int | None, memory: Any) -> tuple[Any, Any]:
    """Returns loaders that can be read again, by keeping up to `most` of a generator's batches."""
    room = memory_budget(memory) // 4
    if isinstance(training, Iterator):
        if not most:
            raise InputError("train_loader can be read only once. Give steps=, or a DataLoader.")
        training = _recorded("train_loader", islice(training, most), room)
    if isinstance(validation, Iterator):
        validation = _recorded("validation_loader", islice(validation, _HELD_OUT_BATCHES), room)
    return training, validation


def _recorded(name: str, batches: Iterable[Any], room: int) -> list[Any]:
    kept = []
    for batch in batches:
        kept.append(batch)
        room -= bytes_in(dict(batch) if isinstance(batch, Mapping) else batch)
        if room < 0:
            raise InputError(
                "{name} can be read only once, and its batches do not fit in memory. "
                "Give a DataLoader, or another object that can be iterated again.",
                name=name,
            )
    return kept


def with_batch_size(loader: Any, size: int, sampler: Any = None) -> Any:
    """Returns a loader of the same rows in batches of this size, in its order or the sampler's."""
    if type(loader) is not DataLoader or loader.batch_size is None:
        raise InputError("to set the batch size, train_loader must be a DataLoader that has one.")
    kept = {name: getattr(loader, name) for name in _LOADER_OPTIONS}
    if sampler is None and not isinstance(loader.dataset, IterableDataset):
        sampler = loader.sampler
    return DataLoader(loader.dataset, size, sampler=sampler, **kept)
