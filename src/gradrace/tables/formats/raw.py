"""Whole columns as they were read, before each is given a kind, and errors for stray words."""

from __future__ import annotations

import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np
import polars as pl
from numpy.typing import NDArray

from gradrace.base.errors import InputError
from gradrace.base.wording import quoted
from gradrace.tables.formats.cells import Indices
from gradrace.tables.formats.numbers import look_numeric
from gradrace.tables.formats.table import ColumnType, Origin, Part, joined_columns

# These mean "no value" in any column. The second kind can also be a class, such as the - of +/-.
BLANK_WORDS = ("?", "na", "n/a", "#n/a", "nan", "null", "<na>", "nat")
BLANK_IN_NUMBERS = (
    *("-", "--", "—", "——", "–", "－", "/", ".", "..", "none", "\\n"),
    *("---", "...", "…", "(null)", "[null]", "(空)", "(跳过)"),
    *("未知", "不详", "不明", "缺失", "缺失值", "缺测", "空", "空值"),
    *("未填", "未填写", "未提供", "待定"),
    *(start + end for start in ("无", "暂无") for end in ("", "数据", "信息", "资料", "记录")),
)
_NONE = pl.Series([], dtype=pl.String), np.zeros(0, np.int64)
T = TypeVar("T")

_MOST_WORDS, _LONGEST_WORD, _MOST_ERRORS_SHOWN = 12, 100, 12
_NUMERALS = (
    "zero|one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|\\w+teen|"
    "(twen|thir|for|fif|six|seven|eigh|nine)ty|hundred|thousand|million|dozen|half|"
    "inf|infinity|trace|many|few|several|low|medium|high|true|false|yes|no|free"
)
_LOOKS_LIKE_A_VALUE = (
    rf"(?i)^[^#].*\d|^\d|\p{{No}}|[∞<>≤≥]|^-?(({_NUMERALS})[- ]?)+$"
    r"|^[零〇一二两三四五六七八九十百千万亿半]|^(免费|[高中低多少])"
)


def are_names(cells: pl.Series) -> NDArray[np.bool_]:
    """Which cells begin with a letter, and do not mean "no value"."""
    # No letter comes before A, and comparing is quicker than matching.
    flags = (cells >= "A").to_numpy().copy()
    if flags.any():
        words = cells.filter(flags)
        blank = words.str.to_lowercase().is_in(BLANK_WORDS + BLANK_IN_NUMBERS)
        flags[flags] = words.str.contains(r"^\p{L}") & ~blank
    return flags


@dataclass(frozen=True)
class RawColumn:
    """Each cell is a number, a word or blank."""

    name: str
    numbers: NDArray[np.float64]
    words: pl.Series
    word_rows: Indices
    lines: Indices
    origin: Origin
    type: ColumnType
    # Numbers as they were typed, where they may be codes: 007, 3.10, or one too long for a float.
    codes: pl.Series
    code_rows: Indices

    def with_codes(self) -> RawColumn:
        """The column with its codes as words."""
        if not len(self.codes):
            return self
        codes = self.codes.str.replace(self.origin.numbers.decimal or ".", ".", literal=True)
        plain = codes.str.contains(r"^[-+]?[0-9]+(\.[0-9]+)?$").to_numpy()
        kept = plain & ~np.isnan(self.numbers[self.code_rows])
        numbers, rows = self.numbers.copy(), self.code_rows[kept]
        numbers[rows] = np.nan
        words, rows = pl.concat([self.words, codes.filter(kept)]), np.append(self.word_rows, rows)
        return replace(self, numbers=numbers, words=words, word_rows=rows)

    def without(self, blank: pl.Series) -> RawColumn:
        rows = self.word_rows[~blank.to_numpy()]
        return replace(self, words=self.words.filter(~blank), word_rows=rows)

    def among_numbers(self) -> RawColumn:
        """The column without the words that mean "no value" among numbers or dates."""
        if not len(self.words):
            return self
        return self.without(self.words.str.to_lowercase().is_in(BLANK_WORDS + BLANK_IN_NUMBERS))

    def without_blanks(self) -> RawColumn:
        return self.without(self.words.str.to_lowercase().is_in(BLANK_WORDS))

    @property
    def is_mostly_words(self) -> bool:
        """Whether it has no number, and most of its cells no digit."""
        if not (len(self.words) and np.isnan(self.numbers[0]) and np.isnan(self.numbers).all()):
            return False
        sample = self.words.gather_every(len(self.words) // 500 + 1)
        sample = sample.filter(~sample.str.to_lowercase().is_in(BLANK_WORDS + BLANK_IN_NUMBERS))
        return all(2 * s.str.contains(r"\d").sum() < len(s) for s in (sample, sample.unique()))

    @property
    def is_empty(self) -> bool:
        no_numbers = np.isnan(self.numbers[0]) and np.isnan(self.numbers).all()
        return bool(no_numbers and self.words.unique().str.to_lowercase().is_in(BLANK_WORDS).all())

    def place(self, row: int) -> str:
        return f"{self.origin.place(int(self.lines[row]))}, column {quoted(self.name)}"

    def stray(self, wanted: str, which: NDArray[np.bool_] | None = None) -> StrayWords:
        """The error for words, or for some of them, in a column of numbers or dates."""
        words, rows = self.words, self.word_rows
        if which is not None:
            words, rows = words.filter(which), rows[which]
        cause = f"{self.place(int(rows[0]))}: {quoted(words[0])} is not {wanted}"
        if not np.isnan(self.numbers).all():
            other = self.numbers[np.isnan(self.numbers).argmin()]
            cause += f" like {other:.15g}" if wanted == "a number" else ""
        elif which is not None and not which.all():
            cause += f" like {quoted(self.words[int(which.argmin())])}"
        if look_numeric(words.head(1))[0] and (mark := self.origin.numbers.decimal):
            cause += f", where the file is read with the decimal mark {mark!r}"
        return StrayWords.of(f"{cause}.", words)


@dataclass(frozen=True)
class RawTable:
    columns: list[RawColumn]
    # The columns' numbers side by side; theirs are views of it.
    matrix: NDArray[np.float64]
    verbatim: list[pl.Series]


def read_columns(
    parts: Iterable[Part],
    origin: Origin,
    names: Sequence[str],
    positions: list[int],
    missing: Sequence[str],
) -> RawTable:
    if not positions:
        return RawTable([], np.zeros((0, 0)), joined_columns([part.verbatim for part in parts]))
    alone = isinstance(parts, list) and len(parts) == 1
    # A bytearray grows in place, where joining blocks at the end would need twice the memory.
    values, lines, words, places, coded, typed = bytearray(), [], [], [], [], []
    blanks = [word.strip().lower() for word in missing]
    marks = pl.Series(missing, dtype=pl.String).str.replace(",", ".").cast(pl.Float64, strict=False)
    for part in parts:
        kept = ~(part.words.str.to_lowercase() if blanks else part.words).is_in(blanks)
        words.append(part.words.filter(kept))
        numbers, word_places = part.numbers, part.word_places[kept.to_numpy()]
        places.append(word_places + len(values) // 8)
        coded.append(~np.isnan(numbers[np.divmod(word_places, len(positions))]))
        for mark in marks.drop_nulls():
            numbers = np.where(numbers == mark, np.nan, numbers)
        if not alone:
            values += numbers.tobytes()
        lines.append(part.lines)
        typed.append(part.verbatim)
    matrix = numbers if alone else np.frombuffer(values).reshape(-1, len(positions))
    all_lines = np.concatenate(lines)
    rows, owners = np.divmod(np.concatenate(places), len(positions))
    # Each column's words, and then its codes.
    owners = 2 * owners + np.concatenate(coded)
    order = np.argsort(owners, kind="stable")
    ends = np.searchsorted(owners[order], np.arange(2 * len(positions) + 1)).tolist()
    by_column, rows = pl.concat(words).gather(order), rows[order]

    def cells(owner: int) -> tuple[pl.Series, Indices]:
        first, end = ends[owner : owner + 2]
        return (by_column.slice(first, end - first), rows[first:end]) if end > first else _NONE

    columns = []
    for place, at in enumerate(positions):
        content = names[at], matrix[:, place], *cells(2 * place), all_lines
        columns.append(RawColumn(*content, origin, origin.type_of(at), *cells(2 * place + 1)))
    return RawTable(columns, matrix, joined_columns(typed))


class StrayWords(InputError):
    """`option` settles the matter, if the words do not look like values."""

    option = ""
    # The message without any cure.
    cause = ""

    @classmethod
    def of(cls, cause: str, words: pl.Series) -> StrayWords:
        distinct = words.to_frame("word").unique(maintain_order=True).to_series()
        offered = distinct.head(_MOST_WORDS + 1).to_list()
        if (
            offered[_MOST_WORDS:]
            or distinct.str.contains(_LOOKS_LIKE_A_VALUE).any()
            or not all(word.isprintable() and len(word) <= _LONGEST_WORD for word in offered)
        ):
            return cls(f"{cause} Mend {'such cells' if len(words) > 1 else 'the cell'}.")
        option = " ".join(f"--missing {shlex.quote(word)}" for word in offered)
        error = cls(f"{cause} Mend the cell or, if it means that there is no value, add {option}")
        error.option, error.cause = option, cause
        return error

    def or_else(self, condition: str, option: str) -> StrayWords:
        error = StrayWords(f"{self}\n{condition}, add {option}")
        error.option = self.option or option
        return error


@contextmanager
def needing_every_cell() -> Iterator[None]:
    """Takes back the offer of --missing, where a blank would be refused as well."""
    try:
        yield
    except StrayWords as error:
        raise InputError(f"{error.cause} Mend the cell." if error.option else str(error)) from None


def read_all(columns: Iterable[Callable[[], T]]) -> list[T]:
    results, errors = [], []
    for read in columns:
        try:
            results.append(read())
        except InputError as error:
            errors.append(error)
    if errors:
        raise errors[0] if len(errors) == 1 else InputError(_together(errors))
    return results


def _together(errors: Sequence[InputError]) -> str:
    lines = [f"{len(errors):,} columns cannot be read.", *map(str, errors[:_MOST_ERRORS_SHOWN])]
    if errors[_MOST_ERRORS_SHOWN:]:
        lines.append(f"And {len(errors) - _MOST_ERRORS_SHOWN:,} more.")
    options = [getattr(error, "option", "") for error in errors]
    if all(options):
        words = [word for option in options for word in shlex.split(option)]
        pairs = dict.fromkeys(zip(words[::2], words[1::2], strict=True))
        lines.append(f"For all of them at once, add {' '.join(map(shlex.join, pairs))}")
    return "\n".join(lines)
