"""Carries a recipe's rate and weight decay over to a wider model or a longer run."""

import math
import statistics
from typing import TypeVar

import torch
from torch import nn

from gradrace.base.checks import to_whole_number
from gradrace.racing.defaults import length_ratio, rate_factor
from gradrace.torch.optim.matrices import hidden_matrices

Optimizer = TypeVar("Optimizer", bound=torch.optim.Optimizer)


def width_of(model: nn.Module) -> int:
    """Returns the typical side of a model's hidden matrices, in which large ones count more."""
    shaped = (one for one in hidden_matrices(model) if not nn.parameter.is_lazy(one))
    sizes = [size for one in shaped if (size := one.numel())]
    logarithm = statistics.fmean(map(math.log, sizes), sizes) if sizes else 0
    return round(math.exp(logarithm / 2))


def rescaled(
    optimizer: Optimizer, model: nn.Module, steps: int, *, from_width: int, from_steps: int
) -> Optimizer:
    """Returns the same `optimizer`, with its rates and decay adjusted to this `model` and `steps`.

    They were found for a run of `from_steps`, on a model of `from_width` as a recipe states it.
    Call it before you make a scheduler.

    >>> model = nn.Sequential(nn.Linear(256, 256), nn.Linear(256, 1))
    >>> optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    >>> rescaled(optimizer, model, 500, from_width=64, from_steps=500).param_groups[0]["lr"] < 0.01
    True
    """
    wider = width_of(model) / to_whole_number("from_width", from_width)
    longer = length_ratio(
        to_whole_number("steps", steps), to_whole_number("from_steps", from_steps)
    )
    for group in optimizer.param_groups:
        group["lr"] = group["lr"] * rate_factor(wider, longer)
        is_decoupled = group.get("decoupled", group.get("decoupled_weight_decay"))
        if is_decoupled and group.get("weight_decay"):
            # A wider model's weights should shrink by as much in each step as before.
            group["weight_decay"] /= rate_factor(wider, 1)
    return optimizer
