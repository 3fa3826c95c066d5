"""Describes the problem of a race in words: what it is, and what was found out about it."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import singledispatch
from typing import Any, NamedTuple

from gradrace.base.messages import Plural, say
from gradrace.base.wording import MOST_LISTED, listed, number
from gradrace.diagnosis.conditioning import POOR_CONDITION
from gradrace.diagnosis.outcome import Outcome
from gradrace.facts.fact import Fact, paragraph
from gradrace.facts.verdicts import Located
from gradrace.losses.catalog import described_loss
from gradrace.problems.curve import CurveProblem
from gradrace.problems.data import DataProblem
from gradrace.problems.formula import FormulaProblem
from gradrace.problems.function import Function
from gradrace.problems.linear import LinearProblem
from gradrace.problems.problem import Problem
from gradrace.problems.python_function import PythonFunction

# In characters: a formula in the text, and in a headline.
_LONGEST_FORMULA, _LONGEST_HEADLINE = 600, 200
# More critical points than this, or points in more variables, are only counted.
_MOST_POINTS_SHOWN = 4
_RAISED = str.maketrans("0123456789", "⁰¹²³⁴⁵⁶⁷⁸⁹")
_CRITICAL_POINT = {
    "minimum": "minimum f = {value:number} at ({point:list})",
    "maximum": "maximum f = {value:number} at ({point:list})",
    "saddle": "saddle f = {value:number} at ({point:list})",
    "degenerate": "degenerate f = {value:number} at ({point:list})",
}
_CRITICAL_POINTS = {
    "minimum": Plural("count", "1 minimum", "{count} minima"),
    "maximum": Plural("count", "1 maximum", "{count} maxima"),
    "saddle": Plural("count", "1 saddle", "{count} saddles"),
    "degenerate": Plural("count", "1 degenerate", "{count} degenerate"),
}
_PYTHON_FUNCTION = {
    "given": "The Python function {name}; gradient: given.",
    "finite differences": "The Python function {name}; gradient: finite differences.",
}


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
    """Returns what is said of a problem. Each kind of problem registers its own words."""
    return About(type(problem).__name__, [])


@about.register
def _about_formula(problem: FormulaProblem, outcome: Outcome) -> About:
    text, signature = problem.formula.text, f"f({listed(problem.variables)})"
    shown = text if len(text) <= _LONGEST_FORMULA else f"{text[:_LONGEST_FORMULA]} ..."
    opening = [f"{signature} = {shown}", *_start_and_bounds(problem)]
    if problem.noise:
        opening.append(
            say("Gradients carry noise of size {noise:number}; gd's is exact.", noise=problem.noise)
        )
    findings = [_critical_points(outcome.facts["critical_points"])]
    if (is_convex := outcome.facts["convex"]) is not None:
        findings.insert(0, say("f is convex.") if is_convex else say("f is not convex."))
    headline = f"{signature} = {_typeset(text)}"
    return About(headline, opening, [paragraph(findings)], _end_point(outcome))


@about.register
def _about_function(problem: PythonFunction, outcome: Outcome) -> About:
    summary = problem.summary()
    first = say(_PYTHON_FUNCTION[summary["gradient"]], name=summary["name"])
    return About(summary["name"], [first, *_start_and_bounds(problem)], (), _end_point(outcome))


@about.register
def _about_data(problem: DataProblem, outcome: Outcome) -> About:
    summary, target = problem.summary(), problem.names.target
    features = "{count:# sparse features}" if problem.sparse_rows else "{count:# features}"
    details = [
        say("{count:# rows}", count=problem.rows),
        say(features, count=summary["features"]),
        *objective(summary),
    ]
    first = [task(target, problem.labels, details), *network(summary)]
    if problem.held_out_rows:
        first.append(say("{count:,} more rows are held out.", count=problem.held_out_rows))
    if problem.task.scale:
        scaling = "Rates act on scaled data (--no-scale turns that off); results are in your units."
    else:
        scaling = "The data is not scaled."
    if problem.labels:
        headline = say(
            "Classification of {target}, {rows:# rows}", target=target, rows=problem.rows
        )
    else:
        headline = say("Regression of {target}, {rows:# rows}", target=target, rows=problem.rows)
    return About(headline, [paragraph(first), say(scaling)])


@about.register
def _about_linear(problem: LinearProblem, outcome: Outcome) -> About:
    findings, ending = [_curvature(problem, outcome.facts)], _coefficients(problem, outcome)
    return _about_data(problem, outcome)._replace(findings=findings, ending=ending)


@about.register
def _about_curve(problem: CurveProblem, outcome: Outcome) -> About:
    summary, formula = problem.summary(), problem.equation.text
    details = [say("{count:# rows}", count=problem.rows), *objective(summary)]
    opening = [
        say("{formula}: {details:list}.", formula=formula, details=details),
        say(
            "Columns: {columns:list}. Parameters, with their starts: {starts:list}.",
            columns=summary["columns"],
            starts=dict(zip(summary["parameters"], summary["start"], strict=True)),
        ),
        say(
            "Rates act on scaled parameters (--no-scale turns that off); results are in your units."
        )
        if problem.task.scale
        else say("The parameters are not scaled."),
    ]
    loss, best = outcome.facts["optimum"], outcome.facts["best_params"]
    if loss is None:
        found = say("The best fit from many starts is no checked minimum: {best:list}.", best=best)
    else:
        found = say(
            "The best fit from many starts has a loss of {loss:7 digits}: {best:list}.",
            loss=loss,
            best=best,
        )
    return About(formula, opening, [found], _end_point(outcome))


def task(target: str, classes: Sequence[Any] | None, details: Sequence[str]) -> str:
    """Returns the sentence that says what a model predicts, with a list of details."""
    if not classes:
        return say("Regression of {target}: {details:list}.", target=target, details=details)
    return say(
        "Classification ({count} classes) of {target}: {details:list}.",
        count=len(classes),
        target=target,
        details=details,
    )


def network(summary: Mapping[str, Any]) -> list[str]:
    """Returns a sentence on the hidden layers of a problem or a model, if it has any."""
    sizes = " + ".join(map(str, summary.get("hidden", ())))
    return [say("A network with {sizes} hidden ReLU units.", sizes=sizes)] if sizes else []


def objective(summary: Mapping[str, Any]) -> list[str]:
    """Returns the loss, its settings and the penalties, as items for a list of details."""
    keys = [key for key in (*described_loss(summary).settings, "l2", "l1") if summary.get(key)]
    settings = [f"{key} = {number(summary[key])}" for key in keys]
    return [say("{name} loss", name=summary["loss"]), *settings]


def _typeset(formula: str) -> str:
    """Returns the beginning of a formula with raised powers and without needless stars."""
    text = formula[:_LONGEST_HEADLINE]
    text = re.sub(r"\^(\d+)(?![\d.e])", lambda power: power[1].translate(_RAISED), text)
    text = re.sub(r"(?<=\d)\*(?=[^\W\de]|\()", "", text).replace("*", "·").replace(" - ", " − ")
    return text if len(formula) <= _LONGEST_HEADLINE else f"{text} …"


def _start_and_bounds(problem: Function) -> list[str]:
    start = dict(zip(problem.variables, problem.start, strict=True))
    lines = [say("Start: {start:list}", start=start)]
    if problem.box:
        ranges = [
            _range(name, low, high)
            for name, low, high in zip(problem.variables, *problem.box, strict=True)
            if low > -math.inf or high < math.inf
        ]
        lines.append(say("Bounds: {ranges:list}", ranges=ranges))
    return lines


def _range(name: str, low: float, high: float) -> str:
    """Returns an inequality such as 0 ≤ x ≤ 1, without its infinite ends."""
    below = [number(low)] if low > -math.inf else []
    above = [number(high)] if high < math.inf else []
    return " ≤ ".join([*below, name, *above])


def _critical_points(points: list[dict[str, Any]]) -> str:
    if not points:
        return say("No critical point was found in the region visited.")
    if len(points) > _MOST_POINTS_SHOWN or len(points[0]["at"]) > _MOST_POINTS_SHOWN:
        by_kind = Counter(point["kind"] for point in points)
        counts = [say(_CRITICAL_POINTS[kind], count=count) for kind, count in by_kind.items()]
        return say("Critical points found in the region visited: {counts:list}.", counts=counts)
    shown = (
        say(_CRITICAL_POINT[one["kind"]], value=one["value"], point=list(map(number, one["at"])))
        for one in points
    )
    return say("Critical points in the region visited: {points:semicolons}.", points=shown)


def _end_point(outcome: Outcome) -> list[str]:
    """Returns where the winner ended, unless its verdict already says that."""
    run = outcome.winner
    if not run:
        return []
    point = listed(outcome.problem.parameter_names(), outcome.problem.params_of(run.position))
    if point in _points_named(outcome.diagnosis.verdict(run).facts):
        return []
    return [say("It ends at {point}.", point=point)]


def _points_named(facts: Iterable[object]) -> Iterator[str]:
    """Yields each point that these facts, or the facts within them, give the coordinates of."""
    for fact in facts:
        if isinstance(fact, Located):
            yield listed(list(fact.point), fact.point.values())
        elif isinstance(fact, Fact):
            yield from _points_named(vars(fact).values())


def _coefficients(problem: LinearProblem, outcome: Outcome) -> list[str]:
    """Returns the winner's coefficients, if they are few enough to list."""
    names = problem.parameter_names()
    if not (outcome.winner and 0 < len(names) <= MOST_LISTED):
        return []
    values = listed([*names[:-1], say("intercept")], problem.params_of(outcome.winner.position))
    if problem.labels:
        return [
            say("Coefficients for class {name}: {values}.", name=problem.labels[1], values=values)
        ]
    return [say("Coefficients: {values}.", values=values)]


def _curvature(problem: LinearProblem, facts: Mapping[str, Any]) -> str:
    """Returns a paragraph on a linear model's optimum, its stable rates and its conditioning."""
    sentences = []
    if facts["optimum"] is not None:
        sentences.append("The optimum, solved for directly, is {optimum:7 digits}.")
    if problem.loss.is_quadratic:
        sentences.append("gd is stable below a rate of {stable_lr:5 digits}.")
    else:
        sentences.append(
            "At the start gd is stable below a rate of {stable_lr:5 digits}; the curvature then "
            "changes, and with it that limit."
        )
    if facts["condition"] > POOR_CONDITION:
        sentences.append(
            "The condition number is {condition:3 digits}: steepest along {steep_columns:list}; "
            "flattest along {flat_columns:list}."
        )
    else:
        sentences.append("The condition number is {condition:3 digits}.")
    return paragraph(say(sentence, **facts) for sentence in sentences)
