"""Ranks networks by their cards, and calls a gap within the noise a tie."""

from __future__ import annotations

import math
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace

import numpy as np

from gradrace.engine.runs import Recipe, Runs
from gradrace.problems.problem import Sampling
from gradrace.racing.cards import Card, Reading
from gradrace.racing.finishes import Finish
from gradrace.racing.ranking import Judge, Standing, Trial

_LATE_CHECKS = 4


@dataclass(frozen=True)
class NetworkJudge(Judge):
    def finish(self, card: Card) -> Finish:
        steps = [0, *(reading.step for reading in card.readings)]
        losses = [self.problem.start_loss, *(reading.loss for reading in card.readings)]
        budget = self.budget.amount * self.budget.steps_per_unit(
            self.problem, card.entrant.batch_size
        )
        sampling, nothing = Sampling(card.entrant.batch_size, card.seed), np.zeros((0, 1))
        recipe = Recipe(card.entrant.rule, sampling, budget, np.array(steps), keeps_path=False)
        kept = card.readings[card.kept] if card.fate != "failed" else Reading(0, math.nan)
        rates, taken, history = np.array([card.rate]), np.array(steps[-1:]), np.array([losses]).T
        runs = Runs(recipe, steps[-1], rates, taken, nothing, nothing, {}, {}, history)
        scores = kept.loss, kept.validation_loss, kept.accuracy
        return Finish(card.entrant, runs, 0, *scores, diverged=not card.sound, card=card)

    def standings(self, runs: Sequence[Finish], barred: Container[Finish] = ()) -> list[Standing]:
        trials, ranked, failed = self._trials(runs, barred), [], []
        for entrant, own in trials.items():
            if (best := min(own, key=self._order)).score == math.inf:
                failed.append(Standing(entrant, None, None, None))
                continue
            step = _card(best).readings[_card(best).kept].step
            work = math.ceil(step / self._steps_per_unit(best.typical))
            ranked.append((best, Standing(entrant, best, work, self._range(own, best))))
        ranked.sort(key=lambda pair: self._order(pair[0]))
        return [
            replace(standing, tied=bool(place) and self._ties(ranked[0][0], trial))
            for place, (trial, standing) in enumerate(ranked)
        ] + failed

    def _score(self, run: Finish) -> float:
        assert run.card
        return math.inf if run.diverged else run.card.readings[run.card.kept].by(self.measure)

    def _order(self, trial: Trial) -> tuple[float, ...]:
        card = _card(trial)
        own = (
            card.order(card.readings[card.kept], self.measure) if card.sound else card.best("loss")
        )
        return trial.score == math.inf, own.astray, card.fate == "dropped", trial.score, own.loss

    def _ties(self, leader: Trial, other: Trial) -> bool:
        """With one seed, the noise is taken from the checks, and from the rows' number."""
        if len(leader.runs) > 1:
            return other.scores[0] <= leader.scores[-1]
        late = [reading.by(self.measure) for reading in _card(leader).readings[-_LATE_CHECKS:]]
        # Second differences leave out a steady fall.
        noise = float(np.sqrt(np.mean(np.diff(late, 2) ** 2) / 3)) if late[2:] else 0.0
        if self.measure == "accuracy":
            summary, right = self.problem.summary(), -leader.score
            rows = summary["validation_rows"] or summary["rows"]
            noise = math.sqrt(right * (1 - right) / rows)
        return other.score - leader.score <= noise

    def _range(self, own: list[Trial], best: Trial) -> tuple[float, float] | None:
        """The rates around the best whose loss fell almost as far, in the checks that both had."""

        def descent(trial: Trial, other: Trial) -> float:
            lowest = _card(trial).best("loss", len(_card(other).readings)).measure
            return self.problem.start_loss - lowest

        share = 1 - self.problem.working_share
        works = [0 < descent(trial, best) >= share * descent(best, trial) for trial in own]
        return self._unbroken(own, works, best) if works[own.index(best)] else None


def _card(trial: Trial) -> Card:
    assert trial.typical.card
    return trial.typical.card
