"""Proposes the candidates of a network's search, round by round, as far as the budget allows."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from gradrace.base.errors import InputError
from gradrace.engine.checkpoint import Slot
from gradrace.racing.entrants import Setup
from gradrace.racing.ledger import SLACK, Ledger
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


class Proposer:
    """Proposes the baseline, then a sweep of rates, and then changes to the leader one by one."""

    def __init__(self, lineup: Lineup, pruner: Pruner, ledger: Ledger, slot: Slot | None) -> None:
        """Under a time limit, `slot` keeps the measured pace in the checkpoint."""
        self._lineup, self._pruner, self._ledger, self._slot = lineup, pruner, ledger, slot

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
        ledger.reserve = self._kept_for_variants(trainings, rates, for_verdict) + for_verdict
        yield from self._sweep(rates)
        ledger.reserve = for_verdict
        while ledger.available >= 1 and (proposal := self._next_proposal()):
            yield {proposal.setup: [proposal.rate]}

    def _baseline(self) -> Iterator[Rates]:
        if baseline := self._lineup.baseline:
            yield {baseline.setup: [baseline.rate]}

    def _sweep(self, rates: Rates) -> Iterator[Rates]:
        """Yields the rates, and then those that must begin again because the round was split."""
        self._pruner.start_halving()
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
        rates = {setup: list(each) for setup, each in self._lineup.first_rates(trainings).items()}
        while self._least_cost(rates) > trainings:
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

    def _next_proposal(self) -> Proposal | None:
        """Returns a dropped run whose betters have diverged, or else a change to a leader."""
        ranking = self._lineup.ranking
        runs = [run for run in self._ledger.latest() if run.entrant in self._lineup.entrants]
        ended = [run for run in runs if run.fate != "dropped"]
        leaders = [trial.typical for trial in ranking.ranked_bests(runs)]
        for leader in leaders:
            if leader.fate == "dropped" and _lost_to_diverging_run(leader, ended):
                return Proposal(leader.setup, leader.rate)
        for leader in leaders:
            if leader.fate != "dropped" and self._may_vary(leader.setup):
                for variant in variants_of(ranking, leader, ended):
                    return variant
        return None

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
    return max(USUAL_TRAININGS, needed)


def _lost_to_diverging_run(dropped: Record, ended: Sequence[Record]) -> bool:
    """Returns whether a run of the same entrant went on in its place, and then diverged."""
    siblings = (run for run in ended if run.entrant is dropped.entrant)
    return any(run.diverged and run.taken > dropped.taken for run in siblings)
