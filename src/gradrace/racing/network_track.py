"""Built-in networks on their way through a knockout."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from gradrace.base.arrays import Array
from gradrace.engine.advance import advance
from gradrace.engine.checkpoint import within
from gradrace.engine.runs import Recipe, Runs
from gradrace.problems.problem import Sampling
from gradrace.racing.cards import Card, Reading
from gradrace.racing.entrants import Entrant
from gradrace.racing.knockout import Track
from gradrace.racing.ranking import Judge
from gradrace.racing.waves import room_for

_MOST_CHECKS = 200
# Without held-out rows a check only draws the loss curve, and is rarer where it costs this much.
_COSTLY, _FEWEST_CHECKS = 1e8, 2


class NetworkTrack(Track):
    def __init__(
        self,
        judge: Judge,
        entrants: Sequence[Entrant],
        seeds: Sequence[int],
        score: Callable[[Array], float] | None,
        decides: bool,
    ) -> None:
        """`decides` says whether anything hangs on the checks before the last."""
        self.problem, self._judge, self._score = judge.problem, judge, score
        problem, budget = judge.problem, judge.budget
        self.checks, self.worst_loss = min(budget.amount, _MOST_CHECKS), problem.start_loss
        if budget.unit == "steps":
            epochs = budget.amount // problem.steps_per_epoch(entrants[0].batch_size)
            self.checks = min(self.checks, max(epochs, 10))
        if not decides and problem.effort(None) > _COSTLY:
            self.checks = min(self.checks, max(self.checks // 4, _FEWEST_CHECKS))
        self.recipes = {
            (entrant, seed): Recipe(
                entrant.rule,
                Sampling(entrant.batch_size, seed),
                budget.amount * budget.steps_per_unit(problem, entrant.batch_size),
                np.zeros(1, np.int64),
                False,
                problem.stops_at_zero() is not None,
            )
            for entrant in entrants
            for seed in seeds
        }
        self._groups: list[tuple[list[Card], Runs]] = []

    def room(self) -> int:
        memory = self._judge.venue.memory
        return min(room_for(self.problem, recipe, memory) for recipe in self.recipes.values())

    def begin(self, cards: Sequence[Card]) -> None:
        members: dict[Recipe, list[Card]] = {}
        for card in cards:
            members.setdefault(self.recipes[card.entrant, card.seed], []).append(card)
        self._groups = [
            (own, Runs.begin(self.problem, recipe, [card.rate for card in own]))
            for recipe, own in members.items()
        ]

    def resume(self, cards: Sequence[Card], extension: int) -> int:
        self._page = self._judge.venue.page()
        earlier, rates = self._page.earlier if self._page else None, [card.rate for card in cards]
        # Another release may have ranked the runs otherwise, and grown a grid by other rates.
        if not earlier or (extension and not np.array_equal(earlier.get("rates", ()), rates)):
            return super().resume(cards, extension)
        for at, card in enumerate(cards):
            card.restore(within(earlier, f"card{at}/"))
        self.begin([card for card in cards if not card.fate and earlier["check"] < self.checks])
        self._groups = [
            (own, runs.restored(within(earlier, f"runs{cards.index(own[0])}/")))
            for own, runs in self._groups
        ]
        return int(earlier["check"])

    def save(self, cards: Sequence[Card], check: int) -> None:
        if not self._page:
            return
        entry = {"check": np.array(check), "rates": np.array([card.rate for card in cards])}
        for at, card in enumerate(cards):
            entry |= {f"card{at}/{name}": own for name, own in card.stored().items()}
        for own, runs in self._left() if check < self.checks else ():
            entry |= runs.stored(f"runs{cards.index(own[0])}/")
        self._page.write(entry)

    def _left(self) -> list[tuple[list[Card], Runs]]:
        left = []
        for own, runs in self._groups:
            if places := [place for place, card in enumerate(own) if not card.fate]:
                kept = runs if len(places) == len(own) else runs.select(places)
                left.append(([own[place] for place in places], kept))
        return left

    def train(self, cards: Sequence[Card], check: int) -> Mapping[Card, Reading]:
        problem, spread = self.problem, self._judge.venue.spread
        members, groups = zip(*self._left(), strict=True)
        goals = [runs.recipe.budget * check // self.checks for runs in groups]
        self._groups = list(
            zip(members, advance(problem, groups, goals, spread=spread), strict=True)
        )
        points = np.concatenate([runs.positions.T for _, runs in self._groups]).T
        trained, held = problem.scores(points), problem.held_out_scores(points)
        steps = np.concatenate([runs.taken for _, runs in self._groups]).tolist()
        accuracy, sound = (held or trained).accuracy, np.isfinite(trained.loss)
        return {
            card: Reading(
                steps[at],
                float(trained.loss[at]),
                float(held.loss[at]) if held else None,
                None if accuracy is None else float(accuracy[at]) if sound[at] else np.nan,
                self._score(points[:, at]) if self._score and sound[at] else None,
            )
            for at, card in enumerate(card for own in members for card in own)
        }

    def model(self, card: Card) -> Array:
        own, runs = next(group for group in self._groups if card in group[0])
        return runs.positions[:, own.index(card)].copy()
