"""A fitted formula: the numbers alone."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

import numpy as np

from gradrace.base.arrays import Array, is_uniform
from gradrace.curves.grouped import curve_of
from gradrace.curves.least_squares import Curve
from gradrace.models.intervals import student
from gradrace.models.outline import Outline
from gradrace.notation.equation import Equation
from gradrace.tables.weighting import Weighting

_MOST_SCATTERS, _ERRORS_OF_A_SCATTER = 200, 2000
# Noise that was given, and not estimated, has so many degrees of freedom that t is normal.
KNOWN_NOISE = 10**9


def typical_values(values: Array, counts: Array) -> Array:
    """Returns a few equally likely values that are distributed as these are."""
    if is_uniform(values):
        return values[:1]
    levels = (np.arange(_MOST_SCATTERS) + 0.5) / _MOST_SCATTERS
    return np.asarray(np.quantile(values, levels, weights=counts, method="inverted_cdf"))


@dataclass(frozen=True)
class FittedCurve:
    """It gives the equation's left side, and NaN where a row is blank or the formula undefined."""

    equation: Equation
    values: Array
    # The parameters' covariance is this times its transpose.
    spread: Array
    # The standard deviation of a new row, and its degrees of freedom. With none, it is not known.
    noise: float = 0.0
    freedom: int = 0
    # `noise` is that of a row of this weight.
    mean_weight: float = 1.0
    # A new row scatters by `noise` times one of these, each as likely as the next. The first are
    # for a row of the mean weight, and exceed 1 for outliers. The second also mix all weights.
    scatters: Array = field(default_factory=lambda: np.ones(1))
    mixed_scatters: Array = field(default_factory=lambda: np.ones(1))
    # The formula that gave the rows their weights, and roughly where those rows lay.
    weighting: Weighting | None = None
    outline: Outline | None = None

    @property
    def knows_noise(self) -> bool:
        """Whether the rows' errors were given, and not estimated."""
        return self.freedom >= KNOWN_NOISE

    @cached_property
    def curve(self) -> Curve:
        return curve_of(self.equation)

    @np.errstate(all="ignore")
    def predict(self, features: Array) -> Array:
        values = self.curve.values(self.values, features.T)
        return np.where(np.isfinite(values) & ~np.isnan(features).any(axis=1), values, np.nan)

    @np.errstate(all="ignore")
    def interval(self, features: Array, share: float, weights: Array | None = None) -> list[Array]:
        """Returns the ends between which that share of new rows lies.

        `weights` are the new rows' own. Where one is NaN or 0, or there are none, the interval
        is for a row like those of training.
        """
        return self.confidence_band(features, share, self.noise_by_weight(share)(weights))

    def noise_by_weight(self, share: float) -> Callable[[Array | None], Array]:
        """Returns a function from new rows' weights to their noise, for this share."""
        usual, of_mean = (
            self._equivalent_noise(each, share) for each in (self.mixed_scatters, self.scatters)
        )

        @np.errstate(all="ignore")
        def noise(weights: Array | None) -> Array:
            if weights is None:
                return np.array(usual)
            return np.where(weights > 0, of_mean * np.sqrt(self.mean_weight / weights), usual)

        return noise

    def own_weights(
        self, features: Array, column: Array | None = None, targets: Array | None = None
    ) -> Array | None:
        """Returns new rows' weights, as training made its own, or None if they cannot be told.

        `column` is the one that the weights need besides the formula's. Without `targets`, those
        are taken to be as predicted.
        """
        if not self.weighting:
            return column
        equation = self.equation
        known = dict(zip(equation.columns, features.T, strict=False))
        if targets is not None:
            known[equation.target] = targets
        elif not equation.transforms_target:
            known[equation.target] = self.predict(features)
        further = self.weighting.lone_column_besides([*equation.columns, equation.target])
        if further and column is not None:
            known[further] = column
        if known.keys() >= set(self.weighting.columns):
            return self.weighting.weights(known, len(features))
        return None

    @np.errstate(all="ignore")
    def confidence_band(
        self, features: Array, share: float, noise: Array | float = 0.0
    ) -> list[Array]:
        """Returns the ends for the curve itself, from its slopes at the fit, plus any `noise`."""
        variances = self.curve.variances(self.values, self.spread, features.T)
        widths = self.reach(share) * np.sqrt(variances + noise**2)
        middles = self.predict(features)
        return [middles - widths, middles + widths]

    def _equivalent_noise(self, scatters: Array, share: float) -> float:
        """Returns the one standard deviation whose interval covers as much as the mixture's."""
        if len(scatters) == 1:
            return self.noise * float(scatters[0])
        levels = (np.arange(_ERRORS_OF_A_SCATTER) + 0.5) / _ERRORS_OF_A_SCATTER
        sizes = np.outer(scatters, student(0.5 + levels / 2, self.freedom))
        return self.noise * float(np.quantile(sizes, share)) / self.reach(share)

    def reach(self, share: float) -> float:
        """Returns how many standard errors to each side cover that share."""
        return _reach(share, self.freedom)


@lru_cache(maxsize=64)
def _reach(share: float, freedom: int) -> float:
    return float(student(np.array(0.5 + share / 2), freedom))
