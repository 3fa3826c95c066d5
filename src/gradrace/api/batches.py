"""Reads new rows for a model, from a file, a data frame or an array."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from gradrace.base.arrays import Array, is_sparse
from gradrace.base.errors import InputError, suggest
from gradrace.base.memory import memory_budget
from gradrace.base.messages import say
from gradrace.facts.data import PredictsExpression
from gradrace.facts.fact import Fact
from gradrace.models.blend import Blend
from gradrace.models.curve import FittedCurve
from gradrace.models.predictor import Predictor
from gradrace.models.screening import screened
from gradrace.notation.groups import GroupedEquation
from gradrace.options import Columns, Options, options_of
from gradrace.rows.arrays import LARGEST_VALUE, as_features, check_finite
from gradrace.tables.columns.encoding import unseen_levels
from gradrace.tables.groups import formula_values
from gradrace.tables.schema import NewRows, Schema
from gradrace.tables.surprises import Surprises
from gradrace.tables.weighting import weights_of_sigmas

# These options of `predict` shape its output. The others say how to read the rows.
SHAPING = "keep", "interval", "weight", "sigma", "threshold", "explain", "inverse"
READING = [name for name in options_of("predict") if name not in SHAPING]


class Batch(NamedTuple):
    """Some new rows, and the model that takes their features."""

    model: Any
    features: Any
    kept: Mapping[str, pl.Series] = {}
    weights: Array | None = None
    known_scores: Array | None = None

    def scores(self) -> Array:
        """Returns the model's scores for the rows. A fitted formula has none."""
        known = self.known_scores
        return np.asarray(self.model.scores(self.features)) if known is None else known


def refuse_unknown(keywords: Mapping[str, Any]) -> None:
    """Raises an error for any keyword that does not say how to read rows."""
    for key in keywords.keys() - READING:
        raise InputError("unknown option {key!r}. {hint}", key=key, hint=suggest(key, READING))


def formula_features(schema: Schema, rows: NewRows, surprises: Surprises) -> Array:
    """Returns new rows as a fitted formula takes them."""
    pairs = zip(schema.columns, rows.fields, strict=True)
    return np.column_stack([formula_values(*pair, surprises) for pair in pairs])


def given_weights(batch: Batch, is_sigma: bool) -> Batch:
    """Returns the batch with weights in place of any standard deviations that were read."""
    if not is_sigma or batch.weights is None:
        return batch
    return batch._replace(weights=weights_of_sigmas(batch.weights))


def trained_weights(batch: Batch) -> Batch:
    """Returns the batch with the weights that a fitted formula's own weighting gives its rows."""
    if not isinstance(batch.model, FittedCurve):
        return batch
    return batch._replace(weights=batch.model.own_weights(batch.features, batch.weights))


@dataclass(frozen=True)
class BatchReader:
    """Turns new rows into features, as the model's training rows were."""

    numbers: Predictor | Blend | FittedCurve
    schema: Schema
    # For a formula that was fitted to an array, the names of all that array's columns.
    array_columns: Sequence[str]

    def read(
        self, data: Any, keywords: dict[str, Any], keep: Columns | None = None, weight: Any = False
    ) -> Iterator[Batch]:
        """Yields the rows of `data` in batches, and then warns of what was unusual in them.

        `weight` is a column, a value for each row, or True for training's column if it is there.
        """
        refuse_unknown(keywords)
        options = Options.of("predict", keywords | {"keep": keep})
        schema, surprises, notes = self.schema, Surprises(), list[Fact]()
        is_frame = hasattr(data, "columns")
        needs_no_weights = weight is False or (weight is True and not schema.weight)
        is_plain = is_frame and not options.given and needs_no_weights and not self._has_groups
        if not isinstance(weight, str | int):
            yield self._with_weights(list(self.read(data, keywords, keep)), weight)
            return
        # A formula gives no prediction for a row with a blank.
        filling = None if isinstance(self.numbers, FittedCurve) else surprises
        plain = schema.plain_features(data, filling) if is_plain else None
        if plain is not None and (batch := self._screened(plain, surprises)):
            yield batch
        elif is_frame or isinstance(data, str | os.PathLike):
            memory = memory_budget(options.memory)
            kept = options.keep or []
            for rows in schema.read(data, options, notes, kept, None, memory, surprises, weight):
                yield Batch(*self._encoded(rows, surprises), rows.kept, rows.weights)
        else:
            options.refuse("{flag} does not apply to an array.", "reading")
            if not isinstance(weight, bool):
                raise InputError("for arrays, weight needs one number for each row.")
            yield self._of_array(self._array_features(data), surprises)
        curve = self.numbers
        if isinstance(curve, FittedCurve) and curve.equation.transforms_target:
            notes.append(PredictsExpression(expression=curve.equation.left))
        for note in (*surprises.notes(), *notes):
            warnings.warn(str(note), stacklevel=5)

    @property
    def _has_groups(self) -> bool:
        """Whether levels are read as a formula's codes, and not as a feature for each."""
        numbers = self.numbers
        return isinstance(numbers, FittedCurve) and isinstance(numbers.equation, GroupedEquation)

    def _with_weights(self, batches: list[Batch], weight: Any) -> Batch:
        from gradrace.fitting.examples import checked_weights

        if batches[1:]:
            raise InputError("for a table that does not fit in memory, weight names a column.")
        return batches[0]._replace(weights=checked_weights(weight, batches[0].features.shape[0]))

    def _encoded(self, rows: NewRows, surprises: Surprises) -> tuple[Any, Any]:
        """Returns the model and its features. Unseen levels give both a few more."""
        if isinstance(self.numbers, FittedCurve):
            features = formula_features(self.schema, rows, surprises)
            return self.numbers, self._counted(features, surprises)
        schema = self.schema
        features = schema.encode(rows, surprises)
        check_finite(say("the data"), features, schema.features)
        schema.count_far(features, surprises)
        if not (unseen := unseen_levels(schema.columns, features)):
            return self.numbers, features
        from scipy.sparse import csr_array, hstack

        features = hstack([features, csr_array(unseen[0])], format="csr")
        return self.numbers.with_sums(unseen[1]), features

    def _counted(self, features: Any, surprises: Surprises) -> Any:
        """Returns the features, after counting the rows that lie far out or get no prediction."""
        self.schema.count_far(features, surprises)
        if isinstance(self.numbers, FittedCurve):
            surprises.unanswered += int(np.isnan(self.numbers.predict(features)).sum())
        return features

    def _screened(self, features: Array, surprises: Surprises) -> Batch | None:
        """Returns the batch of dense rows, or None if a value is blank or too large."""
        model, bounds = self.numbers, self.schema.usual_bounds
        screen = screened if isinstance(model, FittedCurve) else model.screened
        rows, scores = screen(features, bounds)
        suspects = features[rows]
        if len(rows) and not (np.abs(suspects) <= np.float64(LARGEST_VALUE)).all():
            return None
        if isinstance(model, FittedCurve):
            self._counted(features, surprises)
        elif len(rows):
            self.schema.count_far(suspects, surprises)
        return Batch(model, features, known_scores=scores)

    def _of_array(self, features: Any, surprises: Surprises) -> Batch:
        if not is_sparse(features) and (batch := self._screened(features, surprises)):
            return batch
        check_finite("X", features, self.schema.features)
        return Batch(self.numbers, self._counted(features, surprises))

    def _array_features(self, data: Any) -> Any:
        columns = self.schema.columns
        if any(column.kind != "number" for column in columns):
            raise InputError(
                "this model has categories, dates or text. Give a file or a data frame."
            )
        features, numbered = as_features(data, is_read_once=True), self.schema.numbered
        if features.shape[1] == len(names := self.array_columns):
            # A formula may use only some of the columns, and in another order.
            features = features[:, [names.index(column.name) for column in columns]]
        if features.shape[1] != (width := numbered.width if numbered else len(columns)):
            raise InputError(
                "the model has {known} features, but X has {width}.",
                known=width,
                width=features.shape[1],
            )
        return numbered.narrowed(features) if numbered else features
