"""Parses a formula into recorded arithmetic and into the text of how it was understood."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from operator import and_
from typing import Any, NamedTuple

from gradrace.base.errors import InputError
from gradrace.base.messages import Template
from gradrace.notation.spelling import APPLIED, FRACTION, Source, plain
from gradrace.notation.tokens import Token, canonical, tokenize
from gradrace.notation.vocabulary import CONSTANTS, FUNCTIONS
from gradrace.tracing.conditions import COMPARISONS, compared
from gradrace.tracing.value import CONDITIONS, Value, apply, lift, variable

MOST_NESTING = 64

_NAME = r"\s*[^\W\d]\w*+\s*"
_HEADING = re.compile(rf"\s*([^\W\d]\w*+)\s*(?:\(({_NAME}(?:,{_NAME})*)\)\s*)?:?=")
_SIMPLE_IN_BRACKETS = re.compile(r"\(([\w.]+)\)")


@dataclass(frozen=True)
class Formula:
    """A parsed function to minimise. `text` shows how it was understood."""

    text: str
    value: Value
    # They stand as listed in f(y, x) =, or else in natural order: x2 before x10.
    variables: dict[str, Value]


class _Part(NamedTuple):
    """A part of a formula: its recorded value, and its text as it was understood."""

    value: Value
    text: str


class _Closing(NamedTuple):
    """The sign that closes a bracket or a bar, and the errors for its absence."""

    sign: str
    never_comes: str
    expected: str


_CLOSINGS = {
    "(": _Closing(
        ")", "this bracket is never closed.", "expected an operator or a closing bracket."
    ),
    "|": _Closing("|", "this bar is never closed.", "expected an operator or a closing bar."),
}


def parse(text: str) -> Formula:
    """Parses a function to minimise, which may have a heading such as f(x, y) =."""
    source = plain(Source.of(text))
    heading = _HEADING.match(source.text)
    listed = heading[2].split(",") if heading and heading[2] else []
    declared = [canonical(name.strip()) for name in listed]
    parser = Parser(source, tokenize(source, heading.end() if heading else 0, declared))
    whole = parser.whole()
    if not parser.variables:
        raise InputError("the formula has no variable to minimise over. Try x^2 + y^2.")
    if heading:
        _check_against_heading(parser, heading[1], declared)
    names = declared or sorted(parser.variables, key=natural)
    variables = {name: parser.variables.get(name, variable(name)) for name in names}
    return Formula(whole.text, whole.value, variables)


def _check_against_heading(parser: "Parser", function: str, declared: list[str]) -> None:
    for token in parser.tokens:
        if token.kind != "variable":
            continue
        if declared and token.text not in declared:
            message = "{name} is not listed before the =. List it, or give it a value."
            raise parser.error(message, token, name=token.text)
        if not declared and token.text == function:
            raise parser.error("{name} stands on both sides of the =.", token, name=token.text)


def _bare(text: str) -> str:
    """Returns the text without brackets that hold only a name or a number."""
    simple = _SIMPLE_IN_BRACKETS.fullmatch(text)
    return simple[1] if simple else text


def _as_exponent(text: str) -> str:
    needs_brackets = text.startswith("-") or ("^" in text and not text.endswith(")"))
    return f"({text})" if needs_brackets else _bare(text)


def natural(name: str) -> list[tuple[int, str]]:
    """Returns a key that sorts names by their numbers, so that x2 comes before x10."""
    return [(len(part), part) if part.isdigit() else (0, part) for part in re.split(r"(\d+)", name)]


class Parser:
    """A recursive-descent parser. A product without a sign binds like `*`, so 1/2x is (1/2)*x."""

    def __init__(self, source: Source, tokens: list[Token]) -> None:
        self.source, self.tokens = source, tokens
        self.place = self.depth = 0
        # The brackets and bars that are open, innermost last.
        self.open = [""]
        self.variables: dict[str, Value] = {}

    @property
    def token(self) -> Token:
        return self.tokens[self.place]

    def error(self, template: Template, token: Token | None = None, **values: Any) -> InputError:
        """Returns an error that points at this token, or else at the next one."""
        return self.source.error((token or self.token).at, template, **values)

    def take(self, *signs: str) -> Token | None:
        """Moves past the next token and returns it, if it is one of these signs."""
        token = self.token
        if token.kind != "sign" or token.text not in signs:
            return None
        self.place += 1
        return token

    def checked(self, value: Value, token: Token) -> Value:
        """Returns the value, unless it is a constant that is not finite."""
        if value.op == "constant" and not math.isfinite(float(value)):
            raise self.error("this gives a number that is too large or not defined.", token)
        return value

    def whole(self) -> _Part:
        whole = self.sum()
        if self.token.text in COMPARISONS:
            raise self.error("a comparison belongs in a condition, as in if(x < c, a, b).")
        if self.token.kind != "end":
            closing = self.token.text == ")"
            raise self.error(
                "this bracket was never opened." if closing else "expected an operator."
            )
        return whole

    def condition(self, connective: str = "or") -> _Part:
        """Reads comparisons that `and` and `or` join, or else a plain sum. `and` binds tighter."""
        read = self._comparison if connective == "and" else partial(self.condition, "and")
        value, text = read()
        while sign := self.take(connective):
            other = read()
            if not {value.op, other.value.op} <= CONDITIONS:
                raise self.error(
                    "this needs a comparison on each side, as in x > 0 and x < 1.", sign
                )
            value, text = apply(connective, value, other.value), f"{text} {connective} {other.text}"
        return _Part(value, text)

    def _comparison(self) -> _Part:
        """Reads a sum, a comparison of two, or a chain such as a < x <= b."""
        left, text = self.sum()
        links = []
        while sign := self.take(*COMPARISONS):
            right = self.sum()
            links.append(compared(left, sign.text, right.value))
            left, text = right.value, f"{text} {sign.text} {right.text}"
        return _Part(reduce(and_, links) if links else left, text)

    def sum(self) -> _Part:
        value, text = self.product()
        texts = [text]
        while sign := self.take("+", "-"):
            term = self.product()
            total = value + term.value if sign.text == "+" else value - term.value
            value = self.checked(total, sign)
            texts += [sign.text, term.text]
        return _Part(value, " ".join(texts))

    def product(self) -> _Part:
        value, text = self.signed()
        texts = [text]
        while (sign := self.take("*", "/")) or self._factor_follows():
            at, factor = self.token, self.signed()
            if sign and sign.text == "/":
                if factor.value.op == "constant" and not factor.value:
                    raise self.error("this divides by zero.", at)
                value = self.checked(value / factor.value, sign)
            else:
                value = self.checked(value * factor.value, at)
            texts += [sign.text if sign else "*", factor.text]
        return _Part(value, "".join(texts))

    def _factor_follows(self) -> bool:
        """Returns whether the next token begins a factor, although no * stands before it."""
        if self.token.kind == "number":
            return self.tokens[self.place - 1].text == ")"
        if self.token.text == "|":
            return self.open[-1] != "|"
        return self.token.kind not in ("sign", "end") or self.token.text in ("(", FRACTION)

    def _nested(self, read: Callable[[], _Part]) -> _Part:
        self.depth += 1
        if self.depth > MOST_NESTING:
            raise self.error(
                "the formula is nested deeper than the limit of {limit}.", limit=MOST_NESTING
            )
        part = read()
        self.depth -= 1
        return part

    def signed(self) -> _Part:
        return self._nested(self._signed)

    def _signed(self) -> _Part:
        if not (sign := self.take("+", "-")):
            return self.raised(self.atom())
        part = self.signed()
        return _Part(-part.value, f"-{part.text}") if sign.text == "-" else part

    def raised(self, base: _Part) -> _Part:
        if not (sign := self.take("^")):
            return base
        exponent = self.signed()
        euler = base.text == "e" and base.value.op == "constant"
        value = FUNCTIONS["exp"].build(exponent.value) if euler else base.value**exponent.value
        if "constant" not in (base.value.op, exponent.value.op):
            # A negative base has a power only at isolated points, which are no part of the domain.
            # A product has a quotient's sign and stays finite, as (EC50/dose)^h needs at dose 0.
            signed = (
                base.value.args[0] * base.value.args[1] if base.value.op == "divide" else base.value
            )
            value = value + 0.0 * FUNCTIONS["sqrt"].build(signed)
        shown = _as_exponent(exponent.text)
        return _Part(self.checked(value, sign), f"{base.text}^{shown}")

    def atom(self) -> _Part:
        """Reads a number, a name, a call, a fraction, or whatever brackets or bars enclose."""
        token = self.token
        if self.take("("):
            (inner,) = self._inside(token, commas=False)
            return _Part(inner.value, f"({inner.text})")
        if self.take("|"):
            (inner,) = self._inside(token, commas=False)
            if inner.value.op in CONDITIONS:
                raise self.error("to join two conditions, write or.", token)
            if inner.value.op == "constant":
                raise self.error("these bars can be paired in two ways. Use abs(...).", token)
            return _Part(abs(inner.value), f"abs({inner.text})")
        if self.take(FRACTION):
            above, below = self._nested(self.atom), self._nested(self.atom)
            text = f"({_bare(above.text)}/{_bare(below.text)})"
            return _Part(self.checked(above.value / below.value, token), text)
        if token.kind in ("sign", "end"):
            raise self.error("expected a number, a variable or a bracket.")
        self.place += 1
        if token.kind == "function":
            return self._call(token)
        if token.kind == "variable":
            return _Part(self.variables.setdefault(token.text, variable(token.text)), token.text)
        number = CONSTANTS[token.text] if token.kind == "constant" else float(token.text)
        return _Part(self.checked(lift(number), token), token.text)

    def _call(self, name: Token) -> _Part:
        """Reads a function's arguments, and any power between its name and them."""
        applied, power = self.take(APPLIED), self._function_power()
        if opening := self.take("("):
            args = self._inside(opening, commas=True)
        elif applied:
            args = [self._nested(self.atom) if name.text in ("sqrt", "cbrt") else self._argument()]
        else:
            raise self.error("{name} needs brackets around its argument.", name=name.text)
        function = FUNCTIONS[name.text]
        if name.text == "if" and (len(args) != 3 or args[0].value.op not in CONDITIONS):
            raise self.error("if takes a comparison and two values, as in if(x < c, a, b).", name)
        if not function.fewest <= len(args) <= function.most:
            raise self.error(
                "{name} cannot take {count:# arguments}.", name, name=name.text, count=len(args)
            )
        value = function.build(*(arg.value for arg in args))
        text = f"{name.text}({', '.join(arg.text for arg in args)})"
        if power:
            value, text = value ** float(power), f"({text}^{power})"
        return _Part(self.checked(value, name), text)

    def _function_power(self) -> str:
        """Reads the 2 of sin^2(x). A negative power is refused: it may mean the inverse."""
        if not self.take("^"):
            return ""
        at = self.token
        power = _bare(self._nested(self.atom).text) if at.text != "-" else ""
        if not re.fullmatch(r"[0-9.]+", power):
            raise self.error("write the power after the argument, as in sin(x)^2.", at)
        return power

    def _argument(self) -> _Part:
        """Reads the 2x of LaTeX's sin 2x. It ends at a sign, a function or a further bracket."""
        value, text = self.signed()
        while self._factor_follows() and self.token.kind != "function":
            if self.token.kind == "sign" and value.op != "constant":
                break
            factor = self.signed()
            value, text = value * factor.value, f"{text}*{factor.text}"
        return _Part(value, text)

    def _inside(self, opening: Token, commas: bool) -> list[_Part]:
        """Reads up to the bracket or bar that closes this one, and returns what lay between."""
        self.open.append(opening.text)
        parts = [self.condition()]
        while commas and self.take(","):
            parts.append(self.condition())
        closing = _CLOSINGS[opening.text]
        if self.token.kind == "end":
            raise self.error(closing.never_comes, opening)
        if not self.take(closing.sign):
            raise self.error(closing.expected)
        self.open.pop()
        return parts
