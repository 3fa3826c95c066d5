"""Hands a race or a fit to the report layer, after racing the further runs that pictures need."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from gradrace.base.arrays import Array
from gradrace.diagnosis.outcome import Outcome, RacePlan
from gradrace.engine.advance import advance
from gradrace.engine.runs import Runs
from gradrace.problems.linear import LinearProblem
from gradrace.problems.problem import Solvable
from gradrace.racing.entrants import Entrant, Setup
from gradrace.racing.grid import moderate_rate
from gradrace.racing.lanes import can_keep_paths
from gradrace.racing.ranking import Budget
from gradrace.racing.records import Record
from gradrace.report import network_text, problem_text, race_text
from gradrace.report.chart import Chart
from gradrace.report.drawn_race import SPARE_EFFORT, DrawnRace
from gradrace.report.output import plot, save_figure, save_page
from gradrace.report.picture_options import PictureOptions
from gradrace.report.views import charts_for
from gradrace.rules.classic import Momentum, Nesterov

if TYPE_CHECKING:
    from gradrace.report.page import PageText

# A rate that is too small gets this share of the way.
_PART_OF_THE_WAY = 0.45
_FIRST_STEPS = Budget(40, "steps")
_GROUPS, _EACH = 14, 60
_STEPS_FOLLOWED = 60
_TYPICAL_SLOPE = 0.5


class Illustrations:
    def __init__(self, outcome: Outcome, problem: Solvable) -> None:
        self._outcome, self._problem, self._bare = outcome, problem, DrawnRace(outcome)
        self._by_rule = [run for run in self._bare.shown if run.setup.rule]

    def drawn_race(self, view: str | None, whole_page: bool = False) -> DrawnRace:
        """The race with the runs that a view needs, or else the default figure or the page."""
        subject = self._bare
        if view in (None, "frequency") or whole_page:
            subject = replace(subject, frequencies=self._frequencies)
        if view in ("loss", "rates", "settings", "frequency") and not whole_page:
            return subject
        if (subject.frequencies and not view and not whole_page) or not self._traced:
            return subject
        subject = replace(subject, traced=self._traced)
        if view == "step" or whole_page:
            subject = replace(subject, first_steps=self._first_steps)
        if whole_page and not subject.few:
            subject = replace(subject, together=self._together, four_rates=self._four_rates)
        return subject

    @cached_property
    def _traced(self) -> list[Record]:
        return self._with_paths(self._bare.shown)

    def _raced(self, like: Record, rates: Sequence[float]) -> list[Record]:
        plan = RacePlan(self._outcome.ranking, self._outcome.resources, [like.seed])
        return plan.at_rates({like.setup: rates})

    def _with_paths(self, runs: Sequence[Record]) -> list[Record]:
        """The runs with their paths. They are raced again if the race was too large to keep any."""
        if not can_keep_paths(self._problem):
            return []
        again = [run if run.path is not None else self._raced(run, [run.rate])[0] for run in runs]
        return [run for run in again if run.path is not None]

    def _more(self, like: Record, rates: Sequence[float]) -> list[Record]:
        """That run at other rates, or nothing if that would take long."""
        problem, batch_size = self._problem, like.setup.batch_size
        steps = self._outcome.ranking.budget.steps(problem, batch_size)
        effort = steps * problem.effort(batch_size)
        return self._raced(like, rates) if effort * max(len(rates), 8) <= SPARE_EFFORT else []

    @cached_property
    def _together(self) -> list[Record]:
        """All entrants at one rate, near the best of most and without diverging."""
        if not (shown := self._by_rule):
            return []
        seeds, by_rate = {run.setup: run.seed for run in shown}, dict[float, dict[Setup, Record]]()
        for run in self._outcome.records:
            if seeds.get(run.setup) == run.seed:
                by_rate.setdefault(run.rate, {})[run.setup] = run
        share = 0.25 if self._outcome.diagnosis.unbounded else 0.5
        middle = float(np.quantile(np.log([run.rate for run in shown]), share))

        def misfit(rate: float) -> float:
            sound = sum(not run.diverged for run in by_rate[rate].values())
            return abs(math.log(rate) - middle) - 6 * sound / len(shown)

        known = by_rate[rate := min(by_rate, key=misfit)]
        found = ([known[r.setup]] if r.setup in known else self._more(r, [rate]) for r in shown)
        return self._with_paths([run for runs in found for run in runs])

    @cached_property
    def _four_rates(self) -> dict[str, Record]:
        """gd where it raced, since its failures are the plainest, and else the best entrant."""
        if not (shown := self._by_rule):
            return {}
        chosen = next((run for run in shown if run.setup.optimizer.name == "gd"), shown[0])
        runs = [run for run in self._outcome.records if run.setup is chosen.setup]
        runs += self._more(chosen, (chosen.rate * 2.0 ** np.arange(-16, 16)).tolist())
        if not (sound := [run for run in runs if not run.diverged]):
            return {}
        diagnosis, good = self._outcome.diagnosis, chosen
        if not (unbounded := diagnosis.unbounded) and chosen.entrant.rates:
            best = self._outcome.standings_of(sound)[0].best
            good = best.typical if best else sound[0]
        failing = (run for run in runs if run.rate > good.rate and run.diverged)
        if unbounded:
            failing = (run for run in failing if diagnosis.judge([run])[0].name == "diverged")
        wild = min(failing, key=lambda run: run.rate, default=None)
        if wild and not unbounded:
            # Between sound and diverging lies a narrow range in which the run zigzags.
            last = max(run.rate for run in sound if run.rate < wild.rate)
            between = self._more(chosen, np.geomspace(last, wild.rate, 34)[1:-1].tolist())
            sound += [run for run in between if not run.diverged]
        limit = wild.rate / (4 if unbounded else 1) if wild else good.rate * 100
        larger = [run for run in sound if good.rate < run.rate < limit]
        worse = [run for run in larger if run.loss > good.loss and not unbounded] or larger
        smaller = sorted((run for run in sound if run.rate < good.rate), key=lambda run: run.rate)

        def way(run: Record) -> float:
            return float(np.linalg.norm(run.position - self._problem.start))

        short = _PART_OF_THE_WAY * min(way(good), *(way(run) for run in smaller[-1:]), np.inf)
        picks = {
            "Too small": min(smaller, key=lambda run: abs(way(run) - short), default=None),
            "Moderate" if unbounded else "Good": good,
            "Too large": max(worse, key=lambda run: run.rate, default=None),
            "Diverging": wild,
        }
        traced = {name: self._with_paths([run]) for name, run in picks.items() if run}
        return {name: runs[0] for name, runs in traced.items() if runs}

    @cached_property
    def _first_steps(self) -> list[list[Record]]:
        """The first steps of Momentum and Nesterov at many rates, on exact gradients."""
        gentle = moderate_rate(Momentum(), self._problem.scale(None))
        rates = [float(f"{gentle * 2.0**power:.2g}") for power in range(-1, 9)]
        if _FIRST_STEPS.amount * self._problem.effort(None) * len(rates) > 6 * SPARE_EFFORT:
            return []
        ranking = replace(self._outcome.ranking, budget=_FIRST_STEPS)
        plan = RacePlan(ranking, self._outcome.resources)
        rules = Momentum(), Nesterov(form="textbook")
        setups = (Entrant(rule.name, rule, (None,), None).first for rule in rules)
        return [plan.at_rates({setup: rates}) for setup in setups]

    @cached_property
    def _frequencies(self) -> tuple[Array, Mapping[Record, Array]] | None:
        """After one epoch: the move that one more row causes, momentum included."""
        problem = self._problem
        if not (isinstance(problem, LinearProblem) and problem.sparse_rows):
            return None
        shares = problem.training.moments.stored / problem.rows
        used = np.flatnonzero((shares > 0) & (problem.training.scaling.factors > 0))
        if not len(used):
            return None
        edges = np.geomspace(shares[used].min(), shares[used].max(), _GROUPS + 1)[1:-1]
        owners = np.searchsorted(edges, shares[used])
        members = [used[owners == group] for group in np.unique(owners)]
        groups = [columns[:: len(columns) // _EACH + 1] for columns in members]
        ends, moves = np.cumsum([*map(len, groups)])[:-1], {}
        for run in self._by_rule:
            if not run.runs or run.runs.recipe.step.update.couples:
                continue
            parts = np.split(_moves(problem, run, np.concatenate(groups)), ends)
            if ((sizes := np.array([*map(np.median, parts)])) > 0).any():
                moves[run] = np.where(sizes > 0, sizes, np.nan)
        across = np.array([np.median(shares[columns]) for columns in groups])
        return (across, moves) if moves else None


def _moves(problem: LinearProblem, run: Record, columns: Array) -> Array:
    assert run.runs
    recipe, batch = run.runs.recipe, run.setup.batch_size
    at = max(min(problem.steps_per_epoch(batch), recipe.budget // 2), 1)
    (runs,) = advance(problem, [Runs.begin(problem, recipe, [run.rate])], [at])
    # The second row follows the same weights without the gradient.
    like = np.zeros((2, len(columns)))
    inputs = {
        **recipe.step.constants(np.float64, recipe.budget),
        **{f"state.{name}": like + values[columns, 0] for name, values in runs.state.items()},
        **{f"state.{name}": values[0] for name, values in runs.carry.items()},
        **{"param": like, "lr": run.rate, "grad_scale": 1.0, "stops": 0.0},
    }
    grad = like + np.array([[_TYPICAL_SLOPE / (batch or problem.rows)], [0]])
    for t in range(at + 1, at + 1 + _STEPS_FOLLOWED):
        given = {"t": t, "grad": grad if t == at + 1 else like}
        inputs |= recipe.step.update.run_numpy({**inputs, **given}, like)
    return np.asarray(np.nan_to_num(np.abs(np.subtract(*inputs["param"])), posinf=0))


class Pictures:
    def __init__(
        self,
        outcome: Outcome,
        notes: Sequence[str],
        command: str,
        advice: Callable[[], tuple[str, str] | None] = lambda: None,
    ) -> None:
        self._outcome, self._notes, self._command, self._advice = outcome, notes, command, advice
        problem = outcome.problem
        self._more = Illustrations(outcome, problem) if isinstance(problem, Solvable) else None

    def drawn_race(self, look: PictureOptions, whole_page: bool = False) -> DrawnRace:
        outcome = self._outcome
        look.check_problem(outcome.problem, any(one.entrant.lists for one in outcome.standings))
        return self._more.drawn_race(look.view, whole_page) if self._more else DrawnRace(outcome)

    def save(self, look: PictureOptions, path: Path) -> None:
        if path.suffix.lower() == ".html":
            save_page(self.page(look), path)
        else:
            unit = self._outcome.ranking.budget.unit
            save_figure(charts_for(self.drawn_race(look), look), self._title(look), unit, path)

    def plot(self, look: PictureOptions, ax: Any) -> Any:
        chart = charts_for(self.drawn_race(look), look)[-1 if look.view == "step" else 0]
        return plot(chart if look.title is None else replace(chart, title=look.title), ax)

    def page(self, look: PictureOptions, more: Sequence[Chart] = (), **words: Any) -> str:
        """A fit's page has charts and words of its own, which come before its race."""
        from gradrace.report.page import page

        return page(self.drawn_race(look, True), look, replace(self.page_text(look), **words), more)

    def page_text(self, look: PictureOptions, with_advice: bool = True) -> "PageText":
        from gradrace.report.page import PageText

        outcome = self._outcome
        background = [
            *race_text.opening(outcome, self._notes),
            *problem_text.about(outcome.problem, outcome).findings,
            *race_text.ranking_rule(outcome),
        ]
        return PageText(
            self._title(look),
            [*race_text.conclusion(outcome), *race_text.explained(outcome)],
            background,
            *race_text.table(outcome),
            self._command,
            (self._advice() if with_advice else None)
            or problem_text.about(outcome.problem, outcome).code,
            race_background=background,
            findings=network_text.findings(outcome),
        )

    def _title(self, look: PictureOptions) -> str:
        headline = problem_text.about(self._outcome.problem, self._outcome).headline
        return headline if look.title is None else look.title
