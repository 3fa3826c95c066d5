"""Finds shapes such as (rows,) and (rows, 1), which pair every row with every other."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gradrace.facts import checks as facts
from gradrace.torch.checks.cures import Cure
from gradrace.torch.checks.specimen import Specimen, Suspicion
from gradrace.torch.workload.calls import Calls, is_loss
from gradrace.torch.workload.graph import nodes_behind
from gradrace.torch.workload.outputs import class_axis

_DIFFERENCES = {"sub", "rsub", "subtract"}
_ARITHMETIC = {"add", "radd", "mul", "rmul", "div", "truediv", "rdiv", *_DIFFERENCES}


class _Call(NamedTuple):
    """Arithmetic or a loss on two tensors, of which the first depends on the weights."""

    name: str
    first: Tensor
    second: Tensor
    node: Any

    def shapes(self) -> dict[str, Any]:
        """Returns the call as the fields of a fact."""
        first, second = tuple(self.first.shape), tuple(self.second.shape)
        result = np.broadcast_shapes(first, second)
        return {"operation": self.name, "first": first, "second": second, "result": result}


@torch.no_grad()
def broadcast(specimen: Specimen) -> Iterator[Suspicion]:
    """Finds a broadcast that holds each target against the outputs of all rows."""
    batch = specimen.sample
    if not isinstance(batch.target, Tensor) or batch.rows < 2:
        return
    loss, calls = _calls_on_rows(specimen)
    pairing = [call for call in calls if _pairs_rows(call.first, call.second)]
    with_target = [call for call in pairing if not call.second.requires_grad]
    if with_target and _is_mistake(specimen, with_target[-1], loss):
        reason = facts.OutputBroadcastsWithTarget(**with_target[-1].shapes())
        yield Suspicion("broadcast", [reason], _cure({call.name for call in with_target}))
        return
    for comparison in (call for call in calls if _compares_square(call, batch.target)):
        behind = set(nodes_behind(comparison.first))
        if cause := next((call for call in pairing if call.node in behind), None):
            cure = _cure({cause.name, comparison.name})
            yield Suspicion("broadcast", [facts.TermsBroadcast(**cause.shapes())], cure)
            return


def _calls_on_rows(specimen: Specimen) -> tuple[float, list[_Call]]:
    """Returns the first batch's loss, and the calls on two tensors that both have its rows."""
    calls: list[_Call] = []

    def note(name: str, function: Any, args: Any, kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        if _is_elementwise(name, args) and len(args[0]) == specimen.sample.rows:
            first, second = args[:2] if args[0].requires_grad else (args[1], args[0])
            if first.requires_grad:
                calls.append(_Call(name, first, second, result.grad_fn))
        return result

    with torch.enable_grad(), Calls(note):
        loss = specimen.run(specimen.far_from_start, specimen.sample)[0]
    return loss.item(), calls


def _is_elementwise(name: str, args: Sequence[Any]) -> bool:
    """Returns whether this call combines two tensors of equal length, value by value."""
    if not (name in _ARITHMETIC or is_loss(name, args)) or len(args) < 2:
        return False
    if not all(isinstance(arg, Tensor) and not arg.is_nested and arg.ndim for arg in args[:2]):
        return False
    # Among torch's losses, those for classes take another shape on purpose.
    has_classes = is_loss(name, args) and class_axis(args[0], args[1]) is not None
    return len(args[0]) == len(args[1]) and not has_classes


def _pairs_rows(first: Tensor, second: Tensor) -> bool:
    """Returns whether broadcasting sets each row of one tensor beside every row of the other."""
    with suppress(ValueError):
        size = math.prod(np.broadcast_shapes(first.shape, second.shape))
        return first.ndim != second.ndim and size > max(first.numel(), second.numel())
    return False


def _is_mistake(specimen: Specimen, call: _Call, loss: float) -> bool:
    """Returns whether the pairing is no part of a loss over pairs, such as a ranking's."""
    if call.name not in _ARITHMETIC and call.second.is_floating_point():
        return True
    # A loss that is meant to pair rows still depends on which target belongs to which row.
    batch = specimen.sample
    rolled = (batch.swapped((batch.target, batch.target.roll(shift, 0))) for shift in (1, 2))
    losses = (specimen.run(specimen.far_from_start, one)[0].item() for one in rolled)
    return all(math.isclose(other, loss, rel_tol=1e-5) for other in losses)


def _compares_square(call: _Call, target: Tensor) -> bool:
    """Returns whether the call holds the targets against an output for each pair of rows."""
    rows, given = len(target), call.second
    if call.name in _ARITHMETIC - _DIFFERENCES or call.first.shape[:2] != (rows, rows):
        return False
    if given.requires_grad or not given.numel() == target.numel() == call.first.numel() / rows:
        return False
    return given.flatten().equal(target.flatten().to(given))


def _cure(names: Collection[str]) -> Cure:
    """Returns the cure that gives both tensors one shape, in the calls with these names."""

    def aligned(name: str, function: Any, args: Any, kwargs: Any) -> Any:
        if name in names and _is_elementwise(name, args) and _pairs_rows(*args[:2]):
            args = (args[0], args[1].reshape(args[0].shape), *args[2:])
        return function(*args, **kwargs)

    return Cure(facts.MatchShapes(), partial(Calls, aligned), mends_loss=True)
