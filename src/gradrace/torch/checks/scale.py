"""Finds inputs and targets that are far too large or too small to train on."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from gradrace.facts import checks as facts
from gradrace.facts.fact import Fact
from gradrace.torch.checks.cures import Cure
from gradrace.torch.checks.data import MOST_COMPARED
from gradrace.torch.checks.specimen import Specimen, Suspicion
from gradrace.torch.workload.batches import Batch

# Numbers of a size outside these are worth an experiment.
_SMALL, _LARGE = 0.01, 15.0


class _Scale(NamedTuple):
    """Values of an odd size, with what standardises them by column or by channel."""

    reason: Fact
    centre: Tensor
    size: Tensor


def unscaled(specimen: Specimen) -> Iterator[Suspicion]:
    """Suspects values of an odd size. Only a trial of standardising makes that a finding."""
    if not specimen.has_rows:
        return
    batches = specimen.spread(specimen.training, MOST_COMPARED)
    inputs, target = _odd_inputs(specimen, batches), _odd_target(specimen, batches)
    if not (inputs or target):
        return

    def standardised(batch: Batch) -> Batch:
        values, tree = tree_flatten((batch.args, batch.kwargs))
        for place, (_, centre, size) in inputs.items():
            values[place] = ((values[place] - centre) / size).to(values[place].dtype)
        args, kwargs = tree_unflatten(values, tree)
        return Batch(args, kwargs, batch.target)

    def in_units(output: Any) -> Any:
        """Scales the output up in place of the target down, so the loss keeps its units."""
        if not target:
            return output
        shaped = output.reshape(-1, *specimen.sample.target.shape[1:])
        return (shaped * target.size + target.centre).reshape(output.shape)

    reason = [scale.reason for scale in inputs.values()]
    advice: Fact = facts.StandardiseInputs()
    if target:
        reason.append(target.reason)
        advice = facts.StandardiseBoth() if inputs else facts.StandardiseTarget()
    cure = Cure(advice, inputs=standardised, output=in_units)
    yield Suspicion("unscaled", reason, cure, is_certain=False)


def _odd_inputs(specimen: Specimen, batches: Sequence[Batch]) -> dict[int, _Scale]:
    """Returns the inputs of an odd size, by their place among a batch's flattened arguments."""
    sample, odd = specimen.sample, {}
    parts: list[Fact] = [facts.TheInput() for _ in tree_leaves(sample.args)]
    for name, value in sample.kwargs.items():
        parts += [facts.NamedInput(name=name) for _ in tree_leaves(value)]
    leaves = [tree_leaves((batch.args, batch.kwargs)) for batch in batches]
    for place, leaf in enumerate(tree_leaves((sample.args, sample.kwargs))):
        # A model that works out its own loss takes the target as an argument.
        is_target = specimen.workload.loss_fn is None and leaf is sample.target
        if not isinstance(leaf, Tensor) or is_target:
            continue
        if scale := _odd_scale(parts[place], [each[place] for each in leaves]):
            odd[place] = scale
    return odd


def _odd_target(specimen: Specimen, batches: Sequence[Batch]) -> _Scale | None:
    """Returns the scale of a regression's target, if that is odd."""
    output, target = specimen.first_pass.output, specimen.sample.target
    if specimen.workload.loss_fn is None:
        return None
    if not (isinstance(output, Tensor) and isinstance(target, Tensor)):
        return None
    if output.numel() != target.numel():
        return None
    return _odd_scale(facts.TheTarget(), [batch.target for batch in batches])


def _channel_axis(values: Tensor) -> int | None:
    """Returns the axis of a table's columns, an image's channels or a sequence's features."""
    if values.ndim == 1:
        return None
    is_last = values.ndim > 2 and values.shape[-1] < values.shape[1]
    return values.ndim - 1 if is_last and (values.ndim == 3 or values.shape[-1] <= 4) else 1


def by_channel(values: Tensor, like: Tensor) -> Tensor:
    """Returns the values as a table, with one column for each channel that `like` has."""
    if (axis := _channel_axis(like)) is None:
        return values.reshape(-1, 1)
    return values.movedim(axis, -1).flatten(0, -2)


def _odd_scale(part: Fact, tensors: Sequence[Tensor]) -> _Scale | None:
    """Returns the scale of one part of the batches, if its largest channel has an odd size."""
    first = tensors[0]
    if not first.is_floating_point() or first.layout != torch.strided or not first.numel():
        return None
    if len({tensor.shape[1:] for tensor in tensors}) > 1:
        tensors = [first]
    values = torch.cat(list(tensors)).float()
    axes = [axis for axis in range(values.ndim) if axis != _channel_axis(values)]
    centre, spread = values.mean(axes, keepdim=True), values.std(axes, correction=0, keepdim=True)
    sizes = (centre.square() + spread.square()).sqrt().flatten()
    if not sizes.isfinite().all() or _SMALL <= sizes.max() <= _LARGE or not sizes.any():
        return None
    column = int(sizes.argmax())
    mean, deviation = float(centre.flatten()[column]), float(spread.flatten()[column])
    reason: Fact = facts.Unscaled(part=part, mean=mean, deviation=deviation)
    if values.ndim == 2 and len(sizes) > 1:
        reason = facts.UnscaledColumn(part=part, column=column, mean=mean, deviation=deviation)
    # A column that is nearly always the same must not tower over the others.
    size = torch.maximum(spread, (values - centre).abs().amax(axes, keepdim=True) / 8)
    return _Scale(reason, centre, size.where(size > 0, 1))
