"""What is known of a table before it is read."""

from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Any

# As a delimiter, this stands for any run of spaces and tabs.
SPACES = " "


@dataclass(frozen=True)
class Hints:
    """What the command or a model says of a file. It settles what the file leaves open."""

    target: str | None = None
    # The `name_key` of each column that the file should have.
    names: frozenset[str] = frozenset()
    # The decimal mark for numbers that could be read either way.
    decimal: str | None = None
    encoding: str | None = None
    headerless: bool = False
    # The user's own words for "no value".
    missing: Sequence[str] = ()
    # The categories that training had.
    levels: Container[str] = ()
    # Training had no header, and only a label and a text. So each line may be a text alone.
    lone_text: bool = False


def is_partitioned(given: Any) -> bool:
    """Returns whether it is a Dask data frame, or like one."""
    return hasattr(type(given), "npartitions")
