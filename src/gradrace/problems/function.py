"""A function of a few variables as a problem. Formulas and Python callables share this base."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from gradrace.base.arrays import Array
from gradrace.base.errors import InputError
from gradrace.base.fingerprints import digest
from gradrace.base.messages import translatable
from gradrace.problems.problem import Scale, Solvable
from gradrace.tracing.intervals import Interval

# A run has diverged once it lies above the start by this many times the function's variation.
_BLOW_UP = 1e3
# Two losses are the same if they differ by less than this share of the descent.
_SAME_LOSS = 1e-9


class Function(Solvable):
    """A function to minimise, from a start and perhaps within bounds.

    Its gradients and Hessians leave out the variables that a bound holds back.

    Attributes:
        noise: the standard deviation of the noise on a stochastic run's gradients.
        reach: the size of the start and at least 1, which sets the scale of searches around it.
    """

    underflows = True
    working_share = 1e-3
    noise = 0.0

    def __init__(
        self, variables: Sequence[str], start: Sequence[float], box: Interval | None = None
    ) -> None:
        self.variables, self.dtype, self.box = list(variables), np.dtype(np.float64), box
        self.start, self.size = self.confine(np.array(start, float)[:, None])[:, 0], len(start)
        self.start_loss = float(self.evaluate(self.start[:, None])[0])
        if not math.isfinite(self.start_loss):
            raise InputError(
                "the function has no finite value at the start ({start:list}). Give a --start "
                "inside its domain.",
                start=dict(zip(self.variables, self.start, strict=True)),
            )
        self.reach = max(float(np.abs(self.start).max()), 1.0)

    @cached_property
    def start_gradient(self) -> Array:
        """The gradient at the start. It raises an error if that is not finite."""
        slopes = self.gradient(self.start[:, None])[:, 0]
        if not np.isfinite(slopes).all():
            raise InputError(
                "the function has no finite gradient at the start ({start:list}). Give a --start "
                "inside its domain.",
                start=dict(zip(self.variables, self.start, strict=True)),
            )
        return slopes

    @cached_property
    def ceiling(self) -> float:  # type: ignore[override]
        return self.start_loss + _BLOW_UP * self._variation()

    def allows(self, points: Array) -> Array:
        """Returns whether each point lies within the bounds."""
        return np.asarray((self.confine(points) == points).all(axis=0))

    @staticmethod
    def freed(held: Array, hessians: Array, diagonal: float = 1.0) -> Array:
        """Returns Hessians in which the `held` variables are cut off from all the others.

        `held` has the variables along its last axis, as `hessians` has.
        """
        apart = diagonal * np.eye(held.shape[-1])
        return np.where(held[..., None] | held[..., None, :], apart, hessians)

    @abstractmethod
    def gradient(self, points: Array) -> Array:
        """Returns the gradient at each point, as columns."""

    @abstractmethod
    def slope_bounds(self, points: Array) -> Interval:
        """Returns bounds on the gradient that allow for every error in working it out."""

    @abstractmethod
    def curvature_bounds(self, points: Array, radii: Array) -> Interval:
        """Returns bounds on the Hessian over a box around each point, or NaN where not smooth."""

    def value_and_gradient(self, point: Array) -> tuple[float, Array]:
        return float(self.evaluate(point[:, None])[0]), self.gradient(point[:, None])[:, 0]

    def identity(self) -> dict[str, str]:
        summary = self.summary()
        name = summary.get("formula") or summary["name"]
        return {
            translatable(
                "the function"
            ): f"{name[:200]} (checksum {digest(summary, self.start_loss)})"
        }

    def parameter_names(self) -> list[str]:
        return self.variables

    def jac_error(self, point: Array) -> float:
        """Returns how far the user's gradient is from what the values show, or 0 if it is close."""
        return 0.0

    def is_stochastic(self, batch_size: int | None) -> bool:
        return bool(self.noise and batch_size)

    def scale(self, batch_size: int | None) -> Scale:
        steepest = float(np.abs(self.start_gradient).max())
        if self.is_stochastic(batch_size) and self.noise > steepest:
            return Scale(self.noise, self.reach)
        return Scale(steepest or 1.0, self._line_minimum)

    def tolerance(self, loss: float) -> float:
        # Tied to the descent, it survives rescaling; capped, it survives a very high start.
        descent = max(self.start_loss - loss, 0.0)
        return _SAME_LOSS * min(descent, max(abs(loss), 1.0)) + 4 * math.ulp(loss)

    @cached_property
    def _line_minimum(self) -> float:
        """The distance downhill from the start at which the function first stops falling."""
        steepest = np.abs(self.start_gradient).max()
        if not steepest:
            return self.reach
        downhill = -self.start_gradient[:, None] / steepest
        distances = self.reach * 2.0 ** np.arange(-40, 40)
        # In stretches, so that a user's function is not called far beyond where it turns.
        for stretch in np.split(distances, 80 if self.in_python else 1):
            slopes = self.gradient(self.confine(self.start[:, None] + downhill * stretch))
            with np.errstate(all="ignore"):
                along = (slopes * downhill).sum(axis=0)
            stopped = ~(along < 0)
            if stopped.any():
                return float(stretch[stopped.argmax()])
        return self.reach

    def _variation(self) -> float:
        """Returns how much the function varies around its start."""
        directions = np.random.default_rng(0).choice([-1.0, 1.0], (len(self.start), 8))
        around = self.evaluate(self.confine(self.start[:, None] + self.reach * directions))
        with np.errstate(all="ignore"):
            changes = np.abs(around - self.start_loss)
        return float(max(abs(self.start_loss), changes[np.isfinite(changes)].max(initial=0.0)))
