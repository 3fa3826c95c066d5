"""Ways to see inside a pass: layers, calls of torch's functions, and the autograd graph."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from gradrace.torch.workload.batches import logits_of


def layer_name(name: str, module: nn.Module) -> str:
    return f"the layer {name} ({type(module).__name__})" if name else "the model's own forward"


@contextmanager
def layers_of(
    model: nn.Module,
    entered: Callable[[str], None] | None = None,
    left: Callable[[str, Any], None] | None = None,
) -> Iterator[None]:
    """Calls these with each layer's name, and its output. TorchScript's layers stay hidden."""

    def before(name: str, *_: Any) -> None:
        if entered:
            entered(name)

    def after(name: str, _: Any, __: Any, output: Any) -> None:
        if left:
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


def floats_in(value: Any) -> list[Tensor]:
    leaves = (leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor))
    return [leaf for leaf in leaves if leaf.is_floating_point() and leaf.layout == torch.strided]


def ignores_inputs(output: Any) -> bool:
    """Whether it is the same in every row, to the last bits."""
    if (logits := logits_of(output)) is None or len(logits) < 2 or not floats_in(logits):
        return False
    rounding = 2 * min(torch.finfo(logits.dtype).eps, 1e-7) * logits.abs().max()
    return bool((logits - logits[:1]).abs().max() <= rounding)


def nodes_behind(value: Any, known: Container[Any] = ()) -> list[Any]:
    """Those of the autograd graph that these tensors come from, as far back as the `known`."""
    found = dict.fromkeys(
        t.grad_fn for t in floats_in(value) if t.grad_fn and t.grad_fn not in known
    )
    waiting: list[Any] = list(found)
    while waiting:
        for node, _ in waiting.pop().next_functions:
            if node is not None and node not in found and node not in known:
                found[node] = None
                waiting.append(node)
    return list(found)
