"""Linear regression, and logistic and softmax classification."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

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


class Units(NamedTuple):
    """From training's units to the user's: for scores and for losses."""

    score: float
    offset: float
    loss: float


def units_of(rows: DenseRows, loss: Loss) -> Units:
    size = 1 / rows.scaling.target_factor
    if loss.name == "poisson":
        return Units(1.0, math.log(size), size)
    return Units(size, rows.scaling.target_centre, size**2)


def centred(rows: DenseRows, loss: Loss, weights: Array) -> tuple[Array, Array, Array]:
    """Centres, slopes and offsets in the user's units, of weights that end in the intercept."""
    units = units_of(rows, loss)
    slopes = weights[..., :-1] * rows.scaling.factors * units.score
    return rows.scaling.centres, slopes, weights[..., -1] * units.score + units.offset


class LinearProblem(Problem):
    """Parameters are one row of weights and then an intercept for each output."""

    working_share = 1e-2

    def __init__(
        self,
        training: DenseRows,
        held_out: DenseRows | None,
        loss: Loss,
        l2: float,
        l1: float,
        classes: Sequence[Any] | None,
        labels: dict[str, Any],
    ) -> None:
        self.training, self.loss, self.l2, self.l1 = training, loss, l2, l1
        self.units = units_of(training, loss)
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
            skipped=sampling.skipped,
            l2=self.l2 * self.units.score**2 / self.units.loss,
            l1=self.l1 * self.units.score / self.units.loss,
            stop=stop,
        )

    def evaluate(self, points: Array) -> Array:
        return self.scores(points).loss

    def value_and_gradient(self, point: Array) -> tuple[float, Array]:
        value, gradient = self.objective.at(point.reshape(self.outputs, -1))
        return value, gradient.ravel()

    def stops_at_zero(self) -> Array | None:
        flags = np.append(np.ones(self.training.columns), 0).astype(self.dtype)
        return np.tile(flags, self.outputs) if self.l1 else None

    def hessians(self, points: Array) -> Array:
        return np.array([self.objective.hessian(p.reshape(self.outputs, -1)) for p in points.T])

    @cached_property
    def objective(self) -> Objective:
        self._check_unchanged()
        return self._objective_on(self.training, np.ones(self.training.columns))

    @cached_property
    def standard_objective(self) -> Objective:
        """The same objective on standardised columns, where it can be solved accurately."""
        if self.labels["scaled"]:
            return self.objective
        self._check_unchanged()
        rows = self.training.standardised(self.training.moments(), self.loss.name)
        return self._objective_on(rows, rows.scaling.factors)

    def _objective_on(self, rows: DenseRows, factors: Array) -> Objective:
        """`factors` turn a weight on these rows into the one that is penalised."""
        units = units_of(rows, self.loss)
        sizes = np.append(factors, 0.0) * units.score
        penalties = self.l2 * sizes**2 / units.loss, self.l1 * sizes / units.loss
        return Objective(rows, self.loss, self.outputs, *penalties)

    def from_standard(self, weights: Array) -> Array:
        """The weights of `standard_objective` as a point of this problem."""
        if self.labels["scaled"]:
            return weights.ravel()
        return self.from_centred(*centred(self.standard_objective.rows, self.loss, weights))

    def from_centred(self, centres: Array, slopes: Array, offsets: Array) -> Array:
        """The point whose scores, in the user's units, are (x - centres) @ slopes.T + offsets."""
        scaling, units = self.training.scaling, self.units
        offsets = offsets + slopes @ (scaling.centres - centres) - units.offset
        weights = np.divide(
            slopes, scaling.factors, np.zeros_like(slopes), where=scaling.factors > 0
        )
        return np.asarray(np.column_stack([weights, offsets]).ravel() / units.score)

    def with_scaling(self) -> "LinearProblem":
        rows = self.training.standardised(self.training.moments(), self.loss.name)
        labels = {**self.labels, "scaled": True}
        return LinearProblem(rows, self.held_out, self.loss, self.l2, self.l1, self.classes, labels)

    def scores(self, points: Array) -> Scores:
        loss, accuracy = self._mean_scores(self.training, points)
        if self.l2 or self.l1:
            with np.errstate(all="ignore"):
                sizes = np.abs(self._by_output(points)[:, :-1]) * self.units.score
                loss += (sizes * (self.l2 / 2 * sizes + self.l1)).sum(axis=(0, 1))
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
        with np.errstate(all="ignore"):
            scaled = self._by_output(points).transpose(2, 0, 1)
            centres, weights, offsets = centred(self.training, self.loss, scaled)
            intercepts = offsets - (weights * centres).sum(axis=-1)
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
            "l1": self.l1,
            **({"delta": self.loss.delta} if self.loss.delta else {}),
            "classes": self.classes and list(self.classes),
            **self.labels,
        }

    def _by_output(self, points: Array) -> Array:
        return points.reshape(self.outputs, self.training.columns + 1, -1).astype(np.float64)

    def _kernel_arguments(self, rows: DenseRows, params: Array) -> dict[str, Any]:
        packs, _, width = params.shape
        return {
            "table": rows.table(params.dtype, self.loss.delta),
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
            loss = totals[0] / rows.count * self.units.loss
        return Scores(loss, totals[1] / rows.count if self.classes else None)

    def _constant_losses(self) -> tuple[float, float]:
        """The loss at the start, and that of the best constant model."""
        rows, scaling = self.training, self.training.scaling
        targets, weights = rows.used_targets(), rows.used_weights()
        if self.classes:
            shares = np.bincount(targets, weights) / self.rows
            return math.log(len(self.classes)), -sum(p * math.log(p) for p in shares if p)
        scaled = (targets.astype(np.float64) - scaling.target_centre) * scaling.target_factor
        mean = float(np.average(scaled, weights=weights))
        inputs = {"target": scaled, "delta": self.loss.delta * scaling.target_factor}

        def loss_at(score: float) -> float:
            assert self.loss.program
            values = self.loss.program.run_numpy({**inputs, "score": score})["value"]
            return float(np.average(values, weights=weights)) * self.units.loss

        best = math.log(max(mean, 1e-300)) if self.loss.name == "poisson" else mean
        return loss_at(0.0), loss_at(best)

    @cached_property
    def _shape(self) -> tuple[float, float, float]:
        """From a sample: the steepest slope at the start, the sharpest curvature, and the trace."""
        rows, targets = self.training.sample(min(2048, _SAMPLE_CELLS // self.training.columns + 1))
        direction = np.random.default_rng(0).normal(size=rows.shape[1])
        for _ in range(20):
            direction = (rows @ (direction / np.abs(direction).max())) @ rows / len(rows)
        sharpest = self.loss.curvature * float(np.abs(direction).max())
        trace = self.loss.curvature * float((rows**2).sum()) / len(rows)
        if self.classes or self.loss.name == "poisson":
            # A unit of score is the natural distance, however weak the first gradient is.
            slope = 4 * math.sqrt(sharpest * self.loss.curvature)
        else:
            slope = math.sqrt(sharpest * self.loss.curvature * float((targets**2).mean() or 1))
        return slope, sharpest + self.l2, max(trace, sharpest) + self.l2
