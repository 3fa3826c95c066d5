"""A linear model's objective and its derivatives in plain float64 NumPy.

It shares no kernel with the race, so it can check one. Weights are (outputs, columns + 1).
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np

from gradrace.base.arrays import Array
from gradrace.kernels.threads import StopFlag, blas_on_one_thread, run_all
from gradrace.losses.loss import Loss
from gradrace.rows.rows import Block, Chunk, Maker, Rows, added

# Blocks are summed in so many parts whatever the number of threads, so the sum's bits are the same.
_PARTS = 8
# Fewer blocks are not worth a thread.
_FEWEST_BLOCKS = 4
# For a result with more columns than this, BLAS makes better use of the cores than the parts do.
LARGE_MATRIX = 400
# Beyond this condition number, the Gram matrix has lost the smallest directions.
_GRAM_CONDITION = 1e8
# The mean square of scores that are nothing but rounding.
_EMPTY = 1e-22

# Takes a block, and its rows' places among those in use.
Work = Callable[[Block, slice], Sequence[Any]]


def sum_blocks(work: Work, makers: Sequence[Maker], large: bool = False) -> list[Any]:
    """Returns the sum over all blocks of each of the work's results, which may be `large`."""

    def part(numbers: Iterable[int], stop: StopFlag) -> list[Any]:
        going = takewhile(lambda _: not stop[0], numbers)
        return added(work(makers[number].make(), makers[number].picked) for number in going)

    if large or len(makers) < _FEWEST_BLOCKS:
        return part(range(len(makers)), np.zeros(1, np.int64))
    shares = np.array_split(np.arange(len(makers)), min(_PARTS, len(makers)))
    with blas_on_one_thread():
        return added(run_all([partial(part, share.tolist()) for share in shares]))


class _Root(NamedTuple):
    matrix: Array
    is_well_conditioned: bool


@dataclass(frozen=True)
class Objective:
    """The mean loss of some rows under a linear model, plus penalties on its weights."""

    rows: Rows
    loss: Loss
    outputs: int
    # The L2 penalty on each column, and 0 for the intercept.
    penalties: Array
    # The L1 penalty, likewise.
    l1_weights: Array
    # The mean of xᵀx, where that is known already.
    gram: Array | None = None

    def with_delta(self, delta: float) -> "Objective":
        """Returns the objective under another threshold, keeping what is known of its rows."""
        twin = replace(self, loss=replace(self.loss, delta=delta))
        if "_root" in vars(self):
            vars(twin)["_root"] = self._root
        return twin

    @np.errstate(all="ignore")
    def at(self, weights: Array) -> tuple[float, Array]:
        """Returns the value, and the gradient of all but the L1 penalty."""
        value, gradient = self.rows.total(partial(_sums, self.loss, weights))
        pull, count = self.penalties * weights, self.rows.count
        penalty = float((pull * weights / 2 + self.l1_weights * np.abs(weights)).sum())
        return float(value) / count + penalty, gradient / count + pull

    def hessian(
        self, weights: Array, basis: Array | None = None, among: Array | None = None
    ) -> Array:
        """Returns the Hessian, output by output: along `basis`, or `among` the flagged weights."""
        if basis is not None and self._root.is_well_conditioned and basis.shape[1] > len(basis) / 2:
            # Turning the sum is cheaper than turning each row, and here loses nothing.
            size, rank = basis.shape
            halfway = self.hessian(weights).reshape(-1, size) @ basis
            turned = basis.T @ halfway.reshape(self.outputs, size, -1)
            return np.asarray(turned).reshape(self.outputs * rank, -1)
        (total,) = self.rows.total(partial(_hessian, self.loss, weights, basis, among))
        if basis is None:
            penalties = np.broadcast_to(self.penalties, weights.shape)
            penalty = np.diag(penalties.ravel() if among is None else penalties[among])
        else:
            penalty = np.kron(np.eye(self.outputs), basis.T * self.penalties @ basis)
        return np.asarray(total / self.rows.count + penalty)

    def hessian_product(self, weights: Array) -> Callable[[Array], Array]:
        """Returns the function that multiplies a move by the Hessian."""
        curvatures: dict[int, Array] | None = {} if isinstance(self.rows, Chunk) else None

        def product(move: Array) -> Array:
            (total,) = self.rows.total(partial(_product, self.loss, weights, curvatures, move))
            return np.asarray(total / self.rows.count + self.penalties * move)

        return product

    def diagonal(self, weights: Array) -> Array:
        """Returns the unpenalised Hessian's diagonal. The intercept's is the mean curvature."""
        (total,) = self.rows.total(partial(_diagonal, self.loss, weights))
        return np.asarray(total / self.rows.count)

    @property
    def root(self) -> Array:
        """A matrix R for which RᵀR is the mean of xᵀx, accurate in the flattest directions too."""
        return self._root.matrix

    @cached_property
    def _root(self) -> _Root:
        """The root from the Gram matrix if that is accurate, and else from a QR decomposition."""
        rows = self.rows
        gram = rows.total(_gram)[0] / rows.count if self.gram is None else self.gram
        used = np.diag(gram) > 0
        eigenvalues, eigenvectors = np.linalg.eigh(gram[np.ix_(used, used)])
        axes = np.zeros((len(gram), len(eigenvalues)))
        axes[used] = eigenvectors
        is_clear = eigenvalues * _GRAM_CONDITION > eigenvalues[-1]
        # A category's indicators add up to the intercept, so some directions are simply empty.
        along_unclear = partial(_squares_along, axes[:, ~is_clear])
        if is_clear.all() or rows.total(along_unclear)[0] < _EMPTY * rows.count:
            return _Root((axes[:, is_clear] * np.sqrt(eigenvalues[is_clear])).T, True)
        return _Root(reduce(_stacked, rows.map(_triangle)) / math.sqrt(rows.count), False)


def _curvatures(loss: Loss, weights: Array, rows: Chunk, block: Block) -> Array:
    x, y, _ = block
    return loss.terms(x @ weights.T, y, rows.scaling.target_factor).curvatures


def _sums(loss: Loss, weights: Array, rows: Chunk) -> list[Any]:
    """Returns the sums of the loss and of its gradient."""

    def of_block(block: Block, _: slice) -> list[Any]:
        x, y, row_weights = block
        values, slopes = loss.terms(x @ weights.T, y, rows.scaling.target_factor)[:2]
        return [(values * row_weights).sum(), (slopes * row_weights).T @ x]

    return sum_blocks(of_block, rows.operators(len(weights)))


def _hessian(
    loss: Loss, weights: Array, basis: Array | None, among: Array | None, rows: Chunk
) -> list[Array]:
    def of_block(block: Block, _: slice) -> list[Array]:
        x, row_weights = block[0], block[2]
        curvatures = _curvatures(loss, weights, rows, block)
        if basis is not None:
            x = x @ basis
        return [block_hessian(loss, x, curvatures, row_weights, among)]

    is_plain = not loss.couples_outputs and basis is None and among is None
    size = weights.size if among is None else among.sum()
    makers = rows.squarable() if is_plain else rows.blocks()
    return sum_blocks(of_block, makers, large=size > LARGE_MATRIX)


def block_hessian(
    loss: Loss, x: Array, curvatures: Array, row_weights: Array, among: Array | None = None
) -> Array:
    """Returns a block's part of the Hessian."""
    if among is None and not loss.couples_outputs:
        return weighted_gram(x, curvatures * row_weights)
    if among is None:
        return _softmax_hessian(x, curvatures, row_weights)
    outputs, columns = np.nonzero(among)
    ends = np.searchsorted(outputs, np.arange(len(among) + 1))
    total = np.zeros((len(columns),) * 2)
    for output, span in enumerate(map(slice, ends, ends[1:])):
        part = x[:, columns[span]] * np.sqrt(curvatures[:, [output]] * row_weights)
        total[span, span] = part.T @ part
    if loss.couples_outputs:
        shared = (curvatures * np.sqrt(row_weights))[:, outputs] * x[:, columns]
        total -= shared.T @ shared
    return total


def _softmax_hessian(x: Array, probabilities: Array, row_weights: Array) -> Array:
    """Returns the sum over the rows of (diag(p) - ppᵀ) ⊗ xxᵀ, where p are the probabilities."""
    classes, size = probabilities.shape[1], x.shape[1]
    x = x * np.sqrt(row_weights)
    shared = (probabilities[:, :, None] * x[:, None]).reshape(len(x), -1)
    total = shared.T @ shared
    total *= -1
    own = np.einsum("aiaj->aij", total.reshape(classes, size, classes, size))
    own += (shared.T @ x).reshape(classes, size, size)
    return np.asarray(total)


def expansion(loss: Loss, weights: Array, rows: Chunk) -> list[Any]:
    """Returns the sums of the loss, its gradient, its Hessian and its squared slopes, in a pass."""

    @np.errstate(all="ignore")
    def of_block(block: Block, _: slice) -> list[Any]:
        x, y, row_weights = block
        values, slopes, curvatures = loss.terms(x @ weights.T, y, rows.scaling.target_factor)
        if loss.is_quadratic:
            hessian = weighted_gram(x, row_weights) * curvatures[0, 0]
        else:
            hessian = block_hessian(loss, x, curvatures, row_weights)
        pulls = slopes * row_weights
        return [
            (values * row_weights).sum(),
            (pulls.T @ x).ravel(),
            hessian,
            (pulls * slopes).sum(),
        ]

    makers = rows.blocks() if loss.couples_outputs else rows.squarable()
    return sum_blocks(of_block, makers, large=weights.size > LARGE_MATRIX)


def _product(
    loss: Loss, weights: Array, known: dict[int, Array] | None, move: Array, rows: Chunk
) -> list[Array]:
    """Returns the Hessian times the move. `known` keeps the curvatures for the next product."""
    curvatures = {} if known is None else known

    def of_block(block: Block, picked: slice) -> list[Array]:
        if picked.start not in curvatures:
            curvatures[picked.start] = _curvatures(loss, weights, rows, block)
        (x, _, row_weights), curvature = block, curvatures[picked.start]
        change = loss.curvature_times(curvature, x @ move.T)
        return [(change * row_weights).T @ x]

    return sum_blocks(of_block, rows.operators(len(weights)))


def _diagonal(loss: Loss, weights: Array, rows: Chunk) -> list[Array]:
    def of_block(block: Block, _: slice) -> list[Array]:
        x, row_weights, curvature = block[0], block[2], _curvatures(loss, weights, rows, block)
        curved = (loss.own_curvatures(curvature) * row_weights).T
        return [weighted_squares(curved, x)]

    return sum_blocks(of_block, rows.operators(len(weights)))


def weighted_squares(weights: Array, x: Any) -> Array:
    """Returns each column's weighted sum of squares. The last is always the sum of the weights."""
    if not isinstance(x, np.ndarray):
        return np.asarray(x.squares(weights))
    return np.column_stack([weights @ x[:, :-1] ** 2, weights.sum(axis=1)])


def weighted_gram(x: Any, weights: Array) -> Array:
    """Returns xᵀWx. `weights` is a column with one for each row, or a single one for all."""
    if not isinstance(x, np.ndarray):
        return np.asarray(x.gram(np.broadcast_to(weights[:, 0], x.matrix.shape[0])))
    if len(weights) == 1:
        return np.asarray(x.T @ x * weights)
    scaled = x * np.sqrt(weights)
    return np.asarray(scaled.T @ scaled)


def _gram(rows: Chunk) -> list[Array]:
    def of_block(block: Block, _: slice) -> list[Array]:
        return [weighted_gram(block[0], block[2])]

    return sum_blocks(of_block, rows.squarable(), large=rows.columns > LARGE_MATRIX)


def _squares_along(axes: Array, rows: Chunk) -> list[Any]:
    def of_block(block: Block, _: slice) -> list[Any]:
        return [((block[0] @ axes) ** 2 * block[2]).sum()]

    return sum_blocks(of_block, rows.operators())


def _stacked(triangle: Array, more: Array) -> Array:
    """Returns the R of the QR decomposition of both matrices, one above the other."""
    return np.asarray(np.linalg.qr(np.vstack([triangle, more]), mode="r"))


def _triangle(rows: Chunk) -> Array:
    """Returns the R of the weighted rows' QR decomposition."""
    size = rows.columns + 1
    blocks = (maker.make() for maker in rows.blocks(2 * size))
    weighted = (x * np.sqrt(row_weights) for x, _, row_weights in blocks)
    return reduce(_stacked, weighted, np.zeros((0, size)))
