"""The batches of each step, epoch after epoch."""

import copy
from collections.abc import Sequence
from itertools import islice
from typing import Any

from gradrace.base.errors import InputError
from gradrace.torch.workload.batches import Batch
from gradrace.torch.workload.loaders import set_epoch
from gradrace.torch.workload.randomness import Generator, RandomState
from gradrace.torch.workload.workload import Workload


class Feed:
    """Reads a loader step by step, and remembers enough to go on after a checkpoint."""

    def __init__(
        self, workload: Workload, loader: Any, accumulate: int, generators: Sequence[Generator]
    ) -> None:
        self._read, self._accumulate, self._generators = workload.read, accumulate, generators
        self._own_step = workload.own_step
        # Persistent workers belong to one iterator, and each seed needs its own.
        self._loader = copy.copy(loader)
        if getattr(loader, "persistent_workers", False):
            self._loader._iterator = None
        self._batches: Any = iter(())
        self.epoch, self.within_epoch = -1, 0
        self.epoch_began = RandomState.now(generators)

    def take(self) -> list[Batch]:
        """Returns the batches of the next step. An epoch's last step may have fewer."""
        if not (batches := self._next_step()):
            self._begin(self.epoch + 1)
            if not (batches := self._next_step()):
                raise InputError("train_loader ran dry. It must give its batches in every epoch.")
        if self._own_step:
            first = self.within_epoch * self._accumulate
            batches = self._own_step.marked(batches, self.epoch, first)
        self.within_epoch += 1
        return batches

    def resume(self, epoch: int, began: RandomState, steps: int) -> None:
        """Goes through that epoch again, as far as it had got."""
        began.restore()
        self.epoch = epoch - 1
        for _ in range(steps):
            self.take()

    def close(self) -> None:
        """Lets go of the loader's iterator, which ends its workers."""
        self._loader, self._batches = (), iter(())

    def _begin(self, epoch: int) -> None:
        self.epoch, self.within_epoch = epoch, 0
        self.epoch_began = RandomState.now(self._generators)
        set_epoch(self._loader, epoch)
        self._batches = map(self._read, self._loader)

    def _next_step(self) -> list[Batch]:
        return list(islice(self._batches, self._accumulate))
