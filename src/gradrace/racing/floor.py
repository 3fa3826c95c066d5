"""A loss below the least that it can be shows a fault, and is never a gain."""

from gradrace.base.errors import InputError
from gradrace.racing.records import Record


class ImpossibleLossError(InputError):
    """Ends a run whose loss has fallen below its floor."""


def fell_below_floor(run: Record) -> bool:
    """Returns whether the run ended with an `ImpossibleLossError`."""
    # A checkpoint keeps only the name of an error's class.
    return type(run.error).__name__ == ImpossibleLossError.__name__
