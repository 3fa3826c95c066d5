"""The user's model, loss and loaders, as the problem of a race."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sized
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from gradrace.base.arrays import Array
from gradrace.base.errors import InputError
from gradrace.problems.problem import Problem
from gradrace.rules.rule import Optimizer
from gradrace.torch.race.batches import (
    Batch,
    reader_for,
    right_guesses,
    usual_split,
    with_batch_size,
)
from gradrace.torch.race.entrants import code_for
from gradrace.torch.race.isolation import copied, generators_of, seeded
from gradrace.torch.race.saving import checksum

_BLOW_UP = 100.0
# With held-out rows, and where the training loss must rank the runs.
_PROBE_ROWS = 256, 4096


class TorchProblem(Problem):
    fixed_batches: Mapping[type, int] = {}
    working_share = 0.1

    def __init__(
        self,
        make_model: Callable[[], nn.Module],
        loss_fn: Callable[[Any, Any], Tensor],
        training: Any,
        validation: Any,
        split: Callable[[Any], tuple[Any, Any]] | None,
        device: Any,
    ) -> None:
        for name, loader in (("train_loader", training), ("validation_loader", validation)):
            if isinstance(loader, Iterator):
                raise InputError(f"{name} can be read only once. Give a DataLoader or a list.")
        self._make_model, self._device = make_model, device
        self.loss_fn, self.training, self.validation = loss_fn, training, validation
        self.generators = generators_of(training, validation)
        model = self._made(0)
        batches = iter(training)
        if (sample := next(batches, None)) is None:
            raise InputError("train_loader has no batches.")
        self.device = next(model.parameters()).device
        self.read = reader_for(model.eval(), sample, split or usual_split, self.device)
        self.sample, self.name = self.read(sample), type(model).__name__
        with torch.no_grad():
            batch = self.sample.cloned()
            output = model(*batch.args, **batch.kwargs)
            # The training loss is always taken on these, so that checks can be compared.
            self.probe, wanted = [self.sample], _PROBE_ROWS[validation is None] - self.sample.rows
            while wanted > 0 and (more := next(batches, None)) is not None:
                self.probe.append(self.read(more))
                wanted -= self.probe[-1].rows
            copies = [each.cloned() for each in self.probe]
            losses = [float(self.loss(model(*each.args, **each.kwargs), each)) for each in copies]
            self.start_loss = float(np.average(losses, weights=[each.rows for each in copies]))
            self._spoils_batches = self._spoils(model, batch)
        if not math.isfinite(self.start_loss):
            raise InputError("the loss on the first batches is not finite. Check the data for NaN.")
        self.ceiling = self.start_loss + _BLOW_UP * max(abs(self.start_loss), 1)
        self.has_classes = right_guesses(output, self.sample.target, loss_fn) is not None
        self.size = sum(param.numel() for param in model.parameters())
        batches_each, self.rows = self._counted(training)
        # By batch size, where None is the loader's own: the loader, and its batches in an epoch.
        self._loaders: dict[int | None, tuple[Any, int]] = {None: (training, batches_each)}
        self.held_out_rows = 0 if validation is None else self._counted(validation)[1]
        # Why runs cannot train side by side, if they cannot.
        self.turns: str | None = None
        self.took_turns_at_times = False

    def model(self, seed: int) -> nn.Module:
        """A model of its own, with any lazy layers filled in."""
        model = self._made(seed)
        with seeded(seed, self.generators), torch.no_grad():
            batch = self.sample.cloned()
            model.eval()(*batch.args, **batch.kwargs)
        return model.train()

    def private(self, batch: Batch) -> Batch:
        """A model may change its inputs in place, which the next run must not see."""
        return batch.cloned() if self._spoils_batches else batch

    def loss(self, output: Any, batch: Batch) -> Tensor:
        loss = self.loss_fn(output, batch.target)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise InputError("loss_fn(output, target) must give one number, as a tensor.")
        return loss.reshape(())

    @property
    def worst_loss(self) -> float:
        """The start's loss is that of one seed, and a model may come trained already."""
        return self.start_loss + max(abs(self.start_loss), 1)

    def loader(self, batch_size: int | None) -> Any:
        return self._loaders[batch_size][0]

    def batch_for(self, optimizer: Optimizer, given: int | None) -> int | None:
        if given is None:
            return None
        if (size := min(given or self.rows, self.rows)) == self.sample.rows:
            self._loaders[size] = self._loaders[None]
        if size not in self._loaders:
            self._loaders[size] = (
                (loader := with_batch_size(self.training, size)),
                self._counted(loader)[0],
            )
        return size

    def batch_rows(self, batch_size: int | None) -> int:
        return batch_size or self.sample.rows

    def steps_per_epoch(self, batch_size: int | None) -> int:
        return self._loaders[batch_size][1]

    def usual_budget(self) -> int:
        return 5

    def params_of(self, learnt: Any) -> Array:
        """They stay in the model."""
        return np.zeros(0)

    def code(self, optimizer: Optimizer, rate: float) -> str:
        return code_for(optimizer, rate)

    def identity(self) -> dict[str, str]:
        """The loaders count by their sizes and their first batches."""
        with seeded(0, self.generators):
            held_out = [] if self.validation is None else [self.read(next(iter(self.validation)))]
        model, batches = self.model(0), tree_leaves([*self.probe, *held_out])
        tensors = [leaf for leaf in batches if isinstance(leaf, Tensor)]
        rows = f"{self.rows:,} rows and {self.held_out_rows:,} held out"
        return {
            "the model": f"{self.name} (checksum {checksum([repr(model), model.state_dict()])})",
            "the loss at the start": f"{self.start_loss:.5g}",
            "the data": f"{rows}, with checksum {checksum(tensors)}",
        }

    def summary(self) -> dict[str, Any]:
        return {
            "kind": "torch",
            "name": self.name,
            "parameters": self.size,
            "device": str(self.device),
            "rows": self.rows,
            "validation_rows": self.held_out_rows,
            "classes": self.has_classes,
            "loss_rows": sum(batch.rows for batch in self.probe),
            "turns": self.turns
            or ("a shared pass failed at times" if self.took_turns_at_times else None),
        }

    def _made(self, seed: int) -> nn.Module:
        with seeded(seed, self.generators):
            given = self._make_model
            model = given if isinstance(given, nn.Module) or not callable(given) else given()
        if not isinstance(model, nn.Module):
            raise InputError(f"make_model must give an nn.Module, not {type(model).__name__}.")
        if not any(param.requires_grad for param in model.parameters()):
            raise InputError("the model has no parameters to train.")
        # The copy protects any layers that the user's function does not make afresh.
        return copied(model).to(self._device)

    def _spoils(self, model: nn.Module, batch: Batch) -> bool:
        model.train()(*batch.args, **batch.kwargs)
        return any(leaf._version for leaf in tree_leaves(batch) if isinstance(leaf, Tensor))

    def _counted(self, loader: Any) -> tuple[int, int]:
        """Its batches and its rows."""
        if isinstance(getattr(loader, "sampler", None), Sized) and getattr(
            loader, "batch_size", None
        ):
            batches = len(loader)
            rows = min(len(loader.sampler), batches * loader.batch_size)
        else:
            sizes = [self.read(batch).rows for batch in loader]
            batches, rows = len(sizes), sum(sizes)
        if not batches:
            raise InputError("a loader has no batches.")
        return batches, rows
