"""Short trainings: with and without a cure, and against the best constant."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from gradrace.facts import checks as facts
from gradrace.facts.fact import Fact
from gradrace.racing.noise import Difference
from gradrace.torch.checks.comparison import Comparison
from gradrace.torch.checks.cures import Cure
from gradrace.torch.checks.data import CLEAR
from gradrace.torch.checks.links import inputs_tell
from gradrace.torch.checks.specimen import Specimen, Suspicion, on_batch
from gradrace.torch.workload.randomness import seeded
from gradrace.torch.workload.tensors import trainable
from gradrace.torch.workload.workload import Scores

_NO_CURE = Cure()
# The rows that judge an experiment, in batches' worth and at most.
_JUDGING_BATCHES, _JUDGING_ROWS = 9, 1000
# Where only an experiment makes a finding, its cure must take away this share of the loss.
_NEEDED_GAIN = 0.25
# With fewer rows than this, a model that does no better than a constant proves nothing.
_FEWEST_JUDGED = 50


class Experiments:
    """Trains copies of a model for a few steps of Adam, and counts all the steps."""

    def __init__(self, specimen: Specimen, steps: int, rate: float) -> None:
        self._specimen, self._workload = specimen, specimen.workload
        self._steps, self._rate = steps, rate
        self.steps_taken = 0
        training, held = specimen.training, specimen.held
        # Batches come from all over the loader and in its order, so a sorted one shows as it is.
        if len(training) >= steps:
            places = np.linspace(0, len(training) - 1, steps).round().astype(int)
        else:
            places = np.arange(steps) % len(training)
        self._batches = [training[place] for place in places]
        unseen = [batch for place, batch in enumerate(training) if place not in places]
        rows = min(_JUDGING_BATCHES * specimen.sample.rows, _JUDGING_ROWS)
        self._unseen = specimen.spread(unseen, rows) if held and len(unseen) > 2 else []
        self._is_held_out = bool(held or unseen)
        self._judging = specimen.spread(held or unseen or training, rows)

    @cached_property
    def _uncured(self) -> nn.Module:
        return self._trained(_NO_CURE)

    def gain_from(self, cure: Cure, is_certain: bool) -> Fact | None:
        """Tries a cure, and returns what it gained if it helped.

        It must help by more if the fault is not certain without it.
        """
        uncured = self._uncured
        after = self._scores(self._trained(cure), cure)
        before = self._scores(uncured, cure if cure.mends_loss else _NO_CURE)
        if after.loss < cure.floor:
            return None
        margin = 0 if is_certain else _NEEDED_GAIN * abs(before.loss)
        return self._gain(before, after) if _has_helped(before, after, margin) else None

    def _gain(self, before: Scores, after: Scores) -> Fact:
        fields: dict[str, Any] = {"steps": self._steps, "loss": after.loss, "before": before.loss}
        is_held_out = self._is_held_out
        if after.accuracy is None or before.accuracy is None or after.accuracy <= before.accuracy:
            return facts.HeldOutGain(**fields) if is_held_out else facts.TrainingGain(**fields)
        gain = facts.HeldOutGainInAccuracy if is_held_out else facts.TrainingGainInAccuracy
        return gain(accuracy=after.accuracy, accuracy_before=before.accuracy, **fields)

    def _trained(self, cure: Cure) -> nn.Module:
        """Returns a model that was trained with this cure, ready to be scored."""
        model = self._specimen.model()
        optimizer = torch.optim.Adam(trainable(model), self._rate, foreach=True)
        with seeded(self._workload.seed):
            for step, batch in enumerate(cure.order(self._batches), 1):
                warm_up, cool_down = step / 3, 3 * (1 - (step - 1) / self._steps)
                optimizer.param_groups[0]["lr"] = self._rate * min(warm_up, 1, cool_down)
                with on_batch(batch):
                    with cure.mode():
                        loss = self._workload.run(model, cure.inputs(batch), then=cure.output)[0]
                    self.step(optimizer, model, loss)
        # After so few steps, BatchNorm's running statistics would still be those of the start.
        has_large_batches = min(batch.rows for batch in self._judging) > 3
        for module in model.eval().modules():
            module.training = isinstance(module, _BatchNorm) and has_large_batches
        return model

    def _scores(self, model: nn.Module, cure: Cure) -> Scores:
        with seeded(self._workload.seed), cure.mode():
            return self._workload.scores(model, map(cure.inputs, self._judging), cure.output)

    def no_signal(self) -> Iterator[Suspicion]:
        """Finds a model that learns nothing about held-out rows.

        A hard task shows no gain in so few steps either, so the rows themselves are asked too.
        """
        specimen = self._specimen
        rows = sum(batch.rows for batch in specimen.held or specimen.training)
        if not self._is_held_out or rows < _FEWEST_JUDGED:
            return
        held = Comparison.of(self._workload, self._uncured, self._judging)
        if not held:
            return
        no_better = facts.NoBetterThanConstant(
            steps=self._steps, rows=held.rows, loss=held.loss, constant=held.constant_loss
        )
        if disagreement := self._loaders_disagree(held):
            yield Suspicion("no-signal", [no_better, disagreement])
            return
        # Even an untrained model's outputs follow the targets, if the inputs do.
        is_linked = held.beats_constant or abs(held.link) > CLEAR
        if not is_linked and inputs_tell(specimen) is False:
            yield Suspicion("no-signal", [no_better, facts.NoLinkInRows()])

    def _loaders_disagree(self, held: Comparison) -> Fact | None:
        """Finds a model that does badly on held-out rows, and well on unseen training rows."""
        if not (held.gain.gain < -held.gain.noise and self._unseen):
            return None
        unseen = Comparison.of(self._workload, self._uncured, self._unseen)
        if not (unseen and unseen.beats_constant):
            return None
        expected = held.link_expected_from(unseen)
        if not (expected > CLEAR and held.link < expected / 2):
            return None
        return facts.LoadersDisagree(loss=unseen.loss, constant=unseen.constant_loss)

    def step(self, optimizer: torch.optim.Optimizer, model: nn.Module, loss: Tensor) -> None:
        """Takes one step on this loss, and counts it."""
        optimizer.zero_grad()
        if loss.requires_grad:
            self._workload.backward(loss, model)
        for param in trainable(model):
            param.grad = None if param.grad is None else param.grad.to_dense()
        optimizer.step()
        self.steps_taken += 1


def _has_helped(before: Scores, after: Scores, margin: float) -> bool:
    """Returns whether the loss fell by more than the margin, and by more than noise."""
    if math.isfinite(after.loss) and not math.isfinite(before.loss):
        return True
    gain = Difference.of(before.loss - after.loss, after.parts[0], before.parts[0])
    # Where the loss is wild, its parts are too, and so the gain's size must speak.
    return gain.gain > margin and (gain.is_real or after.loss < before.loss / 2)
