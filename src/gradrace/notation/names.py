"""Decides what each name in an equation is: a function, a constant, a column or a parameter."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from difflib import SequenceMatcher

from gradrace.base.errors import suggest
from gradrace.base.wording import name_key
from gradrace.notation.differential import refuse_derivatives
from gradrace.notation.spelling import Source, plain
from gradrace.notation.tokens import (
    BRACKET_NEXT,
    POWER_NEXT,
    Token,
    canonical,
    pieces_of,
    unknown_function,
)
from gradrace.notation.vocabulary import FUNCTIONS, GREEK

_QUOTES = '""', "``", "''", "“”", "‘’", "「」"
QUOTED = re.compile("|".join(f"{pair[0]}[^{pair[1]}]+{pair[1]}" for pair in _QUOTES))
# While the rest is respelt, this word and a number stand for a quoted name.
_STAND_IN = "QuotedName"
PLAIN_NAME = re.compile(r"[^\W\d_]\w*")
_SYMBOL = re.compile(r"[^\W\d_]_?\d*")
_STANDS_IN = re.compile(rf"{_STAND_IN}(\d+)")
# This matches a factor that is written against e, as the A of Ae^(-kx).
_TIMES_EULER = re.compile(r"[^\W\d_]\d?e\s*(\^|\*\*)\s*[-({]")
# A name that is this similar to a column's is a mistyping of it: three of four letters agree.
_NEAR = 0.74


def spelled(column: str) -> str:
    """Returns the column's name as a formula has it, in quotes if it needs them."""
    if PLAIN_NAME.fullmatch(column) and plain(Source.of(column)).text == column:
        return column
    pair = next((pair for pair in _QUOTES if pair[1] not in column), _QUOTES[0])
    return f"{pair[0]}{column}{pair[1]}"


def refuse_differential(text: str, columns: Sequence[str], declared: Collection[str]) -> None:
    """Refuses a differential equation. This comes first, since y' would open a quoted name."""
    keys = {name_key(name) for name in (*columns, _STAND_IN)} - {""}

    def is_column(name: str) -> bool:
        return name_key(name) in keys

    def stand_in(match: re.Match[str]) -> str:
        return f" {_STAND_IN} " if is_column(match[0][1:-1]) else match[0]

    refuse_derivatives(Source.of(text).replaced(QUOTED.pattern, stand_in), is_column, declared)


def with_stand_ins(text: str) -> tuple[Source, list[str]]:
    """Returns the plain source with a stand-in for each quoted name, and those names."""
    quoted: list[str] = []

    def stand_in(match: re.Match[str]) -> str:
        quoted.append(match[0][1:-1])
        return f" {_STAND_IN}{len(quoted) - 1} "

    return plain(Source.of(text).replaced(QUOTED.pattern, stand_in)), quoted


def without_subscripts(
    matches: list[re.Match[str]],
) -> tuple[list[re.Match[str]], dict[int, re.Match[str]]]:
    """Takes the [run] out of each A[run], and returns what it holds by the position of the A."""
    matches, subscripts = [one for one in matches if one.lastgroup != "space"], {}
    for at in reversed(range(len(matches) - 3)):
        if len(four := matches[at : at + 4]) < 4:
            continue
        name, opening, inside, closing = four
        is_name = name.lastgroup == "word" and name[0].lower() not in (*FUNCTIONS, "pi", "π")
        if is_name and (opening[0], closing[0]) == ("[", "]"):
            subscripts[name.start()] = inside
            del matches[at + 1 : at + 4]
    return matches, subscripts


class NameReader:
    """Reads each word as a function, a constant, a column or a parameter."""

    def __init__(
        self,
        source: Source,
        columns: Sequence[str],
        quoted: Sequence[str],
        declared: Collection[str],
        right: Sequence[re.Match[str]],
        left: Sequence[re.Match[str]],
        subscripts: Mapping[int, re.Match[str]],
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
            for name in map(self._name_in, (one for one in right if one.start() not in subscripts))
            if name and name_key(name) in self._by_key and (name in columns or name not in declared)
        ]
        # The columns that the formula uses, by their spelling in it.
        self.columns: dict[str, str] = {}
        self._spellings: dict[str, str] = {}
        # The column of each parameter that is written as A[run].
        self._subscripts, self.grouped = subscripts, dict[str, str]()

    def read(self, match: re.Match[str]) -> Iterator[Token]:
        """Yields the word's token, or one for each factor if the word is a product."""
        word, at, text = match[0], match.start(), self._source.text
        bracket, power = BRACKET_NEXT.match(text, match.end()), POWER_NEXT.match(text, match.end())
        is_column = word in self._all
        if at in self._subscripts:
            yield self._grouped(word, at, self._subscripts[at])
        elif stand_in := _STANDS_IN.fullmatch(word):
            yield self._quoted_column(self._quoted[int(stand_in[1])], at)
        elif word.lower() in FUNCTIONS and (bracket or (power and not is_column)):
            yield Token("function", word.lower(), at)
        elif word in self._declared and not is_column:
            yield Token("variable", word, at)
        elif ((word == "e" and power) or word.lower() in ("pi", "π")) and not is_column:
            yield Token("constant", word.lower(), at)
        elif _TIMES_EULER.match(text, at) and not self._named(word, at):
            yield self._column_or_parameter(word[:-1], at)
            yield Token("constant", "e", at)
        elif found := self._loosely(word, at):
            yield self._column(found, at)
        elif factors := self._factors(word):
            yield from (self._column_or_parameter(factor, at) for factor in factors)
        else:
            self._refuse_function(word, at, bool(bracket))
            yield self._parameter(word, at)

    def _grouped(self, word: str, at: int, inside: re.Match[str]) -> Token:
        """Returns the parameter that has a value for each level of the column in its brackets."""
        if word in self._all or _STANDS_IN.fullmatch(word):
            raise self._source.error(
                at,
                "this is a column, and only a parameter can have a value for each level. "
                "Rename the parameter, or write * for a product.",
            )
        name = self._name_in(inside)
        if not (column := name and self._named(name, inside.start())):
            raise self._source.error(
                inside.start(),
                "{word}[...] takes the column whose levels each get their own {word}, and there "
                "is no column {name!r}. For a product, write *. {cure}",
                word=word,
                name=name or inside[0],
                cure=suggest(name, self._all),
            )
        text = f"{self._spellings.setdefault(canonical(word), word)}[{spelled(column)}]"
        self.grouped[text] = column
        return Token("variable", text, at)

    def _quoted_column(self, name: str, at: int) -> Token:
        if found := self._named(name, at):
            return self._column(found, at)
        cure = suggest(name, self._all)
        raise self._source.error(at, "there is no column {name!r}. {cure}", name=name, cure=cure)

    def _factors(self, word: str) -> list[str]:
        """Returns the factors of a product such as bx, or nothing for a name such as xc or x0."""
        factors = pieces_of(word)
        is_product = len(factors) > 1 and word not in GREEK and set(factors[1:]) <= set(self._all)
        return factors if is_product else []

    def _refuse_function(self, word: str, at: int, bracket: bool) -> None:
        """Refuses a word that was meant as a function, but lacks its brackets or is unknown."""
        if word == "if":
            raise self._source.error(at, "write a condition as if(x < c, a, b).")
        if word.lower() in FUNCTIONS and word.lower() not in ("min", "max", "if"):
            raise self._source.error(at, "{name} needs brackets around its argument.", name=word)
        if bracket and len(pieces_of(word)) != 1 and not self._near_column(word):
            raise unknown_function(self._source, word, at)

    def _column_or_parameter(self, word: str, at: int) -> Token:
        return self._column(word, at) if word in self._all else self._parameter(word, at)

    def _name_in(self, match: re.Match[str]) -> str:
        """Returns the name in a match, or "" for a sign, a number, a function or the e of e^x."""
        word, text = match[0], self._source.text
        if stand_in := _STANDS_IN.fullmatch(word):
            return self._quoted[int(stand_in[1])]
        is_function = word.lower() in FUNCTIONS and BRACKET_NEXT.match(text, match.end())
        is_euler = word == "e" and POWER_NEXT.match(text, match.end())
        return "" if match.lastgroup != "word" or is_function or is_euler else word

    def _named(self, name: str, at: int) -> str | None:
        """Returns the column with this name, or else the only one that is spelled nearly so."""
        alike = self._by_key.get(name_key(name), [])
        found = [column for column in alike if column == name] or alike
        if len(found) > 1:
            raise self._source.error(
                at, "several columns are named {name!r}. Rename one.", name=name
            )
        return found[0] if found else None

    def _loosely(self, word: str, at: int) -> str | None:
        """Returns the column that the word names, also in another letter case.

        That does not hold if the formula also spells the column exactly, as with t beside T.
        """
        found = self._named(word, at)
        if not found or found == word:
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
            "is {word} the column {column}, or a parameter? For the column, write {column}. "
            "For a parameter, rename it or name it in --start.",
            word=word,
            column=spelled(found),
        )

    def _is_twin(self, word: str) -> bool:
        """Returns whether the formula also spells that column exactly, as with t beside T."""
        return not self._exact.isdisjoint(self._by_key[name_key(word)])

    def _column(self, column: str, at: int) -> Token:
        name = spelled(column)
        self.columns[name] = column
        return Token("variable", name, at)

    def _parameter(self, word: str, at: int) -> Token:
        if column := self._near_column(word):
            raise self._source.error(
                at,
                "{word} is no column. Did you mean {column}? "
                "For a parameter, rename it or name it in --start.",
                word=word,
                column=spelled(column),
            )
        return Token("variable", self._spellings.setdefault(canonical(word), word), at)

    def _near_column(self, word: str) -> str | None:
        return next((one for one in self._all if self._is_near(word, one)), None)

    def _is_near(self, word: str, column: str) -> bool:
        """Returns whether the word is likely a mistyping of the column's name."""
        ours, theirs, is_used = name_key(word), name_key(column), column in self._exact
        stems = [re.sub(r"\d+$", "", name) for name in (ours, theirs)]
        if stems[0] == stems[1] and ours != theirs:
            # x3 beside x1 and x2 is missing. x0 and dose50 are parameters.
            is_numbered = stems[0] != ours and stems[1] != theirs
            return is_numbered and int(ours[len(stems[0]) :]) > 0 and word[0] == column[0]
        first_word = name_key(re.split(r"[^\w]|(?<=\w\w)_", column)[0])
        if not is_used and ours in (theirs, first_word):
            return True
        # One of two Chinese characters is as little as one of four letters.
        shortest, near = (2, 0.5) if word > "\u2e80" and not is_used else (3, _NEAR)
        if min(len(ours), len(theirs)) < shortest or ours == theirs or word in GREEK:
            return False
        if is_used and re.fullmatch(rf"{re.escape(column)}_\w+|\w+_{re.escape(column)}", word):
            return False
        return SequenceMatcher(None, ours, theirs).ratio() >= near or sorted(ours) == sorted(theirs)
