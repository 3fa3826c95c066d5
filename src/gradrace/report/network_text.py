"""What is said of a network's race: its cost, its recipe, and its gain over the baseline."""

import math
from collections import Counter
from collections.abc import Mapping

from gradrace.base.wording import counted, joined, number
from gradrace.diagnosis.outcome import Outcome
from gradrace.racing.entrants import Setup
from gradrace.racing.floor import fell_below_floor
from gradrace.racing.ranking import Difference
from gradrace.racing.records import Record

_HELD_LOSS = "validation-loss"
_FATES = {
    "dropped": "fell behind and stopped early",
    "diverged": "diverged",
    "failed": "failed",
}


def named(run: Record) -> str:
    return run.setup.label + f" at lr {number(run.rate)}" * run.setup.has_rate


def label_of(outcome: Outcome, run: Record) -> str:
    if not (outcome.baseline and run in outcome.baseline.runs):
        return run.setup.label
    return f"{run.entrant.label.removesuffix(' (baseline)')} (baseline)"


def measures_of(outcome: Outcome) -> list[str]:
    """Those that the table shows. The last one ranks."""
    ranking = outcome.ranking
    beside = "validation-loss" if ranking.is_lenient else "loss"
    return list(dict.fromkeys([beside, ranking.measure]))


def findings(outcome: Outcome) -> list[str]:
    return [f"Finding, {each}" for each in outcome.network.findings] if outcome.network else []


def effort(outcome: Outcome) -> list[str]:
    race = outcome.network
    assert race
    runs, budget = dict.fromkeys([*race.records, *race.baseline]), outcome.ranking.budget
    batches = {outcome.problem.batch_rows(run.setup.batch_size) for run in runs}
    seeds, fates = len({run.seed for run in runs}), Counter(str(run.fate) for run in runs)
    endings = [f"{fates[fate]:,} {words}" for fate, words in _FATES.items() if fates[fate]]
    allowed = race.allowance.trainings
    halted = {
        "time": [
            "The time ran out, so this is what had been learnt by then."
            + " It was too short for one run: give more time, or a shorter run."
            * all(run.fate for run in runs)
        ],
        "Ctrl-C": ["The race was interrupted, so this is what had been learnt by then."],
    }
    return [
        f"{counted(len(outcome.standings), 'optimizers')} in {counted(len(runs), 'runs')} of "
        f"{counted(budget.amount, budget.unit)}"
        + (f", batches of {batches.pop():,}" if len(batches) == 1 else "")
        + (f", {seeds} seeds" if seeds > 1 else "")
        + (f"; {joined(endings)}" if endings else "")
        + f". That cost {number(race.cost, 2 + (race.cost >= 100))}"
        + (f" of {number(allowed)}" if allowed < math.inf else "")
        + " full trainings.",
        *halted.get(race.halted or "", []),
    ]


def recipe(setup: Setup) -> str:
    """All but the optimizer and the rate."""
    schedule, rule = setup.schedule, setup.rule
    parts = ["a constant rate" if schedule.name == "constant" else f"a {schedule.name} schedule"]
    if warmup := schedule.warmup:
        length = (
            f"{number(100 * warmup, 3)}% of the steps"
            if warmup < 1
            else counted(int(warmup), "steps")
        )
        parts[0] += f" after a warm-up over {length}"
    if rule and rule.weight_decay:
        spared = " except on biases and norms" * (not rule.decay_biases)
        parts.append(f"weight decay of {number(rule.weight_decay)}{spared}")
    if clip := getattr(setup.optimizer, "clip", 0):
        parts.append(f"clipping at {number(clip)}")
    return joined(parts)


def conclusion(outcome: Outcome) -> list[str]:
    """Its figures are those of the winner's line in the table."""
    run = outcome.winner
    assert run
    scores = [f"{_words(one)} {number(run.result.of(one), 4)}" for one in measures_of(outcome)]
    after = outcome.ranking.length(run, run.result.step)
    tied = [standing.entrant.label for standing in outcome.standings if standing.tied]
    if outcome.network and not outcome.network.can_learn:
        return [
            "No winner, for the reason in the findings. The least bad run was "
            f"{named(run)}, with {joined(scores[::-1])}."
        ]
    baseline = outcome.baseline.runs if outcome.baseline else []
    if any(map(fell_below_floor, [*outcome.records, *baseline])):
        return [
            "No winner: the loss can fall below its floor, so a lower one is no better. The least "
            f"bad run was {named(run)}, with {joined(scores[::-1])}."
        ]
    lead = f"Winner, in a tie with {joined(tied)}" if tied else "Winner"
    return [
        f"{lead}: {named(run)}, with {joined(scores[::-1])} after {after}.",
        f"It has {recipe(run.setup)}.",
        *_against_baseline(outcome),
    ]


def _against_baseline(outcome: Outcome) -> list[str]:
    if not ((baseline := outcome.baseline) and (run := outcome.winner)):
        return []
    other = baseline.typical
    name = f"{other.entrant.label.removesuffix(' (baseline)')} at lr {number(other.rate)}"
    if run in baseline.runs:
        is_alone = len(outcome.records) == len(baseline.runs)
        return [f"It is the baseline: nothing {'else was tried' if is_alone else 'did better'}."]
    if not outcome.gain:
        return [f"The baseline, {name}, {'failed' if other.error else 'diverged'}."]
    best, gains = outcome.standings[0].best, dict(outcome.gain)
    assert best
    if outcome.problem.held_out_rows and _HELD_LOSS not in gains:
        # It decides nothing, but a win must not hide that it rose.
        held = outcome.ranking.difference(best, baseline, _HELD_LOSS)
        gains |= {_HELD_LOSS: held} if held.gain < -held.noise else {}
    figures = [_change(one, other.result.of(one), each) for one, each in gains.items()]
    return [_comparison(outcome.gain, gains, name, joined(figures))]


def _comparison(
    deciding: Mapping[str, Difference], shown: Mapping[str, Difference], name: str, figures: str
) -> str:
    first = next(iter(deciding))
    if not deciding[first].is_measured:
        return (
            f"Beside the baseline, {name}, {figures}. The noise of the {_words(first)} could not "
            "be measured, so that difference may be luck."
        )
    if not (real := next((one for one in deciding if deciding[one].is_real), None)):
        if len(shown) > len(deciding):
            return f"It is no better than the baseline, {name}: {figures}."
        return f"There is no real difference from the baseline, {name}: {figures}."
    if deciding[real].gain < 0:
        return f"It loses to the baseline, {name}: {figures}."
    if any(each.gain < 0 for each in shown.values()):
        return f"Only in {_words(real)} is it better than the baseline, {name}: {figures}."
    return f"It beats the baseline, {name}: {figures}."


def _change(measure: str, theirs: float, difference: Difference) -> str:
    gain, noise = difference
    way = "higher" if (gain >= 0) == (measure in ("accuracy", "score")) else "lower"
    if measure == "accuracy":
        size, error, unit = f"{100 * abs(gain):.1f}", f"{100 * noise:.1f}", " points"
    elif measure == "score" or theirs <= 0 or gain > theirs:
        # A share means nothing where a loss can be negative.
        size, error, unit = number(abs(gain), 3), number(noise, 2), ""
    else:
        size, error, unit = f"{abs(gain) / theirs:.1%}", f"{noise / theirs:.1%}", ""
    amount = f"{size} ± {error}" if difference.is_measured else size
    return f"its {_words(measure)} is {amount}{unit} {way}"


def _words(measure: str) -> str:
    return "training loss" if measure == "loss" else measure.replace("-", " ")
