"""PyTorch's nested state as the arrays of a checkpoint. Nothing is pickled."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradrace.base.arrays import Array
from gradrace.base.errors import InputError
from gradrace.base.fingerprints import fingerprint

_TREE = "tree"


def flattened(state: Any) -> dict[str, Array]:
    """Returns copies of the state's tensors and arrays, and its other parts as JSON."""
    arrays: dict[str, Array] = {}

    def put(array: Array) -> str:
        name = str(len(arrays))
        arrays[name] = array.copy()
        return name

    def tagged(value: Any) -> Any:
        if isinstance(value, Tensor):
            # As bytes, since NumPy has no bfloat16.
            content = value.detach().to_dense().cpu().contiguous().view(-1).view(torch.uint8)
            # Products round differently in another layout, so that is kept too.
            strides = torch.empty_like(value.to_dense(), device="meta").stride()
            kind = str(value.dtype).removeprefix("torch.")
            return ["tensor", put(content.numpy()), kind, [*value.shape], [*strides]]
        if isinstance(value, np.ndarray | np.generic):
            return ["array", put(np.asarray(value))]
        if isinstance(value, Mapping):
            return ["dict", *(tagged(item) for item in value.items())]
        if isinstance(value, list | tuple):
            return ["list" if isinstance(value, list) else "tuple", *map(tagged, value)]
        if isinstance(value, bool | int | float | str | None):
            return value
        raise InputError(
            "a checkpoint cannot hold a {kind}, as this state does.", kind=type(value).__name__
        )

    tree = json.dumps(tagged(state)).encode()
    return arrays | {_TREE: np.frombuffer(tree, np.uint8)}


def unflattened(arrays: Mapping[str, Array]) -> Any:
    """Returns the state that `flattened` was given."""

    def built(value: Any) -> Any:
        match value:
            case ["tensor", name, kind, shape, strides]:
                tensor = torch.empty(shape, dtype=getattr(torch, kind))
                tensor.view(-1).view(torch.uint8).copy_(torch.tensor(arrays[name]))
                return torch.empty_strided(shape, strides, dtype=tensor.dtype).copy_(tensor)
            case ["array", name]:
                return arrays[name]
            case [container, *items]:
                return {"dict": dict, "list": list, "tuple": tuple}[container](map(built, items))
        return value

    return built(json.loads(arrays[_TREE].tobytes()))


def checksum(state: Any) -> str:
    """Returns a short text that changes with any value in the state."""
    return fingerprint(flattened(state))
