"""Takes a race's parts from a `LightningModule`, of `lightning` or of `pytorch_lightning`."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice, product
from typing import Any, NamedTuple

from torch import nn

from gradrace.base.checks import as_items
from gradrace.base.errors import InputError
from gradrace.facts import frameworks as facts
from gradrace.facts.fact import Fact
from gradrace.options import Options
from gradrace.racing.model_settings import with_new_containers
from gradrace.torch.adapters.adapter import (
    Adapted,
    RunLength,
    base_class,
    overridden,
    own_copy,
    refuse_settings,
)
from gradrace.torch.adapters.lightning_steps import (
    PACKAGES,
    TRANSFER_HOOKS,
    LightningSteps,
    StandIn,
    attached,
    module_class,
    uncompiled,
)
from gradrace.torch.adapters.own_optimizer import Built, OwnOptimizer, follows_metric, freeze
from gradrace.torch.workload.own_step import Moment, OwnStep
from gradrace.torch.workload.randomness import seeded
from gradrace.torch.workload.training import USUAL_EPOCHS, Training

# So many choices of model_settings are tried, to see what kind of model they give.
_MOST_TRIED_SETTINGS = 100
# Hooks that are there to change training, and that only Lightning's own loop can call.
_REFUSED_HOOKS = (
    *("backward", "on_before_backward", "on_after_backward", "configure_gradient_clipping"),
    *("optimizer_step", "on_before_optimizer_step", "optimizer_zero_grad", "on_before_zero_grad"),
    *("on_train_batch_start", "on_train_batch_end", "on_train_epoch_start", "on_train_start"),
    *("on_fit_start", "on_validation_model_eval", "configure_callbacks"),
)
# Hooks that mostly log. A race does not call them, and says so.
_LOGGING_HOOKS = (
    *("on_train_epoch_end", "on_train_end", "on_fit_end"),
    *("on_validation_start", "on_validation_epoch_start", "on_validation_batch_start"),
    *("on_validation_batch_end", "on_validation_epoch_end", "on_validation_end"),
)
_STEPS = "training_step", "validation_step"


def lightning_module(make_model: Any, options: Options) -> nn.Module | None:
    """Returns a `LightningModule` that may be changed, if that is what `make_model` gives."""
    if sys.modules.keys().isdisjoint(PACKAGES):
        return None
    model = make_model
    if callable(make_model) and not isinstance(make_model, nn.Module):
        # Other settings than a mapping are refused later, with the right words.
        settings = options.model_settings if isinstance(options.model_settings, Mapping) else {}
        model = _first_model(make_model, settings, options.seed)
    return own_copy(model) if module_class(uncompiled(model)) else None


def _first_model(make_model: Any, settings: Mapping[str, Any], seed: int) -> Any:
    """Returns the model of the first settings that work, or None if there are none."""
    for values in islice(product(*map(as_items, settings.values())), _MOST_TRIED_SETTINGS):
        # The race makes the same calls, and has the words for what may go wrong with them.
        with suppress(Exception), seeded(seed):
            return make_model(**dict(zip(settings, with_new_containers(values), strict=True)))
    return None


def from_module(probe: nn.Module, given: Training, keywords: Mapping[str, Any]) -> Adapted:
    """Returns the training of a module like `probe`. With a `loss_fn`, that replaces its steps."""
    module, options = uncompiled(probe), Options.of("torch.race", keywords)
    keywords, has_steps = dict(keywords), given.loss_fn is None
    if has_steps:
        _refuse_what_cannot_be_honoured(module)
    if isinstance(given.make_model, nn.Module):
        refuse_settings(keywords.get("model_settings"))
    trainer = StandIn(module, given.train_loader)
    if trainer.datamodule is not None:
        _set_up_data(trainer.datamodule)
    elif given.train_loader is None:
        module.prepare_data()
    _set_up(module, trainer)
    training, validation = _loaders(module, trainer.datamodule, given)
    trainer.plan(training, RunLength.of(training, options, USUAL_EPOCHS))
    if not (options.steps or options.epochs):
        keywords["epochs"] = USUAL_EPOCHS
    notes, own = _notes_on_hooks(module, has_steps), None
    if module.automatic_optimization and _own_methods(module, ["configure_optimizers"]):
        own = OwnOptimizer(partial(_configured, trainer), probe, trainer.length.steps)
        notes += own.notes
        keywords.setdefault("baseline", own.baseline)
    make_model, frozen = given.make_model, own.left_out if own else ()
    if frozen or _own_methods(module, ["setup", "configure_model"]):
        make_model = _ModelMaker(make_model, trainer, frozen)
    loss_fn = OwnStep(LightningSteps(module, trainer, notes)) if has_steps else given.loss_fn
    return Adapted(Training(make_model, loss_fn, training, validation, notes), keywords, own)


def _own_methods(module: Any, names: Sequence[str]) -> list[str]:
    return overridden(module, module_class(module), names)


def _refuse_what_cannot_be_honoured(module: Any) -> None:
    name = type(module).__name__
    if not module.automatic_optimization:
        raise InputError(
            "{module} uses manual optimization (automatic_optimization = False), which a race "
            "cannot honour, since it steps each run's optimizer itself.",
            module=name,
        )
    if not _own_methods(module, ["training_step"]):
        raise InputError(
            "{module} has no training_step. Give it one, or give loss_fn.", module=name
        )
    if "dataloader_iter" in inspect.signature(module.training_step).parameters:
        raise InputError(
            "a race hands training_step a batch, and cannot honour its dataloader_iter."
        )
    if hooks := _own_methods(module, _REFUSED_HOOKS):
        raise InputError(
            "{module} defines {hooks:and}, which may change training, and which a race cannot "
            "call. If training does not depend on that, race a class without it.",
            module=name,
            hooks=hooks,
        )


def _notes_on_hooks(module: Any, has_steps: bool) -> list[Fact]:
    """Names the module's own methods that the race will not call."""
    if has_steps:
        hooks = _own_methods(module, _LOGGING_HOOKS)
        return [facts.HooksNotCalled(names=hooks)] if hooks else []
    methods = [*_STEPS, *TRANSFER_HOOKS, *_REFUSED_HOOKS, *_LOGGING_HOOKS]
    if not module.automatic_optimization:
        methods.append("configure_optimizers")
    unused = _own_methods(module, methods)
    return [facts.LossReplacesSteps(names=unused)] if unused else []


def _set_up_data(datamodule: Any) -> None:
    base = base_class(datamodule, "LightningDataModule", PACKAGES)
    assert base
    if hooks := overridden(datamodule, base, TRANSFER_HOOKS):
        raise InputError(
            "a race calls {hooks:and} only on the LightningModule. Move that there from the "
            "data module.",
            hooks=hooks,
        )
    datamodule.prepare_data()
    datamodule.setup("fit")


def _set_up(module: Any, trainer: StandIn) -> None:
    """Calls the hooks in which a module may make its layers."""
    with attached(module, trainer):
        module.setup("fit")
        module.configure_model()


def _loaders(module: Any, datamodule: Any, given: Training) -> tuple[Any, Any]:
    """Returns the given loaders, or else those of the data module or of the module itself."""
    training, validation = given.loaders
    if training is not None and datamodule is None:
        return training, validation
    source = module if datamodule is None else datamodule
    base = base_class(source, "DataHooks", PACKAGES)
    assert base
    offered = overridden(source, base, ["train_dataloader", "val_dataloader"])
    if "train_dataloader" not in offered:
        raise InputError(
            "train_loader is missing, and {source} has no train_dataloader.",
            source=type(source).__name__,
        )
    if validation is None and "val_dataloader" in offered:
        validation = _one_loader("val_dataloader", source.val_dataloader())
    return _one_loader("train_dataloader", source.train_dataloader()), validation


def _one_loader(method: str, returned: Any) -> Any:
    """Returns the loader that a method gave, alone or in a list. Several are refused."""
    parts = returned.values() if isinstance(returned, Mapping) else returned
    is_group = isinstance(returned, Mapping | list | tuple)
    if not (is_group and all(hasattr(part, "dataset") for part in parts)):
        return returned
    if isinstance(returned, Mapping) or len(returned) != 1:
        raise InputError("{method} gives several loaders, and a race takes one.", method=method)
    return returned[0]


@dataclass(frozen=True)
class _ModelMaker:
    """Makes the module as it is when Lightning begins to train it."""

    given: Any
    trainer: StandIn
    frozen: Sequence[str]

    def __call__(self, **settings: Any) -> nn.Module:
        given = self.given
        model = own_copy(given if isinstance(given, nn.Module) else given(**settings))
        _set_up(uncompiled(model), self.trainer)
        freeze(model, self.frozen)
        return model


class _Scheduling(NamedTuple):
    """A scheduler, and how often Lightning steps it."""

    scheduler: Any
    interval: str = "epoch"
    frequency: int = 1

    @classmethod
    def of(cls, given: Any) -> _Scheduling:
        if not isinstance(given, Mapping):
            return cls(given)
        return cls(**{key: given[key] for key in cls._fields if key in given})

    def is_due(self, taken: int, length: RunLength) -> bool:
        """Returns whether it steps once the optimizer has taken so many steps."""
        epoch, step = divmod(taken - 1, length.steps_per_epoch)
        batches = min((step + 1) * length.accumulate, length.batches)
        if self.interval == "step":
            return batches % self.frequency == 0
        return batches == length.batches and (epoch + 1) % self.frequency == 0


def _configured(trainer: StandIn, model: nn.Module) -> Built:
    """Returns what the model's `configure_optimizers` gives."""
    module, length = uncompiled(model), trainer.length
    with attached(module, trainer):
        optimizers, schedulers = _parts_of(module.configure_optimizers())
    if len(optimizers) != 1:
        raise InputError(
            "configure_optimizers gives {count:# optimizers}, and a race can honour only one.",
            count=len(optimizers),
        )
    schedulings = list(map(_Scheduling.of, schedulers))
    followed = [one for one in schedulings if not follows_metric(one.scheduler)]

    def advance(taken: int) -> None:
        moment = Moment(epoch=(taken - 1) // length.steps_per_epoch, step=taken)
        for scheduling in (one for one in followed if one.is_due(taken, length)):
            with attached(module, trainer, moment):
                module.lr_scheduler_step(scheduling.scheduler, None)

    return Built(optimizers[0], [one.scheduler for one in schedulings], advance)


def _parts_of(returned: Any) -> tuple[list[Any], list[Any]]:
    """Returns the optimizers and the schedulers in any form that Lightning allows."""
    if returned is None:
        return [], []
    entries = returned if isinstance(returned, list | tuple) else [returned]
    if len(entries) == 2 and isinstance(entries[0], list):
        optimizers, schedulers = entries
        return optimizers, schedulers if isinstance(schedulers, list) else [schedulers]
    configs = [one if isinstance(one, Mapping) else {"optimizer": one} for one in entries]
    optimizers = [config.get("optimizer") for config in configs]
    if not all(hasattr(one, "param_groups") for one in optimizers):
        raise InputError(
            "configure_optimizers must give an optimizer, ([optimizer], [scheduler]), or a dict "
            "with the key 'optimizer'."
        )
    return optimizers, [config["lr_scheduler"] for config in configs if "lr_scheduler" in config]
