"""The model and the batches that are checked, and what a check may come to suspect."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from gradrace.base.errors import InputError
from gradrace.base.messages import say
from gradrace.facts.fact import Fact
from gradrace.torch.checks.cures import Cure
from gradrace.torch.checks.passes import Pass, ResultChange
from gradrace.torch.workload.batches import Batch, first_rows
from gradrace.torch.workload.randomness import seeded
from gradrace.torch.workload.tensors import shapes_text, tensors_in
from gradrace.torch.workload.workload import Workload

# The most that is read of each loader.
_MOST_ROWS, _MOST_BYTES = 50_000, 2**28
# A sample of rows comes in at least so many batches, whose differences show a score's noise.
_FEWEST_PARTS = 8


class Suspicion(NamedTuple):
    """What a check has found, before any cure has been tried."""

    kind: str
    reason: Sequence[Fact]
    cure: Cure | None = None
    # Whether it stands even if the cure does not help.
    is_certain: bool = True


class Specimen:
    """The model under examination, with the first batches of each loader."""

    def __init__(self, workload: Workload, most_batches: int) -> None:
        self.workload, self.sample = workload, workload.sample

        def read(loader: Any) -> list[Batch]:
            batches = map(workload.read, islice(loader, most_batches))
            return first_rows(batches, _MOST_ROWS, _MOST_BYTES)

        with seeded(workload.seed, workload.generators):
            self.training = read(workload.training)
            self.held = [] if workload.validation is None else read(workload.validation)

    @property
    def rounding(self) -> float:
        """The share by which autocast's rounding alone may change a loss."""
        precision = self.workload.precision
        return 2 * torch.finfo(precision).eps if precision else 0.0

    def model(self) -> nn.Module:
        return self.workload.model(self.workload.seed)

    @cached_property
    def far_from_start(self) -> nn.Module:
        """The model with weights far from their start, so that no output is small by chance."""
        return self.jittered(1.0).eval()

    @cached_property
    def near_start(self) -> nn.Module:
        """The model near its start but with no layer at 0, so that every path through it shows."""
        return self.jittered(0.3).eval()

    @cached_property
    @torch.enable_grad()
    def first_pass(self) -> Pass:
        """The watched pass of `near_start` over the first batch."""
        return self.watch(self.near_start, self.sample)

    @torch.no_grad()
    def jittered(self, size: float, only: Callable[[str], bool] = bool) -> nn.Module:
        """Returns the model with noise on its weights, of this size relative to each tensor."""
        model = self.model()
        with seeded(self.workload.seed + 1):
            for name, param in model.named_parameters():
                if param.requires_grad and param.numel() and only(name):
                    inputs = param[0].numel() if param.ndim > 1 else 1
                    scale = param.abs().mean().clamp(min=inputs**-0.5)
                    param.add_(torch.randn_like(param) * scale * size)
        return model

    def run(self, model: Callable[..., Any], batch: Batch, seed: int = 0) -> tuple[Tensor, Any]:
        """Returns the loss and the output, with the same random numbers each time."""
        with seeded(seed):
            return self.workload.run(model, batch)

    def take_gradient(self, model: nn.Module, batch: Batch) -> Tensor:
        """Gives the model's parameters their gradients on this batch, and returns the loss."""
        model.zero_grad()
        with seeded(0):
            return self.workload.take_gradient(model, batch)

    def watch(self, model: nn.Module, batch: Batch, change: ResultChange | None = None) -> Pass:
        with seeded(0):
            return Pass.of(self.workload, model, batch, change)

    @cached_property
    def has_rows(self) -> bool:
        """Whether every tensor in a batch has its rows along the first axis."""
        sample, loader = self.sample, self.workload.training
        tensors = [*sample.inputs, *tensors_in(sample.target)]
        size = getattr(loader, "batch_size", None) or sample.rows
        is_whole = size == sample.rows or (size > sample.rows and len(self.training) == 1)
        if not (is_whole and tensors) or _is_time_first(sample):
            return False
        return all(tensor.shape[:1] == (sample.rows,) for tensor in tensors)

    @cached_property
    @torch.no_grad()
    def takes_few_rows(self) -> bool:
        """Whether batches can be cut, which a model built for one batch size does not allow."""
        if not self.has_rows:
            return False
        try:
            return bool(self.run(self.near_start, self.sample.picked(slice(2)))[0].isfinite())
        except Exception:
            return False

    def spread(self, batches: Sequence[Batch], rows: int) -> list[Batch]:
        """Returns about so many rows from all over, in several batches if it can."""
        wanted = max(rows // batches[0].rows, _FEWEST_PARTS if self.has_rows else 1)
        places = np.linspace(0, len(batches) - 1, min(wanted, len(batches))).round().astype(int)
        picked = [batches[place] for place in places]
        if not self.takes_few_rows:
            return picked
        parts = math.ceil(_FEWEST_PARTS / len(picked))
        stride = max(sum(batch.rows for batch in picked) // rows, 1) * parts
        return [
            batch.picked(slice(first, None, stride))
            for batch in picked
            for first in range(min(parts, batch.rows))
        ]


def _is_time_first(batch: Batch) -> bool:
    """Returns whether each target is the next input along the first axis, and not the second."""
    target, given = batch.target, next(iter(batch.inputs), None)
    if not isinstance(target, Tensor) or given is None or given.layout != torch.strided:
        return False
    if target.shape != given.shape or target.ndim < 2 or target.equal(given):
        return False
    return target[:-1].equal(given[1:]) and not target[:, :-1].equal(given[:, 1:])


def with_shapes(error: BaseException, batch: Any) -> BaseException:
    """Returns the same error, with the batch's shapes at the end of its message."""
    note = say("The batch's shapes: {shapes}", shapes=shapes_text(batch))
    if len(error.args) == 1 and isinstance(error.args[0], str) and not isinstance(error, KeyError):
        error.args = (f"{error.args[0]}\n{note}",)
    else:
        error.add_note(note)
    return error


@contextmanager
def on_batch(batch: Batch) -> Iterator[None]:
    """Adds the shapes to an error on one of the user's own batches, which the user is to see."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        parts = list(batch.args)
        if batch.kwargs:
            parts.append(batch.kwargs)
        if batch.target is not None:
            parts.append(batch.target)
        with_shapes(error, parts)
        raise
