"""Chooses the charts that make up each view, and the frames of an animation."""

from dataclasses import replace

import numpy as np

from gradrace.base.errors import InputError
from gradrace.report import teaching_charts
from gradrace.report.chart import Axis, Chart
from gradrace.report.drawn_race import DrawnRace
from gradrace.report.loss_charts import held_out_charts, loss_chart
from gradrace.report.maps import Maps
from gradrace.report.picture_options import Limits, PictureOptions
from gradrace.report.rate_charts import rate_chart
from gradrace.report.settings_charts import settings_charts
from gradrace.report.step_charts import frequency_charts


@np.errstate(all="ignore")
def charts_for(race: DrawnRace, options: PictureOptions) -> list[Chart]:
    """Returns the charts of the view that was asked for, or of the default figure."""
    match options.view:
        case "loss":
            return [with_limits(loss_chart(race, race.shown), options)]
        case "rates":
            return [with_limits(rate_chart(race), options)]
        case "settings":
            return settings_charts(race)
        case "frequency":
            if not race.feature_steps:
                raise InputError(
                    "the frequency view needs a linear model on sparse data, and a sound run."
                )
            return [with_limits(chart, options) for chart in frequency_charts(race)]
    if race.paths:
        return _map_charts(Maps(race, race.paths, options), options.view)
    if options.view:
        raise InputError("no paths are kept for a model this large. Use the loss or rates view.")
    beside = frequency_charts(race) or held_out_charts(race)[-1:]
    return [with_limits(loss_chart(race, race.shown), options), *beside]


def _map_charts(maps: Maps, view: str | None) -> list[Chart]:
    """Returns the charts of a view that shows paths."""
    if view == "step":
        if not (charts := teaching_charts.one_step(maps)):
            raise InputError("nothing moves from this start, so there is no step to draw.")
        return charts
    race, runs = maps.race, maps.paths.runs
    paths, *over_data = maps.overview(runs)
    if view == "surface":
        return [replace(paths, as_surface=True)]
    if view == "paths":
        return [paths, *over_data]
    loss = loss_chart(race, race.shown)
    if race.few_runs:
        return [*maps.each_alone(runs), *over_data, loss]
    return [paths, *over_data, loss, *maps.each_alone(runs)]


def with_limits(chart: Chart, options: PictureOptions) -> Chart:
    """Returns the chart with any limits that the user gave."""
    return replace(chart, x=_limited(chart.x, options.xlim), y=_limited(chart.y, options.ylim))


def _limited(axis: Axis, limits: Limits | None) -> Axis:
    return replace(axis, limits=limits, log=axis.log and limits[0] > 0) if limits else axis


def frame_times(charts: list[Chart], most: int) -> list[float]:
    """Returns the times of at most so many frames: every step at first, and then ever fewer."""
    known = [line.times for chart in charts for line in chart.lines if line.times is not None]
    times = np.unique(np.concatenate([[0], *known]))
    if len(times) <= most:
        return [float(time) for time in times]
    first = max(times[1], times[-1] / 1e6, 0.02)
    # Early goals fall on the same step, so more goals than frames may be needed.
    for count in range(2 * most, 0, -1):
        goals = np.geomspace(first, times[-1], count)
        picked = np.unique(times[np.searchsorted(times, goals).clip(0, len(times) - 1)])
        if len(picked) < most:
            break
    return [0.0, *map(float, picked)]
