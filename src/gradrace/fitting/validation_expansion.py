"""Cross-validation of an L2 penalty from each fold's Hessian, with no further pass for a fit."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from gradrace.base.arrays import Array
from gradrace.fitting.validation import Curvature, FoldFits, FoldOf, FoldPlan, RidgeValidation
from gradrace.losses.loss import Loss
from gradrace.problems.objective import Objective, expansion
from gradrace.rows.rows import Chunk
from gradrace.solvers.positive_definite import Inverses

# The centre of the expansion moves for as long as that gains this much log-likelihood.
_NATS_TO_RECENTRE = 0.2
_MOST_NEWTON_STEPS = 30
_STEP_LENGTHS = 0.25 ** np.arange(20)
# These keep a system regular. Softmax needs more, since it is blind to a shift of all classes.
_JITTER, _SOFTMAX_JITTER = 1e-13, 1e-9

_InFolds = Callable[[Chunk], list[Chunk | None]]


class _Quadratics(NamedTuple):
    """Several losses, each expanded to second order about the same centre."""

    values: Array
    gradients: Array
    hessians: Array

    def after(self, moves: Array) -> Array:
        """Returns each loss after its own move from the centre."""
        curved = (self.hessians @ moves[..., None])[..., 0]
        changes = ((self.gradients + curved / 2) * moves).sum(axis=1)
        return np.asarray((self.values + changes).clip(0))


class ByExpansion(RidgeValidation):
    """One pass gives each fold's loss as a quadratic, and every fit follows from those.

    For least squares that is exact. Another loss is expanded about its first optimum on all rows.
    Where the rows far outnumber the weights, every other fit lies near that.
    """

    def __init__(self, objective: Objective, plan: FoldPlan, start: Array) -> None:
        super().__init__(objective, plan)
        self._in_folds: _InFolds = partial(_in_folds, self._fold_of, self.used)
        if isinstance(objective.rows, Chunk):
            # The folds are kept, so that their scaled blocks are too.
            folds = self._in_folds(objective.rows)
            self._in_folds = lambda _: folds
        self._expand(start)
        if objective.loss.is_quadratic:
            self.gram = self._training.hessians[-1] / 2

    def solve(self, penalties: Array, start: FoldFits | None) -> FoldFits:
        penalties = np.broadcast_to(penalties, (self.lanes, self.size))
        fits = self._solve_quadratics(penalties)
        if start is None and not self.objective.loss.is_quadratic:
            for _ in range(_MOST_NEWTON_STEPS):
                if not self._recentre(penalties[-1], fits):
                    break
                fits = self._solve_quadratics(penalties)
        return fits

    def curvature(self, fits: FoldFits | None) -> Curvature:
        hessians, outputs = self._training.hessians, self.outputs
        if outputs > 1:
            blocks = hessians.reshape(self.lanes, outputs, self.size, outputs, self.size)
            return Curvature(np.einsum("loioj->lij", blocks) / (outputs - 1), 1.0)
        if fits and self.objective.loss.is_quadratic:
            return Curvature(hessians, self.objective.loss.dispersion(float(fits.losses[-1])))
        return Curvature(hessians, self._dispersion)

    def _solve_quadratics(self, penalties: Array) -> FoldFits:
        penalties, centre = np.tile(penalties, self.outputs), self.centre.ravel()
        jitter = _JITTER if self.outputs == 1 else _SOFTMAX_JITTER
        inverses = Inverses.of(self._training.hessians, penalties + jitter)
        moves = inverses.times(-(self._training.gradients + penalties * centre))
        return FoldFits(
            (centre + moves).reshape(self._shape),
            float(self._held.after(moves[:-1]).sum() / self.held_share),
            self._training.after(moves),
            variances=inverses.diagonals if self.outputs == 1 else None,
        )

    def _recentre(self, penalties: Array, fits: FoldFits) -> bool:
        """Moves the centre towards the fit on all rows. Returns False if it is near enough."""

        def penalised(loss: float, weights: Array) -> float:
            return loss + float((penalties * weights**2).sum()) / 2

        centre, target = self.centre, fits.weights[-1]
        before = penalised(self._training.values[-1], centre)
        gain = before - penalised(fits.losses[-1], target)
        if not gain * self.rows / self._dispersion > _NATS_TO_RECENTRE:
            return False
        for length in _STEP_LENGTHS:
            self._expand(centre + length * (target - centre))
            if penalised(self._training.values[-1], self.centre) < before:
                break
        return True

    def _expand(self, centre: Array) -> None:
        rows, loss = self.objective.rows, self.objective.loss
        sums = rows.total(partial(_expansions, self._in_folds, loss, centre))
        *terms, squared_slopes = (total / rows.count for total in sums)
        self.centre = centre
        self._held = _Quadratics(*(by_fold[:-1] for by_fold in terms))
        self._training = _Quadratics(*map(_by_lane, terms))
        # The intercept's entry is the mean curvature of a row.
        diagonal = self._training.hessians[-1].diagonal()
        dispersion = float(squared_slopes.sum() / (diagonal[-1] or diagonal.mean()))
        self._dispersion = 1.0 if loss.has_classes else max(dispersion, 1e-30)


def _by_lane(by_fold: Array) -> Array:
    """Returns the sum without each used fold, and then the whole sum."""
    left_out = by_fold.copy()
    left_out[-1] = 0
    return np.asarray(by_fold.sum(axis=0) - left_out)


def _in_folds(fold_of: FoldOf, used: int, rows: Chunk) -> list[Chunk | None]:
    """Returns the rows of each used fold, and then those that are never held out."""
    folds = fold_of(rows)
    if rows.weights is not None:
        # Their weights stay on the scale of all rows.
        rows = replace(rows, mean_weight=1 / rows.weight_factor)
    return [rows.where(partial(_is_in, folds, fold)) for fold in range(used + 1)]


def _is_in(folds: Array, fold: int, _: Chunk) -> Array:
    return np.asarray(folds == fold)


def _expansions(in_folds: _InFolds, loss: Loss, weights: Array, rows: Chunk) -> list[Array]:
    """Returns the four sums of `expansion`, each with an entry for every fold."""
    empty = 0.0, np.zeros(weights.size), np.zeros((weights.size, weights.size)), 0.0
    by_fold = [expansion(loss, weights, fold) if fold else empty for fold in in_folds(rows)]
    return [np.array(term) for term in zip(*by_fold, strict=True)]
