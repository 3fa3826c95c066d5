"""Facts about the rows: their order, their scale, leaks, and whether inputs tell of targets."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from gradrace.base.wording import joined, number
from gradrace.torch.checks.cures import Cure
from gradrace.torch.checks.subject import Subject, Suspicion
from gradrace.torch.workload.batches import Batch, has_labels, joined_rows

# Numbers of a size outside these are worth an experiment.
_SMALL, _LARGE = 0.01, 15.0
MOST_COMPARED, _MOST_COLUMNS = 2000, 1024
# In standard errors: what chance does not explain.
CLEAR = 3.0


def features(batch: Batch) -> list[Tensor]:
    """Its inputs, without the target that a model with its own loss also takes."""
    inputs = batch.inputs
    return [one for one in inputs if one is not batch.target] or inputs


def leak(subject: Subject) -> Iterator[Suspicion]:
    """Rows of a few categories coincide by nature, about as often as training rows do."""
    if not (subject.held and subject.has_rows and subject.sample.inputs):
        return
    known, held = Counter(_row_hashes(subject.training)), _row_hashes(subject.held)
    found = sum(row in known for row in held)
    expected = len(held) * sum(count for count in known.values() if count > 1) / known.total()
    floats = [
        one.flatten(1) if one.ndim > 1 else one[:, None]
        for one in features(subject.sample)
        if one.is_floating_point()
    ]
    distinct = sum(
        int(((one.sort(0).values.diff(dim=0) != 0).sum(0) >= 0.5 * len(one)).sum())
        for one in floats
    )
    # Many measured numbers never coincide by chance.
    expected = (
        min(expected, 0.03 * len(held)) if distinct >= 4 and subject.sample.rows >= 16 else expected
    )
    if found > expected + CLEAR * math.sqrt(expected) + 0.01 * len(held) + 1:
        yield Suspicion(
            "leak",
            f"The inputs of {found:,} of {len(held):,} held-out rows are also among "
            f"{known.total():,} training rows, so the held-out scores flatter the model.",
        )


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
    """A row of numbers for each row, with classes as indicators. None for tokens."""
    if not all(isinstance(batch.target, Tensor) and batch.target.ndim for batch in batches):
        return None
    if len({batch.target.shape[1:] for batch in batches}) > 1:
        return None
    rows = torch.cat([batch.target.reshape(len(batch.target), -1).cpu() for batch in batches])
    if not has_labels(rows):
        return _thinned(rows.float().nan_to_num(0, 0, 0))
    if rows.shape[1] > 1:
        return None
    classes = np.unique(rows[:, 0], return_inverse=True)[1] % _MOST_COLUMNS
    return functional.one_hot(torch.from_numpy(classes)).float()


def _thinned(rows: Tensor) -> Tensor:
    return rows[:, :: -(-rows.shape[1] // _MOST_COLUMNS)]


def order(subject: Subject) -> Iterator[Suspicion]:
    batches = subject.training
    if not subject.has_rows or len(batches) < 4 or (rows := targets_of(batches)) is None:
        return
    centred, size = (rows - rows.mean(0)).numpy(), subject.sample.rows
    # Single rows are compared with the next, and larger batches with their own mean.
    if size < 4:
        explained, by_chance = (centred[1:] * centred[:-1]).sum(), 0.0
    else:
        parts = np.split(centred, np.cumsum([batch.rows for batch in batches])[:-1])
        explained, by_chance = sum(len(p) * (p.mean(0) ** 2).sum() for p in parts), 1 / size
    share = min(float(explained / max((centred**2).sum(), 1e-30)), 1)
    if len(rows) < 30 or share < 0.5:
        return
    said = (
        f"A row's place in the loader explains {share:.0%} of the variation in its target, "
        f"where shuffled rows would give {by_chance:.0%}."
    )
    is_classes = has_labels(subject.sample.target) or len(np.unique(rows)) <= 2
    cure = Cure("Shuffle the training rows", order=_shuffled)
    yield Suspicion("sorted-batches", said, cure, is_fact=is_classes and share > 0.7)


def _shuffled(batches: list[Batch]) -> list[Batch]:
    if not (whole := joined_rows(batches)):
        return batches
    return [whole.picked(part) for part in torch.randperm(whole.rows).tensor_split(len(batches))]


def scale(subject: Subject) -> Iterator[Suspicion]:
    if not subject.has_rows:
        return
    batches, sample = subject.spread(subject.training, MOST_COMPARED), subject.sample
    leaves = [tree_leaves((batch.args, batch.kwargs)) for batch in batches]
    names = ["the input"] * len(tree_leaves(sample.args))
    names += [f"the input {key}" for key, one in sample.kwargs.items() for _ in tree_leaves(one)]
    said, fixes, has_loss = [], {}, subject.workload.loss_fn is not None
    for place, leaf in enumerate(tree_leaves((sample.args, sample.kwargs))):
        is_feature = isinstance(leaf, Tensor) and (has_loss or leaf is not sample.target)
        if is_feature and (odd := _odd_scale([each[place] for each in leaves])):
            fixes[place] = odd
            said.append(f"{names[place]} {odd.words}")
    output = subject.first_pass.output
    is_plain = has_loss and all(isinstance(one, Tensor) for one in (output, sample.target))
    is_regression = is_plain and output.numel() == sample.target.numel()
    if target := _odd_scale([batch.target for batch in batches]) if is_regression else None:
        said.append(f"the target {target.words}")

    def standardised(batch: Batch) -> Batch:
        values, tree = tree_flatten((batch.args, batch.kwargs))
        for place, (_, centre, size) in fixes.items():
            values[place] = ((values[place] - centre) / size).to(values[place].dtype)
        args, kwargs = tree_unflatten(values, tree)
        return Batch(args, kwargs, batch.target)

    def in_units(output: Any) -> Any:
        """To scale the output up is the same, and keeps the loss in the user's units."""
        if not target:
            return output
        shaped = output.reshape(-1, *sample.target.shape[1:])
        return (shaped * target.size + target.centre).reshape(output.shape)

    if text := joined(said):
        parts = {"the inputs": fixes, "the target": target}
        words = f"Standardise {joined([name for name, is_odd in parts.items() if is_odd])}"
        cure = Cure(words, inputs=standardised, output=in_units)
        yield Suspicion("unscaled", f"{text[0].upper()}{text[1:]}.", cure, is_fact=False)


class _Scale(NamedTuple):
    words: str
    # These standardise it, by column or by channel.
    centre: Tensor
    size: Tensor


def _channel_axis(values: Tensor) -> int | None:
    """That of a table's columns, an image's channels or a sequence's features."""
    if values.ndim == 1:
        return None
    is_last = values.ndim > 2 and values.shape[-1] < values.shape[1]
    return values.ndim - 1 if is_last and (values.ndim == 3 or values.shape[-1] <= 4) else 1


def by_channel(values: Tensor, like: Tensor) -> Tensor:
    """As a table with one column for each of the channels that `like` has."""
    if (axis := _channel_axis(like)) is None:
        return values.reshape(-1, 1)
    return values.movedim(axis, -1).flatten(0, -2)


def _odd_scale(parts: Sequence[Tensor]) -> _Scale | None:
    if not parts[0].is_floating_point() or parts[0].layout != torch.strided or not parts[0].numel():
        return None
    if len({part.shape[1:] for part in parts}) > 1:
        parts = parts[:1]
    values = torch.cat(list(parts)).float()
    axes = [axis for axis in range(values.ndim) if axis != _channel_axis(values)]
    centre, spread = values.mean(axes, keepdim=True), values.std(axes, correction=0, keepdim=True)
    sizes = (centre.square() + spread.square()).sqrt().flatten()
    if not sizes.isfinite().all() or _SMALL <= sizes.max() <= _LARGE or not sizes.any():
        return None
    place = int(sizes.argmax())
    mean, deviation = (number(float(each.flatten()[place]), 3) for each in (centre, spread))
    where = f", in column {place}," if values.ndim == 2 and len(sizes) > 1 else ""
    # A column that is nearly always the same must not tower.
    size = torch.maximum(spread, (values - centre).abs().amax(axes, keepdim=True) / 8)
    words = f"has{where} a mean of {mean} and a standard deviation of {deviation}"
    return _Scale(words, centre, size.where(size > 0, 1))


def association(guesses: Tensor, targets: Tensor) -> float:
    """How far guesses follow the targets, in standard errors of a chance pairing."""
    ours, theirs = ((one - one.mean(0)).nan_to_num(0, 0, 0) for one in (guesses, targets))
    ours, theirs = (one / one.abs().max().clamp(min=1e-30) for one in (ours, theirs))
    if ours.shape[1] < len(ours):
        variance = ((ours.T @ ours) * (theirs.T @ theirs)).sum()
    else:
        variance = ((ours @ ours.T) * (theirs @ theirs.T)).sum()
    return float((ours * theirs).sum() / (variance / max(len(ours) - 1, 1)).sqrt().clamp(min=1e-30))


def inputs_tell(subject: Subject) -> bool | None:
    """Whether nearest rows or a linear fit find a link from the inputs to the held-out targets.

    None where the rows cannot be laid out as a table.
    """
    if not (subject.has_rows and subject.sample.inputs):
        return None
    known = subject.spread(subject.training, MOST_COMPARED)
    held = subject.spread(subject.held, MOST_COMPARED) if subject.held else []
    count, batches = sum(batch.rows for batch in known), [*known, *held]
    # Near rows may have opposite targets, as in parity. Among tokens that happens by chance.
    strength: Callable[[float], float] = abs
    if (y := targets_of(batches)) is None and has_labels(subject.sample.target):
        y, strength = _table([[batch.target] for batch in batches]), float
    if y is None or (x := _table(list(map(features, batches)))) is None:
        return None
    x = (x - x.mean(0)) / x.std(0).clamp(min=1e-3 * float(x.std(0).quantile(0.5)) + 1e-30)
    x, y = x.clamp(-4, 4), y - y[:count].mean(0)
    distances = torch.cdist(x, x[:count]).fill_diagonal_(math.inf, wrap=False)
    nearest = distances.topk(min(32, count - 1), largest=False).indices
    gram = x[:count].T @ x[:count] + 0.1 * count * torch.eye(x.shape[1], dtype=x.dtype)
    hat = x @ torch.linalg.solve(gram, x[:count].T)
    # Each training row is guessed without itself.
    guesses = [hat.fill_diagonal_(0) @ y[:count], *(y[nearest[:, :k]].mean(1) for k in (1, 8, 32))]
    # There each pair of rows counts twice.
    within = max(strength(association(one[:count], y[:count])) for one in guesses[1:]) / math.sqrt(
        2
    )
    within = max(within, association(guesses[0][:count], y[:count]) / math.sqrt(2))
    if not held:
        return within > CLEAR
    beyond = max(strength(association(one[count:], y[count:])) for one in guesses)
    # A weak link may not show on a few held-out rows.
    is_too_few = within * math.sqrt(2 * (len(y) - count) / count) < 2 * CLEAR
    return beyond > CLEAR or (within > CLEAR and is_too_few)


def _table(batches: Sequence[Sequence[Tensor]]) -> Tensor | None:
    parts = [[_as_numbers(one.to_dense().cpu()) for one in batch] for batch in batches]
    if len({tuple(one.shape[1] for one in row) for row in parts}) > 1:
        return None
    return _thinned(torch.cat([torch.cat(row, 1) for row in parts]))


def _as_numbers(values: Tensor) -> Tensor:
    """Tokens are counted, both wherever they stand and in their places."""
    rows = values.reshape(len(values), -1)
    if not has_labels(values) or values.ndim > 2:
        return _thinned(rows.float().nan_to_num(0, 0, 0))
    width, tokens = _MOST_COLUMNS // 2, rows.long().abs()
    placed = (tokens + 37 * torch.arange(rows.shape[1])) % width + width
    places = torch.cat([tokens % width, placed], 1)
    return torch.zeros(len(rows), 2 * width, dtype=torch.float32).scatter_(1, places, 1.0)
