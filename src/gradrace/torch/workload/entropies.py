"""Cross-entropies inside a user's loss, which take only probabilities and are never negative."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

BINARY = "binary_cross_entropy"
_ENTROPIES = {BINARY, "binary_cross_entropy_with_logits", "cross_entropy", "nll_loss", "kl_div"}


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
    """NaN if the output has bad values, which the loss does not see. It waits for no device."""
    if not isinstance(output, Tensor):
        return loss_of(output)
    loss = loss_of(output.masked_fill(bad := is_bad(output), 0.5))
    return loss * torch.where(bad.any(), torch.nan, 1.0).to(loss)


def is_binary_entropy(loss_fn: Any, output: Any, target: Any) -> bool:
    """Whether a loss that is written out by hand has its values, on logits or on probabilities."""
    # The loss need not take an output of our own.
    with suppress(Exception):
        given = torch.linspace(0.2, 0.8, output.numel()).to(output).reshape(output.shape)
        loss, wanted = loss_fn(given, target), target.reshape(output.shape).to(output)
        return any(
            loss.isclose(functional.binary_cross_entropy_with_logits(logits, wanted), rtol=1e-3)
            for logits in (given, given.logit())
        )
    return False
