"""A linear model's objective and its derivatives in plain float64 NumPy.

It shares no kernel with the race, so it can check one. Weights are (outputs, columns + 1).
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from gradrace.problems.dense import DenseRows
from gradrace.problems.losses import Loss
from gradrace.problems.problem import Array

_BLOCK_CELLS = 2**18
_FEWEST_BLOCK_ROWS = 256
_MOST_CELLS_KEPT = 2**23
# Beyond this condition number, the Gram matrix has lost the smallest directions.
_GRAM_CONDITION = 1e8

# Scaled rows, their targets, and a column of their weights.
Block = tuple[Array, Array, Array]


@dataclass(frozen=True)
class Objective:
    rows: DenseRows
    loss: Loss
    outputs: int
    # The L2 penalty on each column, and 0 for the intercept.
    penalties: Array
    # The L1 penalty, likewise.
    thresholds: Array
    # A small table's scaled blocks, by their length.
    _kept: dict[int, list[Block]] = field(default_factory=dict)

    @np.errstate(all="ignore")
    def at(self, weights: Array) -> tuple[float, Array]:
        """The value, and the gradient of all but the L1 penalty."""
        value, gradient = 0.0, np.zeros(weights.shape)
        for x, y, counts in self._blocks():
            values, slopes, _ = self._terms(x @ weights.T, y)
            value += float((values * counts).sum())
            gradient += (slopes * counts).T @ x
        pull, count = self.penalties * weights, self.rows.count
        penalty = float((pull * weights / 2 + self.thresholds * np.abs(weights)).sum())
        return value / count + penalty, gradient / count + pull

    def hessian(
        self, weights: Array, basis: Array | None = None, among: Array | None = None
    ) -> Array:
        """Output by output: for moves along `basis`, or of the weights that `among` flags."""
        if basis is not None and self._root[1] and basis.shape[1] > len(basis) / 2:
            # Turning the sum is cheaper than turning each row, and here loses nothing.
            turn = np.kron(np.eye(self.outputs), basis)
            return np.asarray(turn.T @ self.hessian(weights) @ turn)
        width = weights.shape[1] if basis is None else basis.shape[1]
        outputs, columns = np.nonzero(np.ones((self.outputs, width)) if among is None else among)
        ends = np.searchsorted(outputs, np.arange(self.outputs + 1))
        total = np.zeros((len(columns),) * 2)
        for x, y, counts in self._blocks():
            bends, z = self._terms(x @ weights.T, y)[2], x if basis is None else x @ basis
            for output, own in enumerate(map(slice, ends, ends[1:])):
                part = z if among is None else z[:, columns[own]]
                part = part * np.sqrt(bends[:, [output]] * counts)
                total[own, own] += part.T @ part
            if self.loss.program is None:
                shared = bends[:, outputs] * z[:, columns] * np.sqrt(counts)
                total -= shared.T @ shared
        if basis is None:
            return np.asarray(total / self.rows.count + np.diag(self.penalties[columns]))
        penalty = np.kron(np.eye(self.outputs), basis.T * self.penalties @ basis)
        return np.asarray(total / self.rows.count + penalty)

    def hessian_product(self, weights: Array) -> tuple[Callable[[Array], Array], float]:
        """The Hessian as a function of a move, and the mean curvature of a row."""
        bends = [self._terms(x @ weights.T, y)[2] for x, y, _ in self._blocks()]
        coupled = self.loss.program is None

        def product(move: Array) -> Array:
            total = np.zeros(move.shape)
            for (x, _, counts), bend in zip(self._blocks(), bends, strict=True):
                change = bend * (x @ move.T)
                if coupled:
                    change -= bend * change.sum(axis=1, keepdims=True)
                total += (change * counts).T @ x
            return np.asarray(total / self.rows.count + self.penalties * move)

        summed = sum(float((bend * (1 - bend) if coupled else bend).sum()) for bend in bends)
        return product, summed / self.rows.count / self.outputs

    @property
    def root(self) -> Array:
        """A matrix R for which RᵀR is the mean of xᵀx, accurate in the flattest directions too."""
        return self._root[0]

    @cached_property
    def _root(self) -> tuple[Array, bool]:
        """With whether the columns are well conditioned."""

        def weighted(blocks: Iterable[Block]) -> Iterable[Array]:
            return (x if self.rows.weights is None else x * np.sqrt(w) for x, _, w in blocks)

        gram = sum((x.T @ x for x in weighted(self._blocks())), np.zeros(())) / self.rows.count
        used = np.diag(gram) > 0
        sizes, directions = np.linalg.eigh(gram[np.ix_(used, used)])
        if sizes[0] * _GRAM_CONDITION > sizes[-1]:
            root = np.zeros((len(sizes), len(gram)))
            root[:, used] = (directions * np.sqrt(sizes)).T
            return root, True
        triangle: Array = np.zeros((0, len(gram)))
        for x in weighted(self._blocks(2 * len(gram))):
            triangle = np.asarray(np.linalg.qr(np.vstack([triangle, x]), mode="r"))
        return triangle / math.sqrt(self.rows.count), False

    def _block(self, picked: slice) -> Block:
        weights = self.rows.used_weights(picked)
        return *self.rows.scaled(picked), np.ones((1, 1)) if weights is None else weights[:, None]

    def _blocks(self, fewest_rows: int = _FEWEST_BLOCK_ROWS) -> Iterable[Block]:
        rows = self.rows
        step = max(_BLOCK_CELLS // (rows.columns + 1), fewest_rows)
        blocks = (self._block(slice(first, first + step)) for first in range(0, rows.count, step))
        if rows.count * (rows.columns + 1) > _MOST_CELLS_KEPT:
            return blocks
        if step not in self._kept:
            self._kept[step] = list(blocks)
        return self._kept[step]

    def _terms(self, scores: Array, targets: Array) -> tuple[Array, Array, Array]:
        """Each row's value, slopes and curvature. For softmax the last is the probabilities."""
        if program := self.loss.program:
            delta = self.loss.delta * self.rows.scaling.target_factor
            terms = program.run_numpy({"score": scores, "target": targets[:, None], "delta": delta})
            return terms["value"], terms["slope"], np.broadcast_to(terms["bend"], scores.shape)
        own = np.arange(len(scores)), targets.astype(np.int64)
        shifted = scores - scores.max(axis=1, keepdims=True)
        odds = np.exp(shifted)
        total = odds.sum(axis=1, keepdims=True)
        slopes = odds / total
        slopes[own] -= 1
        return np.log(total) - shifted[own][:, None], slopes, odds / total
