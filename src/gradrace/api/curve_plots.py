"""Draws a fitted formula on Matplotlib's axes, for `Model.plot`."""

from __future__ import annotations

import os
from dataclasses import fields, replace
from typing import Any

import numpy as np

from gradrace.api.batches import READING, BatchReader, formula_features
from gradrace.base.errors import InputError, suggest
from gradrace.curves.least_squares import Sample
from gradrace.fitting.examples import array_examples
from gradrace.models.curve import FittedCurve
from gradrace.options import Options
from gradrace.report.chart import Axis, Chart
from gradrace.report.curve_charts import FigureOptions, fit_charts
from gradrace.report.output import plot
from gradrace.tables.columns.encoding import ColumnEncoding
from gradrace.tables.surprises import Surprises

_SHAPING = ["title", *(each.name for each in fields(FigureOptions))]
# In inches, and the heights of the curve's axes and the residuals'.
_SIZE, _HEIGHTS = (6.4, 5.6), (3, 1)


def plot_curve(
    model: object,
    reader: BatchReader,
    rows: Sample | None,
    data: Any,
    ax: Any,
    keywords: dict[str, Any],
) -> Any:
    """Does what `Model.plot` describes. `rows` are those of training, if they are at hand."""
    if not isinstance(model, FittedCurve):
        raise InputError(
            '`plot` draws a fitted formula. For this model, fit with report="fit.png".'
        )
    for key in keywords.keys() - {*_SHAPING, *READING}:
        hint = suggest(key, [*_SHAPING, *READING])
        raise InputError("unknown option {key!r}. {hint}", key=key, hint=hint)
    options = Options.of("fit", keywords)
    if data is not None:
        rows = _read_rows(model, reader, data, {k: keywords[k] for k in keywords.keys() & READING})
    main, *residuals = fit_charts(model, reader.schema, rows, FigureOptions.of(options))
    axes = _new_axes(bool(residuals)) if ax is None else list(np.ravel(np.array(ax, object)))
    if not (len(axes) in (1, 2) and all(hasattr(each, "get_xlim") for each in axes)):
        raise InputError("ax takes Matplotlib's axes, or a pair for the curve and the residuals.")
    title = axes[0].get_title() if options.title is None else options.title
    if axes[0].has_data():
        main = _beside_others(main, axes[0], options)
    if residuals and axes[1:]:
        plot(replace(residuals[0], title=""), axes[1])
        if ax is None and residuals[0].x == main.x:
            axes[0].sharex(axes[1])
            axes[0].tick_params(labelbottom=False)
            main.x = replace(main.x, title="")
    return plot(replace(main, title=title), axes[0])


def _new_axes(has_residuals: bool) -> list[Any]:
    from matplotlib import pyplot

    heights = _HEIGHTS if has_residuals else _HEIGHTS[:1]
    figure = pyplot.figure(figsize=_SIZE, layout="constrained")
    return list(figure.subplots(len(heights), height_ratios=heights, squeeze=False).ravel())


def _beside_others(chart: Chart, ax: Any, options: Options) -> Chart:
    """Returns the chart with limits that also hold what the axes show already."""

    def widened(axis: Axis, shown: tuple[float, float]) -> Axis:
        ends = [end for end in (*axis.limits, *shown) if end > 0 or not axis.log]
        return replace(axis, limits=(min(ends), max(ends)))

    x = chart.x if options.xlim else widened(chart.x, ax.get_xlim())
    return replace(chart, x=x, y=chart.y if options.ylim else widened(chart.y, ax.get_ylim()))


def _read_rows(
    model: FittedCurve, reader: BatchReader, data: Any, keywords: dict[str, Any]
) -> Sample:
    """Returns the complete rows of a table or of (X, y), with any weights."""
    schema, column = reader.schema, None
    if hasattr(data, "columns") or isinstance(data, str | os.PathLike):
        target = ColumnEncoding(schema.target, "number", fills=[0.0])
        whole = replace(schema, columns=[*schema.columns, target])
        (read,) = whole.read(data, Options.of("predict", keywords), [], weighted=True)
        table, column = formula_features(whole, read, Surprises()), read.weights
        features, targets = table[:, :-1], table[:, -1]
    elif isinstance(data, tuple | list) and len(data) == 2:
        (batch,) = reader.read(data[0], keywords)
        features, targets = batch.features, array_examples(*data).targets
    else:
        raise InputError("`plot` takes a file, a data frame or a pair (X, y) as its data.")
    left = model.equation.left_values(targets)
    weights = model.own_weights(features, column, targets)
    usable = np.isfinite(left + model.predict(features)) & (
        True if weights is None else weights > 0
    )
    if not usable.any():
        raise InputError("No row of the data has all the values that the figure needs.")
    return Sample(features.T, left, weights).picked(usable)
