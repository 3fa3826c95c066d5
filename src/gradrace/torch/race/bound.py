"""Steps a model on the CPU by batches and calls that are prepared once.

A `torch.optim.Optimizer` checks its groups and state afresh at each step, which on a small model
takes far longer than the arithmetic. In a race only the rates and the gradients change, so this
runs the same kernels without those checks. It changes no bit of the result.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gradrace.torch.optim.back_ends import RepeatedOnCpu, counter, run_on_cpu
from gradrace.torch.optim.optimizer import RuleOptimizer
from gradrace.torch.optim.plan import Batch, step_together
from gradrace.torch.optim.sharding import PLAIN_TYPES


def bound(optimizer: Any) -> Any:
    """Returns a `BoundOptimizer` that takes the same steps, or the optimizer if none can."""
    if not isinstance(optimizer, RuleOptimizer) or optimizer.rule.carry:
        return optimizer
    is_on_cpu = all(param.is_cpu for param in _parameters(optimizer))
    return BoundOptimizer(optimizer) if is_on_cpu else optimizer


class BoundOptimizer:
    """Stands in for a `RuleOptimizer`, whose state it works on."""

    def __init__(self, optimizer: RuleOptimizer) -> None:
        self._optimizer, self.param_groups = optimizer, optimizer.param_groups
        self._params = _parameters(optimizer)
        self._batches: list[Batch] = []
        # For each batch, the call that writes its counts of steps into the optimizer's state.
        self._counting: list[Callable[[Sequence[float]], None]] = []
        # What the batches were made for: the id, shape and type of each parameter that steps.
        self._layout: list[Any] = []

    def zero_grad(self) -> None:
        for param in self._params:
            param.grad = None

    @torch.no_grad()
    def step(self) -> None:
        moving = [param for param in self._params if param.grad is not None]
        if not all(map(_is_plain, moving)):
            self._unbind()
            self._optimizer.step()
            return
        layout = [(id(param), param.shape, param.dtype) for param in moving]
        if self._batches and layout == self._layout:
            for batch in self._batches:
                batch.advance()
        else:
            self._bind(layout)
        step_together(self._batches)
        torch.autograd.graph.increment_version(moving)

    def eval(self) -> None:
        self._unbind()
        self._optimizer.eval()

    def train(self) -> None:
        self._optimizer.train()

    def state_dict(self) -> dict[str, Any]:
        self._unbind()
        return self._optimizer.state_dict()

    def load_state_dict(self, saved: Any) -> None:
        self._unbind()
        if isinstance(saved, list):
            self._load_list(saved)
        else:
            self._optimizer.load_state_dict(saved)
            self.param_groups = self._optimizer.param_groups

    def _load_list(self, saved: list[dict[str, Any]]) -> None:
        """Loads the state of a sweep from version 0.4, which had arrays for each parameter."""
        keys = self._optimizer.state_keys
        for param, arrays in zip(self._params, saved, strict=True):
            state = self._optimizer.state[param]
            state["step"] = counter(arrays.pop("steps"))
            for key, array in arrays.items():
                name = key.removeprefix("state.")
                state[keys.get(name, name)] = torch.tensor(array)

    def _bind(self, layout: list[Any]) -> None:
        self._unbind()
        self._batches, self._layout = self._optimizer.batches(), layout
        for batch in self._batches:
            self._counting.append(batch.finish)
            batch.finish = lambda _: None
            if batch.back_end is run_on_cpu:
                batch.back_end = RepeatedOnCpu()

    def _unbind(self) -> None:
        for batch, count in zip(self._batches, self._counting, strict=True):
            count(batch.next_counts)
        self._batches, self._counting = [], []


def _parameters(optimizer: RuleOptimizer) -> list[Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def _is_plain(param: Tensor) -> bool:
    """Returns whether it and its gradient are dense arrays of float32 or float64."""
    grad = param.grad
    return (
        type(param) in PLAIN_TYPES
        and type(grad) is Tensor
        and grad.layout is torch.strided
        and param.dtype is grad.dtype in (torch.float32, torch.float64)
        and param.is_contiguous()
        and grad.is_contiguous()
    )
