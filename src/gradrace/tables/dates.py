"""Dates and times of day in their usual spellings, as seconds since 1970."""

import calendar
import re
from datetime import date
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from gradrace.results.errors import InputError
from gradrace.tables.raw import RawColumn
from gradrace.tables.wording import quoted

DAY = 86_400
_MONTH_NAMES = (
    "january february march april may june july august september october november december"
)
_MONTHS = {
    name[:length]: number
    for number, name in enumerate(_MONTH_NAMES.split(), 1)
    for length in (3, 4, None)
}
# A time zone is passed over, so that the hour is the local one.
_CLOCK = (
    r"(?i)(?:^|[ t,]+)(?P<hour>\d{1,2}):(?P<minute>\d\d)(?::(?P<second>\d\d(?:\.\d+)?))?"
    r" ?(?P<half>[ap]m)? ?(?:z|utc|gmt|[+-]\d\d:?(?:\d\d)?)?$"
)
_DOTTED_CLOCK = r"^(\d{1,2})\.(\d\d)\.(00)$"
_WEEKDAY = re.compile(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? ")
_DATE = re.compile(
    r"(\d+|[a-z]+)(?:st|nd|rd|th)?[-/., 年]+(\d+|[a-z]+)(?:st|nd|rd|th)?"
    r"(?:[-/., 月]+(\d+)日?\.?|月)?"
)
_SAMPLE = 200
_SERIAL_OF_1970 = 25_569
_LONGEST_SHORT_YEARS = 85 * 365


class Dates(NamedTuple):
    # For each of the column's words, NaN where it is no date.
    seconds: NDArray[np.float64]
    # How dates such as 01/02/2024 were read, if there were any.
    order: str | None


def mostly_dates(column: RawColumn) -> bool:
    days, clocks = _split(column.words.gather_every(len(column.words) // _SAMPLE + 1))
    readable = sum(
        bool(_readings(day)) if day else clock >= 0 for day, clock in zip(days, clocks, strict=True)
    )
    return readable > len(days) / 2


def read_dates(column: RawColumn, asked: str | None, likely: str | None = None) -> Dates:
    days, clocks = _split(column.words)
    readings = {day: _readings(day) for day in days.unique(maintain_order=True).to_list()}
    order = _order(column, days, readings, asked, likely)
    numbers = {day: own.get("", own.get(order or "", np.nan)) for day, own in readings.items()}
    whole = days.replace_strict(numbers | {"": 0.0}, return_dtype=pl.Float64).to_numpy()
    short_years = days.str.contains(r"^\D*\d{1,2}\D+(\d{1,2}\D+)?\d\d$").all()
    if short_years and np.fmax.reduce(whole) - np.fmin.reduce(whole) > _LONGEST_SHORT_YEARS:
        raise InputError(
            f"Column {quoted(column.name)} has two-digit years on both sides of 69, so their "
            "centuries are in doubt. Write the years in full."
        )
    timed = np.where(clocks < 0, np.where((days == "").to_numpy(), np.nan, 0.0), clocks)
    return Dates(whole * DAY + timed, order)


def compact_dates(numbers: NDArray[np.float64]) -> NDArray[np.float64]:
    """Numbers such as 20240305 as dates, with NaN for any other."""
    sound = np.where((numbers > 1900e4) & (numbers < 2100e4) & (numbers % 1 == 0), numbers, 0)
    days = pl.Series(sound).cast(pl.Int64).cast(pl.String).str.to_date("%Y%m%d", strict=False)
    return np.asarray(days.cast(pl.Float64).to_numpy() * DAY)


def serial_dates(numbers: NDArray[np.float64]) -> NDArray[np.float64]:
    """A spreadsheet's count of days, from 1954 to 2119, as dates. NaN for any other number."""
    likely = (numbers >= 20_000) & (numbers < 80_000)
    return np.where(likely, np.round((numbers - _SERIAL_OF_1970) * DAY), np.nan)


def _split(words: pl.Series) -> tuple[pl.Series, NDArray[np.float64]]:
    """The part that names the day, and the time of day: -1 where none is given, NaN if wrong."""
    words = words.str.normalize("NFKC").str.replace(_DOTTED_CLOCK, "$1:$2:$3")
    parts = words.str.extract_groups(_CLOCK).struct
    hour, minute, second = (
        parts.field(name).cast(pl.Float64, strict=False).to_numpy()
        for name in ("hour", "minute", "second")
    )
    half = parts.field("half").str.to_lowercase().fill_null("").to_numpy()
    hour = np.where(half == "", hour, hour % 12 + 12 * (half == "pm"))
    clocks = np.where((hour <= 24) & (minute < 60), 3600 * hour + 60 * minute, np.nan)
    clocks = np.where(np.isnan(hour), -1.0, clocks + np.nan_to_num(second))
    return words.str.replace(_CLOCK, "").str.to_lowercase(), clocks


def _readings(text: str) -> dict[str, float]:
    """The day under each order in which it can be read; the key is "" where none is needed."""
    if len(text) > 40 or not (match := _DATE.fullmatch(_WEEKDAY.sub("", text))):
        return {}
    a, b, c = match.groups()
    if c is None:
        # A month alone: 2024-03, March 2024, 03/2024.
        if "." in text and a.isdigit() and b.isdigit():
            return {}
        orders = {"": (a, b, "1") if len(a) == 4 and a.isdigit() else (b, a, "1")}
        if len(orders[""][0]) != 4:
            return {}
    elif a.isdigit() and len(a) == 4:
        orders = {"": (a, b, c)}
    elif not (a.isdigit() and b.isdigit()):
        orders = {"": (c, b, a) if a.isdigit() else (c, a, b)}
    else:
        orders = {"dmy": (c, b, a), "mdy": (c, a, b), "ymd": (a, b, c)}
    days = {order: _day(*parts) for order, parts in orders.items()}
    return {order: day for order, day in days.items() if day is not None}


def _day(year: str, month: str, day: str) -> float | None:
    if not (year.isdigit() and len(year) in (2, 4) and day.isdigit() and len(day) <= 2):
        return None
    number = int(year) + (0 if len(year) == 4 else 1900 if int(year) >= 69 else 2000)
    try:
        when = date(number, _MONTHS.get(month) or int(month), int(day))
    except (ValueError, OverflowError):
        return None
    return calendar.timegm(when.timetuple()) / DAY


def _order(
    column: RawColumn,
    days: pl.Series,
    readings: dict[str, dict[str, float]],
    asked: str | None,
    likely: str | None,
) -> str | None:
    doubtful = {day: own for day, own in readings.items() if own and "" not in own}
    if asked or not doubtful:
        return asked or likely
    fits = {
        order: sum(order in own for own in doubtful.values()) for order in ("dmy", "mdy", "ymd")
    }
    best = [order for order, count in fits.items() if count == max(fits.values())]
    if likely in best:
        return likely
    if likely:
        # Against the order in training, dates that read either way are in doubt again.
        best.append(likely)
    # Dots go with the day first. A two-digit year comes first only where nothing else fits.
    if not likely and "dmy" in best and all("." in day for day in doubtful):
        return "dmy"
    best = [order for order in best if order != "ymd"] or best
    for day, own in doubtful.items():
        if len({own[order] for order in best if order in own}) > 1:
            at = int((days == day).arg_true()[0])
            raise InputError(
                f"{column.place(int(column.word_rows[at]))}: {quoted(column.words[at])} could have "
                "the day or the month first. Say which: --date-order dmy or --date-order mdy"
            )
    return best[0]
