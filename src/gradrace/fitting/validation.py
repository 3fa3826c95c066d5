"""A linear model fitted without each fold, and on all rows, under any penalty.

Each of these fits is a lane, and the one on all rows comes last. Every loss is a sum over rows
divided by the number of all rows, so one penalty is the same prior in every lane.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gradrace.base.arrays import Array
from gradrace.kernels.threads import StopFlag, blas_on_one_thread, for_each_matrix, run_all
from gradrace.losses.catalog import (
    Softmax,
)
from gradrace.losses.loss import Loss
from gradrace.problems.linear import LinearProblem
from gradrace.problems.objective import (
    LARGE_MATRIX,
    Objective,
    expansion,
    softmax_hessian,
    sum_blocks,
    weighted_gram,
    weighted_squares,
)
from gradrace.rows.rows import Block, Chunk
from gradrace.solvers.lbfgs import minimise
from gradrace.solvers.newton import MOST_MATRIX_SIZE, crowding, is_wide
from gradrace.solvers.optimum import find_optimum

# A search ends when it has this little to gain, in nats of the log-likelihood.
_NATS_LEFT, _ROUGH_NATS = 0.01, 0.1
# Over very many weights, a share of the loss is enough.
_SHARE_LEFT = 2e-5
# More classes than these may each leave their part of that.
_FEW_CLASSES = 10
_NATS_TO_RECENTRE = 0.2
_TRACE = 1e-13
_FEWEST_PASSES, _MOST_PASSES = 6, 200
# A probability takes about as long as this many operations of a matrix product.
_WORK_OF_A_SCORE = 200


@dataclass(frozen=True)
class FoldFits:
    # (lanes, outputs, columns + 1).
    weights: Array
    # Over the held-out rows of all folds.
    held_out: float
    # Each lane's, on its own rows and without the penalty.
    losses: Array
    gradients: Array | None = None


class Curvature(NamedTuple):
    """Of the loss, and for softmax its mean over the classes."""

    # A matrix for each lane, or else a diagonal.
    lanes: Array
    # The variance of a row's slope over its curvature. The loss over this is a log-likelihood.
    dispersion: float


class Validation(ABC):
    gram: Array | None = None

    def __init__(
        self, objective: Objective, folds: Callable[[Chunk], Array], used: int, rows: float
    ) -> None:
        """The first `used` folds are held out in turn. `rows` counts the independent ones."""
        self.objective, self.used, self.rows = objective, used, rows
        self._fold_of: Callable[[Chunk], Array] = partial(_capped, folds, used)
        if isinstance(objective.rows, Chunk):
            known = self._fold_of(objective.rows)
            self._fold_of = lambda _: known
        (sizes,) = objective.rows.total(partial(_fold_weights, self._fold_of, used))
        held = sizes[:used] / objective.rows.count
        self.held_share, self.shares = float(held.sum()), np.append(1 - held, 1)
        self.shape = used + 1, objective.outputs, len(objective.penalties)

    @abstractmethod
    def solve(self, penalties: Array, start: FoldFits | None, roughly: bool = False) -> FoldFits:
        """`penalties` has a row for each lane, or one for all. A rough fit is not scored."""

    @abstractmethod
    def dispersion(self, fits: FoldFits) -> float: ...


class Ridge(Validation):
    """Under L2, where the curvature says how much the data determine each weight."""

    @abstractmethod
    def curvature(self, fits: FoldFits | None) -> Curvature: ...

    def dispersion(self, fits: FoldFits) -> float:
        return 1.0 if self.objective.loss.has_classes else self.curvature(fits).dispersion

    def recentre(self, penalties: Array, fits: FoldFits) -> bool:
        """Brings an approximation nearer to these fits. Says whether they must be solved again."""
        return False


class ByExpansion(Ridge):
    """One pass gives each fold's loss as a quadratic, and every fit follows from those.

    For least squares that is exact. Another loss is expanded about its optimum on all rows, which
    no fold's lies far from where the rows far outnumber the weights.
    """

    def __init__(self, *args: Any, start: Array) -> None:
        super().__init__(*args)
        rows, self.is_exact = self.objective.rows, self.objective.loss.is_quadratic
        self._split: Callable[[Chunk], Any] = partial(_in_folds, self._fold_of, self.used)
        if isinstance(rows, Chunk):
            # Kept, so that their scaled blocks are too.
            known = self._split(rows)
            self._split = lambda _: known
        self._expand(start)
        self.gram = self._hessians[-1] / 2 if self.is_exact else None

    def solve(self, penalties: Array, start: FoldFits | None, roughly: bool = False) -> FoldFits:
        lanes, outputs, size = self.shape
        tiled = np.tile(np.broadcast_to(penalties, (lanes, size)), outputs)
        systems, diagonal = self._hessians.copy(), np.arange(outputs * size)
        systems[:, diagonal, diagonal] += tiled + (_TRACE if outputs == 1 else 1e-9)
        centre = self._centre.ravel()
        downhill = -(self._gradients + tiled * centre)[..., None]
        moves = for_each_matrix(np.linalg.solve, systems, downhill)[..., 0]
        values, gradients, hessians = self._folds
        held = _quadratic(values, gradients, hessians, moves[:-1]).sum() / self.held_share
        losses = _quadratic(self._values, self._gradients, self._hessians, moves)
        return FoldFits((centre + moves).reshape(self.shape), float(held), losses)

    def curvature(self, fits: FoldFits | None) -> Curvature:
        lanes, outputs, size = self.shape
        if outputs > 1:
            blocks = self._hessians.reshape(lanes, outputs, size, outputs, size)
            return Curvature(np.einsum("loioj->lij", blocks) / (outputs - 1), 1.0)
        exact = 2 * float(fits.losses[-1]) if fits and self.is_exact else self._dispersion
        return Curvature(self._hessians, exact)

    def recentre(self, penalties: Array, fits: FoldFits) -> bool:
        def penalised(loss: float, weights: Array) -> float:
            return loss + float((penalties[-1] * weights**2).sum()) / 2

        centre, before = self._centre, penalised(self._values[-1], self._centre)
        fall = before - penalised(fits.losses[-1], fits.weights[-1])
        if self.is_exact or not fall * self.rows / self._dispersion > _NATS_TO_RECENTRE:
            return False
        for length in 0.25 ** np.arange(20):
            self._expand(centre + length * (fits.weights[-1] - centre))
            if penalised(self._values[-1], self._centre) < before:
                break
        return True

    def _expand(self, weights: Array) -> None:
        rows, loss = self.objective.rows, self.objective.loss
        sums = rows.total(partial(_expansions, self._split, loss, weights))
        *parts, squares = (total / rows.count for total in sums)
        self._centre, self._folds = weights, [part[:-1] for part in parts]
        self._values, self._gradients, self._hessians = (
            part.sum(axis=0) - np.concatenate([part[:-1], 0 * part[:1]]) for part in parts
        )
        curvature = self._hessians[-1].diagonal()[-1] or self._hessians[-1].diagonal().mean()
        self._dispersion = 1.0 if loss.has_classes else max(float(squares.sum() / curvature), 1e-30)


class ByDescent(Ridge):
    """Any loss and any width. The lanes share each pass over the rows."""

    def __init__(self, *args: Any, start: Array, has_matrix: bool) -> None:
        super().__init__(*args)
        self._start, self._has_matrix = start, has_matrix
        self._known: tuple[FoldFits | None, Curvature] | None = None
        self._inverses: Array | None = None

    def solve(self, penalties: Array, start: FoldFits | None, roughly: bool = False) -> FoldFits:
        curvatures, dispersion = self._known[1] if self._known else self.curvature(start)
        penalties = np.broadcast_to(penalties, (self.shape[0], self.shape[2]))
        fits = start or self._at(np.broadcast_to(self._start, self.shape))
        nats, rows = _ROUGH_NATS if roughly else _NATS_LEFT, self.objective.rows
        share = 0.0 if self._has_matrix else _SHARE_LEFT * crowding(rows)
        if share and rows.first.is_sparse and not is_wide(rows):
            # A diagonal understates what is left along correlated columns, and passes are cheap.
            nats, share = _NATS_LEFT / 10, 0.0
        enough = nats * max(self.shape[1] / _FEW_CLASSES, 1) * dispersion / self.rows
        patience = self._passes_for_hessians()
        # The products are thin, so BLAS's own threads would only wait.
        with blas_on_one_thread():
            for attempt in range(_MOST_PASSES // patience):
                if attempt:
                    self._inverses = self._inverse_hessians(penalties, fits.weights)
                precondition = self._preconditioner(curvatures, penalties)
                fits, is_done = minimise(
                    self._at, fits, penalties[:, None], precondition, enough, share, patience
                )
                if is_done:
                    break
        return fits

    def curvature(self, fits: FoldFits | None) -> Curvature:
        if self._known and self._known[0] is fits:
            return self._known[1]
        objective, weights = self.objective, fits.weights[-1] if fits else self._start
        work = partial(_curvature, objective.loss, weights, self._has_matrix)
        curvatures, squares, total = objective.rows.total(work)
        dispersion = 1.0 if objective.loss.has_classes else float(squares / total)
        lanes = np.multiply.outer(self.shares, curvatures / objective.rows.count)
        self._known = fits, Curvature(lanes, max(dispersion, 1e-30))
        return self._known[1]

    def _preconditioner(self, curvatures: Array, penalties: Array) -> Callable[[Array], Array]:
        if self._inverses is not None:
            return partial(_each_times, self._inverses)
        if self._has_matrix:
            return partial(_times, np.linalg.inv(curvatures[-1] + np.diag(penalties[-1] + 1e-9)))
        curvatures = np.column_stack(
            [curvatures[:, :-1] / crowding(self.objective.rows), curvatures[:, -1]]
        )
        return partial(np.multiply, 1 / (curvatures + penalties + 1e-9)[:, None])

    def _passes_for_hessians(self) -> int:
        """Returns how many passes cost as much as the lanes' whole Hessians.

        Where many classes all but separate, their mean curvature says little of any one of them.
        A search that has used up that many passes pays for the Hessians, and so never takes much
        more than twice as long as it had to.
        """
        (_, outputs, size), rows = self.shape, self.objective.rows.count
        if outputs == 1 or outputs * size > MOST_MATRIX_SIZE or not self._has_matrix:
            return _MOST_PASSES
        hessian = (outputs * size) ** 2 * (rows + 2 * outputs * size)
        one_pass = rows * outputs * (_WORK_OF_A_SCORE + 4 * size)
        return int(np.clip(hessian / one_pass, _FEWEST_PASSES, _MOST_PASSES))

    def _inverse_hessians(self, penalties: Array, weights: Array) -> Array:
        """Each comes from its lane's own rows. One from all rows would leak the held-out ones."""
        rows = self.objective.rows
        (sums,) = rows.total(partial(_lane_hessians, self._fold_of, weights))
        sums /= rows.count
        diagonals = np.einsum("lii->li", sums)
        diagonals += np.tile(penalties, weights.shape[1])
        # Softmax is blind to a shift of all classes, so only this keeps the matrix regular.
        diagonals += 1e-9 * diagonals.mean() + 1e-30
        return np.asarray(for_each_matrix(np.linalg.inv, sums))

    def _at(self, weights: Array) -> FoldFits:
        rows = self.objective.rows
        work = partial(_lane_sums, self.objective.loss, self._fold_of, weights)
        losses, held, gradients = (each / rows.count for each in rows.total(work))
        return FoldFits(
            weights, float(held) / self.held_share, losses, np.ascontiguousarray(gradients)
        )


class ByNewton(Validation):
    """With L1, whose exact zeros need the solver itself, one lane after the other."""

    def __init__(self, *args: Any, problem: LinearProblem, varies: str) -> None:
        """`varies` names the objective's field that is tried out. The other penalty stays."""
        super().__init__(*args)
        rows, fold_of = self.objective.rows, self._fold_of
        self._problem, self._varies = problem, varies
        self._sides = [
            [rows.where(partial(_in_fold, fold_of, fold, side)) for side in (False, True)]
            for fold in range(self.used)
        ]

    def solve(self, penalties: Array, start: FoldFits | None, roughly: bool = False) -> FoldFits:
        whole = replace(self.objective, **{self._varies: penalties})  # type: ignore[arg-type]
        plain = replace(whole, penalties=0 * penalties, l1_weights=0 * penalties)
        weights, held_out = np.zeros(self.shape), 0.0
        for lane, (training, held) in enumerate(self._sides):
            if training and held:
                begin = start.weights[lane] if start else None
                without_fold = replace(whole, rows=training)
                weights[lane] = find_optimum(self._problem, begin, None, without_fold, 1e-5).weights
                held_out += replace(plain, rows=held).at(weights[lane])[0] * (1 - self.shares[lane])
        weights[-1] = weights[:-1].mean(axis=0)
        return FoldFits(weights, held_out / self.held_share, np.zeros(0))

    def dispersion(self, fits: FoldFits) -> float:
        return self.objective.loss.dispersion(fits.held_out)


def _times(matrix: Array, vectors: Array) -> Array:
    return np.asarray(vectors @ matrix)


def _each_times(matrices: Array, vectors: Array) -> Array:
    return np.asarray(vectors.reshape(len(vectors), 1, -1) @ matrices).reshape(vectors.shape)


def _capped(folds: Callable[[Chunk], Array], used: int, rows: Chunk) -> Array:
    return np.minimum(folds(rows), used)


def _in_fold(fold_of: Callable[[Chunk], Array], fold: int, inside: bool, rows: Chunk) -> Array:
    return np.asarray((fold_of(rows) == fold) == inside)


def _fold_weights(fold_of: Callable[[Chunk], Array], used: int, rows: Chunk) -> list[Array]:
    return [np.bincount(fold_of(rows), np.broadcast_to(rows.used_weights(), rows.count), used + 1)]


def _in_folds(fold_of: Callable[[Chunk], Array], used: int, rows: Chunk) -> list[Chunk | None]:
    folds = fold_of(rows)
    # Their weights stay on the scale of all rows.
    alike = replace(rows, mean_weight=1 / rows.weight_factor) if rows.weights is not None else rows
    return [alike.where(partial(_equal, folds, fold)) for fold in range(used + 1)]


def _equal(folds: Array, fold: int, _: Chunk) -> Array:
    return np.asarray(folds == fold)


def _expansions(
    split: Callable[[Chunk], Any], loss: Loss, weights: Array, rows: Chunk
) -> list[Array]:
    nothing = 0.0, np.zeros(weights.size), np.zeros((weights.size,) * 2), 0.0
    each = (expansion(loss, weights, fold) if fold else nothing for fold in split(rows))
    return list(map(np.array, zip(*each, strict=True)))


def _quadratic(values: Array, gradients: Array, hessians: Array, moves: Array) -> Array:
    curved = (hessians @ moves[..., None])[..., 0]
    return np.asarray((values + ((gradients + curved / 2) * moves).sum(axis=1)).clip(0))


@np.errstate(all="ignore")
def _lane_sums(
    loss: Loss, fold_of: Callable[[Chunk], Array], weights: Array, rows: Chunk
) -> list[Any]:
    (lanes, outputs, size), folds = weights.shape, fold_of(rows)
    columns, factor = weights.swapaxes(0, 1).reshape(-1, size).T, rows.scaling.target_factor

    @np.errstate(all="ignore")
    def of(block: Block, picked: slice) -> list[Any]:
        x, y, counts = block
        # With the rows along the last axis, NumPy's loops are long.
        turned = columns.T @ x.T if isinstance(x, np.ndarray) else (x @ columns).T
        scores = np.ascontiguousarray(turned).reshape(outputs, -1).T
        values, slopes, _ = loss.terms(scores, np.tile(y, lanes), factor)
        held = np.append(np.arange(lanes - 1), -1)[:, None] == folds[picked]
        values, trains = values.reshape(lanes, -1), ~held * counts.T
        slopes = slopes.T.reshape(outputs, lanes, -1)
        slopes *= trains
        gradients = (
            (slopes.reshape(outputs * lanes, -1) @ x).reshape(outputs, lanes, size).swapaxes(0, 1)
        )
        return [np.vecdot(values, trains), np.vecdot(values, held * counts.T).sum(), gradients]

    return sum_blocks(of, rows.operators(lanes * outputs if outputs > 1 else 1))


def _lane_hessians(fold_of: Callable[[Chunk], Array], weights: Array, rows: Chunk) -> list[Array]:
    """Returns softmax's Hessian for each lane, summed over that lane's own rows."""
    folds, lanes = fold_of(rows), len(weights)

    def of_lane(lane: int, _: StopFlag) -> Array:
        def of(block: Block, picked: slice) -> list[Array]:
            x, y, counts = block
            trains = (folds[picked] != lane) | (lane == lanes - 1)
            probabilities = Softmax().terms(x @ weights[lane].T, y)[2]
            return [softmax_hessian(x, probabilities, counts * trains[:, None])]

        return np.asarray(sum_blocks(of, rows.blocks(scores=weights.shape[1] // 8), large=True)[0])

    return [np.array(run_all([partial(of_lane, lane) for lane in range(lanes)]))]


def _curvature(loss: Loss, weights: Array, has_matrix: bool, rows: Chunk) -> list[Any]:
    def of(block: Block, _: slice) -> list[Any]:
        x, y, counts = block
        slopes, curvatures = loss.terms(x @ weights.T, y, rows.scaling.target_factor)[1:]
        if loss.couples_outputs:
            curvatures = loss.own_curvatures(curvatures).sum(axis=1, keepdims=True) / (
                len(weights) - 1
            )
        curvatures = curvatures * counts
        matrix = (
            weighted_gram(x, curvatures) if has_matrix else weighted_squares(curvatures.T, x)[0]
        )
        return [matrix, (slopes**2 * counts).sum(), curvatures.sum()]

    makers = rows.squarable() if has_matrix else rows.operators()
    return sum_blocks(of, makers, has_matrix and rows.columns > LARGE_MATRIX)
