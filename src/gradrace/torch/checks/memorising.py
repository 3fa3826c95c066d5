"""Whether a model can fit two rows, as any sound one can."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from gradrace.facts import checks as facts
from gradrace.torch.checks.data import features
from gradrace.torch.checks.experiments import Experiments
from gradrace.torch.checks.passes import slopes_of
from gradrace.torch.checks.specimen import Specimen, Suspicion
from gradrace.torch.checks.watching import ignores_inputs
from gradrace.torch.workload.batches import Batch, joined_rows
from gradrace.torch.workload.constant import best_constant
from gradrace.torch.workload.tensors import are_shares, has_labels, trainable

# The steps of one attempt, and Adam's rates.
_STEPS, _RATES = 22, (2e-3, 0.1)


class _Attempt(NamedTuple):
    """One way to train on the two rows."""

    start: Callable[[], nn.Module]
    make_optimizer: Callable[..., torch.optim.Optimizer]
    steps: int


def cannot_memorise(
    specimen: Specimen, experiments: Experiments, most_steps: int
) -> Iterator[Suspicion]:
    """Trains on two rows with far-apart targets, until the experiments have taken `most_steps`."""
    pair = _two_rows(specimen)
    if not pair or not (levels := _constant_loss_and_goal(specimen, pair)):
        return
    constant, goal = levels
    curves: list[list[float]] = []
    for attempt in _attempts(specimen):
        if experiments.steps_taken + attempt.steps > most_steps:
            return
        model = attempt.start()
        curve = _fitted(specimen, experiments, model, pair, attempt, goal)
        if curve[-1] < goal:
            return
        if not curves and _ignores_inputs_throughout(specimen, model, pair):
            failure = facts.CannotFitTwoRows(loss=curve[-1], constant=constant)
            yield Suspicion("cannot-memorise", [failure, facts.SameOutputForBoth()])
            return
        curves.append(curve)
    best = min(curves, key=lambda curve: curve[-1])
    # A loss that is still falling may only be slow.
    if best[-4] - best[-1] < 0.02 * (best[-1] - goal):
        failure = facts.CannotFitTwoRows(loss=best[-1], constant=constant)
        yield Suspicion("cannot-memorise", [failure])


def _attempts(specimen: Specimen) -> Iterator[_Attempt]:
    # Rprop finds a step size for each weight, however small its gradient is.
    rprop = partial(torch.optim.Rprop, lr=1e-4, etas=(0.5, 1.7), step_sizes=(1e-8, 10))
    yield _Attempt(specimen.model, rprop, _STEPS)
    # From small weights, a deep network may only be slow to leave its plateau.
    yield _Attempt(partial(specimen.jittered, 5.0), rprop, _STEPS)
    for rate in _RATES:
        adam = partial(torch.optim.Adam, lr=rate, betas=(0.5, 0.9))
        yield _Attempt(specimen.model, adam, _STEPS // 2)


def _constant_loss_and_goal(specimen: Specimen, pair: Batch) -> tuple[float, float] | None:
    """Returns the best constant's loss, and a loss below which the rows count as fitted."""
    workload = specimen.workload
    constant = best_constant(workload, specimen.model().eval(), [pair])
    if not constant or (level := constant.loss(pair)) <= 0:
        return None
    floor = _floor(specimen, pair)
    if not floor < 0.9 * level:
        return None
    # Many targets in a row may share their weights, and smoothed labels leave some loss.
    if pair.target[0].numel() > 16:
        share_left = 0.97
    elif workload.right_guesses(constant.output(pair), pair):
        share_left = 0.85
    else:
        share_left = 0.3
    return level, floor + share_left * (level - floor)


def _fitted(
    specimen: Specimen,
    experiments: Experiments,
    model: nn.Module,
    pair: Batch,
    attempt: _Attempt,
    goal: float,
) -> list[float]:
    """Trains until the goal is reached, and returns the lowest loss so far at each step."""
    optimizer, lowest = attempt.make_optimizer(trainable(model), foreach=True), [math.inf]
    while len(lowest) <= attempt.steps and lowest[-1] >= goal:
        loss = specimen.run(model, pair)[0]
        experiments.step(optimizer, model, loss)
        lowest.append(min(lowest[-1], loss.item()))
    return lowest[1:]


@torch.no_grad()
def _ignores_inputs_throughout(specimen: Specimen, trained: nn.Module, pair: Batch) -> bool:
    """Returns whether both rows get the same output, before training and after it."""
    models = trained, specimen.model()
    return all(ignores_inputs(specimen.run(model.eval(), pair)[1]) for model in models)


def _floor(specimen: Specimen, batch: Batch) -> float:
    """Returns the lowest loss of any output. Ties in a ranking, for one, keep it above 0."""
    with torch.no_grad():
        start = specimen.run(specimen.near_start, batch)[1]
    loss_fn = specimen.workload.loss_fn
    if not (loss_fn and isinstance(start, Tensor)):
        return 0.0
    free = start.clone().requires_grad_()
    optimizer, lowest = torch.optim.Rprop([free], lr=0.05, etas=(0.5, 1.5)), math.inf
    # Outputs that may be probabilities must stay so, or a GPU would end the process.
    bounds = (1e-4, 1 - 1e-4) if are_shares(start) else (-math.inf, math.inf)
    for _ in range(_STEPS):
        try:
            loss = loss_fn(free, batch.target)
        except (ValueError, RuntimeError):
            # The output has left what the loss takes.
            break
        free.grad, lowest = slopes_of(loss, free), min(lowest, loss.item())
        optimizer.step()
        free.data.clamp_(*bounds)
    return max(lowest, 0.0)


def _two_rows(specimen: Specimen) -> Batch | None:
    """Returns two rows with far-apart targets, repeated if the model needs a whole batch."""
    if not (specimen.has_rows and isinstance(specimen.sample.target, Tensor)):
        return None
    batches = specimen.training[:: len(specimen.training) // 4 + 1]
    whole = joined_rows(batches) or specimen.sample
    targets = whole.target.reshape(whole.rows, -1).float()
    first = int((targets - targets.mean(0)).norm(dim=1).argmax())
    if has_labels(whole.target):
        gaps = (targets != targets[first]).float().sum(1)
    else:
        gaps = (targets - targets[first]).norm(dim=1)
    # No model can tell apart two rows with the same inputs.
    differs = sum((one != one[first]).reshape(whole.rows, -1).any(1) for one in features(whole))
    gaps = gaps * (torch.as_tensor(differs) > 0)
    second = int(gaps.argmax())
    if not gaps[second] > 0:
        return None
    rows = 2 if specimen.takes_few_rows else specimen.sample.rows
    return whole.picked(([first, second] * rows)[:rows])
