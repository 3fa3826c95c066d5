"""Charts of a fit's predictions against the truth, of its thresholds, and of its penalty."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from gradrace.base.arrays import Array
from gradrace.base.messages import say
from gradrace.explaining.thresholds import Odds
from gradrace.models.scoring import Outcomes
from gradrace.report.chart import BLUE, GREY, Axis, Chart, Line, Points, Style
from gradrace.report.window import window

_MOST_POINTS, _MOST_POINTS_OF_A_FIT = 3000, 1000
_MOST_CLASSES = 25
_CURVE_POINTS = 200
_PERCENTS = {share: f"{share:.0%}" for share in (0, 0.25, 0.5, 0.75, 1)}
# By whether the rows were held out, and by whether a chart shows only some of them.
_ROWS = {
    (False, False): "On {rows:# training rows}",
    (False, True): "On {count:,} of the {rows:# training rows}",
    (True, False): "On {rows:# held-out rows}",
    (True, True): "On {count:,} of the {rows:# held-out rows}",
}


def predicted_against_actual(truth: Array, predicted: Array, target: str, title: str) -> Chart:
    """Returns a scatter chart of a sample of the predictions, with the line of perfect ones."""
    picked = np.random.default_rng(0).permutation(len(truth))[:_MOST_POINTS]
    x, y = truth[picked].astype(np.float64), predicted[picked]
    span = np.concatenate([x, np.quantile(y[np.isfinite(y)], [0.002, 0.998])])
    (limits,) = window(span[None], [], square=False, stretch=0)
    return Chart(
        title,
        Axis(say("actual {target}", target=target), limits),
        Axis(say("predicted"), limits),
        [Line(np.array(limits), np.array(limits), Style(GREY, "dash"))],
        [Points(x, y, Style(f"{BLUE}90"), size=6 if len(x) < 300 else 3)],
    )


def rows_caption(count: int, score: Mapping[str, Any]) -> str:
    """Returns the words for so many of the rows that a fit was scored on."""
    template = _ROWS[score["on"] == "held-out", count < score["rows"]]
    return say(template, count=count, rows=score["rows"])


def outcome_chart(outcomes: Outcomes, summary: Mapping[str, Any]) -> Chart:
    """Returns the chart that compares a model's predictions with the truth."""
    if summary["classes"]:
        return _confusion(outcomes, summary)
    picked = np.random.default_rng(0).permutation(len(outcomes.truth))[:_MOST_POINTS_OF_A_FIT]
    truth, predicted = outcomes.truth[picked], outcomes.predicted[picked]
    title = say("Predicted against actual")
    chart = predicted_against_actual(truth, predicted, summary["target"], title)
    return replace(
        chart,
        lines=[replace(chart.lines[0], label=say("no error"))],
        points=[replace(chart.points[0], label=say("a row"))],
        caption=rows_caption(len(picked), summary["score"]),
    )


def _confusion(outcomes: Outcomes, summary: Mapping[str, Any]) -> Chart:
    """Returns the confusion matrix of the commonest classes."""
    classes, truth, guesses = summary["classes"], outcomes.truth, outcomes.predicted.argmax(axis=1)
    counts = np.zeros((len(classes), len(classes)))
    np.add.at(counts, (truth, guesses), outcomes.counts)
    shown = np.sort(np.argsort(-counts.sum(axis=1), kind="stable")[:_MOST_CLASSES])
    title = say("Confusion matrix")
    if len(shown) < len(classes):
        title = say("Confusion matrix of the {count} commonest classes", count=len(shown))
    ticks, end = {float(at): str(classes[code]) for at, code in enumerate(shown)}, len(shown) - 0.5
    rows = int((np.isin(truth, shown) & np.isin(guesses, shown)).sum())
    return Chart(
        title,
        Axis(say("predicted"), (-0.5, end), ticks=ticks),
        Axis(say("actual"), (end, -0.5), ticks=ticks),
        counts=counts[np.ix_(shown, shown)].round().astype(int),
        caption=rows_caption(rows, summary["score"]),
    )


def threshold_charts(odds: Odds, summary: Mapping[str, Any]) -> list[Chart]:
    """Returns the ROC curve, precision against recall, and the calibration of two classes."""
    rates, usual, ends = odds.curve(_CURVE_POINTS), odds.at(np.array([0.5])), np.array([0.0, 1.0])
    caption = rows_caption(len(odds.truth), summary["score"])

    def chart(title: str, axes: tuple[str, str], own: Line, other: Line) -> Chart:
        x, y = (Axis(name, (-0.03, 1.03), ticks=_PERCENTS) for name in axes)
        return Chart(title, x, y, [own, other], caption=caption)

    def model(x: Array, y: Array) -> Line:
        return Line(x, y, Style(BLUE), say("this model"), width=2)

    def dashed(y: Array, label: str) -> Line:
        return Line(ends, y, Style(GREY, "dash"), label)

    roc = chart(
        say("ROC curve"),
        (say("false alarms"), say("recall")),
        model(rates.false_positive_rate, rates.recall),
        dashed(ends, say("guessing")),
    )
    precision = chart(
        say("Precision and recall"),
        (say("recall"), say("precision")),
        model(rates.recall, rates.precision),
        dashed(np.full(2, odds.share), say("guessing")),
    )
    roc.points.append(Points(usual.false_positive_rate, usual.recall, Style(BLUE), note="0.5"))
    if usual.flagged.all():
        precision.points.append(Points(usual.recall, usual.precision, Style(BLUE), note="0.5"))
    bins = np.array([[each["predicted"], each["observed"]] for each in summary["calibration"]])
    calibration = chart(
        say("Calibration"),
        (say("predicted probability"), say("how often it came true")),
        replace(model(*bins.T), dots=True),
        dashed(ends, say("exactly true")),
    )
    return [roc, precision, calibration]


def penalty_chart(penalty: Mapping[str, Any]) -> Chart:
    """Returns the held-out loss at each penalty, from a fit's summary of its choice."""
    strengths, losses = np.array(penalty["tried"], float), np.array(penalty["losses"], float)
    unpenalised, best = penalty["unpenalised_loss"], penalty["loss"]
    low, high = np.nanmin([*losses, unpenalised or best]), np.nanmax(losses)
    # A far worse loss without a penalty would flatten the curve, so then it is only named.
    is_far = unpenalised is not None and unpenalised > max(high + 2 * (high - low), 1.05 * high)
    if is_far:
        title = say(
            "Cross-validated loss against the penalty (with none, {loss:3 digits})",
            loss=unpenalised,
        )
    else:
        title = say("Cross-validated loss against the penalty")
        high = max(high, unpenalised or high)
    margin = 0.1 * (high - low) or 0.1 * high or 1.0
    name = penalty["name"]
    if penalty["by_column"]:
        name = say("{name}, with each column's in proportion", name=name)
    chart = Chart(
        title,
        Axis(name, (strengths.min() / 2, strengths.max() * 2), log=True),
        Axis(say("held-out loss"), (low - margin, high + margin)),
        [Line(strengths, losses, Style(BLUE), dots=True)],
        caption=say("In {folds:# folds} of the training rows", folds=penalty["folds"]),
    )
    if unpenalised is not None and not is_far:
        label = say("no penalty") if penalty["strength"] else say("no penalty, chosen")
        _add_level(chart, unpenalised, label)
    if strength := penalty["strength"]:
        is_lowest = not best > np.nanmin(losses)
        label = say("chosen") if is_lowest else say("chosen, as good within the noise")
        chart.points.append(Points(np.array([strength]), np.array([best]), Style(BLUE), note=label))
    return chart


def _add_level(chart: Chart, loss: float, label: str) -> None:
    """Draws a level line across a logarithmic axis, with its label a quarter of the way along."""
    left, right = chart.x.limits
    chart.lines.append(Line(np.array([left, right]), np.full(2, loss), Style(GREY, "dash")))
    at = np.array([left**0.75 * right**0.25])
    chart.points.append(Points(at, np.array([loss]), Style(GREY), size=0.1, note=label))
