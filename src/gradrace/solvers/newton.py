"""Newton's step on a linear model's objective, by the cheapest way that is accurate."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from gradrace.base.arrays import Array
from gradrace.problems.objective import Objective
from gradrace.rows.rows import Rows
from gradrace.solvers.lasso import lasso_move, wide_lasso_move
from gradrace.solvers.positive_definite import Inverses
from gradrace.tracing.intervals import EPS

# No matrix has more columns than the first. One with fewer than the second costs next to nothing.
MOST_MATRIX_SIZE, _SMALL_MATRIX = 2000, 500
# The most multiplications for one Hessian, and for one matrix of sparse rows.
_MOST_HESSIAN_WORK, _MOST_SPARSE_MATRIX_WORK = 1e11, 1e10
# All steps together take at most so many Hessian-vector products, and so much effort on them.
_MOST_PRODUCTS, _MOST_PRODUCT_WORK = 20_000, 1e12
_MOST_CROWDING = 25.0

# What is left to gain, as a share of the value. Above the first, a rough step will do. Under L2
# that holds down to the second, and below the third the last Hessian is as good as a new one.
_FAR, _NEAR, _VERY_NEAR = 1e-3, 1e-6, 1e-7
# The relative residuals at which conjugate gradients end. Without a penalty, a small residual may
# hide a long way along a flat direction, so the last steps must be much finer.
_ROUGH, _MIDDLING = 0.1, 0.05
_FINE_WITH_L2, _FINE_WITH_L1, _FINE_UNPENALISED = 1e-3, 0.01, 1e-7


def is_wide(rows: Rows) -> bool:
    """Returns whether a matrix of columns by columns costs much more than passes over the rows."""
    costly = rows.first.is_sparse and rows.count * rows.columns**2 > _MOST_SPARSE_MATRIX_WORK
    return rows.columns >= MOST_MATRIX_SIZE or costly


def penalty_spares_matrix(rows: Rows, most_columns: float) -> bool:
    """Returns whether, under L2, passes over the rows cost less than solving with a matrix."""
    return rows.columns >= most_columns or (rows.first.is_sparse and rows.columns > _SMALL_MATRIX)


def crowding(rows: Rows) -> float:
    """Returns the columns for each row. One column's curvature overstates theirs by this factor."""
    return min(max(rows.columns / rows.count, 1.0), _MOST_CROWDING)


@dataclass(frozen=True)
class Basis:
    """Whitened directions: rows and penalty give each a curvature of 1, and couple no two."""

    # The directions are columns. None where they would be too many, so the weights' own serve.
    directions: Array | None
    # The penalty's part of each direction's curvature.
    penalties: Array

    @classmethod
    def of(cls, objective: Objective) -> "Basis":
        penalties, rows = objective.penalties, objective.rows
        # A penalty keeps conjugate gradients quick, and there are no more steps than rows.
        most_columns = max(rows.count, _SMALL_MATRIX) + 1
        if is_wide(rows) or (penalties[:-1].all() and penalty_spares_matrix(rows, most_columns)):
            return cls(None, penalties)
        stacked = np.vstack([objective.root, np.diag(np.sqrt(penalties))[penalties > 0]])
        # A huge penalty on one column must not hide the others.
        scales = (1 + penalties) ** -0.5
        _, singular_values, axes = np.linalg.svd(stacked * scales, full_matrices=False)
        # A direction that is no larger than its columns' rounding holds no information.
        rounding = np.linalg.norm(axes * scales * _rounding(objective), axis=1)
        kept = singular_values > rounding + 1e-14 * singular_values[0]
        directions = (axes[kept] * scales).T / singular_values[kept]
        if not penalties.any():
            return cls(directions, np.zeros(kept.sum()))
        shares, rotation = np.linalg.eigh(directions.T * penalties @ directions)
        return cls(directions @ rotation, np.clip(shares, 0, 1))

    def into(self, gradient: Array) -> Array:
        """Returns the gradient along the directions."""
        return gradient if self.directions is None else gradient @ self.directions

    def out_of(self, move: Array) -> Array:
        """Returns the change of the weights for a move along the directions."""
        return move if self.directions is None else move @ self.directions.T

    def smallest_like(self, weights: Array) -> Array | None:
        """Returns the smallest weights that give the same scores, for a basis without a penalty."""
        if self.directions is None:
            return None
        axes = self.directions
        return np.asarray(weights @ axes / (axes**2).sum(axis=0) @ axes.T)


def _rounding(objective: Objective) -> Array:
    """Returns the rounding error of each standardised column."""
    scaling = objective.rows.scaling
    return np.append(EPS * (1 + np.abs(scaling.centres * scaling.factors)), 0.0)


class NewtonSteps:
    """Works out Newton steps: from the Hessian where that is cheap, else by conjugate gradients."""

    def __init__(
        self, objective: Objective, effort: float, products: int = 0, basis: Basis | None = None
    ) -> None:
        """`effort` is the cost of one pass over the rows.

        Given a number of Hessian-vector `products`, it makes no matrix and tries with those alone.
        """
        self.objective, self._is_trial = objective, bool(products)
        keeps_columns = objective.l1_weights.any() or self._is_trial
        self.basis = basis or (
            Basis(None, objective.penalties) if keeps_columns else Basis.of(objective)
        )
        size = objective.outputs * len(self.basis.penalties)
        is_small = size <= MOST_MATRIX_SIZE and objective.rows.count * size**2 <= _MOST_HESSIAN_WORK
        self._forms_hessian = self.basis.directions is not None and is_small
        # Set once it takes conjugate gradients, for which the last digits are not worth a step.
        self.costly = False
        self.products_left = products or int(min(_MOST_PRODUCTS, _MOST_PRODUCT_WORK / effort + 100))
        self._hessian = np.zeros(0)
        self._diagonal: Array | None = None

    def stored(self) -> dict[str, Array]:
        """Returns its state, for a checkpoint."""
        return {"hessian": self._hessian, "counts": np.array([self.costly, self.products_left])}

    def restore(self, stored: Mapping[str, Array]) -> None:
        costly, self.products_left = stored["counts"].tolist()
        self._hessian, self.costly = stored["hessian"], bool(costly)

    def move(self, weights: Array, gradient: Array, left: float) -> tuple[Array, bool]:
        """Returns the step, and whether it is accurate enough to say what is left to gain.

        `left` is what the last step saw left, as a share of the value.
        """
        objective, basis = self.objective, self.basis
        if objective.l1_weights.any():
            return self._under_l1(weights, gradient, left)
        downhill = -basis.into(gradient)
        if objective.loss.is_quadratic and basis.directions is not None:
            # In this basis the Hessian of least squares is diagonal.
            return basis.out_of(downhill / (2 - basis.penalties)), True
        if self._forms_hessian:
            return basis.out_of(self._by_hessian(weights, downhill, left)), True
        move, is_accurate = self._by_products(weights, downhill, left)
        return basis.out_of(move), is_accurate

    def whitening(self) -> Array | None:
        """Returns R for which RᵀHR is the identity, if the last step had a whole Hessian H."""
        directions, objective = self.basis.directions, self.objective
        if directions is not None and objective.loss.is_quadratic:
            return np.asarray(directions / np.sqrt(2 - self.basis.penalties))
        if directions is None or not self._hessian.size:
            return None
        (factor,) = Inverses.of(self._hessian[None], np.zeros(1)).factors
        return np.asarray(np.kron(np.eye(objective.outputs), directions) @ factor.T)

    def _under_l1(self, weights: Array, gradient: Array, left: float) -> tuple[Array, bool]:
        objective = self.objective
        if not (objective.rows.first.is_sparse and is_wide(objective.rows)):
            return lasso_move(objective, weights, gradient)
        self.costly, is_rough = True, left > _FAR
        accuracy = _ROUGH if is_rough else _FINE_WITH_L1
        move, converged = wide_lasso_move(
            objective, weights, gradient, accuracy, self._conjugate_gradients
        )
        return move, converged and not is_rough

    def _by_hessian(self, weights: Array, downhill: Array, left: float) -> Array:
        objective = self.objective
        if left > _VERY_NEAR or not objective.penalties.any() or objective.loss.curvature_jumps:
            exact = objective.hessian(weights, self.basis.directions)
            # A trace more on the diagonal keeps it from being singular.
            self._hessian = exact + np.diag(1e-12 * exact.diagonal() + 1e-18)
        return np.linalg.solve(self._hessian, downhill.ravel()).reshape(downhill.shape)

    def _by_products(self, weights: Array, downhill: Array, left: float) -> tuple[Array, bool]:
        self.costly = True
        basis, has_l2 = self.basis, self.objective.penalties.any()
        is_rough = left > (_NEAR if has_l2 else _FAR)
        if is_rough:
            accuracy = _ROUGH if left > _FAR else _MIDDLING
        else:
            accuracy = _FINE_WITH_L2 if has_l2 else _FINE_UNPENALISED
        diagonal, product = self._preconditioner(weights), self.objective.hessian_product(weights)
        move, converged = self._conjugate_gradients(
            lambda move: basis.into(product(basis.out_of(move))), downhill, diagonal, accuracy
        )
        return move, converged and not is_rough

    def _preconditioner(self, weights: Array) -> Array:
        """Returns an estimate of the Hessian's diagonal in the basis."""
        objective, basis = self.objective, self.basis
        # A trial keeps its first, since dense columns keep much the same shares of the curvature.
        if self._diagonal is None or not self._is_trial:
            self._diagonal = objective.diagonal(weights)
        typical = self._diagonal[:, -1].mean()
        if basis.directions is not None:
            diagonal = typical * (1 - basis.penalties)
        else:
            # A rare column's own curvature may be all but 0, and would then misjudge the step.
            diagonal = self._diagonal + typical / 100
            if objective.penalties.any():
                diagonal[:, :-1] /= crowding(objective.rows)
        return np.asarray(diagonal + basis.penalties + 1e-18)

    def _conjugate_gradients(
        self, product: Callable[[Array], Array], goal: Array, diagonal: Array, accuracy: float
    ) -> tuple[Array, bool]:
        """Returns the move whose `product` is the goal, and whether it reached the accuracy."""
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
