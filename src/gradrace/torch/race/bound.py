"""Steps a small model on the CPU by calls that are bound once.

A `torch.optim.Optimizer` checks its groups and state afresh at each step, which on a small model
takes ten times as long as the arithmetic.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from gradrace.kernels.call import Call, bind
from gradrace.kernels.update import update
from gradrace.rules.rule import Rule
from gradrace.rules.step import Step, trace_step

_MOST_PARAMETERS = 10**6


def can_bind(rule: Rule, params: Sequence[Tensor]) -> bool:
    plain = all(
        own.is_cpu and own.dtype in (torch.float32, torch.float64) and own.is_contiguous()
        for own in params
    )
    return plain and not rule.clip and sum(map(Tensor.numel, params)) <= _MOST_PARAMETERS


class BoundOptimizer:
    def __init__(self, params: Sequence[Tensor], rule: Rule) -> None:
        step = trace_step(rule)
        self._steps = [_TensorStep(own, step, rule.step_lr) for own in params]

    def step(self) -> None:
        for own in self._steps:
            own.take()


class _TensorStep:
    def __init__(self, param: Tensor, step: Step, rate: float) -> None:
        self._param, self._taken, like = param, 0, param.detach().numpy()
        carry = {f"state.{name}": start for name, start in step.carry.items()}
        scalars = {**step.constants(like.dtype, 1), **carry}
        self._staged = step.update
        self._state = {f"state.{name}": np.full_like(like, at) for name, at in step.state.items()}
        self._fixed = {
            "scalars": {name: np.array([value]) for name, value in scalars.items()},
            "rates": np.array([rate], like.dtype),
            **{"size": like.size, "packs": 1, "touched": None},
        }
        self._bound: tuple[tuple[int, int], Call] | None = None

    def take(self) -> None:
        if (grad := self._param.grad) is None:
            return
        param, grad = self._param, grad.to_dense().contiguous()
        places = param.data_ptr(), grad.data_ptr()
        if not self._bound or self._bound[0] != places:
            arrays = {"param": param.detach().numpy(), "grad": grad.numpy(), **self._state}
            self._bound = places, bind(update, self._staged, 1, 1, arrays=arrays, **self._fixed)
        self._taken += 1
        self._bound[1](self._taken)
