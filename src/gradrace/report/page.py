"""Builds the HTML report: one file that holds its data, its scripts and Plotly."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib.resources import files
from typing import Any

import jinja2
import numpy as np

from gradrace.base.language import language
from gradrace.base.messages import say
from gradrace.base.wording import number
from gradrace.racing.records import Record
from gradrace.report import glossary, teaching_charts
from gradrace.report.chart import CELL_COLOURS, CONTOURS, HEIGHT_COLOURS, Chart, HeightMap, Line
from gradrace.report.drawn_race import DrawnRace
from gradrace.report.height_maps import height_at
from gradrace.report.live import live
from gradrace.report.loss_charts import held_out_charts, loss_chart
from gradrace.report.maps import Maps
from gradrace.report.page_data import as_json
from gradrace.report.page_words import page_words
from gradrace.report.picture_options import PictureOptions
from gradrace.report.rate_charts import rate_chart
from gradrace.report.settings_charts import settings_charts
from gradrace.report.step_charts import frequency_charts, step_charts
from gradrace.report.views import frame_times, with_limits

_FRAMES = 160

# Charts, by the id of the page's section that shows them.
Sections = dict[str, list[Chart]]


@dataclass(frozen=True)
class PageText:
    """The words of a report."""

    title: str
    conclusion: Sequence[str] = ()
    background: Sequence[str] = ()
    # The ranking's heading, and its rows under their titles.
    heading: Sequence[str] = ()
    sections: Sequence[tuple[str, Sequence[Sequence[str]]]] = ()
    command: str = ""
    # A sentence, and the command or the code that it introduces.
    advice: tuple[str, str] | None = None
    findings: Sequence[str] = ()
    # A table that belongs to the model.
    parameters: Sequence[Sequence[str]] = ()
    # The meanings of the words in the ranking.
    words: Mapping[str, str] = field(default_factory=dict)


@np.errstate(all="ignore")
def page(race: DrawnRace, options: PictureOptions, text: PageText) -> str:
    """Returns the HTML of a race's page."""
    outcome, maps, one_rate = race.outcome, _maps(race, options), None
    groups = _comparisons(race, options)
    # The reader can switch between modes: each entrant at its best rate, or all at one rate.
    modes = [_loss_section(race, race.shown, options)]
    if maps:
        modes[0] |= _map_sections(maps, maps.paths.runs)
        runs = maps.paths.at_one_rate
        if runs and runs != maps.paths.runs:
            one_rate = number(runs[0].rate)
            modes.append(_loss_section(race, runs, options) | _map_sections(maps, runs))
        groups |= {
            "four": teaching_charts.rate_examples(maps),
            "step": teaching_charts.one_step(maps),
        }
    animated = [chart for mode in modes for charts in mode.values() for chart in charts]
    data = {
        "modes": modes,
        "groups": groups,
        "times": frame_times(animated, _FRAMES),
        "live": maps and live(maps),
        "unit": outcome.ranking.budget.unit,
    }
    return html_of(
        text,
        data,
        caveat=maps and maps.plane and maps.plane.caveat,
        one_rate=one_rate,
        network=bool(outcome.network),
        tuned=not outcome.diagnosis.unbounded,
        signs=glossary.signs_in(run.setup.optimizer for run in race.shown),
        entrants=[
            (race.label(run), race.style(run), run.setup.optimizer, _gradient_source(race, run))
            for run in race.shown
        ],
    )


def html_of(text: PageText, data: dict[str, Any], **more: Any) -> str:
    """Fills in the page's template. With `served`, the result is the page of `gradrace play`."""
    data = {"modes": [{}], "groups": {}, "times": [0], "live": None} | data
    data |= {"colours": HEIGHT_COLOURS, "cellColours": CELL_COLOURS, "contours": CONTOURS}
    data["words"] = words = page_words()
    parts = [*data["groups"].items(), *data["modes"][0].items(), ("live", data["live"])]
    assets = files("gradrace.report") / "assets"
    scripts = ["charts.js", "page.js", "runs.js", "board.js", "zoom.js", "live.js"]
    if "served" in more:
        scripts.append("play.js")
    template = jinja2.Template((assets / "page.html").read_text("utf-8"), autoescape=True)
    html: str = template.render(
        story=text,
        words=words,
        language=language(),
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
    return html


def _maps(race: DrawnRace, options: PictureOptions) -> Maps | None:
    """Returns the race's maps. They get the user's limits, unless those are for another view."""
    if options.view in ("loss", "rates"):
        options = replace(options, xlim=None, ylim=None)
    return Maps(race, race.paths, options) if race.paths else None


def _comparisons(race: DrawnRace, options: PictureOptions) -> Sections:
    """Returns the sections that need no paths, and that stand still as the race is played."""
    trials = {(run.setup, run.rate) for run in race.outcome.records}
    has_several_rates = len(trials) > len({setup for setup, _ in trials})
    rates = [rate_chart(race)] if has_several_rates else []
    if options.view == "rates":
        rates = [with_limits(chart, options) for chart in rates]
    return {
        "rates": rates,
        "settings": settings_charts(race),
        "frequency": frequency_charts(race),
        "held": held_out_charts(race),
    }


def _loss_section(race: DrawnRace, runs: Sequence[Record], options: PictureOptions) -> Sections:
    chart = loss_chart(race, runs)
    return {"loss": [with_limits(chart, options) if options.view == "loss" else chart]}


def _map_sections(maps: Maps, runs: Sequence[Record]) -> Sections:
    overview = maps.overview(runs)
    sections = {
        "paths": overview,
        "alone": maps.each_alone(runs),
        "sizes": step_charts(maps.race, maps.problem, runs),
    }
    if height_map := overview[0].height_map:
        sections["surface"] = [_as_surface(overview[0], height_map)]
    return sections


def _as_surface(chart: Chart, height_map: HeightMap) -> Chart:
    """Returns a map in three dimensions. Its markers become lines, since those have heights."""
    lines = list(chart.lines)
    for points in chart.points:
        heights = height_at(height_map, np.array([points.x, points.y]))
        lines.append(Line(points.x, points.y, points.style, width=0, heights=heights))
    return replace(chart, as_surface=True, lines=lines, points=[])


def _gradient_source(race: DrawnRace, run: Record) -> str:
    """Says where the gradient in a rule's formula comes from."""
    rows = race.problem.batch_rows(run.setup.batch_size)
    if not rows:
        return say("g is noisy") if run.setup.batch_size else ""
    if rows < race.problem.rows:
        return say("g from {rows:# rows}", rows=rows)
    return say("g from all rows")
