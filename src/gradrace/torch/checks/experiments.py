"""Short trainings: with and without a cure, on two rows, and against the best constant."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm

from gradrace.base.wording import counted, number
from gradrace.racing.ranking import Difference
from gradrace.torch.checks import data
from gradrace.torch.checks.subject import Cure, Subject, Suspicion, on_batch
from gradrace.torch.checks.watching import ignores_inputs
from gradrace.torch.workload.batches import (
    Batch,
    class_axis,
    has_labels,
    joined_rows,
    labelled,
    logits_of,
)
from gradrace.torch.workload.constant import best_constant
from gradrace.torch.workload.randomness import seeded
from gradrace.torch.workload.workload import Scores, Workload

_PLAIN = Cure("")
# The rows that judge an experiment, in batches' worth and at most.
_JUDGING_BATCHES, _JUDGING_ROWS = 9, 1000
# Where only an experiment makes a finding, its cure must take away this share of the loss.
_TELLING = 0.25
_FITTING_STEPS, _FITTING_RATES = 22, (2e-3, 0.1)
_FEWEST_JUDGED = 50


class Experiments:
    def __init__(self, subject: Subject, steps: int, rate: float) -> None:
        """Each training has so many `steps`, of Adam at that `rate`."""
        self._subject, self._workload, self._steps, self._rate = (
            subject,
            subject.workload,
            steps,
            rate,
        )
        self.steps_taken = 0
        rows = min(_JUDGING_BATCHES * subject.sample.rows, _JUDGING_ROWS)
        # From all over the loader and in its order, so that a sorted one shows as it is.
        places = np.linspace(0, len(subject.training) - 1, steps).round().astype(int)
        places = (
            places if len(subject.training) >= steps else np.arange(steps) % len(subject.training)
        )
        self._batches = [subject.training[place] for place in places]
        unseen = [one for at, one in enumerate(subject.training) if at not in places]
        self._unseen = subject.spread(unseen, rows) if subject.held and unseen[2:] else []
        self._is_held_out = bool(subject.held or unseen)
        self._judging = subject.spread(subject.held or unseen or subject.training, rows)

    @cached_property
    def _uncured(self) -> nn.Module:
        return self._trained(_PLAIN)

    def gain_from(self, suspicion: Suspicion) -> str | None:
        """The cure and what it gained, if it helped."""
        assert suspicion.cure
        cure, before = suspicion.cure, self._uncured
        try:
            after = self._scores(self._trained(cure), cure)
            was = self._scores(before, cure if cure.mends_loss else _PLAIN)
        except Exception:
            # The model is not made for this change.
            return None
        is_broken = math.isfinite(after.loss) and not math.isfinite(was.loss)
        margin = 0 if suspicion.is_fact else _TELLING * abs(was.loss)
        if not is_broken:
            gain = Difference.of(was.loss - after.loss, after.parts[0], was.parts[0])
            # Where the loss is wild, its parts are too, and so the gain's size must speak.
            if not (gain.gain > margin and (gain.is_real or after.loss < was.loss / 2)):
                return None
        rows = "held-out" if self._is_held_out else "training"
        said = f"the {rows} loss was {number(after.loss, 3)} in place of {number(was.loss, 3)}"
        if (
            after.accuracy is not None
            and was.accuracy is not None
            and after.accuracy > was.accuracy
        ):
            said += f", and the accuracy {after.accuracy:.2f} in place of {was.accuracy:.2f}"
        return f"{cure.words}. That was tried: after {self._steps} steps, {said}."

    def _trained(self, cure: Cure) -> nn.Module:
        model = self._subject.model()
        optimizer = torch.optim.Adam(_trainable(model), self._rate, foreach=True)
        with seeded(self._workload.seed):
            for step, batch in enumerate(cure.order(self._batches), 1):
                optimizer.param_groups[0]["lr"] = self._rate * min(
                    step / 3, 1, 3 * (1 - (step - 1) / self._steps)
                )
                with on_batch(batch):
                    self._step(optimizer, model, self._run(model, cure, batch)[0])
        model.eval()
        # After so few steps, BatchNorm's running statistics would still be those of the start.
        for module in model.modules():
            module.training = (
                isinstance(module, _BatchNorm) and min(one.rows for one in self._judging) > 3
            )
        return model

    def _run(self, model: nn.Module, cure: Cure, batch: Batch) -> tuple[Tensor, Any]:
        with cure.mode():
            return self._workload.run(_ending(model, cure), cure.inputs(batch))

    def _scores(self, model: nn.Module, cure: Cure) -> Scores:
        with seeded(self._workload.seed), cure.mode():
            return self._workload.scores(_ending(model, cure), map(cure.inputs, self._judging))

    def signal(self) -> Iterator[Suspicion]:
        """A hard task shows no gain in so few steps either, so the rows are asked too."""
        subject, workload = self._subject, self._workload
        if (
            not self._is_held_out
            or sum(one.rows for one in subject.held or subject.training) < _FEWEST_JUDGED
        ):
            return
        if not (held := Comparison.of(workload, self._uncured, self._judging)):
            return
        said = f"After {self._steps} steps, {held}"
        if held.gain.gain < -held.gain.noise and self._unseen:
            known = Comparison.of(workload, self._uncured, self._unseen)
            if known and known.gain.gain > 1.5 * known.gain.noise and held.link < known.link / 2:
                yield Suspicion(
                    "no-signal",
                    f"{said} Yet on training rows that it had not seen, it has "
                    f"{number(known.loss, 4)} against {number(known.level, 4)}. So the two loaders "
                    "tie their targets to their inputs in different ways.",
                )
                return
        # Even an untrained model's outputs follow the targets, if the inputs do.
        is_linked = held.gain.gain > 1.5 * held.gain.noise or abs(held.link) > data.CLEAR
        if not is_linked and not (tells := data.inputs_tell(subject)):
            asked = " Nor do the nearest rows or a linear fit link the inputs to the target."
            yield Suspicion("no-signal", said + asked * (tells is not None))

    def memory(self, most_steps: int) -> Iterator[Suspicion]:
        """Any sound model can fit two rows. Far-apart targets also show its range."""
        subject, workload = self._subject, self._workload
        if not (pair := _two_rows(subject)):
            return
        constant = best_constant(workload, subject.model().eval(), [pair])
        if not constant or (level := constant.loss(pair)) <= 0:
            return
        has_classes = workload.right_guesses(constant.output(pair), pair)
        # Many targets in a row may share their weights, and smoothed labels leave some loss.
        goal = level * (0.97 if pair.target[0].numel() > 16 else 0.85 if has_classes else 0.3)
        # Rprop finds a step size for each weight, however small its gradient is.
        rprop = partial(torch.optim.Rprop, lr=1e-4, etas=(0.5, 1.7), step_sizes=(1e-8, 10))
        adams = (partial(torch.optim.Adam, lr=lr, betas=(0.5, 0.9)) for lr in _FITTING_RATES)
        attempts: list[tuple[Callable[[], nn.Module], Any, int]] = [
            (subject.model, rprop, _FITTING_STEPS),
            # From small weights, a deep network may only be slow to leave its plateau.
            (partial(subject.jittered, 5.0), rprop, _FITTING_STEPS),
            *((subject.model, adam, _FITTING_STEPS // 2) for adam in adams),
        ]
        curves, is_deaf = list[list[float]](), False
        for start, make, steps in attempts:
            if self.steps_taken + steps > most_steps:
                return
            curves.append(curve := self._fitted(model := start(), pair, make, steps, goal))
            if curve[-1] < goal:
                return
            with torch.no_grad():
                outputs = (subject.run(one.eval(), pair)[1] for one in (model, subject.model()))
                if is_deaf := not curves[1:] and all(map(ignores_inputs, outputs)):
                    break
        best = min(curves, key=lambda curve: curve[-1])
        # One that is still on its way may only be slow.
        if is_deaf or best[-4] - best[-1] < 0.02 * (best[-1] - goal):
            yield Suspicion(
                "cannot-memorise",
                f"No step size fits two training rows: their loss stays at {number(best[-1], 3)}, "
                f"where one constant output has {number(level, 3)}."
                + " The output is the same for both."
                * is_deaf,
            )

    def _fitted(
        self, model: nn.Module, batch: Batch, make: Any, steps: int, goal: float
    ) -> list[float]:
        """The lowest loss so far, at each step."""
        optimizer, lowest = make(_trainable(model), foreach=True), [math.inf]
        while len(lowest) <= steps and lowest[-1] >= goal:
            self._step(optimizer, model, loss := self._subject.run(model, batch)[0])
            lowest.append(min(lowest[-1], loss.item()))
        return lowest[1:]

    def _step(self, optimizer: torch.optim.Optimizer, model: nn.Module, loss: Tensor) -> None:
        optimizer.zero_grad()
        if loss.requires_grad:
            self._workload.backward(loss, model)
        for param in _trainable(model):
            param.grad = None if param.grad is None else param.grad.to_dense()
        optimizer.step()
        self.steps_taken += 1


def _trainable(model: nn.Module) -> list[nn.Parameter]:
    return [param for param in model.parameters() if param.requires_grad]


def _ending(model: nn.Module, cure: Cure) -> Callable[..., Any]:
    return lambda *args, **kwargs: cure.output(model(*args, **kwargs))


def _two_rows(subject: Subject) -> Batch | None:
    if not (subject.has_rows and isinstance(subject.sample.target, Tensor)):
        return None
    batches = subject.training[:: len(subject.training) // 4 + 1]
    whole = joined_rows(batches) or subject.sample
    rows = whole.target.reshape(whole.rows, -1).float()
    first = int((rows - rows.mean(0)).norm(dim=1).argmax())
    gaps = (
        (rows != rows[first]).float().sum(1)
        if has_labels(whole.target)
        else (rows - rows[first]).norm(dim=1)
    )
    differs = sum(
        (one != one[first]).reshape(whole.rows, -1).any(1) for one in data.features(whole)
    )
    second = int((gaps := gaps * (torch.as_tensor(differs) > 0)).argmax())
    return whole.picked([first, second]) if gaps[second] > 0 else None


class Comparison(NamedTuple):
    """A model beside the best constant output for some rows."""

    rows: int
    loss: float
    level: float
    gain: Difference
    # How far its outputs follow the targets, in standard errors.
    link: float

    @classmethod
    @torch.no_grad()
    def of(
        cls, workload: Workload, model: nn.Module, batches: Sequence[Batch]
    ) -> Comparison | None:
        outputs: list[Any] = []

        def watched(*args: Any, **kwargs: Any) -> Any:
            outputs.append(logits_of(output := model(*args, **kwargs)))
            return output

        batches = [batch for batch in batches if workload.weight(batch)]
        with seeded(workload.seed):
            if not (constant := best_constant(workload, model, batches)):
                return None
            scores = workload.scores(watched, batches)
        weights = np.array(list(map(workload.weight, batches)))
        levels = np.array(list(map(constant.loss, batches))) * weights / weights.sum()
        gain = Difference.of(levels.sum() - scores.loss, scores.parts[0], levels)
        rows = sum(batch.rows for batch in batches)
        return cls(rows, scores.loss, levels.sum(), gain, _link(workload, outputs, batches))

    def __str__(self) -> str:
        return (
            f"its loss on {counted(self.rows, 'held-out rows')} is {number(self.loss, 4)}, and "
            f"that of one constant output is {number(self.level, 4)}."
        )


def _link(workload: Workload, outputs: Sequence[Tensor], batches: Sequence[Batch]) -> float:
    guesses, targets = [], []
    for output, target in zip(outputs, (batch.target for batch in batches), strict=True):
        if (axis := class_axis(output, target)) is None:
            guesses.append(output.reshape(len(target), -1)[:, :256])
            targets.append(target.reshape(len(target), -1)[:, :256])
            continue
        scores = output.movedim(axis, -1)
        scores, target = (
            (scores[:, :-1], target[:, 1:]) if workload.shifts_labels else (scores, target)
        )
        counts = labelled(target, workload.loss_fn)
        guesses.append(functional.pad(scores[counts][:500, :512].float().softmax(-1), (0, 1)))
        targets.append(
            functional.one_hot(
                target[counts][:500].long().clamp(max=guesses[-1].shape[1] - 1),
                guesses[-1].shape[1],
            )
        )
    return data.association(*(torch.cat(each).float().cpu() for each in (guesses, targets)))
