"""What new rows hold that training did not, counted over all the pieces of a file."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from gradrace.facts import predicting as facts
from gradrace.facts.fact import Fact
from gradrace.facts.groups import LevelsWithoutAFit

# Only so many unseen levels of a column are kept, so that a file full of them takes no memory.
_MOST_LEVELS_KEPT = 1000


def _keep(known: dict[str, None], levels: Iterable[str]) -> None:
    if len(known) < _MOST_LEVELS_KEPT:
        known |= dict.fromkeys(levels)


@dataclass
class Surprises:
    """Counts what new rows hold that training did not."""

    blanks: int = 0
    # Values of a LIBSVM file, at indices that training lacked.
    strays: int = 0
    empty_rows: int = 0
    # Rows that a fitted formula has no value for.
    unanswered: int = 0
    # The unit of each column that had none in training.
    units: dict[str, str] = field(default_factory=dict)
    _far_rows: int = 0
    _far_columns: dict[str, None] = field(default_factory=dict)
    _rows: Counter[str] = field(default_factory=Counter)
    _levels: dict[str, dict[str, None]] = field(default_factory=dict)
    _unfitted: dict[str, dict[str, None]] = field(default_factory=dict)

    def unseen(self, column: str, rows: int, levels: Iterable[str]) -> None:
        self._rows[column] += rows
        _keep(self._levels.setdefault(column, {}), levels)

    def unfitted(self, column: str, levels: Iterable[str]) -> None:
        """Notes levels for which a fitted formula has no parameters."""
        _keep(self._unfitted.setdefault(column, {}), levels)

    def far(self, rows: int, columns: Iterable[str]) -> None:
        self._far_rows += rows
        self._far_columns |= dict.fromkeys(columns)

    def notes(self) -> list[Fact]:
        counted = [
            (self.unanswered, facts.NoPrediction(rows=self.unanswered)),
            (self.empty_rows, facts.PassedOverEmptyRows(rows=self.empty_rows)),
            (self.blanks, facts.FilledFromTraining(blanks=self.blanks)),
            (self.strays, facts.UnknownIndices(values=self.strays)),
        ]
        notes = [note for count, note in counted if count]
        notes += [facts.UnexpectedUnit(column=name, unit=unit) for name, unit in self.units.items()]
        notes += [
            facts.UnseenLevels(column=name, rows=rows, levels=list(self._levels[name]))
            for name, rows in self._rows.items()
        ]
        notes += [
            LevelsWithoutAFit(column=name, levels=list(levels))
            for name, levels in self._unfitted.items()
        ]
        if self._far_rows:
            notes.append(facts.FarOutside(rows=self._far_rows, columns=list(self._far_columns)))
        return notes
