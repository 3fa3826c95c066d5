"""Which spellings of a category are one level, and in what order levels stand."""

import math
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from gradrace.tables.names import class_key, plain_form

# Levels with a single row are many if they hold this share of the rows.
_LONE_LEVELS = 0.002
BLANK_LEVEL = "(blank)"
# It stands for the rare values of a column in which most values differ, and for new ones.
POOLED_LEVEL = "(any other)"
# Nobody means two things by Yes and yes.
_TRUTHS = frozenset({"yes", "no", "true", "false"})
# To be a level of its own, a second spelling needs so many rows, and such a share of them.
_FEWEST_ROWS, _LEAST_SHARE = 3, 1 / 50
_WHOLE = re.compile(r"^(-?[0-9]+)\.0+$")


def usual_spellings(counts: Mapping[str, int]) -> dict[str, str]:
    """Returns the level that each spelling belongs to, with the levels in order.

    Like spellings join the commonest, unless two of them occur often: then the difference has a
    meaning, as in AA, Aa and aa.
    """
    alike: dict[str, list[str]] = {}
    for spelling in counts:
        alike.setdefault(class_key(spelling), []).append(spelling)
    usual = {}
    for key in sorted(alike, key=lambda key: _sort_key(key, alike[key][0])):
        spellings = alike[key]
        if len(spellings) == 1:
            usual[spellings[0]] = spellings[0]
        else:
            usual |= _levels_among(key, {spelling: counts[spelling] for spelling in spellings})
    return usual


def _levels_among(key: str, counts: dict[str, int]) -> dict[str, str]:
    """Returns the level of each spelling that has this key, given how many rows have each."""
    forms: dict[str, list[str]] = {}
    for spelling in sorted(counts, key=lambda name: -counts[name]):
        forms.setdefault(_form(spelling), []).append(spelling)
    sizes = sorted(sum(map(counts.__getitem__, spellings)) for spellings in forms.values())
    often = max(_FEWEST_ROWS, math.sqrt(sum(sizes)), _LEAST_SHARE * sum(sizes))
    if key in _TRUTHS or len(sizes) == 1 or sizes[-2] < often:
        return dict.fromkeys(counts, max(counts, key=counts.__getitem__))
    return {
        spelling: spellings[0] for _, spellings in sorted(forms.items()) for spelling in spellings
    }


def _form(spelling: str) -> str:
    """Returns the spelling without what never has a meaning: wide letters, a full stop, a .0."""
    return _WHOLE.sub(r"\1", plain_form(spelling))


def _sort_key(key: str, spelling: str) -> tuple[Any, ...]:
    """Sorts numbers first, then words, then the blank."""
    is_number = spelling.removeprefix("-").replace(".", "", 1).isdecimal() and spelling.isascii()
    return spelling == BLANK_LEVEL, not is_number, float(spelling) if is_number else 0, key


def has_lone_levels(lone: Any, rows: float) -> bool:
    """Returns whether many levels have one row. Then as many new rows have unseen levels."""
    return bool(lone >= max(_LONE_LEVELS * rows, 2))


class KnownLevels:
    """Finds a spelling among training's levels. Of several like it, the commonest wins."""

    def __init__(self, levels: Sequence[str], shares: Sequence[float] = ()) -> None:
        self.names, self._shares = levels, shares
        self._exact = {level: at for at, level in enumerate(levels)}

    @cached_property
    def _places_by_key(self) -> dict[str, list[int]]:
        places: dict[str, list[int]] = {}
        for at, level in enumerate(self.names):
            places.setdefault(class_key(level), []).append(at)
        return places

    def __contains__(self, spelling: object) -> bool:
        return spelling in self._exact

    def place(self, spelling: str) -> int:
        """Returns the level's place. One that training lacked gets the pooled level's, or -1."""
        if (at := self._exact.get(spelling)) is not None:
            return at
        alike = self._places_by_key.get(class_key(spelling))
        # Training may have had a long code only as a rounded number, as a workbook holds it.
        if not alike and spelling.isdecimal() and len(spelling) > 15:
            alike = self._places_by_key.get(class_key(repr(float(spelling))))
        if not alike:
            return self._exact.get(POOLED_LEVEL, -1)
        same_form = [at for at in alike if _form(self.names[at]) == _form(spelling)]
        return max(same_form or alike, key=lambda at: self._shares[at] if self._shares else 0)
