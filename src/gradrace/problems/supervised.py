"""Turns features and a target into a linear problem: task, loss, held-out rows and scaling."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gradrace.problems.arrays import LARGEST_VALUE, check_finite
from gradrace.problems.dense import DenseRows, Scaling
from gradrace.problems.linear import LinearProblem
from gradrace.problems.losses import LOSSES, Loss
from gradrace.problems.problem import Array
from gradrace.results.errors import InputError, suggest
from gradrace.rules.settings import to_number
from gradrace.rules.spec import parse_spec

MOST_CLASSES = 1000
TASKS = ("regression", "classification")
_CLASSIFICATION_L2 = 1e-4


@dataclass(frozen=True)
class Examples:
    features: Array
    targets: Array
    columns: tuple[str, ...]
    target_name: str = "y"
    weights: Array | None = None


@dataclass(frozen=True)
class Task:
    """What is to be learnt."""

    loss: Loss
    # The labels in order, or None for regression.
    classes: list[Any] | None
    l2: float
    l1: float
    scale: bool


def task_for(
    targets: Array,
    name: str,
    task: str | None,
    loss: str | None,
    l2: float | None,
    l1: float,
    scale: bool,
) -> Task:
    loss_name, settings = parse_spec(loss or "")
    if task is not None and task not in TASKS:
        raise InputError(f"unknown task {task!r}. {suggest(str(task), TASKS)}")
    if loss_name:
        if loss_name not in LOSSES:
            raise InputError(f"unknown loss {loss_name!r}. {suggest(loss_name, LOSSES)}")
        if task not in (None, LOSSES[loss_name].task):
            raise InputError(f"the {loss_name} loss is not for {task}.")
        task = LOSSES[loss_name].task
    classes = _classes(targets, name, task)
    if loss_name == "logistic" and classes and len(classes) > 2:
        raise InputError(f"the logistic loss is for two classes, not {len(classes)}. Use softmax.")
    chosen = LOSSES[
        loss_name or ("squared" if not classes else "softmax" if classes[2:] else "logistic")
    ]
    if settings:
        if (
            chosen.name != "huber"
            or list(settings) != ["delta"]
            or to_number("delta", settings["delta"]) <= 0
        ):
            raise InputError("the only setting of a loss is a delta above 0, as in huber:delta=2.")
        chosen = replace(chosen, delta=to_number("delta", settings["delta"]))
    if chosen.name == "poisson" and not targets.min() >= 0 < targets.max():
        raise InputError(f"the poisson loss needs a target from 0 up, not all 0, unlike {name}.")
    return Task(
        chosen, classes, l2 if l2 is not None else _CLASSIFICATION_L2 if classes else 0.0, l1, scale
    )


def linear_problem(
    examples: Examples, task: Task, held: Array | Examples | None = None
) -> LinearProblem:
    """`held` flags the rows that are held out, or is a table of further rows."""
    training, held_out = dense_rows(examples, task.classes), None
    if isinstance(held, Examples):
        held_out = dense_rows(held, task.classes)
    elif held is not None:
        held_out = replace(training, subset=np.flatnonzero(held))
        training = replace(training, subset=np.flatnonzero(~held))
    moments = checked_moments(training, examples.columns)
    if held_out:
        checked_moments(held_out, examples.columns)
    if task.loss.name == "poisson" and not training.used_targets().any():
        raise InputError("the poisson loss needs a training row whose target is above 0.")
    if task.scale:
        training = training.standardised(moments, task.loss.name)
    labels = {
        "columns": list(examples.columns),
        "target": examples.target_name,
        "scaled": task.scale,
    }
    return LinearProblem(training, held_out, task.loss, task.l2, task.l1, task.classes, labels)


def checked_moments(rows: DenseRows, columns: tuple[str, ...]) -> tuple[Array, Array]:
    means, spreads = rows.moments()
    if not (np.abs(means) + spreads <= LARGEST_VALUE).all():
        check_finite("X", rows.features, columns)
    return means, spreads


def _classes(targets: Array, name: str, task: str | None) -> list[Any] | None:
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


def class_codes(targets: Array, classes: Sequence[Any]) -> Array:
    labels, places = np.unique(targets, return_inverse=True)
    codes = {label: code for code, label in enumerate(classes)}
    for label in labels.tolist():
        if label not in codes:
            raise InputError(f"the validation rows have a class that training lacks: {label}.")
    return np.array([codes[label] for label in labels.tolist()], np.int32)[places]


def dense_rows(examples: Examples, classes: Sequence[Any] | None) -> DenseRows:
    if not classes and examples.targets.dtype.kind == "U":
        raise InputError("the validation target holds text, but the training target numbers.")
    targets = (
        class_codes(examples.targets, classes)
        if classes
        else np.ascontiguousarray(examples.targets)
    )
    weights = None if examples.weights is None else np.ascontiguousarray(examples.weights)
    return DenseRows(examples.features, targets, Scaling.none(len(examples.columns)), None, weights)


def hold_out(targets: Array, classes: Sequence[Any] | None, share: float, seed: int) -> Array:
    """Flags that share of the rows, and of each class, but never all of one."""
    strata = class_codes(targets, classes) if classes else np.zeros(len(targets), np.int32)
    shuffled = np.random.default_rng(seed).permutation(len(targets))
    held = np.zeros(len(targets), bool)
    for stratum in range(strata.max() + 1):
        members = shuffled[strata[shuffled] == stratum]
        held[members[: min(round(share * len(members)), len(members) - 1)]] = True
    return held
