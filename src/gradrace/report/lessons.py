"""Pictures that explain: what the rate does, and how one step is put together."""

from dataclasses import replace

import numpy as np

from gradrace.base.arrays import Array
from gradrace.base.wording import number
from gradrace.report.chart import BLUE, GREY, INK, VERMILION, Arrow, Chart, Line, Points, Style
from gradrace.report.maps import Maps
from gradrace.rules.classic import Momentum, Nesterov

_GOOD_SIZE = 0.15


def four_rates(maps: Maps) -> list[Chart]:
    subject, charts = maps.subject, []
    for name, run in subject.four_rates.items():
        charts.append(maps.chart(f"{name}: {run.setup.label} at {number(run.rate, 3)}", [run]))
        if name in ("Too large", "Diverging") and not subject.outcome.diagnosis.unbounded:
            # A long zigzag in a full line would be a blot.
            charts[-1].lines[-1] = replace(charts[-1].lines[-1], width=0.6)
    return charts


def one_step(maps: Maps) -> list[Chart]:
    """Momentum and Nesterov, each at an early step where its arrows part."""
    charts = []
    for runs in maps.subject.first_steps:
        rule = runs[0].setup.rule
        assert isinstance(rule, Momentum)
        sound = [run for run in runs if not run.diverged]
        paths = {run.rate: maps.coordinates(run.path) for run in sound if run.path is not None}
        clarity = {rate: _clarity(maps, path, rule.gamma) for rate, path in paths.items()}
        rate = max(clarity, key=lambda rate: clarity[rate].max(), default=0.0)
        if rate and clarity[rate].max() > 0:
            charts.append(_step_chart(maps, paths[rate], rule, rate, int(clarity[rate].argmax())))
    return charts


def _clarity(maps: Maps, path: Array, gamma: float) -> Array:
    """For each step after the first: is its triangle of arrows open, fair-sized and on the map?"""
    low, high = np.array(maps.limits).T[:, :, None]
    steps = np.diff(path) / (high - low)
    carried, taken = gamma * steps[:, :-1], steps[:, 1:]
    sides = np.linalg.norm([carried, taken - carried, taken], axis=1)
    longest = sides.max(axis=0)
    shape = sides.min(axis=0) + (300 * (sides.sum(axis=0) - 2 * longest) if maps.plane else 0)
    on_map = np.logical_and.accumulate(((path >= low) & (path <= high)).all(axis=0))[2:]
    size = np.minimum(longest / _GOOD_SIZE, _GOOD_SIZE / longest) ** 0.25
    return np.asarray(np.nan_to_num(shape / longest * size * np.where(on_map, 1, 1e-3)))


def _step_chart(maps: Maps, path: Array, rule: Momentum, rate: float, at: int) -> Chart:
    steps, spans = np.diff(path), np.ptp(maps.limits, axis=1)[:, None]
    carried = rule.gamma * steps[:, :-1]
    pushed = steps[:, 1:] - carried
    before, here, after = path[:, at : at + 3].T
    ahead, nesterov = here + carried[:, at], isinstance(rule, Nesterov)
    corners = np.column_stack([before, here, ahead, after, here + pushed[:, at]])
    sides = spans[:, 0] * 0.8 * (np.ptp(corners, axis=1) / spans[:, 0]).max()
    middles = (corners.min(axis=1) + corners.max(axis=1)) / 2
    limits = [(float(m - side), float(m + side)) for m, side in zip(middles, sides, strict=True)]
    chart = maps.blank(f"{rule.name}, step {at + 2}, at rate {number(rate, 3)}", limits)
    low, high = chart.y.limits

    def spot(point: Array, lane: int | None = None) -> tuple[float, float]:
        """For one variable, points lie on the curve and arrows in lanes above it."""
        if maps.plane:
            return float(point[0]), float(point[1])
        on_curve = float(maps.problem.evaluate(point[None])[0])
        return float(point[0]), on_curve if lane is None else high - (high - low) * lane / 14

    foot = ahead if nesterov else here
    chart.arrows = [
        Arrow(spot(here, 1), spot(ahead, 1), BLUE, "momentum"),
        Arrow(spot(foot, 2), spot(foot + pushed[:, at], 2), VERMILION, "gradient step"),
        Arrow(spot(here, 3), spot(after, 3), INK, "their sum"),
    ]
    guides = [[before, here]] + ([] if nesterov else [[ahead, after, here + pushed[:, at]]])
    for guide in guides if maps.plane else ():
        across, up = np.array(guide).T
        chart.lines.append(Line(across, up, Style(GREY, "dot"), width=1.2))
    marks = [("now", here, "circle"), ("look-ahead point", ahead, "diamond")]
    for note, point, marker in marks if nesterov else marks[:1]:
        x, y = np.array(spot(point))[:, None]
        chart.points.append(Points(x, y, Style("#ffffff", marker=marker), note=note))
    return chart
