"""Lengths of time, such as 26:30:00, 1h 30m or 2小时30分, as seconds."""

import re

import numpy as np
import polars as pl
from numpy.typing import NDArray

from gradrace.base.errors import InputError
from gradrace.base.wording import quoted
from gradrace.tables.formats.raw import RawColumn

# A column's form says what 1:30 means in it.
SECONDS, LONG, SHORT, MIXED = FORMS = "seconds", "h:mm:ss", "h:mm or m:ss", "[h:]m:ss"

_CLOCK = (
    r"^(?P<minus>-)?(?:(?P<days>\d+) days?,? \+?)?"
    r"(?:(?P<first>\d+):)?(?P<second>\d+):(?P<last>[0-5]\d(?:\.\d+)?)$"
)
_UNITS = {
    86_400: "d|days?|天",
    3600: "h|hrs?|hours?|个?小时|时",
    60: "m|mins?|minutes?|分钟?",
    1: "s|secs?|seconds?|秒钟?",
    0.001: "ms|毫秒",
}
_WORDED = "^{}$".format(
    "".join(rf"(?:(\d+(?:\.\d+)?) ?(?:{spellings}),? ?)?" for spellings in _UNITS.values())
)
_NAMES_A_DURATION = re.compile(
    r"(?i)duration|elapsed|length|latency|delay|pace|(^|[\W_])(lap|dur)|"
    r"(run|wall|cpu|wait|lead|cycle|travel|talk|down|up).?time|时长|耗时|用时|历时|工时"
)
_SAMPLE = 2000


def duration_form(column: RawColumn) -> str | None:
    """None unless most words are durations. Those that could be times of day need such a name."""
    words = column.words.gather_every(len(column.words) // _SAMPLE + 1)
    if 2 * words.str.contains(r"^(-|PT?)?\d[^:]*(:|[a-zA-Z\p{Han}]$)").sum() <= len(words):
        return None
    seconds, short, worded = _parsed(words)
    if 5 * np.isnan(seconds).sum() > len(words):
        return None
    if worded.any():
        # With one unit throughout, they are ordinary amounts.
        return LONG if words.str.replace_all(r"[\d. ]", "").n_unique() > 1 else None
    seconds, short, _ = _parsed(column.words)
    past_a_day = np.where(short, 60 * seconds, seconds) > 86_400
    no_clock = past_a_day.any() or column.words.str.contains(r"^-|day|^\d+:\d\d\.").any()
    if not (no_clock or _NAMES_A_DURATION.search(column.name)):
        return None
    if short.any() and not (long := ~short & ~np.isnan(seconds)).any():
        return SHORT
    # A video's length is written 59:30 below an hour and 1:02:10 above.
    return MIXED if short.any() and seconds[short].max() < 3600 <= seconds[long].min() else LONG


def read_durations(column: RawColumn, form: str) -> NDArray[np.float64]:
    values = column.numbers.copy()
    if form != SECONDS and not column.type.duration:
        for row in np.flatnonzero(np.nan_to_num(values))[:1].tolist():
            raise InputError(
                f"{column.place(row)} holds durations, but {values[row]:.15g} has no unit. "
                "Write it as h:mm:ss."
            )
    seconds, short, _ = _parsed(column.words)
    if (unread := np.isnan(seconds)).any():
        raise column.stray("a duration", unread)
    if form != MIXED and (odd := short != (form == SHORT)).any():
        at = int(odd.argmax())
        raise InputError(
            f"{column.place(int(column.word_rows[at]))}: {quoted(column.words[at])} is not in the "
            f"column's form, {SHORT if form == SHORT else LONG}, so 1:30 could be hours or "
            "minutes. Write the whole column in one form."
        )
    values[column.word_rows] = seconds
    return values


def _parsed(words: pl.Series) -> tuple[NDArray[np.float64], NDArray[np.bool_], NDArray[np.bool_]]:
    """Seconds or NaN, which have two parts and were taken for m:ss, and which are in words."""
    parts = words.str.replace_all("：", ":").str.extract_groups(_CLOCK).struct.unnest()
    days, first, second, last = parts.drop("minus").cast(pl.Float64, strict=False).to_numpy().T
    sign = np.where(parts["minus"].is_null(), 1, -1)
    clock = 3600 * np.nan_to_num(first) + 60 * second + last
    # pandas writes minus an hour as -1 days +23:00:00.
    seconds = np.where(np.isnan(days), sign * clock, sign * days * 86_400 + clock)
    iso = words.str.contains(r"^P(\d+D)?T")
    plain = words.str.to_lowercase().str.replace_all("[pt]", "").zip_with(iso, words)
    amounts = plain.str.extract_groups(_WORDED).struct.unnest().cast(pl.Float64, strict=False)
    worded = ~np.isnan(table := amounts.to_numpy()).all(axis=1)
    seconds = np.where(worded, np.nan_to_num(table) @ list(_UNITS), seconds)
    return seconds, np.isnan(first) & ~np.isnan(last), worded
