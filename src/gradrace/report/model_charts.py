"""Charts of a fit's predictions against the truth, and of its loss against the penalty."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gradrace.base.arrays import Array
from gradrace.base.messages import say
from gradrace.fitting.findings import Findings
from gradrace.report.chart import BLUE, GREY, Axis, Chart, Line, Points, Style
from gradrace.report.window import window

_MOST_POINTS = 3000
_MOST_CLASSES = 25
# By whether the model has classes, and by whether the rows were held out.
_TITLES = {
    (False, False): "Predicted against actual, on {rows:# training rows}",
    (False, True): "Predicted against actual, on {rows:# held-out rows}",
    (True, False): "Confusion matrix, on {rows:# training rows}",
    (True, True): "Confusion matrix, on {rows:# held-out rows}",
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


def _confusion(truth: Array, predicted: Array, classes: Sequence[Any], title: str) -> Chart:
    """Returns the confusion matrix of the commonest classes."""
    counts = np.zeros((len(classes), len(classes)), int)
    np.add.at(counts, (truth, predicted), 1)
    shown = np.sort(np.argsort(-counts.sum(axis=1), kind="stable")[:_MOST_CLASSES])
    if len(shown) < len(classes):
        title = say("{title}, {count} commonest classes", title=title, count=len(shown))
    ticks, end = {float(at): str(classes[code]) for at, code in enumerate(shown)}, len(shown) - 0.5
    return Chart(
        title,
        Axis(say("predicted"), (-0.5, end), ticks=ticks),
        Axis(say("actual"), (end, -0.5), ticks=ticks),
        counts=counts[np.ix_(shown, shown)],
    )


def outcome_chart(findings: Findings) -> Chart:
    """Returns the chart that compares a model's predictions with the truth."""
    (truth, predicted, *_), trained = findings.shown.outcomes, findings.trained
    classes = trained.model.classes
    title = say(_TITLES[bool(classes), bool(findings.held_out)], rows=len(truth))
    if classes:
        return _confusion(truth, predicted.argmax(axis=1), classes, title)
    return predicted_against_actual(truth, predicted, trained.problem.names.target, title)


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
