"""Fits a formula to each level of a column alone, as `--by` asks."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property

import numpy as np

from gradrace.base.arrays import Array
from gradrace.base.errors import InputError
from gradrace.curves.least_squares import Sample
from gradrace.curves.solution import Solution, solve_at_twin, solve_side_by_side
from gradrace.curves.stack import rows_by_code
from gradrace.curves.term_order import in_one_order
from gradrace.fitting.curves import CurveData
from gradrace.models.grouped import SeparateCurves
from gradrace.models.outline import Outline
from gradrace.options import Options
from gradrace.tables.measurements import Measurements
from gradrace.tables.schema import Schema
from gradrace.tracing.intervals import Interval


class Group(CurveData):
    """One level's rows, which are a fit like any other."""

    # What the search of all groups together found for it.
    searched: Solution | None = None

    @cached_property
    def _outline(self) -> None:
        """The model of all groups has one outline for them all."""
        return None

    def _solve(self, rows: Sample) -> Solution:
        return self.searched if self.searched and rows is self.sample else super()._solve(rows)


class SeparateFits:
    """The fits of all levels. One that fails is noted, and does not stop the others."""

    def __init__(
        self, rows: Measurements, start: Array, box: Interval | None, options: Options
    ) -> None:
        assert rows.by
        self.rows, self.equation, self.options = rows, rows.equation, options
        self.column, self.levels = rows.by.name, rows.by.levels
        members = rows_by_code(rows.by.values.astype(int), len(self.levels))
        self.members = dict(zip(self.levels, members, strict=True))
        self.groups: dict[str, Group] = {}
        # For each level without a fit, the reason.
        self.failures: dict[str, InputError] = {}
        for level, places in self.members.items():
            try:
                if not len(places):
                    raise InputError("None of its rows is usable.")
                self.groups[level] = Group(
                    replace(rows.picked(places), unused=list), start, box, options
                )
            except InputError as error:
                self.failures[level] = error
        self._solve()
        self._order_terms()

    def _solve(self) -> None:
        groups = list(self.groups.values())
        for group in groups:
            # One curve serves all, and so is analysed once.
            group.curve = groups[0].curve
        if groups and not (first := groups[0]).task.loss.estimates_delta:
            samples = [group.sample for group in groups]
            solved = solve_side_by_side(first.curve, samples, first.start, self.options.seed)
            for at, solution in solved.items():
                groups[at].searched = solution
        for level, group in list(self.groups.items()):
            try:
                _ = group.solution
            except InputError as error:
                self.failures[level] = error
                del self.groups[level]
        if not self.groups:
            level = max(self.levels, key=lambda level: len(self.members[level]))
            raise InputError(
                "No level of {column:quoted} could be fitted. For {level:quoted}: {reason}",
                column=self.column,
                level=level,
                reason=self.failures[level],
            )

    def _order_terms(self) -> None:
        """Replaces each fit whose terms are in another order than the first checked one's."""
        levels = [level for level, group in self.groups.items() if not group.solution.shifted]
        levels.sort(key=lambda level: not self.groups[level].solution.end.is_minimum)
        if len(levels) < 2:
            return
        groups = [self.groups[level] for level in levels]
        curve, points = groups[0].curve, np.array([group.solution.end.point for group in groups])
        twins = in_one_order(curve, [group.sample for group in groups], points, groups[0].start)
        for at in np.flatnonzero((twins != points).any(axis=1)):
            old = groups[at]
            new = self.groups[levels[at]] = Group(old.rows, twins[at], curve.box, self.options)
            new.curve, new.sample = curve, old.sample
            # A robust fit searches again, and of equally good fits takes the nearest to its start.
            if not old.task.loss.estimates_delta:
                new.searched = solve_at_twin(curve, new.sample, old.solution.found, twins[at])

    @cached_property
    def model(self) -> SeparateCurves:
        fits = [self.groups[one].model if one in self.groups else None for one in self.levels]
        model = SeparateCurves.of(self.equation, self.column, self.levels, fits)
        outline = Outline.of(self.sample.columns[:-1])
        return replace(model, weighting=self.rows.weighting, outline=outline)

    @property
    def places(self) -> Array:
        """The places of the fitted groups' rows among all, one group after the other."""
        return np.concatenate([self.members[level] for level in self.groups])

    @cached_property
    def sample(self) -> Sample:
        """The rows of all levels, with the level as a last column."""
        rows = self.rows
        assert rows.by
        left = self.equation.left_values(rows.targets)
        whole = Sample(np.vstack([rows.columns, rows.by.values]), left, rows.weights, rows.counts)
        return whole.picked(np.isfinite(left))

    @cached_property
    def schema(self) -> Schema:
        return self.rows.schema_with_limits()
