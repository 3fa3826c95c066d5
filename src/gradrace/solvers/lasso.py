"""Newton's step under an L1 penalty, by an active-set method that gives exact zeros."""

from collections.abc import Callable

import numpy as np

from gradrace.base.arrays import Array
from gradrace.problems.objective import Objective

MOST_ACTIVE = 3000
_FEWEST_CANDIDATES = 200
# A trace of L2, which shares a weight evenly between columns that tie.
_TIE = 1e-11
_MOST_ROUNDS, _FIRST_DAMPING = 200, 0.01

# Takes a product, its goal, its diagonal and an accuracy.
LinearSolver = Callable[[Callable[[Array], Array], Array, Array, float], tuple[Array, bool]]


def lasso_move(objective: Objective, weights: Array, gradient: Array) -> tuple[Array, bool]:
    """The step, and whether it took in every weight that wants to move."""
    l1_weights = np.broadcast_to(objective.l1_weights, weights.shape)
    excess = np.where((weights != 0) | (l1_weights == 0), np.inf, np.abs(gradient) - l1_weights)
    room = min(max(2 * np.isinf(excess).sum(), _FEWEST_CANDIDATES), MOST_ACTIVE, excess.size)
    among = np.zeros(weights.shape, bool)
    among.flat[np.argsort(-excess, axis=None, kind="stable")[:room]] = True
    hessian = objective.hessian(weights, among=among)
    tie = _TIE * (hessian.diagonal().mean() or 1.0)
    linear = gradient[among] - hessian @ weights[among]
    hessian[np.diag_indices(room)] += tie
    goal, move = _solve(hessian, linear, l1_weights[among], weights[among]), np.zeros(weights.shape)
    move[among] = goal - weights[among]
    return move, not (excess[~among] > 0).any()


def wide_lasso_move(
    objective: Objective, weights: Array, gradient: Array, accuracy: float, solve: LinearSolver
) -> tuple[Array, bool]:
    """The same without a matrix: conjugate gradients among the weights that are free to move.

    Also says whether the slope that is left has fallen to the share `accuracy`.
    """
    product, l1_weights = objective.hessian_product(weights), objective.l1_weights
    curvatures = objective.diagonal(weights)
    diagonal = curvatures + curvatures[:, -1].mean() / 100 + objective.penalties + 1e-18
    point, slopes, goal, damping = weights, gradient, None, _FIRST_DAMPING
    for _ in range(_MOST_ROUNDS):
        at_zero = np.sign(slopes) * np.maximum(np.abs(slopes) - l1_weights, 0)
        steepest = np.where(point != 0, slopes + l1_weights * np.sign(point), at_zero)
        left = float((steepest**2 / diagonal).sum())
        if left <= (goal := goal or max(accuracy**2 * left, 1e-28)):
            return point - weights, True
        signs = np.where(point != 0, np.sign(point), -np.sign(steepest))
        free = (signs != 0) | (l1_weights == 0)

        def damped(move: Array, free: Array = free, damping: float = damping) -> Array:
            return np.asarray(free * product(move) + damping * diagonal * move)

        direction = solve(damped, -steepest, diagonal, 0.2)[0]
        for length in 0.5 ** np.arange(40):
            trial = point + length * direction
            trial[(trial * signs < 0) & (l1_weights > 0)] = 0
            curved, growth = product(trial - point), np.abs(trial) - np.abs(point)
            if ((slopes + curved / 2) * (trial - point) + l1_weights * growth).sum() < 0:
                break
        else:
            break
        # Where many weights would cross 0, shorter steps along the slope get further.
        point, slopes, damping = trial, slopes + curved, damping * (0.3 if length == 1 else 3)
    return point - weights, False


def _solve(hessian: Array, linear: Array, l1_weights: Array, start: Array) -> Array:
    """Minimises ½ wᵀHw + linear·w + l1_weights·|w|. Each round lowers it."""
    weights, signs = start.copy(), np.sign(start)
    active, adding = (weights != 0) | (l1_weights == 0), 16
    slack = 1e-14 * (np.abs(linear).max() + l1_weights)
    for _ in range(20 * len(weights) + 100):
        free = np.flatnonzero(active)
        goal = np.linalg.solve(hessian[np.ix_(free, free)], -(linear + l1_weights * signs)[free])
        crossing = (l1_weights[free] > 0) & (goal * signs[free] <= 0)
        if crossing.any():
            shares = np.full(len(free), np.inf)
            before = weights[free][crossing]
            shares[crossing] = before / np.where(before == 0, 1, before - goal[crossing])
            weights[free] += (share := shares.min()) * (goal - weights[free])
            leaving = free[shares == share]
            weights[leaving], active[leaving] = 0.0, False
            if not share and not (active & (weights == 0) & (l1_weights > 0)).any():
                # All newcomers turned back. One alone cannot, but for rounding.
                if adding == 1:
                    break
                adding = 1
            continue
        weights[free] = goal
        slopes = hessian @ weights + linear
        excess = np.where(active, 0, np.abs(slopes) - l1_weights - slack)
        joining = np.argsort(-excess, kind="stable")[: min(adding, int((excess > 0).sum()))]
        if not len(joining):
            break
        active[joining], signs[joining] = True, -np.sign(slopes[joining])
    return weights
