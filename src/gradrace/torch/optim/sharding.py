"""Lets a step work on parameters that are spread over several processes, as `DTensor`s.

Element-wise arithmetic runs on each process's own shard. A reduction combines the results of all
shards, and a rule for matrices sees the gathered matrix. So no rule needs to know about sharding.
Every process must call the functions that communicate in the same order.
"""

from collections.abc import Iterable
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradrace.base.messages import say
from gradrace.tracing.tensors import is_largest

PLAIN_TYPES = frozenset({Tensor, torch.nn.Parameter})


def _dtensors() -> ModuleType:
    """Returns torch's DTensor module, which is slow to import and so is loaded on first use."""
    import torch.distributed.tensor

    return torch.distributed.tensor


def is_distributed(tensor: Tensor) -> bool:
    """Returns whether the tensor is a `DTensor`."""
    if type(tensor) in PLAIN_TYPES or not torch.distributed.is_available():
        return False
    return isinstance(tensor, _dtensors().DTensor)


def local_part(tensor: Any) -> Tensor:
    """Returns this process's shard, which shares its memory. A plain tensor is returned as is."""
    part: Tensor = tensor.to_local() if is_distributed(tensor) else tensor
    return part


def gathered(tensor: Any) -> Tensor:
    """Returns the whole of a `DTensor` as a plain tensor. A plain tensor is returned as is."""
    whole: Tensor = tensor
    if is_distributed(tensor):
        # A shard that was offloaded to the CPU must travel by way of its mesh's device.
        whole = tensor.to(tensor.device_mesh.device_type).full_tensor().to(tensor.device)
    return whole


def placed_like(param: Any, tensor: Any) -> Tensor:
    """Returns the tensor sharded as the parameter is. That adds up a `Partial` gradient.

    A plain tensor is taken to be whole, and the same in every process.
    """
    placed = tensor
    if is_distributed(param):
        if not is_distributed(placed):
            placed = _dtensors().DTensor.from_local(placed, param.device_mesh)
        if placed.placements != param.placements:
            placed = placed.redistribute(param.device_mesh, param.placements)
        if placed.device != param.device:
            placed = placed.to(param.device)
    result: Tensor = placed
    return result


def placed_state(param: Tensor, state: Tensor) -> Tensor:
    """Returns the state sharded like its parameter if it has that shape, and otherwise whole."""
    return placed_like(param, state) if state.shape == param.shape else state


class Sharding(NamedTuple):
    """Says among which processes a parameter is divided."""

    mesh: Any
    # For each dimension of the mesh, whether its processes hold different parts, and not copies.
    is_divided: tuple[bool, ...]

    @classmethod
    def of(cls, param: Any) -> "Sharding | None":
        """Returns None for a plain tensor."""
        if not is_distributed(param):
            return None
        if any(placement.is_partial() for placement in param.placements):
            raise ValueError(
                "a DTensor parameter with a Partial placement cannot be optimised. "
                "Redistribute it to Shard or Replicate."
            )
        return cls(param.device_mesh, tuple(not one.is_replicate() for one in param.placements))

    def combined(self, reductions: dict[str, Any], dtype: torch.dtype) -> dict[str, Any]:
        """Turns reductions over this process's shards into reductions over the whole tensors.

        Each reduction is an array or a tensor, with one number for each parameter.
        """
        if not (reductions and any(self.is_divided)):
            return reductions
        dtensors = _dtensors()
        own = torch.stack([torch.as_tensor(one, dtype=dtype) for one in reductions.values()])
        placements = [dtensors.Shard(0) if one else dtensors.Replicate() for one in self.is_divided]
        # One gather serves both sums and maxima. An all-reduce's maximum could also drop a NaN.
        every = gathered(dtensors.DTensor.from_local(own[None], self.mesh, placements))
        return {
            name: by_shard.amax(0) if is_largest(name) else by_shard.sum(0)
            for name, by_shard in zip(reductions, every.to(own.device).unbind(1), strict=True)
        }


def are_flattened_by_fsdp1(params: Iterable[Tensor]) -> bool:
    """Returns whether `FullyShardedDataParallel` has flattened any of the parameters.

    Such a parameter tells neither its true shape nor which processes hold the rest of it.
    """
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return False
    # With `use_orig_params` in a single process, parameters stay whole and keep their shapes.
    is_alone = torch.distributed.get_world_size() == 1
    mark = "_is_flat_param" if is_alone else "_fsdp_flattened"
    return any(getattr(param, mark, False) for param in params)


def fsdp1_error(feature: str) -> ValueError:
    """Returns the error for a feature that needs more than one element of a tensor at a time."""
    return ValueError(
        say(
            "{feature} needs whole tensors, but FullyShardedDataParallel (FSDP1) gives an "
            "optimizer only flat pieces of them. "
            "Shard the model with torch.distributed.fsdp.fully_shard instead.",
            feature=feature,
        )
    )


def refuse_clipping_under_fsdp1(params: Iterable[Tensor]) -> None:
    """Raises an error if the norm of the gradients would cover only this process's pieces."""
    if are_flattened_by_fsdp1(params):
        raise ValueError(
            "clip needs the norm of all gradients, but FullyShardedDataParallel (FSDP1) gives an "
            "optimizer only pieces of them. Call the model's own clip_grad_norm_() before each "
            "step, or shard the model with torch.distributed.fsdp.fully_shard instead."
        )
