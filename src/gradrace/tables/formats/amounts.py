"""Numbers with something around them: a currency, a unit, a multiplier, an accountant's minus."""

from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from gradrace.base.errors import InputError
from gradrace.facts.predicting import WithoutMultiplier
from gradrace.tables.formats.cells import Grid
from gradrace.tables.formats.numbers import look_numeric
from gradrace.tables.formats.raw import AMOUNT, BLANK_IN_NUMBERS, NUMBER, RawColumn

_CHINESE_MULTIPLIERS = {
    "万亿": 1e12,
    "千万": 1e7,
    "百万": 1e6,
    "亿": 1e8,
    "億": 1e8,
    "万": 1e4,
    "萬": 1e4,
}
_SHORT_MULTIPLIERS = {
    "千": 1e3,
    "k": 1e3,
    "K": 1e3,
    "w": 1e4,
    "M": 1e6,
    "mn": 1e6,
    "B": 1e9,
    "bn": 1e9,
}
_WORD_MULTIPLIERS = {"thousand": 1e3, "million": 1e6, "billion": 1e9}
_MULTIPLIERS = _CHINESE_MULTIPLIERS | _SHORT_MULTIPLIERS | _WORD_MULTIPLIERS | {"": 1.0}
_CHINESE = "|".join(_CHINESE_MULTIPLIERS)
# Other spellings of a currency.
_SIGNS = dict.fromkeys(("￥", "元", "rmb", "cny"), "¥")
_SIGNS |= {"usd": "$", "us$": "$", "eur": "€", "gbp": "£"}
_CURRENCY = r"(?:[A-Z]{0,2}\$|[€£¥￥₹₩]|RMB|CNY|USD|EUR|GBP)"
_MEASURES = (
    "% kg g mg lb lbs km m cm mm m2 m² l ml h min s ms 岁 米 公里 公斤 千克 克 平米 平方米 ㎡"
)
UNITS = frozenset(_MEASURES.split())
UNIT_OR_MULTIPLIER = rf"(?i)^({'|'.join([*sorted(UNITS), *filter(None, _MULTIPLIERS)])}|元)$"
_PLAIN_CHARACTERS = {"（": "(", "）": ")", "％": "%", "−": "-", "\u00a0": " ", "\u202f": " "}
_NEGATIVE = rf"^{_CURRENCY}? ?\([^-]+\)%?$|^[^-]+\d ?-$"
# These keep a spreadsheet from taking a cell for a number.
_GUARD = r"""^['`]|^="|"$"""
# A short multiplier stands alone, or before a currency or a slash, so that km and 千克 stay units.
_AMOUNT_PARTS = (
    rf"^(?P<minus>[-+]?) ?(?P<before>{_CURRENCY}?) ?(?P<digits>-?\.?\d(?:[\d.,' ]*\d)?) ?"
    rf"(?:(?P<short>{'|'.join(_SHORT_MULTIPLIERS | _WORD_MULTIPLIERS)}) ?"
    rf"(?P<money>(?:{_CURRENCY}|元)?(?:/\D+)?)"
    rf"|(?P<long>{_CHINESE})? ?(?P<after>m[23]|[^\d\s+.,)-][^\d]{{0,9}})?)$"
)
_PLAINLY_AN_AMOUNT = (
    rf"^[-+(]?{_CURRENCY} ?-?\d[\d.,]*\w?\)?$|^\(\d+\.\d+\)$"
    rf"|^-?\d[\d.,]* ?({_CHINESE})元?$|^-?\d+\.\d+ ?[kKwMB]$"
)

# In a column's form, this stands between its unit and a multiplier that every cell had.
TIMES = "×"
_SAMPLE, _MOST_NAMES = 2000, 20
# A bare number has no unit. Bare numbers are exceptions if each is outnumbered so many times.
_WITH_UNIT_PER_BARE = 4


class _Amounts(NamedTuple):
    """The parts of each cell. A cell that is no amount has no digits."""

    digits: pl.Series
    multipliers: pl.Series
    units: pl.Series
    negative: pl.Series

    @classmethod
    def of(cls, words: pl.Series) -> "_Amounts":
        words = words.str.replace_many(_PLAIN_CHARACTERS)
        if (guarded := _are_guarded(words)).any():
            words = words.str.replace_all(_GUARD, "").zip_with(guarded, words)
        if (negative := words.str.contains(_NEGATIVE)).any():
            words = words.str.replace_all(r"[()]| ?-$", "").zip_with(negative, words)
        parts = words.str.extract_groups(_AMOUNT_PARTS).struct.unnest().fill_null("")
        multipliers, after = parts["short"] + parts["long"], parts["after"]
        # Alone, m is metres.
        millions = (after == "m") & (
            (parts["before"] != "") | multipliers.is_in(["k", "K", "bn"]).any()
        )
        if millions.any():
            multipliers = multipliers.scatter(millions.arg_true(), "M")
            after = after.scatter(millions.arg_true(), "")
        units = (parts["before"] + parts["money"] + after).str.to_lowercase()
        return cls(parts["minus"] + parts["digits"], multipliers, units.replace(_SIGNS), negative)

    @property
    def usual_unit(self) -> str:
        units = self.units.filter(self.units != "")
        return str(units.mode().sort()[0]) if len(units) else ""


def look_like_amounts(cells: pl.Series) -> NDArray[np.bool_]:
    """Returns which cells are amounts that could not name a column, as 5km or 2020年 could."""
    return cells.str.contains(_PLAINLY_AN_AMOUNT).to_numpy()


def _are_guarded(words: pl.Series) -> pl.Series:
    return words.str.contains("^['`=]")


def _is_money(unit: str) -> bool:
    return unit[-1:] in set("$€£¥₹₩")


def _could_multiply(unit: str) -> bool:
    """Returns whether a unit could be taken for a multiplier, as watts for w or metres for M."""
    letters = unit.lstrip("$€£¥￥").removesuffix("元")
    is_multiplier = bool(letters) and letters in map(str.lower, _MULTIPLIERS)
    return is_multiplier or any(multiplier in unit for multiplier in _CHINESE_MULTIPLIERS)


def shared_unit(column: RawColumn) -> str | None:
    """Returns the unit of a column's amounts, which may be empty, or None for other words."""
    sample = column.words.gather_every(len(column.words) // _SAMPLE + 1)
    # A 0 is the same in every unit.
    bare = np.count_nonzero(np.nan_to_num(column.numbers))
    found = _Amounts.of(sample)
    # Versions, addresses and telephone numbers have digits and marks too.
    if not is_nearly_all(int(look_numeric(found.digits).sum()), len(sample)):
        return None
    fractions = sample.str.contains(r"\d[.,]\d").any()
    if _are_guarded(sample).any() and not fractions:
        # Whole numbers are guarded because they are codes.
        return None
    unit, multipliers = found.usual_unit, set(found.multipliers.unique()) - {""}
    # A few whole numbers with a suffix, such as 1A, 2班 or 3B, are the names of categories.
    measured = fractions or sample.n_unique() > _MOST_NAMES
    if not unit:
        return "" if measured or not np.isnan(column.numbers).all() or multipliers - {"B"} else None
    if unit in UNITS or _is_money(unit) or multipliers & _CHINESE_MULTIPLIERS.keys():
        return unit
    alike = is_nearly_all(int((found.units == unit).sum()), len(sample))
    return unit if measured and alike and _WITH_UNIT_PER_BARE * bare <= len(column.words) else None


def is_nearly_all(count: int, total: int) -> bool:
    return 5 * count >= 4 * total


def zero_is_placeholder(column: RawColumn, values: NDArray[np.float64], unit: str) -> bool:
    """Returns whether a few bare zeros lie far below the values with a unit, as 0 below 74 bhp."""
    if unit in ("", "%") or _is_money(unit):
        return False
    zeros = np.count_nonzero(column.numbers == 0)
    if not 0 < _WITH_UNIT_PER_BARE * zeros <= len(column.words):
        return False
    with_unit = values[column.word_rows]
    low, high = np.fmin.reduce(with_unit), np.fmax.reduce(with_unit)
    return bool(low > (high - low) / 2 > 0)


def read_amounts(
    column: RawColumn, form: str, known: bool
) -> tuple[NDArray[np.float64], str, bool]:
    """Returns the values, the form, and whether some had a multiplier or an accountant's minus.

    A `known` form is that of training. Otherwise it is the unit that `shared_unit` found.
    """
    given_unit, _, given_multiplier = form.partition(TIMES)
    found = _Amounts.of(column.words)
    bare_rows = np.flatnonzero(np.nan_to_num(column.numbers))
    unit = _SIGNS.get(given_unit, given_unit)
    if known and not given_unit:
        unit = _harmless_unit(found, has_bare_numbers=len(bare_rows) > 0)
    literal_unit = given_unit if known and _could_multiply(given_unit) else None
    amounts = _values_of_words(column, found, unit, literal_unit)
    has_unit = (found.units != "").to_numpy()
    values = column.numbers.copy()
    values[column.word_rows] = amounts / np.where(has_unit & (unit == "%"), 100, 1)

    unitless = np.append(bare_rows, column.word_rows[~has_unit & (np.nan_to_num(amounts) != 0)])
    if unit == "%":
        _refuse_bare_shares(column, values, unitless)
    elif unit and not (known or _is_money(unit)):
        _refuse_two_scales(column, values, unitless, column.word_rows[has_unit], unit)
    if given_multiplier and len(bare_rows):
        note = WithoutMultiplier(column=column.name, multiplier=given_multiplier)
        column.origin.numbers.note(note)
    if known:
        return values, form if given_unit or not unit else unit, False

    multipliers = found.multipliers
    is_shared = not len(bare_rows) and multipliers.n_unique() == 1 and multipliers[0] != ""
    multiplied = bool((multipliers != "").any() or found.negative.any())
    return values, f"{unit}{TIMES}{multipliers[0]}" if is_shared else unit, multiplied


def _harmless_unit(found: _Amounts, has_bare_numbers: bool) -> str:
    """Returns the unit of new rows if it can be passed over where training had none, or else ""."""
    usual = found.usual_unit
    is_plain_measure = usual in UNITS - {"%", "m"} and not has_bare_numbers
    return usual if is_plain_measure or _is_money(usual) else ""


def _values_of_words(
    column: RawColumn, found: _Amounts, unit: str, literal_unit: str | None
) -> NDArray[np.float64]:
    """Returns the value of each word, and refuses words that are no amounts in this unit.

    Given a `literal_unit`, every word must have just that beside its digits, and none is scaled.
    """
    if literal_unit:
        lettering = column.words.str.to_lowercase().str.replace_all(r"[-+\d.,' ]", "")
        unread, factors = (lettering != literal_unit).to_numpy(), np.ones(len(lettering))
    else:
        # "1 year" belongs among the years, but "1 m" not among the ms.
        singular = unit.removesuffix("s")
        spellings = [singular, f"{singular}s"] if len(singular) > 1 else [unit]
        unread = ~found.units.is_in(["", *spellings]).to_numpy()
        factors = found.multipliers.replace_strict(_MULTIPLIERS, return_dtype=pl.Float64).to_numpy()
    digits = Grid(found.digits, column.lines[column.word_rows], 1)
    numbers = column.origin.numbers.read(digits)[:, 0]
    unread = unread | np.isnan(numbers)
    if unread.any():
        unread &= ~_lack_their_number(column.words, unit)
    if unread.any():
        raise _stray(column, unread, found, unit)
    return np.where(found.negative, -numbers, numbers) * factors


def _lack_their_number(words: pl.Series, unit: str) -> NDArray[np.bool_]:
    """Returns which words are blanks with the unit appended, as "null bhp" or "bhp"."""
    rest = words.str.to_lowercase().replace(_SIGNS).str.strip_suffix(unit).str.strip_prefix(unit)
    return rest.str.strip_chars().is_in(["", *BLANK_IN_NUMBERS]).to_numpy()


def _stray(column: RawColumn, unread: NDArray[np.bool_], found: _Amounts, unit: str) -> InputError:
    found_unit, row = found.units[int(unread.argmax())], int(column.word_rows[unread.argmax()])
    if found_unit == "%" and not unit:
        return InputError(
            "{place} is a percentage, where plain numbers are expected. Write 15% as 0.15, or as "
            "15 if training did.",
            place=column.place(row),
        )
    return column.stray(AMOUNT if found_unit and unit else NUMBER, unread, unit)


def _refuse_bare_shares(
    column: RawColumn, values: NDArray[np.float64], rows: NDArray[np.int64]
) -> None:
    """Refuses numbers without a % sign in a column of percentages, unless they are fractions."""
    # A workbook or a data frame holds 150% as the number 1.5.
    largest_fraction = 1.0 if column.origin.has_lines else np.inf
    largest = 0.0 if len(column.words) else largest_fraction
    wrong = rows[np.abs(values[rows]) > largest]
    if len(wrong):
        raise InputError(
            "{place} holds percentages, but {value:g} has no % sign.",
            place=column.place(int(wrong[0])),
            value=values[wrong[0]],
        )


def _refuse_two_scales(
    column: RawColumn,
    values: NDArray[np.float64],
    bare: NDArray[np.int64],
    with_unit: NDArray[np.int64],
    unit: str,
) -> None:
    """Refuses bare numbers that may be on another scale than the rest, as 500 beside 2 kg."""
    sizes = np.abs(values)
    low, high = sizes[with_unit].min() / 2, 2 * sizes[with_unit].max()
    is_near = (sizes[bare] >= low) & (sizes[bare] <= high)
    # Beside bare numbers, m may mean millions.
    doubtful = bare if unit == "m" or len(bare) > len(with_unit) else bare[~is_near]
    if len(doubtful):
        raise InputError(
            "{place}: {value:.15g} has no unit, where {other:quoted} has one, so they may be on "
            "different scales. Write the whole column in one form.",
            place=column.place(int(doubtful[0])),
            value=values[doubtful[0]],
            other=column.words[int(np.argmax(column.word_rows == with_unit[0]))],
        )
