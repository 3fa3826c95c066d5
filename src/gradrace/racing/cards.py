"""What is noted of a network's run, each time that it is checked."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from gradrace.base.arrays import Array
from gradrace.base.errors import InputError
from gradrace.racing.entrants import Entrant

Fate = Literal["dropped", "stopped", "diverged", "failed"]
# Checkpoints hold a place in this.
_FATES: tuple[Fate | None, ...] = (None, "dropped", "stopped", "diverged", "failed")


class Order(NamedTuple):
    """Lower is better."""

    astray: float
    measure: float
    # Accuracies are often equal, and then the loss decides.
    loss: float


class Reading(NamedTuple):
    step: int
    loss: float
    validation_loss: float | None = None
    accuracy: float | None = None
    # By the user's own measure, in which higher is better.
    score: float | None = None

    def by(self, measure: str) -> float:
        """Lower is better."""
        value = getattr(self, measure.replace("-", "_"))
        if value is None or not math.isfinite(value):
            return math.inf
        return float(-value if measure in ("accuracy", "score") else value)


@dataclass(eq=False)
class Card:
    entrant: Entrant
    rate: float
    seed: int
    # A check with a higher training loss owes any good showing to luck, and comes after all others.
    worst_loss: float
    readings: list[Reading] = field(default_factory=list)
    # The reading whose model is handed back.
    kept: int = 0
    # None while it runs, and if it used its whole budget.
    fate: Fate | None = None
    error: Exception | None = None
    model: Any = None

    @property
    def sound(self) -> bool:
        return self.fate not in ("diverged", "failed")

    def stored(self) -> dict[str, Array]:
        """Of a built-in network."""
        return {
            "readings": np.array(
                [[np.nan if v is None else v for v in own] for own in self.readings]
            ),
            "present": np.array([own is not None for own in self.readings[0]]),
            "marks": np.array([self.kept, _FATES.index(self.fate)]),
            **({} if self.model is None else {"model": self.model}),
        }

    def restore(self, stored: Mapping[str, Array]) -> None:
        rows = np.where(stored["present"], stored["readings"], np.array(None)).tolist()
        self.readings = [Reading(int(step), *others) for step, *others in rows]
        self.kept, fate = stored["marks"].tolist()
        self.fate, self.model = _FATES[fate], stored.get("model")

    def order(self, reading: Reading, measure: str) -> Order:
        # On a few held-out rows, a run that is far too sure of itself may have a loss of 0.
        loss = reading.by("loss")
        held = loss if reading.validation_loss is None else reading.by("validation-loss")
        return Order(loss > self.worst_loss, reading.by(measure), max(loss, held))

    def best(self, measure: str, checks: int | None = None) -> Order:
        """Its best showing in the first so many checks."""
        orders = [self.order(reading, measure) for reading in self.readings[:checks]]
        return min(orders) if orders and self.sound else Order(True, math.inf, math.inf)

    def is_at_its_best(self, measure: str) -> bool:
        return self.order(self.readings[-1], measure) <= self.best(measure)


def checked_score(value: Any) -> float:
    if not math.isfinite(score := float(value)):
        raise InputError(f"the rank_by function gave {score}, and not a finite number.")
    return score
