"""Finds a last activation that keeps the outputs from the values that the loss wants."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradrace.facts import checks as facts
from gradrace.facts.fact import Fact
from gradrace.torch.checks.losses import is_softmax_loss
from gradrace.torch.checks.passes import Fix, LossCall, axis_of_units
from gradrace.torch.checks.specimen import Specimen, Suspicion
from gradrace.torch.workload.tensors import are_shares, span_of, sum_to_one

_ROUNDING = 1e-3
# A last layer's output that drives any activation to its bound.
_HUGE = 1e4
# Bounds matter if the best output within them keeps this share of a blind guess's loss.
_LOGITS_KEEP, _VALUES_KEEP = 0.15, 0.05


def output_range(specimen: Specimen) -> Iterator[Suspicion]:
    """Finds a last activation that keeps the outputs from where the loss wants them."""
    for place, call in enumerate(specimen.first_pass.loss_calls):
        if found := _shares_for_several_labels(call):
            yield Suspicion("output-range", [found])
            return
        if not (reach := _reach(specimen, place)):
            continue
        if found := _cuts_logits(call, reach) or _misses_values(call, reach):
            yield Suspicion("output-range", [_bounds(reach), found])
            return


def _shares_for_several_labels(call: LossCall) -> Fact | None:
    """Finds a softmax whose targets have several classes at once."""
    output, target = call.output, call.target
    if output.ndim < 2 or output.shape != target.shape:
        return None
    if not (sum_to_one(output, 1) and are_shares(target)):
        return None
    share = float((target.sum(1) > 1.5).float().mean())
    return facts.SoftmaxForSeveralLabels(share=share) if share >= 0.1 else None


class _Reach(NamedTuple):
    """The bounds of each output, and whether every negative value is cut off alike."""

    low: Tensor
    high: Tensor
    is_flat: bool


def _reach(specimen: Specimen, place: int) -> _Reach | None:
    """Returns the outputs' bounds, if only a bounded activation follows the last layer."""
    lowest = _loss_input(specimen, place, lambda result: torch.full_like(result, -_HUGE))
    if lowest is None or (lowest == -_HUGE).all() or not (lowest == lowest[:1]).all():
        return None
    middle = _loss_input(specimen, place, torch.zeros_like)
    highest = _loss_input(specimen, place, lambda result: torch.full_like(result, _HUGE))
    mixed = _loss_input(specimen, place, lambda result: torch.randn_like(result).sign() * _HUGE)
    if middle is None or highest is None or mixed is None:
        return None
    # An activation takes each value by itself, unlike a normalisation or a similarity.
    if not (mixed.isclose(lowest) | mixed.isclose(highest)).all():
        return None
    bounds = torch.stack(torch.stack([lowest, middle, highest]).aminmax(dim=0))
    low, high = bounds.where(bounds.abs() < _HUGE / 10, bounds.sign() * math.inf)
    usual = specimen.first_pass.loss_calls[place].output
    if not usual.clamp(low, high).allclose(usual, atol=_ROUNDING):
        return None
    is_bounded = low.isfinite().any() or high.isfinite().any()
    return _Reach(low, high, lowest.equal(middle)) if is_bounded else None


def _loss_input(specimen: Specimen, place: int, fill: Fix) -> Tensor | None:
    """Returns what reaches a loss call if the last layer gives these values.

    Returns None if other weights have a say in it too.
    """
    before, places = specimen.first_pass.loss_calls[place], count()
    layer = specimen.first_pass.last_layer(before)
    if not layer or layer.node is before.output.grad_fn:
        return None

    def filled(name: str, result: Any) -> Any:
        is_last = axis_of_units(name) is not None and next(places) == layer.place
        return fill(result) if is_last else result

    try:
        output = (
            specimen.watch(specimen.near_start, specimen.sample, filled).loss_calls[place].output
        )
    except (ValueError, RuntimeError, IndexError, AssertionError):
        # The layer's values must be moderate, as those for a distribution's scale must.
        return None
    is_alike = output.ndim > 0 and output.shape == before.output.shape
    return output if is_alike and not (output.requires_grad or output.isnan().any()) else None


def _bounds(reach: _Reach) -> Fact:
    low, high = float(reach.low.min()), float(reach.high.max())
    if math.isinf(high):
        return facts.OutputsBoundedBelow(low=low)
    if math.isinf(low):
        return facts.OutputsBoundedAbove(high=high)
    return facts.OutputsBounded(low=low, high=high)


def _cuts_logits(call: LossCall, reach: _Reach) -> Fact | None:
    """Finds bounds that keep logits from giving a confident answer."""
    low, high, is_flat = reach
    if low.min() != low.max() or high.min() != high.max():
        return None
    if (axis := call.class_axis) is not None and is_softmax_loss(call):
        is_right = call.perfect(axis) > 0
    elif call.name == "binary_cross_entropy_with_logits":
        is_right = call.target > 0.5
    else:
        return None
    if is_flat:
        return facts.LogitsCutOff(loss=call.title)
    answers = [torch.where(is_right, size, -size) for size in (0.0, 0.5, 1.0, 2.0, 4.0, 8.0)]
    even, *free = map(call.loss, answers)
    best = min(call.loss(answer.clamp(low, high)) for answer in answers)
    if not best - min(free) > _LOGITS_KEEP * (even - min(free)) > 0:
        return None
    return facts.LogitsTooSmall(loss=call.title, lowest=best)


def _misses_values(call: LossCall, reach: _Reach) -> Fact | None:
    """Finds targets of a regression that lie beyond the bounds."""
    target = call.target.detach()
    if not target.is_floating_point() or target.numel() != call.output.numel():
        return None
    target = target.reshape(call.output.shape)
    nearest = target.clamp(reach.low, reach.high)
    if nearest.equal(target):
        return None
    # A loss that refuses the targets as outputs does not ask the model to reach them.
    with suppress(Exception):
        exact, best = call.loss(target), call.loss(nearest)
        blind = call.loss(target.mean(0).expand_as(target))
        # A loss of ranks or of directions is content with any scale.
        is_distance = abs(exact) <= _ROUNDING * blind < call.loss(target / 2)
        if is_distance and best > _VALUES_KEEP * blind:
            share = float((nearest != target).float().mean())
            return facts.TargetsOutOfReach(share=share, lowest=best, **span_of(target))
    return None
