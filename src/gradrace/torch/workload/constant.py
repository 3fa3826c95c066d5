"""The best output that ignores the inputs, which a model must beat to have learnt anything."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from gradrace.torch.workload.batches import Batch
from gradrace.torch.workload.labels import Labels
from gradrace.torch.workload.outputs import logits_of
from gradrace.torch.workload.tensors import are_shares, at_least_float32, sum_to_one
from gradrace.torch.workload.workload import Workload


@dataclass(frozen=True)
class Constant:
    """An output that is the same for every row."""

    workload: Workload
    # One row of the output. For classes it is one score for each, which lie along `axis`.
    value: Tensor
    axis: int | None
    # A framework's own loss cannot be given this output. It is taken to be so many times the
    # cross-entropy, as it is for the model's.
    scale: float = 1.0

    def output(self, batch: Batch) -> Tensor:
        if self.axis is None:
            return self.value.expand(batch.rows, *self.value.shape).contiguous()
        labels = self.workload.labels
        places = labels.by_place(batch.target) if labels else batch.target
        return self.value.expand(*places.shape, -1).movedim(-1, self.axis).contiguous()

    @torch.no_grad()
    def loss(self, batch: Batch) -> float:
        target, loss_fn = batch.target, self.workload.loss_fn
        if loss_fn:
            return float(loss_fn(self.output(batch), target))
        if not self.workload.labels:
            return float(functional.mse_loss(self.output(batch).view_as(target), target))
        wanted = self.workload.labels.of_batch(batch)
        entropy = -self.workload.labels.sign * float(self.value[wanted[wanted >= 0]].mean())
        return self.scale * entropy


@torch.no_grad()
def best_constant(
    workload: Workload, model: nn.Module, batches: Sequence[Batch]
) -> Constant | None:
    """Returns the best constant for these targets, or None if the loss takes no such output."""
    first = batches[0]
    loss, output = workload.run(model, first)
    logits = logits_of(output)
    if logits is None or not isinstance(first.target, Tensor):
        return None
    logits = at_least_float32(logits)
    if labels := workload.labels:
        values = _class_scores(workload, labels, logits, batches)
    elif _is_regression(workload, loss, logits, batches):
        values = _typical_targets(logits, batches)
    else:
        return None
    scale = _times_entropy(loss, logits, labels, first) if labels and workload.own_step else 1.0
    best, lowest = None, math.inf
    for value in values:
        constant = Constant(workload, value, labels.axis if labels else None, scale)
        # The loss may refuse a value.
        with suppress(Exception):
            total = sum(map(constant.loss, batches))
            if math.isfinite(total) and total < lowest:
                best, lowest = constant, total
    return best


def _times_entropy(loss: Tensor, logits: Tensor, labels: Labels, batch: Batch) -> float:
    """Returns the loss as a multiple of the plain cross-entropy of the same scores."""
    ratio = float(loss / labels.cross_entropy(logits, batch))
    return ratio if 0 < ratio < math.inf else 1.0


def _class_scores(
    workload: Workload, labels: Labels, logits: Tensor, batches: Sequence[Batch]
) -> list[Tensor]:
    """Returns the classes' frequencies, as logarithms unless the model gives probabilities."""
    wanted = torch.cat([labels.of_batch(batch).ravel() for batch in batches])
    wanted = wanted[wanted >= 0]
    if not len(wanted):
        return []
    counts = wanted.bincount(minlength=labels.classes).to(logits.dtype) + 1e-4
    shares = counts / counts.sum()
    if labels.sign < 0:
        return [-shares.log()]
    return [shares if workload.loss_fn and sum_to_one(logits, labels.axis) else shares.log()]


def _is_regression(
    workload: Workload, loss: Tensor, logits: Tensor, batches: Sequence[Batch]
) -> bool:
    """Returns whether each output has one target, under a loss that can be worked out here."""
    target = batches[0].target
    if logits.numel() != target.numel() or len({one.target.shape[1:] for one in batches}) > 1:
        return False
    if workload.loss_fn:
        return True
    return bool(loss.isclose(functional.mse_loss(logits.view_as(target), target).to(loss)))


def _typical_targets(logits: Tensor, batches: Sequence[Batch]) -> list[Tensor]:
    """Returns the outputs that are best under the usual losses."""
    rows = torch.cat([batch.target for batch in batches]).to(logits.dtype)
    rows = rows.reshape(-1, *logits.shape[1:])
    mean = rows.mean(0)
    # On CUDA, torch's own median is refused under deterministic algorithms.
    median = rows.sort(0).values[(len(rows) - 1) // 2]
    # A loss of probabilities may refuse anything else, on a GPU by ending the process.
    if are_shares(logits):
        return [mean, median]
    return [mean, median, mean.logit(1e-6), mean.clamp(min=1e-6).log()]
