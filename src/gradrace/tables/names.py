"""Columns' and classes' names: when two spellings mean the same."""

import re
import unicodedata

_NUMBER = re.compile(
    r"(?:\+|(?P<minus>-))?(?:0(?=[0-9]))*+(?P<whole>[0-9]++)(?:\.(?P<part>[0-9]++))?"
)


def tidy_name(name: str) -> str:
    """Returns the name on one line, without control characters that a terminal would obey."""
    if name.isprintable():
        return " ".join(name.split())
    visible = (" " if unicodedata.category(c) == "Cc" else c for c in name)
    return " ".join("".join(visible).split())


def class_key(name: str) -> str:
    """Returns a key that is the same for spellings of one class.

    Those differ only in letter case or a final full stop, or are the same number.
    """
    key = plain_form(name).casefold()
    if not (number := _NUMBER.fullmatch(key)):
        return key
    return f"{number['minus'] or ''}{number['whole']}.{(number['part'] or '').rstrip('0')}"


def plain_form(name: str) -> str:
    """Returns the name without wide letters or a final full stop."""
    return unicodedata.normalize("NFKC", name).removesuffix(".")
