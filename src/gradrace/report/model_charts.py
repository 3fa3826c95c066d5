"""Predictions against the truth."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gradrace.problems.problem import Array
from gradrace.report.chart import Axis, Chart, Line, Points, Style
from gradrace.report.ground import window
from gradrace.report.style import BLUE, GREY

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
