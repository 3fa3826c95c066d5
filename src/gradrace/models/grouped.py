"""A formula that was fitted to several groups of rows: the numbers alone."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from gradrace.base.arrays import Array, is_uniform
from gradrace.curves.stack import rows_by_code
from gradrace.models.curve import FittedCurve
from gradrace.notation.equation import Equation
from gradrace.notation.groups import GroupedEquation, with_levels

_NUMBERS = "noise", "freedom", "mean_weight"
_SCATTERS = "scatters", "mixed_scatters"


@dataclass(frozen=True, kw_only=True)
class SeparateCurves(FittedCurve):
    """A fit for each level of a column, with a noise of its own. The last feature is the level.

    Its `spread` holds each group's own root of the covariance, since no two are correlated.
    """

    equation: GroupedEquation
    # The values of a group that could not be fitted are NaN.
    curves: Sequence[FittedCurve]

    @classmethod
    def of(
        cls, base: Equation, column: str, levels: Sequence[str], fits: Sequence[FittedCurve | None]
    ) -> SeparateCurves:
        """Joins each level's fit, which is None where there is none."""
        size = len(base.parameters)
        missing = FittedCurve(base, np.full(size, np.nan), np.zeros((size, 0)))
        curves = [fit or missing for fit in fits]
        spreads = np.zeros((size, len(curves), size))
        for at, curve in enumerate(curves):
            spreads[:, at, : curve.spread.shape[1]] = curve.spread
        each_its_own = replace(base, subscripts=dict.fromkeys(base.parameters, column))
        equation = with_levels(each_its_own, {column: levels})
        assert isinstance(equation, GroupedEquation)
        return cls(
            equation=replace(equation, base=base),
            values=np.column_stack([curve.values for curve in curves]).ravel(),
            spread=spreads.reshape(-1, size),
            freedom=sum(curve.freedom for curve in curves),
            curves=curves,
        )

    def predict(self, features: Array) -> Array:
        # A piece of a piecewise formula may have no parameter, and so a value without a fit.
        is_fitted = np.array([np.isfinite(curve.values).all() for curve in self.curves])
        codes = np.nan_to_num(features[:, -1]).astype(int)
        return np.where(is_fitted[codes], super().predict(features), np.nan)

    def interval(self, features: Array, share: float, weights: Array | None = None) -> list[Array]:
        ends = np.full((2, len(features)), np.nan)
        for rows, curve, columns in by_level(self, features):
            if curve.freedom:
                own_weights = None if weights is None else weights[rows]
                ends[:, rows] = curve.interval(columns, share, own_weights)
        return list(ends)

    def confidence_band(
        self, features: Array, share: float, noise: Array | float = 0.0
    ) -> list[Array]:
        ends, noises = np.full((2, len(features)), np.nan), np.broadcast_to(noise, len(features))
        for rows, curve, columns in by_level(self, features):
            if curve.freedom:
                ends[:, rows] = curve.confidence_band(columns, share, noises[rows])
        return list(ends)

    def to_store(self) -> dict[str, Array]:
        """Returns the arrays that a model file needs besides those of a single fit."""
        arrays = {
            name: np.array([getattr(one, name) for one in self.curves], float) for name in _NUMBERS
        }
        for name in _SCATTERS:
            lists = [getattr(curve, name) for curve in self.curves]
            longest = max(map(len, lists))
            arrays[name] = np.array([np.resize(values, longest) for values in lists])
        return arrays

    @classmethod
    def from_stored(
        cls, whole: FittedCurve, column: str, levels: Sequence[str], arrays: dict[str, Array]
    ) -> SeparateCurves:
        """Returns the model of the base's equation and all values, or raises ValueError."""
        size, count = len(whole.equation.parameters), len(levels)
        values, spreads = whole.values.reshape(size, count), whole.spread.reshape(size, count, size)
        stored = zip(*(arrays[name] for name in (*_NUMBERS, *_SCATTERS)), strict=True)
        curves = [
            replace(
                whole,
                values=values[:, at],
                spread=spreads[:, at],
                noise=float(noise),
                freedom=int(freedom),
                mean_weight=float(mean_weight),
                scatters=_shortest(scatters),
                mixed_scatters=_shortest(mixed),
            )
            for at, (noise, freedom, mean_weight, scatters, mixed) in enumerate(stored)
        ]
        if len(curves) != count:
            raise ValueError
        joined = cls.of(whole.equation, column, levels, curves)
        return replace(joined, weighting=whole.weighting, outline=whole.outline)


def _shortest(scatters: Array) -> Array:
    if scatters.ndim != 1 or not len(scatters):
        raise ValueError
    return scatters[:1] if is_uniform(scatters) else scatters


def level_curve(model: FittedCurve, codes: Sequence[int]) -> FittedCurve:
    """Returns the plain curve of one group, given its level in each grouping column."""
    if isinstance(model, SeparateCurves):
        return model.curves[codes[0]]
    equation = model.equation
    assert isinstance(equation, GroupedEquation)
    places = equation.places(np.array(codes)[:, None])[:, 0]
    values, spread = model.values[places], model.spread[places]
    return replace(model, equation=equation.base, values=values, spread=spread)


def by_level(model: FittedCurve, features: Array) -> Iterator[tuple[Array, FittedCurve, Array]]:
    """Yields the rows of each group, with its plain curve and their features for that.

    Rows without a level are left out. A model without groups has one group of all rows.
    """
    width = model.equation.width
    if not isinstance(model.equation, GroupedEquation):
        yield np.arange(len(features)), model, features
        return
    known = np.flatnonzero(~np.isnan(features[:, width:]).any(axis=1))
    cells, cell_of_row = np.unique(features[known, width:].astype(int), axis=0, return_inverse=True)
    for codes, members in zip(cells, rows_by_code(cell_of_row.ravel(), len(cells)), strict=False):
        yield known[members], level_curve(model, codes.tolist()), features[known[members], :width]
