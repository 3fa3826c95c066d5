"""Writes a report in the form that its name asks for, or draws on a user's axes."""

import warnings
from pathlib import Path
from typing import Any

from gradrace.base.errors import InputError
from gradrace.base.files import replacing
from gradrace.report.chart import Chart

# Without dates and random names, the same race gives the same file.
_NO_DATES = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}
_SETTINGS: dict[Any, Any] = {"pdf.fonttype": 42, "svg.hashsalt": "gradrace"}


def save_page(text: str, path: Path) -> None:
    """Writes a page's HTML."""
    with replacing(path) as draft:
        draft.write_text(text, "utf-8", "replace")


def save_figure(charts: list[Chart], title: str, unit: str, path: Path) -> None:
    """Writes the charts as one picture. A GIF counts its time in `unit`: steps or epochs."""
    from matplotlib import rc_context

    from gradrace.report.animation import save_animation
    from gradrace.report.figure import new_figure

    form = path.suffix.lower().removeprefix(".")
    with replacing(path) as draft, rc_context(_SETTINGS), warnings.catch_warnings():
        # `fonts.py` has already warned once, and named a font to install.
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        if form == "gif":
            save_animation(charts, title, unit, draft)
        else:
            figure, _ = new_figure(charts, title)
            figure.savefig(draft, format=form, dpi=200, metadata=_NO_DATES.get(form))


def plot(chart: Chart, ax: Any) -> Any:
    """Draws a chart on the user's Matplotlib axes, or on new ones, and returns them."""
    from gradrace.report.figure import add_legend, draw

    if ax is None:
        from matplotlib import pyplot

        figure = pyplot.figure(figsize=(7.5, 5.5), layout="constrained")
        ax = figure.add_subplot(projection="3d" if chart.as_surface else None)
    if chart.as_surface != (getattr(ax, "name", "") == "3d"):
        raise InputError('the surface view, and no other, needs axes with projection="3d".')
    draw(chart, ax)
    add_legend([chart], ax, fontsize=8, framealpha=0.85)
    return ax
