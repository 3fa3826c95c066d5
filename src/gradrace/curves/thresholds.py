"""Reads from a piecewise formula where its pieces meet, and when a row passes to another piece.

A threshold is an expression of columns and parameters whose sign chooses a row's piece, such as
x - c in if(x < c, a, b) or in max(x - c, 0). A breakpoint is a parameter of a threshold.
"""

from __future__ import annotations

from itertools import combinations
from typing import NamedTuple

import numpy as np

from gradrace.base.arrays import Array
from gradrace.curves.least_squares import Curve, Sample, names, program_of, with_box
from gradrace.curves.waves import names_in
from gradrace.tracing.derivatives import gradient
from gradrace.tracing.intervals import EPS
from gradrace.tracing.program import Program, in_order
from gradrace.tracing.value import Value

# Newton's method finds where a threshold is 0, to this relative accuracy or not at all.
_MOST_NEWTON_STEPS, _CONVERGED = 8, 1e-9
# A breakpoint stays so many rounding errors clear of a row, so that the row's piece is certain.
_CLEARANCE = 32
# The curve jumps if its change across a row keeps this share when the move is so much shorter.
_KEPT_BY_A_JUMP, _SHORTER = 0.9, 1e3
# Relative to the curve's size, a smaller change is rounding.
_LEAST_JUMP = 1e-9
_KINKS = "abs", "maximum", "minimum"


class Gap(NamedTuple):
    """The values of a breakpoint that leave every row in its piece. An end may be infinite."""

    low: float
    high: float
    # How far from an end the breakpoint must stay.
    margin: float


class Thresholds:
    """The thresholds of a curve. A smooth formula has none, and so no `breakpoints`."""

    def __init__(self, curve: Curve) -> None:
        self._curve, self._parameters = curve, names("p", curve.size)
        # Each program gives a threshold, and then its slope in each parameter.
        self._programs: list[Program] = []
        groups: list[list[int]] = []
        for threshold in _thresholds_in(curve):
            places = sorted(int(name[1:]) for name in names_in(threshold, "p"))
            groups.append([at for at in places if curve.box.low[at] < curve.box.high[at]])
            slopes = gradient(threshold, [curve.inputs[name] for name in self._parameters])
            self._programs.append(program_of([threshold, *slopes]))
        self.breakpoints = sorted({place for group in groups for place in group})
        self._pairs = sorted({pair for group in groups for pair in combinations(group, 2)})
        # These share no threshold with another, so their gaps stay where they are.
        self.lone = [at for at in self.breakpoints if not any(at in pair for pair in self._pairs)]

    @property
    def directions(self) -> list[Array]:
        """The ways to move the breakpoints: each alone, and two of one threshold together.

        Only a joint move shifts one edge of c < x < c + w or of abs(x - c) < w, and not the other.
        """
        axes = np.eye(self._curve.size)
        joint = (axes[one] + way * axes[other] for one, other in self._pairs for way in (1, -1))
        return [*axes[self.breakpoints], *joint]

    @np.errstate(all="ignore")
    def crossings(self, rows: Sample, point: Array, direction: Array) -> tuple[Array, Array]:
        """Returns each distance along the direction at which a row changes piece, and that row."""
        rounding = 4 * EPS * float(np.abs(point) @ np.abs(direction))
        distances, places = [], []
        for program in self._programs:
            distance = np.zeros(len(rows))
            for _ in range(_MOST_NEWTON_STEPS):
                value, *slopes = self._run(program, rows.columns, point, direction, distance)
                step = value / sum(direction[at] * slopes[at] for at in np.flatnonzero(direction))
                distance = distance - step
                is_moving = np.abs(step) > _CONVERGED * np.abs(distance) + rounding
                if not is_moving.any():
                    break
            places.append(np.flatnonzero(np.isfinite(distance) & ~is_moving))
            distances.append(distance[places[-1]])
        return np.concatenate(distances), np.concatenate(places)

    def values_at(self, columns: Array, point: Array, direction: Array, distances: Array) -> Array:
        """Returns the curve's value on each row, at that row's own distance along the direction."""
        return self._run(self._curve.model, columns, point, direction, distances)[0]

    def gap(self, rows: Sample, point: Array, place: int) -> Gap:
        """Returns the gap in which this breakpoint lies."""
        distances, _ = self.crossings(rows, point, np.eye(len(point))[place])
        below = distances[distances <= 0].max(initial=-np.inf)
        above = distances[distances > 0].min(initial=np.inf)
        size = abs(point[place]) + np.nan_to_num(above - below, posinf=0)
        return Gap(point[place] + below, point[place] + above, _CLEARANCE * EPS * size)

    def confined(self, rows: Sample, point: Array) -> Curve:
        """Returns the curve with each lone breakpoint bounded to its gap, where it is smooth."""
        box = np.array(self._curve.box)
        for place in self.lone:
            low, high, margin = self.gap(rows, point, place)
            ends = np.sort([low + margin, high - margin])
            box[:, place] = ends.clip(*box[:, place])
        return with_box(self._curve, *box)

    @np.errstate(all="ignore")
    def jumps_at(self, rows: Sample, point: Array, place: int) -> bool:
        """Returns whether a row's value jumps as this breakpoint passes it."""
        low, high, margin = self.gap(rows, point, place)
        edge = min(low, high, key=lambda end: abs(end - point[place]))
        if not np.isfinite(edge):
            return False

        def values(value: float) -> Array:
            moved = np.where(np.arange(len(point)) == place, value, point)
            return self._curve.values(moved, rows.columns)

        def change(reach: float) -> float:
            return float(np.abs(values(edge + reach) - values(edge - reach)).max())

        rounding = _LEAST_JUMP * np.abs(values(point[place])).max()
        return not change(margin) <= max(_KEPT_BY_A_JUMP * change(_SHORTER * margin), rounding)

    def _run(
        self, program: Program, columns: Array, point: Array, direction: Array, distances: Array
    ) -> list[Array]:
        """Returns a program's outputs, with the parameters moved by each row's own distance."""
        moved = (
            value + way * distances if way else value
            for value, way in zip(point, direction, strict=True)
        )
        given = dict(zip(self._curve.inputs, (*moved, *columns), strict=True))
        return list(program.run_numpy(given).values())


def _thresholds_in(curve: Curve) -> list[Value]:
    """Returns the thresholds of all conditions, and of kinks that one parameter moves evenly.

    Other kinks, as of abs(sin(w*x)), are too many and too slight to try one by one.
    """
    if not curve.uses("sign", *_KINKS):
        return []
    nodes, found = in_order([curve.value]), dict[Program, Value]()
    signs = [node for node in nodes if node.op == "sign"]
    # The kink in abs(x - c) < w is none of the curve's.
    in_conditions = set(map(id, in_order(signs)))
    kinks = (node for node in nodes if node.op in _KINKS)
    for node in (*signs, *(kink for kink in kinks if id(kink) not in in_conditions)):
        threshold = node.args[0] - node.args[1] if node.args[1:] else node.args[0]
        parameters = [curve.inputs[name] for name in names_in(threshold, "p")]
        if not (parameters and names_in(threshold, "x")):
            continue
        is_even = len(parameters) == 1 and not names_in(gradient(threshold, parameters)[0], "p")
        if node.op == "sign" or is_even:
            found |= {Program.record({"0": edge}): edge for edge in _edges_of(threshold)}
    return list(found.values())


def _edges_of(threshold: Value) -> list[Value]:
    """Returns abs(u) - w as its two edges, u - w and u + w, and any other threshold as it is."""
    if threshold.op == "subtract":
        for one, other in (threshold.args, threshold.args[::-1]):
            if one.op == "abs":
                return [one.args[0] - other, one.args[0] + other]
    return [threshold]
