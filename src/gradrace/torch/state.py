"""The precision and layout of an optimizer's state."""

from typing import Any

import torch
from torch import Tensor

MASTER_KEY = "master_param"
HALVES = (torch.float16, torch.bfloat16)


def state_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in HALVES else dtype


def counter(value: Any) -> Tensor:
    """One number for a whole tensor. It stays on the CPU, so reading it waits for no device."""
    return torch.tensor(float(value), dtype=torch.float64, device="cpu")


def filled_like(param: Tensor, start: float) -> Tensor:
    value = complex(start, start) if param.is_complex() else start
    return torch.full_like(param, value, dtype=state_dtype(param.dtype))


def laid_out_like(param: Tensor, tensor: Tensor, dtype: torch.dtype, name: str) -> Tensor:
    """The tensor, or a copy whose elements lie in memory as the parameter's do."""
    if tensor.shape != param.shape:
        raise RuntimeError(
            f"{name} has shape {tuple(tensor.shape)}, but its parameter has {tuple(param.shape)}."
        )
    if (
        tensor.dtype is dtype
        and tensor.layout is torch.strided
        and tensor.device == param.device
        and (tensor.stride() == param.stride() or not fills_its_memory(param))
    ):
        return tensor
    return torch.empty_like(param, dtype=dtype).copy_(tensor.to_dense())


def fills_its_memory(tensor: Tensor) -> bool:
    """Whether it has neither gaps nor overlaps, in whatever order its dimensions are stored."""
    if tensor.is_contiguous():
        return True
    order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    return tensor.permute(order).is_contiguous()
