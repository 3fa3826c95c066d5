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
