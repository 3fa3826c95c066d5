"""Which outputs a loss holds against which labels. Its slopes show that, however it is written.

A term that ignores the labels, such as a z-loss, gives every place a slope. So what tells is a
label's pull: how the slopes at its place differ from those with another label there.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from gradrace.torch.workload.batches import Batch
from gradrace.torch.workload.outputs import class_axes, labelled
from gradrace.torch.workload.tensors import at_least_float32

# The slope of the loss on a batch, by each of the model's outputs.
Slopes = Callable[[Batch], Tensor]

# The share of places at which the slopes must point to the label, for outputs to be class scores.
_AGREEMENT = 0.7
# The share of places at which a sign is more than chance.
_BEYOND_CHANCE = 0.25
# A slope singles out a class if it asks so many times as much of its score as of any other.
_STANDS_OUT = 10
# How near a loss must be to a cross-entropy, as a share of it, to be taken for one.
_SAME_LOSS = 1e-2
# The passes in search of padding, and how many of them may be spent on untried labels.
_MOST_PASSES, _FIRST_PASSES = 8, 4


@dataclass(frozen=True)
class Labels:
    """How a loss reads an output as scores for classes."""

    axis: int
    classes: int
    # 1 where each place predicts the label of the next, as in a language model.
    shift: int = 0
    # -1 where the lowest score wins, as with distances.
    sign: int = 1
    # Whether the target has the axis of the classes too, with a size of 1.
    keeps_axis: bool = False
    # Labels that the loss passes over, although the output has a score for them.
    ignored: tuple[int, ...] = ()
    # Gives the places that count, where a mask or lengths decide that, and not the labels alone.
    unmasked: Callable[[Batch], Tensor] | None = None

    def fits(self, scores: Tensor, target: Tensor) -> bool:
        """Returns whether these scores and this target have the shapes of this reading."""
        return self.axis in class_axes(scores, self.by_place(target))

    def by_place(self, target: Tensor) -> Tensor:
        """Returns a view of the target, without an axis for the classes."""
        has_axis = self.keeps_axis and target.ndim > self.axis
        return target.squeeze(self.axis) if has_axis else target

    def predicted(self, scores: Tensor) -> Tensor:
        """Returns the class that wins at each place."""
        return scores.argmax(self.axis) if self.sign > 0 else scores.argmin(self.axis)

    def wanted(self, target: Tensor) -> Tensor:
        """Returns the label for each place of the output, or -1 where there is none."""
        wanted = self.by_place(target.long().where(self.are_classes(target), -1))
        return functional.pad(wanted[:, 1:], (0, 1), value=-1) if self.shift else wanted

    def are_classes(self, target: Tensor) -> Tensor:
        labels = target.long()
        ignored = torch.isin(labels, labels.new_tensor(self.ignored))
        return (labels >= 0) & (labels < self.classes) & ~ignored

    def of_batch(self, batch: Batch) -> Tensor:
        """Returns the same as `wanted`, with -1 at masked places too."""
        wanted = self.wanted(batch.target)
        return wanted.where(self.unmasked(batch), -1) if self.unmasked else wanted

    def cross_entropy(self, scores: Tensor, batch: Batch) -> Tensor:
        """Returns the plain cross-entropy of these scores, over the labels that count."""
        signed = self.sign * at_least_float32(scores).movedim(self.axis, 1)
        return functional.cross_entropy(signed, self.of_batch(batch), ignore_index=-1)

    def live(self, slopes: Tensor) -> Tensor:
        """Returns True at the places that have a slope.

        The mean over no labels has slopes of NaN, which count as none.
        """
        return slopes.nan_to_num().ne(0).any(self.axis)


class _Probe(NamedTuple):
    """The slopes for a target, and by how much they exceed those for other labels."""

    target: Tensor
    other_target: Tensor
    slopes: Tensor
    pull: Tensor

    @classmethod
    def of(cls, labels: Labels, batch: Batch, slopes_of: Slopes) -> _Probe:
        target, slopes = batch.target, slopes_of(batch).nan_to_num()
        following = ((target.long() + 1) % labels.classes).to(target.dtype)
        other = following.where(labels.are_classes(target), target)
        # A loss need not take labels of our own.
        with suppress(Exception):
            pull = slopes - slopes_of(batch.swapped((target, other))).nan_to_num()
            return cls(target, other, slopes, pull)
        return cls.of_slopes(target, slopes)

    @classmethod
    def of_slopes(cls, target: Tensor, slopes: Tensor) -> _Probe:
        """Returns a probe that has no other labels, and takes the whole slope for the pull."""
        return cls(target, torch.full_like(target.long(), -1), slopes, slopes)

    def live(self, labels: Labels) -> Tensor:
        """Returns True at the places that have a label, and a slope that depends on it."""
        has_label = labels.wanted(self.target) >= 0
        return has_label & labels.live(self.slopes) & labels.live(self.pull)

    def agreement(self, labels: Labels) -> float:
        """Returns the share of live places where the pull is to the label, or from the other."""
        is_to_label = labels.predicted(-self.pull) == labels.wanted(self.target)
        is_from_other = labels.predicted(self.pull) == labels.wanted(self.other_target)
        return float((is_to_label | is_from_other)[self.live(labels)].float().mean().nan_to_num())

    def with_slope(self, labels: Labels) -> set[int]:
        """Returns the labels at the live places."""
        return set(labels.wanted(self.target)[self.live(labels)].tolist())

    def singled_out(self, labels: Labels) -> set[int]:
        """Returns the labels in the target whose own scores the loss singles out."""
        wanted, live = labels.wanted(self.target), self.live(labels)
        # A class of little weight shows only in the slopes, and a smoothed label in the pull.
        is_singled_out = _singles_out(labels, self.slopes, wanted)
        is_singled_out |= _singles_out(labels, self.pull, wanted)
        places = Counter(wanted[live].tolist())
        votes = Counter(wanted[live & is_singled_out].tolist())
        return {label for label in votes if votes[label] > _BEYOND_CHANCE * places[label]}


def find_labels(
    logits: Tensor, sample: Batch, slopes_of: Slopes, own_slopes_of: Slopes
) -> Labels | None:
    """Returns how the loss reads the scores, or None unless the winning class is sure.

    `slopes_of` may take its slopes at any scores, and `own_slopes_of` takes them at the model's.
    """
    candidates = readings(logits, sample.target)
    by_classes = {one.classes: one for one in candidates}
    probes = {classes: _Probe.of(one, sample, slopes_of) for classes, one in by_classes.items()}
    # A loss that spreads a label over its neighbours pulls hardest beside it.
    plain = {key: _Probe.of_slopes(one.target, one.slopes) for key, one in probes.items()}
    labels = _best_reading(candidates, probes) or _best_reading(candidates, plain)
    if not labels or _turns_round(labels, sample, own_slopes_of):
        return None
    probe = probes[labels.classes]
    # A loss need not take labels of our own.
    with suppress(Exception):
        labels = replace(labels, ignored=_ignored(labels, sample, probe, slopes_of))
        if (labels.wanted(sample.target)[~probe.live(labels)] >= 0).any():
            labels = _with_mask(labels, sample, probe.live(labels), slopes_of)
    return labels


def guess_labels(logits: Tensor, sample: Batch, loss: Tensor, loss_fn: object) -> Labels | None:
    """Returns the reading whose cross-entropy equals a loss that gives no slopes, if any does."""

    def distance(labels: Labels) -> float:
        return abs(float(labels.cross_entropy(logits, sample) - loss))

    padding = tuple(set(sample.target[~labelled(sample.target, loss_fn)].tolist()))
    candidates = [replace(one, ignored=padding) for one in readings(logits, sample.target)]
    nearest = min(candidates, key=distance)
    return nearest if distance(nearest) <= _SAME_LOSS * float(loss) else None


def readings(logits: Tensor, target: Tensor) -> list[Labels]:
    """Returns each way in which the shapes allow the output to be read as class scores."""
    keeps_axis = target.ndim == logits.ndim > 1
    if keeps_axis:
        ends = dict.fromkeys((1, target.ndim - 1))
        axes = [axis for axis in ends if axis in class_axes(logits, target.squeeze(axis))]
    else:
        axes = class_axes(logits, target)
    shifts = (0, 1) if logits.ndim == 3 else (0,)
    return [
        Labels(axis, logits.shape[axis], shift, sign, keeps_axis)
        for sign in (1, -1)
        for shift in shifts
        for axis in axes
    ]


def _best_reading(candidates: list[Labels], probes: dict[int, _Probe]) -> Labels | None:
    """Returns the reading that the probes bear out, if any. There is a probe by class count."""
    shares = {one: probes[one.classes].agreement(one) for one in candidates}
    best = max(shares, key=shares.__getitem__)
    return best if shares[best] > _AGREEMENT else None


def _turns_round(labels: Labels, sample: Batch, own_slopes_of: Slopes) -> bool:
    """Returns whether some of the model's own scores count the other way, as under a square."""
    with suppress(Exception):
        opposite = replace(labels, sign=-labels.sign)
        slopes = own_slopes_of(sample).nan_to_num()
        # Under smoothed labels a sure model's slopes turn round too, but not their pull.
        if _Probe.of_slopes(sample.target, slopes).agreement(opposite) > _BEYOND_CHANCE:
            return _Probe.of(labels, sample, own_slopes_of).agreement(opposite) > _BEYOND_CHANCE
    return False


def _singles_out(labels: Labels, slopes: Tensor, wanted: Tensor) -> Tensor:
    """Returns True where the slopes ask the label's score to improve far more than any other."""
    asked, place = -labels.sign * slopes, wanted.clamp(min=0).unsqueeze(labels.axis)
    of_label = asked.gather(labels.axis, place).squeeze(labels.axis)
    of_others = asked.scatter(labels.axis, place, 0).amax(labels.axis)
    return of_label > _STANDS_OUT * of_others


def _ignored(labels: Labels, sample: Batch, probe: _Probe, slopes_of: Slopes) -> tuple[int, ...]:
    """Returns the labels that the loss passes over."""
    wanted, live = labels.wanted(sample.target), probe.live(labels)
    places = int(live.sum())
    # The first batch may hold no padding, which usually lies at either end of a vocabulary.
    ends = (label for at in range(labels.classes) for label in (at, labels.classes - 1 - at))
    likeliest = dict.fromkeys([*wanted[wanted >= 0].tolist(), *ends])

    def filled_with(tried: list[int]) -> Batch:
        target = sample.target.long().clone()
        # Dead places get them too, or a loss of the hardest places could turn to those.
        for chosen in (live, ~live & (wanted >= 0)):
            turns = torch.arange(int(chosen.sum())) % len(tried)
            labels.by_place(target)[chosen.roll(labels.shift, -1)] = target.new_tensor(tried)[turns]
        return sample.swapped((sample.target, target.to(sample.target.dtype)))

    def never_counted(counted_in: Callable[[_Probe, Labels], set[int]]) -> list[int]:
        """Tries suspected labels and clears those that count, until none of those tried does."""
        counted = counted_in(probe, labels)
        suspects = [label for label in likeliest if label not in counted][: _FIRST_PASSES * places]
        for _ in range(_MOST_PASSES):
            if not (tried := suspects[:places]):
                break
            counted = counted_in(_Probe.of(labels, filled_with(tried), slopes_of), labels)
            if not counted:
                return tried
            suspects = [label for label in suspects if label not in counted]
        return []

    ignored = never_counted(_Probe.singled_out)
    # Ignored labels all give the same slopes, unlike those that a loss spreads over neighbours.
    if len(ignored) > 1:
        one, other = (slopes_of(filled_with(each)) for each in (ignored, ignored[1:] + ignored[:1]))
        if labels.live(one - other).any():
            ignored = never_counted(_Probe.with_slope)
    return tuple(ignored)


def _with_mask(labels: Labels, sample: Batch, live: Tensor, slopes_of: Slopes) -> Labels:
    """Returns the reading with the loss's mask, if it has one.

    A mask leaves out the same places whatever their labels are, unlike a loss that picks the
    hardest places.
    """

    def slopes(batch: Batch, label: int) -> Tensor:
        target = batch.target.masked_fill(labels.are_classes(batch.target), label)
        return slopes_of(batch.swapped((batch.target, target)))

    def is_mask(places: Tensor) -> bool:
        return (places & (wanted >= 0)).equal(live)

    wanted = labels.wanted(sample.target)
    likeliest = dict.fromkeys([*wanted[live].tolist(), *range(labels.classes)])
    first, second, *_ = (label for label in likeliest if label not in labels.ignored)
    one, other = slopes(sample, first), slopes(sample, second)
    if is_mask(labels.live(one)) and is_mask(labels.live(other)):
        return replace(labels, unmasked=lambda batch: labels.live(slopes(batch, first)))
    if not is_mask(labels.live(one - other)):
        return labels
    # Masked places have a slope too, so it takes two passes to tell them.
    return replace(
        labels, unmasked=lambda batch: labels.live(slopes(batch, first) - slopes(batch, second))
    )
