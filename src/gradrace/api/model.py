"""A trained model as users hold it, and `gradrace.load`."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from functools import cached_property, partial, reduce
from pathlib import Path
from typing import TYPE_CHECKING, Any

import polars as pl

from gradrace.api import answers
from gradrace.api.batches import (
    SHAPING,
    BatchReader,
    given_weights,
    refuse_unknown,
    trained_weights,
)
from gradrace.base.arrays import Array, Numbered
from gradrace.base.errors import InputError
from gradrace.base.files import check_output
from gradrace.base.language import language
from gradrace.base.language_choice import in_own_language, takes_language
from gradrace.base.option_values import switch
from gradrace.explaining.explainer import Explainer, NotMeasured, never_measured
from gradrace.explaining.inputs import Inputs
from gradrace.export.onnx_model import is_onnx, write_onnx
from gradrace.models.blend import Blend
from gradrace.models.curve import FittedCurve
from gradrace.models.file import load_model, save_model
from gradrace.models.predictor import Predictor
from gradrace.options import Columns, documented
from gradrace.rows.rows import Chunk, wider
from gradrace.tables.columns.encoding import ColumnEncoding
from gradrace.tables.schema import Schema

if TYPE_CHECKING:
    from gradrace.curves.least_squares import Sample
    from gradrace.explaining.study import Study
    from gradrace.problems.data import DataProblem

_documented = documented("predict", *SHAPING)
# The keys of a summary that are worked out from rows, and only when one of them is asked for.
_MEASURED = "importance", "importance_error", "importance_rows", "stand_ins", "typical_change"
_OF_TWO_CLASSES = "thresholds", "calibration"
# In a stored summary, this key holds the effects and what contributions are measured from.
_EXPLANATIONS = "explanations"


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


class Model:
    """A trained model. `print` shows the fit, and the keys of `to_dict()` are attributes too.

    Attributes:
        model: linear, network or blend. After `model="best"`, `recipes` lists what was tried.
        task, target, classes, log_target, fit_intercept, hidden: what it predicts, and its form.
        rows, training_rows, features: how much was read, and what it was trained on.
        objective: its loss and penalties. `loss` is that objective's value.
        penalty: None, or the chosen `strength`, any separate strengths `by_column`, those that
            were `tried` with their held-out `losses`, and the `unpenalised_loss`.
        optimizer, settings, lr, steps, newton_steps: what did the work.
        verdict, reason: whether it reached the optimum.
        score, validation_loss: how well it predicts, on held-out rows if there were any.
        coef, intercept: for softmax, `to_dict()` calls them `class_coef` and `class_intercept`.
        errors, intercept_error: the standard errors, laid out like `coef` and `intercept`.
        p_values, intercept_p_value: the two-sided tests that each of those is 0.
        why_no_errors: the reason why the errors and p-values are None, such as a penalty.
        contrasts: for each level of a category, its difference from the reference level.
        reference_class: the class that the log-odds in `contrasts` are measured against.
        fills: what stands in for blanks and unseen levels, and all else that it takes to work out
            a prediction from `coef` and `intercept`.
        importance, importance_error: each column's rise in loss when shuffled, and its standard
            error. They are measured on `importance_rows` rows, for at most 1,000 columns.
        stand_ins: groups of `columns` that carry the same information, each with its `importance`
            when shuffled as one. They are looked for among the 50 most important columns.
        typical_change: each number's standard deviation, or the step between its two values.
        thresholds, calibration: for two classes, what each threshold gives, and the `predicted`
            and `observed` share of the second class in up to ten bins of rows. Both follow
            `weight` and `count`, but not `class_weight`.
        warnings: the reasons to doubt the model.
        notes: what was dropped, filled or guessed, and the warnings too.
        params, errors, intervals: for a fitted formula, by parameter. None where not determined.
        rss, noise, agreeing_starts: its residual sum, a row's scatter, and the starts that agreed.
        derived, covariance: the names in `params` that `derive` added, and how the others covary.
        chi2, reduced_chi2, chi2_p: with `sigma`, how well the scatter agrees with the known errors.
        comparison: for several formulas, each one's residual sum, AICc and F-test.
        time_scales, dates: how a formula counts its columns of dates, and its parameters as dates.
    """

    def __init__(
        self,
        numbers: Predictor | Blend | FittedCurve,
        schema: Schema,
        summary: dict[str, Any],
        inputs: Sequence[object] = (),
        study: Study | None = None,
        rows: Sample | None = None,
    ) -> None:
        files = (source for source in inputs if isinstance(source, str | os.PathLike))
        self._inputs = [Path(file).expanduser().absolute() for file in files]
        self._numbers, self._schema, self._study = numbers, schema, study
        # A fitted formula keeps its rows for `plot`, and never stores them.
        self._rows = rows
        self._summary = {key: value for key, value in summary.items() if key != _EXPLANATIONS}
        self._language = language()
        self._explanations = summary.get(_EXPLANATIONS, {})
        self._reader = BatchReader(numbers, schema, summary.get("array_columns", ()))

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and name in self._summary:
            return self._summary[name]
        if name not in (*_MEASURED, *_OF_TWO_CLASSES):
            raise AttributeError(f"a Model has no attribute {name!r}")
        return self._measured(name)

    @in_own_language
    def _measured(self, name: str) -> Any:
        if name in _OF_TWO_CLASSES and len(self._classes or ()) != 2:
            raise NotMeasured("only a model of two classes has `{name}`.", name=name)
        if name not in (measured := self._explainer().summary):
            raise never_measured()
        return measured[name]

    def __getstate__(self) -> dict[str, Any]:
        """Holds what was worked out from the rows, and none of them."""
        names = "_inputs", "_numbers", "_schema"
        return {name: getattr(self, name) for name in names} | {"_summary": self._to_store()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Model.__init__(
            self, *(state[name] for name in ("_numbers", "_schema", "_summary", "_inputs"))
        )

    @property
    def coef(self) -> dict[Any, Any]:
        """Each feature's coefficient, in the user's units. Softmax has a set for each class."""
        names, rows = self._schema.features, self._linear.slopes.tolist()
        return dict(self._by_output([dict(zip(names, row, strict=True)) for row in rows]))

    @property
    def intercept(self) -> Any:
        """The intercept, in the user's units. Softmax has one for each class."""
        return self._by_output(self._linear.intercepts.tolist())

    @documented("predict", *(name for name in SHAPING if name != "threshold"))
    @in_own_language
    def predict(self, data: Any, *, threshold: float | None = None, **options: Any) -> Array:
        """Returns a value or a class for each row of `data`: a file, a data frame or an array."""
        threshold = answers.checked_threshold(self._classes, threshold)
        batches = self._reader.read(data, options)
        return answers.joined([answers.predictions(batch, threshold) for batch in batches])

    @_documented
    @in_own_language
    def predict_proba(self, data: Any, **options: Any) -> Array:
        """Returns probabilities for each row of `data`, with a column for each of `classes`."""
        if not self._classes:
            raise InputError("a regression model has no probabilities. Use predict.")
        batches = self._reader.read(data, options)
        return answers.joined([answers.class_probabilities(batch) for batch in batches])

    @documented("predict")
    @in_own_language
    def predict_frame(
        self, data: Any, keep: Columns | None = None, interval: float | None = None, **options: Any
    ) -> pl.DataFrame:
        """Returns what `gradrace predict` writes: kept columns, `prediction` and `p_<class>`."""
        return pl.concat(self.predict_frames(data, keep, interval, **options))

    @documented("predict")
    @in_own_language
    def predict_frames(
        self, data: Any, keep: Columns | None = None, interval: float | None = None, **options: Any
    ) -> Iterator[pl.DataFrame]:
        """Returns `predict_frame` piece by piece, for `data` that does not fit in memory."""
        share = answers.checked_share(self._numbers, interval)
        threshold = answers.checked_threshold(self._classes, options.pop("threshold", None))
        explains = switch("explain", options.pop("explain", None) or False)
        inverts = switch("inverse", options.pop("inverse", None) or False)
        sigma = options.pop("sigma", None)
        weight = answers.checked_weight(self._numbers, share, options.pop("weight", None), sigma)
        refuse_unknown(options)
        explainer = self._explainer().for_rows() if explains else None
        if inverts:
            from gradrace.api.inverse import InverseReader

            reader = InverseReader.of(self._numbers, self._schema)
            return reader.frames(data, options, keep, share, weight, sigma is not None)
        weigh = (
            trained_weights
            if weight is True
            else partial(given_weights, is_sigma=sigma is not None)
        )
        batches = map(weigh, self._reader.read(data, options, keep, weight))
        return (answers.frame(batch, share, threshold, explainer) for batch in batches)

    @documented("predict", "keep", "threshold", "explain", "inverse")
    @in_own_language
    def inverse(self, y: Any, interval: float | None = None, **options: Any) -> Any:
        """Returns the x that gives each `y`, for a formula of one column. `y` may be a table.

        Where there is no such x, or there are several, it gives NaN and warns. With an `interval`,
        it returns a frame of `prediction`, `low`, `high` and `note`, and otherwise an array.
        """
        frame = self.predict_frame(y, interval=interval, inverse=True, **options)
        return frame["prediction"].to_numpy(writable=True) if interval is None else frame

    @in_own_language
    def plot(self, data: Any = None, *, ax: Any = None, **options: Any) -> Any:
        """Draws a fitted formula over its rows, or over `data`, and returns Matplotlib's axes.

        `ax` is where to draw the curve, or a pair of axes for the curve and the residuals. A loaded
        model holds no rows, so without `data` it draws the curve alone. The options are those of
        `fit` for reading a file, and title, xlabel, ylabel, xlim, ylim, xscale, yscale, residuals
        and terms.
        """
        from gradrace.api.curve_plots import plot_curve

        return plot_curve(self._numbers, self._reader, self._rows, data, ax, options)

    @_documented
    @in_own_language
    def explain(self, data: Any, **options: Any) -> pl.DataFrame:
        """Returns `base` and each input column's contribution, for each row of `data`.

        A row adds up to its prediction, or to the logarithm where the model predicts that. For two
        classes it adds up to the log-odds of the second, and for more to those of the predicted
        class against the next likeliest. `base` is the mean of that over the training rows.

        The contributions are interventional SHAP values. They are exact for a linear model, and
        for the others have a small sampling error where columns act together. A row always gets
        the same ones. A contribution whose name is taken is named like `base_contribution`.
        """
        explainer = self._explainer().for_rows()
        batches = self._reader.read(data, options)
        return pl.concat([pl.DataFrame(answers.contributions(explainer, one)) for one in batches])

    @in_own_language
    def effect(self, column: str) -> pl.DataFrame:
        """Returns the mean prediction, as `effect`, if every row had each `value` in this column.

        For two classes that is the second's probability. More classes have a row each, and `class`.
        A last `value` of null stands for a blank, where the model predicts blanks differently.

        The values are up to 25 quantiles of a number, the 200 commonest levels of a category, up
        to 100 dates, or the hours of a time of day. Free text has none. For a column of dates
        named `day`, the cycles are asked for as `day:weekday` (1 is Monday), `day:hour` and
        `day:month`. A saved model has the effects of its 100 most important columns.
        """
        return answers.effect_frame(self._explainer().effect(str(column)), self._classes)

    @in_own_language
    def save(self, file: str | os.PathLike[str]) -> None:
        """Writes the model for `gradrace.load` and `gradrace predict`, or exports it as .onnx."""
        if is_onnx(path := Path(file).expanduser()):
            self.export(path)
            return
        check_output(path, self._inputs)
        save_model(path, self._numbers, self._schema, self._to_store())

    @in_own_language
    def export(self, file: str | os.PathLike[str]) -> None:
        """Writes the model as ONNX, which takes the raw columns. It needs `gradrace[onnx]`."""
        if not is_onnx(path := Path(file).expanduser()):
            raise InputError("a model is exported as ONNX, so {path} must end in .onnx.", path=path)
        check_output(path, self._inputs)
        write_onnx(path, self._numbers, self._schema)

    @in_own_language
    def to_dict(self) -> dict[str, Any]:
        """Returns what `--json` prints."""
        summary = self._whole_summary()
        if not hasattr(self, "_linear"):
            return summary
        one = len(self._linear.offsets) == 1
        names = ("coef", "intercept") if one else ("class_coef", "class_intercept")
        return summary | dict(zip(names, (self.coef, self.intercept), strict=True))

    @in_own_language
    def __repr__(self) -> str:
        from gradrace.report.fit_text import describe

        if "score" not in self._summary:
            return "<Model in training>"
        if isinstance(self._numbers, FittedCurve):
            from gradrace.report import curve_text, group_text

            in_words = group_text.describe if "by" in self._summary else curve_text.describe
            return in_words(self._summary)
        return describe(self.to_dict(), self._schema.columns)

    def _whole_summary(self) -> dict[str, Any]:
        return self._summary | (self._explainer().summary if self._study else {})

    def _to_store(self) -> dict[str, Any]:
        """Returns the summary with all else that a model without its rows needs."""
        explanations = self._explainer().to_store() if self._study else self._explanations
        return self._whole_summary() | ({_EXPLANATIONS: explanations} if explanations else {})

    def _explainer(self) -> Explainer:
        if not self._explainer_of_table:
            raise NotMeasured("a fitted formula is explained by its parameters, in `params`.")
        return self._explainer_of_table

    @cached_property
    def _explainer_of_table(self) -> Explainer | None:
        if isinstance(self._numbers, FittedCurve):
            return None
        inputs = Inputs(self._schema.columns, self._schema.numbered)
        return Explainer(self._numbers, inputs, self._explanations, self._study)

    @property
    def _linear(self) -> Predictor:
        if not isinstance(self._numbers, Predictor) or self._numbers.layers:
            raise AttributeError("only a linear model has coefficients")
        return self._numbers

    @property
    def _classes(self) -> Sequence[Any] | None:
        return None if isinstance(self._numbers, FittedCurve) else self._numbers.classes

    def _by_output(self, values: list[Any]) -> Any:
        classes = self._classes or ()
        return dict(zip(classes, values, strict=True)) if values[1:] else values[0]


@takes_language
def load(file: str | os.PathLike[str], *, lang: str | None = None) -> Model:
    """Returns a model that `save` or `gradrace fit -o` wrote, to speak `lang`. It runs no code."""
    return Model(*load_model(Path(file).expanduser()))
