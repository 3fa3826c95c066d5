"""Data and its options into problems: one on all rows, and one with some held out."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from gradrace.api.options import DataOptions, FileOptions
from gradrace.api.weights import checked_weights, with_class_weights
from gradrace.diagnosis.optimum import find_optimum
from gradrace.models.predictor import Predictor
from gradrace.models.scoring import outcomes
from gradrace.problems.arrays import as_features, as_targets, is_sparse
from gradrace.problems.data import DataProblem, Names, Task
from gradrace.problems.linear import LinearProblem
from gradrace.problems.losses import LOSSES
from gradrace.problems.problem import Array
from gradrace.problems.rows import Rows
from gradrace.problems.supervised import (
    Examples,
    divided_rows,
    hidden_sizes,
    hold_out,
    problem_for,
    task_for,
)
from gradrace.results.errors import InputError
from gradrace.results.numbered import Numbered
from gradrace.rules.settings import Range, to_number

if TYPE_CHECKING:
    from gradrace.tables.dataset import Dataset
    from gradrace.tables.schema import Schema

# Huber's usual 1.345 standard deviations, in median absolute deviations.
_HUBER_DEVIATIONS = 1.345 * 1.4826
# There are more terms than rows, so without a penalty any target would fit.
_TEXT_L2 = 1e-3
_HELD_OUT, _FEWEST_ROWS_TO_HOLD_OUT = 0.2, 10


def array_examples(x: Any, y: Any, weight: Any = None, like: Numbered | None = None) -> Examples:
    """A sparse matrix keeps only the columns that it uses, or those of `like`."""
    features = as_features(x)
    count, width = features.shape
    names: Sequence[str] = like or (Numbered.of(features) if is_sparse(features) else ())
    if isinstance(names, Numbered):
        if width != names.width:
            raise InputError(f"training had {names.width:,} features, but this X has {width:,}.")
        features = names.narrowed(features)
    else:
        names = tuple(map(str, getattr(x, "columns", range(width))))
    targets = as_targets(y, count)
    if weight is None:
        return Examples(features, targets, names)
    weights = checked_weights(weight, count)
    if weights.all():
        return Examples(features, targets, names, weights=weights)
    return Examples(
        features[weights > 0], targets[weights > 0], names, weights=weights[weights > 0]
    )


def for_training(examples: Examples, task: Task, class_weight: Any) -> Examples:
    """With class weights in the row weights, and the target's logarithm if that is asked."""
    targets, weights = examples.targets, examples.weights
    if class_weight is not None:
        weights = with_class_weights(class_weight, targets, task.classes, weights)
    if task.log_target:
        if targets.dtype.kind == "U" or not targets.min() > 0:
            raise InputError(
                f"--log-target needs a target above 0, unlike {examples.target_name}. "
                "For counts, use --loss poisson."
            )
        targets = np.log(targets, dtype=np.float64)
    return replace(examples, targets=targets, weights=weights)


def built(training: Rows, held_out: Rows | None, task: Task, names: Names) -> DataProblem:
    """With a threshold for Huber's loss, where the user gave none."""
    if task.loss.link == "log" and not training.target_moments.means > 0:
        raise InputError(f"the {task.loss.name} loss needs a training row whose target is above 0.")
    if task.loss.name == "huber" and not task.loss.delta:
        plain = replace(task, loss=LOSSES["squared"], l1=0.0, hidden=(), log_target=False)
        delta = _usual_delta(LinearProblem(training, None, plain, names))
        task = replace(task, loss=replace(task.loss, delta=delta))
    return problem_for(training, held_out, task, names)


@dataclass(frozen=True)
class Data:
    """Either `arrays` or `dataset` is set. A dataset's features depend on the training rows."""

    arrays: Examples | None
    dataset: Dataset | None
    file: FileOptions
    options: DataOptions
    seed: int
    notes: list[str]

    @cached_property
    def answers(self) -> Examples:
        """The target and the weights, as they were given."""
        if self.arrays:
            return self.arrays
        assert self.dataset
        targets = as_targets(self.dataset.target, len(self.dataset.target))
        return Examples(np.zeros(0), targets, (), self.dataset.schema.target, self.dataset.weights)

    @cached_property
    def task(self) -> Task:
        given, answers = self.options, self.answers
        l2, l1 = (
            None if x is None else to_number(n, x)
            for n, x in (("--l2", given.l2), ("--l1", given.l1))
        )
        for name, penalty in (("--l2", l2), ("--l1", l1)):
            Range(0, 1e30).check(name, penalty or 0.0)
        task, loss = (name and str(name).lower() for name in (given.task, given.loss))
        if given.log_target:
            if task == "classification" or (loss or "").startswith(
                ("poisson", "logistic", "softmax")
            ):
                raise InputError("--log-target is for regression with the squared or huber loss.")
            task = "regression"
        scale = given.scale is None or bool(given.scale)
        found = task_for(answers.targets, answers.target_name, task, loss, l2, l1 or 0.0, scale)
        if self.file.text and l2 is None and not found.classes:
            found = replace(found, l2=_TEXT_L2)
        hidden, single = hidden_sizes(given.hidden), self.arrays is None
        return replace(
            found, log_target=bool(given.log_target), hidden=hidden, single_precision=single
        )

    @property
    def rows(self) -> int:
        return len(self.answers.targets)

    def examples(self, training: Array | None = None) -> tuple[Examples, Schema | None]:
        """All rows, encoded by what the `training` rows show."""
        examples, schema = self.answers, None
        if self.dataset:
            features, schema = self.dataset.encoded(training)
            examples = replace(
                examples,
                features=as_features(features),
                columns=schema.features,
                counts_words=schema.counts_words,
            )
        return self.as_trained(examples), schema

    def problem(self, examples: Examples, held: Array | Examples | None = None) -> DataProblem:
        return built(*divided_rows(examples, self.task.classes, held), self.task, examples.names)

    def divided(self, scores: bool = False) -> tuple[DataProblem, Schema | None]:
        """The problem with the rows that the user asked to hold out.

        Unasked, some are held out where a model `scores` itself, and for a network.
        """
        if (share := self.share(scores)) is None:
            examples, schema = self.examples()
            return self.problem(examples, self.validation_examples(examples, schema)), schema
        held = (
            hold_out(self.answers.targets, self.task.classes, share, self.seed) if share else None
        )
        if held is not None and not held.any():
            if self.options.validation is not None:
                raise InputError(f"--validation {share:g} holds out none of the {self.rows} rows.")
            held = None
        examples, schema = self.examples(None if held is None else ~held)
        return self.problem(examples, held), schema

    def share(self, scores: bool) -> float | None:
        """Of the rows to hold out. None where the user gave others."""
        given = self.options.validation
        if (
            isinstance(given, tuple | list | os.PathLike)
            or hasattr(given, "columns")
            or _is_name(given)
        ):
            return None
        if given is None:
            return _HELD_OUT * (
                self.rows >= _FEWEST_ROWS_TO_HOLD_OUT and (scores or bool(self.task.hidden))
            )
        Range(0, 1, high_allowed=False).check(
            "--validation", share := to_number("--validation", given)
        )
        return share

    def divided_and_whole(
        self, scores: bool = False
    ) -> tuple[DataProblem, DataProblem, Schema | None]:
        """Also the problem on all rows, with its schema. A network stays with its training rows."""
        divided, schema = self.divided(scores)
        if divided.rows == self.rows or divided.is_network:
            return divided, divided, schema
        examples, schema = self.examples()
        return divided, self.problem(examples), schema

    def as_trained(self, examples: Examples) -> Examples:
        return for_training(examples, self.task, self.options.class_weight)

    def validation_examples(self, training: Examples, schema: Schema | None) -> Examples:
        return self.as_trained(self._validation_examples(self.options.validation, training, schema))

    def _validation_examples(
        self, given: Any, training: Examples, schema: Schema | None
    ) -> Examples:
        if isinstance(given, tuple | list):
            if len(given) != 2:
                raise InputError("validation takes a fraction, a file or a pair (X, y).")
            if isinstance(training.columns, Numbered):
                return array_examples(given[0], given[1], like=training.columns)
            like = Numbered(len(training.columns)) if is_sparse(given[0]) else None
            return _in_order_of(training, array_examples(given[0], given[1], like=like))
        if not schema:
            raise InputError("for arrays, validation takes a fraction or a pair (X, y).")
        from gradrace.api.reading import read_options

        own: list[str] = []
        (rows,) = schema.read(
            given, read_options(self.file), own, classes=training.targets.dtype.kind == "U"
        )
        features = as_features(schema.encode(rows, own))
        targets = as_targets(rows.target, features.shape[0])
        if targets.dtype.kind == "U" and self.task.classes:
            targets = schema.spelled_like(targets, self.task.classes)
        self.notes.extend(
            f"In the validation file: {note}" for note in own if note not in self.notes
        )
        return replace(training, features=features, targets=targets, weights=rows.weights)


def _usual_delta(plain: LinearProblem) -> float:
    """From the spread of the least-squares residuals, so that it does not depend on the units."""
    rows, model = (
        plain.training.first,
        Predictor.of(plain, find_optimum(plain).weights, standard=True),
    )
    truth, predicted = outcomes(model, rows, log_target=False)
    errors, weights = predicted - truth, np.broadcast_to(rows.used_weights(), truth.shape)

    def median(values: Array) -> float:
        return float(np.quantile(values, 0.5 - 1e-9, weights=weights, method="inverted_cdf"))

    spread = _HUBER_DEVIATIONS * median(np.abs(errors - median(errors)))
    return float(f"{max(spread, 1e-3 * plain.baseline**0.5) or 1:.3g}")


def _in_order_of(training: Examples, other: Examples) -> Examples:
    if list(other.columns) == list(training.columns):
        return other
    if differing := set(other.columns) ^ set(training.columns):
        listed = ", ".join(sorted(differing)[:10])
        raise InputError(f"the validation and training columns differ in: {listed}.")
    order = [other.columns.index(name) for name in training.columns]
    return replace(other, features=np.ascontiguousarray(other.features[:, order]))


def _is_name(given: Any) -> bool:
    return isinstance(given, str) and not re.fullmatch(r"\s*[-+]?[\d.]+([eE][-+]?\d+)?\s*", given)
