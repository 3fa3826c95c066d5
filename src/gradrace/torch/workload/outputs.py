"""Finds the predictions, the loss and the axis of the classes in a model's output."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from gradrace.base.errors import InputError
from gradrace.torch.workload.tensors import has_labels, has_rows

_THRESHOLDS = {
    nn.BCEWithLogitsLoss: 0.0,
    functional.binary_cross_entropy_with_logits: 0.0,
    nn.BCELoss: 0.5,
    functional.binary_cross_entropy: 0.5,
}


def _candidates(output: Any, name: str) -> Sequence[Any]:
    """Returns the part of a model's output that has this name, or else all its parts."""
    named = output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)
    if named is not None:
        return [named]
    return output if isinstance(output, tuple | list) else [output]


def logits_of(output: Any) -> Tensor | None:
    """Returns the tensor of predictions in a model's output."""
    return next(filter(has_rows, _candidates(output, "logits")), None)


def own_loss(output: Any) -> Any:
    """Returns the loss in the output of a model that works out its own."""
    for loss in _candidates(output, "loss"):
        if isinstance(loss, Tensor) and loss.numel() == 1:
            return loss
    raise InputError(
        "loss_fn is None, but the model's output holds no loss. Give it labels, or give loss_fn."
    )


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
