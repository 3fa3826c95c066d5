"""A blend of embedded networks and a linear model, as `--model best` hands it back."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, Self

import numpy as np

from gradrace.base.arrays import Array, Numbered
from gradrace.kernels import lanes, network
from gradrace.kernels.activations import ACTIVATIONS
from gradrace.kernels.call import bind
from gradrace.kernels.embedding import ENTRY, VALUES
from gradrace.kernels.layers import Form, working_arrays
from gradrace.kernels.threads import StopFlag, run_all
from gradrace.models.intervals import Intervals
from gradrace.models.predictor import Predictor, Scorer
from gradrace.rows.bins import Bins

# A thread scores so many rows at a time, and the positions of so many cells are held at once.
_ROWS_IN_A_TASK, _CELLS_AT_ONCE = 2**10, 2**22


@dataclass(frozen=True)
class Ensemble:
    """Networks of one form, whose scores are averaged."""

    # The sizes of the hidden layers, and then the number of outputs.
    widths: tuple[int, ...]
    activation: str
    # A row for each member: its tables, and then each dense layer as (inputs + 1, units).
    members: Array
    # What is added to the mean score, and whether the exponential of that sum is meant.
    offset: float = 0.0
    exponential: bool = False

    def shapes(self, bins: Bins) -> list[tuple[int, int]]:
        """Returns the shapes of a member's parts: its tables, and then its dense layers."""
        sizes = pairwise((VALUES * bins.count, *self.widths))
        return [(int(bins.firsts[-1]), ENTRY), *((inputs + 1, units) for inputs, units in sizes)]

    def only(self, member: int) -> Ensemble:
        return replace(self, members=self.members[member : member + 1])

    def scores(self, bins: Bins, positions: Array) -> Array:
        """Returns the scores at these positions, in their precision, as (rows, outputs).

        The positions must come from `lanes.zeros`, or be a part of such an array.
        """
        dtype, form = positions.dtype, Form(len(self.widths), ACTIVATIONS[self.activation])
        sums = np.zeros((len(positions), self.widths[-1]), dtype)
        members, widths = self._members_as(dtype), (VALUES * bins.count, *self.widths)

        def add_up(first: int, stop: StopFlag) -> None:
            some = positions[first : first + _ROWS_IN_A_TASK]
            bind(
                network.summed_scores,
                form,
                positions=some,
                stride=positions.shape[1],
                layout=working_arrays(form, widths, bins.firsts, dtype, len(some)),
                members=members,
                member_count=len(members),
                out=sums[first:],
                stop=stop,
            )(len(some))

        tasks = [partial(add_up, first) for first in range(0, len(positions), _ROWS_IN_A_TASK)]
        run_all(tasks, effort=np.inf if tasks[1:] else 0)
        mean = sums.astype(np.float64) / len(members) + self.offset
        return np.exp(mean) if self.exponential else mean

    def _members_as(self, dtype: Any) -> Array:
        """Returns the members with the room that a kernel reads beyond them."""
        if dtype not in self._padded:
            padded = lanes.zeros(self.members.shape, dtype)
            padded[:] = self.members
            self._padded[dtype] = padded
        return self._padded[dtype]

    @cached_property
    def _padded(self) -> dict[Any, Array]:
        return {}

    def __getstate__(self) -> dict[str, Any]:
        """Leaves the padded arrays out, since their copies would lack that room."""
        return {name: value for name, value in vars(self).items() if name != "_padded"}


@dataclass(frozen=True)
class Blend(Scorer):
    """A weighted sum of the scores of some ensembles and of a linear model."""

    bins: Bins
    ensembles: Sequence[Ensemble]
    linear: Predictor
    # One for each ensemble, and then the linear model's.
    weights: Array
    # What is added to each output's score.
    biases: Array
    intervals: Intervals | None = None

    @property
    def classes(self) -> Sequence[Any] | None:  # type: ignore[override]
        return self.linear.classes

    @property
    def exponential(self) -> bool:  # type: ignore[override]
        return self.linear.exponential

    def is_sound(self) -> bool:
        """Returns whether its parts fit together. A kernel trusts that they do."""
        outputs, features = self.linear.slopes.shape
        if not self.bins.is_sound(features) or self.biases.shape != (outputs,):
            return False
        return self.weights.shape == (len(self.ensembles) + 1,) and all(
            ensemble.activation in ACTIVATIONS
            and all(type(units) is int and units > 0 for units in ensemble.widths)
            and ensemble.widths[-1] == outputs
            and ensemble.members.size > 0
            and ensemble.members.shape[1:] == (sum(a * b for a, b in ensemble.shapes(self.bins)),)
            for ensemble in self.ensembles
        )

    def widened(self, columns: Sequence[str]) -> Blend:
        """Returns the model on all columns, where it was trained on those that were in use."""
        if not isinstance(columns, Numbered) or columns.places is None:
            return self
        bins = replace(self.bins, features=columns.places[self.bins.features].astype(np.int64))
        return replace(self, bins=bins, linear=self.linear.widened(columns))

    def with_sums(self, combinations: Any) -> Self:
        return replace(self, linear=self.linear.with_sums(combinations))

    def scores(self, features: Any) -> Array:
        count, step = features.shape[0], _CELLS_AT_ONCE // self.bins.count + 1
        scores = np.tile(self.biases, (count, 1))
        if self.weights[-1]:
            scores += self.weights[-1] * self.linear.scores(features)
        for first in range(0, count, step):
            positions = self.bins.positions(
                features if count <= step else features[first : first + step]
            )
            for weight, ensemble in zip(self.weights, self.ensembles, strict=False):
                scores[first : first + step] += weight * ensemble.scores(self.bins, positions)
        return scores
