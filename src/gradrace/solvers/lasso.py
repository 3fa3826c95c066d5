"""Newton's step under an L1 penalty. It sets weights to exactly 0."""

from collections.abc import Callable

import numpy as np

from gradrace.base.arrays import Array
from gradrace.problems.objective import Objective

# A step moves at most the first number of weights, and considers at least the second.
MOST_ACTIVE, _FEWEST_CANDIDATES = 3000, 200
# A trace of L2, which shares a weight evenly between columns that tie.
_TIE = 1e-11
# So many weights join the active set in one round.
_JOINING_AT_ONCE = 16

_MOST_ROUNDS, _MOST_HALVINGS = 200, 40
# Without a matrix, each round's direction is solved to this accuracy, with damping that starts at
# this share of the diagonal.
_DIRECTION_ACCURACY, _FIRST_DAMPING = 0.2, 0.01

# Takes a matrix as a function, a goal, the matrix's diagonal and an accuracy. Returns the vector
# that the matrix maps to the goal, and whether it reached the accuracy.
LinearSolver = Callable[[Callable[[Array], Array], Array, Array, float], tuple[Array, bool]]


def lasso_move(objective: Objective, weights: Array, gradient: Array) -> tuple[Array, bool]:
    """Returns the step, and whether it took in every weight that wants to move.

    Only candidates move: the weights that are in use, and those whose slopes most exceed their L1.
    """
    l1_weights = np.broadcast_to(objective.l1_weights, weights.shape)
    excess = np.where((weights != 0) | (l1_weights == 0), np.inf, np.abs(gradient) - l1_weights)
    count = min(max(2 * np.isinf(excess).sum(), _FEWEST_CANDIDATES), MOST_ACTIVE, excess.size)
    among = np.zeros(weights.shape, bool)
    among.flat[np.argsort(-excess, axis=None, kind="stable")[:count]] = True
    hessian = objective.hessian(weights, among=among)
    linear = gradient[among] - hessian @ weights[among]
    hessian[np.diag_indices(count)] += _TIE * (hessian.diagonal().mean() or 1.0)
    move = np.zeros(weights.shape)
    move[among] = (
        _by_active_set(hessian, linear, l1_weights[among], weights[among]) - weights[among]
    )
    return move, not (excess[~among] > 0).any()


def _by_active_set(hessian: Array, linear: Array, l1_weights: Array, start: Array) -> Array:
    """Returns the w that minimises ½ wᵀHw + linear·w + l1_weights·|w|.

    Each round solves for the active weights with their signs held. One that would cross 0 leaves
    the set. If none would, those outside it whose slopes exceed their L1 join.
    """
    weights, signs = start.copy(), np.sign(start)
    active, joining_at_once = (weights != 0) | (l1_weights == 0), _JOINING_AT_ONCE
    rounding = 1e-14 * (np.abs(linear).max() + l1_weights)
    for _ in range(20 * len(weights) + 100):
        free = np.flatnonzero(active)
        goal = np.linalg.solve(hessian[np.ix_(free, free)], -(linear + l1_weights * signs)[free])
        crossing = (l1_weights[free] > 0) & (goal * signs[free] <= 0)
        if crossing.any():
            shares = _shares_to_zero(weights[free], goal, crossing)
            share = shares.min()
            weights[free] += share * (goal - weights[free])
            leaving = free[shares == share]
            weights[leaving], active[leaving] = 0.0, False
            if share == 0 and not (active & (weights == 0) & (l1_weights > 0)).any():
                # All newcomers turned back. One alone cannot, but for rounding.
                if joining_at_once == 1:
                    break
                joining_at_once = 1
            continue
        weights[free] = goal
        slopes = hessian @ weights + linear
        excess = np.where(active, 0, np.abs(slopes) - l1_weights - rounding)
        count = min(joining_at_once, int((excess > 0).sum()))
        if not count:
            break
        joining = np.argsort(-excess, kind="stable")[:count]
        active[joining], signs[joining] = True, -np.sign(slopes[joining])
    return weights


def _shares_to_zero(weights: Array, goal: Array, crossing: Array) -> Array:
    """Returns the share of the way to the goal at which each weight is 0, or else infinity."""
    shares, before = np.full(len(weights), np.inf), weights[crossing]
    shares[crossing] = before / np.where(before == 0, 1, before - goal[crossing])
    return shares


def wide_lasso_move(
    objective: Objective, weights: Array, gradient: Array, accuracy: float, solve: LinearSolver
) -> tuple[Array, bool]:
    """Returns the step without forming a matrix, by conjugate gradients among the free weights.

    Also returns whether the slope that is left has fallen to the share `accuracy` of the first.
    """
    product, l1_weights = objective.hessian_product(weights), objective.l1_weights
    curvatures = objective.diagonal(weights)
    diagonal = curvatures + curvatures[:, -1].mean() / 100 + objective.penalties + 1e-18
    point, slopes, damping, enough = weights, gradient, _FIRST_DAMPING, None
    for _ in range(_MOST_ROUNDS):
        steepest = _smallest_subgradient(point, slopes, l1_weights)
        left = float((steepest**2 / diagonal).sum())
        if enough is None:
            enough = max(accuracy**2 * left, 1e-28)
        if left <= enough:
            return point - weights, True
        signs = np.where(point != 0, np.sign(point), -np.sign(steepest))
        free = (signs != 0) | (l1_weights == 0)

        def damped(move: Array, free: Array = free, damping: float = damping) -> Array:
            return np.asarray(free * product(move) + damping * diagonal * move)

        direction, _ = solve(damped, -steepest, diagonal, _DIRECTION_ACCURACY)
        for length in 0.5 ** np.arange(_MOST_HALVINGS):
            trial = point + length * direction
            trial[(trial * signs < 0) & (l1_weights > 0)] = 0
            slope_change, growth = product(trial - point), np.abs(trial) - np.abs(point)
            if ((slopes + slope_change / 2) * (trial - point) + l1_weights * growth).sum() < 0:
                break
        else:
            break
        point, slopes = trial, slopes + slope_change
        # Where many weights would cross 0, shorter steps along the slope get further.
        damping *= 0.3 if length == 1 else 3
    return point - weights, False


def _smallest_subgradient(weights: Array, slopes: Array, l1_weights: Array) -> Array:
    """Returns the slopes with the penalty's. At 0, the penalty cancels as much as it can."""
    at_zero = np.sign(slopes) * np.maximum(np.abs(slopes) - l1_weights, 0)
    return np.asarray(np.where(weights != 0, slopes + l1_weights * np.sign(weights), at_zero))
