"""What every adapter hands over, and what they have in common."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import nn

from gradrace.base.checks import to_list, to_whole_number
from gradrace.base.errors import InputError
from gradrace.options import Options
from gradrace.torch.adapters.own_optimizer import OwnOptimizer
from gradrace.torch.workload.copies import copied
from gradrace.torch.workload.reading import MOST_COUNTED, counted, with_batch_size
from gradrace.torch.workload.tensors import frozen_names
from gradrace.torch.workload.training import Training


@dataclass(frozen=True)
class Adapted:
    """A framework's training, as a race takes it."""

    training: Training
    # The race's keywords: the framework's settings, and over them those that the user gave.
    keywords: Mapping[str, Any]
    # The framework's own optimizer, if it has one.
    own: OwnOptimizer | None
    # A `Trainer`'s `TrainingArguments`.
    arguments: Any = None


class RunLength(NamedTuple):
    """The length of a run, which a framework's scheduler needs before the race begins."""

    steps: int
    # The batches in an epoch, and those in a step.
    batches: int
    accumulate: int

    @classmethod
    def of(cls, loader: Any, options: Options, epochs: float) -> RunLength:
        """Returns the length that the options ask for, or else that of so many epochs."""
        accumulate = options.accumulate
        most = options.steps * accumulate if options.steps else MOST_COUNTED
        batches = _batches_in(loader, options.batch_size, most) or most
        steps_per_epoch = math.ceil(batches / accumulate)
        steps = options.steps or math.ceil((options.epochs or epochs) * steps_per_epoch)
        return cls(steps, batches, accumulate)

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.batches / self.accumulate)

    @property
    def epochs(self) -> int:
        """The epochs that a run begins."""
        return math.ceil(self.steps / self.steps_per_epoch)


def _batches_in(loader: Any, batch_size: Any, most: int) -> int | None:
    """Returns the batches in an epoch at the first batch size, or None if there are very many."""
    if isinstance(loader, Iterator):
        return None
    for size in [] if batch_size is None else to_list(batch_size)[:1]:
        if str(size).lower() == "full":
            return 1
        loader = with_batch_size(loader, to_whole_number("the batch size", size))
    with suppress(TypeError):
        return len(loader)
    found = counted(loader, lambda _: 1, most)
    return found[0] if found else None


def base_class(value: Any, name: str, packages: Collection[str]) -> type | None:
    """Returns the value's base class of this name from one of the packages, without an import."""
    named = (kind for kind in reversed(type(value).__mro__) if kind.__name__ == name)
    return next((kind for kind in named if kind.__module__.partition(".")[0] in packages), None)


def overridden(value: Any, base: type, names: Iterable[str]) -> list[str]:
    """Returns the names of those methods that the value does not have from this base class."""

    def function(owner: Any, name: str) -> Any:
        method = getattr(owner, name, None)
        return getattr(method, "__func__", method)

    return [name for name in names if function(value, name) is not function(base, name)]


def own_copy(model: nn.Module) -> nn.Module:
    """Returns a copy that an adapter may change. It shares the frozen weights."""
    return copied(model, frozen_names(model))


def refuse_settings(settings: Any) -> None:
    """Raises an error if there are settings for a model that has been made already."""
    if settings:
        raise InputError(
            "model_settings needs a function that makes the model, such as a Trainer's "
            "model_init, and not a model that has been made."
        )
