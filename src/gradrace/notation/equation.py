"""Parses `y = a*exp(-b*x)` against a table's columns. Every other name is a parameter."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher

from gradrace.base.errors import InputError, suggest
from gradrace.base.wording import joined, name_key
from gradrace.notation.parser import Parser, natural
from gradrace.notation.spelling import Source, plain
from gradrace.notation.tokens import (
    BRACKET_NEXT,
    POWER_NEXT,
    Token,
    canonical,
    cut,
    pieces_of,
    tokens_of,
)
from gradrace.notation.vocabulary import FUNCTIONS, GREEK
from gradrace.tracing.program import Program
from gradrace.tracing.value import Value, variable

_QUOTES = '""', "``", "''", "“”", "‘’", "「」"
_QUOTED = re.compile("|".join(f"{pair[0]}[^{pair[1]}]+{pair[1]}" for pair in _QUOTES))
# While the rest is respelt, this word and a number stand for a quoted name.
_STAND_IN = "QuotedName"
_PLAIN_NAME = re.compile(r"[^\W\d_]\w*")
_SYMBOL = re.compile(r"[^\W\d_]_?\d*")
_NEAR = 0.74


@dataclass(frozen=True)
class Equation:
    """Its values take the parameters as p0, p1, ... and the columns as x0, x1, ..."""

    # How each side was understood. With the names, they can be parsed again.
    left: str
    right: str
    target: str
    columns: tuple[str, ...]
    parameters: tuple[str, ...]
    # The left side takes the target as x0.
    response: Program
    model: Program

    @property
    def text(self) -> str:
        return f"{self.left} = {self.right}"


def left_name(text: str) -> str | None:
    """The name before the =, if that is all there is. It helps to find a file's header."""
    left, equals, _ = text.replace("＝", "=").partition("=")
    left = left.strip()
    return (
        left[1:-1]
        if _QUOTED.fullmatch(left)
        else left
        if equals and _PLAIN_NAME.fullmatch(left)
        else None
    )


def parse_equation(
    text: str, columns: Sequence[str], target: str | None, declared: Collection[str] = ()
) -> Equation:
    """`target` is for a formula without a left side. `declared` names are no mistyped columns."""
    quoted: list[str] = []

    def stand_in(match: re.Match[str]) -> str:
        quoted.append(match[0][1:-1])
        return f" {_STAND_IN}{len(quoted) - 1} "

    source = plain(Source.of(text).replaced(_QUOTED.pattern, stand_in))
    equals = re.search(":?=|~", source.text)
    if not (equals or target):
        raise InputError('the formula needs a left side, which is the target: "y = a*x + b".')
    spans = [
        (equals.end() if equals else 0, len(source.text)),
        (0, equals.start() if equals else 0),
    ]
    right, left = (cut(source, *span, "There can be only one.") for span in spans)
    names = _Names(source, columns, quoted, declared, right, left)
    if equals:
        parser = Parser(source, tokens_of(left, names.read, spans[1][1]))
        side, used = parser.whole(), list(parser.variables)
        if len(used) != 1 or used[0] not in names.columns:
            unknown = [name for name in used if name not in names.columns]
            cure = f" {unknown[0]} is no column. {suggest(unknown[0], columns)}" if unknown else ""
            raise InputError(f"the left side must be one column, or a function of one.{cure}")
        answer, shown, response = (
            names.columns[used[0]],
            side.text,
            _renamed(side.value, {used[0]: "x0"}),
        )
    else:
        assert target
        answer, shown, response = target, spelled(target), Program.record({"0": variable("x0")})
    parser = Parser(source, tokens_of(right, names.read, len(source.text)))
    whole = parser.whole()
    inputs = {name: names.columns[name] for name in parser.variables if name in names.columns}
    parameters = [name for name in parser.variables if name not in inputs]
    if answer in inputs.values():
        raise InputError(
            f"{spelled(answer)} is the target, and cannot stand on the right side too."
        )
    if not parameters:
        known = f"{joined(list(inputs))} {'are columns' if len(inputs) > 1 else 'is a column'}"
        raise InputError(
            f"the formula has no parameter to fit: {known if inputs else 'it is a number'}. "
            'Add one, as in "y = a*x + b".'
        )
    if not inputs:
        others = [name for name in columns if name != answer]
        raise InputError(
            f"the right side names no column, so {', '.join(parameters)} would all be parameters. "
            f"The columns are: {', '.join(map(spelled, others[:20]))}"
        )
    # b1, b2, ... keep their numbers' order, and other names that in which they were written.
    if len({re.sub(r"_?\d+$", "", name) for name in parameters}) == 1:
        parameters.sort(key=natural)
    places = {name: f"x{at}" for at, name in enumerate(inputs)}
    places |= {name: f"p{at}" for at, name in enumerate(parameters)}
    model = _renamed(whole.value, places)
    return Equation(shown, whole.text, answer, (*inputs.values(),), (*parameters,), response, model)


def spelled(column: str) -> str:
    """As a formula names it."""
    if _PLAIN_NAME.fullmatch(column) and plain(Source.of(column)).text == column:
        return column
    pair = next((pair for pair in _QUOTES if pair[1] not in column), _QUOTES[0])
    return f"{pair[0]}{column}{pair[1]}"


def with_column_as(equation: Equation, column: str, text: str) -> str:
    """Returns the equation with this text wherever its right side names the column."""
    names = re.compile(rf"{_QUOTED.pattern}|[\w.]+")
    right = names.sub(lambda name: text if name[0] == spelled(column) else name[0], equation.right)
    return f"{equation.left} = {right}"


def _renamed(value: Value, names: dict[str, str]) -> Program:
    inputs = {old: variable(new) for old, new in names.items()}
    return Program.record(Program.record({"0": value}).applied(inputs))


class _Names:
    """Reads each word as a function, a constant, a column or a parameter."""

    def __init__(
        self,
        source: Source,
        columns: Sequence[str],
        quoted: Sequence[str],
        declared: Collection[str],
        right: Sequence[re.Match[str]],
        left: Sequence[re.Match[str]],
    ) -> None:
        self._source, self._all, self._quoted, self._declared = source, columns, quoted, declared
        self._by_key: dict[str, list[str]] = {}
        for column in columns:
            self._by_key.setdefault(name_key(column), []).append(column)
        words = [[one[0] for one in side if one.lastgroup == "word"] for side in (right, left)]
        self._exact = {word for word in (*words[0], *words[1], *quoted) if word in columns}
        self._left = set(words[1])
        # The names on the right side that could be columns, in some letter case.
        self._candidates = [
            name
            for name in map(self._name_in, right)
            if name and name_key(name) in self._by_key and (name in columns or name not in declared)
        ]
        # By their spelling in the formula, those that it uses.
        self.columns: dict[str, str] = {}
        self._spellings: dict[str, str] = {}

    def read(self, match: re.Match[str]) -> Iterator[Token]:
        word, at, text = match[0], match.start(), self._source.text
        bracket, power = BRACKET_NEXT.match(text, match.end()), POWER_NEXT.match(text, match.end())
        if stand_in := re.fullmatch(rf"{_STAND_IN}(\d+)", word):
            name = self._quoted[int(stand_in[1])]
            if not (found := self._named(name, at)):
                raise self._source.error(
                    at, f"there is no column {name!r}. {suggest(name, self._all)}"
                )
            yield self._column(found, at)
        elif word.lower() in FUNCTIONS and (bracket or (power and word not in self._all)):
            yield Token("function", word.lower(), at)
        elif word in self._declared and word not in self._all:
            yield Token("variable", word, at)
        elif (word == "e" and power and word not in self._all) or (
            word.lower() in ("pi", "π") and word not in self._all
        ):
            yield Token("constant", word.lower(), at)
        elif re.match(r"[^\W\d_]\d?e\s*(\^|\*\*)\s*[-({]", text[at:]) and not self._named(word, at):
            # As in Ae^(-kx).
            yield (
                self._column(word[:-1], at)
                if word[:-1] in self._all
                else self._parameter(word[:-1], at)
            )
            yield Token("constant", "e", at)
        elif found := self._loosely(word, at):
            yield self._column(found, at)
        elif (
            (factors := pieces_of(word))[1:]
            and word not in GREEK
            and set(factors[1:]) <= set(self._all)
        ):
            # bx is a product, but xc and x0 are names.
            yield (
                self._column(factors[0], at)
                if factors[0] in self._all
                else self._parameter(factors[0], at)
            )
            yield from (self._column(factor, at) for factor in factors[1:])
        elif word.lower() in FUNCTIONS and word.lower() not in ("min", "max"):
            raise self._source.error(at, f"{word} needs brackets around its argument.")
        elif bracket and len(pieces_of(word)) != 1 and not self._near_column(word):
            nearest = suggest(word, FUNCTIONS)
            hint = nearest if nearest.endswith("?") else f"For a product, write {word}*(...)."
            raise self._source.error(at, f"unknown function {word}. {hint}")
        else:
            yield self._parameter(word, at)

    def _name_in(self, match: re.Match[str]) -> str:
        """Returns nothing for a sign, a number, a function or the e of e^x."""
        word, text = match[0], self._source.text
        if stand_in := re.fullmatch(rf"{_STAND_IN}(\d+)", word):
            return self._quoted[int(stand_in[1])]
        is_function = word.lower() in FUNCTIONS and BRACKET_NEXT.match(text, match.end())
        is_euler = word == "e" and POWER_NEXT.match(text, match.end())
        return "" if match.lastgroup != "word" or is_function or is_euler else word

    def _named(self, name: str, at: int) -> str | None:
        found = self._by_key.get(name_key(name), [])
        if (found := [one for one in found if one == name] or found)[1:]:
            raise self._source.error(at, f"several columns are named {name!r}. Rename one.")
        return found[0] if found else None

    def _loosely(self, word: str, at: int) -> str | None:
        """In another letter case too, unless the column is also there as it is spelt: t and T."""
        if not (found := self._named(word, at)) or found == word:
            return found
        if found in self._exact:
            return None
        if word in self._left or not _SYMBOL.fullmatch(word):
            return found
        # A symbol such as c or b1 may well be a parameter, unless no other name can be the input.
        others = (name for name in self._candidates if name in self._all or not self._is_twin(name))
        if all(_SYMBOL.fullmatch(name) and name[0] == word[0] for name in others):
            return found
        raise self._source.error(
            at,
            f"is {word} the column {spelled(found)}, or a parameter? For the column, write "
            f"{spelled(found)}. For a parameter, rename it or name it in --start.",
        )

    def _is_twin(self, word: str) -> bool:
        """Whether the formula also spells that column as the table does, as with t beside T."""
        return not self._exact.isdisjoint(self._by_key[name_key(word)])

    def _column(self, column: str, at: int) -> Token:
        self.columns[name := spelled(column)] = column
        return Token("variable", name, at)

    def _parameter(self, word: str, at: int) -> Token:
        if column := self._near_column(word):
            raise self._source.error(
                at,
                f"{word} is no column. Did you mean {spelled(column)}? "
                "For a parameter, rename it or name it in --start.",
            )
        return Token("variable", self._spellings.setdefault(canonical(word), word), at)

    def _near_column(self, word: str) -> str | None:
        return next((one for one in self._all if self._is_near(word, one)), None)

    def _is_near(self, word: str, column: str) -> bool:
        ours, theirs, is_used = name_key(word), name_key(column), column in self._exact
        stems = [re.sub(r"\d+$", "", name) for name in (ours, theirs)]
        if stems[0] == stems[1] and ours != theirs:
            # x3 beside x1 and x2 is missing. x0 and dose50 are parameters.
            is_numbered = stems[0] != ours and stems[1] != theirs
            return is_numbered and int(ours[len(stems[0]) :]) > 0 and word[0] == column[0]
        if not is_used and (
            ours == theirs or ours == name_key(re.split(r"[^\w]|(?<=\w\w)_", column)[0])
        ):
            return True
        # One of two Chinese characters is as little as one of four letters.
        shortest, near = (2, 0.5) if word > "\u2e80" and not is_used else (3, _NEAR)
        if min(len(ours), len(theirs)) < shortest or ours == theirs or word in GREEK:
            return False
        if is_used and re.fullmatch(rf"{re.escape(column)}_\w+|\w+_{re.escape(column)}", word):
            return False
        return SequenceMatcher(None, ours, theirs).ratio() >= near or sorted(ours) == sorted(theirs)
