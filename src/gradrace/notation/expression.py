"""Parses a formula of known names, such as a weight of columns or a quantity of parameters."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gradrace.base.arrays import Array
from gradrace.base.errors import InputError, suggest
from gradrace.base.messages import translatable
from gradrace.base.wording import name_key
from gradrace.notation.names import QUOTED
from gradrace.notation.parser import Parser
from gradrace.notation.spelling import Source, plain
from gradrace.notation.tokens import BRACKET_NEXT, Token, canonical, cut, tokens_of
from gradrace.notation.vocabulary import CONSTANTS, FUNCTIONS
from gradrace.tracing.program import Program

# This matches a name in quotes, or one with a level, as in A[first].
_MARKED_NAME = rf"({QUOTED.pattern})|[^\W\d]\w*\[[^\]]*\]"
# While the rest is respelt, this word and a number stand for such a name.
_STAND_IN = "MarkedName"


@dataclass(frozen=True)
class Expression:
    """A parsed formula. Its program takes each of its `names` under that name."""

    # As it was typed. With the names, it can be parsed again.
    text: str
    names: tuple[str, ...]
    program: Program

    def at(self, values: Mapping[str, Any]) -> Array:
        """Returns its value, given a number or an array for each name."""
        return np.asarray(self.program.run_numpy(values)["0"])


def parse_expression(text: str, known: Sequence[str], unknown_name: str) -> Expression:
    """Parses a formula of the `known` names. `unknown_name` is the error for any other {name}."""
    marked: list[str] = []

    def stand_in(match: re.Match[str]) -> str:
        if not match[1] and match[0].partition("[")[0].lower() in FUNCTIONS.keys() - known:
            return match[0]
        marked.append(match[1][1:-1] if match[1] else match[0])
        return f" {_STAND_IN}{len(marked) - 1} "

    source = plain(Source.of(text).replaced(_MARKED_NAME, stand_in))
    stand_ins = {f"{_STAND_IN}{at}": name for at, name in enumerate(marked)}

    def read(match: re.Match[str]) -> Iterator[Token]:
        word, at = stand_ins.get(match[0], match[0]), match.start()
        if word.lower() in FUNCTIONS and BRACKET_NEXT.match(source.text, match.end()):
            yield Token("function", word.lower(), at)
        elif word in CONSTANTS and word not in known:
            yield Token("constant", word, at)
        elif name := _nearest(word, known):
            yield Token("variable", name, at)
        else:
            raise InputError(unknown_name, name=word, hint=suggest(word, known))

    matches = cut(
        source, 0, len(source.text), translatable("Write only what stands to the right of it.")
    )
    parser = Parser(source, tokens_of(matches, read, len(source.text)))
    program = Program.record({"0": parser.whole().value})
    return Expression(text, tuple(parser.variables), program)


def _nearest(word: str, known: Sequence[str]) -> str | None:
    """Returns the name that is spelled so, or else the only one that is spelled nearly so."""
    if word in known:
        return word
    alike = [name for name in known if name_key(canonical(name)) == name_key(canonical(word))]
    return alike[0] if len(alike) == 1 else None
