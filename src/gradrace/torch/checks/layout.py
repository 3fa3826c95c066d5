"""Finds a reshape that stands where a transpose was meant."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradrace.base.wording import counted, number
from gradrace.torch.checks.cures import Cure
from gradrace.torch.checks.meetings import Meeting, Pass, slopes_of
from gradrace.torch.checks.subject import Subject, Suspicion
from gradrace.torch.checks.watching import Calls
from gradrace.torch.workload.batches import has_labels

_RESHAPES = {"view", "reshape", "view_as", "reshape_as"}


def layout_faults(subject: Subject) -> Iterator[Suspicion]:
    if found := _swapped_axes(subject) or _scattered_classes(subject) or _crossed_rows(subject):
        yield found


def _permutation(name: str, given: Any, result: Any) -> list[int] | None:
    """The order of axes that gives a reshape's result, if it has the same sizes in a new order."""
    if name not in _RESHAPES or not given or given[0].is_nested or result.ndim < 3:
        return None
    before, after = list(given[0].shape), list(result.shape)
    if sorted(before) != sorted(after):
        return None
    if [size for size in before if size > 1] == [size for size in after if size > 1]:
        return None
    axes = list(range(len(before)))
    return [axes.pop([before[axis] for axis in axes].index(size)) for size in after]


def _swapped_axes(subject: Subject) -> Suspicion | None:
    swaps = []

    def transposed(name: str, function: Any, args: Any, kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        if not (order := _permutation(name, args, result)):
            return result
        swaps.append((name, tuple(args[0].shape), tuple(result.shape), tuple(order)))
        return args[0].permute(order).contiguous()

    with torch.no_grad(), Calls(transposed):
        subject.run(subject.stirred, subject.sample)
    if not swaps:
        return None
    name, before, after, order = swaps[0]
    return Suspicion(
        "rows-mix",
        f"A {name} turns the shape {before} into {after}. That keeps the values in their order, "
        "so it does not swap the axes, but mixes values from different places.",
        Cure(f"Use permute{order} in its place", partial(Calls, transposed)),
    )


def _scattered_classes(subject: Subject) -> Suspicion | None:
    """Where the last layer has a unit for each class, one class's scores come from one unit."""
    watched = subject.first_pass
    # The whole loss may move the axes itself, before a call that is listed first.
    for meeting in watched.meetings[:1]:
        if units := _units_behind_a_class(watched, meeting):
            return Suspicion(
                "rows-mix",
                f"The last layer has one unit for each class, but the scores that {meeting.name} "
                f"takes for one class come from {counted(units, 'units')}. A reshape on the way "
                "has mixed classes with positions, where the axes had to be swapped.",
            )
    return None


def _units_behind_a_class(watched: Pass, meeting: Meeting) -> int | None:
    """None unless they are several."""
    axis, layer = meeting.class_axis, watched.last_layer(meeting)
    if axis is None or not layer or layer.result.shape[layer.axis] != meeting.output.shape[axis]:
        return None
    with torch.enable_grad():
        slopes = slopes_of(meeting.output.select(axis, 0), layer.result)
    taken = slopes[slopes != 0]
    # Unequal slopes show that the scores were worked out from the units, and not merely moved.
    if not len(taken) or taken.min() != taken.max():
        return None
    units = int(slopes.movedim(layer.axis, 0).reshape(slopes.shape[layer.axis], -1).any(1).sum())
    return units if units > 1 else None


@torch.no_grad()
def _crossed_rows(subject: Subject) -> Suspicion | None:
    """A loss over labelled positions does not depend on the order of a batch's rows."""
    batch, target = subject.sample, subject.sample.target
    if not (subject.has_rows and has_labels(target) and batch.rows > 2 and target[0].numel() > 1):
        return None
    if not any(_scores_each(one, target) for one in subject.first_pass.meetings):
        return None
    # Reversing the rows would map some wrong pairings onto themselves.
    reordered = batch.picked(torch.arange(batch.rows).roll(1))
    runs = (batch, 0), (batch, 1), (reordered, 0)
    loss, again, other = (subject.run(subject.shaken, *run)[0] for run in runs)
    rounding = max(1e-4, subject.rounding, 4 * torch.finfo(loss.dtype).eps)
    if loss != again or math.isclose(loss, other, rel_tol=rounding):
        return None
    return Suspicion(
        "rows-mix",
        f"A batch's loss changes from {number(float(loss), 5)} to {number(float(other), 5)} when "
        "its rows are put in another order, so outputs meet the targets of other rows.",
    )


def _scores_each(meeting: Meeting, target: Tensor) -> bool:
    return meeting.class_axis is not None and meeting.target.numel() > len(target)
