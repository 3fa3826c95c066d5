"""Whether the held-out rows are on the scale of the training rows."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gradrace.base.wording import number
from gradrace.torch.checks.data import MOST_COMPARED, by_channel, features
from gradrace.torch.checks.subject import Subject, Suspicion

# A gap is a ratio of spreads, or a shift in training spreads. Augmentation stays below the first,
# and a trend in time below the second.
_CLEAR_GAP, _GROSS_GAP = 1.8, 10.0
_FEWEST_VALUES, _MOST_VALUES = 20, 1_000_000


class _Gap(NamedTuple):
    # That of the median column, and of the widest.
    usual: float
    widest: float
    words: str


def held_out_differs(subject: Subject) -> Iterator[Suspicion]:
    if not (subject.held and subject.has_rows):
        return
    training, held = (
        subject.spread(batches, MOST_COMPARED) for batches in (subject.training, subject.held)
    )
    places = range(min(len(features(batch)) for batch in (*training, *held)))
    inputs = [
        gap
        for place in places
        if (gap := _gap(*([features(one)[place] for one in part] for part in (training, held))))
    ]
    target = _gap(*([one.target for one in part] for part in (training, held)))
    # Inputs and targets that move together are a drift in the data, and no slip in preparing it.
    drifts = bool(target and target.usual > _CLEAR_GAP**0.5)
    for gap in inputs:
        if gap.widest > _GROSS_GAP or (gap.usual > _CLEAR_GAP and not drifts):
            yield _finding("inputs", gap)
            return
    if target and target.usual > _GROSS_GAP:
        yield _finding("targets", target)


def _finding(part: str, gap: _Gap) -> Suspicion:
    return Suspicion(
        "held-out-differs",
        f"The held-out {part} are on another scale than the training {part}, so held-out scores "
        f"do not measure the model. {gap.words}",
    )


def _gap(training: Sequence[Tensor], held: Sequence[Tensor]) -> _Gap | None:
    """None unless these are measured numbers."""
    parts = [*training, *held]
    if not all(isinstance(one, Tensor) and one.layout == torch.strided for one in parts):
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
    if (
        is_measured.float().mean() < 0.25
        and min(len(torch.unique(one)) for one in (ours, theirs)) > 2
    ):
        ours, theirs = ours.reshape(-1, 1), theirs.reshape(-1, 1)
        is_measured = ours.new_ones(1, dtype=torch.bool)
    if not is_measured.any():
        return None
    spread, other = ((one - one.mean(0)).abs().mean(0) for one in (ours, theirs))
    # A few extreme values move a mean, and leave the quartiles. A change of units moves both.
    ratios = (other / spread).log().abs()
    quartiles = [_quartile_range(one) for one in (ours, theirs)]
    ratios = ratios.minimum((quartiles[1] / quartiles[0]).log().abs().nan_to_num(torch.inf))
    shifts = (_median(theirs) - _median(ours)).abs() / ours.std(0)
    gaps = ratios.exp().maximum(shifts).where(is_measured, 0).nan_to_num(0)
    column = int(gaps.argmax())
    here, there = (_moments(one[:, column]) for one in (theirs, ours))
    words = (
        f"In column or channel {column} they have {here}, against {there} in training."
        if len(gaps) > 1
        else f"They have {here}, against {there} in training."
    )
    return _Gap(float(gaps[is_measured].median()), float(gaps.max()), words)


def _moments(values: Tensor) -> str:
    mean, deviation = (number(float(one), 3) for one in (values.mean(), values.std()))
    return f"a mean of {mean} and a standard deviation of {deviation}"


def _sampled(parts: Sequence[Tensor]) -> Tensor:
    stride = sum(map(Tensor.numel, parts)) // _MOST_VALUES + 1
    return torch.cat([part[::stride].cpu().float() for part in parts]).nan_to_num(0, 0, 0)


def _median(columns: Tensor) -> Tensor:
    return columns.quantile(0.5, dim=0)


def _quartile_range(columns: Tensor) -> Tensor:
    return columns.quantile(0.75, dim=0) - columns.quantile(0.25, dim=0)


def _mostly_varies(columns: Tensor) -> Tensor:
    return (columns != _median(columns)).float().mean(0) > 0.6
