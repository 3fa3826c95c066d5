"""A formula and the rows that it is fitted to: the checks, the best fit and the problem to race."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from gradrace.base.arrays import Array, is_sparse
from gradrace.base.errors import InputError
from gradrace.base.wording import counted, listed, number
from gradrace.curves.least_squares import Curve, Sample
from gradrace.curves.origin import solve_from_any_origin
from gradrace.curves.robust import WILD, solve_robustly
from gradrace.curves.solution import Solution, Undefined, solve
from gradrace.fitting.examples import array_examples
from gradrace.losses.catalog import Huber, Squared
from gradrace.models.curve import FittedCurve, typical_values
from gradrace.notation.equation import left_name, parse_equation
from gradrace.options import Options
from gradrace.problems.curve import CurveProblem
from gradrace.problems.supervised import task_for
from gradrace.rows.arrays import LARGEST_VALUE, check_finite, check_range
from gradrace.tables.columns.encoding import ColumnEncoding
from gradrace.tables.measurements import Measurements
from gradrace.tables.schema import Schema
from gradrace.tracing.intervals import Interval

MOST_PARAMETERS, _MOST_OPERATIONS = 100, 2000


def of_arrays(
    x: Any, y: Any, options: Options, declared: Collection[str], names: Sequence[str] = ()
) -> Measurements:
    """One column is x, and several are x1, x2, ... The target has the left side's name, or is y."""
    examples = array_examples(x, y, options.weight, options.count)
    if is_sparse(features := examples.features) or examples.targets.dtype.kind == "U":
        raise InputError("--formula needs X as a dense array, and numbers as y.")
    width, text = features.shape[1], str(options.formula)
    numbered = [f"x{at + 1}" for at in range(width)] if width > 1 else ["x"]
    names = list(names or (examples.columns if hasattr(x, "columns") else numbered))
    check_finite("X", features, names)
    target = left_name(text) or "y"
    equation = parse_equation(text, [*names, target], target, declared)
    columns = features.T[[names.index(name) for name in equation.columns]]
    encodings = [ColumnEncoding(name, "number", fills=[0.0]) for name in equation.columns]
    return Measurements(
        equation,
        columns.astype(np.float64, copy=False),
        examples.targets.astype(np.float64, copy=False),
        examples.weights,
        Schema(target, encodings),
        "Row {} of the arrays".format,
        names,
        examples.counts,
    )


class CurveData:
    def __init__(
        self, rows: Measurements, start: Array, box: Interval | None, options: Options
    ) -> None:
        """`start` has NaN for each parameter that the user left open."""
        self.rows, self.equation, self.start, self.options = rows, rows.equation, start, options
        self.curve = Curve(self.equation.model, len(start), len(rows.columns), box)
        self.task = task_for(rows.targets, "", "regression", options.loss, 0, 0, options.scale)
        self._check()
        left = self.equation.response.run_numpy({"x0": rows.targets})["0"]
        for values, side in ((left, self.equation.left), (rows.columns, "a column")):
            if not max(-values.min(), values.max()) <= LARGEST_VALUE:
                row = np.atleast_2d(np.abs(values) <= LARGEST_VALUE).all(axis=0).argmin()
                raise InputError(f"{self._row(int(row), True)}: {side} has no usable value there.")
        check_range(self.equation.left, left)
        for name, column in zip(self.equation.columns, rows.columns, strict=True):
            check_range(name, column)
        self.sample = Sample(rows.columns, left, rows.weights, rows.counts)

    @cached_property
    def solution(self) -> Solution:
        try:
            return solve_from_any_origin(self.curve, self.sample, self._solve)
        except Undefined as error:
            within = " within their bounds" * self.curve.is_bounded
            raise InputError(
                f"{self._row(error.args[0])}: {self.equation.right} has no finite value or slope "
                f"there, for any parameters{within} that were tried. Remove such rows, or change "
                "the formula."
            ) from None

    @cached_property
    def model(self) -> FittedCurve:
        solution, end = self.solution, self.solution.end
        if not np.isfinite(solution.error_scale):
            return self.model_at(end.point)
        spread, rows = end.spread * solution.error_scale, self.sample
        freedom = math.ceil(rows.observations - end.rank)
        model = FittedCurve(self.equation, end.point, spread, solution.noise, freedom)
        relative = np.sqrt(rows.precisions / rows.mean_precision)
        scatters = np.ones(len(rows))
        if solution.delta and solution.noise:
            sizes = np.abs(rows.targets - model.predict(rows.columns.T)) * relative / solution.noise
            scatters = np.where(sizes > WILD, sizes, 1.0)
        return replace(
            model,
            mean_weight=rows.mean_precision,
            scatters=typical_values(scatters, rows.row_repeats),
            mixed_scatters=typical_values(scatters / relative, rows.row_repeats),
        )

    def model_at(self, point: Array) -> FittedCurve:
        return FittedCurve(self.equation, point, np.zeros((len(point), 0)))

    @cached_property
    def schema(self) -> Schema:
        columns = self.sample.columns
        return self.rows.schema.with_limits(np.array([columns.min(axis=1), columns.max(axis=1)]))

    @cached_property
    def problem(self) -> CurveProblem:
        return CurveProblem(
            self.equation, self.curve, self.sample, self.solution, self.start, self.task
        )

    def _solve(self, rows: Sample) -> Solution:
        loss, given = self.task.loss, (self.curve, rows, self.start, self.options.seed)
        return solve_robustly(*given, loss.delta) if loss.estimates_delta else solve(*given)

    def _check(self) -> None:
        names, rows = self.equation.parameters, len(self.rows.targets)
        if not isinstance(self.task.loss, Squared | Huber):
            raise InputError(
                f"--formula takes the squared or huber loss, not {self.task.loss.name}."
            )
        if len(names) > MOST_PARAMETERS or len(self.curve.model.instructions) > _MOST_OPERATIONS:
            raise InputError(
                f"the formula is too large: the limits are {MOST_PARAMETERS} parameters and "
                f"{_MOST_OPERATIONS:,} operations."
            )
        if np.count_nonzero(np.less(*self.curve.box)) > rows:
            raise InputError(
                f"the formula has {counted(len(names), 'parameters')} ({listed(names)}), but there "
                f"{'are' if rows > 1 else 'is'} only {counted(rows, 'rows')} to fit them to."
            )

    def _row(self, row: int, with_target: bool = False) -> str:
        names, values = self.equation.columns, self.rows.columns[:, row]
        target = f", {self.equation.target} = {number(self.rows.targets[row])}" * with_target
        return f"{self.rows.place(row)} ({listed(names, values)}{target})"
