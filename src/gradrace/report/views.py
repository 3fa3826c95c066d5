"""The charts that make up each view."""

from dataclasses import replace

import numpy as np

from gradrace.base.errors import InputError
from gradrace.report import curves, lessons
from gradrace.report.chart import Chart
from gradrace.report.frequency import frequency_chart
from gradrace.report.maps import Atlas
from gradrace.report.options import Look
from gradrace.report.subject import Subject


def paths_title(atlas: Atlas) -> str:
    return f"Paths: {atlas.plane.caveat}" if atlas.plane and atlas.plane.caveat else "Paths"


@np.errstate(all="ignore")
def charts_for(subject: Subject, look: Look) -> list[Chart]:
    by_frequency = frequency_chart(subject) if look.view in (None, "frequency") else None
    if look.view == "frequency" and not by_frequency:
        raise InputError("the frequency view needs a linear model on sparse data, and a sound run.")
    if subject.problem.is_network and not look.view:
        return [
            *charts_for(subject, replace(look, view="loss")),
            *curves.held_out_charts(subject)[-1:],
        ]
    if by_frequency and not look.view:
        return [*charts_for(subject, replace(look, view="loss")), by_frequency]
    if look.view in ("loss", "rates", "frequency") or not (subject.traced or look.view):
        chart = by_frequency or (
            curves.rate_chart(subject)
            if look.view == "rates"
            else curves.loss_chart(subject, subject.shown)
        )
        for name, limits in (("x", look.xlim), ("y", look.ylim)):
            if limits:
                axis = getattr(chart, name)
                setattr(chart, name, replace(axis, limits=limits, log=axis.log and limits[0] > 0))
        return [chart]
    if not subject.traced:
        raise InputError("no paths are kept for a model this large. Use the loss or rates view.")
    atlas = Atlas(subject, look)
    if look.view == "step":
        if not (charts := lessons.one_step(atlas)):
            raise InputError("nothing moves from this start, so there is no step to draw.")
        return charts
    paths = atlas.chart(paths_title(atlas), subject.traced)
    if look.view == "surface":
        if atlas.one_variable:
            raise InputError("one variable has a curve, not a surface. Use the paths view.")
        return [replace(paths, as_surface=True)]
    fitted = [lines] if (lines := atlas.fitted_lines(subject.traced)) else []
    if look.view:
        return [paths, *fitted]
    loss = curves.loss_chart(subject, subject.shown)
    return [paths, *fitted, loss, *atlas.each_alone(subject.traced)]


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
