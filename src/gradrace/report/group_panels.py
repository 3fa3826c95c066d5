"""Draws many groups side by side, as on a plate, since their curves would hide each other."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from gradrace.base.arrays import Array
from gradrace.base.messages import say
from gradrace.curves.least_squares import Sample
from gradrace.models.curve import FittedCurve
from gradrace.notation.groups import GroupedEquation, of_level
from gradrace.report.chart import BLUE, GREY, VERMILION, Axis, Chart, Line, Points, Style

# Up to so many curves can be told apart in one pair of axes.
_MOST_OVERLAID = 24
# A plate has 3 columns for 2 rows. Each curve fills this share of its panel.
_WIDE, _FILLED = 1.5, 0.84
_POINTS_OF_A_CURVE, _MOST_DOTS, _MOST_TICKS = 40, 20_000, 16


@np.errstate(all="ignore")
def in_panels(chart: Chart, model: FittedCurve, rows: Sample, summary: Mapping[str, Any]) -> Chart:
    """Returns a panel for each group, with the axes of `chart`, or that chart if they are few."""
    equation = model.equation
    if not isinstance(equation, GroupedEquation) or len(equation.columns) != 2:
        return chart
    (levels,), (x, codes) = equation.levels, rows.columns
    if len(levels) <= _MOST_OVERLAID or not chart.lines:
        return chart
    across = math.ceil((_WIDE * len(levels)) ** 0.5)
    down = math.ceil(len(levels) / across)

    def placed(x: Array, y: Array, codes: Array) -> tuple[Array, Array]:
        return codes % across + 1 + _offset(chart.x, x), _offset(chart.y, y) - codes // across

    spaced = np.geomspace if chart.x.log else np.linspace
    # A NaN parts each curve from the next.
    along = np.append(spaced(*chart.x.limits, _POINTS_OF_A_CURVE), np.nan)
    is_sound, lines = _sound_levels(equation, summary), []
    kinds = (is_sound, BLUE, say("the fit")), (~is_sound, VERMILION, say("no checked minimum"))
    for is_shown, colour, label in kinds:
        if len(shown := np.flatnonzero(is_shown)):
            features = np.column_stack([np.tile(along, len(shown)), shown.repeat(len(along))])
            curves = placed(features[:, 0], model.predict(features), features[:, 1])
            lines.append(Line(*curves, Style(colour), label, width=0.9))
    picked = np.random.default_rng(0).permutation(len(rows))[:_MOST_DOTS]
    x = np.where(x == 0, chart.x.limits[0], x) if chart.x.log else x
    places = placed(x[picked], rows.targets[picked], codes[picked])
    dots = Points(*places, Style(GREY), size=min(24 / across, 3))
    x_title = say("{y} against {x}", y=chart.y.title, x=chart.x.title)
    columns = {at: str(at) for at in range(1, across + 1, math.ceil(2 * across / _MOST_TICKS))}
    firsts = {-at: levels[at * across] for at in range(0, down, math.ceil(down / _MOST_TICKS))}
    return Chart(
        say("Each level of {column}, on the same axes", column=equation.columns[-1]),
        Axis(x_title, (0.5, across + 0.5), ticks={float(at): one for at, one in columns.items()}),
        Axis(
            say("the row's first level"),
            (0.5 - down, 0.5),
            ticks={float(at): one for at, one in firsts.items()},
        ),
        lines,
        [dots],
        legend=True,
    )


def _offset(axis: Axis, values: Array) -> Array:
    """Returns how far values lie from their panel's middle, or NaN outside the axis's limits."""
    scale = np.log if axis.log else np.asarray
    low, high = scale(axis.limits)
    shares = ((scale(values) - low) / (high - low)).round(9)
    return np.where((shares >= 0) & (shares <= 1), _FILLED * (shares - 0.5), np.nan)


def _sound_levels(equation: GroupedEquation, summary: Mapping[str, Any]) -> Array:
    """Flags the levels at a checked minimum or, in a shared fit, those that do not run away."""
    if "groups" in summary:
        return np.array([group["verdict"] == "minimum" for group in summary["groups"].values()])
    runaway, (levels,) = set(summary["runaway"]), equation.levels
    names = equation.base.subscripts
    return np.array([runaway.isdisjoint(of_level(name, one) for name in names) for one in levels])
