"""A function of a few variables: what formulas and Python callables share."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from gradrace.base.arrays import Array
from gradrace.base.errors import InputError
from gradrace.base.fingerprints import digest
from gradrace.base.wording import listed
from gradrace.problems.problem import Scale, Solvable
from gradrace.tracing.intervals import Interval

_BLOW_UP = 1e3
_SAME_LOSS = 1e-9


class Function(Solvable):
    underflows = True
    working_share = 1e-3
    noise = 0.0

    def __init__(
        self, variables: Sequence[str], start: Sequence[float], box: Interval | None = None
    ) -> None:
        """Gradients and Hessians leave out the variables that a bound holds back."""
        self.variables, self.dtype, self.box = list(variables), np.dtype(np.float64), box
        self.start, self.size = self.confine(np.array(start, float)[:, None])[:, 0], len(start)
        self.start_loss = float(self.evaluate(self.start[:, None])[0])
        if not math.isfinite(self.start_loss):
            raise self._outside("value")
        self.reach = max(float(np.abs(self.start).max()), 1.0)

    @cached_property
    def start_gradient(self) -> Array:
        if not np.isfinite(slopes := self.gradient(self.start[:, None])[:, 0]).all():
            raise self._outside("gradient")
        return slopes

    @cached_property
    def ceiling(self) -> float:  # type: ignore[override]
        return self.start_loss + _BLOW_UP * self._variation()

    def _outside(self, what: str) -> InputError:
        return InputError(
            f"the function has no finite {what} at the start "
            f"({listed(self.variables, self.start)}). Give a --start inside its domain."
        )

    def allows(self, points: Array) -> Array:
        return np.asarray((self.confine(points) == points).all(axis=0))

    @staticmethod
    def freed(held: Array, hessians: Array, diagonal: float = 1.0) -> Array:
        """`held` has the variables last, as `hessians` has."""
        apart = diagonal * np.eye(held.shape[-1])
        return np.where(held[..., None] | held[..., None, :], apart, hessians)

    @abstractmethod
    def gradient(self, points: Array) -> Array: ...

    @abstractmethod
    def slope_bounds(self, points: Array) -> Interval:
        """The gradient, with room for every error in working it out."""

    @abstractmethod
    def curvature_bounds(self, points: Array, radii: Array) -> Interval:
        """The Hessian over a box around each point. NaN where the function is not smooth."""

    def value_and_gradient(self, point: Array) -> tuple[float, Array]:
        return float(self.evaluate(point[:, None])[0]), self.gradient(point[:, None])[:, 0]

    def identity(self) -> dict[str, str]:
        summary = self.summary()
        name = summary.get("formula") or summary["name"]
        return {"the function": f"{name[:200]} (checksum {digest(summary, self.start_loss)})"}

    def parameter_names(self) -> list[str]:
        return self.variables

    def jac_error(self, point: Array) -> float:
        """How far a gradient that the user gave is from what the values show, where that is far."""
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
        """How far downhill from the start the function first stops falling."""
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
            if (stopped := ~(along < 0) & (along != -np.inf)).any():
                return float(stretch[stopped.argmax()])
        return self.reach

    def _variation(self) -> float:
        """How much the function varies around its start."""
        directions = np.random.default_rng(0).choice([-1.0, 1.0], (len(self.start), 8))
        around = self.evaluate(self.confine(self.start[:, None] + self.reach * directions))
        with np.errstate(all="ignore"):
            changes = np.abs(around - self.start_loss)
        return float(max(abs(self.start_loss), changes[np.isfinite(changes)].max(initial=0.0)))
