"""Ends a network's runs early: those that diverge, stop improving, or fall behind the others."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import replace
from fractions import Fraction
from itertools import accumulate, chain, zip_longest

import numpy as np

from gradrace.racing.entrants import Setup
from gradrace.racing.ledger import SLACK, Ledger
from gradrace.racing.ranking import Trial, grouped
from gradrace.racing.recipes import Lineup
from gradrace.racing.records import Reading, Record
from gradrace.racing.search import Rates

# Runs are compared, and the poorer ones dropped, after these shares of their length.
_RUNG_SHARES = 0.1, 0.3
# At a constant rate, a run stops once it has not improved for this share of all checks,
_PATIENCE = 1 / 4
# and for at least so many checks.
_FEWEST_CHECKS_WAITED = 10
# A run has learnt something once its loss is below this share of the best constant's.
_LEARNT = 0.9
# Before that, a run whose loss is within this factor of the lowest is not yet unstable.
_STABLE = 1.25
# In fine-tuning losses move far less, so this share of them takes the place of those two.
_NOTABLE = 0.02
# There, a run has plainly failed if its training loss has fallen by less than this share of the
# best run's fall at the same check, and misses that by this share of the loss at the start.
_LEAST_DESCENT, _MARGIN = 0.25, 0.05


class Pruner:
    """Decides which runs go on, by successive halving and by early stopping.

    A *rung* is a check at which runs are compared. Where the runs of a round do not fit in memory
    together, the round is *split*: all its runs stop at the next rung, and the best begin again.
    """

    def __init__(self, lineup: Lineup, marks: Sequence[Fraction], exempt: Collection[str]) -> None:
        """`marks` are the trainer's. The entrants whose labels are `exempt` are never pruned."""
        self._lineup, self._ranking = lineup, lineup.ranking
        self._marks, self._exempt = marks, exempt
        self._rungs = _rungs_among(marks)
        # The rungs that are still to be passed. There are none while runs train one by one.
        self._rungs_ahead: list[int] = []
        # The runs of the present round that may be pruned.
        self._rivals: list[Record] = []
        self._is_split = False
        self._needs_finalist = True

    @property
    def first_share(self) -> float:
        """The share of its length that every run takes, up to the first rung."""
        return self._share_at(self._rungs[0]) if self._rungs else 1

    def may_prune(self, setup: Setup) -> bool:
        """Returns whether such runs may end early, and hand back their best model."""
        return setup.entrant.label not in self._exempt

    def count_prunable(self, rates: Rates) -> int:
        """Returns how many of these recipes may be pruned."""
        return sum(len(each) for setup, each in rates.items() if self.may_prune(setup))

    def least_cost(self, rates: Rates) -> float:
        """Returns the trainings that these take, if all but one are dropped at the first rung."""
        dropped = max(self.count_prunable(rates) - 1, 0)
        return sum(map(len, rates.values())) - dropped * (1 - self.first_share)

    def start_halving(self, needs_finalist: bool = True) -> None:
        """From now on, runs are compared at each rung.

        With `needs_finalist`, one reaches the end even if that takes from the ledger's reserve.
        """
        self._rungs_ahead, self._needs_finalist = list(self._rungs), needs_finalist

    def stop_halving(self) -> None:
        """From now on, no run is dropped for falling behind."""
        self._rungs_ahead = []

    def start_round(self, runs: Sequence[Record], needs_split: bool) -> None:
        """`needs_split` says that the runs can neither train together nor all reach the end."""
        self._rivals = [run for run in runs if self.may_prune(run.setup)]
        self._is_split = bool(self._rungs_ahead) and needs_split

    def note(self, run: Record, reading: Reading | None) -> None:
        """Adds a check to the run's record, and ends the run if it failed, diverged or stalled."""
        if reading is None:
            run.fate, run.result = "failed", Reading(0, math.nan)
            return
        keeps_best = bool(run.readings) and self.may_prune(run.setup)
        checks_since_best = len(run.readings) - run.kept
        run.readings += (reading,)
        if not -math.inf < reading.loss <= self._ranking.problem.ceiling:
            run.fate, run.result = "diverged", reading
        elif not keeps_best or self._ranking.is_as_good(reading, run.result):
            run.result = reading
        elif checks_since_best >= max(_PATIENCE * len(self._marks), _FEWEST_CHECKS_WAITED):
            run.fate = "stopped" if self._may_stop_early(run) else None

    def _may_stop_early(self, run: Record) -> bool:
        # A rate that is still to decay may yet bring a gain.
        is_constant = run.setup.schedule.name == "constant"
        is_at_end = len(run.readings) == len(self._marks)
        return is_constant and not is_at_end and not self._lineup.is_baseline(run)

    def to_drop(self, scored: Collection[Record], check: int, ledger: Ledger) -> list[Record]:
        """Returns the runs, among those just scored, that are not to go beyond this check."""
        running = [run for run in scored if not run.fate and run in self._rivals]
        failed = [run for run in running if self.has_plainly_failed(run, ledger)]
        others = [run for run in running if run not in failed]
        return [*failed, *self._behind(others, check, ledger)]

    def has_plainly_failed(self, run: Record, ledger: Ledger) -> bool:
        """Returns whether fine-tuning had done a run harm at its last check, or next to no good.

        It is compared with the other runs at that check. All seeds of a recipe count as one.
        """
        check = len(run.readings)
        is_under_way = 0 < check < len(self._marks)
        if not (self._lineup.is_fine_tuning and is_under_way) or self._lineup.is_baseline(run):
            return False
        reached = [one for one in ledger.begun if len(one.readings) >= check]
        trials = self.as_they_stood(reached, check)
        start = self._ranking.problem.start_loss
        descents = {
            trial: start
            - statistics.median(one.readings[check - 1].by("loss") for one in trial.runs)
            for trial in trials
        }
        own = next(trial for trial in trials if run in trial.runs)
        least = _LEAST_DESCENT * max(0, *descents.values()) - _MARGIN * abs(start)
        return own is not trials[0] and descents[own] < least

    def _behind(self, running: Sequence[Record], check: int, ledger: Ledger) -> list[Record]:
        """Returns the runs that the budget cannot take beyond this check."""
        if self._is_split:
            return list(running) if check == self._rungs_ahead[0] else []
        if not self._rungs_ahead or check == len(self._marks):
            return []
        # Steps may turn out slower than planned, so a time limit is looked at after the rungs too.
        is_past_rungs = check > self._rungs[-1]
        if check in self._rungs_ahead or (ledger.is_timed and is_past_rungs):
            kept = {run for trial in self._survivors(running, check, ledger) for run in trial.runs}
            return [run for run in running if run not in kept]
        return []

    def to_restart(self, ledger: Ledger) -> list[Trial]:
        """Returns the trials of a split round that are to begin again, and moves on one rung."""
        if not self._is_split:
            return []
        sound = [run for run in self._rivals if not self.has_plainly_failed(run, ledger)]
        return self._survivors(sound, self._rungs_ahead.pop(0), ledger)

    def _survivors(self, runs: Sequence[Record], check: int, ledger: Ledger) -> list[Trial]:
        """Returns the most promising trials, as many as the budget can take further."""
        trials = self._by_promise(runs, check)
        if not trials:
            return []
        # Any of those that go on may be a finalist, so the costliest of them counts for all.
        costs = accumulate((trial.typical.setup.cost for trial in trials), max)
        count = sum(
            place <= self._affordable(trials, check, ledger, cost)
            for place, cost in enumerate(costs, 1)
        )
        return trials[: max(count, self._needs_finalist or check not in self._rungs)]

    def as_they_stood(self, runs: Sequence[Record], check: int) -> list[Trial]:
        """Returns the trials from best to worst, by what they had reached at this check."""
        ranking = self._ranking
        if ranking.measure == "accuracy":
            # While accuracies are at chance, and long after, losses say more.
            ranking = replace(ranking, measure=ranking.judging_loss)
        return sorted(ranking.trials(runs, (), check), key=lambda trial: trial.order)

    def _by_promise(self, runs: Sequence[Record], check: int) -> list[Trial]:
        """Returns the sound trials in the order in which they deserve a place."""
        trials = [trial for trial in self.as_they_stood(runs, check) if not trial.order.unsound]
        if check < self._rungs[-1] or not self._lineup.is_usual:
            trials = _leaders_first(trials, lambda run: run.setup)
            trials = _leaders_first(trials, lambda run: run.entrant)
        return self._with_high_rates(trials) if trials else []

    def _with_high_rates(self, trials: list[Trial]) -> list[Trial]:
        """Gives every other place to a high rate, as long as no run has learnt anything.

        On a plateau small rates have the lowest loss, but high ones are the first to leave it.
        """
        problem = self._ranking.problem
        plateau = min(problem.constant_loss, problem.start_loss)
        lowest = min(trial.order.loss for trial in trials)
        has_learnt, limit = lowest < _LEARNT * plateau, _STABLE * lowest
        if self._lineup.is_fine_tuning:
            trained = min(trial.typical.readings[-1].loss for trial in trials)
            has_learnt = trained < (1 - _NOTABLE) * problem.start_loss
            limit = (1 + _NOTABLE) * lowest
        if self._ranking.measure == "score" or plateau <= 0 or has_learnt:
            return trials
        stable = [trial for trial in trials if trial.order.loss < limit]
        stable.sort(key=lambda trial: -trial.typical.rate)
        highest = _leaders_first(stable, lambda run: run.setup)
        in_turns = chain.from_iterable(zip_longest(highest, trials))
        return [trial for trial in dict.fromkeys(in_turns) if trial]

    def _affordable(
        self, trials: Sequence[Trial], check: int, ledger: Ledger, cost: float
    ) -> float:
        """Returns how many trials of this cost can be taken to the next rung, or to the end."""
        share_done = self._ranking.share_done
        exempt = [run for run in ledger.begun if not (run.fate or self.may_prune(run.setup))]
        spare = ledger.available - sum(1 - share_done(run) for run in exempt) / ledger.seeds
        spare /= cost
        done = 0.0 if self._is_split else min(share_done(trial.typical) for trial in trials)
        later_rungs = [rung for rung in self._rungs if rung > check]
        if not later_rungs:
            return spare / (1 - done)
        next_rung = self._share_at(later_rungs[0])
        to_rung = next_rung - done
        to_end = 1.0 if self._is_split else 1 - next_rung
        finalists = _count_finalists(len(trials), to_rung, to_end, spare)
        finalists = max(finalists, self._needs_finalist)
        return (spare - finalists * to_end) / max(to_rung, SLACK)

    def _share_at(self, check: int) -> float:
        return float(self._marks[check - 1])


def _rungs_among(marks: Sequence[Fraction]) -> list[int]:
    """Returns the first check, counted from 1, at or after each rung's share. The end is none."""
    shares = np.array(marks, float)
    checks = {int(np.searchsorted(shares, share - SLACK)) + 1 for share in _RUNG_SHARES}
    return sorted(checks - {len(marks)})


def _count_finalists(trials: int, to_rung: float, to_end: float, spare: float) -> int:
    """Returns how many trials can reach the end, if both cuts keep about the same share.

    One trial costs `to_rung` trainings up to the second cut, and `to_end` from there on.
    """

    def cost(finalists: int) -> float:
        after_first_cut = math.sqrt(finalists * trials)
        return after_first_cut * to_rung + finalists * to_end

    return max((count for count in range(1, trials + 1) if cost(count) <= spare), default=0)


def _leaders_first(trials: list[Trial], key: Callable[[Record], Hashable]) -> list[Trial]:
    """Returns the trials with the first of each key moved before all others."""
    groups = grouped(trials, lambda trial: key(trial.typical))
    leaders = [group[0] for group in groups.values()]
    return list(dict.fromkeys([*leaders, *trials]))
