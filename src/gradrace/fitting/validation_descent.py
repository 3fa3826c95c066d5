"""Cross-validation of an L2 penalty by L-BFGS, for any loss and any number of columns."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from gradrace.base.arrays import Array
from gradrace.fitting.validation import Curvature, FoldFits, FoldOf, FoldPlan, RidgeValidation
from gradrace.kernels.threads import StopFlag, blas_on_one_thread, run_all
from gradrace.losses.loss import Loss, Terms
from gradrace.problems.objective import (
    LARGE_MATRIX,
    Objective,
    block_hessian,
    sum_blocks,
    weighted_gram,
    weighted_squares,
)
from gradrace.rows.rows import Block, Chunk
from gradrace.solvers.lbfgs import minimise
from gradrace.solvers.newton import MOST_MATRIX_SIZE, crowding, is_wide
from gradrace.solvers.positive_definite import Inverses

# A lane stops when it has this little log-likelihood to gain, for up to so many classes.
_NATS_LEFT, _FEW_CLASSES = 0.01, 10
# Where there is no matrix, this share of the loss is close enough too.
_SHARE_LEFT = 2e-5
_FEWEST_PASSES, _MOST_PASSES = 6, 200
# Hessians that cost no more than so many passes are formed afresh for each penalty.
_CHEAP_HESSIANS = 3
# In operations of a matrix product: the time of a probability, and Python's time for a lane's pass.
_WORK_OF_A_SCORE, _WORK_OF_A_CALL = 200, 2e6
# This keeps a preconditioner regular.
_JITTER = 1e-9


class ByDescent(RidgeValidation):
    """Descends in all lanes at once, so that they share each pass over the rows."""

    def __init__(
        self, objective: Objective, plan: FoldPlan, start: Array, has_matrix: bool
    ) -> None:
        super().__init__(objective, plan)
        self._start, self.has_matrix = start, has_matrix
        self._at_start = self._curvature_at(start)
        self._inverse_hessians: Inverses | None = None

    def solve(self, penalties: Array, start: FoldFits | None) -> FoldFits:
        penalties = np.broadcast_to(penalties, (self.lanes, self.size))
        fits = start or self._evaluate(np.broadcast_to(self._start, self._shape))
        enough, share = self._tolerances(fits)
        cost = self._cost_of_hessians()
        passes = int(np.clip(cost, _FEWEST_PASSES, _MOST_PASSES))
        # The products are thin, so BLAS's own threads would only wait.
        with blas_on_one_thread():
            for attempt in range(_MOST_PASSES // passes):
                if attempt or cost <= _CHEAP_HESSIANS:
                    self._inverse_hessians = self._invert_hessians(penalties, fits.weights)
                precondition = self._preconditioner(penalties)
                fits, is_done = minimise(
                    self._evaluate, fits, penalties[:, None], precondition, enough, share, passes
                )
                if is_done:
                    break
        return fits

    def curvature(self, fits: FoldFits | None) -> Curvature:
        return self._curvature_at(fits.weights[-1]) if fits else self._at_start

    def _curvature_at(self, weights: Array) -> Curvature:
        rows, loss = self.objective.rows, self.objective.loss
        work = partial(_curvature_sums, loss, weights, self.has_matrix)
        hessian, squared_slopes, curvatures = rows.total(work)
        dispersion = 1.0 if loss.has_classes else max(float(squared_slopes / curvatures), 1e-30)
        return Curvature(np.multiply.outer(self.training_shares, hessian / rows.count), dispersion)

    def _tolerances(self, fits: FoldFits) -> tuple[float, float]:
        """Returns how much loss a lane may leave to gain: an amount, plus a share of its own."""
        rows = self.objective.rows
        nats = _NATS_LEFT * max(self.outputs / _FEW_CLASSES, 1)
        amount = nats * self.objective.loss.dispersion(fits.held_out) / self.rows
        if self.has_matrix:
            return amount, 0.0
        if rows.first.is_sparse and not is_wide(rows):
            # A diagonal understates what is left along correlated columns, and passes are cheap.
            return amount / 10, 0.0
        return amount, _SHARE_LEFT * crowding(rows)

    def _preconditioner(self, penalties: Array) -> Callable[[Array], Array]:
        """Returns a function that multiplies each lane's gradient by a rough inverse Hessian.

        It must know nothing of the held-out targets. The curvature at a fit on all rows would,
        and since the lanes stop short of their optima, a weak penalty would then look too good.
        """
        if self._inverse_hessians is not None:
            return self._inverse_hessians.times
        curvatures = self._at_start.lanes
        if self.has_matrix:
            inverse = np.linalg.inv(curvatures[-1] + np.diag(penalties[-1] + _JITTER))
            return lambda gradients: gradients @ inverse
        diagonals = curvatures.copy()
        diagonals[:, :-1] /= crowding(self.objective.rows)
        return partial(np.multiply, 1 / (diagonals + penalties + _JITTER)[:, None])

    def _cost_of_hessians(self) -> float:
        """Returns how many passes cost as much as the lanes' own Hessians.

        Where classes all but separate, the curvature at the start says little of that at the end.
        A search that has used up that many passes pays for the Hessians, and so never takes much
        more than twice as long as it had to. A robust loss has too little curvature to go by.
        """
        weights, rows = self.outputs * self.size, self.objective.rows.count
        is_robust = self.objective.loss.link.is_identity
        if is_robust or weights > MOST_MATRIX_SIZE or not self.has_matrix:
            return math.inf
        hessian_work = weights**2 * (rows + 2 * weights)
        pass_work = rows * self.outputs * (_WORK_OF_A_SCORE + 4 * self.size) + _WORK_OF_A_CALL
        return hessian_work / pass_work

    def _invert_hessians(self, penalties: Array, weights: Array) -> Inverses:
        """Returns the inverse of each lane's Hessian, from that lane's own rows."""
        rows, loss = self.objective.rows, self.objective.loss
        hessians = rows.total(partial(_lane_hessians, loss, self._fold_of, weights))[0] / rows.count
        # Softmax is blind to a shift of all classes, so only this keeps the matrix regular.
        jitter = _JITTER * hessians.diagonal(0, 1, 2).mean() + 1e-30
        return Inverses.of(hessians, np.tile(penalties, self.outputs) + jitter)

    def _evaluate(self, weights: Array) -> FoldFits:
        rows = self.objective.rows
        work = partial(_lane_sums, self.objective.loss, self._fold_of, weights)
        losses, held, gradients = (total / rows.count for total in rows.total(work))
        held_out = float(held) / self.held_share
        return FoldFits(weights, held_out, losses, np.ascontiguousarray(gradients))


def _lane_terms(loss: Loss, weights: Array, rows: Chunk, block: Block) -> Terms:
    """Returns the terms of the block's rows in the first lane, then in the second, and so on."""
    (lanes, outputs, size), (x, y, _) = weights.shape, block
    stacked = weights.swapaxes(0, 1).reshape(outputs * lanes, size)
    # With the rows along the last axis, NumPy's loops are long.
    products = stacked @ x.T if isinstance(x, np.ndarray) else (x @ stacked.T).T
    scores = np.ascontiguousarray(products).reshape(outputs, -1).T
    return loss.terms(scores, np.concatenate([y] * lanes), rows.scaling.target_factor)


def _are_held(fold_of: FoldOf, lanes: int, rows: Chunk) -> Array:
    """Returns for each lane a flag on the rows that it holds out. The last lane holds out none."""
    return np.asarray(np.append(np.arange(lanes - 1), -1)[:, None] == fold_of(rows))


def _lane_sums(loss: Loss, fold_of: FoldOf, weights: Array, rows: Chunk) -> list[Any]:
    """Returns each lane's training loss, the held-out loss of all, and each lane's gradient."""
    lanes, outputs, size = weights.shape
    are_held = _are_held(fold_of, lanes, rows)

    @np.errstate(all="ignore")
    def of_block(block: Block, picked: slice) -> list[Any]:
        x, _, counts = block
        values, slopes, _ = _lane_terms(loss, weights, rows, block)
        training, held = ~are_held[:, picked] * counts.T, are_held[:, picked] * counts.T
        values, slopes = values.reshape(lanes, -1), slopes.T.reshape(outputs, lanes, -1)
        slopes *= training
        gradients = (slopes.reshape(outputs * lanes, -1) @ x).reshape(outputs, lanes, size)
        held_loss = np.vecdot(values, held).sum()
        return [np.vecdot(values, training), held_loss, gradients.swapaxes(0, 1)]

    return sum_blocks(of_block, rows.operators(lanes * outputs if outputs > 1 else 1))


def _lane_hessians(loss: Loss, fold_of: FoldOf, weights: Array, rows: Chunk) -> list[Array]:
    """Returns the Hessian for each lane, summed over that lane's own rows."""
    lanes, outputs, _ = weights.shape
    are_held = _are_held(fold_of, lanes, rows)

    @np.errstate(all="ignore")
    def of_block(block: Block, picked: slice) -> list[Array]:
        x, y, counts = block
        curvatures = _lane_terms(loss, weights, rows, block).curvatures.reshape(lanes, len(y), -1)
        training = ~are_held[:, picked, None] * counts

        @np.errstate(all="ignore")
        def of_lane(lane: int, _: StopFlag) -> Array:
            return block_hessian(loss, x, curvatures[lane], training[lane])

        # A matrix product does many multiplications in the time of a kernel's one.
        effort = len(y) * weights[0].size ** 2 / _WORK_OF_A_SCORE
        return [np.array(run_all([partial(of_lane, lane) for lane in range(lanes)], None, effort))]

    blocks = rows.blocks(scores=outputs // 8) if loss.couples_outputs else rows.squarable()
    return sum_blocks(of_block, blocks, large=True)


def _curvature_sums(loss: Loss, weights: Array, has_matrix: bool, rows: Chunk) -> list[Any]:
    """Returns the Hessian or its diagonal, and the sums of the squared slopes and curvatures."""

    def of_block(block: Block, _: slice) -> list[Any]:
        x, y, counts = block
        slopes, curvatures = loss.terms(x @ weights.T, y, rows.scaling.target_factor)[1:]
        if loss.couples_outputs:
            over_classes = loss.own_curvatures(curvatures).sum(axis=1, keepdims=True)
            curvatures = over_classes / (len(weights) - 1)
        curvatures = curvatures * counts
        if has_matrix:
            hessian = weighted_gram(x, curvatures)
        else:
            (hessian,) = weighted_squares(curvatures.T, x)
        return [hessian, (slopes**2 * counts).sum(), curvatures.sum()]

    blocks = rows.squarable() if has_matrix else rows.operators()
    return sum_blocks(of_block, blocks, has_matrix and rows.columns > LARGE_MATRIX)
