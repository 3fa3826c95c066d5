"""Turns features and a target into a problem: task, loss, held-out rows and scaling."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import numpy as np

from gradrace.base.arrays import Array, is_sparse
from gradrace.base.checks import as_items, to_whole_number
from gradrace.base.errors import InputError, suggest
from gradrace.base.messages import say
from gradrace.losses.catalog import Logistic, Softmax, Squared, parse_loss
from gradrace.losses.loss import Loss
from gradrace.problems.data import DataProblem, Names, Task
from gradrace.problems.linear import LinearProblem
from gradrace.problems.network import NetworkProblem
from gradrace.rows.arrays import LARGEST_VALUE, SMALLEST_RANGE, check_finite, check_range
from gradrace.rows.dense import DenseRows
from gradrace.rows.rows import Chunk, Rows, wider
from gradrace.rows.scaling import Moments, Scaling
from gradrace.rows.sparse import SparseRows
from gradrace.tracing.intervals import EPS

MOST_CLASSES = 1000
MOST_LAYERS = 20
TASKS = ("regression", "classification")
_NOT_FOR_TASK = {
    "regression": "the {loss} loss is not for regression.",
    "classification": "the {loss} loss is not for classification.",
}
# Without a penalty, classes that separate perfectly would have no optimum.
_CLASSIFICATION_L2 = 1e-4
_MOST_CLASSES_SHOWN = 5


@dataclass(frozen=True)
class Examples:
    """Features with their targets and weights, before any scaling."""

    # A NumPy or a CSR array.
    features: Any
    targets: Array
    columns: Sequence[str]
    target_name: str = "y"
    # What each row weighs in the loss: its precision times its count.
    weights: Array | None = None
    counts_words: Array | None = None
    tags: Array | None = None
    # How many observations each row stands for.
    counts: Array | None = None

    @property
    def names(self) -> Names:
        return Names(self.columns, self.target_name)

    def picked(self, places: Array, shares: Array) -> "Examples":
        """Returns the rows at `places`, each with that share of its weight and its count."""
        weights, counts = (
            None if values is None else values[places] * shares
            for values in (self.weights, self.counts)
        )
        features, targets = self.features[places], self.targets[places]
        return replace(self, features=features, targets=targets, weights=weights, counts=counts)


def task_for(
    targets: Array,
    name: str,
    task: str | None,
    loss: str | None,
    l2: float | None,
    l1: float,
    scale: bool,
) -> Task:
    """Returns what is to be learnt from these targets. What is None is worked out from them."""
    if task is not None and task not in TASKS:
        raise InputError("unknown task {task!r}. {hint}", task=task, hint=suggest(str(task), TASKS))
    named = parse_loss(loss) if loss else None
    if named and task and task != named.link.task:
        raise InputError(_NOT_FOR_TASK[task], loss=named.name)
    classes = _classes(targets, name, named.link.task if named else task)
    chosen = named or _usual_loss(classes)
    if classes and len(classes) > 2 and not chosen.couples_outputs:
        raise InputError(
            "the {loss} loss is for two classes, not {classes}. Use softmax.",
            loss=chosen.name,
            classes=len(classes),
        )
    usual_l2 = _CLASSIFICATION_L2 if classes else 0.0
    return Task(chosen, classes, usual_l2 if l2 is None else l2, l1, scale)


def _usual_loss(classes: Sequence[Any] | None) -> Loss:
    if not classes:
        return Squared()
    return Softmax() if len(classes) > 2 else Logistic()


def hidden_sizes(given: Any) -> tuple[int, ...]:
    """Returns the sizes of the hidden layers that --hidden names."""
    if isinstance(given, str):
        given = given.replace("，", ",").strip("()[], ").split(",")
    sizes = [] if given is None else as_items(given)
    if len(sizes) > MOST_LAYERS:
        raise InputError(
            "--hidden names {layers} layers; the limit is {most}.",
            layers=len(sizes),
            most=MOST_LAYERS,
        )
    subject = say("a size in --hidden")
    return tuple(to_whole_number(subject, size, 1, 10**6) for size in sizes)


def problem_for(training: Rows, held_out: Rows | None, task: Task, names: Names) -> DataProblem:
    """Returns the network's problem if the task has hidden layers, and else the linear one."""
    return (NetworkProblem if task.hidden else LinearProblem)(training, held_out, task, names)


def _classes(targets: Array, name: str, task: str | None) -> list[Any] | None:
    """Returns the target's classes in order, or None for regression."""
    text = targets.dtype.kind == "U"
    if task == "regression":
        if text:
            raise InputError(
                "regression needs numbers, but the target {name} holds text.", name=name
            )
        return None
    two = not text and _two_valued(targets)
    if task is None and not (text or two):
        return None
    classes = np.unique([targets.min(), targets.max()] if two else targets).tolist()
    if len(classes) < 2:
        raise InputError(
            "the target {name} has one class only, so there is nothing to learn.", name=name
        )
    if len(classes) > MOST_CLASSES:
        raise InputError(
            "the target {name} has {classes:,} classes; the limit is {most:,}. "
            "Is it the right --target?",
            name=name,
            classes=len(classes),
            most=MOST_CLASSES,
        )
    return [int(c) if isinstance(c, float) and c.is_integer() else c for c in classes]


def _two_valued(targets: Array) -> bool:
    low, high = targets.min(), targets.max()
    return bool(low != high and ((targets == low) | (targets == high)).all())


def class_codes(targets: Array, classes: Sequence[Any]) -> Array:
    """Returns each target's place among the classes."""
    if len(classes) == 2 and targets.dtype.kind != "U" and not isinstance(classes[0], str):
        second = targets == np.array(classes[1])
        if (second | (targets == np.array(classes[0]))).all():
            return np.asarray(second, np.int32)
    labels, places = np.unique(targets, return_inverse=True)
    codes = {label: code for code, label in enumerate(classes)}
    for label in labels.tolist():
        if label not in codes:
            known = list(map(repr, classes[:_MOST_CLASSES_SHOWN]))
            if len(classes) > len(known):
                known.append("...")
            raise InputError(
                "the validation rows have a class that training lacks: {label!r}. "
                "It has {known:list}.",
                label=label,
                known=known,
            )
    return np.array([codes[label] for label in labels.tolist()], np.int32)[places]


def _is_usable(moments: Moments) -> bool:
    return bool((np.abs(moments.means) + moments.spreads <= LARGEST_VALUE).all())


def check_ranges(rows: Rows, names: Names) -> None:
    """Refuses a column or a target whose values differ so little that their squares underflow.

    Such a column would pass for a constant, and silently get no coefficient.
    """
    if rows.first.is_sparse:
        suspects = np.unique(np.concatenate(list(rows.map(_columns_with_tiny_entries))))
    else:
        suspects = np.flatnonzero(_is_near_zero(rows.moments))
    if len(suspects):
        extremes = reduce(wider, rows.map(partial(Chunk.own_extremes, among=suspects.tolist())))
        for at, column in zip(suspects.tolist(), extremes.T, strict=True):
            check_range(names.columns[at], column)
    check_range(names.target, rows.first.targets)


def _is_near_zero(moments: Moments) -> Array:
    """Flags the columns that are too near 0 for their spread to show whether they vary."""
    return np.asarray(np.abs(moments.means) + moments.spreads < SMALLEST_RANGE / EPS)


def _columns_with_tiny_entries(rows: Chunk) -> Array:
    return np.asarray(rows.features.indices[np.abs(rows.values) < np.float64(SMALLEST_RANGE / EPS)])


def rows_of(examples: Examples, classes: Sequence[Any] | None) -> Chunk:
    """Returns the examples as unscaled rows, and refuses values that training cannot use."""
    if not classes and examples.targets.dtype.kind == "U":
        raise InputError("the validation target holds text, but the training target numbers.")
    features, targets = examples.features, examples.targets
    targets = class_codes(targets, classes) if classes else np.ascontiguousarray(targets)
    weights = None if examples.weights is None else np.ascontiguousarray(examples.weights)
    kind = SparseRows if is_sparse(features) else DenseRows
    scaling = Scaling.none(len(examples.columns))
    rows = kind(
        features,
        targets,
        scaling,
        weights=weights,
        counts_words=examples.counts_words,
        tags=examples.tags,
        counts=examples.counts,
    )
    # The moments of dense rows take one pass on all threads, and show any value that is unusable.
    if rows.is_sparse or not _is_usable(rows.moments):
        check_finite("X", features, examples.columns)
    return rows
