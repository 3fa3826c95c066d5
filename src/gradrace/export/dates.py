"""Reads dates from text inside the graph, and turns them into features.

It reads fewer spellings than a table may have. Any other stops the run with an error.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np

from gradrace.base.messages import say
from gradrace.export.arithmetic import compute
from gradrace.export.graph import Graph, Tensor, text
from gradrace.export.spellings import blank_dates
from gradrace.tables.columns.dates import DAY, HOUR, YEAR
from gradrace.tables.columns.encoding import PERIODS, ColumnEncoding, date_part
from gradrace.tracing.functions import floor, where
from gradrace.tracing.value import Value, apply

_SEPARATORS = "-/."
_YEAR, _TWO_DIGITS = "[1-9][0-9]{3}", "[0-9]{1,2}"
_CLOCK = r"([01]?[0-9]|2[0-4]):[0-5][0-9](:[0-5][0-9](\.[0-9]+)?)?"
_EPOCH = "1970-01-01"
# The days from 1 March of the year 0 to the start of 1970.
_DAYS_BEFORE_EPOCH = 719_468
_MINUTE = 60
_ALL_BUT_FIRST = np.array([[1], [np.iinfo(np.int64).max]], np.int64)


def date_features(graph: Graph, column: ColumnEncoding, missing: Sequence[str]) -> list[Tensor]:
    """Declares a column of dates as an input, and returns its features, each as (rows, 1)."""
    cells = graph.input(column.name, str)
    is_blank = graph.cast(graph.look_up(cells, dict.fromkeys(blank_dates(missing), 1), 0), bool)
    seconds = _seconds(graph, graph.node("Where", is_blank, text(_EPOCH), cells), column)
    return [
        graph.node("Where", is_blank, float(fill), _part(graph, seconds, part))
        for part, fill in zip(column.parts, column.fills, strict=True)
    ]


def _part(graph: Graph, seconds: Tensor, part: str) -> Tensor:
    """Returns the feature that `date_part` computes on arrays."""
    if part == "days":
        return compute(graph, lambda time: time / DAY, seconds)
    if part == "hours":
        return compute(
            graph, lambda time: where(abs(time) < YEAR, time, time % DAY) / HOUR, seconds
        )
    cycle, wave = part.split()
    if cycle == "week":
        return _tabulated(graph, seconds, part, DAY)
    period = PERIODS[cycle]
    values = compute(graph, lambda time: apply(wave, 2 * np.pi * (time % period / period)), seconds)
    if cycle != "day":
        return values
    on_minutes = _tabulated(graph, seconds, part, _MINUTE)
    return compute(
        graph, lambda time, *both: where(time % _MINUTE == 0, *both), seconds, on_minutes, values
    )


def _tabulated(graph: Graph, seconds: Tensor, part: str, step: int) -> Tensor:
    """Returns a wave at the last whole step, with the very bits that `date_part` gives.

    A blend tells a blank by its exact value, so a last bit may matter.
    """
    period = PERIODS[part.split()[0]]
    steps = compute(graph, lambda time: floor(time / step) % (period / step), seconds)
    table = date_part(np.arange(0.0, period, step), part)
    return graph.node("Gather", table, graph.cast(steps, np.int64))


def _seconds(graph: Graph, cells: Tensor, column: ColumnEncoding) -> Tensor:
    """Returns the seconds since 1970. A time without a day lies on the first day."""
    is_undated = graph.node("RegexFullMatch", cells, pattern=_CLOCK)
    dated = graph.node("StringConcat", text(f"{_EPOCH} "), cells)
    cells = graph.node("Where", is_undated, dated, cells)
    is_readable = graph.node("RegexFullMatch", cells, pattern=_pattern(column.form))
    date, clock = _cut(graph, graph.node("Where", is_readable, cells, text(_EPOCH)), "T ")
    days = compute(graph, partial(_days, column.form), *_three_numbers(graph, date, _SEPARATORS))
    seconds = compute(
        graph,
        lambda days, hour, minute, second: days * DAY + (HOUR * hour + 60 * minute + second),
        days,
        *_three_numbers(graph, clock, ":"),
    )
    is_sound = graph.node("And", is_readable, graph.node("Equal", days, days))
    message = say(
        "Column {column!r} needs dates such as 2024-03-05 or 2024-03-05 14:30:00.",
        column=column.name,
    )
    return graph.node("Add", seconds, _zero_or_error(graph, is_sound, message))


def _pattern(order: str | None) -> str:
    """Returns a regular expression for dates. The year may be last if it was so in training."""
    layouts = [(_YEAR, _TWO_DIGITS, _TWO_DIGITS)]
    if order in ("dmy", "mdy"):
        layouts.append((_TWO_DIGITS, _TWO_DIGITS, _YEAR))
    days = "|".join(f"[{mark}]".join(layout) for layout in layouts for mark in _SEPARATORS)
    return f"({days})([T ]{_CLOCK})?"


def _days(order: str | None, first: Value, second: Value, third: Value) -> Value:
    """Returns the days since 1970 from a date's three numbers, or NaN if there is no such day."""
    late_month, late_day = (first, second) if order == "mdy" else (second, first)
    year_is_first = first >= 1000
    year = where(year_is_first, first, third)
    month = where(year_is_first, second, late_month)
    day = where(year_is_first, third, late_day)
    days = _first_of_month(year, month) + day - 1
    exists = (month >= 1) & (month <= 12) & (day >= 1) & (days < _first_of_month(year, month + 1))
    return where(exists, days, np.nan)


def _first_of_month(year: Value, month: Value) -> Value:
    """Returns the days since 1970. Years count from March here, so that a leap day comes last."""
    year, months = where(month < 3, year - 1, year), where(month < 3, month + 9, month - 3)
    leap_days = floor(year / 4) - floor(year / 100) + floor(year / 400)
    # From March on, every five months have 153 days.
    return 365 * year + leap_days + floor((153 * months + 2) / 5) - _DAYS_BEFORE_EPOCH


def _three_numbers(graph: Graph, cells: Tensor, separators: str) -> list[Tensor]:
    """Returns the numbers between the separators, with 0 for those that are left out."""
    first, rest = _cut(graph, cells, separators)
    pieces = first, *_cut(graph, rest, separators)
    return [graph.cast(graph.node("StringConcat", text("0"), piece), float) for piece in pieces]


def _cut(graph: Graph, cells: Tensor, separators: str) -> tuple[Tensor, Tensor]:
    """Returns each text before and after its first separator. A text may have only one kind."""
    before: Tensor = cells
    after: Tensor = text("")
    for separator in separators:
        # A split is as wide as the text with the most pieces, so an added row gives it two.
        padded = graph.node("Concat", text(f"0{separator}0").reshape(1, 1), before, axis=0)
        split, _ = graph.node_with_results(
            2, "StringSplit", padded, delimiter=separator, maxsplit=1
        )
        pieces = graph.node("Slice", split, *_ALL_BUT_FIRST)
        before, more = (graph.node("Gather", pieces, np.int64(at), axis=2) for at in (0, 1))
        after = graph.node("StringConcat", after, more)
    return before, after


def _zero_or_error(graph: Graph, is_sound: Tensor, message: str) -> Tensor:
    """Returns zeros, and stops the run unless every row is sound.

    ONNX has no assertion. But an index out of range is an error, which quotes the node's name.
    """
    places = graph.cast(graph.node("Not", is_sound), np.int64)
    return graph.node("Gather", np.zeros(1), places, name=message)
