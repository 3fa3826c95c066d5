"""A linear model's default fit: what the loss and the penalty must learn, then the optimum."""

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
from gradrace.losses.catalog import (
    Squared,
)
from gradrace.losses.loss import Loss
from gradrace.models.predictor import Predictor
from gradrace.problems.linear import LinearProblem
from gradrace.problems.objective import Objective
from gradrace.rows.rows import Chunk
from gradrace.solvers.optimum import Optimum, find_optimum

if TYPE_CHECKING:
    from gradrace.tables.columns.encoding import ColumnEncoding

_MOST_MATCHED = 600


@dataclass(frozen=True)
class Solved:
    problem: LinearProblem
    # The problem's standard objective, with what was chosen.
    objective: Objective
    optimum: Optimum
    choice: PenaltyChoice | None

    @property
    def model(self) -> Predictor:
        return Predictor.of_standard(self.problem, self.optimum.weights)


@dataclass(frozen=True)
class Method:
    # None where the penalties are given.
    wanted: Wanted | None
    split: Split
    # Whether rows coincide by nature, so that a row's count stands for separate observations.
    natural: bool
    # Gives the place in a checkpoint for a part of the work.
    slot: Callable[[str], Slot | None]

    def solve(
        self, problem: LinearProblem, columns: Sequence[ColumnEncoding], start: Array | None = None
    ) -> Solved:
        objective, choice = self.settled(problem, columns)
        start = choice.weights if start is None and choice else start
        optimum = find_optimum(problem, start, self.slot("optimum"), objective)
        return Solved(problem, objective, optimum, choice)

    def to_score(
        self, problem: LinearProblem, columns: Sequence[ColumnEncoding], like: Solved
    ) -> Predictor:
        """A model that is only scored need not be the optimum to the last digit."""
        near, names = None, problem.names.columns
        if len(names) <= _MOST_MATCHED:
            # A level that only held-out rows have is no feature here.
            places = {
                name: at for at, name in enumerate(like.problem.names.columns[: _MOST_MATCHED * 2])
            }
            if all(name in places for name in names):
                kept = Numbered(len(places), np.array([places[name] for name in names]))
                near = problem.to_standard(like.model.narrowed(kept).point(problem))
        objective, choice = self.settled(problem, columns, near)
        weights = choice.weights if choice else None
        # Cross-validation had another delta, and under L1 no lane on all rows.
        if (
            weights is None
            or objective.l1_weights.any()
            or objective.loss != problem.loss
            or problem.loss.has_kink
        ):
            weights = find_optimum(problem, weights, self.slot("optimum"), objective).weights
        return Predictor.of_standard(problem, weights)

    def settled(
        self, problem: LinearProblem, columns: Sequence[ColumnEncoding], near: Array | None = None
    ) -> tuple[Objective, PenaltyChoice | None]:
        """Huber's delta and the penalty each depend on the other, so they take turns."""
        objective, loss = problem.standard_objective, problem.loss
        lacks_delta = loss.lacks_delta
        if self.wanted and (lacks_delta or loss.has_kink):
            pilot = self._chosen(problem, replace(objective, loss=Squared()), columns, Wanted("l2"))
            pilot_objective = replace(objective, penalties=pilot.penalties) if pilot else objective
            if loss.has_kink:
                # Cross-validation needs a smooth loss, and rounding this little hardly moves it.
                scale = residual_scale(objective, pilot.weights if pilot else None)
                loss = loss.smoothed(scale)
            else:
                loss = _with_delta(problem, pilot_objective, roughly=True)
        choice = None
        if self.wanted and (
            choice := self._chosen(
                problem, replace(objective, loss=loss), columns, self.wanted, near
            )
        ):
            objective = choice.applied(objective, self.wanted)
        if lacks_delta:
            objective = replace(objective, loss=_with_delta(problem, objective))
        return objective, choice

    def _chosen(
        self,
        problem: LinearProblem,
        objective: Objective,
        columns: Sequence[ColumnEncoding],
        wanted: Wanted,
        near: Array | None = None,
    ) -> PenaltyChoice | None:
        if (slot := self.slot(f"penalty for {objective.loss.name}")) and slot.earlier:
            return PenaltyChoice.restored(slot.earlier)
        if self.natural and isinstance(objective.rows, Chunk):
            objective = replace(objective, rows=_one_row_each(objective.rows))
        choice = choose_penalty(problem, objective, wanted, self.split, columns, near)
        if slot and choice:
            slot.write(choice.stored())
        return choice


def _with_delta(problem: LinearProblem, objective: Objective, roughly: bool = False) -> Loss:
    return replace(objective.loss, delta=huber_delta(problem, objective, roughly))


def _one_row_each(rows: Chunk) -> Chunk:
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
