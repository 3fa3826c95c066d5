"""Copies of one model that go through a batch in a single pass."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap

from gradrace.torch.race.batches import Batch
from gradrace.torch.race.isolation import copied, generators_on
from gradrace.torch.race.problem import TorchProblem

# Beyond this, arithmetic outweighs the calls that a shared pass saves.
_MOST_PARAMETERS = {"cpu": 10**6}
_MOST_PARAMETERS_ELSEWHERE = 10**7


class Stack:
    """Each model's tensors become slices of the stack's, so its own optimizer steps them."""

    def __init__(self, models: Sequence[nn.Module]) -> None:
        self.models, self._template = models, copied(models[0])
        named = [dict(model.named_parameters()) | dict(model.named_buffers()) for model in models]
        self._members = {name: [tensors[name] for tensors in named] for name in named[0]}
        self.tensors: dict[str, Tensor] = {}
        self._grads: dict[str, Sequence[Tensor]] = {}
        for name, members in self._members.items():
            stacked = torch.stack([member.detach() for member in members])
            for member, part in zip(members, stacked, strict=True):
                member.data = part
            self.tensors[name] = stacked.detach().requires_grad_(members[0].requires_grad)

    def each(self, batch: Batch, training: bool, then: Callable[[Any], Any]) -> Any:
        """`then` of each model's output, stacked. All draw the same random numbers."""

        def one(tensors: dict[str, Tensor]) -> Any:
            return then(functional_call(self._template, tensors, batch.args, batch.kwargs))

        if self._template.training != training:
            self._template.train(training)
        return vmap(one, randomness="same")(self.tensors)

    def backward(self, losses: Tensor) -> None:
        """Gives each model its gradients, which keep their place in memory from step to step."""
        trained = {name: tensor for name, tensor in self.tensors.items() if tensor.requires_grad}
        grads = torch.autograd.grad(losses.sum(), list(trained.values()), allow_unused=True)
        for name, grad in zip(trained, grads, strict=True):
            if name not in self._grads:
                self._grads[name] = torch.empty_like(trained[name]).unbind()
            for place, member in enumerate(self._members[name]):
                kept = self._grads[name][place]
                member.grad = None if grad is None else kept.copy_(grad[place])


def obstacle(problem: TorchProblem, model: nn.Module) -> str | None:
    """Why copies of this model should take turns. A trial pass must match the plain one."""
    device, batch = problem.device, problem.sample.cloned()
    if problem.size > _MOST_PARAMETERS.get(device.type, _MOST_PARAMETERS_ELSEWHERE):
        return "the model is large"
    if device.type == "cpu" and any(
        isinstance(module, nn.modules.conv._ConvNd) for module in model.modules()
    ):
        return "convolutions are faster that way on a CPU"
    plain, generators = copied(model), generators_on(device)
    states = [generator.get_state() for generator in generators]
    problem.loss(plain(*batch.args, **batch.kwargs), batch).backward()  # type: ignore[no-untyped-call]
    drew = any(not one.get_state().equal(was) for one, was in zip(generators, states, strict=True))
    try:
        batch = problem.sample.cloned()
        stack = Stack([copied(model) for _ in range(2)])
        stack.backward(stack.each(batch, True, lambda out: problem.loss(out, batch)))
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
    return bool((a.double() - b.double()).abs().max() <= 1e-3 * b.double().abs().max() + 1e-6)
