"""Converts a checkpoint of format 2, which 0.4.0 wrote."""

from typing import Any

from gradrace.base.arrays import Array

# A setting of every job that began with 0.4.0 or earlier, which must keep its held-out rows.
MARK = "the way that 0.4.0 held out rows"


def migrate(description: Any, arrays: dict[str, Array]) -> None:
    """Marks the job. Its entries are already as they are today."""
    description["settings"][MARK] = "on"
