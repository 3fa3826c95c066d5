"""Options that a refusal offers for a column that cannot be read. Each must lead to a fit."""

import re
import shlex

import numpy as np

from gradrace.base.errors import InputError
from gradrace.tables.columns.kinds import as_categories
from gradrace.tables.formats.raw import RawColumn, StrayWords
from gradrace.tables.formats.table import Columns


def as_argument(columns: Columns, at: int) -> str:
    """Returns how a command names the column: by position if its name would be misread."""
    name = columns.names[at]
    # An option's names are split at commas.
    plain = not re.search("[,，]", name) and columns.named(name) == [at]
    return shlex.quote(name) if plain else str(at + 1)


def with_feature_cure(
    error: StrayWords, column: RawColumn, argument: str, others_remain: bool
) -> StrayWords:
    """Adds --categorical to the error if the values repeat, or else --drop if that is needed."""
    if _repeats(column):
        return error.or_else(
            "If the column holds categories, add {option}", f"--categorical {argument}"
        )
    if others_remain and not error.option:
        return error.or_else("To do without the column, add {option}", f"--drop {argument}")
    return error


def with_target_cure(error: StrayWords, column: RawColumn) -> StrayWords:
    """Adds --task classification to the error if the target may hold classes."""
    # A measured target with a cell such as <0.05 must not become classes.
    if _repeats(column) and not np.nan_to_num(column.numbers % 1).any():
        return error.or_else("If the target holds classes, add {option}", "--task classification")
    return error


def _repeats(column: RawColumn) -> bool:
    categories = as_categories(column)
    return 2 * len(categories.levels) <= int(categories.level_counts().sum())


def refuse_duplicates(columns: Columns, used: list[int]) -> None:
    """Refuses columns that share a name. The target comes first in `used`, so it is no repeat."""
    first_use: dict[str, int] = {}
    for at in used:
        first_use.setdefault(columns.names[at], at)
    repeats = [at for at in used if first_use[columns.names[at]] != at]
    if not repeats:
        return
    names = list(dict.fromkeys(columns.names[at] for at in repeats))
    if len(first_use) < 2:
        raise InputError("Several columns share a name: {names:quoted}. Rename them.", names=names)
    raise InputError(
        "Several columns share a name: {names:quoted}. Rename them, or leave the repeats out with "
        "--drop {positions}",
        names=names,
        positions=",".join(str(at + 1) for at in repeats),
    )
