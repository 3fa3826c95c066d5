"""Fits the command's messages to the page, which has a few fields in place of its options."""

import difflib
import re

from gradrace.base.errors import InputError
from gradrace.base.messages import say
from gradrace.base.wording import run_together
from gradrace.facts.fact import paragraph
from gradrace.notation.parser import parse
from gradrace.options import DECLARED, flag_of
from gradrace.problems.catalog import FORMULAS, TABLES

# After a quote, such a word is the user's own.
_FLAG = re.compile(r"(?<![A-Za-z\d'\"-])(--[a-z][a-z\d-]*)")
_SENTENCE_END = re.compile(r"(?<=[.?!]\s)|(?<=[。？！])")
_WORDS_ONLY = re.compile(r"[^\W\d]+([\s-]+[^\W\d]+)*")
# A shorter word is taken for a variable, as in `x - y`.
_SHORTEST_NAME = 3
# How alike, from 0 to 1, a text must be to a built-in name that it is taken to mean.
_LIKENESS = 0.8


def for_the_page(text: str) -> str:
    """Returns a note or a verdict without the sentences about options that the page lacks."""
    sentences = _SENTENCE_END.split(_with_fields(text))
    return "".join(sentence for sentence in sentences if not _names_an_option(sentence)).strip()


def error_for_the_page(text: str) -> str:
    """Returns an error with its cause, which comes first, and only the cures that the page has."""
    text = _with_fields(text)
    if not _names_an_option(text):
        return text
    cause, *cures = _SENTENCE_END.split(text)
    kept = cause + for_the_page("".join(cures))
    return paragraph([kept.strip(), say("The command `gradrace race` has options for this.")])


def _with_fields(text: str) -> str:
    """Returns the text with the page's fields in place of the options that they stand for."""
    fields = {
        "--start": say("Start"),
        "--target": say("target"),
        "--formula": say("formula"),
        "--noise": say("noise"),
    }
    pieces = _FLAG.split(text)
    pieces[1::2] = [f"“{fields[flag]}”" if flag in fields else flag for flag in pieces[1::2]]
    return run_together(pieces)


def _names_an_option(text: str) -> bool:
    return not set(map(flag_of, DECLARED)).isdisjoint(_FLAG.findall(text))


def refuse_unknown_name(text: str) -> None:
    """Raises an error for a misspelt or unknown name, which would race as a variable."""
    text, built_in = text.strip(), [*FORMULAS, *TABLES]
    name = text.lower().replace("_", "-")
    if name in built_in or not _WORDS_ONLY.fullmatch(text):
        return
    for meant in difflib.get_close_matches(name, built_in, n=1, cutoff=_LIKENESS):
        raise InputError(
            "there is no built-in problem {text:quoted}. Did you mean {name}?",
            text=text,
            name=meant,
        )
    words = re.findall(r"\w+", text)
    if max(map(len, words)) >= _SHORTEST_NAME and set(parse(text).variables) == set(words):
        raise InputError(
            "there is no built-in problem {text:quoted}. Choose one from the list, or type a "
            "formula such as x^2 + 10y^2.",
            text=text,
        )
