"""How far each optimizer moves a weight, against how common its feature is."""

import numpy as np

from gradrace.base.arrays import Array
from gradrace.engine.advance import advance
from gradrace.engine.runs import Runs
from gradrace.problems.linear import LinearProblem
from gradrace.racing.finishes import Finish
from gradrace.report.chart import Axis, Chart, Line
from gradrace.report.subject import Subject
from gradrace.rules.yardsticks import Yardstick

_GROUPS, _EACH = 14, 60
_STEPS_FOLLOWED = 60
_TYPICAL_SLOPE = 0.5


def frequency_chart(subject: Subject) -> Chart | None:
    """After one epoch at each best rate: the move that one more row causes, momentum included."""
    problem = subject.problem
    runs = [run for run in subject.shown if not isinstance(run.entrant.rule, Yardstick)]
    if not (isinstance(problem, LinearProblem) and problem.sparse_rows and runs):
        return None
    shares = problem.training.moments.stored / problem.rows
    used = np.flatnonzero((shares > 0) & (problem.training.scaling.factors > 0))
    if not len(used):
        return None
    edges = np.geomspace(shares[used].min(), shares[used].max(), _GROUPS + 1)[1:-1]
    owners = np.searchsorted(edges, shares[used])
    members = [used[owners == group] for group in np.unique(owners)]
    groups = [own[:: len(own) // _EACH + 1] for own in members]
    across, ends = (
        np.array([np.median(shares[own]) for own in groups]),
        np.cumsum([*map(len, groups)]),
    )
    lines = []
    for run in runs:
        moves = np.split(_moves(problem, run, np.concatenate(groups)), ends[:-1])
        if ((sizes := np.array([np.median(own) for own in moves])) > 0).any():
            label, sizes = run.entrant.label, np.where(sizes > 0, sizes, np.nan)
            lines.append(Line(across, sizes, subject.styles[label], label, dots=True))
    if not lines:
        return None
    low, high = np.nanquantile([line.y for line in lines], [0, 1])
    return Chart(
        "Step size against feature frequency",
        Axis("share of rows that have the feature", (across[0] / 1.5, across[-1] * 1.5), log=True),
        Axis("move from one row", (low / 2, high * 2), log=True),
        lines,
    )


def _moves(problem: LinearProblem, run: Finish, columns: Array) -> Array:
    recipe, batch = run.runs.recipe, run.entrant.batch_size
    at = max(min(problem.steps_per_epoch(batch), recipe.budget // 2), 1)
    (runs,) = advance(problem, [Runs.begin(problem, recipe, [run.rate])], [at])
    # The second row follows the same weights without the gradient.
    like = np.zeros((2, len(columns)))
    inputs = {
        **recipe.step.constants(np.float64, recipe.budget),
        **{f"state.{name}": like + own[columns, 0] for name, own in runs.state.items()},
        **{f"state.{name}": own[0] for name, own in runs.carry.items()},
        **{"param": like, "lr": run.rate, "grad_scale": 1.0, "stops": 0.0},
    }
    grad = like + np.array([[_TYPICAL_SLOPE / (batch or problem.rows)], [0]])
    for t in range(at + 1, at + 1 + _STEPS_FOLLOWED):
        given = {"t": t, "grad": grad if t == at + 1 else like}
        inputs |= recipe.step.update.run_numpy({**inputs, **given}, like)
    return np.asarray(np.nan_to_num(np.abs(np.subtract(*inputs["param"])), posinf=0))
