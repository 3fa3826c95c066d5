"""A linear model's default fit: it chooses the penalty and Huber's threshold, and then solves."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from gradrace.base.arrays import Array, Numbered
from gradrace.engine.checkpoint import Slot
from gradrace.fitting.copies import hashed
from gradrace.fitting.penalties import PenaltyChoice, Wanted, choose_penalty
from gradrace.fitting.robust import huber_delta, residual_scale
from gradrace.fitting.splits import Split, separate_observations
from gradrace.losses.catalog import Squared
from gradrace.losses.loss import Loss
from gradrace.models.predictor import Predictor
from gradrace.problems.linear import LinearProblem
from gradrace.problems.objective import Objective
from gradrace.rows.rows import Chunk, Rows
from gradrace.solvers.optimum import Optimum, find_optimum, optimum_without

if TYPE_CHECKING:
    from gradrace.tables.columns.encoding import ColumnEncoding

# Up to so many features are matched by name, to start one fit from another.
_MOST_MATCHED = 600
# A strength that is chosen on so many rows owes next to nothing to any one fold.
_ROWS_FOR_A_STRENGTH = 50
# A fold's model may miss its optimum by this share of the loss.
_ROUGHLY = 1e-5


@dataclass(frozen=True)
class Solved:
    """A linear model at its optimum."""

    problem: LinearProblem
    # The problem's standard objective, with the penalty and the threshold that were chosen.
    objective: Objective
    optimum: Optimum
    choice: PenaltyChoice | None

    @property
    def model(self) -> Predictor:
        return Predictor.of_standard(self.problem, self.optimum.weights)

    def without_held_out(self, split: LinearProblem) -> Predictor | None:
        """Returns the model at this penalty without a split's held-out rows, if that is quick."""
        whole, held = self.problem.training, split.held_out
        if not (isinstance(whole, Chunk) and isinstance(held, Chunk)):
            return None
        # Another encoding has other features, and a split in time leaves further rows out.
        if held.features is not whole.features or split.rows + held.count != whole.count:
            return None
        weights = optimum_without(self.objective, self.optimum, held)
        return None if weights is None else Predictor.of_standard(self.problem, weights)


@dataclass(frozen=True)
class Method:
    """How a linear model is fitted, on all rows and on each split alike."""

    # The penalty to choose, or None where the user gave it.
    wanted: Wanted | None
    split: Split
    # Whether rows coincide by nature, so that a row's count stands for separate observations.
    natural: bool
    # Returns the place in a checkpoint for the part of the work with this name.
    slot: Callable[[str], Slot | None]

    def solve(
        self, problem: LinearProblem, columns: Sequence[ColumnEncoding], start: Array | None = None
    ) -> Solved:
        """Returns the optimum. A `start` only saves steps."""
        objective, choice = self.settled(problem, columns)
        if start is None and choice:
            start = choice.weights
        optimum = find_optimum(problem, start, self.slot("optimum"), objective)
        return Solved(problem, objective, optimum, choice)

    def to_score(
        self, problem: LinearProblem, columns: Sequence[ColumnEncoding], like: Solved
    ) -> Predictor:
        """Returns a split's model, which is only scored and need not be exact to the last digit.

        `like` is the fit on all rows.
        """
        if not self.wanted and (model := like.without_held_out(problem)):
            return model
        near = _weights_from(like, problem)
        objective, choice = self.settled(problem, columns, near)
        # Cross-validation's fit serves as it is, unless it had another loss or, under L1, no lane
        # on all rows.
        has_other_loss = objective.loss != problem.loss or problem.loss.has_kink
        if choice and not (has_other_loss or objective.l1_weights.any()):
            return Predictor.of_standard(problem, choice.weights)
        # Without a penalty, rows that separate would keep what the start knew of held-out rows.
        start = choice.weights if choice else near if objective.penalties.any() else None
        found = find_optimum(problem, start, self.slot("optimum"), objective)
        return Predictor.of_standard(problem, found.weights)

    def without_fold(
        self, solved: Solved, training: Rows, columns: Sequence[ColumnEncoding], count: float
    ) -> Predictor:
        """Returns the solved model as it would be on these rows alone, of `count` in all.

        The penalty stays, unless it has so many strengths that it could remember the other rows.
        """
        whole, objective = solved.problem, solved.objective
        strengths = len(np.unique(solved.choice.strengths)) if solved.choice else 0
        if strengths > max(count / _ROWS_FOR_A_STRENGTH, 1):
            return self.to_score(
                LinearProblem(training, None, whole.task, whole.names), columns, solved
            )
        objective = replace(
            objective, rows=training.with_scaling(objective.rows.scaling), gram=None
        )
        found = find_optimum(whole, solved.optimum.weights, None, objective, _ROUGHLY)
        return Predictor.of_standard(whole, found.weights)

    def settled(
        self, problem: LinearProblem, columns: Sequence[ColumnEncoding], near: Array | None = None
    ) -> tuple[Objective, PenaltyChoice | None]:
        """Returns the objective with its penalty and Huber's threshold, and the penalty's record.

        Each of the two depends on the other. So the penalty is chosen under a rough threshold, and
        the exact threshold is then found under that penalty.
        """
        objective, choice = problem.standard_objective, None
        if self.wanted:
            to_validate = replace(objective, loss=self._loss_to_validate(problem, columns))
            choice = self._choose(problem, to_validate, columns, self.wanted, near)
            if choice:
                objective = choice.applied(objective, self.wanted)
        if problem.loss.lacks_delta:
            objective = replace(objective, loss=_with_delta(problem, objective))
        return objective, choice

    def _loss_to_validate(self, problem: LinearProblem, columns: Sequence[ColumnEncoding]) -> Loss:
        """Returns the loss with no kink and no open threshold, from a least-squares pilot fit."""
        objective, loss = problem.standard_objective, problem.loss
        if not (loss.lacks_delta or loss.has_kink):
            return loss
        pilot = self._choose(problem, replace(objective, loss=Squared()), columns, Wanted("l2"))
        if loss.has_kink:
            # Rounding the kink on the scale of the residuals hardly moves the optimum.
            return loss.smoothed(residual_scale(objective, pilot.weights if pilot else None))
        if pilot:
            objective = replace(objective, penalties=pilot.penalties)
        return _with_delta(problem, objective, roughly=True)

    def _choose(
        self,
        problem: LinearProblem,
        objective: Objective,
        columns: Sequence[ColumnEncoding],
        wanted: Wanted,
        near: Array | None = None,
    ) -> PenaltyChoice | None:
        """Returns the penalty that the checkpoint holds, or else chooses one and stores it."""
        slot = self.slot(f"penalty for {objective.loss.name}")
        if slot and slot.earlier:
            return PenaltyChoice.restored(slot.earlier)
        if self.natural and isinstance(objective.rows, Chunk):
            objective = replace(objective, rows=one_row_each(objective.rows))
        choice = choose_penalty(problem, objective, wanted, self.split, columns, near)
        if slot and choice:
            slot.write(choice.stored())
        return choice


def _weights_from(solved: Solved, problem: LinearProblem) -> Array | None:
    """Returns the solved weights for another problem, or None if its features cannot be matched."""
    names = problem.names.columns
    if len(names) > _MOST_MATCHED:
        return None
    # A split has fewer features, since it lacks the levels that only its held-out rows have.
    solved_names = solved.problem.names.columns[: 2 * _MOST_MATCHED]
    places = {name: at for at, name in enumerate(solved_names)}
    if not all(name in places for name in names):
        return None
    kept = Numbered(len(places), np.array([places[name] for name in names]))
    return problem.to_standard(solved.model.narrowed(kept).point(problem))


def _with_delta(problem: LinearProblem, objective: Objective, roughly: bool = False) -> Loss:
    """Returns the objective's loss with the threshold that suits its residuals."""
    return replace(objective.loss, delta=huber_delta(problem, objective, roughly))


def one_row_each(rows: Chunk) -> Chunk:
    """Returns a table of counts with a row for each observation."""
    if rows.weights is None or not (found := separate_observations(rows)):
        return rows
    places, shares = found
    return replace(
        rows,
        features=rows.features[places],
        targets=rows.targets[places],
        subset=None,
        weights=rows.weights[places] * shares,
        tags=np.column_stack([hashed(np.arange(len(places))), places]),
        counts=None,
    )
