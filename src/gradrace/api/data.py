"""Data and its options into problems: one on all rows, and one with some held out."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from gradrace.api.building import built
from gradrace.api.examples import array_examples, for_training, in_order_of
from gradrace.api.options import DataOptions, FileOptions
from gradrace.problems.arrays import as_features, as_targets, is_sparse
from gradrace.problems.data import DataProblem, Task
from gradrace.problems.losses import LOSSES
from gradrace.problems.problem import Array
from gradrace.problems.supervised import (
    Examples,
    divided_rows,
    hidden_sizes,
    hold_out,
    task_for,
)
from gradrace.results.errors import InputError
from gradrace.results.numbered import Numbered
from gradrace.rules.settings import Range, to_number
from gradrace.rules.spec import parse_spec
from gradrace.tables.surprises import Surprises

if TYPE_CHECKING:
    from gradrace.tables.dataset import Dataset
    from gradrace.tables.schema import Schema

# There are more terms than rows, so without a penalty any target would fit.
_TEXT_L2 = 1e-3
_HELD_OUT, _FEWEST_ROWS_TO_HOLD_OUT = 0.2, 10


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
            named = LOSSES.get(parse_spec(loss or "")[0])
            if task == "classification" or (named and named.link != "value"):
                raise InputError("--log-target is for regression with the squared or huber loss.")
            task = "regression"
        scale = given.scale is None or bool(given.scale)
        found = task_for(answers.targets, answers.target_name, task, loss, l2, l1 or 0.0, scale)
        if self.file.text and l2 is None and not found.classes:
            found = replace(found, l2=_TEXT_L2)
        hidden, single = hidden_sizes(given.hidden), self.arrays is None
        return replace(
            found,
            log_target=bool(given.log_target),
            hidden=hidden,
            single_precision=single,
            boolean=self.boolean,
        )

    @property
    def boolean(self) -> bool:
        return bool(self.dataset and self.dataset.boolean)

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
            return in_order_of(training, array_examples(given[0], given[1], like=like))
        if not schema:
            raise InputError("for arrays, validation takes a fraction or a pair (X, y).")
        from gradrace.api.reading import read_options
        from gradrace.tables.known import spelled_like
        from gradrace.tables.levels import KnownLevels

        own: list[str] = []
        reading, classes = read_options(self.file), training.targets.dtype.kind == "U"
        try:
            (rows,) = schema.read(given, reading, own, classes=classes)
        except InputError as error:
            raise InputError(f"In the validation file: {error}") from None
        features = as_features(schema.encode(rows, surprises := Surprises()))
        own += surprises.notes()
        targets = as_targets(rows.target, features.shape[0])
        if targets.dtype.kind == "U" and self.task.classes:
            targets = spelled_like(targets, KnownLevels(self.task.classes))
        self.notes.extend(
            f"In the validation file: {note}" for note in own if note not in self.notes
        )
        return replace(training, features=features, targets=targets, weights=rows.weights)


def _is_name(given: Any) -> bool:
    return isinstance(given, str) and not re.fullmatch(r"\s*[-+]?[\d.]+([eE][-+]?\d+)?\s*", given)
