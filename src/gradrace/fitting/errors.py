"""Standard errors of a linear model without a penalty."""

from functools import partial
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

from gradrace.base.arrays import Array, is_uniform
from gradrace.curves.robust import huber_terms
from gradrace.fitting.robust import residuals
from gradrace.fitting.solving import Solved
from gradrace.inference.quantiles import weighted_quantile
from gradrace.losses.loss import Loss
from gradrace.problems.objective import Objective, sum_blocks, weighted_gram
from gradrace.rows.rows import Block, Chunk
from gradrace.solvers.newton import MOST_MATRIX_SIZE, Basis

_LARGEST_STRAY = _ON_IT = 1e-6
_MOST_GROUP_SUMS = 2**25


class Errors(NamedTuple):
    # (outputs, columns + 1) in the user's units, with the intercept last. NaN if not determined.
    values: Array
    # For least squares, a row's leverage is the squared length of [x - centres, 1] @ this.
    leverage: Array | None


@np.errstate(all="ignore")
def standard_errors(solved: Solved, groups: Array | None) -> Errors | None:
    """As statsmodels gives them. None under a penalty, and where there are very many weights.

    `groups` are the sorted split keys of the groups, within which errors may go together.
    """
    objective, weights = solved.objective, solved.optimum.weights
    if objective.penalties.any() or objective.l1_weights.any() or not solved.optimum.checked:
        return None
    if groups is not None and (
        objective.loss.has_kink or len(groups) * weights.size > _MOST_GROUP_SUMS
    ):
        return None
    if weights.size > MOST_MATRIX_SIZE or (axes := Basis.of(objective).directions) is None:
        return None
    loss, scaling = objective.loss, objective.rows.scaling
    rows = objective.rows.observations
    # Each coefficient as a combination of the standardised weights.
    combinations = np.diag(np.append(scaling.factors, scaling.ones))
    combinations[-1, :-1] = -scaling.centres * scaling.factors
    along = combinations @ axes
    stray = combinations - along / (axes**2).sum(axis=0) @ axes.T
    sizes = np.linalg.norm(combinations, axis=1)
    known = (np.linalg.norm(stray, axis=1) <= _LARGEST_STRAY * sizes) & (sizes > 0)
    if groups is not None:
        covariance = _cluster_robust(objective, weights, axes, groups)
    elif loss.has_fixed_dispersion:
        # Each unit of weight then adds as much as a row does.
        total_weight = scaling.units(loss).loss * objective.rows.moments.weight
        covariance = _inverse(objective.hessian(weights, axes)) / total_weight
    elif loss.link.is_identity:
        covariance = _from_residuals(objective, weights, axes)
    else:
        covariance = _with_pearsons_dispersion(objective, weights, axes)
    covariances = np.einsum("aiaj->aij", covariance.reshape((len(weights), axes.shape[1]) * 2))
    variances = np.einsum("ij,ojk,ik->oi", along, covariances, along, optimize=True)
    values = np.where(known, np.sqrt(variances) * scaling.units(loss).score, np.nan)
    leverage = axes * np.append(scaling.factors, scaling.ones)[:, None] / rows**0.5
    return Errors(values, leverage if loss.is_quadratic else None)


def _inverse(curvature: Array) -> Array:
    return np.asarray(np.linalg.pinv(curvature, rtol=1e-13, hermitian=True))


def _with_pearsons_dispersion(objective: Objective, weights: Array, axes: Array) -> Array:
    """Returns the covariance of a generalised linear model whose rows show their own variance."""
    freedom = objective.rows.observations - axes.shape[1]
    information, chi_squared = objective.rows.total(
        partial(_information_and_chi_squared, objective.loss, weights, axes)
    )
    return np.asarray(_inverse(information) * (chi_squared / freedom if freedom > 0 else np.nan))


def _information_and_chi_squared(loss: Loss, weights: Array, axes: Array, rows: Chunk) -> list[Any]:
    def of(block: Block, _: slice) -> list[Any]:
        x, y, row_weights = block
        scores = x @ weights.T
        # Fisher's information is the curvature at a target that equals its prediction.
        expected = loss.terms(scores, loss.link.predictions(scores[:, 0])).curvatures
        squares = loss.terms(scores, y).slopes ** 2 / expected
        return [weighted_gram(x @ axes, expected * row_weights), (squares * row_weights).sum()]

    return sum_blocks(of, rows.blocks())


def _cluster_robust(objective: Objective, weights: Array, axes: Array, groups: Array) -> Array:
    """Returns the covariance that lets errors go together within a group."""
    rows = max(objective.rows.observations, objective.rows.count)
    (sums,) = objective.rows.total(partial(_group_slopes, objective.loss, weights, axes, groups))
    moves = (
        sums.reshape(len(groups), -1)
        @ _inverse(objective.hessian(weights, axes))
        / objective.rows.count
    )
    small_sample = np.divide([len(groups), rows - 1], [len(groups) - 1, rows - axes.shape[1]])
    return np.asarray(moves.T @ moves * small_sample.prod())


def _group_slopes(
    loss: Loss, weights: Array, axes: Array, groups: Array, rows: Chunk
) -> list[Array]:
    """Each group's gradient along the axes."""
    sums = np.zeros((len(groups), len(weights), axes.shape[1]))
    places = np.searchsorted(groups, rows.split_keys)
    for block in rows.blocks():
        x, y, counts = block.make()
        slopes = loss.terms(x @ weights.T, y, rows.scaling.target_factor)[1] * counts
        np.add.at(sums, places[block.picked], slopes[:, :, None] * (x @ axes)[:, None])
    return [sums]


def _from_residuals(objective: Objective, weights: Array, axes: Array) -> Array:
    """Returns the covariance along axes in which the weighted columns are uncorrelated.

    The scatter of the residuals gives its size, so only the ratios of the rows' weights count.
    """
    loss, rank, rows = objective.loss, axes.shape[1], objective.rows
    if rows.observations <= rank:
        return np.full((rank, rank), np.nan)
    if loss.has_kink and loss.quantile:
        return _of_quantile(objective, weights, axes, loss.quantile)
    if loss.estimates_delta and not is_uniform(rows.first.precisions()):
        sample = rows.first
        errors, delta = residuals(sample, weights), loss.delta * rows.scaling.target_factor
        terms = huber_terms(errors, _relative_precisions(sample), sample.used_counts(), delta, rank)
        return _sandwich(sample, axes, *terms) / rows.observations
    squares, curvature, squared_curvature = np.divide(
        rows.total(partial(_sums, objective, weights)), rows.count
    )
    # Huber's correction for a small sample, which is 1 for least squares.
    correction = 1 + rank / rows.observations * (squared_curvature / curvature**2 - 1)
    return np.asarray(
        np.eye(rank) * correction**2 * squares / curvature**2 / (rows.observations - rank)
    )


def _sums(objective: Objective, weights: Array, rows: Chunk) -> list[Any]:
    errors = -residuals(rows, weights)[:, None]
    _, slopes, curvatures = objective.loss.terms(errors, np.zeros(1), rows.scaling.target_factor)
    return [rows.weighted_sum(terms[:, 0]) for terms in (slopes**2, curvatures, curvatures**2)]


def _relative_precisions(rows: Chunk) -> Array:
    precisions = rows.precisions()
    return np.asarray(precisions / np.average(precisions, weights=rows.used_counts()))


def _sandwich(sample: Chunk, axes: Array, curvatures: Array, squared_slopes: Array) -> Array:
    """Returns the covariance times the observations, from what each one adds to the loss."""
    shares = sample.used_counts() / sample.used_counts().sum()
    bread, filling = np.zeros((2, axes.shape[1], axes.shape[1]))
    for block in sample.blocks():
        x = block.make()[0] @ axes
        bread += x.T * (shares * curvatures)[block.picked] @ x
        filling += x.T * (shares * squared_slopes)[block.picked] @ x
    if not np.isfinite(bread).all():
        return np.asarray(bread * np.nan)
    inverse = np.linalg.pinv(bread, hermitian=True)
    return np.asarray(inverse @ filling @ inverse)


def _of_quantile(objective: Objective, weights: Array, axes: Array, q: float) -> Array:
    """With the residuals' density at 0 from Epanechnikov's kernel and Hall and Sheather's width."""
    sample, normal = objective.rows.first, NormalDist()
    rows, z = objective.rows.observations, normal.inv_cdf(q)
    reach = np.cbrt(1.5 * normal.pdf(z) ** 2 / (2 * z**2 + 1) * normal.inv_cdf(0.975) ** 2 / rows)
    if not reach < q < 1 - reach:
        return np.full((axes.shape[1],) * 2, np.nan)
    precisions, counts = _relative_precisions(sample), sample.used_counts()
    errors = residuals(sample, weights) * np.sqrt(precisions)
    low, high = (weighted_quantile(errors, counts, share) for share in (0.25, 0.75))
    width = min(1.0, (high - low) / 1.34) * (normal.inv_cdf(q + reach) - normal.inv_cdf(q - reach))
    density = np.average(0.75 * (1 - (errors / width) ** 2).clip(0), weights=counts) / width
    # A row that lies on the model could count for either side.
    sides = np.select([errors > _ON_IT, errors < -_ON_IT], [q**2, (1 - q) ** 2], q * (1 - q))
    return _sandwich(sample, axes, density * precisions**1.5, sides * precisions**2) / rows
