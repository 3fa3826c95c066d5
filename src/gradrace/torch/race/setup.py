"""Sets up the problem and the trainer of a PyTorch race, runs it, and makes its result."""

import time
from collections.abc import Callable, Collection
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
from gradrace.diagnosis.findings import explains_scores, kinds_to_ignore
from gradrace.diagnosis.outcome import Outcome
from gradrace.facts.fact import sentences
from gradrace.options import Options, in_keywords
from gradrace.racing.entrants import without_matrix
from gradrace.racing.floor import fell_below_floor
from gradrace.racing.model_settings import ModelSpace
from gradrace.racing.network_race import NetworkRace
from gradrace.racing.ranking import Ranking
from gradrace.racing.records import Record
from gradrace.report.problem_text import about
from gradrace.torch.race.about import about_model
from gradrace.torch.race.entrants import torch_entrants
from gradrace.torch.race.findings import findings_after, findings_before
from gradrace.torch.race.models import Models
from gradrace.torch.race.problem import TorchProblem
from gradrace.torch.race.trainer import TorchTrainer
from gradrace.torch.workload.isolation import isolated
from gradrace.torch.workload.reading import repeatable
from gradrace.torch.workload.training import Training
from gradrace.torch.workload.workload import Workload

about.register(TorchProblem, about_model)


def run_race(training: Training, options: Options, make_result: Callable[..., Race]) -> Race:
    """Races optimizers on a user's training. `make_result` takes the outcome, notes and models."""
    began = time.monotonic()
    job, ignored = Job(Request(None, options)), kinds_to_ignore(options.ignore)
    with isolated(options.seed, options.precision, *training.loaders) as precisions:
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
    result = make_result(outcome, notes, partial(_model, problem))
    for file in job.reports:
        result.save(file, **vars(job.picture))
    return result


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
    findings, spent = findings_before(problem, options, ignored)
    with job.resources(problem) as resources, watching(options) as progress:
        trainer = TorchTrainer(ranking, options, resources.checkpoint)
        later = partial(TorchTrainer, options=options, checkpoint=None, scores_once=True)
        slot = resources.slot("pace")
        found = NetworkRace.held(
            trainer, lineup, options, exempt, later, slot, progress, began, spent
        )
    if all(record.error and not fell_below_floor(record) for record in found.records):
        raise found.records[0].error or InputError("every run failed.")
    if run := found.leader:
        with suppress(KeyboardInterrupt):
            trainer.score_in_full(run)
            if not (explains_scores(findings, run) or found.halted or "no-signal" in ignored):
                findings += findings_after(problem.for_model(run.setup.model), run, found.records)
    return Outcome.of_network(found, resources, findings)


def _model(problem: TorchProblem, _: Outcome, run: Record) -> nn.Module:
    with isolated(run.seed, None):
        return problem.for_model(run.setup.model).workload.model_with(run.learnt)
