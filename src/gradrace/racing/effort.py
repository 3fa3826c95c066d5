"""Weighs what a race costs, to decide how many rates and checks it can afford."""

from gradrace.racing.ranking import Ranking

# Efforts are in the multiplications that `Problem.effort` counts.
# A race is cheap if a whole run takes no more than this. A step on rows has more to do than that
# counts, so a table's limit is lower.
_CHEAP_FORMULA, _CHEAP_TABLE = 3e7, 1e5
# A race on sparse rows is costly if a whole run takes more than this.
_COSTLY_SPARSE_TABLE = 1e8
# A check that only draws the loss curve is so many times rarer, if it takes more than so much.
_RARER, _COSTLY_CHECK = 4, 1e8
_FEWEST_CHECKS, _MOST_CHECKS = 2, 200
# A run that may be stopped early, or whose length is in steps, is scored at least so many times.
USUAL_CHECKS = 10


def is_cheap(ranking: Ranking) -> bool:
    """Returns whether runs cost so little that more of them hardly matter."""
    problem = ranking.problem
    limit = _CHEAP_TABLE if problem.rows else _CHEAP_FORMULA
    return problem.solvable() is not None and _run_effort(ranking) <= limit


def is_costly(ranking: Ranking) -> bool:
    """Returns whether it is a large race on sparse rows, where each further rate costs in full."""
    problem = ranking.problem.solvable()
    if not (problem and problem.touches(1)):
        return False
    return ranking.budget.unit == "epochs" and _run_effort(ranking) > _COSTLY_SPARSE_TABLE


def _run_effort(ranking: Ranking) -> float:
    return ranking.budget.amount * ranking.problem.effort(None)


def checks_for(ranking: Ranking, batch_size: int | None, decides: bool, fewest: int) -> int:
    """Returns how many times a network's run is scored: once an epoch, within limits.

    `decides` says whether anything hangs on the checks before the last.
    """
    problem, budget = ranking.problem, ranking.budget
    steps = budget.steps(problem, batch_size)
    epochs = steps // problem.steps_per_epoch(batch_size)
    wanted = max(epochs, USUAL_CHECKS if budget.unit == "steps" else fewest)
    checks = min(wanted, steps, _MOST_CHECKS)
    if not decides and problem.effort(None) > _COSTLY_CHECK:
        return min(checks, max(checks // _RARER, _FEWEST_CHECKS))
    return checks
