"""The model and the batches that are checked, and what a check may come to suspect."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from gradrace.base.errors import InputError
from gradrace.torch.checks.cures import Cure
from gradrace.torch.checks.meetings import Change, Pass
from gradrace.torch.workload.batches import Batch, shapes_of
from gradrace.torch.workload.randomness import seeded
from gradrace.torch.workload.workload import Workload

_MOST_ROWS, _MOST_BYTES = 50_000, 2**28


class Suspicion(NamedTuple):
    kind: str
    reason: str
    cure: Cure | None = None
    # Whether it stands even if the cure does not help.
    is_fact: bool = True


class Subject:
    def __init__(self, workload: Workload, most_batches: int) -> None:
        self.workload, self.sample = workload, workload.sample
        with seeded(workload.seed, workload.generators):
            self.training = _read(workload, workload.training, most_batches)
            has_held = workload.validation is not None
            self.held = _read(workload, workload.validation, most_batches) if has_held else []

    @property
    def rounding(self) -> float:
        """The share by which autocast's rounding alone may change a loss."""
        precision = self.workload.precision
        return 2 * torch.finfo(precision).eps if precision else 0.0

    def model(self) -> nn.Module:
        return self.workload.model(self.workload.seed)

    @cached_property
    def shaken(self) -> nn.Module:
        """With weights far from their start, where no output is small or even by chance."""
        return self.jittered(1.0).eval()

    @cached_property
    def stirred(self) -> nn.Module:
        """Near its start, but with no layer at 0, so that every path through it shows."""
        return self.jittered(0.3).eval()

    @cached_property
    @torch.enable_grad()
    def first_pass(self) -> Pass:
        """That of the stirred model over the sample."""
        return self.watch(self.stirred, self.sample)

    @torch.no_grad()
    def jittered(self, size: float, only: Callable[[str], bool] = bool) -> nn.Module:
        """Noise of that size beside each tensor's own."""
        model = self.model()
        with seeded(self.workload.seed + 1):
            for name, param in model.named_parameters():
                if param.requires_grad and param.numel() and only(name):
                    inputs = param[0].numel() if param.ndim > 1 else 1
                    scale = param.abs().mean().clamp(min=inputs**-0.5)
                    param.add_(torch.randn_like(param) * scale * size)
        return model

    def run(self, model: Callable[..., Any], batch: Batch, seed: int = 0) -> tuple[Tensor, Any]:
        """With the same random numbers each time."""
        with seeded(seed):
            return self.workload.run(model, batch)

    def watch(self, model: nn.Module, batch: Batch, change: Change | None = None) -> Pass:
        with seeded(0):
            return Pass.of(self.workload, model, batch, change)

    @cached_property
    def has_rows(self) -> bool:
        """Whether every tensor in a batch has its rows along the first axis."""
        sample, loader = self.sample, self.workload.training
        tensors = [
            *sample.inputs,
            *(t for t in tree_leaves(sample.target) if isinstance(t, Tensor)),
        ]
        size = getattr(loader, "batch_size", None) or sample.rows
        is_whole = size == sample.rows or (size > sample.rows and len(self.training) == 1)
        if not (is_whole and tensors) or _is_time_first(sample):
            return False
        return all(tensor.shape[:1] == (sample.rows,) for tensor in tensors)

    @cached_property
    @torch.no_grad()
    def takes_few_rows(self) -> bool:
        """False where batches cannot be cut, as for a model that is built for one batch size."""
        if not self.has_rows:
            return False
        try:
            return bool(self.run(self.stirred, self.sample.picked(slice(2)))[0].isfinite())
        except Exception:
            return False

    def spread(self, batches: Sequence[Batch], rows: int, count: int = 8) -> list[Batch]:
        """About so many rows from all over, in at least `count` batches if they can be cut."""
        wanted = max(rows // batches[0].rows, count if self.has_rows else 1)
        places = np.linspace(0, len(batches) - 1, min(wanted, len(batches))).round().astype(int)
        picked = [batches[place] for place in places]
        if not self.takes_few_rows:
            return picked
        parts = -(-count // len(picked))
        stride = max(sum(batch.rows for batch in picked) // rows, 1) * parts
        return [
            _some_rows(batch, slice(first, None, stride))
            for batch in picked
            for first in range(min(parts, batch.rows))
        ]


def _is_time_first(batch: Batch) -> bool:
    """Whether each target is the next input along the first axis, and not along the second."""
    target, given = batch.target, next(iter(batch.inputs), None)
    if not isinstance(target, Tensor) or given is None or given.layout != torch.strided:
        return False
    if target.shape != given.shape or target.ndim < 2 or target.equal(given):
        return False
    return target[:-1].equal(given[1:]) and not target[:, :-1].equal(given[:, 1:])


def _some_rows(batch: Batch, places: slice) -> Batch:
    """A target that is among the inputs stays one tensor, which tells it from the others."""
    tensors = (one for one in tree_leaves(tuple(batch)) if isinstance(one, Tensor))
    return swapped(batch, *((one, one[places].contiguous()) for one in tensors))


def _read(workload: Workload, loader: Any, most: int) -> list[Batch]:
    batches, rows, size = [], 0, 0
    for batch in map(workload.read, islice(loader, most)):
        batches.append(batch)
        rows, size = rows + batch.rows, size + batch.nbytes
        if rows >= _MOST_ROWS or size >= _MOST_BYTES:
            break
    return batches


def swapped(batch: Batch, *pairs: tuple[Tensor, Tensor]) -> Batch:
    """With the second tensor of each pair wherever the first one stands."""
    new = {id(old): tensor for old, tensor in pairs}
    return Batch(*tree_map_only(Tensor, lambda one: new.get(id(one), one), tuple(batch)))


def with_shapes(error: BaseException, batch: Any) -> BaseException:
    """The same error, whose message ends with the batch's shapes."""
    note = f"The batch's shapes: {shapes_of(batch)}"
    if len(error.args) == 1 and isinstance(error.args[0], str) and not isinstance(error, KeyError):
        error.args = (f"{error.args[0]}\n{note}",)
    else:
        error.add_note(note)
    return error


@contextmanager
def on_batch(batch: Batch) -> Iterator[None]:
    """For a batch as the user's loader gives it, on which an error is the user's to see."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        given = [*batch.args, *[batch.kwargs] * bool(batch.kwargs)]
        with_shapes(error, given + [batch.target] * (batch.target is not None))
        raise
