"""Charts of a fitted formula over its data, and of its residuals."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta
from importlib import import_module
from typing import Any

import numpy as np

from gradrace.base.arrays import Array, is_uniform
from gradrace.base.messages import say
from gradrace.curves.least_squares import Sample
from gradrace.fitting.curves import CurveData
from gradrace.report.chart import BLUE, GREY, Axis, Chart, Line, Style
from gradrace.report.curve_text import LEVEL
from gradrace.report.model_charts import predicted_against_actual
from gradrace.report.over_data import data_chart, places_along, with_margin
from gradrace.tables.columns.encoding import ColumnEncoding
from gradrace.tables.elapsed import SECONDS_IN, as_date, seconds_at

# The curve is drawn through so many points.
_ALONG = 1500
# A curve with more peaks and troughs than this is too dense to draw whole.
_MOST_TURNS = 300
# Only this many of them are then drawn.
_TURNS_SHOWN = 20
# Dates are long, so an axis has room for only so many.
_MOST_DATES = 4
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


@np.errstate(all="ignore")
def fit_charts(data: CurveData) -> list[Chart]:
    """Returns a chart of the fit, and one of its residuals."""
    model, rows, equation = data.model, data.sample, data.equation
    fitted = model.predict(rows.columns.T)
    residuals = _residual_chart(data, fitted)
    if len(rows.columns) > 1:
        title = say("Predicted against actual, on {rows:# rows}", rows=len(rows))
        return [predicted_against_actual(rows.targets, fitted, equation.left, title), residuals]
    if (start := _first_cycles(rows, fitted)) is None:
        curve = _curve_chart(data, rows, say("The fitted curve"))
    else:
        curve = _curve_chart(data, start, say("The first cycles of the fitted curve"))
    (column,) = data.rows.schema.columns
    return [replace(chart, x=_with_dates(chart.x, column)) for chart in (curve, residuals)]


def _with_dates(axis: Axis, column: ColumnEncoding) -> Axis:
    """Returns the axis with round dates or times as its ticks, if the column holds such."""
    if column.origin is None:
        return axis
    ticks = {} if axis.log else _date_ticks(axis, column)
    if ticks:
        return replace(axis, ticks=ticks)
    template = (
        "{title}, in days since {origin}"
        if column.parts == ["days"]
        else "{title}, in hours since {origin}"
    )
    return replace(axis, title=say(template, title=axis.title, origin=as_date(column, 0.0)))


def _date_ticks(axis: Axis, column: ColumnEncoding) -> dict[float, str]:
    """Returns a few round dates with their places, or nothing if the calendar has none there."""
    dates: Any = import_module("matplotlib.dates")

    try:
        first, last = (_EPOCH + timedelta(seconds=seconds_at(column, end)) for end in axis.limits)
        days = dates.AutoDateLocator(UTC, minticks=3).tick_values(first, last)
    except (OverflowError, ValueError):
        return {}
    moments = [moment for moment in dates.num2date(days, UTC) if first <= moment <= last]
    moments = moments[:: -(-len(moments) // _MOST_DATES) or 1]
    unit, origin = SECONDS_IN[column.parts[0]], seconds_at(column, 0.0)
    places = [((moment - _EPOCH).total_seconds() - origin) / unit for moment in moments]
    labels = [as_date(column, place) for place in places]
    if any(" " in label for label in labels):
        # With the year, or with a day that never changes, dates with times would not fit.
        day_from = len("2024-03-05 ") if first.date() == last.date() else len("2024-")
        labels = [(label if " " in label else f"{label} 00:00")[day_from:] for label in labels]
    return dict(zip(places, labels, strict=True))


def _residual_chart(data: CurveData, fitted: Array) -> Chart:
    """Returns the residuals against the one column, or else against the fitted values."""
    rows = data.sample
    x, x_title = fitted, say("fitted")
    if len(rows.columns) == 1:
        x, x_title = rows.columns[0], data.equation.columns[0]
    residuals = (rows.targets - fitted) * (rows.precisions / rows.mean_precision) ** 0.5
    y_title = say("residual") if rows.weights is None else say("residual, weighted")
    chart = data_chart(say("Residuals"), x, residuals, (x_title, y_title))
    chart.lines.append(Line(np.array(chart.x.limits), np.zeros(2), Style(GREY, "dash")))
    return chart


def _first_cycles(rows: Sample, fitted: Array) -> Sample | None:
    """Returns the first rows of a wave so fast that, drawn whole, it would be a solid block.

    For any other curve it returns None.
    """
    order = rows.columns[0].argsort(kind="stable")
    changes = np.diff(fitted[order])
    moving = np.flatnonzero(np.abs(changes) > 1e-3 * np.abs(changes).max(initial=0))
    turns = moving[1:][np.diff(np.sign(changes[moving])) != 0]
    return rows.picked(order[: turns[_TURNS_SHOWN] + 1]) if len(turns) > _MOST_TURNS else None


def _curve_chart(data: CurveData, rows: Sample, title: str) -> Chart:
    """Returns the curve over its rows, with its confidence band and the interval for new rows."""
    model, equation = data.model, data.equation
    fitted = model.predict(rows.columns.T)
    names = equation.columns[0], equation.left
    chart = data_chart(title, rows.columns[0], rows.targets, names)
    x = _with_extremes(places_along(chart, rows.columns[0], _ALONG), rows.columns[0], fitted)
    y = model.predict(x[:, None])
    chart.legend = True
    if not model.freedom:
        chart.lines.append(Line(x, y, Style(BLUE), say("the fit")))
        return chart
    ends = model.interval(x[:, None], LEVEL, _weights_along(rows, x))
    edges, label = Style(BLUE, "dot"), say("{level:.0%} of new rows", level=LEVEL)
    chart.lines += [Line(x, end, edges, label, width=0.9) for end in ends]
    # The axis makes room for the interval, but at most triples.
    (bottom, top), shown = chart.y.limits, np.nanquantile(ends, [0.02, 0.98])
    shown = shown.clip(2 * bottom - top, 2 * top - bottom)
    chart.y = Axis(chart.y.title, with_margin(np.append(rows.targets, shown)))
    low, high = model.confidence_band(x[:, None], LEVEL)
    label = say("the fit, in its {level:.0%} band", level=LEVEL)
    chart.lines.append(Line(x, y, Style(BLUE), label, band=(low, high)))
    return chart


def _with_extremes(grid: Array, x: Array, fitted: Array) -> Array:
    """Returns the grid, and in each of its gaps the x of the lowest and highest fitted value.

    A narrow peak or a fast wave would otherwise fall between them.
    """
    inside = np.flatnonzero(x >= grid[0])
    gaps = np.searchsorted(grid, x[inside])
    order = np.lexsort((fitted[inside], gaps))
    # Rows are now sorted by gap and then by height, so each gap begins with its lowest. The row
    # before that is the highest of the previous gap, and -1 wraps round to that of the last.
    lowest = np.flatnonzero(np.diff(gaps[order], prepend=-1))
    highest = lowest - 1
    return np.union1d(grid, x[inside[order[np.append(lowest, highest)]]])


def _weights_along(rows: Sample, x: Array) -> Array | None:
    """Returns the weight of a row at each x, or None if the weights do not follow x.

    They follow it if neighbours are much more alike than any two rows are.
    """
    if is_uniform(rows.precisions):
        return None
    places, place_of_row = np.unique(rows.columns[0], return_inverse=True)
    logarithms = np.log(rows.precisions)
    in_order = logarithms[place_of_row.argsort(kind="stable")]
    if np.mean(np.diff(in_order) ** 2) > logarithms.var():
        return None
    variances = np.bincount(place_of_row, 1 / rows.precisions) / np.bincount(place_of_row)
    return np.asarray(1 / np.interp(x, places, variances))
