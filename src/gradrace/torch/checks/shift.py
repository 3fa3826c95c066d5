"""Whether the held-out rows are on the scale of the training rows."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gradrace.facts import checks as facts
from gradrace.facts.fact import Fact
from gradrace.torch.checks.data import MOST_COMPARED, features
from gradrace.torch.checks.scale import by_channel
from gradrace.torch.checks.specimen import Specimen, Suspicion
from gradrace.torch.workload.batches import Batch

# A gap is a ratio of spreads, or a shift in training spreads. Augmentation stays below the first,
# and a trend in time below the second.
_CLEAR_GAP, _GROSS_GAP = 1.8, 10.0
_FEWEST_VALUES, _MOST_VALUES = 20, 1_000_000


class _Gap(NamedTuple):
    """How far held-out values lie from the training values."""

    # The gaps of the median column and of the widest.
    usual: float
    widest: float
    moments: Fact


def held_out_differs(specimen: Specimen) -> Iterator[Suspicion]:
    """Finds held-out inputs or targets that were prepared in another way."""
    if not (specimen.held and specimen.has_rows):
        return
    training = specimen.spread(specimen.training, MOST_COMPARED)
    held = specimen.spread(specimen.held, MOST_COMPARED)
    target = _gap([batch.target for batch in training], [batch.target for batch in held])
    # Inputs and targets that move together are a drift in the data, and no slip in preparing it.
    drifts = bool(target and target.usual > _CLEAR_GAP**0.5)
    for ours, theirs in zip(_by_input(training), _by_input(held), strict=False):
        gap = _gap(ours, theirs)
        if gap and (gap.widest > _GROSS_GAP or (gap.usual > _CLEAR_GAP and not drifts)):
            yield Suspicion("held-out-differs", [facts.HeldOutInputsDiffer(), gap.moments])
            return
    if target and target.usual > _GROSS_GAP:
        yield Suspicion("held-out-differs", [facts.HeldOutTargetsDiffer(), target.moments])


def _by_input(batches: Sequence[Batch]) -> Iterator[Sequence[Tensor]]:
    """Yields the tensors of each input in turn, one for each batch."""
    return zip(*map(features, batches), strict=False)


def _gap(training: Sequence[Tensor], held: Sequence[Tensor]) -> _Gap | None:
    """Returns the gap between these tensors, or None unless they hold measured numbers."""
    parts = [*training, *held]
    if not all(isinstance(one, Tensor) and one.layout == torch.strided for one in parts):
        return None
    # Probabilities of classes in training cannot be compared with held-out labels.
    if len({one.ndim for one in parts}) > 1:
        return None
    if not (training[0].is_floating_point() and training[0].numel()):
        return None
    columns = [by_channel(one, training[0]) for one in parts]
    if len({one.shape[1] for one in columns}) > 1:
        columns = [one.reshape(-1, 1) for one in columns]
    ours, theirs = (_sampled(part) for part in (columns[: len(training)], columns[len(training) :]))
    if min(len(ours), len(theirs)) < _FEWEST_VALUES:
        return None
    # A column that mostly holds one value, as an indicator does, has no scale to compare.
    is_measured = _mostly_varies(ours) & _mostly_varies(theirs)
    if is_measured.float().mean() < 0.25 and _has_many_values(ours) and _has_many_values(theirs):
        ours, theirs = ours.reshape(-1, 1), theirs.reshape(-1, 1)
        is_measured = ours.new_ones(1, dtype=torch.bool)
    if not is_measured.any():
        return None
    gaps = _column_gaps(ours, theirs).where(is_measured, 0).nan_to_num(0)
    moments = _moments(ours, theirs, int(gaps.argmax()))
    return _Gap(float(gaps[is_measured].median()), float(gaps.max()), moments)


def _column_gaps(training: Tensor, held: Tensor) -> Tensor:
    """Returns the ratio of each column's spreads, or its shift in spreads if that is greater."""
    spread, other = ((one - one.mean(0)).abs().mean(0) for one in (training, held))
    by_means = (other / spread).log().abs()
    by_quartiles = (_quartile_range(held) / _quartile_range(training)).log().abs()
    # A few extreme values move a mean, and leave the quartiles. A change of units moves both.
    ratios = by_means.minimum(by_quartiles.nan_to_num(torch.inf)).exp()
    return ratios.maximum((_median(held) - _median(training)).abs() / training.std(0))


def _moments(training: Tensor, held: Tensor, column: int) -> Fact:
    moments = {
        "mean": float(held[:, column].mean()),
        "deviation": float(held[:, column].std()),
        "training_mean": float(training[:, column].mean()),
        "training_deviation": float(training[:, column].std()),
    }
    if training.shape[1] == 1:
        return facts.HeldOutMoments(**moments)
    return facts.HeldOutMomentsOfColumn(column=column, **moments)


def _has_many_values(values: Tensor) -> bool:
    return len(torch.unique(values)) > 2


def _sampled(parts: Sequence[Tensor]) -> Tensor:
    stride = sum(map(Tensor.numel, parts)) // _MOST_VALUES + 1
    return torch.cat([part[::stride].cpu().float() for part in parts]).nan_to_num(0, 0, 0)


def _median(columns: Tensor) -> Tensor:
    return columns.quantile(0.5, dim=0)


def _quartile_range(columns: Tensor) -> Tensor:
    return columns.quantile(0.75, dim=0) - columns.quantile(0.25, dim=0)


def _mostly_varies(columns: Tensor) -> Tensor:
    return (columns != _median(columns)).float().mean(0) > 0.6
