"""What kind of point lies at a given place. Each test may fail to decide, and none guesses."""

from enum import IntEnum

import numpy as np

from gradrace.base.arrays import Array
from gradrace.diagnosis.quadratic import Quadratic
from gradrace.kernels.threads import for_each_matrix
from gradrace.problems.formula import FormulaProblem, bounds
from gradrace.problems.function import Function
from gradrace.solvers.critical_points import newton_steps
from gradrace.solvers.spectra import spectra
from gradrace.tracing.intervals import EPS, Interval
from gradrace.tracing.program import Program
from gradrace.tracing.value import Value

# The tests that need no Hessian use a box of this share of the tolerance.
_SMALL_BOX = 0.01
_MOST_WALLS = 50
_WIDENINGS = 3


class Kind(IntEnum):
    UNKNOWN = 0
    MINIMUM = 1
    # A minimum on the flat floor of a valley.
    FLOOR = 2
    MAXIMUM = 3
    SADDLE = 4
    # The Hessian is singular. From a shelf some direction leads down; of the rest nothing is known.
    SHELF = 5
    DEGENERATE = 6


def classify(
    function: Function, points: Array, near: Array, quadratic: Quadratic | None
) -> tuple[Array, Array]:
    """The kind of point that lies within `near` of each, and the box that is sure to hold it."""
    kinds, radii = _by_hessian(function, points, near / 2)
    if not isinstance(function, FormulaProblem):
        for at in np.flatnonzero(kinds):
            # A Python function's minima are checked by `bottom_near`, in each variable's own scale.
            if kinds[at] == Kind.MINIMUM or not _has_lower_neighbour(function, points[:, at]):
                kinds[at] = Kind.UNKNOWN
        return kinds, radii
    small = np.maximum(_SMALL_BOX * near, 8 * EPS * np.abs(points))
    radii = np.where(kinds == Kind.UNKNOWN, small, radii)
    for kind, test in (
        (Kind.MINIMUM, _walled_in),
        (Kind.FLOOR, lambda f, x, r: on_floor(f, x, r, quadratic)),
        (Kind.DEGENERATE, _stationary),
    ):
        picked = np.flatnonzero((kinds == Kind.UNKNOWN) & np.isfinite(points).all(axis=0))
        if len(picked):
            kinds[picked[test(function, points[:, picked], small[:, picked])]] = kind
    if len(picked := np.flatnonzero(kinds == Kind.DEGENERATE)):
        kinds[picked[_leads_down(function, points[:, picked], near[:, picked])]] = Kind.SHELF
    return kinds, radii


def _by_hessian(function: Function, points: Array, limits: Array) -> tuple[Array, Array]:
    """Krawczyk's test (1969), which asks that the Hessian hardly changes across the Newton step.

    Then the box holds exactly one critical point, and the Hessian's signs say of what kind.
    """
    size, count = points.shape
    kinds, radii = np.zeros(count, int), np.zeros_like(points)
    if not len(finite := np.flatnonzero(np.isfinite(points).all(axis=0))):
        return kinds, radii
    scales, values, vectors = spectra(function.hessians(points[:, finite]))
    regular = np.abs(values).min(axis=1) > 100 * size * EPS * np.abs(values).max(axis=1)
    axes = vectors * scales[:, :, None]
    inverses = axes / values[:, None, :] @ axes.transpose(0, 2, 1)
    steps = _times(np.abs(inverses), function.slope_bounds(points[:, finite]).magnitude)
    radii[:, finite] = 2 * steps + 4 * EPS * np.abs(points[:, finite]) + 1e-100
    definite = [values[:, 0] > 0, values[:, -1] < 0]
    signs = np.select(definite, [Kind.MINIMUM, Kind.MAXIMUM], Kind.SADDLE)
    for _ in range(_WIDENINGS):
        open_ = regular & (kinds[finite] == Kind.UNKNOWN) & (radii <= limits)[:, finite].all(axis=0)
        if not open_.any():
            break
        tried, inverse = finite[open_], inverses[open_]
        hessian = function.curvature_bounds(points[:, tried], radii[:, tried])
        doubt = hessian.radius + size * EPS * hessian.magnitude
        change = np.abs(np.eye(size) - inverse @ hessian.middle) + np.abs(inverse) @ doubt
        reach = steps[:, open_] + _times(change, radii[:, tried])
        proved = (reach <= 0.75 * radii[:, tried]).all(axis=0)
        kinds[tried[proved]] = signs[open_][proved]
        radii[:, tried[~proved]] = np.maximum(radii[:, tried], 4 * reach)[:, ~proved]
    return kinds, radii


def _has_lower_neighbour(function: Function, point: Array) -> bool:
    """A Hessian from finite differences may be wrong, so the values must show the way down."""
    rng, size = np.random.default_rng(0), len(point)
    hessian = np.nan_to_num(function.hessians(point[:, None])[0])
    steepest = for_each_matrix(np.linalg.eigh, hessian[None])[1][0, :, :1]
    ways = np.hstack([steepest, np.ones((size, 1)), rng.choice([-1, 1], (size, 8))])
    ways = np.hstack([ways, rng.normal(size=(size, 8))]) * np.maximum(np.abs(point), 1)[:, None]
    value = function.evaluate(point[:, None])[0]
    rounding = 16 * EPS * abs(value)
    # Further out, as long as a large constant hides the changes.
    for distance in (1e-4, 1e-3, 1e-2, 1e-1):
        probes = function.confine(point[:, None] + distance * np.hstack([ways, -ways]))
        changes = function.evaluate(probes) - value
        if (changes < -rounding).any() or (changes > 100 * rounding).any():
            break
    # The point itself is a rounding error away from the true one.
    return bool((changes < -rounding - 1e-7 * np.nanmax(np.abs(changes), initial=0)).any())


def _times(matrices: Array, vectors: Array) -> Array:
    return np.asarray(np.einsum("pij,jp->ip", matrices, vectors))


def _is_continuous(formula: FormulaProblem, points: Array, radii: Array) -> Array:
    results, continuous, _ = formula.enclosure(_within_bounds(formula, points, radii))
    return np.broadcast_to(continuous & np.isfinite(results["0"].magnitude), points.shape[1:])


def _walled_in(formula: FormulaProblem, points: Array, radii: Array) -> Array:
    """If the function rises outwards all over each face of a box, a minimum lies inside."""
    size, walled = len(points), _is_continuous(formula, points, radii)
    if size > _MOST_WALLS:
        return np.zeros_like(walled)
    (low, high), is_across = (
        _within_bounds(formula, points, radii),
        np.eye(size, dtype=bool)[..., None],
    )
    for side, end in ((-1, low), (1, high)):
        faces = Interval(*(np.where(is_across, end[:, None], one[:, None]) for one in (low, high)))
        outward = [side * one.diagonal() for one in bounds(formula.slope_program, faces)]
        # A bound is a wall too.
        is_bound = formula.held(end, np.full_like(end, -side)).T
        walled = walled & ((np.minimum(*outward) > 0) | is_bound).all(axis=1)
    return walled


def _within_bounds(formula: FormulaProblem, points: Array, radii: Array) -> Interval:
    return Interval(*map(formula.confine, Interval.around(points, radii)))


def on_floor(
    formula: FormulaProblem, points: Array, radii: Array, quadratic: Quadratic | None
) -> Array:
    """Whether each box reaches the lowest value of a convex quadratic, or of a square."""
    if quadratic and quadratic.bounded:
        return np.asarray((quadratic.distances(formula.slope_bounds(points)) <= radii).all(axis=0))
    if (inner := _squared_part(formula.value)) is None or len(points) > _MOST_WALLS:
        return np.zeros(points.shape[1], bool)
    axes = np.hstack([np.eye(len(points)), -np.eye(len(points))])[:, :, None]
    probes = Interval.around(points[:, None, :] + axes * radii[:, None, :])
    low, high = bounds(Program.record({"0": inner}), probes)
    crosses: Array = (low[0] > 0).any(axis=0) & (high[0] < 0).any(axis=0)
    return crosses & _is_continuous(formula, points, radii)


def _squared_part(value: Value) -> Value | None:
    """The h of a formula a·h² + b, with a > 0 and any even power or |h| in place of the square."""
    while value.op in ("add", "subtract", "multiply", "divide"):
        first, second = value.args
        if first.op == "constant" and value.op in ("add", "multiply"):
            first, second = second, first
        if second.op != "constant" or (value.op in ("multiply", "divide") and float(second) <= 0):
            break
        value = first
    inner = None
    while value.op == "abs" or (value.op == "multiply" and value.args[0] is value.args[1]):
        inner = value = value.args[0]
    return inner


def _stationary(formula: FormulaProblem, points: Array, radii: Array) -> Array:
    """Newton's method rests here, and not because the slope has underflowed."""
    box, slopes = Interval.around(points, radii), formula.gradient(points)
    low, high = bounds(formula.slope_program, box)
    steps = newton_steps(formula, points, slopes, downhill=False)
    rests = (np.abs(steps) <= radii) & (low <= 0) & (high >= 0) & (high - low > 1e-280)
    return np.asarray(rests.all(axis=0) & formula.enclosure(box).smooth)


def _leads_down(formula: FormulaProblem, points: Array, near: Array) -> Array:
    """Along some axis of the Hessian the function falls, and ever more steeply."""
    hessians = np.nan_to_num(formula.hessians(points))
    axes = for_each_matrix(np.linalg.eigh, hessians)[1].transpose(1, 2, 0)
    ways = np.concatenate([axes, -axes], axis=1)
    rises = []
    for distance in (1, 4, 16):
        slopes = formula.slope_bounds(points[:, None, :] + distance * near.max(axis=0) * ways)
        rises.append(np.maximum(slopes.low * ways, slopes.high * ways).sum(axis=0))
    falls = (rises[0] < 0) & (rises[1] < 2 * rises[0]) & (rises[2] < 2 * rises[1])
    return np.asarray(falls.any(axis=0))
