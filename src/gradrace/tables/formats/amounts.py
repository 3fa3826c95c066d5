"""Numbers with something around them: a currency, a unit, a multiplier, an accountant's minus."""

import re
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from gradrace.base.errors import InputError
from gradrace.base.wording import quoted
from gradrace.tables.formats.cells import Grid
from gradrace.tables.formats.numbers import look_numeric
from gradrace.tables.formats.raw import BLANK_IN_NUMBERS, BLANK_WORDS, RawColumn

_CHINESE = {"万亿": 1e12, "千万": 1e7, "百万": 1e6, "亿": 1e8, "億": 1e8, "万": 1e4, "萬": 1e4}
_SHORT = {"千": 1e3, "k": 1e3, "K": 1e3, "w": 1e4, "M": 1e6, "mn": 1e6, "B": 1e9, "bn": 1e9}
_WORDS = {"thousand": 1e3, "million": 1e6, "billion": 1e9}
_MULTIPLIERS = _CHINESE | _SHORT | _WORDS | {"": 1.0}
# Other spellings of a currency.
_SIGNS = dict.fromkeys(("￥", "元", "rmb", "cny"), "¥")
_SIGNS |= {"usd": "$", "us$": "$", "eur": "€", "gbp": "£"}
_CURRENCY = r"(?:[A-Z]{0,2}\$|[€£¥￥₹₩]|RMB|CNY|USD|EUR|GBP)"
_MEASURES = (
    "% kg g mg lb lbs km m cm mm m2 m² l ml h min s ms 岁 米 公里 公斤 千克 克 平米 平方米 ㎡"
)
UNITS = frozenset(_MEASURES.split())
UNIT_OR_MULTIPLIER = rf"(?i)^({'|'.join([*sorted(UNITS), *filter(None, _MULTIPLIERS)])}|元)$"
_PLAIN = {"（": "(", "）": ")", "％": "%", "−": "-", "\u00a0": " ", "\u202f": " "}
_NEGATIVE = rf"^{_CURRENCY}? ?\([^-]+\)%?$|^[^-]+\d ?-$"
# These keep a spreadsheet from taking a cell for a number.
_GUARD = r"""^['`]|^="|"$"""
# A short multiplier stands alone, or before a currency or a slash, so that km and 千克 stay units.
_AMOUNT = (
    rf"^(?P<minus>[-+]?) ?(?P<before>{_CURRENCY}?) ?(?P<digits>-?\.?\d(?:[\d.,' ]*\d)?) ?"
    rf"(?:(?P<short>{'|'.join(_SHORT | _WORDS)}) ?(?P<money>(?:{_CURRENCY}|元)?(?:/\D+)?)"
    rf"|(?P<long>{'|'.join(_CHINESE)})? ?(?P<after>m[23]|[^\d\s+.,)-][^\d]{{0,9}})?)$"
)
_NO_NAME = (
    rf"^[-+(]?{_CURRENCY} ?-?\d[\d.,]*\w?\)?$|^\(\d+\.\d+\)$"
    rf"|^-?\d[\d.,]* ?({'|'.join(_CHINESE)})元?$|^-?\d+\.\d+ ?[kKwMB]$"
)
# Models of formats 1 and 2 took a multiplier for a part of the unit.
_HOLDS_A_MULTIPLIER = re.compile(r"[万亿萬億]|^[$€£¥￥]?([kmwb千]|[mb]n|thousand|[mb]illion)元?$")
# In a column's form, between its unit and a multiplier that every cell had.
TIMES = "×"
_SAMPLE, _MOST_NAMES = 2000, 20
# Numbers without the unit are exceptions if at least so many have it for each of them.
_MARKED_FOR_A_BARE = 4


class _Amounts(NamedTuple):
    """The parts of each cell. One that is no amount has no digits."""

    digits: pl.Series
    multipliers: pl.Series
    units: pl.Series
    negative: pl.Series

    @classmethod
    def of(cls, words: pl.Series) -> "_Amounts":
        words = words.str.replace_many(_PLAIN)
        if (guarded := _are_guarded(words)).any():
            words = words.str.replace_all(_GUARD, "").zip_with(guarded, words)
        if (negative := words.str.contains(_NEGATIVE)).any():
            words = words.str.replace_all(r"[()]| ?-$", "").zip_with(negative, words)
        parts = words.str.extract_groups(_AMOUNT).struct.unnest().fill_null("")
        times, after = parts["short"] + parts["long"], parts["after"]
        # Alone, m is metres.
        millions = (after == "m") & ((parts["before"] != "") | times.is_in(["k", "K", "bn"]).any())
        if millions.any():
            times = times.scatter(millions.arg_true(), "M")
            after = after.scatter(millions.arg_true(), "")
        units = (parts["before"] + parts["money"] + after).str.to_lowercase()
        return cls(parts["minus"] + parts["digits"], times, units.replace(_SIGNS), negative)

    @property
    def usual_unit(self) -> str:
        units = self.units.filter(self.units != "")
        return str(units.mode().sort()[0]) if len(units) else ""


def look_like_amounts(cells: pl.Series) -> NDArray[np.bool_]:
    """Which cells are amounts that could not be the name of a column, as 5km or 2020年 could."""
    return cells.str.contains(_NO_NAME).to_numpy()


def _are_guarded(words: pl.Series) -> pl.Series:
    return words.str.contains("^['`=]")


def _is_money(unit: str) -> bool:
    return unit[-1:] in set("$€£¥₹₩")


def shared_unit(column: RawColumn) -> str | None:
    """The unit of a column's amounts, which may be empty. None if its words are no amounts."""
    sample = column.words.gather_every(len(column.words) // _SAMPLE + 1)
    # A 0 is the same in every unit.
    found, bare = _Amounts.of(sample), np.count_nonzero(np.nan_to_num(column.numbers))
    # Versions, addresses and telephone numbers have digits and marks too.
    if 5 * look_numeric(found.digits).sum() < 4 * len(sample):
        return None
    fractions = sample.str.contains(r"\d[.,]\d").any()
    if _are_guarded(sample).any() and not fractions:
        # Whole numbers are guarded because they are codes.
        return None
    unit, times = found.usual_unit, set(found.multipliers.unique()) - {""}
    # A few whole numbers with a suffix, such as 1A, 2班 or 3B, are the names of categories.
    measured = fractions or sample.n_unique() > _MOST_NAMES
    if not unit:
        return "" if measured or not np.isnan(column.numbers).all() or times - {"B"} else None
    if unit in UNITS or _is_money(unit) or times & _CHINESE.keys():
        return unit
    alike = 5 * (found.units == unit).sum() >= 4 * len(sample)
    return unit if measured and alike and _MARKED_FOR_A_BARE * bare <= len(column.words) else None


def zero_is_placeholder(column: RawColumn, values: NDArray[np.float64], unit: str) -> bool:
    """Whether a few bare zeros lie far below the measures that have a unit, as 0 below 74 bhp."""
    zeros = np.count_nonzero(column.numbers == 0)
    if (
        unit in ("", "%")
        or _is_money(unit)
        or not 0 < _MARKED_FOR_A_BARE * zeros <= len(column.words)
    ):
        return False
    low, high = np.fmin.reduce(marked := values[column.word_rows]), np.fmax.reduce(marked)
    return bool(low > (high - low) / 2 > 0)


def read_amounts(
    column: RawColumn, form: str, known: bool
) -> tuple[NDArray[np.float64], str, bool]:
    """The values, the column's form, and whether some had a multiplier or an accountant's minus.

    A `known` form is that of training.
    """
    unit, _, shared = form.partition(TIMES)
    values, found = column.numbers.copy(), _Amounts.of(column.words)
    bare = np.flatnonzero(np.nan_to_num(values))
    wanted = _SIGNS.get(unit, unit)
    if known and not unit:
        usual = found.usual_unit
        whole = usual in UNITS - {"%", "m"} and not len(bare)
        wanted = usual if whole or _is_money(usual) else ""
    times, has_unit = found.multipliers, (found.units != "").to_numpy()
    factors = times.replace_strict(_MULTIPLIERS, return_dtype=pl.Float64).to_numpy()
    # One year is among the years, but a metre is not among the milliseconds.
    singular = wanted.removesuffix("s")
    spellings = [singular, f"{singular}s"] if len(singular) > 1 else [wanted]
    unread = has_unit & ~found.units.is_in(spellings).to_numpy()
    if known and _HOLDS_A_MULTIPLIER.search(unit):
        stored = column.words.str.to_lowercase().str.replace_all(r"[-+\d.,' ]", "") == unit
        unread, factors = ~stored.to_numpy(), np.ones_like(factors)
    read = column.origin.numbers.read(Grid(found.digits, column.lines[column.word_rows], 1))[:, 0]
    if (unread := unread | np.isnan(read)).any():
        unread &= ~_lack_their_number(column.words, wanted)
    if unread.any():
        raise _stray(column, unread, found, wanted)
    read = np.where(found.negative, -read, read) * factors
    values[column.word_rows] = read / np.where(has_unit & (wanted == "%"), 100, 1)
    without = np.append(bare, column.word_rows[~has_unit & (np.nan_to_num(read) != 0)])
    if wanted == "%":
        _refuse_bare_shares(column, values, without)
    elif wanted and not (known or _is_money(wanted)):
        _refuse_two_scales(column, values, without, column.word_rows[has_unit], wanted)
    if shared and len(bare):
        column.origin.numbers.note(
            f"Column {quoted(column.name)} has numbers without the {shared} of other rows in "
            f"training. Took 5 as 5, and not as 5{shared}."
        )
    if known:
        return values, form if unit or not wanted else wanted, False
    alike = not len(bare) and times.n_unique() == 1 and times[0]
    marked = (times != "").any() or found.negative.any()
    return values, f"{wanted}{TIMES}{alike}" if alike else wanted, bool(marked)


def _lack_their_number(words: pl.Series, unit: str) -> NDArray[np.bool_]:
    """A program that appends a unit to every value writes a blank as "null bhp", or "bhp"."""
    rest = words.str.to_lowercase().replace(_SIGNS).str.strip_suffix(unit).str.strip_prefix(unit)
    return rest.str.strip_chars().is_in(["", *BLANK_WORDS, *BLANK_IN_NUMBERS]).to_numpy()


def _stray(column: RawColumn, unread: NDArray[np.bool_], found: _Amounts, unit: str) -> InputError:
    found_unit, row = found.units[int(unread.argmax())], int(column.word_rows[unread.argmax()])
    if found_unit == "%" and not unit:
        return InputError(
            f"{column.place(row)} is a percentage, where plain numbers are expected. Write 15% as "
            "0.15, or as 15 if training did."
        )
    return column.stray(f"a number in {unit}" if found_unit and unit else "a number", unread)


def _refuse_bare_shares(
    column: RawColumn, values: NDArray[np.float64], rows: NDArray[np.int64]
) -> None:
    """A workbook or a frame holds 5% as the number 0.05."""
    largest = 0 if len(column.words) else 1 if column.origin.unit == "Line" else np.inf
    for row in rows[np.abs(values[rows]) > largest][:1].tolist():
        raise InputError(
            f"{column.place(row)} holds percentages, but {values[row]:g} has no % sign."
        )


def _refuse_two_scales(
    column: RawColumn,
    values: NDArray[np.float64],
    bare: NDArray[np.int64],
    marked: NDArray[np.int64],
    unit: str,
) -> None:
    """A number without the unit has it too if it lies among those that do: 500 beside 2 kg not."""
    sizes = np.abs(values)
    among = (sizes[bare] >= sizes[marked].min() / 2) & (sizes[bare] <= 2 * sizes[marked].max())
    for row in bare[~among | (unit == "m") | (len(bare) > len(marked))][:1].tolist():
        other = column.words[int(np.argmax(column.word_rows == marked[0]))]
        raise InputError(
            f"{column.place(row)}: {values[row]:.15g} has no unit, where {quoted(other)} has one, "
            "so they may be on different scales. Write the whole column in one form."
        )
