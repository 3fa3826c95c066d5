"""Standard errors of a linear model without a penalty."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from statistics import NormalDist
from typing import Any

import numpy as np

from gradrace.base.arrays import Array, is_uniform
from gradrace.facts import coefficients as facts
from gradrace.facts.fact import Fact
from gradrace.fitting.robust import residuals
from gradrace.fitting.separation import Limit, can_separate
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
from gradrace.solvers.newton import MOST_MATRIX_SIZE, Basis, is_wide

# A coefficient is determined if no more than this share of it lies outside the rows' directions.
_LARGEST_OUTSIDE = 1e-6
# Nor may more than this share lie along separated directions, which are known less exactly.
_LARGEST_SEPARATED = 1e-5
# A row with a smaller residual, in the units of training, lies on a quantile's model.
_ON_THE_MODEL = 1e-6
# The groups' gradients may take so many numbers.
_MOST_GROUP_SUMS = 2**25
# A normal distribution's interquartile range, in standard deviations.
_NORMAL_IQR = 1.34


@dataclass(frozen=True)
class Errors:
    """The uncertainty of a linear model's coefficients, and so of any sum of them."""

    objective: Objective
    # The directions of the standardised weights that the rows span, as columns.
    axes: Array
    # That of the weights along the axes, output by output.
    covariance: Array
    # The degrees of freedom of Student's t. They are infinite where the loss fixes the dispersion.
    freedom: float
    # Only a loss that can separate rows has one.
    limit: Limit | None

    @cached_property
    def values(self) -> Array:
        """The errors as (outputs, columns + 1), with the intercept last. NaN if not determined."""
        outputs = self.objective.outputs
        # Softmax's coefficients are reported less their mean over the classes.
        mixes = np.eye(outputs) - 1 / outputs if outputs > 1 else np.eye(1)
        return self._of_sums(self._coefficients, mixes)

    @property
    def leverage(self) -> Array | None:
        """For least squares, a row's leverage is the squared length of [x - centres, 1] @ this."""
        if not self.objective.loss.is_quadratic:
            return None
        factors = self._coefficients.diagonal()[:, None]
        return np.asarray(self.axes * factors / self.objective.rows.observations**0.5)

    def of_differences(self, features: Sequence[int], bases: Sequence[int], mixes: Array) -> Array:
        """Returns the errors of the features' coefficients less those of their bases.

        Each row of `mixes` combines the outputs, and gives one row of the result.
        """
        return self._of_sums(self._coefficients[features] - self._coefficients[bases], mixes)

    @cached_property
    def _coefficients(self) -> Array:
        """Each of the user's coefficients, as a row of factors on the standardised weights."""
        scaling = self.objective.rows.scaling
        coefficients = np.diag(np.append(scaling.factors, scaling.ones))
        coefficients[-1, :-1] = -scaling.centres * scaling.factors
        return coefficients

    @np.errstate(all="ignore")
    def _of_sums(self, sums: Array, mixes: Array) -> Array:
        """Returns the errors of some sums of the standardised weights, in the user's units."""
        outputs, rank = self.objective.outputs, self.axes.shape[1]
        along_axes = sums @ self.axes
        half_mixed = (mixes @ self.covariance.reshape(outputs, -1)).reshape(-1, rank, outputs, rank)
        mixed = np.einsum("miaj,ma->mij", half_mixed, mixes)
        variances = np.vecdot(along_axes @ mixed, along_axes)
        unit = self.objective.rows.scaling.units(self.objective.loss).score
        is_determined = self._is_determined(sums, along_axes, mixes)
        return np.where(is_determined, np.sqrt(variances) * unit, np.nan)

    def _is_determined(self, sums: Array, along_axes: Array, mixes: Array) -> Array:
        """Flags the sums that the rows determine.

        A level's own coefficient is not one, since it can be traded against the intercept.
        """
        outside = sums - along_axes / (self.axes**2).sum(axis=0) @ self.axes.T
        sizes = np.linalg.norm(sums, axis=1)
        is_spanned = (np.linalg.norm(outside, axis=1) <= _LARGEST_OUTSIDE * sizes) & (sizes > 0)
        if not (self.limit and self.limit.separates):
            return np.asarray(is_spanned)
        separated = self.limit.separated.reshape(self.objective.outputs, self.axes.shape[1], -1)
        parts = np.linalg.norm(along_axes @ np.tensordot(mixes, separated, 1), axis=2)
        is_finite = parts <= _LARGEST_SEPARATED * np.linalg.norm(along_axes, axis=1)
        return np.asarray(is_spanned & is_finite)


@np.errstate(all="ignore")
def standard_errors(solved: Solved, groups: Array | None, limit: Limit | None) -> Errors | Fact:
    """Returns the errors that statsmodels gives, or else the reason why the model has none.

    `groups` are the sorted split keys of the groups, within which residuals may go together.
    A `limit` stands in for a solution whose penalty only keeps some weights finite.
    """
    objective, weights = limit.objective if limit else solved.objective, solved.optimum.weights
    if reason := _why_none(solved, objective, groups):
        return reason
    if can_separate(objective.loss) and not (limit := limit or Limit.of(objective, weights)):
        return facts.NoErrorsWithoutOptimum()
    weights, axes = (limit.weights, limit.axes) if limit else (weights, _axes(objective))
    freedom = objective.rows.observations - axes.shape[1] if groups is None else len(groups) - 1
    return Errors(
        objective,
        axes,
        _covariance(objective, weights, axes, groups, limit),
        math.inf if objective.loss.has_fixed_dispersion else freedom,
        limit,
    )


def _why_none(solved: Solved, objective: Objective, groups: Array | None) -> Fact | None:
    """Says why a model has no errors. A reason that no option can remove comes first."""
    size, group_count = solved.optimum.weights.size, 0 if groups is None else len(groups)
    if size > MOST_MATRIX_SIZE or is_wide(objective.rows) or group_count * size > _MOST_GROUP_SUMS:
        return facts.TooLargeForErrors()
    if group_count and objective.loss.has_kink:
        return facts.NoErrorsForGroupedQuantile()
    if objective.l1_weights.any():
        return facts.NoErrorsUnderL1()
    if objective.penalties.any():
        return facts.NoErrorsUnderL2()
    return None if solved.optimum.checked else facts.NoErrorsWithoutOptimum()


def _axes(objective: Objective) -> Array:
    axes = Basis.of(objective).directions
    assert axes is not None, "only a wide or a penalised objective has none"
    return axes


def _covariance(
    objective: Objective, weights: Array, axes: Array, groups: Array | None, limit: Limit | None
) -> Array:
    """Returns the covariance of the weights along the axes, output by output."""
    loss, rows = objective.loss, objective.rows
    if groups is not None:
        hessian = limit.hessian if limit else objective.hessian(weights, axes)
        return _cluster_robust(objective, weights, axes, groups, hessian)
    if loss.has_fixed_dispersion:
        inverse = limit.inverse if limit else inverse_curvature(objective.hessian(weights, axes))
        # Each unit of weight then adds as much as a row does.
        return np.asarray(inverse / (rows.scaling.units(loss).loss * rows.moments.weight))
    if loss.link.is_identity:
        return _from_residuals(objective, weights, axes)
    determined = limit.determined if limit else np.eye(axes.shape[1])
    return _with_pearsons_dispersion(objective, weights, axes, determined)


def _with_pearsons_dispersion(
    objective: Objective, weights: Array, axes: Array, determined: Array
) -> Array:
    """Returns the covariance of a generalised linear model whose rows show their own variance."""
    freedom = objective.rows.observations - axes.shape[1]
    information, chi_squared = objective.rows.total(
        partial(_information_and_chi_squared, objective.loss, weights, axes @ determined)
    )
    dispersion = chi_squared / freedom if freedom > 0 else np.nan
    return np.asarray(determined @ inverse_curvature(information) @ determined.T * dispersion)


def _information_and_chi_squared(loss: Loss, weights: Array, axes: Array, rows: Chunk) -> list[Any]:
    def of(block: Block, _: slice) -> list[Any]:
        x, y, row_weights = block
        scores = x @ weights.T
        # Fisher's information is the curvature at a target that equals its prediction.
        expected = loss.terms(scores, loss.link.predictions(scores[:, 0])).curvatures
        squares = loss.terms(scores, y).slopes ** 2 / expected
        return [weighted_gram(x @ axes, expected * row_weights), (squares * row_weights).sum()]

    return sum_blocks(of, rows.blocks())


def _cluster_robust(
    objective: Objective, weights: Array, axes: Array, groups: Array, hessian: Array
) -> Array:
    """Returns the covariance that lets errors go together within a group."""
    rows = max(objective.rows.observations, objective.rows.count)
    (sums,) = objective.rows.total(partial(_group_slopes, objective.loss, weights, axes, groups))
    gradients = sums.reshape(len(groups), -1) / objective.rows.count
    covariance = sandwich_covariance(hessian, gradients.T @ gradients)
    free_weights = axes.shape[1] * max(objective.outputs - 1, 1)
    small_sample = np.divide([len(groups), rows - 1], [len(groups) - 1, rows - free_weights])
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
