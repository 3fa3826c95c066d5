"""The language in which messages are worded. It is chosen for one call, and not for the process."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")

ENGLISH = "en"
LANGUAGES = (ENGLISH, "zh")
VARIABLE = "GRADRACE_LANG"
CATALOGUES = Path(__file__).parents[1] / "locales"

_chosen: ContextVar[str | None] = ContextVar("language", default=None)


def language_named(name: object) -> str | None:
    """Returns the language that a name such as zh or zh_CN.UTF-8 stands for, if it is known."""
    code = re.split(r"[-_.]", str(name).strip().lower())[0]
    return code if code in LANGUAGES else None


def language() -> str:
    """Returns the present language: the call's, or else that of GRADRACE_LANG, or else English."""
    if chosen := _chosen.get():
        return chosen
    name = os.environ.get(VARIABLE)
    return (name and language_named(name)) or ENGLISH


@contextmanager
def speaking(name: str | None) -> Iterator[None]:
    """Words every message within the block in this language. None keeps the present one."""
    token = _chosen.set(name or language())
    try:
        yield
    finally:
        _chosen.reset(token)


def in_present_language(work: Callable[..., T]) -> Callable[..., T]:
    """Returns the work bound to the present language, for another thread or process to do."""
    return partial(_call_speaking, language(), work)


def _call_speaking(name: str, work: Callable[..., T], /, *args: Any) -> T:
    with speaking(name):
        return work(*args)


@cache
def catalogue(name: str) -> dict[str, str]:
    """Returns a language's translation of each template. English has none, and reads no file."""
    if name == ENGLISH:
        return {}
    import polib

    entries = polib.pofile(str(CATALOGUES / f"{name}.po")).translated_entries()
    # Chinese has one form for every count.
    translations = {
        form: entry.msgstr_plural[0]
        for entry in entries
        if entry.msgid_plural
        for form in (entry.msgid, entry.msgid_plural)
    }
    return translations | {entry.msgid: entry.msgstr for entry in entries if entry.msgstr}
