"""The optimizer and the schedule that a user's framework builds, as the baseline of a race."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial, wraps
from typing import Any, NamedTuple

from torch import Tensor, nn

from gradrace.base.errors import InputError
from gradrace.facts import frameworks as facts
from gradrace.facts.fact import Fact
from gradrace.torch.workload.copies import model_holding

Group = dict[str, Any]

# The settings of a parameter group that schedulers change.
_SCHEDULED = "lr", "momentum", "betas", "weight_decay"
# These say how a step is worked out, and not what it is.
_NOT_DESCRIBED = "lr", "params", "foreach", "fused"
# The first group counts the steps under this key, so that a checkpoint has them too.
_STEPS_TAKEN = "steps_taken"


class Built(NamedTuple):
    """A framework's optimizer for one model."""

    optimizer: Any
    schedulers: Sequence[Any]
    # Steps the schedulers as the framework does once the optimizer has taken so many steps.
    advance: Callable[[int], None]


class OwnOptimizer:
    """Is called as `make(params, lr=...)`, and builds the framework's optimizer for their model.

    Attributes:
        build: builds it, or is None in a race that was unpickled.
        rate: the highest of its groups' rates, before any schedule.
        settings: what it has other than by default, for its label.
        has_schedule: whether a scheduler of its own sets its rate.
        left_out: the names of the parameters that could train, and that it was not given.
        notes: what the user must know of how it is run.
        is_named: whether a `Trainer`'s arguments alone say what it is.
    """

    def __init__(self, build: Callable[[nn.Module], Built], model: nn.Module, steps: int) -> None:
        """`model` is one to try it on, and `steps` is the length of a run."""
        self.build: Callable[[nn.Module], Built] | None = build
        optimizer, schedulers, _ = build(model)
        self.__name__, self._steps = type(optimizer).__name__, steps
        self.rate = max(map(_peak_rate, optimizer.param_groups))
        if not self.rate:
            raise InputError(
                "your {name} has no learning rate, so it cannot be the baseline. Give it one.",
                name=self.__name__,
            )
        self.settings = _changed_settings(optimizer)
        self.has_schedule = not all(map(follows_metric, schedulers))
        if schedulers:
            self.settings["scheduler"] = type(schedulers[0]).__name__
        given = {id(param) for group in optimizer.param_groups for param in group["params"]}
        trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self.left_out = [name for name, param in trainable.items() if id(param) not in given]
        unfollowed = filter(follows_metric, schedulers)
        self.notes: list[Fact] = [
            facts.SchedulerNotFollowed(name=type(one).__name__) for one in unfollowed
        ]
        if self.left_out:
            size = sum(trainable[name].numel() for name in self.left_out)
            self.notes.append(facts.LeftOutOfOptimizer(parameters=size, name=self.left_out[0]))
        self.is_named = False

    @property
    def baseline(self) -> Callable[..., Any]:
        """It as a race's `baseline`, whose keywords give the rate and the label."""
        return partial(self, lr=self.rate, **self.settings)

    def __call__(self, params: Sequence[Tensor | Group], lr: float, **_: Any) -> _Scheduled:
        assert self.build
        first = params[0]["params"][0] if isinstance(params[0], Mapping) else params[0]
        return _Scheduled(self.build(model_holding(first)), self._steps, lr / self.rate)

    def __getstate__(self) -> dict[str, Any]:
        """A pickled race keeps no data, which the framework's object may hold."""
        return vars(self) | {"build": None}


def follows_metric(scheduler: Any) -> bool:
    """Returns whether a scheduler is stepped with a metric, as `ReduceLROnPlateau` is."""
    metrics = inspect.signature(scheduler.step).parameters.get("metrics")
    return metrics is not None and metrics.default is metrics.empty


def freeze(model: nn.Module, names: Sequence[str]) -> None:
    """Keeps those of the named parameters that the model has from training."""
    parameters = dict(model.named_parameters())
    for name in parameters.keys() & set(names):
        parameters[name].requires_grad_(False)


def _peak_rate(group: Group) -> float:
    return float(group.get("max_lr") or group.get("initial_lr") or group.get("lr") or 0)


def _changed_settings(optimizer: Any) -> dict[str, Any]:
    """Returns the plain settings of the first group that are not the class's defaults."""
    declared, group = inspect.signature(type(optimizer)).parameters, optimizer.param_groups[0]
    names = [name for name in declared if name in group and name not in _NOT_DESCRIBED]
    plain = [name for name in names if isinstance(group[name], float | int | str | tuple)]
    return {name: group[name] for name in plain if group[name] != declared[name].default}


class _Scheduled:
    """Stands for an optimizer, and follows its schedule by itself.

    The schedule is played through beforehand, so a checkpoint needs only the count of steps. Each
    step sets up the next, as a scheduler does. A trial on the winner sets the rate just before a
    step, and so overrides the schedule.
    """

    # Otherwise a `GradScaler` would leave its findings for a fused optimizer on this object.
    _step_supports_amp_scaling = False

    def __init__(self, built: Built, steps: int, factor: float) -> None:
        self._optimizer = optimizer = built.optimizer
        peaks = [_peak_rate(group) * factor for group in optimizer.param_groups]
        schedule = _played_through(built, steps, factor)
        for group, peak in zip(optimizer.param_groups, peaks, strict=True):
            group["lr"] = peak

        def set_up(taken: int) -> None:
            optimizer.param_groups[0][_STEPS_TAKEN] = taken
            settings = schedule[min(taken, steps - 1)]
            for group, values in zip(optimizer.param_groups, settings, strict=True):
                group.update(values)

        # The signature shows whether the optimizer needs a closure.
        @wraps(optimizer.step)
        def step(*args: Any, **kwargs: Any) -> Any:
            if not (taken := optimizer.param_groups[0].get(_STEPS_TAKEN, 0)):
                set_up(0)
            loss = optimizer.step(*args, **kwargs)
            set_up(taken + 1)
            return loss

        self.step = step

    def __getattr__(self, name: str) -> Any:
        return getattr(self._optimizer, name)


def _played_through(built: Built, steps: int, factor: float) -> list[list[Group]]:
    """Returns each group's scheduled settings at each step, with its rate times this factor."""
    schedule = []
    # Schedulers warn when they step and the optimizer has not.
    with warnings.catch_warnings(action="ignore"):
        for taken in range(steps):
            if taken:
                built.advance(taken)
            schedule.append([_scheduled(group, factor) for group in built.optimizer.param_groups])
    return schedule


def _scheduled(group: Group, factor: float) -> Group:
    settings = {key: group[key] for key in _SCHEDULED if key in group}
    return settings | {"lr": float(group["lr"]) * factor}
