"""One message for all the columns that cannot be read, with options that are safe to paste."""

import shlex
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import polars as pl

from gradrace.base.errors import InputError

T = TypeVar("T")

_MOST_WORDS, _LONGEST_WORD, _MOST_COLUMNS = 12, 100, 12
_NUMERALS = (
    "zero|one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|\\w+teen|"
    "(twen|thir|for|fif|six|seven|eigh|nine)ty|hundred|thousand|million|dozen|half|"
    "inf|infinity|trace|many|few|several|low|medium|high|true|false|yes|no|free"
)
_LOOKS_LIKE_A_VALUE = (
    rf"(?i)^[^#].*\d|^\d|\p{{No}}|[∞<>≤≥]|^-?(({_NUMERALS})[- ]?)+$"
    r"|^[零〇一二两三四五六七八九十百千万亿半]|^(免费|[高中低多少])"
)


class StrayWords(InputError):
    """`option` settles the matter, if the words do not look like values."""

    option = ""

    @classmethod
    def of(cls, cause: str, words: pl.Series) -> "StrayWords":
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
        error.option = option
        return error

    def or_else(self, condition: str, option: str) -> "StrayWords":
        error = StrayWords(f"{self}\n{condition}, add {option}")
        error.option = self.option or option
        return error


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
    lines = [f"{len(errors):,} columns cannot be read.", *map(str, errors[:_MOST_COLUMNS])]
    if errors[_MOST_COLUMNS:]:
        lines.append(f"And {len(errors) - _MOST_COLUMNS:,} more.")
    options = [getattr(error, "option", "") for error in errors]
    if all(options):
        words = [word for option in options for word in shlex.split(option)]
        pairs = dict.fromkeys(zip(words[::2], words[1::2], strict=True))
        lines.append(f"For all of them at once, add {' '.join(map(shlex.join, pairs))}")
    return "\n".join(lines)
