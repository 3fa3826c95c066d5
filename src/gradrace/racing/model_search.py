"""Proposes other settings of the model for a recipe: first a sample, and then one at a time."""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence

from gradrace.base.wording import to_digits
from gradrace.racing import defaults
from gradrace.racing.model_settings import ModelChoice, ModelSpace
from gradrace.racing.pruner import Pruner
from gradrace.racing.recipes import Proposal
from gradrace.racing.records import Record
from gradrace.racing.variants import overfits

# A sample has so many choices for each training that it may spend, and at most so many.
_CHOICES_PER_TRAINING, _MOST_CHOICES = 2.5, 24
# Some choices fail or cost too much, so up to so many are made for each that is wanted.
_TRIES_PER_CHOICE = 2


class ModelSearch:
    """Carries a recipe over to other choices of the model's settings."""

    def __init__(self, space: ModelSpace, pruner: Pruner) -> None:
        self._space, self._pruner = space, pruner
        self._sample: list[Proposal] = []

    def usual_trainings(self, optimizers: Sequence[str]) -> int:
        """Returns what the settings add to the default budget.

        That is a run of the costliest model for each setting, and one more.
        """
        space = self._space
        choices = space.samples(min(_TRIES_PER_CHOICE * space.longest_list, _MOST_CHOICES))
        costs = [choice.cost(name) for choice in choices for name in optimizers]
        return math.ceil((1 + space.varying) * max([1, *costs]))

    def sample(self, recipe: Proposal, has_ended: bool, trainings: float) -> list[Proposal]:
        """Returns the recipe on as many models as these trainings can take to the first cut.

        Whichever is best there can also reach the end. The recipe's own model comes first, unless
        that run `has_ended`.
        """
        space, chosen = self._space, [] if has_ended else [recipe]
        wanted = int(min(max(_CHOICES_PER_TRAINING * trainings, space.longest_list), _MOST_CHOICES))
        for choice in space.samples(_TRIES_PER_CHOICE * wanted):
            other = _carried_over(recipe, choice)
            if other != recipe and self._least_cost([*chosen, other]) <= trainings:
                chosen.append(other)
            if len(chosen) == wanted:
                break
        self._sample = chosen
        return chosen

    def _least_cost(self, proposals: Sequence[Proposal]) -> float:
        costs = [proposal.setup.cost for proposal in proposals]
        if len(costs) == 1 or not self._pruner.may_prune(proposals[0].setup):
            return sum(costs)
        return min(self._pruner.first_share * sum(costs) + max(costs), sum(costs))

    def changes(
        self, leader: Record, runs: Sequence[Record], ended: Sequence[Record]
    ) -> Iterator[Proposal]:
        """Yields the leader with one setting changed, apart from models that have `ended`.

        Values that did well in the sample come first. Where the leader overfits they come last,
        since whatever holds overfitting back also slows a run's start.
        """
        own = leader.setup.model
        assert own
        done = {run.setup.model for run in ended if run.entrant is leader.entrant}
        ranks, sign = self._mean_ranks(runs), -1 if overfits(leader) else 1

        def promise(neighbour: tuple[int, tuple[int, ...]]) -> float:
            index, places = neighbour
            ours, theirs = (ranks.get((index, one[index])) for one in (own.places, places))
            return -math.inf if ours is None or theirs is None else sign * (theirs - ours)

        for _, places in sorted(self._space.neighbours(own), key=promise):
            if (choice := self._space.choice(places)) and choice not in done:
                yield _carried_over(Proposal(leader.setup, leader.rate), choice)

    def _mean_ranks(self, runs: Sequence[Record]) -> dict[tuple[int, int], float]:
        """Returns each value's mean rank in the sample at the first check, by its two indices."""
        sampled = [run for run in runs if Proposal(run.setup, run.rate) in self._sample]
        ranks = defaultdict(list)
        for rank, trial in enumerate(self._pruner.as_they_stood(sampled, 1)):
            assert trial.typical.setup.model
            for value in enumerate(trial.typical.setup.model.places):
                ranks[value].append(rank)
        return {value: statistics.fmean(each) for value, each in ranks.items()}


def _carried_over(recipe: Proposal, choice: ModelChoice) -> Proposal:
    """Returns the recipe for another model. A rate that the race chose follows the width."""
    setup, rate = recipe
    assert setup.model
    factor = defaults.rate_factor(choice.size.width / setup.model.size.width, 1)
    if factor != 1 and not setup.entrant.rates and defaults.follows_size(setup.optimizer):
        rate = to_digits(rate * factor, 2)
    return Proposal(setup.with_model(choice), rate)
