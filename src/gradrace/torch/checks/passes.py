"""One watched forward pass, with each call of a layer and of a loss in it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from gradrace.facts import checks as facts
from gradrace.facts.fact import Fact
from gradrace.torch.checks.cures import Cure
from gradrace.torch.workload.batches import Batch
from gradrace.torch.workload.calls import Calls, is_loss
from gradrace.torch.workload.graph import nodes_behind
from gradrace.torch.workload.outputs import class_axis
from gradrace.torch.workload.workload import Workload

Fix = Callable[[Tensor], Tensor]
# Gets a call's name and its result, and gives the result that the model goes on with.
ResultChange = Callable[[str, Any], Any]
# The name that the user's whole loss function goes by, as opposed to one of torch's inside it.
WHOLE_LOSS = "loss_fn"


def axis_of_units(name: str) -> int | None:
    """Returns the axis of a layer's units, if this call applies a layer's weights."""
    is_convolution = name.startswith("conv") and name.endswith(("1d", "2d", "3d"))
    if is_convolution or name == "batch_norm":
        return 1
    return -1 if name == "linear" else None


def slopes_of(value: Tensor, tensor: Tensor) -> Tensor:
    """Returns the gradient of a value's sum, which is 0 if it does not depend on the tensor."""
    if not (value.requires_grad and tensor.requires_grad):
        return torch.zeros_like(tensor)
    with torch.enable_grad():
        total = value.sum()
    return torch.autograd.grad(total, tensor, retain_graph=True, materialize_grads=True)[0]


@dataclass(frozen=True)
class LossCall:
    """An output, a target and the function that compares them: loss_fn, or a call inside."""

    name: str
    function: Callable[[Tensor, Tensor], Tensor]
    output: Tensor
    target: Tensor
    # Makes the cure that changes the output before it arrives.
    cure: Callable[[Fact, Fix], Cure]

    @property
    def title(self) -> facts.LossName:
        """What a finding calls this loss."""
        return facts.TheLoss() if self.name == WHOLE_LOSS else self.name

    @property
    def class_axis(self) -> int | None:
        if self.name in ("cross_entropy", "nll_loss"):
            return min(1, self.output.ndim - 1)
        return class_axis(self.output, self.target)

    @torch.no_grad()
    def loss(self, output: Tensor) -> float:
        return float(self.function(output.to(self.output.dtype), self.target).mean())

    @torch.enable_grad()
    def slopes(self, target: Tensor) -> Tensor:
        """Returns the loss's gradient at the same output, for that target."""
        output = self.output.detach().requires_grad_()
        return slopes_of(self.function(output, target.detach()), output)

    def perfect(self, axis: int) -> Tensor:
        """Returns 1 for each right class, and 0 for the others."""
        target, classes = self.target, self.output.shape[axis]
        is_soft = target.shape == self.output.shape
        labels = target.argmax(axis) if is_soft else target.clamp(0, classes - 1)
        return functional.one_hot(labels.long(), classes).movedim(-1, axis)


class Layer(NamedTuple):
    """What a linear layer, a convolution or a BatchNorm gave."""

    # Its place among the pass's layers.
    place: int
    result: Tensor
    axis: int
    node: Any


@dataclass
class Pass:
    """A forward pass, with the losses and the layers that were called in it."""

    loss: Tensor
    output: Any
    loss_calls: list[LossCall]
    layers: list[Layer]

    @classmethod
    def of(
        cls, workload: Workload, model: nn.Module, batch: Batch, change: ResultChange | None = None
    ) -> Pass:
        loss_calls, layers = list[LossCall](), list[Layer]()
        normalised: list[tuple[Tensor, Tensor]] = []

        def note(name: str, function: Any, args: Any, kwargs: Any) -> Any:
            if is_loss(name, args):
                loss_calls.append(_loss_call(name, function, args, kwargs, normalised))
            result = function(*args, **kwargs)
            result = change(name, result) if change else result
            if (axis := axis_of_units(name)) is not None:
                layers.append(Layer(len(layers), result, axis, result.grad_fn))
            if name == "log_softmax" and args:
                normalised.append((result, args[0]))
            return result

        with Calls(note):
            loss, output = workload.run(model, batch)
        loss_fn, target = workload.loss_fn, batch.target
        if loss_fn and isinstance(output, Tensor) and isinstance(target, Tensor):
            loss_calls.append(LossCall(WHOLE_LOSS, loss_fn, output, target, _cure_outside))
        loss_calls = [
            replace(one, function=partial(_under_autocast, workload, one.function))
            for one in loss_calls
            if one.output.is_floating_point()
        ]
        return cls(loss, output, loss_calls, layers)

    def last_layer(self, call: LossCall) -> Layer | None:
        """Returns the last layer with weights that the call's output comes from."""
        behind = set(nodes_behind(call.output))
        return next((layer for layer in reversed(self.layers) if layer.node in behind), None)

    def counted(self, call: LossCall) -> Tensor:
        """Returns False for the outputs that the whole loss passes over, such as padding's."""
        return slopes_of(self.loss, call.output) != 0


def _under_autocast(workload: Workload, function: Any, output: Tensor, target: Tensor) -> Any:
    with workload.autocast():
        return function(output, target)


def _loss_call(
    name: str, function: Any, args: Any, kwargs: Any, normalised: list[tuple[Tensor, Tensor]]
) -> LossCall:
    """Describes a call of one of torch's losses. `normalised` holds log_softmax's calls so far."""

    def compare(output: Tensor, target: Tensor) -> Any:
        return function(output, target, *args[2:], **kwargs)

    scores = next((given for result, given in normalised if result is args[0]), None)
    if name != "nll_loss" or scores is None or not args[0].allclose(scores.log_softmax(-1)):
        return LossCall(name, compare, args[0], args[1], partial(_cure_inside, name))
    # Together these two calls are a cross-entropy.
    return LossCall(
        "cross_entropy",
        lambda output, target: compare(output.log_softmax(-1), target),
        scores,
        args[1],
        partial(_cure_inside, "log_softmax"),
    )


def _cure_outside(advice: Fact, fix: Fix) -> Cure:
    """Returns the cure that applies `fix` to the model's output."""
    return Cure(advice, output=fix, mends_loss=True)


def _cure_inside(loss: str, advice: Fact, fix: Fix) -> Cure:
    """Returns the cure that applies `fix` to the first argument of each call of `loss`."""

    def call(name: str, function: Any, args: Any, kwargs: Any) -> Any:
        if name == loss:
            args = fix(args[0]), *args[1:]
        return function(*args, **kwargs)

    return Cure(advice, partial(Calls, call), mends_loss=True)
