"""Says which curves a formula's figure has: one for each group, or each level of a column."""

from __future__ import annotations

import math
from dataclasses import dataclass
from itertools import product

import numpy as np

from gradrace.base.arrays import Array
from gradrace.base.errors import InputError
from gradrace.base.messages import say
from gradrace.curves.least_squares import Sample
from gradrace.models.curve import FittedCurve
from gradrace.models.outline import MOST_LEVELS
from gradrace.report.chart import BLUE, COLOURS, Style
from gradrace.tables.columns.encoding import ColumnEncoding
from gradrace.tables.elapsed import as_date
from gradrace.tables.schema import Schema

_MARKERS = "circle", "square", "diamond", "triangle"
# With fewer rows than this on an average curve, the other columns are measurements, not settings.
_FEWEST_ROWS = 2


@dataclass(frozen=True)
class Series:
    """One curve, on which all columns but one are constant."""

    setting: Array
    # The places of the rows that lie on it.
    rows: Array
    label: str
    style: Style


@dataclass(frozen=True)
class Layout:
    """The column that runs across the figure, and the curves. Too many columns leave no curves."""

    across: int
    column: ColumnEncoding
    # That column's value in each row or, without rows, a few that outline it.
    values: Array
    series: list[Series]

    @classmethod
    def of(cls, model: FittedCurve, schema: Schema, rows: Sample | None) -> Layout:
        columns = schema.columns
        numeric = [at for at, column in enumerate(columns) if column.kind != "category"]
        if rows is None:
            across, values, settings = _from_outline(model, columns)
            members = [np.zeros(0, int)] * len(settings)
        else:
            across = max(numeric, key=lambda at: len(np.unique(rows.columns[at])), default=0)
            values, (settings, members) = rows.columns[across], _from_rows(rows, across, numeric)
        series = [
            Series(setting, own, _label(columns, setting, across), _style(at))
            for at, (setting, own) in enumerate(zip(settings, members, strict=True))
        ]
        return cls(across, columns[across], values, series)

    def features(self, series: Series, x: Array) -> Array:
        """Returns the rows of features along a curve."""
        features = np.tile(series.setting, (len(x), 1))
        features[:, self.across] = x
        return features


def _from_rows(rows: Sample, across: int, numeric: list[int]) -> tuple[Array, list[Array]]:
    """Returns each setting of the other columns and the rows that have it, if they are few."""
    others = rows.columns.T.copy()
    others[:, across] = 0
    if not others.any():
        return others[:1], [np.arange(len(rows))]
    has_many = any(len(np.unique(others[:, at])) > MOST_LEVELS for at in numeric)
    if has_many or len(np.unique(others[:, numeric], axis=0)) > MOST_LEVELS:
        return others[:0], []
    settings, codes, counts = np.unique(others, axis=0, return_inverse=True, return_counts=True)
    if len(rows) < _FEWEST_ROWS * len(settings):
        return others[:0], []
    return settings, np.split(codes.ravel().argsort(kind="stable"), counts.cumsum()[:-1])


def _from_outline(model: FittedCurve, columns: list[ColumnEncoding]) -> tuple[int, Array, Array]:
    """Returns the column that runs across, some values that outline it, and the settings."""
    if not (outline := model.outline):
        raise InputError("This model does not say where its rows lay. Give `plot` some data.")
    levels = [[0.0] if at == outline.across else own for at, own in enumerate(outline.levels)]
    if not 0 < math.prod(map(len, levels)) <= MOST_LEVELS:
        raise InputError("This formula has too many columns for a curve. Give `plot` some data.")
    # The columns that group the rows come last, and hold each level's place.
    levels += [np.arange(float(len(one.parts))).tolist() for one in columns[len(levels) :]]
    low, least, middle, high = outline.marks[outline.across]
    values = np.array([low, least, middle, middle, middle, high])
    return outline.across, values, np.array(list(product(*levels)))


def _label(columns: list[ColumnEncoding], setting: Array, across: int) -> str:
    parts = []
    for at, (column, value) in enumerate(zip(columns, setting.tolist(), strict=True)):
        if column.kind == "category":
            parts.append(say("{name} = {level}", name=column.name, level=column.parts[int(value)]))
        elif at != across and column.origin is not None:
            parts.append(say("{name} = {level}", name=column.name, level=as_date(column, value)))
        elif at != across:
            parts.append(say("{name} = {level:number}", name=column.name, level=value))
    return say("{parts:list}", parts=parts)


def _style(place: int) -> Style:
    colours = [BLUE, *(colour for colour in COLOURS if colour != BLUE)]
    marker = _MARKERS[(place + place // len(colours)) % len(_MARKERS)]
    return Style(colours[place % len(colours)], marker=marker)
