"""Answers `predict --inverse`: reads targets, and lays out the x that gives each."""

from __future__ import annotations

import os
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from gradrace.api.answers import with_kept
from gradrace.api.batches import Batch, given_weights, refuse_unknown
from gradrace.base.arrays import Array
from gradrace.base.errors import InputError
from gradrace.base.memory import memory_budget
from gradrace.base.messages import say
from gradrace.facts import laboratory as facts
from gradrace.facts.fact import Fact
from gradrace.models.curve import FittedCurve
from gradrace.models.inverse import Inverse, Readings
from gradrace.options import Columns, Options
from gradrace.tables.columns.encoding import ColumnEncoding
from gradrace.tables.elapsed import FARTHEST, as_date
from gradrace.tables.schema import Schema


@dataclass(frozen=True)
class InverseReader:
    """Reads a fitted formula backwards, along its one column of numbers."""

    model: FittedCurve
    schema: Schema
    place: int

    @classmethod
    def of(cls, model: object, schema: Schema) -> InverseReader:
        if not isinstance(model, FittedCurve):
            raise InputError("--inverse is for a model that was fitted with --formula.")
        places = [at for at, column in enumerate(schema.columns) if column.kind != "category"]
        if len(places) != 1:
            raise InputError(
                "--inverse needs a formula of one column, and this one has {columns:and}.",
                columns=[schema.columns[at].name for at in places],
            )
        return cls(model, schema, places[0])

    def frames(
        self,
        data: Any,
        keywords: dict[str, Any],
        keep: Columns | None,
        share: float | None,
        weight: Any = False,
        is_sigma: bool = False,
    ) -> Iterator[pl.DataFrame]:
        """Yields the answers in batches, and then warns of the rows that have none."""
        tally = Counter[type[Fact]]()
        for batch in self._batches(data, keywords, keep, weight):
            if weight is not True:
                batch = given_weights(batch, is_sigma)
            yield with_kept(batch, self._answers(batch, share, weight is True, tally))
        for kind, rows in (+tally).items():
            warnings.warn(str(kind(rows=rows, column=self._column.name)), stacklevel=3)

    @property
    def _column(self) -> ColumnEncoding:
        return self.schema.columns[self.place]

    @property
    def _span(self) -> tuple[float, float]:
        """The range of the fit. Earlier releases stored only limits around it."""
        if self.model.outline:
            low, *_, high = self.model.outline.marks[self.place]
            return low, high
        low, high = self._column.limits or (-1.0, 1.0)
        return low + (high - low) / 4, high - (high - low) / 4

    def _batches(
        self, data: Any, keywords: dict[str, Any], keep: Columns | None, weight: Any
    ) -> Iterator[Batch]:
        """Yields the rows, with the target in place of the column that is sought."""
        refuse_unknown(keywords)
        options, columns = Options.of("predict", keywords | {"keep": keep}), [*self.schema.columns]
        if not (hasattr(data, "columns") or isinstance(data, str | os.PathLike)):
            options.refuse("{flag} does not apply to an array.", "reading")
            yield self._of_array(data, weight)
            return
        if not isinstance(weight, str | int):
            raise InputError("For a table, weight and sigma name a column.")
        columns[self.place] = ColumnEncoding(self.schema.target, "number", fills=[0.0])
        schema = replace(self.schema, target=self._column.name, columns=columns)
        memory, kept = memory_budget(options.memory), options.keep or []
        for rows in schema.read(data, options, [], kept, memory=memory, weighted=weight):
            features = np.column_stack([field.values for field in rows.fields])
            yield Batch(self.model, features, rows.kept, rows.weights)

    def _of_array(self, data: Any, weight: Any) -> Batch:
        if len(self.schema.columns) > 1:
            raise InputError(
                "This model has a curve for each group. Give a table of groups and {target}.",
                target=self.schema.target,
            )
        try:
            targets = np.asarray(data, np.float64).reshape(len(np.atleast_1d(data)), 1)
            own = None if isinstance(weight, bool) else np.asarray(weight, np.float64)
            weights = None if own is None else np.broadcast_to(own, len(targets))
        except (TypeError, ValueError):
            raise InputError(
                "The inverse takes a list of numbers, and any weight or sigma for each."
            ) from None
        return Batch(self.model, targets, weights=weights)

    def _answers(
        self, batch: Batch, share: float | None, are_as_trained: bool, tally: Counter[type[Fact]]
    ) -> dict[str, Any]:
        """Returns the columns of the answer, and counts the rows that need a warning."""
        model, features, _, weights = batch
        targets = features[:, self.place]
        y = model.equation.response.run_numpy({"x0": targets})["0"]
        readings = Readings(np.zeros(len(y), int), *np.full((2, len(y)), np.nan))
        ends = np.full((2, len(y)), np.nan)
        for inverse, rows in self._curves(features):
            found = inverse.read(y[rows])
            for whole, part in zip(readings, found, strict=True):
                whole[rows] = part
            if share:
                own = None if weights is None else weights[rows]
                weigh = partial(model.own_weights, column=own) if are_as_trained else _always(own)
                ends[:, rows] = inverse.interval(found.values, y[rows], share, weigh)
        answers: dict[str, Any] = {"prediction": readings.values}
        if share:
            answers["low"], answers["high"] = ends
        if self._column.origin is not None:
            answers["date"] = pl.Series(list(map(self._as_date, readings.values)), dtype=pl.String)
        return answers | {"note": self._notes(readings, ~np.isnan(targets), tally)}

    def _curves(self, features: Array) -> Iterator[tuple[Inverse, Array]]:
        """Yields each group's curve with its rows. Without groups there is one."""
        others = np.nan_to_num(features, nan=-1.0)
        others[:, self.place] = 0
        _, firsts, groups = np.unique(others, axis=0, return_index=True, return_inverse=True)
        for group, first in enumerate(firsts):
            inverse = Inverse(self.model, features[first], self.place, self._span)
            yield inverse, np.flatnonzero(groups.ravel() == group)

    def _as_date(self, value: float) -> str:
        return as_date(self._column, value, 1) if abs(value) < FARTHEST else ""

    def _notes(self, readings: Readings, is_given: Array, tally: Counter[type[Fact]]) -> pl.Series:
        """Returns what is amiss with each row's answer, and adds such rows to the tally."""
        name, (low, high) = self._column.name, self._span
        lacking, several = is_given & (readings.counts == 0), readings.counts > 1
        beyond = (readings.values < low) | (readings.values > high)
        notes = np.full(len(is_given), "", object)
        notes[lacking] = say("no {column} gives this", column=name)
        notes[beyond] = say("outside the range of the fit")
        notes[several] = [
            say("several, from {first:number} to {last:number}", first=first, last=last)
            for first, last in zip(readings.first[several], readings.last[several], strict=True)
        ]
        tally[facts.NoSuchValue] += int(lacking.sum())
        tally[facts.SeveralValues] += int(several.sum())
        tally[facts.BeyondTheRows] += int(beyond.sum())
        return pl.Series(notes.tolist(), dtype=pl.String)


def _always(weights: Array | None) -> Any:
    return lambda _: weights
