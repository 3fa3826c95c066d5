"""Describes a race in words, and lays out its table."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence

from gradrace.base.messages import say
from gradrace.base.wording import columns, listed, number, printable, wrapped
from gradrace.diagnosis.outcome import Outcome
from gradrace.diagnosis.verdict import Basin
from gradrace.facts.fact import Fact, paragraph
from gradrace.problems.curve import CurveProblem
from gradrace.problems.data import DataProblem
from gradrace.racing.records import Record
from gradrace.racing.standings import Standing
from gradrace.report import network_text
from gradrace.report.network_text import label_of, measures_of, named
from gradrace.report.problem_text import about
from gradrace.solvers.yardsticks import SOLVERS

# In characters. The message comes from the user's own code.
_LONGEST_ERROR = 400
# Where runs ended in more minima, the table has a section for only two of them.
_MOST_SECTIONS = 3

_VERDICTS = {
    "minimum": "minimum",
    "saddle": "saddle",
    "unbounded": "unbounded",
    "diverged": "diverged",
    "oscillating": "oscillating",
    "slow": "slow",
    "undecided": "undecided",
}
# These are chosen by the budget's unit.
_LENGTH = {"steps": "{amount:# steps} a run", "epochs": "{amount:# epochs} a run"}
_UNIT_HEADING = {"steps": "steps", "epochs": "epochs"}
_MEASURE_HEADING = {
    "loss": "loss",
    "validation-loss": "val. loss",
    "accuracy": "accuracy",
    "score": "score",
}
# By the budget's unit, and by whether the verdict breaks a tie first.
_RULE_FOR_EQUAL_LOSSES = {
    ("steps", False): "Ranked by loss, and equal losses by the steps they took.",
    ("epochs", False): "Ranked by loss, and equal losses by the epochs they took.",
    (
        "steps",
        True,
    ): "Ranked by loss, and equal losses by the verdict and then the steps they took.",
    ("epochs", True): (
        "Ranked by loss, and equal losses by the verdict and then the epochs they took."
    ),
}

# A title, which may be empty, and the rows under it.
Section = tuple[str, list[list[str]]]


def describe(outcome: Outcome, notes: Sequence[str], advice: tuple[str, str] | None) -> str:
    """Returns the race as text for a terminal. The advice is a sentence and its command."""
    problem = about(outcome.problem, outcome)
    parts = [
        _wrapped(network_text.findings(outcome)),
        _wrapped(opening(outcome, notes)),
        _table_lines(outcome),
        _wrapped(problem.findings),
        _wrapped([*ranking_rule(outcome), *conclusion(outcome)]),
    ]
    if advice:
        sentence, command = advice
        # A command stays on one line, so that it can be copied.
        parts.append([*wrapped(sentence), printable(f"  {command}")])
    if problem.code:
        sentence, source = problem.code
        parts.append([sentence, "", printable(source.rstrip())])
    return "\n\n".join("\n".join(lines) for lines in parts if lines)


def _wrapped(paragraphs: Iterable[str]) -> list[str]:
    return [line for text in paragraphs for line in wrapped(text)]


def opening(outcome: Outcome, notes: Sequence[str]) -> list[str]:
    """Returns the paragraphs above the table: the problem, the effort, notes and errors."""
    errors = [
        say("{label} failed with {kind}: {error}", label=label, kind=type(one).__name__, error=one)
        for label, one in outcome.errors.items()
    ]
    return [
        *about(outcome.problem, outcome).opening,
        *(network_text.effort(outcome) if outcome.network else [_effort(outcome)]),
        *notes,
        *(error[:_LONGEST_ERROR] for error in errors),
    ]


def _effort(outcome: Outcome) -> str:
    """Returns the sentence that says how many runs there were, and how long each was."""
    records, budget = outcome.records, outcome.ranking.budget
    details = [_entrants(outcome), say(_LENGTH[budget.unit], amount=budget.amount)]
    if batch_rows := _common_batch(outcome):
        details.append(say("batches of {rows:,}", rows=batch_rows))
    if (seeds := _seeds(outcome)) > 1:
        details.append(say("{seeds} seeds", seeds=seeds))
    diverged = sum(map(outcome.diagnosis.has_diverged, records))
    if outcome.diagnosis.unbounded:
        return say("{details:list}; rates are not tuned.", details=details)
    return say(
        "{details:list}; {diverged:,} of {runs:# runs} diverged.",
        details=details,
        diverged=diverged,
        runs=len(records),
    )


def _entrants(outcome: Outcome) -> str:
    """Returns how many optimizers ran, and at how many rates if that is the same for all."""
    tried = {(run.setup, run.rate) for run in outcome.records}
    counts = set(Counter(setup.entrant for setup, _ in tried).values())
    if len(counts) != 1:
        template = "{optimizers:# optimizers}"
    elif any(setup.values for setup, _ in tried):
        template = "{optimizers:# optimizers} at {count:# pairs of settings and rate}"
    else:
        template = "{optimizers:# optimizers} at {count:# rates}"
    return say(template, optimizers=len(outcome.standings), count=max(counts, default=0))


def _common_batch(outcome: Outcome) -> int | None:
    """Returns the rows in a batch, if all optimizers that are free to choose have the same."""
    problem = outcome.problem
    fixed = (*problem.fixed_batches, *map(type, SOLVERS.values()))
    free = {run.setup for run in outcome.records if type(run.setup.optimizer) not in fixed}
    sizes = {problem.batch_rows(setup.batch_size) for setup in free} - {None}
    return sizes.pop() if len(sizes) == 1 else None


def _seeds(outcome: Outcome) -> int:
    return len({run.seed for run in outcome.records})


def ranking_rule(outcome: Outcome) -> list[str]:
    """Returns a paragraph on how the table is ordered, if there is a winner."""
    if not outcome.winner:
        return []
    sentences = [_ranked_by(outcome, outcome.winner)]
    if _seeds(outcome) > 1:
        sentences.append(
            say("Each line is the median seed; = marks a tie with the winner, within the noise.")
        )
    elif any(standing.tied for standing in outcome.standings):
        sentences.append(
            say("= marks a tie with the winner: the gap is within the noise of the rows.")
        )
    return [paragraph(sentences)]


def _ranked_by(outcome: Outcome, winner: Record) -> str:
    ranking = outcome.ranking
    if ranking.measure == "loss":
        if winner.readings:
            return say("Ranked by loss.")
        arrivals = {outcome.diagnosis.verdict(run).name == "minimum" for run in outcome.shown}
        return say(_RULE_FOR_EQUAL_LOSSES[ranking.budget.unit, len(arrivals) > 1])
    if ranking.is_lenient:
        return say("Ranked by accuracy on the held-out rows and, within its noise, by the loss.")
    if ranking.measure == "score":
        return say("Ranked by the score of your function, highest first.")
    if ranking.measure == "validation-loss":
        return say("Ranked by loss on the held-out rows.")
    if outcome.problem.held_out_rows:
        return say("Ranked by accuracy on the held-out rows.")
    return say("Ranked by accuracy on the training rows.")


def conclusion(outcome: Outcome) -> list[str]:
    """Returns the paragraphs that name the winner and give its verdict, or say why none won."""
    winner = outcome.winner
    if outcome.diagnosis.unbounded:
        return _on_unbounded(outcome)
    if outcome.is_below_floor:
        return network_text.conclusion(outcome)
    if not winner:
        gentlest = min(outcome.records, key=lambda run: run.rate)
        first = say("Every run diverged, even {run}.", run=named(gentlest))
        return [paragraph([first, outcome.diagnosis.verdict(gentlest).reason])]
    if not outcome.can_learn:
        return network_text.conclusion(outcome)
    verdict = outcome.diagnosis.verdict(winner)
    judged = verdict_line(verdict.name, verdict.reason)
    if verdict.name == "diverged":
        return [say("No run did well, not even {run}.", run=named(winner)), judged]
    if outcome.network:
        lines = network_text.conclusion(outcome)
    else:
        lines = [say("Winner: {run}, loss {loss:7 digits}.", run=named(winner), loss=winner.loss)]
    return [*lines, judged, *_other_minimum(outcome), *about(outcome.problem, outcome).ending]


def verdict_word(name: str) -> str:
    """Returns a verdict's name in the present language."""
    return say(_VERDICTS.get(name, name))


def verdict_line(name: str, reason: str) -> str:
    """Returns a verdict as races and fits print it."""
    return say("Verdict: {name}. {reason}", name=verdict_word(name), reason=reason)


def _on_unbounded(outcome: Outcome) -> list[str]:
    lines = [say("No winner: f falls without limit, so a lower loss is only a faster fall.")]
    for run in outcome.shown:
        verdict = outcome.diagnosis.verdict(run)
        if verdict.name in ("minimum", "saddle"):
            stopped = say("{label} stopped on the way.", label=run.setup.label)
            return [*lines, paragraph([stopped, verdict.reason])]
    return lines


def _other_minimum(outcome: Outcome) -> list[str]:
    """Returns a warning if the winner won by jumping out of the start's own basin."""
    for basin, (first, *_) in outcome.groups.items():
        if basin.home and outcome.winner not in basin.runs and first.best:
            warning = say(
                "It left the minimum below the start, which says more about its rate than about "
                "the optimizer. Of the runs that stayed, {run} did best.",
                run=named(first.best.typical),
            )
            return [warning]
    return []


def explained(outcome: Outcome) -> list[str]:
    """Returns the winner's R² for a page, where the loss is the squared error."""
    problem, run = outcome.problem, outcome.winner
    if not (run and isinstance(problem, DataProblem | CurveProblem)):
        return []
    if not (problem.baseline and problem.task.loss.is_quadratic):
        return []
    loss = run.loss
    if isinstance(problem, DataProblem):
        if run.learnt is None:
            return []
        loss = problem.unpenalised(run.learnt)
    return [say("Its R² on the training rows is {r2:4 digits}.", r2=1 - loss / problem.baseline)]


def table(outcome: Outcome) -> tuple[list[str], list[Section]]:
    """Returns the table's heading, and its rows in sections."""
    if outcome.diagnosis.unbounded:
        heading = [say("optimizer"), say("lr"), say("loss"), say("steps"), say("verdict")]
        return heading, [("", [_falling_row(outcome, run) for run in outcome.shown])]
    measures = measures_of(outcome)
    heading = [
        *("#", say("optimizer"), say("best lr"), say("rates that work")),
        *(say(_MEASURE_HEADING[measure]) for measure in measures),
        *(say(_UNIT_HEADING[outcome.ranking.budget.unit]), say("verdict")),
    ]
    parts = [
        (title, [_row(outcome, str(rank), one, measures) for rank, one in enumerate(standings, 1)])
        for title, standings in sections(outcome)
    ]
    baseline = outcome.baseline
    if baseline and baseline.typical not in outcome.shown:
        standing = Standing(baseline.typical.entrant, baseline)
        rank, _, _, _, *results = _row(outcome, "", standing, measures)
        _, last_rows = parts[-1]
        last_rows.append([rank, say("baseline"), _rate(baseline.typical), "-", *results])
    return heading, parts


def sections(outcome: Outcome) -> list[tuple[str, Sequence[Standing]]]:
    """Returns the standings under titles, with a section for each minimum that runs ended in."""
    if not outcome.groups:
        return [("", outcome.standings)]
    found: list[tuple[str, Sequence[Standing]]] = [
        (_basin_title(outcome, basin), outcome.groups[basin]) for basin in _basins_shown(outcome)
    ]
    placed = {standing.entrant for _, standings in found for standing in standings}
    others = [standing for standing in outcome.standings if standing.entrant not in placed]
    return [*found, (say("Elsewhere:"), others)] if others else found


def _basins_shown(outcome: Outcome) -> list[Basin]:
    """Returns all basins if they are few, and else the first and the winner's or the second."""
    first, *others = outcome.groups
    if len(outcome.groups) <= _MOST_SECTIONS:
        return [first, *others]
    with_winner = [basin for basin in others if outcome.winner in basin.runs]
    return [first, *(with_winner or others[:1])]


def _basin_title(outcome: Outcome, basin: Basin) -> str:
    value, point = basin.minimum.value, listed(outcome.problem.parameter_names(), basin.minimum.at)
    if basin.home:
        return say(
            "In the minimum below the start, f = {value:number} at {point}:",
            value=value,
            point=point,
        )
    return say("In another minimum, f = {value:number} at {point}:", value=value, point=point)


def _rate(run: Record) -> str:
    return number(run.rate, 3) if run.setup.has_rate else "-"


def _falling_row(outcome: Outcome, run: Record) -> list[str]:
    """Returns a row of the table for a function that has no minimum."""
    loss = say("overflow") if math.isnan(run.loss) else number(run.loss)
    verdict = outcome.diagnosis.verdict(run)
    return [run.setup.label, _rate(run), loss, f"{run.taken:,}", verdict_word(verdict.name)]


def _row(outcome: Outcome, rank: str, standing: Standing, measures: list[str]) -> list[str]:
    """Returns an entrant's row of the table."""
    if not standing.best or standing.best.order.unsound:
        label = standing.entrant.label
        ending = say("failed") if label in outcome.errors else say("diverged")
        return ["-", label, "-", say("none"), *("-" for _ in measures), "-", ending]
    run = standing.best.typical
    if run.readings:
        digits, length = 4, _amount(outcome.ranking.length(run, run.result.step))
    else:
        digits, length = 6, f"{standing.work:,}"
    return [
        "=" if standing.tied else rank,
        label_of(outcome, run),
        _rate(run),
        _working_rates(standing) if run.setup.has_rate and outcome.can_learn else "-",
        *(number(run.result.of(measure), digits) for measure in measures),
        length,
        say("dropped")
        if run.fate == "dropped"
        else verdict_word(outcome.diagnosis.verdict(run).name),
    ]


def _amount(length: Fact) -> str:
    """Returns the number of a run's steps or epochs, without its unit."""
    (amount,) = vars(length).values()
    return number(amount, 3) if amount % 1 else f"{amount:,}"


def _working_rates(standing: Standing) -> str:
    if not standing.working_rates:
        return say("none")
    low, high = (number(rate, 2) for rate in standing.working_rates)
    return low if low == high else say("{low} to {high}", low=low, high=high)


def _table_lines(outcome: Outcome) -> list[str]:
    """Returns the table as lines of text. Its sections share their column widths."""
    heading, parts = table(outcome)
    wordy = say("optimizer"), say("rates that work"), say("verdict")
    numeric = {at for at, title in enumerate(heading) if title not in wordy}
    rows = [heading, *(row for _, section in parts for row in section)]
    aligned = iter(columns(rows, numeric, flexible=heading.index(say("optimizer"))))
    lines = next(aligned)
    for title, section in parts:
        if title:
            lines += ["", *wrapped(title)]
        for _ in section:
            lines += next(aligned)
    return lines
