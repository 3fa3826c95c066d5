"""Finds the tensors in a model or in a nested value, and tells what they hold."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves


def tensors_in(value: Any) -> list[Tensor]:
    """Returns the tensors in a nested value."""
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def floats_in(value: Any) -> list[Tensor]:
    """Returns the dense floating-point tensors in a nested value."""
    dense = (one for one in tensors_in(value) if one.layout == torch.strided)
    return [one for one in dense if one.is_floating_point()]


def bytes_in(value: Any) -> int:
    """Returns the size of the tensors in a nested value."""
    return sum(one.numel() * one.element_size() for one in tensors_in(value))


def trainable(model: nn.Module) -> list[nn.Parameter]:
    """Returns the parameters that are not frozen."""
    return [param for param in model.parameters() if param.requires_grad]


def frozen_names(model: nn.Module) -> set[str]:
    """Returns the names of the parameters that do not train."""
    return {name for name, param in model.named_parameters() if not param.requires_grad}


def at_least_float32(values: Tensor) -> Tensor:
    """Returns half-precision values in float32, and wider ones as they are."""
    return values.to(torch.promote_types(values.dtype, torch.float32))


def has_rows(value: Any) -> bool:
    """Returns whether it is a tensor with at least one axis."""
    return isinstance(value, Tensor) and value.ndim > 0


def has_labels(target: Any) -> bool:
    """Returns whether the target is a tensor of whole numbers."""
    return isinstance(target, Tensor) and not (target.is_floating_point() or target.is_complex())


def are_shares(values: Tensor) -> bool:
    """Returns whether all values lie between 0 and 1."""
    return bool(((values >= 0) & (values <= 1)).all())


def sum_to_one(values: Tensor, axis: int) -> bool:
    """Returns whether the values are probabilities along this axis."""
    return are_shares(values) and bool((values.sum(axis) - 1).abs().max() < 1e-2)


def span_of(values: Tensor) -> dict[str, float]:
    """Returns the lowest and the highest value, as the fields of a fact."""
    return {"low": float(values.detach().min()), "high": float(values.detach().max())}


def shapes_text(value: Any) -> str:
    """Returns the shapes and types in a batch, as in [(32, 8) float32, (32,) int64]."""
    if isinstance(value, Tensor):
        return f"{tuple(value.shape)} {str(value.dtype).removeprefix('torch.')}"
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key}: {shapes_text(each)}" for key, each in value.items()) + "}"
    if isinstance(value, tuple | list) and len(value) <= 8:
        return f"[{', '.join(map(shapes_text, value))}]"
    return type(value).__name__
