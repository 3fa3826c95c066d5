"""Copies of a model that share nothing with it."""

import copy
from typing import Any

from torch import Tensor, nn


def copied(model: nn.Module, device: Any = None) -> nn.Module:
    """A plain deep copy refuses a derived weight, and takes a slice's whole stack along."""
    held = (own for module in model.modules() for own in vars(module).values())
    derived = [own for own in held if isinstance(own, Tensor) and not own.is_leaf]
    copies: dict[int, Any] = {}
    for own in (*model.parameters(), *model.buffers(), *derived):
        if not nn.parameter.is_lazy(own) and type(own) in (Tensor, nn.Parameter):
            tensor = own.detach().to(device or own.device, copy=True)
            is_parameter = isinstance(own, nn.Parameter)
            copies[id(own)] = nn.Parameter(tensor, own.requires_grad) if is_parameter else tensor
    return copy.deepcopy(model, copies)
