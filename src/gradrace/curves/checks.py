"""Tells whether a fit ends at a minimum, and which of its parameters the data do not determine."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from gradrace.base.arrays import Array
from gradrace.curves.grouped import Blocks, GroupedCurve
from gradrace.curves.least_squares import Curve, Sample
from gradrace.curves.levenberg_marquardt import algebra_of, descend, downhill_slopes
from gradrace.curves.sharing import alone, groups_of
from gradrace.curves.starts import Starts
from gradrace.kernels.curve import TINY_NORM
from gradrace.tracing.intervals import EPS

# A smaller singular value of the Jacobian, with columns of length 1, counts as 0. Elsewhere, one
# must exceed the second to show a higher rank. Near the point, the third is enough.
_SINGULAR, _REGULAR_ELSEWHERE, _REGULAR_NEARBY = 2e-11, 1e-7, 1e-13
# A parameter is not determined if it has this large a part in the singular directions.
_PART_IN_SINGULAR = 1e-5
# As a share of one residual's variance, this gain moves no parameter by a thousandth of its error.
_NEGLIGIBLE = 1e-6
# A parameter whose error is so many times its size may be running away to 0 or infinity.
_VAGUE = 30
# To test that, it is multiplied and divided by this.
_PUSH = 8.0


class Jump(NamedTuple):
    """A parameter at which the curve jumps. It has no standard error."""

    place: int
    # Its values at the rows on either side, and the range of all places that fit about as well.
    gap: tuple[float, float]
    interval: tuple[float, float]

    def moved(self, by: float) -> Jump:
        gap, interval = ((low + by, high + by) for low, high in (self.gap, self.interval))
        return Jump(self.place, gap, interval)


@dataclass(frozen=True)
class Inspection:
    """What the checks found at a fit's end point."""

    point: Array
    misfit: float
    # Whether no step would gain anything, and whether the residual sum also rises all around.
    is_level: bool
    is_minimum: bool
    # Flags for each parameter.
    on_bound: Array
    undetermined: Array
    runaway: Array
    # For residuals of variance 1, the parameters' covariance is this times its transpose.
    spread: Array
    # The size of the rounding errors in the residuals, as the length of a vector.
    rounding: float
    jumps: tuple[Jump, ...] = ()

    @property
    def rank(self) -> int:
        """The number of independent directions that the data determine."""
        return int(self.spread.shape[1])


@np.errstate(all="ignore")
def first_look(curve: Curve, rows: Sample, point: Array) -> Inspection:
    """Returns what the Jacobian alone shows, which never proves a minimum."""
    algebra = algebra_of(curve, rows)
    factors = algebra.factors(point[None], rows)
    misfit = float(algebra.misfits(factors)[0])
    held = algebra.held_by_bounds(point[None], factors)[0]

    norms, free = np.sqrt(algebra.scales(factors, is_projected=False)[0]), ~held
    inverses = np.where(free & (norms > TINY_NORM), 1 / norms, 0)
    spread, singular_parts, gain = algebra.decomposed(factors[0], inverses, _SINGULAR)
    spread *= inverses[:, None]
    undetermined, rank = free & (singular_parts > _PART_IN_SINGULAR), spread.shape[1]

    # Terms that cancel round more than their sum shows.
    rounding = 8 * EPS * (rows.target_norm + float(np.abs(point) @ norms))
    freedom = max(len(rows) - rank, 1)
    is_level, none = _is_negligible(gain, misfit, freedom, rounding), np.zeros(len(point), bool)
    return Inspection(point, misfit, is_level, False, held, undetermined, none, spread, rounding)


@np.errstate(all="ignore")
def inspect(curve: Curve, rows: Sample, point: Array, fewer: Sample | None = None) -> Inspection:
    """Checks the point. The costly tests use `fewer` rows, if those are given."""
    fewer, found = fewer or rows, first_look(curve, rows, point)
    free, noise = ~found.on_bound, (found.misfit / max(len(rows) - found.rank, 1)) ** 0.5
    is_minimum = found.is_level
    if is_minimum and found.undetermined.any():
        is_minimum = _rank_is_usual(curve, fewer, point, free, found.rank)
    is_exact = not found.misfit**0.5 > 1e3 * found.rounding
    if is_minimum and found.rank and not is_exact:
        is_minimum = _curves_up(curve, fewer, point, found.spread, noise)

    errors = np.linalg.norm(found.spread, axis=1) * max(noise, found.rounding)
    if is_minimum and not (errors > _VAGUE * np.abs(point))[curve.others].any():
        return replace(found, is_minimum=True)
    suspects = free & ~(found.undetermined & is_minimum)
    if isinstance(curve, GroupedCurve):
        is_vague = found.undetermined | (errors > np.abs(point))
        runaway = _runaway_in_groups(curve, fewer, point, suspects, is_vague)
    else:
        runaway = _runaway(curve, fewer, point, suspects)
    return replace(found, runaway=runaway, is_minimum=is_minimum and not runaway.any())


def _is_negligible(gain: float, misfit: float, freedom: int, rounding: float) -> bool:
    """Returns whether a step's gain is lost in the noise of the data, or in rounding."""
    resolution = rounding**2 + min(2 * rounding * misfit**0.5, 0.01 * misfit / freedom)
    return bool(gain <= max(_NEGLIGIBLE / freedom, 1e-12) * misfit + resolution)


def _rank_is_usual(curve: Curve, rows: Sample, point: Array, free: Array, rank: int) -> bool:
    """Returns whether the Jacobian's rank is as low everywhere, as it is for a*b*x.

    The point then lies on a floor of minima.
    """

    def jacobians(factors: Array) -> Array:
        return np.asarray(factors[:, :-1][:, free[curve.order]])

    def exceeds_rank(unit_columns: Array, least: float) -> bool:
        ranks = (np.linalg.svd(unit_columns, compute_uv=False) > least).sum(axis=1)
        return bool((ranks > rank).any())

    rng = np.random.default_rng(0)
    scatter = rng.uniform(-0.3, 0.3, (4, len(point))) * np.where(point, np.abs(point), 1) * free
    if isinstance(curve, GroupedCurve):
        return _grouped_rank_is_usual(curve, rows, (point + scatter).clip(*curve.box), free, rank)
    # Far out on the way to infinity, it is as low all around too, but not at ordinary values.
    ordinary = Starts(curve, [rows], np.tile(np.where(free, np.nan, point), (8, 1)), rng)
    elsewhere = jacobians(curve.factors(ordinary.drawn(), rows))
    elsewhere = elsewhere / np.linalg.norm(elsewhere, axis=2, keepdims=True)
    if exceeds_rank(np.nan_to_num(elsewhere, nan=0, posinf=0, neginf=0), _REGULAR_ELSEWHERE):
        return False
    factors = curve.factors((point + scatter).clip(*curve.box), rows)
    nearby = jacobians(factors[np.isfinite(factors[:, :-1]).all(axis=(1, 2))])
    norms = np.linalg.norm(nearby, axis=2, keepdims=True)
    # A parameter that does nothing here may have underflowed.
    if not len(nearby) or not (norms > TINY_NORM).all():
        return False
    return not exceeds_rank(nearby / norms, _REGULAR_NEARBY)


def _grouped_rank_is_usual(
    curve: GroupedCurve, rows: Sample, nearby: Array, free: Array, rank: int
) -> bool:
    """Returns whether every parameter acts at the points nearby, and the rank is no higher."""
    blocks = Blocks(curve, rows)
    factors = blocks.factors(nearby)
    factors = factors[np.isfinite(blocks.misfits(factors))]
    norms = np.sqrt(blocks.scales(factors, is_projected=False))
    if not len(factors) or not (norms[:, free] > TINY_NORM).all():
        return False
    return all(
        blocks.decomposed(factor, inverses, _REGULAR_NEARBY).spread.shape[1] <= rank
        for factor, inverses in zip(factors, np.where(free, 1 / norms, 0), strict=True)
    )


def _curves_up(curve: Curve, rows: Sample, point: Array, spread: Array, noise: float) -> bool:
    """Returns whether the whole Hessian is positive definite, and not only its Jacobian's part.

    It is taken by differences of exact gradients, along axes that make it nearly the identity.
    """
    if isinstance(curve, GroupedCurve):
        # Differences would take two passes over the rows for each of very many parameters.
        taken = spread.T @ curve.residual_curvature(point, rows) @ spread
        return bool(np.isfinite(taken).all() and np.linalg.eigvalsh(taken)[-1] < 1)
    axes = spread.T
    relative = np.abs(axes / np.where(point, point, np.inf)).max(axis=1)
    # A step is short beside both the errors and the parameters, but stays clear of their rounding.
    shortest = np.where(relative > 0, 1e-9 / relative.clip(min=1e-300), 0)
    # It stays within the bounds too, since a kink or the edge of the domain may lie on them.
    room = np.minimum(point - curve.box.low, curve.box.high - point)
    longest = np.fmin(1e-5 / relative, np.fmin.reduce(room / np.abs(axes), axis=1) / 2)
    lengths = np.fmin(0.01 * noise, longest).clip(min=shortest)
    lengths = np.fmin(lengths, noise)[:, None]
    factors = curve.factors(np.vstack([point + lengths * axes, point - lengths * axes]), rows)
    ahead, behind = np.split(-downhill_slopes(factors)[:, curve.unordered] @ spread, 2)
    hessian = (ahead - behind) / (2 * lengths)
    return bool(np.isfinite(hessian).all() and np.linalg.eigvalsh(hessian + hessian.T)[0] > 0)


def _are_phases(curve: Curve, rows: Sample, point: Array, among: Array) -> Array:
    """Flags the parameters of which a whole turn leaves the curve as it is, but half does not."""
    fitted = curve.values(point, rows.columns)

    def changes(angle: float) -> Array:
        turned = point + angle * np.eye(len(point))[among]
        return np.array([np.abs(curve.values(one, rows.columns) - fitted).max() for one in turned])

    are_phases = among.copy()
    are_phases[among] = changes(2 * np.pi) < 1e-4 * changes(np.pi)
    return are_phases


def _runaway_in_groups(
    curve: GroupedCurve, rows: Sample, point: Array, suspects: Array, is_vague: Array
) -> Array:
    """Pushes the vague shared parameters with all groups, and each vague group's own alone."""
    is_shared = np.isin(np.arange(curve.size), curve.border)
    runaway = _runaway(curve, rows, point, suspects & is_vague, pushed=is_shared)
    held, held_rows = alone(curve, rows, point)
    for own, members in zip(curve.own, groups_of(curve, rows), strict=True):
        if (suspects & is_vague & ~curve.is_linear)[own].any():
            own_point, own_suspects = held.box.low.copy(), curve.is_own.copy()
            own_point[curve.is_own], own_suspects[curve.is_own] = point[own], suspects[own]
            group = held_rows.picked(members)
            runaway[own] |= _runaway(held, group, own_point, own_suspects)[curve.is_own]
    return runaway


def _runaway(
    curve: Curve, rows: Sample, point: Array, suspects: Array, pushed: Array | bool = True
) -> Array:
    """Flags the suspects that grow, with no loss of fit, as one is pushed towards 0 or infinity."""
    suspects = suspects & ~_are_phases(curve, rows, point, suspects)
    can_be_pushed = suspects & pushed & (point != 0)
    allowed = (curve.misfit(point, rows) ** 0.5 * (1 + 1e-7) + 1e-9 * rows.target_norm) ** 2
    places = np.repeat([place for place in curve.others if can_be_pushed[place]], 2).astype(int)
    frozen = np.arange(len(point)) == places[:, None]
    starts = np.where(frozen, point * np.resize([_PUSH, 1 / _PUSH], (len(places), 1)), point)
    is_inside = (starts == starts.clip(*curve.box)).all(axis=1)
    if not is_inside.any():
        return np.zeros(len(point), bool)
    ends = descend(curve, rows, starts[is_inside], 40, 1e-12, frozen=frozen[is_inside])
    is_as_good = ends.misfits <= allowed
    # Where both ways are as good, the one towards infinity counts.
    firsts = np.unique(places[is_inside][is_as_good], return_index=True)[1]
    growing = np.abs(ends.points[is_as_good][firsts]) > _PUSH**0.5 * np.abs(point)
    return np.asarray(growing.any(axis=0) & suspects)
