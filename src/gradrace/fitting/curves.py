"""Joins a formula to the rows that it is fitted to, and gives the best fit or a problem to race."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from gradrace.base.arrays import Array, is_sparse
from gradrace.base.errors import InputError
from gradrace.base.messages import Plural, say
from gradrace.curves.grouped import curve_of
from gradrace.curves.least_squares import Sample
from gradrace.curves.origin import solve_from_any_origin
from gradrace.curves.robust import WILD, solve_robustly
from gradrace.curves.solution import Solution, Undefined, solve
from gradrace.curves.widths import with_positive_widths
from gradrace.fitting.curve_limits import MOST_PARAMETERS, check_size
from gradrace.fitting.derived import quantities_of
from gradrace.fitting.examples import array_examples
from gradrace.losses.catalog import Huber, Squared
from gradrace.models.curve import KNOWN_NOISE, FittedCurve, typical_values
from gradrace.models.outline import Outline
from gradrace.notation.equation import left_name, parse_equation
from gradrace.options import Options
from gradrace.problems.curve import CurveProblem
from gradrace.problems.supervised import task_for
from gradrace.rows.arrays import LARGEST_VALUE, check_finite, check_range
from gradrace.tables.columns.encoding import ColumnEncoding
from gradrace.tables.measurements import Measurements
from gradrace.tables.schema import Schema
from gradrace.tables.weighting import array_weights, weighting_of
from gradrace.tracing.intervals import Interval


def of_arrays(
    x: Any, y: Any, options: Options, declared: Collection[str], names: Sequence[str] = ()
) -> Measurements:
    """Returns the rows of arrays, for the formula in `options`.

    One column is named x, and several x1, x2, ... The target has the left side's name, or is y.
    """
    examples = array_examples(x, y)
    features = examples.features
    if is_sparse(features) or examples.targets.dtype.kind == "U":
        raise InputError("--formula needs X as a dense array, and numbers as y.")
    width, text = features.shape[1], str(options.formula)
    numbered = [f"x{at + 1}" for at in range(width)] if width > 1 else ["x"]
    names = list(names or (examples.columns if hasattr(x, "columns") else numbered))
    target, weights = left_name(text) or "y", options.weight
    if weighting := weighting_of(options, [*names, target]):
        given = dict(zip([*names, target], [*features.T, examples.targets], strict=True))
        weights = weighting.checked_weights(given, np.ones(len(features), bool), _row_of_arrays)
    elif options.sigma is not None:
        weights = array_weights(options.sigma, len(features))
    examples = array_examples(x, y, weights, options.count)
    features = examples.features
    check_finite("X", features, names)
    equation = parse_equation(text, [*names, target], target, declared)
    if equation.subscripts or options.by is not None:
        raise InputError("Groups need a column of levels, so give a data frame or a file.")
    columns = features.T[[names.index(name) for name in equation.columns]]
    encodings = [ColumnEncoding(name, "number", fills=[0.0]) for name in equation.columns]
    return Measurements(
        equation,
        columns.astype(np.float64, copy=False),
        examples.targets.astype(np.float64, copy=False),
        examples.weights,
        Schema(target, encodings),
        _row_of_arrays,
        names,
        examples.counts,
        weighting=weighting,
    )


def _row_of_arrays(row: int) -> str:
    return say("Row {row} of the arrays", row=row)


class CurveData:
    """A formula with its rows. The best fit is solved for when it is first needed."""

    def __init__(
        self, rows: Measurements, start: Array, box: Interval | None, options: Options
    ) -> None:
        """`start` has NaN for each parameter that the user left open."""
        self.rows, self.equation, self.start, self.options = rows, rows.equation, start, options
        check_size(self.equation, options)
        box = with_positive_widths(self.equation, box)
        self.curve = curve_of(self.equation, box)
        self.task = task_for(rows.targets, "", "regression", options.loss, 0, 0, options.scale)
        self.knows_errors = options.sigma is not None
        self.quantities = quantities_of(options.derive or (), self.equation)
        self._check()
        left = self.equation.left_values(rows.targets)
        self._check_values(left)
        self.sample = Sample(rows.columns, left, rows.weights, rows.counts)

    @cached_property
    def solution(self) -> Solution:
        """The best fit from many starts, with its checks."""
        try:
            solution = solve_from_any_origin(self.curve, self.sample, self._solve)
        except Undefined as error:
            message = (
                "{row}: {formula} has no finite value or slope there, for any parameters within "
                "their bounds that were tried. Remove such rows, or change the formula."
                if self.curve.is_bounded
                else "{row}: {formula} has no finite value or slope there, for any parameters that "
                "were tried. Remove such rows, or change the formula."
            )
            row = self._named_row(error.args[0])
            raise InputError(message, row=row, formula=self.equation.right) from None
        if not self.knows_errors:
            return solution
        return replace(solution, error_scale=1.0, noise=self.sample.mean_precision**-0.5)

    def on_rows(self, kept: Array) -> CurveData:
        """Returns the same formula with only the flagged rows."""
        return CurveData(
            self.rows.picked(np.flatnonzero(kept)), self.start, self.curve.box, self.options
        )

    @property
    def free_parameters(self) -> int:
        """The number of parameters that their bounds do not fix."""
        return int(np.count_nonzero(np.less(*self.curve.box)))

    @property
    def freedom(self) -> int:
        """The degrees of freedom of the residuals."""
        return max(math.ceil(self.sample.observations - self.solution.end.rank), 0)

    @cached_property
    def model(self) -> FittedCurve:
        """The best fit as a model, with what its prediction intervals need."""
        solution, end = self.solution, self.solution.end
        if not np.isfinite(solution.error_scale):
            return self.model_at(end.point)
        spread, rows = end.spread * solution.error_scale, self.sample
        freedom = KNOWN_NOISE if self.knows_errors else self.freedom
        model = replace(self.model_at(end.point), spread=spread, noise=solution.noise)
        relative = np.sqrt(rows.precisions / rows.mean_precision)
        # Under a robust loss, a wild row shows that new rows may scatter more than the noise.
        scatters = np.ones(len(rows))
        if solution.delta and solution.noise:
            sizes = np.abs(rows.targets - model.predict(rows.columns.T)) * relative / solution.noise
            scatters = np.where(sizes > WILD, sizes, 1.0)
        return replace(
            model,
            freedom=freedom,
            weighting=self.rows.weighting,
            mean_weight=rows.mean_precision,
            scatters=typical_values(scatters, rows.row_repeats),
            mixed_scatters=typical_values(scatters / relative, rows.row_repeats),
        )

    def model_at(self, point: Array) -> FittedCurve:
        """Returns the model with these values of the parameters, which has no intervals."""
        return FittedCurve(self.equation, point, np.zeros((len(point), 0)), outline=self._outline)

    @cached_property
    def _outline(self) -> Outline | None:
        return Outline.of(self.sample.columns[: self.equation.width])

    @cached_property
    def schema(self) -> Schema:
        """How new rows are read, with the range of each column in training."""
        return self.rows.schema_with_limits()

    @cached_property
    def problem(self) -> CurveProblem:
        """The problem that optimizers race on."""
        return CurveProblem(
            self.equation, self.curve, self.sample, self.solution, self.start, self.task
        )

    def _solve(self, rows: Sample) -> Solution:
        loss, given = self.task.loss, (self.curve, rows, self.start, self.options.seed)
        return solve_robustly(*given, loss.delta) if loss.estimates_delta else solve(*given)

    def _check(self) -> None:
        """Raises an error for a loss or a formula that cannot be fitted to so many rows."""
        names, rows = self.equation.parameters, len(self.rows.targets)
        if not isinstance(self.task.loss, Squared | Huber):
            raise InputError(
                "--formula takes the squared or huber loss, not {loss}.", loss=self.task.loss.name
            )
        if isinstance(self.task.loss, Huber):
            error = "{flag} needs least squares, and cannot go with --loss huber."
            self.options.refuse(error, "formula", but=("start", "bounds", "by", "derive"))
        if self.options.profile and len(names) > MOST_PARAMETERS:
            raise InputError(
                "--profile fits everything again many times for each parameter, so it takes at "
                "most {most} parameters. --by takes any number of groups.",
                most=MOST_PARAMETERS,
            )
        if self.free_parameters > rows:
            raise InputError(
                Plural(
                    "rows",
                    "the formula has {count:# parameters} ({names:list}), but there is only 1 row "
                    "to fit them to.",
                    "the formula has {count:# parameters} ({names:list}), but there are only "
                    "{rows:# rows} to fit them to.",
                ),
                count=len(names),
                names=names,
                rows=rows,
            )

    def _check_values(self, left: Array) -> None:
        """Raises an error unless the left side and the columns hold numbers of a usable size."""
        if (row := _first_unusable(left)) is not None:
            raise InputError(
                "{row}: {side} has no usable value there.",
                row=self._named_row(row, with_target=True),
                side=self.equation.left,
            )
        if (row := _first_unusable(self.rows.columns)) is not None:
            raise InputError(
                "{row}: a column has no usable value there.",
                row=self._named_row(row, with_target=True),
            )
        check_range(self.equation.left, left)
        for name, column in zip(self.equation.columns, self.rows.columns, strict=True):
            check_range(name, column)

    def _named_row(self, row: int, with_target: bool = False) -> str:
        """Returns where a row is, followed by its values."""
        # A grouping column's code would mean nothing to a user.
        numbers = self.rows.columns[: self.equation.width, row]
        values = dict(zip(self.equation.columns, numbers, strict=False))
        if with_target:
            values[self.equation.target] = self.rows.targets[row]
        return say("{place} ({values:list})", place=self.rows.place(row), values=values)


def _first_unusable(values: Array) -> int | None:
    """Returns the first row with NaN or a vast number. The rows lie along the last axis."""
    if max(-values.min(), values.max()) <= LARGEST_VALUE:
        return None
    return int(np.atleast_2d(np.abs(values) <= LARGEST_VALUE).all(axis=0).argmin())
