"""Sets up the problem and the trainer of a PyTorch race, runs it, and makes its result."""

import math
import sys
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn

from gradrace.api.job import Job
from gradrace.api.progress import watching
from gradrace.api.request import Request
from gradrace.api.result import Race
from gradrace.base.errors import InputError
from gradrace.base.messages import say
from gradrace.base.wording import wrapped
from gradrace.diagnosis.findings import Finding, explains_scores, kinds_to_ignore
from gradrace.diagnosis.outcome import Outcome
from gradrace.facts import checks as facts
from gradrace.facts.fact import Fact, paragraph, sentences
from gradrace.options import Options, in_keywords
from gradrace.racing.entrants import without_matrix
from gradrace.racing.floor import fell_below_floor
from gradrace.racing.model_settings import ModelSpace
from gradrace.racing.network_race import NetworkRace
from gradrace.racing.ranking import Budget, Ranking
from gradrace.racing.records import Record
from gradrace.racing.watching import watched
from gradrace.report.problem_text import about
from gradrace.torch.checks.check import STEPS, before_race
from gradrace.torch.checks.comparison import Comparison
from gradrace.torch.checks.data import CLEAR
from gradrace.torch.race.about import about_model
from gradrace.torch.race.entrants import torch_entrants
from gradrace.torch.race.models import Models
from gradrace.torch.race.problem import TorchProblem
from gradrace.torch.race.scoring import first_rows
from gradrace.torch.race.trainer import TorchTrainer
from gradrace.torch.workload.batches import repeatable
from gradrace.torch.workload.isolation import apart
from gradrace.torch.workload.training import Training
from gradrace.torch.workload.workload import Workload

# A loss below this share of the best constant's shows that a model has learnt something.
_LEARNT = 0.7
# Before a race says that nothing was learnt, it looks at so many held-out rows if it has them.
_TELLING_ROWS = 1000

about.register(TorchProblem, about_model)


def run_race(training: Training, options: Options, make_result: Callable[..., Race] = Race) -> Race:
    """Races optimizers on a user's training. `make_result` takes the arguments of `Race`."""
    began = time.monotonic()
    job, ignored = Job(Request(None, options)), kinds_to_ignore(options.ignore)
    with apart(options.seed, options.precision, *training.loaders) as precisions:
        most = options.steps and options.steps * options.accumulate
        train, held = repeatable(*training.loaders, most, options.memory)

        def workload_for(make_model: Any) -> Workload:
            given = options.split, options.device, precisions, options.seed
            return Workload(make_model, training.loss_fn, train, held, *given)

        if options.model_settings:
            space = ModelSpace(options.model_settings, options.seed)
            models = Models(training.make_model, space, workload_for)
            problem = TorchProblem(models.first, options, models)
        else:
            problem = TorchProblem(workload_for(training.make_model), options)
        outcome = _outcome(job, problem, began, ignored)
    assert outcome.network
    lineup = outcome.network.lineup
    notes = sentences([*training.notes, *problem.notes])
    notes += map(in_keywords, sentences(lineup.notes))
    notes += sentences(without_matrix(lineup.entrants, problem.tensors))
    if problem.models:
        runs = outcome.network.all_runs
        notes += sentences(problem.models.space.notes((run.setup.model, run.error) for run in runs))
        problem.models.keep_only([run.setup.model for run in runs if run.recall])
    result = make_result(job.request, outcome, notes, partial(_model, problem))
    for file in job.reports:
        result.save(file, **vars(job.picture))
    return result


def _first_findings(
    problem: TorchProblem, options: Options, ignored: Collection[str]
) -> tuple[list[Finding], float]:
    """Runs the checks. Returns their findings, and how many trainings their trials cost."""
    steps = Budget.of(problem, options).steps(problem, None)
    suspects = () if math.isfinite(problem.start_loss) else problem.scorer.probe
    batches = steps * problem.accumulate
    findings, taken = before_race(
        problem.workload, batches, _trial_steps(steps, options), suspects, ignored
    )
    for finding in findings:
        if finding.kind == "non-finite":
            raise InputError(
                "the loss or its gradient is not finite. {reason}", reason=finding.reason
            )
        # A long race need not be waited for.
        lines = wrapped(say("gradrace: {finding}", finding=finding))
        print(*lines, sep="\n", file=sys.stderr, flush=True)
    if suspects:
        raise InputError("the loss on the first batches is not finite in eval mode.")
    return findings, taken / steps / problem.accumulate


def _trial_steps(steps: int, options: Options) -> int:
    """Returns the length of a cure's trial, which is 0 if the runs or the budget are too small."""
    if options.budget and options.budget.trainings < 4 * options.seeds:
        return 0
    trial = min(STEPS, steps // 3)
    return trial if trial >= STEPS / 2 else 0


def _outcome(job: Job, problem: TorchProblem, began: float, ignored: Collection[str]) -> Outcome:
    """Checks the model, holds the race, and judges its leader."""
    options = job.request.options
    ranking = Ranking.of(problem, options)
    if ranking.measure == "accuracy" and not problem.held_out_rows:
        raise InputError("ranking by accuracy needs a validation_loader.")
    space = problem.models.space if problem.models else None
    entrants_of = partial(torch_entrants, problem, space.first if space else None)
    # A checkpoint from an earlier release must go on with the runs that that release planned.
    lineup = replace(job.release.lineup_class.of(ranking, options, entrants_of), models=space)
    job.picture.check_problem(problem, any(each.lists for each in lineup.entrants))
    exempt = () if options.halving else [entrant.label for entrant in lineup.entrants]
    findings, spent = _first_findings(problem, options, ignored)
    with job.resources(problem) as resources, watching(options) as progress:
        trainer = TorchTrainer(ranking, options, resources.checkpoint)
        later = partial(TorchTrainer, options=options, checkpoint=None, scores_once=True)
        slot = resources.slot("pace")
        found = NetworkRace.held(
            watched(trainer, progress), lineup, options, exempt, later, slot, progress, began, spent
        )
    if all(record.error and not fell_below_floor(record) for record in found.records):
        raise found.records[0].error or InputError("every run failed.")
    if run := found.leader:
        with suppress(KeyboardInterrupt):
            trainer.score_in_full(run)
            if not (explains_scores(findings, run) or found.halted or "no-signal" in ignored):
                findings += _no_signal(problem.for_model(run.setup.model), run, found.records)
    return Outcome.of_network(found, resources, findings)


def _no_signal(problem: TorchProblem, run: Record, records: Sequence[Record]) -> list[Finding]:
    """Returns a finding if the best run is no better than a constant on the held-out rows."""
    if not problem.held_out_rows:
        return []
    # A loss that is far below the constant's needs no further pass.
    if run.result.by("validation-loss") < _LEARNT * problem.constant_loss:
        return []
    workload, scorer = problem.workload, problem.scorer
    model = workload.model_with(run.learnt)
    held = Comparison.of(workload, model, list(scorer.in_parts(sampled=True)))
    if held and not _has_signal(problem, held) and scorer.is_sampled and held.rows < _TELLING_ROWS:
        # A small sample may hide a real gain in its noise.
        held = Comparison.of(workload, model, list(first_rows(scorer.in_parts(), _TELLING_ROWS)))
    if not held or _has_signal(problem, held):
        return []
    lowest = min(one.loss for each in records for one in each.readings if math.isfinite(one.loss))
    reason: list[Fact] = [
        facts.BestRunLearntNothing(rows=held.rows, loss=held.loss, constant=held.constant_loss)
    ]
    if lowest < _LEARNT * held.constant_loss:
        reason.append(facts.LowestTrainingLoss(loss=lowest))
    return [Finding("no-signal", paragraph(reason))]


def _has_signal(problem: TorchProblem, held: Comparison) -> bool:
    # The best of many runs on the same rows is lucky by more than the usual noise.
    is_linked = held.link > CLEAR + 1 and (held.gain.gain > 0 or problem.has_classes)
    return is_linked or held.beats_constant


def _model(problem: TorchProblem, _: Outcome, run: Record) -> nn.Module:
    with apart(run.seed, None):
        return problem.for_model(run.setup.model).workload.model_with(run.learnt)
