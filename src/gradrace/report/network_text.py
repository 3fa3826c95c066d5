"""What is said of a network's race: its cost, its recipe, and its gain over the baseline."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from typing import TYPE_CHECKING

from gradrace.base.messages import say
from gradrace.base.wording import joined
from gradrace.diagnosis.outcome import Outcome
from gradrace.facts.fact import Fact, paragraph
from gradrace.facts.networks import MEASURE_NAMES, TrainingLoss
from gradrace.racing.entrants import Setup
from gradrace.racing.noise import Difference, difference
from gradrace.racing.ranking import Trial
from gradrace.racing.records import Record
from gradrace.rules.schedules import Schedule

if TYPE_CHECKING:
    from gradrace.racing.network_race import NetworkRace

_HELD_OUT_LOSS = "validation-loss"
_FATES = {
    "dropped": "{runs:,} fell behind and stopped early",
    "diverged": "{runs:,} diverged",
    "failed": "{runs:,} failed",
}
_SIZES = {
    "steps": "{entrants:# optimizers} in {runs:# runs} of {length:# steps}",
    "epochs": "{entrants:# optimizers} in {runs:# runs} of {length:# epochs}",
}


def named(run: Record) -> str:
    """Returns the run's optimizer and settings, with its rate if it has one."""
    if not run.setup.has_rate:
        return run.setup.label
    return _at_rate(run.setup.label, run.rate)


def _at_rate(label: str, rate: float) -> str:
    return say("{label} at lr {rate:number}", label=label, rate=rate)


def label_of(outcome: Outcome, run: Record) -> str:
    """Returns the run's name in the table, which marks the baseline."""
    if not (outcome.baseline and run in outcome.baseline.runs):
        return run.setup.label
    return say("{label} (baseline)", label=_plain_label(run))


def _plain_label(baseline: Record) -> str:
    return baseline.entrant.label.removesuffix(" (baseline)")


def measures_of(outcome: Outcome) -> list[str]:
    """Returns the measures that the table shows. The last one ranks."""
    ranking = outcome.ranking
    beside = _HELD_OUT_LOSS if ranking.is_lenient else "loss"
    return list(dict.fromkeys([beside, ranking.measure]))


def findings(outcome: Outcome) -> list[str]:
    """Returns a paragraph for each finding."""
    return [say("Finding, {finding}", finding=finding) for finding in outcome.findings]


def effort(outcome: Outcome) -> list[str]:
    """Returns paragraphs on how many runs there were, how they ended, and what they cost."""
    race = outcome.network
    assert race
    return [paragraph([_runs(race, len(outcome.standings)), _cost(race)]), *_halt(race)]


def _runs(race: NetworkRace, entrants: int) -> str:
    runs, budget = race.all_runs, race.ranking.budget
    sizes = [say(_SIZES[budget.unit], entrants=entrants, runs=len(runs), length=budget.amount)]
    batches = {race.ranking.problem.batch_rows(run.setup.batch_size) for run in runs}
    if len(batches) == 1:
        sizes.append(say("batches of {rows:,}", rows=batches.pop()))
    seeds = {run.seed for run in runs}
    if len(seeds) > 1:
        sizes.append(say("{seeds} seeds", seeds=len(seeds)))
    fates = Counter(str(run.fate) for run in runs)
    endings = [say(phrase, runs=fates[fate]) for fate, phrase in _FATES.items() if fates[fate]]
    if not endings:
        return say("{sizes:list}.", sizes=sizes)
    return say("{sizes:list}; {endings:and}.", sizes=sizes, endings=endings)


def _cost(race: NetworkRace) -> str:
    cost, allowed = race.cost, race.allowance.trainings
    digits = 3 if cost >= 100 else 2
    if allowed == math.inf:
        template = "That cost as much as {cost:{digits} digits} full trainings."
        return say(template, cost=cost, digits=digits)
    return say(
        "That cost as much as {cost:{digits} digits} full trainings, of {allowed:number} allowed.",
        cost=cost,
        digits=digits,
        allowed=allowed,
    )


def _halt(race: NetworkRace) -> list[str]:
    if not race.halted:
        return []
    if race.halted == "Ctrl-C":
        return [say("The race was interrupted, so this is what had been learnt by then.")]
    if all(run.fate for run in race.all_runs):
        return [
            say(
                "The time ran out, so this is what had been learnt by then. It was too short for "
                "one run: give more time, or a shorter run."
            )
        ]
    return [say("The time ran out, so this is what had been learnt by then.")]


def recipe(setup: Setup) -> str:
    """Returns the setup's schedule, weight decay and clipping, as a list in words."""
    parts, rule = [_schedule(setup.schedule)], setup.rule
    if getattr(setup.optimizer, "has_own_schedule", False):
        parts = [say("your own schedule")]
    if rule and rule.weight_decay and rule.decay_biases:
        parts.append(say("weight decay of {decay:number}", decay=rule.weight_decay))
    elif rule and rule.weight_decay:
        template = "weight decay of {decay:number} except on biases and norms"
        parts.append(say(template, decay=rule.weight_decay))
    if clip := getattr(setup.optimizer, "clip", 0):
        parts.append(say("clipping at {norm:number}", norm=clip))
    return joined(parts)


def _schedule(schedule: Schedule) -> str:
    is_constant, warmup = schedule.name == "constant", schedule.warmup
    shape = say("a constant rate") if is_constant else say("a {name} schedule", name=schedule.name)
    if not warmup:
        return shape
    if warmup < 1:
        template = "{shape} after a warm-up over {percent:3 digits}% of the steps"
        return say(template, shape=shape, percent=100 * warmup)
    return say("{shape} after a warm-up over {steps:# steps}", shape=shape, steps=int(warmup))


def conclusion(outcome: Outcome) -> list[str]:
    """Returns paragraphs on the winner, or on why there is none, with the table's figures."""
    race = outcome.network
    assert race
    if outcome.is_below_floor and not outcome.shown:
        return [say("No winner: the loss can fall below its floor, so a lower one is no better.")]
    run = outcome.shown[0]
    scores = [
        say("{measure} {value:4 digits}", measure=_name_of(measure), value=run.result.of(measure))
        for measure in reversed(measures_of(outcome))
    ]
    values = {"run": named(run), "scores": scores}
    if not outcome.can_learn:
        template = (
            "No winner, for the reason in the findings. The least bad run was {run}, with "
            "{scores:and}."
        )
        return [say(template, **values)]
    if outcome.is_below_floor:
        template = (
            "No winner: the loss can fall below its floor, so a lower one is no better. The least "
            "bad run was {run}, with {scores:and}."
        )
        return [say(template, **values)]
    tied = [standing.entrant.label for standing in outcome.standings if standing.tied]
    template = "Winner: {run}, with {scores:and} after {length}."
    if tied:
        template = "Winner, in a tie with {tied:and}: {run}, with {scores:and} after {length}."
    return [
        say(template, tied=tied, length=outcome.ranking.length(run, run.result.step), **values),
        say("It has {recipe}.", recipe=recipe(run.setup)),
        *_against_baseline(outcome, race),
    ]


def _against_baseline(outcome: Outcome, race: NetworkRace) -> list[str]:
    baseline, best = outcome.baseline, outcome.standings[0].best
    if not (baseline and best):
        return []
    other = baseline.typical
    name = _at_rate(_plain_label(other), other.rate)
    if best.typical in baseline.runs:
        if len(outcome.records) == len(baseline.runs):
            return [say("It is the baseline: nothing else was tried.")]
        return [say("It is the baseline: nothing did better.")]
    if not outcome.gain:
        if other.error:
            return [say("The baseline, {name}, failed.", name=name)]
        return [say("The baseline, {name}, diverged.", name=name)]
    shown = dict(outcome.gain)
    if _HELD_OUT_LOSS not in shown:
        shown |= _worse_held_out_loss(race, best, baseline)
    return [_comparison(outcome.gain, shown, name, other), *_better_rate(outcome, other)]


def _better_rate(outcome: Outcome, baseline: Record) -> list[str]:
    """Returns a sentence if the baseline's optimizer did better in a run that was dropped.

    The table prefers a finished run to any dropped one, which would understate that optimizer.
    """
    measure = outcome.ranking.measure
    if baseline not in outcome.shown:
        return []
    alike = (run for run in outcome.records if run.entrant is baseline.entrant)
    dropped = (run for run in alike if run.fate == "dropped")
    best = min([baseline, *dropped], key=lambda run: run.result.by(measure))
    if best is baseline:
        return []
    template = (
        "The baseline's rate is not its best: {run} had reached {measure} {value:4 digits} when it "
        "was dropped."
    )
    run, value = _at_rate(_plain_label(best), best.rate), best.result.of(measure)
    return [say(template, run=run, measure=_name_of(measure), value=value)]


def _worse_held_out_loss(race: NetworkRace, best: Trial, baseline: Trial) -> dict[str, Difference]:
    """Returns the held-out loss if it really rose. It decides nothing, but must not be hidden."""
    problem = race.ranking.problem
    if not problem.held_out_rows:
        return {}
    found = difference(problem, best, baseline, _HELD_OUT_LOSS)
    return {_HELD_OUT_LOSS: found} if found.gain < -found.noise else {}


def _comparison(
    deciding: Mapping[str, Difference], shown: Mapping[str, Difference], name: str, baseline: Record
) -> str:
    """Returns how the winner compares with the baseline, with the figures that are `shown`."""
    first = next(iter(deciding))
    real = next((measure for measure, found in deciding.items() if found.is_real), None)
    measure = first
    if not deciding[first].is_measured:
        template = (
            "Beside the baseline, {name}, {figures:and}. The noise of the {measure} could not be "
            "measured, so that difference may be luck."
        )
    elif not real and len(shown) > len(deciding):
        template = "It is no better than the baseline, {name}: {figures:and}."
    elif not real:
        template = "There is no real difference from the baseline, {name}: {figures:and}."
    elif deciding[real].gain < 0:
        template = "It loses to the baseline, {name}: {figures:and}."
    elif any(found.gain < 0 for found in shown.values()):
        template = "Only in {measure} is it better than the baseline, {name}: {figures:and}."
        measure = real
    else:
        template = "It beats the baseline, {name}: {figures:and}."
    figures = [_change(each, baseline.result.of(each), found) for each, found in shown.items()]
    return say(template, name=name, figures=figures, measure=_name_of(measure))


def _change(measure: str, baseline: float, found: Difference) -> str:
    """Returns a clause on how far the winner's measure lies from the baseline's."""
    is_higher = (found.gain >= 0) == (measure in ("accuracy", "score"))
    if is_higher:
        template = "its {measure} is {amount} higher"
    else:
        template = "its {measure} is {amount} lower"
    return say(template, measure=_name_of(measure), amount=_amount(measure, baseline, found))


def _amount(measure: str, baseline: float, found: Difference) -> str:
    """Returns the size of a difference in the form that suits its measure, with any noise."""
    size, noise = abs(found.gain), found.noise
    if measure == "accuracy":
        size, noise = 100 * size, 100 * noise
        alone, with_noise = "{size:.1f} points", "{size:.1f} ± {noise:.1f} points"
    elif measure == "score" or baseline <= 0 or found.gain > baseline:
        # A share means nothing where a loss can be negative.
        alone, with_noise = "{size:3 digits}", "{size:3 digits} ± {noise:2 digits}"
    else:
        size, noise = size / baseline, noise / baseline
        alone, with_noise = "{size:.1%}", "{size:.1%} ± {noise:.1%}"
    return say(with_noise if found.is_measured else alone, size=size, noise=noise)


def _name_of(measure: str) -> Fact:
    return TrainingLoss() if measure == "loss" else MEASURE_NAMES[measure]
