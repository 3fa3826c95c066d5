"""The spellings of levels and of blanks that an exported model knows.

ONNX can lower a text's case only through a locale, which many servers lack, and cannot trim it.
So the graph looks each text up as it is, in a table that lists the usual variants.
"""

from collections.abc import Iterable, Sequence
from itertools import chain

import numpy as np

from gradrace.tables.columns.encoding import ColumnEncoding
from gradrace.tables.columns.levels import BLANK_LEVEL, POOLED_LEVEL
from gradrace.tables.formats.raw import BLANK_IN_NUMBERS, BLANK_WORDS, blank_numbers, blank_words
from gradrace.tables.names import class_key, plain_form, tidy_name

# Rarer levels than these are known by their exact spelling alone, which keeps the file small.
_MOST_VARIED_LEVELS = 10_000
# These are blanks as pandas and spreadsheets write them, which no change of case would give.
_MIXED_CASE_BLANKS = ("NaN", "NaT")


def blank_dates(missing: Sequence[str]) -> list[str]:
    """Returns the spellings that stand for a blank among dates."""
    words = _variants(["", *BLANK_IN_NUMBERS, *_MIXED_CASE_BLANKS, *missing])
    return [padded for word in words for padded in _with_spaces(word)]


def level_places(column: ColumnEncoding, missing: Sequence[str]) -> tuple[dict[str, int], int]:
    """Returns the place of each known spelling among the levels, and that of any other.

    The place after the last level stands for a level that training lacked.
    """
    levels, places = column.levels, column.width + 1
    declared = {*blank_words(missing), *_variants(map(repr, blank_numbers(missing)))}

    def place(word: str) -> int:
        is_usual_blank = word.lower() in BLANK_WORDS and word not in levels
        is_blank = not word or is_usual_blank or word.lower() in declared
        # The reader's -1 for an unseen level becomes the last place.
        return levels.place(BLANK_LEVEL if is_blank else tidy_name(word)) % places

    commonest = np.argsort(np.negative(column.fills), kind="stable")[:_MOST_VARIED_LEVELS]
    blanks = "", *BLANK_WORDS, *_MIXED_CASE_BLANKS, *missing, *sorted(declared)
    table = {level: at for at, level in enumerate(column.parts)}
    for word in _variants(chain(blanks, (column.parts[at] for at in commonest))):
        table |= dict.fromkeys(_with_spaces(word), place(word))
    return table, levels.place(POOLED_LEVEL) % places


def _variants(words: Iterable[str]) -> list[str]:
    """Returns the words in the usual letter cases, and numbers also as a program prints them."""
    variants = []
    for word in map(str.strip, words):
        # The key of 7, 007 and 7.0 is "7.", and that of 3.10 is "3.1".
        key = class_key(word)
        variants += [word, word.lower(), word.upper(), word.title(), word.capitalize()]
        variants += [plain_form(word), *([key[:-1], f"{key}0"] if key.endswith(".") else [key])]
    return list(dict.fromkeys(map(str.strip, variants)))


def _with_spaces(word: str) -> list[str]:
    return [word, f" {word}", f"{word} ", f" {word} "]
