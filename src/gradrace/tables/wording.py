"""A file's contents inside messages: short, and safe to print on a terminal."""

from collections.abc import Sequence

_MOST_CHARACTERS = 40
_MOST_ITEMS = 12


def quoted(text: str) -> str:
    return repr(text if len(text) <= _MOST_CHARACTERS else text[:_MOST_CHARACTERS] + "...")


def listed(texts: Sequence[str]) -> str:
    shown = ", ".join(quoted(text) for text in texts[:_MOST_ITEMS])
    return shown if len(texts) <= _MOST_ITEMS else f"{shown} and {len(texts) - _MOST_ITEMS} more"
