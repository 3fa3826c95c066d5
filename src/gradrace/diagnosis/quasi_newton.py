"""Takes a Python function to a checked minimum in few calls: L-BFGS, then Newton's method."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gradrace.base.arrays import Array
from gradrace.diagnosis.search import tolerances
from gradrace.kernels.threads import for_each_matrix
from gradrace.problems.python_function import PythonFunction
from gradrace.tracing.intervals import EPS

MOST_VARIABLES = 2000
# Of the length over which the function changes: steps for a second and for a forward difference.
_STEP, _FORWARD, _COARSEST = 3e-5, 1e-8, 1e-4
# A second difference must be so many roundings of the value.
_CLEAR = 1e5
# Lengths that differ by less are left alone, since the start's curvature is not the minimum's.
_BADLY_SCALED = 10
_BACK = 0.77
_MOST_ROUNDS, _MOST_NEWTON_STEPS = 8, 6


class _Model(NamedTuple):
    """The function near a point, in units of the steps that are the columns of `axes`."""

    axes: Array
    slopes: Array
    hessian: Array


class QuasiNewton:
    def __init__(
        self, function: PythonFunction, share: float, most: int, visit: Callable[[Array], None]
    ) -> None:
        """`visit` gets the point after each of at most `most` steps."""
        self.function, self._share, self._most, self._visit = function, share, most, visit
        self.point, self.value, self.steps = function.start, function.start_loss, 0
        self._forward = _FORWARD
        self._lengths = np.where(self.point, np.abs(self.point), 1.0)

    @np.errstate(all="ignore")
    def run(self) -> float | None:
        """How far the point that it ends at can be from a minimum, if that could be checked."""
        if not self.function.has_jac:
            self._measure_lengths()
        elif self._lengths.max() < 100 * _BADLY_SCALED * self._lengths.min():
            # Beside a given gradient that would be dear, so only a start of mixed sizes counts.
            self._lengths[:] = self._lengths.max()
        first_lengths = self._lengths.copy()
        for _ in range(_MOST_ROUNDS):
            before = self.value
            self._descend()
            if self.function.size > MOST_VARIABLES or self.steps >= self._most:
                return None
            if (distance := self._finish()) is not None:
                return distance
            gain = (before - self.value) / (abs(before) or 1)
            if gain < 1e-3 and self._forward < _COARSEST and self._is_rough(first_lengths):
                self._forward, self._lengths = 300 * self._forward, first_lengths.copy()
            elif not gain > 1e-12 or abs(self.value) > 1e150:
                break
        return None

    def _is_rough(self, lengths: Array) -> bool:
        """Whether its values are too noisy, or too coarsely rounded, for fine differences."""
        if self.function.has_jac:
            return False
        values = self._values(np.outer(self._inward(1e-7 * lengths), np.linspace(0, 2, 5)))
        size = abs(self.value) + abs(self.function.start_loss)
        return bool(np.abs(np.diff(values, 2)).max() > 1e-11 * size or not np.ptp(values))

    def _values(self, moves: Array) -> Array:
        return self.function.evaluate(self.point[:, None] + moves)

    def _move_to(self, point: Array, value: float) -> None:
        self.point, self.value, self.steps = point, value, self.steps + 1
        self._visit(point.copy())

    def _inward(self, steps: Array) -> Array:
        """The steps, each turned to where the bounds leave room for two."""
        if not (box := self.function.box):
            return steps
        above, below = box.high - self.point, self.point - box.low
        return np.asarray(
            np.where(above >= np.fmin(2 * steps, below), 1, -1)
            * np.fmin(steps, np.fmax(above, below) / 2.5)
        )

    def _measure_lengths(self) -> None:
        """How far each variable must move for its curvature to change the function by its size."""
        steps, bends = self._lengths * 1e-3, np.full(len(self.point), np.nan)
        size, open_ = abs(self.value), np.ones(len(steps), bool)
        for _ in range(3):
            moves = np.diag(self._inward(steps))[:, open_]
            near, far = self._values(moves), self._values(2 * moves)
            changes, rises = np.abs(far - 2 * near + self.value), np.abs(near - self.value)
            size = size or float(np.nanmax([*rises, 1e-300])) * 1e3
            is_lost, is_wild = (
                np.fmax(changes, 1e-3 * rises) < 1e3 * EPS * size,
                ~(changes < 1e3 * size),
            )
            bends[open_] = (
                np.fmax(changes, rises**2 / size * (changes < 1e3 * EPS * size)) / steps[open_] ** 2
            )
            steps[open_] *= np.where(is_lost, 1e4, 1e-4)
            open_[open_] = is_lost | is_wild
            if not open_.any():
                break
        lengths = np.sqrt(size / bends)
        self._lengths = np.where(~open_ & np.isfinite(lengths), lengths, self._lengths)

    def _descend(self) -> None:
        from scipy.optimize import OptimizeResult, minimize

        function, origin, first, lengths = self.function, self.point, self.value, self._lengths
        is_even = lengths.max() < _BADLY_SCALED * lengths.min() and 1e-3 < lengths.max() < 1e3
        scales, unit = np.ones(len(origin)) if is_even else lengths, min(abs(first), 1.0) or 1.0

        def point_at(scaled: Array) -> Array:
            return function.confine((origin + scales * scaled)[:, None])[:, 0]

        def value_and_slopes(scaled: Array) -> tuple[float, Array]:
            point = point_at(scaled)
            value = first if not scaled.any() else float(function.evaluate(point[:, None])[0])
            slopes = self._forward_slopes(point, value) if math.isfinite(value) else point * np.nan
            if not np.isfinite(slopes).all():
                # Outside the domain, a high value turns the line search back.
                return (self.value + abs(self.value) + abs(first)) / unit + 1, np.zeros(len(point))
            return value / unit, slopes * scales / unit

        def after_step(intermediate_result: OptimizeResult) -> None:
            try:
                if (value := intermediate_result.fun * unit) <= self.value:
                    self._move_to(point_at(intermediate_result.x), value)
            except StopIteration as stop:
                # SciPy would swallow it.
                raise _Stopped from stop

        limits = function.box and np.transpose((np.array(function.box) - origin) / scales)
        options = {"maxiter": self._most - self.steps, "maxfun": 10**9, "ftol": 1e-9, "gtol": 1e-7}
        try:
            minimize(
                value_and_slopes,
                0 * origin,
                (),
                "L-BFGS-B",
                True,
                bounds=limits,
                callback=after_step,
                options=options,
            )
        except _Stopped:
            raise StopIteration from None
        self._snap_to_bounds()

    def _snap_to_bounds(self) -> None:
        """Scaling rounds, and a variable must lie exactly on the bound that holds it."""
        for end in self.function.box or ():
            sizes = np.abs(self.point) + np.abs(self.function.start) + self._lengths
            self.point = np.where(np.abs(self.point - end) <= 8 * EPS * sizes, end, self.point)

    def _steps(self, point: Array, share: float) -> Array:
        sizes = np.fmax(np.abs(point), np.abs(self.function.start))
        sizes = sizes.clip(0.01 * self._lengths, self._lengths)
        return np.asarray(np.fmax(share * sizes, 1e3 * EPS * np.abs(point)))

    def _forward_slopes(self, point: Array, value: float) -> Array:
        if self.function.has_jac:
            return self.function.slope(point)
        steps = np.fmax(self._steps(point, _FORWARD), (self._forward - _FORWARD) * self._lengths)
        ends = self.function.confine(np.column_stack([point + steps, point - steps]))
        moved = np.where(ends[:, 0] - point >= 0.99 * (point - ends[:, 1]), *ends.T)
        values = self.function.evaluate(
            np.where(np.eye(len(point), dtype=bool), moved, point[:, None])
        )
        return np.where(moved != point, (values - value) / (moved - point), 0.0)

    def _finish(self) -> float | None:
        """Newton steps, with a Hessian that is measured again only where it serves badly."""
        function, steps = self.function, self._steps(self.point, _STEP)
        if (free := self._free(steps)) is None:
            return None
        if not free.any():
            return 0.0
        if box := function.box:
            room = np.fmin(box.high - self.point, self.point - box.low)
            steps = np.where(free, np.fmin(steps, room / 4), steps)
        axes = np.diag(steps)[:, free]
        for attempt in range(4):
            if not np.isfinite((model := self._model(axes)).hessian).all():
                return None
            bends, floor = np.abs(model.hessian.diagonal()), _CLEAR * EPS * abs(self.value)
            if not attempt:
                # A very high start says nothing of how finely the minimum must be resolved.
                size = min(abs(function.start_loss - self.value), 1.0) + abs(self.value)
                found = steps[free] * np.sqrt(size / bends)
                self._lengths[free] = np.where(
                    bends > floor / 100, found, 100 * self._lengths[free]
                )
                finer = np.fmin(self._steps(self.point, _STEP) / steps, 1)[free]
                factors = np.where(bends > floor / 100, finer, np.sqrt(floor / bends).clip(1, 1e3))
                if not ((factors > 1 / 30) & (factors <= 1)).all():
                    axes = axes * np.fmax(factors, np.fmin(np.sqrt(floor / bends), 1))
                    continue
            scales = np.fmax(bends, 1e-300) ** -0.5
            scaled = model.hessian * scales * scales[:, None]
            (values,), (vectors,) = for_each_matrix(np.linalg.eigh, scaled[None])
            if values[0] < -0.01 or not values[-1] > 0:
                return None
            # Along these the function rises alike, so that differences err by a share of each.
            level = max(floor, float(np.exp(np.log(bends + 1e-300).mean())))
            even = scales[:, None] * vectors * np.sqrt(level / np.abs(values).clip(1e-6))
            if values[0] > 1e-3 or (attempt and values[0] > 1e-6):
                step = self._newton(model, scales, values, vectors)
                if step is not None and (distance := self._probed(model, even, step)) is not None:
                    return distance if self._free(steps) is not None else None
            if self.steps >= self._most:
                return None
            axes = axes @ even
            axes = axes * np.fmin(1, 100 * steps[free, None] / np.abs(axes[free])).min(axis=0)
        return None

    def _free(self, steps: Array) -> Array | None:
        """The variables that lie on no bound. None unless f slopes up from each bound."""
        if not (box := self.function.box):
            return np.ones(len(steps), bool)
        on_bound, is_fixed = (self.point == box.low) | (self.point == box.high), box.low == box.high
        tried = on_bound & ~is_fixed
        moves = np.diag(self._inward(steps / 100))[:, tried]
        near, far = (self._values(length * moves) - self.value for length in (1, 2))
        # Without a slope it rises four times as far, and two such may lead down.
        return (
            ~on_bound if ((near > 100 * EPS * abs(self.value)) & (far < 2.5 * near)).all() else None
        )

    def _slopes(self, axes: Array) -> tuple[Array, Array]:
        """Also the values a step ahead and a step back, where they are needed."""
        if self.function.has_jac:
            return self.function.slope(self.point) @ axes, np.zeros(0)
        sides = np.array([self._values(axes), self._values(-axes)]) - self.value
        return (sides[0] - sides[1]) / 2, sides

    def _model(self, axes: Array) -> _Model:
        slopes, sides = self._slopes(axes)
        if self.function.has_jac:
            ahead = (
                np.array(
                    [
                        self.function.slope(x)
                        for x in self.function.confine(self.point[:, None] + axes).T
                    ]
                )
                @ axes
                - slopes
            )
            return _Model(axes, slopes, (ahead + ahead.T) / 2)
        hessian = np.diag(sides.sum(axis=0))
        for at in range(1, len(slopes)):
            both = self._values(axes[:, :at] + axes[:, at, None]) - self.value
            hessian[at, :at] = hessian[:at, at] = both - sides[0, :at] - sides[0, at]
        return _Model(axes, slopes, hessian)

    def _newton(self, model: _Model, scales: Array, values: Array, vectors: Array) -> Array | None:
        """The last step, once it is negligible."""
        slopes, last = model.slopes, math.inf
        for _ in range(_MOST_NEWTON_STEPS):
            shares = -scales * (vectors @ (scales * slopes @ vectors / values))
            point = self.point + (step := model.axes @ shares)
            value, length = float(self._values(step[:, None])[0]), float(np.abs(shares).max())
            is_short = length < 0.1 and (np.abs(step) <= self._near() / 4).all()
            is_short &= -slopes @ shares <= 10 * self.function.tolerance(self.value) + 1e-300
            if value <= self.value + 8 * EPS * abs(self.value) and self.steps < self._most:
                self._move_to(point, value)
            elif not is_short:
                return None
            if is_short:
                return np.asarray(step)
            if length > last / 3:
                return None
            slopes, last = self._slopes(model.axes)[0], length
        return None

    def _near(self) -> Array:
        """A short way from the start must not make it too fine for a variable of a large scale."""
        own = self._share * np.fmin(self._lengths, np.fmax(np.abs(self.point), 1))
        return np.asarray(
            np.fmax(tolerances(self.function, self.point[:, None], self._share)[:, 0], own)
        )

    def _probed(self, model: _Model, even: Array, step: Array) -> float | None:
        """The values must bear the model out, off the axes and at another distance.

        They do not at a kink, where the Hessian is singular, or where the gradient is wrong.
        """
        size = len(even)
        mixes = np.random.default_rng(0).normal(size=(size, 2)) / size**0.5
        ways = 0.3 * np.column_stack([even[:, 0], even @ mixes])[:, : size + 1]
        moves = model.axes @ ways
        # Unequal distances, since coarsely rounded values would look perfectly symmetric.
        ahead, behind = (self._values(way * moves) - self.value for way in (1, -_BACK))
        rises = (behind + _BACK * ahead) / (_BACK + _BACK**2)
        shares = 2 * rises / np.einsum("ip,ij,jp->p", ways, model.hessian, ways)
        doubt = (np.abs(ahead - rises) + EPS * abs(self.value)) / (2 * rises)
        reach = np.abs(step) + (np.abs(moves) * doubt).max(axis=1)
        is_borne_out = ((shares > 0.7) & (shares < 1.4) & (doubt < 0.4)).all()
        return float(reach.max()) if is_borne_out and (reach <= self._near()).all() else None


class _Stopped(Exception):
    pass
