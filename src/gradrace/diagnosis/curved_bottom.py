"""Checks a minimum of a Python function by its Hessian.

The Hessian must be positive definite, Newton steps with it must converge, and further calls of the
function must bear it out.
"""

from __future__ import annotations

import numpy as np

from gradrace.base.arrays import Array
from gradrace.solvers.quadratic_model import QuadraticModel
from gradrace.solvers.vicinity import CURVATURE_STEP, Bottom, Vicinity
from gradrace.tracing.intervals import EPS

_MOST_HESSIANS = 4
# Eigenvalues of a Hessian with a unit diagonal. Below the first, finite differences may have the
# sign wrong. Below the second, it is surely negative. Above the third, little is coupled.
_LEAST_EIGENVALUE, _SURELY_NEGATIVE, _NEARLY_DIAGONAL = 1e-3, -0.01, 0.9
# A later Hessian's steps are at most so many times the first ones.
_MOST_STRETCH = 100
# Probes go this share of a step ahead, and `_BACK` times as far behind. The distances are
# unequal, since coarsely rounded values would look perfectly symmetric.
_PROBE, _BACK = 0.3, 0.77
# The gradient is probed at another distance, so that a higher power cannot match both.
_JAC_PROBE = 0.1
# The values must put the minimum within this share of a probe from the point.
_LARGEST_OFFSET = 0.4
# What a probe finds must agree with the model within this factor.
_AGREEMENT = 1.25


def curved_bottom(here: Vicinity) -> Bottom | None:
    """Returns the minimum nearby, if a Hessian shows one. `here` is moved to it."""
    free = ~here.on_bound()
    if not _bounds_hold_the_rest(here, free):
        return None
    if not free.any():
        return Bottom(here.point, np.zeros(len(free)), here.tolerance())
    steps = _first_steps(here, free)
    axes = np.diag(steps)[:, free]
    for attempt in range(_MOST_HESSIANS):
        model = QuadraticModel(here, axes)
        if not model.is_finite:
            return None
        if attempt == 0 and (factors := model.rescale(steps, free)) is not None:
            axes = axes * factors
            continue
        if model.lowest_eigenvalue < _SURELY_NEGATIVE or not model.curvatures.any():
            return None
        if _is_definite(here, model) and (bottom := _checked(here, model)):
            return bottom if _bounds_hold_the_rest(here, free) else None
        if not here.can_move:
            return None
        # Along whitened steps, each finite difference errs by a share of its own size.
        axes = axes @ model.whitened
        axes = axes * np.fmin(1, _MOST_STRETCH * steps[free, None] / np.abs(axes[free])).min(axis=0)
    return None


def _bounds_hold_the_rest(here: Vicinity, free: Array) -> bool:
    return bool((here.held() == ~free).all())


def _first_steps(here: Vicinity, free: Array) -> Array:
    """Returns steps for second differences that keep well clear of the bounds."""
    steps, box = here.step_sizes(CURVATURE_STEP), here.function.box
    if not box:
        return steps
    room = np.fmin(box.high - here.point, here.point - box.low)
    return np.where(free, np.fmin(steps, room / 4), steps)


def _is_definite(here: Vicinity, model: QuadraticModel) -> bool:
    """Returns whether it curves upwards in every direction by more than its errors can explain."""
    noise = 0.0 if here.function.has_jac else here.rounding
    scaled_noise = noise / model.curvatures.min()
    return bool(model.lowest_eigenvalue > np.maximum(_LEAST_EIGENVALUE, scaled_noise))


def _checked(here: Vicinity, model: QuadraticModel) -> Bottom | None:
    """Returns the point that Newton steps lead to, if probes around it agree with the model."""
    last_step = model.descend()
    if last_step is None or (here.function.has_jac and not _jac_is_linear(model)):
        return None
    distance = _distance_by_values(here, model)
    if distance is None:
        return None
    reach, tolerance = np.abs(last_step) + distance, here.curved_tolerance()
    return Bottom(here.point, reach, tolerance) if (reach <= tolerance).all() else None


def _jac_is_linear(model: QuadraticModel) -> bool:
    """Returns whether, from a point behind, a Newton step leads back in every direction at once.

    It does not where the Hessian vanishes at the point, as for a cube.
    """
    shares = _JAC_PROBE * _away_from_steps(_JAC_PROBE * model.whitened)
    slopes = model.jac_after(-model.axes @ model.whitened @ shares)
    return _is_about_one(-slopes @ model.whitened / model.typical_curvature / shares)


def _distance_by_values(here: Vicinity, model: QuadraticModel) -> Array | None:
    """Returns how far from the point the values put the minimum, in each variable.

    None means that they contradict the model. They do so at a kink, where the Hessian is
    singular, and where the gradient is wrong.
    """
    probes = _probes(model, here.function.has_jac)
    moves = model.axes @ probes
    ahead, behind = here.rises(moves), here.rises(-_BACK * moves)
    # In this sum the slope cancels, which leaves the rise that is due to curvature.
    from_curvature = (behind + _BACK * ahead) / (_BACK + _BACK**2)
    expected = (probes * (model.hessian @ probes)).sum(axis=0) / 2
    offsets = (np.abs(ahead - from_curvature) + EPS * abs(here.value)) / (2 * from_curvature)
    if not (_is_about_one(from_curvature / expected) and (offsets < _LARGEST_OFFSET).all()):
        return None
    return np.asarray((np.abs(moves) * offsets).max(axis=1))


def _probes(model: QuadraticModel, has_jac: bool) -> Array:
    """Returns the moves at which to compare the values with the model, in units of its steps."""
    size = len(model.hessian)
    mixes = np.random.default_rng(0).normal(size=(size, min(size, 2))) / size**0.5
    flattest = np.eye(size, 1)
    if has_jac:
        # The gradient has been checked in every direction, and only needs to match the values.
        directions = [flattest, mixes]
    else:
        # Turning the eigenvectors back gives a probe near each axis. Where eigenvalues are equal,
        # the eigenvectors themselves would mix a flat axis with others, and hide it.
        one_more = flattest if model.lowest_eigenvalue < _NEARLY_DIAGONAL else mixes[:, :1]
        directions = [model.eigenvectors.T, one_more]
    probes = _PROBE * model.whitened @ np.hstack(directions)
    return np.asarray(probes * _away_from_steps(probes))


def _away_from_steps(probes: Array) -> Array:
    """Returns factors that make each probe clearly shorter or longer than the model's own steps.

    At the same distance, any even function would agree with the model.
    """
    lengths = np.abs(probes).max(axis=0)
    return np.asarray(np.where(lengths < 1, np.fmin(lengths, 0.5), np.fmax(lengths, 2)) / lengths)


def _is_about_one(ratios: Array) -> bool:
    return bool(((ratios > 1 / _AGREEMENT) & (ratios < _AGREEMENT)).all())
