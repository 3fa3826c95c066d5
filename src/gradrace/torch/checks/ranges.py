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

from gradrace.base.wording import number
from gradrace.torch.checks.losses import are_shares, is_softmax_loss, sum_to_one
from gradrace.torch.checks.meetings import WHOLE_LOSS, Fix, Meeting, Pass, channel_axis, slopes_of
from gradrace.torch.checks.subject import Subject, Suspicion, swapped
from gradrace.torch.workload.batches import Batch
from gradrace.torch.workload.graph import floats_in

# The targets that torch's losses are defined for, where they do not refuse others themselves.
_DOMAINS = {
    "binary_cross_entropy_with_logits": (0, 1, "from 0 to 1"),
    "cross_entropy": (0, 1, "from 0 to 1"),
    "poisson_nll_loss": (0, math.inf, "of 0 or more"),
}
_ROUNDING = 1e-3
# A last layer's output that drives any activation to its bound.
_HUGE = 1e4
# Bounds matter if the best output within them keeps this share of a blind guess's loss.
_LOGITS_KEEP, _VALUES_KEEP = 0.15, 0.05


def target_range(subject: Subject) -> Iterator[Suspicion]:
    batch = _with_widest_targets(subject)
    is_sample = batch is subject.sample
    watched = subject.first_pass if is_sample else subject.watch(subject.stirred, batch)
    for meeting in watched.meetings:
        if reason := _outside_domain(watched, meeting) or _below_floor(meeting):
            yield Suspicion("target-range", reason)
            return
    if reason := _zeros_say_nothing(subject, batch, watched):
        yield Suspicion("target-range", reason)


def _with_widest_targets(subject: Subject) -> Batch:
    def width(batch: Batch) -> float:
        if not isinstance(target := batch.target, Tensor) or not target.numel():
            return 0
        return float(target.max()) - float(target.min())

    return max([subject.sample, *subject.training, *subject.held], key=width)


def _span(values: Tensor) -> str:
    return f"from {number(float(values.min()), 3)} to {number(float(values.max()), 3)}"


def _outside_domain(watched: Pass, meeting: Meeting) -> str | None:
    if meeting.name not in _DOMAINS or meeting.target.shape != meeting.output.shape:
        return None
    low, high, allowed = _DOMAINS[meeting.name]
    target = meeting.target.detach()
    is_outside = (target < low - _ROUNDING) | (target > high + _ROUNDING)
    # A value such as -1 may mark a missing target, which the loss then masks.
    if is_outside.any() and (is_outside & watched.counted(meeting)).any():
        return (
            f"The targets given to {meeting.name} run {_span(target)}, but it is defined for "
            f"targets {allowed}. With others, a lower loss does not mean a better model."
        )
    if meeting.name == "cross_entropy" and (sums := target.sum(meeting.class_axis)).max() > 1.05:
        return (
            "cross_entropy reads targets of the output's shape as probabilities, but their sums "
            f"over the classes run {_span(sums)}, where each should be 1."
        )
    return None


def _below_floor(meeting: Meeting) -> str | None:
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
            return (
                f"The targets run {_span(target)}, and ever more extreme outputs take the loss "
                f"to {number(second, 3)} and below. With targets from 0 to 1 it stays above 0, "
                "so it is made for those."
            )
    return None


def _zeros_say_nothing(subject: Subject, batch: Batch, watched: Pass) -> str | None:
    """A hinge multiplies the output by the target, and so needs -1 and 1."""
    target = batch.target
    if not (subject.has_rows and isinstance(target, Tensor) and target.numel() == batch.rows):
        return None
    if target.dtype == torch.bool or set(target.flatten().tolist()) != {0, 1}:
        return None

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
        return None
    signed = swapped(batch, (target, 2 * target - 1))
    if not teaches(subject.watch(subject.stirred, signed))[is_zero].any():
        return None
    return (
        "The targets are 0 and 1, and the loss is made for -1 and 1: rows whose target is 0 "
        "give no gradient, and they do give one when it is -1."
    )


def output_range(subject: Subject) -> Iterator[Suspicion]:
    for place, meeting in enumerate(subject.first_pass.meetings):
        if found := _shares_for_several_labels(meeting):
            yield Suspicion("output-range", found)
            return
        if not (reach := _reach(subject, place)):
            continue
        if found := _cuts_logits(meeting, reach) or _misses_values(meeting, reach):
            yield Suspicion("output-range", f"{_bounds(reach)} {found}")
            return


def _shares_for_several_labels(meeting: Meeting) -> str | None:
    output, target = meeting.output, meeting.target
    if output.ndim < 2 or output.shape != target.shape or not sum_to_one(output, 1):
        return None
    if not are_shares(target) or (share := float((target.sum(1) > 1.5).float().mean())) < 0.1:
        return None
    return (
        f"The outputs sum to 1 over the classes, as after a softmax, but {share:.0%} of a batch's "
        "targets have several classes at once."
    )


class _Reach(NamedTuple):
    """The bounds of each output, and whether every negative value is cut off alike."""

    low: Tensor
    high: Tensor
    is_flat: bool


def _reach(subject: Subject, place: int) -> _Reach | None:
    """None unless an activation with a bound is all that follows the last layer."""
    lowest = _given(subject, place, lambda result: torch.full_like(result, -_HUGE))
    if lowest is None or (lowest == -_HUGE).all() or not (lowest == lowest[:1]).all():
        return None
    middle = _given(subject, place, torch.zeros_like)
    highest = _given(subject, place, lambda result: torch.full_like(result, _HUGE))
    mixed = _given(subject, place, lambda result: torch.randn_like(result).sign() * _HUGE)
    if middle is None or highest is None or mixed is None:
        return None
    # An activation takes each value by itself, unlike a normalisation or a similarity.
    if not (mixed.isclose(lowest) | mixed.isclose(highest)).all():
        return None
    bounds = torch.stack(torch.stack([lowest, middle, highest]).aminmax(dim=0))
    low, high = bounds.where(bounds.abs() < _HUGE / 10, bounds.sign() * math.inf)
    usual = subject.first_pass.meetings[place].output
    if not usual.clamp(low, high).allclose(usual, atol=_ROUNDING):
        return None
    is_bounded = low.isfinite().any() or high.isfinite().any()
    return _Reach(low, high, lowest.equal(middle)) if is_bounded else None


def _given(subject: Subject, place: int, fill: Fix) -> Tensor | None:
    """What reaches a meeting if the last layer gives these values, and no other weights count."""
    before, places = subject.first_pass.meetings[place], count()
    layer = subject.first_pass.last_layer(before)
    if not layer or layer.node is before.output.grad_fn:
        return None

    def filled(name: str, result: Any) -> Any:
        is_last = channel_axis(name) is not None and next(places) == layer.place
        return fill(result) if is_last else result

    try:
        output = subject.watch(subject.stirred, subject.sample, filled).meetings[place].output
    except (ValueError, RuntimeError, IndexError, AssertionError):
        # The layer's values must be moderate, as those for a distribution's scale must.
        return None
    is_alike = output.ndim > 0 and output.shape == before.output.shape
    return output if is_alike and not (output.requires_grad or output.isnan().any()) else None


def _bounds(reach: _Reach) -> str:
    low, high, _ = reach
    least, most = (number(float(one), 3) for one in (low.min(), high.max()))
    if high.max().isinf():
        return f"Whatever the last layer gives, no output is below {least}."
    if low.min().isinf():
        return f"Whatever the last layer gives, no output is above {most}."
    return f"Whatever the last layer gives, the outputs lie between {least} and {most}."


def _cuts_logits(meeting: Meeting, reach: _Reach) -> str | None:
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
        return (
            f"They are the logits of {meeting.name}, and one that is cut off there gets no "
            "gradient to come back with."
        )
    answers = [torch.where(is_right, size, -size) for size in (0.0, 0.5, 1.0, 2.0, 4.0, 8.0)]
    even, *free = map(meeting.loss, answers)
    best = min(meeting.loss(answer.clamp(low, high)) for answer in answers)
    if not best - min(free) > _LOGITS_KEEP * (even - min(free)) > 0:
        return None
    return (
        f"They are the logits of {meeting.name}, so even a perfect answer has a loss of "
        f"{number(best, 3)}."
    )


def _misses_values(meeting: Meeting, reach: _Reach) -> str | None:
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
            return (
                f"A batch's targets run {_span(target)}, and {share:.0%} of them are out of "
                f"reach, so its loss cannot fall below {number(best, 3)}."
            )
    return None
