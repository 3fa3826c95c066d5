"""The commands that repeat one run of a race, and nothing else."""

from gradrace.api.request import Request
from gradrace.base.messages import say
from gradrace.diagnosis.outcome import Outcome
from gradrace.problems.problem import Problem
from gradrace.racing.entrants import Setup, spec_text
from gradrace.rules.catalog import RULES


def for_one_run(
    request: Request, problem: Problem, setup: Setup, rate: float, seed: int
) -> Request:
    """Returns the request for a race that has only this setup, at this rate and seed."""
    rule = setup.rule
    # A user's own rule has no name that a command could give.
    is_users_own = rule and type(rule) not in RULES.values()
    named = spec_text(setup.optimizer.name, setup.optimizer.description())
    takes_batch_size = problem.rows and rule and type(rule) not in problem.fixed_batches
    return request.changed(
        optimizer=rule.with_rate(None) if rule and is_users_own else named,
        lr=rate if setup.has_rate else None,
        tune=False,
        schedule=None,
        batch_size=(setup.batch_size or "full") if takes_batch_size else None,
        seed=seed,
        seeds=1,
    )


def winning_recipe(request: Request, outcome: Outcome) -> tuple[str, str] | None:
    """Returns a sentence, and the command that trains the winner of a network's race alone.

    A race of a PyTorch model gives its own code instead.
    """
    race, run = outcome.network, outcome.winner
    if not (race and run and outcome.can_learn and request.options.verb == "race"):
        return None
    alone = for_one_run(request, outcome.problem, run.setup, run.rate, run.seed)
    # Under a budget a run hands back its best check, as the winner did, and not its last.
    alone = alone.changed(baseline=None, budget=None if run.entrant.label in race.exempt else 1)
    return say("To train the winning recipe alone:"), alone.command
