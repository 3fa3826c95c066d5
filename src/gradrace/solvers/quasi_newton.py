"""Takes a Python function towards a minimum in few calls, by rounds of L-BFGS-B."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from gradrace.base.arrays import Array
from gradrace.solvers.lbfgs import run_lbfgsb
from gradrace.solvers.vicinity import Bottom, Vicinity, lengths_at_start
from gradrace.tracing.intervals import EPS, Interval

# With more variables, a Hessian costs too much and no minimum is checked.
MOST_VARIABLES = 2000
_MOST_ROUNDS = 8
# SciPy's tolerances for a round. They are loose, since Newton steps follow.
_FTOL, _GTOL = 1e-9, 1e-7

# The step of a forward difference, as a share of a variable's length. On noisy values it is
# widened by a factor until it passes the coarsest.
_FINEST_STEP, _WIDENING, _COARSEST_STEP = 1e-8, 300, 1e-4
# Values are noisy if steps of this share show second differences of that share of the value.
_NOISE_STEP, _NOISE = 1e-7, 1e-11

# Lengths that differ by less are left alone, since the start's curvature is not the minimum's.
_BADLY_SCALED = 10
# Lengths within this factor of 1 are left alone too, as are starts within it of each other.
_ORDINARY = 1e3

# Shares of the value. A round that gains less than the first may be held up by noise, and one
# that gains less than the second is the last.
_SMALL_GAIN, _NO_GAIN = 1e-3, 1e-12
# A round that adds less than this share to the whole descent has come to a bottom of some kind.
_STALLED = 1e-6
# A larger value is on its way to infinity.
_RUNAWAY = 1e150

# Returns the checked minimum nearby, if there is one. It may move the vicinity there.
Check = Callable[[Vicinity], Bottom | None]


class QuasiNewton:
    """Moves a `Vicinity` downhill until a check finds a minimum there."""

    def __init__(self, here: Vicinity) -> None:
        self.here, self.function = here, here.function
        self._difference_step = _FINEST_STEP

    @np.errstate(all="ignore")
    def run(self, usual_check: Check, costly_check: Check) -> Bottom | None:
        """Tries the usual check after each round, and the costly one once when the rounds stall."""
        here, function = self.here, self.function
        self._choose_lengths()
        first_lengths, has_stalled = here.lengths.copy(), False
        for _ in range(_MOST_ROUNDS):
            before = here.value
            self._descend()
            if function.size > MOST_VARIABLES or not here.can_move:
                return None
            if bottom := usual_check(here):
                return bottom
            fall = before - here.value
            gain = fall / (abs(before) or 1)
            if gain < _SMALL_GAIN and self._needs_wider_differences(first_lengths):
                self._difference_step *= _WIDENING
                here.lengths = first_lengths.copy()
                continue
            if not has_stalled and fall <= _STALLED * (function.start_loss - here.value):
                has_stalled, here.lengths = True, lengths_at_start(function, here.share)
                if bottom := costly_check(here):
                    return bottom
            if not gain > _NO_GAIN or abs(here.value) > _RUNAWAY:
                break
        return None

    def _choose_lengths(self) -> None:
        lengths = self.here.lengths
        if not self.function.has_jac:
            self.here.measure_lengths()
        elif lengths.max() < _ORDINARY * lengths.min():
            # Beside a given gradient, measuring is costly, so only a start of mixed sizes counts.
            lengths[:] = lengths.max()

    def _needs_wider_differences(self, lengths: Array) -> bool:
        """Returns whether the values are too noisy or too coarsely rounded for this step."""
        if self.function.has_jac or self._difference_step >= _COARSEST_STEP:
            return False
        here = self.here
        values = here.values(np.outer(here.inward(_NOISE_STEP * lengths), np.linspace(0, 2, 5)))
        size = abs(here.value) + abs(self.function.start_loss)
        return bool(np.abs(np.diff(values, 2)).max() > _NOISE * size or not np.ptp(values))

    def _descend(self) -> None:
        """Runs one round of L-BFGS-B, on moves from here that are divided by their scales."""
        here, function = self.here, self.function
        origin, first_value, scales = here.point, here.value, self._scales()
        value_unit = min(abs(first_value), 1.0) or 1.0
        slopes = slopes_before = np.full(len(origin), np.nan)

        def point_at(scaled: Array) -> Array:
            return function.confine((origin + scales * scaled)[:, None])[:, 0]

        def value_and_slopes(scaled: Array) -> tuple[float, Array]:
            nonlocal slopes
            point = point_at(scaled)
            value = function.value_at(point) if scaled.any() else first_value
            slopes = self._forward_slopes(point, value) if math.isfinite(value) else point * np.nan
            if not np.isfinite(slopes).all():
                # Outside the domain, a high value turns the line search back.
                high = (here.value + abs(here.value) + abs(first_value)) / value_unit + 1
                return high, np.zeros(len(point))
            return value / value_unit, slopes * scales / value_unit

        def after_step(scaled: Array, scaled_value: float) -> bool:
            nonlocal slopes_before
            value = scaled_value * value_unit
            if value <= here.value:
                here.move_to(point_at(scaled), value)
            # On a ramp the slopes never change, and this round would use up all the steps.
            is_on_a_ramp = np.array_equal(slopes_before, slopes)
            slopes_before = slopes
            return is_on_a_ramp

        box = function.box and Interval(*((end - origin) / scales for end in function.box))
        start, steps_left = np.zeros(len(origin)), here.most_steps - here.steps
        run_lbfgsb(value_and_slopes, start, box, after_step, steps_left, ftol=_FTOL, gtol=_GTOL)
        self._snap_to_bounds()

    def _scales(self) -> Array:
        """Returns the variables' lengths, or ones where scaling by them would not help."""
        lengths = self.here.lengths
        are_alike = lengths.max() < _BADLY_SCALED * lengths.min()
        are_ordinary = 1 / _ORDINARY < lengths.max() < _ORDINARY
        return np.ones(len(lengths)) if are_alike and are_ordinary else lengths

    def _snap_to_bounds(self) -> None:
        """Undoes the rounding of scaling, since a variable must lie exactly on its bound."""
        here = self.here
        for end in self.function.box or ():
            sizes = np.abs(here.point) + np.abs(self.function.start) + here.lengths
            here.point = np.where(np.abs(here.point - end) <= 8 * EPS * sizes, end, here.point)

    def _forward_slopes(self, point: Array, value: float) -> Array:
        """Returns the given gradient, or else differences that go backwards only at a bound."""
        if self.function.has_jac:
            return self.function.slope(point)
        for_noise = (self._difference_step - _FINEST_STEP) * self.here.lengths
        steps = np.fmax(self.here.step_sizes(_FINEST_STEP, point), for_noise)
        ahead, behind = self.function.confine(np.column_stack([point + steps, point - steps])).T
        moved = np.where(ahead - point >= 0.99 * (point - behind), ahead, behind)
        one_moved = np.where(np.eye(len(point), dtype=bool), moved, point[:, None])
        values = self.function.evaluate(one_moved)
        return np.where(moved != point, (values - value) / (moved - point), 0.0)
