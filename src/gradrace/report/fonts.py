"""A font for letters that Matplotlib's own lacks, such as Chinese."""

import contextlib
import warnings
from functools import cache

from matplotlib import font_manager, rcParams
from matplotlib.ft2font import FT2Font

_LIKELY = ("cjk", "wqy", "msyh", "simhei", "pingfang", "hiragino", "heiti", "sourcehan", "unicode")


def families_for(text: str) -> list[str]:
    usual = font_manager.get_font(font_manager.findfont(font_manager.FontProperties()))
    missing = {c for c in text if c.isprintable() and not usual.get_char_index(ord(c))}
    extra = _family_with("".join(sorted(missing))) if missing else []
    return [*rcParams["font.family"], *extra]


@cache
def _family_with(letters: str) -> list[str]:
    """Asks the system, since Matplotlib's own list is as old as its first use."""
    paths = sorted(font_manager.findSystemFonts(), key=_rank)
    best, found = 0, []
    for path in paths:
        with contextlib.suppress(OSError, RuntimeError, NotImplementedError):
            font = FT2Font(path)
            if (count := sum(bool(font.get_char_index(ord(c))) for c in letters)) > best:
                font_manager.fontManager.addfont(path)
                best, found = count, [font.family_name]
        if best == len(letters):
            return found
    _say_once()
    return found


def _rank(path: str) -> tuple[bool, bool, str]:
    name = path.lower()
    return not any(hint in name for hint in _LIKELY), "bold" in name or "serif" in name, name


@cache
def _say_once() -> None:
    warnings.warn(
        "No installed font has all the letters in this figure. For Chinese, install Noto Sans CJK "
        "(on Debian or Ubuntu: apt install fonts-noto-cjk).",
        stacklevel=2,
    )
