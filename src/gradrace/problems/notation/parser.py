"""Parses a formula into recorded arithmetic and into the text of how it was understood."""

import math
import re
from dataclasses import dataclass
from typing import NamedTuple

from gradrace.problems.notation.tokens import Token, error_at, tokenize
from gradrace.problems.notation.vocabulary import CONSTANTS, FUNCTIONS
from gradrace.results.errors import InputError
from gradrace.tracing.value import Value, lift, variable

MOST_CHARACTERS = 100_000
MOST_NESTING = 100


@dataclass(frozen=True)
class Formula:
    text: str
    value: Value
    # In natural order: x2 before x10.
    variables: dict[str, Value]


class _Part(NamedTuple):
    value: Value
    text: str


def parse(text: str) -> Formula:
    if len(text) > MOST_CHARACTERS:
        raise InputError(f"the formula is longer than the limit of {MOST_CHARACTERS:,} characters.")
    parser = _Parser(text)
    whole = parser.sum()
    if parser.token.kind != "end":
        closing = parser.token.text == ")"
        raise parser.error("this bracket was never opened." if closing else "expected an operator.")
    if not parser.variables:
        raise InputError("the formula has no variable to minimise over. Try x^2 + y^2.")
    names = sorted(parser.variables, key=_natural)
    return Formula(whole.text, whole.value, {name: parser.variables[name] for name in names})


def _natural(name: str) -> list[tuple[int, str]]:
    return [(len(part), part) if part.isdigit() else (0, part) for part in re.split(r"(\d+)", name)]


class _Parser:
    """Recursive descent. A product without a sign binds like `*`, so 1/2x is (1/2)*x."""

    def __init__(self, formula: str) -> None:
        self.formula, self.tokens = formula, tokenize(formula)
        self.place = self.depth = 0
        self.variables: dict[str, Value] = {}

    @property
    def token(self) -> Token:
        return self.tokens[self.place]

    def error(self, message: str, token: Token | None = None) -> InputError:
        return error_at(self.formula, (token or self.token).at, message)

    def take(self, *signs: str) -> Token | None:
        token = self.token
        if token.kind != "sign" or token.text not in signs:
            return None
        self.place += 1
        return token

    def checked(self, value: Value, token: Token) -> Value:
        if value.op == "constant" and not math.isfinite(float(value)):
            raise self.error("this gives a number that is too large or not defined.", token)
        return value

    def sum(self) -> _Part:
        value, text = self.product()
        texts = [text]
        while sign := self.take("+", "-"):
            term = self.product()
            value = self.checked(
                value + term.value if sign.text == "+" else value - term.value, sign
            )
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
        if self.token.kind == "number":
            return self.tokens[self.place - 1].text == ")"
        return self.token.kind in ("variable", "constant", "function") or self.token.text == "("

    def signed(self) -> _Part:
        self.depth += 1
        if self.depth > MOST_NESTING:
            raise self.error(f"the formula is nested deeper than the limit of {MOST_NESTING}.")
        if sign := self.take("+", "-"):
            part = self.signed()
            if sign.text == "-":
                part = _Part(-part.value, f"-{part.text}")
        else:
            part = self.raised(self.atom())
        self.depth -= 1
        return part

    def raised(self, base: _Part) -> _Part:
        if not (sign := self.take("^")):
            return base
        exponent = self.signed()
        euler = base.text == "e"
        value = FUNCTIONS["exp"].build(exponent.value) if euler else base.value**exponent.value
        shown = f"({exponent.text})" if self._needs_brackets(exponent.text) else exponent.text
        return _Part(self.checked(value, sign), f"{base.text}^{shown}")

    @staticmethod
    def _needs_brackets(exponent: str) -> bool:
        return exponent.startswith("-") or ("^" in exponent and not exponent.endswith(")"))

    def atom(self) -> _Part:
        token = self.token
        if self.take("("):
            inner = self.sum()
            self._close(token)
            return _Part(inner.value, f"({inner.text})")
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
        power = self._function_power()
        if not (opening := self.take("(")):
            raise self.error(f"{name.text} needs brackets around its argument.")
        args = [self.sum()]
        while self.take(","):
            args.append(self.sum())
        self._close(opening)
        function = FUNCTIONS[name.text]
        if not function.fewest <= len(args) <= function.most:
            raise self.error(f"{name.text} cannot take {len(args)} argument(s).", name)
        value = function.build(*(arg.value for arg in args))
        text = f"{name.text}({', '.join(arg.text for arg in args)})"
        if power:
            value, text = value ** float(power), f"({text}^{power})"
        return _Part(self.checked(value, name), text)

    def _function_power(self) -> str:
        """The 2 of sin^2(x). A negative one is refused: it may mean the inverse function."""
        if not self.take("^"):
            return ""
        if self.token.kind != "number":
            raise self.error("write the power after the argument, as in sin(x)^2.")
        self.place += 1
        return self.tokens[self.place - 1].text

    def _close(self, opening: Token) -> None:
        if self.token.kind == "end":
            raise self.error("this bracket is never closed.", opening)
        if not self.take(")"):
            raise self.error("expected an operator or a closing bracket.")
