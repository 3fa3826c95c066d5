"""Measures how much a model's loss on held-out rows rises when whole columns are shuffled."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gradrace.base.arrays import Array
from gradrace.explaining.inputs import Inputs
from gradrace.explaining.samples import Sample, evenly
from gradrace.explaining.stages import USUAL_WORK, Stages
from gradrace.losses.loss import Loss
from gradrace.models.blend import Blend
from gradrace.models.predictor import Predictor

# A column is shuffled in so many rows, counting repeats, as far as the work allows.
_FEWEST_SHUFFLED, _MOST_SHUFFLED = 200, 20_000
# More repeats than this leave the noise as it is, since that then comes from the rows.
_MOST_REPEATS = 30


class Fold(NamedTuple):
    """A model with its own encoding of the columns, and rows that it did not learn from."""

    model: Predictor | Blend
    inputs: Inputs
    loss: Loss
    rows: Sample
    # The rows whose cells are dealt out. They are the same ones, unless those are too few.
    donors: Sample


class Rise(NamedTuple):
    """A rise in the mean loss, and its standard error."""

    value: float
    error: float


class Shuffler:
    """Shuffles columns in all folds. `columns` says among how many the work must be shared."""

    def __init__(self, folds: Sequence[Fold], columns: int) -> None:
        stages = [Stages(fold.model) for fold in folds]
        affordable = USUAL_WORK / (columns * max(each.work for each in stages))
        shuffled = min(max(affordable, _FEWEST_SHUFFLED), _MOST_SHUFFLED)
        share = shuffled / sum(fold.rows.size for fold in folds)
        self._folds = [_FoldShuffler(*pair, share) for pair in zip(folds, stages, strict=True)]
        weights = np.concatenate([fold.rows.weights for fold in self._folds])
        counts = np.concatenate([fold.rows.counts for fold in self._folds])
        self._weights, self._counts = weights / weights.sum(), np.maximum(counts, 1)

    @property
    def rows(self) -> int:
        """The number of rows that the rises are measured on."""
        return len(self._weights)

    def rise(self, columns: Sequence[int]) -> Rise:
        """Returns the rise in loss when these columns are shuffled together."""
        rises = np.concatenate([fold.rises(columns) for fold in self._folds])
        mean = self._weights @ rises
        # The sizes are scaled first, since their squares might be too large or too small to hold.
        size = np.abs(rises).max() or 1.0
        spread = math.sqrt(((self._weights * (rises - mean) / size) ** 2 / self._counts).sum())
        return Rise(*np.nan_to_num([mean, spread * size], nan=np.finfo(float).max).tolist())


class _FoldShuffler:
    """Shuffles columns in one fold. A `share` below 1 takes fewer rows, and one above repeats."""

    def __init__(self, fold: Fold, stages: Stages, share: float) -> None:
        size = min(math.ceil(share * fold.rows.size), fold.rows.size)
        self._fold, self._stages = fold, stages
        self.rows = fold.rows.picked(evenly(np.ones(fold.rows.size), size))
        self._coded = stages.coded(self.rows.features)
        self._donors, counts = self._coded, self.rows.counts
        if fold.donors is not fold.rows:
            self._donors, counts = stages.coded(fold.donors.features), fold.donors.counts
        repeats = min(max(round(share), 1), _MOST_REPEATS)
        self._takers = np.tile(np.arange(size), repeats)
        rng = np.random.default_rng(0)
        if fold.donors is fold.rows:
            self._givers = evenly(counts, size)[_derangements(size, repeats, rng)]
        else:
            self._givers = rng.permutation(evenly(counts, size * repeats))
        self._targets = self.rows.targets[self._takers].astype(np.float64)
        scores = stages.scores(self._coded.sums, self._coded.positions)
        self._losses = fold.loss.terms(scores, self._targets[:size]).values[:, 0]

    def rises(self, columns: Sequence[int]) -> Array:
        """Returns each row's rise in loss, as the mean over the repeats."""
        places = np.concatenate([self._fold.inputs[at].places for at in columns])
        scores = self._stages.swapped(places, self._coded, self._takers, self._donors, self._givers)
        losses = self._fold.loss.terms(scores, self._targets).values
        return np.asarray((losses.reshape(-1, self.rows.size) - self._losses).mean(axis=0))


def _derangements(size: int, repeats: int, rng: np.random.Generator) -> Array:
    """Returns shuffles in which no row keeps its place, one after the other."""
    orders = rng.permuted(np.tile(np.arange(size), (repeats, 1)), axis=1)
    partners = np.empty_like(orders)
    np.put_along_axis(partners, orders, np.roll(orders, 1, axis=1), axis=1)
    return partners.ravel()
