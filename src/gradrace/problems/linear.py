"""Linear regression, and logistic and softmax classification."""

import math
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from gradrace.base.arrays import Array, Numbered
from gradrace.base.errors import InputError
from gradrace.kernels import lanes
from gradrace.kernels.call import Call
from gradrace.kernels.threads import StopFlag
from gradrace.problems import linear_passes as passes
from gradrace.problems.data import Coefficients, DataProblem, Names, Task
from gradrace.problems.objective import Objective
from gradrace.problems.problem import Listed, Sampling, Scale, Solvable, Touches
from gradrace.rows.rows import Chunk, Rows
from gradrace.rows.sparse import SparseRows

# The curvature is estimated from so many rows, by so many rounds of the power method.
_SAMPLE_ROWS, _POWER_ROUNDS = 2048, 20
_MOST_NAMED = 2001
# Losses that differ by less than this share count as the same.
_SAME_LOSS = 1e-4
# An entry of a sparse row costs about as much as this many cells of a dense one.
_ENTRY_EFFORT = 8


class LinearProblem(DataProblem, Solvable):
    """A linear model. Its parameters are, for each output, the weights and then an intercept."""

    _epochs_by_size = (1e4, 1000), (1.5e6, 100), (1e7, 20), (np.inf, 5)

    def __init__(self, training: Rows, held_out: Rows | None, task: Task, names: Names) -> None:
        super().__init__(training, held_out, task, names)
        self.size = self.outputs * (training.columns + 1)
        self.start = np.zeros(self.size, self.dtype)
        self.is_standard = task.scale and not self.sparse_rows

    def _scaled(self, rows: Rows) -> Rows:
        return rows.for_training(self.loss)

    def bind_gradient(
        self, params: Array, grads: Array, sampling: Sampling, stop: StopFlag
    ) -> Call:
        rows = self.training.first
        return passes.dense_gradient(rows, self._pass, params, grads, sampling, stop)

    def bind_sums(self, point: Array, stop: StopFlag) -> Call:
        params = lanes.Packing(0, 1, lanes.full_lanes(np.float64)).pack(point, np.float64)
        return passes.bind_dense_sums(self.training.first, self._pass, params, self.rows, stop)

    def scaled_penalties(self) -> tuple[float, float]:
        units = self.units
        return self.l2 * units.score**2 / units.loss, self.l1 * units.score / units.loss

    def touches(self, batch_size: int | None) -> Touches | None:
        if not isinstance(rows := self.training.first, SparseRows):
            return None
        batch = min(batch_size or rows.count, rows.count)
        most, usual = (min(n * batch, rows.columns) + 1 for n in (rows.longest_row, self._entries))
        bind = partial(self._bind_listed, rows)
        return Touches(int(most) * self.outputs, usual * self.outputs, bind)

    def _bind_listed(
        self, rows: SparseRows, listed: Listed, sampling: Sampling, stop: StopFlag
    ) -> Call:
        if not self.task.intercept:
            raise InputError("on sparse rows, an optimizer always trains an intercept too.")
        penalties = self._sparse_penalties(sampling.batch_size) if self.l2 or self.l1 else None
        return passes.sparse_gradient(rows, self._pass, listed, penalties, sampling, stop)

    def value_and_gradient(self, point: Array) -> tuple[float, Array]:
        value, gradient = self.objective.at(point.reshape(self.outputs, -1))
        return value, gradient.ravel()

    def gradient_sums(self, points: Array) -> Array:
        if not self.sparse_rows:
            return super().gradient_sums(points)
        objective = self._objective_on(self.training, self._penalised)
        weights = (point.reshape(self.outputs, -1).astype(np.float64) for point in points.T)
        each = [objective.at(one)[1] for one in weights]
        return np.asarray(np.reshape(each, (len(each), -1)).T * self.rows)

    def penalties(self) -> tuple[Array, Array]:
        objective = self._objective_on(self.training, self._penalised)
        l2, l1 = objective.penalties, objective.l1_weights
        return np.tile(l2, self.outputs), np.tile(l1, self.outputs)

    def stops_at_zero(self) -> Array | None:
        if not self.l1:
            return None
        flags = np.append(np.ones(self.training.columns), 0)
        return np.tile(flags, self.outputs).astype(self.dtype)

    def hessians(self, points: Array) -> Array:
        return np.array([self.objective.hessian(p.reshape(self.outputs, -1)) for p in points.T])

    def coefficients(self, point: Array) -> Coefficients:
        weights = point.reshape(self.outputs, -1)
        return Coefficients(*self.training.scaling.centred(self.loss, weights))

    def standard_coefficients(self, weights: Array) -> Coefficients:
        """Returns the model that these weights of `standard_objective` stand for."""
        scaling = self.standard_objective.rows.scaling
        return Coefficients(*scaling.centred(self.loss, weights.reshape(self.outputs, -1)))

    @cached_property
    def objective(self) -> Objective:
        """The objective in the units of training. It shares no kernel with the race."""
        self.check_unchanged()
        return self._objective_on(self.training, self._penalised)

    @cached_property
    def standard_objective(self) -> Objective:
        """The same objective on standardised columns, where it can be solved accurately."""
        if self.is_standard:
            return self.objective
        self.check_unchanged()
        return self._objective_on(*self._standard)

    def standard_objective_with(self, l2: float, l1: float) -> Objective:
        """Returns the standard objective under other penalties."""
        return self._objective_on(*self._standard, (l2, l1))

    @cached_property
    def _standard(self) -> tuple[Rows, Array]:
        """The standardised rows, and what turns a weight on them into the one that is penalised."""
        if self.is_standard:
            return self.training, self._penalised
        rows, factors = self.training.standardised(self.loss), self.training.scaling.factors
        return rows, rows.scaling.factors / np.where(factors, factors, 1) * self._penalised

    def from_standard(self, weights: Array) -> Array:
        """Returns the weights of `standard_objective` as a point of this problem."""
        if self.is_standard:
            return weights.ravel()
        centred = self.standard_objective.rows.scaling.centred(self.loss, weights)
        return self.training.scaling.weights(self.loss, *centred).ravel()

    def to_standard(self, point: Array) -> Array:
        """Returns a point of this problem as weights of `standard_objective`."""
        weights = point.reshape(self.outputs, -1).astype(np.float64)
        if self.is_standard:
            return weights
        centred = self.training.scaling.centred(self.loss, weights)
        return self.standard_objective.rows.scaling.weights(self.loss, *centred)

    def with_scaling(self) -> "LinearProblem":
        """Returns the same problem on scaled columns."""
        task = replace(self.task, scale=True)
        return LinearProblem(self.training, self.held_out, task, self.names)

    def scale(self, batch_size: int | None) -> Scale:
        slope, sharpest, trace = self._landscape
        batch = min(batch_size or self.rows, self.rows)
        # A small batch feels the curvature of single rows, whose mean is the trace.
        curvature = sharpest + (trace - sharpest) * (1 / batch - 1 / self.rows)
        distance = slope / sharpest / self.steps_per_epoch(batch_size) ** 0.25
        return Scale(distance * curvature, distance)

    def effort(self, batch_size: int | None) -> float:
        if not self.sparse_rows:
            return self.size * (batch_size or self.rows) + 20.0
        return _ENTRY_EFFORT * (self._entries + 1) * self.outputs * (batch_size or self.rows) + 20

    def tolerance(self, loss: float) -> float:
        return _SAME_LOSS * max(loss, 1e-6 * self.baseline)

    def parameter_names(self) -> list[str]:
        columns = self.names.columns
        whole = not isinstance(columns, Numbered) or columns.places is None
        named = whole and self.outputs == 1 and self.size <= _MOST_NAMED
        return [*columns, "intercept"] if named else []

    def in_user_units(self, points: Array) -> Array:
        with np.errstate(all="ignore"):
            by_output = points.reshape(self.outputs, self.training.columns + 1, -1)
            scaled = by_output.transpose(2, 0, 1).astype(np.float64)
            centres, weights, offsets = self.training.scaling.centred(self.loss, scaled)
            intercepts = offsets - (weights * centres).sum(axis=-1)
        if isinstance(self.names.columns, Numbered):
            weights = self.names.columns.widened(weights)
        params = np.concatenate([weights, intercepts[..., None]], axis=-1)
        return params if self.outputs > 1 else params[:, 0]

    @property
    def _pass(self) -> passes.Pass:
        return passes.Pass(self.loss, self.outputs, *self.scaled_penalties())

    @property
    def _penalised(self) -> Array:
        given = self.training.scaling.penalised
        return np.ones(self.training.columns) if given is None else given

    @cached_property
    def _entries(self) -> float:
        """The mean number of entries in a sparse row."""
        return self.training.first.values.size / len(self.training.first.targets)

    def _sums(self, points: Array, rows: Chunk) -> Array:
        if isinstance(rows, SparseRows):
            return passes.sparse_sums(rows, self._pass, points)
        return passes.dense_sums(rows, self._pass, points)

    def _sparse_penalties(self, batch_size: int | None) -> Array:
        """Returns each column's L2 and L1 penalties, and the part of L2 that is for idle steps.

        A column is penalised only in the steps that touch it, so the rarer it is, the more.
        """
        from scipy.special import gammaln

        moments, model = self.training.moments, self._pass
        batch, absent = self.rows / self.steps_per_epoch(batch_size), moments.count - moments.stored
        with np.errstate(all="ignore"):
            missed = gammaln(absent + 1) - gammaln(absent - batch + 1)
            missed -= gammaln(moments.count + 1) - gammaln(moments.count - batch + 1)
            chance = np.where((absent >= batch) & (moments.stored > 0), -np.expm1(missed), 1.0)
        l2, l1 = model.l2 * self._penalised**2, model.l1 * self._penalised
        return np.column_stack([l2 / chance, l1 / chance, l2 / chance - l2]).astype(self.dtype)

    def _objective_on(
        self, rows: Rows, factors: Array, other: tuple[float, float] | None = None
    ) -> Objective:
        """Returns the objective on these rows, under `other` L2 and L1 penalties if given.

        `factors` turn a weight on these rows into the one that is penalised.
        """
        units = rows.scaling.units(self.loss)
        sizes = np.append(factors, 0.0) * units.score
        l2, l1 = other or (self.l2, self.l1)
        penalties = l2 * sizes**2 / units.loss, l1 * sizes / units.loss
        return Objective(rows, self.loss, self.outputs, *penalties)

    @cached_property
    def _landscape(self) -> tuple[float, float, float]:
        """The steepest slope at the start, the sharpest curvature, and the Hessian's trace."""
        rows, targets, length = self.training.first.sample(_SAMPLE_ROWS)
        direction = np.random.default_rng(0).normal(size=(1, self.training.columns + 1))
        for _ in range(_POWER_ROUNDS):
            direction = (rows @ (direction / np.abs(direction).max()).T).T @ rows / len(targets)
        sharpest = self.loss.start_curvature * float(np.abs(direction).max())
        if not self.loss.link.is_identity:
            # A unit of score is the natural distance, however weak the first gradient is.
            slope = 4 * math.sqrt(sharpest * self.loss.start_curvature)
        else:
            slope = math.sqrt(
                sharpest * self.loss.start_curvature * float((targets**2).mean() or 1)
            )
        return (
            slope,
            sharpest + self.l2,
            max(self.loss.start_curvature * length, sharpest) + self.l2,
        )
