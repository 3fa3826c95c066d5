"""Dates and times as the numbers that a formula computes with, and such numbers as dates again.

Dates count days since the earliest one, and times of day count hours since midnight.
"""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from datetime import UTC, datetime

import numpy as np

from gradrace.base.arrays import Array
from gradrace.base.errors import InputError
from gradrace.facts import curves as facts
from gradrace.facts.fact import Fact
from gradrace.tables.columns import durations
from gradrace.tables.columns.dates import DAY, HOUR, are_times_of_day
from gradrace.tables.columns.encoding import ColumnEncoding
from gradrace.tables.columns.kinds import Field

SECONDS_IN = {"days": DAY, "hours": HOUR}
# A number of more days or hours than this has run away, and is no date.
FARTHEST = 500_000
# This matches a date in a formula, which may have a time and may stand in quotes.
_DATE = re.compile(
    r"""(?<![\w.])(?P<quote>["']?)(?P<date>(?:(?P<year>\d{4})(?P<mark>[-/])\d\d?(?P=mark)\d\d?"""
    r"|\d\d?(?P<other>[-/.])\d\d?(?P=other)\d{4})(?:[T ]\d\d?:\d\d(?::\d\d)?)?)(?P=quote)(?![\w.])"
)


def encodings_of(fields: Sequence[Field]) -> list[ColumnEncoding]:
    """Returns how each column of a formula becomes a number. The fields have no blanks.

    All columns of dates share one origin, so that a difference of two is right.
    """
    dates = [field for field in fields if field.kind == "date" and not _has_no_days(field)]
    earliest = min((float(field.values.min()) for field in dates), default=None)

    def encoding_of(field: Field) -> ColumnEncoding:
        encoding = replace(ColumnEncoding.like(field), fills=[0.0])
        if field.kind != "date":
            return encoding
        if _has_no_days(field):
            return replace(encoding, parts=["hours"], origin=_start_of_day(field.values))
        return replace(encoding, parts=["days"], origin=earliest)

    return list(map(encoding_of, fields))


def _has_no_days(field: Field) -> bool:
    return are_times_of_day(field.values.min(), field.values.max())


def _start_of_day(seconds: Array) -> float:
    """Returns 0 for midnight, or the first row's time if the rows run on through midnight."""
    steps = np.diff(seconds)
    if np.count_nonzero(steps < 0) != 1:
        return 0.0
    # Two runs that merely stand in the wrong order have their longest pause at night.
    through_midnight, after_last_row = DAY + steps.min(), seconds[0] - seconds[-1]
    is_unbroken = after_last_row > 0 and through_midnight <= max(after_last_row, steps.max())
    return float(seconds[0]) if is_unbroken else 0.0


def notes_on(encodings: Sequence[ColumnEncoding]) -> list[Fact]:
    """Returns a note on the unit and the origin of each column of dates, times or durations."""
    notes: list[Fact] = []
    for encoding in encodings:
        if encoding.origin is not None:
            kind = facts.CountsDays if encoding.parts == ["days"] else facts.CountsHours
            notes.append(kind(column=encoding.name, origin=as_date(encoding, 0.0)))
        elif encoding.form in durations.FORMS:
            notes.append(facts.CountsSeconds(column=encoding.name))
    return notes


def seconds_at(encoding: ColumnEncoding, elapsed: float) -> float:
    """Returns the seconds since 1970 for one of the column's numbers."""
    return (encoding.origin or 0.0) + elapsed * SECONDS_IN[encoding.parts[0]]


def as_date(encoding: ColumnEncoding, elapsed: float, step: float = 0.001) -> str:
    """Returns one of the column's numbers as a date or a time, to the nearest `step` of seconds."""
    seconds = np.floor(seconds_at(encoding, elapsed) / step + 0.5) * step
    moment = np.datetime64(round(1000 * seconds), "ms")
    day, _, time = str(np.datetime_as_string(moment, unit="auto")).partition("T")
    if encoding.parts == ["hours"]:
        return time or "00:00"
    return f"{day} {time}".strip()


def without_dates(text: str, columns: Collection[str]) -> str:
    """Returns the formula with any number in place of each date, to learn which columns it uses."""
    return _replaced_dates(text, columns, lambda _: "1")


def with_dates_as_days(text: str, columns: Collection[str], encoding: ColumnEncoding) -> str:
    """Returns the formula with each date as the column's number, since 2024-03-05 is no sum."""

    def days(match: re.Match[str]) -> str:
        dates = Field(encoding.name, "date", np.array([_seconds_of(match)]))
        value = float(encoding.elapsed(dates).values[0])
        digits = repr(value).removesuffix(".0")
        return f"({digits})" if value < 0 else digits

    return _replaced_dates(text, columns, days)


def _replaced_dates(
    text: str, columns: Collection[str], replacement: Callable[[re.Match[str]], str]
) -> str:
    """Replaces each date in the formula, unless it is part of a column's name."""

    def replaced(match: re.Match[str]) -> str:
        is_name = any(match["date"] in name and name in text for name in columns)
        return match[0] if is_name else replacement(match)

    return _DATE.sub(replaced, text)


def _seconds_of(match: re.Match[str]) -> float:
    if not match["year"]:
        raise InputError(
            "In a formula, write the date {date} with its year first, as in 2024-03-05.",
            date=match["date"],
        )
    year, month, day, hour, minute, second, *_ = map(int, [*re.findall(r"\d+", match[0]), *"000"])
    try:
        return datetime(year, month, day, hour, minute, second, tzinfo=UTC).timestamp()
    except ValueError:
        raise InputError("The formula has {date}, which is no date.", date=match["date"]) from None
