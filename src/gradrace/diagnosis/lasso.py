"""Newton's step under an L1 penalty, by an active-set method that gives exact zeros."""

import numpy as np

from gradrace.problems.objective import Objective
from gradrace.problems.problem import Array

MOST_ACTIVE = 3000
_FEWEST_CANDIDATES = 200
# A trace of L2, which shares a weight evenly between columns that tie.
_TIE = 1e-11


def lasso_move(objective: Objective, weights: Array, gradient: Array) -> tuple[Array, bool]:
    """The step, and whether it took in every weight that wants to move."""
    thresholds = np.broadcast_to(objective.thresholds, weights.shape)
    excess = np.where((weights != 0) | (thresholds == 0), np.inf, np.abs(gradient) - thresholds)
    room = min(max(2 * np.isinf(excess).sum(), _FEWEST_CANDIDATES), MOST_ACTIVE, excess.size)
    among = np.zeros(weights.shape, bool)
    among.flat[np.argsort(-excess, axis=None, kind="stable")[:room]] = True
    hessian = objective.hessian(weights, among=among)
    tie = _TIE * (hessian.diagonal().mean() or 1.0)
    linear = gradient[among] - hessian @ weights[among]
    hessian[np.diag_indices(room)] += tie
    goal, move = _solve(hessian, linear, thresholds[among], weights[among]), np.zeros(weights.shape)
    move[among] = goal - weights[among]
    return move, not (excess[~among] > 0).any()


def _solve(hessian: Array, linear: Array, thresholds: Array, start: Array) -> Array:
    """Minimises ½ wᵀHw + linear·w + thresholds·|w|. Each round lowers it."""
    weights, signs = start.copy(), np.sign(start)
    active, adding = (weights != 0) | (thresholds == 0), 16
    slack = 1e-14 * (np.abs(linear).max() + thresholds)
    for _ in range(20 * len(weights) + 100):
        own = np.flatnonzero(active)
        goal = np.linalg.solve(hessian[np.ix_(own, own)], -(linear + thresholds * signs)[own])
        crossing = (thresholds[own] > 0) & (goal * signs[own] <= 0)
        if crossing.any():
            shares = np.full(len(own), np.inf)
            before = weights[own][crossing]
            shares[crossing] = before / np.where(before == 0, 1, before - goal[crossing])
            weights[own] += (share := shares.min()) * (goal - weights[own])
            leaving = own[shares == share]
            weights[leaving], active[leaving] = 0.0, False
            if not share and not (active & (weights == 0) & (thresholds > 0)).any():
                # All newcomers turned back. One alone cannot, but for rounding.
                if adding == 1:
                    break
                adding = 1
            continue
        weights[own] = goal
        slopes = hessian @ weights + linear
        excess = np.where(active, 0, np.abs(slopes) - thresholds - slack)
        joining = np.argsort(-excess, kind="stable")[: min(adding, int((excess > 0).sum()))]
        if not len(joining):
            break
        active[joining], signs[joining] = True, -np.sign(slopes[joining])
    return weights
