"""The best output that ignores the inputs, which a model must beat to have learnt anything."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from gradrace.torch.workload.batches import Batch, class_axis, labelled, logits_of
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
        if self.axis is None:
            return float(functional.mse_loss(self.output(batch).view_as(target), target))
        target = target[:, 1:] if self.workload.shifts_labels else target
        return -float(self.value[target[labelled(target, None)]].mean())


@torch.no_grad()
def best_constant(
    workload: Workload, model: nn.Module, batches: Sequence[Batch]
) -> Constant | None:
    """From the targets of these batches. None where the loss needs more than such an output."""
    first, targets = batches[0], [batch.target for batch in batches]
    loss, output = workload.run(model, first)
    logits = logits_of(output) if workload.gives_scores else None
    if logits is None or not isinstance(first.target, Tensor):
        return None
    # A loss may refuse anything else, on a GPU by ending the process.
    are_shares, logits = (
        bool(((logits >= 0) & (logits <= 1)).all()),
        logits.to(torch.promote_types(logits.dtype, torch.float32)),
    )
    if (axis := class_axis(logits, first.target)) is not None:
        labels = torch.cat([each[labelled(each, workload.loss_fn)] for each in targets]).long()
        if not len(labels) or labels.min() < 0 or labels.max() >= (classes := logits.shape[axis]):
            return None
        counts = labels.bincount(minlength=classes).to(logits.dtype) + 1e-4
        are_shares &= bool(workload.loss_fn) and bool((logits.sum(axis) - 1).abs().max() < 1e-2)
        values = [counts / counts.sum() if are_shares else (counts / counts.sum()).log()]
    elif logits.numel() == first.target.numel() and len({each.shape[1:] for each in targets}) == 1:
        if not workload.loss_fn and not loss.isclose(
            functional.mse_loss(logits.view_as(first.target), first.target).to(loss)
        ):
            return None
        rows = torch.cat(targets).to(logits.dtype).reshape(-1, *logits.shape[1:])
        values = [mean := rows.mean(0), rows.median(0).values]
        values += [] if are_shares else [mean.logit(1e-6), mean.clamp(min=1e-6).log()]
    else:
        return None
    losses = {}
    for place, value in enumerate(values):
        with suppress(Exception):
            losses[place] = sum(map(Constant(workload, value, axis).loss, batches))
    finite = [place for place in losses if math.isfinite(losses[place])]
    return Constant(workload, values[min(finite, key=losses.__getitem__)], axis) if finite else None
