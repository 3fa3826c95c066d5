"""How 0.3.0 saw the rows and ordered its work, where that differs from 0.4.0."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from gradrace.base.arrays import Array
from gradrace.base.stored import Entry
from gradrace.engine import format_1
from gradrace.engine.advance import Resources
from gradrace.engine.checkpoint import Checkpoint
from gradrace.facts.fact import Fact
from gradrace.fitting.data import Data, Prepared
from gradrace.fitting.splits import Splitting, hold_out
from gradrace.fitting.streamed import Dealer, StreamedData
from gradrace.migrations.release_0_4 import Data04
from gradrace.models.predictor import Predictor
from gradrace.models.scoring import scores_of
from gradrace.options import Options
from gradrace.problems.linear import LinearProblem
from gradrace.problems.network import NetworkProblem
from gradrace.problems.objective import Objective
from gradrace.problems.problem import Compiled
from gradrace.racing.checked_lanes import CheckedLaneTrainer
from gradrace.racing.entrants import entrants_for
from gradrace.racing.lanes import LaneTrainer
from gradrace.racing.network_race import NetworkPlan
from gradrace.racing.ranking import Ranking
from gradrace.racing.recipes import Lineup
from gradrace.racing.records import Record
from gradrace.racing.search import Wave
from gradrace.rows.rows import Chunk
from gradrace.solvers.optimum import find_optimum

_HELD_OUT_SHARE = 0.2
# A network's search tried so many rates, the highest of its grid.
_NETWORK_RATES = 12
_NETWORK_OPTIMIZERS = ["adam", "nesterov", "rmsprop"]


class Data03(Data04):
    """It guessed no classes, had no folds by default, and let copies of a row be parted."""

    @cached_property
    def splitting(self) -> Splitting:
        today = super().splitting
        if today.folds and self.options.cv is None:
            return replace(today, share=_HELD_OUT_SHARE, folds=0)
        return today

    def _guessed_task(self) -> None:
        return None

    def _held_at_random(self, rows: Chunk, strata: Array, share: float) -> Array:
        return hold_out(None, strata, share, self.options.seed)

    def _huber_delta(self, linear: LinearProblem, objective: Objective) -> float:
        """Returns a threshold from the spread of the least-squares residuals."""
        rows = linear.training.first
        model = Predictor.of_standard(linear, find_optimum(linear).weights)
        errors = scores_of(model, rows)[:, 0] - rows.used_targets()
        weights = np.broadcast_to(rows.used_weights(), errors.shape)

        def median(values: Array) -> float:
            return float(np.quantile(values, 0.5 - 1e-9, weights=weights, method="inverted_cdf"))

        spread = 1.345 * 1.4826 * median(np.abs(errors - median(errors)))
        return float(f"{max(spread, 1e-3 * linear.baseline**0.5) or 1:.3g}")


class _DividingDealer(Dealer):
    """Deals each piece into training rows and held-out rows."""

    sides = 2

    def _orders(self, rows: Chunk, rng: np.random.Generator) -> list[Array]:
        strata = rows.targets if self.task.classes else np.zeros(rows.count, int)
        held = hold_out(None, strata, self.splitting.share or 0, int(rng.integers(2**62)))
        return [rng.permutation(np.flatnonzero(side)) for side in (~held, held)]


class StreamedData03(Data03, StreamedData):
    """It held rows out as it dealt them, so they lie in chunks of their own."""

    _dealer_class = _DividingDealer

    @cached_property
    def divided(self) -> Prepared:
        if self.splitting.share is None:
            return super().divided
        store, sides, _ = self._stored
        training, held_out = (self._rows_in(store, side) for side in sides)
        assert training
        return Prepared(self.problem(training, held_out, self._names), self.stream.schema)


DATA_CLASSES: dict[type[Data], type[Data]] = {Data: Data03, StreamedData: StreamedData03}


class NumberedCheckpoint(Checkpoint):
    """A checkpoint whose entries were numbered in the order of work, and had no names."""

    @cached_property
    def _unclaimed(self) -> format_1.Unclaimed:
        return format_1.Unclaimed(self.entries)

    def _differences(self, stored: dict[str, str], settings: dict[str, str]) -> list[Fact]:
        """Lets a checksum that was not noted match any."""
        unknown = format_1.unknown_settings(stored)
        known = {name: value for name, value in stored.items() if name not in unknown}
        matching = {name: value for name, value in settings.items() if name in unknown}
        return super()._differences(known | matching, settings)

    def prepare(self, trainer: LaneTrainer[Compiled], wave: Wave) -> None:
        """Gives the numbered entries that belong to this wave their names."""
        names = list(map(trainer.entry_name, wave.groups))
        if isinstance(trainer, CheckedLaneTrainer):
            claimed = self._claim_checked(wave)
            if not self.together(names):
                self.entries.update(zip(names, claimed, strict=False))
            return
        for name, group in zip(names, wave.groups, strict=True):
            if entry := self._claim(trainer, group, wave.extension):
                self.entries.setdefault(name, entry)

    def _claim(
        self, trainer: LaneTrainer[Compiled], group: list[Record], extension: int
    ) -> Entry | None:
        """Returns the group's saved runs, or None where it is not certain which they are."""
        runs = trainer.fresh_runs(group)
        if not extension:
            return self._unclaimed.first(runs.rates)
        saved = self._unclaimed.grown(runs.rates)
        same = [entry for entry in saved if trainer.leads_to(runs, runs.restored(entry))]
        return same[0] if len(same) == 1 else None

    def _claim_checked(self, wave: Wave) -> list[Entry]:
        places = {record: place for place, record in enumerate(wave.records)}
        groups = [[places[record] for record in group] for group in wave.groups]
        rates = [record.rate for record in wave.records]
        return self._unclaimed.wave(rates, groups, wave.extension)

    def network_plan(self, ranking: Ranking[NetworkProblem], options: Options) -> NetworkPlan:
        """Returns the race that such a checkpoint holds: fixed rates, and no baseline."""
        if options.verb == "fit":
            options = _with_defaults_of_a_fit(ranking, options)
        named = entrants_for(ranking.problem, options)
        grid = LaneTrainer(ranking, Resources()).first_grid
        entrants = [
            replace(each, rates=each.rates or tuple(grid(each.first)[-_NETWORK_RATES:]))
            for each in named
        ]
        with_own_rates = [each for each in named if each.rates]
        return NetworkPlan(Lineup(ranking, entrants, None, False), with_own_rates, fewest_checks=1)


def _with_defaults_of_a_fit(ranking: Ranking, options: Options) -> Options:
    options = replace(options, optimizer=options.optimizer or _NETWORK_OPTIMIZERS)
    entrants = entrants_for(ranking.problem, options)
    if any(each.rates or each.optimizer.description().get("schedule") for each in entrants):
        return options
    return replace(options, schedule=options.schedule or "cosine")
