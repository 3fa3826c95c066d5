"""The model and the batches that are checked, and what a check may come to suspect."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from gradrace.base.errors import InputError
from gradrace.torch.workload.batches import Batch, shapes_of
from gradrace.torch.workload.randomness import seeded
from gradrace.torch.workload.workload import Workload

_MOST_ROWS, _MOST_BYTES = 50_000, 2**28


def _same(value: Any) -> Any:
    return value


@dataclass(frozen=True)
class Cure:
    """A change that can be tried without touching the user's code."""

    words: str
    # Is entered around the model and the loss.
    mode: Callable[[], AbstractContextManager[Any]] = nullcontext
    inputs: Callable[[Batch], Batch] = _same
    output: Callable[[Any], Any] = _same
    order: Callable[[list[Batch]], list[Batch]] = _same
    # Whether it mends the loss itself, which must then judge the uncured model too.
    mends_loss: bool = False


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

    def model(self) -> nn.Module:
        return self.workload.model(self.workload.seed)

    @cached_property
    def shaken(self) -> nn.Module:
        """With weights far from their start, where no output is small or even by chance."""
        return self.jittered(1.0).eval()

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
        return is_whole and bool(tensors) and all(t.shape[:1] == (sample.rows,) for t in tensors)

    def spread(self, batches: Sequence[Batch], rows: int, count: int = 8) -> list[Batch]:
        """About so many rows from all over, in at least `count` batches if they can be cut."""
        wanted = max(rows // batches[0].rows, count * self.has_rows, 1)
        places = np.linspace(0, len(batches) - 1, min(wanted, len(batches))).round().astype(int)
        picked = [batches[place] for place in places]
        if not self.has_rows:
            return picked
        parts = -(-count // len(picked))
        stride = max(sum(batch.rows for batch in picked) // rows, 1) * parts
        return [
            batch.picked(slice(first, None, stride))
            for batch in picked
            for first in range(min(parts, batch.rows))
        ]


def _read(workload: Workload, loader: Any, most: int) -> list[Batch]:
    batches, rows, size = [], 0, 0
    for batch in map(workload.read, islice(loader, most)):
        batches.append(batch)
        rows, size = rows + batch.rows, size + batch.nbytes
        if rows >= _MOST_ROWS or size >= _MOST_BYTES:
            break
    return batches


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
