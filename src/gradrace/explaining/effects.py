"""A column's effect: the mean prediction when every row is given the same value in that column.

This is known as partial dependence. It is taken only at values that rows have.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from gradrace.base.arrays import Array
from gradrace.explaining.cycles import Cycle
from gradrace.explaining.inputs import Input, Inputs
from gradrace.explaining.spacing import Grid
from gradrace.explaining.stages import Coded, Stages
from gradrace.models.predictor import log_probabilities

# A curve has so many points, and that of a date more, so that its seasons show.
POINTS, _POINTS_OF_A_DATE = 25, 100
_MOST_LEVELS = 200
_SCORES_AT_ONCE = 2**20
# A blank is shown if it differs from its fill by this share of the predictions' spread.
_LEAST_DIFFERENCE = 0.05


class Effect(NamedTuple):
    """One column's effect, in JSON values, which model files store."""

    # The column's kind, or the unit of a date's cycle.
    kind: str
    # Levels from the commonest down, numbers, a date's days since 1970, a time's hours, or a
    # cycle's steps. The last is None if a blank has an effect of its own.
    values: list[Any]
    # For each value: the mean prediction, the second class's probability, or that of each class.
    predictions: list[list[float]]
    # The same for the rows as they are, and how many those were.
    average: list[float]
    rows: int
    # As in a `Grid`.
    gaps: list[int]
    log_unit: float = 0.0

    @property
    def known(self) -> list[Any]:
        """The values without the blank."""
        return [value for value in self.values if value is not None]


@dataclass(frozen=True)
class Effects:
    """Works out effects, at values that the `features` have and averaged over `rows`."""

    stages: Stages
    inputs: Inputs
    features: Any
    rows: Coded

    def of(self, subject: Input | Cycle) -> Effect:
        """Returns the effect of a column that is not text, or of a date's cycle."""
        if isinstance(subject, Cycle):
            return self._of_cycle(subject)
        return self._of_levels(subject) if subject.kind == "category" else self._of_curve(subject)

    def _of_levels(self, column: Input) -> Effect:
        levels = np.argsort(np.negative(column.encoding.fills), kind="stable")[:_MOST_LEVELS]
        means = self._means(column.places, *column.entries(levels))
        return self._effect(column.kind, [column.encoding.parts[at] for at in levels], means)

    def _of_cycle(self, cycle: Cycle) -> Effect:
        steps, cells = cycle.steps(self._known_values(cycle.column))
        means = self._means(cycle.places, cycle.places, cells)
        return self._effect(cycle.unit, steps.tolist(), means)

    def _of_curve(self, column: Input) -> Effect:
        points = _POINTS_OF_A_DATE if column.kind == "date" else POINTS
        grid = Grid.of(self._known_values(column), points, may_be_log=column.kind == "number")
        values = grid.values.tolist()
        means = self._means(column.steady_places, *column.entries(grid.values))
        if blank := self._of_blank(column):
            values, means = [*values, None], [*means, blank]
        effect = self._effect(column.kind, values, means)
        return effect._replace(gaps=grid.gaps, log_unit=grid.log_unit)

    def _of_blank(self, column: Input) -> list[float] | None:
        """Returns a blank's mean prediction, if rows have blanks and the model tells them apart."""
        if not column.blanks(self.features).any():
            return None
        # A model can know a blank only by its exact fill, so the next float is an ordinary value.
        fills = np.array(column.encoding.fills)
        cells = np.array([fills, np.nextafter(fills, np.inf)])
        blank, filled = self._means(column.places, column.places, cells)
        differs = np.abs(np.subtract(blank, filled)) > _LEAST_DIFFERENCE * self._usual.std(axis=0)
        return blank if differs.any() and not np.allclose(blank, filled, 1e-12, 0) else None

    def _known_values(self, column: Input) -> Array:
        return np.asarray(column.values(self.features)[~column.blanks(self.features)])

    def _means(self, changed: Array, places: Array, cells: Array) -> list[list[float]]:
        """Returns the mean prediction when all rows take the `changed` features from a donor.

        Each donor has a row of `cells`, which lie at these `places` among the features.
        """
        stages, count, means = self.stages, len(self.rows.sums), []
        donors = stages.coded(self.inputs.features_with(places, cells))
        pieces = len(cells) * count * stages.units // _SCORES_AT_ONCE + 1
        for some in np.array_split(np.arange(len(cells)), min(pieces, len(cells))):
            takers, givers = np.tile(np.arange(count), len(some)), np.repeat(some, count)
            scores = stages.swapped(changed, self.rows, takers, donors, givers)
            predictions = _predictions(stages, scores).reshape(len(some), count, -1)
            means += predictions.mean(axis=1).tolist()
        return means

    def _effect(self, kind: str, values: list[Any], means: list[list[float]]) -> Effect:
        # JSON cannot hold a prediction that overflowed.
        *means, average = np.nan_to_num([*means, self._usual.mean(axis=0)]).tolist()
        return Effect(kind, values, means, average, len(self._usual), [])

    @cached_property
    def _usual(self) -> Array:
        """The predictions for the rows as they are."""
        return _predictions(self.stages, self.stages.scores(self.rows.sums, self.rows.positions))


def _predictions(stages: Stages, scores: Array) -> Array:
    """Returns the scores in the target's units, or as probabilities."""
    if not stages.model.classes:
        return np.exp(scores) if stages.model.exponential else scores
    return np.asarray(np.exp(log_probabilities(scores)[:, -stages.outputs :]))
