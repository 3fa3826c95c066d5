"""Whether a column holds numbers, dates or categories, and its cells read as that kind."""

import re
from collections.abc import Container, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Literal

import numpy as np
import polars as pl
from numpy.typing import NDArray

from gradrace.base.errors import InputError
from gradrace.tables.columns import durations
from gradrace.tables.columns.dates import (
    Calendar,
    compact_dates,
    mostly_dates,
    read_dates,
    serial_dates,
)
from gradrace.tables.columns.identifiers import (
    is_row_number,
    may_name_a_key,
    names_a_key,
    telling_levels,
)
from gradrace.tables.columns.levels import POOLED_LEVEL, usual_spellings
from gradrace.tables.columns.terms import Bag
from gradrace.tables.formats.amounts import (
    TIMES,
    is_nearly_all,
    read_amounts,
    shared_unit,
    zero_is_placeholder,
)
from gradrace.tables.formats.numbers import EXACT_BELOW, look_numeric
from gradrace.tables.formats.raw import (
    BLANK_WORDS,
    DATE,
    NUMBER,
    RawColumn,
    StrayWords,
    blank_words,
)
from gradrace.tables.names import class_key, tidy_name

Kind = Literal["number", "date", "category", "text"]

_SPOILT_NUMBER = (
    r"^([-+(<>~≈△▲↑↓]?[$€£¥]? ?-?\d+[.,]\d+|[$€£¥] ?-?\d[\d.,]*|\d[\d.]*[万亿]\d?)\D{0,8}$"
    r"|^\([$€£¥]?[\d.,]+\)$"
)
# A cell that begins with a fraction or with grouped digits, perhaps after a short sign or word.
# Versions and addresses such as 1.2.3 have more marks, and codes such as E11.9 a letter in front.
_MEASUREMENT = (
    r"^(\D{0,4}[^\d\p{L}-]|-)?(\d+[^\d\p{L}.,]){0,3}"
    r"(\d*\.\d+($|[^\d.])|\d+,\d+($|[^\d,])|\d+(,\d{2,4})+($|[^\d,]))"
)
_MOST_STRAY_WORDS, _MOST_VERSIONS, _ROWS_OF_A_LEVEL = 10, 20, 3
_NAMES_A_DATE = re.compile(r"(?i)^(?!.*to.date$)(.*[\W_])?date(time)?$|日期$")
# This matches more digits than a float or a 64-bit count of nanoseconds has.
_LONG_CODE = r"^[0-9]{19,}[1-9]"
# NA is North America among codes such as EU, and Na is sodium among symbols such as Cl.
_LOOK_ALIKES = {"NA": r"^[A-Z]{2,5}$", "Na": r"^[A-Z][a-z]?$"}
_ANSWERS = ["YES", "NO", "TRUE", "FALSE", "No"]


@dataclass(frozen=True)
class Field:
    """A column that has been given its kind.

    Its values are numbers, seconds, or places in `levels` or `bag`. NaN stands for a blank.
    """

    name: str
    kind: Kind
    values: NDArray[np.float64]
    levels: tuple[str, ...] = ()
    # A number's currency, unit or form of duration.
    form: str | None = None
    calendar: Calendar = field(default_factory=Calendar)
    # Spellings that were joined to another level.
    joined: tuple[str, ...] = ()
    # Some cells had a multiplier or an accountant's minus, as in 1.2万 or (40).
    multiplied: bool = False
    bag: Bag | None = None
    # A 0 without the column's unit stands for a missing value.
    zero_is_blank: bool = False

    def select(self, rows: NDArray[np.bool_]) -> "Field":
        return replace(self, values=self.values[rows])

    def level_places(self) -> NDArray[np.int64]:
        """Returns each row's place in `levels`, or -1 for a blank."""
        return np.nan_to_num(self.values, nan=-1).astype(np.int64)

    def level_counts(self) -> NDArray[np.int64]:
        return np.bincount(self.values[self.values >= 0].astype(int), minlength=len(self.levels))

    def pooled(self, kept: NDArray[np.bool_]) -> "Field":
        """Returns the field with one level in place of all that are not kept."""
        places = np.append(np.where(kept, kept.cumsum() - 1, kept.sum()), np.nan)
        values = places[self.level_places()]
        return replace(self, values=values, levels=(*compress(self.levels, kept), POOLED_LEVEL))


def find_kind(column: RawColumn, date_order: str | None) -> Field:
    """Returns the column as numbers, dates or categories, whichever its cells show.

    A few words among numbers are an error, and never make the column one of categories.
    """
    if column.is_mostly_words:
        return as_categories(column)
    plain = column.among_numbers()
    if not len(plain.words):
        return _kind_without_words(column, plain)
    numbers = column.numbers[~np.isnan(column.numbers)]
    if form := durations.duration_form(plain):
        return as_numbers(plain, form)
    if len(plain.words) > len(numbers) and mostly_dates(plain):
        return as_dates(plain, date_order)
    unit = shared_unit(plain)
    if unit is not None:
        return _as_amounts(plain, unit) or as_categories(column)
    are_labels = _are_names(plain) or _are_lettered_keys(plain)
    if not are_labels and _are_spoilt_numbers(plain.words, numbers):
        raise plain.stray(NUMBER)
    categories = as_categories(column)
    if not are_labels and _are_unread_measurements(plain.words, categories):
        raise plain.stray(NUMBER)
    return categories


def _kind_without_words(column: RawColumn, plain: RawColumn) -> Field:
    """Reads a column of numbers and blanks. `plain` is the same without its words for a blank."""
    if len(column.words) and np.isnan(column.numbers).all():
        return as_categories(column)
    if _are_compact_dates(column) or _are_serial_dates(column):
        return as_dates(plain, None)
    if are_codes(column) or _are_keys(plain):
        return as_categories(column)
    return as_numbers(plain, durations.SECONDS if column.type.duration else None)


def _as_amounts(column: RawColumn, unit: str) -> Field | None:
    """Returns the column as numbers in this unit, or None if its words turn out to be names."""
    try:
        amounts = as_numbers(column, unit, known=False)
    except StrayWords:
        if _are_names(column):
            return None
        raise
    if zero_is_placeholder(column, amounts.values, unit):
        return with_blank_zeros(amounts, column)
    return amounts


def as_numbers(column: RawColumn, form: str | None = None, known: bool = True) -> Field:
    """Reads the column as numbers in this form. A `known` form is that of training."""
    column = column.among_numbers()
    if form in durations.FORMS:
        return Field(column.name, "number", durations.read_durations(column, str(form)), form=form)
    if not (len(column.words) or form == "%" or TIMES in (form or "")):
        return Field(column.name, "number", column.numbers, form=form)
    values, form, multiplied = read_amounts(column, form or "", known)
    return Field(column.name, "number", values, form=form or None, multiplied=multiplied)


def with_blank_zeros(field: Field, column: RawColumn) -> Field:
    values = np.where(column.numbers == 0, np.nan, field.values)
    return replace(field, values=values, zero_is_blank=True)


def as_dates(column: RawColumn, asked: str | None, known: Calendar | None = None) -> Field:
    """Reads the column as dates, in the order that was `asked` for or by the `known` calendar."""
    column, numeric = column.among_numbers(), ~np.isnan(column.numbers)
    values = compact_dates(column.numbers) if numeric.any() else column.numbers.copy()
    values = np.fmin(values, serial_dates(column.numbers))
    if (wrong := numeric & np.isnan(values)).any():
        raise _not_a_date(column, int(wrong.argmax()))
    calendar = known or Calendar(asked)
    if len(column.words):
        values[column.word_rows], calendar = read_dates(column, asked, known)
        if (unread := np.isnan(values[column.word_rows])).any():
            raise column.stray(DATE, unread)
    return Field(
        column.name, "date", values, calendar=calendar if known else calendar.about(values)
    )


def _not_a_date(column: RawColumn, row: int) -> InputError:
    place, number = column.place(row), f"{column.numbers[row]:.15g}"
    # --missing holds for all columns, so it is offered for 99999999 but not for 0.
    if set(number) == {"9"}:
        return InputError(
            "{place}: {number} is not a date. Mend the cell or, if it means no date, add "
            "--missing {number}",
            place=place,
            number=number,
        )
    return InputError("{place}: {number} is not a date. Mend the cell.", place=place, number=number)


def as_categories(column: RawColumn, known: Container[str] | None = None) -> Field:
    """Reads the column as categories, and joins stray spellings to the usual one.

    Given the `known` levels of training, every spelling stays apart, since they decide which level
    it joins.
    """
    column = _without_blanks(column, known).with_codes()
    numeric = ~np.isnan(column.numbers)
    distinct, codes = np.unique(column.numbers[numeric], return_inverse=True)
    words = column.words.unique(maintain_order=True)
    spellings = [*map(_spelled, distinct.tolist()), *map(tidy_name, words.to_list())]
    # Each row's place among the spellings, or -1 for a blank.
    cells = np.full(len(numeric), -1)
    cells[numeric] = codes
    if len(words):
        places = np.arange(len(distinct), len(spellings))
        cells[column.word_rows] = column.words.replace_strict(words, places).to_numpy()
    counts = dict.fromkeys(spellings, 0)
    for spelling, count in zip(spellings, np.bincount(cells + 1)[1:].tolist(), strict=True):
        counts[spelling] += count
    usual = usual_spellings(counts) if known is None else {name: name for name in counts}
    place = {level: at for at, level in enumerate(dict.fromkeys(usual.values()))}
    values = np.array([*(place[usual[name]] for name in spellings), np.nan])[cells]
    joined = tuple(sorted(usual.keys() - place.keys()))
    return Field(column.name, "category", values, tuple(place), joined=joined)


def as_text(name: str, cells: pl.Series, missing: Sequence[str], weighted: bool = False) -> Field:
    """Returns the cells as a bag of words, with the words for a blank made empty."""
    blank = cells.str.to_lowercase().is_in([*BLANK_WORDS, *blank_words(missing)])
    texts = pl.select(pl.when(blank).then(pl.lit("")).otherwise(cells)).to_series()
    return Field(name, "text", np.arange(len(cells), dtype=np.float64), bag=Bag(texts, weighted))


def are_codes(column: RawColumn) -> bool:
    """Returns whether repeated numbers are written as no quantity is: as text, 007 or 3.10."""
    if not len(column.codes):
        return False
    numbers = column.numbers[~np.isnan(column.numbers)]
    distinct = np.unique(numbers)
    if _ROWS_OF_A_LEVEL * len(distinct) > len(numbers):
        return False
    few, whole = len(distinct) <= _MOST_VERSIONS, not (distinct % 1).any()
    # A column that is text only for a stray word was not meant so, nor is a table of text alone.
    as_text = column.type.text and len(column.codes) == len(numbers) and not len(column.words)
    if as_text and column.origin.has_numbers and (few or whole):
        return bool(column.codes.str.contains(r"^[0-9]+(\.[0-9]+)?$").all())
    if whole:
        return bool(column.codes.str.contains("^0[0-9]{2}").any())
    # Had two sources rounded differently, 3.9 would have a twin as well.
    keys = [class_key(level) for level in as_categories(column).levels] if few else []
    twins = [keys.count(key) > 1 for key in keys if re.search(r"\.[1-9]$", key)]
    return any(twins) and (not all(twins) or len(twins) == 2)


def _without_blanks(column: RawColumn, known: Container[str] | None) -> RawColumn:
    """Removes the words for a blank, but for those that are levels.

    A word such as NA is a level where training, the column's type or its other words say so.
    """
    words = column.words.unique()
    blank = words.str.to_lowercase().is_in(BLANK_WORDS)
    others = words.filter(~blank)

    def is_level(word: str) -> bool:
        if known is not None:
            return word in known
        if not len(others) or not word.isalpha():
            return False
        alike = word in _LOOK_ALIKES and others.str.contains(_LOOK_ALIKES[word]).all()
        return column.type.text or (alike and not others.is_in(_ANSWERS).any())

    blanks = [word for word in words.filter(blank) if not is_level(word)]
    return column.without(column.words.is_in(blanks)) if blanks else column


def _spelled(number: float) -> str:
    return str(int(number)) if number.is_integer() and abs(number) < 1e16 else repr(number)


def _are_compact_dates(column: RawColumn) -> bool:
    head = column.numbers[:50]
    if not 1900e4 < np.fmin.reduce(head) <= np.fmax.reduce(head) < 2100e4:
        return False
    filled = column.numbers[~np.isnan(column.numbers)]
    return len(filled) > 2 and not np.isnan(compact_dates(filled)).any()


def _are_serial_dates(column: RawColumn) -> bool:
    """Returns whether the numbers are a spreadsheet's days, which only the name can tell."""
    if not _NAMES_A_DATE.search(column.name):
        return False
    filled = column.numbers[~np.isnan(column.numbers)]
    return len(filled) > 2 and not np.isnan(serial_dates(filled)).any()


def _are_names(column: RawColumn) -> bool:
    """Returns whether the cells are a few recurring names with digits, such as 1.5L and 1.5T."""
    words = column.words.unique()
    few = len(words) <= min(_MOST_STRAY_WORDS, len(column.words) // 2)
    if not (few and np.isnan(column.numbers).all()):
        return False
    # Amounts with a stray word have few kinds of lettering, unlike 1Story, 1.5Fin and SLvl.
    is_varied = words.str.replace_all(r"[\d.,\s]", "").str.to_lowercase().n_unique() > 3
    return bool((is_varied or words.str.contains(r"\d").all()) and not look_numeric(words).any())


def _are_keys(column: RawColumn) -> bool:
    """Returns whether whole numbers are no quantities, since they are named so or very long."""
    long = len(column.codes) > 0 and column.codes.str.contains(_LONG_CODE).any()
    if not (long or names_a_key(column.name)) or np.nan_to_num(column.numbers % 1).any():
        return False
    # Distinct ones are left out anyway, which is quicker while they are numbers.
    return not is_row_number(column.name, column.numbers)


def _are_lettered_keys(column: RawColumn) -> bool:
    """Returns whether the cells are keys of which some have a letter, such as a final X."""
    numbers = column.numbers[~np.isnan(column.numbers)]
    named = may_name_a_key(column.name) or (numbers >= EXACT_BELOW).all()
    return bool(named and column.words.str.contains(r"^[A-Za-z\d-]*\d{3}[A-Za-z\d-]*$").all())


def _are_unread_measurements(words: pl.Series, categories: Field) -> bool:
    """Returns whether the words are numbers in an unknown form that would pass for names."""
    sample = words.head(2000)
    has_few_letters = sample.str.count_matches(r"\p{L}") <= sample.str.count_matches(r"\d")
    measured = int((sample.str.contains(_MEASUREMENT) & has_few_letters).sum())
    if may_name_a_key(categories.name) or not is_nearly_all(measured, len(sample)):
        return False
    return not telling_levels(categories.name, categories.level_counts(), 1 / 2).all()


def _are_spoilt_numbers(words: pl.Series, numbers: NDArray[np.float64]) -> bool:
    """Returns whether the column was meant to hold numbers, and its words are faults."""
    sample, distinct = words.head(2000), words.str.to_lowercase().n_unique()
    if 2 * (look_numeric(sample) | sample.str.contains(_SPOILT_NUMBER).to_numpy()).sum() > len(
        sample
    ):
        return True
    if distinct > _MOST_STRAY_WORDS and 10 * len(words) > len(numbers):
        # Codes, such as ticket numbers, of which some happen to be all digits.
        return False
    return len(numbers) >= len(words) or len(np.unique(numbers)) > 2 * distinct
