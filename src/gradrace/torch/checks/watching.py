"""Ways to see inside a pass: its layers, and its calls of torch's functions."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from gradrace.torch.workload.batches import logits_of
from gradrace.torch.workload.graph import floats_in


def layer_name(name: str, module: nn.Module) -> str:
    return f"the layer {name} ({type(module).__name__})" if name else "the model's own forward"


@contextmanager
def layers_of(
    model: nn.Module, entered: Callable[[str, Any], None], left: Callable[[str, Any], None]
) -> Iterator[None]:
    """Calls these with each layer's name, and its input or output. TorchScript's stay hidden."""

    def before(name: str, _: Any, given: Any) -> None:
        entered(name, given)

    def after(name: str, _: Any, __: Any, output: Any) -> None:
        left(name, output)

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):
                title = layer_name(name, module)
                hooks.enter_context(module.register_forward_pre_hook(partial(before, title)))
                hooks.enter_context(module.register_forward_hook(partial(after, title)))
        yield


class Calls(TorchFunctionMode):
    """Hands each call of a torch function to `handle(name, function, args, kwargs)`."""

    def __init__(self, handle: Callable[[str, Any, Any, Any], Any]) -> None:
        super().__init__()
        self._handle = handle

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "").strip("_")
        return self._handle(name, function, args, kwargs or {})


def moved(before: Tensor, after: Tensor) -> Tensor:
    """True for each value that changed by more than rounding explains."""
    before, after = (one.detach().nan_to_num(0, 0, 0) for one in (before, after))
    # A masked score is hugely negative, and says nothing about the size of the others.
    size = before.abs().where(before > -1e4, 0).max()
    return (before - after).abs() > min(200 * torch.finfo(before.dtype).eps, 0.05) * size


def ignores_inputs(output: Any) -> bool:
    """Whether it is the same in every row, to the last bits."""
    if (logits := logits_of(output)) is None or len(logits) < 2 or not floats_in(logits):
        return False
    rounding = 2 * min(torch.finfo(logits.dtype).eps, 1e-7) * logits.abs().max()
    return bool((logits - logits[:1]).abs().max() <= rounding)
