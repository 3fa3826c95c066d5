"""How a loader's batch is handed to the model and to the loss."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.data import DataLoader, IterableDataset

from gradrace.base.errors import InputError

_TARGET_KEYS = ("labels", "label", "targets", "target", "y")
_LOADER_OPTIONS = (
    *("num_workers", "collate_fn", "pin_memory", "drop_last", "timeout", "worker_init_fn"),
    *("multiprocessing_context", "generator", "prefetch_factor", "persistent_workers"),
)
_CURE = "Give split=, a function from a batch to (inputs, target)."
# The output above which a binary loss sees the class 1.
_THRESHOLDS = {
    nn.BCEWithLogitsLoss: 0.0,
    functional.binary_cross_entropy_with_logits: 0.0,
    nn.BCELoss: 0.5,
    functional.binary_cross_entropy: 0.5,
}


class Batch(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    target: Any

    @property
    def rows(self) -> int:
        tensors = [
            leaf for leaf in tree_leaves((self.target, self.args, self.kwargs)) if _has_rows(leaf)
        ]
        return len(tensors[0]) if tensors else 1

    def cloned(self) -> "Batch":
        return Batch(*tree_map_only(Tensor, Tensor.clone, tuple(self)))


def _has_rows(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim > 0


def usual_split(batch: Any) -> tuple[Any, Any]:
    """The target is the last of a tuple, or has a usual key. Inputs alone are their own target."""
    if isinstance(batch, Mapping):
        if len(keys := [key for key in batch if str(key).lower() in _TARGET_KEYS]) != 1:
            raise InputError(
                f"cannot tell the target among the batch's keys {list(batch)}. {_CURE}"
            )
        return {key: value for key, value in batch.items() if key != keys[0]}, batch[keys[0]]
    if not isinstance(batch, tuple | list):
        return batch, batch
    return (tuple(batch[:-1]) if batch[2:] else batch[0]), batch[-1]


def ways_to_call(model: nn.Module, inputs: Any) -> list[Callable[[Any], tuple[Any, Any]]]:
    """Functions from the inputs to the arguments of `forward`, the likeliest first."""
    taken = inspect.signature(model.forward).parameters
    any_key = any(one.kind is one.VAR_KEYWORD for one in taken.values())
    ways: list[Callable[[Any], tuple[Any, Any]]] = [lambda given: ((given,), {})]
    if isinstance(inputs, Mapping):
        if any_key or taken.keys() & inputs.keys():
            ways.insert(
                0, lambda given: ((), {k: given[k] for k in given if any_key or k in taken})
            )
        if len(tensors := [key for key in inputs if isinstance(inputs[key], Tensor)]) == 1:
            ways.append(lambda given: ((given[tensors[0]],), {}))
    elif isinstance(inputs, tuple | list):
        ways.insert(len(taken) < 2, lambda given: (tuple(given), {}))
    return ways


def reader_for(
    model: nn.Module, sample: Any, split: Callable[[Any], tuple[Any, Any]], device: torch.device
) -> Callable[[Any], Batch]:
    """Tries the model, which must be in eval mode, on one batch."""
    errors = []
    for way in ways_to_call(model, split(sample)[0]):

        def read(given: Any, way: Any = way) -> Batch:
            inputs, target = split(given)
            parts = tree_map_only(Tensor, lambda tensor: tensor.to(device), (*way(inputs), target))
            return Batch(*parts)

        try:
            batch = read(sample).cloned()
            with torch.no_grad():
                model(*batch.args, **batch.kwargs)
        except Exception as error:
            errors.append(error)
        else:
            return read
    raise InputError(
        f"the model failed on the first batch with {type(errors[0]).__name__}: {errors[0]}\n"
        f"If it got the wrong part of the batch: {_CURE}"
    ) from errors[0]


def with_batch_size(loader: Any, size: int) -> Any:
    """A loader of the same rows in the same order."""
    if type(loader) is not DataLoader or loader.batch_size is None:
        raise InputError("to set the batch size, train_loader must be a DataLoader that has one.")
    kept = {name: getattr(loader, name) for name in _LOADER_OPTIONS}
    sampler = None if isinstance(loader.dataset, IterableDataset) else loader.sampler
    return DataLoader(loader.dataset, size, sampler=sampler, **kept)


def right_guesses(output: Any, target: Any, loss_fn: Any) -> tuple[int, int] | None:
    """How many labels are right, and how many there are. None where these are not classes."""
    output = output.get("logits") if isinstance(output, Mapping) else output
    output = output[0] if isinstance(output, tuple | list) else output
    if not (isinstance(output, Tensor) and isinstance(target, Tensor)):
        return None
    threshold = next(
        (at for kind, at in _THRESHOLDS.items() if kind in (loss_fn, type(loss_fn))), None
    )
    if threshold is not None:
        right, counted = (
            (output > threshold) == (target > 0.5),
            torch.ones_like(target, dtype=torch.bool),
        )
    elif target.is_floating_point() or output.ndim != target.ndim + 1:
        return None
    else:
        fitting = [
            d
            for d in (1, output.ndim - 1)
            if (*output.shape[:d], *output.shape[d + 1 :]) == target.shape
        ]
        if not fitting or output.shape[fitting[0]] < 2:
            return None
        counted = target != getattr(loss_fn, "ignore_index", -100)
        right = output.argmax(fitting[0]) == target
    return int((right & counted).sum()), int(counted.sum())
