"""The HTML report: one file that holds its data, its script and Plotly."""

import dataclasses
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib.resources import files
from typing import Any

import jinja2
import numpy as np

from gradrace.base.wording import counted, number
from gradrace.racing.records import Record
from gradrace.report import curves, lessons
from gradrace.report.chart import CELLS, CONTOURS, GROUND, Chart, Field, Line
from gradrace.report.ground import height_at
from gradrace.report.look import Look
from gradrace.report.maps import Maps
from gradrace.report.settings import settings_charts
from gradrace.report.subject import Subject
from gradrace.report.views import frame_times, paths_title

_FRAMES = 160


@dataclass(frozen=True)
class Story:
    """The words of a report."""

    title: str
    conclusion: Sequence[str]
    advice: tuple[str, str] | None
    background: Sequence[str]
    heading: Sequence[str]
    sections: Sequence[tuple[str, Sequence[Sequence[str]]]]
    command: str
    # In a fit's page, what is said of its race.
    race_background: Sequence[str] = ()
    findings: Sequence[str] = ()


@np.errstate(all="ignore")
def page(subject: Subject, look: Look, story: Story, more: Sequence[Chart] = ()) -> str:
    """The page's HTML. `more` is shown straight after the conclusion."""
    outcome, together = subject.outcome, subject.together
    groups: dict[str, list[Chart]] = {"more": list(more), "rates": []}
    trials = {(run.setup, run.rate) for run in outcome.records}
    if len(trials) > len({setup for setup, _ in trials}):
        groups["rates"].append(curves.rate_chart(subject))
    groups["settings"] = settings_charts(subject)
    groups["frequency"] = curves.frequency_charts(subject)
    groups["held"] = curves.held_out_charts(subject)
    modes = [{"loss": [curves.loss_chart(subject, subject.shown)]}]
    maps, one_rate = Maps(subject, look) if subject.traced else None, None
    if maps:
        modes[0] |= _maps(maps, subject.traced)
        if together and together != subject.traced:
            one_rate = number(together[0].rate)
            modes.append({"loss": [curves.loss_chart(subject, together)], **_maps(maps, together)})
        groups |= {
            "alone": maps.each_alone(subject.traced),
            "four": lessons.four_rates(maps),
            "sizes": curves.step_charts(subject),
            "step": lessons.one_step(maps),
        }
    grounds: dict[Field, int] = {}
    played = [chart for mode in modes for charts in mode.values() for chart in charts]
    data = {
        "modes": _plain(modes, grounds),
        "groups": _plain(groups, grounds),
        "grounds": [_ground(ground) for ground in grounds],
        "times": frame_times(played, _FRAMES),
        "unit": outcome.ranking.budget.unit.removesuffix("s"),
        "colours": GROUND,
        "cellColours": CELLS,
        "contours": CONTOURS,
    }
    assets = files("gradrace.report") / "assets"
    template = jinja2.Template((assets / "page.html").read_text("utf-8"), autoescape=True)
    text: str = template.render(
        story=story,
        has={name for each in (groups, modes[0]) for name, charts in each.items() if charts},
        caveat=maps and maps.plane and maps.plane.caveat,
        one_rate=one_rate,
        network=bool(outcome.network),
        tuned=not outcome.diagnosis.unbounded,
        entrants=[
            (subject.label(run), subject.style(run), run.setup.optimizer, _gradient(subject, run))
            for run in subject.shown
        ],
        # With no < left in it, the data cannot end its script element.
        data=json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", r"\u003c"),
        css=(assets / "page.css").read_text("utf-8"),
        scripts=[
            (files("plotly") / "package_data" / "plotly.min.js").read_text("utf-8"),
            *((assets / name).read_text("utf-8") for name in ("charts.js", "page.js")),
        ],
    )
    return text


def _gradient(subject: Subject, run: Record) -> str:
    if not (rows := subject.problem.batch_rows(run.setup.batch_size)):
        return "g is noisy" if run.setup.batch_size else ""
    return f"g from {counted(rows, 'rows') if rows < subject.problem.rows else 'all rows'}"


def _maps(maps: Maps, runs: Sequence[Record]) -> dict[str, list[Chart]]:
    paths, fitted = maps.chart(paths_title(maps), runs), maps.fitted_lines(runs)
    charts = {"paths": [paths, fitted] if fitted else [paths]}
    if ground := paths.ground:
        marks = [
            Line(p.x, p.y, p.style, "", width=0, heights=height_at(ground, np.array([p.x, p.y])))
            for p in paths.points
        ]
        charts["surface"] = [replace(paths, as_surface=True, lines=paths.lines + marks, points=[])]
    return charts


def _plain(value: Any, grounds: dict[Field, int]) -> Any:
    """JSON values. A ground that several charts share is stored once."""
    if isinstance(value, Field):
        return grounds.setdefault(value, len(grounds))
    if dataclasses.is_dataclass(value):
        return _plain(vars(value), grounds)
    if isinstance(value, dict):
        return {
            key: _plain(_shortened(item) if key in ("x", "y", "heights") else item, grounds)
            for key, item in value.items()
        }
    if isinstance(value, np.ndarray | list | tuple):
        return [_plain(item, grounds) for item in value]
    if isinstance(value, float | np.number):
        return float(f"{value:.15g}") if np.isfinite(value) else None
    return bool(value) if isinstance(value, np.bool_) else value


def _shortened(value: Any) -> Any:
    """Coordinates keep six digits of their spread, which is more than any zoom shows."""
    if not isinstance(value, np.ndarray) or not (finite := value[np.isfinite(value)]).size:
        return value
    offset = np.abs(finite).max() / (np.ptp(finite) or np.abs(finite).max() or 1)
    digits = int(6 + np.log10(max(offset, 1)))
    return np.reshape([float(f"{each:.{digits}g}") for each in value.ravel()], value.shape)


def _ground(ground: Field) -> dict[str, Any]:
    heights = ground.heights.round(4).astype(object)
    heights[np.isnan(ground.heights)] = None
    return {
        "x": _plain(ground.x, {}),
        "y": _plain(ground.y, {}),
        "heights": heights.tolist(),
        "ticks": ground.ticks,
        "cells": ground.cells,
    }
