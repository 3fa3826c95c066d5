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


@dataclass(frozen=True)
class Objective:
    rows: DenseRows
    loss: Loss
    outputs: int
    # The L2 penalty on each column, and 0 for the intercept.
    penalties: Array
    # A small table's scaled blocks, by their length.
    _kept: dict[int, list[tuple[Array, Array]]] = field(default_factory=dict)

    @np.errstate(all="ignore")
    def at(self, weights: Array) -> tuple[float, Array]:
        """The value and the gradient."""
        value, gradient = 0.0, np.zeros(weights.shape)
        for x, y in self._blocks():
            values, slopes, _ = self._terms(x @ weights.T, y)
            value += float(values.sum())
            gradient += slopes.T @ x
        pull = self.penalties * weights
        count = self.rows.count
        return value / count + float((pull * weights).sum()) / 2, gradient / count + pull

    def hessian(self, weights: Array, basis: Array | None = None) -> Array:
        """For moves along the columns of `basis`, output by output."""
        penalty = np.diag(self.penalties) if basis is None else basis.T * self.penalties @ basis
        total = np.zeros((self.outputs * len(penalty),) * 2)
        for x, y in self._blocks():
            bends = self._terms(x @ weights.T, y)[2]
            z = x if basis is None else x @ basis
            for output, bend in enumerate(bends.T):
                own, scaled = slice(output * z.shape[1], (output + 1) * z.shape[1]), z.T * bend**0.5
                total[own, own] += scaled @ scaled.T
            if self.loss.program is None:
                shared = (bends[:, :, None] * z[:, None, :]).reshape(len(z), -1)
                total -= shared.T @ shared
        hessian: Array = total / self.rows.count + np.kron(np.eye(self.outputs), penalty)
        return hessian

    def hessian_product(self, weights: Array) -> tuple[Callable[[Array], Array], float]:
        """The Hessian as a function of a move, and the mean curvature of a row."""
        bends = [self._terms(x @ weights.T, y)[2] for x, y in self._blocks()]
        coupled = self.loss.program is None

        def product(move: Array) -> Array:
            total = np.zeros(move.shape)
            for (x, _), bend in zip(self._blocks(), bends, strict=True):
                change = bend * (x @ move.T)
                if coupled:
                    change -= bend * change.sum(axis=1, keepdims=True)
                total += change.T @ x
            result: Array = total / self.rows.count + self.penalties * move
            return result

        summed = sum(float((bend * (1 - bend) if coupled else bend).sum()) for bend in bends)
        return product, summed / self.rows.count / self.outputs

    @cached_property
    def root(self) -> Array:
        """A matrix R for which RᵀR is the mean of xᵀx, accurate in the flattest directions too."""
        gram = sum((x.T @ x for x, _ in self._blocks()), np.zeros(())) / self.rows.count
        used = np.diag(gram) > 0
        sizes, directions = np.linalg.eigh(gram[np.ix_(used, used)])
        if sizes[0] * _GRAM_CONDITION > sizes[-1]:
            root = np.zeros((len(sizes), len(gram)))
            root[:, used] = (directions * np.sqrt(sizes)).T
            return root
        triangle: Array = np.zeros((0, len(gram)))
        for x, _ in self._blocks(2 * len(gram)):
            triangle = np.asarray(np.linalg.qr(np.vstack([triangle, x]), mode="r"))
        return triangle / math.sqrt(self.rows.count)

    def _blocks(self, fewest_rows: int = _FEWEST_BLOCK_ROWS) -> Iterable[tuple[Array, Array]]:
        rows = self.rows
        step = max(_BLOCK_CELLS // (rows.columns + 1), fewest_rows)
        blocks = (rows.scaled(slice(first, first + step)) for first in range(0, rows.count, step))
        if rows.count * (rows.columns + 1) > _MOST_CELLS_KEPT:
            return blocks
        if step not in self._kept:
            self._kept[step] = list(blocks)
        return self._kept[step]

    def _terms(self, scores: Array, targets: Array) -> tuple[Array, Array, Array]:
        """Each row's value, slopes and curvature. For softmax the last is the probabilities."""
        if program := self.loss.program:
            terms = program.run_numpy({"score": scores, "target": targets[:, None]})
            return terms["value"], terms["slope"], np.broadcast_to(terms["bend"], scores.shape)
        own = np.arange(len(scores)), targets.astype(np.int64)
        shifted = scores - scores.max(axis=1, keepdims=True)
        odds = np.exp(shifted)
        total = odds.sum(axis=1, keepdims=True)
        slopes = odds / total
        slopes[own] -= 1
        return np.log(total[:, 0]) - shifted[own], slopes, odds / total
