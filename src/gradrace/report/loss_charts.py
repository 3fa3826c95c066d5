"""Charts the training loss and the held-out scores against time."""

from collections.abc import Sequence

import numpy as np

from gradrace.base.arrays import Array
from gradrace.base.messages import say
from gradrace.racing.records import Record
from gradrace.report.chart import MOST_DOTS, Axis, Chart, Line
from gradrace.report.drawn_race import DrawnRace
from gradrace.report.labels import MEASURES, UNITS
from gradrace.report.scales import LossScale, add_line, margin_for

# From so many steps or epochs, time may get a logarithmic axis.
_LONG_RACE = 50
# A line that changes direction more often than this is drawn thin, or it would be a blot.
_MOST_TURNS = 40


def loss_chart(race: DrawnRace, runs: Sequence[Record]) -> Chart:
    """Returns the chart of each run's loss against time. The first run stands out."""
    curves = race.loss_curves(runs)
    every = np.concatenate([losses for _, losses in curves])
    scale = LossScale.of(race, every, [run.loss for run in runs])
    title = say("Training loss") if race.outcome.network else say("Loss")
    chart = Chart(title, _time_axis(race, curves, scale), scale.axis)
    left = chart.x.limits[0]
    for run, curve in zip(runs, curves, strict=True):
        times, losses = _from_left_edge(*curve, left)
        width = 2.4 if run is runs[0] and not race.few_runs else 1.5
        if np.count_nonzero(np.diff(np.diff(losses) > 0)) > _MOST_TURNS:
            width = 0.8
        x, y = np.maximum(times, left), scale.positions(losses)
        add_line(chart, Line(x, y, race.style(run), race.label(run), times, width, values=losses))
    return chart


def _time_axis(race: DrawnRace, curves: Sequence[tuple[Array, Array]], scale: LossScale) -> Axis:
    budget = race.outcome.ranking.budget
    if budget.amount < _LONG_RACE or not scale.axis.log or race.outcome.network:
        return _linear_time_axis(race)
    first = min((times[1] for times, _ in curves if len(times) > 1), default=1.0)
    return Axis(say(UNITS[budget.unit].axis), (0.7 * max(first, 0.03), budget.amount * 1.2), True)


def _linear_time_axis(race: DrawnRace) -> Axis:
    budget = race.outcome.ranking.budget
    return Axis(say(UNITS[budget.unit].axis), (0.0, budget.amount * 1.03))


def _from_left_edge(times: Array, losses: Array, left: float) -> tuple[Array, Array]:
    """Returns a curve with only its last point before `left`, as a logarithmic axis has no 0."""
    is_kept = np.append(times[1:] > left, True)
    times, losses = times[is_kept], losses[is_kept]
    if len(times) > 1 and times[0] == 0 and 0.7 * times[1] > left > 0:
        # The loss stays level until just before the first step.
        return np.insert(times, 1, 0.7 * times[1]), np.insert(losses, 1, losses[0])
    return times, losses


def held_out_charts(race: DrawnRace) -> list[Chart]:
    """Returns a network's charts of the held-out loss, and then of the measure that ranks runs."""
    charts = []
    for measure in dict.fromkeys(["validation-loss", race.outcome.ranking.measure]):
        lines = [] if measure == "loss" else _held_out_lines(race, measure)
        if lines:
            title, up = _held_out_title(race, measure), _held_out_axis(lines, measure)
            charts.append(Chart(title, _linear_time_axis(race), up))
            for line in lines:
                add_line(charts[-1], line)
    return charts


def _held_out_lines(race: DrawnRace, measure: str) -> list[Line]:
    lines = []
    for run in race.shown:
        y = np.array([reading.of(measure) for reading in run.readings])
        if not run.diverged and np.isfinite(y).any():
            x = race.times(run)[1:]
            lines.append(Line(x, y, race.style(run), race.label(run), dots=len(x) <= MOST_DOTS))
    return lines


def _held_out_axis(lines: Sequence[Line], measure: str) -> Axis:
    """Returns an axis without the worst values, which would flatten the rest."""
    values = np.concatenate([line.y for line in lines])
    shown = [0, 0.88] if measure == "validation-loss" else [0.12, 1]
    low, high = np.quantile(values[np.isfinite(values)], shown)
    below = margin_for(low, high)
    above = min(below, 0.005) if measure == "accuracy" else below
    return Axis(say(MEASURES[measure].axis), (float(low - below), float(high + above)))


def _held_out_title(race: DrawnRace, measure: str) -> str:
    summary = race.problem.summary()
    checked = summary.get("checked_rows", 0)
    if checked and checked < summary["validation_rows"]:
        return say(MEASURES[measure].of_some_rows, rows=checked)
    return say(MEASURES[measure].title)
