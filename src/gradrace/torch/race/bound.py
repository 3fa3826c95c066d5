"""Steps a small model on the CPU by calls that are bound once.

A `torch.optim.Optimizer` checks its groups and state afresh at each step, which on a small model
takes far longer than the arithmetic. Without this module, a sweep of rates on a small network
takes 1.5 to 2.5 times as long.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradrace.kernels.call import Call, bind
from gradrace.kernels.update import update
from gradrace.rules.rule import Rule
from gradrace.rules.step import Step
from gradrace.rules.tracing import trace_step
from gradrace.torch.optim.optimizer import RuleOptimizer


def bound(optimizer: Any) -> Any:
    """Returns a `BoundOptimizer` that takes the same steps, or the optimizer if none can."""
    if not isinstance(optimizer, RuleOptimizer):
        return optimizer
    params = [param for group in optimizer.param_groups for param in group["params"]]
    are_plain = all(
        param.is_cpu and param.dtype in (torch.float32, torch.float64) and param.is_contiguous()
        for param in params
    )
    choices: Any = map(optimizer.rule_for, optimizer.param_groups)
    steps = [_traced(kind, tuple(settings.items())) for kind, settings in choices]
    is_simple = not any(
        one.update.passes or one.update.carry or one.reports_elsewhere for one in steps
    )
    return BoundOptimizer(optimizer, steps) if are_plain and is_simple else optimizer


@lru_cache(maxsize=64)
def _traced(kind: Callable[..., Rule], settings: tuple[tuple[str, Any], ...]) -> Step:
    return trace_step(kind(**dict(settings)))


class BoundOptimizer:
    """Stands in for a `RuleOptimizer` whose rule treats each element on its own."""

    def __init__(self, optimizer: RuleOptimizer, steps: Sequence[Step]) -> None:
        self.param_groups, self.zero_grad = optimizer.param_groups, optimizer.zero_grad
        self._steps = [
            _TensorStep(param, step, group)
            for group, step in zip(self.param_groups, steps, strict=True)
            for param in group["params"]
        ]

    def step(self) -> None:
        for tensor in self._steps:
            tensor.take()

    def state_dict(self) -> list[dict[str, Any]]:
        return [tensor.memory for tensor in self._steps]

    def load_state_dict(self, saved: list[dict[str, Any]]) -> None:
        for tensor, memory in zip(self._steps, saved, strict=True):
            for name, array in memory.items():
                tensor.memory[name][...] = array


class _TensorStep:
    """The update kernel, bound to one parameter and its state."""

    def __init__(self, param: Tensor, step: Step, group: dict[str, Any]) -> None:
        self._param, self._staged, self._group = param, step.update, group
        like = param.detach().numpy()
        self._state = {f"state.{name}": np.full_like(like, at) for name, at in step.state.items()}
        carry = {f"state.{name}": np.array([start], float) for name, start in step.carry.items()}
        scalars = {name: np.array([value]) for name, value in step.constants(like.dtype, 1).items()}
        self._rates, self._taken = np.zeros(1, like.dtype), np.zeros((), np.int64)
        self._fixed: dict[str, Any] = {
            "scalars": scalars | carry,
            "rates": self._rates,
            "size": like.size,
            "packs": 1,
            "touched": None,
        }
        # The call, and the addresses of the parameter and the gradient that it is bound to.
        self._call: Call | None = None
        self._addresses = 0, 0
        # All that changes from step to step.
        self.memory = {"steps": self._taken, **self._state, **carry}

    def take(self) -> None:
        param = self._param
        if param.grad is None:
            return
        grad = param.grad.to_dense().contiguous()
        addresses = param.data_ptr(), grad.data_ptr()
        if self._call is None or addresses != self._addresses:
            arrays = {"param": param.detach().numpy(), "grad": grad.numpy(), **self._state}
            self._call = bind(update, self._staged, 1, 1, arrays=arrays, **self._fixed)
            self._addresses = addresses
        self._rates[0] = self._group["lr"]
        self._taken[()] = taken = int(self._taken) + 1
        self._call(taken)
