"""The command that trains the winner of a network's race again, and nothing else."""

from gradrace.api.request import Request
from gradrace.base.messages import say
from gradrace.diagnosis.outcome import Outcome
from gradrace.racing.entrants import spec_text
from gradrace.rules.catalog import RULES


def winning_recipe(request: Request, outcome: Outcome) -> tuple[str, str] | None:
    """Returns a sentence and that command. A race of a PyTorch model gives its own code instead."""
    race, run = outcome.network, outcome.winner
    if not (race and run and outcome.can_learn and request.options.verb == "race"):
        return None
    rule = run.setup.rule
    assert rule
    is_built_in = type(rule) in RULES.values()
    has_own_batch = type(rule) in outcome.problem.fixed_batches
    alone = request.changed(
        optimizer=spec_text(rule.name, rule.description()) if is_built_in else rule.with_rate(None),
        lr=run.rate,
        tune=False,
        schedule=None,
        baseline=None,
        # Under a budget a run hands back its best check, as the winner did, and not its last.
        budget=None if run.entrant.label in race.exempt else 1,
        batch_size=None if has_own_batch else run.setup.batch_size or "full",
        seed=run.seed,
        seeds=1,
    )
    return say("To train the winning recipe alone:"), alone.command
