"""A framework's own way from a model and a batch to a loss, such as a `training_step`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from gradrace.torch.workload.batches import Batch

# The keys that mark a batch among its keywords, and so stay with it when it is cut or joined.
_MOMENT, _HELD_OUT = "gradrace.moment", "gradrace.held_out"


@dataclass(frozen=True)
class Moment:
    """Where in its training a model gets a batch. All counts are from 0."""

    epoch: int = 0
    # The steps that the optimizer has taken.
    step: int = 0
    # The batch's number in its epoch.
    index: int = 0
    # Whether a run trains on the batch. Otherwise a model is being scored or checked.
    is_trained_on: bool = False
    is_held_out: bool = False
    # The batches that this step accumulates, whether this is the last, and their `count_items`.
    batches: int = 1
    is_last: bool = False
    items: Any = None


class Steps(ABC):
    """How a framework calls a model."""

    @abstractmethod
    def arguments(self, inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Returns the `args` and `kwargs` in which a `Batch` is to hold a loader's batch."""

    @abstractmethod
    def output(self, model: nn.Module, batch: Batch, moment: Moment) -> tuple[Tensor, Any]:
        """Returns the batch's loss, and the model's predictions if they are known."""

    def count_items(self, batches: Sequence[Batch]) -> Any:
        """Returns what the framework divides the summed loss of a step's batches by, if any."""
        return None


class OwnStep(nn.Module):
    """Takes the place of a loss function, and calls the model itself.

    Each model gets a copy of a loss that is a module, and its buffers are kept with the weights.
    So each run has its own count of epochs and steps, also after a checkpoint.
    """

    epoch: Tensor
    step: Tensor

    def __init__(self, steps: Steps) -> None:
        super().__init__()
        # What a function has captured is not copied with the module, and `steps` may hold data.
        self._steps: Callable[[], Steps] = lambda: steps
        self.register_buffer("epoch", torch.tensor(0))
        self.register_buffer("step", torch.tensor(0))

    @property
    def steps(self) -> Steps:
        return self._steps()

    def marked(self, batches: Sequence[Batch], epoch: int, first: int) -> list[Batch]:
        """Returns the batches of one step of training, which begins with the epoch's `first`."""
        items, last = self.steps.count_items(batches), first + len(batches) - 1
        shared = Moment(epoch, is_trained_on=True, batches=len(batches), items=items)
        return [
            _with_mark(batch, _MOMENT, replace(shared, index=index, is_last=index == last))
            for index, batch in enumerate(batches, first)
        ]

    def forward(self, model: nn.Module, batch: Batch) -> dict[str, Any]:
        if not isinstance(model, nn.Module):
            raise TypeError("a framework's own step needs the module itself.")
        keywords = dict(batch.kwargs)
        moment = keywords.pop(_MOMENT, None) or Moment(is_held_out=_HELD_OUT in keywords)
        keywords.pop(_HELD_OUT, None)
        # A trial that goes on from a trained model stays in that model's last epoch.
        moment = replace(moment, epoch=max(moment.epoch, int(self.epoch)), step=int(self.step))
        loss, logits = self.steps.output(model, batch._replace(kwargs=keywords), moment)
        if moment.is_last:
            self.epoch, self.step = torch.tensor(moment.epoch), torch.tensor(moment.step + 1)
        return {"loss": loss, "logits": logits}


def _with_mark(batch: Batch, key: str, value: Moment | None) -> Batch:
    return batch._replace(kwargs={**batch.kwargs, key: value})


@dataclass(frozen=True)
class HeldOut:
    """A batch as the validation loader gave it."""

    given: Any

    def marked(self, read: Callable[[Any], Batch]) -> Batch:
        """Reads the batch, and marks it as held out."""
        return _with_mark(read(self.given), _HELD_OUT, None)


class HeldOutLoader:
    """Stands for a validation loader, whose batches a framework may treat in another way."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __iter__(self) -> Iterator[HeldOut]:
        return map(HeldOut, self._loader)

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)
