"""Whole columns as they were read, before each is given a kind, and errors for stray words."""

from __future__ import annotations

import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import starmap
from typing import NamedTuple, TypeVar

import numpy as np
import polars as pl
from numpy.typing import NDArray

from gradrace.base.errors import InputError
from gradrace.base.messages import Plural, say
from gradrace.base.wording import quoted
from gradrace.tables.formats.cells import Indices
from gradrace.tables.formats.numbers import look_numeric
from gradrace.tables.formats.table import ColumnType, Origin, Part, joined_columns

# These mean "no value" in any column.
BLANK_WORDS = ("?", "na", "n/a", "#n/a", "nan", "null", "<na>", "nat")
# Among numbers or dates so do some more, which elsewhere may be a class, such as the - of +/-.
BLANK_IN_NUMBERS = (
    *BLANK_WORDS,
    *("-", "--", "—", "——", "–", "－", "/", ".", "..", "none", "\\n"),
    *("---", "...", "…", "(null)", "[null]", "(空)", "(跳过)"),
    *("未知", "不详", "不明", "缺失", "缺失值", "缺测", "空", "空值"),
    *("未填", "未填写", "未提供", "待定"),
    *(start + end for start in ("无", "暂无") for end in ("", "数据", "信息", "资料", "记录")),
)
_NO_CELLS = pl.Series([], dtype=pl.String), np.zeros(0, np.int64)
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


class Expected(NamedTuple):
    """How an error says what a cell should have been: alone, and with a sound cell as example."""

    alone: str
    with_example: str


NUMBER = Expected(
    "{place}: {word:quoted} is not a number.",
    "{place}: {word:quoted} is not a number like {example}.",
)
AMOUNT = Expected(
    "{place}: {word:quoted} is not a number in {unit}.",
    "{place}: {word:quoted} is not a number in {unit} like {example}.",
)
DATE = Expected(
    "{place}: {word:quoted} is not a date.",
    "{place}: {word:quoted} is not a date like {example}.",
)
DURATION = Expected(
    "{place}: {word:quoted} is not a duration.",
    "{place}: {word:quoted} is not a duration like {example}.",
)


def are_names(cells: pl.Series) -> NDArray[np.bool_]:
    """Returns which cells begin with a letter, and do not mean "no value"."""
    # No letter comes before A, and comparing is quicker than matching.
    flags = (cells >= "A").to_numpy().copy()
    if flags.any():
        words = cells.filter(flags)
        blank = words.str.to_lowercase().is_in(BLANK_IN_NUMBERS)
        flags[flags] = words.str.contains(r"^\p{L}") & ~blank
    return flags


@dataclass(frozen=True)
class RawColumn:
    """A column as it was read. Each cell is a number, a word or blank."""

    name: str
    # One for each row, with NaN where the cell is no number.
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
        """Returns the column with its codes as words, and no longer as numbers."""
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
        """Returns the column with these of its words made blank."""
        rows = self.word_rows[~blank.to_numpy()]
        return replace(self, words=self.words.filter(~blank), word_rows=rows)

    def among_numbers(self) -> RawColumn:
        """Returns the column without the words that mean "no value" among numbers or dates."""
        if not len(self.words):
            return self
        return self.without(self.words.str.to_lowercase().is_in(BLANK_IN_NUMBERS))

    def without_blanks(self) -> RawColumn:
        return self.without(self.words.str.to_lowercase().is_in(BLANK_WORDS))

    @property
    def is_mostly_words(self) -> bool:
        """Whether it has no number, and most of its cells no digit."""
        if not (len(self.words) and np.isnan(self.numbers[0]) and np.isnan(self.numbers).all()):
            return False
        sample = self.words.gather_every(len(self.words) // 500 + 1)
        sample = sample.filter(~sample.str.to_lowercase().is_in(BLANK_IN_NUMBERS))
        return all(2 * s.str.contains(r"\d").sum() < len(s) for s in (sample, sample.unique()))

    @property
    def is_empty(self) -> bool:
        no_numbers = np.isnan(self.numbers[0]) and np.isnan(self.numbers).all()
        return bool(no_numbers and self.words.unique().str.to_lowercase().is_in(BLANK_WORDS).all())

    def place(self, row: int) -> str:
        """Returns where a cell is, as in "Line 7, column 'a'"."""
        where = self.origin.place(int(self.lines[row]))
        return say("{row}, column {column:quoted}", row=where, column=self.name)

    def stray(
        self, expected: Expected, which: NDArray[np.bool_] | None = None, unit: str = ""
    ) -> StrayWords:
        """Returns the error for the words, or for some, in a column of numbers or dates."""
        words, rows = self.words, self.word_rows
        if which is not None:
            words, rows = words.filter(which), rows[which]
        example = self._sound_example(expected, which)
        template = expected.with_example if example else expected.alone
        place = self.place(int(rows[0]))
        cause = say(template, place=place, word=words[0], unit=unit, example=example)
        mark = self.origin.numbers.decimal
        if mark and look_numeric(words.head(1))[0]:
            cause = say(
                "{cause} The file is read with the decimal mark {mark!r}.", cause=cause, mark=mark
            )
        return StrayWords.of(cause, words)

    def _sound_example(self, expected: Expected, strays: NDArray[np.bool_] | None) -> str | None:
        """Returns a cell that could be read, as a message shows it."""
        is_number = ~np.isnan(self.numbers)
        if is_number.any():
            return f"{self.numbers[is_number.argmax()]:.15g}" if expected == NUMBER else None
        if strays is None or strays.all():
            return None
        return quoted(self.words[int(strays.argmin())])


@dataclass(frozen=True)
class RawTable:
    """The columns of a table that are in use, as they were read."""

    columns: list[RawColumn]
    # The columns' numbers side by side. Each column's `numbers` is a view of it.
    matrix: NDArray[np.float64]
    verbatim: list[pl.Series]


def read_columns(
    parts: Iterable[Part],
    origin: Origin,
    names: Sequence[str],
    positions: list[int],
    missing: Sequence[str],
) -> RawTable:
    """Joins blocks of rows into whole columns. The `missing` words and numbers become blanks."""
    if not positions:
        return RawTable([], np.zeros((0, 0)), joined_columns([part.verbatim for part in parts]))
    whole, is_code = _joined_with_blanks(parts, len(positions), missing)
    rows, columns = np.divmod(whole.word_places, len(positions))
    # One sort groups the text by column, with each column's words before its codes.
    groups = 2 * columns + is_code
    order = np.argsort(groups, kind="stable")
    ends = np.searchsorted(groups[order], np.arange(2 * len(positions) + 1)).tolist()
    texts, rows = whole.words.gather(order), rows[order]

    def cells(group: int) -> tuple[pl.Series, Indices]:
        first, end = ends[group : group + 2]
        return (texts.slice(first, end - first), rows[first:end]) if end > first else _NO_CELLS

    def column(place: int, position: int) -> RawColumn:
        words, word_rows = cells(2 * place)
        codes, code_rows = cells(2 * place + 1)
        return RawColumn(
            name=names[position],
            numbers=whole.numbers[:, place],
            words=words,
            word_rows=word_rows,
            lines=whole.lines,
            origin=origin,
            type=origin.type_of(position),
            codes=codes,
            code_rows=code_rows,
        )

    return RawTable(list(starmap(column, enumerate(positions))), whole.numbers, whole.verbatim)


def blank_words(missing: Sequence[str]) -> list[str]:
    """Returns the values of --missing in lower case, as cells are compared with them."""
    return [word.strip().lower() for word in missing]


def blank_numbers(missing: Sequence[str]) -> list[float]:
    """Returns the numbers among the values of --missing."""
    with_points = pl.Series(missing, dtype=pl.String).str.replace(",", ".")
    return with_points.cast(pl.Float64, strict=False).drop_nulls().to_list()


def _joined_with_blanks(
    parts: Iterable[Part], width: int, missing: Sequence[str]
) -> tuple[Part, NDArray[np.bool_]]:
    """Returns the parts as one without what is `missing`, and which of its words are codes."""
    is_single = isinstance(parts, list) and len(parts) == 1
    declared, placeholders = blank_words(missing), blank_numbers(missing)
    # A bytearray grows in place, where joining blocks at the end would need twice the memory.
    values, cells_before = bytearray(), 0
    lines, words, places, is_code, verbatim = [], [], [], [], []
    for part in parts:
        kept = ~(part.words.str.to_lowercase() if missing else part.words).is_in(declared)
        words.append(part.words.filter(kept))
        numbers, word_places = part.numbers, part.word_places[kept.to_numpy()]
        places.append(word_places + cells_before)
        is_code.append(~np.isnan(numbers[np.divmod(word_places, width)]))
        for blank in placeholders:
            numbers = np.where(numbers == blank, np.nan, numbers)
        if not is_single:
            values += numbers.tobytes()
        cells_before += numbers.size
        lines.append(part.lines)
        verbatim.append(part.verbatim)
    whole = Part(
        np.concatenate(lines),
        numbers if is_single else np.frombuffer(values).reshape(-1, width),
        pl.concat(words),
        np.concatenate(places),
        joined_columns(verbatim),
    )
    return whole, np.concatenate(is_code)


class StrayWords(InputError):
    """The error for words in a column of numbers or dates."""

    # The options that settle the matter, as a command has them. Empty if none would.
    option = ""
    # The message without any cure.
    cause = ""

    @classmethod
    def of(cls, cause: str, words: pl.Series) -> StrayWords:
        """Returns the error with its cure, which is --missing if the words may stand for blanks."""
        distinct = words.to_frame("word").unique(maintain_order=True).to_series()
        if not _may_be_blanks(distinct):
            mend = Plural("cells", "{cause} Mend the cell.", "{cause} Mend such cells.")
            return cls(mend, cause=cause, cells=len(words))
        option = " ".join(f"--missing {shlex.quote(word)}" for word in distinct)
        error = cls(
            "{cause} Mend the cell or, if it means that there is no value, add {option}",
            cause=cause,
            option=option,
        )
        error.option, error.cause = option, cause
        return error

    def or_else(self, cure: str, option: str) -> StrayWords:
        """Returns the error with a further cure, which is a template for the `option`."""
        error = StrayWords("{error}\n{cure}", error=self, cure=say(cure, option=option))
        error.option = self.option or option
        return error


def _may_be_blanks(words: pl.Series) -> bool:
    """Returns whether the distinct words are few, fit for a command line, and unlike values."""
    return (
        len(words) <= _MOST_WORDS
        and not words.str.contains(_LOOKS_LIKE_A_VALUE).any()
        and all(word.isprintable() and len(word) <= _LONGEST_WORD for word in words)
    )


@contextmanager
def needing_every_cell() -> Iterator[None]:
    """Takes back the offer of --missing, where a blank would be refused as well."""
    try:
        yield
    except StrayWords as error:
        if error.option:
            raise InputError("{cause} Mend the cell.", cause=error.cause) from None
        raise InputError(str(error)) from None


def read_all(columns: Iterable[Callable[[], T]]) -> list[T]:
    """Calls each column's reader, and raises one error that tells of all that failed."""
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
    """Returns the message for several columns, with options that cure them all if each has some."""
    lines = [say("{count:,} columns cannot be read.", count=len(errors))]
    lines += map(str, errors[:_MOST_ERRORS_SHOWN])
    if len(errors) > _MOST_ERRORS_SHOWN:
        lines.append(say("And {count:,} more.", count=len(errors) - _MOST_ERRORS_SHOWN))
    options = [error.option if isinstance(error, StrayWords) else "" for error in errors]
    if all(options):
        words = [word for option in options for word in shlex.split(option)]
        pairs = dict.fromkeys(zip(words[::2], words[1::2], strict=True))
        distinct = " ".join(map(shlex.join, pairs))
        lines.append(say("For all of them at once, add {options}", options=distinct))
    return "\n".join(lines)
