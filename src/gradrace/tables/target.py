"""Gathers the target, as numbers or as class names."""

import re
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from gradrace.results.errors import InputError
from gradrace.tables.cells import Grid
from gradrace.tables.features import BadCell
from gradrace.tables.names import class_key, tidy_name
from gradrace.tables.numbers import MISSING_WORDS, look_numeric
from gradrace.tables.wording import listed, quoted

MOST_CLASSES = 50_000
MOST_CLASS_NAME_CHARACTERS = 200
_MOST_CLASSES_LIKE_NUMBERS = 10

# Numbers with a currency sign, per cent, brackets or a trailing minus; and with a unit.
_DECORATED = re.compile(r"[-+(]?[$€£¥]? ?-?\d[\d.,' ]*[%$€£¥)-]?")
_WITH_UNIT = re.compile(r"[-+]?\d[\d.,' ]*[^\d]{0,8}")


class NumericTarget:
    def __init__(self, name: str) -> None:
        self._name = name
        self._values = bytearray()

    def add(self, grid: Grid, cells: pl.Series, values: NDArray[np.float64]) -> None:
        bad = np.isnan(values)
        if bad.any():
            row = int(bad.argmax())
            raise _bad_target(BadCell(int(grid.lines[row]), cells[row]), self._name)
        self._values += values.tobytes()

    def finish(self, notes: list[str]) -> NDArray[Any]:
        return np.frombuffer(self._values, dtype=np.float64)


class ClassTarget:
    def __init__(self, name: str) -> None:
        self._name = name
        self._codes: list[NDArray[np.int32]] = []
        self._code_of: dict[str, int] = {}
        self._first_word: BadCell | None = None

    def add(self, grid: Grid, cells: pl.Series, values: NDArray[np.float64]) -> None:
        if (cells == "").any():
            row = (cells == "").arg_true()[0]
            raise _bad_target(BadCell(int(grid.lines[row]), ""), self._name)
        if self._first_word is None:
            row = int(np.isnan(values).argmax())
            self._first_word = BadCell(int(grid.lines[row]), cells[row])
        spellings = cells.unique(maintain_order=True).to_list()
        codes = [self._code_of.setdefault(name, len(self._code_of)) for name in spellings]
        too_long = max(map(len, spellings)) > MOST_CLASS_NAME_CHARACTERS
        if too_long or len(self._code_of) > MOST_CLASSES:
            raise InputError(
                f"Column {quoted(self._name)} is neither numbers nor class names: the limits are "
                f"{MOST_CLASSES:,} classes, with names of {MOST_CLASS_NAME_CHARACTERS} characters. "
                "Choose another column with --target."
            )
        self._codes.append(cells.replace_strict(spellings, codes, return_dtype=pl.Int32).to_numpy())

    def finish(self, notes: list[str]) -> NDArray[Any]:
        codes = np.concatenate(self._codes)
        spellings = [tidy_name(name) for name in self._code_of]
        counts = np.bincount(codes)
        if self._first_word and _are_spoilt_numbers(spellings, counts):
            raise _bad_target(self._first_word, self._name)

        usual: dict[str, str] = {}
        for code in np.argsort(-counts, kind="stable"):
            usual.setdefault(class_key(spellings[code]), spellings[code])
        names = [usual[class_key(spelling)] for spelling in spellings]
        if merged := sorted(set(spellings) - set(names)):
            notes.append(f"Joined classes that differ only in case or form: {listed(merged)}.")
        if missing := [name for key, name in usual.items() if key in MISSING_WORDS]:
            notes.append(f"Kept as a class, though it may mark a missing value: {listed(missing)}.")
        return np.array(names)[codes]


def start_target(name: str, cells: pl.Series) -> NumericTarget | ClassTarget:
    """The kind of target that the first rows show. Blanks and words like NA count for neither."""
    silent = cells.str.to_lowercase().is_in(["", *MISSING_WORDS]).sum()
    numbers = int(look_numeric(cells).sum())
    is_text = len(cells) - silent - numbers > numbers
    return ClassTarget(name) if is_text else NumericTarget(name)


def _are_spoilt_numbers(spellings: list[str], counts: NDArray[np.int64]) -> bool:
    numeric = look_numeric(pl.Series(spellings))
    if 2 * counts[numeric].sum() >= counts.sum() or 2 * numeric.sum() > len(spellings):
        return True
    if all(_DECORATED.fullmatch(spelling) for spelling in spellings):
        return True
    are_measures = len(spellings) > _MOST_CLASSES_LIKE_NUMBERS or "." in "".join(spellings)
    return are_measures and all(_WITH_UNIT.fullmatch(spelling) for spelling in spellings)


def _bad_target(cell: BadCell, name: str) -> InputError:
    return InputError(
        f"{cell.describe(name)} It is the target: mend or remove that line, or choose another "
        f"column with --target.{cell.decimal_hint()}"
    )
