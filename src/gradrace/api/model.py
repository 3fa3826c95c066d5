"""A trained model as users hold it, and `gradrace.load`."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from functools import partial, reduce
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from gradrace.base.arrays import Array, Numbered
from gradrace.base.checks import to_number
from gradrace.base.errors import InputError, suggest
from gradrace.base.files import check_output
from gradrace.base.memory import memory_budget
from gradrace.base.messages import say
from gradrace.facts.data import PredictsExpression
from gradrace.facts.fact import Fact
from gradrace.fitting.examples import checked_weights
from gradrace.models.blend import Blend
from gradrace.models.curve import FittedCurve
from gradrace.models.file import load_model, save_model
from gradrace.models.intervals import WIDEST
from gradrace.models.predictor import Predictor
from gradrace.options import Columns, Options, documented, options_of
from gradrace.problems.data import DataProblem
from gradrace.rows.arrays import as_features, check_finite
from gradrace.rows.rows import Chunk, wider
from gradrace.tables.columns.encoding import ColumnEncoding, unseen_levels
from gradrace.tables.schema import NewRows, Schema
from gradrace.tables.surprises import Surprises

_OF_FRAMES = "keep", "interval", "weight"
_READING = [name for name in options_of("predict") if name not in _OF_FRAMES]
_documented = documented("predict", *_OF_FRAMES)


class _Batch(NamedTuple):
    """Some new rows, and the model that takes their features."""

    model: Any
    features: Any
    kept: Mapping[str, pl.Series] = {}
    weights: Array | None = None


def schema_of(problem: DataProblem, schema: Schema | None) -> Schema:
    """Returns the model's schema, with the range of each column of numbers or dates.

    Arrays, which were read without a schema, get one too.
    """
    names = problem.names
    if isinstance(names.columns, Numbered):
        return schema or Schema(names.target, numbered=names.columns)
    pairs = zip(names.columns, problem.training.moments.means.tolist(), strict=True)
    numeric = (ColumnEncoding(name, "number", fills=[mean]) for name, mean in pairs)
    schema = schema or Schema(names.target, list(numeric))
    if not (places := list(schema.measured.values())):
        return schema
    extremes = problem.training.map(partial(Chunk.own_extremes, among=places))
    return schema.with_limits(reduce(wider, extremes))


def _refuse_unknown(keywords: Mapping[str, Any]) -> None:
    for key in keywords.keys() - _READING:
        raise InputError("unknown option {key!r}. {hint}", key=key, hint=suggest(key, _READING))


class Model:
    """A trained model. `print` shows the fit, and the keys of `to_dict()` are attributes too.

    Attributes:
        model: linear, network or blend. After `model="best"`, `recipes` lists what was tried.
        task, target, classes, log_target, fit_intercept, hidden: what it predicts, and its form.
        rows, training_rows, features: how much was read, and what it was trained on.
        objective: its loss and penalties. `loss` is that objective's value.
        penalty: how the penalty was chosen, if it was.
        optimizer, settings, lr, steps, newton_steps: what did the work.
        verdict, reason: whether it reached the optimum.
        score, validation_loss: how well it predicts, on held-out rows if there were any.
        errors, intercept_error: standard errors, or None under a penalty.
        notes: what was dropped, filled, guessed or found suspicious.
        params, errors, intervals: for a fitted formula, by parameter. None where not determined.
        rss, noise, agreeing_starts: its residual sum, a row's scatter, and the starts that agreed.
    """

    def __init__(
        self,
        numbers: Predictor | Blend | FittedCurve,
        schema: Schema,
        summary: dict[str, Any],
        inputs: Sequence[object] = (),
    ) -> None:
        files = (source for source in inputs if isinstance(source, str | os.PathLike))
        self._inputs = [Path(file).expanduser().absolute() for file in files]
        self._numbers, self._schema, self._summary = numbers, schema, summary

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self._summary:
            raise AttributeError(f"a Model has no attribute {name!r}")
        return self._summary[name]

    @property
    def coef(self) -> dict[Any, Any]:
        """Each feature's coefficient, in the user's units. Softmax has a set for each class."""
        names, rows = self._schema.features, self._linear.slopes.tolist()
        return dict(self._by_output([dict(zip(names, row, strict=True)) for row in rows]))

    @property
    def intercept(self) -> Any:
        """The intercept, in the user's units. Softmax has one for each class."""
        return self._by_output(self._linear.intercepts.tolist())

    @_documented
    def predict(self, data: Any, **options: Any) -> Array:
        """Returns a value or a class for each row of `data`: a file, a data frame or an array."""
        parts = [model.predict(rows) for model, rows, *_ in self._read(data, options)]
        return np.concatenate(parts)

    @_documented
    def predict_proba(self, data: Any, **options: Any) -> Array:
        """Returns probabilities for each row of `data`, with a column for each of `classes`."""
        if not self._classes:
            raise InputError("a regression model has no probabilities. Use predict.")
        parts = [model.log_probabilities(rows) for model, rows, *_ in self._read(data, options)]
        return np.asarray(np.exp(np.concatenate(parts)))

    @documented("predict")
    def predict_frame(
        self, data: Any, keep: Columns | None = None, interval: float | None = None, **options: Any
    ) -> pl.DataFrame:
        """Returns what `gradrace predict` writes: kept columns, `prediction` and `p_<class>`."""
        return pl.concat(self.predict_frames(data, keep, interval, **options))

    @documented("predict")
    def predict_frames(
        self, data: Any, keep: Columns | None = None, interval: float | None = None, **options: Any
    ) -> Iterator[pl.DataFrame]:
        """Returns `predict_frame` piece by piece, for `data` that does not fit in memory."""
        share = None if interval is None else self._checked_share(interval)
        if (weight := options.pop("weight", None)) is not None and not share:
            raise InputError("In predict, --weight shapes the intervals. Add --interval 0.9")
        _refuse_unknown(options)
        batches = self._read(data, options, keep, bool(share) if weight is None else weight)
        return self._frames(batches, share)

    def _frames(self, batches: Iterator[_Batch], share: float | None) -> Iterator[pl.DataFrame]:
        for numbers, features, kept, weights in batches:
            results = {"prediction": numbers.predict(features)}
            results |= self._probabilities(numbers, features)
            if share:
                results["low"], results["high"] = numbers.interval(features, share, weights)
            for name in kept.keys() & results.keys():
                raise InputError(
                    "--keep {name} would clash with a column of the output. Rename it.", name=name
                )
            yield pl.DataFrame({**kept, **results}, nan_to_null=True)

    def save(self, file: str | os.PathLike[str]) -> None:
        """Writes the model to `file`, for `gradrace.load` and `gradrace predict`."""
        check_output(path := Path(file).expanduser(), self._inputs)
        save_model(path, self._numbers, self._schema, self._summary)

    def to_dict(self) -> dict[str, Any]:
        """Returns what `--json` prints."""
        if not hasattr(self, "_linear"):
            return dict(self._summary)
        one = len(self._linear.offsets) == 1
        names = ("coef", "intercept") if one else ("class_coef", "class_intercept")
        return {**self._summary, **dict(zip(names, (self.coef, self.intercept), strict=True))}

    def __repr__(self) -> str:
        from gradrace.report import curve_text
        from gradrace.report.fit_text import describe

        if "score" not in self._summary:
            return "<Model in training>"
        if isinstance(self._numbers, FittedCurve):
            return curve_text.describe(self._summary)
        if not hasattr(self, "_linear") or len(self._linear.offsets) > 1:
            return describe(self._summary, None, None)
        return describe(self._summary, self.coef, self.intercept)

    @property
    def _linear(self) -> Predictor:
        if not isinstance(self._numbers, Predictor) or self._numbers.layers:
            raise AttributeError("only a linear model has coefficients")
        return self._numbers

    @property
    def _classes(self) -> Sequence[Any] | None:
        return None if isinstance(self._numbers, FittedCurve) else self._numbers.classes

    def _probabilities(self, numbers: Any, features: Any) -> dict[str, Array]:
        """Returns the output's column for each class, if there are classes."""
        if not self._classes:
            return {}
        labels = (str(one).lower() if isinstance(one, bool) else one for one in self._classes)
        shares = np.exp(numbers.log_probabilities(features)).T
        return {f"p_{label}": column for label, column in zip(labels, shares, strict=True)}

    def _checked_share(self, interval: Any) -> float:
        if not 0 < (share := to_number("--interval", interval)) <= WIDEST:
            raise InputError(
                "--interval takes a share above 0 and up to {widest}, such as 0.9.", widest=WIDEST
            )
        if self._classes:
            raise InputError("--interval is for regression. Classes have their probabilities.")
        if isinstance(self._numbers, FittedCurve):
            if not self._numbers.freedom:
                raise InputError("--interval needs a fit with more rows than parameters.")
        elif not self._numbers.intervals:
            raise InputError(
                "this model has no record of its errors on unseen rows. Fit it again, with enough "
                "rows to hold some out."
            )
        return share

    def _by_output(self, values: list[Any]) -> Any:
        classes = self._classes or ()
        return dict(zip(classes, values, strict=True)) if values[1:] else values[0]

    def _read(
        self, data: Any, keywords: dict[str, Any], keep: Columns | None = None, weight: Any = False
    ) -> Iterator[_Batch]:
        """Yields the rows of `data` in batches, and then warns of what was unusual in them.

        `weight` is a column, a value for each row, or True for training's column if it is there.
        """
        _refuse_unknown(keywords)
        options = Options.of("predict", keywords | {"keep": keep})
        schema, surprises, notes = self._schema, Surprises(), list[Fact]()
        is_frame = hasattr(data, "columns")
        needs_no_weights = weight is False or (weight is True and not schema.weight)
        is_plain = is_frame and not options.given and needs_no_weights
        if not isinstance(weight, str | int):
            yield self._with_weights(list(self._read(data, keywords, keep)), weight)
            return
        # A formula gives no prediction for a row with a blank.
        filling = None if isinstance(self._numbers, FittedCurve) else surprises
        if is_plain and (plain := schema.plain_features(data, filling)) is not None:
            yield _Batch(self._numbers, self._counted(plain, surprises))
        elif is_frame or isinstance(data, str | os.PathLike):
            memory = memory_budget(options.memory)
            kept = options.keep or []
            for rows in schema.read(data, options, notes, kept, None, memory, surprises, weight):
                yield _Batch(*self._encoded(rows, surprises), rows.kept, rows.weights)
        else:
            options.refuse("{flag} does not apply to an array.", "reading")
            if not isinstance(weight, bool):
                raise InputError("for arrays, weight needs one number for each row.")
            yield _Batch(self._numbers, self._counted(self._checked_array(data), surprises))
        curve = self._numbers
        if isinstance(curve, FittedCurve) and curve.equation.response.instructions[1:]:
            notes.append(PredictsExpression(expression=curve.equation.left))
        for note in (*surprises.notes(), *notes):
            warnings.warn(str(note), stacklevel=4)

    def _with_weights(self, batches: list[_Batch], weight: Any) -> _Batch:
        if batches[1:]:
            raise InputError("for a table that does not fit in memory, weight names a column.")
        return batches[0]._replace(weights=checked_weights(weight, batches[0].features.shape[0]))

    def _encoded(self, rows: NewRows, surprises: Surprises) -> tuple[Any, Any]:
        """Returns the model and its features. Unseen levels give both a few more."""
        if isinstance(self._numbers, FittedCurve):
            features = np.column_stack([field.values for field in rows.fields])
            return self._numbers, self._counted(features, surprises)
        schema = self._schema
        features = schema.encode(rows, surprises)
        check_finite(say("the data"), features, schema.features)
        schema.count_far(features, surprises)
        if not (unseen := unseen_levels(schema.columns, features)):
            return self._numbers, features
        from scipy.sparse import csr_array, hstack

        features = hstack([features, csr_array(unseen[0])], format="csr")
        return self._numbers.with_sums(unseen[1]), features

    def _counted(self, features: Any, surprises: Surprises) -> Any:
        """Returns the features, after counting the rows that lie far out or get no prediction."""
        self._schema.count_far(features, surprises)
        if isinstance(self._numbers, FittedCurve):
            surprises.unanswered += int(np.isnan(self._numbers.predict(features)).sum())
        return features

    def _checked_array(self, data: Any) -> Any:
        columns = self._schema.columns
        if any(column.kind != "number" for column in columns):
            raise InputError(
                "this model has categories, dates or text. Give a file or a data frame."
            )
        features, numbered = as_features(data), self._schema.numbered
        if features.shape[1] == len(names := self._summary.get("array_columns", ())):
            # A formula may use only some of the columns, and in another order.
            features = features[:, [names.index(column.name) for column in columns]]
        if features.shape[1] != (width := numbered.width if numbered else len(columns)):
            raise InputError(
                "the model has {known} features, but X has {width}.",
                known=width,
                width=features.shape[1],
            )
        features = numbered.narrowed(features) if numbered else features
        check_finite("X", features, self._schema.features)
        return features


def load(file: str | os.PathLike[str]) -> Model:
    """Returns a model that `save` or `gradrace fit -o` wrote. Loading runs no code."""
    return Model(*load_model(Path(file).expanduser()))
