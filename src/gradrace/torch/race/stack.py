"""Copies of one model that go through a batch in a single pass."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap

from gradrace.torch.workload.batches import Batch
from gradrace.torch.workload.copies import copied
from gradrace.torch.workload.randomness import generators_on
from gradrace.torch.workload.workload import Workload

# Beyond this, arithmetic outweighs the calls that a shared pass saves.
_MOST_PARAMETERS = {"cpu": 10**6}
_MOST_PARAMETERS_ELSEWHERE = 10**7


class Stack:
    """Each model's tensors become slices of the stack's, so its own optimizer steps them."""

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

            return self._workload.run(model, batch)[0]

        losses = vmap(loss, randomness="same")(self.tensors)
        trained = {name: tensor for name, tensor in self.tensors.items() if tensor.requires_grad}
        grads = torch.autograd.grad(losses.sum(), list(trained.values()), allow_unused=True)
        for name, grad in zip(trained, grads, strict=True):
            if name not in self._grads:
                self._grads[name] = torch.empty_like(trained[name]).unbind()
            for place, member in enumerate(self._members[name]):
                kept = self._grads[name][place]
                member.grad = None if grad is None else kept.copy_(grad[place])


def obstacle(workload: Workload, model: nn.Module) -> str | None:
    """Why copies of this model should take turns. A trial pass must match the plain one."""
    device, size = workload.device, sum(param.numel() for param in model.parameters())
    if size > _MOST_PARAMETERS.get(device.type, _MOST_PARAMETERS_ELSEWHERE):
        return "the model is large"
    if workload.precision:
        return "they use mixed precision"
    if device.type == "cpu" and any(
        isinstance(module, nn.modules.conv._ConvNd) for module in model.modules()
    ):
        return "convolutions are faster that way on a CPU"
    plain, generators = workload.model(workload.seed), generators_on(device)
    states = [generator.get_state() for generator in generators]
    workload.backward(workload.run(plain, workload.sample)[0], plain)
    drew = any(not one.get_state().equal(was) for one, was in zip(generators, states, strict=True))
    try:
        stack = Stack([workload.model(workload.seed) for _ in range(2)], workload)
        stack.backward(workload.sample)
    except Exception:
        return "the model cannot run under torch.vmap"
    ours, theirs, start = (_results(one) for one in (stack.models[1], plain, model))
    for mine, expected, before in zip(ours, theirs, start, strict=True):
        # Where random numbers were drawn, all that can be compared is what changed.
        if not (mine.equal(before) == expected.equal(before) if drew else _close(mine, expected)):
            return "the model behaves differently under torch.vmap"
    return None


def _results(model: nn.Module) -> list[Tensor]:
    grads = [
        torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in model.parameters()
    ]
    return [tensor.detach() for tensor in (*grads, *model.buffers())]


def _close(a: Tensor, b: Tensor) -> bool:
    if a.shape != b.shape or not a.numel():
        return a.shape == b.shape
    return bool((a.float() - b.float()).abs().max() <= 1e-3 * b.float().abs().max() + 1e-6)
