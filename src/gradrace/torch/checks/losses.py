"""Facts about how the output meets the loss, found by giving the loss outputs of our own."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from gradrace.facts import checks as facts
from gradrace.torch.checks.passes import WHOLE_LOSS, LossCall, slopes_of
from gradrace.torch.checks.specimen import Specimen, Suspicion
from gradrace.torch.workload.tensors import are_shares, at_least_float32, sum_to_one

# How far a perfect probability stays from 0 and 1.
_NEARLY = 1e-4
# What is added to every score, to see how the loss responds.
_SHIFT = 0.2
# Slopes that cancel over the classes, down to this share of their size, are those of a softmax.
_CANCELS = 0.01
_KIND = "probabilities-as-logits"


@torch.no_grad()
def misread_outputs(specimen: Specimen) -> Iterator[Suspicion]:
    """Finds probabilities that a loss takes for logits, and scores that it takes for logarithms."""
    distant = specimen.watch(specimen.far_from_start, specimen.sample).loss_calls
    for call, other in zip(specimen.first_pass.loss_calls, distant, strict=False):
        # A loss that refuses an output of ours is not of the sort that is looked for.
        with suppress(Exception):
            if found := _misread(specimen, call, other.output):
                # These losses are cross-entropies, which are never negative.
                yield found._replace(cure=found.cure and replace(found.cure, floor=0))
                return


def is_softmax_loss(call: LossCall) -> bool:
    """Returns whether raising every score alike leaves the loss as it is."""
    if call.name != WHOLE_LOSS:
        return call.name == "cross_entropy"
    base = call.output / 2
    return math.isclose(call.loss(base), call.loss(base + 0.4), rel_tol=1e-4)


def _misread(specimen: Specimen, call: LossCall, distant: Tensor) -> Suspicion | None:
    """Probes one loss. `distant` is its output under weights that are far from the start.

    Every probe lies in the range of the model's own outputs, which a GPU may insist on.
    """
    is_normalised = partial(_is_normalised, specimen, call)
    output = at_least_float32(call.output)
    call = replace(call, output=output)
    is_bounded = are_shares(output) and are_shares(distant)
    axis = _axis_of_classes(call)
    if axis is not None and (
        found := _misread_classes(call, distant, axis, is_bounded, is_normalised)
    ):
        return found
    return _second_sigmoid(call) if is_bounded else None


def _is_normalised(specimen: Specimen, call: LossCall) -> bool:
    """Returns whether the whole loss gains nothing if the scores behind a loss call all rise alike.

    A focal loss is one such, although what it hands to nll_loss are no logarithms of probabilities.
    """
    watched = specimen.first_pass
    scores = [(one.output, one.class_axis) for one in watched.loss_calls if one.name == WHOLE_LOSS]
    if layer := watched.last_layer(call):
        scores.append((layer.result, layer.axis))
    for values, axis in scores:
        if axis is not None:
            slopes = slopes_of(watched.loss, values).float()
            if slopes.sum(axis).abs().sum() < (_CANCELS + specimen.rounding) * slopes.abs().sum():
                return True
    return False


def _axis_of_classes(call: LossCall) -> int | None:
    """Returns the axis of the class scores, whether the targets are labels or probabilities."""
    output, target = call.output, call.target
    if call.class_axis is not None:
        return call.class_axis
    has_shape = target.shape == output.shape and output.ndim > 1 and output.shape[1] > 1
    return 1 if has_shape and sum_to_one(target, 1) else None


def _misread_classes(
    call: LossCall,
    distant: Tensor,
    axis: int,
    is_bounded: bool,
    is_normalised: Callable[[], bool],
) -> Suspicion | None:
    """Raises all scores alike. A softmax ignores that, and a loss of logarithms falls in a line."""
    output = call.output
    is_softmax = is_bounded and sum_to_one(distant, axis)
    base = output / 2 if is_bounded else output
    first, second, third = (call.loss(base + times * _SHIFT) for times in range(3))
    rounding = 1e-4 * (abs(first) + 1)
    perfect = call.loss(call.perfect(axis))
    even = call.loss(torch.full_like(output, 1 / output.shape[axis]))
    # At a low temperature, scores from 0 to 1 are enough, and a perfect answer has no loss.
    if is_bounded and abs(third - first) < rounding and 0.25 * even < perfect < even:
        floor = facts.LossOfPerfectAnswer(loss=perfect)
        if is_softmax:
            cure = call.cure(facts.RemoveSoftmax(), _log)
            return Suspicion(_KIND, [facts.SoftmaxTwice(loss=call.title), floor], cure)
        cure = call.cure(facts.RemoveSigmoid(), _logit)
        return Suspicion(_KIND, [facts.SigmoidBeforeSoftmax(loss=call.title), floor], cure)
    is_linear = first - second > rounding and abs(first - 2 * second + third) < rounding / 10
    are_logarithms = bool((distant <= 0).all() and distant.exp().sum(axis).max() < 1.01)
    if not (is_linear and perfect < 0) or are_logarithms or (not is_softmax and is_normalised()):
        return None
    total = float(output.exp().sum(axis).mean())
    reason = facts.NotLogProbabilities(
        loss=call.title, total=total, shift=_SHIFT, fall=first - second
    )
    if is_softmax:
        cure = call.cure(facts.ReplaceSoftmax(), _log)
    else:
        cure = call.cure(facts.AddLogSoftmax(), partial(torch.log_softmax, dim=axis))
    return Suspicion(_KIND, [reason], cure)


def _second_sigmoid(call: LossCall) -> Suspicion | None:
    """Finds a binary loss that stays high even for probabilities that are right and sure."""
    output, target = call.output, call.target
    if not (target.numel() == output.numel() and are_shares(target)):
        return None
    hard = replace(call, target=(target > 0.5).to(target.dtype))
    right = hard.target.reshape(output.shape).to(output.dtype)
    perfect, near, even = (hard.loss(0.5 + (right - 0.5) * k) for k in (1 - _NEARLY, 0.8, 0))
    if not 0.25 * even < perfect < near < even:
        return None
    reason = [facts.SigmoidTwice(loss=call.title), facts.LossOfPerfectAnswer(loss=perfect)]
    return Suspicion(_KIND, reason, call.cure(facts.RemoveSigmoid(), _logit))


def _log(shares: Tensor) -> Tensor:
    return shares.clamp(min=torch.finfo(shares.dtype).tiny).log()


def _logit(shares: Tensor) -> Tensor:
    return shares.logit(torch.finfo(shares.dtype).eps)
