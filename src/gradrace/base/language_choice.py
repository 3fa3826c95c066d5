"""Lets a public call take `lang`, and makes its result keep to that language."""

import os
from collections.abc import Callable, Iterator
from functools import wraps
from types import GeneratorType
from typing import Any, TypeVar, cast

from gradrace.base.errors import InputError
from gradrace.base.language import LANGUAGES, VARIABLE, language, language_named, speaking

T = TypeVar("T")
Call = TypeVar("Call", bound=Callable[..., Any])


def checked_language(flag: str, given: object) -> str:
    """Returns the language that an option names."""
    if not (name := language_named(given)):
        raise InputError(
            "{flag} takes {languages:or}, not {given!r}.",
            flag=flag,
            languages=LANGUAGES,
            given=given,
        )
    return name


def chosen_language(given: object) -> str:
    """Returns the language of a call whose `lang` is this. A mistyped GRADRACE_LANG is refused."""
    if given is not None:
        return checked_language("--lang", given)
    if name := os.environ.get(VARIABLE):
        checked_language(VARIABLE, name)
    return language()


def takes_language(call: Call) -> Call:
    """Makes a function word its messages in the language that its keyword `lang` names."""

    @wraps(call)
    def worded(*args: Any, **keywords: Any) -> Any:
        with speaking(chosen_language(keywords.get("lang"))):
            return call(*args, **keywords)

    return cast(Call, worded)


def in_own_language(method: Call) -> Call:
    """Makes a method of a result speak the result's `_language`, unless it is given a `lang`."""

    @wraps(method)
    def worded(self: Any, *args: Any, **keywords: Any) -> Any:
        given = keywords.get("lang")
        name = self._language if given is None else chosen_language(given)
        with speaking(name):
            result = method(self, *args, **keywords)
        return _each_speaking(name, result) if isinstance(result, GeneratorType) else result

    return cast(Call, worded)


def _each_speaking(name: str | None, items: Iterator[T]) -> Iterator[T]:
    """Yields items that are made in a language, which the code that takes them does not inherit."""
    while True:
        with speaking(name):
            try:
                item = next(items)
            except StopIteration:
                return
        yield item
