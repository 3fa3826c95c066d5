"""Changes that would make a race end better. Each is tried before it is offered."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import pairwise

import numpy as np

from gradrace.api.request import Request
from gradrace.base.wording import counted, number
from gradrace.diagnosis.outcome import Outcome, RacePlan
from gradrace.problems.catalog import TABLES
from gradrace.problems.formula import FormulaProblem
from gradrace.problems.linear import LinearProblem
from gradrace.problems.problem import Solvable
from gradrace.racing import tuning
from gradrace.racing.entrants import Entrant, spec_text
from gradrace.racing.lanes import is_cheap
from gradrace.racing.ranking import Budget, Ranking
from gradrace.racing.records import Record
from gradrace.rules.catalog import RULES

# Of one run, so that a trial of many rates takes seconds at most.
_MOST_EFFORT = 1.5e9
_LONGER = 10
_RETUNE, _SCALE = "change the rate", "scale the columns"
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
    request: Request
    plan: RacePlan
    entrant: Entrant
    changes: tuple[str, ...] = ()
    loss: float = math.nan
    verdict: str = ""
    gap: float = math.inf
    rate: float = math.nan

    def ended(self, outcome: Outcome, run: Record) -> _Attempt:
        verdict = outcome.diagnosis.verdict(run)
        gap = math.inf if verdict.gap is None else verdict.gap
        return replace(self, loss=run.loss, verdict=verdict.name, gap=gap, rate=run.rate)


def advise(request: Request, outcome: Outcome) -> Advice | None:
    if not isinstance(outcome.problem, Solvable) or outcome.problem.in_chunks:
        return None
    if outcome.diagnosis.unbounded or outcome.ranking.measure != "loss":
        return None
    return _cure(request, outcome) or _tuning(request, outcome)


def _tuning(request: Request, outcome: Outcome) -> Advice | None:
    """Where an entrant lost only for its default settings.

    No entrant depends on the others, so they are tuned from the top until two swap places.
    """
    ranking, seeds, standings = outcome.ranking, request.options.seed_range, outcome.standings
    ruled = [standing.entrant for standing in standings if standing.entrant.first.rule]
    if any(each.lists or each.effort or each.rates for each in ruled) or not is_cheap(ranking):
        return None
    if len(seeds) > 1 and any(any(each.batch_sizes) for each in ruled):
        return None
    tuned = cache(lambda entrant: RacePlan(ranking, outcome.resources, seeds, True).hold([entrant]))
    for ahead, behind in pairwise(
        standing for standing in standings[:_TUNED_PLACES] if standing.best
    ):
        if not tuning.tuned(outcome.problem, behind.entrant, 8).lists:
            continue
        (now,), before = (
            (new := tuned(behind.entrant)).standings,
            behind.best and behind.best.typical,
        )
        if not (now.best and now.work is not None and behind.work and before):
            continue
        had_arrived = outcome.diagnosis.verdict(before).name == "minimum"
        if had_arrived and now.work > min(_FASTER * behind.work, ahead.work or 0):
            continue
        run, rival = now.best.typical, tuned(ahead.entrant)
        floors = {one: each.diagnosis.floor(one) for each in (rival, new) for one in each.shown}
        first = ranking.standings(list(floors), floor=floors.get)[0]
        if first.entrant is run.entrant and floors[run] is not None:
            below = " below the winner" * (ahead is not standings[0])
            sentence = (
                f"Advice: tune the settings too. This was tried, and the ranking flips{below}: "
                f"{run.setup.label} at lr {number(run.rate)} reaches the minimum in "
                f"{counted(now.work, ranking.budget.unit)}, ahead of {ahead.entrant.label}:"
            )
            command = request.changed(tune=True).command
            return Advice(["tune the settings"], command, run.loss, "minimum", sentence)
    return None


def _cure(request: Request, outcome: Outcome) -> Advice | None:
    """Where even the best run failed."""
    run = outcome.winner or min(outcome.records, key=lambda run: run.rate)
    entrant = run.setup.alone(run.entrant.rates and [run.rate])
    plan, tried = RacePlan(outcome.ranking, outcome.resources, [run.seed]), set()
    first = best = _Attempt(request, plan, entrant).ended(outcome, run)
    while best.verdict not in ("minimum", "undecided"):
        cures = (cure for cure in _cures(best) if cure.changes[-1] not in tried)
        if not (cure := next(cures, None)):
            break
        tried.add(cure.changes[-1])
        result = _tried(cure, first) if _is_affordable(cure) else None
        # Scaling changes what a penalty weighs, so the gaps compare where the losses may not.
        if result and (result.verdict == "minimum" or result.gap < best.gap):
            best = result
    if best is first or not (best.verdict == "minimum" or best.gap < _CLOSER * first.gap):
        return None
    return _in_words(best, first)


def _in_words(best: _Attempt, first: _Attempt) -> Advice:
    """What is said of the rate comes from the command's final rate, and not from the way there."""
    changes = [change for change in best.changes if change != _RETUNE]
    has_new_rate = bool(first.entrant.rates) and best.rate != first.rate
    if has_new_rate and _SCALE not in changes:
        changes.insert(0, "lower the rate" if best.rate < first.rate else "raise the rate")
    loss, rate = number(best.loss, 7), number(best.rate)
    ending = "the minimum" if best.verdict == "minimum" else "closer, though not the minimum"
    if has_new_rate and _SCALE in changes:
        result = f"This was tried, and reached {loss}, {ending}, at lr {rate}:"
    else:
        result = f"This was tried, and reached {loss}, {ending}:"
    sentence = f"Advice: {' and '.join(changes)}. {result}"
    return Advice(changes, best.request.command, best.loss, best.verdict, sentence)


def _cures(now: _Attempt) -> Iterator[_Attempt]:
    """The likeliest first."""
    ranking, problem, rule = now.plan.ranking, now.plan.ranking.problem, now.entrant.first.rule
    entrant = replace(now.entrant, rates=None) if rule else now.entrant

    def cure(
        change: str, ranking: Ranking = ranking, entrant: Entrant = entrant, **given: object
    ) -> _Attempt:
        request, plan = now.request.changed(**given), replace(now.plan, ranking=ranking)
        return _Attempt(request, plan, entrant, (*now.changes, change))

    if now.verdict == "saddle":
        if isinstance(problem, FormulaProblem):
            shifts = np.random.default_rng(0).uniform(0.005, 0.02, len(problem.start))
            moved = problem.start + (shifts * problem.reach).round(3)
            start = [float(f"{value:.12g}") for value in moved]
            if np.isfinite(problem.evaluate(np.array(start)[:, None])).all():
                nudged = replace(
                    ranking,
                    problem=FormulaProblem(problem.formula, start, problem.noise, problem.box),
                )
                yield cure("start a little to one side", nudged, start=start)
        return
    built_in = isinstance(name := now.request.source, str) and TABLES.get(name.strip().lower())
    can_scale = not now.request.options.scale and (not built_in or built_in.scalable)
    if isinstance(problem, LinearProblem) and can_scale:
        yield cure(_SCALE, replace(ranking, problem=problem.with_scaling()), scale=True)
    if rule and now.entrant.rates and not now.changes:
        yield cure(_RETUNE)
    noisy = now.verdict == "oscillating" or entrant.first.batch_size
    if rule and noisy and rule.schedule.name == "constant":
        decaying = replace(entrant, optimizer=rule.with_schedule("cosine"))
        yield cure("let the rate decay", entrant=decaying)
    budget = Budget(ranking.budget.amount * _LONGER, ranking.budget.unit)
    yield cure(
        "run longer", replace(ranking, budget=budget), entrant, **{budget.unit: budget.amount}
    )


def _is_affordable(attempt: _Attempt) -> bool:
    problem, batch_size = attempt.plan.ranking.problem, attempt.entrant.first.batch_size
    assert isinstance(problem, Solvable)
    steps = attempt.plan.ranking.budget.steps(problem, batch_size)
    # On sparse rows, rates share little of a step.
    return steps * problem.effort(batch_size) * (8 if problem.touches(1) else 1) <= _MOST_EFFORT


def _tried(cure: _Attempt, first: _Attempt) -> _Attempt | None:
    """At the user's rate if that is enough, and else at the best rate that the verdict allows."""
    candidates, highest = [], math.inf
    # On scaled columns, a rate no longer compares with the one that the user gave.
    if first.entrant.rates and _SCALE not in cure.changes:
        highest = first.rate if first.verdict in _TOO_FAST else math.inf
        if cure.changes[-1] != _RETUNE:
            candidates.append(_as_command(cure, first.rate))
    if not any(attempt.verdict == "minimum" for attempt in candidates):
        tuned = cure.plan.hold([cure.entrant])
        allowed = [run for run in tuned.records if run.rate <= highest]
        if allowed and tuned.winner and (best := tuned.standings_of(allowed)[0].best):
            candidates.append(_as_command(cure, best.typical.rate))
    return min(candidates, key=lambda one: (one.verdict != "minimum", one.gap), default=None)


def _as_command(cure: _Attempt, rate: float) -> _Attempt:
    """The run alone, exactly as the command will run it."""
    setup, entrant = cure.entrant.first, replace(cure.entrant, rates=(rate,))
    outcome, rule = cure.plan.hold([entrant]), setup.rule
    named = spec_text(setup.optimizer.name, setup.optimizer.description())
    batched = outcome.problem.rows and rule and type(rule) not in outcome.problem.fixed_batches
    request = cure.request.changed(
        optimizer=rule.with_rate(None) if rule and type(rule) not in RULES.values() else named,
        lr=rate if setup.has_rate else None,
        tune=False,
        schedule=None,
        seed=cure.plan.seeds[0],
        seeds=1,
        batch_size=(setup.batch_size or "full") if batched else None,
    )
    return replace(cure, request=request, entrant=entrant).ended(outcome, outcome.records[0])
