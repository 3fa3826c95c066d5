"""Gives those parameters of a fitted formula as dates that are places on an axis of dates."""

import numpy as np

from gradrace.base.arrays import Array
from gradrace.fitting.curves import CurveData
from gradrace.notation.groups import ungrouped
from gradrace.tables.columns.dates import DAY
from gradrace.tables.elapsed import FARTHEST, as_date
from gradrace.tracing.program import in_order


def time_scales(data: CurveData) -> dict[str, dict[str, str]]:
    """Returns the unit and the origin of each column of dates or times of day."""
    return {
        column.name: {"unit": column.parts[0], "origin": as_date(column, 0.0)}
        for column in data.rows.schema.columns
        if column.origin is not None
    }


def parameters_as_dates(data: CurveData, point: Array) -> dict[str, str]:
    """Returns the date of each parameter that is compared with a date, as t0 is in date - t0.

    It is rounded to a day if the column holds whole days, and otherwise to a second.
    """
    dates, (base, families) = {}, ungrouped(data.equation)
    for node in in_order(base.model.replayed().values()):
        names = sorted(arg.name for arg in node.args)
        is_comparison = node.op in ("subtract", "maximum", "minimum")
        if not (is_comparison and [name[:1] for name in names] == ["p", "x"]):
            continue
        family, column = (int(name[1:]) for name in names)
        encoding = data.rows.schema.columns[column]
        if encoding.origin is None:
            continue
        begins_at_midnight = encoding.parts == ["days"] and not encoding.origin % DAY
        are_whole_days = begins_at_midnight and not np.any(data.sample.columns[column] % 1)
        for place in np.flatnonzero((families == family) & (np.abs(point) < FARTHEST)):
            name = data.equation.parameters[place]
            dates[name] = as_date(encoding, point[place], DAY if are_whole_days else 1)
    return dates
