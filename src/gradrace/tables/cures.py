"""Options that a refusal offers for a column that cannot be read. Each must lead to a fit."""

import re
import shlex

import numpy as np

from gradrace.base.errors import InputError
from gradrace.base.wording import quoted_list
from gradrace.tables.columns.kinds import as_categories
from gradrace.tables.formats.raw import RawColumn, StrayWords
from gradrace.tables.formats.table import Columns


def as_argument(columns: Columns, at: int) -> str:
    """How a command names the column. An option's names are split at commas."""
    name = columns.names[at]
    plain = not re.search("[,，]", name) and columns.named(name) == [at]
    return shlex.quote(name) if plain else str(at + 1)


def with_feature_cure(
    error: StrayWords, column: RawColumn, argument: str, others_remain: bool
) -> StrayWords:
    if _repeats(column):
        return error.or_else("If the column holds categories", f"--categorical {argument}")
    if others_remain and not error.option:
        return error.or_else("To do without the column", f"--drop {argument}")
    return error


def with_target_cure(error: StrayWords, column: RawColumn) -> StrayWords:
    # A measured target with a cell such as <0.05 must not become classes.
    if _repeats(column) and not np.nan_to_num(column.numbers % 1).any():
        return error.or_else("If the target holds classes", "--task classification")
    return error


def _repeats(column: RawColumn) -> bool:
    categories = as_categories(column)
    return 2 * len(categories.levels) <= int(categories.level_counts().sum())


def refuse_duplicates(columns: Columns, used: list[int]) -> None:
    """The target comes first in `used`."""
    first_use: dict[str, int] = {}
    if not (repeats := [at for at in used if first_use.setdefault(columns.names[at], at) != at]):
        return
    names = quoted_list(list(dict.fromkeys(columns.names[at] for at in repeats)))
    if len(first_use) < 2:
        raise InputError(f"Several columns share a name: {names}. Rename them.")
    raise InputError(
        f"Several columns share a name: {names}. Rename them, or leave the repeats out with "
        f"--drop {','.join(str(at + 1) for at in repeats)}"
    )
