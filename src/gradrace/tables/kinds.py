"""Whether a column holds numbers, dates or categories, and its cells read as that kind."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import polars as pl
from numpy.typing import NDArray

from gradrace.results.errors import InputError
from gradrace.tables.cells import Grid
from gradrace.tables.dates import compact_dates, mostly_dates, read_dates, serial_dates
from gradrace.tables.names import class_key, tidy_name
from gradrace.tables.numbers import EXACT_BELOW, look_numeric
from gradrace.tables.raw import BLANK_IN_NUMBERS, BLANK_WORDS, RawColumn
from gradrace.tables.terms import Bag
from gradrace.tables.wording import quoted

Kind = Literal["number", "date", "category", "text"]

_DIGITS = r"\d(?:[\d.,' ]*\d)?"
_WITH_SIGN = (
    rf"^(?P<minus>[-+]?)(?P<before>[$€£¥￥]?) ?(?P<digits>-?{_DIGITS}) ?"
    r"(?P<after>[^\d\s+.,)-][^\d]{0,9})?$"
)
_SPOILT = r"^[-+(<>~]?[$€£¥]? ?-?\d+[.,]\d+[^\d]{0,8}$|^\([$€£¥]?[\d.,]+\)$|^[$€£¥]"
_UNITS = (
    "% kg g mg lb lbs km m cm mm m2 m² l ml h min s ms 元 万 万元 岁 米 公里 公斤 克 平米 平方米 ㎡"
)
_MOST_STRAY_WORDS = 10
_NAMES_A_DATE = re.compile(r"(?i)^(?!.*to.date$)(.*[\W_])?date(time)?$|日期$")
_IDENTIFIER = re.compile(
    r"(?i:(^|[\W_])(id|uuid|key)$|^(phone|mobile).?(no|number)?$|^(index|idx|no|nr|row|rownames?|row.?(number|num)|#)\.?$"
    r"|^unnamed: \d+$)|[a-z]I[dD]$|([序编学工单证卡账机]号|号码)$|^(联系)?(手机|电话)$"
)


@dataclass(frozen=True)
class Field:
    """A column with its kind. Values are numbers, seconds or places in `levels` or `bag`.

    NaN is blank.
    """

    name: str
    kind: Kind
    values: NDArray[np.float64]
    levels: tuple[str, ...] = ()
    # What it takes to read the same column again: a currency or unit, or the order of a date.
    form: str | None = None
    # Spellings that were joined to another level.
    joined: tuple[str, ...] = ()
    bag: Bag | None = None

    def select(self, rows: NDArray[np.bool_]) -> "Field":
        return replace(self, values=self.values[rows])


def find_kind(column: RawColumn, date_order: str | None, cure: str | None = None) -> Field:
    """A few words among numbers are an error, and never make the column one of categories."""
    if cure is None:
        cure = f"If the column holds categories, add --categorical {shlex.quote(column.name)}"
    plain = column.without(BLANK_IN_NUMBERS)
    if not len(plain.words):
        if len(column.words) and np.isnan(column.numbers).all():
            return as_categories(column)
        dated = _are_compact_dates(column) or _are_serial_dates(column)
        return as_dates(plain, None) if dated else as_numbers(plain)
    numbers = column.numbers[~np.isnan(column.numbers)]
    if len(plain.words) > len(numbers) and mostly_dates(plain):
        return as_dates(plain, date_order)
    if unit := _common_unit(plain, len(numbers)):
        return as_numbers(plain, unit)
    if _are_spoilt_numbers(plain.words, numbers):
        raise plain.stray("a number", cure=cure)
    return as_categories(column)


def as_numbers(column: RawColumn, unit: str | None = None) -> Field:
    column, values = column.without(BLANK_IN_NUMBERS), column.numbers
    # A workbook or a frame holds 5% as the number 0.05.
    largest_bare = 0 if len(column.words) else 1 if column.origin.unit == "Line" else np.inf
    if unit == "%" and (bare := np.abs(values) > largest_bare).any():
        row = int(bare.argmax())
        raise InputError(
            f"{column.place(row)} holds percentages, but {values[row]:g} has no % sign."
        )
    if len(column.words):
        units, digits = _units_and_digits(column.words)
        unread = (units != unit).to_numpy() if unit else np.ones(len(units), bool)
        if not unread.any():
            read = column.origin.numbers.read(Grid(digits, column.lines[column.word_rows], 1))[:, 0]
            unread, values = np.isnan(read), values.copy()
            values[column.word_rows] = read / 100 if unit == "%" else read
        if unread.any() and not unit and (units == "%").all():
            raise InputError(
                f"{column.place(int(column.word_rows[0]))} is a percentage, where plain numbers "
                "are expected. Write 15% as 0.15, or as 15 if training did."
            )
        if unread.any():
            raise column.stray("a number", unread)
    return Field(column.name, "number", values, form=unit)


def as_dates(column: RawColumn, asked: str | None, likely: str | None = None) -> Field:
    column, numeric = column.without(BLANK_IN_NUMBERS), ~np.isnan(column.numbers)
    values = compact_dates(column.numbers) if numeric.any() else column.numbers.copy()
    values = np.fmin(values, serial_dates(column.numbers))
    if (wrong := numeric & np.isnan(values)).any():
        row = int(wrong.argmax())
        raise InputError(
            f"{column.place(row)}: {column.numbers[row]:.15g} is not a date. Mend the cell or, if "
            f"it means that there is no value, add --missing {column.numbers[row]:.15g}"
        )
    order = asked or likely
    if len(column.words):
        values[column.word_rows], order = read_dates(column, asked, likely)
        if (unread := np.isnan(values[column.word_rows])).any():
            raise column.stray("a date", unread)
    return Field(column.name, "date", values, form=order)


def as_categories(column: RawColumn) -> Field:
    """Spellings that differ in case or form are one level, and so are 1 and 1.0."""
    column = column.with_codes(only_long=True)
    numeric = ~np.isnan(column.numbers)
    distinct, codes = np.unique(column.numbers[numeric], return_inverse=True)
    words = column.words.unique(maintain_order=True)
    spellings = [*map(_spelled, distinct.tolist()), *map(tidy_name, words.to_list())]
    cells = np.full(len(numeric), -1)
    cells[numeric] = codes
    if len(words):
        places = np.arange(len(distinct), len(spellings))
        cells[column.word_rows] = column.words.replace_strict(words, places).to_numpy()
    counts, keys = (
        np.bincount(cells + 1, minlength=len(spellings) + 1)[1:],
        [*map(class_key, spellings)],
    )
    usual: dict[str, str] = {}
    for at in np.argsort(-counts, kind="stable").tolist():
        usual.setdefault(keys[at], spellings[at])
    order = [*keys[: len(distinct)], *sorted(usual.keys() - set(keys[: len(distinct)]))]
    place = {key: at for at, key in enumerate(order)}
    values = np.array([*(place[key] for key in keys), np.nan])[cells]
    joined = tuple(sorted(set(spellings) - set(usual.values())))
    return Field(column.name, "category", values, tuple(usual[key] for key in order), joined=joined)


def as_known(column: RawColumn, kind: Kind, form: str | None, date_order: str | None) -> Field:
    if kind == "date":
        return as_dates(column, date_order, form)
    return as_categories(column) if kind == "category" else as_numbers(column, form)


def as_text(name: str, cells: pl.Series, missing: Sequence[str]) -> Field:
    blank = cells.str.to_lowercase().is_in([*BLANK_WORDS, *(w.strip().lower() for w in missing)])
    texts = pl.select(pl.when(blank).then(pl.lit("")).otherwise(cells)).to_series()
    return Field(name, "text", np.arange(len(cells), dtype=np.float64), bag=Bag(texts))


def is_identifier(field: Field) -> bool:
    """Text that seldom repeats, or distinct whole numbers under a name such as id."""
    named = bool(_IDENTIFIER.search(field.name))
    if field.kind in ("date", "text") or not (
        named or field.kind == "category" or field.name[-2:].lower() == "id"
    ):
        return False
    values = field.values[~np.isnan(field.values)]
    distinct = len(np.unique(values))
    if field.kind == "category":
        return seldom_repeats(distinct, len(values))
    if named and len(values) and values.min() >= EXACT_BELOW:
        # Neighbours may have been rounded to the same.
        return seldom_repeats(distinct, len(values))
    counts_rows = (
        len(field.name) > len("rapid") and len(values) > 2 and (np.diff(values) == 1).all()
    )
    return distinct == len(values) and not (values % 1).any() and bool(named or counts_rows)


def seldom_repeats(distinct: int, values: int) -> bool:
    return distinct == values > 2 or distinct > max(values / 2, 20)


def _spelled(number: float) -> str:
    return str(int(number)) if number.is_integer() and abs(number) < 1e16 else repr(number)


def _are_compact_dates(column: RawColumn) -> bool:
    head = column.numbers[:50]
    if not 1900e4 < np.fmin.reduce(head) <= np.fmax.reduce(head) < 2100e4:
        return False
    filled = column.numbers[~np.isnan(column.numbers)]
    return len(filled) > 2 and not np.isnan(compact_dates(filled)).any()


def _are_serial_dates(column: RawColumn) -> bool:
    """Only its name tells them from other numbers."""
    if not _NAMES_A_DATE.search(column.name):
        return False
    filled = column.numbers[~np.isnan(column.numbers)]
    return len(filled) > 2 and not np.isnan(serial_dates(filled)).any()


def _units_and_digits(words: pl.Series) -> tuple[pl.Series, pl.Series]:
    parts = words.str.extract_groups(_WITH_SIGN).struct
    units = (parts.field("before") + parts.field("after").fill_null("")).fill_null("")
    return units.str.to_lowercase(), (parts.field("minus") + parts.field("digits")).fill_null("")


def _common_unit(column: RawColumn, numbers: int) -> str | None:
    """The currency, per cent sign or unit that most cells carry."""
    if len(column.words) <= numbers:
        return None
    sample = column.words.head(2000)
    units = _units_and_digits(sample)[0]
    if 5 * (units != "").sum() < 4 * len(units):
        return None
    unit, distinct = units.filter(units != "").mode().sort()[0], sample.n_unique()
    # A few whole numbers with a suffix, such as 1A or 2班, are the names of categories.
    measured = unit in _UNITS.split() or unit[0] in "$€£¥￥" or sample.str.contains(r"\d\.\d").any()
    many = distinct > 2 * _MOST_STRAY_WORDS and units.n_unique() <= 2
    return unit if measured or many else None


def _are_spoilt_numbers(words: pl.Series, numbers: NDArray[np.float64]) -> bool:
    sample, distinct = words.head(2000), words.str.to_lowercase().n_unique()
    if 2 * (look_numeric(sample) | sample.str.contains(_SPOILT).to_numpy()).sum() > len(sample):
        return True
    if distinct > _MOST_STRAY_WORDS and 10 * len(words) > len(numbers):
        # Codes, such as ticket numbers, of which some happen to be all digits.
        return False
    return len(numbers) >= len(words) or len(np.unique(numbers)) > 2 * distinct


def refuse_other_order(field: Field, order: str | None) -> None:
    if field.kind == "date" and order and field.form not in (None, order):
        raise InputError(
            f"Column {quoted(field.name)} has dates in the order {order} in one part, and "
            f"{field.form} in another. Mend them, or set --date-order."
        )
