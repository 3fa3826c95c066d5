"""A picture as plain data, which both Matplotlib and the HTML page draw.

The colours are Okabe and Ito's and Paul Tol's, chosen for colour-blind readers.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, cycle, product

import numpy as np

from gradrace.base.arrays import Array
from gradrace.report.picture_options import Limits


@dataclass(frozen=True)
class Style:
    """How a line or a marker looks."""

    colour: str
    dash: str = "solid"
    marker: str = "circle"


@dataclass(frozen=True)
class Axis:
    """One axis of a chart."""

    title: str
    limits: Limits
    log: bool = False
    # Where given, the only ticks, with their labels.
    ticks: dict[float, str] | None = None


@dataclass(frozen=True)
class Line:
    """A line through points. It may stand still, grow, or move as the race is played."""

    x: Array
    y: Array
    style: Style
    label: str = ""
    # When each point is reached, for a line that grows as the race is played.
    times: Array | None = None
    width: float = 1.6
    dots: bool = False
    # Instead of growing, it is redrawn: `y`, and perhaps `x`, has a row for each time.
    sweeps: bool = False
    band: tuple[Array, Array] | None = None
    # On a chart with a height map, the height at each point.
    heights: Array | None = None
    # What each point stands for, where that is not `y`.
    values: Array | None = None


@dataclass(frozen=True)
class Points:
    """Markers that are not joined by a line."""

    x: Array
    y: Array
    style: Style
    label: str = ""
    size: float = 9
    # Written beside the first point.
    note: str = ""
    # The label of the line that they belong to, and what each stands for where that is not `y`.
    owner: str = ""
    values: Array | None = None
    # How far an error bar reaches above and below each.
    errors: Array | None = None


@dataclass(frozen=True)
class Arrow:
    """An arrow, which the legend names."""

    tail: tuple[float, float]
    head: tuple[float, float]
    colour: str
    label: str


@dataclass(frozen=True)
class Bars:
    """Level bars, from the top down. A race's page, which Plotly draws, has none."""

    labels: Sequence[str]
    # Where each bar's parts end, as (bars, parts). The first part begins at `origin`.
    ends: Array
    colours: Sequence[str]
    origin: float = 0.0
    # Written beside each bar.
    texts: Sequence[str] = ()
    # The parts' names, for a legend.
    names: Sequence[str] = ()
    # How far a whisker reaches to each side of a bar's end.
    errors: Array | None = None

    @property
    def starts(self) -> Array:
        return np.column_stack([np.full(len(self.ends), self.origin), self.ends[:, :-1]])


@dataclass(frozen=True, eq=False)
class HeightMap:
    """The loss over a grid, as heights from 0 to 1 whose even steps make good contours."""

    x: Array
    y: Array
    heights: Array
    # The loss at some heights.
    ticks: dict[float, str]
    # Each height fills a cell of its own, and x and y are the cells' edges.
    cells: bool = False


@dataclass
class Chart:
    """One pair of axes, and all that is drawn on them."""

    title: str
    x: Axis
    y: Axis
    lines: list[Line] = field(default_factory=list)
    points: list[Points] = field(default_factory=list)
    arrows: list[Arrow] = field(default_factory=list)
    height_map: HeightMap | None = None
    # A grid of whole numbers, each shown in its cell.
    counts: Array | None = None
    as_surface: bool = False
    # A unit is equally long on both axes, so that angles are true.
    equal_axes: bool = False
    # One of a row of thumbnails, without labels on its axes.
    small: bool = False
    # Whether its lines need a legend of their own, because they are not entrants.
    legend: bool = False
    # A thumbnail's title in short lines, for a figure that has no room for it in one.
    title_lines: tuple[str, ...] = ()
    bars: Bars | None = None
    # A chart with a caption stands alone: the caption says which rows it shows, and its legend
    # lies inside it.
    caption: str = ""


INK, GREY, PALE_GREY, WHITE = "#1b1f24", "#7a828c", "#c9ced4", "#ffffff"
ORANGE, SKY, GREEN, BLUE = "#E69F00", "#56B4E9", "#009E73", "#0072B2"
VERMILION, PINK, WINE, INDIGO = "#D55E00", "#CC79A7", "#882255", "#332288"
# From a low loss to a high one.
HEIGHT_COLOURS = ("#aebccb", "#d9e0e7", "#fdfdfb")
CELL_COLOURS = ("#08306b", "#4292c6", "#c6dbef", "#fee8c8")
CONTOURS = 16
# A curve of up to so many points gets a dot at each.
MOST_DOTS = 11

COLOURS = (VERMILION, BLUE, GREEN, PINK, ORANGE, INDIGO, SKY, WINE)
_STROKES = (("solid", "circle"), ("dash", "square"), ("dot", "diamond"), ("dashdot", "triangle"))
_USUAL = {
    "gd": Style(INK),
    "sgd": Style(ORANGE),
    "mbgd": Style(SKY),
    "momentum": Style(BLUE),
    "nesterov": Style(GREEN),
    "adagrad": Style(PINK),
    "adam": Style(VERMILION),
    "rmsprop": Style(ORANGE, *_STROKES[1]),
    "adadelta": Style(SKY, *_STROKES[1]),
    "adamax": Style(WINE, *_STROKES[1]),
    "nadam": Style(INDIGO, *_STROKES[2]),
    "adamw": Style(VERMILION, *_STROKES[2]),
    "amsgrad": Style(GREEN, *_STROKES[2]),
    "radam": Style(PINK, *_STROKES[2]),
    "lion": Style(ORANGE, *_STROKES[3]),
    "muon": Style(BLUE, *_STROKES[1]),
    "soap": Style(GREEN, *_STROKES[3]),
    "prodigy": Style(PINK, *_STROKES[3]),
    "schedule-free": Style(INDIGO, *_STROKES[1]),
    "lamb": Style(WINE, *_STROKES[3]),
    "newton": Style(INK, *_STROKES[3]),
    "lbfgs": Style(GREY, *_STROKES[1]),
}


def styles(names: Mapping[str, str]) -> dict[str, Style]:
    """Returns a style for each label, given the name of its optimizer.

    The first label of a built-in optimizer gets the same style in every race.
    """
    chosen = dict[str, Style]()
    for label, name in names.items():
        usual = _USUAL.get(name)
        if usual and usual not in chosen.values():
            chosen[label] = usual
    every = [Style(colour, *stroke) for stroke, colour in product(_STROKES, COLOURS)]
    taken = {style.colour for style in chosen.values()}
    free = [style for style in every if style not in chosen.values()]
    free.sort(key=lambda style: (style.dash != "solid", style.colour in taken))
    spare = chain(free, cycle(every))
    return {label: chosen.get(label) or next(spare) for label in names}
