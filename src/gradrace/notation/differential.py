"""Recognises a derivative in a formula, where dy/dt would else be read as d*y/d*t."""

import re
import unicodedata
from collections.abc import Callable, Collection

from gradrace.notation.spelling import Source

_NAME = r"[^\W\d_]\w*+"
_ORDER = r"\s*+(?:\^?[({]?\d[)}]?)?\s*+"
# This matches dy/dt, d(y)/d(t), d^2y/dt^2, d/dt and LaTeX's fraction of the same.
_QUOTIENT = re.compile(
    rf"(?<![^\W\d])(?P<above>[d∂]{_ORDER}[(\[]?\s*+(?P<of>{_NAME})?)\s*+[)\]]?\s*+(?:/|\}}\s*+\{{)"
    rf"\s*+(?P<below>[d∂]\s*+\(?\s*+(?P<by>{_NAME}))"
)
# In each of these, the group is the name whose derivative is taken.
_MARKED = [
    re.compile(pattern)
    for pattern in (
        rf"(?<![^\W\d])({_NAME})\s*+(?:\^\s*+\{{?\s*+\\prime|['′’\u0307\u0308])",
        rf"\\d?dot\s*+\{{?\s*+({_NAME})",
        rf"\b(?i:diff|deriv|derivative)\s*+\(\s*+({_NAME})\s*+[,)]",
        r"\b(\w{1,40}?)_?d?dot\b",
        r"\bd(\w{1,40}?)_?d[tx]\b",
    )
]


def refuse_derivatives(
    source: Source, is_column: Callable[[str], bool], declared: Collection[str]
) -> None:
    """Raises an error if the formula takes the derivative of a column, or along one.

    A column or a `declared` parameter may have any name, such as dt or xdot.
    """
    source = (
        source.replaced(r"[^\x00-\x7f]", lambda match: _decomposed(match[0], is_column))
        .replaced(r"\\(?:mathrm|text)\s*\{d\}", "d")
        .replaced(r"\\partial", "∂")
    )
    text = source.text

    def is_name(word: str) -> bool:
        return word in declared or is_column(word)

    found = [
        match
        for pattern in _MARKED
        for match in pattern.finditer(text)
        if is_column(match[1]) and not is_name(match[0])
    ]
    for match in _QUOTIENT.finditer(text):
        is_on_left = match.end() <= text.find("=")
        is_along_column = is_column(re.sub(r"(?<=\D)2$", "", match["by"])) or is_column(match["by"])
        is_derivative = is_along_column or (is_on_left and is_column(match["of"] or ""))
        if is_derivative and not (
            is_name(match["below"]) or (match["of"] and is_name(match["above"]))
        ):
            found.append(match)
    if found:
        raise source.error(
            min(match.start() for match in found),
            "this is a derivative, and a differential equation is not supported. Fit its "
            "solution instead, such as y = a*exp(-k*t) for dy/dt = -k*y.",
        )


def _decomposed(letter: str, is_column: Callable[[str], bool]) -> str:
    """Returns ẏ as y and its dot, if y is a column. Any other letter stays whole."""
    parts = unicodedata.normalize("NFKD", letter)
    is_dotted_column = parts[1:] in ("\u0307", "\u0308") and is_column(parts[0])
    if is_dotted_column and not is_column(letter):
        return parts
    return unicodedata.normalize("NFKC", letter)
