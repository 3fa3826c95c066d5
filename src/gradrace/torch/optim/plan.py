"""A parameter group's rule, traced, and ready to step that group's tensors."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from gradrace.kernels.machine import converts_float16
from gradrace.kernels.tensors import MASTER
from gradrace.rules.rule import Rule, retraced, trace_step
from gradrace.rules.step import Step
from gradrace.torch.optim.back_ends import (
    HALVES,
    Job,
    run_as_tensor_operations,
    run_in_triton,
    run_on_cpu,
    state_dtype,
)

BackEnd = Callable[[Job], None]

_latest: dict[type[Rule], tuple[Step, Rule]] = {}


def back_end_for(device: torch.device, dtype: torch.dtype) -> BackEnd:
    """For plain tensors that fill their memory."""
    if dtype not in (torch.float32, torch.float64, *HALVES):
        raise TypeError(f"cannot optimise a parameter of type {dtype}.")
    if device.type == "cpu" and (dtype is not torch.float16 or converts_float16()):
        return run_on_cpu
    if device.type == "cuda" and os.environ.get("GRADRACE_TRITON") == "1":
        return run_in_triton
    return run_as_tensor_operations


@dataclass(frozen=True)
class Plan:
    step: Step
    # The clock's inputs that hold for the whole group.
    inputs: Mapping[str, float]

    @classmethod
    def of(cls, kind: type[Rule], settings: Mapping[str, Any], lr: float, scale: float) -> "Plan":
        """`scale` multiplies the gradient."""
        plain = {k: v if isinstance(v, bool | str) else float(v) for k, v in settings.items()}
        step = _traced((kind, *plain.items()))
        return cls(step, {**step.settings, "lr": lr, "grad_scale": scale})

    def run(
        self, back_end: BackEnd, columns: list[list[Tensor]], counters: tuple[float, ...]
    ) -> list[float]:
        """`counters` holds the steps taken so far and then the carry. Gives the new carry."""
        dtype, (taken, *carry) = columns[0][0].dtype, counters
        carried = [f"state.{name}" for name in self.step.carry]
        inputs = {**self.inputs, "t": taken + 1, "tiny": torch.finfo(state_dtype(dtype)).tiny}
        clock = self.step.update.clock.run_numpy(inputs | dict(zip(carried, carry, strict=True)))
        coefficients = {name: float(value) for name, value in clock.items()}
        carry = [coefficients.pop(name) for name in carried]
        names = ("param", "grad", *(f"state.{name}" for name in self.step.state))
        master = (MASTER,) if dtype in HALVES else ()
        back_end(Job(self.step.update.element, coefficients, names + master, columns))
        return carry


@lru_cache(maxsize=256)
def _traced(key: tuple[Any, ...]) -> Step:
    """A scheduler that changes a setting at every step seldom needs a new trace."""
    kind, *settings = key
    rule = kind(**dict(settings))
    step = retraced(*_latest[kind], rule) if kind in _latest else None
    _latest[kind] = (step := step or trace_step(rule, per_run=(), scaled=True)), rule
    return step
