"""When two spellings of a column's or a class's name mean the same."""

import unicodedata


def tidy_name(name: str) -> str:
    """The name on one line, without control characters that a terminal would obey."""
    visible = (" " if unicodedata.category(c) == "Cc" else c for c in name)
    return " ".join("".join(visible).split())


def name_key(name: str) -> str:
    """Columns with one key differ only in letter case, spaces and underscores."""
    return "".join(_folded(name).replace("_", " ").split())


def class_key(name: str) -> str:
    """Classes with one key differ only in letter case, leading zeros or a final full stop."""
    key = _folded(name).removesuffix(".")
    return key.lstrip("0") or "0" if key.isdecimal() else key


def _folded(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold()
