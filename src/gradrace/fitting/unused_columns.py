"""Finds a column that a formula leaves out, although it plainly explains the residuals.

Near its fit, a formula is linear in its parameters. So a regression of the residuals on its slopes
shows what would be gained if the parameters were allowed to depend on that column.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gradrace.base.arrays import Array
from gradrace.curves.grouped import GroupedCurve
from gradrace.curves.search import JUDGING_ROWS
from gradrace.curves.stack import rows_by_code
from gradrace.facts import groups as facts
from gradrace.facts.fact import Fact
from gradrace.fitting.curves import CurveData
from gradrace.models.outline import MOST_LEVELS
from gradrace.notation.names import spelled
from gradrace.tables.columns.kinds import Field

# A column counts if it explains this share of the residual sum beyond what chance would, and chance
# gives as much less often than the second.
_PLAIN_SHARE, _UNLIKELY = 0.25, 1e-4
# A level needs so many rows on average, or the column is an identifier.
_ROWS_OF_A_LEVEL = 3
# With such a correlation of ranks, a column is a used one or the target in other units.
_SAME_ORDER = 0.99
# Among columns of length 1, a smaller singular value is rounding.
_SINGULAR = 1e-8


class _Explained(NamedTuple):
    """The share of the residual sum that a column explains, with so many further parameters."""

    share: float
    parameters: int
    freedom: float

    @property
    def beyond_chance(self) -> float:
        """The share, adjusted as R² is."""
        left = self.freedom - self.parameters
        return 1 - (1 - self.share) * self.freedom / left if left > 0 < self.parameters else 0.0

    @property
    def is_plain(self) -> bool:
        if not self.beyond_chance >= _PLAIN_SHARE:
            return False
        from scipy.special import betaincc

        left = self.freedom - self.parameters
        return bool(betaincc(self.parameters / 2, left / 2, min(self.share, 1)) < _UNLIKELY)


@dataclass(frozen=True)
class _Residuals:
    """Rows of a fit. All arrays have the rows last, and `values` and `slopes` are weighted."""

    # The share of the rows that the fit's parameters use up.
    used_up: float
    values: Array
    slopes: Array
    roots: Array
    targets: Array
    columns: Array

    @classmethod
    @np.errstate(all="ignore")
    def of(cls, data: CurveData) -> _Residuals:
        curve, rows, end = data.curve, data.sample, data.solution.end
        if isinstance(curve, GroupedCurve):
            slopes = curve.of_base(curve.base.jacobian, end.point, rows.columns)
        else:
            slopes = curve.slopes_at(end.point, rows.columns)
        roots, columns = rows.row_weights**0.5, rows.columns[: data.equation.width]
        slopes = np.where(np.isfinite(slopes), slopes, 0) * roots
        values = curve.residuals(end.point, rows) * roots
        return cls(end.rank / len(rows), values, slopes, roots, rows.targets, columns)

    def picked(self, rows: Array) -> _Residuals:
        return _Residuals(self.used_up, *(array[..., rows] for array in self._arrays))

    @classmethod
    def joined(cls, parts: Sequence[_Residuals]) -> _Residuals:
        arrays = map(np.hstack, zip(*(part._arrays for part in parts), strict=True))
        sizes = [len(part.values) for part in parts]
        return cls(float(np.average([part.used_up for part in parts], weights=sizes)), *arrays)

    @property
    def _arrays(self) -> tuple[Array, Array, Array, Array, Array]:
        return self.values, self.slopes, self.roots, self.targets, self.columns

    def explained(self, features: Array, groups: Sequence[Array | slice]) -> _Explained:
        """Returns what a regression within each group gains over one on the slopes alone."""
        gains, ranks = np.sum([_gain(features[:, at], self.values[at]) for at in groups], axis=0)
        before, rank = _gain(self.slopes, self.values)
        share = (gains - before) / (self.values @ self.values - before)
        return _Explained(share, int(ranks - rank), len(self.values) * (1 - self.used_up))


def _gain(features: Array, values: Array) -> tuple[float, int]:
    """Returns the squared length of the values' projection on the features, and their rank."""
    sizes = np.abs(features).max(axis=1, keepdims=True)
    scaled = (features / np.where(sizes > 0, sizes, 1)).T
    coefficients, _, rank, _ = np.linalg.lstsq(scaled, values, _SINGULAR)
    return float(values @ (scaled @ coefficients)), int(rank)


def on_unused_columns(
    fits: Sequence[CurveData], fields: Sequence[Field], places: Array | slice = slice(None)
) -> Iterator[Fact]:
    """Yields the column that best explains the residuals of these fits, if one plainly does.

    `places` says where the fits' rows, one fit after the other, lie in the `fields`.
    """
    if not fields or all(fit.sample.is_exact(fit.solution.rss) for fit in fits):
        return
    residuals = _Residuals.joined(list(map(_Residuals.of, fits)))
    found: list[tuple[_Explained, Fact]] = []
    # A fit that has groups already gets no advice on how to form them.
    has_groups = fits[0].options.by is not None or isinstance(fits[0].curve, GroupedCurve)
    parameters = () if has_groups else fits[0].equation.parameters
    for field in fields:
        rows = np.flatnonzero(np.isfinite(values := field.values[places]))
        if len(rows) > JUDGING_ROWS:
            rows = np.random.default_rng(0).choice(rows, JUDGING_ROWS, replace=False)
        if len(rows) > 2 * _ROWS_OF_A_LEVEL and np.ptp(values[rows]):
            found += _tried(field, values[rows], residuals.picked(rows), parameters)
    if plain := [(gain.beyond_chance, fact) for gain, fact in found if gain.is_plain]:
        yield max(plain, key=lambda pair: pair[0])[1]


@np.errstate(all="ignore")
def _tried(
    field: Field, values: Array, residuals: _Residuals, parameters: Sequence[str]
) -> Iterator[tuple[_Explained, Fact]]:
    """Yields what the column explains as levels and as a number, each with its finding."""
    distinct, codes = np.unique(values, return_inverse=True)
    if _restates(field, codes, residuals):
        return
    features = np.vstack([residuals.slopes, residuals.roots])
    is_category = field.kind == "category"
    if not is_category and len(distinct) > 2:
        centred = (values - values.mean()) / np.ptp(values)
        gain = residuals.explained(np.vstack([features, features * centred]), [slice(None)])
        yield gain, facts.NumbersExplainResiduals(column=field.name, share=gain.share)
    are_few = is_category or len(distinct) <= MOST_LEVELS or not np.any(distinct % 1)
    if not are_few or _ROWS_OF_A_LEVEL * len(distinct) > len(values):
        return
    groups = rows_by_code(codes, len(distinct))
    gain = residuals.explained(features, groups)
    if not gain.is_plain:
        return
    if not parameters:
        yield gain, facts.LevelsExplainResidualsOfGroups(column=field.name, share=gain.share)
        return
    best = max(
        range(len(parameters)), key=lambda at: residuals.explained(features[[at]], groups).share
    )
    written = f"{parameters[best]}[{spelled(field.name)}]"
    yield gain, facts.LevelsExplainResiduals(column=field.name, share=gain.share, parameter=written)


def _restates(field: Field, codes: Array, residuals: _Residuals) -> bool:
    """Returns whether the column follows from a used one, as a log of the dose or a label does.

    Such a column explains the residuals of any wrong formula, and is not what that lacks.
    """
    for used in (*residuals.columns, residuals.targets):
        ranks = np.unique(used, return_inverse=True)[1]
        if field.kind != "category" and abs(np.corrcoef(codes, ranks)[0, 1]) > _SAME_ORDER:
            return True
        # Each level then holds one unbroken stretch of the used column, with no value in common.
        order = np.lexsort((codes, ranks))
        changes = np.diff(codes[order]) != 0
        is_stretches = changes.sum() == codes.max() and np.diff(ranks[order])[changes].all()
        if is_stretches and used is not residuals.targets and codes.max() < len(codes) - 1:
            return True
    return False
