"""Charts how far the optimizers really move each parameter."""

from collections.abc import Mapping, Sequence

import numpy as np

from gradrace.base.arrays import Array
from gradrace.base.messages import say
from gradrace.problems.problem import Solvable
from gradrace.racing.records import Record
from gradrace.report.chart import MOST_DOTS, Axis, Chart, Line
from gradrace.report.drawn_race import DrawnRace
from gradrace.report.labels import parameter_labels
from gradrace.report.scales import add_line

_MOST_PARAMETERS = 4
# The steps in a moving average.
_RECENT = 6
# On data, a chart shows half of the longest record of steps, but at least so many.
_FEWEST_STEPS = 12


def frequency_charts(race: DrawnRace) -> list[Chart]:
    """Returns the chart of step size against feature frequency, if the race has sparse features."""
    if not race.feature_steps:
        return []
    frequencies, moves = race.feature_steps
    low, high = np.nanquantile(list(moves.values()), [0, 1])
    lines = [
        Line(frequencies, sizes, race.style(run), race.label(run), dots=True)
        for run, sizes in moves.items()
    ]
    xlim = frequencies[0] / 1.5, frequencies[-1] * 1.5
    across = Axis(say("share of rows that have the feature"), xlim, log=True)
    up = Axis(say("move from one row"), (low / 2, high * 2), log=True)
    return [Chart(say("Step size against feature frequency"), across, up, lines)]


def step_charts(race: DrawnRace, problem: Solvable, runs: Sequence[Record]) -> list[Chart]:
    """Returns a chart for each of a few parameters, of how far it moved in the first steps."""
    moves = _first_moves(problem, runs)
    if not moves:
        return []
    chosen = _parameters_to_show(moves)
    longest = max(move.shape[1] for move in moves.values())
    across = Axis(say("step"), (0.5, longest + 0.5))
    up = _distance_axis(np.concatenate([move[chosen].ravel() for move in moves.values()]))
    bottom, top = up.limits
    names, charts = parameter_labels(problem), []
    for index in chosen:
        title = names[index] if names else say("parameter {number}", number=index + 1)
        chart = Chart(title, across, up)
        for run, move in moves.items():
            x, y = np.arange(1, move.shape[1] + 1), move[index].clip(bottom / 1e9, top * 1e9)
            style, label, dots = race.style(run), race.label(run), len(x) <= MOST_DOTS
            add_line(chart, Line(x, y, style, label, dots=dots, values=move[index]))
        charts.append(chart)
    return charts


def _first_moves(problem: Solvable, runs: Sequence[Record]) -> dict[Record, Array]:
    """Returns each run's smoothed moves as (parameters, steps), in the user's units."""
    moves = {}
    for run in runs:
        # At first every step is recorded, and later ever fewer.
        count = int((run.marks == np.arange(len(run.marks))).sum())
        if count > 1 and run.path is not None:
            params = problem.in_user_units(run.path[:, :count]).reshape(count, -1).T
            moves[run] = np.abs(np.diff(params))
    steps = max((move.shape[1] for move in moves.values()), default=0)
    if problem.rows:
        steps = max(steps // 2, _FEWEST_STEPS)
    return {run: _moving_average(move[:, :steps]) for run, move in moves.items()}


def _moving_average(moves: Array) -> Array:
    """Smooths the moves. A parameter that turns round barely moves, which would be a deep spike."""
    window, count = np.ones(_RECENT), moves.shape[1]
    sums = np.array([np.convolve(row, window)[:count] for row in moves])
    return np.asarray(sums / np.minimum(np.arange(1, count + 1), _RECENT))


def _parameters_to_show(moves: Mapping[Record, Array]) -> list[int]:
    """Returns the indices of all the parameters, or of a few from the fastest to the slowest."""
    typical = np.median([np.median(move, axis=1) for move in moves.values()], axis=0)
    if len(typical) <= _MOST_PARAMETERS:
        return list(range(len(typical)))
    moving = np.argsort(-typical)[: max(np.count_nonzero(typical), 1)]
    ranks = np.linspace(0, len(moving) - 1, min(len(moving), _MOST_PARAMETERS)).astype(int)
    return list(moving[ranks].tolist())


def _distance_axis(distances: Array) -> Axis:
    """Returns a logarithmic axis that holds all but the most extreme distances."""
    distances = distances[(distances > 0) & (distances < 1e300)]
    top, bottom = 1.0, 0.0
    if distances.size:
        top = 5 * float(np.quantile(distances, 0.99))
        bottom = float(np.quantile(distances, 0.03)) / 3
    return Axis(say("distance moved"), (max(bottom, top / 1e7), top), log=True)
