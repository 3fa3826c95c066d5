"""Turns features and a target into a linear problem: task, loss, held-out rows and scaling."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gradrace.problems.arrays import LARGEST_VALUE, as_features, as_targets, check_finite
from gradrace.problems.dense import DenseRows, Scaling
from gradrace.problems.linear import LinearProblem
from gradrace.problems.losses import LOSSES, Loss
from gradrace.problems.problem import Array
from gradrace.results.errors import InputError, suggest

MOST_CLASSES = 1000
TASKS = ("regression", "classification")
_CLASSIFICATION_L2 = 1e-4


@dataclass(frozen=True)
class Examples:
    features: Array
    targets: Array
    columns: tuple[str, ...]
    target_name: str = "y"

    @classmethod
    def from_arrays(cls, x: Any, y: Any) -> "Examples":
        features = as_features(x)
        names = getattr(x, "columns", range(features.shape[1]))
        return cls(features, as_targets(y, len(features)), tuple(map(str, names)))


@dataclass(frozen=True)
class ModelOptions:
    task: str | None = None
    loss: str | None = None
    l2: float | None = None
    scale: bool = True
    validation: float | Examples = 0.0
    seed: int = 0


def linear_problem(examples: Examples, options: ModelOptions) -> LinearProblem:
    classes = _classes(examples, options)
    loss = _loss(options.loss, classes)
    training, held_out = _divide(examples, classes, options)
    moments = _checked_moments(training, examples.columns)
    if held_out:
        _checked_moments(held_out, examples.columns)
    if options.scale:
        training = training.standardised(moments, with_target=not classes)
    l2 = options.l2 if options.l2 is not None else _CLASSIFICATION_L2 if classes else 0.0
    labels = {
        "columns": list(examples.columns),
        "target": examples.target_name,
        "scaled": options.scale,
    }
    return LinearProblem(training, held_out, loss, l2, classes, labels)


def _checked_moments(rows: DenseRows, columns: tuple[str, ...]) -> tuple[Array, Array]:
    means, spreads = rows.moments()
    if not (np.abs(means) + spreads <= LARGEST_VALUE).all():
        check_finite("X", rows.features, columns)
    return means, spreads


def _classes(examples: Examples, options: ModelOptions) -> list[Any] | None:
    """The class labels in order, or None for regression."""
    targets, name, task = examples.targets, examples.target_name, options.task
    if task is not None and task not in TASKS:
        raise InputError(f"unknown task {task!r}. {suggest(str(task), TASKS)}")
    if options.loss is not None:
        if options.loss not in LOSSES:
            raise InputError(f"unknown loss {options.loss!r}. {suggest(str(options.loss), LOSSES)}")
        if task not in (None, LOSSES[options.loss].task):
            raise InputError(f"the {options.loss} loss is not for {task}.")
        task = LOSSES[options.loss].task
    if targets.dtype.kind == "U":
        if task == "regression":
            raise InputError(f"regression needs numbers, but the target {name} holds text.")
    elif task == "regression" or (task is None and not _two_valued(targets)):
        return None
    classes = np.unique(targets).tolist()
    if len(classes) < 2:
        raise InputError(f"the target {name} has one class only, so there is nothing to learn.")
    if len(classes) > MOST_CLASSES:
        raise InputError(
            f"the target {name} has {len(classes):,} classes; the limit is {MOST_CLASSES:,}. "
            "Is it the right --target?"
        )
    return [int(c) if isinstance(c, float) and c.is_integer() else c for c in classes]


def _two_valued(targets: Array) -> bool:
    low, high = targets.min(), targets.max()
    return bool(low != high and ((targets == low) | (targets == high)).all())


def _loss(name: str | None, classes: list[Any] | None) -> Loss:
    if name == "logistic" and classes and len(classes) > 2:
        raise InputError(f"the logistic loss is for two classes, not {len(classes)}. Use softmax.")
    return LOSSES[name or ("squared" if not classes else "softmax" if classes[2:] else "logistic")]


def _rows(examples: Examples, classes: list[Any] | None) -> DenseRows:
    targets = examples.targets
    if classes:
        labels, places = np.unique(targets, return_inverse=True)
        codes = {label: code for code, label in enumerate(classes)}
        for label in labels.tolist():
            if label not in codes:
                raise InputError(f"the validation rows have a class that training lacks: {label}.")
        targets = np.array([codes[label] for label in labels.tolist()], np.int32)[places]
    elif targets.dtype.kind == "U":
        raise InputError("the validation target holds text, but the training target numbers.")
    return DenseRows(examples.features, targets, Scaling.none(examples.features.shape[1]))


def _divide(
    examples: Examples, classes: list[Any] | None, options: ModelOptions
) -> tuple[DenseRows, DenseRows | None]:
    rows, validation = _rows(examples, classes), options.validation
    if isinstance(validation, Examples):
        return rows, _rows(_in_order_of(examples, validation), classes)
    if not validation:
        return rows, None
    strata = rows.targets if classes else np.zeros(rows.count, np.int32)
    shuffled = np.random.default_rng(options.seed).permutation(rows.count)
    held = np.zeros(rows.count, bool)
    for stratum in range(strata.max() + 1):
        members = shuffled[strata[shuffled] == stratum]
        held[members[: min(round(validation * len(members)), len(members) - 1)]] = True
    if not held.any():
        raise InputError(f"--validation {validation:g} holds out none of the {rows.count} rows.")
    return replace(rows, subset=np.flatnonzero(~held)), replace(rows, subset=np.flatnonzero(held))


def _in_order_of(training: Examples, other: Examples) -> Examples:
    if other.columns == training.columns:
        return other
    if differing := set(other.columns) ^ set(training.columns):
        listed = ", ".join(sorted(differing)[:10])
        raise InputError(f"the validation and training columns differ in: {listed}.")
    order = [other.columns.index(name) for name in training.columns]
    return replace(other, features=np.ascontiguousarray(other.features[:, order]))
