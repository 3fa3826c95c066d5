"""A linear model's objective and its derivatives in plain float64 NumPy.

It shares no kernel with the race, so it can check one. Weights are (outputs, columns + 1).
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from typing import Any

import numpy as np

from gradrace.problems.block_sums import sum_blocks
from gradrace.problems.losses import Loss
from gradrace.problems.problem import Array
from gradrace.problems.rows import Block, Chunk, Rows

# Beyond this condition number, the Gram matrix has lost the smallest directions.
_GRAM_CONDITION = 1e8
_LARGE_MATRIX = 400


@dataclass(frozen=True)
class Objective:
    rows: Rows
    loss: Loss
    outputs: int
    # The L2 penalty on each column, and 0 for the intercept.
    penalties: Array
    # The L1 penalty, likewise.
    thresholds: Array

    @np.errstate(all="ignore")
    def at(self, weights: Array) -> tuple[float, Array]:
        """The value, and the gradient of all but the L1 penalty."""
        value, gradient = self.rows.total(partial(_sums, self.loss, weights))
        pull, count = self.penalties * weights, self.rows.count
        penalty = float((pull * weights / 2 + self.thresholds * np.abs(weights)).sum())
        return float(value) / count + penalty, gradient / count + pull

    def hessian(
        self, weights: Array, basis: Array | None = None, among: Array | None = None
    ) -> Array:
        """Output by output: for moves along `basis`, or of the weights that `among` flags."""
        if basis is not None and self._root[1] and basis.shape[1] > len(basis) / 2:
            # Turning the sum is cheaper than turning each row, and here loses nothing.
            turn = np.kron(np.eye(self.outputs), basis)
            return np.asarray(turn.T @ self.hessian(weights) @ turn)
        (total,) = self.rows.total(partial(_hessian, self.loss, weights, basis, among))
        if basis is None:
            penalties = np.broadcast_to(self.penalties, weights.shape)
            penalty = np.diag(penalties.ravel() if among is None else penalties[among])
        else:
            penalty = np.kron(np.eye(self.outputs), basis.T * self.penalties @ basis)
        return np.asarray(total / self.rows.count + penalty)

    def hessian_product(self, weights: Array) -> Callable[[Array], Array]:
        """The Hessian as a function of a move."""
        bends: dict[int, Array] | None = {} if isinstance(self.rows, Chunk) else None

        def product(move: Array) -> Array:
            (total,) = self.rows.total(partial(_product, self.loss, weights, bends, move))
            return np.asarray(total / self.rows.count + self.penalties * move)

        return product

    def diagonal(self, weights: Array) -> Array:
        """Of the Hessian without the penalty. For an intercept, it is a row's mean curvature."""
        (total,) = self.rows.total(partial(_diagonal, self.loss, weights))
        return np.asarray(total / self.rows.count)

    @property
    def root(self) -> Array:
        """A matrix R for which RᵀR is the mean of xᵀx, accurate in the flattest directions too."""
        return self._root[0]

    @cached_property
    def _root(self) -> tuple[Array, bool]:
        """With whether the columns are well conditioned."""
        gram = self.rows.total(_gram)[0] / self.rows.count
        used = np.diag(gram) > 0
        sizes, directions = np.linalg.eigh(gram[np.ix_(used, used)])
        if sizes[0] * _GRAM_CONDITION > sizes[-1]:
            root = np.zeros((len(sizes), len(gram)))
            root[:, used] = (directions * np.sqrt(sizes)).T
            return root, True
        return reduce(_stacked, self.rows.map(_triangle)) / math.sqrt(self.rows.count), False


def _terms(loss: Loss, rows: Chunk, scores: Array, targets: Array) -> tuple[Array, Array, Array]:
    """Each row's value, slopes and curvature. For softmax the last is the probabilities."""
    if program := loss.program:
        delta = loss.delta * rows.scaling.target_factor
        terms = program.run_numpy({"score": scores, "target": targets[:, None], "delta": delta})
        return terms["value"], terms["slope"], np.broadcast_to(terms["bend"], scores.shape)
    own = np.arange(len(scores)), targets.astype(np.int64)
    shifted = scores - scores.max(axis=1, keepdims=True)
    odds = np.exp(shifted)
    total = odds.sum(axis=1, keepdims=True)
    slopes = odds / total
    slopes[own] -= 1
    return np.log(total) - shifted[own][:, None], slopes, odds / total


def _bend(loss: Loss, weights: Array, rows: Chunk, block: Block) -> Array:
    return _terms(loss, rows, block[0] @ weights.T, block[1])[2]


def _sums(loss: Loss, weights: Array, rows: Chunk) -> list[Any]:
    def of(block: Block, _: int) -> list[Any]:
        x, y, counts = block
        values, slopes = _terms(loss, rows, x @ weights.T, y)[:2]
        return [(values * counts).sum(), (slopes * counts).T @ x]

    return sum_blocks(of, rows.operators())


def _hessian(
    loss: Loss, weights: Array, basis: Array | None, among: Array | None, rows: Chunk
) -> list[Array]:
    width = weights.shape[1] if basis is None else basis.shape[1]
    outputs, columns = np.nonzero(np.ones((len(weights), width)) if among is None else among)
    ends = np.searchsorted(outputs, np.arange(len(weights) + 1))

    def of(block: Block, number: int) -> list[Array]:
        (x, _, counts), bends = block, _bend(loss, weights, rows, block)
        total, z = np.zeros((len(columns),) * 2), x if basis is None else x @ basis
        for output, own in enumerate(map(slice, ends, ends[1:])):
            part = z if among is None else z[:, columns[own]]
            part = part * np.sqrt(bends[:, [output]] * counts)
            total[own, own] = part.T @ part
        if loss.program is None:
            shared = bends[:, outputs] * z[:, columns] * np.sqrt(counts)
            total -= shared.T @ shared
        return [total]

    return sum_blocks(of, rows.blocks(), large=len(columns) > _LARGE_MATRIX)


def _product(
    loss: Loss, weights: Array, known: dict[int, Array] | None, move: Array, rows: Chunk
) -> list[Array]:
    """`known` keeps each block's curvature for the next product."""
    bends = {} if known is None else known

    def of(block: Block, number: int) -> list[Array]:
        if number not in bends:
            bends[number] = _bend(loss, weights, rows, block)
        (x, _, counts), bend = block, bends[number]
        change = bend * (x @ move.T)
        if loss.program is None:
            change -= bend * change.sum(axis=1, keepdims=True)
        return [(change * counts).T @ x]

    return sum_blocks(of, rows.operators())


def _diagonal(loss: Loss, weights: Array, rows: Chunk) -> list[Array]:
    def of(block: Block, number: int) -> list[Array]:
        (x, _, counts), bend = block, _bend(loss, weights, rows, block)
        own = ((bend if loss.program else bend * (1 - bend)) * counts).T
        return [own @ x**2 if isinstance(x, np.ndarray) else x.squares(own)]

    return sum_blocks(of, rows.operators())


def _weighted(rows: Chunk, block: Block) -> Array:
    return np.asarray(block[0] if rows.weights is None else block[0] * np.sqrt(block[2]))


def _gram(rows: Chunk) -> list[Array]:
    def of(block: Block, _: int) -> list[Array]:
        return [(x := _weighted(rows, block)).T @ x]

    return sum_blocks(of, rows.blocks(), large=rows.columns > _LARGE_MATRIX)


def _stacked(triangle: Array, more: Array) -> Array:
    return np.asarray(np.linalg.qr(np.vstack([triangle, more]), mode="r"))


def _triangle(rows: Chunk) -> Array:
    size = rows.columns + 1
    blocks = (_weighted(rows, make()) for make in rows.blocks(2 * size))
    return reduce(_stacked, blocks, np.zeros((0, size)))
