"""A formula that is fitted to rows, as a problem to race."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from gradrace.base.arrays import Array
from gradrace.base.errors import InputError
from gradrace.base.fingerprints import fingerprint
from gradrace.curves.least_squares import Curve, Sample, names
from gradrace.kernels.call import Call, bind
from gradrace.kernels.curve import batch_gradient
from gradrace.kernels.threads import StopFlag
from gradrace.problems.data import Names, Task
from gradrace.problems.linear import LinearProblem
from gradrace.problems.problem import Sampling, Scale, Solvable
from gradrace.rows.dense import DenseRows
from gradrace.rows.scaling import Scaling
from gradrace.tracing.derivatives import gradient
from gradrace.tracing.functions import maximum, minimum
from gradrace.tracing.intervals import Interval
from gradrace.tracing.program import Program
from gradrace.tracing.value import variable

if TYPE_CHECKING:
    from gradrace.curves.solution import Solution
    from gradrace.notation.equation import Equation

# A parameter starts so far off that the curve moves by this share of the target's spread.
_OFF_BY = 0.3
# The step of the differences that give a Hessian, relative to a parameter's size.
_DIFFERENCE = 1e-5


class CurveProblem(Solvable):
    """Near its best fit it is like a linear model, whose scaling and rates it borrows.

    The user's parameters are `shifts + stretch @ point`.
    """

    working_share = LinearProblem.working_share

    def __init__(
        self,
        equation: Equation,
        curve: Curve,
        sample: Sample,
        best: Solution,
        start: Array,
        task: Task,
    ) -> None:
        """`start` has NaN for each parameter that the user left open."""
        self.equation, self.curve, self.sample, self.best = equation, curve, sample, best
        self.size, self.rows, self.dtype = curve.size, len(sample), np.dtype(np.float64)
        self.task = replace(task, loss=replace(task.loss, delta=best.delta))
        unbounded = np.isinf(curve.box.low) & np.isinf(curve.box.high)
        is_one = [slope.op == "constant" and slope.known == 1 for slope in curve.slopes]
        self._offset = next(iter(np.flatnonzero(unbounded & is_one).tolist()), None)
        self._linear = self._linearised()
        self._shifts, self._stretch = self._units()
        ends = (np.array(curve.box) - self._shifts) / self._stretch.diagonal()
        self.box = Interval(*ends) if curve.is_bounded else None
        self.start = self._start(start)
        self.start_loss = float(self.evaluate(self.start[:, None])[0])
        self.baseline = self._linear.baseline
        if not np.isfinite(self.start_loss):
            place = dict(zip(equation.parameters, self.params_of(self.start), strict=True))
            raise InputError(
                "the formula is not finite on every row at the start ({start:list}).", start=place
            )
        self.ceiling = 100 * max(self.start_loss, self.baseline)

    def bind_gradient(
        self, params: Array, grads: Array, sampling: Sampling, stop: StopFlag
    ) -> Call:
        return bind(
            batch_gradient,
            self.row_program.only(names("", self.size)),
            params.shape[2],
            table=self._table.table(self.dtype),
            params=params,
            grads=grads,
            constants=self.constants,
            box=None if self.box is None else np.concatenate(self.box),
            packs=len(params),
            batch_size=sampling.batch_size or self.rows,
            seed=sampling.seed,
            skipped=sampling.skipped,
            stop=stop,
        )

    @np.errstate(all="ignore")
    def evaluate(self, points: Array) -> Array:
        misfits = self.curve.misfits(self.in_user_units(points), self.sample, self.best.delta)
        return np.asarray(misfits / self._weight)

    @np.errstate(all="ignore")
    def value_and_gradient(self, point: Array) -> tuple[float, Array]:
        params, sample, limit = self.params_of(point), self.sample, self.best.delta or np.inf
        errors = self.curve.values(params, sample.columns) - sample.targets
        inner, shares = errors.clip(-limit, limit), sample.row_weights / self._weight
        slopes = self.curve.slopes_at(params, sample.columns) @ (2 * shares * inner)
        loss, unit = shares @ (inner * (2 * errors - inner)), self._linear.units.loss
        return float(loss / unit), slopes @ self._stretch / unit

    def hessians(self, points: Array) -> Array:
        """Returns the Hessians, by differences of exact gradients."""

        def at(point: Array) -> Array:
            sizes = np.ones(self.size) if self.task.scale else np.abs(point) + 1e-3
            steps = np.diag(_DIFFERENCE * sizes)
            pairs = [
                [self.value_and_gradient(point + way * s)[1] for s in steps] for way in (1, -1)
            ]
            rows = np.subtract(pairs[0], pairs[1]) / (2 * steps.diagonal()[:, None])
            return np.asarray((rows + rows.T) / 2)

        return np.array([at(point) for point in points.T])

    @np.errstate(all="ignore")
    def in_user_units(self, points: Array) -> Array:
        params = (self._stretch @ points).T + self._shifts
        # On a bound, rounding must not put it outside.
        is_inside = self.box is not None and (self.confine(points) == points).T
        return np.asarray(np.where(is_inside, params.clip(*self.curve.box), params))

    def point_of(self, params: Array) -> Array:
        return np.asarray(np.linalg.solve(self._stretch, params - self._shifts))

    def scale(self, batch_size: int | None) -> Scale:
        return self._linear.scale(batch_size)

    def effort(self, batch_size: int | None) -> float:
        return len(self.row_program.instructions) * (batch_size or self.rows) + 20.0

    def usual_budget(self) -> int:
        return self._linear.usual_budget()

    def tolerance(self, loss: float) -> float:
        return self._linear.tolerance(loss)

    def steps_per_epoch(self, batch_size: int | None) -> int:
        return self._linear.steps_per_epoch(batch_size)

    def is_stochastic(self, batch_size: int | None) -> bool:
        return self._linear.is_stochastic(batch_size)

    def parameter_names(self) -> list[str]:
        return list(self.equation.parameters)

    def identity(self) -> dict[str, str]:
        sample = self.sample
        checksum = fingerprint([sample.columns, sample.targets, sample.weights])
        return {"the data": f"{self.rows:,} rows with checksum {checksum}"}

    def summary(self) -> dict[str, Any]:
        return {
            "kind": "curve",
            "formula": self.equation.text,
            "rows": self.rows,
            "columns": list(self.equation.columns),
            "target": self.equation.target,
            "parameters": self.parameter_names(),
            "start": self.params_of(self.start).tolist(),
            "loss": self.task.loss.name,
            **({"delta": self.best.delta} if self.best.delta else {}),
            "scaled": self.task.scale,
        }

    @cached_property
    def _weight(self) -> float:
        return float(self.sample.row_weights.sum())

    @cached_property
    def _table(self) -> DenseRows:
        sample, plain = self.sample, Scaling.none(self.curve.width)
        targets, features = map(np.ascontiguousarray, (sample.targets, sample.columns.T))
        return DenseRows(features, targets, plain, weights=sample.weights)

    @cached_property
    def _weights(self) -> list[int]:
        """The parameters that are weights of the linear model, whose intercept is the offset."""
        return [at for at in range(self.size) if at != self._offset]

    def _linearised(self) -> LinearProblem:
        slopes = self.curve.slopes_at(self.best.end.point, self.sample.columns)[self._weights]
        features = np.ascontiguousarray(np.nan_to_num(slopes.T, posinf=0, neginf=0))
        rows = replace(self._table, features=features, scaling=Scaling.none(len(slopes)))
        task = replace(self.task, intercept=self._offset is not None)
        return LinearProblem(rows, None, task, Names(names("p", len(slopes)), ""))

    def _units(self) -> tuple[Array, Array]:
        scaling, units = self._linear.training.scaling, self._linear.units
        shifts, stretch = np.zeros(self.size), np.eye(self.size) * units.score
        # A parameter that does nothing at the best fit keeps the size that it has there.
        sizes = np.abs(self.best.end.point[self._weights]) / units.score
        stretch[self._weights, self._weights] *= np.where(
            scaling.factors, scaling.factors, sizes + (sizes == 0)
        )
        if self._offset is not None:
            shifts[self._offset] = units.offset
            stretch[self._offset, self._weights] = (
                -scaling.centres * stretch.diagonal()[self._weights]
            )
        return shifts, stretch

    def _start(self, given: Array) -> Array:
        """Returns the start. Linear parameters start as in a linear race, others off their best."""
        best, curve = self.best.end.point, self.curve
        slopes = curve.slopes_at(best, self.sample.columns)
        spread = np.std(self.sample.targets) / np.sqrt((slopes**2).mean(axis=1) + 1e-300)
        away = np.minimum(_OFF_BY * spread, _OFF_BY * np.abs(best))
        for share in (1, -1, 0.1, -0.1, 0):
            params = best + share * away
            params[curve.linear] = self._shifts[curve.linear]
            params = np.where(np.isnan(given), params, given).clip(*curve.box)
            if np.isfinite(curve.factors(params[None], self.sample)).all():
                break
        return self.confine(self.point_of(params)[:, None])[:, 0]

    @cached_property
    def constants(self) -> Array:
        """The inputs c0, c1, ... of `row_program`, so that it serves any data."""
        scalars = [2 / self._linear.units.loss, self.best.delta or np.inf]
        rows = self._shifts, self._stretch.diagonal(), self._stretch[self._offset or 0]
        return np.concatenate([*rows, scalars])

    @cached_property
    def row_program(self) -> Program:
        """One row's slopes, by their positions, and its `loss` in the user's units."""
        size, point = self.size, [variable(name) for name in names("p", self.size)]
        constants = [variable(name) for name in names("c", 3 * size + 2)]
        params = [constants[at] + constants[size + at] * point[at] for at in range(size)]
        if self._offset is not None:
            params[self._offset] += sum(
                constants[2 * size + at] * point[at] for at in self._weights
            )
        inputs = self.curve.inputs | dict(zip(names("p", size), params, strict=True))
        value = self.curve.model.applied(inputs)["0"]
        error, (factor, limit) = value - variable("target"), constants[-2:]
        inner = maximum(minimum(error, limit), -limit)
        # Unlike the clipped error, 0 times the value is NaN outside the formula's domain.
        pull, slopes = factor * inner + 0.0 * value, gradient(value, point)
        outputs = {str(at): pull * slope for at, slope in enumerate(slopes)}
        return Program.record(outputs | {"loss": inner * (2 * error - inner)}).expanded
