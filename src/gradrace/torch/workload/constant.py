"""The best output that ignores the inputs, which a model must beat to have learnt anything."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from gradrace.torch.workload.batches import Batch, labelled, logits_of
from gradrace.torch.workload.workload import Workload


@dataclass(frozen=True)
class Constant:
    workload: Workload
    # One row of the output. For classes it is one score for each, which lie along `axis`.
    value: Tensor
    axis: int | None

    def output(self, batch: Batch) -> Tensor:
        if self.axis is None:
            return self.value.expand(batch.rows, *self.value.shape).contiguous()
        return self.value.expand(*batch.target.shape, -1).movedim(-1, self.axis).contiguous()

    @torch.no_grad()
    def loss(self, batch: Batch) -> float:
        target, loss_fn = batch.target, self.workload.loss_fn
        if loss_fn:
            return float(loss_fn(self.output(batch), target))
        if not self.workload.labels:
            return float(functional.mse_loss(self.output(batch).view_as(target), target))
        wanted = self.workload.labels.of_batch(batch)
        return -float(self.value[wanted[wanted >= 0]].mean())


@torch.no_grad()
def best_constant(
    workload: Workload, model: nn.Module, batches: Sequence[Batch]
) -> Constant | None:
    """From the targets of these batches. None where the loss needs more than such an output."""
    first, targets = batches[0], [batch.target for batch in batches]
    loss, output = workload.run(model, first)
    logits = logits_of(output)
    if logits is None or not isinstance(first.target, Tensor):
        return None
    # A loss may refuse anything else, on a GPU by ending the process.
    are_shares, logits = (
        bool(((logits >= 0) & (logits <= 1)).all()),
        logits.to(torch.promote_types(logits.dtype, torch.float32)),
    )
    axis = None
    if labels := workload.labels:
        wanted, axis = torch.cat([labels.of_batch(batch).ravel() for batch in batches]), labels.axis
        # Those who compare a model with the constant take each declared label for a class.
        given = torch.cat([each.ravel() for each in targets])
        is_odd = (given >= labels.classes) | ((given < 0) & labelled(given, workload.loss_fn))
        if is_odd.any() or not len(wanted := wanted[wanted >= 0]):
            return None
        counts = wanted.bincount(minlength=labels.classes).to(logits.dtype) + 1e-4
        are_shares &= bool(workload.loss_fn) and bool((logits.sum(axis) - 1).abs().max() < 1e-2)
        values = [counts / counts.sum() if are_shares else (counts / counts.sum()).log()]
    elif logits.numel() == first.target.numel() and len({each.shape[1:] for each in targets}) == 1:
        if not workload.loss_fn and not loss.isclose(
            functional.mse_loss(logits.view_as(first.target), first.target).to(loss)
        ):
            return None
        rows = torch.cat(targets).to(logits.dtype).reshape(-1, *logits.shape[1:])
        # On CUDA, torch's own median is refused under deterministic algorithms.
        median = rows.sort(0).values[(len(rows) - 1) // 2]
        values = [mean := rows.mean(0), median]
        values += [] if are_shares else [mean.logit(1e-6), mean.clamp(min=1e-6).log()]
    else:
        return None
    losses = {}
    for place, value in enumerate(values):
        with suppress(Exception):
            losses[place] = sum(map(Constant(workload, value, axis).loss, batches))
    finite = [place for place in losses if math.isfinite(losses[place])]
    return Constant(workload, values[min(finite, key=losses.__getitem__)], axis) if finite else None
