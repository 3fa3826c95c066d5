"""Whether simple methods find any link from the inputs to the targets."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from gradrace.torch.checks.data import (
    CLEAR,
    MOST_COLUMNS,
    MOST_COMPARED,
    features,
    fewer_columns,
    targets_of,
)
from gradrace.torch.checks.specimen import Specimen
from gradrace.torch.workload.tensors import has_labels

# The numbers of nearest rows whose mean target is a guess.
_NEIGHBOURS = 1, 8, 32


def association(guesses: Tensor, targets: Tensor) -> float:
    """Returns how far guesses follow the targets, in standard errors of a chance pairing."""
    ours, theirs = ((one - one.mean(0)).nan_to_num(0, 0, 0) for one in (guesses, targets))
    ours, theirs = (one / one.abs().max().clamp(min=1e-30) for one in (ours, theirs))
    # Both forms are equal. The one with the smaller product is taken.
    if ours.shape[1] < len(ours):
        variance = ((ours.T @ ours) * (theirs.T @ theirs)).sum()
    else:
        variance = (ours @ theirs.T).square().sum()
    return float((ours * theirs).sum() / (variance / max(len(ours) - 1, 1)).sqrt().clamp(min=1e-30))


def inputs_tell(specimen: Specimen) -> bool | None:
    """Returns whether nearest rows or a linear fit link the inputs to the held-out targets.

    Returns None if the rows cannot be laid out as a table.
    """
    if not (specimen.has_rows and specimen.sample.inputs):
        return None
    known = specimen.spread(specimen.training, MOST_COMPARED)
    held = specimen.spread(specimen.held, MOST_COMPARED) if specimen.held else []
    count, batches = sum(batch.rows for batch in known), [*known, *held]
    # Near rows may have opposite targets, as in parity. Among tokens that happens by chance.
    strength: Callable[[float], float] = abs
    if (y := targets_of(batches)) is None and has_labels(specimen.sample.target):
        y, strength = _table([[batch.target] for batch in batches]), float
    if y is None or (x := _table(list(map(features, batches)))) is None:
        return None
    y = y - y[:count].mean(0)
    guesses = _guesses(x, y[:count])
    linear, *by_neighbours = (association(guess[:count], y[:count]) for guess in guesses)
    # Among the training rows each pair counts twice.
    within = max(linear, *map(strength, by_neighbours)) / math.sqrt(2)
    if not held:
        return within > CLEAR
    beyond = max(strength(association(one[count:], y[count:])) for one in guesses)
    # A weak link may not show on a few held-out rows.
    is_too_few = within * math.sqrt(2 * (len(y) - count) / count) < 2 * CLEAR
    return beyond > CLEAR or (within > CLEAR and is_too_few)


def _guesses(x: Tensor, known: Tensor) -> list[Tensor]:
    """Returns a ridge regression's guess for each row, and then those of its nearest rows.

    The first rows have the `known` targets. Each of those is guessed without itself.
    """
    count = len(known)
    x = (x - x.mean(0)) / x.std(0).clamp(min=1e-3 * float(x.std(0).quantile(0.5)) + 1e-30)
    x = x.clamp(-4, 4)
    distances = torch.cdist(x, x[:count]).fill_diagonal_(math.inf, wrap=False)
    nearest = distances.topk(min(max(_NEIGHBOURS), count - 1), largest=False).indices
    gram = x[:count].T @ x[:count] + 0.1 * count * torch.eye(x.shape[1], dtype=x.dtype)
    hat = x @ torch.linalg.solve(gram, x[:count].T)
    return [hat.fill_diagonal_(0) @ known, *(known[nearest[:, :k]].mean(1) for k in _NEIGHBOURS)]


def _table(batches: Sequence[Sequence[Tensor]]) -> Tensor | None:
    """Returns the tensors of all batches as one table of numbers, if their widths agree."""
    parts = [[_as_numbers(one.to_dense().cpu()) for one in batch] for batch in batches]
    if len({tuple(one.shape[1] for one in row) for row in parts}) > 1:
        return None
    return fewer_columns(torch.cat([torch.cat(row, 1) for row in parts]))


def _as_numbers(values: Tensor) -> Tensor:
    """Returns a row of numbers for each row. Tokens become indicators, with and without a place."""
    rows = values.reshape(len(values), -1)
    if not has_labels(values) or values.ndim > 2:
        return fewer_columns(rows.float().nan_to_num(0, 0, 0))
    width, tokens = MOST_COLUMNS // 2, rows.long().abs()
    placed = (tokens + 37 * torch.arange(rows.shape[1])) % width + width
    places = torch.cat([tokens % width, placed], 1)
    return torch.zeros(len(rows), 2 * width, dtype=torch.float32).scatter_(1, places, 1.0)
