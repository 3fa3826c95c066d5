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
COUNTING_SECONDS, _HELD_OUT_BATCHES = 30, 1000
SPLIT_CURE = "Give split=, a function from a batch to (inputs, target)."
_THRESHOLDS = {
    nn.BCEWithLogitsLoss: 0.0,
    functional.binary_cross_entropy_with_logits: 0.0,
    nn.BCELoss: 0.5,
    functional.binary_cross_entropy: 0.5,
}


class Batch(NamedTuple):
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

    def cloned(self) -> "Batch":
        return Batch(*tree_map_only(Tensor, Tensor.clone, tuple(self)))

    def with_target(self, target: Tensor) -> "Batch":
        """Also among the inputs, where a model is handed its target."""
        parts = tree_map_only(
            Tensor, lambda one: target if one is self.target else one, tuple(self)
        )
        return Batch(*parts)

    def picked(self, places: Any) -> "Batch":
        """Some of its rows, where the rows are the first axis."""
        rows = self.rows

        def pick(tensor: Tensor) -> Tensor:
            return tensor[places].contiguous() if tensor.shape[:1] == (rows,) else tensor

        return Batch(*tree_map_only(Tensor, pick, tuple(self)))


def _has_rows(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim > 0


def joined_rows(batches: Sequence[Batch]) -> Batch | None:
    """As one batch, if they have the same form."""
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
    """As in ((32, 8) float32, (32,) int64)."""
    if isinstance(value, Tensor):
        return f"{tuple(value.shape)} {str(value.dtype).removeprefix('torch.')}"
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key}: {shapes_of(each)}" for key, each in value.items()) + "}"
    if isinstance(value, tuple | list) and len(value) <= 8:
        return f"[{', '.join(map(shapes_of, value))}]"
    return type(value).__name__


def usual_split(batch: Any) -> tuple[Any, Any]:
    """The target is the last of a tuple, or has a usual key. Inputs alone are their own target."""
    if isinstance(batch, Mapping):
        if len(keys := [key for key in batch if str(key).lower() in _TARGET_KEYS]) != 1:
            raise InputError(
                f"cannot tell the target among the batch's keys {list(batch)}. {SPLIT_CURE}"
            )
        return {key: value for key, value in batch.items() if key != keys[0]}, batch[keys[0]]
    if not isinstance(batch, tuple | list):
        return batch, batch
    return (tuple(batch[:-1]) if batch[2:] else batch[0]), batch[-1]


def whole_batch(batch: Any) -> tuple[Any, Any]:
    """For a model that works out its own loss, and so takes the target too."""
    if isinstance(batch, Mapping):
        targets = (batch[key] for key in batch if str(key).lower() in _TARGET_KEYS)
        return dict(batch), next(targets, None)
    return batch, batch[-1] if isinstance(batch, tuple | list) and batch[1:] else None


def ways_to_call(model: nn.Module, inputs: Any) -> list[Callable[[Any], tuple[Any, Any]]]:
    """Functions from the inputs to the arguments of `forward`, the likeliest first."""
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
        ways.insert(len(taken) < 2, lambda given: (tuple(given), {}))
    return ways


def logits_of(output: Any) -> Tensor | None:
    """The tensor that a model's output is about."""
    named = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)
    found = (
        [named] if named is not None else output if isinstance(output, tuple | list) else [output]
    )
    return next(filter(_has_rows, found), None)


def own_loss(output: Any) -> Any:
    named = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    found = (
        [named] if named is not None else output if isinstance(output, tuple | list) else [output]
    )
    for loss in found:
        if isinstance(loss, Tensor) and loss.numel() == 1:
            return loss
    raise InputError(
        "loss_fn is None, but the model's output holds no loss. Give it labels, or give loss_fn."
    )


def counted(loader: Any, rows_of: Callable[[Any], int], most: int) -> tuple[int, int] | None:
    """Its batches and its rows. None if it has no length, and more than `most` batches."""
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
    """Every run needs the same batches, so up to `most` of a generator's are kept."""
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
        if (
            room := room
            - Batch((dict(batch) if isinstance(batch, Mapping) else batch,), {}, None).nbytes
        ) < 0:
            raise InputError(
                f"{name} can be read only once, and its batches do not fit in memory. "
                "Give a DataLoader, or another object that can be iterated again."
            )
    return kept


def with_batch_size(loader: Any, size: int) -> Any:
    """A loader of the same rows in the same order."""
    if type(loader) is not DataLoader or loader.batch_size is None:
        raise InputError("to set the batch size, train_loader must be a DataLoader that has one.")
    kept = {name: getattr(loader, name) for name in _LOADER_OPTIONS}
    sampler = None if isinstance(loader.dataset, IterableDataset) else loader.sampler
    return DataLoader(loader.dataset, size, sampler=sampler, **kept)


def has_labels(target: Any) -> bool:
    return isinstance(target, Tensor) and not (target.is_floating_point() or target.is_complex())


def labelled(target: Tensor, loss_fn: Any) -> Tensor:
    """False for the padding that the loss declares. `Workload.labels` knows all of it."""
    return target != getattr(loss_fn, "ignore_index", -100)


def class_axes(output: Tensor | None, target: Any) -> list[int]:
    """Those along which the output could have a score for each class, the likeliest first."""
    if output is None or not has_labels(target) or output.ndim != target.ndim + 1:
        return []
    axes = dict.fromkeys((1, output.ndim - 1) if output.ndim == 4 else (output.ndim - 1, 1))
    fitting = [d for d in axes if (*output.shape[:d], *output.shape[d + 1 :]) == target.shape]
    return [axis for axis in fitting if output.shape[axis] > 1]


def class_axis(output: Tensor | None, target: Any) -> int | None:
    """Where the output has a score for each class, if the target holds nothing but classes."""
    axes = class_axes(output, target)
    return next((d for d in axes if output is not None and output.shape[d] > target.max()), None)


def binary_threshold(loss_fn: Any) -> float | None:
    """The output above which the loss sees the class 1, if it is one of torch's binary ones."""
    return next((at for kind, at in _THRESHOLDS.items() if kind in (loss_fn, type(loss_fn))), None)
