"""Moves a batch to the model's device, all but what must stay on the CPU."""

import copy
import inspect
import re
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import KeyPath, keystr, tree_leaves_with_path, tree_map_with_path

from gradrace.torch.workload.batches import Batch
from gradrace.torch.workload.tensors import has_labels

_LENGTHS = re.compile(r"(?<![a-z])(seq)?len(gth)?s?(?![a-z])")


def _can_move(value: Any) -> bool:
    return callable(getattr(value, "to", None))


def moves_itself(value: Any) -> bool:
    """Returns whether it has a `to` of its own, as a `PackedSequence` or a batch of graphs has."""
    return _can_move(value) and not isinstance(value, Tensor)


def to_device(value: Any, device: torch.device) -> Any:
    """Returns the value on the device. An object's `to` may work in place, so it gets a copy."""
    if isinstance(value, Tensor):
        return value.to(device)
    result = (twin := copy.copy(value)).to(device)
    return twin if result is None else result


def batch_to_device(batch: Batch, device: torch.device, staying: Collection[KeyPath]) -> Batch:
    """Returns the batch on the device, apart from the tensors at the `staying` paths."""
    # A tensor that is both an input and the target stays one.
    done: dict[int, Any] = {}

    def move(path: KeyPath, leaf: Any) -> Any:
        if not _can_move(leaf) or path in staying:
            return leaf
        if id(leaf) not in done:
            done[id(leaf)] = to_device(leaf, device)
        return done[id(leaf)]

    return Batch(*tree_map_with_path(move, tuple(batch), is_leaf=_can_move))


def ways_to_place(
    batch: Batch, model: nn.Module, device: torch.device, has_moved: bool
) -> list[frozenset[KeyPath]]:
    """Returns choices of the tensors to leave where they are, the likeliest first.

    Packing needs the lengths of sequences on the CPU, and a mask needs them on the device, so
    only a trial can tell. A batch that `has_moved` itself has made its own choice.
    """
    leaves = dict(tree_leaves_with_path(tuple(batch), is_leaf=_can_move))
    away = [at for at, one in leaves.items() if isinstance(one, Tensor) and one.device != device]
    counts = [path for path in away if has_labels(leaves[path]) and leaves[path].ndim == 1]
    named = [path for path in counts if _LENGTHS.search(_name_at(path, model).lower())]
    choices = [away if has_moved else named, [], *([path] for path in counts), counts]
    return list(dict.fromkeys(map(frozenset, choices)))


def _name_at(path: KeyPath, model: nn.Module) -> str:
    """Returns a tensor's keys in the batch, and its name in `forward` if it goes by position."""
    part, place = (getattr(key, "idx", None) for key in (*path, None)[:2])
    if part != 0 or place is None or isinstance(model, torch.jit.ScriptModule):
        return keystr(path)
    names = list(inspect.signature(model.forward).parameters)
    return " ".join([*names[place : place + 1], keystr(path)])
