"""Whether the targets lie where the loss is defined, and whether the outputs can reach them."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradrace.facts import checks as facts
from gradrace.facts.fact import Fact
from gradrace.torch.checks.losses import is_softmax_loss
from gradrace.torch.checks.meetings import WHOLE_LOSS, Fix, Meeting, Pass, channel_axis, slopes_of
from gradrace.torch.checks.specimen import Specimen, Suspicion
from gradrace.torch.workload.batches import Batch
from gradrace.torch.workload.constant import are_shares, sum_to_one
from gradrace.torch.workload.entropies import span_of
from gradrace.torch.workload.graph import floats_in

# The highest target of those losses of torch's that silently take any. The lowest is 0.
_HIGHEST_TARGETS = {
    "binary_cross_entropy_with_logits": 1,
    "cross_entropy": 1,
    "poisson_nll_loss": math.inf,
}
_ROUNDING = 1e-3
# A last layer's output that drives any activation to its bound.
_HUGE = 1e4
# Bounds matter if the best output within them keeps this share of a blind guess's loss.
_LOGITS_KEEP, _VALUES_KEEP = 0.15, 0.05


def target_range(specimen: Specimen) -> Iterator[Suspicion]:
    """Finds targets that the loss is not made for."""
    batch = _with_widest_targets(specimen)
    is_sample = batch is specimen.sample
    watched = specimen.first_pass if is_sample else specimen.watch(specimen.near_start, batch)
    for meeting in watched.meetings:
        if reason := _outside_domain(watched, meeting) or _below_floor(meeting):
            yield Suspicion("target-range", reason)
            return
    if _needs_signs(specimen, batch, watched):
        yield Suspicion("target-range", [facts.TargetsNeedSigns()])


def _with_widest_targets(specimen: Specimen) -> Batch:
    def width(batch: Batch) -> float:
        if not isinstance(target := batch.target, Tensor) or not target.numel():
            return 0
        return float(target.max()) - float(target.min())

    return max([specimen.sample, *specimen.training, *specimen.held], key=width)


def _outside_domain(watched: Pass, meeting: Meeting) -> list[Fact] | None:
    """Finds targets that one of torch's losses takes, but is not defined for."""
    if meeting.name not in _HIGHEST_TARGETS or meeting.target.shape != meeting.output.shape:
        return None
    target, highest = meeting.target.detach(), _HIGHEST_TARGETS[meeting.name]
    is_outside = (target < -_ROUNDING) | (target > highest + _ROUNDING)
    # A value such as -1 may mark a missing target, which the loss then masks.
    if is_outside.any() and (is_outside & watched.counted(meeting)).any():
        outside = facts.TargetsAreNotShares if highest == 1 else facts.TargetsAreNegative
        return [outside(loss=meeting.name, **span_of(target)), facts.LowerLossMisleads()]
    if meeting.name == "cross_entropy" and (sums := target.sum(meeting.class_axis)).max() > 1.05:
        return [facts.TargetsDoNotSumToOne(**span_of(sums))]
    return None


def _below_floor(meeting: Meeting) -> list[Fact] | None:
    """Finds a hand-written loss that is made for targets from 0 to 1, and gets others."""
    target = meeting.target.detach()
    if meeting.name != WHOLE_LOSS or target.numel() != meeting.output.numel():
        return None
    if are_shares(target) or target.min() == target.max():
        return None
    shares = (target - target.min()) / (target.max() - target.min())
    signs = torch.where(shares > 0.5, 1.0, -1.0).reshape(meeting.output.shape)
    if are_shares(meeting.output):
        outputs = [0.5 + signs * distance for distance in (0.4, 0.49, 0.4999)]
    else:
        outputs = [signs * size for size in (2, 12, 100 * float(target.abs().max()))]
    # The loss may refuse these outputs, which shows that it is of another sort.
    with suppress(Exception):
        mended = replace(meeting, target=shares.to(target.dtype))
        first, second, last = map(meeting.loss, outputs)
        # A likelihood may be negative too, but it rises again beyond its best output.
        keeps_falling = second < min(first, -_ROUNDING) and not last > second + _ROUNDING
        has_floor = not any(mended.loss(one) < -_ROUNDING for one in outputs)
        # A policy's loss, which weighs by a reward, asks nothing of a row whose reward is 0.
        evens = (torch.full_like(outputs[0], float(one)) for one in outputs[0].aminmax())
        asks_both = all(mended.loss(even) > mended.loss(outputs[0]) for even in evens)
        if keeps_falling and has_floor and asks_both:
            return [facts.LossHasNoFloor(loss=second, **span_of(target))]
    return None


def _needs_signs(specimen: Specimen, batch: Batch, watched: Pass) -> bool:
    """Returns whether the loss learns nothing from a target of 0 but does from -1, as a hinge."""
    target = batch.target
    if not (specimen.has_rows and isinstance(target, Tensor) and target.numel() == batch.rows):
        return False
    if target.dtype == torch.bool or set(target.flatten().tolist()) != {0, 1}:
        return False

    def teaches(one: Pass) -> Tensor:
        outputs = [*floats_in(one.output), *(meeting.output for meeting in one.meetings)]
        rows = torch.zeros(batch.rows, dtype=torch.bool, device=target.device)
        for output in (each for each in outputs if each.shape[:1] == (batch.rows,)):
            rows |= slopes_of(one.loss, output).reshape(batch.rows, -1).any(1)
        return rows

    is_zero, before = target.flatten() == 0, teaches(watched)
    # Among torch's losses for classes, -1 would be an error.
    has_classes = any(meeting.class_axis is not None for meeting in watched.meetings)
    if has_classes or before[is_zero].any():
        return False
    signed = batch.swapped((target, 2 * target - 1))
    return bool(teaches(specimen.watch(specimen.near_start, signed))[is_zero].any())


def output_range(specimen: Specimen) -> Iterator[Suspicion]:
    """Finds a last activation that keeps the outputs from where the loss wants them."""
    for place, meeting in enumerate(specimen.first_pass.meetings):
        if found := _shares_for_several_labels(meeting):
            yield Suspicion("output-range", [found])
            return
        if not (reach := _reach(specimen, place)):
            continue
        if found := _cuts_logits(meeting, reach) or _misses_values(meeting, reach):
            yield Suspicion("output-range", [_bounds(reach), found])
            return


def _shares_for_several_labels(meeting: Meeting) -> Fact | None:
    """Finds a softmax whose targets have several classes at once."""
    output, target = meeting.output, meeting.target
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
    usual = specimen.first_pass.meetings[place].output
    if not usual.clamp(low, high).allclose(usual, atol=_ROUNDING):
        return None
    is_bounded = low.isfinite().any() or high.isfinite().any()
    return _Reach(low, high, lowest.equal(middle)) if is_bounded else None


def _loss_input(specimen: Specimen, place: int, fill: Fix) -> Tensor | None:
    """Returns what reaches a meeting if the last layer gives these values.

    Returns None if other weights have a say in it too.
    """
    before, places = specimen.first_pass.meetings[place], count()
    layer = specimen.first_pass.last_layer(before)
    if not layer or layer.node is before.output.grad_fn:
        return None

    def filled(name: str, result: Any) -> Any:
        is_last = channel_axis(name) is not None and next(places) == layer.place
        return fill(result) if is_last else result

    try:
        output = specimen.watch(specimen.near_start, specimen.sample, filled).meetings[place].output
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


def _cuts_logits(meeting: Meeting, reach: _Reach) -> Fact | None:
    """Finds bounds that keep logits from giving a confident answer."""
    low, high, is_flat = reach
    if low.min() != low.max() or high.min() != high.max():
        return None
    if (axis := meeting.class_axis) is not None and is_softmax_loss(meeting):
        is_right = meeting.perfect(axis) > 0
    elif meeting.name == "binary_cross_entropy_with_logits":
        is_right = meeting.target > 0.5
    else:
        return None
    if is_flat:
        return facts.LogitsCutOff(loss=meeting.title)
    answers = [torch.where(is_right, size, -size) for size in (0.0, 0.5, 1.0, 2.0, 4.0, 8.0)]
    even, *free = map(meeting.loss, answers)
    best = min(meeting.loss(answer.clamp(low, high)) for answer in answers)
    if not best - min(free) > _LOGITS_KEEP * (even - min(free)) > 0:
        return None
    return facts.LogitsTooSmall(loss=meeting.title, lowest=best)


def _misses_values(meeting: Meeting, reach: _Reach) -> Fact | None:
    """Finds targets of a regression that lie beyond the bounds."""
    target = meeting.target.detach()
    if not target.is_floating_point() or target.numel() != meeting.output.numel():
        return None
    target = target.reshape(meeting.output.shape)
    nearest = target.clamp(reach.low, reach.high)
    if nearest.equal(target):
        return None
    # A loss that refuses the targets as outputs does not ask the model to reach them.
    with suppress(Exception):
        exact, best = meeting.loss(target), meeting.loss(nearest)
        blind = meeting.loss(target.mean(0).expand_as(target))
        # A loss of ranks or of directions is content with any scale.
        is_distance = abs(exact) <= _ROUNDING * blind < meeting.loss(target / 2)
        if is_distance and best > _VALUES_KEEP * blind:
            share = float((nearest != target).float().mean())
            return facts.TargetsOutOfReach(share=share, lowest=best, **span_of(target))
    return None
