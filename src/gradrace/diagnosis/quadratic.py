"""A quadratic formula in exact fractions, since rounding cannot tell flat from curved."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from gradrace.base.arrays import Array
from gradrace.problems.formula import FormulaProblem
from gradrace.tracing.affine import as_typed
from gradrace.tracing.intervals import Interval
from gradrace.tracing.program import Program

_MOST_VARIABLES = 12
_MOST_INSTRUCTIONS = 500
_EXACT: dict[str, Any] = {
    "add": operator.add,
    "subtract": operator.sub,
    "negative": operator.neg,
    "multiply": operator.mul,
    "chain": operator.mul,
    "divide": operator.truediv,
}


@dataclass(frozen=True)
class Quadratic:
    convex: bool
    bounded: bool
    hessian: Array
    rank: int

    @classmethod
    def of(cls, formula: FormulaProblem) -> Quadratic | None:
        size, program = len(formula.start), formula.value_program
        if size > _MOST_VARIABLES or len(program.instructions) > _MOST_INSTRUCTIONS:
            return None
        if _degree(program) > 2:
            return None
        # Differences of a quadratic are its derivatives. Index 0 stands for the origin.
        units = np.eye(size + 1, size, -1, int)
        values = _exact(program, (units[:, None] + units).transpose(2, 0, 1))
        exact = values[1:, 1:] - values[:1, 1:] - values[1:, :1] + values[0, 0]
        slopes = values[0, 1:] - values[0, 0] - exact.diagonal() / 2
        hessian = formula.hessians(formula.start[:, None])[0]
        system, rank, bounded = np.column_stack([exact, slopes]), 0, True
        for place in range(size):
            row = system[place]
            if row[place] < 0 or (row[place] == 0 and any(row[place:size])):
                return cls(False, False, hessian, size)
            if row[place]:
                system[place + 1 :] -= np.outer(system[place + 1 :, place], row / row[place])
                rank += 1
            elif row[size]:
                bounded = False
        return cls(True, bounded, hessian, rank)

    def distances(self, slopes: Interval) -> Array:
        """How far each variable can be from the nearest minimum, given the gradient."""
        values, vectors = np.linalg.eigh(self.hessian)
        values, vectors = (part[..., len(values) - self.rank :] for part in (values, vectors))
        if not self.rank or values[0] < 1e-10 * values[-1]:
            return np.full(slopes.low.shape, np.inf)
        return np.asarray(np.abs(vectors / values @ vectors.T) @ slopes.magnitude)


def _degree(program: Program) -> float:
    def operate(op: str, *degrees: float) -> float:
        if op not in _EXACT or (op == "divide" and degrees[1]):
            return np.inf
        return sum(degrees) if op == "multiply" else max(degrees)

    return program.run(dict.fromkeys(program.inputs, 1.0), operate, lambda _: 0.0)["0"]


def _exact(program: Program, points: Array) -> Array:
    inputs = {str(place): row.astype(object) * Fraction(1) for place, row in enumerate(points)}
    results: Any = program.run(inputs, lambda op, *args: _EXACT[op](*args), as_typed)
    return np.asarray(results["0"])
