"""The errors that gradrace raises, and help with wording them."""

import difflib
from collections.abc import Iterable
from typing import Any

from gradrace.base.messages import Template, say, translatable, translated
from gradrace.base.wording import punctuation

_MOST_CHOICES_SHOWN = 20
# The system's own words for the usual failures of a file or a port.
_SYSTEM_CAUSES = (
    translatable("No such file or directory"),
    translatable("Permission denied"),
    translatable("Is a directory"),
    translatable("Not a directory"),
    translatable("No space left on device"),
    translatable("Read-only file system"),
    translatable("Address already in use"),
)


class _WordedError(Exception):
    def __init__(self, message: Template, /, **values: Any) -> None:
        """With `values` the message is a template, as `say` takes it. Otherwise it is plain."""
        super().__init__(say(message, **values) if values else translated(str(message)))


class InputError(_WordedError, ValueError):
    """Input that gradrace cannot use. The message names the cause and the cure."""


class FitError(_WordedError, RuntimeError):
    """A fit that produced no usable model."""


def cause_of(error: OSError) -> str:
    """Returns the system's words for a failure, in the present language if it is a usual one."""
    cause = error.strerror or str(error)
    return translated(cause) if cause in _SYSTEM_CAUSES else cause


def did_you_mean(name: str, choices: Iterable[str]) -> str | None:
    """Returns a sentence that offers the choice nearest to a mistyped name, if one is near."""
    by_folded = {choice.casefold(): choice for choice in choices}
    nearest = difflib.get_close_matches(name.casefold(), by_folded, cutoff=0.7)
    if not nearest:
        return None
    # Swapped letters come first: adma is adam, not adamax.
    best = min(nearest, key=lambda choice: sorted(choice) != sorted(name.casefold()))
    return say("Did you mean {choice}?", choice=by_folded[best])


def suggest(name: str, choices: Iterable[str]) -> str:
    """Returns a sentence that offers the choice nearest to a mistyped name, or lists them."""
    by_folded = {choice.casefold(): choice for choice in choices}
    if question := did_you_mean(name, by_folded.values()):
        return question
    shown = punctuation().item.join(list(by_folded.values())[:_MOST_CHOICES_SHOWN])
    if len(by_folded) > _MOST_CHOICES_SHOWN:
        return say("Choose from: {choices}, ...", choices=shown)
    return say("Choose from: {choices}.", choices=shown)
