"""A race in words, and its table."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import singledispatch
from typing import Any, NamedTuple

from gradrace.base.wording import MOST_LISTED, columns, counted, listed, number, printable, wrapped
from gradrace.diagnosis.conditioning import POOR_CONDITION
from gradrace.diagnosis.outcome import Outcome
from gradrace.losses.catalog import described_loss
from gradrace.problems.curve import CurveProblem
from gradrace.problems.data import DataProblem
from gradrace.problems.formula import FormulaProblem
from gradrace.problems.function import Function
from gradrace.problems.linear import LinearProblem
from gradrace.problems.problem import Problem
from gradrace.problems.python_function import PythonFunction
from gradrace.racing.ranking import Standing
from gradrace.racing.records import Record
from gradrace.report import network_text
from gradrace.report.network_text import label_of, measures_of, named
from gradrace.solvers.yardsticks import SOLVERS

_LONGEST_FORMULA_SHOWN = 600
_MOST_POINTS_SHOWN = 4
_RAISED = str.maketrans("0123456789", "⁰¹²³⁴⁵⁶⁷⁸⁹")
_PLURALS = {"minimum": "minima", "maximum": "maxima", "saddle": "saddles"}
_WORDY_COLUMNS = ("optimizer", "rates that work", "verdict")

Section = tuple[str, list[list[str]]]


class About(NamedTuple):
    """What is said of a problem."""

    headline: str
    opening: list[str]
    # What is true of it, whichever optimizer runs on it.
    findings: Sequence[str] = ()
    # Where the winner ended.
    ending: Sequence[str] = ()
    # A sentence, and the source that it introduces.
    code: tuple[str, str] | None = None


@singledispatch
def about(problem: Problem, outcome: Outcome) -> About:
    """Each kind of problem registers its own words."""
    return About(type(problem).__name__, [])


@about.register
def _formula(problem: FormulaProblem, outcome: Outcome) -> About:
    names, whole = listed(problem.variables), problem.formula.text
    short = re.sub(r"\^(\d+)(?![\d.e])", lambda m: m[1].translate(_RAISED), whole[:200])
    short = re.sub(r"(?<=\d)\*(?=[^\W\de]|\()", "", short).replace("*", "·").replace(" - ", " − ")
    shown = whole[:_LONGEST_FORMULA_SHOWN] + " ..." * (len(whole) > _LONGEST_FORMULA_SHOWN)
    lines = [f"f({names}) = {shown}", f"Start: {listed(problem.variables, problem.start)}"]
    lines += _bounds(problem)
    if problem.noise:
        lines.append(f"Gradients carry noise of size {number(problem.noise)}; gd's is exact.")
    convex = {True: "f is convex. ", False: "f is not convex. ", None: ""}[outcome.facts["convex"]]
    findings = [convex + _critical_points(outcome.facts["critical_points"])]
    headline = f"f({names}) = {short}{' …' * (len(whole) > 200)}"
    return About(headline, lines, findings, _end_point(outcome))


@about.register
def _function(problem: PythonFunction, outcome: Outcome) -> About:
    name, gradient = map(problem.summary().get, ("name", "gradient"))
    start = f"Start: {listed(problem.variables, problem.start)}"
    lines = [f"The Python function {name}; gradient: {gradient}.", start, *_bounds(problem)]
    return About(str(name), lines, (), _end_point(outcome))


@about.register
def _data(problem: DataProblem, outcome: Outcome) -> About:
    summary, classes, held_out = problem.summary(), problem.labels, problem.held_out_rows
    task, rows = "Classification" if classes else "Regression", counted(problem.rows, "rows")
    kind = task + (f" ({len(classes)} classes)" if classes else "")
    features = counted(summary["features"], "sparse " * problem.sparse_rows + "features")
    lines = [
        f"{kind} of {problem.names.target}: {rows}, {features}, {objective(summary)}."
        + network(summary)
        + (f" {held_out:,} more rows are held out." if held_out else ""),
        "Rates act on scaled data (--no-scale turns that off); results are in your units."
        if problem.task.scale
        else "The data is not scaled.",
    ]
    return About(f"{task} of {problem.names.target}, {rows}", lines)


@about.register
def _linear(problem: LinearProblem, outcome: Outcome) -> About:
    ending, names = [], problem.parameter_names()
    if outcome.winner and 0 < len(names) <= MOST_LISTED:
        positive = f" for class {problem.labels[1]}" if problem.labels else ""
        values = problem.params_of(outcome.winner.position)
        ending = [f"Coefficients{positive}: {listed(names, values)}."]
    return _data(problem, outcome)._replace(
        findings=_optimum(problem, outcome.facts), ending=ending
    )


@about.register
def _curve(problem: CurveProblem, outcome: Outcome) -> About:
    summary, best = problem.summary(), outcome.facts["best_params"]
    lines = [
        f"{problem.equation.text}: {counted(problem.rows, 'rows')}, {objective(summary)}.",
        f"Columns: {listed(summary['columns'])}. Parameters, with their starts: "
        f"{listed(summary['parameters'], summary['start'])}.",
        "Rates act on scaled parameters (--no-scale turns that off); results are in your units."
        if problem.task.scale
        else "The parameters are not scaled.",
    ]
    optimum = outcome.facts["optimum"]
    known = "is no checked minimum" if optimum is None else f"has a loss of {number(optimum, 7)}"
    found = f"The best fit from many starts {known}: {listed(list(best), best.values())}."
    return About(problem.equation.text, lines, [found], _end_point(outcome))


def _bounds(problem: Function) -> list[str]:
    return [f"Bounds: {ranges(problem.variables, *problem.box)}"] if problem.box else []


def ranges(names: Sequence[str], lows: Iterable[float], highs: Iterable[float]) -> str:
    return listed(
        [
            f"{number(low)} ≤ " * (low > -math.inf)
            + name
            + f" ≤ {number(high)}" * (high < math.inf)
            for name, low, high in zip(names, map(float, lows), map(float, highs), strict=True)
            if low > -math.inf or high < math.inf
        ]
    )


def _end_point(outcome: Outcome) -> list[str]:
    if not (run := outcome.winner):
        return []
    place = listed(outcome.problem.parameter_names(), outcome.problem.params_of(run.position))
    return [] if place in outcome.diagnosis.verdict(run).reason else [f"It ends at {place}."]


def network(problem: Mapping[str, Any]) -> str:
    sizes = [str(size) for size in problem.get("hidden", ())]
    return f" A network with {' + '.join(sizes)} hidden ReLU units." if sizes else ""


def objective(problem: Mapping[str, Any]) -> str:
    keys = [key for key in (*described_loss(problem).settings, "l2", "l1") if problem.get(key)]
    return ", ".join([f"{problem['loss']} loss", *(f"{k} = {number(problem[k])}" for k in keys)])


def _optimum(problem: LinearProblem, facts: dict[str, Any]) -> list[str]:
    optimum, condition = facts["optimum"], facts["condition"]
    known = ""
    if optimum is not None:
        known = f"The optimum, solved for directly, is {number(optimum, 7)}. "
    blame = (
        f": steepest along {listed(facts['steep_columns'])}; "
        f"flattest along {listed(facts['flat_columns'])}"
    )
    stable = f"gd is stable below a rate of {number(facts['stable_lr'], 5)}."
    if not problem.loss.is_quadratic:
        stable = f"At the start {stable[:-1]}; the curvature then changes, and with it that limit."
    number_of = f"The condition number is {number(condition, 3)}"
    return [f"{known}{stable} {number_of}{blame if condition > POOR_CONDITION else ''}."]


def explained(outcome: Outcome) -> list[str]:
    """For a page: the winner's R² where the loss is the squared error."""
    problem, run = outcome.problem, outcome.winner
    if not (run and isinstance(problem, DataProblem | CurveProblem) and problem.baseline):
        return []
    if not problem.task.loss.is_quadratic or (
        isinstance(problem, DataProblem) and run.learnt is None
    ):
        return []
    loss = problem.unpenalised(run.learnt) if isinstance(problem, DataProblem) else run.loss
    return [f"Its R² on the training rows is {number(1 - loss / problem.baseline, 4)}."]


def _critical_points(points: list[dict[str, Any]]) -> str:
    if not points:
        return "No critical point was found in the region visited."
    if len(points) > _MOST_POINTS_SHOWN or len(points[0]["at"]) > _MOST_POINTS_SHOWN:
        counts = Counter(point["kind"] for point in points)
        shown = [f"{n} {_PLURALS.get(kind, kind) if n > 1 else kind}" for kind, n in counts.items()]
        return f"Critical points found in the region visited: {', '.join(shown)}."
    shown = [
        f"{point['kind']} f = {number(point['value'])} at ({', '.join(map(number, point['at']))})"
        for point in points
    ]
    return f"Critical points in the region visited: {'; '.join(shown)}."


def opening(outcome: Outcome, notes: Sequence[str]) -> list[str]:
    errors = [
        f"{label} failed with {type(error).__name__}: {error}"[:400]
        for label, error in outcome.errors.items()
    ]
    effort = network_text.effort(outcome) if outcome.network else [_effort(outcome)]
    return [*about(outcome.problem, outcome).opening, *effort, *notes, *errors]


def _effort(outcome: Outcome) -> str:
    records, budget, problem = outcome.records, outcome.ranking.budget, outcome.problem
    trials = {(record.setup, record.rate) for record in records}
    counts = set(Counter(setup.entrant for setup, _ in trials).values())
    setups = {setup for setup, _ in trials}
    tries = "pairs of settings and rate" if any(setup.values for setup in setups) else "rates"
    each = f" at {counted(counts.pop(), tries)}" if len(counts) == 1 else ""
    seeds = len({record.seed for record in records})
    fixed = (*problem.fixed_batches, *map(type, SOLVERS.values()))
    free = [setup for setup in setups if type(setup.optimizer) not in fixed]
    batches = {problem.batch_rows(setup.batch_size) for setup in free} - {None}
    failures = sum(map(outcome.diagnosis.has_diverged, records))
    diverged = f"; {failures:,} of {counted(len(records), 'runs')} diverged"
    return (
        f"{counted(len(outcome.standings), 'optimizers')}{each}, "
        f"{counted(budget.amount, budget.unit)} a run"
        + (f", batches of {batches.pop():,}" if len(batches) == 1 else "")
        + (f", {seeds} seeds" if seeds > 1 else "")
        + ("; rates are not tuned." if outcome.diagnosis.unbounded else f"{diverged}.")
    )


def ranking_rule(outcome: Outcome) -> list[str]:
    if not (winner := outcome.winner):
        return []
    if (measure := outcome.ranking.measure) == "loss":
        rule = "Ranked by loss." if winner.readings else _rule_for_equal_losses(outcome)
    elif outcome.ranking.is_lenient:
        rule = "Ranked by accuracy on the held-out rows and, within its noise, by the loss."
    elif measure == "score":
        rule = "Ranked by the score of your function, highest first."
    else:
        rows = "held-out" if outcome.problem.held_out_rows else "training"
        rule = f"Ranked by {measure.removeprefix('validation-')} on the {rows} rows."
    if len({record.seed for record in outcome.records}) > 1:
        rule += " Each line is the median seed; = marks a tie with the winner, within the noise."
    elif any(standing.tied for standing in outcome.standings):
        rule += " = marks a tie with the winner: the gap is within the noise of the rows."
    return [rule]


def _rule_for_equal_losses(outcome: Outcome) -> str:
    unit = outcome.ranking.budget.unit
    if len({outcome.diagnosis.verdict(run).name == "minimum" for run in outcome.shown}) > 1:
        return f"Ranked by loss, and equal losses by the verdict and then the {unit} they took."
    return f"Ranked by loss, and equal losses by the {unit} they took."


def conclusion(outcome: Outcome) -> list[str]:
    verdict = outcome.diagnosis.verdict
    if outcome.diagnosis.unbounded:
        lines = ["No winner: f falls without limit, so a lower loss is only a faster fall."]
        resting = [run for run in outcome.shown if verdict(run).name in ("minimum", "saddle")]
        for run in resting[:1]:
            lines.append(f"{run.setup.label} stopped on the way. {verdict(run).reason}")
        return lines
    if not (winner := outcome.winner):
        gentlest = min(outcome.records, key=lambda run: run.rate)
        return [f"Every run diverged, even {named(gentlest)}. {verdict(gentlest).reason}"]
    if outcome.network and not outcome.network.can_learn:
        return network_text.conclusion(outcome)
    if verdict(winner).name == "diverged":
        return [
            f"No run did well, not even {named(winner)}.",
            f"Verdict: diverged. {verdict(winner).reason}",
        ]
    headline = [f"Winner: {named(winner)}, loss {number(winner.loss, 7)}."]
    return [
        *(network_text.conclusion(outcome) if outcome.network else headline),
        f"Verdict: {verdict(winner).name}. {verdict(winner).reason}",
        *_other_minimum(outcome),
        *about(outcome.problem, outcome).ending,
    ]


def _other_minimum(outcome: Outcome) -> list[str]:
    for basin, (first, *_) in outcome.groups.items():
        if basin.home and outcome.winner not in basin.runs and first.best:
            return [
                "It left the minimum below the start, which says more about its rate than about "
                f"the optimizer. Of the runs that stayed, {named(first.best.typical)} did best."
            ]
    return []


def table(outcome: Outcome) -> tuple[list[str], list[Section]]:
    """The heading, and the rows under their titles."""
    if outcome.diagnosis.unbounded:
        rows = [_falling_row(outcome, run) for run in outcome.shown]
        return ["optimizer", "lr", "loss", "steps", "verdict"], [("", rows)]
    measures = measures_of(outcome)
    heading = ["#", "optimizer", "best lr", "rates that work"]
    heading += [measure.replace("validation-", "val. ") for measure in measures]
    parts = [
        (title, [_row(outcome, str(rank), one, measures) for rank, one in enumerate(standings, 1)])
        for title, standings in sections(outcome)
    ]
    if (baseline := outcome.baseline) and baseline.typical not in outcome.shown:
        row = _row(outcome, "", Standing(baseline.typical.entrant, baseline), measures)
        parts[-1][1].append([row[0], "baseline", _rate(baseline.typical), "-", *row[4:]])
    return [*heading, outcome.ranking.budget.unit, "verdict"], parts


def sections(outcome: Outcome) -> list[tuple[str, Sequence[Standing]]]:
    """A section for each minimum or, of more than three, for the first and the winner's."""
    if not (basins := list(groups := outcome.groups)):
        return [("", outcome.standings)]
    chosen = [basin for at, basin in enumerate(basins) if not at or outcome.winner in basin.runs]
    found: list[tuple[str, Sequence[Standing]]] = []
    for basin in basins if len(basins) <= 3 else chosen if chosen[1:] else basins[:2]:
        which = "the minimum below the start" if basin.home else "another minimum"
        place = listed(outcome.problem.parameter_names(), basin.minimum.at)
        title = f"In {which}, f = {number(basin.minimum.value)} at {place}:"
        found.append((title, groups[basin]))
    placed = {standing.entrant for _, standings in found for standing in standings}
    others = [standing for standing in outcome.standings if standing.entrant not in placed]
    return [*found, ("Elsewhere:", others)] if others else found


def _rate(run: Record) -> str:
    return number(run.rate, 3) if run.setup.has_rate else "-"


def _falling_row(outcome: Outcome, run: Record) -> list[str]:
    loss = "overflow" if math.isnan(run.loss) else number(run.loss)
    verdict = outcome.diagnosis.verdict(run)
    return [run.setup.label, _rate(run), loss, f"{run.taken:,}", verdict.name]


def _row(outcome: Outcome, rank: str, standing: Standing, measures: list[str]) -> list[str]:
    if not standing.best or standing.best.order.unsound:
        label = standing.entrant.label
        ending = "failed" if label in outcome.errors else "diverged"
        return ["-", label, "-", "none", *("-" for _ in measures), "-", ending]
    run, can_learn = standing.best.typical, not outcome.network or outcome.network.can_learn
    rates = " to ".join(dict.fromkeys(number(rate, 2) for rate in standing.working_rates or ()))
    return [
        "=" if standing.tied else rank,
        label_of(outcome, run),
        _rate(run),
        (rates or "none") if run.setup.has_rate and can_learn else "-",
        *(number(run.result.of(measure), 4 if run.readings else 6) for measure in measures),
        outcome.ranking.length(run, run.result.step).split()[0]
        if run.readings
        else f"{standing.work:,}",
        "dropped" if run.fate == "dropped" else outcome.diagnosis.verdict(run).name,
    ]


def describe(outcome: Outcome, notes: Sequence[str], advice: tuple[str, str] | None) -> str:
    """The race as text for a terminal. The advice is a sentence and its command."""
    code = about(outcome.problem, outcome).code
    parts = [
        _paragraphs(network_text.findings(outcome)),
        _paragraphs(opening(outcome, notes)),
        _table_lines(outcome),
        _paragraphs(about(outcome.problem, outcome).findings),
        _paragraphs([*ranking_rule(outcome), *conclusion(outcome)]),
        # A command stays on one line, so that it can be copied.
        [*wrapped(advice[0]), printable(f"  {advice[1]}")] if advice else [],
        [code[0], "", printable(code[1].rstrip())] if code else [],
    ]
    return "\n\n".join("\n".join(lines) for lines in parts if lines)


def _paragraphs(texts: Iterable[str]) -> list[str]:
    return [line for text in texts for line in wrapped(text)]


def _table_lines(outcome: Outcome) -> list[str]:
    """Sections share their column widths."""
    heading, parts = table(outcome)
    numeric = {at for at, title in enumerate(heading) if title not in _WORDY_COLUMNS}
    rows = [heading, *(row for _, section in parts for row in section)]
    aligned = iter(columns(rows, numeric, flexible=heading.index("optimizer")))
    lines = next(aligned)
    for title, section in parts:
        lines += ["", *wrapped(title)] if title else []
        lines += [line for _ in section for line in next(aligned)]
    return lines
