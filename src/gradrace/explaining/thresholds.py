"""What each threshold on the probability gives, for two classes, and whether that is honest."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from gradrace.base.arrays import Array

_TENTHS = [tenth / 10 for tenth in range(1, 10)]
# A rare class gets those of these thresholds too that are at least half its share.
_LOW = [0.001, 0.002, 0.005, 0.01, 0.02, 0.05]
# Calibration is judged in so many bins, or in fewer to leave each so many rows.
_MOST_BINS, _FEWEST_ROWS_IN_A_BIN = 10, 20


class Rates(NamedTuple):
    """What happens at some thresholds, where a row is flagged if it gets the second class."""

    threshold: Array
    # The share of all rows that are flagged, and the share of those that are flagged rightly.
    flagged: Array
    precision: Array
    # The shares of the second class and of the first that are flagged.
    recall: Array
    false_positive_rate: Array
    accuracy: Array


@dataclass(frozen=True)
class Odds:
    """The second class's probability for some rows, with their true classes and their weights."""

    log_probabilities: Array
    truth: Array
    weights: Array

    @property
    def share(self) -> float:
        """The second class's share of the rows."""
        return float(np.average(self.truth, weights=self.weights))

    @np.errstate(all="ignore")
    def at(self, thresholds: Array) -> Rates:
        """Returns the rates where rows from these probabilities up are flagged."""
        probabilities, right, wrong = self._sorted
        flagged = len(probabilities) - np.searchsorted(probabilities, thresholds)
        hits, false_alarms, total = right[flagged], wrong[flagged], right[-1] + wrong[-1]
        return Rates(
            thresholds,
            flagged=(hits + false_alarms) / total,
            precision=hits / (hits + false_alarms),
            recall=hits / right[-1],
            false_positive_rate=false_alarms / wrong[-1],
            accuracy=(hits + wrong[-1] - false_alarms) / total,
        )

    def curve(self, points: int) -> Rates:
        """Returns the rates at falling thresholds, which are spread evenly over each class."""
        probabilities, steps = np.exp(self.log_probabilities), np.linspace(0, 1, points // 2)
        of_classes = (probabilities[self.truth == code] for code in np.unique(self.truth))
        quantiles = [np.quantile(own, steps, method="nearest") for own in of_classes]
        return self.at(np.append(np.inf, np.unique(quantiles)[::-1]))

    def table(self) -> list[dict[str, Any]]:
        """Returns the rates at round thresholds."""
        low = [each for each in _LOW if each >= self.share / 2]
        high = [1 - each for each in reversed(_LOW) if each >= (1 - self.share) / 2]
        rates = np.transpose(self.at(np.array([*low, *_TENTHS, *high])))
        return [dict(zip(Rates._fields, row, strict=True)) for row in rates.tolist()]

    def calibration(self) -> list[dict[str, Any]]:
        """Returns the predicted and the observed share, in bins of about equally many rows."""
        probabilities = np.exp(self.log_probabilities)
        count = min(max(len(probabilities) // _FEWEST_ROWS_IN_A_BIN, 1), _MOST_BINS)
        bins = np.searchsorted(
            np.quantile(probabilities, np.arange(1, count) / count), probabilities
        )
        return [
            {
                "predicted": float(np.average(probabilities[own], weights=self.weights[own])),
                "observed": float(np.average(self.truth[own], weights=self.weights[own])),
                "rows": int(own.sum()),
            }
            for own in (bins == each for each in np.unique(bins))
        ]

    @cached_property
    def _sorted(self) -> tuple[Array, Array, Array]:
        """The rising probabilities, and each class's weight among the 0, 1, 2... highest."""
        order = self.log_probabilities.argsort()
        is_second, weights = self.truth[order][::-1] == 1, self.weights[order][::-1]
        right, wrong = (np.append(0, (weights * own).cumsum()) for own in (is_second, ~is_second))
        return np.exp(self.log_probabilities[order]), right, wrong
