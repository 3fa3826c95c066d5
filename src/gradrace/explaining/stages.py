"""A model in two stages, so that a row can take a column from another without being read again.

Every model begins with a sum over the features, to which each column adds its own share. A linear
model ends there, and a network passes the sums through its layers. A blend also turns each cell
into a position, and adds the scores that its ensembles give those.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from gradrace.base.arrays import Array, is_sparse
from gradrace.kernels import lanes
from gradrace.models.blend import Blend, Ensemble
from gradrace.models.predictor import Predictor

# Work is counted in units of about a nanosecond, and never by a clock. A score takes so many, a
# sum so many, and one of them does so many multiplications of a matrix product.
_WORK_OF_A_SCORE, _WORK_OF_A_SUM, _PRODUCTS_IN_A_UNIT = 30, 4, 50
# The importances may take about so much work, and so may the effects.
USUAL_WORK = 3e8


class Coded(NamedTuple):
    """Rows after the first stage."""

    # In a form from which columns are quickly taken.
    features: Any
    sums: Array
    positions: Array


class Stages:
    """A linear model, a network or a blend, taken apart."""

    def __init__(self, model: Predictor | Blend) -> None:
        self.model = model
        self._blend = model if isinstance(model, Blend) else None
        first = model.linear if isinstance(model, Blend) else model
        self._first, self._layers = replace(first, layers=()), first.layers
        self.units, self.width = first.slopes.shape
        self.outputs = first.layers[-1].shape[1] if first.layers else self.units

    @property
    def is_linear(self) -> bool:
        return not (self._blend or self._layers)

    @property
    def members(self) -> int:
        """The number of networks in each of a blend's ensembles, or else 1."""
        return max((len(ensemble.members) for ensemble in self._ensembles), default=1)

    @cached_property
    def work(self) -> float:
        """The work of the second stage for one row."""
        products = sum(layer.size for layer in self._layers)
        if blend := self._blend:
            for ensemble in blend.ensembles:
                _, *dense = ensemble.shapes(blend.bins)
                products += len(ensemble.members) * sum(rows * units for rows, units in dense)
        own = _WORK_OF_A_SCORE * self.outputs + _WORK_OF_A_SUM * self.units
        return float(own + products / _PRODUCTS_IN_A_UNIT)

    @cached_property
    def embedded(self) -> Array:
        """For each position in a row, the place of a feature that it comes from."""
        if not self._blend:
            return np.zeros(0, int)
        bins = self._blend.bins
        return np.asarray(bins.features[np.searchsorted(bins.columns, np.arange(bins.count))])

    @cached_property
    def sensitivities(self) -> Array:
        """For each feature, how far a change of 1 moves the first stage's sums."""
        return np.asarray(np.abs(self._first.slopes).max(axis=0))

    def coded(self, features: Any) -> Coded:
        """Returns the rows after the first stage."""
        positions = np.zeros((features.shape[0], 0), np.float32)
        if self._blend:
            positions = self._blend.bins.positions(features, np.float32)
        by_column = features.tocsc() if is_sparse(features) else features
        return Coded(by_column, self._first.scores(features), positions)

    def share(self, rows: Coded, places: Array) -> Array:
        """Returns what the features at these places add to each row's sums."""
        first, block = self._first, rows.features[:, places]
        own = replace(
            first,
            centres=first.centres[places],
            slopes=first.slopes[:, places],
            offsets=np.zeros(self.units),
            limits=None if first.limits is None else first.limits[:, places],
        )
        return own.scores(block.tocsr() if is_sparse(block) else block)

    def shares_of(self, row: Array) -> Array:
        """Returns what each feature of one row adds to the sums, as (features, sums)."""
        return np.asarray(((row - self._first.centres) * self._first.slopes).T)

    def scores(self, sums: Array, positions: Array, member: int | None = None) -> Array:
        """Returns the scores of the second stage. Given a `member`, a blend uses those alone."""
        for layer in self._layers:
            sums = np.maximum(sums, 0) @ layer[:-1] + layer[-1]
        if not (blend := self._blend):
            return sums
        padded = lanes.zeros(positions.shape, np.float32)
        padded[:] = positions
        scores = blend.biases + blend.weights[-1] * sums
        ensembles = blend.ensembles if member is None else self._single_members[member]
        for weight, ensemble in zip(blend.weights, ensembles, strict=False):
            scores += weight * ensemble.scores(blend.bins, padded)
        return np.asarray(scores)

    def swapped(
        self, places: Array, rows: Coded, takers: Array, donors: Coded, givers: Array
    ) -> Array:
        """Returns the scores of some rows, each of which takes these features from a donor."""
        own = self.share(rows, places)
        given = own if donors is rows else self.share(donors, places)
        sums = rows.sums.take(takers, 0) + (given.take(givers, 0) - own.take(takers, 0))
        positions = rows.positions.take(takers, 0)
        if self._blend:
            taken = np.isin(self.embedded, places)
            positions[:, taken] = donors.positions[:, taken][givers]
        return self.scores(sums, positions)

    @property
    def _ensembles(self) -> Sequence[Ensemble]:
        return self._blend.ensembles if self._blend else ()

    @cached_property
    def _single_members(self) -> list[list[Ensemble]]:
        return [
            [ensemble.only(member % len(ensemble.members)) for ensemble in self._ensembles]
            for member in range(self.members)
        ]
