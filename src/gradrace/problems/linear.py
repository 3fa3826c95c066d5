"""Linear regression, and logistic and softmax classification."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from gradrace.kernels import lanes
from gradrace.kernels.call import Call, bind
from gradrace.kernels.linear import batch_gradient, loss_sums, needs_long_sums
from gradrace.kernels.rows import BLOCK_ROWS
from gradrace.kernels.threads import StopFlag, run_all
from gradrace.problems.dense import DenseRows
from gradrace.problems.losses import Loss
from gradrace.problems.objective import Objective
from gradrace.problems.problem import Array, Problem, Sampling, Scale, Scores
from gradrace.results.errors import InputError

_BLOW_UP = 100.0
_SAME_LOSS = 1e-4
_SAMPLE_CELLS = 2**21
_BYTES_IN_CACHE = 2**18


class LinearProblem(Problem):
    """Parameters are one row of weights and then an intercept for each output."""

    working_share = 1e-2

    def __init__(
        self,
        training: DenseRows,
        held_out: DenseRows | None,
        loss: Loss,
        l2: float,
        classes: Sequence[Any] | None,
        labels: dict[str, Any],
    ) -> None:
        self.training, self.loss, self.l2 = training, loss, l2
        self.held_out = held_out and replace(held_out, scaling=training.scaling)
        self.classes, self.labels = classes, labels
        self.outputs = len(classes) if classes and loss.row is None else 1
        single = training.features.dtype == np.float32
        self.dtype, self.rows = np.dtype(np.float32 if single else np.float64), training.count
        self.start = np.zeros(self.outputs * (training.columns + 1), self.dtype)
        self._fingerprint = training.fingerprint()
        self.start_loss, self.baseline = self._constant_losses()
        self.ceiling = _BLOW_UP * self.start_loss

    def bind_gradient(
        self, params: Array, grads: Array, sampling: Sampling, stop: StopFlag
    ) -> Call:
        batch_size = min(sampling.batch_size or self.rows, self.rows)
        long_sums = needs_long_sums(params.dtype, batch_size)
        return bind(
            batch_gradient,
            self.loss.program,
            params.shape[-1],
            **self._kernel_arguments(self.training, params),
            grads=grads,
            long_sums=np.zeros(grads.shape) if long_sums else None,
            batch_size=batch_size,
            seed=sampling.seed,
            l2=float(self.l2),
            stop=stop,
        )

    def evaluate(self, points: Array) -> Array:
        return self.scores(points).loss

    def value_and_gradient(self, point: Array) -> tuple[float, Array]:
        value, gradient = self.objective.at(point.reshape(self.outputs, -1))
        return value, gradient.ravel()

    def hessians(self, points: Array) -> Array:
        return np.array([self.objective.hessian(p.reshape(self.outputs, -1)) for p in points.T])

    @cached_property
    def objective(self) -> Objective:
        self._check_unchanged()
        penalties = np.append(np.full(self.training.columns, self.l2), 0.0)
        return Objective(self.training, self.loss, self.outputs, penalties)

    @cached_property
    def standard_objective(self) -> Objective:
        """The same objective on standardised columns, where it can be solved accurately."""
        if self.labels["scaled"]:
            return self.objective
        rows = self.training.standardised(self.training.moments(), with_target=False)
        penalties = self.objective.penalties * np.append(rows.scaling.factors, 0.0) ** 2
        return Objective(rows, self.loss, self.outputs, penalties)

    def from_standard(self, weights: Array) -> Array:
        """The weights of `standard_objective` as a point of this problem."""
        if self.labels["scaled"]:
            return weights.ravel()
        scaling = self.standard_objective.rows.scaling
        raw = weights[:, :-1] * scaling.factors
        return np.column_stack([raw, weights[:, -1] - raw @ scaling.centres]).ravel()

    def with_scaling(self) -> "LinearProblem":
        rows = self.training.standardised(self.training.moments(), with_target=not self.classes)
        labels = {**self.labels, "scaled": True}
        return LinearProblem(rows, self.held_out, self.loss, self.l2, self.classes, labels)

    def scores(self, points: Array) -> Scores:
        loss, accuracy = self._mean_scores(self.training, points)
        if self.l2:
            weights = self._by_output(points)[:, :-1] / self.training.scaling.target_factor
            with np.errstate(all="ignore"):
                loss += self.l2 / 2 * (weights**2).sum(axis=(0, 1))
        return Scores(loss, accuracy)

    def held_out_scores(self, points: Array) -> Scores | None:
        return self._mean_scores(self.held_out, points) if self.held_out else None

    def is_stochastic(self, batch_size: int | None) -> bool:
        return self.steps_per_epoch(batch_size) > 1

    def scale(self, batch_size: int | None) -> Scale:
        slope, sharpest, trace = self._shape
        batch = min(batch_size or self.rows, self.rows)
        # A small batch feels the curvature of single rows, whose mean is the trace.
        curvature = sharpest + (trace - sharpest) * (1 / batch - 1 / self.rows)
        distance = slope / sharpest / self.steps_per_epoch(batch_size) ** 0.25
        return Scale(distance * curvature, distance)

    def tolerance(self, loss: float) -> float:
        return _SAME_LOSS * max(loss, 1e-6 * self.baseline)

    def in_user_units(self, points: Array) -> Array:
        scaling, scaled = self.training.scaling, self._by_output(points).transpose(2, 0, 1)
        with np.errstate(all="ignore"):
            weights = scaled[..., :-1] * scaling.factors / scaling.target_factor
            intercepts = scaled[..., -1] / scaling.target_factor + scaling.target_centre
            intercepts -= (weights * scaling.centres).sum(axis=-1)
        params = np.concatenate([weights, intercepts[..., None]], axis=-1)
        return params if self.outputs > 1 else params[:, 0]

    def summary(self) -> dict[str, Any]:
        return {
            "kind": "data",
            "rows": self.rows,
            "validation_rows": self.held_out.count if self.held_out else 0,
            "features": self.training.columns,
            "task": self.loss.task,
            "loss": self.loss.name,
            "l2": self.l2,
            "classes": self.classes and list(self.classes),
            **self.labels,
        }

    def _by_output(self, points: Array) -> Array:
        return points.reshape(self.outputs, self.training.columns + 1, -1).astype(np.float64)

    def _kernel_arguments(self, rows: DenseRows, params: Array) -> dict[str, Any]:
        packs, _, width = params.shape
        return {
            "table": rows.table(params.dtype),
            "params": params,
            "scores": lanes.zeros((packs, self.outputs, BLOCK_ROWS, width), params.dtype),
            "outputs": self.outputs,
            "packs": packs,
        }

    def _check_unchanged(self) -> None:
        if self.training.fingerprint() != self._fingerprint:
            raise InputError("the arrays were changed after the race. Race on a copy to keep them.")

    def _mean_scores(self, rows: DenseRows, points: Array) -> Scores:
        self._check_unchanged()
        # Always in full lanes, so that a point's loss does not depend on its company.
        width = lanes.full_lanes(np.float64)
        groups = lanes.packings(
            points.shape[1], width, _BYTES_IN_CACHE // (8 * len(points) * width)
        )
        totals = np.zeros((2, points.shape[1]))

        def add_up(group: lanes.Packing, first: int, length: int, stop: StopFlag) -> Array:
            sums = lanes.zeros((group.packs, 2, width), np.float64)
            shared = self._kernel_arguments(rows, group.pack(points, np.float64))
            program = self.loss.program
            bind(loss_sums, program, width, **shared, sums=sums, length=length, stop=stop)(first)
            return sums

        chunks = rows.chunks()
        parts = iter(run_all([partial(add_up, group, *c) for group in groups for c in chunks]))
        with np.errstate(all="ignore"):
            for group in groups:
                group.unpack(np.sum([next(parts) for _ in chunks], axis=0), totals)
            loss = totals[0] / rows.count / rows.scaling.target_factor**2
        return Scores(loss, totals[1] / rows.count if self.classes else None)

    def _constant_losses(self) -> tuple[float, float]:
        """The loss at the start, and that of the best constant model."""
        targets = self.training.used_targets()
        if self.classes:
            shares = np.bincount(targets) / self.rows
            return math.log(len(self.classes)), -sum(p * math.log(p) for p in shares if p)
        variance = float(targets.var(dtype=np.float64))
        offset = float(targets.mean(dtype=np.float64)) - self.training.scaling.target_centre
        return variance + offset**2, variance

    @cached_property
    def _shape(self) -> tuple[float, float, float]:
        """From a sample: the steepest slope at the start, the sharpest curvature, and the trace."""
        rows, targets = self.training.sample(min(2048, _SAMPLE_CELLS // self.training.columns + 1))
        direction = np.random.default_rng(0).normal(size=rows.shape[1])
        for _ in range(20):
            direction = (rows @ (direction / np.abs(direction).max())) @ rows / len(rows)
        sharpest = self.loss.curvature * float(np.abs(direction).max())
        trace = self.loss.curvature * float((rows**2).sum()) / len(rows)
        if self.classes:
            # A unit of score is the natural distance, however weak the first gradient is.
            slope = 4 * math.sqrt(sharpest * self.loss.curvature)
        else:
            slope = math.sqrt(sharpest * self.loss.curvature * float((targets**2).mean() or 1))
        return slope, sharpest + self.l2, max(trace, sharpest) + self.l2
