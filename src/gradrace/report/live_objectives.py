"""Records a problem's loss and gradient as a program that the live page can run on each row."""

from typing import NamedTuple

import numpy as np

from gradrace.base.arrays import Array
from gradrace.problems.curve import CurveProblem
from gradrace.problems.formula import FormulaProblem
from gradrace.problems.linear import LinearProblem
from gradrace.report.scatter import MOST_ROWS
from gradrace.tracing.program import Program
from gradrace.tracing.value import lift, variable


class LiveObjective(NamedTuple):
    """A program for one row, and the rows to average it over.

    Its inputs are the parameters p0, p1, ... and a row's cells x0, x1, ... Its outputs are
    `loss`, and the gradient's entries under the names 0, 1, ...
    """

    program: Program
    rows: Array


def of_formula(problem: FormulaProblem) -> LiveObjective:
    """Returns a formula's objective, which has one empty row."""
    point = {str(index): variable(f"p{index}") for index in range(problem.size)}
    loss = problem.value_program.applied(point)["0"]
    outputs = problem.slope_program.applied(point) | {"loss": loss}
    return LiveObjective(Program.record(outputs), np.zeros((1, 0)))


def of_curve(problem: CurveProblem) -> LiveObjective:
    """Returns a fitted formula's objective. A row holds its columns, its target and its weight."""
    picked = np.linspace(0, problem.rows - 1, min(problem.rows, MOST_ROWS)).astype(int)
    sample, width = problem.sample.picked(picked), problem.curve.width
    constants = {f"c{index}": lift(value) for index, value in enumerate(problem.constants.tolist())}
    terms = problem.row_program.applied(constants | {"target": variable(f"x{width}")})
    outputs = {name: term * variable(f"x{width + 1}") for name, term in terms.items()}
    weights = sample.row_weights / sample.row_weights.mean()
    rows = np.vstack([sample.columns, sample.targets, weights]).T
    return LiveObjective(Program.record(outputs), rows)


def of_linear_model(problem: LinearProblem) -> LiveObjective | None:
    """Returns a linear model's objective. A row holds its features, its target and its weight.

    The page cannot run sparse rows, an L1 penalty, or a loss of several scores.
    """
    if problem.sparse_rows or problem.l1 or not problem.loss.program:
        return None
    chunk = problem.training.first
    point = [variable(f"p{index}") for index in range(problem.size)]
    *cells, target, weight = (variable(f"x{index}") for index in range(problem.size + 2))
    score = sum((param * cell for param, cell in zip(point, cells, strict=True)), lift(0.0))
    delta = lift(problem.loss.delta * chunk.scaling.target_factor)
    row = problem.loss.program.applied({"score": score, "target": target, "delta": delta})

    l2_weights = problem.penalties()[0].tolist()
    l2_slopes = [param * l2 for param, l2 in zip(point, l2_weights, strict=True)]
    outputs = {
        str(index): weight * row["slope"] * cells[index] + l2_slopes[index]
        for index in range(problem.size)
    }
    l2_terms = (param * slope / 2 for param, slope in zip(point, l2_slopes, strict=True))
    penalty = sum(l2_terms, lift(0.0))
    outputs["loss"] = (weight * row["value"] + penalty) * problem.units.loss

    features, targets, weights = chunk.block(chunk.spread_out(MOST_ROWS))
    rows = np.column_stack([features, targets, np.broadcast_to(weights, (len(targets), 1))])
    return LiveObjective(Program.record(outputs), rows)
