"""`gradrace.torch.check`, and the part of it that every race begins with."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from gradrace.api.job import with_keywords
from gradrace.base.language import ENGLISH, speaking
from gradrace.diagnosis.findings import MISLEADING_KINDS, Finding, kinds_to_ignore
from gradrace.facts import checks as facts
from gradrace.facts.fact import Fact, paragraph
from gradrace.options import Options
from gradrace.racing.defaults import likeliest_rate
from gradrace.torch.adapters.choice import DEFAULT_SEED, adapted, given_keywords
from gradrace.torch.checks import data, influence, layout, losses
from gradrace.torch.checks.activations import output_range
from gradrace.torch.checks.broadcasts import broadcast
from gradrace.torch.checks.eval_mode import eval_faults
from gradrace.torch.checks.experiments import Experiments
from gradrace.torch.checks.gradients import gradient_faults
from gradrace.torch.checks.memorising import cannot_memorise
from gradrace.torch.checks.non_finite import non_finite
from gradrace.torch.checks.scale import unscaled
from gradrace.torch.checks.shift import held_out_differs
from gradrace.torch.checks.specimen import Specimen, Suspicion, with_shapes
from gradrace.torch.checks.targets import target_range
from gradrace.torch.workload.batches import Batch
from gradrace.torch.workload.entropies import RefusedTargetsError
from gradrace.torch.workload.isolation import isolated
from gradrace.torch.workload.matrices import has_learnt, shapes_of, trained_matrices
from gradrace.torch.workload.reading import repeatable
from gradrace.torch.workload.training import Training
from gradrace.torch.workload.workload import FirstBatchError, Workload

# The steps of one experiment, the cures that are tried, and the steps after which no further
# experiment begins. Together they keep a check under 100 steps.
STEPS, _MOST_CURES, _MOST_STEPS = 20, 2, 70
_MOST_BATCHES = 400

# Each check, with what it looks at. Of two that find the same kind, the first says more.
_CHECKS: list[tuple[Fact, Callable[[Specimen], Iterable[Suspicion]]]] = [
    (facts.TargetRange(), target_range),
    (facts.LossShapes(), broadcast),
    (facts.LossArguments(), losses.misread_outputs),
    (facts.OutputRange(), output_range),
    (facts.DataScale(), unscaled),
    (facts.RowOrder(), data.order),
    (facts.Reshapes(), layout.layout_faults),
    (facts.EvalMode(), eval_faults),
    (facts.Reshapes(), layout.crossed_rows),
    (facts.TargetsAmongInputs(), influence.sees_target),
    (facts.UnreadPositions(), influence.unread_positions),
    (facts.SharedRows(), data.leak),
    (facts.HeldOutScale(), held_out_differs),
]
# A finding of the first kind brings about signs of the others, whose advice would mislead.
_EXPLAINS = {
    "target-range": {"unscaled", "output-range", "probabilities-as-logits"},
    "probabilities-as-logits": {"output-range"},
    "broadcast": {"rows-mix"},
    "rows-mix": {"sees-target"},
}
# With one of these, a failure to learn says nothing more.
_EXPLAINS_FAILURE = {
    *("broadcast", "probabilities-as-logits", "unscaled", "output-range", "rows-mix"),
    *("no-signal", *MISLEADING_KINDS),
}


@speaking(ENGLISH)
@with_keywords
def check(
    make_model: Any,
    loss_fn: Callable[[Any, Any], Tensor] | None = None,
    train_loader: Any = None,
    validation_loader: Any = None,
    *,
    split: Callable[[Any], tuple[Any, Any]] | None = None,
    device: Any = None,
    precision: Any = None,
    seed: int = DEFAULT_SEED,
    ignore: str | Iterable[str] | None = None,
) -> list[Finding]:
    """Says why a model does not learn. Each finding has a `kind`, a `reason` and maybe a `cure`.

    `make_model`, `loss_fn`, `train_loader`, `validation_loader`, `split`, `device`, `precision`
    and `seed` are as in `race`, so it takes a `Trainer` or a `LightningModule` too. It works on
    copies, and costs about 100 training steps. `ignore` lists the kinds of finding that are
    expected, such as "random-in-eval" for a VAE.

    Rows are taken to lie along the first axis, unless the loader's `batch_size` or a shifted target
    shows otherwise. To find "output-range", or "sees-target" in a sequence, the loss must be one of
    torch's, or a `loss_fn` of one output tensor. Targets that torch's loss refuses are the only
    finding, since nothing else can run. Any other error of the model or the loss is raised, with
    the batch's shapes.

    >>> import torch
    >>> from torch import nn
    >>> x = torch.randn(64, 3)
    >>> batches = list(zip(x.split(16), x.sum(1).split(16)))
    >>> [finding.kind for finding in check(nn.Linear(3, 1), nn.MSELoss(), batches)]
    ['broadcast']
    """
    keywords = given_keywords(locals())
    ignored = kinds_to_ignore(keywords.get("ignore"))
    training = Training(make_model, loss_fn, train_loader, validation_loader)
    # Nothing here trains by the framework's optimizer, or ranks by its metric.
    if framework := adapted(training, keywords | {"baseline": "none", "rank_by": "loss"}):
        training, keywords = framework.training, dict(framework.keywords)
    return _checked(training, Options.of("torch.race", keywords), ignored)


def _checked(training: Training, options: Options, ignored: Collection[str]) -> list[Finding]:
    with (
        isolated(options.seed, options.precision, *training.loaders) as precisions,
        warnings.catch_warnings(action="ignore"),
    ):
        loaders = repeatable(*training.loaders, _MOST_BATCHES, None)
        try:
            workload = Workload(
                training.make_model,
                training.loss_fn,
                *loaders,
                options.split,
                options.device,
                precisions,
                options.seed,
            )
            specimen = Specimen(workload, _MOST_BATCHES)
            origin = non_finite(specimen, thorough=True)
        except FirstBatchError as error:
            raise with_shapes(error.cause, error.batch) from None
        except RefusedTargetsError as error:
            # Nothing else can be checked, so an empty list would be untrue.
            if "target-range" in ignored:
                raise
            return [Finding("target-range", str(error.fact))]
        findings, experiments = _examined(specimen, origin, STEPS, ignored)
        if experiments and not any(one.kind in _EXPLAINS_FAILURE or one.cure for one in findings):
            findings += map(_finding, _failures_to_learn(specimen, experiments, ignored))
    return [one for one in findings if one.kind not in ignored]


def before_race(
    workload: Workload,
    steps: int,
    trial_steps: int,
    suspects: Sequence[Batch],
    ignored: Collection[str],
) -> tuple[list[Finding], int]:
    """Returns the findings that a race begins with, and the steps that trials of cures took."""
    with warnings.catch_warnings(action="ignore"):
        specimen = Specimen(workload, min(steps, _MOST_BATCHES))
        # A race's budget has no room for the backward passes of a thorough search.
        origin = non_finite(specimen, suspects, thorough=False)
        findings, experiments = _examined(specimen, origin, trial_steps, ignored)
    kept = [one for one in findings if one.kind not in ignored]
    return kept, experiments.steps_taken if experiments else 0


def _examined(
    specimen: Specimen, origin: Fact | None, steps: int, ignored: Collection[str]
) -> tuple[list[Finding], Experiments | None]:
    """Runs the checks that need no training, and then tries each cure for so many steps.

    `origin` is where a NaN or an infinity begins, if there is one. Little can be checked then.
    """
    if origin:
        causes = _attempted(facts.TargetRange(), partial(target_range, specimen))
        findings = [_finding(one) for one in causes if one.kind == "target-range"]
        return [*findings, Finding("non-finite", str(origin))], None
    suspicions = _suspicions(specimen, ignored)
    if not steps:
        return [_finding(one) for one in suspicions if one.is_certain], None
    matrices = trained_matrices(specimen.model())
    rate = likeliest_rate(shapes_of(matrices), steps, has_learnt(matrices))
    experiments = Experiments(specimen, steps, rate)
    return list(_with_cures(suspicions, experiments)), experiments


def _suspicions(specimen: Specimen, ignored: Collection[str]) -> list[Suspicion]:
    """Returns what the checks find, without repeats and without signs of another finding."""
    suspicions = list(gradient_faults(specimen))
    for topic, look in _CHECKS:
        skipped = {*ignored, *(one.kind for one in suspicions if one.kind != "not-checked")}
        found = _attempted(topic, partial(look, specimen))
        suspicions += [one for one in found if one.kind not in skipped]
    explained = {kind for one in suspicions for kind in _EXPLAINS.get(one.kind, ())}
    return [one for one in suspicions if one.kind not in explained and one.kind not in ignored]


def _with_cures(suspicions: Sequence[Suspicion], experiments: Experiments) -> Iterator[Finding]:
    """Tries a few cures. Yields the suspicions that are certain, or that a cure bears out."""
    # With targets that the loss is not made for, a lower loss is no gain.
    is_measurable = all(one.kind != "target-range" for one in suspicions)
    curable = [one for one in suspicions if one.cure and is_measurable]
    # Those that stand or fall by their trial come first.
    tried = sorted(curable, key=lambda one: one.is_certain)[:_MOST_CURES]
    for suspicion in suspicions:
        gain = None
        try:
            if suspicion.cure and suspicion in tried:
                gain = experiments.gain_from(suspicion.cure, suspicion.is_certain)
        except Exception as error:
            if not suspicion.is_certain:
                yield _finding(_not_checked(facts.CureFor(kind=suspicion.kind), error))
        if suspicion.is_certain or gain:
            yield _finding(suspicion, gain)


def _failures_to_learn(
    specimen: Specimen, experiments: Experiments, ignored: Collection[str]
) -> list[Suspicion]:
    """Trains on two rows, and if that works, looks for any signal in the data."""
    fit_two_rows = partial(cannot_memorise, specimen, experiments, _MOST_STEPS)
    failures = _attempted(facts.FittingTwoRows(), fit_two_rows)
    if all(one.kind == "not-checked" or one.kind in ignored for one in failures):
        failures += _attempted(facts.LinkToTargets(), experiments.no_signal)
    return failures


def _finding(suspicion: Suspicion, gain: Fact | None = None) -> Finding:
    """Words a suspicion. Its cure is named only with what that gained."""
    advice = suspicion.cure.advice if suspicion.cure else None
    cure = paragraph([advice, gain]) if advice and gain else None
    return Finding(suspicion.kind, paragraph(suspicion.reason), cure)


def _attempted(topic: Fact, look: Callable[[], Iterable[Suspicion]]) -> list[Suspicion]:
    """Returns what a check finds. One that fails says so, as silence would mean a healthy model."""
    found = []
    try:
        for suspicion in look():
            found.append(suspicion)
    except Exception as error:
        found.append(_not_checked(topic, error))
    return found


def _not_checked(topic: Fact, error: Exception) -> Suspicion:
    message = str(error).strip().partition("\n")[0]
    failure = facts.CheckFailed(topic=topic, error=type(error).__name__, message=message)
    return Suspicion("not-checked", [failure])
