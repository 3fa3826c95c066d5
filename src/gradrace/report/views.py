"""The charts that make up each view."""

from dataclasses import replace

import numpy as np

from gradrace.base.errors import InputError
from gradrace.report import lessons, loss_charts
from gradrace.report.chart import Chart
from gradrace.report.drawn_race import DrawnRace
from gradrace.report.maps import Maps
from gradrace.report.over_data import OverData
from gradrace.report.picture_options import PictureOptions
from gradrace.report.settings import settings_charts


def paths_title(maps: Maps) -> str:
    return f"Paths: {maps.plane.caveat}" if maps.plane and maps.plane.caveat else "Paths"


@np.errstate(all="ignore")
def charts_for(subject: DrawnRace, look: PictureOptions) -> list[Chart]:
    if look.view == "frequency" and not subject.frequencies:
        raise InputError("the frequency view needs a linear model on sparse data, and a sound run.")
    if not (look.view or subject.traced):
        beside = loss_charts.frequency_charts(subject) or loss_charts.held_out_charts(subject)[-1:]
        return [*charts_for(subject, replace(look, view="loss")), *beside]
    if look.view == "settings":
        return settings_charts(subject)
    if look.view in ("loss", "rates", "frequency"):
        if look.view == "frequency":
            (chart,) = loss_charts.frequency_charts(subject)
        elif look.view == "rates":
            chart = loss_charts.rate_chart(subject)
        else:
            chart = loss_charts.loss_chart(subject, subject.shown)
        return [with_limits(chart, look)]
    if not subject.traced:
        raise InputError("no paths are kept for a model this large. Use the loss or rates view.")
    maps = Maps(subject, look)
    if look.view == "step":
        if not (charts := lessons.one_step(maps)):
            raise InputError("nothing moves from this start, so there is no step to draw.")
        return charts
    paths = maps.chart(paths_title(maps), subject.traced)
    if look.view == "surface":
        return [replace(paths, as_surface=True)]
    fitted = (
        [over.with_runs(subject, subject.traced)] if (over := OverData.of(subject.problem)) else []
    )
    if look.view:
        return [paths, *fitted]
    loss = loss_charts.loss_chart(subject, subject.shown)
    if subject.few:
        return [*maps.each_alone(subject.traced), *fitted, loss]
    return [paths, *fitted, loss, *maps.each_alone(subject.traced)]


def with_limits(chart: Chart, look: PictureOptions) -> Chart:
    for name, limits in (("x", look.xlim), ("y", look.ylim)):
        if limits:
            axis = getattr(chart, name)
            setattr(chart, name, replace(axis, limits=limits, log=axis.log and limits[0] > 0))
    return chart


def frame_times(charts: list[Chart], most: int) -> list[float]:
    """Every step at first, and then ever faster, as a race's own history is."""
    known = [line.times for chart in charts for line in chart.lines if line.times is not None]
    times = np.unique(np.concatenate([[0], *known]))
    if len(times) <= most:
        return [float(time) for time in times]
    first = max(times[1], times[-1] / 1e6, 0.02)
    for count in range(2 * most, 0, -1):
        goals = np.geomspace(first, times[-1], count)
        picked = np.unique(times[np.searchsorted(times, goals).clip(0, len(times) - 1)])
        if len(picked) < most:
            break
    return [0.0, *map(float, picked)]
