"""Charts of a fitted formula over its data, and of its residuals."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace
from functools import cached_property

import numpy as np

from gradrace.base.arrays import Array, is_uniform
from gradrace.base.errors import InputError
from gradrace.base.messages import say
from gradrace.base.wording import number
from gradrace.curves.least_squares import Sample
from gradrace.curves.terms import separate_terms
from gradrace.models.curve import FittedCurve
from gradrace.options import Options
from gradrace.report.chart import BLUE, COLOURS, GREY, Axis, Chart, Line, Points, Style
from gradrace.report.curve_series import Layout, Series
from gradrace.report.curve_text import LEVEL
from gradrace.report.date_axes import with_dates
from gradrace.report.model_charts import predicted_against_actual
from gradrace.report.picture_options import Limits
from gradrace.report.scatter import data_axis, dot_size, rows_to_draw, sampled_title, with_margin
from gradrace.tables.schema import Schema

# A curve is drawn through so many points, and each of many curves through at least the second.
_ALONG, _FEWEST_ALONG = 1500, 60
# A curve with more peaks and troughs than this is too dense to draw whole.
_MOST_TURNS = 300
# Only this many of them are then drawn.
_TURNS_SHOWN = 20
# More bands than this hide each other, and more names than the second fill a legend.
_MOST_BANDS, _MOST_NAMED = 6, 16
_MOST_TICKS = 6


@dataclass(frozen=True)
class FigureOptions:
    """What a user asks of a formula's figure."""

    xlim: Limits | None = None
    ylim: Limits | None = None
    xlabel: str | None = None
    ylabel: str | None = None
    xscale: str | None = None
    yscale: str | None = None
    residuals: bool = True
    terms: bool = True

    @classmethod
    def of(cls, options: Options) -> FigureOptions:
        """Returns those of a call's options that shape the figure."""
        return cls(*(getattr(options, each.name) for each in fields(cls)))


@np.errstate(all="ignore")
def fit_charts(
    model: FittedCurve, schema: Schema, rows: Sample | None, options: FigureOptions
) -> list[Chart]:
    """Returns a chart of the fit and, if there are rows and it is wanted, one of the residuals."""
    drawing = _Drawing(model, Layout.of(model, schema, rows), rows, options)
    if rows is None:
        return [drawing.curve_chart("")]
    if not drawing.layout.series:
        main = drawing.agreement_chart(rows)
    elif not drawing.is_single or options.xlim or not (start := _first_cycles(rows, model)):
        main = drawing.curve_chart(say("The fitted curve") if options.residuals else "")
    else:
        shortened = _Drawing(model, Layout.of(model, schema, start), start, options)
        main = shortened.curve_chart(say("The first cycles of the fitted curve"))
    return [main, drawing.residual_chart(rows)] if options.residuals else [main]


@dataclass(frozen=True)
class _Drawing:
    """A fitted formula with any rows, and how they are to be shown."""

    model: FittedCurve
    layout: Layout
    rows: Sample | None
    options: FigureOptions

    @property
    def is_single(self) -> bool:
        return len(self.model.equation.columns) == len(self.layout.series) == 1

    def curve_chart(self, title: str) -> Chart:
        """Returns each curve over its rows. A lone curve also gets its terms and its intervals."""
        rows, series = self.rows, self.layout.series
        lines = [self._line(each) for each in series]
        heights = [line.y for line in lines] if rows is None else [rows.targets]
        if rows is not None and (errors := self._errors(rows)) is not None:
            heights += [rows.targets - errors, rows.targets + errors]
        if self.is_single and self.options.terms and (terms := self._terms(lines[0].x)):
            lines[:0] = terms
            heights += [line.y for line in terms]
        elif self.is_single and self.model.freedom and (edges := self._edges(lines[0].x)):
            lines[:0] = edges
            # The axis makes room for the interval, but at most triples.
            bottom, top = with_margin(_finite(heights))
            shown = np.nanquantile([line.y for line in edges], [0.02, 0.98])
            heights.append(shown.clip(2 * bottom - top, 2 * top - bottom))
        y_axis = self._y_axis(self.model.equation.left, _finite(heights))
        chart = Chart(title, self._x_axis, y_axis, lines, legend=True)
        return chart if rows is None else self._with_rows(chart, rows.targets, self._errors(rows))

    def agreement_chart(self, rows: Sample) -> Chart:
        """Returns predicted against actual, for a formula with too many columns for a curve."""
        title = say("Predicted against actual, on {rows:# rows}", rows=len(rows))
        fitted, options = self.model.predict(rows.columns.T), self.options
        chart = predicted_against_actual(rows.targets, fitted, self.model.equation.left, title)
        x = _as_asked(chart.x, rows.targets, options.xlabel, options.xlim, options.xscale)
        y = _as_asked(chart.y, fitted, options.ylabel, options.ylim, options.yscale)
        return replace(chart, x=x, y=y)

    def residual_chart(self, rows: Sample) -> Chart:
        """Returns the residuals along the curves, or else against the fitted values."""
        fitted = self.model.predict(rows.columns.T)
        residuals = (rows.targets - fitted) * rows.precisions**0.5
        if self._errors(rows) is not None:
            name = say("residual, in units of σ")
        else:
            name = say("residual") if rows.weights is None else say("residual, weighted")
            residuals /= rows.mean_precision**0.5
        y_axis = Axis(name, with_margin(_finite([residuals, np.zeros(1)])))
        if self.layout.series:
            chart = self._with_rows(Chart(say("Residuals"), self._x_axis, y_axis), residuals)
        else:
            picked, (x_axis, x) = rows_to_draw(residuals), data_axis(say("fitted"), fitted)
            dots = Points(x[picked], residuals[picked], Style(GREY), size=dot_size(len(x)))
            chart = Chart(say("Residuals"), x_axis, y_axis, points=[dots])
        chart.lines.append(Line(np.array(chart.x.limits), np.zeros(2), Style(GREY, "dash")))
        return chart

    @cached_property
    def _x_axis(self) -> Axis:
        options, column, x = self.options, self.layout.column, self.layout.values
        is_log = None if options.xscale is None else options.xscale == "log"
        if options.xlim and options.xlim[0] <= 0 and is_log is None:
            is_log = False
        axis, drawn = data_axis(column.name, x, is_log)
        axis = _as_asked(axis, x, options.xlabel, options.xlim, options.xscale)
        if options.xlabel is not None and axis.log and (x == 0).any():
            # The usual label says where 0 is drawn, so without it a tick must.
            axis = _with_zero_tick(axis, float(drawn.min()))
        return with_dates(axis, column)

    def _y_axis(self, title: str, heights: Array) -> Axis:
        options, axis = self.options, Axis(title, with_margin(heights))
        if options.yscale == "log" and self.rows is not None and self.rows.targets.max() > 0:
            # An error bar or an interval may reach almost to 0, which would take up decades.
            heights = heights[heights >= self.rows.targets[self.rows.targets > 0].min() / 2]
        return _as_asked(axis, heights, options.ylabel, options.ylim, options.yscale)

    def _errors(self, rows: Sample) -> Array | None:
        """Returns the rows' known standard deviations, if they have any."""
        is_known = self.model.knows_noise and rows.weights is not None
        return rows.precisions**-0.5 if is_known else None

    def _with_rows(self, chart: Chart, y: Array, errors: Array | None = None) -> Chart:
        """Returns the chart with a dot for each row, or for a sample of the rows."""
        x, picked = self.layout.values, rows_to_draw(y)
        if self._x_axis.log:
            x = np.where(x == 0, data_axis("", x, True)[1], x)
        chart.title = sampled_title(chart.title, len(picked), len(x))
        for each in self.layout.series:
            own, style = np.intersect1d(picked, each.rows), each.style
            style = Style(GREY) if self.is_single else style
            bars = None if errors is None else errors[own]
            chart.points.append(Points(x[own], y[own], style, size=dot_size(len(x)), errors=bars))
        return chart

    def _line(self, series: Series) -> Line:
        count = len(self.layout.series)
        x = self._places(series, max(_ALONG // count, _FEWEST_ALONG))
        features = self.layout.features(series, x)
        line = Line(x, self.model.predict(features), series.style, series.label)
        if self.is_single:
            banded = "the fit, in its {level:.0%} band" if self.model.freedom else "the fit"
            line = replace(line, style=Style(BLUE), label=say(banded, level=LEVEL))
        if count > _MOST_NAMED:
            return replace(line, label="", width=0.7)
        if count > _MOST_BANDS or not self.model.freedom:
            return line
        low, high = self.model.confidence_band(features, LEVEL)
        return replace(line, band=(low, high))

    def _places(self, series: Series, count: int) -> Array:
        """Returns values that look evenly spaced, over the curve's rows or the limits asked for."""
        axis, values = self._x_axis, self.layout.values
        drawn = data_axis("", values, axis.log)[1]
        own = drawn if self.rows is None else drawn[series.rows]
        low, high = self.options.xlim or (own.min(), own.max())
        grid = np.geomspace(low, high, count) if axis.log else np.linspace(low, high, count)
        if self.rows is None:
            return grid
        fitted = self.model.predict(self.rows.columns.T[series.rows])
        return _with_extremes(grid, values[series.rows], fitted)

    def _edges(self, x: Array) -> list[Line]:
        """Returns the ends of the interval for new rows, unless error bars show their scatter."""
        if self.rows is None or self._errors(self.rows) is not None:
            return []
        weights = self.model.own_weights(x[:, None])
        weights = _weights_along(self.rows, x) if weights is None else weights
        style, label = Style(BLUE, "dot"), say("{level:.0%} of new rows", level=LEVEL)
        ends = self.model.interval(x[:, None], LEVEL, weights)
        return [Line(x, end, style, label, width=0.9) for end in ends]

    def _terms(self, x: Array) -> list[Line]:
        """Returns the baseline of a sum, and each of its other terms on top of that."""
        model, colours = self.model, [colour for colour in COLOURS if colour != BLUE]
        baseline, terms = separate_terms(model.curve, model.values, x[None])
        if len(terms) < 2:
            return []
        lines = [Line(x, baseline, Style(GREY, "dot"), say("baseline"), width=1.1)]
        for at, (places, values) in enumerate(terms):
            names = [model.equation.parameters[place] for place in places]
            label, style = say("term of {names:list}", names=names), colours[at % len(colours)]
            lines.append(Line(x, baseline + values, Style(style, "dash"), label, width=1.1))
        return lines if baseline.any() else lines[1:]


def _finite(arrays: list[Array]) -> Array:
    values = np.concatenate(arrays)
    return values[np.isfinite(values)] if np.isfinite(values).any() else np.zeros(1)


def _with_zero_tick(axis: Axis, zero: float) -> Axis:
    """Returns a logarithmic axis with a tick for 0 at this place, and powers of ten after it."""
    low, high = np.log10([max(3 * zero, axis.limits[0]), axis.limits[1]])
    powers = np.arange(np.ceil(low), np.floor(high) + 1)
    powers = powers[:: -(-len(powers) // _MOST_TICKS) or 1]
    return replace(axis, ticks={zero: "0"} | {10.0**one: number(10.0**one) for one in powers})


def _as_asked(
    axis: Axis, values: Array, label: str | None, limits: Limits | None, scale: str | None
) -> Axis:
    """Returns the axis of these values with the label, the limits and the scale that were given."""
    if scale == "log" and not axis.log:
        if not len(positive := values[values > 0]):
            raise InputError(
                "A log scale needs values above 0, and {name} has none.", name=axis.title
            )
        axis = replace(axis, log=True, limits=(positive.min() / 1.3, positive.max() * 1.3))
    if axis.log and limits and limits[0] <= 0:
        raise InputError("The limits of a log scale must lie above 0.")
    return replace(axis, title=axis.title if label is None else label, limits=limits or axis.limits)


def _first_cycles(rows: Sample, model: FittedCurve) -> Sample | None:
    """Returns the first rows of a wave so fast that, drawn whole, it would be a solid block.

    For any other curve it returns None.
    """
    order = rows.columns[0].argsort(kind="stable")
    changes = np.diff(model.predict(rows.columns.T)[order])
    moving = np.flatnonzero(np.abs(changes) > 1e-3 * np.abs(changes).max(initial=0))
    turns = moving[1:][np.diff(np.sign(changes[moving])) != 0]
    return rows.picked(order[: turns[_TURNS_SHOWN] + 1]) if len(turns) > _MOST_TURNS else None


def _with_extremes(grid: Array, x: Array, fitted: Array) -> Array:
    """Returns the grid, and in each of its gaps the x of the lowest and highest fitted value.

    A narrow peak or a fast wave would otherwise fall between them.
    """
    inside = np.flatnonzero((x >= grid[0]) & (x <= grid[-1]))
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
