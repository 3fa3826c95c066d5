"""One Newton step on a linear model's objective, by the cheapest way that is accurate."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from gradrace.base.arrays import Array
from gradrace.problems.objective import Objective
from gradrace.rows.rows import Rows
from gradrace.solvers.lasso import lasso_move, wide_lasso_move
from gradrace.tracing.intervals import EPS

MOST_MATRIX_SIZE, _SMALL_MATRIX = 2000, 500
_MOST_HESSIAN_WORK = 1e11
_MOST_SPARSE_MATRIX_WORK = 1e10
_MOST_PRODUCTS = 20_000
_MOST_PRODUCT_WORK = 1e12
_MOST_CROWDING = 25.0


def is_wide(rows: Rows) -> bool:
    """Whether a matrix of columns by columns would cost much more than passes over the rows do."""
    costly = rows.first.is_sparse and rows.count * rows.columns**2 > _MOST_SPARSE_MATRIX_WORK
    return rows.columns >= MOST_MATRIX_SIZE or costly


def penalty_spares_matrix(rows: Rows, most_columns: float) -> bool:
    """Whether, under L2, passes over the rows cost less than solving with a matrix does."""
    return rows.columns >= most_columns or (rows.first.is_sparse and rows.columns > _SMALL_MATRIX)


def crowding(rows: Rows) -> float:
    """How many columns share each row. One column's curvature overstates theirs by as much."""
    return min(max(rows.columns / rows.count, 1.0), _MOST_CROWDING)


@dataclass(frozen=True)
class Basis:
    """Directions in which rows and penalty together have a curvature of 1, and do not interact."""

    # None where the matrix would be large, so that the columns themselves must serve.
    directions: Array | None
    # The penalty's part of that 1.
    penalties: Array

    @classmethod
    def of(cls, objective: Objective) -> "Basis":
        penalties = objective.penalties
        rows = objective.rows
        # A penalty keeps conjugate gradients quick, and there are no more steps than rows.
        most_columns = max(rows.count, _SMALL_MATRIX) + 1
        if is_wide(rows) or (penalties[:-1].all() and penalty_spares_matrix(rows, most_columns)):
            return cls(None, penalties)
        stacked = np.vstack([objective.root, np.diag(np.sqrt(penalties))[penalties > 0]])
        # A huge penalty on one column must not hide the others.
        scales = (1 + penalties) ** -0.5
        _, sizes, axes = np.linalg.svd(stacked * scales, full_matrices=False)
        kept = (
            sizes > np.linalg.norm(axes * scales * _rounding(objective), axis=1) + 1e-14 * sizes[0]
        )
        directions = (axes[kept] * scales).T / sizes[kept]
        if not penalties.any():
            return cls(directions, np.zeros(kept.sum()))
        shares, turn = np.linalg.eigh(directions.T * penalties @ directions)
        return cls(directions @ turn, np.clip(shares, 0, 1))

    def into(self, gradient: Array) -> Array:
        return gradient if self.directions is None else gradient @ self.directions

    def within(self, weights: Array) -> Array | None:
        """Without a penalty, the smallest weights that give the same scores."""
        if (axes := self.directions) is None:
            return None
        return np.asarray(weights @ axes / (axes**2).sum(axis=0) @ axes.T)

    def out_of(self, move: Array) -> Array:
        return move if self.directions is None else move @ self.directions.T


def _rounding(objective: Objective) -> Array:
    """Each standardised column's rounding error. A direction no larger holds no information."""
    scaling = objective.rows.scaling
    return np.append(EPS * (1 + np.abs(scaling.centres * scaling.factors)), 0.0)


class NewtonSteps:
    """Newton steps: from the Hessian where that is cheap, and else by conjugate gradients."""

    def __init__(self, objective: Objective, effort: float, products: int = 0) -> None:
        """Given a number of `products`, it tries with those alone, and makes no matrix."""
        is_plain = objective.l1_weights.any() or products
        basis = Basis(None, objective.penalties) if is_plain else Basis.of(objective)
        self.objective, self.basis, self._hessian = objective, basis, np.zeros(0)
        size, rows = objective.outputs * len(basis.penalties), objective.rows.count
        small = size <= MOST_MATRIX_SIZE and rows * size**2 <= _MOST_HESSIAN_WORK
        self.dense = basis.directions is not None and small
        # Set once it takes conjugate gradients, for which the last digits are not worth a step.
        self.costly, self._is_trial = False, bool(products)
        self._diagonal: Array | None = None
        self.products_left = products or int(min(_MOST_PRODUCTS, _MOST_PRODUCT_WORK / effort + 100))

    def stored(self) -> dict[str, Array]:
        return {"hessian": self._hessian, "counts": np.array([self.costly, self.products_left])}

    def restore(self, stored: Mapping[str, Array]) -> None:
        self._hessian, (costly, self.products_left) = stored["hessian"], stored["counts"].tolist()
        self.costly = bool(costly)

    def move(self, weights: Array, gradient: Array, left: float) -> tuple[Array, bool]:
        """The step, and whether it was solved well enough to say what is left to gain.

        `left` is that share of the value, as the last step saw it.
        """
        objective, basis, rough = self.objective, self.basis, left > 1e-3
        if (
            objective.l1_weights.any()
            and objective.rows.first.is_sparse
            and is_wide(objective.rows)
        ):
            self.costly = True
            accuracy = 0.1 if rough else 0.01
            move, solved = wide_lasso_move(
                objective, weights, gradient, accuracy, self._conjugate_gradients
            )
            return move, solved and not rough
        if objective.l1_weights.any():
            return lasso_move(objective, weights, gradient)
        downhill = -basis.into(gradient)
        if objective.loss.is_quadratic and basis.directions is not None:
            return basis.out_of(downhill / (2 - basis.penalties)), True
        if self.dense:
            # So near the end, a smooth loss with a penalty has all but its final Hessian.
            if left > 1e-7 or not objective.penalties.any() or objective.loss.curvature_jumps:
                exact = objective.hessian(weights, basis.directions)
                self._hessian = exact + np.diag(1e-12 * exact.diagonal() + 1e-18)
            move = np.linalg.solve(self._hessian, downhill.ravel()).reshape(downhill.shape)
            return basis.out_of(move), True
        self.costly = True
        # Standardised dense columns keep much the same shares of the curvature.
        if self._diagonal is None or not self._is_trial:
            self._diagonal = objective.diagonal(weights)
        product, curvatures = objective.hessian_product(weights), self._diagonal
        typical = curvatures[:, -1].mean()
        # A rare column's own curvature may be all but 0, and would then misjudge the step.
        diagonal = (
            curvatures + typical / 100
            if basis.directions is None
            else typical * (1 - basis.penalties)
        )
        if objective.penalties.any() and basis.directions is None:
            diagonal[:, :-1] /= crowding(objective.rows)
        # Without a penalty, a small residual may hide a long way along a flat direction.
        fine, rough = (1e-3, left > 1e-6) if objective.penalties.any() else (1e-7, rough)
        move, solved = self._conjugate_gradients(
            lambda move: basis.into(product(basis.out_of(move))),
            downhill,
            diagonal + basis.penalties + 1e-18,
            (0.1 if left > 1e-3 else 0.05) if rough else fine,
        )
        return basis.out_of(move), solved and not rough

    def _conjugate_gradients(
        self, product: Callable[[Array], Array], goal: Array, diagonal: Array, accuracy: float
    ) -> tuple[Array, bool]:
        from scipy.sparse.linalg import LinearOperator, cg

        def operator(function: Callable[[Array], Array]) -> LinearOperator:
            return LinearOperator(
                (goal.size,) * 2, lambda x: function(x.reshape(goal.shape)).ravel(), dtype=float
            )

        def count(_: Array) -> None:
            self.products_left -= 1

        if self.products_left <= 0:
            return np.zeros_like(goal), False
        move, failed = cg(
            operator(product),
            goal.ravel(),
            rtol=accuracy,
            atol=1e-14,
            maxiter=self.products_left,
            M=operator(lambda x: x / diagonal),
            callback=count,
        )
        return move.reshape(goal.shape), not failed
