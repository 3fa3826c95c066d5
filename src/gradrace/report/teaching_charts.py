"""Charts that teach: what the learning rate does, and how one step is put together."""

from dataclasses import replace

import numpy as np

from gradrace.base.arrays import Array
from gradrace.base.messages import say
from gradrace.report.chart import (
    BLUE,
    GREY,
    INK,
    VERMILION,
    WHITE,
    Arrow,
    Chart,
    Line,
    Points,
    Style,
)
from gradrace.report.drawn_race import RateExample
from gradrace.report.maps import Maps
from gradrace.report.window import limits_around
from gradrace.rules.classic import Momentum, Nesterov

_RATE_TITLES = {
    RateExample.TOO_SMALL: "Too small: {label} at {rate:3 digits}",
    RateExample.GOOD: "Good: {label} at {rate:3 digits}",
    RateExample.MODERATE: "Moderate: {label} at {rate:3 digits}",
    RateExample.TOO_LARGE: "Too large: {label} at {rate:3 digits}",
    RateExample.DIVERGING: "Diverging: {label} at {rate:3 digits}",
}
# Paths that cross less than this share of the map would all look alike.
_SHORTEST_VISIBLE = 0.05
# A close-up reaches this share of its arrows' extent to each side of their middle.
_CLOSE_UP = 0.8
# Arrows at an angle with a smaller sine would hide each other. They are then drawn side by side,
# this share of the close-up's width apart.
_IN_LINE, _LANE_WIDTH = 0.05, 0.03


def rate_examples(maps: Maps) -> list[Chart]:
    """Returns maps of one optimizer at rates from too small to diverging."""
    examples, charts = maps.paths.rate_examples, []
    paths = [
        maps.coordinates(np.asarray(run.path)) for run in examples.values() if not run.diverged
    ]
    shares = [np.ptp(path, axis=1) / np.ptp(maps.limits, axis=1) for path in paths]
    if np.max(shares, initial=0) < _SHORTEST_VISIBLE:
        return []
    for example, run in examples.items():
        chart = maps.chart(say(_RATE_TITLES[example], label=run.setup.label, rate=run.rate), [run])
        overshoots = example in (RateExample.TOO_LARGE, RateExample.DIVERGING)
        if overshoots and not maps.race.outcome.diagnosis.unbounded:
            # A long zigzag in a full line would be a blot.
            chart.lines[-1] = replace(chart.lines[-1], width=0.6)
        charts.append(chart)
    return charts


def one_step(maps: Maps) -> list[Chart]:
    """Returns close-ups of Momentum and Nesterov, at the rate and step that show them best."""
    maps, best_clarity, chosen = maps.in_training_units(), 0.0, []
    for runs in zip(*maps.paths.first_steps, strict=True):
        if any(run.diverged or run.path is None for run in runs):
            continue
        paths = [maps.coordinates(np.asarray(run.path)) for run in runs]
        rules = [run.setup.rule for run in runs if isinstance(run.setup.rule, Momentum)]
        clarity = np.min([_clarity(maps, path, rules[0].gamma) for path in paths], axis=0)
        if clarity.max() > best_clarity:
            best_clarity, rate, index = clarity.max(), runs[0].rate, int(clarity.argmax())
            chosen = [(path, rule, rate, index) for path, rule in zip(paths, rules, strict=True)]
    return [_step_chart(maps, *arguments) for arguments in chosen]


def _half_widths(corners: Array) -> Array:
    """Returns the half widths of a square that holds `corners`, which is (axes, corners, ...)."""
    extents = np.ptp(corners, axis=1)
    return np.broadcast_to(_CLOSE_UP * extents.max(axis=0), extents.shape)


def _clarity(maps: Maps, path: Array, gamma: float) -> Array:
    """Returns a score for each step after the first, for how well its arrows can be told apart.

    A step scores well if it comes early, lies on the map, and its arrows form an open triangle.
    """
    low, high = np.array(maps.limits).T[:, :, None]
    before, here, after = path[:, :-2], path[:, 1:-1], path[:, 2:]
    ahead = here + gamma * (here - before)
    corners = np.stack([before, here, ahead, after, here + after - ahead], axis=1)
    unit = _half_widths(corners)
    momentum, step = (ahead - here) / unit, (after - here) / unit
    shortest = np.linalg.norm([momentum, step - momentum, step], axis=1).min(axis=0)
    area = np.abs(momentum[0] * step[-1] - momentum[-1] * step[0])
    on_map = np.logical_and.accumulate(((path >= low) & (path <= high)).all(axis=0))[2:]
    early = 0.97 ** np.arange(len(area))
    return np.asarray(np.nan_to_num(shortest * (area + 1e-3) * early * np.where(on_map, 1, 0.01)))


def _to_the_next_lane(first: Array, second: Array) -> Array:
    """Returns the shift that parts two arrows which lie in one line, and else none."""
    lengths = np.linalg.norm([first, second], axis=1)
    if abs(first[0] * second[-1] - first[-1] * second[0]) >= _IN_LINE * lengths.prod():
        return np.zeros(2)
    return np.asarray(_LANE_WIDTH * np.array([first[-1], -first[0]]) / lengths[0])


def _step_chart(maps: Maps, path: Array, rule: Momentum, rate: float, index: int) -> Chart:
    """Returns a close-up of the step that follows the one from `path[:, index]`."""
    before, here, after = path[:, index : index + 3].T
    momentum = rule.gamma * (here - before)
    gradient_step = after - here - momentum
    ahead, is_nesterov = here + momentum, isinstance(rule, Nesterov)
    corners = np.column_stack([before, here, ahead, after, here + gradient_step])
    middles = (corners.min(axis=1) + corners.max(axis=1)) / 2
    title = say(
        "{rule}, step {step}, at rate {rate:3 digits}", rule=rule.name, step=index + 2, rate=rate
    )
    chart = maps.blank(title, limits_around(middles, _half_widths(corners)))
    sideways = _to_the_next_lane(momentum, gradient_step) * np.ptp(chart.x.limits)

    def position(point: Array, lane: int | None = None) -> tuple[float, float]:
        """For one variable, points lie on the curve and arrows in lanes above it."""
        if maps.plane:
            x, y = point + (lane - 1 if lane else 0) * sideways
            return float(x), float(y)
        if lane is None:
            return float(point[0]), float(maps.problem.evaluate(point[None])[0])
        low, high = chart.y.limits
        return float(point[0]), high - (high - low) * lane / 14

    def add_guide(*points: Array) -> None:
        if maps.plane:
            x, y = np.array(points).T
            chart.lines.append(Line(x, y, Style(GREY, "dot"), width=1.2))

    def add_marker(point: Array, marker: str, note: str) -> None:
        x, y = np.array(position(point))[:, None]
        chart.points.append(Points(x, y, Style(WHITE, marker=marker), note=note))

    tail = ahead if is_nesterov else here
    chart.arrows = [
        Arrow(position(here, 1), position(ahead, 1), BLUE, say("momentum")),
        Arrow(
            position(tail, 2), position(tail + gradient_step, 2), VERMILION, say("gradient step")
        ),
        Arrow(position(here, 3), position(after, 3), INK, say("their sum")),
    ]
    add_guide(before, here)
    add_marker(here, "circle", say("now"))
    if is_nesterov:
        add_marker(ahead, "diamond", say("look-ahead point"))
    else:
        add_guide(ahead, after, here + gradient_step)
    return replace(chart, equal_axes=bool(maps.plane))
