"""Standard errors of a linear model without a penalty."""

from functools import partial
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

from gradrace.base.arrays import Array, is_uniform
from gradrace.fitting.robust import residuals
from gradrace.fitting.solving import Solved
from gradrace.inference.huber import huber_terms
from gradrace.inference.quantiles import weighted_quantile
from gradrace.inference.sandwich import (
    RowTerms,
    inverse_curvature,
    sandwich_covariance,
    sandwich_of_rows,
)
from gradrace.losses.loss import Loss
from gradrace.problems.objective import Objective, sum_blocks, weighted_gram
from gradrace.rows.rows import Block, Chunk
from gradrace.rows.scaling import Scaling
from gradrace.solvers.newton import MOST_MATRIX_SIZE, Basis

# A coefficient is determined if no more than this share of it lies outside the rows' directions.
_LARGEST_OUTSIDE = 1e-6
# A row with a smaller residual, in the units of training, lies on a quantile's model.
_ON_THE_MODEL = 1e-6
# The groups' gradients may take so many numbers.
_MOST_GROUP_SUMS = 2**25
# A normal distribution's interquartile range, in standard deviations.
_NORMAL_IQR = 1.34


class Errors(NamedTuple):
    """A linear model's standard errors."""

    # (outputs, columns + 1) in the user's units, with the intercept last. NaN if not determined.
    values: Array
    # For least squares, a row's leverage is the squared length of [x - centres, 1] @ this.
    leverage: Array | None


@np.errstate(all="ignore")
def standard_errors(solved: Solved, groups: Array | None) -> Errors | None:
    """Returns the errors that statsmodels gives, or None if the model has none.

    It has none under a penalty, or with very many weights. `groups` are the sorted split keys of
    the groups, within which residuals may go together.
    """
    objective, weights = solved.objective, solved.optimum.weights
    axes = Basis.of(objective).directions if _has_errors(solved, groups) else None
    if axes is None:
        return None
    loss, scaling = objective.loss, objective.rows.scaling
    factors = np.append(scaling.factors, scaling.ones)
    along_axes, is_determined = _coefficients_along(axes, scaling, factors)
    outputs, rank = len(weights), axes.shape[1]
    covariance = _covariance(objective, weights, axes, groups).reshape(outputs, rank, outputs, rank)
    by_output = np.einsum("aiaj->aij", covariance)
    variances = np.einsum("ij,ojk,ik->oi", along_axes, by_output, along_axes, optimize=True)
    values = np.where(is_determined, np.sqrt(variances) * scaling.units(loss).score, np.nan)
    leverage = axes * factors[:, None] / objective.rows.observations**0.5
    return Errors(values, leverage if loss.is_quadratic else None)


def _has_errors(solved: Solved, groups: Array | None) -> bool:
    objective, size = solved.objective, solved.optimum.weights.size
    if objective.penalties.any() or objective.l1_weights.any() or not solved.optimum.checked:
        return False
    if groups is not None and (objective.loss.has_kink or len(groups) * size > _MOST_GROUP_SUMS):
        return False
    return size <= MOST_MATRIX_SIZE


def _coefficients_along(axes: Array, scaling: Scaling, factors: Array) -> tuple[Array, Array]:
    """Returns each of the user's coefficients in terms of the axes, and whether they determine it.

    They do not for a category's level, say, which can be traded against the intercept.
    """
    in_standard_weights = np.diag(factors)
    in_standard_weights[-1, :-1] = -scaling.centres * scaling.factors
    along_axes = in_standard_weights @ axes
    outside = in_standard_weights - along_axes / (axes**2).sum(axis=0) @ axes.T
    sizes = np.linalg.norm(in_standard_weights, axis=1)
    return along_axes, (np.linalg.norm(outside, axis=1) <= _LARGEST_OUTSIDE * sizes) & (sizes > 0)


def _covariance(objective: Objective, weights: Array, axes: Array, groups: Array | None) -> Array:
    """Returns the covariance of the weights along the axes, output by output."""
    loss, rows = objective.loss, objective.rows
    if groups is not None:
        return _cluster_robust(objective, weights, axes, groups)
    if loss.has_fixed_dispersion:
        # Each unit of weight then adds as much as a row does.
        total_weight = rows.scaling.units(loss).loss * rows.moments.weight
        return np.asarray(inverse_curvature(objective.hessian(weights, axes)) / total_weight)
    if loss.link.is_identity:
        return _from_residuals(objective, weights, axes)
    return _with_pearsons_dispersion(objective, weights, axes)


def _with_pearsons_dispersion(objective: Objective, weights: Array, axes: Array) -> Array:
    """Returns the covariance of a generalised linear model whose rows show their own variance."""
    freedom = objective.rows.observations - axes.shape[1]
    information, chi_squared = objective.rows.total(
        partial(_information_and_chi_squared, objective.loss, weights, axes)
    )
    dispersion = chi_squared / freedom if freedom > 0 else np.nan
    return np.asarray(inverse_curvature(information) * dispersion)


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
    gradients = sums.reshape(len(groups), -1) / objective.rows.count
    covariance = sandwich_covariance(objective.hessian(weights, axes), gradients.T @ gradients)
    small_sample = np.divide([len(groups), rows - 1], [len(groups) - 1, rows - axes.shape[1]])
    return np.asarray(covariance * small_sample.prod())


def _group_slopes(
    loss: Loss, weights: Array, axes: Array, groups: Array, rows: Chunk
) -> list[Array]:
    """Returns each group's gradient along the axes."""
    sums = np.zeros((len(groups), len(weights), axes.shape[1]))
    places = np.searchsorted(groups, rows.split_keys)
    for block in rows.blocks():
        x, y, row_weights = block.make()
        slopes = loss.terms(x @ weights.T, y, rows.scaling.target_factor).slopes * row_weights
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
        return _per_observation(sample, axes, *terms) / rows.observations
    squares, curvature, squared_curvature = np.divide(
        rows.total(partial(_sums, objective, weights)), rows.count
    )
    # Huber's correction for a small sample, which is 1 for least squares.
    correction = 1 + rank / rows.observations * (squared_curvature / curvature**2 - 1)
    return np.asarray(
        np.eye(rank) * correction**2 * squares / curvature**2 / (rows.observations - rank)
    )


def _sums(objective: Objective, weights: Array, rows: Chunk) -> list[Any]:
    """Returns the weighted sums of the loss's squared slope, curvature and squared curvature."""
    errors = -residuals(rows, weights)[:, None]
    _, slopes, curvatures = objective.loss.terms(errors, np.zeros(1), rows.scaling.target_factor)
    return [rows.weighted_sum(terms[:, 0]) for terms in (slopes**2, curvatures, curvatures**2)]


def _relative_precisions(rows: Chunk) -> Array:
    precisions = rows.precisions()
    return np.asarray(precisions / np.average(precisions, weights=rows.used_counts()))


def _per_observation(sample: Chunk, axes: Array, curvatures: Array, squared_slopes: Array) -> Array:
    """Returns the covariance times the observations, from what each one adds to the loss."""
    shares = sample.used_counts() / sample.used_counts().sum()
    curvatures, squared_slopes = shares * curvatures, shares * squared_slopes
    blocks = (
        RowTerms(block.make()[0] @ axes, curvatures[block.picked], squared_slopes[block.picked])
        for block in sample.blocks()
    )
    return sandwich_of_rows(blocks, axes.shape[1])


def _of_quantile(objective: Objective, weights: Array, axes: Array, q: float) -> Array:
    """Returns the covariance of a quantile regression.

    The residuals' density at 0 comes from Epanechnikov's kernel, with Hall and Sheather's width.
    """
    sample, normal = objective.rows.first, NormalDist()
    rows, z = objective.rows.observations, normal.inv_cdf(q)
    reach = np.cbrt(1.5 * normal.pdf(z) ** 2 / (2 * z**2 + 1) * normal.inv_cdf(0.975) ** 2 / rows)
    if not reach < q < 1 - reach:
        return np.full((axes.shape[1],) * 2, np.nan)
    precisions, counts = _relative_precisions(sample), sample.used_counts()
    errors = residuals(sample, weights) * np.sqrt(precisions)
    low, high = (weighted_quantile(errors, counts, share) for share in (0.25, 0.75))
    scale = min(1.0, (high - low) / _NORMAL_IQR)
    width = scale * (normal.inv_cdf(q + reach) - normal.inv_cdf(q - reach))
    density = np.average(0.75 * (1 - (errors / width) ** 2).clip(0), weights=counts) / width
    # A row that lies on the model could count for either side.
    is_above, is_below = errors > _ON_THE_MODEL, errors < -_ON_THE_MODEL
    squared_slopes = np.select([is_above, is_below], [q**2, (1 - q) ** 2], q * (1 - q))
    terms = density * precisions**1.5, squared_slopes * precisions**2
    return _per_observation(sample, axes, *terms) / rows
