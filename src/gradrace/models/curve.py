"""A fitted formula: the numbers alone."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gradrace.base.arrays import Array
from gradrace.curves.least_squares import Curve
from gradrace.models.intervals import student
from gradrace.notation.equation import Equation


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

    @cached_property
    def _curve(self) -> Curve:
        return Curve(self.equation.model, len(self.values), len(self.equation.columns))

    @np.errstate(all="ignore")
    def predict(self, features: Array) -> Array:
        values = self._curve.values(self.values, features.T)
        return np.where(np.isfinite(values) & ~np.isnan(features).any(axis=1), values, np.nan)

    @np.errstate(all="ignore")
    def interval(self, features: Array, share: float, of_curve: bool = False) -> list[Array]:
        """For a new row or for the curve itself, from the model's slopes at the fit."""
        slopes = self.spread.T @ np.nan_to_num(self._curve.slopes_at(self.values, features.T))
        variances = (slopes**2).sum(axis=0) + (0 if of_curve else self.noise**2)
        middles, widths = self.predict(features), self.reach(share) * variances**0.5
        return [middles - widths, middles + widths]

    def reach(self, share: float) -> float:
        """How many standard errors to each side cover that share."""
        return float(student(np.array(0.5 + share / 2), self.freedom))
