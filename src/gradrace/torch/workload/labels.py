"""Which outputs a loss holds against which labels. Its slopes show that, however it is written."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from gradrace.torch.workload.batches import Batch, class_axes, labelled

# The slope of the loss on a batch, by each of the model's outputs.
Slopes = Callable[[Batch], Tensor]

# The share of places at which the slopes must point to the label, for outputs to be class scores.
_AGREEMENT = 0.7
# The passes in search of padding, and how many of them may be spent on untried labels.
_MOST_PASSES, _FIRST_PASSES = 8, 4


@dataclass(frozen=True)
class Labels:
    """How a loss reads an output as scores for classes."""

    axis: int
    classes: int
    # 1 where each place predicts the label of the next, as in a language model.
    shift: int = 0
    # Labels that the loss passes over, although the output has a score for them.
    ignored: tuple[int, ...] = ()
    # Gives the places that count, where a mask or lengths decide that, and not the labels alone.
    unmasked: Callable[[Batch], Tensor] | None = None

    def wanted(self, target: Tensor) -> Tensor:
        """Returns the label for each place of the output, or -1 where there is none."""
        wanted = target.long().where(self.are_classes(target), -1)
        return functional.pad(wanted[:, 1:], (0, 1), value=-1) if self.shift else wanted

    def are_classes(self, target: Tensor) -> Tensor:
        labels = target.long()
        ignored = torch.isin(labels, labels.new_tensor(self.ignored))
        return (labels >= 0) & (labels < self.classes) & ~ignored

    def of_batch(self, batch: Batch) -> Tensor:
        """Returns the same as `wanted`, with -1 at masked places too."""
        wanted = self.wanted(batch.target)
        return wanted.where(self.unmasked(batch), -1) if self.unmasked else wanted

    def live(self, slopes: Tensor) -> Tensor:
        """Returns True at the places that the loss depends on.

        The mean over no labels has slopes of NaN, which count as none.
        """
        return slopes.nan_to_num().ne(0).any(self.axis)


def find_labels(logits: Tensor, sample: Batch, slopes_of: Slopes) -> Labels | None:
    """Returns how the loss reads the scores, or None if they only have the shape of scores."""
    slopes = slopes_of(sample)
    shares = {one: _agreement(one, slopes, sample.target) for one in _readings(logits, sample)}
    labels = max(shares, key=shares.__getitem__)
    if not shares[labels] > _AGREEMENT:
        return None
    live = labels.live(slopes)
    # A loss need not take labels of our own.
    with suppress(Exception):
        labels = replace(labels, ignored=_ignored(labels, sample, live, slopes_of))
        if (labels.wanted(sample.target)[~live] >= 0).any():
            labels = _with_mask(labels, sample, live, slopes_of)
    return labels


def guess_labels(logits: Tensor, sample: Batch, loss: Tensor, loss_fn: object) -> Labels:
    """Returns the reading whose cross-entropy is nearest to a loss that gives no slopes."""

    def distance(labels: Labels) -> float:
        scores, wanted = logits.movedim(labels.axis, 1).float(), labels.wanted(sample.target)
        return abs(float(functional.cross_entropy(scores, wanted, ignore_index=-1) - loss))

    padding = set(sample.target[~labelled(sample.target, loss_fn)].tolist())
    return min(
        (replace(one, ignored=(*padding,)) for one in _readings(logits, sample)), key=distance
    )


def _readings(logits: Tensor, sample: Batch) -> list[Labels]:
    """Returns each way in which the shapes allow the output to be read as class scores."""
    shifts = (0, 1) if sample.target.ndim == 2 else (0,)
    axes = class_axes(logits, sample.target)
    return [Labels(axis, logits.shape[axis], shift) for shift in shifts for axis in axes]


def _agreement(labels: Labels, slopes: Tensor, target: Tensor) -> float:
    """Returns the share of live places where the loss most wants the label's score to rise."""
    wanted = labels.wanted(target)
    agrees = slopes.argmin(labels.axis) == wanted
    if labels.classes > 2:
        # With smoothed labels, the score of a model that is too sure is to fall.
        agrees |= slopes.abs().argmax(labels.axis) == wanted
    return float(agrees[labels.live(slopes)].float().mean().nan_to_num())


def _ignored(labels: Labels, sample: Batch, live: Tensor, slopes_of: Slopes) -> tuple[int, ...]:
    """Returns the labels that the loss passes over.

    Each pass puts suspected labels in the target, and clears those that get a slope. The search
    ends when none of those that were tried gets one.
    """
    wanted, places = labels.wanted(sample.target), int(live.sum())
    dead = wanted[~live & (wanted >= 0)].tolist()
    # The first batch may hold no padding, which usually lies at either end of a vocabulary.
    ends = (label for at in range(labels.classes) for label in (at, labels.classes - 1 - at))
    suspects = list(dict.fromkeys([*dead, *ends]))[: _FIRST_PASSES * places]
    for _ in range(_MOST_PASSES):
        tried, target = suspects[:places], sample.target.long().clone()
        # Dead places get them too, or a loss of the hardest places could turn to those.
        for chosen in (live, ~live & (wanted >= 0)):
            turns = torch.arange(int(chosen.sum())) % len(tried)
            target[chosen.roll(labels.shift, -1)] = target.new_tensor(tried)[turns]
        trial = sample.swapped((sample.target, target.to(sample.target.dtype)))
        is_live = labels.live(slopes_of(trial))
        counted = set(labels.wanted(target)[is_live].tolist())
        if not counted:
            return tuple(tried)
        suspects = [label for label in suspects if label not in counted]
        if not suspects:
            break
    return ()


def _with_mask(labels: Labels, sample: Batch, live: Tensor, slopes_of: Slopes) -> Labels:
    """Returns the reading with the loss's mask, if it has one.

    A mask leaves out the same places whatever their labels are, unlike a loss that picks the
    hardest places.
    """

    def unmasked(batch: Batch, label: int) -> Tensor:
        target = batch.target.masked_fill(labels.are_classes(batch.target), label)
        return labels.live(slopes_of(batch.swapped((batch.target, target))))

    counted = labels.wanted(sample.target)[live]
    low, high = int(counted[counted >= 0].min()), int(counted.max())
    if not all(unmasked(sample, label).equal(live) for label in (low, high)):
        return labels
    return replace(labels, unmasked=lambda batch: unmasked(batch, low))
