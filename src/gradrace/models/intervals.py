"""Prediction intervals, from the errors that a model made on rows that it had not seen."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from gradrace.base.arrays import Array, is_uniform

WIDEST = 0.999
# Shares of the errors, closer together towards the ends.
_LEVELS = 1 / (1 + np.exp(-np.linspace(-1, 1, 161) * math.log(2 / (1 - WIDEST) - 1)))
# Fewer errors show no shape, and are taken to be normal.
_FEWEST_FOR_A_SHAPE = 60
_FEWEST = 3
_CLEAR_NATS = 2.0


class HeldOutErrors(NamedTuple):
    """A model's errors on rows that it had not seen, with each row's weight and count."""

    values: Array
    precisions: Array
    counts: Array


@dataclass(frozen=True)
class Intervals:
    """The distribution of a new row's error, which is the truth minus the prediction.

    Both are first raised to `power`, where the power 0 stands for the logarithm.
    """

    # For a row of unknown weight that is like the training rows.
    quantiles: Array
    power: float
    # A row's leverage is the squared length of [x - centres, 1] @ this.
    leverage: Array | None = None
    usual_leverage: float = 0.0
    # After a fit with weights, the error of a row of weight w is one of these times the root of
    # `mean_weight / w + shared_variance`. The second term is the part that no weight lessens.
    standard_quantiles: Array | None = None
    mean_weight: float = 1.0
    shared_variance: float = 0.0

    @classmethod
    @np.errstate(all="ignore")
    def of(
        cls, errors: HeldOutErrors, power: float, freedom: int, usual_leverage: float
    ) -> Intervals | None:
        """Returns None where the errors are too few to tell, or not finite."""
        values, precisions, counts = errors
        if len(values) < _FEWEST or not np.isfinite(values).all():
            return None
        found = cls(_quantiles(values, counts, freedom), power, usual_leverage=usual_leverage)
        if is_uniform(precisions):
            return found
        mean_weight = float(np.average(precisions, weights=counts))
        own_variances = mean_weight / precisions
        shared = _shared_variance(values, own_variances, counts, usual_leverage)
        standard = _quantiles(values / np.sqrt(own_variances + shared), counts, freedom)
        return replace(
            found, standard_quantiles=standard, mean_weight=mean_weight, shared_variance=shared
        )

    @np.errstate(all="ignore")
    def around(
        self, predicted: Array, centred: Array | None, share: float, weights: Array | None = None
    ) -> list[Array]:
        """Returns the low and the high ends. `centred` is needed with a leverage.

        `weights` are the new rows' own, with NaN or 0 where one is not known.
        """
        levels, extra = [0.5 - share / 2, 0.5 + share / 2], np.zeros(len(predicted))
        if self.leverage is not None:
            leverages = ((centred @ self.leverage[:-1] + self.leverage[-1]) ** 2).sum(axis=1)
            extra = leverages - self.usual_leverage
        widths = np.sqrt(1 + extra / (1 + self.usual_leverage))
        offsets = np.outer(np.interp(levels, _LEVELS, self.quantiles), widths)
        if weights is not None and self.standard_quantiles is not None:
            widths = np.sqrt(self.mean_weight / weights + self.shared_variance + extra)
            own = np.outer(np.interp(levels, _LEVELS, self.standard_quantiles), widths)
            offsets = np.where(weights > 0, own, offsets)
        ends = list(steadied(predicted, self.power) + offsets)
        if self.power == 1:
            return ends
        return [end.clip(0) ** (1 / self.power) if self.power else np.exp(end) for end in ends]


def _quantiles(errors: Array, counts: Array, freedom: int) -> Array:
    """Returns the quantiles of a new error at `_LEVELS`."""
    size, counts = len(errors), counts / counts.mean()
    freedom = max(min(freedom, size - 1), 2)
    if size < _FEWEST_FOR_A_SHAPE:
        mean = np.average(errors, weights=counts)
        variance = np.average((errors - mean) ** 2, weights=counts) * (size + 1) / (size - 1)
        return np.asarray(mean + student(_LEVELS, freedom) * variance**0.5)
    # A new error falls below the k-th of n with a chance of k / (n + 1).
    order = errors.argsort()
    ranks = (counts[order].cumsum() + (1 - counts[order]) / 2) / (size + 1)
    middle, quantiles = (np.interp(at, ranks, errors[order]) for at in (0.5, _LEVELS))
    further = student(_LEVELS, freedom) / student(_LEVELS.clip(ranks[0], ranks[-1]), size)
    return np.asarray(middle + (quantiles - middle) * np.fmax(further, 1))


def _shared_variance(errors: Array, own_variances: Array, counts: Array, least: float) -> float:
    """Returns the part of the errors' variance that does not fall with a row's weight.

    It is the model's own uncertainty, `least`, unless the errors clearly show more. They do where
    the model misses something, or where the weights are not precisions at all.
    """
    tried = least + np.append(0, np.geomspace(own_variances.min() / 10, own_variances.max() * 10))
    shares, sizes = counts / counts.sum(), np.abs(errors)

    def surprise(shared: float) -> float:
        """Laplace's negative log-likelihood, which a few wild errors sway little."""
        spreads = np.sqrt(own_variances + shared)
        return len(errors) * float(np.log(shares @ (sizes / spreads)) + shares @ np.log(spreads))

    best = min(tried, key=surprise)
    return float(best if surprise(least) - surprise(best) > _CLEAR_NATS else least)


def steadied(values: Array, power: float) -> Array:
    """Returns the values on a scale where errors are about as large everywhere."""
    return np.asarray(values**power if power else np.log(values))


def student(levels: Array, freedom: int) -> Array:
    """Quantiles of Student's t, from its density on a grid: SciPy would take longer to import."""
    angles = np.linspace(-1, 1, 4001) * math.atan(max(40, 1e6 / freedom**6) / freedom**0.5)
    density = np.cos(angles) ** (freedom - 1)
    shares = np.append(0, (density[1:] + density[:-1]).cumsum())
    return np.asarray(freedom**0.5 * np.tan(np.interp(levels, shares / shares[-1], angles)))
