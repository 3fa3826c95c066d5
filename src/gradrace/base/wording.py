"""Numbers and lists as they appear in sentences and in JSON, and text for a terminal.

The terminal has 80 columns, of which a Chinese character takes two.
"""

import math
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from gradrace.base.language import ENGLISH, language

MOST_LISTED = 16
WIDTH = 80
_GAP = "  "
_MOST_CHARACTERS, _MOST_ITEMS = 40, 12
# Chinese characters, and the marks that may not end a line and that may not begin one.
_HAN, _OPENING, _CLOSING = "[\u3400-\u9fff]", "“（《", "，。、；：！？）》”…"
_MARK = f"[{_OPENING}{_CLOSING}]"
_NEEDS_NO_SPACE = re.compile(f"{_HAN}{_HAN}|{_MARK}.|.{_MARK}")
_SPACE_TO_BREAK_AT = "(?<! =) (?!= )"
_CHINESE_BREAK = f"(?:(?<={_HAN}|[{_CLOSING}])|(?=[{_OPENING}]))(?<![ {_OPENING}])(?![ {_CLOSING}])"


class Punctuation(NamedTuple):
    """What a language puts between the items of a list. `more` ends a list that was cut."""

    item: str
    clause: str
    semicolon: str
    both: str
    either: str
    more: str


_PUNCTUATION = {
    ENGLISH: Punctuation(", ", ", ", "; ", " and ", " or ", " and {count} more"),
    "zh": Punctuation("、", "，", "；", " 和 ", " 或 ", "及另外 {count} 个"),
}


def punctuation() -> Punctuation:
    """Returns the punctuation of the present language."""
    return _PUNCTUATION[language()]


def run_together(pieces: Iterable[str]) -> str:
    """Returns the pieces as one text.

    Chinese sets a space beside a Latin word or a number, but none between its own characters or
    beside its marks. So where two pieces meet, such a space is dropped.
    """
    if language() == ENGLISH:
        return "".join(pieces)
    text = ""
    for piece in pieces:
        before, after = text.removesuffix(" "), piece.removeprefix(" ")
        text = before + after if _NEEDS_NO_SPACE.match(before[-1:] + after[:1]) else text + piece
    return text


def separated(items: Iterable[str], separator: str) -> str:
    """Returns the items with the separator between them."""
    return run_together([piece for item in items for piece in (separator, item)][1:])


def number(value: float, digits: int = 6) -> str:
    """Returns a number as text: 1e-5 rather than 1e-05, and 200 rather than 2e+02."""
    # Adding 0 turns -0 into 0.
    text = f"{value + 0.0:.{digits}g}"
    mantissa, _, exponent = text.partition("e")
    if exponent and 0 < int(exponent) < 6:
        return f"{float(text):.0f}"
    return f"{mantissa}e{int(exponent)}" if exponent else mantissa


def to_digits(value: float, digits: int) -> float:
    """Returns the value rounded to so many significant digits."""
    return float(f"{value:.{digits}g}")


def strict(value: Any) -> Any:
    """Returns the value as strict JSON takes it, with None for a number that is not finite."""
    if isinstance(value, dict):
        return {key: strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [strict(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def counted(count: int, noun: str) -> str:
    """Returns a count with its noun, which is given in the plural."""
    return f"{count:,} {noun}" if count != 1 else f"1 {noun.removesuffix('s')}"


def listed(names: Sequence[str], values: Iterable[float] | None = None, comma: str = ", ") -> str:
    """Returns the first names with commas between them, and with their values if given."""
    items = names
    if values is not None:
        items = [f"{name} = {number(value)}" for name, value in zip(names, values, strict=True)]
    return comma.join(items[:MOST_LISTED]) + (f"{comma}..." if items[MOST_LISTED:] else "")


def joined(items: Sequence[str]) -> str:
    """Returns the items as "a, b and c"."""
    marks = punctuation()
    return separated(filter(None, [marks.item.join(items[:-1]), *items[-1:]]), marks.both)


def in_quotes(text: str) -> str:
    """Returns the text in the present language's quotes, with control characters spelt out."""
    return repr(text) if language() == ENGLISH else f"“{repr(text)[1:-1]}”"


def quoted(text: str) -> str:
    """Returns the text in quotes, cut short if it is long."""
    return in_quotes(text if len(text) <= _MOST_CHARACTERS else text[:_MOST_CHARACTERS] + "...")


def quoted_list(texts: Sequence[str]) -> str:
    """Returns the first texts in quotes, and how many more there are."""
    marks, left_out = punctuation(), len(texts) - _MOST_ITEMS
    shown = marks.item.join(quoted(text) for text in texts[:_MOST_ITEMS])
    return shown + marks.more.format(count=left_out) if left_out > 0 else shown


def name_key(name: str) -> str:
    """Returns a key that is equal for names that differ only in case, spaces and underscores."""
    return "".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


def printable(text: str) -> str:
    """Returns the text without control characters, which could steer the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else " " if c.isspace() else "?" for c in text)


def wrapped(text: str, indent: str = "  ", width: int = WIDTH) -> list[str]:
    """Returns the lines of a text.

    It breaks at spaces, but not within `x = 1`. Chinese also breaks between its characters.
    """
    # Every error needs this module, and `gradrace --help` should not wait for rich.
    from rich.cells import cell_len, chop_cells

    lines, line = [], ""
    for gap, word in _words(text):
        for piece in chop_cells(word, width - len(indent)):
            if line and cell_len(line + gap + piece) > width:
                lines.append(line)
                line = indent + piece
            else:
                line = line + gap + piece if line else piece
    return [printable(each) for each in (*lines, line)]


def _words(text: str) -> Iterator[tuple[str, str]]:
    """Yields the stretches of a text that no line break divides, each after its gap."""
    for spaced in re.split(_SPACE_TO_BREAK_AT, text):
        parts = [spaced] if language() == ENGLISH else re.split(_CHINESE_BREAK, spaced)
        for at, word in enumerate(filter(None, parts)):
            yield "" if at else " ", word


def columns(
    rows: Sequence[Sequence[str]], right: Collection[int], flexible: int
) -> list[list[str]]:
    """Returns the lines of each row of a table. The columns in `right` align to the right.

    Text that is too wide for the `flexible` column gets a line of its own.
    """
    from rich.cells import cell_len, chop_cells

    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    room = WIDTH - (sum(widths) - widths[flexible]) - len(_GAP) * (len(widths) - 1)
    fitting = [width for row in rows if (width := cell_len(row[flexible])) <= room]
    widths[flexible] = max(fitting, default=0)

    def padded(place: int, text: str) -> str:
        padding = " " * (widths[place] - cell_len(text))
        return padding + text if place in right else text + padding

    def lines(row: Sequence[str]) -> list[str]:
        cells, above = [padded(place, text) for place, text in enumerate(row)], []
        if cell_len(row[flexible]) > room:
            lead = "".join(cell + _GAP for cell in cells[:flexible])
            first, *rest = chop_cells(row[flexible], WIDTH - cell_len(lead))
            above = [lead + first, *(" " * cell_len(lead) + more for more in rest)]
            cells[: flexible + 1] = [" " * width for width in widths[: flexible + 1]]
        return [printable(line) for line in (*above, _GAP.join(cells).rstrip())]

    return list(map(lines, rows))
