"""How strongly to penalise each column, by the marginal likelihood of the training rows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from gradrace.base.arrays import Array
from gradrace.fitting.validation import FoldFits, Ridge
from gradrace.kernels.threads import for_each_matrix
from gradrace.rows.rows import Chunk, Rows
from gradrace.tables.columns.levels import has_lone_levels

if TYPE_CHECKING:
    from gradrace.tables.columns.encoding import ColumnEncoding

_SAMPLE_ROWS = 500
_MOST_ROUNDS, _MOST_NEWTON_STEPS, _LARGEST_CHANGE = 12, 30, 30.0
# Updates end when none promises this much for each group, or that much at all.
_NATS_FOR_A_GROUP, _NATS_LEFT = 0.005, 0.1
# Strengths, over the curvature of one standardised column.
_WEAKEST, _STRONGEST = 1e-10, 1e5
# Up to here the inverse of the Hessian says how well each weight is determined.
MOST_EXACT_COLUMNS = 300


@dataclass(frozen=True)
class Priors:
    """What is known of the features beforehand."""

    # The penalty on each standardised weight at a strength of 1, and 0 for the intercept.
    units: Array
    # Features of one group are alike: a category's levels, a text's terms, or the numbers.
    groups: Array
    # Flags the columns of numbers that are mostly filled.
    dense: Array
    has_lone_levels: bool = False

    @classmethod
    def of(cls, rows: Rows, columns: Sequence[ColumnEncoding]) -> Priors:
        """A feature that is mostly 0 is penalised on the scale of its other values.

        Standardised, a rare one would get a weight as free as a common one's from a few rows.
        """
        factors, moments = rows.scaling.factors, rows.moments
        has_terms = [column.kind in ("category", "text") for column in columns]
        widths = [column.width for column in columns]
        groups = (
            np.repeat((np.arange(len(has_terms)) + 2) * has_terms, widths)
            if has_terms
            else np.zeros(rows.columns)
        )
        numbers = groups == 0
        filled = _filled_shares(rows, numbers)
        with np.errstate(all="ignore"):
            squares = np.where(numbers, (moments.variances + moments.means**2) / filled, 1.0)
            rare = ~numbers | (filled < 0.5)
            units = np.where(rare & (factors > 0), factors**2 * squares, 1.0)
        groups = np.unique(np.where(numbers & rare, 1, groups), return_inverse=True)[1]
        lone = np.count_nonzero(~numbers & (moments.means * moments.count < 1.5))
        return cls(np.append(units, 0.0), groups, ~rare, has_lone_levels(lone, moments.count))

    @property
    def by_column(self) -> Array:
        """Groups in which each dense column stands alone.

        One that is mostly 0 has too few rows to set its strength, and would be fitted to them.
        """
        labels = np.where(self.dense, -1 - np.arange(len(self.groups)), self.groups)
        return np.asarray(np.unique(labels, return_inverse=True)[1])


def _filled_shares(rows: Rows, among: Array) -> Array:
    """The share of each column that is not 0. It is counted only where it may be under a half."""
    moments, shares = rows.moments, np.ones(rows.columns)
    # By Cauchy and Schwarz it is at least the squared mean over the mean square.
    places = np.flatnonzero(among & (moments.variances > moments.means**2))
    if not (first := rows.first).is_sparse:
        sample = first.raw(first.used(first.spread_out(_SAMPLE_ROWS)))[:, places]
        places = places[(sample == 0).any(axis=0)]
    if len(places):
        shares[places] = rows.total(partial(_filled, places))[0] / rows.count
    return shares.round(12)


def _filled(places: Array, rows: Chunk) -> list[Array]:
    weights = np.zeros(len(rows.targets))
    weights[rows.used()] = rows.used_weights()
    if rows.is_sparse:
        return [(weights @ (rows.features != 0))[places]]
    step = 2**18 // rows.columns + 1
    parts = (slice(first, first + step) for first in range(0, len(weights), step))
    return [
        np.sum([weights[part] @ (rows.features[part][:, places] != 0) for part in parts], axis=0)
    ]


@dataclass(frozen=True)
class Penalised:
    # (lanes, columns + 1).
    penalties: Array
    fits: FoldFits


def first_guess(validation: Ridge, priors: Priors) -> Penalised:
    """As if the features together explained about as much as the noise."""
    curvatures = validation.curvature(None).lanes[-1]
    curvatures = (curvatures.diagonal() if curvatures.ndim > 1 else curvatures)[:-1]
    strength = (curvatures / priors.units[:-1]).sum() / validation.rows or 1.0
    penalties = np.tile(strength * priors.units, (validation.shape[0], 1))
    return centred(validation, Penalised(penalties, validation.solve(penalties, None)))


def centred(validation: Ridge, current: Penalised) -> Penalised:
    for _ in range(_MOST_NEWTON_STEPS):
        if not validation.recentre(current.penalties, current.fits):
            break
        current = Penalised(current.penalties, validation.solve(current.penalties, current.fits))
    return current


@np.errstate(over="ignore")
def by_evidence(
    validation: Ridge, priors: Priors, groups: Array, start: Penalised, rounds: int = _MOST_ROUNDS
) -> tuple[Penalised, float]:
    """MacKay's updates of each group's strength. Also gives the parameters that the data determine.

    Several groups could be fitted to a fold's noise, so then each lane finds its own strengths.
    """
    units, count = priors.units[:-1], int(groups.max()) + 1
    lanes = slice(None) if count > 1 else slice(-1, None)
    sums = partial(_group_sums, groups, count)
    rows, free = validation.rows * validation.shares[lanes, None], max(validation.shape[1] - 1, 1)
    penalties, fits = start.penalties, start.fits
    for _ in range(rounds):
        curvatures, dispersion = validation.curvature(fits)
        strengths = sums(penalties[lanes, :-1] / units) / sums(np.ones((1, len(units))))
        determined = sums(_determined(curvatures[lanes], penalties[lanes], rows))
        used = determined.sum(axis=1, keepdims=True) + 1
        if not validation.objective.loss.has_classes:
            dispersion *= validation.rows / max(validation.rows - used[-1, 0], 1)
        sizes = sums((fits.weights[lanes, :, :-1] ** 2).sum(axis=1) * units)
        wanted = dispersion * free * determined / (validation.rows * sizes + 1e-300)
        usual = curvatures[-1].diagonal().max() if curvatures.ndim > 2 else curvatures[-1].max()
        changes = np.clip(wanted / strengths, 1 / _LARGEST_CHANGE, _LARGEST_CHANGE)
        changes = np.clip(strengths * changes, _WEAKEST * usual, _STRONGEST * usual) / strengths
        # A group that has faded, or that no penalty touches, may go on changing to no effect.
        loose = np.minimum(determined, sums(np.ones((1, len(units)))) - determined)
        if (np.log(changes) ** 2 * loose).max() / 4 < min(_NATS_FOR_A_GROUP * count, _NATS_LEFT):
            break
        penalties = penalties * np.column_stack([changes[:, groups], np.ones(len(changes))])
        fits = validation.solve(penalties, fits, roughly=True)
    return Penalised(penalties, validation.solve(penalties, fits)), float(used[-1, 0])


def _group_sums(groups: Array, count: int, values: Array) -> Array:
    return np.array([np.bincount(groups, lane, count) for lane in values])


def _determined(curvatures: Array, penalties: Array, rows: Array) -> Array:
    """From 0 to 1: how far each weight comes from the data rather than from the penalty."""
    if curvatures.ndim > 2 and curvatures.shape[1] <= MOST_EXACT_COLUMNS + 1:
        systems = curvatures + (penalties + 1e-13)[:, None] * np.eye(curvatures.shape[1])
        inverses = for_each_matrix(np.linalg.inv, systems)
        return np.asarray(1 - penalties * inverses.diagonal(0, 1, 2))[:, :-1].clip(0)
    diagonals, low, high = (
        curvatures.diagonal(0, 1, 2) if curvatures.ndim > 2 else curvatures,
        0 * rows,
        0 * rows + 1,
    )
    # The other weights use up a share of the rows, as in a random design. Bisection finds it.
    for _ in range(8):
        left = (low + high) / 2
        shares = left * diagonals[:, :-1] / (left * diagonals[:, :-1] + penalties[:, :-1])
        too_many = shares.sum(axis=1, keepdims=True) > (1 - left) * rows
        low, high = np.where(too_many, low, left), np.where(too_many, left, high)
    return np.asarray(shares)
