"""Finds changes that would make a race end better. Each is tried before it is offered.

A rate that the user gave is kept where that is enough. After a run that bounced or diverged it is
never raised, unless the cure scales the columns. A trial that would take long is skipped.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np

from gradrace.api.one_run import for_one_run
from gradrace.api.request import Request
from gradrace.base.wording import to_digits
from gradrace.diagnosis.outcome import Outcome
from gradrace.facts import advice as facts
from gradrace.facts.fact import Fact, sentences
from gradrace.facts.networks import EpochCount, StepCount
from gradrace.problems.catalog import TABLES
from gradrace.problems.formula import FormulaProblem
from gradrace.problems.linear import LinearProblem
from gradrace.problems.problem import Solvable
from gradrace.racing import tuning
from gradrace.racing.effort import is_cheap
from gradrace.racing.entrants import Entrant
from gradrace.racing.planning import RacePlan
from gradrace.racing.ranking import Budget
from gradrace.racing.records import Record
from gradrace.racing.standings import Standing, standings_of
from gradrace.rules.rule import Rule

# The most multiplications in one run of a cure, so that a trial of many rates takes seconds.
_MOST_EFFORT = 1.5e9
# A longer run gets this many times the budget.
_LONGER = 10
_RETUNE, _SCALE = facts.ChangeTheRate(), facts.ScaleTheColumns()
# The verdicts that blame steps that are too large.
_TOO_FAST = ("oscillating", "diverged")
# A cure that does not reach the minimum must leave no more than this share of the gap.
_CLOSER = 0.5
# Tuning is worth a word if it gets there in this share of the steps.
_FASTER = 0.8
# Further down the table, a flip is not worth the wait.
_TUNED_PLACES = 4


@dataclass(frozen=True)
class Advice:
    """A change that was tried, and did better.

    Attributes:
        changes: what was changed, in words.
        command: what runs the changed race.
        loss, verdict: how its best run ended.
        sentence: all of that in words.
    """

    changes: list[str]
    command: str
    loss: float
    verdict: str
    sentence: str


@dataclass(frozen=True)
class _Attempt:
    """A race of one entrant with some changes, and how it ended once it has been tried."""

    request: Request
    # The plan's own problem, with its narrower type.
    problem: Solvable
    plan: RacePlan
    entrant: Entrant
    changes: tuple[Fact, ...] = ()
    loss: float = math.nan
    verdict: str = ""
    gap: float = math.inf
    rate: float = math.nan

    def ended(self, outcome: Outcome, run: Record) -> _Attempt:
        """Returns the attempt with the results of its run."""
        verdict = outcome.diagnosis.verdict(run)
        gap = math.inf if verdict.gap is None else verdict.gap
        return replace(self, loss=run.loss, verdict=verdict.name, gap=gap, rate=run.rate)

    def changed(
        self,
        change: Fact,
        *,
        problem: Solvable | None = None,
        budget: Budget | None = None,
        rule: Rule | None = None,
        **options: object,
    ) -> _Attempt:
        """Returns an untried attempt with one more change, whose rate is left to be tuned.

        `options` are those that make the same change in the user's command.
        """
        problem, entrant = problem or self.problem, self.entrant
        ranking = self.plan.ranking
        ranking = replace(ranking, problem=problem, budget=budget or ranking.budget)
        if entrant.first.rule:
            entrant = replace(entrant, rates=None, optimizer=rule or entrant.optimizer)
        request, plan = self.request.changed(**options), replace(self.plan, ranking=ranking)
        return _Attempt(request, problem, plan, entrant, (*self.changes, change))


def advise(request: Request, outcome: Outcome) -> Advice | None:
    """Returns a cure if even the best run failed, or else tuning that changes the ranking."""
    problem = outcome.problem
    if not isinstance(problem, Solvable) or problem.in_chunks:
        return None
    if outcome.diagnosis.unbounded or outcome.ranking.measure != "loss":
        return None
    return _cure(request, problem, outcome) or _tuning(request, problem, outcome)


def _tuning(request: Request, problem: Solvable, outcome: Outcome) -> Advice | None:
    """Returns the advice to tune, if an entrant lost only because of its default settings.

    No entrant depends on the others, so they are tuned from the top until two swap places.
    """
    seeds = request.options.seed_range
    if not _is_worth_tuning(outcome, len(seeds)):
        return None

    @cache
    def tuned(entrant: Entrant) -> Outcome:
        plan = RacePlan(outcome.ranking.on(problem), outcome.resources, seeds, tune=True)
        tried = Outcome.of(plan, [entrant])
        # Of its hundreds of runs, only the best will be asked for its verdict.
        tried.diagnosis.batch = 1
        return tried

    leaders = [standing for standing in outcome.standings[:_TUNED_PLACES] if standing.best]
    for ahead, behind in pairwise(leaders):
        if not tuning.tuned(outcome.problem, behind.entrant, tuning.CHEAP_EFFORT).lists:
            continue
        challenger = tuned(behind.entrant)
        (now,) = challenger.standings
        if not (now.best and now.work is not None and _gains(outcome, now.work, behind, ahead)):
            continue
        run = now.best.typical
        if _arrives_first(run, challenger, tuned(ahead.entrant)):
            kind = (
                facts.TuningFlips if ahead is outcome.standings[0] else facts.TuningFlipsBelowWinner
            )
            in_steps = outcome.ranking.budget.unit == "steps"
            flip = kind(
                optimizer=run.setup.label,
                rate=run.rate,
                length=StepCount(steps=now.work) if in_steps else EpochCount(epochs=now.work),
                rival=ahead.entrant.label,
            )
            command = request.changed(tune=True).command
            return Advice([str(facts.TuneTheSettings())], command, run.loss, "minimum", str(flip))
    return None


def _is_worth_tuning(outcome: Outcome, seeds: int) -> bool:
    """Returns whether tuning is cheap, and the user has left rates and settings open."""
    entrants = [standing.entrant for standing in outcome.standings if standing.entrant.first.rule]
    if any(entrant.lists or entrant.effort or entrant.rates for entrant in entrants):
        return False
    is_repeated = seeds > 1 and any(any(entrant.batch_sizes) for entrant in entrants)
    return is_cheap(outcome.ranking) and not is_repeated


def _gains(outcome: Outcome, tuned_work: int, behind: Standing, ahead: Standing) -> bool:
    """Returns whether an entrant could gain from tuning, which takes `tuned_work` to arrive."""
    if not (behind.best and behind.work):
        return False
    had_arrived = outcome.diagnosis.verdict(behind.best.typical).name == "minimum"
    return not had_arrived or tuned_work <= min(_FASTER * behind.work, ahead.work or 0)


def _arrives_first(run: Record, own: Outcome, rival: Outcome) -> bool:
    """Returns whether a run reaches the minimum, and ranks above the best run of another race."""
    floors = {best: race.diagnosis.floor(best) for race in (rival, own) for best in race.shown}
    first = standings_of(own.ranking, list(floors), floor=floors.get)[0]
    return first.entrant is run.entrant and floors[run] is not None


def _cure(request: Request, problem: Solvable, outcome: Outcome) -> Advice | None:
    """Returns changes that take the best run to the minimum or much closer, if it fell short.

    Each change is tried once, and is kept if it helps.
    """
    run = outcome.winner or min(outcome.records, key=lambda run: run.rate)
    entrant = run.setup.alone(run.entrant.rates and [run.rate])
    plan = RacePlan(outcome.ranking.on(problem), outcome.resources, [run.seed])
    first = best = _Attempt(request, problem, plan, entrant).ended(outcome, run)
    tried: list[Fact] = []
    while best.verdict not in ("minimum", "undecided"):
        cure = next((cure for cure in _cures(best) if cure.changes[-1] not in tried), None)
        if not cure:
            break
        tried.append(cure.changes[-1])
        result = _tried(cure, first) if _is_affordable(cure) else None
        # Scaling changes what a penalty weighs, so the gaps compare where the losses may not.
        if result and (result.verdict == "minimum" or result.gap < best.gap):
            best = result
    if best is first or not (best.verdict == "minimum" or best.gap < _CLOSER * first.gap):
        return None
    return _advice_from(best, first)


def _advice_from(best: _Attempt, first: _Attempt) -> Advice:
    """Returns the advice that leads from the user's own race to the best attempt."""
    # What is said of the rate comes from the command's final rate, and not from the way there.
    changes = [change for change in best.changes if change != _RETUNE]
    has_new_rate = first.entrant.rates and best.rate != first.rate
    has_arrived = best.verdict == "minimum"
    kind: type[facts.Cure] = facts.Cure if has_arrived else facts.PartialCure
    if has_new_rate and _SCALE in changes:
        # On scaled columns the new rate is neither higher nor lower, so it is only named.
        kind = facts.CureAtNewRate if has_arrived else facts.PartialCureAtNewRate
    elif has_new_rate:
        changes.insert(0, facts.LowerTheRate() if best.rate < first.rate else facts.RaiseTheRate())
    cure = kind(changes=changes, loss=best.loss, rate=best.rate)
    return Advice(sentences(changes), best.request.command, best.loss, best.verdict, str(cure))


def _cures(now: _Attempt) -> Iterator[_Attempt]:
    """Yields the attempt with each change that might help, the likeliest first."""
    problem, setup = now.problem, now.entrant.first
    if now.verdict == "saddle":
        if isinstance(problem, FormulaProblem) and (start := _start_to_one_side(problem)):
            yield now.changed(
                facts.StartToOneSide(), problem=problem.from_start(start), start=start
            )
        return
    if isinstance(problem, LinearProblem) and _can_scale(now.request):
        yield now.changed(_SCALE, problem=problem.with_scaling(), scale=True)
    if setup.rule and now.entrant.rates and not now.changes:
        yield now.changed(_RETUNE)
    is_noisy = now.verdict == "oscillating" or setup.batch_size
    if setup.rule and is_noisy and setup.rule.schedule.name == "constant":
        yield now.changed(facts.LetTheRateDecay(), rule=setup.rule.with_schedule("cosine"))
    amount, unit = now.plan.ranking.budget.amount * _LONGER, now.plan.ranking.budget.unit
    option: dict[str, Any] = {unit: amount}
    yield now.changed(facts.RunLonger(), budget=Budget(amount, unit), **option)


def _start_to_one_side(problem: FormulaProblem) -> list[float] | None:
    """Returns a start near the problem's own that is short to type, if it is in the domain."""
    shifts = np.random.default_rng(0).uniform(0.005, 0.02, problem.size)
    moved = problem.start + (shifts * problem.reach).round(3)
    start = [to_digits(value, 12) for value in moved]
    return start if np.isfinite(problem.evaluate(np.array(start)[:, None])).all() else None


def _can_scale(request: Request) -> bool:
    """Returns whether the data is unscaled, and is no built-in table that must stay so."""
    source = request.source
    built_in = TABLES.get(source.strip().lower()) if isinstance(source, str) else None
    return not request.options.scale and (not built_in or built_in.scalable)


def _is_affordable(attempt: _Attempt) -> bool:
    problem, batch_size = attempt.problem, attempt.entrant.first.batch_size
    steps = attempt.plan.ranking.budget.steps(problem, batch_size)
    # On sparse rows, rates share little of a step.
    return steps * problem.effort(batch_size) * (8 if problem.touches(1) else 1) <= _MOST_EFFORT


def _tried(cure: _Attempt, first: _Attempt) -> _Attempt | None:
    """Tries a cure at the user's rate and, if that is not enough, at the best rate allowed.

    After steps that were too large, no higher rate is allowed.
    """
    candidates, highest = [], math.inf
    # On scaled columns, a rate no longer compares with the one that the user gave.
    if first.entrant.rates and _SCALE not in cure.changes:
        highest = first.rate if first.verdict in _TOO_FAST else math.inf
        if cure.changes[-1] != _RETUNE:
            candidates.append(_as_command(cure, first.rate))
    if not any(attempt.verdict == "minimum" for attempt in candidates):
        tuned = Outcome.of(cure.plan, [cure.entrant])
        allowed = [run for run in tuned.records if run.rate <= highest]
        if allowed and tuned.winner and (best := tuned.standings_of(allowed)[0].best):
            candidates.append(_as_command(cure, best.typical.rate))
    return min(candidates, key=lambda one: (one.verdict != "minimum", one.gap), default=None)


def _as_command(cure: _Attempt, rate: float) -> _Attempt:
    """Runs a cure at one rate, exactly as the command that is offered will run it."""
    entrant = replace(cure.entrant, rates=(rate,))
    outcome = Outcome.of(cure.plan, [entrant])
    request = for_one_run(cure.request, cure.problem, cure.entrant.first, rate, cure.plan.seeds[0])
    return replace(cure, request=request, entrant=entrant).ended(outcome, outcome.records[0])
