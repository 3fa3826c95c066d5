"""Roughly where a formula's rows lay, so that its curve can be drawn and read without them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from gradrace.base.arrays import Array

# A column with at most so many values is a setting, with a curve for each.
MOST_LEVELS = 12
# The middle of a column and its number of values are taken from about so many rows.
_ROWS_LOOKED_AT = 4096


@dataclass(frozen=True)
class Outline:
    """For each column, a few rounded values, which give away no row's."""

    # Its lowest value, its lowest above 0, the middle of those above 0, and its highest.
    marks: list[list[float]]
    # The column with the most values, along which curves run.
    across: int
    # The values of each other column, if they are few.
    levels: list[list[float]]

    @classmethod
    def of(cls, columns: Array) -> Outline:
        """Returns the outline of columns that have the shape (columns, rows)."""
        some = columns
        if columns.shape[1] > _ROWS_LOOKED_AT:
            some = columns[:, np.random.default_rng(0).choice(columns.shape[1], _ROWS_LOOKED_AT)]
        values = [np.unique(column) for column in some]
        across = int(np.argmax(list(map(len, values))))
        levels: list[list[float]] = [
            each.tolist() if at != across and len(each) <= MOST_LEVELS else []
            for at, each in enumerate(values)
        ]
        return cls(list(map(_marks, columns, some)), across, levels)

    def checked(self, width: int) -> Outline:
        """Returns a stored outline of so many columns, or raises ValueError."""
        marks = np.array(self.marks, float)
        is_sound = marks.shape == (width, 4) and np.isfinite(marks).all()
        if not (is_sound and self.across in range(width) and len(self.levels) == width):
            raise ValueError
        return Outline(marks.tolist(), int(self.across), [[*map(float, x)] for x in self.levels])


def _marks(column: Array, some: Array) -> list[float]:
    low, high = float(column.min()), float(column.max())
    positive = some[some > 0] if (some > 0).any() else np.array([high])
    marks = np.array([low, positive.min(), np.median(positive), high])
    # Each keeps two digits of its own size or of the range, whichever is finer.
    sizes = np.minimum(np.abs(marks), high - low or np.inf)
    steps = 10.0 ** np.floor(np.log10(np.where(sizes > 1e-300, sizes, 1)) - 1)
    counts = np.round(marks / steps, 6)
    return [*map(float, np.append(np.floor(counts[:-1]), np.ceil(counts[-1])) * steps)]
