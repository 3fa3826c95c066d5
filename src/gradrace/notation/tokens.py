"""Cuts a formula into tokens, and runs of letters such as `2pixy` into their factors."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Literal, NamedTuple

from gradrace.base.errors import InputError, did_you_mean
from gradrace.base.messages import say, translatable
from gradrace.notation.spelling import APPLIED, FRACTION, Source
from gradrace.notation.vocabulary import CONSTANTS, FUNCTIONS, GREEK
from gradrace.tracing.conditions import COMPARISONS

_LETTER = r"[^\W\d_]"
_TOKEN = re.compile(
    rf"""(?P<space>\s+)
    |(?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?)
    |(?P<word>{_LETTER}(?:{_LETTER}|[0-9_])*)
    |(?P<sign>\*\*|[<>=!]=|<>|&&|[-<>&+*/^(),\[\]{{}}|{APPLIED}{FRACTION}])""",
    re.VERBOSE,
)
_PIECE = re.compile(rf"(?:{'|'.join(sorted(GREEK))}|pi|[A-Za-zα-ω])(?:_?[0-9]+)?")
BRACKET_NEXT = re.compile(rf"\s*[(\[{{{APPLIED}]")
POWER_NEXT = re.compile(r"\s*(\^|\*\*)")
_SIGNS = {"**": "^", "[": "(", "]": ")", "{": "(", "}": ")"}
_SIGNS |= {"<>": "!=", "&": "and", "&&": "and"}

Kind = Literal["number", "variable", "constant", "function", "sign", "end"]
_NO_EQUATION = translatable("Give a function to minimise, not an equation.")


class Token(NamedTuple):
    """A piece of a formula, and where it begins in the source's text."""

    kind: Kind
    text: str
    at: int


def tokenize(source: Source, at: int, declared: Collection[str]) -> list[Token]:
    """Returns the tokens from `at` on. The `declared` names are always variables."""
    matches = cut(source, at, len(source.text), _NO_EQUATION)
    words = _Words(source, [match for match in matches if match.lastgroup == "word"], declared)
    return tokens_of(matches, words.read, len(source.text))


def cut(source: Source, at: int, end: int, for_equals: str) -> list[re.Match[str]]:
    """Cuts the text into words, numbers, signs and spaces. `for_equals` cures a stray =."""
    formula, matches = source.text[:end], list[re.Match[str]]()
    while at < len(formula):
        match = _TOKEN.match(formula, at)
        if not match and formula[at] == "=":
            raise source.error(at, "'=' cannot be part of a formula. {cure}", cure=say(for_equals))
        if not match:
            raise source.error(at, "{sign!r} cannot be part of a formula.", sign=formula[at])
        matches.append(match)
        at = match.end()
    return matches


def tokens_of(
    matches: list[re.Match[str]], read: Callable[[re.Match[str]], Iterable[Token]], end: int
) -> list[Token]:
    """Turns what `cut` found into tokens. `read` does so for each word."""
    tokens: list[Token] = []
    for match in matches:
        if match[0].lower() in ("and", "or") and _follows_a_comparison(tokens):
            tokens.append(Token("sign", match[0].lower(), match.start()))
        elif match.lastgroup == "word":
            tokens.extend(read(match))
        elif match.lastgroup == "number":
            tokens.append(Token("number", match[0], match.start()))
        elif match.lastgroup == "sign":
            tokens.append(Token("sign", _SIGNS.get(match[0], match[0]), match.start()))
    return [*tokens, Token("end", "", end)]


def _follows_a_comparison(tokens: list[Token]) -> bool:
    """Returns whether `and` or `or` can come next. Anywhere else, such a word is a name."""
    compares = any(token.kind == "sign" and token.text in COMPARISONS for token in tokens)
    return compares and (tokens[-1].kind != "sign" or tokens[-1].text in (")", "|"))


def canonical(name: str) -> str:
    """Returns a variable's name without the mark of a subscript, since `x_1` is `x1`."""
    return re.sub(r"_(?=[0-9]+$)", "", name)


def pieces_of(word: str) -> list[str]:
    """Returns the word as letters with their subscripts, or nothing if it is not made of such."""
    pieces = _PIECE.findall(word)
    return pieces if "".join(pieces) == word else []


def unknown_function(source: Source, word: str, at: int) -> InputError:
    """Returns the error for a word before a bracket, with the nearest function if there is one."""
    cure = did_you_mean(word, FUNCTIONS) if len(word) > 1 else None
    if not cure:
        cure = say("For a product, write {word}*(...).", word=word)
    return source.error(at, "unknown function {word}. {cure}", word=word, cure=cure)


class _Words:
    """Reads each word by what the rest of the formula shows to be a variable."""

    def __init__(
        self, source: Source, words: list[re.Match[str]], declared: Collection[str]
    ) -> None:
        self.source, self.formula, self.declared = source, source.text, declared
        # A word that stands somewhere without a bracket after it is no function.
        self.alone = {*declared} | {
            canonical(word[0]) for word in words if not BRACKET_NEXT.match(source.text, word.end())
        }

    def read(self, match: re.Match[str]) -> Iterator[Token]:
        word, at = match[0], match.start()
        factors, function = self._divide(match)
        for factor in factors:
            constant = factor in CONSTANTS or factor.lower() == "pi"
            constant = constant and factor not in self.declared
            name = factor.lower() if constant else canonical(factor)
            yield Token("constant" if constant else "variable", name, at)
            at += len(factor)
        if function:
            yield Token("function", function, match.start() + len(word) - len(function))

    def _divide(self, match: re.Match[str]) -> tuple[list[str], str]:
        """Returns the word's factors, and the function that it ends in or else ""."""
        word = match[0]
        if canonical(word) in self.declared:
            return [word], ""
        bracket = bool(BRACKET_NEXT.match(self.formula, match.end()))
        if with_function := self._split_off_function(match, bracket):
            return with_function
        pieces = pieces_of(word)
        unknown = sum(not self._known(piece) for piece in pieces)
        if bracket and (unknown or not pieces) and canonical(word) not in self.alone:
            raise unknown_function(self.source, word, match.start())
        # `mx` and `axy` are products; `weight` is one name.
        product = pieces and (len(pieces) <= 2 or unknown <= 1) and word.lower() != "pi"
        return pieces if product else [word], ""

    def _split_off_function(
        self, match: re.Match[str], bracket: bool
    ) -> tuple[list[str], str] | None:
        """Returns the factors and the function of a word such as the xsin of xsin(y)."""
        word = match[0]
        applied = bracket or bool(POWER_NEXT.match(self.formula, match.end()))
        for name in sorted(FUNCTIONS, key=len, reverse=True):
            head, found, tail = word.lower().partition(name)
            if not found:
                continue
            head, tail = word[: len(head)], word[len(word) - len(tail) :]
            if applied and not tail and self._all_known(head):
                return pieces_of(head), name
            if not bracket and self._all_known(head) and self._all_known(tail.lstrip("0123456789")):
                raise self.source.error(
                    match.start() + len(head),
                    "{name} needs brackets around its argument, as in {name}({argument}).",
                    name=name,
                    argument=tail or "x",
                )
        return None

    def _known(self, piece: str) -> bool:
        usual = piece[0] in "xyz" and piece not in GREEK
        return usual or piece in CONSTANTS or canonical(piece) in self.alone

    def _all_known(self, text: str) -> bool:
        return not text or (bool(pieces_of(text)) and all(map(self._known, pieces_of(text))))
