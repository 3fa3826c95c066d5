"""A race's budget and its measure, from the options."""

from collections.abc import Callable
from typing import Any

from gradrace.base.checks import to_whole_number
from gradrace.base.errors import InputError, suggest
from gradrace.problems.problem import Problem
from gradrace.racing.budget import Budget
from gradrace.racing.ranking import MEASURES

MOST_STEPS = 10**12
MOST_EPOCHS = 10**9
MOST_SEEDS = 1000


def seeds_for(seed: Any, seeds: Any) -> range:
    first = to_whole_number("--seed", seed, 0, 2**62)
    return range(first, first + to_whole_number("--seeds", seeds, 1, MOST_SEEDS))


def budget_for(problem: Problem, steps: Any, epochs: Any) -> Budget:
    if steps is not None and epochs is not None:
        raise InputError("give --steps or --epochs, not both.")
    if steps is not None:
        return Budget(to_whole_number("--steps", steps, 1, MOST_STEPS), "steps")
    if epochs is None:
        return Budget.default(problem)
    if not problem.rows:
        raise InputError("a formula has no rows, and so no epochs. Use --steps.")
    return Budget(to_whole_number("--epochs", epochs, 1, MOST_EPOCHS), "epochs")


def measure_for(problem: Problem, rank_by: str | Callable[..., float] | None) -> str:
    """`score` stands for the user's own function."""
    if callable(rank_by):
        if not problem.is_network:
            raise InputError("a function can rank networks only. Name a measure.")
        return "score"
    classes, held_out = map(problem.summary().get, ("classes", "validation_rows"))
    usual = (
        ("accuracy" if classes else "validation-loss")
        if problem.is_network and held_out
        else "loss"
    )
    measure = str(rank_by or usual).lower().replace("_", "-")
    if measure not in MEASURES:
        raise InputError(f"cannot rank by {rank_by!r}. {suggest(measure, MEASURES)}")
    if measure == "validation-loss" and not held_out:
        raise InputError("ranking by validation-loss needs data and --validation, such as 0.2.")
    if measure == "accuracy" and not classes:
        raise InputError("ranking by accuracy needs a target that holds classes.")
    return measure
