"""Runs a job as tensor operations, which work on any device and any layout."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from gradrace.kernels.tensors import MASTER
from gradrace.torch.job import Job
from gradrace.torch.state import state_dtype

_RENAMED: dict[str, Callable[..., Tensor]] = {
    "power": torch.pow,
    "equal": torch.eq,
    "and": torch.logical_and,
    "or": torch.logical_or,
    "not": torch.logical_not,
    # torch.sign turns NaN into 0, which would hide a broken gradient.
    "sign": lambda x: torch.where(x == x, x.sign(), x),
    "cbrt": lambda x: x.sign() * x.abs() ** (1 / 3),
}


def _operate(op: str, *args: Tensor) -> Any:
    return (_RENAMED.get(op) or getattr(torch, op))(*args)


def run_as_tensor_operations(job: Job) -> None:
    like = job.columns[0][0]
    dtype = state_dtype(like.dtype)

    @cache
    def number(value: float) -> Tensor:
        return torch.full((), value, dtype=dtype, device=like.device)

    largest = torch.finfo(dtype).max
    scalars = {
        name: number(value if abs(value) <= largest else value * float("inf"))
        for name, value in job.coefficients.items()
    }
    for row in zip(*job.columns, strict=True):
        tensors = dict(zip(job.names, row, strict=True))
        inputs = {**scalars, **tensors, "grad": tensors["grad"].to(dtype)}
        if MASTER in tensors:
            param, master = tensors["param"], tensors[MASTER]
            inputs["param"] = torch.where(master.to(param.dtype) == param, master, param)
        results = job.element.run(inputs, _operate, number)
        if MASTER in tensors:
            results[MASTER] = results["param"]
        for name, result in results.items():
            tensors[name].copy_(result)
