"""What new rows hold that training did not, counted over all the pieces of a file."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from gradrace.base.wording import counted
from gradrace.tables.names import quoted, quoted_list

# Of each column, so that a file of strangers takes no memory.
_MOST_LEVELS_KEPT = 1000


@dataclass
class Surprises:
    blanks: int = 0
    # Values of a LIBSVM file, at indices that training lacked.
    strays: int = 0
    empty_rows: int = 0
    # Rows that a fitted formula has no value for.
    unanswered: int = 0
    # By column, where training had none.
    units: dict[str, str] = field(default_factory=dict)
    _far_rows: int = 0
    _far_columns: dict[str, None] = field(default_factory=dict)
    _rows: Counter[str] = field(default_factory=Counter)
    _levels: dict[str, dict[str, None]] = field(default_factory=dict)

    def unseen(self, column: str, rows: int, levels: Iterable[str]) -> None:
        self._rows[column] += rows
        if len(known := self._levels.setdefault(column, {})) < _MOST_LEVELS_KEPT:
            known |= dict.fromkeys(levels)

    def far(self, rows: int, columns: Iterable[str]) -> None:
        self._far_rows += rows
        self._far_columns |= dict.fromkeys(columns)

    def notes(self) -> list[str]:
        filled = f"Filled {counted(self.blanks, 'blanks')} with the mean from training."
        left = f"Left out {counted(self.strays, 'values')} at indices that training lacked."
        passed = (
            f"Passed over {counted(self.empty_rows, 'empty rows')}, so the predictions do not line "
            "up with the file. --keep copies a column to match them by."
        )
        unanswered = (
            f"No prediction for {counted(self.unanswered, 'rows')} with a blank, or where the "
            "formula is not defined."
        )
        far = (
            f"Predicted {counted(self._far_rows, 'rows')} far outside the training range, in "
            f"{quoted_list([*self._far_columns])}. Such predictions may be far off."
        )
        return [
            *[unanswered] * bool(self.unanswered),
            *[passed] * bool(self.empty_rows),
            *[filled] * bool(self.blanks),
            *[left] * bool(self.strays),
            *(
                f"Passed over the unit {quoted(unit)} in {quoted(name)}; training had none."
                for name, unit in self.units.items()
            ),
            *(
                f"Column {quoted(name)} has unseen categories in {counted(rows, 'rows')}, "
                f"taken as average: {quoted_list([*self._levels[name]])}."
                for name, rows in self._rows.items()
            ),
            *[far] * bool(self._far_rows),
        ]
