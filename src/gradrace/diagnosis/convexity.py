"""Decides whether a formula is convex, by a proof or by a counter-example."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from gradrace.base.arrays import Array
from gradrace.diagnosis.quadratic import Quadratic
from gradrace.kernels.threads import for_each_matrix
from gradrace.problems.formula import FormulaProblem, bounds
from gradrace.tracing.intervals import Interval, exactly, operate

_MOST_HESSIAN_VARIABLES = 50
# The search for a counter-example tries so many chords, or as many as so many operations allow.
_MOST_CHORDS, _WORK_FOR_CHORDS = 600, 2e6


def is_convex(formula: FormulaProblem, visited: Array) -> bool | None:
    """Returns whether the formula is convex, whatever its bounds, or None if that is not known.

    A counter-example is looked for around the `visited` points.
    """
    if (proved := by_proof(formula)) is not None:
        return proved
    return False if _has_counter_example(formula.without_bounds, visited) else None


def by_proof(formula: FormulaProblem) -> bool | None:
    """Returns whether the formula is convex over its whole domain, or None if no proof says."""
    formula = formula.without_bounds
    if quadratic := Quadratic.of(formula):
        return quadratic.convex
    return _by_composition(formula) or _by_dominant_hessian(formula) or None


@dataclass(frozen=True, eq=False)
class _Shape:
    """What is known of a part of the formula, over its whole domain."""

    values: Interval
    convex: bool = False
    concave: bool = False
    # Whether its logarithm is convex, as that of a sum of exponentials is.
    log_convex: bool = False
    # Whether it is a sum of squares of linear parts, and so has a convex root.
    squares: bool = False
    constant: float | None = None
    # If it is a whole power of another part, that part and the exponent.
    power: tuple[_Shape, float] | None = None

    @property
    def nonnegative(self) -> bool:
        return bool(self.values.low >= 0)

    def has_convex_size(self) -> bool:
        """Returns whether the absolute value of this part is convex."""
        is_linear = self.convex and self.concave
        nonpositive = bool(self.values.high <= 0)
        return is_linear or (self.concave and nonpositive) or (self.convex and self.nonnegative)


def _constant(number: float) -> _Shape:
    return _Shape(
        exactly(number),
        convex=True,
        concave=True,
        log_convex=number > 0,
        squares=number >= 0,
        constant=number,
    )


def _scaled(values: Interval, x: _Shape, factor: float) -> _Shape:
    """Returns the shape of x times a constant. Only the sign of `factor` matters."""
    if factor > 0:
        return _Shape(values, x.convex, x.concave, x.log_convex, x.squares)
    return _Shape(values, convex=x.concave, concave=x.convex)


def _raised(values: Interval, base: _Shape, power: float) -> _Shape:
    """Returns the shape of `base` to a constant power."""
    whole = float(power).is_integer()
    if power >= 1:
        convex = base.has_convex_size() if power % 2 == 0 else base.convex and base.nonnegative
        squares = power == 2 and base.convex and base.concave
        return _Shape(values, convex, squares=squares, power=(base, power) if whole else None)
    if power > 0:
        return _Shape(values, convex=base.squares and power >= 0.5, concave=base.concave)
    return _Shape(values, convex=base.concave and (base.nonnegative or not whole))


def _compose(op: str, *args: _Shape) -> _Shape:
    """Returns the shape of an operation's result, as in disciplined convex programming."""
    values = operate(op, *(arg.values for arg in args))
    if len(args) == 1:
        return _of_function(op, values, args[0])
    a, b = args[0], args[-1]
    match op:
        case "add":
            return _of_sum(values, a, b)
        case "subtract":
            return _of_sum(values, a, _scaled(b.values, b, -1))
        case "multiply":
            return _of_product(values, a, b)
        case "divide" if b.constant is not None:
            return _scaled(values, a, b.constant)
        case "power":
            return _of_power(values, a, b)
        case "maximum":
            return _Shape(values, convex=a.convex and b.convex)
        case "minimum":
            return _Shape(values, concave=a.concave and b.concave)
    return _Shape(values)


def _of_function(op: str, values: Interval, x: _Shape) -> _Shape:
    match op:
        case "negative":
            return _scaled(values, x, -1)
        case "sqrt":
            return _raised(values, x, 0.5)
        case "exp" | "expm1":
            return _Shape(values, convex=x.convex, log_convex=x.convex and op == "exp")
        case "log" | "log1p":
            return _Shape(values, convex=x.log_convex, concave=x.concave)
        case "abs" | "cosh":
            return _Shape(values, convex=x.has_convex_size())
    return _Shape(values)


def _of_sum(values: Interval, a: _Shape, b: _Shape) -> _Shape:
    return _Shape(
        values,
        convex=a.convex and b.convex,
        concave=a.concave and b.concave,
        log_convex=a.log_convex and b.log_convex,
        squares=a.squares and b.squares,
    )


def _of_product(values: Interval, a: _Shape, b: _Shape) -> _Shape:
    if b.constant is not None:
        return _scaled(values, a, b.constant)
    if a.constant is not None:
        return _scaled(values, b, a.constant)
    # Whole powers are recorded as products of one base.
    base_a, exponent_a = a.power or (a, 1.0)
    base_b, exponent_b = b.power or (b, 1.0)
    return _raised(values, base_a, exponent_a + exponent_b) if base_a is base_b else _Shape(values)


def _of_power(values: Interval, base: _Shape, exponent: _Shape) -> _Shape:
    if exponent.constant is not None:
        return _raised(values, base, exponent.constant)
    if base.constant is not None and base.constant > 0:
        convex = exponent.convex if base.constant > 1 else exponent.concave
        return _Shape(values, convex=convex, log_convex=convex)
    return _Shape(values)


def _by_composition(formula: FormulaProblem) -> bool:
    """Returns whether the formula is built from convex parts in ways that keep convexity."""
    program, everywhere = formula.value_program, Interval(np.float64("-inf"), np.float64("inf"))
    inputs = {name: _Shape(everywhere, convex=True, concave=True) for name in program.inputs}
    return program.run(inputs, _compose, _constant)["0"].convex


def _by_dominant_hessian(formula: FormulaProblem) -> bool:
    """Returns whether the Hessian is diagonally dominant everywhere, which is Gershgorin's test."""
    if (size := len(formula.start)) > _MOST_HESSIAN_VARIABLES:
        return False
    centre, radius = np.zeros((size, 1)), np.full((size, 1), np.inf)
    hessian = formula.curvature_bounds(centre, radius)
    off_diagonal = np.where(np.eye(size), 0, hessian.magnitude[0]).sum(axis=1)
    return bool((hessian.low[0].diagonal() >= off_diagonal).all())


def _has_counter_example(formula: FormulaProblem, visited: Array) -> bool:
    """Returns whether some chord lies under the graph, or the slope falls along one.

    Either must hold beyond any rounding.
    """
    centres, halves = _random_chords(formula, visited)
    points = [centres - halves, centres, centres + halves]
    left, middle, right = (bounds(formula.value_program, Interval.around(x)) for x in points)
    is_under = middle.low - 1e-15 * middle.magnitude > (left.high + right.high) / 2
    first, last = formula.slope_bounds(points[0]), formula.slope_bounds(points[2])
    # For each variable, an upper bound on its share of the slope's rise from one end to the other.
    rise = np.maximum((last.high - first.low) * halves, (last.low - first.high) * halves)
    slope_falls = rise.sum(axis=0) < -1e-12 * np.abs(rise).sum(axis=0)
    return bool(is_under.any() or slope_falls.any())


def _random_chords(formula: FormulaProblem, visited: Array) -> tuple[Array, Array]:
    """Returns the centres of chords of many lengths, and the vector from each centre to one end."""
    size, rng = formula.size, np.random.default_rng(0)
    count = int(min(_MOST_CHORDS, _WORK_FOR_CHORDS / len(formula.slope_program.instructions) + 8))
    places = np.column_stack([visited, formula.start, np.zeros(size)])
    spans = formula.reach * 10 ** rng.uniform(-3, 1.5, count)
    centres = places[:, rng.integers(places.shape[1], size=count)]
    centres = centres + spans * rng.normal(size=(size, count))
    directions = rng.normal(size=(size, count))
    # Many chords move only some of the variables.
    directions *= rng.random((size, count)) < rng.random(count) + 0.2
    if size <= _MOST_HESSIAN_VARIABLES:
        # Every second chord follows the direction of least curvature.
        hessians = np.nan_to_num(formula.hessians(centres[:, ::2]), posinf=0, neginf=0)
        directions[:, ::2] = for_each_matrix(np.linalg.eigh, hessians)[1][:, :, 0].T
    # On a binary grid, the middle of each chord is exact.
    grid = 2.0 ** np.floor(np.log2(np.abs(centres).max(axis=0) + spans) - 40)
    halves = directions * (spans * 10 ** rng.uniform(-2, 0, count))
    return np.round(centres / grid) * grid, np.round(halves / grid) * grid
