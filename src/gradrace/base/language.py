"""The language in which messages are worded. It is chosen for one call, and not for the process."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

ENGLISH = "en"
LANGUAGES = (ENGLISH, "zh")

_chosen: ContextVar[str | None] = ContextVar("language", default=None)


def language() -> str:
    """Returns the present language: the call's, or else that of GRADRACE_LANG, or else English."""
    name = _chosen.get() or os.environ.get("GRADRACE_LANG")
    return name if name in LANGUAGES else ENGLISH


@contextmanager
def speaking(name: str | None) -> Iterator[None]:
    """Words every message within the block in this language. None keeps the present one."""
    token = _chosen.set(name or _chosen.get())
    try:
        yield
    finally:
        _chosen.reset(token)
