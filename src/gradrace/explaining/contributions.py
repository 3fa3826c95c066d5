"""Divides a row's score among its columns, as interventional Shapley values.

A linear model's are exact: each column's share of the score, less that share at the mean.

For the other models a *walk* leads from a background row to the row, taking over one column after
the other, and credits each column with the change in score. Every walk is also made in the reverse
order, which makes it exact for columns that act alone or in pairs.

A model may not keep its training rows, so the background rows are made up. They have the columns'
quantiles and rank correlations. What they still get wrong on average is measured once, by walks
to real rows, and taken off as each column's offset.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from gradrace.base.arrays import Array, is_sparse
from gradrace.explaining.inputs import Input, Inputs
from gradrace.explaining.samples import disguised, evenly, standard_ranks
from gradrace.explaining.stages import Coded, Stages

# All walks to one row take about so many steps, from so many background rows.
_STEPS_TO_A_ROW, _FEWEST_STARTS, _MOST_STARTS = 2400, 6, 192
# The offsets come from at most so many real rows, and so many steps.
_MOST_REAL_ROWS, _STEPS_TO_REAL_ROWS = 4096, 2**19
_SHARES_AT_ONCE, _CELLS_IN_WALKS = 2**22, 2**20


class Background(NamedTuple):
    """What contributions are measured from, in JSON values, which model files store."""

    # The mean of each score over the training rows.
    base: list[float]
    # For each column, what is taken off its contribution to each score.
    offsets: list[list[float]]
    # For each column, its value in each made-up row. A linear model needs none.
    values: list[list[float]]

    @classmethod
    def of_means(cls, stages: Stages, inputs: Inputs, means: Array) -> Background:
        """Returns a linear model's background, given each feature's mean."""
        offsets = inputs.summed(stages.shares_of(means))
        return cls(stages.model.scores(means[None])[0].tolist(), offsets.tolist(), [])

    @classmethod
    def of_rows(cls, stages: Stages, inputs: Inputs, features: Any, scores: Array) -> Background:
        """Returns any model's background, given training rows and their scores."""
        steps = 2 * (len(inputs) + 1)
        starts = min(max(_STEPS_TO_A_ROW // steps, _FEWEST_STARTS), _MOST_STARTS)
        # Each member of a blend walks from equally many.
        starts += -starts % stages.members
        values = _made_up(inputs, features, scores[:, 0], starts)
        count = max(min(_MOST_REAL_ROWS, _STEPS_TO_REAL_ROWS // steps) // starts, 1) * starts
        real = features[typical_rows(scores, count)]
        walker = Walker(stages, inputs, values)
        pieces = walker.gains(stages, real, np.arange(count)[:, None] % starts)
        offsets = np.sum([gains.sum(axis=0) for _, gains in pieces], axis=0) / count
        return cls(scores.mean(axis=0).tolist(), offsets.tolist(), values.tolist())


def typical_rows(scores: Array, count: int) -> Array:
    """Returns the places of so many rows, evenly spread from the lowest score to the highest."""
    order = np.lexsort([scores.max(axis=1), scores.argmax(axis=1)])
    return np.asarray(order[evenly(np.ones(len(order)), count)])


def _made_up(inputs: Inputs, features: Any, scores: Array, count: int) -> Array:
    """Returns each column's quantiles, in an order that keeps the columns' rank correlations."""
    features = features.tocsc() if is_sparse(features) else features
    # Random sums of the rows' ranks are normal, and correlated as those ranks are.
    mixes = np.random.default_rng(0).normal(size=(count, len(scores)))
    made_up = []
    for column in inputs:
        values = column.values(features)
        keys = _sort_keys(column, values, scores)
        quantiles = values[keys.argsort(kind="stable")[evenly(np.ones(len(values)), count)]]
        if column.kind != "category":
            quantiles = disguised(quantiles, values)
        made_up.append(quantiles[(mixes @ standard_ranks(keys)).argsort().argsort()])
    return np.array(made_up)


def _sort_keys(column: Input, values: Array, scores: Array) -> Array:
    """Returns what orders a column's cells. Levels go by the mean score of their rows."""
    if column.kind != "category":
        return values
    _, levels, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.asarray((np.bincount(levels, scores) / counts).argsort().argsort()[levels])


class _Ends(NamedTuple):
    """Rows that walks begin or end at, with the share of each column as (columns, rows, sums)."""

    coded: Coded
    shares: Array


class Walker:
    """Walks from made-up rows, whose `values` have a row for each column."""

    def __init__(self, stages: Stages, inputs: Inputs, values: Array) -> None:
        self._stages, self._inputs, self._values = stages, inputs, values
        owners = np.searchsorted(inputs.firsts, stages.embedded, "right") - 1
        # Columns that the model does not read are left out, and so get exactly 0.
        self._used = np.union1d(np.flatnonzero(inputs.summed(stages.sensitivities)), owners)
        self._owners = np.searchsorted(self._used, owners)

    def gains(self, stages: Stages, features: Any, starts: Array) -> Iterator[tuple[slice, Array]]:
        """Yields some rows, and what each column adds to their scores, as (rows, columns, scores).

        `starts` has a row's background rows. `stages` may have more features, for unseen levels.
        """
        step = _SHARES_AT_ONCE // (len(self._inputs) * stages.units + starts.shape[1]) + 1
        for first in range(0, features.shape[0], step):
            some = slice(first, first + step)
            gains = np.zeros((len(starts[some]), len(self._inputs), stages.outputs))
            if len(self._used):
                ends = self._ends(stages, features[some])
                used = ends.shares if stages.is_linear else self._mean_gains(ends, starts[some])
                gains[:, self._used] = used.swapaxes(0, 1)
            yield some, gains

    def _ends(self, stages: Stages, features: Any) -> _Ends:
        coded, inputs = stages.coded(features), self._inputs
        places = {at: inputs[at].places for at in self._used.tolist()}
        # Sparse rows with unseen levels have one more feature for each category.
        categories = (at for at, each in enumerate(inputs.encodings) if each.kind == "category")
        for at, extra in zip(categories, range(self._stages.width, stages.width), strict=False):
            if at in places:
                places[at] = np.append(places[at], extra)
        return _Ends(coded, np.array([stages.share(coded, own) for own in places.values()]))

    @cached_property
    def _starts(self) -> _Ends:
        return self._ends(self._stages, self._inputs.features_of(dict(enumerate(self._values))))

    @cached_property
    def _orders(self) -> Array:
        """For each background row, the order in which its walks take the columns over."""
        in_turn = np.tile(np.arange(len(self._used)), (self._values.shape[1], 1))
        return np.random.default_rng(0).permuted(in_turn, axis=1)

    def _mean_gains(self, ends: _Ends, starts: Array) -> Array:
        """Returns the mean over each row's walks, as (columns, rows, scores)."""
        stages, (count, each) = self._stages, starts.shape
        sums = np.zeros((count, len(self._used), stages.outputs))
        step = _CELLS_IN_WALKS // (len(self._used) * (stages.units + len(self._owners))) + 1
        for member in range(stages.members):
            rows, turns = np.nonzero(starts % stages.members == member)
            for first in range(0, len(rows), step):
                to, some = rows[first : first + step], turns[first : first + step]
                orders = self._orders[start := starts[to, some]]
                gains = self._walk(ends, to, start, orders, member)
                gains += self._walk(ends, to, start, orders[:, ::-1], member)
                distinct, firsts = np.unique(to, return_index=True)
                sums[distinct] += np.add.reduceat(gains, firsts)
        return np.asarray(sums.swapaxes(0, 1) / (2 * each))

    def _walk(self, ends: _Ends, to: Array, start: Array, orders: Array, member: int) -> Array:
        """Returns what each column adds on each walk, as (walks, columns, scores)."""
        starts, (walks, columns) = self._starts, orders.shape
        sums = np.empty((columns + 1, walks, self._stages.units))
        sums[0] = starts.coded.sums[start]
        np.subtract(ends.shares[orders.T, to], starts.shares[orders.T, start], out=sums[1:])
        # NumPy's running sum is several times slower along this axis.
        for step in range(columns):
            sums[step + 1] += sums[step]
        turns = orders.argsort(axis=1)
        is_taken = turns[:, self._owners] < np.arange(columns + 1)[:, None, None]
        positions = np.where(is_taken, ends.coded.positions[to], starts.coded.positions[start])
        count = (columns + 1) * walks
        scores = self._stages.scores(
            sums.reshape(count, -1), positions.reshape(count, len(self._owners)), member
        )
        gains = np.diff(scores.reshape(columns + 1, walks, -1), axis=0)
        return np.asarray(gains[turns, np.arange(walks)[:, None]])


def contributions(
    walker: Walker, background: Background, stages: Stages, features: Any
) -> tuple[Array, Array]:
    """Returns each row's base, and its columns' contributions, which add up to its score.

    Of several classes, the score is the log-odds of the likeliest against the next.
    """
    scores, offsets = stages.model.scores(features), np.array(background.offsets)
    signs = np.ones_like(scores)
    if stages.outputs > 1:
        signs[:] = 0
        np.put_along_axis(signs, likeliest(scores), np.array([1, -1]), axis=1)
    count = len(background.values[0]) if background.values else 0
    starts = np.broadcast_to(np.arange(count), (len(scores), count))
    found = np.empty((len(scores), len(offsets)))
    for some, gains in walker.gains(stages, features, starts):
        found[some] = np.einsum("rcs,rs->rc", gains - offsets, signs[some])
    base = signs @ background.base
    # Sampling and rounding leave a little over, which the columns share by their sizes.
    left, sizes = (scores * signs).sum(axis=1) - base - found.sum(axis=1), np.abs(found)
    totals = sizes.sum(axis=1)
    found += sizes / np.where(totals, totals, 1)[:, None] * left[:, None]
    return base + left * (totals == 0), found


def likeliest(scores: Array) -> Array:
    """Returns each row's likeliest class, and then the next."""
    return np.argsort(-scores, axis=1, kind="stable")[:, :2]
