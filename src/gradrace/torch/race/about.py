"""What the report of a PyTorch race says about the model and its rows."""

from collections.abc import Iterator

from gradrace.diagnosis.outcome import Outcome
from gradrace.facts import torch_races as facts
from gradrace.facts.fact import Fact, paragraph
from gradrace.report.problem_text import About
from gradrace.torch.race.problem import TorchProblem


def about_model(problem: TorchProblem, outcome: Outcome) -> About:
    """Returns the report's opening, and the winner's recipe if there is a winner."""
    name = problem.workload.name
    opening = [paragraph(_model_and_rows(problem)), paragraph(_checks(problem))]
    if not (outcome.winner and outcome.can_learn):
        return About(name, opening)
    return About(name, opening, code=("Its recipe:", outcome.recipe(outcome.winner) or ""))


def _model_and_rows(problem: TorchProblem) -> Iterator[Fact]:
    summary = problem.summary()
    headline: type[facts.ModelOnRows]
    if problem.size < problem.parameters:
        headline = facts.PartlyFrozenOnRows if summary["rows"] else facts.PartlyFrozenOnStream
    else:
        headline = facts.ModelOnRows if summary["rows"] else facts.ModelOnStream
    yield headline(
        name=summary["name"],
        parameters=problem.parameters,
        trained=problem.size,
        device=summary["device"],
        rows=problem.rows,
    )
    if problem.held_out_rows:
        yield facts.RowsHeldOut(rows=problem.held_out_rows)
    if problem.adapted_shapes:
        yield facts.Adapted()
    elif problem.is_pretrained:
        yield facts.Pretrained()


def _checks(problem: TorchProblem) -> Iterator[Fact]:
    summary = problem.summary()
    training, held_out = summary["loss_rows"], summary["checked_rows"]
    if held_out < problem.held_out_rows:
        yield facts.CheckedOnSample(training=training, held_out=held_out)
    else:
        yield facts.CheckedOnTraining(training=training)
    if not summary["turns"]:
        yield facts.SideBySide()
