"""Analyses a quadratic formula in exact fractions, since rounding cannot tell flat from curved."""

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

# Fractions are slow, so larger formulas are left to the other tests.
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
    """What is known for certain of a polynomial of degree 2 or less."""

    convex: bool
    # Whether it has a lowest value.
    bounded: bool
    hessian: Array
    rank: int

    @classmethod
    def of(cls, formula: FormulaProblem) -> Quadratic | None:
        """Returns the formula's analysis, or None if it is no quadratic or is too large."""
        size, program = len(formula.start), formula.value_program
        if size > _MOST_VARIABLES or len(program.instructions) > _MOST_INSTRUCTIONS:
            return None
        if _degree(program) > 2:
            return None
        hessian = formula.hessians(formula.start[:, None])[0]
        # Gaussian elimination. A negative pivot shows a direction that curves down, and a slope
        # along a flat direction shows that there is no lowest value.
        system, rank, bounded = np.column_stack(_exact_derivatives(program, size)), 0, True
        for place in range(size):
            row = system[place]
            if row[place] < 0 or (row[place] == 0 and any(row[place:size])):
                return cls(convex=False, bounded=False, hessian=hessian, rank=size)
            if row[place]:
                system[place + 1 :] -= np.outer(system[place + 1 :, place], row / row[place])
                rank += 1
            elif row[size]:
                bounded = False
        return cls(convex=True, bounded=bounded, hessian=hessian, rank=rank)

    def distances(self, slopes: Interval) -> Array:
        """Returns how far each variable can be from the nearest minimum, given the gradient."""
        values, vectors = np.linalg.eigh(self.hessian)
        values, vectors = (part[..., len(values) - self.rank :] for part in (values, vectors))
        if not self.rank or values[0] < 1e-10 * values[-1]:
            return np.full(slopes.low.shape, np.inf)
        return np.asarray(np.abs(vectors / values @ vectors.T) @ slopes.magnitude)


def _degree(program: Program) -> float:
    """Returns the program's degree as a polynomial, or infinity if it is none."""

    def operate(op: str, *degrees: float) -> float:
        if op not in _EXACT or (op == "divide" and degrees[1]):
            return np.inf
        return sum(degrees) if op == "multiply" else max(degrees)

    return program.run(dict.fromkeys(program.inputs, 1.0), operate, lambda _: 0.0)["0"]


def _exact_derivatives(program: Program, size: int) -> tuple[Array, Array]:
    """Returns a quadratic's Hessian and its gradient at the origin, as fractions."""
    # Differences of a quadratic are its derivatives. Index 0 stands for the origin.
    units = np.eye(size + 1, size, -1, int)
    values = _exact_values(program, (units[:, None] + units).transpose(2, 0, 1))
    hessian = values[1:, 1:] - values[:1, 1:] - values[1:, :1] + values[0, 0]
    return hessian, values[0, 1:] - values[0, 0] - hessian.diagonal() / 2


def _exact_values(program: Program, points: Array) -> Array:
    """Returns the program's values at whole-numbered points, as fractions."""
    inputs = {str(place): row.astype(object) * Fraction(1) for place, row in enumerate(points)}
    results: Any = program.run(inputs, lambda op, *args: _EXACT[op](*args), as_typed)
    return np.asarray(results["0"])
