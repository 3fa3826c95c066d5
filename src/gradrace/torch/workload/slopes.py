"""The gradient of a loss by a model's scores, which shows how the loss reads its labels."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from gradrace.torch.workload.batches import Batch
from gradrace.torch.workload.labels import readings
from gradrace.torch.workload.outputs import logits_of
from gradrace.torch.workload.randomness import seeded
from gradrace.torch.workload.tensors import at_least_float32


@dataclass(frozen=True)
class LossSlopes:
    """Takes the slopes for one model, with the same random numbers each time."""

    # Gives the loss and the output of a forward pass.
    run: Callable[[Callable[..., Any], Batch], tuple[Tensor, Any]]
    model: nn.Module
    seed: int
    # Whether the loss can be given scores in place of the model's output.
    takes_scores: bool
    # A batch whose scores are known, so that other labels for it need no pass through the model.
    sample: Batch
    sample_scores: Tensor

    def at_own_scores(self, batch: Batch) -> Tensor:
        """Returns the slopes at the scores that the model gives."""
        return self._at(batch, Tensor.clone)

    def at_even_scores(self, batch: Batch) -> Tensor:
        """Returns the slopes at nearly even scores, if the loss takes scores of ours.

        The model's may be so extreme that they have no slope.
        """

        def even(scores: Tensor) -> Tensor:
            return (1 + 1e-3 * torch.rand_like(scores)) / readings(scores, batch.target)[0].classes

        return self._at(batch, even)

    def _at(self, batch: Batch, change: Callable[[Tensor], Tensor]) -> Tensor:
        inputs = [*map(id, batch.inputs)]
        is_known = bool(inputs) and inputs == [*map(id, self.sample.inputs)]

        def stand_in(*args: Any, **kwargs: Any) -> Tensor:
            with torch.no_grad():
                scores = self.sample_scores if is_known else logits_of(self.model(*args, **kwargs))
                assert scores is not None
                changed = change(at_least_float32(scores))
            return changed.requires_grad_()

        with seeded(self.seed), torch.enable_grad():
            loss, output = self.run(stand_in if self.takes_scores else self.model, batch)
            scores = logits_of(output)
            assert scores is not None
            return torch.autograd.grad(loss, scores)[0]
