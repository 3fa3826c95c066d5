"""Pictures that explain: what the rate does, and how one step is put together."""

from dataclasses import replace

import numpy as np

from gradrace.base.arrays import Array
from gradrace.base.wording import number
from gradrace.report.chart import BLUE, GREY, INK, VERMILION, Arrow, Chart, Line, Points, Style
from gradrace.report.maps import Maps
from gradrace.rules.classic import Momentum, Nesterov

_MOST_STRETCH = 8
# Of the map: shorter paths would all look alike.
_VISIBLE = 0.05


def four_rates(maps: Maps) -> list[Chart]:
    subject, charts = maps.subject, []
    sound = [np.asarray(run.path) for run in subject.four_rates.values() if not run.diverged]
    spans = [np.ptp(maps.coordinates(path), axis=1) / np.ptp(maps.limits, axis=1) for path in sound]
    if np.max(spans, initial=0) < _VISIBLE:
        return []
    for name, run in subject.four_rates.items():
        charts.append(maps.chart(f"{name}: {run.setup.label} at {number(run.rate, 3)}", [run]))
        if name in ("Too large", "Diverging") and not subject.outcome.diagnosis.unbounded:
            # A long zigzag in a full line would be a blot.
            charts[-1].lines[-1] = replace(charts[-1].lines[-1], width=0.6)
    return charts


def one_step(maps: Maps) -> list[Chart]:
    """Momentum and Nesterov at one rate and one early step, where the arrows of both part."""
    best, chosen = 0.0, []
    for runs in zip(*maps.subject.first_steps, strict=True):
        if any(run.diverged or run.path is None for run in runs):
            continue
        paths = [maps.coordinates(np.asarray(run.path)) for run in runs]
        rules = [rule for run in runs if isinstance(rule := run.setup.rule, Momentum)]
        clarity = np.min([_clarity(maps, path, rules[0].gamma) for path in paths], axis=0)
        if clarity.max() > best:
            best, chosen = (
                clarity.max(),
                [
                    (*pair, runs[0].rate, int(clarity.argmax()))
                    for pair in zip(paths, rules, strict=True)
                ],
            )
    return [_step_chart(maps, *one) for one in chosen]


def _sides(maps: Maps, corners: Array) -> Array:
    """A window's half widths, given (axes, corners, ...). It may stretch one axis a little."""
    spans = np.ptp(maps.limits, axis=1).reshape(-1, *[1] * (corners.ndim - 2))
    shares = np.ptp(corners, axis=1) / spans
    return np.asarray(0.8 * spans * np.maximum(shares, shares.max(axis=0) / _MOST_STRETCH))


def _clarity(maps: Maps, path: Array, gamma: float) -> Array:
    """For each step after the first: is its triangle of arrows open, as drawn, and on the map?"""
    low, high = np.array(maps.limits).T[:, :, None]
    before, here, after = path[:, :-2], path[:, 1:-1], path[:, 2:]
    ahead = here + gamma * (here - before)
    unit = _sides(maps, np.stack([before, here, ahead, after, here + after - ahead], axis=1))
    carried, taken = (ahead - here) / unit, (after - here) / unit
    shortest = np.linalg.norm([carried, taken - carried, taken], axis=1).min(axis=0)
    area = np.abs(carried[0] * taken[-1] - carried[-1] * taken[0])
    on_map = np.logical_and.accumulate(((path >= low) & (path <= high)).all(axis=0))[2:]
    early = 0.97 ** np.arange(len(area))
    return np.asarray(np.nan_to_num(shortest * (area + 1e-3) * early * np.where(on_map, 1, 0.01)))


def _step_chart(maps: Maps, path: Array, rule: Momentum, rate: float, at: int) -> Chart:
    steps = np.diff(path)
    carried = rule.gamma * steps[:, :-1]
    pushed = steps[:, 1:] - carried
    before, here, after = path[:, at : at + 3].T
    ahead, nesterov = here + carried[:, at], isinstance(rule, Nesterov)
    corners = np.column_stack([before, here, ahead, after, here + pushed[:, at]])
    sides = _sides(maps, corners)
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
