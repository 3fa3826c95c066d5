"""Draws the rows of a table as dots: which rows, how large, and on what axes."""

import numpy as np

from gradrace.base.arrays import Array
from gradrace.base.messages import say
from gradrace.report.chart import GREY, Axis, Chart, Points, Style
from gradrace.report.picture_options import Limits
from gradrace.report.window import window

# Of a larger table, a chart shows a sample that includes so many of the highest and lowest rows.
MOST_ROWS, _EXTREMES = 1000, 20


def data_chart(title: str, x: Array, y: Array, names: tuple[str, str]) -> Chart:
    """Returns a scatter plot of the rows, or of a sample of them. `names` are the axes' titles."""
    picked = rows_to_draw(y)
    title = sampled_title(title, len(picked), len(x))
    across, x = data_axis(names[0], x)
    dots = Points(x[picked], y[picked], Style(GREY), size=dot_size(len(x)))
    return Chart(title, across, Axis(names[1], with_margin(y)), points=[dots])


def sampled_title(title: str, drawn: int, rows: int) -> str:
    """Returns the title, with a remark if only some of the rows are drawn."""
    if drawn == rows or not title:
        return title
    return say("{title} ({drawn:,} of {rows:,} rows)", title=title, drawn=drawn, rows=rows)


def dot_size(rows: int) -> float:
    """Returns the size of a row's dot, which is smaller among many."""
    return 6 if rows < 100 else 3.5


def rows_to_draw(y: Array) -> Array:
    """Returns the places of all rows or, of a large table, those of a sample."""
    if len(y) <= MOST_ROWS:
        return np.arange(len(y))
    is_picked = np.random.default_rng(0).permutation(len(y)) < MOST_ROWS - 2 * _EXTREMES
    # The highest and lowest rows are what a fit may have missed.
    order = np.argpartition(y, [_EXTREMES, -_EXTREMES])
    is_picked[order[:_EXTREMES]] = is_picked[order[-_EXTREMES:]] = True
    return np.flatnonzero(is_picked)


def data_axis(name: str, x: Array, is_log: bool | None = None) -> tuple[Axis, Array]:
    """Returns an axis for a column, and where to draw each value on it.

    Unless `is_log` decides, the axis is logarithmic if the values span decades, and most would
    crowd at its low end.
    """
    positive = x[x > 0]
    low, high = float(positive.min(initial=np.inf)), float(x.max())
    if is_log is None:
        is_log = bool(x.min() >= 0 and 100 * low < high and np.median(positive) < high / 12)
    if not (is_log and len(positive)):
        return Axis(name, with_margin(x)), x
    if (x == 0).any():
        low /= 10
        name = say("{name} (0 is drawn at {zero:2 digits})", name=name, zero=low)
    return Axis(name, (low / 1.3, high * 1.3), log=True), np.maximum(x, low)


def with_margin(values: Array) -> Limits:
    """Returns limits that hold the values, with a narrow margin."""
    low, high = window(values[None], [], square=False, stretch=0)[0]
    return low + 0.06 * (high - low), high - 0.06 * (high - low)
