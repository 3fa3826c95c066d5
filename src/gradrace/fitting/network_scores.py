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
from gradrace.engine.advance import Resources
from gradrace.fitting.copies import hashed
from gradrace.fitting.splits import FEWEST_ROWS_FOR_ONE_SPLIT, FOLDS, Folds, Split
from gradrace.models.predictor import Predictor
from gradrace.models.scoring import Evaluation
from gradrace.options import Options
from gradrace.problems.data import DataProblem
from gradrace.problems.network import NetworkProblem
from gradrace.racing.checked_lanes import CheckedLaneTrainer
from gradrace.racing.effort import USUAL_CHECKS, checks_for
from gradrace.racing.entrants import entrants_for
from gradrace.racing.halving import Halving
from gradrace.racing.network_race import NetworkRace
from gradrace.racing.ranking import Budget
from gradrace.racing.recipes import Lineup
from gradrace.racing.records import Record
from gradrace.rows.rows import Chunk, Rows

# Half of these are enough to choose by, and to score by.
MANY_HELD_OUT = 2000


def with_test_rows(
    problem: NetworkProblem, split: Split, options: Options
) -> tuple[NetworkProblem, Rows | None]:
    """Returns the problem to race, and any rows that are kept out of it to score the winner."""
    held_out = problem.held_out
    if not held_out or _is_one_run(problem, options):
        return problem, None
    test: Rows | None
    if not held_out.set_aside:
        folds = _folds(problem, split, options.seed)
        trains, chooses = next(folds.pickers(), (_none, _none))
        training, choosing = problem.training.where(trains), problem.training.where(chooses)
        test = held_out
    elif split == "time" or held_out.count >= MANY_HELD_OUT:
        middle = float(np.median(_order(split, held_out.first)))
        training = problem.training
        choosing = held_out.where(partial(_is_in_half, split, middle, False))
        test = held_out.where(partial(_is_in_half, split, middle, True))
    else:
        return problem, None
    if not (training and choosing and test):
        return problem, None
    return NetworkProblem(training, choosing, problem.task, problem.names), test


def _folds(problem: DataProblem, split: Split, seed: int) -> Folds:
    """Returns folds of the training rows, by another seed than that which held rows out."""
    return Folds.of(problem.training, FOLDS, split, len(problem.classes or ()), seed + 1)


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


def _is_in_half(split: Split, middle: float, later: bool, rows: Chunk) -> Array:
    """Returns a flag for each row of the later half, or else of the earlier one."""
    return np.asarray((_order(split, rows) >= middle) == later)


def has_chosen(race: NetworkRace, run: Record) -> bool:
    """Returns whether the held-out rows picked this run among others, or the step to keep."""
    return len(race.records) > 1 or run.entrant.label not in race.exempt


def cross_validated(
    problem: DataProblem, race: NetworkRace, run: Record, split: Split, resources: Resources
) -> Iterator[Evaluation]:
    """Yields a model of the run's recipe for each fold. The held-out rows still stop each one."""
    is_small = problem.rows_read < FEWEST_ROWS_FOR_ONE_SPLIT
    count = FOLDS if is_small or split == "groups" else 1
    pickers = islice(_folds(problem, split, run.seed).pickers(), count)
    for number, (trains, is_test) in enumerate(pickers):
        training, test = problem.training.where(trains), problem.training.where(is_test)
        if training and test:
            fold = NetworkProblem(training, problem.held_out, problem.task, problem.names)
            again = _trained_again(race, run, fold, resources, f"fold {number}")
            if not again.diverged:
                yield Evaluation(Predictor.of(fold, again.position), problem.loss, training, test)


def _trained_again(
    race: NetworkRace, run: Record, fold: NetworkProblem, resources: Resources, name: str
) -> Record:
    """Returns a run of the same recipe on the fold. `name` tells it apart in a checkpoint."""
    # The same number of steps keeps the schedule and the weight decay as they were chosen.
    ranking = race.ranking.on(fold, Budget(race.ranking.steps_of(run.setup), "steps"))
    if ranking.measure == "score":
        ranking = replace(ranking, measure="validation-loss")
    checks = checks_for(race.ranking, run.setup.batch_size, decides=True, fewest=USUAL_CHECKS)
    trainer = CheckedLaneTrainer(ranking, resources, None, checks, name)
    entrant = run.setup.alone([run.rate])
    exempt = [entrant.label] if run.entrant.label in race.exempt else []
    (again,) = Halving(trainer, Lineup(ranking, [entrant]), [run.seed], None, exempt).run()
    return again
