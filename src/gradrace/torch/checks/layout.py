"""Finds a reshape that stands where a transpose was meant."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradrace.facts import checks as facts
from gradrace.torch.checks.cures import Cure
from gradrace.torch.checks.passes import LossCall, Pass, slopes_of
from gradrace.torch.checks.specimen import Specimen, Suspicion
from gradrace.torch.workload.calls import Calls
from gradrace.torch.workload.tensors import has_labels

_RESHAPES = {"view", "reshape", "view_as", "reshape_as"}


def layout_faults(specimen: Specimen) -> Iterator[Suspicion]:
    """Finds a reshape that mixes values from different places."""
    if found := _swapped_axes(specimen) or _scattered_classes(specimen):
        yield found


def _permutation(name: str, given: Any, result: Any) -> list[int] | None:
    """Returns the order of axes that gives a reshape's result, if it only reorders the sizes."""
    if name not in _RESHAPES or not given or given[0].is_nested or result.ndim < 3:
        return None
    before, after = list(given[0].shape), list(result.shape)
    if sorted(before) != sorted(after):
        return None
    if [size for size in before if size > 1] == [size for size in after if size > 1]:
        return None
    axes = list(range(len(before)))
    return [axes.pop([before[axis] for axis in axes].index(size)) for size in after]


def _swapped_axes(specimen: Specimen) -> Suspicion | None:
    """Finds a reshape into the same sizes in another order."""
    swaps = []

    def transposed(name: str, function: Any, args: Any, kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        if not (order := _permutation(name, args, result)):
            return result
        swaps.append((name, tuple(args[0].shape), tuple(result.shape), tuple(order)))
        return args[0].permute(order).contiguous()

    with torch.no_grad(), Calls(transposed):
        specimen.run(specimen.near_start, specimen.sample)
    if not swaps:
        return None
    name, before, after, order = swaps[0]
    reason = facts.ReshapeForTranspose(operation=name, before=before, after=after)
    cure = Cure(facts.UsePermute(order=order), partial(Calls, transposed))
    return Suspicion("rows-mix", [reason], cure)


def _scattered_classes(specimen: Specimen) -> Suspicion | None:
    """Finds a class whose scores come from several of the last layer's units for classes."""
    watched = specimen.first_pass
    # The whole loss may move the axes itself, before a call that is listed first.
    for call in watched.loss_calls[:1]:
        if units := _units_behind_a_class(watched, call):
            return Suspicion("rows-mix", [facts.ClassesScattered(loss=call.title, units=units)])
    return None


def _units_behind_a_class(watched: Pass, call: LossCall) -> int | None:
    """Returns how many units the first class's scores come from, or None unless several."""
    axis, layer = call.class_axis, watched.last_layer(call)
    if axis is None or not layer or layer.result.shape[layer.axis] != call.output.shape[axis]:
        return None
    with torch.enable_grad():
        slopes = slopes_of(call.output.select(axis, 0), layer.result)
    taken = slopes[slopes != 0]
    # Unequal slopes show that the scores were worked out from the units, and not merely moved.
    if not len(taken) or taken.min() != taken.max():
        return None
    units = int(slopes.movedim(layer.axis, 0).reshape(slopes.shape[layer.axis], -1).any(1).sum())
    return units if units > 1 else None


@torch.no_grad()
def crossed_rows(specimen: Specimen) -> Iterator[Suspicion]:
    """Finds a loss over labelled positions that depends on the order of a batch's rows."""
    batch, target = specimen.sample, specimen.sample.target
    if not (specimen.has_rows and has_labels(target) and batch.rows > 2 and target[0].numel() > 1):
        return
    if not any(_scores_each(one, target) for one in specimen.first_pass.loss_calls):
        return
    # Reversing the rows would map some wrong pairings onto themselves.
    reordered = batch.picked(torch.arange(batch.rows).roll(1))
    model = specimen.far_from_start
    loss, other = specimen.run(model, batch)[0], specimen.run(model, reordered)[0]
    is_random = loss != specimen.run(model, batch, seed=1)[0]
    rounding = max(1e-4, specimen.rounding, 4 * torch.finfo(loss.dtype).eps)
    if not (is_random or math.isclose(loss, other, rel_tol=rounding)):
        reason = facts.LossDependsOnRowOrder(before=float(loss), after=float(other))
        yield Suspicion("rows-mix", [reason])


def _scores_each(call: LossCall, target: Tensor) -> bool:
    return call.class_axis is not None and call.target.numel() > len(target)
