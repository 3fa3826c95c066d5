"""A picture as plain data, which both Matplotlib and the HTML page draw."""

from dataclasses import dataclass, field

from gradrace.problems.problem import Array
from gradrace.report.options import Limits


@dataclass(frozen=True)
class Style:
    colour: str
    dash: str = "solid"
    marker: str = "circle"


@dataclass(frozen=True)
class Axis:
    title: str
    limits: Limits
    log: bool = False
    # Where given, the only ticks, with their labels.
    ticks: dict[float, str] | None = None


@dataclass(frozen=True)
class Line:
    x: Array
    y: Array
    style: Style
    label: str = ""
    # When each point is reached, for a line that grows as the race is played.
    times: Array | None = None
    width: float = 1.6
    dots: bool = False
    # Instead of growing, it is redrawn: `y` has a row for each time.
    sweeps: bool = False
    band: tuple[Array, Array] | None = None
    # Above a field, the height at each point.
    heights: Array | None = None


@dataclass(frozen=True)
class Points:
    x: Array
    y: Array
    style: Style
    label: str = ""
    size: float = 9
    # Written beside the first point.
    note: str = ""


@dataclass(frozen=True)
class Arrow:
    tail: tuple[float, float]
    head: tuple[float, float]
    colour: str
    label: str


@dataclass(frozen=True, eq=False)
class Field:
    """The loss over a grid, as heights from 0 to 1 whose even steps make good contours."""

    x: Array
    y: Array
    heights: Array
    # The loss at some heights.
    ticks: dict[float, str]


@dataclass
class Chart:
    title: str
    x: Axis
    y: Axis
    lines: list[Line] = field(default_factory=list)
    points: list[Points] = field(default_factory=list)
    arrows: list[Arrow] = field(default_factory=list)
    ground: Field | None = None
    # A grid of whole numbers, each shown in its cell.
    counts: Array | None = None
    as_surface: bool = False
    # One of a row of thumbnails, without labels on its axes.
    small: bool = False
