"""Finds fonts that have the letters of a user's text, for Matplotlib."""

import contextlib
import warnings
from functools import cache
from typing import Any

from matplotlib import font_manager, rcParams
from matplotlib.ft2font import FT2Font

from gradrace.base.messages import say

# Fonts whose files have these in their names are tried first, as they often have Chinese.
_LIKELY = ("cjk", "wqy", "msyh", "simhei", "pingfang", "hiragino", "heiti", "sourcehan", "unicode")


class MissingFontWarning(UserWarning):
    """No installed font can draw some letters of a figure."""


def text_style(text: str, **style: Any) -> dict[str, Any]:
    """Returns Matplotlib keywords that draw all of the text's letters, and none as mathematics."""
    return {"parse_math": False, "usetex": False, "fontfamily": _families_for(text), **style}


def _families_for(text: str) -> list[str]:
    usual = font_manager.get_font(font_manager.findfont(font_manager.FontProperties()))
    missing = {c for c in text if c.isprintable() and not usual.get_char_index(ord(c))}
    extra = _family_with("".join(sorted(missing))) if missing else []
    return [*rcParams["font.family"], *extra]


@cache
def _family_with(letters: str) -> list[str]:
    """Returns the family that has the most of these letters, in a list that may be empty.

    It asks the system, since Matplotlib's own list of fonts is as old as its first use.
    """
    best, found = 0, []
    for path in sorted(font_manager.findSystemFonts(), key=_search_order):
        with contextlib.suppress(OSError, RuntimeError, NotImplementedError):
            font = FT2Font(path)
            count = sum(bool(font.get_char_index(ord(c))) for c in letters)
            if count > best:
                font_manager.fontManager.addfont(path)
                best, found = count, [font.family_name]
        if best == len(letters):
            return found
    _warn_once()
    return found


def _search_order(path: str) -> tuple[bool, bool, str]:
    name = path.lower()
    return not any(hint in name for hint in _LIKELY), "bold" in name or "serif" in name, name


@cache
def _warn_once() -> None:
    message = say(
        "No installed font has all the letters in this figure. For Chinese, install Noto Sans CJK "
        "(on Debian or Ubuntu: apt install fonts-noto-cjk)."
    )
    warnings.warn(message, MissingFontWarning, stacklevel=2)
