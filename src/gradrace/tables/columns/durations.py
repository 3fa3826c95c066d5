"""Lengths of time, such as 26:30:00, 1h 30m or 2小时30分, as seconds."""

import re

import numpy as np
import polars as pl
from numpy.typing import NDArray

from gradrace.base.errors import InputError
from gradrace.base.messages import say
from gradrace.tables.formats.raw import DURATION, RawColumn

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
    """Returns the form of the column's durations, or None if most words are no durations.

    Words that could all be times of day count only if the column's name speaks of a duration.
    """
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
    long = ~short & ~np.isnan(seconds)
    if not (short.any() and long.any()):
        return SHORT if short.any() else LONG
    # A video's length is written 59:30 below an hour and 1:02:10 above.
    return MIXED if seconds[short].max() < 3600 <= seconds[long].min() else LONG


def read_durations(column: RawColumn, form: str) -> NDArray[np.float64]:
    """Returns the column in seconds, and refuses cells that are not durations of this form."""
    values = column.numbers.copy()
    bare_rows = np.flatnonzero(np.nan_to_num(values))
    if len(bare_rows) and form != SECONDS and not column.type.duration:
        raise InputError(
            "{place} holds durations, but {value:.15g} has no unit. Write it as h:mm:ss.",
            place=column.place(int(bare_rows[0])),
            value=values[bare_rows[0]],
        )
    seconds, short, _ = _parsed(column.words)
    if np.isnan(seconds).any():
        raise column.stray(DURATION, np.isnan(seconds))
    other_form = short != (form == SHORT)
    if form != MIXED and other_form.any():
        at = int(other_form.argmax())
        raise InputError(
            "{place}: {word:quoted} is not in the column's form, {form}, so 1:30 could be hours or "
            "minutes. Write the whole column in one form.",
            place=column.place(int(column.word_rows[at])),
            word=column.words[at],
            form=say("h:mm or m:ss") if form == SHORT else LONG,
        )
    values[column.word_rows] = seconds
    return values


def _parsed(words: pl.Series) -> tuple[NDArray[np.float64], NDArray[np.bool_], NDArray[np.bool_]]:
    """Returns each word's seconds or NaN, which were taken for m:ss, and which name their units."""
    parts = words.str.replace_all("：", ":").str.extract_groups(_CLOCK).struct.unnest()
    days, first, second, last = parts.drop("minus").cast(pl.Float64, strict=False).to_numpy().T
    sign = np.where(parts["minus"].is_null(), 1, -1)
    clock = 3600 * np.nan_to_num(first) + 60 * second + last
    # pandas writes minus an hour as -1 days +23:00:00.
    seconds = np.where(np.isnan(days), sign * clock, sign * days * 86_400 + clock)
    iso = words.str.contains(r"^P(\d+D)?T")
    plain = words.str.to_lowercase().str.replace_all("[pt]", "").zip_with(iso, words)
    amounts = plain.str.extract_groups(_WORDED).struct.unnest().cast(pl.Float64, strict=False)
    by_unit = amounts.to_numpy()
    worded = ~np.isnan(by_unit).all(axis=1)
    seconds = np.where(worded, np.nan_to_num(by_unit) @ list(_UNITS), seconds)
    return seconds, np.isnan(first) & ~np.isnan(last), worded
