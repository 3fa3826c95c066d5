"""Facts about the rows: their order, and held-out rows that are also trained on."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from gradrace.facts import checks as facts
from gradrace.torch.checks.cures import Cure
from gradrace.torch.checks.specimen import Specimen, Suspicion
from gradrace.torch.workload.batches import Batch, joined_rows
from gradrace.torch.workload.tensors import has_labels

# The rows and the columns that a statistic is taken over, at most.
MOST_COMPARED, MOST_COLUMNS = 2000, 1024
# Chance does not explain a result of so many standard errors.
CLEAR = 3.0


def features(batch: Batch) -> list[Tensor]:
    """Returns a batch's inputs, without the target that a model with its own loss also takes."""
    inputs = batch.inputs
    return [one for one in inputs if one is not batch.target] or inputs


def leak(specimen: Specimen) -> Iterator[Suspicion]:
    """Finds held-out rows that are among the training rows."""
    if not (specimen.held and specimen.has_rows and specimen.sample.inputs):
        return
    known, held = Counter(_row_hashes(specimen.training)), _row_hashes(specimen.held)
    found = sum(row in known for row in held)
    # Rows of a few categories coincide by nature, about as often as training rows do.
    expected = len(held) * sum(count for count in known.values() if count > 1) / known.total()
    if _has_measurements(specimen.sample):
        expected = min(expected, 0.03 * len(held))
    if found > expected + CLEAR * math.sqrt(expected) + 0.01 * len(held) + 1:
        reason = facts.HeldOutRowsInTraining(
            found=found, held_out=len(held), training=known.total()
        )
        yield Suspicion("leak", [reason])


def _has_measurements(batch: Batch) -> bool:
    """Returns whether several columns vary so much that rows never coincide by chance."""
    varied = 0
    for tensor in filter(Tensor.is_floating_point, features(batch)):
        columns = tensor.reshape(len(tensor), -1)
        distinct = (columns.sort(0).values.diff(dim=0) != 0).sum(0)
        varied += int((distinct >= len(columns) / 2).sum())
    return varied >= 4 and batch.rows >= 16


def _row_hashes(batches: Sequence[Batch]) -> list[int]:
    hashes: list[int] = []
    for batch in batches:
        columns = (
            one.to_dense().reshape(len(one), -1).contiguous().cpu() for one in features(batch)
        )
        # Padding at the end does not count.
        rows = (
            [row.tobytes().rstrip(b"\0") for row in one.view(torch.uint8).numpy()]
            for one in columns
        )
        hashes += map(hash, zip(*rows, strict=False))
    return hashes


def targets_of(batches: Sequence[Batch]) -> Tensor | None:
    """Returns a row of numbers for each target, with classes as indicators. Tokens give None."""
    if not all(isinstance(batch.target, Tensor) and batch.target.ndim for batch in batches):
        return None
    if len({batch.target.shape[1:] for batch in batches}) > 1:
        return None
    rows = torch.cat([batch.target.reshape(len(batch.target), -1).cpu() for batch in batches])
    if not has_labels(rows):
        return fewer_columns(rows.float().nan_to_num(0, 0, 0))
    if rows.shape[1] > 1:
        return None
    classes = np.unique(rows[:, 0], return_inverse=True)[1] % MOST_COLUMNS
    return functional.one_hot(torch.from_numpy(classes)).float()


def fewer_columns(rows: Tensor) -> Tensor:
    """Returns evenly spaced columns, no more than `MOST_COLUMNS` of them."""
    return rows[:, :: math.ceil(rows.shape[1] / MOST_COLUMNS)]


def order(specimen: Specimen) -> Iterator[Suspicion]:
    """Finds a loader whose rows are sorted by their target."""
    batches = specimen.training
    if not specimen.has_rows or len(batches) < 4 or (rows := targets_of(batches)) is None:
        return
    centred, size = (rows - rows.mean(0)).numpy(), specimen.sample.rows
    # Single rows are compared with the next, and larger batches with their own mean.
    if size < 4:
        explained, by_chance = (centred[1:] * centred[:-1]).sum(), 0.0
    else:
        parts = np.split(centred, np.cumsum([batch.rows for batch in batches])[:-1])
        explained, by_chance = sum(len(p) * (p.mean(0) ** 2).sum() for p in parts), 1 / size
    share = min(float(explained / max((centred**2).sum(), 1e-30)), 1)
    if len(rows) < 30 or share < 0.5:
        return
    reason = facts.SortedRows(share=share, by_chance=by_chance)
    is_classes = has_labels(specimen.sample.target) or len(np.unique(rows)) <= 2
    cure = Cure(facts.Shuffle(), order=_shuffled)
    yield Suspicion("sorted-batches", [reason], cure, is_certain=is_classes and share > 0.7)


def _shuffled(batches: list[Batch]) -> list[Batch]:
    if not (whole := joined_rows(batches)):
        return batches
    return [whole.picked(part) for part in torch.randperm(whole.rows).tensor_split(len(batches))]
