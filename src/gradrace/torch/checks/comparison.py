"""Compares a model with the best constant output."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from gradrace.racing.noise import Difference
from gradrace.torch.checks.links import association
from gradrace.torch.workload.batches import Batch
from gradrace.torch.workload.constant import best_constant
from gradrace.torch.workload.labels import Labels
from gradrace.torch.workload.outputs import logits_of
from gradrace.torch.workload.randomness import seeded
from gradrace.torch.workload.tensors import are_shares
from gradrace.torch.workload.workload import Workload

# The classes, and the numbers of each row, that the link to the targets is measured on.
_LINKED_CLASSES, _LINKED_NUMBERS = 512, 4096
# The same for a regression's outputs.
_LINKED_VALUES = 256


class Comparison(NamedTuple):
    """A model beside the best constant output for some rows."""

    rows: int
    loss: float
    constant_loss: float
    gain: Difference
    # How far its outputs follow the targets, in standard errors.
    link: float
    # The sum of squares of class targets about their shares, which rare classes make small.
    class_variety: float | None

    @classmethod
    @torch.no_grad()
    def of(
        cls, workload: Workload, model: nn.Module, batches: Sequence[Batch]
    ) -> Comparison | None:
        """Returns the comparison on these batches, or None if they have no best constant."""
        outputs: list[Any] = []

        def noted(output: Any) -> Any:
            outputs.append(logits_of(output))
            return output

        batches = [batch for batch in batches if workload.weight(batch)]
        with seeded(workload.seed):
            if not (constant := best_constant(workload, model, batches)):
                return None
            scores = workload.scores(model, batches, noted)
        weights = np.array(list(map(workload.weight, batches)))
        levels = np.array(list(map(constant.loss, batches))) * weights / weights.sum()
        gain = Difference.of(levels.sum() - scores.loss, scores.parts[0], levels)
        rows = sum(batch.rows for batch in batches)
        guesses, targets = _paired_rows(workload, outputs, batches)
        has_classes = workload.labels or are_shares(targets)
        variety = float((targets - targets.mean(0)).square().sum()) if has_classes else None
        return cls(rows, scores.loss, levels.sum(), gain, association(guesses, targets), variety)

    @property
    def beats_constant(self) -> bool:
        """Whether the model's gain over the constant is clearly more than noise."""
        return self.gain.gain > 1.5 * self.gain.noise

    def link_expected_from(self, other: Comparison) -> float:
        """Returns the link that these rows should show, if they follow the other rows' rule.

        Rows with few of a class show less of it, as beside a sampler that balances the classes.
        """
        if self.class_variety is None or not other.class_variety:
            return other.link
        return other.link * math.sqrt(min(self.class_variety / other.class_variety, 1))


def _paired_rows(
    workload: Workload, outputs: Sequence[Tensor], batches: Sequence[Batch]
) -> tuple[Tensor, Tensor]:
    """Returns the outputs and the targets as two matrices, to measure their link on.

    A row's positions count together, since they are not independent of each other.
    """
    labels = workload.labels
    pairs = [
        _class_rows(labels, output, batch) if labels else _value_rows(output, batch.target)
        for output, batch in zip(outputs, batches, strict=True)
    ]
    width = max(part.shape[1] for pair in pairs for part in pair)

    def stacked(parts: Sequence[Tensor]) -> Tensor:
        padded = [functional.pad(part.float(), (0, width - part.shape[1])) for part in parts]
        return torch.cat(padded).cpu()

    guesses, targets = zip(*pairs, strict=True)
    return stacked(guesses), stacked(targets)


def _value_rows(output: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the first outputs and targets of each row."""
    guesses, targets = (
        one.reshape(len(target), -1)[:, :_LINKED_VALUES] for one in (output, target)
    )
    return guesses, targets


def _class_rows(labels: Labels, output: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
    """Returns the probabilities at each row's first positions, and their labels as indicators."""
    rows, classes = len(batch.target), min(labels.classes, _LINKED_CLASSES)
    positions = _LINKED_NUMBERS // classes
    wanted = labels.of_batch(batch).reshape(rows, -1)[:, :positions]
    scores = output.movedim(labels.axis, -1).reshape(rows, -1, labels.classes)
    shares = (labels.sign * scores[:, :positions, :classes].float()).softmax(-1)
    counts = ((wanted >= 0) & (wanted < classes))[..., None]
    right = functional.one_hot(wanted.clamp(0, classes - 1), classes)
    # Without their means, rows of the same length would seem linked by their padding alone.
    guesses, targets = (
        ((one - (one * counts).sum(0) / counts.sum(0).clamp(min=1)) * counts).flatten(1)
        for one in (shares, right)
    )
    return guesses, targets
