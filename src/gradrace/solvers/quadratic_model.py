"""A Python function's Hessian by finite differences, and Newton steps with it.

The Hessian costs about n²/2 calls of the function, or n of its gradient.
"""

from __future__ import annotations

import math
from functools import cached_property

import numpy as np

from gradrace.base.arrays import Array
from gradrace.solvers.spectra import spectra
from gradrace.solvers.vicinity import CURVATURE_STEP, Vicinity
from gradrace.tracing.intervals import EPS

# Steps are chosen to make a second difference this many roundings of the value.
_CLEAR = 1e5
# A second difference that is so many times smaller says nothing of the variable's length, which
# is then taken to be as many times longer.
_UNCLEAR = 100
# Steps that are too short grow by at most the first factor. Those that are too long by less than
# the second are kept, which saves a Hessian.
_MOST_LENGTHENING, _TOLERATED_EXCESS = 1e3, 30
# Whitening takes no eigenvalue to be smaller than this.
_FLATTEST = 1e-6

_MOST_NEWTON_STEPS = 6
# Each Newton step must be so many times shorter than the last, or the model is wrong.
_CONTRACTION = 3
# The last Newton step is at most this share of the model's steps, and that share of the tolerance.
_SHARE_OF_STEPS, _SHARE_OF_TOLERANCE = 0.1, 0.25


class QuadraticModel:
    """A quadratic around the point. Its unit steps are the columns of `axes`."""

    def __init__(self, here: Vicinity, axes: Array) -> None:
        self._here, self.axes = here, axes
        self._least_clear = _CLEAR * EPS * abs(here.value)
        self.slopes, self.hessian = (
            self._from_jac() if here.function.has_jac else self._from_values()
        )
        self.curvatures = np.abs(self.hessian.diagonal())
        self._spectrum = spectra(self.hessian[None])
        self.eigenvectors = self._spectrum.eigenvectors[0]
        self.lowest_eigenvalue = float(self._spectrum.eigenvalues[0, 0])

    def _from_jac(self) -> tuple[Array, Array]:
        slopes = self._slopes_here()
        changes = np.array([self.jac_after(axis) for axis in self.axes.T]) - slopes
        return slopes, (changes + changes.T) / 2

    def _from_values(self) -> tuple[Array, Array]:
        here, axes = self._here, self.axes
        ahead, behind = here.rises(axes), here.rises(-axes)
        hessian = np.diag(ahead + behind)
        for at in range(1, len(ahead)):
            along_both = here.rises(axes[:, :at] + axes[:, at, None])
            hessian[at, :at] = hessian[:at, at] = along_both - ahead[:at] - ahead[at]
        return (ahead - behind) / 2, hessian

    def jac_after(self, move: Array) -> Array:
        """Returns the given gradient along the axes, after a move from the point."""
        function = self._here.function
        point = function.confine((self._here.point + move)[:, None])[:, 0]
        return np.asarray(function.slope(point) @ self.axes)

    def _slopes_here(self) -> Array:
        """Returns the slopes at the point, which may have moved since the model was made."""
        if self._here.function.has_jac:
            return self.jac_after(np.zeros(len(self.axes)))
        return np.asarray((self._here.rises(self.axes) - self._here.rises(-self.axes)) / 2)

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite(self.hessian).all() and np.isfinite(self.slopes).all())

    @cached_property
    def typical_curvature(self) -> float:
        """The geometric mean of the curvatures, or more where rounding would hide that."""
        return max(self._least_clear, float(np.exp(np.log(self.curvatures + 1e-300).mean())))

    @cached_property
    def whitened(self) -> Array:
        """Conjugate steps, the flattest first, along each of which the curvature is typical."""
        (scales,), (eigenvalues,), (eigenvectors,) = self._spectrum
        lengths = np.sqrt(self.typical_curvature / np.abs(eigenvalues).clip(_FLATTEST))
        return np.asarray(scales[:, None] * eigenvectors * lengths)

    def rescale(self, steps: Array, free: Array) -> Array | None:
        """Updates the vicinity's lengths from a model that took these steps in the free variables.

        Returns factors for the steps if they do not suit the new lengths, and otherwise None.
        """
        here = self._here
        is_clear = self.curvatures > self._least_clear / _UNCLEAR
        lengths = steps[free] * np.sqrt((here.descent + abs(here.value)) / self.curvatures)
        is_known = is_clear & (lengths > 0)
        here.lengths[free] = np.where(is_known, lengths, _UNCLEAR * here.lengths[free])
        to_suit_lengths = np.fmin(here.step_sizes(CURVATURE_STEP) / steps, 1)[free]
        to_be_clear = np.sqrt(self._least_clear / self.curvatures)
        factors = np.where(is_clear, to_suit_lengths, to_be_clear.clip(1, _MOST_LENGTHENING))
        if ((factors > 1 / _TOLERATED_EXCESS) & (factors <= 1)).all():
            return None
        return np.asarray(np.fmax(factors, np.fmin(to_be_clear, 1)))

    def descend(self) -> Array | None:
        """Takes Newton steps with this one Hessian, and returns the last once it is negligible.

        None means that the steps did not converge.
        """
        here, slopes, last_length = self._here, self.slopes, math.inf
        for _ in range(_MOST_NEWTON_STEPS):
            (along_axes,) = self._spectrum.newton_steps(slopes[None], self._spectrum.eigenvalues)
            step, length = self.axes @ along_axes, float(np.abs(along_axes).max())
            is_negligible = (
                length < _SHARE_OF_STEPS
                and (np.abs(step) <= _SHARE_OF_TOLERANCE * here.curved_tolerance()).all()
                and -slopes @ along_axes <= 10 * here.function.tolerance(here.value) + 1e-300
            )
            value = here.function.value_at(here.point + step)
            is_accepted = value <= here.value + 8 * EPS * abs(here.value) and here.can_move
            if is_accepted:
                here.move_to(here.point + step, value)
            if is_negligible:
                return np.asarray(step)
            if not is_accepted or length > last_length / _CONTRACTION:
                return None
            slopes, last_length = self._slopes_here(), length
        return None
