"""Pictures that explain: what the rate does, and how one step is put together."""

from dataclasses import replace

import numpy as np

from gradrace.base.arrays import Array
from gradrace.base.wording import number
from gradrace.racing.entrants import Entrant
from gradrace.racing.finishes import Finish
from gradrace.racing.grid import moderate_rate
from gradrace.report.chart import BLUE, GREY, INK, VERMILION, Arrow, Chart, Line, Points, Style
from gradrace.report.maps import Atlas
from gradrace.rules.classic import Momentum, Nesterov
from gradrace.rules.step import trace_step
from gradrace.rules.yardsticks import Yardstick

# A rate that is too small gets this share of the way.
_PART_OF_THE_WAY = 0.45
_STEPS_SEARCHED = 40
_GOOD_SIZE = 0.15


def four_rates(atlas: Atlas) -> list[Chart]:
    """gd where it raced, since its failures are the plainest, and else the best entrant."""
    subject = atlas.subject
    tunable = [run for run in subject.shown if not isinstance(run.entrant.rule, Yardstick)]
    if not tunable:
        return []
    chosen = next((run for run in tunable if run.entrant.rule.name == "gd"), tunable[0])
    runs = [run for run in subject.diagnosis.runs if run.entrant is chosen.entrant]
    runs += subject.more(chosen, (chosen.rate * 2.0 ** np.arange(-16, 16)).tolist())
    sound = [run for run in runs if not run.diverged]
    if not sound:
        return []
    unbounded = subject.facts.get("unbounded")
    good = chosen if unbounded or chosen.entrant.rates is None else _fastest(atlas, sound)
    failing = (run for run in runs if run.rate > good.rate and run.diverged)
    if unbounded:
        failing = (run for run in failing if subject.diagnosis.judge([run])[0].name == "diverged")
    wild = min(failing, key=lambda run: run.rate, default=None)
    if wild and not unbounded:
        # Between sound and diverging lies a narrow range in which the run zigzags.
        last = max(run.rate for run in sound if run.rate < wild.rate)
        between = subject.more(chosen, np.geomspace(last, wild.rate, 34)[1:-1].tolist())
        sound += [run for run in between if not run.diverged]
    limit = wild.rate / (4 if unbounded else 1) if wild else good.rate * 100
    larger = [run for run in sound if good.rate < run.rate < limit]
    worse = [run for run in larger if run.loss > good.loss and not unbounded] or larger
    smaller = sorted((run for run in sound if run.rate < good.rate), key=lambda run: run.rate)

    def way(run: Finish) -> float:
        return float(np.linalg.norm(run.position - subject.problem.start))

    short = _PART_OF_THE_WAY * min(way(good), *(way(run) for run in smaller[-1:]), np.inf)
    picks = {
        "Too small": min(smaller, key=lambda run: abs(way(run) - short), default=None),
        "Moderate" if unbounded else "Good": good,
        "Too large": max(worse, key=lambda run: run.rate, default=None),
        "Diverging": wild,
    }
    charts = []
    for name, run in picks.items():
        if run and (traced := subject.with_paths([run])):
            chart = atlas.chart(f"{name}: {run.entrant.label} at {number(run.rate, 3)}", traced)
            if run.rate > good.rate and not unbounded:
                # A long zigzag in a full line would be a blot.
                chart.lines[-1] = replace(chart.lines[-1], width=0.6)
            charts.append(chart)
    return charts


def _fastest(atlas: Atlas, runs: list[Finish]) -> Finish:
    entrant = runs[0].entrant
    best = atlas.subject.judge.standings([replace(run, entrant=entrant) for run in runs])[0].best
    return best.typical if best else runs[0]


def one_step(atlas: Atlas) -> list[Chart]:
    """Momentum and Nesterov on exact gradients, each at an early step where its arrows part."""
    subject, charts = atlas.subject, []
    gentle = moderate_rate(trace_step(Momentum()), subject.problem.scale(None))
    rates = tuple(float(f"{gentle * 2.0**power:.2g}") for power in range(-1, 9))
    for rule in (Momentum(), Nesterov(form="textbook")):
        runs = subject.brief(Entrant(rule.name, rule, None, rates), _STEPS_SEARCHED)
        paths = {
            r.rate: atlas.coordinates(r.path) for r in runs if r.path is not None and not r.diverged
        }
        clarity = {rate: _clarity(atlas, path, rule.gamma) for rate, path in paths.items()}
        rate = max(clarity, key=lambda rate: clarity[rate].max(), default=0.0)
        if rate and clarity[rate].max() > 0:
            charts.append(_step_chart(atlas, paths[rate], rule, rate, int(clarity[rate].argmax())))
    return charts


def _clarity(atlas: Atlas, path: Array, gamma: float) -> Array:
    """For each step after the first: is its triangle of arrows open, fair-sized and on the map?"""
    low, high = np.array(atlas.limits).T[:, :, None]
    steps = np.diff(path) / (high - low)
    carried, taken = gamma * steps[:, :-1], steps[:, 1:]
    sides = np.linalg.norm([carried, taken - carried, taken], axis=1)
    longest = sides.max(axis=0)
    shape = sides.min(axis=0) + (300 * (sides.sum(axis=0) - 2 * longest) if atlas.plane else 0)
    on_map = np.logical_and.accumulate(((path >= low) & (path <= high)).all(axis=0))[2:]
    size = np.minimum(longest / _GOOD_SIZE, _GOOD_SIZE / longest) ** 0.25
    return np.asarray(np.nan_to_num(shape / longest * size * np.where(on_map, 1, 1e-3)))


def _step_chart(atlas: Atlas, path: Array, rule: Momentum, rate: float, at: int) -> Chart:
    steps, spans = np.diff(path), np.ptp(atlas.limits, axis=1)[:, None]
    carried = rule.gamma * steps[:, :-1]
    pushed = steps[:, 1:] - carried
    before, here, after = path[:, at : at + 3].T
    ahead, nesterov = here + carried[:, at], isinstance(rule, Nesterov)
    corners = np.column_stack([before, here, ahead, after, here + pushed[:, at]])
    sides = spans[:, 0] * 0.8 * (np.ptp(corners, axis=1) / spans[:, 0]).max()
    middles = (corners.min(axis=1) + corners.max(axis=1)) / 2
    limits = [(float(m - side), float(m + side)) for m, side in zip(middles, sides, strict=True)]
    chart = atlas.blank(f"{rule.name}, step {at + 2}, at rate {number(rate, 3)}", limits)
    low, high = chart.y.limits

    def spot(point: Array, lane: int | None = None) -> tuple[float, float]:
        """For one variable, points lie on the curve and arrows in lanes above it."""
        if atlas.plane:
            return float(point[0]), float(point[1])
        on_curve = float(atlas.problem.evaluate(point[None])[0])
        return float(point[0]), on_curve if lane is None else high - (high - low) * lane / 14

    foot = ahead if nesterov else here
    chart.arrows = [
        Arrow(spot(here, 1), spot(ahead, 1), BLUE, "momentum"),
        Arrow(spot(foot, 2), spot(foot + pushed[:, at], 2), VERMILION, "gradient step"),
        Arrow(spot(here, 3), spot(after, 3), INK, "their sum"),
    ]
    guides = [[before, here]] + ([] if nesterov else [[ahead, after, here + pushed[:, at]]])
    for guide in guides if atlas.plane else ():
        across, up = np.array(guide).T
        chart.lines.append(Line(across, up, Style(GREY, "dot"), width=1.2))
    marks = {"now": (here, "circle")} | (
        {"look-ahead point": (ahead, "diamond")} if nesterov else {}
    )
    for note, (point, marker) in marks.items():
        x, y = spot(point)
        chart.points.append(
            Points(np.array([x]), np.array([y]), Style("#ffffff", marker=marker), note=note)
        )
    return chart
