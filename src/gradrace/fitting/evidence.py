"""Proposes an L2 strength for each group of features, by the marginal likelihood (the evidence)."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from gradrace.base.arrays import Array
from gradrace.fitting.validation import FoldFits, RidgeValidation
from gradrace.rows.rows import Chunk, Rows
from gradrace.solvers.positive_definite import Inverses
from gradrace.tables.columns.levels import has_lone_levels

if TYPE_CHECKING:
    from gradrace.tables.columns.encoding import ColumnEncoding

# Up to here the Hessian is inverted to tell how well each weight is determined.
MOST_EXACT_COLUMNS = 300
# One round changes a strength by at most this factor.
_LARGEST_CHANGE = 30.0
# The rounds end when none promises this much log-likelihood for each group, or so much in all.
_NATS_FOR_A_GROUP, _NATS_LEFT = 0.005, 0.1
# They end too if the held-out rows have lost this much, and the last round made that worse.
_NATS_TO_GIVE_UP = 1.0
# The range of a strength, as a multiple of the curvature of one standardised column.
_WEAKEST, _STRONGEST = 1e-10, 1e5
# A column with no 0 in so many rows is taken to be mostly filled.
_SAMPLE_ROWS = 500
_CELLS_AT_ONCE = 2**18
# The labels of the first two groups. Each category or text has one of its own after them.
_NUMBERS, _MOSTLY_ZERO = 0, 1


@dataclass(frozen=True)
class Priors:
    """What is known of the features before looking at the target."""

    # The penalty on each standardised weight at a strength of 1, and 0 for the intercept.
    units: Array
    # Each feature's group: a category's levels, a text's terms, or columns of numbers.
    groups: Array
    # Flags the columns of numbers that are mostly filled.
    dense: Array
    # Whether many levels have one row, so that new rows will often bring new levels.
    has_lone_levels: bool = False

    @classmethod
    def of(cls, rows: Rows, columns: Sequence[ColumnEncoding]) -> Priors:
        """Returns priors that penalise a feature that is mostly 0 on the scale of its other values.

        If it were standardised, a few rows could give a rare feature a large weight.
        """
        factors, moments = rows.scaling.factors, rows.moments
        labels = np.full(rows.columns, _NUMBERS)
        if columns:
            of_columns = [
                _MOSTLY_ZERO + 1 + at if column.kind in ("category", "text") else _NUMBERS
                for at, column in enumerate(columns)
            ]
            labels = np.repeat(of_columns, [column.width for column in columns])
        is_number = labels == _NUMBERS
        filled = _filled_shares(rows, is_number)
        is_dense = is_number & (filled >= 0.5)
        labels[is_number & ~is_dense] = _MOSTLY_ZERO
        with np.errstate(all="ignore"):
            mean_squares = np.where(is_number, (moments.variances + moments.means**2) / filled, 1.0)
            units = np.where(~is_dense & (factors > 0), factors**2 * mean_squares, 1.0)
        lone = np.count_nonzero(~is_number & (moments.means * moments.count < 1.5))
        return cls(
            np.append(units, 0.0), _numbered(labels), is_dense, has_lone_levels(lone, moments.count)
        )

    @classmethod
    def uniform(cls, units: Array) -> Priors:
        """Returns priors under which all features share one strength."""
        columns = len(units) - 1
        positive = np.where(units[:-1], units[:-1], 1)
        return cls(np.append(positive, 0), np.zeros(columns, np.int64), np.zeros(columns, bool))

    @property
    def by_column(self) -> Array:
        """Returns finer groups, in which each dense column stands alone.

        A column that is mostly 0 has too few rows to set a strength of its own.
        """
        return _numbered(np.where(self.dense, -1 - np.arange(len(self.groups)), self.groups))


def _numbered(labels: Array) -> Array:
    """Returns the labels renumbered from 0, in the same order."""
    return np.asarray(np.unique(labels, return_inverse=True)[1])


def _filled_shares(rows: Rows, among: Array) -> Array:
    """Returns the share of each column that is not 0, or 1 where it is surely over a half."""
    moments, shares, first = rows.moments, np.ones(rows.columns), rows.first
    # By Cauchy and Schwarz the share is at least the squared mean over the mean square.
    places = np.flatnonzero(among & (moments.variances > moments.means**2))
    if not first.is_sparse:
        sample = first.raw(first.used(first.spread_out(_SAMPLE_ROWS)))[:, places]
        places = places[(sample == 0).any(axis=0)]
    if len(places):
        shares[places] = rows.total(partial(_filled_rows, places))[0] / rows.count
    return shares.round(12)


def _filled_rows(places: Array, rows: Chunk) -> list[Array]:
    """Returns the total weight of the rows that are not 0, for each of these columns."""
    weights = np.zeros(len(rows.targets))
    weights[rows.used()] = rows.used_weights()
    if rows.is_sparse:
        return [(weights @ (rows.features != 0))[places]]
    totals, step = np.zeros(len(places)), _CELLS_AT_ONCE // rows.columns + 1
    for first in range(0, len(weights), step):
        part = slice(first, first + step)
        totals += weights[part] @ (rows.features[part][:, places] != 0)
    return [totals]


class Penalised(NamedTuple):
    """A penalty for each lane and weight, with the fits under it."""

    penalties: Array
    fits: FoldFits


@np.errstate(over="ignore")
def by_evidence(
    validation: RidgeValidation, priors: Priors, groups: Array, start: Penalised, rounds: int
) -> Penalised:
    """Returns the strengths for these groups that MacKay's updates lead to.

    Each lane finds its own strengths, so the held-out loss tells whether they only fit noise.
    """
    units = priors.units[:-1]
    widths = np.bincount(groups)
    # Softmax has one class more than it has free weights for each feature.
    free_outputs = max(validation.outputs - 1, 1)
    enough = min(_NATS_FOR_A_GROUP * len(widths), _NATS_LEFT)
    penalties, fits = start
    for _ in range(rounds):
        curvatures, dispersion = validation.curvature(fits)
        strengths = _group_sums(groups, penalties[:, :-1] / units) / widths
        determined = _group_sums(groups, _determined_shares(curvatures, penalties, fits))
        if not validation.objective.loss.has_classes:
            # The residuals understate the noise by the degrees of freedom that the fit has used.
            dispersion *= validation.rows / max(validation.rows - determined[-1].sum() - 1, 1)
        squares = _group_sums(groups, (fits.weights[:, :, :-1] ** 2).sum(axis=1) * units)
        updated = dispersion * free_outputs * determined / (validation.rows * squares + 1e-300)
        updated = updated.clip(strengths / _LARGEST_CHANGE, strengths * _LARGEST_CHANGE)
        scale = _diagonals(curvatures)[-1].max()
        factors = updated.clip(_WEAKEST * scale, _STRONGEST * scale) / strengths
        # A group that has faded, or that no penalty touches, may go on changing to no effect.
        sensitivity = np.minimum(determined, widths - determined)
        if (np.log(factors) ** 2 * sensitivity).max() / 4 < enough:
            break
        penalties = penalties * np.column_stack([factors[:, groups], np.ones(len(factors))])
        last, fits = fits, validation.solve(penalties, fits)
        is_losing = validation.nats_between(fits, start.fits) > _NATS_TO_GIVE_UP
        if is_losing and fits.held_out > last.held_out:
            break
    return Penalised(penalties, fits)


def first_guess(validation: RidgeValidation, priors: Priors) -> Penalised:
    """Returns the strength at which all features together would explain as much as the noise."""
    curvatures = _diagonals(validation.curvature(None).lanes)[-1]
    strength = (curvatures[:-1] / priors.units[:-1]).sum() / validation.rows or 1.0
    penalties = np.tile(strength * priors.units, (validation.lanes, 1))
    return Penalised(penalties, validation.solve(penalties, None))


def _group_sums(groups: Array, by_lane: Array) -> Array:
    places = groups + (groups.max() + 1) * np.arange(len(by_lane))[:, None]
    return np.bincount(places.ravel(), by_lane.ravel()).reshape(len(by_lane), -1)


def _diagonals(curvatures: Array) -> Array:
    return curvatures.diagonal(0, 1, 2) if curvatures.ndim > 2 else curvatures


def _determined_shares(curvatures: Array, penalties: Array, fits: FoldFits) -> Array:
    """Returns how far each weight comes from the data rather than the penalty, from 0 to 1."""
    size = curvatures.shape[1]
    if curvatures.ndim > 2 and size <= MOST_EXACT_COLUMNS + 1:
        if (variances := fits.variances) is None:
            variances = Inverses.of(curvatures, penalties + 1e-13).diagonals
        return np.asarray(1 - penalties * variances)[:, :-1].clip(0)
    # Here the columns are taken to be uncorrelated.
    diagonals = _diagonals(curvatures)[:, :-1]
    return np.asarray(diagonals / (diagonals + penalties[:, :-1]))
