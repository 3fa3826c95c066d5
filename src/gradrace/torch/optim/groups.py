"""Parameter groups by name, and clipping and chaining for any optimizer."""

from collections.abc import Callable, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from gradrace.base.checks import Range, to_number
from gradrace.base.errors import InputError, suggest

Group = dict[str, Any]
Optimizer = TypeVar("Optimizer", bound=torch.optim.Optimizer)


def parameter_groups(model: nn.Module, groups: Mapping[str, Any], lr: float) -> list[Group]:
    """A model's trainable parameters, in groups for any optimizer.

    A key of `groups` is the name of a part of the model, or a pattern such as "*.bias". Its value
    is a factor on `lr`, or a dict of settings, in which "lr_factor" is that factor. A parameter
    goes to the first key that fits it.

    >>> model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
    >>> [(len(one["params"]), one["lr"]) for one in parameter_groups(model, {"0": 0.5}, lr=0.1)]
    [(2, 0.05), (2, 0.1)]
    """
    if not isinstance(groups, Mapping):
        raise InputError('groups must be a dict, as in {"encoder": 0.1}.')
    left, found = {n: p for n, p in model.named_parameters() if p.requires_grad}, []
    for key, given in groups.items():
        patterns = f"{key}", f"{key}.*"
        if not (names := [n for n in left if any(fnmatchcase(n, one) for one in patterns)]):
            parts = [name for name, _ in model.named_modules() if name]
            raise InputError(
                f"in groups, {key!r} fits no trainable parameter that is left. "
                + suggest(str(key), parts or left)
            )
        settings = dict(given) if isinstance(given, Mapping) else {"lr_factor": given}
        title = f"the factor for {key!r}"
        Range(0).check(title, factor := to_number(title, settings.pop("lr_factor", 1)))
        found.append({"params": [left.pop(name) for name in names], "lr": lr * factor, **settings})
    return found + [{"params": list(left.values()), "lr": lr}] * bool(left)


def divided(
    groups: Iterable[Group], test: Callable[[Tensor], bool], **settings: Any
) -> list[Group]:
    """The parameters that pass the test go to groups of their own, with these settings."""
    halves = (
        {**group, **more, "params": [p for p in group["params"] if test(p) == passes]}
        for group in groups
        for passes, more in ((False, {}), (True, settings))
    )
    return [half for half in halves if half["params"]]


def clipped(optimizer: Optimizer, limit: float) -> Optimizer:
    """The same `optimizer`, which now limits the norm of its gradients before each step."""

    def clip(loss: Any = None) -> Any:
        params = [param for group in optimizer.param_groups for param in group["params"]]
        nn.utils.clip_grad_norm_(params, limit)
        return loss

    def before_step(_: Any, args: Any, kwargs: Any) -> Any:
        if (closure := kwargs.get("closure") or next(iter(args[1:]), None)) is None:
            return clip()
        return args[:1], {"closure": lambda: clip(closure())}

    optimizer.register_step_pre_hook(before_step)
    return optimizer


class Chained(torch.optim.Optimizer):
    """Several optimizers, each with parameters of its own, that step as one."""

    def __init__(self, *optimizers: torch.optim.Optimizer) -> None:
        super().__init__([group for one in optimizers for group in one.param_groups], {})
        self.optimizers = optimizers

    def step(self) -> None:  # type: ignore[override]
        for optimizer in self.optimizers:
            optimizer.step()

    def state_dict(self) -> dict[str, Any]:
        return {"optimizers": [optimizer.state_dict() for optimizer in self.optimizers]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for optimizer, state in zip(self.optimizers, state_dict["optimizers"], strict=True):
            optimizer.load_state_dict(state)
        self.param_groups = [group for one in self.optimizers for group in one.param_groups]
