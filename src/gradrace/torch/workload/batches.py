"""How a loader's batch is handed to the model and to the loss."""

import inspect
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten
from torch.utils.data import DataLoader, IterableDataset

from gradrace.base.errors import InputError
from gradrace.base.memory import memory_budget

_TARGET_KEYS = ("labels", "label", "targets", "target", "y")
_LOADER_OPTIONS = (
    *("num_workers", "collate_fn", "pin_memory", "drop_last", "timeout", "worker_init_fn"),
    *("multiprocessing_context", "generator", "prefetch_factor", "persistent_workers"),
)
# How long a loader without a length is read to count its batches.
COUNTING_SECONDS = 30
# The batches that are kept of a validation loader that can be read only once.
_HELD_OUT_BATCHES = 1000
_THRESHOLDS = {
    nn.BCEWithLogitsLoss: 0.0,
    functional.binary_cross_entropy_with_logits: 0.0,
    nn.BCELoss: 0.5,
    functional.binary_cross_entropy: 0.5,
}


class Batch(NamedTuple):
    """The arguments of the model's `forward`, and the target that the loss gets."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    # None where a model works out its own loss from its inputs alone.
    target: Any

    @property
    def inputs(self) -> list[Tensor]:
        return list(filter(_has_rows, tree_leaves((self.args, self.kwargs))))

    @property
    def rows(self) -> int:
        tensors = [*filter(_has_rows, tree_leaves(self.target)), *self.inputs]
        return len(tensors[0]) if tensors else 1

    @property
    def nbytes(self) -> int:
        leaves = tree_leaves(tuple(self))
        return sum(one.numel() * one.element_size() for one in leaves if isinstance(one, Tensor))

    def mapped(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        """Returns the batch with each tensor changed. One that it holds twice stays one tensor.

        That is how a target among the inputs, as in an autoencoder, is told from the others.
        """
        tensors = {id(leaf): leaf for leaf in tree_leaves(tuple(self)) if isinstance(leaf, Tensor)}
        changed = {key: change(tensor) for key, tensor in tensors.items()}
        return Batch(*tree_map_only(Tensor, lambda tensor: changed[id(tensor)], tuple(self)))

    def cloned(self) -> "Batch":
        return self.mapped(Tensor.clone)

    def swapped(self, *pairs: tuple[Tensor, Tensor]) -> "Batch":
        """Returns the batch with the second tensor of each pair wherever the first one stands."""
        replacements = {id(old): new for old, new in pairs}
        return self.mapped(lambda tensor: replacements.get(id(tensor), tensor))

    def picked(self, places: Any) -> "Batch":
        """Returns some of its rows, which are taken to lie along the first axis."""
        rows = self.rows

        def pick(tensor: Tensor) -> Tensor:
            return tensor[places].contiguous() if tensor.shape[:1] == (rows,) else tensor

        return self.mapped(pick)


def _has_rows(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim > 0


def joined_rows(batches: Sequence[Batch]) -> Batch | None:
    """Returns the batches as one, or None if their rows differ in shape."""
    flat = [tree_flatten(tuple(batch))[0] for batch in batches]
    if len({tuple(getattr(leaf, "shape", ())[1:] for leaf in leaves) for leaves in flat}) > 1:
        return None
    leaves, tree = tree_flatten(tuple(batches[0]))
    # The same tensor may be both an input and the target.
    whole = {
        id(leaf): torch.cat([each[place] for each in flat])
        for place, leaf in enumerate(leaves)
        if isinstance(leaf, Tensor)
    }
    return Batch(*tree_unflatten([whole.get(id(leaf), leaf) for leaf in leaves], tree))


def shapes_of(value: Any) -> str:
    """Returns the shapes and types in a batch, as in [(32, 8) float32, (32,) int64]."""
    if isinstance(value, Tensor):
        return f"{tuple(value.shape)} {str(value.dtype).removeprefix('torch.')}"
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key}: {shapes_of(each)}" for key, each in value.items()) + "}"
    if isinstance(value, tuple | list) and len(value) <= 8:
        return f"[{', '.join(map(shapes_of, value))}]"
    return type(value).__name__


def usual_split(batch: Any) -> tuple[Any, Any]:
    """Returns the inputs and the target, which is the last of a tuple or has a usual key.

    A batch that holds only inputs is its own target.
    """
    if isinstance(batch, Mapping):
        keys = [key for key in batch if str(key).lower() in _TARGET_KEYS]
        if len(keys) != 1:
            raise InputError(
                "cannot tell the target among the batch's keys {keys}. "
                "Give split=, a function from a batch to (inputs, target).",
                keys=list(batch),
            )
        return {key: value for key, value in batch.items() if key != keys[0]}, batch[keys[0]]
    if not isinstance(batch, tuple | list):
        return batch, batch
    return (tuple(batch[:-1]) if batch[2:] else batch[0]), batch[-1]


def whole_batch(batch: Any) -> tuple[Any, Any]:
    """Returns the inputs and the target for a model that takes both and gives its own loss."""
    if isinstance(batch, Mapping):
        targets = (batch[key] for key in batch if str(key).lower() in _TARGET_KEYS)
        return dict(batch), next(targets, None)
    return batch, batch[-1] if isinstance(batch, tuple | list) and batch[1:] else None


def ways_to_call(model: nn.Module, inputs: Any) -> list[Callable[[Any], tuple[Any, Any]]]:
    """Returns functions from the inputs to the arguments of `forward`, the likeliest first."""
    if schema := getattr(model.forward, "schema", None):
        taken, any_key = {argument.name for argument in schema.arguments[1:]}, False
    else:
        declared = inspect.signature(model.forward).parameters
        taken, any_key = set(declared), any(p.kind is p.VAR_KEYWORD for p in declared.values())
    ways: list[Callable[[Any], tuple[Any, Any]]] = [lambda given: ((given,), {})]
    if isinstance(inputs, Mapping):
        # Hugging Face's data sets say label, and its models labels.
        renamed = {"label": "labels"} if "labels" in taken - inputs.keys() else {}
        keys = {key: renamed.get(key, key) for key in inputs}
        if keys := {key: name for key, name in keys.items() if any_key or name in taken}:
            ways.insert(0, lambda given: ((), {keys[k]: given[k] for k in given if k in keys}))
        if len(tensors := [key for key in inputs if isinstance(inputs[key], Tensor)]) == 1:
            ways.append(lambda given: ((given[tensors[0]],), {}))
    elif isinstance(inputs, tuple | list):
        # The parts are likelier to be separate arguments if `forward` takes several.
        ways.insert(0 if len(taken) > 1 else 1, lambda given: (tuple(given), {}))
    return ways


def _candidates(output: Any, name: str) -> Sequence[Any]:
    """Returns the part of a model's output that has this name, or else all its parts."""
    named = output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)
    if named is not None:
        return [named]
    return output if isinstance(output, tuple | list) else [output]


def logits_of(output: Any) -> Tensor | None:
    """Returns the tensor of predictions in a model's output."""
    return next(filter(_has_rows, _candidates(output, "logits")), None)


def own_loss(output: Any) -> Any:
    """Returns the loss in the output of a model that works out its own."""
    for loss in _candidates(output, "loss"):
        if isinstance(loss, Tensor) and loss.numel() == 1:
            return loss
    raise InputError(
        "loss_fn is None, but the model's output holds no loss. Give it labels, or give loss_fn."
    )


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
        tensors = dict(batch) if isinstance(batch, Mapping) else batch
        room -= Batch((tensors,), {}, None).nbytes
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


def has_labels(target: Any) -> bool:
    """Returns whether the target is a tensor of whole numbers."""
    return isinstance(target, Tensor) and not (target.is_floating_point() or target.is_complex())


def labelled(target: Tensor, loss_fn: Any) -> Tensor:
    """Returns False for the padding that the loss declares. `Workload.labels` knows all of it."""
    return target != getattr(loss_fn, "ignore_index", -100)


def class_axes(output: Tensor | None, target: Any) -> list[int]:
    """Returns the axes along which the output could score classes, the likeliest first."""
    if output is None or not has_labels(target) or output.ndim != target.ndim + 1:
        return []
    axes = dict.fromkeys((1, output.ndim - 1) if output.ndim == 4 else (output.ndim - 1, 1))
    fitting = [d for d in axes if (*output.shape[:d], *output.shape[d + 1 :]) == target.shape]
    return [axis for axis in fitting if output.shape[axis] > 1]


def class_axis(output: Tensor | None, target: Any) -> int | None:
    """Returns the axis of the output's class scores, if every label has a score there."""
    axes = class_axes(output, target)
    return next((d for d in axes if output is not None and output.shape[d] > target.max()), None)


def binary_threshold(loss_fn: Any) -> float | None:
    """Returns the output above which one of torch's binary losses sees the class 1."""
    return next((at for kind, at in _THRESHOLDS.items() if kind in (loss_fn, type(loss_fn))), None)
