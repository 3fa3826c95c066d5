"""Draws charts with Matplotlib, without pyplot and without touching its settings."""

import contextlib
import warnings
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import font_manager, patheffects, rcParams
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.ft2font import FT2Font
from matplotlib.lines import Line2D
from PIL import Image

from gradrace.report.chart import CELLS, CONTOURS, GREY, GROUND, INK, Chart, Field, Line, Style
from gradrace.report.ground import height_at
from gradrace.report.views import frame_times

# Shows a line as far as a time.
Player = Callable[[float], list[Any]]

_DASHES = {"solid": "-", "dash": (0, (4, 1.8)), "dot": (0, (1.2, 1.3)), "dashdot": "-."}
_MARKERS = {"circle": "o", "square": "s", "diamond": "D", "triangle": "^"}
_MARKERS |= {"star": "*", "cross": "X", "down": "v"}
_COLOURS = LinearSegmentedColormap.from_list("ground", GROUND)
_PANEL = (5.4, 4.7)
_LONGEST_LABEL = 40
_MOST_LARGE_IN_A_ROW, _MOST_IN_A_ROW = 3, 11


def as_text(text: str, **style: Any) -> dict[str, Any]:
    """Keywords under which a user's words are neither mathematics nor missing letters."""
    return {"parse_math": False, "usetex": False, "fontfamily": families_for(text), **style}


def _short(text: str, most: int = _LONGEST_LABEL) -> str:
    shown = "".join(c if c.isprintable() else " " for c in text)
    return shown if len(shown) <= most else f"{shown[: most - 1]}…"


def new_figure(charts: Sequence[Chart], title: str) -> tuple[Figure, list[Player]]:
    large = [chart for chart in charts if not chart.small]
    small = [chart for chart in charts if chart.small]
    tiers = -(-len(large) // _MOST_LARGE_IN_A_ROW)
    columns = -(-len(large) // tiers)
    width = _PANEL[0] * max(columns, 1.35) * (0.85 if columns > 2 else 1)
    rows = -(-len(small) // _MOST_IN_A_ROW)
    across = -(-len(small) // rows) if small else 1
    heights = [_PANEL[1] * tiers**0.7, *[min(width / across, 1.6) + 0.3] * rows]
    figure = Figure((width, sum(heights) + 0.9), layout="constrained")
    FigureCanvasAgg(figure)
    ratios = [heights[0], sum(heights[1:])]
    strips: Any = figure.subfigures(2, height_ratios=ratios) if small else [figure]
    players = []
    for place, chart in enumerate(large, 1):
        kind = "3d" if chart.as_surface else None
        players += draw(chart, strips[0].add_subplot(tiers, columns, place, projection=kind))
    for place, chart in enumerate(small, 1):
        players += draw(chart, strips[-1].add_subplot(rows, across, place))
    add_legend(large, figure, loc="outside lower center", ncols=int(width / 1.5))
    figure.suptitle(_short(title, int(width * 10)), **as_text(title, fontsize=13))
    return figure, players


def add_legend(charts: Sequence[Chart], holder: Any, **options: Any) -> None:
    entries: dict[str, Line2D] = {}
    for chart in charts:
        for line in chart.lines:
            sample = Line2D([], [], **_stroke(line.style, 1.8), **_dot(line.style, 5))
            entries.setdefault(line.label, sample)
        for arrow in chart.arrows:
            entries.setdefault(arrow.label, Line2D([], [], color=arrow.colour, linewidth=2.2))
    for points in (points for chart in charts for points in chart.points if not points.note):
        style = points.style if points.size < 7 else Style("#ffffff", marker=points.style.marker)
        entries.setdefault(points.label, Line2D([], [], linestyle="", **_dot(style, 9, INK)))
    entries.pop("", None)
    if entries:
        longest = min(max(map(len, entries)), _LONGEST_LABEL)
        options["ncols"] = max(int(options.get("ncols", 1) * min(11 / longest, 1)), 1)
        # Labels are set afterwards, because Matplotlib drops one that begins with an underscore.
        legend = holder.legend(entries.values(), ["x"] * len(entries), handlelength=2.8, **options)
        legend.set_frame_on(not isinstance(holder, Figure))
        for text, label in zip(legend.get_texts(), entries, strict=True):
            text.set(text=_short(label), **as_text(label))


def draw(chart: Chart, ax: Any) -> list[Player]:
    lines = [_short(part, 12) for part in chart.title.rsplit(", ", 1)]
    title = "\n".join(lines) if chart.small else _short(chart.title, 70)
    ax.set_title(title, **as_text(title, fontsize=9 if chart.small else 11))
    for name, axis in (("x", chart.x), ("y", chart.y)):
        if chart.small:
            ax.set(**{f"{name}lim": axis.limits, f"{name}ticks": []})
            continue
        getattr(ax, f"set_{name}label")(_short(axis.title), **as_text(axis.title))
        if axis.log:
            ax.set(**{f"{name}scale": "log"})
        elif name == "x" and max(map(abs, axis.limits)) >= 1e5:
            # Matplotlib takes every label to be short, so long numbers would run together.
            ax.locator_params("x", nbins=5)
        if axis.ticks:
            labels = [_short(label, 16) for label in axis.ticks.values()]
            getattr(ax, f"set_{name}ticks")(list(axis.ticks), labels, **as_text("".join(labels)))
        ax.set(**{f"{name}lim": axis.limits})
    if chart.as_surface and chart.ground:
        _draw_surface(chart, chart.ground, ax)
        return []
    if chart.ground:
        _draw_ground(chart.ground, ax, chart.small)
    elif chart.counts is not None:
        _draw_counts(chart.counts, ax)
    else:
        ax.grid(color="#e6e9ed", linewidth=0.7)
        ax.set_axisbelow(True)
        ax.spines[["top", "right"]].set_visible(False)
    scale = 0.7 if chart.small else 1
    players = [player for line in chart.lines if (player := _draw_line(line, ax, scale))]
    for points in chart.points:
        # Data lies below the curves, and landmarks above the paths.
        level = 5 if points.size >= 7 or points.note else 1.5
        edge = INK if points.style.colour == "#ffffff" else "white"
        dot = _dot(points.style, points.size * (0.65 if chart.small else 1), edge)
        ax.plot(points.x, points.y, linestyle="", zorder=level, **dot)
        if points.note and not chart.small:
            halo = [patheffects.withStroke(linewidth=2.5, foreground="white")]
            at = points.x[0], points.y[0]
            style = {"ha": "center", "path_effects": halo, "zorder": 7}
            ax.annotate(points.note, at, (0, 9), textcoords="offset points", **style)
    for arrow in chart.arrows:
        shape = {"arrowstyle": "-|>", "color": arrow.colour, "lw": 2.2, "shrinkA": 0, "shrinkB": 0}
        ax.annotate("", arrow.head, arrow.tail, arrowprops={**shape, "mutation_scale": 16})
    return players


def _stroke(style: Style, width: float) -> dict[str, Any]:
    dashes = _DASHES[style.dash] if width else ""
    return {"color": style.colour, "linestyle": dashes, "linewidth": width}


def _dot(style: Style, size: float, edge: str = "white") -> dict[str, Any]:
    if style.marker == "ring":
        colour = INK if edge == INK else style.colour
        return {"marker": "o", "markersize": size, "markerfacecolor": "none", "color": colour}
    return {
        "marker": _MARKERS[style.marker],
        "markersize": size,
        "markerfacecolor": style.colour,
        "markeredgecolor": edge,
        "markeredgewidth": 1.0 if edge == INK else 0.4 if size > 4 else 0,
    }


def _draw_ground(ground: Field, ax: Any, small: bool) -> None:
    levels, grid = np.linspace(0, 1, CONTOURS + 1), (ground.x, ground.y, ground.heights)
    if ground.cells:
        colours = LinearSegmentedColormap.from_list("cells", CELLS)
        filled = ax.pcolormesh(*grid, cmap=colours, vmin=0, vmax=1, rasterized=True)
    else:
        filled = ax.contourf(*grid, np.concatenate([[-1e-9], levels[1:]]), cmap=_COLOURS)
    if small:
        ax.spines[:].set_color("#c9ced4")
        return
    if not ground.cells and np.nanmax(ground.heights, initial=0) > levels[1]:
        ax.contour(*grid, levels[1:-1], colors=GREY, linewidths=0.45, alpha=0.7)
    bar = ax.figure.colorbar(filled, ax=ax, fraction=0.035, pad=0.015, aspect=30)
    bar.set_ticks(list(ground.ticks), labels=list(ground.ticks.values()), fontsize=8)
    bar.outline.set_visible(False)


def _draw_counts(counts: Any, ax: Any) -> None:
    ax.imshow(counts, cmap="Blues", vmin=0, vmax=1.6 * counts.max(), aspect="auto")
    ax.tick_params("x", labelrotation=45 if len(counts) > 5 else 0)
    for (row, column), count in np.ndenumerate(counts):
        if count or len(counts) <= 5:
            ax.text(column, row, count, ha="center", va="center", size=min(11, 130 / len(counts)))


def _draw_line(line: Line, ax: Any, scale: float) -> Player | None:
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


def _draw_surface(chart: Chart, ground: Field, ax: Any) -> None:
    ax.computed_zorder = False
    x, y = np.meshgrid(ground.x, ground.y)
    mesh = {"rcount": 60, "ccount": 60, "edgecolor": "#8795a466", "linewidth": 0.25}
    ax.plot_surface(x, y, ground.heights, cmap=_COLOURS, alpha=0.9, **mesh)
    for line in chart.lines:
        ax.plot(line.x, line.y, line.heights, zorder=3, **_stroke(line.style, line.width))
    for points in chart.points:
        z = height_at(ground, np.array([points.x, points.y]))
        dot = _dot(points.style, points.size, INK)
        ax.plot(points.x, points.y, z, linestyle="", zorder=4, **dot)
    ax.set_zticks(list(ground.ticks), list(ground.ticks.values()))
    ax.set(zlabel="loss", zlim=(0, 1))
    ax.view_init(elev=42, azim=-62)
    for axis in (ax.xaxis, ax.yaxis):
        axis.get_major_locator().set_params(nbins=5)


_LIKELY = ("cjk", "wqy", "msyh", "simhei", "pingfang", "hiragino", "heiti", "sourcehan", "unicode")


def families_for(text: str) -> list[str]:
    usual = font_manager.get_font(font_manager.findfont(font_manager.FontProperties()))
    missing = {c for c in text if c.isprintable() and not usual.get_char_index(ord(c))}
    extra = _family_with("".join(sorted(missing))) if missing else []
    return [*rcParams["font.family"], *extra]


@cache
def _family_with(letters: str) -> list[str]:
    """Asks the system, since Matplotlib's own list is as old as its first use."""
    paths = sorted(font_manager.findSystemFonts(), key=_rank)
    best, found = 0, []
    for path in paths:
        with contextlib.suppress(OSError, RuntimeError, NotImplementedError):
            font = FT2Font(path)
            if (count := sum(bool(font.get_char_index(ord(c))) for c in letters)) > best:
                font_manager.fontManager.addfont(path)
                best, found = count, [font.family_name]
        if best == len(letters):
            return found
    _say_once()
    return found


def _rank(path: str) -> tuple[bool, bool, str]:
    name = path.lower()
    return not any(hint in name for hint in _LIKELY), "bold" in name or "serif" in name, name


@cache
def _say_once() -> None:
    warnings.warn(
        "No installed font has all the letters in this figure. For Chinese, install Noto Sans CJK "
        "(on Debian or Ubuntu: apt install fonts-noto-cjk).",
        stacklevel=2,
    )


_FRAMES = 80
_DOTS_PER_INCH = 90
_FRAME_MS, _PAUSE_MS = 90, 2000


def save_animation(charts: list[Chart], title: str, unit: str, path: Path) -> None:
    figure, players = new_figure(charts, title)
    figure.set_dpi(_DOTS_PER_INCH)
    canvas: Any = figure.canvas
    clock = figure.text(0.99, 0.985, "", ha="right", va="top", animated=True, in_layout=False)
    for artist in (artist for play in players for artist in play(0)):
        artist.set_animated(True)
    landmarks = [line for ax in figure.axes for line in ax.lines if line.get_zorder() >= 5]
    canvas.draw()
    background, frames = canvas.copy_from_bbox(figure.bbox), []
    for time in frame_times(charts, _FRAMES):
        canvas.restore_region(background)
        count = f"{time:,.0f}" if time >= 10 or time.is_integer() else f"{time:.2f}"
        clock.set_text(f"{unit.removesuffix('s')} {count}")
        moved = [artist for play in players for artist in play(time)]
        for artist in sorted([*moved, *landmarks, clock], key=lambda each: each.get_zorder()):
            figure.draw_artist(artist)
        frames.append(Image.fromarray(np.asarray(canvas.buffer_rgba())[..., :3].copy()))
    # With one palette for all frames, each stores only what changed.
    palette = frames[-1].quantize(255, Image.Quantize.MAXCOVERAGE, kmeans=2)
    first, *rest = (frame.quantize(palette=palette, dither=Image.Dither.NONE) for frame in frames)
    durations = [*[_FRAME_MS] * len(rest), _PAUSE_MS]
    first.save(path, "GIF", save_all=True, append_images=rest, duration=durations, loop=0)
