"""`gradrace.torch.race`."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from gradrace.api.job import Job, Request, progress_line
from gradrace.api.result import Race
from gradrace.base.errors import InputError
from gradrace.base.wording import counted
from gradrace.diagnosis.outcome import Outcome
from gradrace.options import Options, documented
from gradrace.racing.entrants import spec_text
from gradrace.racing.ranking import Ranking
from gradrace.racing.search import Candidates, search
from gradrace.racing.stopping import Halving
from gradrace.report.race_text import About, about
from gradrace.rules.tracing import trace_step
from gradrace.torch.race.entrants import schedule_of, torch_entrants, without_matrix
from gradrace.torch.race.isolation import generators_of, seeded
from gradrace.torch.race.problem import TorchProblem
from gradrace.torch.race.trainer import TorchTrainer


@documented("torch.race")
def race(
    make_model: Callable[[], nn.Module],
    loss_fn: Callable[[Any, Any], Tensor],
    train_loader: Any,
    validation_loader: Any = None,
    *,
    epochs: int = 5,
    optimizer: Any = None,
    lr: ArrayLike | None = None,
    tune: bool = False,
    batch_size: int | str | Sequence[int | str] | None = None,
    schedule: str | Sequence[str] | None = None,
    rank_by: str | Callable[[nn.Module], float] | None = None,
    seed: int = 0,
    seeds: int = 1,
    halving: bool = True,
    split: Callable[[Any], tuple[Any, Any]] | None = None,
    device: Any = None,
    checkpoint: str | os.PathLike[str] | None = None,
    memory: int | str | None = None,
    report: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None = None,
    view: str | None = None,
    title: str | None = None,
) -> Race:
    """Races optimizers and learning rates on a PyTorch model. `winner.model` is trained.

    `make_model` gives a fresh model, and `loss_fn(output, target)` a batch's mean loss. Runs train
    on `train_loader`, and are judged on `validation_loader` if there is one. An optimizer is a
    name, a `gradrace.Rule`, or anything that is called as `make(params, lr=...)`.
    """
    options = Options.of("torch.race", locals())
    job, generators = (
        Job(Request(make_model, options)),
        generators_of(train_loader, validation_loader),
    )
    with seeded(options.seed, generators), torch.enable_grad(), progress_line() as progress:
        problem = TorchProblem(make_model, loss_fn, train_loader, validation_loader, split, device)
        ranking, entrants = Ranking.of(problem, options), torch_entrants(problem, options)
        if ranking.measure == "accuracy" and validation_loader is None:
            raise InputError("ranking by accuracy needs a validation_loader.")
        job.look.check_problem(problem, options.tune or any(each.lists for each in entrants))
        notes = without_matrix(entrants, problem.model(0))
        with job.resources(problem) as resources:
            trainer = TorchTrainer(ranking, problem, options, resources.checkpoint)
            candidates = Candidates.of(trainer, entrants, options.seed_range, options.tune)
            exempt = () if options.halving else [entrant.label for entrant in entrants]
            records = search(
                trainer, candidates, Halving(ranking, trainer.checks, exempt), progress
            )
    if all(record.error for record in records):
        raise records[0].error or InputError("every run failed.")
    outcome = Outcome(ranking, records, resources)
    result = Race(job.request, outcome, notes, lambda run, _: run.learnt.to(problem.device))
    for file in job.reports:
        result.save(file, **vars(job.look))
    return result


@about.register
def _about(problem: TorchProblem, outcome: Outcome) -> About:
    summary, held_out, ending = problem.summary(), problem.held_out_rows, []
    opening = [
        f"{problem.name}: {counted(problem.size, 'parameters')} on {problem.device}, "
        f"{counted(problem.rows, 'rows')}."
        + (f" {held_out:,} more are held out." if held_out else ""),
        f"Runs took turns, since {why}."
        if (why := summary["turns"])
        else "Runs trained side by side.",
        f"The training loss is always taken on the same {summary['loss_rows']:,} rows.",
    ]
    if run := outcome.winner:
        ending.append(f"Its optimizer: {problem.code(run.setup.optimizer, run.rate)}")
        if run.setup.rule and trace_step(run.setup.rule).reports_elsewhere:
            ending.append("Call the optimizer's eval() before you score or save the model.")
        if (schedule := schedule_of(run.setup.optimizer)).description():
            spec = spec_text(schedule.name, schedule.changed_settings())
            steps = outcome.ranking.budget.steps(problem, run.setup.batch_size)
            ending.append(
                f"Its scheduler, to step after each batch: "
                f"gradrace.torch.scheduler(optimizer, {spec!r}, {steps})"
            )
    return About(problem.name, opening, (), ending)
