"""Finds a batch on which the loss or a gradient is not finite, and the place where that begins."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from gradrace.facts import checks as facts
from gradrace.facts.fact import Fact
from gradrace.torch.checks.data import features
from gradrace.torch.checks.specimen import Specimen, on_batch
from gradrace.torch.checks.watching import layers_of
from gradrace.torch.workload.batches import Batch
from gradrace.torch.workload.calls import Calls
from gradrace.torch.workload.entropies import OnlyValidTargets
from gradrace.torch.workload.graph import nodes_behind
from gradrace.torch.workload.outputs import labelled
from gradrace.torch.workload.tensors import floats_in, has_labels

# The extreme batches of each loader that are tried. Each costs up to a training step.
_MOST_EXTREMES = 8


def non_finite(
    specimen: Specimen, suspects: Sequence[Batch] = (), *, thorough: bool
) -> Fact | None:
    """Returns the origin of a NaN or an infinity, on the batches that are likeliest to have one.

    `suspects` are further batches to try. Only a `thorough` search takes the gradients of extreme
    batches. Targets that torch refuses raise `RefusedTargetsError`.
    """
    model, training = specimen.model(), specimen.training
    spoilt = [one for one in (*training, *specimen.held) if _count_non_finite(tuple(one))]
    # The last batch may be small.
    for batch in (*spoilt[:1], *suspects, specimen.sample, training[-1]):
        if not _is_finite(specimen, model, batch):
            return _origin(specimen, batch)
    for batches, is_training in ((training[:-1], True), (specimen.held, False)):
        for batch in _extremes(batches, specimen.workload.loss_fn):
            with torch.set_grad_enabled(is_training and thorough):
                is_finite = _is_finite(specimen, model.train(is_training), batch)
            # A batch of nothing but padding has no mean loss, and is never scored.
            if not is_finite and (specimen.workload.weight(batch) or _has_bad_gradient(model)):
                return _origin(specimen, batch)
    return None


def _count_non_finite(value: Any) -> int:
    return sum(int((~tensor.isfinite()).sum()) for tensor in floats_in(value))


def _has_bad_gradient(model: nn.Module) -> bool:
    grads = [param.grad.to_dense() for param in model.parameters() if param.grad is not None]
    return _count_non_finite(grads) > 0


def _is_finite(specimen: Specimen, model: nn.Module, batch: Batch) -> bool:
    with on_batch(batch), OnlyValidTargets():
        loss = specimen.take_gradient(model, batch)
    return not (_count_non_finite(loss) or _has_bad_gradient(model))


def _extremes(batches: Sequence[Batch], loss_fn: Any) -> list[Batch]:
    """Returns the batches that go furthest by some measure, where arithmetic fails first."""
    measures = [list(_measures(batch, loss_fn)) for batch in batches]
    places = [values.index(min(values)) for values in zip(*measures, strict=False)]
    return [batches[place] for place in dict.fromkeys(places)][:_MOST_EXTREMES]


def _measures(batch: Batch, loss_fn: Any) -> Iterator[float]:
    """Yields numbers that are low for an extreme batch, the likeliest causes first."""
    targets = [one for one in tree_leaves(batch.target) if _is_measurable(one)]
    inputs = [one for one in features(batch) if _is_measurable(one)]
    for target in targets:
        counted = (
            target.long().where(labelled(target, loss_fn), 0) if has_labels(target) else target
        )
        yield from (float(counted.min()), -float(counted.max()))
    # An empty row makes a mean 0 / 0, and a constant row has no spread to divide by.
    for tensor in (*inputs, *(target for target in targets if target.ndim > 1)):
        rows = tensor.reshape(len(tensor), -1).float()
        yield float(rows.abs().sum(1).min())
        yield float((rows.amax(1) - rows.amin(1)).min())
    for tensor in inputs:
        yield from (float(tensor.min()), -float(tensor.max()))


def _is_measurable(value: Any) -> bool:
    if not isinstance(value, Tensor) or value.is_nested or value.is_complex():
        return False
    return value.layout == torch.strided and value.ndim > 0 and value.numel() > 0


def _origin(specimen: Specimen, batch: Batch) -> Fact:
    """Returns where the first number that is not finite appears."""
    is_held_out = any(batch is one for one in specimen.held)
    model = specimen.model().train(not is_held_out)
    if found := _in_data(batch, is_held_out) or _in_parameters(model):
        return found
    trace = _Trace()
    loss = trace.forward(specimen, model, batch)
    if _count_non_finite(loss):
        return trace.forward_fault or facts.NonFiniteLoss()
    for node in nodes_behind(loss):
        node.register_hook(partial(trace.note_gradient, node, loss.item()))
    specimen.workload.backward(loss, model)
    return trace.backward_fault or facts.NonFiniteGradient(loss=loss.item())


def _in_data(batch: Batch, is_held_out: bool) -> Fact | None:
    found = facts.NonFiniteHeldOutData if is_held_out else facts.NonFiniteTrainingData
    parts: list[tuple[Fact, Any]] = [(facts.TheInput(), batch.args)]
    parts += [(facts.NamedInput(name=name), value) for name, value in batch.kwargs.items()]
    parts.append((facts.TheTarget(), batch.target))
    for part, value in parts:
        if count := _count_non_finite(value):
            return found(part=part, count=count)
    return None


def _in_parameters(model: nn.Module) -> Fact | None:
    for name, param in model.named_parameters():
        if count := _count_non_finite(param):
            return facts.NonFiniteParameter(name=name, count=count)
    return None


class _Trace:
    """Follows a pass, and keeps the first operation in each direction that is not finite."""

    def __init__(self) -> None:
        self.forward_fault: Fact | None = None
        self.backward_fault: Fact | None = None
        # The layers that are running, and the one that made each node of the autograd graph.
        self._running: list[Fact] = [facts.TheLoss()]
        self._owners: dict[Any, Fact] = {}

    def forward(self, specimen: Specimen, model: nn.Module, batch: Batch) -> Tensor:
        """Runs the batch, and returns its loss."""

        def left(*_: Any) -> None:
            self._running.pop()

        watched = layers_of(model, lambda layer, _: self._running.append(layer.place), left)
        with watched, Calls(self._note_call):
            return specimen.run(model, batch)[0]

    def _note_call(self, name: str, function: Any, args: Any, kwargs: Any) -> Any:
        given = tree_leaves((args, kwargs))
        # A mask is infinite on purpose, and harms only once it leads to NaN.
        is_meant = _count_non_finite(given) or any(
            isinstance(one, float) and math.isinf(one) for one in given
        )
        result = function(*args, **kwargs)
        results, place = floats_in(result), self._running[-1]
        self._owners.update(dict.fromkeys(nodes_behind(results, self._owners), place))
        count = _count_non_finite(results)
        # torch.empty leaves whatever was in memory.
        if self.forward_fault or not count or "empty" in name:
            return result
        if any(one.isnan().any() for one in results):
            self.forward_fault = facts.OperationGivesNaN(place=place, operation=name, count=count)
        elif not is_meant:
            self.forward_fault = facts.OperationGivesInfinity(
                place=place, operation=name, count=count
            )
        return result

    def note_gradient(self, node: Any, loss: float, results: Any, given: Any) -> None:
        count = _count_non_finite(results)
        if count and not (self.backward_fault or _count_non_finite(given)):
            self.backward_fault = facts.NonFiniteGradientOf(
                place=self._owners.get(node, facts.TheModel()),
                operation=node.name().split("Backward")[0].lower(),
                count=count,
                loss=loss,
            )
