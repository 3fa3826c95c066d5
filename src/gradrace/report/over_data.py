"""Charts runs' models over the data: a curve over one column, or a boundary between two classes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from gradrace.base.arrays import Array
from gradrace.base.messages import say
from gradrace.problems.curve import CurveProblem
from gradrace.problems.linear import LinearProblem
from gradrace.problems.problem import Solvable
from gradrace.racing.records import Record
from gradrace.report.chart import INK, ORANGE, PALE_GREY, Axis, Chart, Line, Points, Style
from gradrace.report.drawn_race import DrawnRace, spread_indices
from gradrace.report.picture_options import Limits
from gradrace.report.scatter import MOST_ROWS, data_chart, with_margin
from gradrace.rules.classic import GD
from gradrace.tracing.functions import sqrt
from gradrace.tracing.program import Program
from gradrace.tracing.value import variable

# A curve has so many points, and is redrawn at so many of a run's steps.
_CURVE_POINTS, _MOST_FRAMES = 160, 120
# One run's curve is also drawn faintly at the steps where this much of its error was left.
_ERROR_SHARES = (1, 0.7, 0.45, 0.25, 0.1)


@dataclass(frozen=True)
class OverData:
    """A chart of the data, and the means to draw a model on it."""

    problem: Solvable
    chart: Chart
    # Gives a line's x and y, from the user's parameters p0, p1, ... and each x0 of `along`.
    line: Program
    along: Array

    def with_runs(self, race: DrawnRace, runs: Sequence[Record]) -> Chart:
        """Returns the chart with each run's model, which moves as the race is played."""
        lines = [self._model_line(race, run) for run in runs]
        plainest = next((at for at, run in enumerate(runs) if run.setup.label == GD.name), 0)
        return replace(self.chart, lines=[*_earlier_stages(lines[plainest]), *lines])

    def _model_line(self, race: DrawnRace, run: Record) -> Line:
        is_straight = len(self.along) == 2
        steps = spread_indices(len(run.marks), len(run.marks) if is_straight else _MOST_FRAMES)
        params = self.problem.in_user_units(np.asarray(run.path)[:, steps]).T[..., None]
        inputs = {f"p{index}": values for index, values in enumerate(params)}
        x, y = self.line.run_numpy(inputs | {"x0": self.along}).values()
        style, label, times = race.style(run), race.label(run), race.times(run)[steps]
        return Line(x, y.clip(-1e30, 1e30), style, label, times, sweeps=True)


def _earlier_stages(line: Line) -> list[Line]:
    """Returns faint copies of a moving line, at a few stages on its way."""
    errors = np.nan_to_num(np.abs(line.y - line.y[-1]).max(axis=1))
    stages = np.unique([np.argmax(errors <= errors.max() * share) for share in _ERROR_SHARES])
    x = np.broadcast_to(line.x, line.y.shape)
    return [Line(x[stage], line.y[stage], Style(PALE_GREY), width=1) for stage in stages]


def places_along(chart: Chart, x: Array, count: int) -> Array:
    """Returns values over the range of `x` that look evenly spaced on the chart."""
    if chart.x.log:
        return np.geomspace(1.3 * chart.x.limits[0], x.max(), count)
    return np.linspace(x.min(), x.max(), count)


def curve_over_data(problem: CurveProblem) -> OverData:
    """Returns the picture of a fitted formula of one column."""
    x, y = problem.sample.columns[0], problem.sample.targets
    names = problem.equation.columns[0], problem.equation.left
    chart = data_chart(say("The curve over the data"), x, y, names)
    line = Program.record({"x": variable("x0"), "y": problem.curve.value})
    return OverData(problem, chart, line, places_along(chart, x, _CURVE_POINTS))


def line_over_data(problem: LinearProblem) -> OverData:
    """Returns the picture of a linear model of one feature."""
    (x,), y = _sample(problem)
    link = problem.loss.link
    title = say("The line over the data") if link.is_identity else say("The curve over the data")
    chart = data_chart(title, x, y, (problem.names.columns[0], _target_title(problem)))
    is_straight = link.is_identity and not chart.x.log
    along = np.array(chart.x.limits) if is_straight else places_along(chart, x, _CURVE_POINTS)
    prediction = link.prediction(variable("p0") * variable("x0") + variable("p1"))
    return OverData(problem, chart, Program.record({"x": variable("x0"), "y": prediction}), along)


def _target_title(problem: LinearProblem) -> str:
    if problem.labels:
        return say("chance of {label}", label=problem.labels[1])
    if problem.task.log_target:
        return say("log({target})", target=problem.names.target)
    return problem.names.target


def boundary_over_data(problem: LinearProblem) -> OverData:
    """Returns the picture of a linear model that tells two classes apart by two features."""
    (x, y), classes = _sample(problem)
    x_name, y_name = problem.names.columns
    chart = Chart(
        say("The boundary over the data"),
        Axis(x_name, with_margin(x)),
        Axis(y_name, with_margin(y)),
    )
    styles = Style(f"{INK}a0"), Style(f"{ORANGE}d0", marker="triangle")
    size = 6 if len(x) < 100 else 4
    for code, (style, label) in enumerate(zip(styles, problem.labels or (), strict=True)):
        legend = say("{target} = {label}", target=problem.names.target, label=label)
        chart.points.append(Points(x[classes == code], y[classes == code], style, legend, size))
    line = _boundary_program(chart.x.limits, chart.y.limits)
    return OverData(problem, chart, line, np.array([-1.0, 1.0]))


def _boundary_program(xlim: Limits, ylim: Limits) -> Program:
    """Returns a program for the points at which the score p0*x + p1*y + p2 is 0.

    It works in units of the window. Its input x0 is the distance along that line, from the
    point that is nearest to the window's middle.
    """
    middle_x, width = sum(xlim) / 2, xlim[1] - xlim[0]
    middle_y, height = sum(ylim) / 2, ylim[1] - ylim[0]
    slope_x, slope_y, intercept = (variable(f"p{index}") for index in range(3))
    length = sqrt((slope_x * width) ** 2 + (slope_y * height) ** 2)
    normal_x, normal_y = slope_x * width / length, slope_y * height / length
    distance = (slope_x * middle_x + slope_y * middle_y + intercept) / length
    x = middle_x - width * (normal_x * distance + normal_y * variable("x0"))
    y = middle_y - height * (normal_y * distance - normal_x * variable("x0"))
    return Program.record({"x": x, "y": y})


def _sample(problem: LinearProblem) -> tuple[Array, Array]:
    """Returns the columns and the targets of some training rows, in the user's units."""
    rows = problem.training.first
    picked = rows.used(rows.spread_out(MOST_ROWS))
    return rows.raw(picked).T.astype(float), rows.targets[picked].astype(float)
