"""What every kind of file is turned into: column names, and blocks of rows."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.typing import NDArray

from gradrace.tables.cells import Indices
from gradrace.tables.numbers import NumberReader

MOST_CELLS = 2_000_000_000


@dataclass(frozen=True)
class Part:
    """Some columns of a block of rows."""

    lines: Indices
    # NaN wherever a cell is not a finite number.
    numbers: NDArray[np.float64]
    # The cells that are neither numbers nor blank, with their places in `numbers`, flattened.
    words: pl.Series
    word_places: Indices
    # Further columns as they were typed.
    verbatim: list[pl.Series]

    @classmethod
    def of_text(cls, lines: Indices, verbatim: list[pl.Series]) -> "Part":
        return cls(
            lines, np.zeros((len(lines), 0)), pl.Series(dtype=pl.String), lines[:0], verbatim
        )


class Table(ABC):
    header: list[str] | None
    width: int
    numbers: NumberReader
    # What a message calls the number of a row.
    unit = "Line"
    encoding: str | None = None
    captions: Sequence[str] = ()
    # The positions of columns whose own type says that they hold categories.
    categorical: Collection[int] = ()

    @abstractmethod
    def parts(self, positions: list[int], verbatim: list[int]) -> Iterator[Part]:
        """There is at least one. Can be read once."""
