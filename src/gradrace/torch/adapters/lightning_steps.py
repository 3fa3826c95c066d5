"""Calls a `LightningModule`'s steps, with a stand-in for the trainer that they expect."""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from importlib import import_module
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor, nn

from gradrace.base.errors import InputError
from gradrace.facts import frameworks as facts
from gradrace.facts.fact import Fact
from gradrace.torch.adapters.adapter import RunLength, base_class, overridden
from gradrace.torch.workload.batches import Batch
from gradrace.torch.workload.calls import Calls, is_loss
from gradrace.torch.workload.own_step import Moment, Steps

PACKAGES = "lightning", "pytorch_lightning"
# The hooks that change a batch on its way to a step, in their order.
TRANSFER_HOOKS = "on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer"

# Matches the name of the whole loss, such as "val_loss", "val/loss" or "loss/validation".
_STAGE = r"(val|valid|validation|eval|dev|total)"
_LOSS_NAME = re.compile(rf"({_STAGE}[\W_]?)*loss([\W_]?{_STAGE})*", re.IGNORECASE)
_START = Moment()


def module_class(value: Any) -> Any:
    """Returns the `LightningModule` class that the value is an instance of, if it is one."""
    return base_class(value, "LightningModule", PACKAGES)


def uncompiled(model: Any) -> Any:
    """Returns the module inside one that `torch.compile` has wrapped, or else the same."""
    return getattr(model, "_orig_mod", model)


class StandIn:
    """Answers what a module asks its `trainer` about the length and the progress of training."""

    is_global_zero, global_rank, local_rank = True, 0, 0
    world_size = num_devices = num_nodes = 1
    sanity_checking = testing = predicting = False
    progress_bar_callback = None
    length: RunLength

    def __init__(self, module: nn.Module, data: Any) -> None:
        """`data` is what the user gave as the training loader, which may be a data module."""
        is_datamodule = base_class(data, "LightningDataModule", PACKAGES)
        self.datamodule = data if is_datamodule else None
        package = module_class(module).__module__.removesuffix(".core.module")
        self.logger = import_module(f"{package}.loggers.logger").DummyLogger()
        self.loggers = [self.logger]
        self.callback_metrics: dict[str, Any] = {}
        self.move_to(_START, is_training=True)

    def plan(self, loader: Any, length: RunLength) -> None:
        self.train_dataloader, self.length = loader, length
        self.estimated_stepping_batches = self.max_steps = length.steps
        self.max_epochs, self.num_training_batches = length.epochs, length.batches
        self.accumulate_grad_batches = length.accumulate

    def move_to(self, moment: Moment, is_training: bool) -> None:
        self.current_epoch, self.global_step = moment.epoch, moment.step
        self.training, self.validating = is_training, not is_training

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise InputError(
            "the module asks its trainer for {name:quoted}, which a race cannot honour, since it "
            "runs no Lightning Trainer.",
            name=name,
        )

    def __getstate__(self) -> dict[str, Any]:
        """A pickled race keeps no data."""
        return vars(self) | {"datamodule": None, "train_dataloader": None}


@contextmanager
def attached(module: Any, trainer: StandIn, moment: Moment = _START) -> Iterator[dict[str, Any]]:
    """Gives the module this trainer for a while. Yields what it logs meanwhile, by name."""
    logged: dict[str, Any] = {}

    def log(name: str, value: Any, *_: Any, **__: Any) -> None:
        logged[name] = value

    trainer.move_to(moment, module.training)
    parts = list(_lightning_parts(module))
    for part in parts:
        vars(part).update(_trainer=trainer, log=log)
    try:
        yield logged
    finally:
        for part in parts:
            vars(part)["_trainer"] = None
            vars(part).pop("log", None)


def _lightning_parts(module: Any) -> Iterator[Any]:
    """Yields the module, and the inner ones that Lightning hands its trainer on to."""
    yield module
    for child in module.children():
        if hasattr(child, "_trainer"):
            yield from _lightning_parts(child)


class _SeenLoss(NamedTuple):
    """One call of a loss function of torch's."""

    name: str
    output: Tensor
    target: Tensor
    result: Any


class _Called(NamedTuple):
    """All that one call of a step gave."""

    returned: Any
    logged: Mapping[str, Any]
    losses: list[_SeenLoss]

    def comparison(self, target: Any) -> _SeenLoss | None:
        """Returns the one call that compared predictions with the batch's target, if one did."""
        size = target.numel() if isinstance(target, Tensor) else None
        found = [call for call in self.losses if call.target.numel() == size]
        return found[0] if len(found) == 1 else None


class LightningSteps(Steps):
    """Takes the loss from `training_step`, and on held-out rows from `validation_step`."""

    def __init__(self, module: Any, trainer: StandIn, notes: list[Fact]) -> None:
        """`module` is one like those that will be given. `notes` gets what turns out later."""
        self._trainer, self._notes, base = trainer, notes, module_class(module)
        self._transfers = overridden(module, base, TRANSFER_HOOKS)
        self._validates = bool(overridden(module, base, ["validation_step"]))
        self._takes_index = {
            name: _takes_index(getattr(module, name))
            for name in ("training_step", "validation_step")
        }
        # Lightning leaves a part in eval mode if it finds it so, as with a frozen backbone.
        resting = {name for name, part in module.named_modules() if not part.training}
        self._resting = resting if module.training else set()
        # Whether a number that `validation_step` returns is a loss, once that is known.
        self._returns_loss: bool | None = None
        # The loss function in which `training_step` compares predictions with targets, if any.
        self._comparison: str | None = None

    def arguments(self, inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return (inputs,), {}

    def output(self, model: nn.Module, batch: Batch, moment: Moment) -> tuple[Tensor, Any]:
        module = uncompiled(model)
        if self._resting and module.training:
            for name, part in module.named_modules():
                part.training = name not in self._resting
        if moment.is_held_out and self._validates:
            if found := self._validated(module, batch, moment):
                return found
            self._validates = False
            self._notes.append(facts.ValidationStepHasNoLoss())
        return self._trained(module, batch, moment)

    def _trained(self, module: Any, batch: Batch, moment: Moment) -> tuple[Tensor, Any]:
        called = self._call(module, "training_step", batch, moment)
        returned = called.returned
        loss = returned.get("loss") if isinstance(returned, Mapping) else returned
        if not _is_number(loss):
            raise InputError(
                "training_step must return the loss of every batch as one number, in a tensor or "
                "under the key 'loss' of a dict."
            )
        if not (comparison := called.comparison(batch.target)):
            return loss, None
        self._comparison = comparison.name
        return loss, comparison.output

    def _validated(self, module: Any, batch: Batch, moment: Moment) -> tuple[Tensor, Any] | None:
        """Returns the loss that `validation_step` gives and the predictions, or None if no loss."""
        called = self._call(module, "validation_step", batch, moment)
        loss = _named_loss(called.returned) if isinstance(called.returned, Mapping) else None
        if loss is None:
            loss = _named_loss(called.logged)
        if loss is None and _is_number(called.returned):
            if self._returns_loss is None:
                self._returns_loss = self._is_a_loss(called, module, batch, moment)
            loss = called.returned if self._returns_loss else None
        if loss is None:
            return None
        if not self._comparison:
            return loss, None
        comparison = called.comparison(batch.target)
        if comparison and comparison.name == self._comparison:
            return loss, comparison.output
        # The race counts accuracy on the scores that the training loss is taken on.
        return loss, self._trained(module, batch, moment)[1]

    def _is_a_loss(self, called: _Called, module: Any, batch: Batch, moment: Moment) -> bool:
        """Returns whether the number that was returned is a loss. An accuracy has no gradient."""
        if any(call.result is called.returned for call in called.losses):
            return True
        with suppress(RuntimeError), torch.enable_grad():
            return bool(self._call(module, "validation_step", batch, moment).returned.requires_grad)
        return False

    def _call(self, module: Any, step: str, batch: Batch, moment: Moment) -> _Called:
        losses: list[_SeenLoss] = []

        def note(name: str, function: Any, args: Any, kwargs: Any) -> Any:
            result = function(*args, **kwargs)
            if is_loss(name, args):
                losses.append(_SeenLoss(name, args[0], args[1], result))
            return result

        (given,), index = batch.args, [moment.index] if self._takes_index[step] else []
        # Training needs no predictions, and watching for them slows it down.
        watching = nullcontext() if moment.is_trained_on else Calls(note)
        with attached(module, self._trainer, moment) as logged, watching:
            for hook in self._transfers:
                device = [module.device] if hook == "transfer_batch_to_device" else []
                given = getattr(module, hook)(given, *device, 0)
            return _Called(getattr(module, step)(given, *index), logged, losses)


def _takes_index(step: Any) -> bool:
    """Returns whether a step takes the batch's index after the batch."""
    parameters = inspect.signature(step).parameters.values()
    positional = [one for one in parameters if one.kind <= one.VAR_POSITIONAL]
    return len(positional) > 1 or any(one.kind is one.VAR_POSITIONAL for one in positional)


def _is_number(value: Any) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and value.numel() == 1 and value.is_floating_point()


def _named_loss(values: Mapping[str, Any]) -> Any:
    """Returns the value whose name says that it is the whole loss, or None."""
    for name, value in values.items():
        if _LOSS_NAME.fullmatch(str(name)):
            # A metric of torchmetrics keeps its value for the last batch.
            value = getattr(value, "_forward_cache", value)
            value = torch.tensor(value, dtype=torch.float64) if isinstance(value, float) else value
            if _is_number(value):
                return value
    return None
