"""Samples of a fit's rows, and all that is worked out from them when it is first asked for."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from gradrace.base.arrays import Array, is_sparse
from gradrace.base.wording import strict
from gradrace.explaining.contributions import Background, typical_rows
from gradrace.explaining.cycles import Cycle
from gradrace.explaining.effects import POINTS, Effect, Effects
from gradrace.explaining.importance import Fold, Rise, Shuffler
from gradrace.explaining.inputs import Input, Inputs
from gradrace.explaining.samples import Sample, evenly
from gradrace.explaining.stages import USUAL_WORK, Coded, Stages
from gradrace.explaining.stand_ins import stand_ins
from gradrace.explaining.thresholds import Odds
from gradrace.models.blend import Blend
from gradrace.models.predictor import Predictor

# Of more columns than this, only those that can move the scores most are shuffled.
MOST_SHUFFLED_COLUMNS = 1000
# So many of the most important columns have their effects and typical changes stored.
MOST_DESCRIBED_COLUMNS = 100
# Stand-ins are looked for among so many of the most important columns, in so many rows.
_MOST_COMPARED_COLUMNS, _MOST_COMPARED_ROWS = 50, 2000
# An effect is the mean over so many rows, as far as the work allows.
_FEWEST_AVERAGED, _MOST_AVERAGED = 100, 2000


@dataclass(frozen=True)
class Study:
    """A model with samples of its training rows and its held-out rows. It is never stored."""

    model: Predictor | Blend
    inputs: Inputs
    training: Sample
    # Each feature's mean and standard deviation over all training rows.
    means: Array
    spreads: Array
    folds: Sequence[Fold]
    # Only for two classes.
    odds: Odds | None

    def summary(self) -> dict[str, Any]:
        """Returns its part of the fit's summary."""
        names = {at: self.inputs[at].name for at in self._rises}
        summary = {
            "importance": {names[at]: rise.value for at, rise in self._rises.items()},
            "importance_error": {names[at]: rise.error for at, rise in self._rises.items()},
            "importance_rows": self._shuffler.rows,
            "stand_ins": [
                {"columns": [names[at] for at in group], "importance": rise.value}
                for group, rise in self._stand_ins()
            ],
            "typical_change": {
                column.name: _typical_change(column.values(self._by_column))
                for column in self.described
                if column.kind == "number"
            },
        }
        if self.odds:
            summary |= {"thresholds": self.odds.table(), "calibration": self.odds.calibration()}
        checked: dict[str, Any] = strict(summary)
        return checked

    @property
    def described(self) -> list[Input]:
        """The most important columns."""
        return [self.inputs[at] for at in list(self._rises)[:MOST_DESCRIBED_COLUMNS]]

    @np.errstate(all="ignore")
    def effect(self, subject: Input | Cycle) -> Effect:
        """Returns the effect of a column that is not text, or of a date's cycle."""
        return self._effects.of(subject)

    def background(self) -> Background:
        """Returns what contributions are measured from."""
        if self._stages.is_linear:
            return Background.of_means(self._stages, self.inputs, self.means)
        return Background.of_rows(self._stages, self.inputs, self._features, self._scores)

    @cached_property
    def _stages(self) -> Stages:
        return Stages(self.model)

    @cached_property
    def _features(self) -> Any:
        return self.training.observations()

    @cached_property
    def _by_column(self) -> Any:
        return self._features.tocsc() if is_sparse(self._features) else self._features

    @cached_property
    def _scores(self) -> Array:
        return self.model.scores(self._features)

    @cached_property
    def _effects(self) -> Effects:
        return Effects(self._stages, self.inputs, self._by_column, self._averaged)

    @cached_property
    def _averaged(self) -> Coded:
        """The rows that effects are averaged over."""
        points = min(len(self.inputs), MOST_DESCRIBED_COLUMNS) * POINTS
        affordable = max(int(USUAL_WORK / (points * self._stages.work)), _FEWEST_AVERAGED)
        count = min(affordable, _MOST_AVERAGED, len(self._scores))
        return self._stages.coded(self._features[typical_rows(self._scores, count)])

    @cached_property
    def _shuffler(self) -> Shuffler:
        return Shuffler(self.folds, min(len(self.inputs), MOST_SHUFFLED_COLUMNS))

    @cached_property
    def _rises(self) -> dict[int, Rise]:
        """The rise in loss for each column, by its place, with the largest first."""
        reaches = self.inputs.summed(self._stages.sensitivities * self.spreads)
        shuffled = np.sort(np.argsort(-reaches, kind="stable")[:MOST_SHUFFLED_COLUMNS])
        rises = {at: self._shuffler.rise([at]) for at in shuffled.tolist()}
        return dict(sorted(rises.items(), key=lambda item: -item[1].value))

    def _stand_ins(self) -> list[tuple[list[int], Rise]]:
        """Returns each group of stand-ins, with the rise when all of it is shuffled together."""
        places, count = list(self._rises)[:_MOST_COMPARED_COLUMNS], self._features.shape[0]
        rows = self._features[evenly(np.ones(count), min(count, _MOST_COMPARED_ROWS))]
        found = stand_ins([self.inputs[at] for at in places], rows)
        groups = [[places[member] for member in group] for group in found]
        return [(group, self._shuffler.rise(group)) for group in groups]


def _typical_change(values: Array) -> float:
    """Returns the standard deviation to two digits or, if there are two values, their distance."""
    low, span = values.min(), np.ptp(values)
    if ((values == low) | (values == values.max())).all():
        return float(f"{span:.6g}")
    return float(f"{((values - low) / span).std() * span:.2g}")
