"""Dates and times of day in their usual spellings, as seconds since 1970."""

import re
from collections.abc import Collection, Iterable
from datetime import date
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from gradrace.base.errors import InputError
from gradrace.tables.formats.raw import RawColumn

# In seconds.
HOUR, DAY = 3600, 86_400
YEAR = 365.2425 * DAY
_MONTH_NAMES = (
    "january february march april may june july august september october november december"
)
_MONTHS = {
    name[:length]: number
    for number, name in enumerate(_MONTH_NAMES.split(), 1)
    for length in (3, 4, None)
}
_CLOCK = (
    r"(?i)(?:^|[ t,]+)(?P<hour>\d{1,4}):(?P<minute>\d\d)(?::(?P<second>\d\d(?:\.\d+)?))?"
    r" ?(?P<half>[ap]m)? ?(?P<zone>(?:z|utc|gmt)?(?:(?P<east>[+-]\d\d?):?(?P<more>\d\d)?)?)$"
)
_DOTTED_CLOCK = r"^(\d{1,2})\.(\d\d)\.(00)$"
# These turn the spellings of Chinese Windows, Excel and SAS into ordinary ones.
_RESPELLED = {
    r" ?\(?(星期|周)[一二三四五六日天]\)?": " ",
    r"(\d)[时点](\d\d)分(\d\d)秒$": "$1:$2:$3",
    r"(\d)[时点](\d\d)分$": "$1:$2",
    r"上午 ?([\d:]+)$": " $1 am",
    r"下午 ?([\d:]+)$": " $1 pm",
    r"日(\d)": "日 $1",
    r"^(\d\d)([A-Z]{3})(\d{4}):?": "$1 $2 $3 ",
}
# 8:00-9:00 is a slot in a timetable, and no time with an offset.
_SLOT = r"^(.* )?\d\d?:\d\d ?- ?\d\d?:\d\d$"
_WEEKDAY = re.compile(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? ")
_DATE = re.compile(
    r"(\d+|[a-z]+)(?:st|nd|rd|th)?[-/., 年]+(\d+|[a-z]+)(?:st|nd|rd|th)?"
    r"(?:[-/., 月]+(\d+)日?\.?|月)?"
)
_SAMPLE = 200
_SERIAL_OF_1970 = 25_569
_SHORT_YEAR = r"^\D*\d{1,2}\D+(\d{1,2}\D+)?\d\d日?\.?$"
# Two-digit years must leave this many out, or nothing shows where their century turns.
_LEAST_GAP = 15
# A column of two-digit years is centred within fifty years of this one.
_USUAL_YEAR = 1995


class Calendar(NamedTuple):
    """What it takes to read a column's dates again."""

    # How dates such as 01/02/2024 are read, if there were any.
    order: str | None = None
    # Instants are read on this zone's clock: a name, or seconds east of Greenwich.
    zone: str | int | None = None
    # A two-digit year is one of the hundred that begin here.
    first_year: int = 1969

    def about(self, seconds: NDArray[np.float64]) -> "Calendar":
        """Returns the calendar with its hundred years centred on these dates."""
        middle = (np.fmin.reduce(seconds) + np.fmax.reduce(seconds)) / 2
        return self._replace(first_year=round(1970 + np.nan_to_num(middle) / YEAR) - 50)


def are_times_of_day(earliest: float, latest: float) -> bool:
    """Returns whether dates in this range came without a day. Such times are read as on day 0."""
    return bool(earliest >= 0 and latest <= DAY)


def mostly_dates(column: RawColumn) -> bool:
    """Returns whether most of the column's words are dates or times of day."""
    sample = column.words.gather_every(len(column.words) // _SAMPLE + 1)
    days, clocks, offsets = _split_off_clock(sample)
    # A zone has two offsets at most, for summer and winter.
    if sample.str.contains(_SLOT).all() and ((days == "").all() or len(np.unique(offsets)) > 2):
        return False
    readable = sum(
        bool(_readings(day)) if day else clock >= 0 for day, clock in zip(days, clocks, strict=True)
    )
    return readable > len(days) / 2


def read_dates(
    column: RawColumn, asked: str | None, known: Calendar | None = None
) -> tuple[NDArray[np.float64], Calendar]:
    """Returns each word as seconds, or NaN if it is no date, and the calendar that was used.

    `asked` is the order that the user gave, and `known` is the calendar of training.
    """
    # Each distinct word is parsed once.
    words = column.words.unique(maintain_order=True)
    places = column.words.cast(pl.Enum(words)).to_physical().to_numpy()
    days, clocks, offsets = _split_off_clock(words)
    days, clocks, offsets = days.gather(places), clocks[places], offsets[places]
    day_numbers, calendar = _read_days(column, days, asked, known)
    undated = (days == "").to_numpy()
    # A day without a time begins at midnight, and a word with neither is no date.
    seconds = day_numbers * DAY + np.where(clocks < 0, np.where(undated, np.nan, 0.0), clocks)
    zoned = ~np.isnan(offsets + seconds) & ~undated
    if zoned.any() and not known:
        usual_offset = int(pl.Series(offsets[zoned]).mode().sort()[0])
        calendar = calendar._replace(zone=column.type.zone or usual_offset)
    if zoned.any() and calendar.zone is not None:
        seconds[zoned] = _on_clock_of(calendar.zone, (seconds - offsets)[zoned])
    return seconds, calendar


def _read_days(
    column: RawColumn, days: pl.Series, asked: str | None, known: Calendar | None
) -> tuple[NDArray[np.float64], Calendar]:
    """Returns each day's number since 1970, and the calendar with its order and century settled."""
    distinct = days.unique(maintain_order=True)
    likely, zone, first_year = known or Calendar()
    readings = {day: _readings(day, first_year) for day in distinct.to_list()}
    order = _choose_order(column, days, readings, asked, likely)

    def chosen(by_order: dict[str, float]) -> float:
        return by_order.get("", by_order.get(order or "", np.nan))

    numbers = {day: chosen(by_order) for day, by_order in readings.items()}
    if not known and (short := distinct.str.contains(_SHORT_YEAR).to_numpy()).any():
        first_year = _first_year(column, np.array(list(numbers.values())) * DAY, short)
        numbers |= {day: chosen(_readings(day, first_year)) for day in distinct.filter(short)}
    by_row = days.replace_strict(numbers | {"": 0.0}, return_dtype=pl.Float64).to_numpy()
    return by_row, Calendar(order, zone, first_year)


def _on_clock_of(zone: str | int, instants: NDArray[np.float64]) -> NDArray[np.float64]:
    """Returns what the zone's clocks showed at these instants."""
    if isinstance(zone, int):
        return instants + zone
    utc = pl.Series(1000 * instants).cast(pl.Int64).cast(pl.Datetime("ms", "UTC"))
    local = utc.dt.convert_time_zone(zone).dt
    east = (local.base_utc_offset() + local.dst_offset()).dt.total_seconds()
    return np.asarray(instants + east.to_numpy())


def _first_year(column: RawColumn, seconds: NDArray[np.float64], short: NDArray[np.bool_]) -> int:
    """Returns the first of the hundred years that two-digit years stand for.

    They are placed around the years that are written in full. If there are none, the century turns
    in the widest gap between them.
    """
    dated = ~np.isnan(seconds)
    if (dated & ~short).any() or not dated.any():
        return Calendar().about(seconds[~short] if dated.any() else seconds).first_year
    stamps = seconds[dated].astype("datetime64[s]")
    years = np.unique((stamps.astype("datetime64[Y]").astype(int) + 1970) % 100)
    gaps = np.diff(years, append=years[0] + 100)
    if gaps.max() < _LEAST_GAP:
        raise InputError(
            "Column {column:quoted} has two-digit years from all through a century, so nothing "
            "shows which come first. Write the years in full.",
            column=column.name,
        )
    middle = int(years[gaps.argmax()] - (100 - gaps.max()) // 2)
    return (middle - _USUAL_YEAR + 50) % 100 + _USUAL_YEAR - 100


def compact_dates(numbers: NDArray[np.float64]) -> NDArray[np.float64]:
    """Returns numbers such as 20240305 as dates, with NaN for any other number."""
    sound = np.where((numbers > 1900e4) & (numbers < 2100e4) & (numbers % 1 == 0), numbers, 0)
    days = pl.Series(sound).cast(pl.Int64).cast(pl.String).str.to_date("%Y%m%d", strict=False)
    return np.asarray(days.cast(pl.Float64).to_numpy() * DAY)


def serial_dates(numbers: NDArray[np.float64]) -> NDArray[np.float64]:
    """Returns a spreadsheet's count of days as dates, with NaN outside 1954 to 2119."""
    likely = (numbers >= 20_000) & (numbers < 80_000)
    return np.where(likely, np.round((numbers - _SERIAL_OF_1970) * DAY), np.nan)


def _split_off_clock(
    words: pl.Series,
) -> tuple[pl.Series, NDArray[np.float64], NDArray[np.float64]]:
    """Returns the text that names the day, the time of day, and the offset from UTC.

    Times are in seconds. The time of day is -1 where none is given, and NaN if it is wrong. The
    offset is NaN where none is given.
    """
    words = words.str.normalize("NFKC").str.replace(_DOTTED_CLOCK, "$1:$2:$3")
    if words.str.contains("|".join(_RESPELLED)).any():
        for old, new in _RESPELLED.items():
            words = words.str.replace(old, new).str.strip_chars()
    parts = words.str.extract_groups(_CLOCK).struct
    hour, minute, second, east, more = (
        parts.field(name).cast(pl.Float64, strict=False).to_numpy()
        for name in ("hour", "minute", "second", "east", "more")
    )
    half = parts.field("half").str.to_lowercase().fill_null("").to_numpy()
    hour = np.where(half == "", hour, hour % 12 + 12 * (half == "pm"))
    days = words.str.replace(_CLOCK, "").str.to_lowercase()
    # Without a day it may be a duration.
    sound = ((hour <= 24) | (days == "").to_numpy()) & (minute < 60)
    clocks = np.where(sound, HOUR * hour + 60 * minute, np.nan)
    clocks = np.where(np.isnan(hour), -1.0, clocks + np.nan_to_num(second))
    offsets = HOUR * np.nan_to_num(east) + 60 * np.copysign(np.nan_to_num(more), east)
    return days, clocks, np.where(parts.field("zone").fill_null("") == "", np.nan, offsets)


def _readings(text: str, first_year: int = 1969) -> dict[str, float]:
    """Returns the day under each order that can read it. The key is "" if no order is needed."""
    if len(text) > 40 or not (match := _DATE.fullmatch(_WEEKDAY.sub("", text))):
        return {}
    # Each order maps to the three parts as year, month and day.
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
    days = {order: _day(*parts, first_year) for order, parts in orders.items()}
    return {order: day for order, day in days.items() if day is not None}


def _day(year: str, month: str, day: str, first_year: int) -> float | None:
    """Returns the number of days since 1970, or None if there is no such date."""
    if not (year.isdigit() and len(year) in (2, 4) and day.isdigit() and len(day) <= 2):
        return None
    number = int(year) if len(year) == 4 else first_year + (int(year) - first_year) % 100
    try:
        when = date(number, _MONTHS.get(month) or int(month), int(day))
    except (ValueError, OverflowError):
        return None
    return float((when - date(1970, 1, 1)).days)


def _span(readings: Iterable[dict[str, float]], order: str) -> float:
    """Returns the days from the first date to the last, if they are read in this order."""
    days = [by_order[order] for by_order in readings if order in by_order]
    return max(days) - min(days) if days else np.inf


def _choose_order(
    column: RawColumn,
    days: pl.Series,
    readings: dict[str, dict[str, float]],
    asked: str | None,
    likely: str | None,
) -> str | None:
    """Returns the order of day, month and year, and refuses dates that leave it in doubt.

    `asked` is the order that the user gave, and `likely` is that of training.
    """
    doubtful = {
        day: by_order for day, by_order in readings.items() if by_order and "" not in by_order
    }
    if asked or not doubtful:
        return asked or likely
    dates_read = {
        order: sum(order in by_order for by_order in doubtful.values())
        for order in ("dmy", "mdy", "ymd")
    }
    best = [order for order, count in dates_read.items() if count == max(dates_read.values())]
    if likely in best:
        return likely
    # Against the order in training, dates that read either way are in doubt again.
    rivals = [*best, likely] if likely else best
    if not _may_begin_with_year(doubtful.values(), rivals):
        # Dots go with the day first.
        if not likely and "dmy" in best and all("." in day for day in doubtful):
            return "dmy"
        rivals = [order for order in rivals if order != "ymd"] or rivals
    for day, by_order in doubtful.items():
        if len({by_order[order] for order in rivals if order in by_order}) > 1:
            at = int((days == day).arg_true()[0])
            # Training's order is no choice, since some of these dates rule it out.
            choices = [f"--date-order {order}" for order in rivals if order in best]
            raise InputError(
                "{place}: {word:quoted} could have its day, month and year in more than one order. "
                "Say which: {options:or}",
                place=column.place(int(column.word_rows[at])),
                word=column.words[at],
                options=choices,
            )
    return rivals[0]


def _may_begin_with_year(readings: Collection[dict[str, float]], orders: list[str]) -> bool:
    """Returns whether the dates lie closest with a two-digit year first, which is seldom meant."""
    spans = {order: _span(readings, order) for order in orders}
    return "ymd" in spans and spans["ymd"] == min(spans.values()) < max(spans.values())
