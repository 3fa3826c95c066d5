"""Proposes the candidates of a network's search, round by round, as far as the budget allows."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import chain

import numpy as np

from gradrace.base.errors import InputError
from gradrace.engine.checkpoint import Slot
from gradrace.racing.entrants import Setup
from gradrace.racing.ledger import SLACK, Ledger
from gradrace.racing.model_search import ModelSearch
from gradrace.racing.pruner import Pruner
from gradrace.racing.recipes import Lineup, Proposal
from gradrace.racing.records import Record
from gradrace.racing.search import Rates
from gradrace.racing.variants import variants_of

USUAL_TRAININGS = 6
# So many trainings are kept back for the follow-ups behind the winner's verdict,
_FOR_VERDICT = 0.3
# where the budget is at least this.
_LEAST_BUDGET_FOR_VERDICT = 5
# Changes to the leader get one training for every so many beyond the first few.
_TRAININGS_PER_VARIANT, _BUDGET_WITHOUT_VARIANTS = 2.5, 3
# Where the user named the entrants, they must leave so many trainings for the baseline and the
# first rung, and so many for each setup's best rate to reach the end.
_FOR_START, _FOR_FINALIST = 2, 1.2
# Under a time limit, a step of Muon or SOAP is taken to last so many of the baseline's.
_MATRIX_SLOWDOWN = 1.5
# Where the model has settings, the rates get this share of what the baseline leaves. Of the rest,
# this share is kept back from the sample of models for changes to the leader.
_SHARE_FOR_RATES, _SHARE_FOR_CHANGES = 0.4, 1 / 3
# The rates leave room for so many models to reach the first rung, and for one to reach the end.
_FEWEST_MODELS = 3


class Proposer:
    """Proposes the baseline, then a sweep of rates, and then changes to the leader one by one.

    If the model has settings, a sample of those follows the rates, with the best recipe so far.
    """

    def __init__(self, lineup: Lineup, pruner: Pruner, ledger: Ledger, slot: Slot | None) -> None:
        """Under a time limit, `slot` keeps the measured pace in the checkpoint."""
        self._lineup, self._pruner, self._ledger, self._slot = lineup, pruner, ledger, slot
        self._models = ModelSearch(lineup.models, pruner) if lineup.models else None
        self._changes_made = 0

    def rounds(self) -> Iterator[Rates]:
        """Yields each round's rates. The caller trains them before it asks for the next."""
        ledger = self._ledger
        if ledger.is_timed:
            # The baseline shows how many trainings fit into the time.
            yield from self._baseline()
            trainings = self._trainings_in_time()
            rates = self._affordable_rates(trainings)
        else:
            trainings = ledger.left
            rates = self._affordable_rates(trainings)
            yield from self._baseline()
        for_verdict = self._kept_for_verdict(trainings, rates)
        if self._models and rates and self._for_rates(trainings):
            yield from self._rates_then_models(self._models, rates, trainings, for_verdict)
        else:
            ledger.reserve = self._kept_for_variants(trainings, rates, for_verdict) + for_verdict
            yield from self._sweep(rates)
        ledger.reserve = for_verdict
        while proposal := next(filter(self._can_pay_for, self._next_proposals()), None):
            self._changes_made += 1
            yield {proposal.setup: [proposal.rate]}

    def _can_pay_for(self, proposal: Proposal) -> bool:
        return proposal.setup.cost <= self._ledger.available

    def _for_rates(self, trainings: float) -> float:
        """Returns the trainings for the rates, or 0 if none would be left for other models."""
        rest, first_share = trainings - bool(self._lineup.baseline), self._pruner.first_share
        for_models = 1 + _FEWEST_MODELS * first_share
        share = min(_SHARE_FOR_RATES * rest, rest - for_models, USUAL_TRAININGS)
        return share if self._models and share >= first_share else 0

    def _rates_then_models(
        self, models: ModelSearch, rates: Rates, trainings: float, for_verdict: float
    ) -> Iterator[Rates]:
        """Yields the rates on the first model, and then the best recipe on a sample of models."""
        ledger, pruner = self._ledger, self._pruner
        planned = trainings - bool(self._lineup.baseline) - self._for_rates(trainings) - for_verdict
        recipes = [Proposal(setup, rate) for setup, each in rates.items() for rate in each]
        recipe, has_ended = recipes[0], False
        if len(recipes) > 1:
            ledger.reserve = max(planned, 1) + for_verdict
            # The sample takes a run to the end, so the rates need not, unless it could not be paid.
            can_begin_again = self._least_cost(rates) + pruner.first_share <= trainings
            yield from self._sweep(rates, needs_finalist=not can_begin_again)
            if not (best := self._best_so_far()):
                return
            recipe, has_ended = Proposal(best.setup, best.rate), best.fate != "dropped"
        ledger.reserve = for_verdict
        # A resumed search must go on with the same candidates, whatever the clock says.
        allowed = planned if ledger.is_timed else ledger.available
        ledger.reserve += max(math.floor(_SHARE_FOR_CHANGES * allowed), 0)
        sample = models.sample(recipe, has_ended, allowed)
        yield from self._sweep({proposal.setup: [proposal.rate] for proposal in sample})

    def _best_so_far(self) -> Record | None:
        """Returns the run that was best at the last check that any but the baseline reached."""
        runs = self._contestants()
        others = (run for run in runs if not (run.diverged or self._lineup.is_baseline(run)))
        check = max((len(run.readings) for run in others), default=0)
        trials = self._pruner.as_they_stood(runs, check)
        return next((trial.typical for trial in trials if not trial.order.unsound), None)

    def _contestants(self) -> list[Record]:
        """Returns the latest runs, without a baseline that is there only for comparison."""
        return [run for run in self._ledger.latest() if run.entrant in self._lineup.entrants]

    def _baseline(self) -> Iterator[Rates]:
        if baseline := self._lineup.baseline:
            yield {baseline.setup: [baseline.rate]}

    def _sweep(self, rates: Rates, needs_finalist: bool = True) -> Iterator[Rates]:
        """Yields the rates, and then those that must begin again because the round was split."""
        self._pruner.start_halving(needs_finalist)
        while rates:
            yield rates
            restarts: dict[Setup, list[float]] = {}
            for trial in self._pruner.to_restart(self._ledger):
                restarts.setdefault(trial.typical.setup, []).append(trial.typical.rate)
            rates = restarts
        self._pruner.stop_halving()

    def _trainings_in_time(self) -> float:
        """Returns how many trainings fit into the time limit, at the baseline's pace."""
        ledger, slot = self._ledger, self._slot
        if slot and slot.earlier:
            # A resumed search must begin with the same candidates.
            trainings, pace = slot.earlier["pace"].tolist()
            ledger.pace = ledger.pace or pace
            return float(trainings)
        trainings = 1 + ledger.left / _MATRIX_SLOWDOWN if ledger.pace else USUAL_TRAININGS
        if slot:
            slot.write({"pace": np.array([trainings, ledger.pace])})
        return trainings

    def _affordable_rates(self, trainings: float) -> Rates:
        """Returns the sweep's rates. Of those that the race chose, the least likely give way."""
        if trainings < 1 and not self._ledger.is_timed:
            raise InputError(
                "with {seeds} seeds, --budget must be at least that.", seeds=self._ledger.seeds
            )
        share = trainings
        if for_rates := self._for_rates(trainings):
            share = bool(self._lineup.baseline) + for_rates + 1 - self._pruner.first_share + SLACK
        rates = {setup: list(each) for setup, each in self._lineup.first_rates(share).items()}
        while self._least_cost(rates) > share:
            chosen = [setup for setup in rates if rates[setup] and not setup.entrant.rates]
            if not chosen:
                break
            with_most_rates = max(reversed(chosen), key=lambda setup: len(rates[setup]))
            rates[with_most_rates].pop()
        if self._least_cost(rates) > trainings and not self._ledger.is_timed:
            tenths = math.ceil(self._least_cost(rates) * self._ledger.seeds * 10 - SLACK)
            raise InputError(
                "these runs need a --budget of at least {need:g}. Or give fewer rates.",
                need=tenths / 10,
            )
        return {setup: each for setup, each in rates.items() if each}

    def _least_cost(self, rates: Rates) -> float:
        """Returns the fewest trainings that the baseline and these rates can take."""
        return (1 if self._lineup.baseline else 0) + self._pruner.least_cost(rates)

    def _kept_for_verdict(self, trainings: float, rates: Rates) -> float:
        needed = max(_LEAST_BUDGET_FOR_VERDICT, 1 + self._pruner.least_cost(rates))
        return _FOR_VERDICT if trainings >= needed else 0.0

    def _kept_for_variants(self, trainings: float, rates: Rates, for_verdict: float) -> float:
        """Returns the whole trainings that are kept back for changes to the leader."""
        if not any(map(self._may_vary, rates)):
            return 0.0
        kept = (trainings - _BUDGET_WITHOUT_VARIANTS) // _TRAININGS_PER_VARIANT
        if not self._lineup.is_usual:
            spare = trainings - _FOR_START - _FOR_FINALIST * len(rates) - for_verdict
            kept = min(kept, math.floor(spare))
        return max(kept, 0)

    def _next_proposals(self) -> Iterator[Proposal]:
        """Yields any dropped run whose betters have diverged, and then changes to the leaders."""
        ranking, runs = self._lineup.ranking, self._contestants()
        # A run that has plainly failed would do no better if it began again.
        failed = [run for run in runs if self._pruner.has_plainly_failed(run, self._ledger)]
        ended = [run for run in runs if run.fate != "dropped" or run in failed]
        leaders = [trial.typical for trial in ranking.ranked_bests(runs)]
        for leader in leaders:
            if leader not in ended and _lost_to_diverging_run(leader, ended):
                yield Proposal(leader.setup, leader.rate)
        for leader in (leader for leader in leaders if leader.fate != "dropped"):
            recipes = variants_of(ranking, leader, ended) if self._may_vary(leader.setup) else []
            if not (self._models and leader is leaders[0]):
                yield from recipes
                continue
            # Changes to the model and to the recipe take turns.
            models = self._models.changes(leader, runs, ended)
            yield from chain(recipes, models) if self._changes_made % 2 else chain(models, recipes)

    def _may_vary(self, setup: Setup) -> bool:
        """Returns whether the race may change this setup's rate and settings."""
        return self._pruner.may_prune(setup) and not setup.entrant.rates


def usual_trainings(lineup: Lineup, pruner: Pruner, spent: float, shares_passes: bool) -> float:
    """Returns the default budget for one seed, which grows where the user's lists need more."""
    rates = lineup.first_rates(USUAL_TRAININGS)
    least = spent + (1 if lineup.baseline else 0) + pruner.least_cost(rates)
    # Beyond the least, each rate gets a tenth of a training, and there is a second finalist.
    needed = math.floor(least + pruner.count_prunable(rates) / 10 + 1 + 0.5)
    if shares_passes and not lineup.is_usual:
        # Runs are cheap here, so each setup that the user named can take a rate to the end.
        needed = max(needed, 2 * len(rates))
    needed = max(USUAL_TRAININGS, needed)
    if lineup.models:
        optimizers = [entrant.optimizer.name for entrant in lineup.entrants]
        needed += ModelSearch(lineup.models, pruner).usual_trainings(optimizers)
    return needed


def _lost_to_diverging_run(dropped: Record, ended: Sequence[Record]) -> bool:
    """Returns whether a run of the same entrant went on in its place, and then diverged."""
    siblings = (run for run in ended if run.entrant is dropped.entrant)
    return any(run.diverged and run.taken > dropped.taken for run in siblings)
