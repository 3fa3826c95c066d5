"""The words and signs that a page uses, explained."""

import re
from collections.abc import Iterable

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
_SIGNS = {
    "θ": "a parameter",
    "g": "its gradient",
    "η": "the learning rate",
    "γ": "gamma, the share of its speed that it keeps",
    "μ": "the share of its speed that it keeps",
    "β₁": "beta1, how slowly the mean gradient forgets",
    "β₂": "beta2, how slowly the mean squared gradient forgets",
    "ρ": "rho, how slowly a mean of squares forgets",
    "ε": "eps, a tiny number that prevents division by 0",
    "λ": "the weight decay",
    "ᵗ": "to the power of the step's number",
}


def words_in(cells: Iterable[str]) -> dict[str, str]:
    used = {re.sub(r"^best |:.*", "", cell) for cell in cells}
    return {word: meaning for word, meaning in _WORDS.items() if word in used}


def signs_in(optimizers: Iterable[Optimizer]) -> str:
    text = " ".join(optimizer.in_symbols() for optimizer in optimizers)
    known = "; ".join(f"{sign} is {meaning}" for sign, meaning in _SIGNS.items() if sign in text)
    return known and f"{known}. Other letters are what a rule remembers."
