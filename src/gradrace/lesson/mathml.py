r"""Typesets the lesson's formulas, which are written in a small part of TeX, as MathML.

It knows `_`, `^`, braces, `\frac`, `\sqrt` and `\hat`. Greek letters and signs are typed
as they are. In a displayed formula, `\\` separates equations that may go on separate lines.
"""

import html
import re
from collections import deque

_TOKEN = re.compile(r"\\[a-z]+|\d+(?:\.\d+)?(?:×10[⁻⁰¹²³⁴-⁹]+)?|\S")
_FORMULA = re.compile(r"\$\$(?P<displayed>.+?)\$\$|\$(?P<inline>.+?)\$(?P<stop>[,.:，。：；、]?)")
_SCRIPTS = {"_": "msub", "^": "msup", "_^": "msubsup"}


def with_mathml(text: str) -> str:
    """Returns HTML in which each $inline$ and $$displayed$$ formula has become MathML."""

    def typeset(match: re.Match[str]) -> str:
        if match["inline"]:
            # Without the span, a line could begin with the comma or the full stop that follows.
            math = f"<math>{_formula(match['inline'])}</math>"
            return f'<span class="unbroken">{math}{match["stop"]}</span>'
        equations = map(_formula, match["displayed"].split(r"\\"))
        maths = "".join(f'<math displaystyle="true">{each}</math>' for each in equations)
        return f'<div class="formula">{maths}</div>'

    return _FORMULA.sub(typeset, text)


def _formula(source: str) -> str:
    return _row(deque([*_TOKEN.findall(html.unescape(source)), "}"]))


def _row(tokens: deque[str]) -> str:
    """Takes the tokens up to the closing brace, and returns them as one element."""
    items: list[str] = []
    while tokens[0] != "}":
        follows_sign = not items or (items[-1].startswith("<mo") and ")" not in items[-1])
        item = _with_scripts(_atom(tokens), tokens)
        is_negation = follows_sign and item == "<mo>−</mo>"
        items.append('<mo form="prefix">−</mo>' if is_negation else item)
    tokens.popleft()
    return f"<mrow>{''.join(items)}</mrow>"


def _with_scripts(base: str, tokens: deque[str]) -> str:
    """Takes the subscript and then the superscript that may follow an element."""
    signs = scripts = ""
    for sign in "_^":
        if tokens[0] == sign:
            signs += tokens.popleft()
            scripts += _atom(tokens)
    return f"<{_SCRIPTS[signs]}>{base}{scripts}</{_SCRIPTS[signs]}>" if signs else base


def _atom(tokens: deque[str]) -> str:
    """Takes one symbol, number, group or command with its arguments."""
    match token := tokens.popleft():
        case "{":
            return _row(tokens)
        case r"\frac":
            return f"<mfrac>{_atom(tokens)}{_atom(tokens)}</mfrac>"
        case r"\sqrt":
            return f"<msqrt>{_atom(tokens)}</msqrt>"
        case r"\hat":
            return f'<mover accent="true">{_atom(tokens)}<mo stretchy="false">ˆ</mo></mover>'
        case "(" | ")" | "|" | "/":
            return f'<mo stretchy="false" lspace="0" rspace="0">{token}</mo>'
        case "∇":
            return '<mi mathvariant="normal">∇</mi>'
    if token.startswith("\\"):
        raise ValueError(f"A formula has the unknown command {token}.")
    tag = "mn" if token[0].isdigit() else "mi" if token.isalpha() else "mo"
    return f"<{tag}>{html.escape(token.replace('-', '−'))}</{tag}>"
