"""The columns' names, and which of them are the target and the features."""

import shlex
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from gradrace.results.errors import InputError, suggest
from gradrace.tables.layout import Layout
from gradrace.tables.names import name_key, tidy_name
from gradrace.tables.wording import listed, quoted

_INDEX_NAMES = ("", "Unnamed: 0")


@dataclass(frozen=True)
class Columns:
    """Every column's name, and the positions, from 0, that play each part."""

    names: list[str]
    target: int
    features: list[int]
    empty: list[int]
    dropped: list[int]

    def named(self, positions: Sequence[int]) -> list[str]:
        return [self.names[at] for at in positions]

    def drop_option(self, more: Sequence[int]) -> str:
        """The option that leaves these out as well, ready to paste into a shell."""
        # Commas separate the option's items, so a name that holds one goes by position.
        uses = Counter(self.names)
        items = [
            str(at + 1) if "," in name or name.startswith("-") or uses[name] > 1 else name
            for at in sorted({*self.dropped, *more})
            for name in [self.names[at]]
        ]
        return f"--drop {shlex.quote(','.join(items))}"


def choose_columns(
    layout: Layout,
    filled: NDArray[np.bool_],
    target: str | int | None,
    drop: Sequence[str | int],
    notes: list[str],
) -> Columns:
    """`filled` tells which columns hold anything."""
    header = layout.header or [""] * layout.width
    names = [tidy_name(name) or str(at + 1) for at, name in enumerate(header)]
    if filled.sum() < 2:
        raise InputError(
            "The file has only one column with values, and a target needs features beside it. "
            "If there are more, set --delimiter."
        )
    finder = _Finder(names, layout.header is not None)
    dropped = {finder.position(column, "--drop") for column in drop}
    target_at = None if target is None else finder.position(target, "--target")
    if target_at in dropped:
        raise InputError(f"--drop leaves out the target, {quoted(str(target))}. Take it off.")

    usable = [at for at in range(layout.width) if at not in dropped and at != target_at]
    empty = [at for at in usable if not filled[at]]
    usable = [at for at in usable if filled[at]]
    if layout.header and header[0] in _INDEX_NAMES and usable[:1] == [0]:
        del usable[0]
        notes.append("Left out the first column, a row index without a name.")
    if named_empty := [names[at] for at in empty if header[at]]:
        notes.append(f"Left out as empty: {listed(named_empty)}.")
    if target_at is None and usable:
        target_at = usable.pop()
        notes.append(f"Took the last column, {quoted(names[target_at])}, as the target.")
    if target_at is None or not usable:
        raise InputError("No column is left as a feature. Leave out fewer with --drop.")

    columns = Columns(names, target_at, usable, empty, sorted(dropped))
    _refuse_duplicates(columns)
    return columns


def _refuse_duplicates(columns: Columns) -> None:
    first_use: dict[str, int] = {}
    used = [columns.target, *columns.features]
    repeats = [at for at in used if first_use.setdefault(columns.names[at], at) != at]
    if repeats:
        names = list(dict.fromkeys(columns.named(repeats)))
        raise InputError(
            f"Several columns share a name: {listed(names)}. Rename them, or leave the repeats "
            f"out with {columns.drop_option(repeats)}"
        )


class _Finder:
    """Finds a column by its name, then by its name loosely typed, then by its position."""

    def __init__(self, names: list[str], has_header: bool) -> None:
        self._names = names
        self._has_header = has_header
        self._by_key: dict[str, list[int]] = {}
        for at, name in enumerate(names):
            self._by_key.setdefault(name_key(name), []).append(at)

    def position(self, column: str | int, option: str) -> int:
        typed = tidy_name(str(column))
        loose = self._by_key.get(name_key(typed), []) if isinstance(column, str) else []
        matches = [at for at in loose if self._names[at] == typed] or loose
        if len(matches) == 1:
            return matches[0]
        if matches:
            positions = " or ".join(str(at + 1) for at in matches[:10])
            raise InputError(
                f"{option} {quoted(typed)} fits several columns. Give a position: {positions}."
            )
        count = len(self._names)
        if typed.isdecimal() and len(typed) < 12 and 1 <= int(typed) <= count:
            return int(typed) - 1
        if typed.lstrip("-").isdecimal():
            cure = f"Positions run from 1 to {count}."
        elif self._has_header:
            cure = suggest(typed, self._names)
        else:
            cure = f"The file has no header: give a position from 1 to {count}, or set --header."
        raise InputError(f"{option}: there is no column {quoted(typed)}. {cure}")
