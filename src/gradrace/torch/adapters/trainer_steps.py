"""Asks a stand-in for the user's `Trainer` for its loaders, losses, metrics and optimizers."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, RandomSampler, Sampler

from gradrace.torch.adapters.adapter import RunLength
from gradrace.torch.workload.batches import Batch
from gradrace.torch.workload.outputs import logits_of
from gradrace.torch.workload.own_step import Moment, Steps
from gradrace.torch.workload.reading import with_batch_size


class TrainerSteps(Steps):
    """Calls a trainer's own methods on a shallow copy, which has no callbacks and saves nothing."""

    def __init__(self, trainer: Any, device: torch.device, precision: torch.dtype | None) -> None:
        self._trainer, self._device, self._precision = _stand_in(trainer), device, precision
        # The arguments keep their device under this name once they have worked it out.
        vars(self._trainer.args)["_setup_devices"] = device
        self._batches_in_epoch = 1

    def __reduce__(self) -> Any:
        """A pickled race keeps no data, so this becomes None."""
        return type(None), ()

    def train_loader(self) -> Any:
        with self._plain_loaders():
            return self._trainer.get_train_dataloader()

    def eval_loader(self, name: str | None) -> Any:
        """Returns the loader of the evaluation set, or of the one with this name."""
        with self._plain_loaders():
            return self._trainer.get_eval_dataloader(*[name] if name else [])

    def plan(self, length: RunLength) -> RunLength:
        """Notes a run's length in the trainer's state, for a loss that reads it, and returns it."""
        state, self._batches_in_epoch = self._trainer.state, length.batches
        state.max_steps, state.num_train_epochs = length.steps, length.epochs
        return length

    def optimizers(
        self, model: nn.Module, optimizer: Any, scheduler: Any, steps: int
    ) -> tuple[Any, Any]:
        """Returns the optimizer and the scheduler. The trainer builds those that are None."""
        trainer = copy.copy(self._trainer)
        trainer.model = trainer.model_wrapped = model
        trainer.optimizer, trainer.lr_scheduler = optimizer, scheduler
        trainer.create_optimizer_and_scheduler(num_training_steps=steps)
        return trainer.optimizer, trainer.lr_scheduler

    def evaluate(self, model: nn.Module, name: str | None, prefix: str) -> dict[str, float]:
        """Returns the trainer's metrics on the evaluation set, or on the one with this name."""
        autocast = torch.autocast(self._device.type, self._precision, bool(self._precision))
        with autocast, self._lent(model) as trainer:
            held_out = trainer.eval_dataset[name] if name else None
            metrics: dict[str, float] = trainer.evaluate(held_out, metric_key_prefix=prefix)
        return metrics

    def arguments(self, inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return (), dict(inputs)

    def count_items(self, batches: Sequence[Batch]) -> Any:
        inputs = (batch.kwargs for batch in batches)
        return self._trainer.get_batch_samples(inputs, len(batches), self._device)[1]

    def output(self, model: nn.Module, batch: Batch, moment: Moment) -> tuple[Tensor, Any]:
        with self._lent(model) as trainer:
            trainer.state.global_step = moment.step
            trainer.state.epoch = moment.epoch + moment.index / self._batches_in_epoch
            inputs = trainer._prepare_inputs(batch.kwargs)
            if moment.is_trained_on:
                loss = trainer.compute_loss(model, inputs, num_items_in_batch=moment.items)
                # The race takes the mean of a step's losses, where the trainer may take their sum.
                return loss * moment.batches if self._sums_losses(moment.items) else loss, None
            items = self.count_items([batch])
            found = trainer.compute_loss(
                model, inputs, return_outputs=True, num_items_in_batch=items
            )
        loss, outputs = found if isinstance(found, tuple) else (found, None)
        return loss, logits_of(outputs)

    def _sums_losses(self, items: Any) -> bool:
        trainer = self._trainer
        if (stated := getattr(trainer, "loss_is_scaled_for_ga", None)) is not None:
            return bool(stated)
        is_divided_by_items = trainer.model_accepts_loss_kwargs and items is not None
        return bool(is_divided_by_items or trainer.compute_loss_func)

    @contextmanager
    def _lent(self, model: nn.Module) -> Iterator[Any]:
        """Yields the stand-in, with this model as its own."""
        trainer = self._trainer
        with ExitStack() as afterwards:
            afterwards.callback(vars(trainer).update, model=trainer.model, model_wrapped=None)
            trainer.model = trainer.model_wrapped = model
            if self._precision:
                # As in a real trainer, the loss and the metrics get outputs in full precision.
                widened = import_module("accelerate.utils").convert_to_fp32
                afterwards.enter_context(model.register_forward_hook(lambda *io: widened(io[2])))
            yield trainer

    @contextmanager
    def _plain_loaders(self) -> Iterator[None]:
        """Keeps accelerate from wrapping loaders, since its wrappers share one global state."""
        accelerator = vars(self._trainer.accelerator)
        accelerator["prepare"] = accelerator["prepare_data_loader"] = self._in_trainers_order
        try:
            yield
        finally:
            del accelerator["prepare"], accelerator["prepare_data_loader"]
            vars(self._trainer).pop("_eval_dataloaders", None)

    def _in_trainers_order(self, loader: Any, **_: Any) -> Any:
        """Returns a loader that shuffles as it would once accelerate had prepared it."""
        args = self._trainer.args
        is_plain = type(loader) is DataLoader and loader.batch_size
        is_shuffled = is_plain and type(loader.sampler) is RandomSampler
        if not (is_shuffled and args.accelerator_config.use_seedable_sampler):
            return loader
        order = _SeededOrder(loader.sampler, args.data_seed)
        return with_batch_size(loader, loader.batch_size, order)


class _SeededOrder(Sampler[int]):
    """Shuffles as accelerate does: by the epoch plus the data's seed, or else the run's."""

    def __init__(self, sampler: RandomSampler, data_seed: int | None) -> None:
        self._sampler, self._data_seed, self.epoch = sampler, data_seed, 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[int]:
        seed = torch.initial_seed() if self._data_seed is None else self._data_seed
        sampler = copy.copy(self._sampler)
        sampler.generator = torch.Generator().manual_seed(seed + self.epoch)
        return iter(sampler)


def _stand_in(trainer: Any) -> Any:
    """Returns a shallow copy of a trainer, with its own copy of all that its methods change."""
    twin = _with_own_containers(trainer)
    vars(twin).pop("_eval_dataloaders", None)
    twin.args, twin.control = copy.copy(trainer.args), type(trainer.control)()
    twin.state = type(trainer.state)()
    twin.callback_handler = copy.copy(trainer.callback_handler)
    twin.callback_handler.callbacks = []
    twin._memory_tracker = type(trainer._memory_tracker)(skip_memory_metrics=True)
    twin.optimizer = twin.lr_scheduler = None
    # Outside its training, an evaluation may cast the model's weights.
    twin.is_in_train = True
    twin.accelerator = _with_own_containers(trainer.accelerator)
    # The race sets the precision, and accelerate would replace the model's `forward` to do so.
    twin.accelerator.prepare_model = lambda model, **_: model
    return twin


def _with_own_containers(value: Any) -> Any:
    """Returns a shallow copy, whose lists, dicts and sets can grow without the original's."""
    twin = copy.copy(value)
    for name, part in vars(value).items():
        if type(part) in (list, dict, set):
            vars(twin)[name] = part.copy()
    return twin
