"""Sees the calls of torch's functions inside a pass."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode


class Calls(TorchFunctionMode):
    """Hands each call of a torch function to `handle(name, function, args, kwargs)`."""

    def __init__(self, handle: Callable[[str, Any, Any, Any], Any]) -> None:
        super().__init__()
        self._handle = handle

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "").strip("_")
        return self._handle(name, function, args, kwargs or {})


def is_loss(name: str, args: Any) -> bool:
    """Returns whether this is a call of one of torch's losses, on an output and a target."""
    is_named = name.endswith("_loss") or "cross_entropy" in name or name == "kl_div"
    return is_named and len(args) > 1 and all(isinstance(arg, Tensor) for arg in args[:2])
