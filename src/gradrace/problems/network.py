"""A multilayer network with ReLU units."""

import copy
import math
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any, Self

import numpy as np

from gradrace.base.arrays import Array
from gradrace.base.errors import InputError
from gradrace.kernels import lanes, network
from gradrace.kernels.activations import ACTIVATIONS
from gradrace.kernels.call import Call, bind
from gradrace.kernels.layers import Form, working_arrays
from gradrace.kernels.sums import stretch_sums
from gradrace.kernels.threads import StopFlag
from gradrace.problems.data import Coefficients, DataProblem, Names, Task
from gradrace.problems.linear_passes import batches
from gradrace.problems.problem import Network, Sampling, Scale, Tensor
from gradrace.rows.rows import Chunk, Rows

MOST_PARAMETERS = 10**8
# A pack of larger networks would not stay in the processor's cache, so those run one by one.
_MOST_SIDE_BY_SIDE = 1500
_FEWEST_SIDE_BY_SIDE = 8
# A scaled column may lie this far from its mean, or else is scaled down further.
_FARTHEST = 4.0
_STRETCH_ROWS, _PARTS = 2**10, 32


class NetworkProblem(DataProblem, Network):
    """A dense network with ReLUs, whose last layer starts at 0.

    Its parameters are each layer's (inputs + 1, units) in turn.
    """

    working_share = 0.1
    # On small batches, a step on whole matrices costs many times the model's own arithmetic.
    trifling_effort, most_matrix_steps = 3e7, 1200
    _epochs_by_size = (3e6, 200), (1e8, 60), (2e9, 20), (np.inf, 5)
    # The share of the hidden units that a row silences, and a penalty on the squared scores.
    _dropout: float | None = None
    _score_penalty: float | None = None

    def __init__(self, training: Rows, held_out: Rows | None, task: Task, names: Names) -> None:
        super().__init__(training, held_out, task, names)
        self.dtype = np.dtype(np.float32) if task.single_precision else self.dtype
        self.widths = (*task.hidden, self.outputs)
        self.shapes = [(a + 1, b) for a, b in pairwise((self.inputs, *self.widths))]
        if (size := sum(map(math.prod, self.shapes))) > MOST_PARAMETERS:
            raise InputError(
                "this network has {size:,} parameters; the limit is {most:,}. "
                "Use a smaller --hidden, or fewer features.",
                size=size,
                most=MOST_PARAMETERS,
            )
        self._starts: dict[int, Array] = {}
        self.start, self.size = self.start_for(0), size
        self.constant_loss, self.targets = self.baseline, self.rows
        if not task.scale:
            moments = training.moments
            self.input_size = float(np.sqrt((moments.variances + moments.means**2).mean())) or 1.0

    @property
    def inputs(self) -> int:
        """The number of values that the first dense layer takes."""
        return self.training.columns

    def start_for(self, seed: int) -> Array:
        if self.warm_started:
            return self.start
        if seed not in self._starts:
            layers = self._random_layers(np.random.default_rng(seed))
            self._starts[seed] = np.concatenate([own.ravel() for own in layers], dtype=self.dtype)
        return self._starts[seed]

    def _random_layers(self, rng: np.random.Generator) -> list[Array]:
        """Returns Glorot's uniform weights for the hidden layers, and zeros for the last."""
        *hidden, last = self.shapes
        drawn = [rng.uniform(-1, 1, shape) * math.sqrt(6 / sum(shape)) for shape in hidden]
        return [*drawn, np.zeros(last)]

    def layers(self, points: Array) -> list[Array]:
        """Returns views of each layer, as (inputs + 1, units) and any further axes."""
        parts = np.split(points, np.cumsum(list(map(math.prod, self.shapes)))[:-1])
        pairs = zip(parts, self.shapes, strict=True)
        return [part.reshape(*shape, *points.shape[1:]) for part, shape in pairs]

    def coefficients(self, point: Array) -> Coefficients:
        first, *middle, last = self.layers(point)
        last = last * self.units.score
        last[-1] += self.units.offset
        scaling = self.training.scaling
        slopes = first[:-1].T * scaling.factors
        return Coefficients(scaling.centres, slopes, first[-1], (*middle, last))

    def tensors(self) -> list[Tensor]:
        """Returns each layer's weights, and then its biases."""
        return [
            Tensor(shape, at < len(self.task.hidden))
            for at, (rows, units) in enumerate(self.shapes)
            for shape in ((rows - 1, units), (units,))
        ]

    def lanes(self, runs: int) -> int:
        together = len(self.start) <= _MOST_SIDE_BY_SIDE and runs >= _FEWEST_SIDE_BY_SIDE
        return lanes.full_lanes(self.dtype) // 2 if together else 1

    def bind_gradient(
        self, params: Array, grads: Array, sampling: Sampling, stop: StopFlag
    ) -> Call:
        rows = self._rows_for(sampling)
        return bind(
            network.batch_gradient,
            self._form(params.shape[-1]),
            self.loss.program,
            **self._arguments(rows, params),
            grads=grads,
            packs=len(params),
            **batches(rows, sampling),
            dropout=self._dropout,
            score_penalty=self._score_penalty,
            l2=float(self.l2),
            l1=float(self.l1),
            stop=stop,
        )

    def stops_at_zero(self) -> Array | None:
        return self._weights() if self.l1 else None

    def penalties(self) -> tuple[Array, Array]:
        return self.l2 * self._weights().astype(float), self.l1 * self._weights().astype(float)

    def _weights(self) -> Array:
        """Returns 1 for each weight, and 0 for each bias."""
        flags = np.ones_like(self.start)
        for layer in self.layers(flags):
            layer[-1] = 0
        return flags

    def scale(self, batch_size: int | None) -> Scale:
        batch = min(batch_size or self.rows, self.rows, 64)
        return Scale(0.1 * (32 / batch) ** 0.5 * self.input_size, 0.005 / self.input_size)

    def effort(self, batch_size: int | None) -> float:
        return len(self.start) * ((batch_size or self.rows) + 10.0)

    def in_user_units(self, points: Array) -> Array:
        """Returns the points with the scaling folded into the first layer and the last."""
        points, scaling = points.astype(np.float64, order="C"), self.training.scaling
        first, *_, last = self.layers(points)
        with np.errstate(all="ignore"):
            first[:-1] *= scaling.factors[:, None, None]
            first[-1] -= np.tensordot(scaling.centres, first[:-1], 1)
            last *= self.units.score
            last[-1] += self.units.offset
        return points.T

    def _scaled(self, rows: Rows) -> Rows:
        """Returns the rows standardised, with rare extremes kept small, as a corner pixel's are."""
        moments = rows.moments
        reach = np.maximum(rows.extremes[1] - moments.means, moments.means - rows.extremes[0])
        sizes = np.maximum(moments.spreads, reach / _FARTHEST) * (moments.spreads > 0)
        scaled = rows.standardised(self.loss, sizes)
        if rows.counts_words is None:
            return scaled
        scaling = scaled.scaling
        return rows.with_scaling(
            replace(scaling, factors=np.where(rows.counts_words, 1, scaling.factors))
        )

    def hidden_shapes(self) -> list[tuple[int, int]]:
        return [(rows - 1, units) for rows, units in self.shapes[:-1]]

    def parts(self, learnt: Array) -> Array:
        rows = self.held_out or self.training
        length = -(-rows.count // _PARTS)
        sums = np.concatenate(list(rows.map(partial(self._stretch_sums, learnt[:, None], length))))
        return np.asarray(sums[..., 0].T * [[self.units.loss], [1]] / rows.count)

    def continued(self, learnt: Array) -> Self:
        twin = copy.copy(self)
        twin.start_at(learnt)
        return twin

    def _sums(self, points: Array, rows: Chunk) -> Array:
        with np.errstate(all="ignore"):
            return np.asarray(self._stretch_sums(points, _STRETCH_ROWS, rows).sum(axis=0))

    def _stretch_sums(self, points: Array, fewest_rows: int, rows: Chunk) -> Array:
        """Returns the loss and the right guesses of each stretch, as (stretches, 2, points)."""
        stretches = rows.stretches(fewest_rows)
        totals = np.zeros((len(stretches), 2, points.shape[1]))
        groups = lanes.packings(points.shape[1], self.lanes(points.shape[1]), 1)
        binders = [
            partial(self._bind_sums, rows, group.pack(points, self.dtype)) for group in groups
        ]
        for group, sums in zip(groups, stretch_sums(binders, stretches), strict=True):
            group.unpack(sums, totals)
        return totals

    def bind_sums(self, point: Array, stop: StopFlag) -> Call:
        params = lanes.Packing(0, 1, 1).pack(point, self.dtype)
        return self._bind_sums(self.training.first, params, self.rows, stop)

    def _bind_sums(self, rows: Chunk, params: Array, length: int, stop: StopFlag) -> Call:
        return bind(
            network.loss_sums,
            self._form(params.shape[-1]),
            self.loss.program,
            **self._arguments(rows, params),
            sums=lanes.zeros((1, 2, params.shape[-1]), np.float64),
            length=length,
            stop=stop,
        )

    def _rows_for(self, sampling: Sampling) -> Chunk:
        """Returns the rows that a run trains on."""
        return self.training.first

    def _form(self, lanes: int) -> Form:
        return Form(len(self.widths), ACTIVATIONS["relu"], lanes)

    def _embedding(self) -> tuple[Array | None, dict[str, Any] | None]:
        """Returns each embedded column's first entry and the kernel's tables, if it has any."""
        return None, None

    def _arguments(self, rows: Chunk, params: Array) -> dict[str, Any]:
        (firsts, tables), form = self._embedding(), self._form(params.shape[-1])
        layout = working_arrays(form, (self.inputs, *self.widths), firsts, self.dtype, rows.count)
        table = rows.table(self.dtype, self.loss.delta, layout["height"])
        return {
            "table": table,
            "layout": layout,
            "tables": tables,
            "params": params,
            "size": self.size,
        }
