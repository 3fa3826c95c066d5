"""Ways to see inside a pass: its layers, and which of its values move."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradrace.facts import checks as facts
from gradrace.facts.fact import Fact
from gradrace.torch.workload.outputs import logits_of
from gradrace.torch.workload.tensors import floats_in


class NamedLayer(NamedTuple):
    """A module, and its name in the model. The model itself has an empty name."""

    name: str
    module: nn.Module

    @property
    def place(self) -> Fact:
        if not self.name:
            return facts.OwnForward()
        return facts.Layer(name=self.name, kind=type(self.module).__name__)


Hook = Callable[[NamedLayer, Any], None]


@contextmanager
def layers_of(model: nn.Module, entered: Hook, left: Hook) -> Iterator[None]:
    """Calls the hooks with each layer and its input or output. TorchScript hides its layers."""

    def before(layer: NamedLayer, _: Any, given: Any) -> None:
        entered(layer, given)

    def after(layer: NamedLayer, _: Any, __: Any, output: Any) -> None:
        left(layer, output)

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):
                layer = NamedLayer(name, module)
                hooks.enter_context(module.register_forward_pre_hook(partial(before, layer)))
                hooks.enter_context(module.register_forward_hook(partial(after, layer)))
        yield


def moved(before: Tensor, after: Tensor) -> Tensor:
    """Returns True for each value that changed by more than rounding explains."""
    before, after = (one.detach().nan_to_num(0, 0, 0) for one in (before, after))
    # A masked score is hugely negative, and says nothing about the size of the others.
    size = before.abs().where(before > -1e4, 0).max()
    return (before - after).abs() > min(200 * torch.finfo(before.dtype).eps, 0.05) * size


def ignores_inputs(output: Any) -> bool:
    """Returns whether the output is the same in every row, to the last bits."""
    logits = logits_of(output)
    if logits is None or len(logits) < 2 or not floats_in(logits):
        return False
    rounding = 2 * min(torch.finfo(logits.dtype).eps, 1e-7) * logits.abs().max()
    return bool((logits - logits[:1]).abs().max() <= rounding)
