"""Takes a Python function to a checked minimum in few calls: L-BFGS, then Newton's method."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from gradrace.base.arrays import Array
from gradrace.solvers.vicinity import Bottom, Vicinity, lengths_at_start
from gradrace.tracing.intervals import EPS

MOST_VARIABLES = 2000
# Steps for a forward difference, as shares of a variable's length. Noise calls for longer ones.
_FORWARD, _COARSEST = 1e-8, 1e-4
# Lengths that differ by less are left alone, since the start's curvature is not the minimum's.
_BADLY_SCALED = 10
_MOST_ROUNDS = 8
# A round that adds less than this share to the descent has come to a bottom of some kind.
_STALLED = 1e-6


Check = Callable[[Vicinity], Bottom | None]


class QuasiNewton:
    """Moves a `Vicinity` downhill until one of the checks finds a minimum there."""

    def __init__(self, here: Vicinity) -> None:
        self.here, self.function = here, here.function
        self._forward = _FORWARD

    @np.errstate(all="ignore")
    def run(self, curved_bottom: Check, walled_bottom: Check) -> Bottom | None:
        here, function = self.here, self.function
        if not function.has_jac:
            here.measure_lengths()
        elif here.lengths.max() < 100 * _BADLY_SCALED * here.lengths.min():
            # Beside a given gradient, measuring is costly, so only a start of mixed sizes counts.
            here.lengths[:] = here.lengths.max()
        first_lengths, has_tried_walls = here.lengths.copy(), False
        for _ in range(_MOST_ROUNDS):
            before = here.value
            self._descend()
            if function.size > MOST_VARIABLES or not here.can_move:
                return None
            if bottom := curved_bottom(here):
                return bottom
            fall = before - here.value
            gain = fall / (abs(before) or 1)
            if gain < 1e-3 and self._forward < _COARSEST and self._is_rough(first_lengths):
                self._forward, here.lengths = 300 * self._forward, first_lengths.copy()
                continue
            if not has_tried_walls and fall <= _STALLED * (function.start_loss - here.value):
                has_tried_walls, here.lengths = True, lengths_at_start(function, here.share)
                if bottom := walled_bottom(here):
                    return bottom
            if not gain > 1e-12 or abs(here.value) > 1e150:
                break
        return None

    def _is_rough(self, lengths: Array) -> bool:
        """Whether the values are too noisy, or too coarsely rounded, for fine differences."""
        if self.function.has_jac:
            return False
        here = self.here
        values = here.values(np.outer(here.inward(1e-7 * lengths), np.linspace(0, 2, 5)))
        size = abs(here.value) + abs(self.function.start_loss)
        return bool(np.abs(np.diff(values, 2)).max() > 1e-11 * size or not np.ptp(values))

    def _descend(self) -> None:
        """Runs L-BFGS-B, on variables that are divided by their lengths."""
        from scipy.optimize import OptimizeResult, minimize

        here, function = self.here, self.function
        origin, first, lengths = here.point, here.value, here.lengths
        is_even = lengths.max() < _BADLY_SCALED * lengths.min() and 1e-3 < lengths.max() < 1e3
        scales, unit = np.ones(len(origin)) if is_even else lengths, min(abs(first), 1.0) or 1.0

        slopes = slopes_before = np.full(len(origin), np.nan)

        def point_at(scaled: Array) -> Array:
            return function.confine((origin + scales * scaled)[:, None])[:, 0]

        def value_and_slopes(scaled: Array) -> tuple[float, Array]:
            nonlocal slopes
            point = point_at(scaled)
            value = first if not scaled.any() else float(function.evaluate(point[:, None])[0])
            slopes = self._forward_slopes(point, value) if math.isfinite(value) else point * np.nan
            if not np.isfinite(slopes).all():
                # Outside the domain, a high value turns the line search back.
                return (here.value + abs(here.value) + abs(first)) / unit + 1, np.zeros(len(point))
            return value / unit, slopes * scales / unit

        def after_step(intermediate_result: OptimizeResult) -> None:
            nonlocal slopes_before
            try:
                if (value := intermediate_result.fun * unit) <= here.value:
                    here.move_to(point_at(intermediate_result.x), value)
            except StopIteration as stop:
                # SciPy would swallow it.
                raise _Stopped from stop
            # On a ramp the slopes never change, and this round would use up all the steps.
            if np.array_equal(slopes_before, slopes):
                raise StopIteration
            slopes_before = slopes

        limits = function.box and np.transpose((np.array(function.box) - origin) / scales)
        steps_left = here.most_steps - here.steps
        try:
            minimize(
                value_and_slopes,
                np.zeros(len(origin)),
                method="L-BFGS-B",
                jac=True,
                bounds=limits,
                callback=after_step,
                options={"maxiter": steps_left, "maxfun": 10**9, "ftol": 1e-9, "gtol": 1e-7},
            )
        except _Stopped:
            raise StopIteration from None
        self._snap_to_bounds()

    def _snap_to_bounds(self) -> None:
        """Scaling rounds, and a variable must lie exactly on the bound that holds it."""
        here = self.here
        for end in self.function.box or ():
            sizes = np.abs(here.point) + np.abs(self.function.start) + here.lengths
            here.point = np.where(np.abs(here.point - end) <= 8 * EPS * sizes, end, here.point)

    def _forward_slopes(self, point: Array, value: float) -> Array:
        if self.function.has_jac:
            return self.function.slope(point)
        for_noise = (self._forward - _FORWARD) * self.here.lengths
        steps = np.fmax(self.here.step_sizes(_FORWARD, point), for_noise)
        ends = self.function.confine(np.column_stack([point + steps, point - steps]))
        moved = np.where(ends[:, 0] - point >= 0.99 * (point - ends[:, 1]), *ends.T)
        values = self.function.evaluate(
            np.where(np.eye(len(point), dtype=bool), moved, point[:, None])
        )
        return np.where(moved != point, (values - value) / (moved - point), 0.0)


class _Stopped(Exception):
    pass
