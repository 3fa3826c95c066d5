"""Finds targets that lie where the loss is not defined."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from gradrace.facts import checks as facts
from gradrace.facts.fact import Fact
from gradrace.torch.checks.passes import WHOLE_LOSS, LossCall, Pass, slopes_of
from gradrace.torch.checks.specimen import Specimen, Suspicion
from gradrace.torch.workload.batches import Batch
from gradrace.torch.workload.tensors import are_shares, floats_in, span_of

# The highest target of those losses of torch's that silently take any. The lowest is 0.
_HIGHEST_TARGETS = {
    "binary_cross_entropy_with_logits": 1,
    "cross_entropy": 1,
    "poisson_nll_loss": math.inf,
}
_ROUNDING = 1e-3


def target_range(specimen: Specimen) -> Iterator[Suspicion]:
    """Finds targets that the loss is not made for."""
    batch = _with_widest_targets(specimen)
    is_sample = batch is specimen.sample
    watched = specimen.first_pass if is_sample else specimen.watch(specimen.near_start, batch)
    for call in watched.loss_calls:
        if reason := _outside_domain(watched, call) or _below_floor(call):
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


def _outside_domain(watched: Pass, call: LossCall) -> list[Fact] | None:
    """Finds targets that one of torch's losses takes, but is not defined for."""
    if call.name not in _HIGHEST_TARGETS or call.target.shape != call.output.shape:
        return None
    target, highest = call.target.detach(), _HIGHEST_TARGETS[call.name]
    is_outside = (target < -_ROUNDING) | (target > highest + _ROUNDING)
    # A value such as -1 may mark a missing target, which the loss then masks.
    if is_outside.any() and (is_outside & watched.counted(call)).any():
        outside = facts.TargetsAreNotShares if highest == 1 else facts.TargetsAreNegative
        return [outside(loss=call.name, **span_of(target)), facts.LowerLossMisleads()]
    if call.name == "cross_entropy" and (sums := target.sum(call.class_axis)).max() > 1.05:
        return [facts.TargetsDoNotSumToOne(**span_of(sums))]
    return None


def _below_floor(call: LossCall) -> list[Fact] | None:
    """Finds a hand-written loss that is made for targets from 0 to 1, and gets others."""
    target = call.target.detach()
    if call.name != WHOLE_LOSS or target.numel() != call.output.numel():
        return None
    if are_shares(target) or target.min() == target.max():
        return None
    shares = (target - target.min()) / (target.max() - target.min())
    signs = torch.where(shares > 0.5, 1.0, -1.0).reshape(call.output.shape)
    if are_shares(call.output):
        outputs = [0.5 + signs * distance for distance in (0.4, 0.49, 0.4999)]
    else:
        outputs = [signs * size for size in (2, 12, 100 * float(target.abs().max()))]
    # The loss may refuse these outputs, which shows that it is of another sort.
    with suppress(Exception):
        mended = replace(call, target=shares.to(target.dtype))
        first, second, last = map(call.loss, outputs)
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
        outputs = [*floats_in(one.output), *(call.output for call in one.loss_calls)]
        rows = torch.zeros(batch.rows, dtype=torch.bool, device=target.device)
        for output in (each for each in outputs if each.shape[:1] == (batch.rows,)):
            rows |= slopes_of(one.loss, output).reshape(batch.rows, -1).any(1)
        return rows

    is_zero, before = target.flatten() == 0, teaches(watched)
    # Among torch's losses for classes, -1 would be an error.
    has_classes = any(call.class_axis is not None for call in watched.loss_calls)
    if has_classes or before[is_zero].any():
        return False
    signed = batch.swapped((target, 2 * target - 1))
    return bool(teaches(specimen.watch(specimen.near_start, signed))[is_zero].any())
