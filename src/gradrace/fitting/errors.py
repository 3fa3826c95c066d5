"""Standard errors of a linear model without a penalty."""

from functools import partial
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

from gradrace.base.arrays import Array
from gradrace.diagnosis.newton import MOST_MATRIX_SIZE, Basis
from gradrace.fitting.robust import residuals
from gradrace.fitting.solving import Solved
from gradrace.models.scoring import weighted_quantile
from gradrace.problems.losses import Loss
from gradrace.problems.objective import Objective, row_terms
from gradrace.rows.rows import Chunk, Rows

_LARGEST_STRAY = _ON_IT = 1e-6
_MOST_GROUP_SUMS = 2**25


class Errors(NamedTuple):
    # (outputs, columns + 1) in the user's units, with the intercept last. NaN if not determined.
    values: Array
    # For least squares, a row's leverage is the squared length of [x - centres, 1] @ this.
    leverage: Array | None
    # The rows that they stand for.
    observations: float


@np.errstate(all="ignore")
def standard_errors(solved: Solved, groups: Array | None) -> Errors | None:
    """As statsmodels gives them. None under a penalty, and where there are very many weights.

    `groups` are the sorted lots of the groups, within which errors may go together.
    """
    objective, weights = solved.objective, solved.optimum.weights
    if objective.penalties.any() or objective.thresholds.any() or not solved.optimum.checked:
        return None
    if groups is not None and (objective.loss.q or len(groups) * weights.size > _MOST_GROUP_SUMS):
        return None
    if weights.size > MOST_MATRIX_SIZE or (axes := Basis.of(objective).directions) is None:
        return None
    rows, loss, scaling = _observations(objective.rows), objective.loss, objective.rows.scaling
    # Each coefficient as a combination of the standardised weights.
    combinations = np.diag(np.append(scaling.factors, scaling.ones))
    combinations[-1, :-1] = -scaling.centres * scaling.factors
    along = combinations @ axes
    stray = combinations - along / (axes**2).sum(axis=0) @ axes.T
    sizes = np.linalg.norm(combinations, axis=1)
    known = (np.linalg.norm(stray, axis=1) <= _LARGEST_STRAY * sizes) & (sizes > 0)
    if loss.link == "value" and groups is None:
        covariances = _sandwich(objective, weights, axes, rows)[None]
    else:
        hessian = objective.hessian(weights, axes)
        inverse = np.linalg.pinv(hessian, rtol=1e-13, hermitian=True)
        covariance = inverse / scaling.units(loss).loss
        if groups is not None:
            (sums,) = objective.rows.total(partial(_group_slopes, loss, weights, axes, groups))
            moves = sums.reshape(len(groups), -1) @ inverse / objective.rows.count
            few = np.divide([len(groups), rows - 1], [len(groups) - 1, rows - axes.shape[1]]).prod()
            covariance = moves.T @ moves * rows * few
        covariances = np.einsum("aiaj->aij", covariance.reshape((len(weights), axes.shape[1]) * 2))
    variances = np.einsum("ij,ojk,ik->oi", along, covariances, along, optimize=True) / rows
    values = np.where(known, np.sqrt(variances) * scaling.units(loss).score, np.nan)
    leverage = axes * np.append(scaling.factors, scaling.ones)[:, None] / rows**0.5
    return Errors(values, leverage if loss.bends == "constant" else None, rows)


def _group_slopes(
    loss: Loss, weights: Array, axes: Array, groups: Array, rows: Chunk
) -> list[Array]:
    """Each group's gradient along the axes."""
    sums = np.zeros((len(groups), len(weights), axes.shape[1]))
    places = np.searchsorted(groups, rows.lots)
    for block in rows.blocks():
        x, y, counts = block.make()
        slopes = row_terms(loss, x @ weights.T, y, rows.scaling.target_factor)[1] * counts
        np.add.at(sums, places[block.picked], slopes[:, :, None] * (x @ axes)[:, None])
    return [sums]


def _observations(rows: Rows) -> float:
    """Whole-number weights count rows. Others only say how the rows compare."""
    counted = all(rows.map(lambda chunk: chunk.weights is None or not (chunk.weights % 1).any()))
    return rows.moments.weight if counted else float(rows.count)


def _sandwich(objective: Objective, weights: Array, axes: Array, rows: float) -> Array:
    """The covariance times the rows, along axes in which the columns are uncorrelated."""
    loss, rank = objective.loss, axes.shape[1]
    if loss.q:
        return _of_quantile(objective, weights, axes, rows)
    squares, bend, bend_squares = np.divide(
        objective.rows.total(partial(_sums, objective, weights)), objective.rows.count
    )
    # Huber's correction for a small sample, which is 1 for least squares.
    correction = 1 + rank / rows * (bend_squares / bend**2 - 1)
    free = np.float64(max(rows - rank, 0))
    return np.asarray(
        np.eye(rank) * correction**2 * squares / bend**2 * (rows / free if free else np.nan)
    )


def _sums(objective: Objective, weights: Array, rows: Chunk) -> list[Any]:
    errors = -residuals(rows, weights)[:, None]
    _, slopes, bends = row_terms(objective.loss, errors, np.zeros(1), rows.scaling.target_factor)
    return [rows.weighted_sum(terms[:, 0]) for terms in (slopes**2, bends, bends**2)]


def _of_quantile(objective: Objective, weights: Array, axes: Array, rows: float) -> Array:
    """With the residuals' density at 0 from Epanechnikov's kernel and Hall and Sheather's width."""
    sample, q, normal = objective.rows.first, objective.loss.q, NormalDist()
    errors, counts, z = residuals(sample, weights), sample.used_weights(), normal.inv_cdf(q)
    reach = (1.5 * normal.pdf(z) ** 2 / (2 * z**2 + 1) * normal.inv_cdf(0.975) ** 2 / rows) ** (
        1 / 3
    )
    if not reach < q < 1 - reach:
        return np.full((axes.shape[1],) * 2, np.nan)
    low, high = (weighted_quantile(errors, counts, share) for share in (0.25, 0.75))
    width = min(1.0, (high - low) / 1.34) * (normal.inv_cdf(q + reach) - normal.inv_cdf(q - reach))
    density = sample.weighted_sum(0.75 * (1 - (errors / width) ** 2).clip(0)) / sample.count / width
    # A row that lies on the model could count for either side.
    sizes = (
        np.select([errors > _ON_IT, errors < -_ON_IT], [q**2, (1 - q) ** 2], q * (1 - q)) * counts
    )
    total = np.zeros((axes.shape[1],) * 2)
    for block in sample.blocks():
        total += (x := block.make()[0] @ axes).T * sizes[block.picked] @ x
    return np.asarray(total / sample.count / density**2)
