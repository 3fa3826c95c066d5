"""A race of networks. Runs are checked as they go, and each optimizer's poorer rates drop out."""

from __future__ import annotations

import math
import statistics
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from gradrace.problems.problem import Problem
from gradrace.racing import grid
from gradrace.racing.cards import Card, Reading
from gradrace.racing.contest import Progress
from gradrace.racing.entrants import Entrant

# After this share of the budget, an optimizer keeps this share of its rates, and at most so many.
_RUNGS = ((1 / 10, 3 / 8, 5), (1 / 5, 1 / 4, 3), (2 / 5, 0, 1))
# A run stops once it has not done better for this share of the checks, and at least so many.
_PATIENCE, _FEWEST_CHECKS_WAITED = 1 / 4, 10

Trial = list[Card]


class Track(ABC):
    """Where networks train. It holds the state of the runs that are under way."""

    problem: Problem
    # How often each run is checked, at even steps through its budget.
    checks: int
    # A training loss above this is clearly worse than no training.
    worst_loss: float

    @abstractmethod
    def room(self) -> int:
        """How many runs may be under way at once."""

    @abstractmethod
    def begin(self, cards: Sequence[Card]) -> None:
        """Puts these runs at their start, in place of any others."""

    @abstractmethod
    def train(self, cards: Sequence[Card], check: int) -> Mapping[Card, Reading]:
        """Takes those that are left to this check, from 1. A run that fails gets its `error`."""

    @abstractmethod
    def model(self, card: Card) -> object:
        """A copy of what the run has learnt so far."""

    def save(self, cards: Sequence[Card], check: int) -> None:  # noqa: B027
        """Called after each check of the cards that `resume` was given."""

    def resume(self, cards: Sequence[Card], extension: int) -> int:
        """Fills in the cards as far as an earlier process got, and gives that check."""
        self.begin(cards)
        return 0


@dataclass
class Knockout:
    track: Track
    measure: str
    seeds: Sequence[int]
    # Entrants that keep every rate to the end, and hand back their last model and not their best.
    exact: frozenset[Entrant] = frozenset()
    progress: Progress | None = None
    trials: list[Trial] = field(default_factory=list)

    def hold(self, rates: Mapping[Entrant, Sequence[float]]) -> list[Card]:
        """A grid grows while its best rate lies at an edge."""
        self._quota = {entrant: len(own) for entrant, own in rates.items()}
        for extension in range(grid.MOST_EXTENSIONS + 1):
            for wave in self._waves(rates):
                self._run(wave, extension)
            if not (rates := self._further_rates()):
                break
        places = {entrant: place for place, entrant in enumerate(self._quota)}
        cards = (card for trial in self.trials for card in trial)
        return sorted(cards, key=lambda card: (places[card.entrant], card.seed, card.rate))

    def _waves(self, rates: Mapping[Entrant, Sequence[float]]) -> Iterator[list[Trial]]:
        """Middle rates go first: they set the bar that later waves must clear."""
        trials = [
            [Card(entrant, rate, seed, self.track.worst_loss) for seed in self.seeds]
            for entrant, own in rates.items()
            for rate in _middle_first(own)
        ]
        most = max(self.track.room() // len(self.seeds), 1)
        return (trials[first : first + most] for first in range(0, len(trials), most))

    def _run(self, wave: list[Trial], extension: int) -> None:
        track, cards = self.track, [card for trial in wave for card in trial]
        self.trials += wave
        for check in range(track.resume(cards, extension) + 1, track.checks + 1):
            if not (running := [card for card in cards if not card.fate]):
                break
            readings = track.train(running, check)
            for card in running:
                self._note(card, readings.get(card))
            self._drop(wave, check)
            for card in running:
                if card.fate in (None, "stopped") and card.kept == check - 1:
                    card.model = track.model(card)
            track.save(cards, check)
            if self.progress:
                self.progress(extension, check / track.checks)
        self._free_models()

    def _note(self, card: Card, reading: Reading | None) -> None:
        if reading is None:
            card.fate = "failed"
            return
        card.readings.append(reading)
        last, waited = len(card.readings) - 1, len(card.readings) - 1 - card.kept
        if not -math.inf < reading.loss <= self.track.problem.ceiling:
            card.fate, card.kept = "diverged", last
        elif card.entrant in self.exact or card.is_at_its_best(self.measure):
            card.kept = last
        elif waited >= max(_PATIENCE * self.track.checks, _FEWEST_CHECKS_WAITED):
            card.fate = "stopped" if last + 1 < self.track.checks else None

    def _drop(self, wave: list[Trial], check: int) -> None:
        checks = self.track.checks
        for share, kept, most in _RUNGS:
            if check != math.ceil(share * checks - 1e-9) or check == checks:
                continue
            for entrant in {trial[0].entrant for trial in wave} - self.exact:
                count = min(max(math.ceil(kept * self._quota[entrant]), 1), most)
                for trial in self._ranked(entrant, check)[count:]:
                    for card in trial if trial in wave else ():
                        card.fate = card.fate or "dropped"

    def _ranked(self, entrant: Entrant, checks: int | None = None) -> list[Trial]:
        """By the median seed. Those that dropped out earlier come last."""

        def order(trial: Trial) -> tuple[float, ...]:
            out = any(c.fate == "dropped" and len(c.readings) < (checks or math.inf) for c in trial)
            orders = zip(*(card.best(self.measure, checks) for card in trial), strict=True)
            astray, first, second = map(statistics.median, orders)
            return first == math.inf, astray, out, first, second

        return sorted((trial for trial in self.trials if trial[0].entrant is entrant), key=order)

    def _further_rates(self) -> dict[Entrant, Sequence[float]]:
        more: dict[Entrant, Sequence[float]] = {}
        for entrant in (entrant for entrant in self._quota if entrant.rates is None):
            trials = self._ranked(entrant)
            rates, leader = [trial[0].rate for trial in trials], trials[0][0]
            best = leader.rate if leader.sound else None
            if leader.fate != "failed" and grid.at_edge(rates, best):
                more[entrant] = grid.more_rates(rates, best)[: grid.MORE_RATES // 2]
        return more

    def _free_models(self) -> None:
        """Each optimizer keeps the model of its best rate, and of all if they ran to the end."""
        for entrant in self._quota.keys() - self.exact:
            for trial in self._ranked(entrant)[1:]:
                for card in trial:
                    card.model = None


def _middle_first(rates: Sequence[float]) -> list[float]:
    middle = np.log(rates).mean()
    return sorted(rates, key=lambda rate: abs(math.log(rate) - middle))
