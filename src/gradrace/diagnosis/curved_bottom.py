"""Checks a minimum of a Python function by its Hessian, in about n²/2 calls or n gradients."""

from __future__ import annotations

import math
from functools import cached_property

import numpy as np

from gradrace.base.arrays import Array
from gradrace.solvers.spectra import spectra
from gradrace.solvers.vicinity import CURVATURE_STEP, Bottom, Vicinity
from gradrace.tracing.intervals import EPS

# Steps are chosen to make a second difference this many roundings of the value.
_CLEAR = 1e5
# Of a Hessian with a unit diagonal. Below it, finite differences may have the sign wrong.
_LEAST_EIGENVALUE = 1e-3
# Probes go this share of a step ahead, and `_BACK` times as far behind. The distances are
# unequal, since coarsely rounded values would look perfectly symmetric.
_PROBE, _BACK = 0.3, 0.77
# The gradient is probed at another distance, so that a higher power cannot match both.
_JAC_PROBE = 0.1
_MOST_HESSIANS, _MOST_NEWTON_STEPS = 4, 6


class _Model:
    """A quadratic around the point, in units of the steps that are the columns of `axes`."""

    def __init__(self, here: Vicinity, axes: Array) -> None:
        self._here, self.axes = here, axes
        self.floor = _CLEAR * EPS * abs(here.value)
        if here.function.has_jac:
            self.slopes = self.slopes_here()
            ahead = np.array([self.jac_after(axis) for axis in axes.T]) - self.slopes
            self.hessian = (ahead + ahead.T) / 2
        else:
            ahead, behind = here.rises(axes), here.rises(-axes)
            self.slopes, self.hessian = (ahead - behind) / 2, np.diag(ahead + behind)
            for at in range(1, len(ahead)):
                both = here.rises(axes[:, :at] + axes[:, at, None])
                self.hessian[at, :at] = self.hessian[:at, at] = both - ahead[:at] - ahead[at]
        self.curvatures = np.abs(self.hessian.diagonal())
        (scales,), (self._eigenvalues,), (self.eigenvectors,) = spectra(self.hessian[None])
        self._conjugate = scales[:, None] * self.eigenvectors

    def jac_after(self, move: Array) -> Array:
        function = self._here.function
        point = function.confine((self._here.point + move)[:, None])[:, 0]
        return np.asarray(function.slope(point) @ self.axes)

    def slopes_here(self) -> Array:
        """The slopes at the current point, which may have moved since the model was made."""
        if self._here.function.has_jac:
            return self.jac_after(np.zeros(len(self.axes)))
        return np.asarray((self._here.rises(self.axes) - self._here.rises(-self.axes)) / 2)

    @property
    def lowest_eigenvalue(self) -> float:
        return float(self._eigenvalues[0])

    @property
    def is_definite(self) -> bool:
        """Whether it curves upwards in every direction by more than its errors can explain."""
        noise = 0.0 if self._here.function.has_jac else self._here.rounding
        scaled_noise = noise / self.curvatures.min()
        return bool(self.lowest_eigenvalue > np.maximum(_LEAST_EIGENVALUE, scaled_noise))

    @cached_property
    def level(self) -> float:
        return max(self.floor, float(np.exp(np.log(self.curvatures + 1e-300).mean())))

    @cached_property
    def whitened(self) -> Array:
        """Conjugate steps, the flattest first, along each of which the curvature is `level`."""
        lengths = np.sqrt(self.level / np.abs(self._eigenvalues).clip(1e-6))
        return np.asarray(self._conjugate * lengths)

    def newton_step(self, slopes: Array) -> Array:
        return np.asarray(-self._conjugate @ (slopes @ self._conjugate / self._eigenvalues))


def curved_bottom(here: Vicinity) -> Bottom | None:
    """Takes Newton steps, and checks that they end where the Hessian is positive definite."""
    free = ~here.on_bound()
    if (here.held() == free).any():
        return None
    if not free.any():
        return Bottom(here.point, np.zeros(len(free)), here.tolerance())
    steps = here.step_sizes(CURVATURE_STEP)
    if box := here.function.box:
        room = np.fmin(box.high - here.point, here.point - box.low)
        steps = np.where(free, np.fmin(steps, room / 4), steps)
    axes = np.diag(steps)[:, free]
    for attempt in range(_MOST_HESSIANS):
        model = _Model(here, axes)
        if not (np.isfinite(model.hessian).all() and np.isfinite(model.slopes).all()):
            return None
        if not attempt and (factors := _rescaling(here, model, steps, free)) is not None:
            axes = axes * factors
            continue
        if model.lowest_eigenvalue < -0.01 or not model.curvatures.any():
            return None
        if model.is_definite and (bottom := _checked(here, model)):
            return None if (here.held() == free).any() else bottom
        if not here.can_move:
            return None
        # Along whitened steps, each finite difference errs by a share of its own size.
        axes = axes @ model.whitened
        axes = axes * np.fmin(1, 100 * steps[free, None] / np.abs(axes[free])).min(axis=0)
    return None


def _descent(here: Vicinity) -> float:
    """It is capped, since a very high start says nothing of how fine the minimum is."""
    return min(abs(here.function.start_loss - here.value), 1.0)


def _rescaling(here: Vicinity, model: _Model, steps: Array, free: Array) -> Array | None:
    """Updates the lengths from the model, and gives factors for its steps if those do not suit."""
    is_clear = model.curvatures > model.floor / 100
    lengths = steps[free] * np.sqrt((_descent(here) + abs(here.value)) / model.curvatures)
    is_known = is_clear & (lengths > 0)
    here.lengths[free] = np.where(is_known, lengths, 100 * here.lengths[free])
    finer = np.fmin(here.step_sizes(CURVATURE_STEP) / steps, 1)[free]
    to_floor = np.sqrt(model.floor / model.curvatures)
    factors = np.where(is_clear, finer, to_floor.clip(1, 1e3))
    if ((factors > 1 / 30) & (factors <= 1)).all():
        return None
    return np.asarray(np.fmax(factors, np.fmin(to_floor, 1)))


def _tolerance(here: Vicinity) -> Array:
    """A variable that ends near 0 keeps its large unit, if its start and its curvature show one."""
    without_constant = np.sqrt(_descent(here) / (_descent(here) + abs(here.value) + 1e-300))
    units = np.fmin(np.abs(here.function.start), here.lengths * without_constant)
    return here.tolerance(np.fmax(units, 1.0))


def _checked(here: Vicinity, model: _Model) -> Bottom | None:
    if (last_step := _newton(here, model)) is None:
        return None
    if here.function.has_jac and not _jac_is_linear(model):
        return None
    if (doubt := _doubt_of_values(here, model)) is None:
        return None
    reach, tolerance = np.abs(last_step) + doubt, _tolerance(here)
    return Bottom(here.point, reach, tolerance) if (reach <= tolerance).all() else None


def _newton(here: Vicinity, model: _Model) -> Array | None:
    """Takes steps with the model's Hessian, and returns the last one once it is negligible."""
    slopes, last_length = model.slopes, math.inf
    for _ in range(_MOST_NEWTON_STEPS):
        shares = model.newton_step(slopes)
        step, length = model.axes @ shares, float(np.abs(shares).max())
        is_negligible = (
            length < 0.1
            and (np.abs(step) <= _tolerance(here) / 4).all()
            and -slopes @ shares <= 10 * here.function.tolerance(here.value) + 1e-300
        )
        value = float(here.values(step[:, None])[0])
        if value <= here.value + 8 * EPS * abs(here.value) and here.can_move:
            here.move_to(here.point + step, value)
        elif not is_negligible:
            return None
        if is_negligible:
            return np.asarray(step)
        if length > last_length / 3:
            return None
        slopes, last_length = model.slopes_here(), length
    return None


def _jac_is_linear(model: _Model) -> bool:
    """From a point behind, a Newton step must lead back in every direction at once.

    It does not where the Hessian vanishes at the point, as for a cube.
    """
    shares = _JAC_PROBE * _away_from_steps(_JAC_PROBE * model.whitened)
    slopes = model.jac_after(-model.axes @ model.whitened @ shares)
    return _is_about_one(-slopes @ model.whitened / model.level / shares)


def _doubt_of_values(here: Vicinity, model: _Model) -> Array | None:
    """How far from the point the values put the minimum, or None if they contradict the model.

    They do so at a kink, where the Hessian is singular, and where the gradient is wrong.
    """
    ways = _probes(model, here.function.has_jac)
    moves = model.axes @ ways
    ahead, behind = here.rises(moves), here.rises(-_BACK * moves)
    from_curvature = (behind + _BACK * ahead) / (_BACK + _BACK**2)
    expected = (ways * (model.hessian @ ways)).sum(axis=0) / 2
    offsets = (np.abs(ahead - from_curvature) + EPS * abs(here.value)) / (2 * from_curvature)
    if not (_is_about_one(from_curvature / expected) and (offsets < 0.4).all()):
        return None
    return np.asarray((np.abs(moves) * offsets).max(axis=1))


def _probes(model: _Model, has_jac: bool) -> Array:
    """The directions in which to compare the values with the model, in units of its steps."""
    size = len(model.hessian)
    mixes = np.random.default_rng(0).normal(size=(size, min(size, 2))) / size**0.5
    flattest = np.eye(size, 1)
    if has_jac:
        # The gradient has been checked in every direction, and only needs to match the values.
        weights = [flattest, mixes]
    else:
        # Turning the eigenvectors back gives a probe near each axis. Where eigenvalues are equal,
        # the eigenvectors themselves would mix a flat axis with others, and hide it.
        weights = [
            model.eigenvectors.T,
            flattest if model.lowest_eigenvalue < 0.9 else mixes[:, :1],
        ]
    ways = _PROBE * model.whitened @ np.hstack(weights)
    return np.asarray(ways * _away_from_steps(ways))


def _away_from_steps(ways: Array) -> Array:
    """Factors that make each probe clearly shorter or longer than the model's own steps.

    At the same distance, any even function would agree with the model.
    """
    lengths = np.abs(ways).max(axis=0)
    return np.asarray(np.where(lengths < 1, np.fmin(lengths, 0.5), np.fmax(lengths, 2)) / lengths)


def _is_about_one(ratios: Array) -> bool:
    return bool(((ratios > 0.8) & (ratios < 1.25)).all())
