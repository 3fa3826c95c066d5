"""Measures how far one more row would move the weights of rare and of common sparse features."""

from collections.abc import Sequence

import numpy as np

from gradrace.base.arrays import Array
from gradrace.engine.advance import advance
from gradrace.engine.runs import Runs
from gradrace.problems.linear import LinearProblem
from gradrace.racing.records import Record
from gradrace.report.drawn_race import FeatureSteps

# Features are grouped by their frequency, and so many of each group are measured.
_GROUPS, _MOST_IN_A_GROUP = 14, 60
# Momentum spreads a row's effect over the following steps, so that many are added up.
_STEPS_FOLLOWED = 60
# The derivative of a typical row's loss in its score.
_TYPICAL_SLOPE = 0.5


def feature_steps(problem: LinearProblem, runs: Sequence[Record]) -> FeatureSteps | None:
    """Returns each run's median move in each group of features, or None if nothing moves."""
    frequencies = problem.training.moments.stored / problem.rows
    used = np.flatnonzero((frequencies > 0) & (problem.training.scaling.factors > 0))
    if not len(used):
        return None
    groups = _by_frequency(used, frequencies[used])
    boundaries = np.cumsum([len(group) for group in groups])[:-1]
    moves = {}
    for run in runs:
        # A rule that couples the parameters has no move for one weight alone.
        if not run.runs or run.runs.recipe.step.update.couples:
            continue
        each = _moves_from_one_row(problem, run, np.concatenate(groups))
        medians = np.array([np.median(part) for part in np.split(each, boundaries)])
        if (medians > 0).any():
            moves[run] = np.where(medians > 0, medians, np.nan)
    if not moves:
        return None
    return FeatureSteps(np.array([np.median(frequencies[group]) for group in groups]), moves)


def _by_frequency(columns: Array, frequencies: Array) -> list[Array]:
    """Returns samples of the columns, in groups from the rarest to the commonest."""
    edges = np.geomspace(frequencies.min(), frequencies.max(), _GROUPS + 1)[1:-1]
    bins = np.searchsorted(edges, frequencies)
    groups = [columns[bins == each] for each in np.unique(bins)]
    return [group[:: len(group) // _MOST_IN_A_GROUP + 1] for group in groups]


def _moves_from_one_row(problem: LinearProblem, run: Record, columns: Array) -> Array:
    """Returns how far one more row after the first epoch moves each of these weights in the end.

    Two copies of the optimizer's state go on from there, and only the first gets the row.
    """
    assert run.runs
    recipe, batch_size = run.runs.recipe, run.setup.batch_size
    steps = max(min(problem.steps_per_epoch(batch_size), recipe.budget // 2), 1)
    (trained,) = advance(problem, [Runs.begin(problem, recipe, [run.rate])], [steps])
    zeros = np.zeros((2, len(columns)))
    values = {
        **recipe.step.constants(np.float64, recipe.budget),
        **{f"state.{name}": zeros + state[columns, 0] for name, state in trained.state.items()},
        **{f"state.{name}": carried[0] for name, carried in trained.carry.items()},
        **{"param": zeros, "lr": run.rate, "grad_scale": 1.0, "stops": 0.0},
    }
    gradient = zeros + np.array([[_TYPICAL_SLOPE / (batch_size or problem.rows)], [0]])
    for step in range(steps + 1, steps + 1 + _STEPS_FOLLOWED):
        values |= recipe.step.update.run_numpy({**values, "t": step, "grad": gradient}, zeros)
        gradient = zeros
    with_row, without_row = values["param"]
    return np.asarray(np.nan_to_num(np.abs(with_row - without_row), posinf=0))
