"""Two searches for a bottom where the Hessian says nothing, as at a kink or on flat ground.

`Ellipsoid` needs only a Python function's values. `cut_down` needs a convex formula's slopes.
"""

from __future__ import annotations

import math

import numpy as np

from gradrace.base.arrays import Array
from gradrace.problems.formula import FormulaProblem
from gradrace.solvers.vicinity import Vicinity
from gradrace.tracing.intervals import EPS

_MOST_ROUNDS = 60
# A search that has gone this many tolerances was not near a bottom.
_FARTHEST = 1e4
# An ellipsoid is in shape when the rises along its axes lie within this factor of each other.
EVEN = 4
# Its centre has settled when it moves by less than this share of an axis.
_SETTLED = 0.05
# A search on the surface works to this share of the axes and of the wall's height.
_SURFACE_PRECISION = 1e-3

_MOST_CUTS = 8000
# The first cut lies this share of the formula's reach off the start, which may be on a kink.
_OFFSET = 0.0123


class Ellipsoid:
    """A surface within the tolerance around the point, over which the function rises evenly.

    The columns of `axes` are its semi-axes, and directions are given in terms of them.
    """

    def __init__(self, here: Vicinity, free: Array) -> None:
        self._here, self._free = here, free
        self.axes = np.diag(here.tolerance() / 2)[:, free]
        self.size = self.axes.shape[1]

    @property
    def extent(self) -> Array:
        """How far it reaches in each variable."""
        return np.asarray(np.linalg.norm(self.axes, axis=1))

    @property
    def resolution(self) -> float:
        """How many floating-point numbers its thinnest width spans."""
        spacing = np.fmax(EPS * np.abs(self._here.point), EPS * self.extent)[self._free, None]
        in_spacings = self.axes[self._free] / spacing
        return float(np.linalg.norm(in_spacings, -2)) if np.isfinite(in_spacings).all() else 0.0

    def rises(self, directions: Array) -> Array:
        """Returns how much higher than at the centre the function is in each direction."""
        values = self._here.function.evaluate(self._points(directions))
        return np.asarray(values - self._here.value)

    def mean_rises(self, directions: Array) -> Array:
        """Returns the mean of the rises in each direction and in its opposite."""
        return np.asarray((self.rises(directions) + self.rises(-directions)) / 2)

    def settle(self) -> bool:
        """Moves to the bottom nearby and takes its shape. Returns whether that succeeded."""
        here, origin = self._here, self._here.point
        for _ in range(_MOST_ROUNDS):
            self._turn()
            rises, longest_move = self._centre()
            has_strayed = (np.abs(here.point - origin) > _FARTHEST * here.tolerance()).any()
            if has_strayed or not np.isfinite(rises).all():
                return False
            if longest_move < _SETTLED and rises.max() <= EVEN * max(rises.min(), here.rounding):
                return True
            self._even_out(rises)
        return False

    def lowest_near(self, start: Array, height: float, low_enough: float) -> Array:
        """Returns the direction, as a column, of the lowest point that a search on it finds.

        `height` is the highest rise. Below the share `low_enough` of that, it need not go on.
        """
        from scipy.optimize import minimize

        def rise(direction: Array) -> float:
            return float(np.nan_to_num(self.rises(on_sphere(direction[:, None]))[0] / height))

        if self.size == 1:
            return start[:, None]
        options = {"eps": _SURFACE_PRECISION, "gtol": _SURFACE_PRECISION, "maxiter": 10 * self.size}
        found = minimize(rise, start, method="BFGS", options=options)
        if not found.success and found.fun > low_enough:
            # Gradients stall where kinks meet, but a simplex goes on.
            options = {
                "initial_simplex": on_sphere(found.x) + 0.2 * np.eye(self.size + 1, self.size, -1),
                "adaptive": True,
                "xatol": 10 * _SURFACE_PRECISION,
                "fatol": _SURFACE_PRECISION,
            }
            found = minimize(rise, found.x, method="Nelder-Mead", options=options)
        return on_sphere(found.x[:, None])

    def _points(self, directions: Array) -> Array:
        # Bounds act as mirrors, so that a bottom on a bound has a wall all around it too.
        function = self._here.function
        points = self._here.point[:, None] + self.axes @ directions
        return function.confine(2 * function.confine(points) - points)

    def _turn(self) -> None:
        """Turns the axes to where the function rises most and least. The surface stays the same."""
        if self.size == 1:
            return
        unit = np.eye(self.size)
        first, second = np.tril_indices(self.size, -1)
        sums = self.mean_rises((unit[:, first] + unit[:, second]) / 2**0.5)
        differences = self.mean_rises((unit[:, first] - unit[:, second]) / 2**0.5)
        secant_hessian = np.diag(self.mean_rises(unit))
        secant_hessian[first, second] = (sums - differences) / 2
        if np.isfinite(secant_hessian).all():
            self.axes = self.axes @ np.linalg.eigh(secant_hessian, UPLO="L")[1]

    def _centre(self) -> tuple[Array, float]:
        """Moves downhill along each axis. Returns each one's mean rise, and the longest move."""
        rises, moves = [], [0.0]
        for direction in np.eye(self.size):
            ahead, behind = self.rises(np.column_stack([direction, -direction]))
            rises.append((ahead + behind) / 2)
            if abs(ahead - behind) > self._here.rounding:
                # The vertex of a parabola, or a whole axis where that lies further out.
                vertex = (behind - ahead) / max(4 * rises[-1], abs(behind - ahead))
                moves.append(self._descend(direction * vertex / 2))
        return np.array(rises), max(moves)

    def _descend(self, step: Array) -> float:
        """Doubles the step while the function falls, and returns the length that was taken."""
        here = self._here
        best, lowest, length = None, here.value, 0.0
        while here.can_move and np.abs(self.axes @ step / here.tolerance()).max() < _FARTHEST:
            point = self._points(step[:, None])[:, 0]
            value = here.function.value_at(point)
            if not value < lowest:
                break
            best, lowest, length = point, value, float(np.abs(step).max())
            step = 2 * step
        if best is not None:
            here.move_to(best, lowest)
        return length

    def _even_out(self, rises: Array) -> None:
        """Shortens the steep axes, and then stretches all of them to half the tolerance."""
        rises = np.fmax(np.abs(rises), max(self._here.rounding, EPS * np.abs(rises).max(), 1e-300))
        # A square root would suit a parabola, but would overshoot for higher powers.
        self.axes = self.axes * (rises.min() / rises) ** 0.25
        self.axes /= (2 * self.extent / self._here.tolerance()).max()


def on_sphere(directions: Array) -> Array:
    """Returns the columns, scaled to a length of 1."""
    return np.asarray(directions / np.linalg.norm(directions, axis=0))


def cut_down(formula: FormulaProblem, start: Array, radius: float) -> tuple[Array, Array]:
    """Runs the ellipsoid method in a ball around the start: each slope rules out one half.

    Returns the centre and the radii of a box around what is left. The radii are infinite if the
    minimum may lie outside the ball.
    """
    size, unbounded = len(start), formula.without_bounds
    centre = start + _OFFSET * formula.reach * np.sin(np.arange(1, size + 1))
    axes = radius * np.eye(size)
    widening = size / math.sqrt(size**2 - 1) if size > 1 else 1.0
    for _ in range(_MOST_CUTS):
        past_bounds = np.sign(centre - formula.confine(centre[:, None])[:, 0])
        if past_bounds.any():
            slope = past_bounds * (np.arange(size) == np.abs(past_bounds).argmax())
        elif np.linalg.norm(centre - start) > radius:
            slope = centre - start
        else:
            slope = unbounded.gradient(centre[:, None])[:, 0]
        along_axes = slope @ axes
        depth = float(np.linalg.norm(along_axes))
        # Once it is as thin as rounding, a cut may remove the minimum.
        rounding = 30 * EPS * np.abs(slope) @ np.abs(centre) + 1e-40 * np.abs(slope).max()
        if not rounding < depth < math.inf:
            break
        direction = along_axes / depth
        move = axes @ direction
        centre = centre - move / (size + 1)
        axes = widening * axes + (size / (size + 1) - widening) * np.outer(move, direction)
        if np.abs(axes).max() < 1e-16 * formula.reach:
            break
    is_inside = np.linalg.norm(centre - start) < radius / 2
    return centre, np.linalg.norm(axes, axis=1) if is_inside else np.full(size, np.inf)
