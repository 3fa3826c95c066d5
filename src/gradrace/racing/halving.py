"""A network's search within its budget, by successive halving.

It joins three parts. The `Proposer` says which candidates to train next, the `Pruner` says which
runs end early, and the `Ledger` keeps the budget that both must stay within.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from operator import attrgetter

import numpy as np

from gradrace.base.checks import check_run_count
from gradrace.base.option_values import Allowance
from gradrace.engine.checkpoint import Slot
from gradrace.racing.ledger import Ledger
from gradrace.racing.proposer import Proposer, usual_trainings
from gradrace.racing.pruner import Pruner
from gradrace.racing.ranking import grouped
from gradrace.racing.recipes import Lineup
from gradrace.racing.records import Reading, Record
from gradrace.racing.search import Candidates, OutOfTime, Progress, Stopping, Trainer, Wave, search
from gradrace.racing.stopping import by_entrant


class Halving(Stopping):
    """The way of stopping for networks, in which each run counts by its best check.

    Attributes:
        ledger: what the search has cost, and what is left.
        halted: the exception that ended the search early, if one did.
    """

    def __init__(
        self,
        trainer: Trainer,
        lineup: Lineup,
        seeds: Sequence[int],
        allowance: Allowance | None,
        exempt: Collection[str] = (),
        slot: Slot | None = None,
        began: float | None = None,
        spent: float = 0.0,
    ) -> None:
        """The `exempt` entrants keep every rate to the end, and hand back their last model.

        `began` and `spent` are as for `Ledger`, and `slot` is as for `Proposer`.
        """
        check_run_count(len(seeds) * lineup.fewest_recipes)
        self._trainer, self._lineup, self._seeds = trainer, lineup, seeds
        self._pruner = Pruner(lineup, trainer.marks, exempt)
        if not allowance:
            trainings = usual_trainings(lineup, self._pruner, spent, trainer.shares_passes)
            allowance = Allowance(trainings * len(seeds))
        self.ledger = Ledger(lineup.ranking, allowance, len(seeds), began, spent)
        self.halted: BaseException | None = None
        self._rounds = Proposer(lineup, self._pruner, self.ledger, slot).rounds()

    def run(self, progress: Progress | None = None) -> list[Record]:
        """Runs the whole search, and returns each candidate's latest run."""
        first = Candidates(next(self._rounds), self._seeds)
        return search(self._trainer, first, self, progress)

    def more(self, trainer: Trainer, records: list[Record], extension: int) -> Candidates | None:
        rates = next(self._rounds, None)
        return Candidates(rates, self._seeds) if rates else None

    def waves(self, trainer: Trainer, records: list[Record], extension: int) -> Iterator[Wave]:
        """Yields waves of whole trials. Checkpoints rely on their members and their order."""
        trials = _middle_rates_first(records)
        per_wave = max(min(trainer.room(runs[0].setup) // len(runs) for runs in trials), 1)
        can_all_finish = sum(runs[0].setup.cost for runs in trials) <= max(self.ledger.available, 1)
        self._pruner.start_round(records, needs_split=len(trials) > per_wave and not can_all_finish)
        self.ledger.enter(records)
        for first in range(0, len(trials), per_wave):
            wave = [run for runs in trials[first : first + per_wave] for run in runs]
            yield Wave(wave, trainer.groups(wave), extension)

    def judge(self, readings: Mapping[Record, Reading | None], check: int) -> None:
        for run, reading in readings.items():
            self._pruner.note(run, reading)
        self.ledger.measure_pace()
        dropped = self._pruner.to_drop(readings, check, self.ledger)
        for run in dropped:
            run.fate = "dropped"
        if dropped:
            self.ledger.restart_lap()

    def release(self) -> None:
        """Frees every model but the baseline's, and those that may yet be an entrant's best."""
        ranking, latest = self._lineup.ranking, self.ledger.latest()
        scored = [run for run in latest if run.readings and self._pruner.may_prune(run.setup)]
        for trials in grouped(ranking.trials(scored), attrgetter("typical.entrant")).values():
            contenders = ranking.contenders(trials)
            beaten = [run for trial in trials if trial not in contenders for run in trial.runs]
            for run in beaten:
                if not self._lineup.is_baseline(run):
                    run.recall = None

    def halt(self, cause: BaseException) -> bool:
        trainer, self.halted = self._trainer, cause
        if not (isinstance(cause, OutOfTime) or trainer.survives_interrupts):
            return False
        for run, reading in trainer.halt().items():
            if reading.step > run.taken:
                self._pruner.note(run, reading)
        trainer.keep(0)
        self.ledger.forget_unscored()
        runs = self.ledger.latest()
        self._end_unfinished(runs)
        trainer.release(runs)
        self.release()
        return bool(runs)

    def _end_unfinished(self, runs: Sequence[Record]) -> None:
        """Marks each entrant's best unfinished trial as interrupted, and drops the others."""
        ranking = self._lineup.ranking
        unfinished = [run for run in runs if not run.fate and ranking.share_done(run) < 1]
        leading = {run for trial in ranking.ranked_bests(unfinished) for run in trial.runs}
        for run in unfinished:
            run.fate = "interrupted" if run in leading else "dropped"

    def in_order(self, records: list[Record]) -> list[Record]:
        places = {entrant: place for place, entrant in enumerate(self._lineup.entrants)}
        latest = sorted(self.ledger.latest(), key=lambda run: places.get(run.entrant, math.inf))
        return by_entrant(latest)


def _middle_rates_first(records: Sequence[Record]) -> list[list[Record]]:
    """Returns the runs of each trial: setup by setup, and from the middle rate outwards."""
    trials = []
    for runs in grouped(records, attrgetter("setup")).values():
        by_rate = grouped(runs, attrgetter("rate"))
        rates = list(by_rate)
        distances = np.abs(np.log(rates) - np.log(rates).mean())
        trials += [by_rate[rates[place]] for place in distances.argsort(kind="stable")]
    return trials
