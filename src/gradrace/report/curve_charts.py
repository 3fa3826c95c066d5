"""A fitted formula over its data, and its residuals."""

import numpy as np

from gradrace.base.arrays import Array, is_uniform
from gradrace.base.wording import counted
from gradrace.curves.least_squares import Sample
from gradrace.fitting.curves import CurveData
from gradrace.report.chart import BLUE, GREY, Axis, Chart, Line, Style
from gradrace.report.curve_text import LEVEL
from gradrace.report.model_charts import predicted_against_actual
from gradrace.report.over_data import data_chart, places_along, with_margin

_ALONG = 1500


@np.errstate(all="ignore")
def fit_charts(data: CurveData) -> list[Chart]:
    model, rows, equation = data.model, data.sample, data.equation
    fitted = model.predict(rows.columns.T)
    across = (
        (rows.columns[0], equation.columns[0]) if len(rows.columns) == 1 else (fitted, "fitted")
    )
    errors = (rows.targets - fitted) * (rows.precisions / rows.mean_precision) ** 0.5
    name = "residual" + ", weighted" * (rows.weights is not None)
    residuals = data_chart("Residuals", across[0], errors, (across[1], name))
    residuals.lines.append(Line(np.array(residuals.x.limits), np.zeros(2), Style(GREY, "dash")))
    if len(rows.columns) > 1:
        scope = counted(len(rows), "rows")
        return [predicted_against_actual(rows.targets, fitted, equation.left, scope), residuals]
    return [_curve_chart(data, fitted), residuals]


def _curve_chart(data: CurveData, fitted: Array) -> Chart:
    model, rows, equation = data.model, data.sample, data.equation
    names = equation.columns[0], equation.left
    chart = data_chart("The fitted curve", rows.columns[0], rows.targets, names)
    x = _with_extremes(places_along(chart, rows.columns[0], _ALONG), rows.columns[0], fitted)
    y, chart.legend = model.predict(x[:, None]), True
    if not model.freedom:
        chart.lines.append(Line(x, y, Style(BLUE), "the fit"))
        return chart
    ends = model.interval(x[:, None], LEVEL, _weights_along(rows, x))
    edges, label = Style(BLUE, "dot"), f"{LEVEL:.0%} of new rows"
    chart.lines += [Line(x, end, edges, label, width=0.9) for end in ends]
    # The axis makes room for the interval, but at most triples.
    (bottom, top), shown = chart.y.limits, np.nanquantile(ends, [0.02, 0.98])
    shown = shown.clip(2 * bottom - top, 2 * top - bottom)
    chart.y = Axis(chart.y.title, with_margin(np.append(rows.targets, shown)))
    low, high = model.confidence_band(x[:, None], LEVEL)
    label = f"the fit, in its {LEVEL:.0%} band"
    chart.lines.append(Line(x, y, Style(BLUE), label, band=(low, high)))
    return chart


def _with_extremes(grid: Array, x: Array, fitted: Array) -> Array:
    """Adds the rows where the curve is lowest and highest between two places of the grid.

    A narrow peak or a fast wave would otherwise fall between them.
    """
    inside = np.flatnonzero(x >= grid[0])
    gaps = np.searchsorted(grid, x[inside])
    order = np.lexsort((fitted[inside], gaps))
    firsts = np.flatnonzero(np.diff(gaps[order], prepend=-1))
    return np.union1d(grid, x[inside[order[np.append(firsts, firsts - 1)]]])


def _weights_along(rows: Sample, x: Array) -> Array | None:
    """Returns the weight of a row at each x, or None if the weights do not follow x.

    They follow it if neighbours are much more alike than any two rows are.
    """
    if is_uniform(rows.precisions):
        return None
    places, own = np.unique(rows.columns[0], return_inverse=True)
    logarithms = np.log(rows.precisions)
    in_order = logarithms[own.argsort(kind="stable")]
    if np.mean(np.diff(in_order) ** 2) > logarithms.var():
        return None
    variances = np.bincount(own, 1 / rows.precisions) / np.bincount(own)
    return np.asarray(1 / np.interp(x, places, variances))
