"""Draws charts with Matplotlib, without pyplot and without touching its settings."""

import io
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from matplotlib import patheffects, rc_context
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from gradrace.base.messages import say
from gradrace.report.chart import (
    CELL_COLOURS,
    CONTOURS,
    GREY,
    HEIGHT_COLOURS,
    INK,
    PALE_GREY,
    WHITE,
    Axis,
    Bars,
    Chart,
    HeightMap,
    Line,
    Points,
    Style,
)
from gradrace.report.fonts import MissingFontWarning, text_style
from gradrace.report.height_maps import height_at

# Shows a line as it is at some time of the race, and returns the artists that changed.
Player = Callable[[float], list[Any]]

_DASHES = {"solid": "-", "dash": (0, (4, 1.8)), "dot": (0, (1.2, 1.3)), "dashdot": "-."}
_MARKERS = {"circle": "o", "square": "s", "diamond": "D", "triangle": "^"}
_MARKERS |= {"star": "*", "cross": "X", "down": "v"}
_COLOURS = LinearSegmentedColormap.from_list("heights", HEIGHT_COLOURS)
# In inches.
_CHART_WIDTH, _CHART_HEIGHT = 5.4, 4.7
MARKER_ZORDER = 5
_LONGEST_LABEL, _LONGEST_BAR_LABEL = 40, 22
# In inches. On a phone such a chart keeps about its size.
_PAGE_CHART_SIZE = 4.0, 3.1
_PAGE_SETTINGS: dict[Any, Any] = {"svg.fonttype": "none", "svg.hashsalt": "gradrace"}
_SVG_METADATA = "Creator", "Date", "Format", "Type"
_MOST_LARGE_IN_A_ROW, _MOST_SMALL_IN_A_ROW = 3, 11


def _short(text: str, most: int = _LONGEST_LABEL) -> str:
    """Returns the text on one line, cut to at most so many characters."""
    shown = "".join(c if c.isprintable() else " " for c in text)
    # The middle goes, since names that begin alike often differ only at their ends.
    end = most // 3
    return shown if len(shown) <= most else f"{shown[: most - end - 1]}…{shown[-end:]}"


def new_figure(charts: Sequence[Chart], title: str) -> tuple[Figure, list[Player]]:
    """Returns a figure with the large charts above the thumbnails, and its lines' players."""
    large = [chart for chart in charts if not chart.small]
    small = [chart for chart in charts if chart.small]
    rows, columns = _grid_shape(len(large), _MOST_LARGE_IN_A_ROW)
    small_rows, small_columns = _grid_shape(len(small), _MOST_SMALL_IN_A_ROW)
    width = _CHART_WIDTH * max(columns, 1.35) * (0.85 if columns > 2 else 1)
    large_height = _CHART_HEIGHT * rows**0.7
    small_height = small_rows * (min(width / small_columns, 1.6) + 0.3)
    figure = Figure((width, large_height + small_height + 0.9), layout="constrained")
    FigureCanvasAgg(figure)
    parts: Any = [figure]
    if small:
        parts = figure.subfigures(2, height_ratios=[large_height, small_height])
    players = []
    for index, chart in enumerate(large, 1):
        projection = "3d" if chart.as_surface else None
        players += draw(chart, parts[0].add_subplot(rows, columns, index, projection=projection))
    for index, chart in enumerate(small, 1):
        players += draw(chart, parts[-1].add_subplot(small_rows, small_columns, index))
    sharing = [chart for chart in large if not chart.caption]
    add_legend(sharing, figure, loc="outside lower center", ncols=int(width / 1.5))
    figure.suptitle(_short(title, int(width * 10)), **text_style(title, fontsize=13))
    return figure, players


def _grid_shape(count: int, most_in_a_row: int) -> tuple[int, int]:
    """Returns the fewest rows that hold so many charts, and the columns that they then need."""
    rows = math.ceil(count / most_in_a_row)
    return rows, math.ceil(count / rows) if rows else 1


def add_legend(charts: Sequence[Chart], holder: Any, **options: Any) -> None:
    """Adds one legend for all the charts to `holder`, which is a figure or axes."""
    entries = _legend_entries(charts)
    if not entries:
        return
    longest = min(max(map(len, entries)), _LONGEST_LABEL)
    options["ncols"] = max(int(options.get("ncols", 1) * min(11 / longest, 1)), 1)
    # Labels are set afterwards, because Matplotlib drops one that begins with an underscore.
    legend = holder.legend(entries.values(), ["x"] * len(entries), handlelength=2.8, **options)
    legend.set_frame_on(not isinstance(holder, Figure))
    for text, label in zip(legend.get_texts(), entries, strict=True):
        text.set(text=_short(label), **text_style(label))


def _legend_entries(charts: Sequence[Chart]) -> dict[str, Line2D]:
    """Returns a sample for each label: first of the lines and arrows, and then of the markers."""
    entries: dict[str, Line2D] = {}
    for chart in charts:
        for line in chart.lines:
            # An entrant's line always has its marker, and another only if some points share it.
            is_shared = any(points.style == line.style for points in chart.points)
            size = 5 if line.dots or (is_shared if chart.legend else not chart.caption) else 0
            sample = Line2D([], [], **_stroke(line.style, 1.8), **_dot(line.style, size))
            entries.setdefault(line.label, sample)
        for arrow in chart.arrows:
            entries.setdefault(arrow.label, Line2D([], [], color=arrow.colour, linewidth=2.2))
        if bars := chart.bars:
            for name, colour in zip(bars.names, bars.colours, strict=False):
                entries.setdefault(name, Line2D([], [], color=colour, linewidth=6))
    for points in (points for chart in charts for points in chart.points if not points.note):
        style = points.style if _is_data(points) else Style(WHITE, marker=points.style.marker)
        entries.setdefault(points.label, Line2D([], [], linestyle="", **_dot(style, 9, INK)))
    entries.pop("", None)
    return entries


def draw(chart: Chart, ax: Any) -> list[Player]:
    """Draws a chart on the axes, and returns a player for each line that moves."""
    if chart.small:
        title = "\n".join(_short(line, 12) for line in chart.title_lines)
        ax.set_title(title, **text_style(title, fontsize=9))
        ax.set(xlim=chart.x.limits, ylim=chart.y.limits, xticks=[], yticks=[])
    else:
        title = "\n".join(_short(line, 70) for line in (chart.title, chart.caption) if line)
        ax.set_title(title, **text_style(title, fontsize=11))
        _draw_axis(chart.x, "x", ax)
        _draw_axis(chart.y, "y", ax)
    if chart.as_surface and chart.height_map:
        _draw_surface(chart, chart.height_map, ax)
        return []
    if chart.equal_axes:
        ax.set_aspect("equal")
    _draw_background(chart, ax)
    players = [_draw_line(line, ax, 0.7 if chart.small else 1) for line in chart.lines]
    for points in chart.points:
        _draw_points(points, ax, chart.small)
    for arrow in chart.arrows:
        shape = {"arrowstyle": "-|>", "color": arrow.colour, "lw": 2.2, "shrinkA": 0, "shrinkB": 0}
        ax.annotate("", arrow.head, arrow.tail, arrowprops={**shape, "mutation_scale": 16})
    if chart.bars:
        _draw_bars(chart.bars, ax)
    if chart.bars and chart.bars.names:
        # Stacked bars fill the axes, so their legend goes below.
        below = {"loc": "upper center", "bbox_to_anchor": (0.5, -0.14)}
        add_legend([chart], ax, fontsize=9, ncols=3, **below)
    elif chart.caption:
        add_legend([chart], ax, fontsize=9, framealpha=0.85)
    return [player for player in players if player]


def inline_svg(chart: Chart) -> str:
    """Returns the chart as an element of a page, which shows its title and its caption itself."""
    figure, text = Figure(_PAGE_CHART_SIZE, layout="constrained"), io.StringIO()
    with rc_context(_PAGE_SETTINGS), warnings.catch_warnings():
        # The text stays text, so the browser's fonts draw it.
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        warnings.simplefilter("ignore", MissingFontWarning)
        draw(chart, ax := figure.add_subplot())
        ax.set_title("")
        figure.savefig(text, format="svg", metadata=dict.fromkeys(_SVG_METADATA))
    return text.getvalue()[text.getvalue().index("<svg") :]


def _draw_bars(bars: Bars, ax: Any) -> None:
    places, starts = np.arange(len(bars.labels)), bars.starts
    for start, end, colour in zip(starts.T, bars.ends.T, bars.colours, strict=True):
        ax.barh(places, end - start, 0.7, start, color=colour)
    if bars.errors is not None:
        ax.errorbar(bars.ends[:, -1], places, xerr=bars.errors, fmt="none", color=INK, linewidth=1)
    labels = [_short(label, _LONGEST_BAR_LABEL) for label in bars.labels]
    ax.set_yticks(places, labels, **text_style("".join(labels)))
    ax.axvline(bars.origin, color=GREY, linewidth=0.8)
    ax.grid(False, axis="y")


def _draw_axis(axis: Axis, name: str, ax: Any) -> None:
    """Sets up the axis that `name` gives as x or y."""
    getattr(ax, f"set_{name}label")(_short(axis.title, 70), **text_style(axis.title))
    if axis.log:
        ax.set(**{f"{name}scale": "log"})
    elif name == "x" and max(map(abs, axis.limits)) >= 1e4:
        # Matplotlib takes every label to be short, so long numbers would run together.
        ax.locator_params("x", nbins=5)
    if axis.ticks:
        labels = [_short(label, 16) for label in axis.ticks.values()]
        getattr(ax, f"set_{name}ticks")(list(axis.ticks), labels, **text_style("".join(labels)))
    ax.set(**{f"{name}lim": axis.limits})


def _draw_background(chart: Chart, ax: Any) -> None:
    if chart.height_map:
        _draw_height_map(chart.height_map, ax, chart.small)
    elif chart.counts is not None:
        _draw_counts(chart.counts, ax)
    else:
        ax.grid(color="#e6e9ed", linewidth=0.7)
        ax.set_axisbelow(True)
        ax.spines[["top", "right"]].set_visible(False)


def _is_data(points: Points) -> bool:
    """Returns whether the points are rows of data, which are smaller than any other marker."""
    return points.size < 7 and not points.note


def _draw_points(points: Points, ax: Any, small: bool) -> None:
    # Data lies below the curves, and other markers above the paths.
    zorder = 1.5 if _is_data(points) else MARKER_ZORDER
    edge = INK if points.style.colour == WHITE else "white"
    dot = _dot(points.style, points.size * (0.65 if small else 1), edge)
    if points.errors is not None:
        bars = {"color": points.style.colour, "linewidth": 0.9, "capsize": 2, "zorder": zorder}
        ax.errorbar(points.x, points.y, points.errors, fmt="none", **bars)
    ax.plot(points.x, points.y, linestyle="", zorder=zorder, **dot)
    if points.note and not small:
        halo = [patheffects.withStroke(linewidth=2.5, foreground="white")]
        style = {"ha": "center", "path_effects": halo, "zorder": 7}
        at = points.x[0], points.y[0]
        style = text_style(points.note, **style)
        ax.annotate(points.note, at, (0, 9), textcoords="offset points", **style)


def _stroke(style: Style, width: float) -> dict[str, Any]:
    """Returns Matplotlib's keywords for a line."""
    dashes = _DASHES[style.dash] if width else ""
    return {"color": style.colour, "linestyle": dashes, "linewidth": width}


def _dot(style: Style, size: float, edge: str = "white") -> dict[str, Any]:
    """Returns Matplotlib's keywords for a marker."""
    if style.marker == "ring":
        colour = INK if edge == INK else style.colour
        return {"marker": "o", "markersize": size, "markerfacecolor": "none", "color": colour}
    edge_width = 0.4 if size > 4 else 0
    return {
        "marker": _MARKERS[style.marker],
        "markersize": size,
        "markerfacecolor": style.colour,
        "markeredgecolor": edge,
        "markeredgewidth": 1.0 if edge == INK else edge_width,
    }


def _draw_height_map(height_map: HeightMap, ax: Any, small: bool) -> None:
    levels, grid = np.linspace(0, 1, CONTOURS + 1), (height_map.x, height_map.y, height_map.heights)
    if height_map.cells:
        colours = LinearSegmentedColormap.from_list("cells", CELL_COLOURS)
        filled = ax.pcolormesh(*grid, cmap=colours, vmin=0, vmax=1, rasterized=True)
    else:
        filled = ax.contourf(*grid, np.concatenate([[-1e-9], levels[1:]]), cmap=_COLOURS)
    if small:
        ax.spines[:].set_color(PALE_GREY)
        return
    if not height_map.cells and np.nanmax(height_map.heights, initial=0) > levels[1]:
        ax.contour(*grid, levels[1:-1], colors=GREY, linewidths=0.45, alpha=0.7)
    bar = ax.figure.colorbar(filled, ax=ax, fraction=0.035, pad=0.015, aspect=30)
    bar.set_ticks(list(height_map.ticks), labels=list(height_map.ticks.values()), fontsize=8)
    bar.outline.set_visible(False)


def _draw_counts(counts: Any, ax: Any) -> None:
    ax.imshow(counts, cmap="Blues", vmin=0, vmax=1.6 * counts.max(), aspect="auto")
    ax.tick_params("x", labelrotation=45 if len(counts) > 5 else 0)
    for (row, column), count in np.ndenumerate(counts):
        if count or len(counts) <= 5:
            ax.text(column, row, count, ha="center", va="center", size=min(11, 130 / len(counts)))


def _draw_line(line: Line, ax: Any, scale: float) -> Player | None:
    """Draws a line as it is at the end of the race, and returns its player if it moves."""
    if line.band:
        ax.fill_between(line.x, *line.band, color=line.style.colour, alpha=0.15, linewidth=0)
    dots = _dot(line.style, 3.6 * scale) if line.dots else {}
    x, y = (np.atleast_2d(values)[-1] for values in (line.x, line.y))
    (trail,) = ax.plot(x, y, alpha=0.9, **_stroke(line.style, line.width * scale), **dots)
    if (times := line.times) is None:
        return None
    size = 0 if line.sweeps else 7 * scale
    (head,) = ax.plot(x[-1:], y[-1:], zorder=4, **_dot(line.style, size))

    def play(time: float) -> list[Any]:
        count = max(int(np.searchsorted(times, time, side="right")), 1)
        if line.sweeps:
            trail.set_data(np.broadcast_to(line.x, line.y.shape)[count - 1], line.y[count - 1])
        else:
            trail.set_data(line.x[:count], line.y[:count])
            head.set_data(line.x[count - 1 : count], line.y[count - 1 : count])
        return [trail, head]

    return play


def _draw_surface(chart: Chart, height_map: HeightMap, ax: Any) -> None:
    ax.computed_zorder = False
    x, y = np.meshgrid(height_map.x, height_map.y)
    mesh = {"rcount": 60, "ccount": 60, "edgecolor": "#8795a466", "linewidth": 0.25}
    ax.plot_surface(x, y, height_map.heights, cmap=_COLOURS, alpha=0.9, **mesh)
    for line in chart.lines:
        ax.plot(line.x, line.y, line.heights, zorder=3, **_stroke(line.style, line.width))
    for points in chart.points:
        z = height_at(height_map, np.array([points.x, points.y]))
        dot = _dot(points.style, points.size, INK)
        ax.plot(points.x, points.y, z, linestyle="", zorder=4, **dot)
    ax.set_zticks(list(height_map.ticks), list(height_map.ticks.values()))
    ax.set_zlabel(say("loss"), **text_style(say("loss")))
    ax.set(zlim=(0, 1))
    ax.view_init(elev=42, azim=-62)
    for axis in (ax.xaxis, ax.yaxis):
        axis.get_major_locator().set_params(nbins=5)
