"""Checks a minimum of a Python function that no Hessian shows, such as that of x⁴ or |x|.

If a continuous function is higher all over a closed surface than at its centre, a minimum lies
inside. The surface is an ellipsoid within the tolerance, shaped so that the function rises about
equally all over it. A valley that leads out is then wide enough for a search to find.
"""

from __future__ import annotations

import numpy as np

from gradrace.base.arrays import Array
from gradrace.solvers.vicinity import Bottom, Vicinity
from gradrace.tracing.intervals import EPS

MOST_VARIABLES = 12
_MOST_ROUNDS = 60
# A search that has gone this many tolerances was not near a bottom.
_FARTHEST = 1e4
# The ellipsoid is ready when its axes' rises lie within this factor, and its centre has settled.
_EVEN, _SETTLED = 4, 0.05
# The lowest point of the wall must rise by this share of the highest.
_LOWEST_WALL = 0.01
_SAMPLES_PER_VARIABLE, _SEARCHES = 8, 3
# A thinner ellipsoid would show only the rounding of its points.
_FEWEST_SPACINGS = 30


def walled_bottom(here: Vicinity) -> Bottom | None:
    """Moves to the bottom nearby, and checks that the values rise all around it."""
    free = ~here.held()
    if not 0 < free.sum() <= MOST_VARIABLES or here.function.jac_error(here.point):
        return None
    origin, wall = here.point, _Ellipsoid(here, free)
    for _ in range(_MOST_ROUNDS):
        wall.turn()
        rises, longest_move = wall.centre()
        has_strayed = (np.abs(here.point - origin) > _FARTHEST * here.tolerance()).any()
        if has_strayed or not np.isfinite(rises).all():
            return None
        if longest_move < _SETTLED and rises.max() <= _EVEN * max(rises.min(), here.rounding):
            is_bottom = wall.encloses_minimum() and here.held()[~free].all()
            return Bottom(here.point, wall.extent, here.tolerance()) if is_bottom else None
        wall.even_out(rises)
    return None


class _Ellipsoid:
    """The columns of `axes` are its semi-axes. Directions are given in terms of them."""

    def __init__(self, here: Vicinity, free: Array) -> None:
        self._here, self._free = here, free
        self.axes = np.diag(here.tolerance() / 2)[:, free]
        self._size = self.axes.shape[1]

    @property
    def extent(self) -> Array:
        """How far it reaches in each variable."""
        return np.asarray(np.linalg.norm(self.axes, axis=1))

    def _points(self, directions: Array) -> Array:
        """Bounds act as mirrors, so that a bottom on a bound has a wall all around it too."""
        function = self._here.function
        points = self._here.point[:, None] + self.axes @ directions
        return function.confine(2 * function.confine(points) - points)

    def _rises(self, directions: Array) -> Array:
        values = self._here.function.evaluate(self._points(directions))
        return np.asarray(values - self._here.value)

    def _mean_rises(self, directions: Array) -> Array:
        return np.asarray((self._rises(directions) + self._rises(-directions)) / 2)

    def turn(self) -> None:
        """Turns the axes to where the function rises most and least. The surface stays the same."""
        if self._size == 1:
            return
        unit = np.eye(self._size)
        first, second = np.tril_indices(self._size, -1)
        sums = self._mean_rises((unit[:, first] + unit[:, second]) / 2**0.5)
        differences = self._mean_rises((unit[:, first] - unit[:, second]) / 2**0.5)
        secant_hessian = np.diag(self._mean_rises(unit))
        secant_hessian[first, second] = (sums - differences) / 2
        if np.isfinite(secant_hessian).all():
            self.axes = self.axes @ np.linalg.eigh(secant_hessian, UPLO="L")[1]

    def centre(self) -> tuple[Array, float]:
        """Moves downhill along each axis. Returns each one's mean rise, and the longest move."""
        rises, moves = [], [0.0]
        for direction in np.eye(self._size):
            ahead, behind = self._rises(np.column_stack([direction, -direction]))
            rises.append((ahead + behind) / 2)
            if abs(ahead - behind) > self._here.rounding:
                # The vertex of a parabola, or a whole axis where that lies further out.
                vertex = (behind - ahead) / max(4 * rises[-1], abs(behind - ahead))
                moves.append(self._descend(direction * vertex / 2))
        return np.array(rises), max(moves)

    def _descend(self, step: Array) -> float:
        """Doubles the step while the function falls, and returns the length that was taken."""
        here, best, length = self._here, None, 0.0
        lowest = here.value
        while here.can_move and np.abs(self.axes @ step / here.tolerance()).max() < _FARTHEST:
            point = self._points(step[:, None])
            if not (value := float(here.function.evaluate(point)[0])) < lowest:
                break
            best, lowest, length, step = point[:, 0], value, float(np.abs(step).max()), 2 * step
        if best is not None:
            here.move_to(best, lowest)
        return length

    def even_out(self, rises: Array) -> None:
        """Shortens the steep axes, and then stretches all of them to half the tolerance."""
        rises = np.fmax(np.abs(rises), max(self._here.rounding, EPS * np.abs(rises).max(), 1e-300))
        # A square root would suit a parabola, but would overshoot for higher powers.
        self.axes = self.axes * (rises.min() / rises) ** 0.25
        self.axes /= (2 * self.extent / self._here.tolerance()).max()

    def encloses_minimum(self) -> bool:
        if not self._resolution() > _FEWEST_SPACINGS:
            return False
        directions = np.hstack([np.eye(self._size), -np.eye(self._size)])
        if self._size > 1:
            shape = self._size, self._size * _SAMPLES_PER_VARIABLE
            samples = np.random.default_rng(0).normal(size=shape)
            directions = np.hstack([directions, _on_sphere(samples)])
        rises = self._rises(directions)
        least = max(_LOWEST_WALL * rises.max(), self._here.rounding)
        if not (np.isfinite(rises).all() and rises.min() > least):
            return False
        if self._is_on_a_ridge(rises.max()):
            return False
        if self._here.function.has_jac and not self._is_level_by_jac(rises.max()):
            return False
        for start in directions.T[rises.argsort()[:_SEARCHES]]:
            lowest = self._lowest_near(start, rises.max())
            # Noise would be as high at any distance, where a true wall falls towards the centre.
            shares = np.array([1, 1 / 2, 1 / 4, 1 / 8])
            wall, *inside = self._rises(lowest * shares)
            if not (wall > least and (np.array(inside) < 1.2 * shares[1:] * wall).all()):
                return False
        return True

    def _is_level_by_jac(self, height: float) -> bool:
        """Whether the given gradient is no steeper at the centre than the wall allows."""
        slopes = self._here.function.slope(self._here.point) @ self.axes
        return not (np.abs(slopes) > _EVEN * height).any()

    def _lowest_near(self, start: Array, height: float) -> Array:
        """The direction, as a column, of the lowest point on the surface that a search finds."""
        from scipy.optimize import minimize

        def rise(direction: Array) -> float:
            return float(np.nan_to_num(self._rises(_on_sphere(direction[:, None]))[0] / height))

        if self._size == 1:
            return start[:, None]
        options = {"eps": 1e-3, "gtol": 1e-3, "maxiter": 10 * self._size}
        found = minimize(rise, start, method="BFGS", options=options)
        if not found.success and found.fun > _LOWEST_WALL:
            # Gradients stall where kinks meet, but a simplex goes on.
            simplex = _on_sphere(found.x) + 0.2 * np.eye(self._size + 1, self._size, -1)
            options = {"initial_simplex": simplex, "adaptive": True, "xatol": 1e-2, "fatol": 1e-3}
            found = minimize(rise, found.x, method="Nelder-Mead", options=options)
        return _on_sphere(found.x[:, None])

    def _is_on_a_ridge(self, height: float) -> bool:
        """Whether it curves downwards at the centre, as between two wells inside the wall."""
        inner = np.hstack([np.eye(self._size) / 4**power for power in range(1, 7)])
        noise = self._here.rounding + height / self._resolution()
        return bool((self._mean_rises(inner) < -noise).any())

    def _resolution(self) -> float:
        """How many floating-point numbers its thinnest width spans."""
        spacing = np.fmax(EPS * np.abs(self._here.point), EPS * self.extent)[self._free, None]
        in_spacings = self.axes[self._free] / spacing
        return float(np.linalg.norm(in_spacings, -2)) if np.isfinite(in_spacings).all() else 0.0


def _on_sphere(directions: Array) -> Array:
    return np.asarray(directions / np.linalg.norm(directions, axis=0))
