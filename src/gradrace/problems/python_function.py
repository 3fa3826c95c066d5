"""A user's Python function as a problem, with finite differences for what it does not give."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, Self

import numpy as np

from gradrace.base.arrays import Array
from gradrace.base.errors import InputError
from gradrace.base.fingerprints import fingerprint
from gradrace.base.messages import Plural
from gradrace.facts.fact import Fact
from gradrace.facts.minimizing import FunctionChanged
from gradrace.kernels.threads import StopFlag
from gradrace.problems.call_samples import CallSamples
from gradrace.problems.domain_errors import Place, described, is_domain_error, place_of
from gradrace.problems.function import Function
from gradrace.problems.problem import PythonStep, Sampling
from gradrace.tracing.intervals import EPS, Interval

Jacobian = Callable[..., Any] | bool | None

# A difference is taken again with a step this much longer. The two differ by more than its error.
_LONGER = 2.7
# Steps that are this many times wider suffer less from rounding.
_WIDE = 30
_MOST_FAILURES_SHOWN = 3
# Near the best relative steps for a first and for a second derivative in float64.
_SLOPE_STEP, _CURVATURE_STEP = 6e-6, 1e-4
# A variable's unit is the first of these over which the function is smooth, to this precision.
_UNITS, _SMOOTH = 100.0 ** -np.arange(8), 1e-6


class PythonFunction(Function):
    """A callable of an array. It is called on one thread, with a fresh array, inside the bounds.

    `jac` is as in SciPy: the gradient's function, or True if `fun` returns the gradient too.
    """

    in_python = True

    def __init__(
        self,
        fun: Callable[..., Any],
        start: Sequence[float],
        jac: Jacobian = None,
        args: tuple[Any, ...] = (),
        box: Interval | None = None,
    ) -> None:
        self._fun, self._jac, self._args = fun, jac, args
        ends = box or (np.full(len(start), end) for end in (-math.inf, math.inf))
        self._box = Interval(*(end.tolist() for end in ends))
        # With jac=True, the last point and its gradient.
        self._last_call: tuple[bytes, Any] = b"", None
        self.calls = self.gradient_calls = 0
        # Called with the position after each step.
        self.on_step: Callable[[Array], None] | None = None
        # For a checkpoint, by the argument that gave them.
        self._samples: dict[str, CallSamples] = {}
        # At the start an exception is the user's to see; later it may mark the edge of the domain.
        self._domain_errors: tuple[type[Exception], ...] = ()
        self._failures: dict[Place, Fact] = {}
        super().__init__([f"x[{place}]" for place in range(len(start))], start, box)
        if jac:
            self.slope(self.start)
        self._domain_errors = (ArithmeticError, ValueError)

    @property
    def has_jac(self) -> bool:
        return bool(self._jac)

    def bind_gradient(
        self, params: Array, grads: Array, sampling: Sampling, stop: StopFlag
    ) -> PythonStep:
        point, slope = params[0, :, 0], grads[0, :, 0]

        def fill_gradient(_: int) -> None:
            slope[:] = self.slope(point)
            if not math.isfinite(slope.sum()):
                slope[-1] = np.nan

        def after_update(positions: Array) -> None:
            if self.box:
                params[0], positions[0] = self.confine(params[0]), self.confine(positions[0])
            if self.on_step:
                self.on_step(positions[0, :, 0].copy())

        return PythonStep(fill_gradient, after_update)

    @np.errstate(all="ignore")
    def evaluate(self, points: Array) -> Array:
        allowed = np.isfinite(points).all(axis=0) & self.allows(points)
        pairs = zip(points.T, allowed, strict=True)
        return np.array([self._value(point) if ok else math.nan for point, ok in pairs])

    def value_at(self, point: Array) -> float:
        """Returns the value at one point, which is NaN outside the domain or the bounds."""
        return float(self.evaluate(point[:, None])[0])

    @np.errstate(all="ignore")
    def gradient(self, points: Array) -> Array:
        slopes = np.reshape([self.slope(point) for point in points.T], points.shape[::-1]).T
        return np.where(self.held(points, slopes), 0.0, slopes)

    @np.errstate(all="ignore")
    def hessians(self, points: Array) -> Array:
        size = len(points)
        found = [self.freed(self._held_at(point), self._curvature(point)) for point in points.T]
        return np.reshape(found, (-1, size, size))

    @np.errstate(all="ignore")
    def slope_bounds(self, points: Array) -> Interval:
        by_point = np.array([self._slope_and_error(point) for point in points.T])
        slopes, errors = by_point[:, 0].T, by_point[:, 1].T
        held = self.held(points, np.where(np.abs(slopes) > errors, slopes, 0.0))
        return Interval.around(np.where(held, 0.0, slopes), np.where(held, 0.0, errors))

    @np.errstate(all="ignore")
    def curvature_bounds(self, points: Array, radii: Array) -> Interval:
        pairs = [self._curvature_and_error(*pair) for pair in zip(points.T, radii.T, strict=True)]
        return Interval.around(*np.array(pairs).swapaxes(0, 1))

    def effort(self, batch_size: int | None) -> float:
        return 1e5 * (2 if self._jac else 1 + len(self.start))

    def summary(self) -> dict[str, Any]:
        return {
            "kind": "function",
            "name": getattr(self._fun, "__name__", type(self._fun).__name__),
            "variables": self.variables,
            "start": self.start.tolist(),
            "gradient": "given" if self._jac else "finite differences",
        }

    def usual_budget(self) -> int:
        return 1000

    def failures(self) -> Sequence[Fact]:
        """Returns notes on the exceptions that were taken as the edge of the domain."""
        return list(self._failures.values())[:_MOST_FAILURES_SHOWN]

    def identity(self) -> dict[str, str]:
        bound = [each for each in (self._fun, self._jac) if isinstance(each, partial)]
        arguments = [self._args, *((each.args, each.keywords) for each in bound)]
        return {"the checksum of args": fingerprint(arguments)} | super().identity()

    def behaviour(self) -> Self:
        self._samples = {name: CallSamples(len(self.start)) for name in ("function", "jac")}
        return self

    def samples(self) -> dict[str, Array]:
        return {
            f"{name}/{key}": array
            for name, kept in self._samples.items()
            for key, array in kept.stored().items()
        }

    def changes_since(self, samples: Mapping[str, Array]) -> Sequence[Fact]:
        asked: dict[str, Callable[[Array], Any]] = {"function": self._value, "jac": self.slope}
        return [
            FunctionChanged(argument=name)
            for name, kept in self._samples.items()
            if not kept.resume({k: samples[f"{name}/{k}"] for k in kept.stored()}, asked[name])
        ]

    def _call(self, function: Callable[..., Any], point: Array) -> Any:
        """Returns the function's result, or None outside its domain."""
        try:
            result = function(point.copy(), *self._args)
        except self._domain_errors as error:
            if not is_domain_error(error):
                raise
            self._note_failure(function, error)
            return None
        if result is None:
            raise InputError("the function returned None. It must return its value.")
        if self._jac is True and not (isinstance(result, tuple | list) and len(result) == 2):
            raise InputError("with jac=True the function must return (value, gradient).")
        return result

    def _note_failure(self, function: Callable[..., Any], error: Exception) -> None:
        place = place_of(error)
        if place in self._failures:
            return
        # A domain stays where it is. If the start fails now too, the cause is not the point.
        self.calls += function is self._fun
        self.gradient_calls += function is self._jac
        function(self.start.copy(), *self._args)
        self._failures[place] = described(error, place)

    def _value(self, point: Array) -> float:
        self.calls += 1
        result = self._call(self._fun, point)
        if result is not None and self._jac is True:
            self._last_call = point.tobytes(), result
        value = (
            math.nan if result is None else _as_value(result[0] if self._jac is True else result)
        )
        if self._samples:
            self._samples["function"].note(point, value)
        return value

    @cached_property
    def _units(self) -> Array:
        """The least size of each variable, which is 1 unless the function is finer at the start."""

        def unit_of(place: int) -> float:
            return next((unit for unit in _UNITS if self._is_smooth_at_start(place, unit)), 1.0)

        return np.array([unit_of(place) for place in range(self.size)])

    @np.errstate(all="ignore")
    def _is_smooth_at_start(self, place: int, unit: float) -> bool:
        """Returns whether steps in this unit give accurate differences, and suit the start."""
        start, low, high = self.start[place], self._box.low[place], self._box.high[place]
        step = _SLOPE_STEP * max(abs(start), unit)
        points = np.repeat(self.start[:, None], 4, axis=1)
        points[place] += np.arange(4) * (step if high - start >= start - low else -step)
        values = np.append(self.start_loss, self.evaluate(points[:, 1:]))
        first, second, third = (abs(np.diff(values, order)[0]) for order in (1, 2, 3))
        allowed = _SMOOTH * (first + second * _CURVATURE_STEP / _SLOPE_STEP)
        # A start far below the unit, where the function curves sharply, shows a finer unit.
        if 0 < abs(start) < unit / 100 and second > _CURVATURE_STEP * first:
            return False
        # Equal values at a shorter step show rounding, and not smoothness.
        is_informative = unit == 1 or first > EPS * abs(self.start_loss) / _SMOOTH
        return bool(is_informative and third <= allowed + 100 * EPS * abs(self.start_loss))

    def _sizes(self, point: Array) -> Array:
        return np.asarray(np.maximum(np.abs(point), self._units))

    def slope(self, point: Array, sizes: Array | None = None) -> Array:
        """Returns the gradient. `sizes` are the variables' scales, where the caller knows them."""
        self.gradient_calls += 1
        if not math.isfinite(point.sum()):
            return np.full_like(point, np.nan)
        if not self._jac:
            steps = _SLOPE_STEP * (self._sizes(point) if sizes is None else sizes)
            return _derivatives(self._value, point, steps, self._box)
        slope = self._given_slope(point)
        if self._samples:
            self._samples["jac"].note(point, slope)
        return slope

    def _given_slope(self, point: Array) -> Array:
        if self._jac is True and self._last_call[0] == point.tobytes():
            result = self._last_call[1]
        else:
            self.calls += self._jac is True
            result = self._call(self._jac if callable(self._jac) else self._fun, point)
            self._last_call = b"", None
        if result is None:
            return np.full_like(point, np.nan)
        return _as_slope(result[1] if self._jac is True else result, len(point))

    def _curvature(self, point: Array, longer: float = 1.0) -> Array:
        """Returns the Hessian by differences of the gradient, with steps so many times `longer`."""
        steps = longer * _CURVATURE_STEP * self._sizes(point)
        rows = _derivatives(self.slope, point, steps, self._box)
        return np.asarray((rows + rows.T) / 2)

    def _held_at(self, point: Array) -> Array:
        """Flags the variables that clearly push against a bound."""
        if not (self.box and np.isfinite(point).all()):
            return np.zeros(len(point), bool)
        slope, error = self._slope_and_error(point)
        return self.held(point[:, None], (slope * (np.abs(slope) > error))[:, None])[:, 0]

    def _rounding(self, point: Array) -> Array:
        """Returns the error that rounding alone gives a finite difference."""
        return np.asarray(2 * EPS * abs(self._value(point)) / (_SLOPE_STEP * self._sizes(point)))

    def _differences(self, point: Array) -> tuple[Array, Array]:
        """Returns the gradient by differences, and its error. Wide steps serve where better."""
        steps = _SLOPE_STEP * self._sizes(point)

        def at_width(width: int) -> tuple[Array, Array]:
            short = _derivatives(self._value, point, width * steps, self._box)
            long = _derivatives(self._value, point, width * _LONGER * steps, self._box)
            return short, np.abs(long - short) + self._rounding(point) / width

        (slope, error), (wide, wide_error) = at_width(1), at_width(_WIDE)
        better = (wide_error < error) & (np.abs(wide - slope) <= error)
        return np.where(better, wide, slope), np.where(better, wide_error, error)

    def _slope_and_error(self, point: Array) -> tuple[Array, Array]:
        estimate, error = self._differences(point)
        if not self._jac:
            return estimate, error
        # A given gradient is trusted only as far as the values bear it out.
        slope = self.slope(point)
        return slope, np.maximum(np.abs(slope - estimate) - 4 * error, 0)

    @np.errstate(all="ignore")
    def jac_error(self, point: Array) -> float:
        if not self._jac:
            return 0.0
        slope, error = self._slope_and_error(point)
        # At a kink, a difference may lie anywhere between the slopes on its two sides.
        steps = _SLOPE_STEP * self._sizes(point) * np.random.default_rng(0).uniform(1, 2, self.size)
        around = self.confine(np.column_stack([point + steps, point - steps]))
        ahead, behind = (self.slope(each) - slope for each in around.T)
        allowed = np.abs(ahead + behind) + 0.01 * (np.abs(slope) + np.abs(ahead))
        return float(error.max(where=error > allowed, initial=0.0))

    def _curvature_and_error(self, point: Array, radius: Array) -> tuple[Array, Array]:
        """Returns the Hessian, and how far it may differ within the radius.

        That is sampled with another step size, and across the box where it is flattest.
        """
        hessian, held = self._curvature(point), self._held_at(point)
        freed = self.freed(held, hessian)
        across_box = freed * np.outer(radius, radius) / radius.max() ** 2
        if not np.isfinite(across_box).all():
            return across_box, across_box
        sizes, directions = np.linalg.eigh(across_box)
        flattest = directions[:, np.abs(sizes).argmin()]
        across = radius * np.where(flattest < 0, -1, 1)
        ends = self.confine(np.column_stack([point + across, point - across]))
        others = [self._curvature(point, _LONGER), *map(self._curvature, ends.T)]
        error = np.abs(np.array(others) - hessian).max(axis=0)
        if not self._jac:
            error += np.outer(self._rounding(point), 1 / (_CURVATURE_STEP * self._sizes(point)))
        return freed, self.freed(held, error, 0.0)


def _as_value(result: Any) -> float:
    if isinstance(result, float):
        return float(result)
    array = np.asarray(result)
    if not _holds_numbers(array, 1):
        raise InputError(
            "the function must return one number, not {dtype} of {shape}.",
            dtype=array.dtype,
            shape=array.shape,
        )
    return float(_real(array)[0])


def _as_slope(result: Any, size: int) -> Array:
    array = np.asarray(result)
    if not _holds_numbers(array, size):
        raise InputError(
            Plural(
                "size",
                "the gradient must return one number, not {dtype} of {shape}.",
                "the gradient must return {size} numbers, not {dtype} of {shape}.",
            ),
            size=size,
            dtype=array.dtype,
            shape=array.shape,
        )
    return _real(array)


def _holds_numbers(array: Array, size: int) -> bool:
    return array.dtype.kind in "biufc" and array.size == size


def _real(array: Array) -> Array:
    """Returns the numbers as a flat array of floats, with NaN for those that are not real."""
    if array.dtype.kind == "c":
        array = np.where(array.imag == 0, array.real, np.nan)
    return array.astype(np.float64).ravel()


def _derivatives(
    function: Callable[[Array], Any], point: Array, steps: Array, box: Interval
) -> Array:
    """Returns finite differences within the box, with a row for each variable.

    They are central where there is room, and else one-sided of the same order.
    """
    rows = []
    variables = zip(point.tolist(), steps.tolist(), *box, strict=True)
    for place, (x, step, low, high) in enumerate(variables):

        def at(value: float, place: int = place) -> Any:
            moved = point.copy()
            moved[place] = value
            return function(moved)

        if low <= x - step and x + step <= high:
            rows.append((at(x + step) - at(x - step)) / ((x + step) - (x - step)))
        else:
            step = min(step, (high - x) / 3) if high - x > x - low else -min(step, (x - low) / 3)
            here = at(x)
            change = 4 * (at(x + step) - here) - (at(x + 2 * step) - here)
            rows.append(change / (2 * step or 1.0))
    return np.array(rows)
