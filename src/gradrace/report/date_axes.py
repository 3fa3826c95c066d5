"""Labels an axis of days or hours with the dates or times that they stand for."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta
from importlib import import_module
from typing import Any

from gradrace.base.messages import say
from gradrace.report.chart import Axis
from gradrace.tables.columns.encoding import ColumnEncoding
from gradrace.tables.elapsed import SECONDS_IN, as_date, seconds_at

# Dates are long, so an axis has room for only so many.
_MOST_DATES = 4
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def with_dates(axis: Axis, column: ColumnEncoding) -> Axis:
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
