"""Each run's model over the data: a curve over one column, or a boundary between two classes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from gradrace.base.arrays import Array
from gradrace.base.wording import number
from gradrace.problems.curve import CurveProblem
from gradrace.problems.linear import LinearProblem
from gradrace.problems.problem import Compiled, Problem
from gradrace.racing.records import Record
from gradrace.report.chart import GREY, INK, ORANGE, Axis, Chart, Line, Points, Style
from gradrace.report.drawn_race import DrawnRace
from gradrace.report.window import window
from gradrace.tracing.functions import sqrt
from gradrace.tracing.program import Program
from gradrace.tracing.value import variable

MOST_ROWS, _EXTREMES = 1000, 20
_ALONG, _MOST_PLACES = 160, 120
# A curve's earlier places are drawn faintly where this much of its error was left.
_ERROR_SHARES = (1, 0.7, 0.45, 0.25, 0.1)


@dataclass(frozen=True)
class OverData:
    chart: Chart
    # Gives a line's x and y, from the user's parameters p0, p1, ... and each x0 of `along`.
    line: Program
    along: Array

    @classmethod
    def of(cls, problem: Problem) -> OverData | None:
        if isinstance(problem, CurveProblem) and problem.curve.width == 1:
            rows, equation = problem.sample, problem.equation
            names = equation.columns[0], equation.left
            chart = data_chart("The curve over the data", rows.columns[0], rows.targets, names)
            line = Program.record({"x": variable("x0"), "y": problem.curve.value})
            return cls(chart, line, places_along(chart, rows.columns[0], _ALONG))
        if not isinstance(problem, LinearProblem) or problem.outputs > 1 or problem.sparse_rows:
            return None
        if problem.size == 2:
            return _of_one_feature(problem)
        return _boundary(problem) if problem.size == 3 and problem.classes else None

    def with_runs(self, subject: DrawnRace, runs: Sequence[Record]) -> Chart:
        problem, lines = subject.problem, []
        assert isinstance(problem, Compiled)
        for run in runs:
            most = len(run.marks) if len(self.along) == 2 else _MOST_PLACES
            picked = np.unique(np.linspace(0, len(run.marks) - 1, most).astype(int))
            params = problem.in_user_units(np.asarray(run.path)[:, picked]).T[..., None]
            given = {f"p{at}": values for at, values in enumerate(params)} | {"x0": self.along}
            x, y = self.line.run_numpy(given).values()
            style, label, times = subject.style(run), subject.label(run), subject.times(run)[picked]
            lines.append(Line(x, y.clip(-1e30, 1e30), style, label, times, sweeps=True))
        best = next((line for line in lines if line.label == "gd"), lines[0])
        errors = np.nan_to_num(np.abs(best.y - best.y[-1]).max(axis=1))
        earlier = np.unique([np.argmax(errors <= errors.max() * share) for share in _ERROR_SHARES])
        x, faint = np.broadcast_to(best.x, best.y.shape), Style("#c9ced4")
        return replace(
            self.chart, lines=[*(Line(x[at], best.y[at], faint, width=1) for at in earlier), *lines]
        )


def data_chart(title: str, x: Array, y: Array, names: tuple[str, str]) -> Chart:
    """An axis that spans decades is logarithmic, if most rows would otherwise crowd at its end."""
    ranks = np.random.default_rng(0).permutation(len(x))
    if len(x) > MOST_ROWS:
        # The highest and lowest rows are what a fit may have missed.
        ranks[np.argpartition(y, [_EXTREMES, -_EXTREMES])[np.r_[-_EXTREMES:_EXTREMES]]] = -1
    picked, positive = (
        np.flatnonzero(ranks < MOST_ROWS - 2 * _EXTREMES * (len(x) > MOST_ROWS)),
        x[x > 0],
    )
    low, high = float(positive.min(initial=np.inf)), float(x.max())
    across = Axis(names[0], with_margin(x))
    if x.min() >= 0 and 100 * low < high and np.median(positive) < high / 12:
        zero = low / 10 * (len(positive) < len(x))
        name = names[0] + f" (0 is drawn at {number(zero, 2)})" * bool(zero)
        across, x = Axis(name, ((zero or low) / 1.3, high * 1.3), log=True), np.maximum(x, zero)
    some = f" ({len(picked):,} of {len(x):,} rows)" * (len(picked) < len(x))
    dots = Points(x[picked], y[picked], Style(GREY), size=6 if len(x) < 100 else 3.5)
    return Chart(title + some, across, Axis(names[1], with_margin(y)), points=[dots])


def with_margin(values: Array) -> tuple[float, float]:
    low, high = window(values[None], [], square=False, stretch=0)[0]
    return low + 0.06 * (high - low), high - 0.06 * (high - low)


def places_along(chart: Chart, x: Array, count: int) -> Array:
    if chart.x.log:
        return np.geomspace(1.3 * chart.x.limits[0], x.max(), count)
    return np.linspace(x.min(), x.max(), count)


def _sample(problem: LinearProblem) -> tuple[Array, Array]:
    rows = problem.training.first
    picked = rows.used(rows.spread_out(MOST_ROWS))
    return rows.raw(picked).T.astype(float), rows.targets[picked].astype(float)


def _of_one_feature(problem: LinearProblem) -> OverData:
    (x,), y = _sample(problem)
    score, link, target = (
        variable("p0") * variable("x0") + variable("p1"),
        problem.loss.link,
        problem.names.target,
    )
    value = link.prediction(score)
    up = f"chance of {problem.labels[1]}" if problem.labels else target
    up = f"log({up})" if problem.task.log_target else up
    chart = data_chart(
        f"The {'line' if link.is_identity else 'curve'} over the data",
        x,
        y,
        (problem.names.columns[0], up),
    )
    is_straight = link.is_identity and not chart.x.log
    along = np.array(chart.x.limits) if is_straight else places_along(chart, x, _ALONG)
    return OverData(chart, Program.record({"x": variable("x0"), "y": value}), along)


def _boundary(problem: LinearProblem) -> OverData:
    (x, y), codes = _sample(problem)
    across, up = (
        Axis(name, with_margin(one))
        for name, one in zip(problem.names.columns, (x, y), strict=True)
    )
    styles = Style(f"{INK}a0"), Style(f"{ORANGE}d0", marker="triangle")
    size = 6 if len(x) < 100 else 4
    dots = [
        Points(x[codes == code], y[codes == code], style, f"{problem.names.target} = {label}", size)
        for code, (style, label) in enumerate(zip(styles, problem.labels or (), strict=True))
    ]
    # In units of the window: from its nearest point to the middle, out to both sides.
    (mid_x, wide), (mid_y, high) = (
        (sum(ends) / 2, ends[1] - ends[0]) for ends in (across.limits, up.limits)
    )
    first, second, intercept = (variable(f"p{at}") for at in range(3))
    length = sqrt((first * wide) ** 2 + (second * high) ** 2)
    a, b, away = (
        first * wide / length,
        second * high / length,
        (first * mid_x + second * mid_y + intercept) / length,
    )
    line = {
        "x": mid_x - wide * (a * away + b * variable("x0")),
        "y": mid_y - high * (b * away - a * variable("x0")),
    }
    chart = Chart("The boundary over the data", across, up, points=dots)
    return OverData(chart, Program.record(line), np.array([-1.0, 1.0]))
