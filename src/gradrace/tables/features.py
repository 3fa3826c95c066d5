"""Gathers the feature matrix, and explains the cells that cannot go into it."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from gradrace.results.errors import InputError
from gradrace.tables.cells import Grid
from gradrace.tables.columns import Columns
from gradrace.tables.wording import listed, quoted

_MOST_DETAILS = 5


@dataclass(frozen=True)
class BadCell:
    line: int
    text: str

    def describe(self, column: str) -> str:
        what = f"{quoted(self.text)} is not a finite number" if self.text else "the cell is blank"
        return f"Line {self.line}, column {quoted(column)}: {what}."

    def decimal_hint(self) -> str:
        marks = self.text.strip("+-0123456789")
        if marks in (".", ",") and marks != self.text:
            return f" If {marks!r} is the file's decimal mark, set --decimal {marks}"
        return ""


class FeatureMatrix:
    def __init__(self, columns: Columns) -> None:
        self._columns = columns
        # A bytearray grows in place, where joining blocks at the end would need twice the memory.
        self._values = bytearray()
        self._first_bad: dict[int, BadCell] = {}
        self._first_line: int | None = None

    def add(self, grid: Grid, values: NDArray[np.float64]) -> None:
        self._first_line = self._first_line or int(grid.lines[0])
        bad = np.isnan(values)
        for index in np.flatnonzero(bad.any(axis=0)):
            at = self._columns.features[index]
            if at not in self._first_bad:
                row = int(bad[:, index].argmax())
                cell = BadCell(int(grid.lines[row]), grid.cells[row * grid.width + at])
                self._first_bad[at] = cell
        if self._columns.empty:
            filled = grid.filled_columns()
            for at in self._columns.empty:
                if filled[at]:
                    self._first_bad[at] = BadCell(self._first_line, "")
        if not self._first_bad:
            self._values += values.tobytes()

    def finish(self) -> NDArray[np.float64]:
        if self._first_bad:
            raise InputError(self._explanation())
        matrix = np.frombuffer(self._values, dtype=np.float64)
        return matrix.reshape(-1, len(self._columns.features))

    def _explanation(self) -> str:
        columns = self._columns
        positions = sorted(self._first_bad)
        lines = [
            self._first_bad[at].describe(columns.names[at]) + self._first_bad[at].decimal_hint()
            for at in positions[:_MOST_DETAILS]
        ]
        if others := columns.named(positions[_MOST_DETAILS:]):
            lines.append(f"Text or blanks are also in {listed(others)}.")
        if set(columns.features) <= set(positions):
            lines.append(
                "Features must be numbers, and no column holds only numbers. Mend the cells, or "
                "set --delimiter or --header if the table was misread."
            )
        else:
            which = "that column" if len(positions) == 1 else "those columns"
            lines.append(
                f"Features must be numbers. Mend the cells, or leave {which} out with "
                f"{columns.drop_option(positions)}"
            )
        return "\n".join(lines)
