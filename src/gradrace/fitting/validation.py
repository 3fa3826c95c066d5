"""Cross-validation of a linear model under any penalty.

The model is fitted without each fold in turn, and on all rows. Each of these fits is a lane, and
the one on all rows comes last. Every loss is a sum over rows divided by the number of all rows, so
one penalty is the same prior in every lane.

L1 is solved here. Under L2 the lanes share their passes over the rows, in
`validation_expansion.py` or `validation_descent.py`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from gradrace.base.arrays import Array
from gradrace.problems.linear import LinearProblem
from gradrace.problems.objective import Objective
from gradrace.rows.rows import Chunk
from gradrace.solvers.optimum import find_optimum

# Returns each row's fold.
FoldOf = Callable[[Chunk], Array]

# A fit that is only scored may miss its optimum by this share of the loss.
_SHARE_LEFT = 1e-5


class FoldPlan(NamedTuple):
    """Says which rows are held out."""

    fold_of: FoldOf
    # So many folds are held out in turn. The others always train.
    used: int
    # How many independent rows of equal weight would tell as much as the table.
    rows: float
    # How many rows differ. That is more where a few of them have most of the weight.
    distinct_rows: float


@dataclass(frozen=True)
class FoldFits:
    """Every lane's fit under one penalty."""

    # The shape is (lanes, outputs, columns + 1).
    weights: Array
    # The mean loss on the held-out rows of all folds.
    held_out: float
    # Each lane's loss on its own rows, without the penalty, and its gradient.
    losses: Array
    gradients: Array | None = None
    # The diagonal of each lane's inverse Hessian, where that is a by-product.
    variances: Array | None = None


class Curvature(NamedTuple):
    """The second derivatives of the loss. For softmax they are the mean over the classes."""

    # A matrix for each lane, or only its diagonal where the matrix would cost too much.
    lanes: Array
    # The loss divided by this is a negative log-likelihood.
    dispersion: float


class Validation(ABC):
    """Fits and scores the lanes."""

    # The mean of xᵀx, where it is a by-product that the final solve can use.
    gram: Array | None = None

    def __init__(self, objective: Objective, plan: FoldPlan) -> None:
        self.objective, self.used = objective, plan.used
        self.rows, self.distinct_rows = plan.rows, plan.distinct_rows
        self.lanes, self.outputs = plan.used + 1, objective.outputs
        # The number of weights for each output, with the intercept.
        self.size = len(objective.penalties)
        self._shape = self.lanes, self.outputs, self.size
        self._fold_of: FoldOf = partial(_merging_unused, plan.fold_of, plan.used)
        if isinstance(objective.rows, Chunk):
            folds = self._fold_of(objective.rows)
            self._fold_of = lambda _: folds
        (sizes,) = objective.rows.total(partial(_fold_sizes, self._fold_of, plan.used))
        held_shares = sizes[:-1] / objective.rows.count
        self.held_share = float(held_shares.sum())
        self.training_shares = np.append(1 - held_shares, 1)

    @abstractmethod
    def solve(self, penalties: Array, start: FoldFits | None) -> FoldFits:
        """Returns the fits under the penalties, which have a row for each lane or one for all."""

    def nats_between(self, worse: FoldFits, better: FoldFits) -> float:
        """Returns the difference in the log-likelihood of the held-out rows."""
        dispersion = self.objective.loss.dispersion(better.held_out) or 1e-300
        return (worse.held_out - better.held_out) * self.rows * self.held_share / dispersion


class RidgeValidation(Validation):
    """Validates an L2 penalty, where the curvature says how well the data determine each weight."""

    # Whether the curvature is a matrix.
    has_matrix = True

    @abstractmethod
    def curvature(self, fits: FoldFits | None) -> Curvature:
        """Returns the curvature at these fits, or else at the start."""


class ByNewton(Validation):
    """Solves one lane after the other with the full solver, which L1's exact zeros need."""

    def __init__(
        self, objective: Objective, plan: FoldPlan, problem: LinearProblem, varies_l1: bool
    ) -> None:
        """The penalties that are tried stand for L1 or for L2. The other kind stays as it is."""
        super().__init__(objective, plan)
        self._problem, self._varies_l1 = problem, varies_l1
        self._training_and_held = [
            [
                objective.rows.where(partial(_on_side, self._fold_of, fold, is_held))
                for is_held in (False, True)
            ]
            for fold in range(self.used)
        ]

    def solve(self, penalties: Array, start: FoldFits | None) -> FoldFits:
        if self._varies_l1:
            penalised = replace(self.objective, l1_weights=penalties)
        else:
            penalised = replace(self.objective, penalties=penalties)
        plain = replace(penalised, penalties=0 * penalties, l1_weights=0 * penalties)
        weights, held_out = np.zeros(self._shape), 0.0
        for lane, (training, held) in enumerate(self._training_and_held):
            if training and held:
                near = start.weights[lane] if start else None
                without_fold = replace(penalised, rows=training)
                found = find_optimum(self._problem, near, None, without_fold, _SHARE_LEFT)
                weights[lane] = found.weights
                loss, _ = replace(plain, rows=held).at(found.weights)
                held_out += loss * (1 - self.training_shares[lane])
        # The lane on all rows only serves as a start for the final solve.
        weights[-1] = weights[:-1].mean(axis=0)
        return FoldFits(weights, held_out / self.held_share, np.zeros(0))


def _merging_unused(fold_of: FoldOf, used: int, rows: Chunk) -> Array:
    """Returns each row's fold, which is `used` for all rows that are never held out."""
    return np.minimum(fold_of(rows), used)


def _on_side(fold_of: FoldOf, fold: int, inside: bool, rows: Chunk) -> Array:
    return np.asarray((fold_of(rows) == fold) == inside)


def _fold_sizes(fold_of: FoldOf, used: int, rows: Chunk) -> list[Array]:
    weights = np.broadcast_to(rows.used_weights(), rows.count)
    return [np.bincount(fold_of(rows), weights, used + 1)]
