"""Scores a network on rows that chose nothing.

Its held-out rows pick its recipe and the step at which it stops, so its score on them is too
good. There are three ways out:

- A validation file only scores, and a fold of the training rows chooses.
- Where the held-out rows are many or are the latest, half of them choose and half score.
- Otherwise the winning recipe is trained again without a fold, and scored on that fold.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import islice

import numpy as np

from gradrace.base.arrays import Array
from gradrace.diagnosis.outcome import Outcome
from gradrace.fitting.copies import hashed
from gradrace.fitting.splits import FEWEST_ROWS_FOR_ONE_SPLIT, FOLDS, Folds, Split
from gradrace.models.predictor import Predictor
from gradrace.models.scoring import Evaluation
from gradrace.options import Options
from gradrace.problems.data import DataProblem
from gradrace.problems.supervised import problem_for
from gradrace.racing.entrants import entrants_for
from gradrace.racing.halving import Halving
from gradrace.racing.lanes import CheckedLaneTrainer, checks_for
from gradrace.racing.ranking import Budget
from gradrace.racing.recipes import Lineup
from gradrace.racing.records import Record
from gradrace.racing.search import search
from gradrace.rows.rows import Chunk, Rows

# Half of these are enough to choose by, and to score by.
MANY_HELD_OUT = 2000


def with_test_rows(
    problem: DataProblem, split: Split, options: Options
) -> tuple[DataProblem, Rows | None]:
    """Returns the problem to race, and any rows that are kept out of it to score the winner."""
    if not (held_out := problem.held_out) or _is_one_run(problem, options):
        return problem, None
    if not held_out.set_aside:
        classes = len(problem.classes or ())
        folds = Folds.of(problem.training, FOLDS, split, classes, options.seed + 1)
        training, choosing = map(problem.training.where, next(folds.pickers(), (_none, _none)))
        test: Rows | None = held_out
    elif split == "time" or held_out.count >= MANY_HELD_OUT:
        middle, training = float(np.median(_order(split, held_out.first))), problem.training
        choosing, test = (
            held_out.where(partial(_is_test, split, middle, x)) for x in (False, True)
        )
    else:
        return problem, None
    if not (training and choosing and test):
        return problem, None
    return problem_for(training, choosing, problem.task, problem.names), test


def _is_one_run(problem: DataProblem, options: Options) -> bool:
    """Returns whether the user fixed the whole recipe, which leaves nothing to choose."""
    first, *others = entrants_for(problem, options)
    is_single = not others and first.setup_count == len(first.rates or ()) == 1
    return is_single and bool(options.steps or options.epochs) and not options.budget


def _none(rows: Chunk) -> Array:
    return np.zeros(rows.count, bool)


def _order(split: Split, rows: Chunk) -> Array:
    """Returns a number for each row, which is the same for rows that must stay together."""
    return rows.split_keys if split == "time" else hashed(rows.split_keys, 2**32)


def _is_test(split: Split, middle: float, wanted: bool, rows: Chunk) -> Array:
    return np.asarray((_order(split, rows) >= middle) == wanted)


def has_chosen(outcome: Outcome, run: Record) -> bool:
    """Returns whether the held-out rows picked this run among others, or the step to keep."""
    assert outcome.network
    return len(outcome.records) > 1 or run.entrant.label not in outcome.network.exempt


def cross_validated(outcome: Outcome, run: Record, split: Split) -> Iterator[Evaluation]:
    """Yields a model of the run's recipe for each fold. The held-out rows still stop each one."""
    problem = outcome.problem
    assert isinstance(problem, DataProblem)
    rows, classes = problem.training, len(problem.classes or ())
    folds = Folds.of(rows, FOLDS, split, classes, run.seed + 1)
    is_small = problem.rows_read < FEWEST_ROWS_FOR_ONE_SPLIT
    pickers = islice(folds.pickers(), FOLDS if is_small or split == "groups" else 1)
    for number, (trains, is_test) in enumerate(pickers):
        if (training := rows.where(trains)) and (test := rows.where(is_test)):
            fold = problem_for(training, problem.held_out, problem.task, problem.names)
            again = _trained_again(outcome, run, fold, f"fold {number}")
            if not again.diverged:
                yield Evaluation(Predictor.of(fold, again.position), problem.loss, training, test)


def _trained_again(outcome: Outcome, run: Record, problem: DataProblem, name: str) -> Record:
    assert outcome.network
    ranking, size = outcome.ranking, run.setup.batch_size
    # The same number of steps keeps the schedule and the weight decay as they were chosen.
    budget = Budget(ranking.budget.steps(outcome.problem, size), "steps")
    measure = "validation-loss" if ranking.measure == "score" else ranking.measure
    checks = checks_for(ranking, size, decides=True, fewest=10)
    ranking = replace(ranking, problem=problem, budget=budget, measure=measure)
    trainer = CheckedLaneTrainer(ranking, outcome.resources, None, checks, name)
    entrant = run.setup.alone([run.rate])
    exempt = [entrant.label] if run.entrant.label in outcome.network.exempt else []
    halving = Halving(trainer, Lineup(ranking, [entrant], None, False), [run.seed], None, exempt)
    return search(trainer, halving.first(), halving, None)[0]
