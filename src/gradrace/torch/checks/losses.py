"""Facts about how the output meets the loss, found by giving the loss outputs of our own."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradrace.base.wording import number
from gradrace.torch.checks.cures import Cure
from gradrace.torch.checks.meetings import WHOLE_LOSS, Meeting, is_loss
from gradrace.torch.checks.subject import Subject, Suspicion, swapped
from gradrace.torch.checks.watching import Calls
from gradrace.torch.workload.batches import class_axis

_ARITHMETIC = {"add", "radd", "sub", "rsub", "subtract", "mul", "rmul", "div", "truediv", "rdiv"}
_NEARLY = 1e-4


@torch.no_grad()
def misread_outputs(subject: Subject) -> Iterator[Suspicion]:
    shaken = subject.watch(subject.shaken, subject.sample).meetings
    for meeting, other in zip(subject.first_pass.meetings, shaken, strict=False):
        # A loss that refuses an output of ours is not of the sort that is looked for.
        with suppress(Exception):
            if found := _misread(meeting, other.output):
                yield found
                return


def is_softmax_loss(meeting: Meeting) -> bool:
    """Whether raising every score alike leaves the loss as it is."""
    if meeting.name != WHOLE_LOSS:
        return meeting.name == "cross_entropy"
    base = meeting.output / 2
    return math.isclose(meeting.loss(base), meeting.loss(base + 0.4), rel_tol=1e-4)


def _misread(meeting: Meeting, shaken: Tensor) -> Suspicion | None:
    """Every output given here lies in the range of the model's own, which a GPU may insist on."""
    output, target = (
        meeting.output.to(torch.promote_types(meeting.output.dtype, torch.float32)),
        meeting.target,
    )
    if output.dtype != meeting.output.dtype:
        meeting = replace(meeting, output=output)
    is_bounded = are_shares(output) and are_shares(shaken)
    axis = meeting.class_axis
    if axis is None and target.shape == output.shape and output.ndim > 1 and sum_to_one(target, 1):
        axis = 1 if output.shape[1] > 1 else None
    if axis is not None:
        is_softmax = is_bounded and sum_to_one(shaken, axis)
        base = output / 2 if is_bounded else output
        first, second, third = (meeting.loss(base + shift) for shift in (0, 0.2, 0.4))
        rounding, perfect = 1e-4 * (abs(first) + 1), meeting.loss(meeting.perfect(axis))
        # At a low temperature, scores from 0 to 1 are enough, and a perfect answer has no loss.
        even = meeting.loss(torch.full_like(output, 1 / output.shape[axis]))
        if is_bounded and abs(third - first) < rounding and 0.25 * even < perfect < even:
            kind = "sum to 1" if is_softmax else "lie between 0 and 1, whatever the weights"
            undo = _log if is_softmax else _logit
            return Suspicion(
                "probabilities-as-logits",
                f"The values given to {meeting.name} {kind}, and it applies a softmax of its own. "
                f"Even a perfect answer has a loss of {number(perfect, 3)}.",
                meeting.cure(f"Remove the last {'softmax' if is_softmax else 'sigmoid'}", undo),
            )
        is_linear = first - second > rounding and abs(first - 2 * second + third) < rounding / 10
        total = float((output.exp().sum(axis)).mean())
        is_logarithm = bool((shaken <= 0).all() and shaken.exp().sum(axis).max() < 1.01)
        if is_linear and not is_logarithm and perfect < 0:
            fix = _log if is_softmax else partial(torch.log_softmax, dim=axis)
            words = (
                "End the model with log_softmax in place of softmax"
                if is_softmax
                else "End the model with log_softmax over the classes"
            )
            return Suspicion(
                "probabilities-as-logits",
                f"The values given to {meeting.name} are read as logarithms of probabilities, but "
                f"those would sum to {number(total, 3)}, not 1. Raising them all by 0.2 lowers the "
                f"loss by {number(first - second, 2)}.",
                meeting.cure(words, fix),
            )
    if not (is_bounded and target.numel() == output.numel() and are_shares(target)):
        return None
    hard = replace(meeting, target=(target > 0.5).to(target.dtype))
    right = hard.target.reshape(output.shape).to(output.dtype)
    perfect, near, even = (hard.loss(0.5 + (right - 0.5) * k) for k in (1 - _NEARLY, 0.8, 0))
    if not 0.25 * even < perfect < near < even:
        return None
    return Suspicion(
        "probabilities-as-logits",
        f"The values given to {meeting.name} lie between 0 and 1, whatever the weights, and it "
        f"applies a sigmoid of its own. Even a perfect answer has a loss of {number(perfect, 3)}.",
        meeting.cure("Remove the last sigmoid", _logit),
    )


def are_shares(values: Tensor) -> bool:
    return bool(((values >= 0) & (values <= 1)).all())


def sum_to_one(values: Tensor, axis: int) -> bool:
    return are_shares(values) and bool((values.sum(axis) - 1).abs().max() < 1e-2)


def _log(shares: Tensor) -> Tensor:
    return shares.clamp(min=torch.finfo(shares.dtype).tiny).log()


def _logit(shares: Tensor) -> Tensor:
    return shares.logit(torch.finfo(shares.dtype).eps)


def _pairs_rows(name: str, args: Any, rows: int) -> bool:
    """Whether this call sets each row of one tensor beside every row of the other."""
    if not (name in _ARITHMETIC or is_loss(name, args)) or len(args) < 2:
        return False
    if not all(isinstance(arg, Tensor) and arg.shape[:1] == (rows,) for arg in args[:2]):
        return False
    with suppress(ValueError):
        shape = np.broadcast_shapes(args[0].shape, args[1].shape)
        return args[0].ndim != args[1].ndim and math.prod(shape) > max(map(Tensor.numel, args[:2]))
    return False


@torch.no_grad()
def broadcast(subject: Subject) -> Iterator[Suspicion]:
    batch, calls = subject.sample, list[Any]()
    if not isinstance(target := batch.target, Tensor) or batch.rows < 2:
        return

    def note(name: str, function: Any, args: Any, kwargs: Any) -> Any:
        if _pairs_rows(name, args, batch.rows) and args[0].requires_grad != args[1].requires_grad:
            calls.append((name, *args[:2]) if args[0].requires_grad else (name, args[1], args[0]))
        return function(*args, **kwargs)

    with torch.enable_grad(), Calls(note):
        loss = subject.run(subject.shaken, batch)[0].item()
    # Among torch's losses, those for classes take another shape on purpose.
    calls = [
        one
        for one in calls
        if not (is_loss(one[0], one[1:]) and class_axis(one[1], one[2]) is not None)
    ]
    if not calls:
        return

    def loss_with(other: Tensor) -> float:
        return subject.run(subject.shaken, swapped(batch, (target, other)))[0].item()

    name, output, other = calls[-1]
    is_blind = all(math.isclose(loss_with(target.roll(k, 0)), loss, rel_tol=1e-5) for k in (1, 2))
    if not (is_blind or (name not in _ARITHMETIC and other.is_floating_point())):
        return

    def aligned(name: str, function: Any, args: Any, kwargs: Any) -> Any:
        is_known = (
            name in {call[0] for call in calls} and isinstance(args[0], Tensor) and args[0].ndim
        )
        if is_known and _pairs_rows(name, args, len(args[0])):
            args = (args[0], args[1].reshape(args[0].shape), *args[2:])
        return function(*args, **kwargs)

    shapes = [tuple(output.shape), tuple(other.shape)]
    shapes.append(np.broadcast_shapes(*shapes))
    yield Suspicion(
        "broadcast",
        f"In {name}, an output of the shape {shapes[0]} meets a target of the shape {shapes[1]}. "
        f"That makes {shapes[2]}, so each row is compared with every row's target.",
        Cure("Give both the same shape", partial(Calls, aligned), mends_loss=True),
    )
