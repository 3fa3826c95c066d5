"""Cures for a race that failed. Each is tried before it is offered."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from gradrace.api.heat import Heat
from gradrace.api.request import Request
from gradrace.problems.formula import FormulaProblem
from gradrace.problems.linear import LinearProblem
from gradrace.racing.budget import Budget
from gradrace.racing.entrants import Entrant, spec_text
from gradrace.racing.finishes import Finish
from gradrace.racing.ranking import Judge
from gradrace.rules.catalog import RULES
from gradrace.rules.yardsticks import YARDSTICKS, Yardstick

# Of one run, so that a trial of many rates takes seconds at most.
_MOST_EFFORT = 1.5e9
_LONGER = 10
_RETUNE = "change the rate"
# A cure that does not reach the minimum must leave no more than this share of the gap.
_CLOSER = 0.5


@dataclass(frozen=True)
class Advice:
    """What was changed, the command that does it, and how that run ended."""

    changes: list[str]
    command: str
    loss: float
    verdict: str


@dataclass(frozen=True)
class _Attempt:
    request: Request
    judge: Judge
    entrant: Entrant
    changes: tuple[str, ...]
    loss: float
    verdict: str
    gap: float


def advise(request: Request, heat: Heat) -> Advice | None:
    run = heat.winner or min(heat.runs, key=lambda run: run.rate)
    if heat.diagnosis.unbounded or heat.judge.problem.is_network or heat.judge.measure != "loss":
        return None
    entrant = replace(run.entrant, rates=run.entrant.rates and (run.rate,))
    first = best = _judged(_Attempt(request, heat.judge, entrant, (), 0, "", 0), heat, run)
    seed, tried = run.runs.recipe.sampling.seed, set()
    while best.verdict not in ("minimum", "undecided"):
        cures = (cure for cure in _cures(best) if cure.changes[-1] not in tried)
        if not (cure := next(cures, None)):
            break
        tried.add(cure.changes[-1])
        result = _tried(cure, seed) if _is_affordable(cure) else None
        # Scaling changes what a penalty weighs, so the gaps compare where the losses may not.
        if result and (result.verdict == "minimum" or result.gap < best.gap):
            best = result
    if best is first or not (best.verdict == "minimum" or best.gap < _CLOSER * first.gap):
        return None
    lower = best.entrant.rates and best.entrant.rates[0] < run.rate
    retune = "lower the rate" if lower else "raise the rate"
    changes = [retune if change == _RETUNE else change for change in best.changes]
    return Advice(changes, best.request.command, best.loss, best.verdict)


def _cures(now: _Attempt) -> Iterator[_Attempt]:
    """The likeliest first."""
    judge, problem, rule = now.judge, now.judge.problem, now.entrant.rule
    tunable = not isinstance(rule, Yardstick)
    entrant = replace(now.entrant, rates=None) if tunable else now.entrant

    def cure(
        change: str, judge: Judge = judge, entrant: Entrant = entrant, **given: object
    ) -> _Attempt:
        request, changes = now.request.changed(**given), (*now.changes, change)
        return replace(now, request=request, judge=judge, entrant=entrant, changes=changes)

    if now.verdict == "saddle":
        if isinstance(problem, FormulaProblem):
            shifts = np.random.default_rng(0).uniform(0.005, 0.02, len(problem.start))
            moved = problem.start + (shifts * problem.reach).round(3)
            start = [float(f"{value:.12g}") for value in moved]
            if np.isfinite(problem.evaluate(np.array(start)[:, None])).all():
                nudged = replace(
                    judge, problem=FormulaProblem(problem.formula, start, problem.noise)
                )
                yield cure("start a little to one side", nudged, start=start)
        return
    if isinstance(problem, LinearProblem) and now.request.can_scale:
        yield cure("scale the columns", replace(judge, problem=problem.with_scaling()), scale=True)
    if tunable and now.entrant.rates and not now.changes:
        yield cure(_RETUNE)
    noisy = now.verdict == "oscillating" or entrant.batch_size
    if tunable and noisy and rule.schedule.name == "constant":
        yield cure(
            "let the rate decay", entrant=replace(entrant, rule=rule.with_schedule("cosine"))
        )
    budget = Budget(judge.budget.amount * _LONGER, judge.budget.unit)
    yield cure("run longer", replace(judge, budget=budget), entrant, **{budget.unit: budget.amount})


def _is_affordable(attempt: _Attempt) -> bool:
    problem, budget, batch = attempt.judge.problem, attempt.judge.budget, attempt.entrant.batch_size
    if problem.in_chunks:
        return False
    steps = budget.amount * budget.steps_per_unit(problem, batch)
    return steps * problem.effort(batch) <= _MOST_EFFORT


def _tried(cure: _Attempt, seed: int) -> _Attempt | None:
    """Tuned, and then run alone, exactly as the command will run it."""
    if not (tuned := Heat.hold(cure.judge, [cure.entrant], [seed]).winner):
        return None
    entrant = replace(cure.entrant, rates=(tuned.rate,))
    heat, rule = Heat.hold(cure.judge, [entrant], [seed]), entrant.rule
    named = type(rule) in (RULES | YARDSTICKS).values()
    batched = cure.judge.problem.rows and rule.name not in ("gd", "sgd", *YARDSTICKS)
    request = cure.request.changed(
        optimizer=spec_text(rule, rule.description()) if named else rule.with_rate(None),
        lr=None if rule.name == "lbfgs" else tuned.rate,
        schedule=None,
        seed=seed,
        seeds=1,
        batch_size=(entrant.batch_size or "full") if batched else None,
    )
    return _judged(replace(cure, request=request, entrant=entrant), heat, heat.runs[0])


def _judged(attempt: _Attempt, heat: Heat, run: Finish) -> _Attempt:
    verdict = heat.diagnosis.verdict(run)
    gap = math.inf if verdict.gap is None else verdict.gap
    return replace(attempt, loss=run.loss, verdict=verdict.name, gap=gap)
