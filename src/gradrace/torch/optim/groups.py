"""Parameter groups by name, and clipping and chaining for any optimizer."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from gradrace.base.checks import Range, to_number
from gradrace.base.errors import InputError, suggest
from gradrace.base.messages import say
from gradrace.torch.optim.sharding import (
    Sharding,
    gathered,
    placed_like,
    refuse_clipping_under_fsdp1,
)

Group = dict[str, Any]
Optimizer = TypeVar("Optimizer", bound=torch.optim.Optimizer)


def parameter_groups(model: nn.Module, groups: Mapping[str, Any], lr: float) -> list[Group]:
    """Returns a model's trainable parameters, in groups for any optimizer.

    A key of `groups` is the name of a part of the model, or a pattern such as "*.bias". Its value
    is a factor on `lr`, or a dict of settings, in which "lr_factor" is that factor. A parameter
    goes to the first key that fits it.

    >>> model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
    >>> [(len(one["params"]), one["lr"]) for one in parameter_groups(model, {"0": 0.5}, lr=0.1)]
    [(2, 0.05), (2, 0.1)]
    """
    if not isinstance(groups, Mapping):
        raise InputError('groups must be a dict, as in {"encoder": 0.1}.')
    left = {name: param for name, param in model.named_parameters() if param.requires_grad}
    found = []
    for key, given in groups.items():
        names = [
            name for name in left if fnmatchcase(name, f"{key}") or fnmatchcase(name, f"{key}.*")
        ]
        if not names:
            parts = [name for name, _ in model.named_modules() if name]
            raise InputError(
                "in groups, {key!r} fits no trainable parameter that is left. {hint}",
                key=key,
                hint=suggest(str(key), parts or left),
            )
        settings = dict(given) if isinstance(given, Mapping) else {"lr_factor": given}
        title = say("the factor for {key!r}", key=key)
        factor = to_number(title, settings.pop("lr_factor", 1))
        Range(0).check(title, factor)
        found.append({"params": [left.pop(name) for name in names], "lr": lr * factor, **settings})
    if left:
        found.append({"params": list(left.values()), "lr": lr})
    return found


def divided(
    groups: Iterable[Group], test: Callable[[Tensor], bool], **settings: Any
) -> list[Group]:
    """Moves the parameters that pass the test to groups of their own, with these settings."""
    halves = []
    for group in groups:
        halves.append({**group, "params": [p for p in group["params"] if not test(p)]})
        halves.append({**group, **settings, "params": [p for p in group["params"] if test(p)]})
    return [half for half in halves if half["params"]]


def evaluated(closure: Callable[[], Any] | None) -> Any:
    """Calls the closure that `step` was given, if any, and returns its loss."""
    if closure is None:
        return None
    with torch.enable_grad():
        return closure()


def clipped(optimizer: Optimizer, limit: float) -> Optimizer:
    """Returns the same `optimizer`, which now limits the norm of its gradients before each step."""

    def before_step(_: Any, args: Any, kwargs: Any) -> Any:
        # The first argument is the optimizer itself.
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if closure is None:
            _clip_gradients(optimizer, limit)
            return None

        def clipping_closure() -> Any:
            loss = closure()
            _clip_gradients(optimizer, limit)
            return loss

        return (args[0],), {**kwargs, "closure": clipping_closure}

    refuse_clipping_under_fsdp1(_parameters(optimizer))
    optimizer.register_step_pre_hook(before_step)
    return optimizer


def _parameters(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


@torch.no_grad()
def _clip_gradients(optimizer: torch.optim.Optimizer, limit: float) -> None:
    """Clips as `clip_grad_norm_` does, also where gradients are sharded in several ways."""
    params = _parameters(optimizer)
    refuse_clipping_under_fsdp1(params)
    by_sharding: dict[Sharding | None, list[Any]] = defaultdict(list)
    for param in params:
        if param.grad is not None:
            param.grad = placed_like(param, param.grad)
            by_sharding[Sharding.of(param)].append(param)
    norms = [
        gathered(nn.utils.get_total_norm([param.grad for param in alike]))
        for alike in by_sharding.values()
    ]
    norm = nn.utils.get_total_norm(norms)
    # GradScaler leaves the gradients of a `fused=True` optimizer scaled until inside its step.
    if (scale := getattr(optimizer, "grad_scale", None)) is not None:
        norm = norm / scale.to(norm.device)
    for alike in by_sharding.values():
        nn.utils.clip_grads_with_norm_(alike, limit, norm)


class Chained(torch.optim.Optimizer):
    """Several optimizers, each with parameters of its own, that act as one.

    Its groups and its state are theirs, in order, so a scheduler or a trainer can use it as it
    would any other optimizer.
    """

    optimizers: tuple[torch.optim.Optimizer, ...]

    def __init__(self, *optimizers: torch.optim.Optimizer) -> None:
        if not optimizers or not all(isinstance(one, torch.optim.Optimizer) for one in optimizers):
            raise InputError("Chained takes one or more optimizers, as in Chained(first, second).")
        owned = [set(_parameters(optimizer)) for optimizer in optimizers]
        if len(set().union(*owned)) < sum(map(len, owned)):
            raise InputError("a parameter belongs to more than one of the chained optimizers.")
        # A scheduler may cycle a setting, such as the momentum, only if all of them have it.
        shared = {
            key: value
            for key, value in optimizers[0].defaults.items()
            if all(key in optimizer.defaults for optimizer in optimizers)
        }
        # This sets up torch's hooks, without the groups and state that `__init__` would make.
        self.__setstate__({"optimizers": optimizers, "defaults": shared})

    def __getstate__(self) -> dict[str, Any]:
        return {"optimizers": self.optimizers, "defaults": self.defaults}

    @property
    def param_groups(self) -> list[Group]:  # type: ignore[override]
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    @property
    def state(self) -> dict[Tensor, Any]:  # type: ignore[override]
        return {param: kept for one in self.optimizers for param, kept in one.state.items()}

    def add_param_group(self, param_group: Group) -> None:
        raise InputError("add the group to one of the chained optimizers, in `.optimizers`.")

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Calls the closure once, so that all optimizers step from the same gradients."""
        loss = evaluated(closure)
        for optimizer in self.optimizers:
            optimizer.step()
        return loss

    def train(self) -> None:
        """Calls `train()` on each optimizer that has it, as a schedule-free one does."""
        for optimizer in self.optimizers:
            if hasattr(optimizer, "train"):
                optimizer.train()

    def eval(self) -> None:
        """Calls `eval()` on each optimizer that has it, as a schedule-free one does."""
        for optimizer in self.optimizers:
            if hasattr(optimizer, "eval"):
                optimizer.eval()

    def state_dict(self) -> dict[str, Any]:
        """Returns the state in torch's usual form, unless an optimizer has a form of its own."""
        parts = [optimizer.state_dict() for optimizer in self.optimizers]
        if any(part.keys() != {"state", "param_groups"} for part in parts):
            return {"optimizers": parts}
        state: dict[int, Any] = {}
        groups: list[Group] = []
        for part in parts:
            # Each optimizer numbers its parameters from 0.
            first = sum(len(group["params"]) for group in groups)
            state |= {first + index: kept for index, kept in part["state"].items()}
            for group in part["param_groups"]:
                groups.append({**group, "params": [first + index for index in group["params"]]})
        return {"state": state, "param_groups": groups}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        parts = state_dict.get("optimizers") or self._split(state_dict)
        for optimizer, part in zip(self.optimizers, parts, strict=True):
            optimizer.load_state_dict(part)

    def _split(self, state_dict: dict[str, Any]) -> list[dict[str, Any]]:
        """Returns each optimizer's share of a state dict in torch's usual form."""
        if len(state_dict["param_groups"]) != len(self.param_groups):
            raise ValueError("the state dict has a different number of parameter groups.")
        saved_groups, parts = iter(state_dict["param_groups"]), []
        for optimizer in self.optimizers:
            groups = [next(saved_groups) for _ in optimizer.param_groups]
            keys = {key for group in groups for key in group["params"]}
            state = {key: kept for key, kept in state_dict["state"].items() if key in keys}
            parts.append({"state": state, "param_groups": groups})
        return parts
