"""Copies of one model that go through a batch in a single pass."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap

from gradrace.facts import torch_races as facts
from gradrace.facts.fact import Fact
from gradrace.torch.workload.batches import Batch
from gradrace.torch.workload.copies import copied
from gradrace.torch.workload.randomness import generators_on
from gradrace.torch.workload.workload import Workload

# Beyond this, arithmetic outweighs the calls that a shared pass saves.
_MOST_PARAMETERS = {"cpu": 10**6}
_MOST_PARAMETERS_ELSEWHERE = 10**7


class Stack:
    """Models whose tensors are slices of one stack, which their own optimizers still step."""

    def __init__(self, models: Sequence[nn.Module], workload: Workload) -> None:
        self.models, self._workload = models, workload
        self._template = copied(models[0], workload.shared).train()
        named = [dict(model.named_parameters()) | dict(model.named_buffers()) for model in models]
        own = [name for name in named[0] if name not in workload.shared]
        self._members = {name: [tensors[name] for tensors in named] for name in own}
        self.tensors: dict[str, Tensor] = {}
        self._grads: dict[str, Sequence[Tensor]] = {}
        for name, members in self._members.items():
            stacked = torch.stack([member.detach() for member in members])
            for member, part in zip(members, stacked, strict=True):
                member.data = part
            self.tensors[name] = stacked.detach().requires_grad_(members[0].requires_grad)

    def backward(self, batch: Batch) -> None:
        """Gives each model its gradients, which keep their place in memory from step to step.

        All draw the same random numbers.
        """

        def loss(tensors: dict[str, Tensor]) -> Tensor:
            def model(*args: Any, **kwargs: Any) -> Any:
                return functional_call(self._template, tensors, args, kwargs)

            return self._workload.run(model, batch, self._template)[0]

        losses = vmap(loss, randomness="same")(self.tensors)
        trained = {name: tensor for name, tensor in self.tensors.items() if tensor.requires_grad}
        grads = torch.autograd.grad(losses.sum(), list(trained.values()), allow_unused=True)
        for name, grad in zip(trained, grads, strict=True):
            if name not in self._grads:
                self._grads[name] = torch.empty_like(trained[name]).unbind()
            for place, member in enumerate(self._members[name]):
                kept = self._grads[name][place]
                member.grad = None if grad is None else kept.copy_(grad[place])


def obstacle(workload: Workload, model: nn.Module) -> Fact | None:
    """Returns why copies of this model should take turns, or None if they can share a pass."""
    device, size = workload.device, sum(param.numel() for param in model.parameters())
    if size > _MOST_PARAMETERS.get(device.type, _MOST_PARAMETERS_ELSEWHERE):
        return facts.LargeModel()
    if workload.precision:
        return facts.MixedPrecision()
    has_convolutions = any(isinstance(one, nn.modules.conv._ConvNd) for one in model.modules())
    if has_convolutions and device.type == "cpu":
        return facts.ConvolutionsOnCpu()
    return _trial_failure(workload, model)


def _trial_failure(workload: Workload, model: nn.Module) -> Fact | None:
    """Returns what went wrong, unless a shared pass gives the same results as a plain one."""
    plain, generators = workload.model(workload.seed), generators_on(workload.device)
    states = [generator.get_state() for generator in generators]

    def plain_pass() -> None:
        workload.backward(workload.run(plain, workload.sample)[0], plain)

    if workload.losses.is_changed_by(plain, plain_pass):
        return facts.LossHasState()
    drew = any(not one.get_state().equal(was) for one, was in zip(generators, states, strict=True))
    try:
        stack = Stack([workload.model(workload.seed) for _ in range(2)], workload)
        stack.backward(workload.sample)
    except Exception:
        return facts.FailsUnderVmap()
    ours, theirs, start = (_results(one) for one in (stack.models[1], plain, model))
    for mine, expected, before in zip(ours, theirs, start, strict=True):
        # Where random numbers were drawn, all that can be compared is what changed.
        agrees = mine.equal(before) == expected.equal(before) if drew else _close(mine, expected)
        if not agrees:
            return facts.DiffersUnderVmap()
    return None


def _results(model: nn.Module) -> list[Tensor]:
    """Returns all that a pass changes: the gradients and the buffers."""
    grads = [
        torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in model.parameters()
    ]
    return [tensor.detach() for tensor in (*grads, *model.buffers())]


def _close(a: Tensor, b: Tensor) -> bool:
    if a.shape != b.shape or not a.numel():
        return a.shape == b.shape
    return bool((a.float() - b.float()).abs().max() <= 1e-3 * b.float().abs().max() + 1e-6)
