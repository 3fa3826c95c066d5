"""The error that bad input raises, and help with wording it."""

import difflib
from collections.abc import Iterable

_MOST_CHOICES_SHOWN = 20


class InputError(ValueError):
    """Input that gradrace cannot use. The message names the cause and the cure."""


class FitError(RuntimeError):
    """A fit that produced no usable model."""


def suggest(name: str, choices: Iterable[str]) -> str:
    """A sentence that offers the choice nearest to a mistyped name, or else lists them."""
    by_folded = {choice.casefold(): choice for choice in choices}
    nearest = difflib.get_close_matches(name.casefold(), by_folded, cutoff=0.7)
    if nearest:
        # Swapped letters come first: adma is adam, not adamax.
        best = min(nearest, key=lambda choice: sorted(choice) != sorted(name.casefold()))
        return f"Did you mean {by_folded[best]}?"
    shown = list(by_folded.values())[:_MOST_CHOICES_SHOWN]
    more = ", ..." if len(by_folded) > len(shown) else "."
    return f"Choose from: {', '.join(shown)}{more}"
