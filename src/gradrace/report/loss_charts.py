"""Charts of the loss against time and against the rate, and of the steps that were taken."""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter

import numpy as np

from gradrace.base.arrays import Array
from gradrace.base.wording import number
from gradrace.problems.problem import Compiled
from gradrace.racing.entrants import Setup
from gradrace.racing.ranking import grouped
from gradrace.racing.records import Record
from gradrace.report.chart import Axis, Chart, Line, Points, Style
from gradrace.report.drawn_race import DrawnRace

_MOST_DECADES = 12
_RECENT = 6
_MOST_RATES = 200
_MOST_PARAMETERS = 4


@dataclass(frozen=True)
class _LossScale:
    axis: Axis
    floor: float

    @classmethod
    def of(cls, subject: DrawnRace, losses: Array, ends: Sequence[float]) -> "_LossScale":
        """Above a known floor, a logarithm shows the last digits. A blow-up leaves the chart."""
        start, floor = subject.problem.start_loss, subject.floor
        losses = np.append(losses[np.abs(losses) < 1e300], start)
        least = float(losses.min())
        typical = float(np.median([end for end in ends if abs(end) < 1e300] or [least]))
        if floor is not None and start > floor and least > floor - 1e-9 * (start - floor):
            title = f"loss above the minimum, {number(floor)}" if floor else "loss"
        elif least > 0 and start > 100 * least:
            title, floor = "loss", 0.0
        else:
            falls = subject.outcome.diagnosis.unbounded and typical < start
            low = max(least, start - 2 * (start - typical)) if falls else least
            span = max(start - low, 1e-12 * abs(start)) or 1.0
            return cls(Axis("loss", (low - 0.05 * span, start + 0.25 * span)), 0.0)
        top = start - floor
        bottom = max(least - floor, top / 10**_MOST_DECADES, 1e-14 * abs(floor))
        bottom = bottom if subject.few else max(bottom, min(typical - floor, top) / 1e5)
        limits = min(bottom, top / 5) / 2, top * (20 if subject.few else 6)
        return cls(Axis(title, limits, log=True), floor)

    def place(self, losses: Array) -> Array:
        """Values far off the scale are pulled in, but stay off it."""
        low, high = self.axis.limits
        if self.axis.log:
            return np.asarray((losses - self.floor).clip(low / 1e9, high * 1e9))
        return np.asarray(losses.clip(low - 9 * (high - low), high + 9 * (high - low)))


def _mark_off_scale(chart: Chart, line: Line, every: bool = False) -> None:
    """A triangle on the edge for each point beyond it, or for each place where the line leaves."""
    low, high = chart.y.limits
    inset = (high / low) ** 0.015 if chart.y.log else 0.015 * (high - low)
    edges = (low * inset, high / inset) if chart.y.log else (low + inset, high - inset)
    for beyond, edge, marker in (
        (line.y < low, edges[0], "down"),
        (line.y > high, edges[1], "triangle"),
    ):
        places = np.flatnonzero(beyond if every else beyond & ~np.append(False, beyond[:-1]))
        if len(places := places if every else places[-1:]):
            style, y = Style(line.style.colour, marker=marker), np.full(len(places), edge)
            label = "below the scale" if marker == "down" else "above the scale"
            values = (line.y if line.values is None else line.values)[places]
            chart.points.append(Points(line.x[places], y, style, label, 7, "", line.label, values))


def loss_chart(subject: DrawnRace, runs: Sequence[Record]) -> Chart:
    curves, budget = subject.losses(runs), subject.outcome.ranking.budget
    every = np.concatenate([losses for _, losses in curves])
    scale = _LossScale.of(subject, every, [run.loss for run in runs])
    log = budget.amount >= 50 and scale.axis.log and not subject.outcome.network
    first = min((times[1] for times, _ in curves if len(times) > 1), default=1.0)
    left = 0.7 * max(first, 0.03) if log else 0.0
    across = Axis(budget.unit, (left, budget.amount * (1.2 if log else 1.03)), log)
    chart = Chart("Loss", across, scale.axis)
    for run, (times, losses) in zip(runs, curves, strict=True):
        # A logarithmic axis has no 0, so what came before its edge is drawn there.
        kept = np.append(times[1:] > left, True)
        times, losses = times[kept], losses[kept]
        if len(times) > 1 and times[0] == 0 and 0.7 * times[1] > left > 0:
            times, losses = np.insert(times, 1, 0.7 * times[1]), np.insert(losses, 1, losses[0])
        label, width = subject.label(run), 2.4 if run is runs[0] and not subject.few else 1.5
        # Jitter in a full line would be a blot.
        width = 0.8 if np.count_nonzero(np.diff(np.diff(losses) > 0)) > 40 else width
        x, y = np.maximum(times, left), scale.place(losses)
        chart.lines.append(Line(x, y, subject.style(run), label, times, width, values=losses))
        _mark_off_scale(chart, chart.lines[-1])
    return chart


def held_out_charts(subject: DrawnRace) -> list[Chart]:
    """For networks: the held-out loss at each check, and then the measure that ranks them."""
    budget, charts = subject.outcome.ranking.budget, []
    for measure in dict.fromkeys(["validation-loss", subject.outcome.ranking.measure]):
        name, lines, suffix = measure.replace("-", "_"), [], ""
        for run in (run for run in subject.shown if name != "loss" and run.readings):
            readings = () if run.diverged else run.readings
            y = np.array([getattr(reading, name) for reading in readings], float)
            if np.isfinite(y).any():
                label, x = subject.label(run), subject.times(run)[1:]
                lines.append(Line(x, y, subject.style(run), label, dots=len(x) < 12))
        if lines:
            # The first checks and the worst optimizers must not flatten the rest.
            every, rises = np.concatenate([line.y for line in lines]), name != "validation_loss"
            low, high = np.nanquantile(every[np.isfinite(every)], [0.12, 1] if rises else [0, 0.88])
            margin, title = 0.08 * (high - low) or 0.1 * abs(high) or 1, measure.replace("-", " ")
            above = min(margin, 0.005) if name == "accuracy" else margin
            up = Axis(title, (float(low - margin), float(high + above)))
            across = Axis(budget.unit, (0, budget.amount * 1.03))
            summary = subject.problem.summary()
            if (checked := summary.get("checked_rows", 0)) and checked < summary["validation_rows"]:
                suffix += f", on {checked:,} of the rows"
            charts.append(Chart(title.capitalize() + suffix, across, up, lines))
            for line in lines:
                _mark_off_scale(charts[-1], line)
    return charts


def rate_chart(subject: DrawnRace) -> Chart:
    """Each entrant at its best settings: the median seed, in a band from the best to the worst."""
    if subject.outcome.network:
        return _network_rate_chart(subject)
    shown, records = {run.setup: run for run in subject.shown}, subject.outcome.records
    ends: dict[Setup, dict[float, list[float]]] = {setup: {} for setup in shown}
    for run in records:
        if run.setup in ends and run.setup.has_rate:
            ends[run.setup].setdefault(run.rate, []).append(np.inf if run.diverged else run.loss)
    every = [rate for by_rate in ends.values() for rate in by_rate] or [1.0]
    losses = np.array([run.loss for run in records])
    scale = _LossScale.of(subject, losses, [run.loss for run in subject.shown])
    across = Axis("learning rate", (min(every) / 1.6, max(every) * 1.6), log=True)
    chart = Chart("Final loss against learning rate", across, scale.axis)
    low, high = scale.axis.limits
    ceiling = high / (high / low) ** 0.05 if scale.axis.log else high - 0.04 * (high - low)
    for setup, by_rate in (item for item in ends.items() if item[1]):
        rates = np.array(sorted(by_rate)[:: len(by_rate) // _MOST_RATES + 1])
        style = subject.style(shown[setup])
        seeds = [sorted(by_rate[rate]) for rate in rates]
        ranked: Array = np.array([[s[0], s[(len(s) - 1) // 2], s[-1]] for s in seeds])
        best, middle, worst = ranked[:, 0], ranked[:, 1], ranked[:, 2]
        failed, label = middle == np.inf, subject.label(shown[setup]) * (not subject.few)
        y = np.where(failed, np.nan, scale.place(middle))
        band = (
            (scale.place(best), scale.place(np.where(failed, best, worst)))
            if (best != worst).any()
            else None
        )
        chart.lines.append(Line(rates, y, style, label, dots=True, band=band, values=middle))
        _mark_off_scale(chart, chart.lines[-1], every=True)
        # One diverged rate beside the sound ones shows where they end.
        edge = failed & ~(np.append(True, failed[:-1]) & np.append(failed[1:], True))
        if (crosses := edge if edge.any() else failed).any():
            cross, top = Style(style.colour, marker="cross"), np.full(crosses.sum(), ceiling)
            marks = Points(rates[crosses], top, cross, "diverged", owner=label, values=top * np.nan)
            chart.points.append(marks)
    return chart


def _network_rate_chart(subject: DrawnRace) -> Chart:
    """By the measure that ranks. A run that was dropped had less time, so it is marked apart."""
    outcome, measure = subject.outcome, subject.outcome.ranking.measure
    runs = [trial.typical for trial in outcome.ranking.trials(outcome.records)]
    values = [run.result.of(measure) for run in runs if not run.diverged] or [1.0]
    low, high, title = min(values), max(values), measure.replace("-", " ")
    log = measure.endswith("loss") and 0 < 5 * low < high
    margin = 0.08 * (high - low) or 0.1 * abs(high) or 1
    up = Axis(title, (low / 1.3, high * 1.5) if log else (low - margin, high + margin), log)
    rates = [run.rate for run in runs]
    across = Axis("learning rate", (min(rates) / 1.6, max(rates) * 1.6), log=True)
    chart = Chart(f"{title.capitalize()} against learning rate", across, up)
    worst = (
        high * 1.3 if log else high + margin / 2 if measure.endswith("loss") else low - margin / 2
    )
    for entrant, own in grouped(runs, attrgetter("entrant")).items():
        style, ended = subject.style(own[0]), dict[float, float]()
        for run in sorted(own, key=lambda run: (run.rate, run.result.by(measure))):
            if not (run.diverged or run.fate == "dropped"):
                ended.setdefault(run.rate, run.result.of(measure))
        if ended:
            x, y = np.transpose(list(ended.items()))
            chart.lines.append(Line(x, y, style, entrant.label, dots=True))
        for fate, marker in (("dropped", "ring"), ("diverged", "cross")):
            marked = [(run.rate, run.result.of(measure)) for run in own if run.fate == fate]
            if marked:
                x, y = np.transpose(marked)
                y = y if fate == "dropped" else np.full_like(y, worst)
                label = fate.replace("dropped", "stopped early")
                shape, values = (
                    Style(style.colour, marker=marker),
                    y * (np.nan if fate == "diverged" else 1),
                )
                chart.points.append(Points(x, y, shape, label, 7, "", entrant.label, values))
    return chart


def frequency_charts(subject: DrawnRace) -> list[Chart]:
    if not subject.frequencies:
        return []
    across, moves = subject.frequencies
    low, high = np.nanquantile(list(moves.values()), [0, 1])
    lines = [
        Line(across, sizes, subject.style(run), subject.label(run), dots=True)
        for run, sizes in moves.items()
    ]
    shares = Axis("share of rows that have the feature", (across[0] / 1.5, across[-1] * 1.5), True)
    sizes = Axis("move from one row", (low / 2, high * 2), log=True)
    return [Chart("Step size against feature frequency", shares, sizes, lines)]


def step_charts(subject: DrawnRace, runs: Sequence[Record]) -> list[Chart]:
    """For a few parameters, how far each moved in each of the first steps, in the user's units."""
    problem, moves = subject.problem, {}
    assert isinstance(problem, Compiled)
    for run in runs:
        count = int((run.marks == np.arange(len(run.marks))).sum())
        if count > 1 and run.path is not None:
            moves[run] = np.abs(
                np.diff(problem.in_user_units(run.path[:, :count]).reshape(count, -1).T)
            )
    if not moves:
        return []
    longest = max(move.shape[1] for move in moves.values())
    common = longest // 2 if subject.problem.rows else None
    kept = common and max(common, 12)
    moves = {run: _recent_mean(move[:, :kept]) for run, move in moves.items()}
    typical = np.median([np.median(move, axis=1) for move in moves.values()], axis=0)
    order = np.argsort(-typical)[: max(np.count_nonzero(typical), 1)]
    spread = order[np.linspace(0, len(order) - 1, min(len(order), _MOST_PARAMETERS)).astype(int)]
    places = range(len(typical)) if len(typical) <= _MOST_PARAMETERS else spread
    sizes = np.concatenate([move[places].ravel() for move in moves.values()])
    sizes = sizes[(sizes > 0) & (sizes < 1e300)]
    top = 5 * float(np.quantile(sizes, 0.99)) if sizes.size else 1.0
    bottom = max(float(np.quantile(sizes, 0.03)) / 3 if sizes.size else 0, top / 1e7)
    across = Axis("step", (0.5, max(move.shape[1] for move in moves.values()) + 0.5))
    up = Axis("distance moved", (bottom, top), log=True)
    names, charts = subject.problem.parameter_names(), []
    for place in places:
        title = names[place] if names else f"parameter {place + 1}"
        charts.append(chart := Chart(title, across, up))
        for run, move in moves.items():
            x, y = np.arange(1, move.shape[1] + 1), move[place].clip(bottom / 1e9, top * 1e9)
            style, label = subject.style(run), subject.label(run)
            chart.lines.append(Line(x, y, style, label, dots=len(x) < 12, values=move[place]))
            _mark_off_scale(chart, chart.lines[-1])
    return charts


def _recent_mean(moves: Array) -> Array:
    """A parameter that turns round barely moves for a step, which would show as a deep spike."""
    window, count = np.ones(_RECENT), moves.shape[1]
    sums = np.array([np.convolve(row, window)[:count] for row in moves])
    return np.asarray(sums / np.minimum(np.arange(1, count + 1), _RECENT))
