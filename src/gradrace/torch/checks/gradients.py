"""Finds weights that ought to train, and that no gradient reaches."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from gradrace.facts import checks as facts
from gradrace.facts.fact import Fact
from gradrace.torch.checks.cures import Cure
from gradrace.torch.checks.specimen import Specimen, Suspicion
from gradrace.torch.checks.watching import NamedLayer, ignores_inputs, layers_of
from gradrace.torch.workload.calls import Calls
from gradrace.torch.workload.graph import nodes_behind, parameters_behind
from gradrace.torch.workload.tensors import floats_in, trainable

_MOST_NAMED = 4
_KIND = "no-gradient"

Item = TypeVar("Item")
Parameters = dict[str, nn.Parameter]


def gradient_faults(specimen: Specimen) -> Iterator[Suspicion]:
    """Finds weights without a gradient. An unused head is no fault, as the loss ignores it."""
    model = specimen.model()
    specimen.take_gradient(model, specimen.sample)
    loss, output = specimen.run(model, specimen.sample)
    if unlisted := _unlisted_weights(specimen, model, loss):
        yield Suspicion(_KIND, [unlisted])
    idle = _idle_parameters(specimen, model)
    if not idle:
        return
    if detached := _affecting_loss(specimen, idle, loss):
        reason = facts.DetachedWeights(names=_first_few([*detached]), weights=_size(detached))
        yield Suspicion(_KIND, [reason], _reattachment(specimen, model, detached))
    elif thrown := _thrown_away(specimen, idle):
        places = [layer.place for layer in thrown]
        yield Suspicion(_KIND, [facts.ResultThrownAway(layers=_first_few(places))])
    elif len(idle) == len(trainable(model)):
        yield Suspicion(_KIND, [facts.NoGradientAtAll(loss=loss.item())])
    elif ignores_inputs(output):
        # These are part of the pass, but their gradient is 0.
        dead = {name: param for name, param in idle.items() if param.grad is not None}
        if dead:
            names = _first_few([*dead])
            yield Suspicion(_KIND, [facts.DeadWeights(names=names, weights=_size(dead))])


def _first_few(items: Sequence[Item]) -> list[Item | facts.More]:
    if len(items) <= _MOST_NAMED:
        return list(items)
    return [*items[:_MOST_NAMED], facts.More(count=len(items) - _MOST_NAMED)]


def _size(parameters: Parameters) -> int:
    return sum(param.numel() for param in parameters.values())


def _unlisted_weights(specimen: Specimen, model: nn.Module, loss: Tensor) -> Fact | None:
    """Finds parameters that the loss depends on, and that the model does not list."""
    loss_fn = specimen.workload.losses.given
    parts = loss_fn.modules() if isinstance(loss_fn, nn.Module) else ()
    # A network inside the loss that is in eval mode, as for a perceptual loss, is meant to rest.
    resting = {id(param) for part in parts if not part.training for param in part.parameters()}
    unlisted = [param for param in parameters_behind(loss, model) if id(param) not in resting]
    if not unlisted:
        return None
    shapes = _first_few([tuple(param.shape) for param in unlisted])
    return facts.UnlistedWeights(weights=sum(map(Tensor.numel, unlisted)), shapes=shapes)


def _without_gradient(model: nn.Module) -> Parameters:
    trained = ((name, p) for name, p in model.named_parameters() if p.requires_grad and p.numel())
    return {name: p for name, p in trained if p.grad is None or not p.grad.to_dense().any()}


def _idle_parameters(specimen: Specimen, model: nn.Module) -> Parameters:
    """Returns the parameters that have no gradient now, nor with other weights on other rows."""
    idle = _without_gradient(model)
    if not idle:
        return idle
    sample, batches = specimen.sample, [specimen.training[-1]]
    if specimen.takes_few_rows and sample.rows > 2:
        # Slopes of 1 and -1, as a hinge has, can cancel over an even number of rows.
        batches.append(sample.picked(slice(1 - sample.rows % 2, None)))
    for batch in batches:
        # Behind a layer that starts at 0, a gradient arrives from the second step on.
        later = specimen.jittered(0.03)
        specimen.take_gradient(later, batch)
        still_idle = _without_gradient(later)
        idle = {name: param for name, param in idle.items() if name in still_idle}
    return idle


@torch.no_grad()
def _affecting_loss(specimen: Specimen, idle: Parameters, loss: Tensor) -> Parameters:
    """Returns those of the idle parameters that the loss depends on, by top-level module."""
    tolerance = max(1e-5, specimen.rounding) * abs(loss.item())

    def changes_loss(names: Collection[str]) -> bool:
        model = specimen.jittered(1.0, lambda name: name in names)
        other = specimen.run(model, specimen.sample)[0]
        return float((other - loss).abs().nan_to_num(math.inf)) > tolerance

    if not changes_loss(idle):
        return {}
    # An unused head must not be named beside a detached layer.
    by_module: dict[str, Parameters] = {}
    for name, param in idle.items():
        by_module.setdefault(name.split(".")[0], {})[name] = param
    if not 1 < len(by_module) <= _MOST_NAMED:
        return idle
    parts = filter(changes_loss, by_module.values())
    return {name: param for part in parts for name, param in part.items()} or idle


def _reattachment(specimen: Specimen, model: nn.Module, detached: Parameters) -> Cure | None:
    """Returns the cure that skips every detach(), if that lets a gradient through to them."""

    def without_detach(name: str, function: Any, args: Any, kwargs: Any) -> Any:
        return args[0] if name == "detach" and args[0].grad_fn else function(*args, **kwargs)

    with Calls(without_detach):
        specimen.take_gradient(model, specimen.sample)
    helps = detached.keys() - _without_gradient(model).keys()
    return Cure(facts.RemoveDetach(), partial(Calls, without_detach)) if helps else None


def _thrown_away(specimen: Specimen, idle: Collection[str]) -> list[NamedLayer]:
    """Returns the layers with these weights whose caller neither uses nor returns their result."""
    model = specimen.model()
    unused = {id(param) for name, param in model.named_parameters() if name in idle}
    # For each layer that is running, the idle layers that it has called.
    called: list[list[NamedLayer]] = [[]]
    thrown: dict[str, NamedLayer] = {}

    def weights_of(layer: NamedLayer) -> set[int]:
        return set(map(id, trainable(layer.module)))

    def left(layer: NamedLayer, output: Any) -> None:
        inner, weights = called.pop(), weights_of(layer)
        if weights and weights <= unused:
            if any(one.requires_grad for one in floats_in(output)):
                called[-1].append(layer)
        elif inner:
            # A result may also be handed over as an attribute, of the output or of the layer.
            attributes = {k: v for k, v in vars(layer.module).items() if k != "_parameters"}
            handed = output, getattr(output, "__dict__", None), attributes
            used = {id(getattr(node, "variable", None)) for node in nodes_behind(handed)}
            thrown.update({one.name: one for one in inner if weights_of(one).isdisjoint(used)})

    with layers_of(model, lambda *_: called.append([]), left):
        specimen.run(model, specimen.sample)
    return list(thrown.values())
