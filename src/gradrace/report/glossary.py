"""Explains the words of a page's ranking, and the signs in its update rules."""

from collections.abc import Iterable

from gradrace.base.messages import say
from gradrace.diagnosis.outcome import Outcome
from gradrace.racing.standings import Standing
from gradrace.report.race_text import sections
from gradrace.rules.rule import Optimizer

_WORDS = {
    "lr": "The learning rate: the factor on each step.",
    "rates that work": "The lowest and highest rate that got almost as far as the best one. "
    "The wider they lie apart, the less tuning it needs.",
    "steps": "How many it took until its loss stayed at its final level.",
    "epochs": "Passes over all rows, until its loss stayed at its final level.",
    "minimum": "It ended at a minimum, and that was checked.",
    "slow": "It was still on its way when its steps ran out.",
    "oscillating": "It bounces around, so a smaller or decaying rate would get closer.",
    "saddle": "It rests where the ground is level, though some direction leads further down.",
    "diverged": "Its steps were so large that the loss grew.",
    "unbounded": "The function falls without limit.",
    "undecided": "No check could tell.",
    "dropped": "It fell behind, and was stopped early to save time.",
    "gd": "Gradient descent: each step uses all rows.",
    "sgd": "Stochastic gradient descent: each step uses one row.",
    "mbgd": "Mini-batch gradient descent: each step uses a few rows.",
}
# A network's runs are scored at checks on the way, and the table has the check that counts.
_WORDS_OF_A_NETWORK = {
    "steps": "How many it had taken when the scores beside it were measured. A run that goes on "
    "may get worse, so this can be before its end.",
    "epochs": "How many passes over all rows it had made when the scores beside it were measured. "
    "A run that goes on may get worse, so this can be before its end.",
}
_SIGNS = {
    "θ": "θ is a parameter",
    "g": "g is its gradient",
    "η": "η is the learning rate",
    "γ": "γ is gamma, the share of its speed that it keeps",
    "μ": "μ is the share of its speed that it keeps",
    "β₁": "β₁ is beta1, how slowly the mean gradient forgets",
    "β₂": "β₂ is beta2, how slowly the mean squared gradient forgets",
    "ρ": "ρ is rho, how slowly a mean of squares forgets",
    "ε": "ε is eps, a tiny number that prevents division by 0",
    "λ": "λ is the weight decay",
    "ᵗ": "ᵗ is to the power of the step's number",
}


def words_in(outcome: Outcome) -> dict[str, str]:
    """Returns the meanings of the columns, verdicts and optimizers in a race's ranking."""
    standings = [standing for _, section in sections(outcome) for standing in section]
    # An entrant's label is an optimizer's name, and then any settings after a colon.
    used = {"lr", *(standing.entrant.label.partition(":")[0] for standing in standings)}
    if outcome.diagnosis.unbounded:
        used |= {"steps", *(outcome.diagnosis.verdict(run).name for run in outcome.shown)}
    else:
        if outcome.baseline:
            standings.append(Standing(outcome.baseline.typical.entrant, outcome.baseline))
        used |= {"rates that work", outcome.ranking.budget.unit}
        used |= {_ending(outcome, standing) for standing in standings}
    words = _WORDS | _WORDS_OF_A_NETWORK if outcome.network else _WORDS
    return {say(word): say(meaning) for word, meaning in words.items() if word in used}


def _ending(outcome: Outcome, standing: Standing) -> str:
    """Returns the name of the way in which an entrant's best run ended."""
    if not standing.best or standing.best.order.unsound:
        return "failed" if standing.entrant.label in outcome.errors else "diverged"
    run = standing.best.typical
    return "dropped" if run.fate == "dropped" else outcome.diagnosis.verdict(run).name


def signs_in(optimizers: Iterable[Optimizer]) -> str:
    """Returns the key to the signs in these optimizers' update rules. It may be empty."""
    formulas = " ".join(optimizer.in_symbols() for optimizer in optimizers)
    meanings = [say(meaning) for sign, meaning in _SIGNS.items() if sign in formulas]
    if not meanings:
        return ""
    return say("{key:semicolons}. Other letters are what a rule remembers.", key=meanings)
