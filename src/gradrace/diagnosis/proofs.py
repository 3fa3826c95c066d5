"""Proves what kind of point lies at a given place. A test may fail to decide, but none guesses.

Points are the columns of an array, so that many are tested at once.
"""

from collections.abc import Callable
from enum import IntEnum
from functools import partial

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
# The tests that look at each face of a box stop at so many variables.
_MOST_WALLS = 50
# How often Krawczyk's test tries again with a wider box.
_WIDENINGS = 3


class Kind(IntEnum):
    """What has been proved of a point."""

    UNKNOWN = 0
    MINIMUM = 1
    # A minimum on the flat floor of a valley.
    FLOOR = 2
    MAXIMUM = 3
    SADDLE = 4
    # The Hessian is singular. From a shelf some direction leads down; of the rest nothing is known.
    SHELF = 5
    DEGENERATE = 6


def classify_by_values(function: Function, points: Array, near: Array) -> tuple[Array, Array]:
    """Returns the kind of point within `near` of each point, and the radii of a box that holds it.

    This is for a Hessian from finite differences, so it confirms only saddles and maxima.
    """
    kinds, radii = _by_hessian(function, points, near / 2)
    for at in np.flatnonzero(kinds):
        if kinds[at] == Kind.MINIMUM or not _has_lower_neighbour(function, points[:, at]):
            kinds[at] = Kind.UNKNOWN
    return kinds, radii


def classify_formula(
    formula: FormulaProblem, points: Array, near: Array, quadratic: Quadratic | None
) -> tuple[Array, Array]:
    """Returns the kind of point within `near` of each point, and the radii of a box that holds it.

    The Hessian decides most points. Those that it leaves open go through the other tests in turn.
    """
    kinds, radii = _by_hessian(formula, points, near / 2)
    small = np.maximum(_SMALL_BOX * near, 8 * EPS * np.abs(points))
    radii = np.where(kinds == Kind.UNKNOWN, small, radii)
    tests: dict[Kind, Callable[[FormulaProblem, Array, Array], Array]] = {
        Kind.MINIMUM: _is_walled_in,
        Kind.FLOOR: partial(on_floor, quadratic=quadratic),
        Kind.DEGENERATE: _is_stationary,
    }
    for kind, test in tests.items():
        undecided = np.flatnonzero((kinds == Kind.UNKNOWN) & np.isfinite(points).all(axis=0))
        if len(undecided):
            passes = test(formula, points[:, undecided], small[:, undecided])
            kinds[undecided[passes]] = kind
    degenerate = np.flatnonzero(kinds == Kind.DEGENERATE)
    if len(degenerate):
        is_shelf = _leads_down(formula, points[:, degenerate], near[:, degenerate])
        kinds[degenerate[is_shelf]] = Kind.SHELF
    return kinds, radii


def _by_hessian(function: Function, points: Array, limits: Array) -> tuple[Array, Array]:
    """Returns kinds and radii by Krawczyk's test (1969), with boxes no larger than `limits`.

    If the Hessian hardly changes across the Newton step, the box holds exactly one critical point,
    and the signs of the Hessian's eigenvalues say of what kind.
    """
    size, count = points.shape
    kinds, radii = np.zeros(count, int), np.zeros_like(points)
    finite = np.flatnonzero(np.isfinite(points).all(axis=0))
    if not len(finite):
        return kinds, radii
    scales, values, vectors = spectra(function.hessians(points[:, finite]))
    is_regular = np.abs(values).min(axis=1) > 100 * size * EPS * np.abs(values).max(axis=1)
    axes = vectors * scales[:, :, None]
    inverses = axes / values[:, None, :] @ axes.transpose(0, 2, 1)
    steps = _times(np.abs(inverses), function.slope_bounds(points[:, finite]).magnitude)
    radii[:, finite] = 2 * steps + 4 * EPS * np.abs(points[:, finite]) + 1e-100
    definite = [values[:, 0] > 0, values[:, -1] < 0]
    kinds_by_signs = np.select(definite, [Kind.MINIMUM, Kind.MAXIMUM], Kind.SADDLE)
    for _ in range(_WIDENINGS):
        is_small = (radii <= limits)[:, finite].all(axis=0)
        is_open = is_regular & is_small & (kinds[finite] == Kind.UNKNOWN)
        if not is_open.any():
            break
        tried, inverse = finite[is_open], inverses[is_open]
        hessian = function.curvature_bounds(points[:, tried], radii[:, tried])
        uncertainty = hessian.radius + size * EPS * hessian.magnitude
        change = np.abs(np.eye(size) - inverse @ hessian.middle) + np.abs(inverse) @ uncertainty
        # Newton's step from anywhere in the box lands within this distance of its centre.
        reach = steps[:, is_open] + _times(change, radii[:, tried])
        proved = (reach <= 0.75 * radii[:, tried]).all(axis=0)
        kinds[tried[proved]] = kinds_by_signs[is_open][proved]
        radii[:, tried[~proved]] = np.maximum(radii[:, tried], 4 * reach)[:, ~proved]
    return kinds, radii


def _has_lower_neighbour(function: Function, point: Array) -> bool:
    """Returns whether the values show a way down. A Hessian from differences may be wrong."""
    rng, size = np.random.default_rng(0), len(point)
    hessian = np.nan_to_num(function.hessians(point[:, None])[0])
    least_curved = for_each_matrix(np.linalg.eigh, hessian[None])[1][0, :, :1]
    diagonals = np.hstack([np.ones((size, 1)), rng.choice([-1, 1], (size, 8))])
    directions = np.hstack([least_curved, diagonals, rng.normal(size=(size, 8))])
    directions = directions * np.maximum(np.abs(point), 1)[:, None]
    value = function.evaluate(point[:, None])[0]
    rounding = 16 * EPS * abs(value)
    # Further out, as long as a large constant hides the changes.
    for distance in (1e-4, 1e-3, 1e-2, 1e-1):
        probes = function.confine(point[:, None] + distance * np.hstack([directions, -directions]))
        changes = function.evaluate(probes) - value
        if (changes < -rounding).any() or (changes > 100 * rounding).any():
            break
    # The point itself is a rounding error away from the true one.
    return bool((changes < -rounding - 1e-7 * np.nanmax(np.abs(changes), initial=0)).any())


def _times(matrices: Array, vectors: Array) -> Array:
    """Returns each point's matrix times that point's column of `vectors`."""
    return np.asarray(np.einsum("pij,jp->ip", matrices, vectors))


def _is_continuous(formula: FormulaProblem, points: Array, radii: Array) -> Array:
    """Returns whether the formula is finite and continuous all over each box."""
    results, continuous, _ = formula.enclosure(_within_bounds(formula, points, radii))
    return np.broadcast_to(continuous & np.isfinite(results["0"].magnitude), points.shape[1:])


def _is_walled_in(formula: FormulaProblem, points: Array, radii: Array) -> Array:
    """Returns whether the formula rises outwards all over each box's faces.

    If it does, a minimum lies inside the box.
    """
    size, walled = len(points), _is_continuous(formula, points, radii)
    if size > _MOST_WALLS:
        return np.zeros_like(walled)
    low, high = _within_bounds(formula, points, radii)
    is_across = np.eye(size, dtype=bool)[..., None]
    for side, end in ((-1, low), (1, high)):
        faces = Interval(*(np.where(is_across, end[:, None], one[:, None]) for one in (low, high)))
        outward = [side * one.diagonal() for one in bounds(formula.slope_program, faces)]
        # A bound is a wall too.
        is_bound = formula.held(end, np.full_like(end, -side)).T
        walled = walled & ((np.minimum(*outward) > 0) | is_bound).all(axis=1)
    return walled


def _within_bounds(formula: FormulaProblem, points: Array, radii: Array) -> Interval:
    """Returns the box around each point, cut off at the formula's bounds."""
    return Interval(*map(formula.confine, Interval.around(points, radii)))


def on_floor(
    formula: FormulaProblem, points: Array, radii: Array, quadratic: Quadratic | None
) -> Array:
    """Returns whether each box reaches the lowest value of a convex quadratic, or of a square."""
    if quadratic and quadratic.bounded:
        return np.asarray((quadratic.distances(formula.slope_bounds(points)) <= radii).all(axis=0))
    inner = _squared_part(formula.value)
    if inner is None or len(points) > _MOST_WALLS:
        return np.zeros(points.shape[1], bool)
    axes = np.hstack([np.eye(len(points)), -np.eye(len(points))])[:, :, None]
    probes = Interval.around(points[:, None, :] + axes * radii[:, None, :])
    low, high = bounds(Program.record({"0": inner}), probes)
    # The square is 0 somewhere in a box where what is squared changes its sign.
    crosses: Array = (low[0] > 0).any(axis=0) & (high[0] < 0).any(axis=0)
    return crosses & _is_continuous(formula, points, radii)


def _squared_part(value: Value) -> Value | None:
    """Returns the h of a formula a·h² + b with a > 0. Any even power or |h| counts as a square."""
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


def _is_stationary(formula: FormulaProblem, points: Array, radii: Array) -> Array:
    """Returns whether Newton's method rests at each point, and not because of underflow."""
    box, slopes = Interval.around(points, radii), formula.gradient(points)
    low, high = bounds(formula.slope_program, box)
    steps = newton_steps(formula, points, slopes, downhill=False)
    rests = (np.abs(steps) <= radii) & (low <= 0) & (high >= 0) & (high - low > 1e-280)
    return np.asarray(rests.all(axis=0) & formula.enclosure(box).smooth)


def _leads_down(formula: FormulaProblem, points: Array, near: Array) -> Array:
    """Returns whether the formula falls ever more steeply along some axis of each Hessian."""
    hessians = np.nan_to_num(formula.hessians(points))
    axes = for_each_matrix(np.linalg.eigh, hessians)[1].transpose(1, 2, 0)
    directions = np.concatenate([axes, -axes], axis=1)
    # The most that the function can rise in each direction, at three distances.
    rises = []
    for distance in (1, 4, 16):
        slopes = formula.slope_bounds(points[:, None, :] + distance * near.max(axis=0) * directions)
        rises.append(np.maximum(slopes.low * directions, slopes.high * directions).sum(axis=0))
    falls = (rises[0] < 0) & (rises[1] < 2 * rises[0]) & (rises[2] < 2 * rises[1])
    return np.asarray(falls.any(axis=0))
