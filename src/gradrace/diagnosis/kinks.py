"""Proves a convex formula's minimum where the Hessian says nothing: at kinks and on flat ground.

If a convex function nowhere falls outwards on the faces of a box, a minimum lies inside. The box
is turned so that its faces lie along the kinks, and the slopes on them are bounded exactly.
"""

from __future__ import annotations

from collections.abc import Mapping
from fractions import Fraction
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gradrace.base.arrays import Array
from gradrace.diagnosis.proofs import Kind
from gradrace.problems.formula import FormulaProblem
from gradrace.solvers.critical_points import descend, tolerances
from gradrace.solvers.ellipsoids import cut_down
from gradrace.tracing.affine import ONE, Affine, Form, Unbounded, combined
from gradrace.tracing.intervals import EPS

MOST_VARIABLES, MOST_INSTRUCTIONS = 12, 600
# In tolerances: the radius of the box that is tested, and how far off a kink may lie to become its
# centre, in a first and a second try.
_BOX_RADIUS, _REACHES = 0.01, (0.5, 100.0)
# The box's radius across a kink.
_ACROSS_A_KINK = Fraction(1, 10**40)
# The radii of the balls in which the ellipsoid method searches, in sizes of the point.
_SEARCH_RADII = 3, 300
# A point may lie on the floor if it is higher by at most these shares of the descent and the value.
_SHARE_OF_DESCENT, _SHARE_OF_VALUE = 1e-4, 1e-9

# The two ends of each coordinate, by its name.
_Box = dict[str, tuple[Fraction, Fraction]]


class ProvedBottom(NamedTuple):
    """A box that is sure to hold a minimum."""

    at: Array
    radii: Array
    kind: Kind


class Convex:
    """The minima of a convex formula. `share` is the tolerance, and `steps` limits the search."""

    def __init__(self, formula: FormulaProblem, share: float, steps: int) -> None:
        self.formula, self._share, self._steps = formula, share, steps

    @cached_property
    def lowest(self) -> ProvedBottom | None:
        """The minimum, or some point of a flat floor. None if neither could be proved."""
        formula = self.formula
        ends, _ = descend(formula, formula.start[:, None], self._share, self._steps)
        start = ends[:, 0]
        by_newton = self._proved_near(start, _REACHES)
        if _is_isolated(by_newton):
            return by_newton
        size = max(formula.reach, float(np.abs(start).max()))
        for radius in _SEARCH_RADII:
            centre, radii = cut_down(formula, start, radius * size)
            by_cuts = self._proved_near(centre, _REACHES)
            if by_cuts or np.isfinite(radii).all():
                break
        if not _is_isolated(by_cuts) and (radii <= self._tolerance(centre) / 2).all():
            # The cuts themselves have shown that every minimum lies within the tolerance.
            tidied = formula.confine((centre * (np.abs(centre) > radii))[:, None])[:, 0]
            return ProvedBottom(by_cuts.at if by_cuts else tidied, 2 * radii, Kind.MINIMUM)
        return by_cuts or by_newton

    def nearest(self, *points: Array) -> ProvedBottom | None:
        """Returns the minimum. On a flat floor, it prefers the first of these that lies on it."""
        lowest = self.lowest
        if not lowest or _is_isolated(lowest):
            return lowest
        floor, *values = self.formula.evaluate(np.column_stack([lowest.at, *points]))
        slack = _SHARE_OF_DESCENT * (self.formula.start_loss - floor) + _SHARE_OF_VALUE * abs(floor)
        for point, value in zip(points, values, strict=True):
            if value <= floor + slack and (found := self._proved_near(point, _REACHES[:1])):
                return found._replace(kind=Kind.FLOOR)
        return lowest._replace(kind=Kind.FLOOR)

    def _tolerance(self, point: Array) -> Array:
        return tolerances(self.formula, point[:, None], self._share)[:, 0]

    def _proved_near(self, point: Array, reaches: tuple[float, ...]) -> ProvedBottom | None:
        if not np.isfinite(point).all():
            return None
        tolerance = self._tolerance(point)
        for reach in reaches:
            try:
                found = _proved(self.formula, point, reach * tolerance, _BOX_RADIUS * tolerance)
            except Unbounded:
                continue
            if found:
                return found
        return None


def _is_isolated(bottom: ProvedBottom | None) -> bool:
    return bottom is not None and bottom.kind == Kind.MINIMUM


def _proved(
    formula: FormulaProblem, point: Array, reach: Array, radii: Array
) -> ProvedBottom | None:
    """Tests a box with these radii, centred on the kinks and flat places within `reach`."""
    box, variables = _box_along_kinks(formula, point, reach, radii)
    whole = Affine(box)
    # This raises Unbounded unless the formula is defined all over the box.
    whole.run(formula.value_program, variables)
    low, high = np.array([whole.range(form) for form in variables.values()]).T
    centre = ((low + high) / 2).astype(float)
    kind = _kind_by_faces(formula, box, variables)
    if kind is None or not formula.allows(centre[:, None])[0]:
        return None
    return ProvedBottom(centre, ((high - low) / 2).astype(float) + EPS * np.abs(centre), kind)


def _box_along_kinks(
    formula: FormulaProblem, point: Array, reach: Array, radii: Array
) -> tuple[_Box, dict[str, Form]]:
    """Returns a box in which each kink is a coordinate, and the variables in its coordinates."""
    names = [str(at) for at in range(formula.size)]
    variables: dict[str, Form] = {name: {name: Fraction(1)} for name in names}
    surroundings = Affine(_box_around(names, point, reach))
    surroundings.run(formula.value_program, variables)
    box = _box_around(names, point, radii)
    for vanishing in surroundings.vanishing:
        if not vanishing.keys() <= {ONE, *names}:
            continue
        kink = _substituted(vanishing, variables)
        free = [name for name in names if name in kink]
        if not free:
            continue
        # The kink's argument becomes a coordinate, in place of the variable that weighs most in it.
        pivot, across = max(free, key=lambda name: abs(kink[name])), f"across {len(box)} {free}"
        rest = {symbol: factor for symbol, factor in kink.items() if symbol != pivot}
        solved = combined((1 / kink[pivot], {across: Fraction(1)}), (-1 / kink[pivot], rest))
        variables = {name: _substituted(form, {pivot: solved}) for name, form in variables.items()}
        box[across] = -_ACROSS_A_KINK, _ACROSS_A_KINK
    in_use = {name for form in variables.values() for name in form}
    return {name: ends for name, ends in box.items() if name in in_use}, variables


def _kind_by_faces(formula: FormulaProblem, box: _Box, variables: dict[str, Form]) -> Kind | None:
    """Returns what the slopes on the box's faces prove, or None if one may fall outwards."""
    kind = Kind.MINIMUM
    for coordinate, ends in box.items():
        for side, end in zip((-1, 1), ends, strict=True):
            face = Affine(box | {coordinate: (end, end)})
            slopes = face.run(formula.slope_program, variables)
            outward = [
                (side * form.get(coordinate, Fraction(0)), slopes[name])
                for name, form in variables.items()
            ]
            least, _ = face.range(combined(*outward))
            if least < 0:
                return None
            if not least > 0:
                kind = Kind.FLOOR
    return kind


def _box_around(names: list[str], point: Array, radii: Array) -> _Box:
    return {
        name: (Fraction(middle) - Fraction(radius), Fraction(middle) + Fraction(radius))
        for name, middle, radius in zip(names, point, radii, strict=True)
    }


def _substituted(form: Form, values: Mapping[str, Form]) -> Form:
    terms = ((factor, values.get(name, {name: Fraction(1)})) for name, factor in form.items())
    return combined(*terms)
