"""`gradrace.torch.check`, and the part of it that every race begins with."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from gradrace.api.job import with_keywords
from gradrace.diagnosis.networks import Finding
from gradrace.racing.recipes import likeliest_rate
from gradrace.torch.checks import data
from gradrace.torch.checks.experiments import Experiments
from gradrace.torch.checks.losses import loss_faults
from gradrace.torch.checks.passes import eval_faults, gradient_faults
from gradrace.torch.checks.subject import Subject, with_shapes
from gradrace.torch.workload.batches import Batch, repeatable
from gradrace.torch.workload.matrices import has_learnt, trained_matrices
from gradrace.torch.workload.workload import FirstBatchError, Workload, apart

# The steps of one experiment, and the cures that are tried, so that all take under 100 steps.
STEPS, _MOST_CURES, _MOST_STEPS = 20, 2, 70
_MOST_BATCHES = 400
# With one of these, a failure to learn says nothing more.
_EXPLAINS_FAILURE = {"broadcast", "probabilities-as-logits", "unscaled"}


@with_keywords
def check(
    make_model: Callable[[], nn.Module],
    loss_fn: Callable[[Any, Any], Tensor] | None,
    train_loader: Any,
    validation_loader: Any = None,
    *,
    split: Callable[[Any], tuple[Any, Any]] | None = None,
    device: Any = None,
    precision: Any = None,
    seed: int = 0,
) -> list[Finding]:
    """Says why a model does not learn. Each finding has a `kind`, a `reason` and maybe a `cure`.

    `make_model`, `loss_fn`, `train_loader`, `validation_loader`, `split`, `device`, `precision`
    and `seed` are as in `race`. It works on copies, and costs under 100 training steps.

    >>> x = torch.randn(64, 3)
    >>> batches = list(zip(x.split(16), x.sum(1).split(16)))
    >>> [finding.kind for finding in check(nn.Linear(3, 1), nn.MSELoss(), batches)]
    ['broadcast']
    """
    with apart(seed, precision, train_loader, validation_loader) as precisions, _quietly():
        loaders = repeatable(train_loader, validation_loader, _MOST_BATCHES, None)
        try:
            workload = Workload(make_model, loss_fn, *loaders, split, device, precisions, seed)
        except FirstBatchError as error:
            raise with_shapes(error.cause, error.batch) from None
        subject = Subject(workload, _MOST_BATCHES)
        findings, experiments = _examined(subject, STEPS)
        if experiments and not any(one.kind in _EXPLAINS_FAILURE or one.cure for one in findings):
            stuck = []
            # The model need not take a batch of two rows.
            with suppress(Exception):
                stuck = list(experiments.memory(_MOST_STEPS))
            findings += [Finding(one.kind, one.reason) for one in stuck or experiments.signal()]
    return findings


def before_race(
    workload: Workload, steps: int, trial_steps: int, suspects: Sequence[Batch]
) -> tuple[list[Finding], int]:
    """The facts, and a trial of any cure. Also gives the steps that were trained."""
    with _quietly():
        subject = Subject(workload, min(steps, _MOST_BATCHES))
        findings, experiments = _examined(subject, trial_steps, suspects)
    return findings, experiments.steps_taken if experiments else 0


def _examined(
    subject: Subject, steps: int, suspects: Sequence[Batch] = ()
) -> tuple[list[Finding], Experiments | None]:
    suspicions = list(gradient_faults(subject, suspects))
    if any(one.kind == "non-finite" for one in suspicions):
        return [Finding(one.kind, one.reason) for one in suspicions], None
    for look in (loss_faults, data.scale, data.order, eval_faults, data.leak):
        # These give the model batches and weights of their own, which it need not take.
        with suppress(Exception):
            suspicions += look(subject)
    matrices = trained_matrices(subject.model())
    shapes = [(len(one), one[0].numel()) for one in matrices]
    experiments = (
        Experiments(subject, steps, likeliest_rate(shapes, steps, has_learnt(matrices)))
        if steps
        else None
    )
    curable = [one for one in suspicions if one.cure and experiments]
    # Those that stand or fall by their trial come first.
    tried = sorted(curable, key=lambda one: one.is_fact)[:_MOST_CURES]
    cures = {one.reason: experiments.gain_from(one) for one in tried if experiments}
    findings = [
        Finding(one.kind, one.reason, cures.get(one.reason))
        for one in suspicions
        if one.is_fact or cures.get(one.reason)
    ]
    return findings, experiments


@contextmanager
def _quietly() -> Iterator[None]:
    """A compiled model would be compiled again for each way of watching it."""
    with warnings.catch_warnings(), torch.compiler.set_stance("force_eager"):
        warnings.simplefilter("ignore")
        yield
