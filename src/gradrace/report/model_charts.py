"""A fit's predictions against the truth, and its loss against the penalty."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gradrace.base.arrays import Array
from gradrace.base.wording import counted, number
from gradrace.fitting.findings import Findings
from gradrace.report.chart import BLUE, GREY, Axis, Chart, Line, Points, Style
from gradrace.report.window import window

_MOST_POINTS = 3000
_MOST_CLASSES = 25


def predicted_against_actual(truth: Array, predicted: Array, target: str, rows: str) -> Chart:
    picked = np.random.default_rng(0).permutation(len(truth))[:_MOST_POINTS]
    x, y = truth[picked].astype(np.float64), predicted[picked]
    span = np.concatenate([x, np.quantile(y[np.isfinite(y)], [0.002, 0.998])])
    (limits,) = window(span[None], [], square=False, stretch=0)
    return Chart(
        f"Predicted against actual, on {rows}",
        Axis(f"actual {target}", limits),
        Axis("predicted", limits),
        [Line(np.array(limits), np.array(limits), Style(GREY, "dash"))],
        [Points(x, y, Style(f"{BLUE}90"), size=6 if len(x) < 300 else 3)],
    )


def confusion(truth: Array, predicted: Array, classes: Sequence[Any], rows: str) -> Chart:
    counts = np.zeros((len(classes),) * 2, int)
    np.add.at(counts, (truth, predicted), 1)
    shown = np.sort(np.argsort(-counts.sum(axis=1), kind="stable")[:_MOST_CLASSES])
    ticks, end = {float(at): str(classes[code]) for at, code in enumerate(shown)}, len(shown) - 0.5
    some = f", {len(shown)} commonest classes" if len(shown) < len(classes) else ""
    return Chart(
        f"Confusion matrix, on {rows}{some}",
        Axis("predicted", (-0.5, end), ticks=ticks),
        Axis("actual", (end, -0.5), ticks=ticks),
        counts=counts[np.ix_(shown, shown)],
    )


def outcome_chart(findings: Findings) -> Chart:
    (truth, predicted, *_), trained = findings.shown.outcomes, findings.trained
    rows = counted(len(truth), "held-out rows" if findings.held_out else "training rows")
    if classes := trained.model.classes:
        return confusion(truth, predicted.argmax(axis=1), classes, rows)
    return predicted_against_actual(truth, predicted, trained.problem.names.target, rows)


def penalty_chart(penalty: Mapping[str, Any]) -> Chart:
    """The held-out loss at each penalty, from a fit's summary of its choice."""
    x, y = (np.array(penalty[key], float) for key in ("tried", "losses"))
    none, best = penalty["unpenalised_loss"], penalty["loss"]
    left, right = x.min() / 2, x.max() * 2
    low, high = np.nanmin([*y, none or best]), np.nanmax(y)
    # A far worse loss without a penalty would flatten the curve, so then it is only named.
    far = none is not None and none > high + 2 * (high - low) and none > 1.05 * high
    high = high if far else max(high, none or high)
    margin = 0.1 * (high - low) or 0.1 * high or 1.0
    name = penalty["name"] + ", with each column's in proportion" * bool(penalty["by_column"])
    unpenalised = f" (with none, {number(none, 3)})" if far else ""
    chart = Chart(
        f"Cross-validated loss against the penalty{unpenalised}",
        Axis(name, (left, right), log=True),
        Axis("held-out loss", (low - margin, high + margin)),
        [Line(x, y, Style(BLUE), dots=True)],
    )
    if none is not None and not far:
        label, middle = "no penalty" + ", chosen" * (not penalty["strength"]), (left * right) ** 0.5
        chart.lines.append(Line(np.array([left, right]), np.full(2, none), Style(GREY, "dash")))
        at = np.array([(left * middle) ** 0.5])
        chart.points.append(Points(at, np.array([none]), Style(GREY), size=0.1, note=label))
    if strength := penalty["strength"]:
        label = "chosen" + ", as good within the noise" * bool(best > np.nanmin(y))
        chart.points.append(Points(np.array([strength]), np.array([best]), Style(BLUE), note=label))
    return chart
