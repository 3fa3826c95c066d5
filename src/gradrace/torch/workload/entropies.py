"""Cross-entropies inside a user's loss, which take only probabilities and are never negative."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from gradrace.base.errors import InputError
from gradrace.facts import checks as facts
from gradrace.facts.fact import Fact
from gradrace.torch.workload.tensors import span_of

BINARY = "binary_cross_entropy"
_ENTROPIES = {BINARY, "binary_cross_entropy_with_logits", "cross_entropy", "nll_loss", "kl_div"}
_LOSSES_OF_LABELS = functional.cross_entropy, functional.nll_loss, functional.multi_margin_loss


class Entropies(TorchFunctionMode):
    """Notes the calls of torch's cross-entropies, each by its name and with its result."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[str, Tensor]] = []

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if (name := getattr(function, "__name__", "")) in _ENTROPIES:
            self.calls.append((name, result.detach()))
        return result


class RefusedTargetsError(InputError):
    """Targets that one of torch's losses does not take."""

    fact: Fact


class OnlyValidTargets(TorchFunctionMode):
    """Raises `RefusedTargetsError` before a loss would fail on its targets.

    Torch's own error says less, and on a GPU it leaves the device unusable.
    """

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if fact := _refusal(function, args, kwargs):
            error = RefusedTargetsError("the loss cannot take its targets. {reason}", reason=fact)
            error.fact = fact
            raise error
        return function(*args, **kwargs)


def _refusal(function: Any, args: Any, kwargs: Any) -> Fact | None:
    """Returns why this call would refuse its targets, if it would."""
    takes_labels = any(function is loss for loss in _LOSSES_OF_LABELS)
    if not (takes_labels or function is functional.binary_cross_entropy):
        return None
    output, target = args[:2]
    if not (isinstance(output, Tensor) and isinstance(target, Tensor)) or target.is_meta:
        return None
    name = function.__name__
    if not takes_labels:
        if not ((target < 0) | (target > 1)).any():
            return None
        return facts.TargetsAreNotShares(loss=name, **span_of(target))
    if target.is_floating_point() or output.ndim != target.ndim + 1:
        return None
    labels = target.long()
    if function is not functional.multi_margin_loss:
        labels = labels[labels != kwargs.get("ignore_index", -100)]
    classes = output.shape[min(1, output.ndim - 1)]
    if not ((labels < 0) | (labels >= classes)).any():
        return None
    low, high = int(labels.min()), int(labels.max())
    return facts.LabelsOutOfRange(loss=name, low=low, high=high, last=classes - 1)


class OnlyProbabilities(TorchFunctionMode):
    """Gives NaN for a binary cross-entropy of anything else.

    On a GPU that would trip an assertion, after which the process cannot use the device again.
    """

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not functional.binary_cross_entropy:
            return function(*args, **(kwargs or {}))
        # A CPU raises an error of its own, which says more and ends only one run.
        is_bad = Tensor.isnan if args[0].is_cpu else lambda shares: shares.clamp(0, 1) != shares
        return shielded(lambda shares: function(shares, *args[1:], **kwargs), args[0], is_bad)


def shielded(
    loss_of: Callable[[Any], Tensor], output: Any, is_bad: Callable[[Tensor], Tensor] = Tensor.isnan
) -> Tensor:
    """Returns the loss, or NaN if the output has bad values, which the loss then never sees.

    It does not wait for the device.
    """
    if not isinstance(output, Tensor):
        return loss_of(output)
    bad = is_bad(output)
    loss = loss_of(output.masked_fill(bad, 0.5))
    return loss * torch.where(bad.any(), torch.nan, 1.0).to(loss)


def is_binary_entropy(loss_fn: Any, output: Any, target: Any) -> bool:
    """Returns whether a hand-written loss is a binary cross-entropy, of logits or of shares."""
    # The loss need not take an output of our own.
    with suppress(Exception):
        given = torch.linspace(0.2, 0.8, output.numel()).to(output).reshape(output.shape)
        loss, wanted = loss_fn(given, target), target.reshape(output.shape).to(output)
        return any(
            loss.isclose(functional.binary_cross_entropy_with_logits(logits, wanted), rtol=1e-3)
            for logits in (given, given.logit())
        )
    return False
