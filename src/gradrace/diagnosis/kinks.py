"""The minimum of a convex formula where the Hessian says nothing: at kinks and on flat ground."""

from __future__ import annotations

import math
from collections.abc import Mapping
from fractions import Fraction
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gradrace.base.arrays import Array
from gradrace.diagnosis.proofs import Kind
from gradrace.problems.formula import FormulaProblem
from gradrace.solvers.critical_points import descend, tolerances
from gradrace.tracing.affine import ONE, Affine, Form, Unbounded, combined
from gradrace.tracing.intervals import EPS

MOST_VARIABLES, MOST_INSTRUCTIONS = 12, 600
_MOST_CUTS = 8000
# Of the tolerance: the box that is tested, and how far off a kink may lie to become its centre.
_SMALL_BOX, _REACHES = 0.01, (0.5, 100.0)
_ACROSS_A_KINK = Fraction(1, 10**40)


class Bottom(NamedTuple):
    at: Array
    # Of the box around it that is sure to hold a minimum.
    radii: Array
    kind: Kind


class Convex:
    def __init__(self, formula: FormulaProblem, share: float, steps: int) -> None:
        self.formula, self._share, self._steps = formula, share, steps

    @cached_property
    def lowest(self) -> Bottom | None:
        start = descend(self.formula, self.formula.start[:, None], self._share, self._steps)[0][
            :, 0
        ]
        if (walled := self._walled(start, _REACHES)) and walled.kind == Kind.MINIMUM:
            return walled
        size = max(self.formula.reach, float(np.abs(start).max()))
        for first in (3 * size, 300 * size):
            centre, radii = _cut_down(self.formula, start, first)
            if (around := self._walled(centre, _REACHES)) or np.isfinite(radii).all():
                break
        if not (around and around.kind == Kind.MINIMUM) and (radii <= self._near(centre) / 2).all():
            inside = self.formula.confine((centre * (np.abs(centre) > radii))[:, None])[:, 0]
            return Bottom(around.at if around else inside, 2 * radii, Kind.MINIMUM)
        return around or walled

    def nearest(self, *points: Array) -> Bottom | None:
        """On a flat floor, the first of these that lies on it, if any does."""
        if not (lowest := self.lowest) or lowest.kind == Kind.MINIMUM:
            return lowest
        floor, *values = self.formula.evaluate(np.column_stack([lowest.at, *points]))
        slack = 1e-4 * (self.formula.start_loss - floor) + 1e-9 * abs(floor)
        low = (point for point, value in zip(points, values, strict=True) if value <= floor + slack)
        found = next(filter(None, (self._walled(point, _REACHES[:1]) for point in low)), lowest)
        return found._replace(kind=Kind.FLOOR)

    def _near(self, point: Array) -> Array:
        return tolerances(self.formula, point[:, None], self._share)[:, 0]

    def _walled(self, point: Array, reaches: tuple[float, ...]) -> Bottom | None:
        for reach in reaches if np.isfinite(point).all() else ():
            try:
                near = self._near(point)
                if found := _between_walls(self.formula, point, reach * near, _SMALL_BOX * near):
                    return found
            except Unbounded:
                pass
        return None


def _between_walls(
    formula: FormulaProblem, point: Array, reach: Array, small: Array
) -> Bottom | None:
    """If a convex function nowhere falls outwards on the faces of a box, a minimum lies inside.

    The box is centred on the kinks and flat places within `reach`, with its faces along them.
    """
    names = [str(at) for at in range(formula.size)]
    around = {name: _span(x, r) for name, x, r in zip(names, point, reach, strict=True)}
    (finder := Affine(around)).run(
        formula.value_program, {name: {name: Fraction(1)} for name in names}
    )
    variables: dict[str, Form] = {name: {name: Fraction(1)} for name in names}
    box = {name: _span(x, r) for name, x, r in zip(names, point, small, strict=True)}
    for form in (form for form in finder.vanishing if form.keys() <= {ONE, *names}):
        # The form becomes a coordinate, in place of one of the variables that are left.
        form = _substituted(form, variables)
        if free := [name for name in names if name in form]:
            pivot, new = max(free, key=lambda name: abs(form[name])), f"across {len(box)} {free}"
            rest = {symbol: value for symbol, value in form.items() if symbol != pivot}
            solved = combined((1 / form[pivot], {new: Fraction(1)}), (-1 / form[pivot], rest))
            variables = {name: _substituted(x, {pivot: solved}) for name, x in variables.items()}
            box[new] = -_ACROSS_A_KINK, _ACROSS_A_KINK
    box = {name: ends for name, ends in box.items() if any(name in x for x in variables.values())}
    (whole := Affine(box)).run(formula.value_program, variables)
    low, high = np.array([whole.range(variables[name]) for name in names]).T
    centre, is_strict = ((low + high) / 2).astype(float), True
    for coordinate, ends in box.items():
        for side, end in zip((-1, 1), ends, strict=True):
            slopes = (face := Affine(box | {coordinate: (end, end)})).run(
                formula.slope_program, variables
            )
            terms = ((side * variables[name].get(coordinate, 0), slopes[name]) for name in names)
            if (least := face.range(combined(*terms))[0]) < 0:
                return None
            is_strict &= least > 0
    if not formula.allows(centre[:, None])[0]:
        return None
    radii = ((high - low) / 2).astype(float) + EPS * np.abs(centre)
    return Bottom(centre, radii, Kind.MINIMUM if is_strict else Kind.FLOOR)


def _span(middle: float, radius: float) -> tuple[Fraction, Fraction]:
    return Fraction(middle) - Fraction(radius), Fraction(middle) + Fraction(radius)


def _substituted(form: Form, values: Mapping[str, Form]) -> Form:
    return combined(
        *((factor, values.get(name, {name: Fraction(1)})) for name, factor in form.items())
    )


def _cut_down(formula: FormulaProblem, start: Array, first: float) -> tuple[Array, Array]:
    """The ellipsoid method: each slope rules out half of a ball. Gives what is left, as a box."""
    size, plain = len(start), formula.without_bounds
    centre, axes = (
        start + 0.0123 * formula.reach * np.sin(np.arange(1, size + 1)),
        first * np.eye(size),
    )
    widening = size / math.sqrt(size**2 - 1) if size > 1 else 1.0
    for _ in range(_MOST_CUTS):
        outward = np.sign(centre - formula.confine(centre[:, None])[:, 0])
        if outward.any():
            slope = outward * (np.arange(size) == np.abs(outward).argmax())
        elif np.linalg.norm(centre - start) > first:
            slope = centre - start
        else:
            slope = plain.gradient(centre[:, None])[:, 0]
        depth = float(np.linalg.norm(way := slope @ axes))
        # Once it is as thin as rounding, a cut may remove the minimum.
        if (
            not math.inf
            > depth
            > 30 * EPS * np.abs(slope) @ np.abs(centre) + 1e-40 * np.abs(slope).max()
        ):
            break
        move = axes @ (way := way / depth)
        centre = centre - move / (size + 1)
        axes = widening * axes + (size / (size + 1) - widening) * np.outer(move, way)
        if np.abs(axes).max() < 1e-16 * formula.reach:
            break
    is_inside = np.linalg.norm(centre - start) < first / 2
    return centre, np.linalg.norm(axes, axis=1) if is_inside else np.full(size, np.inf)
