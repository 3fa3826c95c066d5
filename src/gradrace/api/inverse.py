"""Answers `predict --inverse`: reads targets, and lays out the x that gives each."""

from __future__ import annotations

import os
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from gradrace.api.answers import with_kept
from gradrace.api.batches import Batch, formula_features, given_weights, refuse_unknown
from gradrace.base.arrays import Array
from gradrace.base.errors import InputError
from gradrace.base.memory import memory_budget
from gradrace.base.messages import say
from gradrace.facts import laboratory as facts
from gradrace.facts.fact import Fact
from gradrace.models.curve import FittedCurve
from gradrace.models.grouped import by_level
from gradrace.models.inverse import Inverse, Readings
from gradrace.options import Columns, Options
from gradrace.tables.columns.encoding import ColumnEncoding
from gradrace.tables.elapsed import FARTHEST, as_date
from gradrace.tables.schema import Schema
from gradrace.tables.surprises import Surprises

# An answer within this share of an end of the range lies on that end.
_ROUNDING = 1e-9


@dataclass(frozen=True)
class InverseReader:
    """Reads a fitted formula backwards, along its first column. Any others group the rows."""

    model: FittedCurve
    schema: Schema

    @classmethod
    def of(cls, model: object, schema: Schema) -> InverseReader:
        if not isinstance(model, FittedCurve):
            raise InputError("--inverse is for a model that was fitted with --formula.")
        if (width := model.equation.width) != 1:
            raise InputError(
                "--inverse needs a formula of one column, and this one has {columns:and}.",
                columns=model.equation.columns[:width],
            )
        return cls(model, schema)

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
        tally, surprises = Counter[type[Fact]](), Surprises()
        for batch in self._batches(data, keywords, keep, weight, surprises):
            if weight is not True:
                batch = given_weights(batch, is_sigma)
            yield with_kept(batch, self._answers(batch, share, weight is True, tally))
        notes = [kind(rows=rows, column=self._column.name) for kind, rows in (+tally).items()]
        for note in (*surprises.notes(), *notes):
            warnings.warn(str(note), stacklevel=3)

    @property
    def _column(self) -> ColumnEncoding:
        return self.schema.columns[0]

    @property
    def _span(self) -> tuple[float, float]:
        """The range of the fit. Earlier releases stored only limits around it."""
        if self.model.outline:
            low, *_, high = self.model.outline.marks[0]
            return low, high
        low, high = self._column.limits or (-1.0, 1.0)
        return low + (high - low) / 4, high - (high - low) / 4

    def _batches(
        self,
        data: Any,
        keywords: dict[str, Any],
        keep: Columns | None,
        weight: Any,
        surprises: Surprises,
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
        columns[0] = ColumnEncoding(self.schema.target, "number", fills=[0.0])
        schema = replace(self.schema, target=self._column.name, columns=columns)
        memory, kept = memory_budget(options.memory), options.keep or []
        for rows in schema.read(data, options, [], kept, memory=memory, weighted=weight):
            features = formula_features(schema, rows, surprises)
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
        model, features, weights = batch.model, batch.features, batch.weights
        targets = features[:, 0]
        y = model.equation.left_values(targets)
        readings = Readings(np.zeros(len(y), int), *np.full((2, len(y)), np.nan))
        ends = np.full((2, len(y)), np.nan)
        is_asked = np.zeros(len(y), bool)
        for rows, curve, _ in by_level(model, features):
            if np.isnan(curve.values).any():
                continue
            inverse, is_asked[rows] = Inverse(curve, self._span), ~np.isnan(targets[rows])
            found = inverse.read(y[rows])
            for whole, part in zip(readings, found, strict=True):
                whole[rows] = part
            if share and curve.freedom:
                own = None if weights is None else weights[rows]
                weigh = partial(curve.own_weights, column=own) if are_as_trained else _always(own)
                ends[:, rows] = inverse.interval(found.values, y[rows], share, weigh)
        answers: dict[str, Any] = {"prediction": readings.values}
        if share:
            answers["low"], answers["high"] = ends
        if self._column.origin is not None:
            answers["date"] = pl.Series(list(map(self._as_date, readings.values)), dtype=pl.String)
        notes = self._notes(readings, is_asked, tally)
        notes[~is_asked & ~np.isnan(targets)] = say("no fit for this group")
        return answers | {"note": pl.Series(notes.tolist(), dtype=pl.String)}

    def _as_date(self, value: float) -> str:
        return as_date(self._column, value, 1) if abs(value) < FARTHEST else ""

    def _notes(self, readings: Readings, is_given: Array, tally: Counter[type[Fact]]) -> Array:
        """Returns what is amiss with each row's answer, and adds such rows to the tally."""
        name, (low, high) = self._column.name, self._span
        lacking, several = is_given & (readings.counts == 0), readings.counts > 1
        beyond = (readings.values < low - _ROUNDING * abs(low)) | (
            readings.values > high + _ROUNDING * abs(high)
        )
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
        return notes


def _always(weights: Array | None) -> Callable[[Array], Array | None]:
    return lambda _: weights
