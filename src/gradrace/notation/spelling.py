"""Pasted mathematics into the plain signs that the parser reads: Unicode, and simple LaTeX."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rich.cells import cell_len

from gradrace.base.errors import InputError
from gradrace.base.messages import Template, say
from gradrace.notation.vocabulary import FUNCTIONS, GREEK

# After a function's name, this lets its argument go without brackets, as in LaTeX's \sin x.
APPLIED = "\N{FUNCTION APPLICATION}"
FRACTION = "\N{FRACTION SLASH}"

MOST_CHARACTERS = 100_000
_CONTEXT = 30
_SIGNS = {
    **dict.fromkeys("−–—‐‑", "-"),
    **dict.fromkeys("×·⋅∙•∗・\N{INVISIBLE TIMES}", "*"),
    **dict.fromkeys("÷∕⁄", "/"),
    **dict.fromkeys("≤≦⩽", "<="),
    **dict.fromkeys("≥≧⩾", ">="),
    "≠": "!=",
    "∧": " and ",
    "∨": " or ",
    "∣": "|",
    **dict.fromkeys("$\N{ZERO WIDTH SPACE}\ufeff", ""),
    **dict(zip("【】。、ˆ", "[].,^", strict=True)),
    "√": f" sqrt{APPLIED}",
    "∛": f" cbrt{APPLIED}",
}
_COMMANDS = {
    **{name: f" {name}{APPLIED}" for name in FUNCTIONS},
    **{name: f" {name}" for name in (*GREEK, "pi")},
    **dict.fromkeys(("cdot", "times", "ast"), "*"),
    **dict.fromkeys(("vert", "lvert", "rvert", "mid"), "|"),
    **dict.fromkeys(("frac", "dfrac", "tfrac"), FRACTION),
    **dict.fromkeys(("left", "right", "big", "bigl", "bigr", "Big", "Bigl", "Bigr"), ""),
    **dict.fromkeys(("quad", "qquad", "displaystyle", *",;:! ()[]"), " "),
    **{"lt": "<", "le": "<=", "leq": "<=", "gt": ">", "ge": ">=", "geq": ">="},
    **{"ne": "!=", "neq": "!=", "land": " and ", "lor": " or "},
    **{"div": "/", "{": "(", "}": ")"},
}


@dataclass(frozen=True)
class Source:
    """The text to parse, and where each of its characters stood in what was typed."""

    typed: str
    text: str
    origins: list[int]

    @classmethod
    def of(cls, typed: str) -> Source:
        if len(typed) > MOST_CHARACTERS:
            raise InputError(
                "the formula is longer than the limit of {limit:,} characters.",
                limit=MOST_CHARACTERS,
            )
        return cls(typed, typed, list(range(len(typed) + 1)))

    def replaced(self, pattern: str, new: str | Callable[[re.Match[str]], str]) -> Source:
        """Returns the source with each match replaced, keeping track of where it came from."""
        pieces, origins, at = [], [], 0
        for match in re.finditer(pattern, self.text):
            piece = match.expand(new) if isinstance(new, str) else new(match)
            pieces += [self.text[at : match.start()], piece]
            origins += self.origins[at : match.start()] + [self.origins[match.start()]] * len(piece)
            at = match.end()
        return Source(self.typed, "".join(pieces) + self.text[at:], origins + self.origins[at:])

    def error(self, at: int, template: Template, /, **values: Any) -> InputError:
        """Returns an error that also shows what was typed, with a mark under the place."""
        typed, at = self.typed, self.origins[at]
        before = ("..." if at > _CONTEXT else "") + typed[max(at - _CONTEXT, 0) : at]
        after = typed[at : at + _CONTEXT] + ("..." if len(typed) > at + _CONTEXT else "")
        before, after = ("".join(c if c.isprintable() else " " for c in s) for s in (before, after))
        lines = [say(template, **values), f"  {before}{after}", f"  {' ' * cell_len(before)}^"]
        return InputError("\n".join(lines))


def plain(source: Source) -> Source:
    """Returns the source with Unicode and LaTeX respelled as plain signs."""
    source = (
        source.replaced("[⁰¹²³⁴-⁹⁺⁻⁽⁾ⁿˣʸ]+", lambda m: f"^({_usual(m[0])})")
        .replaced("[₀-₉]+", lambda m: f"_{_usual(m[0])}")
        .replaced("([0-9]*)([¼½¾⅐-⅞])", lambda m: f"({m[1] and m[1] + '+'}{_usual(m[2])})")
        # On a Chinese keyboard, the ^ key types this.
        .replaced("…+", "^")
        .replaced(r"[^\x00-\x7f]|\$", lambda m: _usual(m[0]))
        .replaced(r"\\(?:mathrm|mathit|operatorname|text)\s*\{\s*([A-Za-z]+)\s*\}", _upright)
        .replaced(r"_\s*\{\s*(\w+)\s*\}", r"_\1")
        .replaced(r"\\?log_(2|10)(?![0-9])", rf" log\1{APPLIED}")
        .replaced(r"\\sqrt\s*\[3\]", r"\\cbrt ")
        .replaced(r"\\([dt]?frac|sqrt)\s*([0-9])", r"\\\1{\2}")
        .replaced(r"(\\[dt]?frac\s*\{[^{}]{0,200}\})\s*([0-9A-Za-z])", r"\1{\2}")
    )
    for command in re.finditer(r"\\([A-Za-z]+|.)", source.text):
        if command[1] not in _COMMANDS:
            raise source.error(
                command.start(), "the LaTeX command {name} is not understood.", name=command[0]
            )
    if root := re.search(r"\\sqrt\s*\[", source.text):
        raise source.error(root.start(), "write this root as a power, as in x^(1/4).")
    return source.replaced(r"\\([A-Za-z]+|.)", lambda m: _COMMANDS[m[1]]).replaced(r"[.,;]\s*$", "")


def _usual(text: str) -> str:
    return "".join(_SIGNS.get(c, c) for c in unicodedata.normalize("NFKC", text))


def _upright(match: re.Match[str]) -> str:
    """Respells what LaTeX sets upright, which is a function or a name."""
    return f"\\{match[1]} " if match[1] in FUNCTIONS else f" {match[1]}"
