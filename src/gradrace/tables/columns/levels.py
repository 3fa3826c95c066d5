"""Which spellings of a category are one level, and in what order levels stand."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from gradrace.tables.names import class_key, plain_form

_LONE_LEVELS = 0.002
BLANK_LEVEL = "(blank)"
# It stands for the rare values of a column in which most values differ, and for new ones.
POOLED_LEVEL = "(any other)"
# Nobody means two things by Yes and yes.
_TRUTHS = frozenset({"yes", "no", "true", "false"})
_FEWEST_ROWS, _LEAST_SHARE = 3, 1 / 50
_WHOLE = re.compile(r"^(-?[0-9]+)\.0+$")


def usual_spellings(counts: Mapping[str, int]) -> dict[str, str]:
    """The level that each spelling belongs to, with the levels in order.

    Like spellings join the commonest, unless two of them occur often: then the difference has a
    meaning, as in AA, Aa and aa.
    """
    alike: dict[str, list[str]] = {}
    for spelling in counts:
        alike.setdefault(class_key(spelling), []).append(spelling)
    usual = {}
    for key in sorted(alike, key=lambda key: _order(key, alike[key][0])):
        if len(spellings := alike[key]) == 1:
            usual[spellings[0]] = spellings[0]
        else:
            usual |= _among(key, {spelling: counts[spelling] for spelling in spellings})
    return usual


def _among(key: str, counts: dict[str, int]) -> dict[str, str]:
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
    """Without what never has a meaning: wide letters, a final full stop, the .0 of a float."""
    return _WHOLE.sub(r"\1", plain_form(spelling))


def _order(key: str, spelling: str) -> tuple[Any, ...]:
    """Numbers, then words, then the blank."""
    is_number = spelling.removeprefix("-").replace(".", "", 1).isdecimal() and spelling.isascii()
    return spelling == BLANK_LEVEL, not is_number, float(spelling) if is_number else 0, key


def has_lone_levels(lone: Any, rows: float) -> bool:
    """Whether many levels have one row. About as large a share of new rows has unknown levels."""
    return bool(lone >= max(_LONE_LEVELS * rows, 2))


class KnownLevels:
    """Finds a spelling among training's levels. Of several that are like it, the commonest."""

    def __init__(self, levels: Sequence[str], shares: Sequence[float] = ()) -> None:
        self.names, self._shares = levels, shares
        self._exact = {level: at for at, level in enumerate(levels)}
        self._alike: dict[str, list[int]] = {}

    def __contains__(self, spelling: object) -> bool:
        return spelling in self._exact

    def place(self, spelling: str) -> int:
        """A level that training lacked gets the place of the pooled one, or else -1."""
        if (at := self._exact.get(spelling)) is not None:
            return at
        if not self._alike:
            alike: dict[str, list[int]] = {}
            for at, level in enumerate(self.names):
                alike.setdefault(class_key(level), []).append(at)
            self._alike = alike
        places = self._alike.get(class_key(spelling))
        # Training may have had a long code only as a rounded number, as a workbook holds it.
        if not places and spelling.isdecimal() and spelling[15:]:
            places = self._alike.get(class_key(repr(float(spelling))))
        same = [at for at in places or () if _form(self.names[at]) == _form(spelling)]
        other = self._exact.get(POOLED_LEVEL, -1)
        return max(same or places or [other], key=lambda at: sum(self._shares[at : at + 1]))
