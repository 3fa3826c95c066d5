"""What a user's loaders hold besides their batches: an epoch's number, and worker processes."""

import gc
import multiprocessing
import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any

import numpy as np

# How deep a data set's own generators are sought, and the longest list that is looked into.
_DEPTH, _LONGEST_LIST = 5, 100


def parts_of(*loaders: Any) -> list[Any]:
    """Returns the loaders, their samplers and their data sets, each once."""
    keys = "sampler", "batch_sampler", "dataset"
    inner = [getattr(loader, key, None) for loader in loaders for key in keys]
    parts = [*loaders, *inner, *(getattr(part, "sampler", None) for part in inner)]
    return list({id(part): part for part in parts if part is not None}.values())


def set_epoch(loader: Any, epoch: int) -> None:
    """Tells a loader's parts the epoch. Otherwise a `DistributedSampler` repeats one order."""
    for part in parts_of(loader):
        if hasattr(part, "set_epoch"):
            part.set_epoch(epoch)


@contextmanager
def borrowed(*loaders: Any) -> Iterator[None]:
    """Afterwards puts the loaders back at the epoch that they were at, with no new workers.

    Their own generators of NumPy's and Python's get their state back too.
    """
    with ExitStack() as afterwards:
        afterwards.callback(_end_workers, set(multiprocessing.active_children()))
        for held in _held_by(parts_of(*loaders)):
            if isinstance(held, np.random.Generator):
                afterwards.callback(setattr, held.bit_generator, "state", held.bit_generator.state)
            elif isinstance(held, np.random.RandomState):
                afterwards.callback(held.set_state, held.get_state(legacy=False))
            elif type(held) is random.Random:
                afterwards.callback(held.setstate, held.getstate())
        for part in parts_of(*loaders):
            if hasattr(part, "set_epoch"):
                afterwards.callback(part.set_epoch, _epoch_of(part))
                part.set_epoch(0)
            if getattr(part, "persistent_workers", False) and hasattr(part, "_iterator"):
                # Its own workers wait, with their random state untouched.
                afterwards.callback(setattr, part, "_iterator", part._iterator)
                part._iterator = None
        yield


def _held_by(parts: list[Any]) -> list[Any]:
    """Returns these objects and what they hold, such as a subset's data set and its transforms."""
    found: dict[int, Any] = {}
    for _ in range(_DEPTH + 1):
        new = {id(one): one for one in parts if id(one) not in found}
        found |= new
        parts = [inner for one in new.values() for inner in _contents(one)]
    return list(found.values())


def _contents(value: Any) -> list[Any]:
    """Returns the items of a short list, or the attributes of an object."""
    if isinstance(value, list | tuple):
        return list(value) if len(value) <= _LONGEST_LIST else []
    if isinstance(value, type | ModuleType) or not hasattr(value, "__dict__"):
        return []
    return list(vars(value).values())


def _epoch_of(part: Any) -> int:
    """Returns its epoch, by the names that torch, datasets and accelerate have for it."""
    values = (getattr(part, name, None) for name in ("epoch", "_epoch", "iteration"))
    return next((value for value in values if isinstance(value, int)), 0)


def _end_workers(earlier: set[Any]) -> None:
    """Ends new workers by collecting their iterator, which a caught error's traceback may hold."""
    if not earlier.issuperset(multiprocessing.active_children()):
        gc.collect()
