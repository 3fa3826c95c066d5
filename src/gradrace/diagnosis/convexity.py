"""Whether a formula is convex: true by a proof, false by a counter-example, and else unknown."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from gradrace.base.arrays import Array
from gradrace.diagnosis.quadratic import Quadratic
from gradrace.kernels.threads import for_each_matrix
from gradrace.problems.formula import FormulaProblem, bounds
from gradrace.tracing.intervals import Interval, exactly, operate

_MOST_HESSIAN_VARIABLES = 50
_CHORDS = 600
_CHORD_CELLS = 2e6


def is_convex(formula: FormulaProblem, visited: Array) -> bool | None:
    """Over its whole domain, whatever its bounds."""
    if (proved := by_proof(formula)) is not None:
        return proved
    return False if _has_chord_below(formula.without_bounds, visited) else None


def by_proof(formula: FormulaProblem) -> bool | None:
    if quadratic := Quadratic.of(formula := formula.without_bounds):
        return quadratic.convex
    return _by_composition(formula) or _by_dominant_hessian(formula) or None


@dataclass(frozen=True, eq=False)
class _Shape:
    """What is known of a part of the formula, over its whole domain."""

    values: Interval
    convex: bool = False
    concave: bool = False
    # A sum of exponentials, whose logarithm is convex; a sum of squares, whose root is.
    log_convex: bool = False
    squares: bool = False
    constant: float | None = None
    # This part is that whole power of another.
    power: tuple[_Shape, float] | None = None

    @property
    def positive(self) -> bool:
        return bool(self.values.low >= 0)

    def has_convex_size(self) -> bool:
        falling = self.concave and (self.convex or bool(self.values.high <= 0))
        return falling or (self.convex and self.positive)


def _constant(number: float) -> _Shape:
    return _Shape(exactly(number), True, True, number > 0, number >= 0, number)


def _scaled(values: Interval, x: _Shape, factor: float) -> _Shape:
    if factor > 0:
        return _Shape(values, x.convex, x.concave, x.log_convex, x.squares)
    return _Shape(values, x.concave, x.convex)


def _raised(values: Interval, base: _Shape, power: float) -> _Shape:
    whole = float(power).is_integer()
    if power >= 1:
        convex = base.has_convex_size() if power % 2 == 0 else base.convex and base.positive
        squares = power == 2 and base.convex and base.concave
        return _Shape(values, convex, squares=squares, power=(base, power) if whole else None)
    if power > 0:
        return _Shape(values, base.squares and power >= 0.5, base.concave)
    return _Shape(values, base.concave and (base.positive or not whole))


def _compose(op: str, *args: _Shape) -> _Shape:
    values, a, b = operate(op, *(arg.values for arg in args)), args[0], args[-1]
    if op == "subtract":
        op, b = "add", _scaled(b.values, b, -1)
    match op:
        case "add":
            convex, concave = a.convex and b.convex, a.concave and b.concave
            log_convex, squares = a.log_convex and b.log_convex, a.squares and b.squares
            return _Shape(values, convex, concave, log_convex, squares)
        case "negative":
            return _scaled(values, a, -1)
        case "multiply" | "divide" if b.constant is not None:
            return _scaled(values, a, b.constant)
        case "multiply" if a.constant is not None:
            return _scaled(values, b, a.constant)
        case "multiply":
            (base, power), (other, more) = (x.power or (x, 1.0) for x in (a, b))
            return _raised(values, base, power + more) if base is other else _Shape(values)
        case "power" if b.constant is not None:
            return _raised(values, a, b.constant)
        case "power" if a.constant is not None and a.constant > 0:
            convex = b.convex if a.constant > 1 else b.concave
            return _Shape(values, convex, log_convex=convex)
        case "sqrt":
            return _raised(values, a, 0.5)
        case "exp" | "expm1":
            return _Shape(values, a.convex, log_convex=a.convex and op == "exp")
        case "log" | "log1p":
            return _Shape(values, a.log_convex, a.concave)
        case "abs" | "cosh":
            return _Shape(values, a.has_convex_size())
        case "maximum":
            return _Shape(values, convex=a.convex and b.convex)
        case "minimum":
            return _Shape(values, concave=a.concave and b.concave)
    return _Shape(values)


def _by_composition(formula: FormulaProblem) -> bool:
    program, everywhere = formula.value_program, Interval(np.float64("-inf"), np.float64("inf"))
    inputs = {name: _Shape(everywhere, True, True) for name in program.inputs}
    return program.run(inputs, _compose, _constant)["0"].convex


def _by_dominant_hessian(formula: FormulaProblem) -> bool:
    """Gershgorin's test, on bounds that hold everywhere."""
    if (size := len(formula.start)) > _MOST_HESSIAN_VARIABLES:
        return False
    hessian = formula.curvature_bounds(np.zeros((size, 1)), np.full((size, 1), np.inf))
    others = np.where(np.eye(size), 0, hessian.magnitude[0]).sum(axis=1)
    return bool((hessian.low[0].diagonal() >= others).all())


def _has_chord_below(formula: FormulaProblem, visited: Array) -> bool:
    """A slope that falls along a line, or a chord under the graph, beyond any rounding."""
    size, rng = len(formula.start), np.random.default_rng(0)
    count = int(min(_CHORDS, _CHORD_CELLS / len(formula.slope_program.instructions) + 8))
    places = np.column_stack([visited, formula.start, np.zeros(size)])
    spans = formula.reach * 10 ** rng.uniform(-3, 1.5, count)
    centres = places[:, rng.integers(places.shape[1], size=count)]
    centres = centres + spans * rng.normal(size=(size, count))
    ways = rng.normal(size=(size, count)) * (rng.random((size, count)) < rng.random(count) + 0.2)
    if size <= _MOST_HESSIAN_VARIABLES:
        hessians = np.nan_to_num(formula.hessians(centres[:, ::2]), posinf=0, neginf=0)
        ways[:, ::2] = for_each_matrix(np.linalg.eigh, hessians)[1][:, :, 0].T
    # On a binary grid, the middle of each chord is exact.
    grid = 2.0 ** np.floor(np.log2(np.abs(centres).max(axis=0) + spans) - 40)
    lengths = spans * 10 ** rng.uniform(-2, 0, count)
    centres, ways = (np.round(x / grid) * grid for x in (centres, ways * lengths))
    ends = [centres - ways, centres, centres + ways]
    left, middle, right = (bounds(formula.value_program, Interval.around(end)) for end in ends)
    above = middle.low - 1e-15 * middle.magnitude > (left.high + right.high) / 2
    first, last = formula.slope_bounds(ends[0]), formula.slope_bounds(ends[2])
    rise = np.maximum((last.high - first.low) * ways, (last.low - first.high) * ways)
    falling = rise.sum(axis=0) < -1e-12 * np.abs(rise).sum(axis=0)
    return bool(above.any() or falling.any())
