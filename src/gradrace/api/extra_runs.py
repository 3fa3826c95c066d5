"""Trains the extra runs that pictures need, since the report layer never trains."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from operator import attrgetter

import numpy as np

from gradrace.api.feature_steps import feature_steps
from gradrace.base.wording import to_digits
from gradrace.diagnosis.outcome import Outcome
from gradrace.problems.linear import LinearProblem
from gradrace.problems.problem import Solvable
from gradrace.racing.entrants import Entrant, Setup
from gradrace.racing.grid import moderate_rate
from gradrace.racing.lanes import can_keep_paths
from gradrace.racing.planning import RacePlan
from gradrace.racing.ranking import Budget
from gradrace.racing.records import Record
from gradrace.racing.standings import standings_of
from gradrace.report.drawn_race import SPARE_EFFORT, DrawnRace, FeatureSteps, Paths, RateExample
from gradrace.rules.classic import GD, Momentum, Nesterov

_VIEWS_WITHOUT_PATHS = "loss", "rates", "settings", "frequency"
# The example of a rate that is too small gets this share of the way that a good one gets.
_PART_OF_THE_WAY = 0.45
# In choosing one rate for all entrants, their all diverging counts as much as being this far
# from the middle of their best rates, in the rate's natural logarithm.
_COST_OF_DIVERGING = 6
# Runs share vector lanes, so fewer than this take no less time.
_FEWEST_LANES = 8
_FIRST_STEPS = Budget(40, "steps")

_by_rate = attrgetter("rate")


class ExtraRuns:
    """The extra runs of one race. Each kind is trained once, when a picture first needs it."""

    def __init__(self, outcome: Outcome, problem: Solvable) -> None:
        self._outcome, self._problem, self._race = outcome, problem, DrawnRace(outcome)
        # Solvers have no learning rate to vary.
        self._shown_rules = [run for run in self._race.shown if run.setup.rule]

    def for_figure(self, view: str | None) -> DrawnRace:
        """Returns the race with the runs that a view needs, or else the default figure."""
        steps = self._feature_steps if view in (None, "frequency") else None
        if steps or view in _VIEWS_WITHOUT_PATHS:
            return DrawnRace(self._outcome, feature_steps=steps)
        paths = self._paths
        if paths and view == "step":
            paths = replace(paths, first_steps=self._first_steps)
        return DrawnRace(self._outcome, paths)

    def for_page(self) -> DrawnRace:
        """Returns the race with the runs that all of a page's charts need."""
        paths = self._paths and replace(self._paths, first_steps=self._first_steps)
        if paths and not self._race.few_runs:
            paths = replace(paths, at_one_rate=self._at_one_rate, rate_examples=self._rate_examples)
        return DrawnRace(self._outcome, paths, self._feature_steps)

    @cached_property
    def _paths(self) -> Paths | None:
        runs = self._with_paths(self._race.shown)
        return Paths(self._problem, runs) if runs else None

    @cached_property
    def _feature_steps(self) -> FeatureSteps | None:
        if isinstance(self._problem, LinearProblem) and self._problem.sparse_rows:
            return feature_steps(self._problem, self._shown_rules)
        return None

    def _train(self, like: Record, rates: Sequence[float]) -> list[Record]:
        """Returns runs at these rates, with the setup and the seed of `like`."""
        ranking = self._outcome.ranking.on(self._problem)
        plan = RacePlan(ranking, self._outcome.resources, [like.seed])
        return plan.at_rates({like.setup: rates})

    def _train_if_quick(self, like: Record, rates: Sequence[float]) -> list[Record]:
        """Returns such runs too, or none if they would take long."""
        batch_size = like.setup.batch_size
        steps = self._outcome.ranking.budget.steps(self._problem, batch_size)
        effort = steps * self._problem.effort(batch_size) * max(len(rates), _FEWEST_LANES)
        return self._train(like, rates) if effort <= SPARE_EFFORT else []

    def _with_paths(self, runs: Sequence[Record]) -> list[Record]:
        """Returns the runs with their paths, training again any whose path was not kept."""
        if not can_keep_paths(self._problem):
            return []
        again = [run if run.path is not None else self._train(run, [run.rate])[0] for run in runs]
        return [run for run in again if run.path is not None]

    @cached_property
    def _at_one_rate(self) -> list[Record]:
        """All entrants at one rate, which is near the best of most, and at which few diverge."""
        shown = self._shown_rules
        if not shown:
            return []
        seeds = {run.setup: run.seed for run in shown}
        tried: dict[float, dict[Setup, Record]] = {}
        for run in self._outcome.records:
            if seeds.get(run.setup) == run.seed:
                tried.setdefault(run.rate, {})[run.setup] = run
        quantile = 0.25 if self._outcome.diagnosis.unbounded else 0.5
        middle = float(np.quantile(np.log([run.rate for run in shown]), quantile))

        def cost(rate: float) -> float:
            finite = sum(not run.diverged for run in tried[rate].values())
            return abs(math.log(rate) - middle) - _COST_OF_DIVERGING * finite / len(shown)

        rate, runs = min(tried, key=cost), []
        for run in shown:
            known = tried[rate].get(run.setup)
            runs += [known] if known else self._train_if_quick(run, [rate])
        return self._with_paths(runs)

    @cached_property
    def _rate_examples(self) -> dict[RateExample, Record]:
        """Runs of gd if it raced, since its failures are the plainest, or of the best entrant."""
        shown = self._shown_rules
        if not shown:
            return {}
        chosen = next((run for run in shown if run.setup.optimizer.name == GD.name), shown[0])
        examples = {}
        for example, run in self._pick_examples(chosen).items():
            if run and (with_path := self._with_paths([run])):
                examples[example] = with_path[0]
        return examples

    def _pick_examples(self, chosen: Record) -> dict[RateExample, Record | None]:
        runs = [run for run in self._outcome.records if run.setup is chosen.setup]
        runs += self._train_if_quick(chosen, (chosen.rate * 2.0 ** np.arange(-16, 16)).tolist())
        finite = [run for run in runs if not run.diverged]
        if not finite:
            return {}
        is_unbounded, good = self._outcome.diagnosis.unbounded, chosen
        if chosen.entrant.rates and not is_unbounded:
            # The user's own rates may all be poor. Extra runs have no verdicts to rank them by.
            best = standings_of(self._outcome.ranking, finite)[0].best
            good = best.typical if best else finite[0]
        diverging = self._first_diverging(runs, good)
        if diverging and not is_unbounded:
            finite += self._nearly_diverging(chosen, finite, diverging)
        return {
            RateExample.TOO_SMALL: self._too_small(finite, good),
            RateExample.MODERATE if is_unbounded else RateExample.GOOD: good,
            RateExample.TOO_LARGE: self._too_large(finite, good, diverging),
            RateExample.DIVERGING: diverging,
        }

    def _first_diverging(self, runs: Sequence[Record], good: Record) -> Record | None:
        """Returns the run at the lowest rate that diverged, of those above the good one's."""
        diagnosis = self._outcome.diagnosis
        diverged = [run for run in runs if run.rate > good.rate and run.diverged]
        if diagnosis.unbounded:
            # A run that overflows on its way down is not at fault.
            diverged = [run for run in diverged if diagnosis.judge([run])[0].name == "diverged"]
        return min(diverged, key=_by_rate, default=None)

    def _nearly_diverging(
        self, like: Record, finite: Sequence[Record], diverging: Record
    ) -> list[Record]:
        """Returns runs from the narrow range of rates, short of diverging, where they zigzag."""
        last = max(run.rate for run in finite if run.rate < diverging.rate)
        runs = self._train_if_quick(like, np.geomspace(last, diverging.rate, 34)[1:-1].tolist())
        return [run for run in runs if not run.diverged]

    def _too_small(self, finite: Sequence[Record], good: Record) -> Record | None:
        """Returns the run at a lower rate that gets about half as far as the good one."""

        def distance(run: Record) -> float:
            return float(np.linalg.norm(run.position - self._problem.start))

        smaller = sorted((run for run in finite if run.rate < good.rate), key=_by_rate)
        if not smaller:
            return None
        wanted = _PART_OF_THE_WAY * min(distance(good), distance(smaller[-1]))
        return min(smaller, key=lambda run: abs(distance(run) - wanted))

    def _too_large(
        self, finite: Sequence[Record], good: Record, diverging: Record | None
    ) -> Record | None:
        """Returns the run at the highest rate short of diverging, preferring one that did worse."""
        is_unbounded, limit = self._outcome.diagnosis.unbounded, good.rate * 100
        if diverging:
            limit = diverging.rate / 4 if is_unbounded else diverging.rate
        larger = [run for run in finite if good.rate < run.rate < limit]
        worse = [] if is_unbounded else [run for run in larger if run.loss > good.loss]
        return max(worse or larger, key=_by_rate, default=None)

    @cached_property
    def _first_steps(self) -> list[list[Record]]:
        """The first steps of Momentum and Nesterov at many rates, on exact gradients."""
        moderate = moderate_rate(GD(), self._problem.scale(None))
        rates = [to_digits(moderate * 2.0**power, 2) for power in range(-4, 6)]
        if _FIRST_STEPS.amount * self._problem.effort(None) * len(rates) > 6 * SPARE_EFFORT:
            return []
        ranking = self._outcome.ranking.on(self._problem, _FIRST_STEPS)
        plan = RacePlan(ranking, self._outcome.resources)
        rules = Momentum(), Nesterov(form="textbook")
        setups = (Entrant(rule.name, rule, (None,), None).first for rule in rules)
        return [plan.at_rates({setup: rates}) for setup in setups]
