"""How a loader's batch is handed to the model and to the loss."""

import inspect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from gradrace.base.errors import InputError
from gradrace.torch.workload.tensors import bytes_in, has_rows, tensors_in

_TARGET_KEYS = ("labels", "label", "targets", "target", "y")


class Batch(NamedTuple):
    """The arguments of the model's `forward`, and the target that the loss gets."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    # None where a model works out its own loss from its inputs alone.
    target: Any

    @property
    def inputs(self) -> list[Tensor]:
        return list(filter(has_rows, tree_leaves((self.args, self.kwargs))))

    @property
    def rows(self) -> int:
        tensors = [*filter(has_rows, tree_leaves(self.target)), *self.inputs]
        return len(tensors[0]) if tensors else 1

    @property
    def nbytes(self) -> int:
        return bytes_in(tuple(self))

    def mapped(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        """Returns the batch with each tensor changed. One that it holds twice stays one tensor.

        That is how a target among the inputs, as in an autoencoder, is told from the others.
        """
        tensors = {id(tensor): tensor for tensor in tensors_in(tuple(self))}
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


def first_rows(batches: Iterable[Batch], rows: float, nbytes: float = math.inf) -> list[Batch]:
    """Returns the first batches, until they hold so many rows or so many bytes."""
    taken = []
    for batch in batches:
        taken.append(batch)
        rows, nbytes = rows - batch.rows, nbytes - batch.nbytes
        if rows <= 0 or nbytes <= 0:
            break
    return taken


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
