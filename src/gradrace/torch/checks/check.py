"""`gradrace.torch.check`, and the part of it that every race begins with."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn

from gradrace.api.job import with_keywords
from gradrace.diagnosis.findings import MISLEADING_KINDS, Finding, kinds_to_ignore
from gradrace.racing.defaults import likeliest_rate
from gradrace.torch.checks import data, influence, losses, ranges
from gradrace.torch.checks.experiments import Experiments
from gradrace.torch.checks.layout import layout_faults
from gradrace.torch.checks.passes import eval_faults, gradient_faults
from gradrace.torch.checks.shift import held_out_differs
from gradrace.torch.checks.subject import Subject, Suspicion, with_shapes
from gradrace.torch.workload.batches import Batch, repeatable
from gradrace.torch.workload.matrices import has_learnt, trained_matrices
from gradrace.torch.workload.workload import FirstBatchError, Workload, apart

# The steps of one experiment, and the cures that are tried, so that all take under 100 steps.
STEPS, _MOST_CURES, _MOST_STEPS = 20, 2, 70
_MOST_BATCHES = 400

Check = Callable[[Subject], Iterable[Suspicion]]
# Each check, by what it looks at. They give the model batches and weights of their own.
_CHECKS: dict[str, Check] = {
    "the targets' range": ranges.target_range,
    "the shapes in the loss": losses.broadcast,
    "what the loss takes": losses.misread_outputs,
    "the outputs' range": ranges.output_range,
    "the data's scale": data.scale,
    "the rows' order": data.order,
    "reshapes": layout_faults,
    "eval mode": eval_faults,
    "targets among the inputs": influence.sees_target,
    "unread positions": influence.unread_positions,
    "shared rows": data.leak,
    "the held-out scale": held_out_differs,
}
# A finding of the first kind brings about signs of the others, whose advice would mislead.
_EXPLAINS = {
    "target-range": {"unscaled", "output-range", "probabilities-as-logits"},
    "probabilities-as-logits": {"output-range"},
    "rows-mix": {"sees-target"},
}
# With one of these, a failure to learn says nothing more.
_EXPLAINS_FAILURE = {
    *("broadcast", "probabilities-as-logits", "unscaled", "output-range", "rows-mix"),
    *("no-signal", *MISLEADING_KINDS),
}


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
    ignore: str | Iterable[str] | None = None,
) -> list[Finding]:
    """Says why a model does not learn. Each finding has a `kind`, a `reason` and maybe a `cure`.

    `make_model`, `loss_fn`, `train_loader`, `validation_loader`, `split`, `device`, `precision`
    and `seed` are as in `race`. It works on copies, and costs about 100 training steps.
    `ignore` lists the kinds of finding that are expected, such as "random-in-eval" for a VAE.

    >>> import torch
    >>> x = torch.randn(64, 3)
    >>> batches = list(zip(x.split(16), x.sum(1).split(16)))
    >>> [finding.kind for finding in check(nn.Linear(3, 1), nn.MSELoss(), batches)]
    ['broadcast']
    """
    ignored = kinds_to_ignore(ignore)
    with (
        apart(seed, precision, train_loader, validation_loader) as precisions,
        warnings.catch_warnings(action="ignore"),
    ):
        loaders = repeatable(train_loader, validation_loader, _MOST_BATCHES, None)
        try:
            workload = Workload(make_model, loss_fn, *loaders, split, device, precisions, seed)
        except FirstBatchError as error:
            raise with_shapes(error.cause, error.batch) from None
        subject = Subject(workload, _MOST_BATCHES)
        findings, experiments = _examined(subject, STEPS, ignored)
        if experiments and not any(one.kind in _EXPLAINS_FAILURE or one.cure for one in findings):
            failures = _attempted("fitting two rows", partial(experiments.memory, _MOST_STEPS))
            if all(one.kind == "not-checked" or one.kind in ignored for one in failures):
                failures += _attempted("the link from inputs to targets", experiments.signal)
            findings += [Finding(one.kind, one.reason) for one in failures]
    return [one for one in findings if one.kind not in ignored]


def before_race(
    workload: Workload,
    steps: int,
    trial_steps: int,
    suspects: Sequence[Batch],
    ignored: Collection[str] = (),
) -> tuple[list[Finding], int]:
    """The facts, and a trial of any cure. Also gives the steps that were trained."""
    with warnings.catch_warnings(action="ignore"):
        subject = Subject(workload, min(steps, _MOST_BATCHES))
        findings, experiments = _examined(subject, trial_steps, ignored, suspects)
    kept = [one for one in findings if one.kind not in ignored]
    return kept, experiments.steps_taken if experiments else 0


def _examined(
    subject: Subject, steps: int, ignored: Collection[str], suspects: Sequence[Batch] = ()
) -> tuple[list[Finding], Experiments | None]:
    suspicions = list(gradient_faults(subject, suspects))
    if any(one.kind == "non-finite" for one in suspicions):
        causes = _attempted("the targets' range", partial(ranges.target_range, subject))
        suspicions = [*(one for one in causes if one.kind == "target-range"), *suspicions]
        return [Finding(one.kind, one.reason) for one in suspicions], None
    for topic, look in _CHECKS.items():
        suspicions += _attempted(topic, partial(look, subject))
    suspicions = [one for one in suspicions if one.kind not in ignored]
    explained = {kind for one in suspicions for kind in _EXPLAINS.get(one.kind, ())}
    suspicions = [one for one in suspicions if one.kind not in explained]
    if not steps:
        return [Finding(one.kind, one.reason) for one in suspicions if one.is_fact], None
    matrices = trained_matrices(subject.model())
    shapes = [(len(one), one[0].numel()) for one in matrices]
    experiments = Experiments(subject, steps, likeliest_rate(shapes, steps, has_learnt(matrices)))
    return list(_with_cures(suspicions, experiments)), experiments


def _with_cures(suspicions: Sequence[Suspicion], experiments: Experiments) -> Iterator[Finding]:
    # With targets that the loss is not made for, a lower loss is no gain.
    is_measurable = all(one.kind != "target-range" for one in suspicions)
    curable = [one for one in suspicions if one.cure and is_measurable]
    # Those that stand or fall by their trial come first.
    tried = sorted(curable, key=lambda one: one.is_fact)[:_MOST_CURES]
    for suspicion in suspicions:
        cure = None
        try:
            cure = experiments.gain_from(suspicion) if suspicion in tried else None
        except Exception as error:
            if not suspicion.is_fact:
                yield Finding("not-checked", _failure(f"a cure for {suspicion.kind}", error))
        if suspicion.is_fact or cure:
            yield Finding(suspicion.kind, suspicion.reason, cure)


def _attempted(topic: str, look: Callable[[], Iterable[Suspicion]]) -> list[Suspicion]:
    """What a check finds. One that fails says so, since silence would mean a healthy model."""
    found = []
    try:
        for suspicion in look():
            found.append(suspicion)
    except Exception as error:
        found.append(Suspicion("not-checked", _failure(topic, error)))
    return found


def _failure(topic: str, error: Exception) -> str:
    message = str(error).strip().partition("\n")[0]
    return f"The check of {topic} could not run. It met {type(error).__name__}: {message}"
