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
from gradrace.racing.noise import Difference
from gradrace.torch.checks import data
from gradrace.torch.checks.cures import Cure
from gradrace.torch.checks.losses import are_shares
from gradrace.torch.checks.meetings import slopes_of
from gradrace.torch.checks.subject import Subject, Suspicion, on_batch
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
_LINKED_CLASSES, _LINKED_NUMBERS = 512, 4096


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
        after = self._scores(self._trained(cure), cure)
        was = self._scores(before, cure if cure.mends_loss else _PLAIN)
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
        if not is_linked and data.inputs_tell(subject) is False:
            yield Suspicion(
                "no-signal",
                f"{said} Nor do the nearest rows or a linear fit link the inputs to the target.",
            )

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
        left = 0.97 if pair.target[0].numel() > 16 else 0.85 if has_classes else 0.3
        if not (floor := _floor(subject, pair)) < 0.9 * level:
            return
        goal = floor + left * (level - floor)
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
            reason = (
                f"No step size fits two training rows: their loss stays at {number(best[-1], 3)}, "
                f"where one constant output has {number(level, 3)}."
            )
            yield Suspicion(
                "cannot-memorise",
                f"{reason} The output is the same for both." if is_deaf else reason,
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


def _floor(subject: Subject, batch: Batch) -> float:
    """The lowest loss that any output has. Ties in a ranking, for one, keep it above 0."""
    with torch.no_grad():
        start = subject.run(subject.stirred, batch)[1]
    if not ((loss_fn := subject.workload.loss_fn) and isinstance(start, Tensor)):
        return 0.0
    free = start.clone().requires_grad_()
    optimizer, lowest = torch.optim.Rprop([free], lr=0.05, etas=(0.5, 1.5)), math.inf
    # Outputs that may be probabilities must stay so, or a GPU would end the process.
    bounds = (1e-4, 1 - 1e-4) if are_shares(start) else (-math.inf, math.inf)
    for _ in range(_FITTING_STEPS):
        try:
            loss = loss_fn(free, batch.target)
        except (ValueError, RuntimeError):
            # The output has left what the loss takes.
            break
        free.grad, lowest = slopes_of(loss, free), min(lowest, loss.item())
        optimizer.step()
        free.data.clamp_(*bounds)
    return max(lowest, 0.0)


def _two_rows(subject: Subject) -> Batch | None:
    if not (subject.has_rows and isinstance(subject.sample.target, Tensor)):
        return None
    batches = subject.training[:: len(subject.training) // 4 + 1]
    whole = joined_rows(batches) or subject.sample
    targets = whole.target.reshape(whole.rows, -1).float()
    first = int((targets - targets.mean(0)).norm(dim=1).argmax())
    gaps = (
        (targets != targets[first]).float().sum(1)
        if has_labels(whole.target)
        else (targets - targets[first]).norm(dim=1)
    )
    differs = sum(
        (one != one[first]).reshape(whole.rows, -1).any(1) for one in data.features(whole)
    )
    second = int((gaps := gaps * (torch.as_tensor(differs) > 0)).argmax())
    if not gaps[second] > 0:
        return None
    rows = 2 if subject.takes_few_rows else subject.sample.rows
    return whole.picked(([first, second] * rows)[:rows])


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
    """A row's positions count together, since they are not independent of each other."""
    pairs = [
        _as_rows(workload, output, batch.target)
        for output, batch in zip(outputs, batches, strict=True)
    ]
    width = max(part.shape[1] for pair in pairs for part in pair)
    guesses, targets = (
        torch.cat(
            [functional.pad(part.float(), (0, width - part.shape[1])) for part in parts]
        ).cpu()
        for parts in zip(*pairs, strict=True)
    )
    return data.association(guesses, targets)


def _as_rows(workload: Workload, output: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """The first numbers of each row's guess and target, with classes as indicators."""
    rows = len(target)
    if (axis := class_axis(output, target)) is None:
        return output.reshape(rows, -1)[:, :256], target.reshape(rows, -1)[:, :256]
    scores = output.movedim(axis, -1)
    if workload.shifts_labels:
        scores, target = scores[:, :-1], target[:, 1:]
    classes = min(scores.shape[-1], _LINKED_CLASSES)
    positions = _LINKED_NUMBERS // classes
    target = target.reshape(rows, -1)[:, :positions]
    shares = scores.reshape(rows, -1, scores.shape[-1])[:, :positions, :classes].float().softmax(-1)
    counts = (labelled(target, workload.loss_fn) & (target < classes))[..., None]
    right = functional.one_hot(target.long().clamp(0, classes - 1), classes)
    # Without their means, rows of the same length would seem linked by their padding alone.
    guesses, targets = (
        ((one - (one * counts).sum(0) / counts.sum(0).clamp(min=1)) * counts).flatten(1)
        for one in (shares, right)
    )
    return guesses, targets
