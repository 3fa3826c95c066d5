"""The HTML report: one file that holds its data, its script and Plotly."""

import dataclasses
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib.resources import files
from typing import Any

import jinja2
import numpy as np

from gradrace.base.wording import counted, number
from gradrace.racing.records import Record
from gradrace.report import glossary, lessons, loss_charts
from gradrace.report.chart import CELLS, CONTOURS, GROUND, Chart, Field, Line
from gradrace.report.drawn_race import DrawnRace
from gradrace.report.ground import height_at
from gradrace.report.live import live
from gradrace.report.maps import Maps
from gradrace.report.over_data import OverData
from gradrace.report.picture_options import PictureOptions
from gradrace.report.settings import settings_charts
from gradrace.report.views import frame_times, paths_title, with_limits

_FRAMES, _FEW_POINTS = 160, 8


@dataclass(frozen=True)
class PageText:
    """The words of a report."""

    title: str
    conclusion: Sequence[str] = ()
    background: Sequence[str] = ()
    heading: Sequence[str] = ()
    sections: Sequence[tuple[str, Sequence[Sequence[str]]]] = ()
    command: str = ""
    advice: tuple[str, str] | None = None
    # In a fit's page, what is said of its race.
    race_background: Sequence[str] = ()
    findings: Sequence[str] = ()
    # A table that belongs to the model.
    parameters: Sequence[Sequence[str]] = ()

    @property
    def words(self) -> dict[str, str]:
        cells = (cell for _, rows in self.sections for row in rows for cell in row)
        return glossary.words_in([*self.heading, *cells])


@np.errstate(all="ignore")
def page(
    subject: DrawnRace, look: PictureOptions, story: PageText, more: Sequence[Chart] = ()
) -> str:
    """The page's HTML. `more` is shown straight after the conclusion."""
    outcome, together = subject.outcome, subject.together

    def chart_for(view: str, chart: Chart) -> list[Chart]:
        return [with_limits(chart, look) if look.view == view else chart]

    groups: dict[str, list[Chart]] = {"more": list(more), "rates": []}
    trials = {(run.setup, run.rate) for run in outcome.records}
    if len(trials) > len({setup for setup, _ in trials}):
        groups["rates"] = chart_for("rates", loss_charts.rate_chart(subject))
    groups["settings"] = settings_charts(subject)
    groups["frequency"] = loss_charts.frequency_charts(subject)
    groups["held"] = loss_charts.held_out_charts(subject)
    modes = [{"loss": chart_for("loss", loss_charts.loss_chart(subject, subject.shown))}]
    of_map = replace(look, xlim=None, ylim=None) if look.view in ("loss", "rates") else look
    maps, one_rate = Maps(subject, of_map) if subject.traced else None, None
    if maps:
        modes[0] |= _maps(maps, subject.traced)
        if together and together != subject.traced:
            one_rate = number(together[0].rate)
            loss = chart_for("loss", loss_charts.loss_chart(subject, together))
            modes.append({"loss": loss, **_maps(maps, together)})
        groups |= {"four": lessons.four_rates(maps), "step": lessons.one_step(maps)}
    played = [chart for mode in modes for charts in mode.values() for chart in charts]
    data = {"modes": modes, "groups": groups, "times": frame_times(played, _FRAMES)}
    return html_of(
        story,
        data | {"live": maps and live(maps), "unit": outcome.ranking.budget.unit.removesuffix("s")},
        caveat=maps and maps.plane and maps.plane.caveat,
        one_rate=one_rate,
        network=bool(outcome.network),
        tuned=not outcome.diagnosis.unbounded,
        signs=glossary.signs_in(run.setup.optimizer for run in subject.shown),
        entrants=[
            (subject.label(run), subject.style(run), run.setup.optimizer, _gradient(subject, run))
            for run in subject.shown
        ],
    )


def html_of(story: PageText, data: dict[str, Any], **more: Any) -> str:
    """With `served`, it is the page of `gradrace play`."""
    data = {"modes": [{}], "groups": {}, "times": [0], "live": None} | data
    data |= {"colours": GROUND, "cellColours": CELLS, "contours": CONTOURS}
    parts = [*data["groups"].items(), *data["modes"][0].items(), ("live", data["live"])]
    assets = files("gradrace.report") / "assets"
    scripts = ["charts.js", "page.js", "runs.js", "live.js", *["play.js"] * ("served" in more)]
    template = jinja2.Template((assets / "page.html").read_text("utf-8"), autoescape=True)
    text: str = template.render(
        story=story,
        has={name for name, part in parts if part},
        # With no < left in it, the data cannot end its script element.
        data=as_json(data).replace("<", r"\u003c"),
        css=(assets / "page.css").read_text("utf-8"),
        scripts=[
            (files("plotly") / "package_data" / "plotly.min.js").read_text("utf-8"),
            *((assets / name).read_text("utf-8") for name in scripts),
        ],
        **more,
    )
    return text


@np.errstate(all="ignore")
def as_json(data: dict[str, Any]) -> str:
    plain = _plain(data, grounds := dict[Field, int]())
    plain["grounds"] = [_ground(ground) for ground in grounds]
    return json.dumps(plain, separators=(",", ":"), allow_nan=False)


def _gradient(subject: DrawnRace, run: Record) -> str:
    if not (rows := subject.problem.batch_rows(run.setup.batch_size)):
        return "g is noisy" if run.setup.batch_size else ""
    return f"g from {counted(rows, 'rows') if rows < subject.problem.rows else 'all rows'}"


def _maps(maps: Maps, runs: Sequence[Record]) -> dict[str, list[Chart]]:
    paths, over = maps.chart(paths_title(maps), runs), OverData.of(maps.problem)
    charts = {
        "paths": [paths, over.with_runs(maps.subject, runs)] if over else [paths],
        "alone": maps.each_alone(runs),
        "sizes": loss_charts.step_charts(maps.subject, runs),
    }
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
            key: _plain(
                _shortened(item) if key in ("x", "y", "heights", "values") else item, grounds
            )
            for key, item in value.items()
        }
    if isinstance(value, np.ndarray):
        return np.where(np.isfinite(value), value, None).tolist()  # type: ignore[call-overload]
    if isinstance(value, list | tuple):
        return [_plain(item, grounds) for item in value]
    if isinstance(value, float | np.number):
        return float(value) if math.isfinite(value) else None
    return bool(value) if isinstance(value, np.bool_) else value


def _shortened(value: Any) -> Any:
    """Coordinates keep six digits of their spread, which is more than any zoom shows."""
    if (
        not isinstance(value, np.ndarray)
        or (finite := value[np.isfinite(value)]).size <= _FEW_POINTS
    ):
        return value
    offset = np.abs(finite).max() / (np.ptp(finite) or np.abs(finite).max() or 1)
    digits = int(6 + np.log10(max(offset, 1)))
    return np.reshape([float(f"{each:.{digits}g}") for each in value.ravel().tolist()], value.shape)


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
