"""Prediction intervals, from the errors that a model made on rows that it had not seen."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from gradrace.base.arrays import Array

WIDEST = 0.999
# Shares of the errors, closer together towards the ends.
_LEVELS = 1 / (1 + np.exp(-np.linspace(-1, 1, 161) * math.log(2 / (1 - WIDEST) - 1)))
# Fewer errors show no shape, and are taken to be normal.
_FEWEST_FOR_A_SHAPE = 60
_FEWEST = 3


@dataclass(frozen=True)
class Intervals:
    # Of the truth minus the prediction, both raised to `power`. The power 0 is the logarithm.
    quantiles: Array
    power: float
    # A row's leverage is the squared length of [x - centres, 1] @ this.
    leverage: Array | None = None
    usual_leverage: float = 0.0

    @classmethod
    @np.errstate(all="ignore")
    def of(
        cls, truth: Array, predicted: Array, power: float, widening: float, groups: int
    ) -> Intervals | None:
        """Each row counts once whatever its weight, since the weight of a new row is not known."""
        errors = (_steadied(truth, power) - _steadied(predicted, power)) * widening
        if (count := len(errors)) < _FEWEST or not np.isfinite(errors).all():
            return None
        # The rows of a group may share their error, and then tell no more than one row.
        freedom = max(min(groups or count, count) - 1, 2)
        if count < _FEWEST_FOR_A_SHAPE:
            variance = errors.var() * (count + 1) / (count - 1)
            return cls(errors.mean() + student(_LEVELS, freedom) * variance**0.5, power)
        # A new error falls below the k-th of n with a chance of k / (n + 1).
        ranks = np.arange(1, count + 1) / (count + 1)
        middle, quantiles = np.median(errors), np.interp(_LEVELS, ranks, np.sort(errors))
        further = student(_LEVELS, freedom) / student(_LEVELS.clip(ranks[0], ranks[-1]), count)
        return cls(middle + (quantiles - middle) * np.fmax(further, 1), power)

    @np.errstate(all="ignore")
    def around(self, predicted: Array, centred: Array | None, share: float) -> list[Array]:
        """The low and the high ends. `centred` is needed with a leverage."""
        offsets, widths = (
            np.interp([0.5 - share / 2, 0.5 + share / 2], _LEVELS, self.quantiles),
            1.0,
        )
        if self.leverage is not None:
            leverages = ((centred @ self.leverage[:-1] + self.leverage[-1]) ** 2).sum(axis=1)
            widths = np.sqrt((1 + leverages) / (1 + self.usual_leverage))
        ends = [_steadied(predicted, self.power) + offset * widths for offset in offsets]
        if self.power == 1:
            return ends
        return [end.clip(0) ** (1 / self.power) if self.power else np.exp(end) for end in ends]


def _steadied(values: Array, power: float) -> Array:
    """On a scale where errors are about as large everywhere."""
    return np.asarray(values**power if power else np.log(values))


def student(levels: Array, freedom: int) -> Array:
    """Quantiles of Student's t, from its density on a grid: SciPy would take longer to import."""
    angles = np.linspace(-1, 1, 4001) * math.atan(max(40, 1e6 / freedom**6) / freedom**0.5)
    density = np.cos(angles) ** (freedom - 1)
    shares = np.append(0, (density[1:] + density[:-1]).cumsum())
    return np.asarray(freedom**0.5 * np.tan(np.interp(levels, shares / shares[-1], angles)))
