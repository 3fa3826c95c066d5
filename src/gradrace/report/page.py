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
from gradrace.problems.problem import Problem
from gradrace.racing.finishes import Finish
from gradrace.report import curves, lessons
from gradrace.report.chart import CONTOURS, GROUND, Chart, Field, Line
from gradrace.report.frequency import frequency_chart
from gradrace.report.ground import height_at
from gradrace.report.maps import Atlas
from gradrace.report.options import Look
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


@np.errstate(all="ignore")
def page(subject: Subject, look: Look, story: Story, more: Sequence[Chart] = ()) -> str:
    """`more` is shown straight after the conclusion."""
    groups: dict[str, list[Chart]] = {"more": list(more), "rates": []}
    if len({(run.entrant, run.rate) for run in subject.diagnosis.runs}) > len(subject.styles):
        groups["rates"].append(curves.rate_chart(subject))
    groups["frequency"] = [chart] if (chart := frequency_chart(subject)) else []
    groups["held"] = curves.held_out_charts(subject)
    modes = [{"loss": [curves.loss_chart(subject, subject.shown)]}]
    atlas, one_rate = Atlas(subject, look) if subject.traced else None, None
    if atlas:
        rate, together = subject.at_one_rate()
        modes[0] |= _maps(atlas, subject.traced)
        if together and together != subject.traced:
            one_rate = number(rate)
            modes.append({"loss": [curves.loss_chart(subject, together)], **_maps(atlas, together)})
        groups |= {
            "alone": atlas.each_alone(subject.traced),
            "four": lessons.four_rates(atlas),
            "sizes": curves.step_charts(subject),
            "step": lessons.one_step(atlas),
        }
    grounds: dict[Field, int] = {}
    data = {
        "modes": _plain(modes, grounds),
        "groups": _plain(groups, grounds),
        "grounds": [_ground(ground) for ground in grounds],
        "times": frame_times([c for mode in modes for own in mode.values() for c in own], _FRAMES),
        "unit": subject.judge.budget.unit.removesuffix("s"),
        "colours": GROUND,
        "contours": CONTOURS,
    }
    assets = files("gradrace.report") / "assets"
    template = jinja2.Template((assets / "page.html").read_text("utf-8"), autoescape=True)
    text: str = template.render(
        story=story,
        has={name for each in (groups, modes[0]) for name, charts in each.items() if charts},
        caveat=atlas and atlas.plane and atlas.plane.caveat,
        one_rate=one_rate,
        dropped=subject.facts.get("dropped"),
        tuned=not subject.facts.get("unbounded"),
        entrants=[(run.entrant, subject.styles[run.entrant.label]) for run in subject.shown],
        gradients={run.entrant.label: _gradient(subject.problem, run) for run in subject.shown},
        # With no < left in it, the data cannot end its script element.
        data=json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", r"\u003c"),
        css=(assets / "page.css").read_text("utf-8"),
        scripts=[
            (files("plotly") / "package_data" / "plotly.min.js").read_text("utf-8"),
            *((assets / name).read_text("utf-8") for name in ("charts.js", "page.js")),
        ],
    )
    return text


def _gradient(problem: Problem, run: Finish) -> str:
    batch = problem.fixed_batch or run.entrant.batch_size
    if not problem.rows:
        return "g is noisy" if batch else ""
    return f"g from {counted(batch, 'rows') if batch else 'all rows'}"


def _maps(atlas: Atlas, runs: Sequence[Finish]) -> dict[str, list[Chart]]:
    paths, fitted = atlas.chart(paths_title(atlas), runs), atlas.fitted_lines(runs)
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
    }
